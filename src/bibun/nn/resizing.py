"""Resizes signals, images and volumes, one axis at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.nn.checks import Size, as_tuple, expect_choice, on_input, per_axis
from bibun.nn.module import Module
from bibun.ops.operands import array_operand, float_operand
from bibun.ops.primitive import Value

_LAYER = "Upsample"
_LINEAR_MODES = ("linear", "bilinear", "trilinear")


def interpolate(
    input: Any,
    size: Size | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Value:
    """Resize the axes after batch and channels to `size`, or by `scale_factor`."""
    x = array_operand(input) if mode == "nearest" else float_operand(input)
    axes = x.ndim - 2
    if not 1 <= axes <= 3 or 0 in x.shape[2:]:
        raise ValueError(f"{_LAYER} expects batch, channels and 1 to 3 axes that are not empty, but got {x.shape}.")
    expect_choice(on_input(_LAYER, x), "a mode", mode, ("nearest", _LINEAR_MODES[axes - 1]))
    if mode == "nearest" and align_corners is not None:
        raise ValueError(f"{_LAYER} has no corners to align in the mode 'nearest'; leave align_corners out.")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{_LAYER} needs either size or scale_factor, but got {size} and {scale_factor}.")
    factors = as_tuple(scale_factor)
    factors *= axes if len(factors) == 1 else 1
    if len(factors) != axes:
        raise ValueError(f"{_LAYER} expects scale_factor to be one number or {axes}, but got {scale_factor!r}.")
    if size is None:
        size = [math.floor(n * factor) for n, factor in zip(x.shape[2:], factors, strict=True)]
    for axis, (new, factor) in enumerate(zip(per_axis(_LAYER, "the new size", size, axes), factors, strict=True), 2):
        # PyTorch goes by the sizes, not by the factor, where their ratio is one of these.
        ratios = (1,) if mode != "nearest" else (1, 2) if axes == 2 else ()
        step = x.shape[axis] / new if factor is None or new / x.shape[axis] in ratios else 1 / factor
        x = _nearest(x, axis, new, step) if mode == "nearest" else _linear(x, axis, new, step, bool(align_corners))
    return x


def _nearest(x: Value, axis: int, new: int, step: float) -> Value:
    # PyTorch rounds these products to float32, which decides the neighbour where one lands on a whole number.
    places = (np.arange(new, dtype=np.float32) * np.float32(step)).astype(np.intp)
    return np.take(x, np.minimum(places, x.shape[axis] - 1), axis)


def _linear(x: Value, axis: int, new: int, step: float, align_corners: bool) -> Value:
    last = x.shape[axis] - 1
    places = np.linspace(0, last, new) if align_corners else np.clip((np.arange(new) + 0.5) * step - 0.5, 0, last)
    below = places.astype(np.intp)
    share = (places - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - axis - 1))
    return np.take(x, below, axis) * (1 - share) + np.take(x, np.minimum(below + 1, last), axis) * share


class Upsample(Module):
    """`interpolate` as a layer."""

    def __init__(
        self,
        size: Size | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__()
        self.size, self.scale_factor, self.align_corners = size, scale_factor, align_corners
        self.mode = expect_choice(_LAYER, "a mode", mode, ("nearest", *_LINEAR_MODES))

    def forward(self, input: Any) -> Value:
        return interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)
