"""Positions of extrema, sorting, searching and quantiles."""

from typing import Any

import numpy as np

from bibun.ops import sequences
from bibun.ops.elementwise import where
from bibun.ops.functions.reductions import axes_of, merged_first
from bibun.ops.functions.taking import one_axis, take, take_along_axis
from bibun.ops.gathering import INDEX, gather, require
from bibun.ops.layouts import by_rows, laid_out_by
from bibun.ops.operands import array_operand, float_operand, inexact_operand, operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import implements, unsupported
from bibun.ops.shaping import as_dtype, as_shape, reduced_shape
from bibun.ops.views import Mutable, copy, laid_out_like


def _position_of(function: Any, extremum: Any) -> None:
    @implements(function)
    def position(a: Value, axis: int | None = None, *, keepdims: bool = False) -> Value:
        values = without_derivatives(a)
        if not isinstance(values, Wrapper):
            return function(values, axis, keepdims=keepdims)
        x, along = one_axis(values, axis)
        length = x.shape[along]
        places = np.arange(length, dtype=INDEX).reshape(length, *(1,) * (x.ndim - along - 1))
        winners = (x == extremum(x, along, keepdims=True)) | (x != x)
        first = np.min(where(winners, places, length), along)
        return laid_out_by(as_shape(first, reduced_shape(a.shape, axes_of(a, axis), keepdims)), by_rows)


_position_of(np.argmax, np.max)
_position_of(np.argmin, np.min)


@implements(np.argsort)
def argsort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    """Stable, which satisfies every `kind`, unless `a` stands for a plain array: its ties must fall as eagerly."""
    is_plain = isinstance(a, Wrapper) and a.level < 0
    a, axis = one_axis(without_derivatives(a), axis)
    return sequences.argsort(a, axis=axis, kind=kind if is_plain and not stable else "stable")


@implements(np.sort)
def sort(a: Value, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Value:
    result = take_along_axis(a, argsort(a, axis, stable=True), axis)
    return laid_out_like(a, result) if isinstance(a, Mutable) and axis is not None else result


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
    found: Value = np.zeros(v.shape, INDEX)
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


@implements(np.quantile)
def quantile(a: Any, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Value:
    if method != "linear":
        raise unsupported(f"quantiles with method={method!r}")
    a, fractions = float_operand(a), float_operand(q)
    require((fractions >= 0) & (fractions <= 1), "quantiles must lie in [0, 1], and percentiles in [0, 100].")
    axes = axes_of(a, axis)
    rows = sort(merged_first(a, axes), 0)
    place = fractions * (len(rows) - 1)
    below = as_dtype(np.floor(without_derivatives(place)), INDEX)
    low, high = take(rows, below, 0), take(rows, np.minimum(below + 1, len(rows) - 1), 0)
    share = as_shape(place - below, place.shape + (1,) * (rows.ndim - 1))
    # Measuring from the nearer end, as NumPy does, is exact at both.
    result = where(share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share))
    result = as_dtype(_nan_if_last(rows, result), np.result_type(a.dtype, operand(q)))
    return as_shape(result, place.shape + reduced_shape(a.shape, axes, keepdims))


@implements(np.percentile)
def percentile(a: Any, q: Any, axis: Any = None, **options: Any) -> Value:
    return quantile(a, operand(q) / 100, axis, **options)


@implements(np.median)
def median(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    a = inexact_operand(a)
    axes = axes_of(a, axis)
    rows = sort(merged_first(a, axes), 0)
    length = len(rows)
    middle = np.mean(rows[(length - 1) // 2 : length // 2 + 1], 0)
    return copy(as_shape(_nan_if_last(rows, middle) if length else middle, reduced_shape(a.shape, axes, keepdims)))


def _nan_if_last(rows: Value, result: Value) -> Value:
    return where(np.isnan(rows[-1]), rows[-1], result)
