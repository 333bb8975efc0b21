"""The kin of the gamma and beta functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.special

from bibun.ops import special
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import require
from bibun.ops.primitive import PLAIN, Value, type_of
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import common_dtype
from bibun.ops.special import betaln, digamma, gammaln, xlog1py, xlogy
from bibun.scipy.rows import real_operand, refuse_options, stands_for
from bibun.scipy.special.ufuncs import Special, declare, series

_STIRLING = [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360]


def _stirling_error(a: Value) -> Value:
    """What Stirling's formula leaves out of `gammaln(a)`, for `a` of 12 or more."""
    return series(1 / np.square(a), _STIRLING) / a


def _twelve_factors(a: Value) -> Value:
    """`a (a + 1) ... (a + 11)`, with the factors in pairs."""
    outer = a * (a + 11)
    return math.prod((outer + j * (11 - j) for j in range(1, 6)), start=outer)


def log_gamma_ratio(a: Value, shift: Value) -> Value:
    """`gammaln(a + shift) - gammaln(a)` for positive numbers, with no cancellation for a large `a`."""
    small = where(a < 12, a, 1)
    large = where(a < 12, a + 12, a)
    far = (large - 0.5) * np.log1p(shift / large) + shift * (np.log(large + shift) - 1)
    far = far + (_stirling_error(large + shift) - _stirling_error(large))
    return far - where(a < 12, np.log(_twelve_factors(small + shift) / _twelve_factors(small)), 0)


def log_factorial(k: Value) -> Value:
    """For whole numbers. Compiled, this takes a fifth of the time of `gammaln`, which is called for each in turn."""
    if type(k) in PLAIN:
        return gammaln(k + 1)
    logarithm = np.log(where(k < 12, math.prod(where(k >= j, float(j), 1.0) for j in range(2, 12)), k))
    return where(k < 12, logarithm, (k + 0.5) * logarithm - k + (0.5 * math.log(2 * math.pi) + _stirling_error(k)))


def _gamma_density(a: Value, x: Value) -> Value:
    return np.exp(xlogy(a - 1, x) - x - gammaln(a))


def _beta_density(a: Value, b: Value, x: Value) -> Value:
    return np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


_STEPS = np.arange(-96, 64) / 24
_NODES = np.exp(math.pi / 2 * np.sinh(_STEPS))
_WEIGHTS = _NODES * np.cosh(_STEPS) * (math.pi / 2 / 24)


def _tail_integral(integrand: Callable[[Value], Value], rate: Value) -> Value:
    """From zero to infinity on the side of `rate`, about which the integrand decays, by the exp-sinh rule.

    The result is signed, so it is the same either way for an integrand whose whole integral is zero.
    """
    scale, shape = 1 / stop_gradient(rate), (-1, *(1,) * rate.ndim)
    return np.sum(integrand(_NODES.reshape(shape) * scale) * _WEIGHTS.reshape(shape), 0) * scale


def _in_doubles(slope: Callable[..., Value]) -> Callable[..., Value]:
    def converting(*operands: Value) -> Value:
        dtype = common_dtype(*map(type_of, operands))
        return as_dtype(slope(*(as_dtype(x, np.dtype(float)) for x in operands)), dtype)

    return converting


@_in_doubles
def _gamma_shape_slope(a: Value, x: Value) -> Value:
    """The derivative of `gammainc` in `a`: the density times its score, integrated in log x over the lighter tail."""
    is_flat = (x == 0) | np.isinf(x)
    x = where(is_flat, 1, x)
    is_upper, score = x > np.maximum(a, 1), np.log(x) - digamma(a)
    rate = where(is_upper, x - a + np.sqrt(x), -np.maximum(a - x, 0) - np.minimum(np.sqrt(x), a))
    tail = _tail_integral(lambda u: (score + u) * np.exp(a * u - x * np.expm1(np.minimum(u, 50))), rate)
    return where(is_flat, 0, -tail * np.exp(a * np.log(x) - x - gammaln(a)))


@_in_doubles
def _beta_shape_slope(a: Value, b: Value, x: Value, rest: Value) -> Value:
    """Likewise for `betainc`, in the logit of `x`. `rest` is `1 - x`."""
    is_flat = (x == 0) | (rest == 0)
    x, rest = where(is_flat, 0.5, x), where(is_flat, 0.5, rest)
    logit, slope, width = np.log(x) - np.log(rest), a * rest - b * x, np.sqrt((a + b) * x * rest)
    is_upper = x * (b + 1) > rest * (a + 1)
    rate = where(is_upper, np.maximum(-slope, 0) + np.minimum(width, b), -np.maximum(slope, 0) - np.minimum(width, a))
    centre, logarithm = digamma(a) - digamma(a + b), betaln(a, b)

    def integrand(u: Value) -> Value:
        low, high = special.log_expit(logit + u), special.log_expit(-logit - u)
        return (low - centre) * np.exp(a * low + b * high - logarithm)

    return where(is_flat, 0, -_tail_integral(integrand, rate))


