"""Functions that are defined by integrals: the error function's kin, and exponential and elliptic integrals."""

import math

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.primitive import Value
from bibun.ops.special import erf
from bibun.scipy.special.ufuncs import Special, declare, declare_complex, formula_for, series

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
_ODD_FACTORIALS = [math.prod(range(1, 2 * k + 2, 2)) for k in range(14)]


def _less_twice_product(x: Value, y: Value, limit: complex) -> Value:
    """`limit - 2xy`, for a function that tends to `limit / 2x`. Far out that cancels, so its series takes over."""
    is_far = (np.abs(x) > (12 if np.finfo(y.dtype).bits == 64 else 4.5)) & (np.imag(x) >= 0)
    u = 0.5 / np.square(where(is_far, x, 1))
    return where(is_far, -limit * u * series(u, _ODD_FACTORIALS), limit - 2 * x * y)


dawsn = declare("dawsn", lambda x, y: _less_twice_product(x, y, 1))
wofz = declare_complex("wofz", lambda z, w: _less_twice_product(z, w, 1j * _TWO_OVER_ROOT_PI))
erfi = declare("erfi", lambda x, y: _TWO_OVER_ROOT_PI * np.exp(x * x), takes_complex=True)
erfcinv = declare("erfcinv", lambda x, y: np.exp(y * y) / -_TWO_OVER_ROOT_PI)
owens_t = declare(
    "owens_t",
    lambda h, a, y: np.exp(-0.5 * h * h) * erf(a * h * math.sqrt(0.5)) / -math.sqrt(8 * math.pi),
    lambda h, a, y: np.exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a)),
)
exp1 = declare("exp1", lambda x, y: -np.exp(-x) / x, takes_complex=True)
expi = declare("expi", lambda x, y: np.exp(x) / x, takes_complex=True)

_ELLIPTIC = [math.pi / 2 * (math.comb(2 * k, k) / 4**k) ** 2 for k in range(1, 19)]
"""The series of K(m), less its constant."""
_K_SLOPE = [k * each for k, each in enumerate(_ELLIPTIC, 1)]
_E_SLOPE = [k * each / (1 - 2 * k) for k, each in enumerate(_ELLIPTIC, 1)]


def _over_m(top: Value, m: Value, near_zero: list[float]) -> Value:
    is_near = np.abs(m) < 0.1
    return where(is_near, series(where(is_near, m, 0), near_zero), top / (2 * where(is_near, 1, m)))


ellipk: Special = declare("ellipk", lambda m, y: _over_m(ellipe(m) / (1 - m) - y, m, _K_SLOPE))
ellipe: Special = declare("ellipe", lambda m, y: _over_m(y - ellipk(m), m, _E_SLOPE))


@formula_for("exprel")
def exprel(x: Value) -> Value:
    is_near = np.abs(x) < 0.25
    near = series(where(is_near, x, 0), [1 / math.factorial(k + 1) for k in range(14)])
    return where(is_near, near, where(x == np.inf, np.inf, np.expm1(x) / where(is_near, 1, x)))
