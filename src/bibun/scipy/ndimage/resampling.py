"""An image's values between its pixels, by splines."""

import functools
from typing import Any

import numpy as np
import scipy.ndimage

from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import INDEX
from bibun.ops.operands import float_operand, operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype
from bibun.scipy.correlation import extended, folded
from bibun.scipy.ndimage.filters import correlate1d, for_each_axis, image
from bibun.scipy.rows import stands_for
from bibun.scipy.splines import basis, tensor_sum

_MARGIN = 12
"""SciPy pads an image by so much before it finds the spline's coefficients, in the modes that have no exact rule."""


@functools.cache
def _impulse_response(order: int) -> np.ndarray:
    """Of SciPy's recursive prefilter, as far as it is more than rounding."""
    response = scipy.ndimage.spline_filter1d(np.arange(201) == 100, order)
    return response[np.abs(response) > np.finfo(float).eps / 4]


def _coefficients(values: Value, axis: int, order: int, mode: str) -> Value:
    """Along a short axis a matrix is cheaper, and has the inexactness with which SciPy starts its recursion there."""
    mode = {"nearest": "reflect", "grid-constant": "mirror"}.get(mode, mode)
    if (n := values.shape[axis]) > len(response := _impulse_response(order)):
        return correlate1d(values, response, axis, mode=mode)
    return np.moveaxis(
        np.moveaxis(values, axis, -1) @ scipy.ndimage.spline_filter1d(np.eye(n), order, mode=mode), -1, axis
    )


def _placed(x: Value, n: int, mode: str, order: int) -> Value:
    """The coordinate at which a mode reads. Folding the pixels' indices does the rest, but for ties between two."""
    if mode == "wrap":
        turns = where(x < 0, np.trunc(x / max(n - 1, 1)) - 1, where(x > n - 1, np.trunc(x / max(n - 1, 1)), 0))
        return x - (n - 1) * turns
    if order or mode not in ("mirror", "reflect", "grid-mirror"):
        return x
    overhang, period = (0, max(2 * n - 2, 1)) if mode == "mirror" else (0.5, 2 * n)
    turned = (x + overhang) % period
    return where((x > 0) & (turned < n), turned, np.minimum(turned, period - turned)) - overhang


@stands_for(scipy.ndimage.map_coordinates)
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    result_dtype = (values := image(input, output)).dtype
    values = as_dtype(values, np.promote_types(result_dtype, float))
    points = as_dtype(float_operand(coordinates), np.dtype(float))
    if order not in range(6):
        raise RuntimeError("spline order not supported")
    if points.ndim < 2 or len(points) != values.ndim:
        raise RuntimeError(f"coordinates of shape {points.shape} do not fit an input of shape {values.shape}.")
    edge, shape = "mirror" if mode in ("constant", "wrap") else mode, values.shape
    margin = _MARGIN * (prefilter and order > 1 and mode in ("nearest", "grid-constant"))
    for axis in range(values.ndim):
        values = extended(values, axis, margin, margin, mode, cval)
    for axis in range(values.ndim * (prefilter and order > 1)):
        values = _coefficients(values, axis, order, edge)
    if mode == "grid-constant":  # One more pixel on each side stands for all that are outside.
        for axis in range(values.ndim):
            values = extended(values, axis, 1, 1, mode, cval)
        margin += 1
    indices, weights, is_outside = [], [], np.False_
    for x, n, size in zip(points, shape, values.shape, strict=True):
        is_outside = is_outside | ~((x >= 0) & (x <= n - 1) if mode == "constant" else x == x)
        x = _placed(x, n, mode, order) + (margin + 0.5 * (order % 2 == 0))
        start = np.floor(np.fmin(np.fmax(stop_gradient(x), -(2.0**52)), 2.0**52))
        if order == 1 and mode == "constant" and n > 1:  # The last pixel takes its slope from inside.
            start = np.minimum(start, n - 2)
        weights.append(basis(x - start, float, order))
        indices.append([folded(as_dtype(start, INDEX) + (k - order // 2), size, edge) for k in range(order + 1)])
    return as_dtype(where(is_outside, operand(cval), tensor_sum(values, indices, weights)), result_dtype)


@stands_for(scipy.ndimage.shift)
def shift(
    input: Any,
    shift: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    shape = image(input, output).shape
    points = [grid - by for grid, by in zip(np.indices(shape, float), for_each_axis(shift, len(shape)), strict=True)]
    return map_coordinates(input, points, output, order, mode, cval, prefilter)


@stands_for(scipy.ndimage.affine_transform)
def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Value:
    shape, matrix = image(input, output).shape, float_operand(matrix)
    if matrix.ndim == 2 and matrix.shape[1] == (rank := len(shape)) + 1:
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    grids = np.moveaxis(np.indices(shape if output_shape is None else output_shape, float), 0, -1)
    points = (grids * matrix if matrix.ndim == 1 else grids @ matrix.T) + operand(offset)
    return map_coordinates(input, np.moveaxis(points, -1, 0), output, order, mode, cval, prefilter)