def _beta_slopes(sign: int) -> tuple[Callable[..., Value], ...]:
    return (
        lambda a, b, x, y: sign * _beta_shape_slope(a, b, x, 1 - x),
        lambda a, b, x, y: -sign * _beta_shape_slope(b, a, 1 - x, x),
        lambda a, b, x, y: sign * _beta_density(a, b, x),
    )


def _inverse_beta_slopes(sign: int) -> tuple[Callable[..., Value], ...]:
    return (
        lambda a, b, p, x: -_beta_shape_slope(a, b, x, 1 - x) / _beta_density(a, b, x),
        lambda a, b, p, x: _beta_shape_slope(b, a, 1 - x, x) / _beta_density(a, b, x),
        lambda a, b, p, x: sign / _beta_density(a, b, x),
    )


def _inverse_gamma_slope(a: Value, p: Value, x: Value) -> Value:
    return -_gamma_shape_slope(a, x) / _gamma_density(a, x)


def student_log_density(df: Value, x: Value) -> Value:
    is_normal = np.isinf(df)
    df = where(is_normal, 1, df)
    constant = where(is_normal, -0.5 * math.log(2 * math.pi), log_gamma_ratio(df / 2, 0.5) - 0.5 * np.log(math.pi * df))
    square = np.square(x)
    return constant - where(is_normal, square, (df + 1) * np.log1p(square / df)) / 2


def _student_df_slope(df: Value, x: Value) -> Value:
    """Each tail is half of `betainc(df / 2, 1 / 2, df / (df + x²))`."""
    total = df + np.square(x)
    in_shape = _beta_shape_slope(df / 2, 0.5, df / total, np.square(x) / total)
    return where(np.isinf(total), 0, -np.sign(x) * in_shape / 4 - x / (2 * df) * np.exp(student_log_density(df, x)))


gammainc = declare("gammainc", lambda a, x, y: _gamma_shape_slope(a, x), lambda a, x, y: _gamma_density(a, x))
gammaincc = declare("gammaincc", lambda a, x, y: -_gamma_shape_slope(a, x), lambda a, x, y: -_gamma_density(a, x))
gammaincinv = declare("gammaincinv", _inverse_gamma_slope, lambda a, p, x: 1 / _gamma_density(a, x))
gammainccinv = declare("gammainccinv", _inverse_gamma_slope, lambda a, p, x: -1 / _gamma_density(a, x))
betainc, betaincc = declare("betainc", *_beta_slopes(1)), declare("betaincc", *_beta_slopes(-1))
betaincinv = declare("betaincinv", *_inverse_beta_slopes(1))
betainccinv = declare("betainccinv", *_inverse_beta_slopes(-1))
stdtr = declare("stdtr", lambda df, x, y: _student_df_slope(df, x), lambda df, x, y: np.exp(student_log_density(df, x)))
stdtrit = declare(
    "stdtrit",
    lambda df, p, x: -_student_df_slope(df, x) * np.exp(-student_log_density(df, x)),
    lambda df, p, x: np.exp(-student_log_density(df, x)),
)
binom: Special = declare(
    "binom",
    lambda n, k, y: y * (digamma(n + 1) - digamma(n - k + 1)),
    lambda n, k, y: y * (digamma(n - k + 1) - digamma(k + 1)),
)


@stands_for(scipy.special.polygamma)
def polygamma(n: Any, x: Any) -> Value:
    n, x = np.trunc(real_operand(n, "special.polygamma")), real_operand(x, "special.polygamma")
    order = np.maximum(n, 1) + 1
    return where(n == 0, digamma(x), (1 - 2 * (order % 2)) * special.gamma(order) * special.hurwitz_zeta(order, x))


@stands_for(scipy.special.multigammaln)
def multigammaln(a: Any, d: int) -> Value:
    a = real_operand(a, "special.multigammaln")
    if np.ndim(d) or int(d) != d:
        raise ValueError("d should be a positive integer (dimension)")
    require(~(a <= 0.5 * (d - 1)), f"condition a > 0.5 * (d-1) ({0.5 * (d - 1)}) not met")
    return d * (d - 1) / 4 * np.log(np.pi) + np.sum(gammaln(a[..., None] - np.arange(d, dtype=a.dtype) / 2), -1)


@stands_for(scipy.special.factorial)
def factorial(n: Any, exact: bool = False, extend: str = "zero") -> Value:
    refuse_options("special.factorial", exact=exact, extend=extend != "zero")
    n = as_dtype(real_operand(n, "special.factorial"), np.dtype(float))
    return where(n < 0, 0, special.gamma(n + 1))
