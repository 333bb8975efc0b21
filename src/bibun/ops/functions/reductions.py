"""Reductions and running totals, by any binary ufunc."""

import functools
import itertools
import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops import sequences
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.functions.taking import one_axis
from bibun.ops.layouts import alike, laid_out_by
from bibun.ops.operands import array_operand, numeric_dtype, operand
from bibun.ops.primitive import Shape, Value
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype, as_order, as_shape, reduce_sum, reduced_shape, spread_to
from bibun.ops.views import copy
from bibun.ops.windows import concatenate, slice_along

_PRIMITIVES: dict[Any, Any] = {np.add: reduce_sum, np.maximum: reduce_max, np.minimum: reduce_min}
_ORDER_FREE = {*_PRIMITIVES, np.multiply, np.fmax, np.fmin, np.hypot, np.logaddexp, np.logaddexp2, np.gcd}
_ORDER_FREE |= {np.logical_and, np.logical_or, np.logical_xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor}


def axes_of(a: Value, axis: Any) -> Shape:
    ndim = len(a.shape)
    if axis is None or (not ndim and axis in (0, -1)):
        return tuple(range(ndim))
    if type(axis) is int and -ndim <= axis < ndim:
        return (axis % ndim,)
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def merged_first(a: Value, axes: Shape) -> Value:
    """The array with `axes` merged into one, which stands in front."""
    others = [axis for axis in range(a.ndim) if axis not in axes]
    length = math.prod(a.shape[axis] for axis in axes)
    return as_shape(as_order(a, [*axes, *others]), (length, *(a.shape[axis] for axis in others)))


def _in_working_dtype(ufunc: Any, a: Value, dtype: Any) -> Value:
    if dtype is None:
        dtype = ufunc.reduce(np.ones(1, a.dtype)).dtype
    return as_dtype(a, numeric_dtype(dtype))


