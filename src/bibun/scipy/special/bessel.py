"""The Bessel functions. Each derivative is a sum of neighbouring orders."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from bibun.ops.elementwise import where
from bibun.ops.operands import array_operand, inexact_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype
from bibun.scipy.rows import real_operand, stands_for
from bibun.scipy.special.ufuncs import Special, declare, declare_complex, formula_for, series

_OVER_X = [1 / (2 * 4**k * math.factorial(k) * math.factorial(k + 1)) for k in range(10)]
"""The series of I₁(x) / x in x², and of J₁(x) / x in -x²."""


def _over_x(x: Value, y: Value, sign: int, *, is_scaled: bool = False) -> Value:
    """`y / x` for a function of the first order, smooth through zero. The general orders take ten times as long."""
    is_near = np.abs(x) < 0.5
    near = series(sign * np.square(where(is_near, x, 0)), _OVER_X)
    return where(is_near, near * np.exp(-np.abs(x)) if is_scaled else near, y / where(is_near, 1, x))


j0: Special = declare("j0", lambda x, y: -j1(x))
j1: Special = declare("j1", lambda x, y: j0(x) - _over_x(x, y, -1))
y0: Special = declare("y0", lambda x, y: -y1(x))
y1: Special = declare("y1", lambda x, y: y0(x) - y / x)
i0: Special = declare("i0", lambda x, y: i1(x))
i1: Special = declare("i1", lambda x, y: i0(x) - _over_x(x, y, 1))
k0: Special = declare("k0", lambda x, y: -k1(x))
k1: Special = declare("k1", lambda x, y: -k0(x) - y / x)
i0e: Special = declare("i0e", lambda x, y: i1e(x) - np.sign(x) * y)
i1e: Special = declare("i1e", lambda x, y: i0e(x) - _over_x(x, y, 1, is_scaled=True) - np.sign(x) * y)
k0e: Special = declare("k0e", lambda x, y: y - k1e(x))
k1e: Special = declare("k1e", lambda x, y: y - k0e(x) - y / x)

jv: Special = declare("jv", None, lambda v, x, y: (jv(v - 1, x) - jv(v + 1, x)) / 2, takes_complex=True)
yv: Special = declare("yv", None, lambda v, x, y: (yv(v - 1, x) - yv(v + 1, x)) / 2, takes_complex=True)
iv: Special = declare("iv", None, lambda v, x, y: (iv(v - 1, x) + iv(v + 1, x)) / 2, takes_complex=True)
kv: Special = declare("kv", None, lambda v, x, y: (kv(v - 1, x) + kv(v + 1, x)) / -2, takes_complex=True)
ive: Special = declare("ive", None, lambda v, x, y: (ive(v - 1, x) + ive(v + 1, x)) / 2 - np.sign(x) * y)
kve: Special = declare("kve", None, lambda v, x, y: y - (kve(v - 1, x) + kve(v + 1, x)) / 2)
hankel1: Special = declare_complex("hankel1", None, lambda v, x, y: (hankel1(v - 1, x) - hankel1(v + 1, x)) / 2)
hankel2: Special = declare_complex("hankel2", None, lambda v, x, y: (hankel2(v - 1, x) - hankel2(v + 1, x)) / 2)
# The scale of these two is 1 on the real axis.
formula_for("jve")(lambda v, x: jv(v, x))
formula_for("yve")(lambda v, x: yv(v, x))
formula_for("yn")(lambda n, x: yv(np.trunc(n), x))
formula_for("kn")(lambda n, x: kv(np.trunc(n), x))


def _derivative_of(function: Special, name: str, lower: int, higher: int) -> Callable[..., Value]:
    """`lower` and `higher` are the signs of the two neighbours in the first derivative."""

    def derivative(v: Any, z: Any, n: int = 1) -> Value:
        if operator.index(n) < 0:
            raise ValueError("n must be a non-negative integer")
        v, z = array_operand(v), inexact_operand(z)
        weights = [math.comb(n, k) * lower ** (n - k) * higher**k / 2**n for k in range(n + 1)]
        return sum(weight * function(v + (2.0 * k - n), z) for k, weight in enumerate(weights))

    return stands_for(getattr(scipy.special, name))(derivative)


jvp, yvp = _derivative_of(jv, "jvp", 1, -1), _derivative_of(yv, "yvp", 1, -1)
ivp, kvp = _derivative_of(iv, "ivp", 1, 1), _derivative_of(kv, "kvp", -1, -1)


def _spherical_j(n: Value, x: Value) -> Value:
    is_near = np.abs(x) < 0.5
    near, far = where(is_near, x, 0), where(is_near, 1, np.abs(x))
    total: Value = 1.0
    for k in range(9, 0, -1):
        total = 1 - total * np.square(near) / (2 * k * (2 * n + 2 * k + 1))
    lead = (near / 2) ** n * (math.sqrt(math.pi) / 2 / scipy.special.gamma(n + 1.5))
    outer = where(np.isinf(x), 0, np.sqrt(math.pi / 2 / far) * jv(n + 0.5, far))
    return where(is_near, lead * total, where((x < 0) & (n % 2 == 1), -outer, outer))


def _spherical_y(n: Value, x: Value) -> Value:
    size = np.abs(x)
    outer = where(np.isinf(x), 0, np.sqrt(math.pi / 2 / size) * yv(n + 0.5, size))
    return where((x < 0) & (n % 2 == 0), -outer, outer)


def _spherical(name: str, function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    @np.errstate(all="ignore")
    def spherical(n: Any, z: Any, derivative: bool = False) -> Value:
        z = real_operand(z, f"special.{name}")
        n, x = np.trunc(as_dtype(array_operand(n), np.dtype(float))), as_dtype(z, np.dtype(float))
        if derivative:
            y = (where(n == 0, 0, n * function(np.maximum(n - 1, 0), x)) - (n + 1) * function(n + 1, x)) / (2 * n + 1)
        else:
            y = function(n, x)
        return where(n < 0, np.nan, y)

    return stands_for(getattr(scipy.special, name))(spherical)


spherical_jn, spherical_yn = _spherical("spherical_jn", _spherical_j), _spherical("spherical_yn", _spherical_y)
