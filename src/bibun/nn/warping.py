"""Reads images and volumes at any coordinates, with gradients for both the values and the coordinates."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.eager.fused import fused
from bibun.nn.checks import expect_choice, expect_shape
from bibun.nn.precision import at_least_float32
from bibun.nn.resizing import cubic_weight
from bibun.ops.counting import count_to
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.operands import float_operand, without_derivatives
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype

_NAME = "grid_sample"


@fused()
@at_least_float32
def grid_sample(
    input: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Value:
    """The values of `input` at the points of `grid`, whose last axis is (x, y) or (x, y, z), each from -1 to 1."""
    image = ("height", "width")
    x = expect_shape(
        _NAME, "input", float_operand(input), ("batch", "channels", *image), ("batch", "channels", "depth", *image)
    )
    axes = x.ndim - 2
    grid = expect_shape(_NAME, "a grid", float_operand(grid), (x.shape[0], *("depth", *image)[-axes:], axes))
    expect_choice(_NAME, "a mode", mode, ("bilinear", "nearest", "bicubic") if axes == 2 else ("bilinear", "nearest"))
    expect_choice(_NAME, "a padding_mode", padding_mode, ("zeros", "border", "reflection"))
    grid = as_dtype(grid, np.promote_types(x.dtype, grid.dtype))
    along = [
        _taps(grid[..., -1 - axis], n, mode, padding_mode, bool(align_corners)) for axis, n in enumerate(x.shape[2:])
    ]
    pixels, example = np.moveaxis(x, 1, -1), count_to(x.shape[0]).reshape(-1, *[1] * axes)
    terms = []
    for corner in itertools.product(*along):
        indices, weights, inside = zip(*corner, strict=True)
        values = where(functools.reduce(np.logical_and, inside)[..., None], pixels[(example, *indices)], 0)
        terms.append(values * functools.reduce(np.multiply, weights)[..., None])
    return np.moveaxis(functools.reduce(np.add, terms), -1, 1)


def affine_grid(theta: Any, size: Sequence[int], align_corners: bool | None = None) -> Value:
    """The grid by which `grid_sample` gives an output of shape `size`, for a batch of 2 × 3 or 3 × 4 matrices."""
    if len(size) not in (4, 5):
        raise ValueError(f"affine_grid expects size to be the shape of a batch of images or volumes, but got {size}.")
    axes = len(size) - 2
    theta = expect_shape("affine_grid", "theta", float_operand(theta), (size[0], axes, axes + 1))
    lines = [(2 * np.arange(n) + 1 - n) / (max(n - 1, 1) if align_corners else n) for n in size[2:]]
    points = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(tuple(size[2:]))], -1).astype(theta.dtype)
    return (points.reshape(-1, axes + 1) @ np.swapaxes(theta, 1, 2)).reshape(size[0], *size[2:], axes)


def _taps(coordinate: Value, n: int, mode: str, padding_mode: str, aligned: bool) -> list[tuple[Value, Value, Value]]:
    """Along an axis of length `n`, each neighbour's index, its weight, and whether it is within the image."""
    place = (coordinate + 1) / 2 * (n - 1) if aligned else ((coordinate + 1) * n - 1) / 2
    if mode != "bicubic":
        place = _folded(place, n, padding_mode, aligned)
    below = np.rint(stop_gradient(place)) if mode == "nearest" else np.floor(stop_gradient(place))
    share = place - below
    if mode == "bicubic":  # Here it is each neighbour that is folded, not the point.
        neighbours = [_folded(below + offset, n, padding_mode, aligned) for offset in range(-1, 3)]
        weights = [cubic_weight(distance) for distance in (1 + share, share, 1 - share, 2 - share)]
    elif mode == "bilinear":
        neighbours, weights = [below, below + 1], [1 - share, share]
    else:
        neighbours, weights = [below], [1 + 0 * share]  # The grid gets a gradient of zeros, as in PyTorch.
    taps = []
    for neighbour, weight in zip(map(without_derivatives, neighbours), weights, strict=True):
        inside = (neighbour >= 0) & (neighbour < n)
        taps.append((where(inside, neighbour, 0).astype(np.intp), weight, inside))
    return taps


def _folded(place: Value, n: int, padding_mode: str, aligned: bool) -> Value:
    """The place within the image that stands for one outside it."""
    if padding_mode == "zeros":
        return place
    edge, span = (0, n - 1) if aligned else (-0.5, n)
    if padding_mode == "reflection" and span:
        place = edge + span - abs((place - edge) % (2 * span) - span)
    return where(place <= 0, 0, where(place >= n - 1, n - 1, place))
