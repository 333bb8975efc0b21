"""Resizes signals, images and volumes, one axis at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.nn.checks import Size, as_tuple, expect_choice, expect_count, on_input, per_axis
from bibun.nn.module import Module
from bibun.nn.pooling import means_along
from bibun.ops.operands import array_operand, float_operand
from bibun.ops.primitive import Value

_LAYER = "Upsample"
_NEAREST_MODES = ("nearest", "nearest-exact")
_SMOOTH_MODES = {1: ("linear",), 2: ("bilinear", "bicubic", "lanczos"), 3: ("trilinear",)}
"""By the number of axes."""
_FILTERS = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: cubic_weight(distance, -0.5)),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}
"""For antialiasing, how far each filter reaches, and its weight at a distance."""


def interpolate(
    input: Any,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Value:
    """Resize the axes after batch and channels to `size`, or by `scale_factor`.

    `antialias` widens the filter where an image shrinks, as Pillow does.
    """
    x = array_operand(input) if mode in _NEAREST_MODES else float_operand(input)
    axes = x.ndim - 2
    if not 1 <= axes <= 3 or 0 in x.shape[2:]:
        raise ValueError(f"{_LAYER} expects batch, channels and 1 to 3 axes that are not empty, but got {x.shape}.")
    expect_choice(on_input(_LAYER, x), "a mode", mode, (*_NEAREST_MODES, *_SMOOTH_MODES[axes], "area"))
    if mode not in _SMOOTH_MODES[axes] and align_corners is not None:
        raise ValueError(f"{_LAYER} has no corners to align in the mode {mode!r}; leave align_corners out.")
    if antialias:
        expect_choice(f"{_LAYER} with antialias", "a mode", mode, _SMOOTH_MODES[2])
    if mode == "lanczos" and (align_corners or not antialias):
        raise ValueError(
            f"{_LAYER} in the mode 'lanczos' needs interpolate(..., antialias=True), and no align_corners."
        )
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{_LAYER} needs either size or scale_factor, but got {size} and {scale_factor}.")
    factors = as_tuple(scale_factor)
    factors *= axes if len(factors) == 1 else 1
    if len(factors) != axes:
        raise ValueError(f"{_LAYER} expects scale_factor to be one number or {axes}, but got {scale_factor!r}.")
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    # PyTorch goes by the sizes, not by the factor, where their ratio is one of these.
    ratios = (1, 2) if mode == "nearest" and axes == 2 else (1,) if antialias or mode.endswith("linear") else ()
    for axis, (new, factor) in enumerate(zip(per_axis(_LAYER, "the new size", size, axes), factors, strict=True), 2):
        old = x.shape[axis]
        step = old / new if factor is None or recompute_scale_factor or new / old in ratios else 1 / factor
        if mode in _NEAREST_MODES:
            x = _nearest(x, axis, new, step, 0.5 if mode == "nearest-exact" else 0)
        elif mode == "area":
            x = means_along(x, axis, new)
        else:
            taps = _widened_taps if antialias else _taps
            x = _blend(x, axis, *taps(old, new, step, mode, bool(align_corners)))
    return x


def cubic_weight(distance: Value, slope: float = -0.75) -> Value:
    """Keys's kernel, for a distance from 0 to 2. It has `slope` at a distance of 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return np.where(distance < 1, near, (((distance - 5) * distance + 8) * distance - 4) * slope)


def _nearest(x: Value, axis: int, new: int, step: float, offset: float) -> Value:
    # PyTorch rounds these products to float32, which decides the neighbour where one lands on a whole number.
    places = ((np.arange(new, dtype=np.float32) + offset) * np.float32(step)).astype(np.intp)
    return np.take(x, np.minimum(places, x.shape[axis] - 1), axis)


def _taps(old: int, new: int, step: float, mode: str, align_corners: bool) -> tuple[np.ndarray, np.ndarray]:
    """The indices and weights of the neighbours of each new element, as (neighbours, new)."""
    cubic = mode == "bicubic"
    places = np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * step - 0.5
    places = places if cubic else np.clip(places, 0, old - 1)
    indices = np.floor(places) + (np.arange(-1, 3) if cubic else np.arange(2))[:, None]
    distances = abs(indices - places)
    return indices, cubic_weight(distances) if cubic else 1 - distances


def _widened_taps(old: int, new: int, step: float, mode: str, align_corners: bool) -> tuple[np.ndarray, np.ndarray]:
    step = step if not align_corners else (old - 1) / (new - 1) if new > 1 else 0
    places, width, (reach, weight) = (np.arange(new) + 0.5) * step - 0.5, max(step, 1), _FILTERS[mode]
    indices = np.ceil(places - reach * width) + np.arange(math.ceil(2 * reach * width))[:, None]
    distances = np.minimum(abs(indices - places) / width, reach)
    weights = weight(distances) * ((indices >= 0) & (indices < old))
    return indices, weights / weights.sum(0)


def _blend(x: Value, axis: int, indices: np.ndarray, weights: np.ndarray) -> Value:
    indices = np.clip(indices, 0, x.shape[axis] - 1).astype(np.intp)
    weights = weights.astype(x.dtype).reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    return functools.reduce(np.add, [np.take(x, indices[tap], axis) * weights[tap] for tap in range(len(indices))])


def pixel_shuffle(input: Any, upscale_factor: int) -> Value:
    """Spreads each group of `upscale_factor ** 2` channels over a square of pixels."""
    x, factor = array_operand(input), expect_count("PixelShuffle", "upscale_factor", upscale_factor)
    if x.ndim < 3 or x.shape[-3] % factor**2:
        raise ValueError(f"{on_input('PixelShuffle', x)}: the channels must be a multiple of {factor**2}.")
    *leading, channels, height, width = x.shape
    squares = x.reshape((*leading, channels // factor**2, factor, factor, height, width))
    return np.moveaxis(squares, (-4, -3), (-3, -1)).reshape(
        (*leading, channels // factor**2, height * factor, width * factor)
    )


class PixelShuffle(Module):
    """`pixel_shuffle` as a layer."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = expect_count("PixelShuffle", "upscale_factor", upscale_factor)

    def forward(self, input: Any) -> Value:
        return pixel_shuffle(input, self.upscale_factor)


class Upsample(Module):
    """`interpolate` as a layer."""

    recompute_scale_factor: bool | None = None  # For a layer that was pickled without it.

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.align_corners = size, scale_factor, align_corners
        self.recompute_scale_factor = recompute_scale_factor
        modes = (*_NEAREST_MODES, *_SMOOTH_MODES[1], *_SMOOTH_MODES[2], *_SMOOTH_MODES[3], "area")
        self.mode = expect_choice(_LAYER, "a mode", mode, modes)

    def forward(self, input: Any) -> Value:
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
