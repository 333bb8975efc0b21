"""Distinct values, membership and histograms."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.functions.ordering import searchsorted, sort
from bibun.ops.functions.queries import from_contents, leave_to_numpy
from bibun.ops.functions.taking import take
from bibun.ops.gathering import INDEX, require, scatter
from bibun.ops.operands import array_operand, float_operand, operand, without_derivatives
from bibun.ops.primitive import Value, type_of
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype

_REMEDY = "Call it outside, or use np.sort or np.isin, which keep the shape."
_FEW = 16
"""Up to this many candidates, comparing with each is quicker than sorting them."""


@implements(np.unique)
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Of equal elements, the first has the derivative."""
    leave_to_numpy("np.unique", ar)
    first, *others = from_contents(
        "np.unique", lambda values: np.unique(values, True, True, True, axis, equal_nan=equal_nan)[1:], ar, _REMEDY
    )
    flags = (return_index, return_inverse, return_counts)
    extras = [each for each, flag in zip((first, *others), flags, strict=True) if flag]
    return (take(ar, first, axis), *extras) if extras else take(ar, first, axis)


def _named_unique(function: Any, **flags: bool) -> None:
    implements(function)(lambda x: type(function([0]))(*unique(x, equal_nan=False, **flags)))


implements(np.unique_values)(lambda x: unique(x, equal_nan=False))
_named_unique(np.unique_counts, return_counts=True)
_named_unique(np.unique_inverse, return_inverse=True)
_named_unique(np.unique_all, return_index=True, return_inverse=True, return_counts=True)


@implements(np.isin)
def isin(
    element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Value:
    x, candidates = without_derivatives(element), without_derivatives(test_elements).ravel()
    if len(candidates) <= _FEW:
        found = np.any(x[..., None] == candidates, -1)
    else:
        candidates = sort(candidates)
        found = take(candidates, searchsorted(candidates, x), mode="clip") == x
    return ~found if invert else found


def _count_by_rule(x: Value, rule: str, limits: Any) -> int:
    """Only the count is NumPy's to find, since the edges move with the extremes."""
    name = f"bins={rule!r}"
    leave_to_numpy(name, x)
    [edges] = from_contents(
        name, lambda values: [np.histogram_bin_edges(values, rule, limits)], x, "Give the number of bins."
    )
    return len(edges) - 1


def _edges(x: Value, bins: Any, limits: Any) -> Value:
    if isinstance(bins, str):
        bins = _count_by_rule(x, bins, limits)
    if np.ndim(bins := operand(bins)):
        if bins.ndim != 1:
            raise ValueError(f"a histogram's bins are a count or a vector of edges, but they have shape {bins.shape}.")
        require(~(bins[1:] < bins[:-1]), "a histogram's edges must not fall.")
        return bins
    if operator.index(bins) < 1:
        raise ValueError(f"a histogram needs at least one bin, but got {bins}.")
    low, high = map(operand, ((np.min(x), np.max(x)) if x.size else (0, 1)) if limits is None else limits)
    require(np.isfinite(low) & np.isfinite(high) & (low <= high), "a histogram's range must be finite, and in order.")
    half = 0.5 if type_of(low).weak and type_of(high).weak else np.result_type(low, high, 1.0).type(0.5)
    margin = (low == high) * half  # An empty range is widened, in its own precision.
    return np.linspace(low - margin, high + margin, operator.index(bins) + 1, dtype=np.result_type(low, high, x, 1.0))


def _counted(columns: Sequence[Value], edges: Sequence[Value], weights: Any, density: bool | None) -> Value:
    """The last bin includes its upper edge. Points outside go to a spare bin."""
    shape = tuple(len(each) - 1 for each in edges)
    index: Value = 0
    is_inside: Value = True
    for x, own in zip(columns, edges, strict=True):
        index = index * (len(own) - 1) + np.minimum(searchsorted(own, x, "right"), len(own) - 1) - 1
        is_inside = is_inside & (x >= own[0]) & (x <= own[-1])
    amounts = np.ones(columns[0].shape, INDEX) if weights is None else array_operand(weights)
    if amounts.shape != columns[0].shape:
        raise ValueError(f"weights of shape {amounts.shape} do not fit points of shape {columns[0].shape}.")
    size = math.prod(shape)
    counts = scatter(np.zeros(size + 1, amounts.dtype), where(is_inside, index, size), amounts, add=True)
    result = counts[:size].reshape(shape)
    if not density:
        return result.copy()
    for axis, own in enumerate(edges):
        result = result / as_dtype(np.diff(own), np.dtype(float)).reshape(-1, *(1,) * (len(shape) - axis - 1))
    return result / np.sum(counts[:size])


@implements(np.histogram_bin_edges)
def histogram_bin_edges(a: Any, bins: Any = 10, range: Any = None) -> Value:
    return _edges(array_operand(a).ravel(), bins, range)


@implements(np.histogram)
def histogram(a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None) -> tuple:
    if isinstance(bins, str) and weights is not None:
        raise TypeError(f"bins={bins!r} takes no weights; give the number of bins.")
    edges = histogram_bin_edges(a, bins, range)
    return _counted([array_operand(a)], [edges], weights, density), edges


@implements(np.histogramdd)
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple:
    table = float_operand(sample)
    columns = [table] if table.ndim == 1 else list(table if isinstance(sample, list | tuple) else table.T)
    bins = bins if np.iterable(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    if not len(columns) == len(bins) == len(limits):
        raise ValueError(f"{len(columns)} coordinates need as many bins and ranges, not {len(bins)} and {len(limits)}.")
    wide = np.dtype(float)
    edges = [
        _edges(x if ends is None else as_dtype(x, wide), n, ends)
        for x, n, ends in zip(columns, bins, limits, strict=True)
    ]
    weights = None if weights is None else as_dtype(array_operand(weights), wide)
    return as_dtype(_counted(columns, edges, weights, density), wide), edges


@implements(np.histogram2d)
def histogram2d(
    x: Any, y: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple:
    counts, edges = histogramdd(
        [x, y], [bins] * 2 if hasattr(bins, "__len__") and len(bins) > 2 else bins, range, density, weights
    )
    return counts, *edges
