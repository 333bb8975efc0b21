"""Sums of exponentials, shifted by their largest term so that none overflows; and the inverse of `w * exp(w)`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.special

from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import INDEX
from bibun.ops.operands import operand
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import Elementwise
from bibun.scipy.rows import real_operand, stands_for


def _shift(x: Value, axis: Any) -> Value:
    if not x.size:
        return np.zeros((), x.dtype)
    top = np.max(stop_gradient(x), axis, keepdims=True)
    return where(np.isfinite(top), top, 0)


@stands_for(scipy.special.logsumexp)
@np.errstate(all="ignore")
def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False) -> Any:
    a = real_operand(a, "special.logsumexp")
    if b is None:
        a = np.atleast_1d(a)
        shift = _shift(a, axis)
        # The largest term is 1. Taking that out keeps the digits of a result that is near zero.
        terms, is_top = np.exp(a - shift), a == shift
        rest = np.sum(terms - is_top, axis, keepdims=True) + (np.sum(is_top, axis, a.dtype, keepdims=True) - 1)
        is_empty = rest == -1
        result, sign = where(is_empty, -np.inf, np.log1p(rest) + shift), np.sign(rest + 1)
    else:
        dtype = np.result_type(a, operand(b))
        a, b = (as_dtype(np.atleast_1d(x), dtype) for x in np.broadcast_arrays(a, real_operand(b, "special.logsumexp")))
        shift = _shift(where(b == 0, -np.inf, a), axis)
        # A term whose weight is zero adds nothing, however large it is, but that weight still has a derivative.
        exponents = where(b == 0, np.fmin(a - shift, math.floor(math.log(np.finfo(dtype).max))), a - shift)
        total = np.sum(b * np.exp(exponents), axis, keepdims=True)
        result, sign = (
            where(total == 0, -np.inf, np.log(np.abs(total) if return_sign else total) + shift),
            np.sign(total),
        )
    if not keepdims:
        result, sign = np.squeeze(result, axis)[()], np.squeeze(sign, axis)[()]
    return (result, sign) if return_sign else result


@stands_for(scipy.special.softmax)
def softmax(x: Any, axis: Any = None) -> Value:
    x = real_operand(x, "special.softmax")
    terms = np.exp(x - np.max(stop_gradient(x), axis, keepdims=True))
    return terms / np.sum(terms, axis, keepdims=True)


@stands_for(scipy.special.log_softmax)
@np.errstate(divide="ignore")
def log_softmax(x: Any, axis: Any = None) -> Value:
    x = real_operand(x, "special.log_softmax")
    shifted = x - _shift(x, axis)
    return shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True))


class Lambert(Elementwise):
    """Its operands are the point, the branch and the tolerance."""

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [np.dtype(complex), INDEX, np.dtype(float), np.dtype(complex)]


_lambert = Lambert(scipy.special.lambertw, [lambda z, k, tol, w: 1 / (z + np.exp(w)), None, None], "lambertw")


@stands_for(scipy.special.lambertw)
def lambertw(z: Any, k: Any = 0, tol: Any = 1e-8) -> Value:
    return _lambert(as_dtype(operand(z), np.dtype(complex)), as_dtype(operand(k), INDEX), operand(tol))
