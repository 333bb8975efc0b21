"""Means, spreads and correlations."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops.complex_parts import adjoint, squared_size
from bibun.ops.cones import cone_root
from bibun.ops.elementwise import where
from bibun.ops.functions.reductions import axes_of, sum_
from bibun.ops.operands import array_operand, inexact_operand, numeric_dtype
from bibun.ops.primitive import Value
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype, as_order, as_shape, reduce_sum, spread_to
from bibun.ops.views import copy


def _count(a: Value, axis: Any, keepdims: bool, mask: Any) -> Value:
    if mask is True:
        return math.prod([a.shape[each] for each in axes_of(a, axis)])
    return sum_(spread_to(array_operand(mask), a.shape), axis, a.dtype, keepdims=keepdims)


@implements(np.mean)
def mean(a: Value, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True) -> Value:
    a = inexact_operand(a) if dtype is None else as_dtype(array_operand(a), numeric_dtype(dtype))
    if a.dtype.char == "e":  # A float16 total would overflow.
        return as_dtype(mean(a, axis, np.float32, keepdims=keepdims, where=where), a.dtype)
    if where is True:
        total = reduce_sum(a, axes=axes_of(a, axis), keepdims=bool(keepdims))
    else:
        total = sum_(a, axis, a.dtype, keepdims=keepdims, where=where)
    result = total / _count(a, axis, keepdims, where)
    return result if dtype is None else as_dtype(result, a.dtype)


def _spread(
    a: Value,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> tuple[Value, Value]:
    """The variance, and the deviations from the mean."""
    if correction is not None and ddof:
        raise ValueError(f"give ddof or correction, not both: got {ddof} and {correction}.")
    a = inexact_operand(a if dtype is None else as_dtype(array_operand(a), numeric_dtype(dtype)))
    # Subtract the mean first: E[x²] - E[x]² cancels to nothing in float32.
    deviations = a - mean(a, axis, keepdims=True, where=where)
    if where is not True:
        deviations = np.where(where, deviations, 0)
    freedom = _count(a.real, axis, keepdims, where) - (ddof if correction is None else correction)
    total = sum_(squared_size(deviations), axis, keepdims=keepdims)
    freedom = max(freedom, 0) if isinstance(freedom, int | float) else np.maximum(freedom, 0)
    return as_dtype(total / freedom, total.dtype), deviations


@implements(np.var)
def var(a: Value, *args: Any, **kwargs: Any) -> Value:
    return _spread(a, *args, **kwargs)[0]


@implements(np.std)
def std(a: Value, axis: Any = None, *args: Any, **kwargs: Any) -> Value:
    variance, deviations = _spread(a, axis, *args, **kwargs)
    return cone_root(variance, deviations, axes_of(deviations, axis))


def _skips_nan(function: Any, plain: Any) -> None:
    implements(function)(lambda a, *args, where=True, **kwargs: plain(a, *args, where=(a == a) & where, **kwargs))


_skips_nan(np.nanmean, mean)
_skips_nan(np.nanvar, var)
_skips_nan(np.nanstd, std)


@implements(np.average)
def average(a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False) -> Any:
    a = inexact_operand(a)
    if weights is None:
        result = mean(a, axis, keepdims=keepdims)
        total = np.asarray(_count(a, axis, keepdims, True), result.dtype)
    else:
        weights = array_operand(weights)
        weights = as_dtype(weights, np.result_type(a.dtype, weights.dtype))
        if weights.shape != a.shape:
            axes = () if axis is None else normalize_axis_tuple(axis, a.ndim)
            if axis is None or weights.shape != tuple(a.shape[each] for each in axes):
                raise ValueError(f"weights of shape {weights.shape} fit neither shape {a.shape} nor its axis {axis}.")
            shape = tuple(n if each in axes else 1 for each, n in enumerate(a.shape))
            weights = as_shape(as_order(weights, np.argsort(axes).tolist()), shape)
        total = sum_(weights, axis, keepdims=keepdims)
        result = sum_(a * weights, axis, keepdims=keepdims) / total
    return (result, copy(spread_to(total, result.shape))) if returned else result


@implements(np.cov)
def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Value:
    tables = [array_operand(table) for table in (m, y) if table is not None]
    if any(table.ndim > 2 for table in tables):
        raise ValueError(f"np.cov takes vectors or matrices, but got shapes {[table.shape for table in tables]}.")
    dtype = np.result_type(*tables, float)
    rows = np.concatenate([np.atleast_2d(table if rowvar else table.T) for table in tables], dtype=dtype)
    rows = rows - np.mean(rows, 1, keepdims=True)
    return np.squeeze(rows @ adjoint(rows) / max(rows.shape[1] - (int(not bias) if ddof is None else ddof), 0))


@implements(np.corrcoef)
def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Value:
    covariance = cov(x, y, rowvar)
    if not covariance.shape:
        return covariance / covariance
    spread = np.sqrt(np.diagonal(covariance).real)
    ratio = covariance / spread[:, None] / spread
    return where(np.abs(ratio) > 1, np.sign(ratio), ratio)
