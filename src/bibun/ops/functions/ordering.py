"""Positions of extrema, sorting, searching and quantiles."""

import math
import operator
from typing import Any

import numpy as np

from bibun.ops import sequences
from bibun.ops.counting import count_to
from bibun.ops.elementwise import where
from bibun.ops.functions.reductions import axes_of, merged_first
from bibun.ops.functions.taking import one_axis, take, take_along_axis
from bibun.ops.gathering import INDEX, gather, require
from bibun.ops.layouts import by_rows, laid_out_by
from bibun.ops.operands import array_operand, contents, float_operand, inexact_operand, operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import implements, unsupported
from bibun.ops.shaping import as_dtype, as_shape, reduced_shape
from bibun.ops.sizes import spread
from bibun.ops.views import Mutable, copy, laid_out_like


def _position_of(function: Any, extremum: Any) -> None:
    @implements(function)
    def position(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        values = without_derivatives(a)
        if not isinstance(values, Wrapper):
            return function(values, axis, keepdims=keepdims)
        x, along = one_axis(values, axis)
        length = x.shape[along]
        places = as_shape(count_to(length), (length, *(1,) * (x.ndim - along - 1)))
        winners = (x == extremum(x, along, keepdims=True)) | (x != x)
        first = np.min(where(winners, places, length), along)
        return laid_out_by(as_shape(first, reduced_shape(a.shape, axes_of(a, axis), keepdims)), by_rows)


_position_of(np.argmax, np.max)
_position_of(np.argmin, np.min)


def _position_among_numbers(function: Any, plain: Any, loser: float) -> None:
    @implements(function)
    def position(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        if (a := without_derivatives(a)).dtype.kind in "fc":
            require(np.any(a == a, axis), "All-NaN slice encountered")
            a = where(a == a, a, loser)
        return plain(a, axis, keepdims=keepdims)


_position_among_numbers(np.nanargmax, np.argmax, -np.inf)
_position_among_numbers(np.nanargmin, np.argmin, np.inf)


@implements(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    """Stable, which satisfies every `kind`, unless `a` stands for a plain array: its ties must fall as eagerly."""
    is_plain = isinstance(a, Wrapper) and a.level < 0
    a, axis = one_axis(without_derivatives(a), axis)
    return sequences.argsort(a, axis=axis, kind=kind if is_plain and not stable else "stable")


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    x, along = one_axis(a, axis)
    result = sequences.sort(np.swapaxes(x, along, -1), kind="stable" if stable else kind)
    result = result if along == x.ndim - 1 else copy(np.swapaxes(result, along, -1))
    return laid_out_like(a, result) if isinstance(a, Mutable) and axis is not None else result


def _partitioning(function: Any, a: Value, kth: Any, axis: int | None) -> Value:
    a, axis = one_axis(without_derivatives(a), axis)
    places = tuple(map(operator.index, np.ravel(contents(kth, "a partition", "Give kth as Python integers."))))
    if not a.size:  # NumPy does not check the places then.
        return sequences.argsort(a, axis=axis, kind="stable")
    if outside := [place for place in places if not -a.shape[axis] <= place < a.shape[axis]]:
        raise ValueError(f"kth is {outside[0]}, which is out of bounds for an axis of length {a.shape[axis]}.")
    return sequences.argpartition(a, axis=axis, kind=(function, places))


@implements(np.argpartition)
def argpartition(a: Value, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Value:
    return _partitioning(np.argpartition, a, kth, axis)


@implements(np.partition)
def partition(a: Value, kth: Any, axis: int | None = -1, kind: str = "introselect") -> Value:
    result = take_along_axis(a, _partitioning(np.partition, a, kth, axis), axis)
    return laid_out_like(a, result) if isinstance(a, Mutable) and axis is not None else result


@implements(np.lexsort)
def lexsort(keys: Any, axis: int = -1) -> Value:
    first, *others = map(without_derivatives, keys)
    if any(key.shape != first.shape for key in others):
        raise ValueError(f"np.lexsort needs keys of one shape, but got {[key.shape for key in (first, *others)]}.")
    order = argsort(first, axis, stable=True)
    for key in others:
        order = take_along_axis(order, argsort(take_along_axis(key, order, axis), axis, stable=True), axis)
    return order


@implements(np.sort_complex)
def sort_complex(a: Value) -> Value:
    return as_dtype(sort(a), np.sort_complex(np.zeros(0, a.dtype)).dtype)


@implements(np.searchsorted)
def searchsorted(a: Any, v: Any, side: Any = "left", sorter: Any = None) -> Value:
    a, v = without_derivatives(a if sorter is None else take(a, sorter)), without_derivatives(v)
    if not isinstance(a, Wrapper) and not isinstance(v, Wrapper):
        return np.searchsorted(a, v, side)
    if a.ndim != 1 or side not in ("left", "right"):
        raise ValueError(f"np.searchsorted takes a vector and 'left' or 'right', but got shape {a.shape} and {side!r}.")
    # Bisection, which finds one bit of the answer in each round. NaN sorts last.
    length = len(a)
    found: Value = spread(np.zeros((), INDEX), v.shape)
    for power in reversed(range(length.bit_length())):
        trial = np.minimum(found + (1 << power), length)
        last = gather(a, trial - 1)
        before = (last < v) | ((v != v) & (last == last)) if side == "left" else (last <= v) | (v != v)
        found = where(before, trial, found)
    return found


@implements(np.digitize)
def digitize(x: Any, bins: Any, right: bool = False) -> Value:
    bins, side = array_operand(bins), "left" if right else "right"
    require(np.all(bins[1:] >= bins[:-1]) | np.all(bins[1:] <= bins[:-1]), "np.digitize's bins must be in order.")
    falling = np.any(bins[1:] < bins[:-1])
    return where(falling, len(bins) - searchsorted(bins[::-1], x, side), searchsorted(bins, x, side))[()]


def _quantile(
    skips_nan: bool, a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Value:
    if method != "linear":
        raise unsupported(f"quantiles with method={method!r}")
    a, fractions = float_operand(a), float_operand(q)
    require((fractions >= 0) & (fractions <= 1), "quantiles must lie in [0, 1], and percentiles in [0, 100].")
    axes = axes_of(a, axis)
    if skips_nan and not a.size:  # NumPy then leaves out the axes of `q` too.
        return np.mean(a, axes, keepdims=keepdims)
    rows = sort(merged_first(a, axes), 0)
    last = _last_number(rows) if skips_nan else len(rows) - 1
    place = as_shape(fractions, fractions.shape + (1,) * (rows.ndim - 1)) * last
    below = as_dtype(np.floor(without_derivatives(place)), INDEX)
    low, high, share = _picked(rows, below), _picked(rows, np.minimum(below + 1, last)), place - below
    # Measuring from the nearer end, as NumPy does, is exact at both.
    result = where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    result = as_dtype(result if skips_nan else _nan_if_last(rows, result), np.result_type(a.dtype, operand(q)))
    return as_shape(result, fractions.shape + reduced_shape(a.shape, axes, keepdims))


implements(np.quantile)(lambda *args, **kwargs: _quantile(False, *args, **kwargs))
implements(np.nanquantile)(lambda *args, **kwargs: _quantile(True, *args, **kwargs))
implements(np.percentile)(lambda a, q, *args, **kwargs: _quantile(False, a, operand(q) / 100, *args, **kwargs))
implements(np.nanpercentile)(lambda a, q, *args, **kwargs: _quantile(True, a, operand(q) / 100, *args, **kwargs))


def _last_number(rows: Value) -> Value:
    """In each sorted column, where NaN comes last."""
    return np.maximum(np.sum(rows == rows, 0) - 1, 0)


def _picked(rows: Value, places: Value) -> Value:
    """From each column. The last axes of `places` broadcast against the columns'."""
    if math.prod(places.shape[places.ndim - rows.ndim + 1 :]) == 1:
        return take(rows, as_shape(places, places.shape[: places.ndim - rows.ndim + 1]), 0)
    columns = np.arange(math.prod(rows.shape[1:])).reshape(rows.shape[1:])
    return take(rows, places * columns.size + columns)


@implements(np.nanmedian)
def nanmedian(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    a = inexact_operand(a)
    axes = axes_of(a, axis)
    if not a.size:
        return np.mean(a, axes, keepdims=keepdims)
    rows = sort(merged_first(a, axes), 0)
    last = _last_number(rows)
    low, high = _picked(rows, last // 2), _picked(rows, (last + 1) // 2)
    return copy(as_shape(where(last % 2, (low + high) / 2, low), reduced_shape(a.shape, axes, keepdims)))


@implements(np.median)
def median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    a = inexact_operand(a)
    axes = axes_of(a, axis)
    rows = sort(merged_first(a, axes), 0)
    length = rows.shape[0]
    middle = np.mean(rows[(length - 1) // 2 : length // 2 + 1], 0)
    return copy(as_shape(_nan_if_last(rows, middle) if length else middle, reduced_shape(a.shape, axes, keepdims)))


def _nan_if_last(rows: Value, result: Value) -> Value:
    return where(np.isnan(rows[-1]), rows[-1], result)