def reduce(
    ufunc: Any,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Value:
    a = array_operand(array)
    axes, primitive = axes_of(a, axis), _PRIMITIVES.get(ufunc)
    if 0 in a.shape:  # As a selection, so that what led here counts as unused, whatever its slope.
        a = slice_along(a, 0, 0)
    if primitive is None or dtype is not None or a.dtype.kind not in "fc":
        a = _in_working_dtype(ufunc, a, dtype)
    if primitive is not None and initial is None and where is True:
        return primitive(a, axes=axes, keepdims=bool(keepdims))

    if len(axes) > 1 and ufunc not in _ORDER_FREE:
        raise ValueError(f"np.{ufunc.__name__}.reduce depends on the order, so it takes one axis, not {axes}.")
    start = None if initial is None else as_dtype(operand(initial), a.dtype)
    if where is not True:
        if ufunc.identity is None and (start is None or ufunc not in _ORDER_FREE):
            raise ValueError(f"np.{ufunc.__name__} has no identity, so where= needs initial= too.")
        neutral = start if ufunc.identity is None else ufunc.reduce(np.ones(0, a.dtype), dtype=a.dtype)
        a = np.where(spread_to(array_operand(where), a.shape), a, neutral)
    shape, rows = reduced_shape(a.shape, axes, keepdims), merged_first(a, axes)
    if start is not None:
        rows = concatenate(spread_to(start, (1, *rows.shape[1:])), rows, axis=0)
    return copy(as_shape(_reduce_rows(ufunc, rows), shape))


def _reduce_rows(ufunc: Any, rows: Value) -> Value:
    if ufunc in _PRIMITIVES:
        return _PRIMITIVES[ufunc](rows, axes=(0,), keepdims=False)
    if isinstance(rows, np.ndarray):
        return ufunc.reduce(rows, dtype=rows.dtype)
    if ufunc in (np.logical_and, np.logical_or):
        count = np.sum(rows, 0)
        return count > 0 if ufunc is np.logical_or else count == rows.shape[0]
    if not rows.shape[0]:
        return np.full_like(rows, ufunc.reduce(np.ones(0, rows.dtype), dtype=rows.dtype), shape=rows.shape[1:])
    if ufunc not in _ORDER_FREE:
        return functools.reduce(ufunc, rows)
    # Halving needs no division, so a product's derivatives are right at zeros, to every order.
    if ufunc.identity is not None and ufunc is not np.multiply:
        rows = ufunc(rows, ufunc.reduce(np.ones(0, rows.dtype)))
    while (length := rows.shape[0]) > 1:
        half = length // 2
        pairs = ufunc(slice_along(rows, 0, 0, half), slice_along(rows, 0, half, 2 * half))
        rows = concatenate(pairs, slice_along(rows, 0, -1), axis=0) if length % 2 else pairs
    return rows


def accumulate(ufunc: Any, array: Any, axis: int | None = 0, dtype: Any = None) -> Value:
    a, axis = one_axis(array, axis)
    a = _in_working_dtype(ufunc, a, dtype)
    length = a.shape[axis]
    if ufunc is np.add:
        return sequences.cumsum(a, axis=axis)
    if length < 2:
        return copy(a)
    if ufunc not in _ORDER_FREE:
        steps = (slice_along(a, axis, index, index + 1) for index in range(length))
        return laid_out_by(concatenate(*itertools.accumulate(steps, ufunc), axis=axis), alike, a)
    # Each round doubles the stretch that an element covers.
    for reach in (1 << power for power in range((length - 1).bit_length())):
        joined = ufunc(slice_along(a, axis, 0, -reach), slice_along(a, axis, reach))
        a = concatenate(slice_along(a, axis, 0, reach), joined, axis=axis)
    return a


@implements(np.sum)
def sum_(a: Value, axis: Any = None, dtype: Any = None, **options: Any) -> Value:
    return reduce(np.add, a, axis, dtype, **options)


@implements(np.prod)
def prod(a: Value, axis: Any = None, dtype: Any = None, **options: Any) -> Value:
    return reduce(np.multiply, a, axis, dtype, **options)


@implements(np.max, np.amax)
def max_(a: Value, axis: Any = None, **options: Any) -> Value:
    return reduce(np.maximum, a, axis, **options)


@implements(np.min, np.amin)
def min_(a: Value, axis: Any = None, **options: Any) -> Value:
    return reduce(np.minimum, a, axis, **options)


@implements(np.ptp)
def ptp(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return max_(a, axis, keepdims=keepdims) - min_(a, axis, keepdims=keepdims)


@implements(np.any)
def any_(a: Value, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    return np.count_nonzero(np.logical_and(a, where), axis, keepdims=keepdims) > np.int64(0)


@implements(np.all)
def all_(a: Value, axis: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    return ~any_(np.logical_not(a), axis, keepdims=keepdims, where=where)


@implements(np.count_nonzero)
def count_nonzero(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return sum_(as_dtype(a, np.dtype(bool)), axis, keepdims=keepdims)


@implements(np.cumsum)
def cumsum(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    return accumulate(np.add, a, axis, dtype)


@implements(np.cumprod)
def cumprod(a: Value, axis: int | None = None, dtype: Any = None) -> Value:
    return accumulate(np.multiply, a, axis, dtype)


def _cumulative(function: Any, ufunc: np.ufunc) -> None:
    @implements(function)
    def cumulative(x: Value, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False) -> Value:
        if axis is None and x.ndim > 1:
            raise ValueError(f"np.{function.__name__} needs an axis for an array of shape {x.shape}.")
        totals = accumulate(ufunc, x, axis, dtype)
        if not include_initial:
            return totals
        return laid_out_by(np.insert(totals, 0, ufunc.identity, axis), alike, totals)


_cumulative(np.cumulative_sum, np.add)
_cumulative(np.cumulative_prod, np.multiply)


def _skips_nan(function: Any, plain: Any, neutral: int) -> None:
    implements(function)(lambda a, *args, **kwargs: plain(np.where(a != a, a.dtype.type(neutral), a), *args, **kwargs))


_skips_nan(np.nansum, sum_, 0)
_skips_nan(np.nanprod, prod, 1)
_skips_nan(np.nancumsum, cumsum, 0)
_skips_nan(np.nancumprod, cumprod, 1)


@implements(np.nanmax)
def nanmax(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _nan_extremum(max_, -np.inf, a, axis, keepdims)


@implements(np.nanmin)
def nanmin(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _nan_extremum(min_, np.inf, a, axis, keepdims)


def _nan_extremum(extremum: Any, loser: float, a: Value, axis: Any, keepdims: bool) -> Value:
    if a.dtype.kind not in "fc":
        return extremum(a, axis, keepdims=keepdims)
    best = extremum(np.where(a != a, loser, a), axis, keepdims=keepdims)
    return np.where(np.all(a != a, axis, keepdims=keepdims), np.nan, best)[()]
