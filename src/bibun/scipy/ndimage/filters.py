"""Linear filters of images."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bibun.ops.complex_parts import conj, real_counterpart
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX
from bibun.ops.operands import array_operand, float_operand, without_derivatives
from bibun.ops.primitive import Value, is_complex
from bibun.ops.registry import unsupported
from bibun.ops.shaping import as_dtype
from bibun.scipy.correlation import along, correlate_valid, extended
from bibun.scipy.rows import stands_for


def image(input: Any, output: Any) -> Value:
    """The input, in the dtype that the result is to have."""
    x = array_operand(input)
    if output is not None and not isinstance(output, type | np.dtype | str):
        raise unsupported("scipy.ndimage with an array for its output")
    if (dtype := np.dtype(x.dtype if output is None else output)).kind not in "fc":
        raise unsupported(f"scipy.ndimage with a result of {dtype}, which it takes from its input")
    return as_dtype(x, np.promote_types(dtype, np.complex64) if is_complex(x) else dtype)


def for_each_axis(value: Any, count: int) -> Sequence[Any]:
    if isinstance(value, str) or not (isinstance(value, list | tuple) or np.ndim(value)):
        return [value] * count
    if len(value) != count:
        raise RuntimeError("sequence argument must have length equal to input rank")
    return list(value)


def _axes(axes: Any, x: Value) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim)


def _filtered(
    x: Value, weights: Value, origins: Sequence[int], mode: str, cval: Any, *, flipped: bool = False
) -> Value:
    if weights.ndim != x.ndim or not weights.size:
        raise RuntimeError(f"filter weights of shape {weights.shape} do not fit an input of shape {x.shape}.")
    for axis, (size, origin) in enumerate(zip(weights.shape, origins, strict=True)):
        if not 0 <= (before := size // 2 + operator.index(origin)) < size:
            raise ValueError(f"invalid origin {origin} for weights of length {size}.")
        margins = (size - 1 - before, before) if flipped else (before, size - 1 - before)
        x = extended(x, axis, *margins, mode, cval)
    dtype = np.promote_types(x.dtype, np.complex64) if is_complex(weights) else real_counterpart(x.dtype)
    return correlate_valid(x, as_dtype(np.flip(weights) if flipped else conj(weights), dtype))


def _along_one_axis(flipped: bool) -> Any:
    def filter1d(
        input: Any,
        weights: Any,
        axis: int = -1,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: int = 0,
    ) -> Value:
        x, weights = image(input, output), array_operand(weights)
        if weights.ndim != 1:
            raise RuntimeError(f"filter weights must be a vector, but have shape {weights.shape}.")
        origins = [origin * (each == normalize_axis_index(axis, x.ndim)) for each in range(x.ndim)]
        return _filtered(x, along(weights, axis, x.ndim), origins, mode, cval, flipped=flipped)

    return filter1d


def _along_all_axes(flipped: bool) -> Any:
    def filter(
        input: Any,
        weights: Any,
        output: Any = None,
        mode: str = "reflect",
        cval: Any = 0.0,
        origin: Any = 0,
        *,
        axes: Any = None,
    ) -> Value:
        x = image(input, output)
        if (axes := _axes(axes, x)) != tuple(sorted(axes)):
            raise unsupported("scipy.ndimage with axes that are out of order")
        origins = dict(zip(axes, for_each_axis(origin, len(axes)), strict=True))
        weights = np.expand_dims(array_operand(weights), tuple(each for each in range(x.ndim) if each not in axes))
        return _filtered(x, weights, [origins.get(each, 0) for each in range(x.ndim)], mode, cval, flipped=flipped)

    return filter


correlate1d = stands_for(scipy.ndimage.correlate1d)(_along_one_axis(False))
convolve1d = stands_for(scipy.ndimage.convolve1d)(_along_one_axis(True))
correlate = stands_for(scipy.ndimage.correlate)(_along_all_axes(False))
convolve = stands_for(scipy.ndimage.convolve)(_along_all_axes(True))


def _gaussian(sigma: Value, order: int, truncate: Any, radius: Any) -> Value:
    """The weights, or those of a derivative. Without a radius their number depends on `sigma`, so that is read."""
    if radius is None:
        radius = as_dtype(without_derivatives(truncate * sigma + 0.5), INDEX)
    if min(radius := operator.index(radius), order) < 0:
        raise ValueError(f"the radius and the order must not be negative, but are {radius} and {order}.")
    x = np.arange(-radius, radius + 1.0) / sigma
    bell = np.exp(-0.5 * x * x)
    earlier, hermite = 0, 1
    for n in range(order):
        earlier, hermite = hermite, x * hermite - n * earlier
    return bell / np.sum(bell) * (hermite / sigma**order if order else 1)


@stands_for(scipy.ndimage.gaussian_filter1d)
def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
) -> Value:
    weights = _gaussian(as_dtype(float_operand(sigma), np.dtype(float)), order, truncate, radius)
    return correlate1d(input, weights, axis, output, mode, cval)


@stands_for(scipy.ndimage.gaussian_filter)
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Value:
    x = image(input, output)
    axes, result = _axes(axes, x), x
    for axis, width, n, edge, reach in zip(
        axes, *(for_each_axis(each, len(axes)) for each in (sigma, order, mode, radius)), strict=True
    ):
        # An axis whose sigma is zero is left alone, whatever its order.
        is_smoothed = (width := as_dtype(float_operand(width), np.dtype(float))) > 1e-15
        weights = _gaussian(where(is_smoothed, width, 0.1), n, truncate, reach)
        weights = where(is_smoothed, weights, np.arange(len(weights)) == len(weights) // 2)
        result = correlate1d(result, weights, axis, None, edge, cval)
    return x.copy() if result is x else result


@stands_for(scipy.ndimage.uniform_filter1d)
def uniform_filter1d(
    input: Any, size: int, axis: int = -1, output: Any = None, mode: str = "reflect", cval: Any = 0.0, origin: int = 0
) -> Value:
    return correlate1d(input, np.ones(size) / size, axis, output, mode, cval, origin)


@stands_for(scipy.ndimage.uniform_filter)
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Value:
    axes = _axes(axes, x := image(input, output).copy())
    for axis, n, edge, offset in zip(
        axes, *(for_each_axis(each, len(axes)) for each in (size, mode, origin)), strict=True
    ):
        x = uniform_filter1d(x, int(n), axis, None, edge, cval, offset) if n > 1 else x
    return x


@stands_for(scipy.ndimage.laplace)
def laplace(input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None) -> Value:
    axes = _axes(axes, x := image(input, output))
    pairs = zip(axes, for_each_axis(mode, len(axes)), strict=True)
    terms = [correlate1d(x, [1, -2, 1], axis, None, edge, cval) for axis, edge in pairs]
    return sum(terms[1:], terms[0]) if terms else x.copy()


@stands_for(scipy.ndimage.sobel)
def sobel(input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0) -> Value:
    x = image(input, output)
    axis, modes = normalize_axis_index(axis, x.ndim), for_each_axis(mode, x.ndim)
    for each in sorted(range(x.ndim), key=lambda each: each != axis):
        x = correlate1d(x, [-1, 0, 1] if each == axis else [1, 2, 1], each, None, modes[each], cval)
    return x
