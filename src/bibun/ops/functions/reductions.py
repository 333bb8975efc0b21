"""Sums, means and extrema."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.primitive import Shape, Value
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype, reduce_sum


def _axes(a: Value, axis: Any) -> Shape:
    return tuple(range(a.ndim) if axis is None else sorted(normalize_axis_tuple(axis, a.ndim)))


@implements(np.sum)
def sum_(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    if dtype is not None or a.dtype.kind != "f":
        a = as_dtype(a, np.zeros(0, a.dtype).sum(dtype=dtype).dtype)
    return reduce_sum(a, axes=_axes(a, axis), keepdims=keepdims)


@implements(np.mean)
def mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    if dtype is None and a.dtype.kind != "f":
        dtype = np.float64
    return sum_(a, axis, dtype, keepdims=keepdims) / math.prod(a.shape[each] for each in _axes(a, axis))


@implements(np.max, np.amax)
def max_(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return reduce_max(a, axes=_axes(a, axis), keepdims=keepdims)


@implements(np.min, np.amin)
def min_(a: Value, axis: Any = None, *, keepdims: bool = False) -> Value:
    return reduce_min(a, axes=_axes(a, axis), keepdims=keepdims)
