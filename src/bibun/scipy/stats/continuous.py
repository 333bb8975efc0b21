"""The continuous families, in their standard forms. Each tail has a formula of its own, so that it keeps its digits."""

import functools
import math
from typing import Any

import numpy as np

from bibun.ops.elementwise import sigmoid, stop_gradient, where
from bibun.ops.primitive import Value
from bibun.ops.special import betaln, digamma, erf, erfcx, erfinv, gamma, gammaln, log_ndtr, ndtr, ndtri, xlog1py, xlogy
from bibun.scipy.special import gamma as incomplete
from bibun.scipy.special.gamma import gammainc, gammaincc, gammainccinv, gammaincinv, stdtr, stdtrit
from bibun.scipy.special.integrals import erfcinv, owens_t
from bibun.scipy.stats.families import Formula, declare

_LOG_ROOT_TWO_PI, _LOG_TWO, _ROOT_HALF = 0.5 * math.log(2 * math.pi), math.log(2), math.sqrt(0.5)
_POSITIVE = (0.0, np.inf)


def _constant(value: float) -> Formula:
    return lambda *shapes: np.float64(value)


def _symmetric(**formulas: Formula) -> dict[str, Any]:
    """With the upper tail of a distribution that is symmetric about zero."""
    mirrored = {
        "sf": lambda x, *shapes: formulas["cdf"](-x, *shapes),
        "isf": lambda p, *shapes: -formulas["ppf"](p, *shapes),
    }
    if "logcdf" in formulas:
        mirrored["logsf"] = lambda x, *shapes: formulas["logcdf"](-x, *shapes)
    return formulas | mirrored


def _log_complement(logarithm: Value) -> Value:
    """`log(1 - exp(logarithm))`."""
    return where(logarithm > -_LOG_TWO, np.log(-np.expm1(logarithm)), np.log1p(-np.exp(logarithm)))


def _of_hazard(hazard: Formula, inverse: Formula) -> dict[str, Any]:
    """The tails of a distribution whose survival function is `exp(-hazard(x))`."""
    return {
        "cdf": lambda *values: -np.expm1(-hazard(*values)),
        "sf": lambda *values: np.exp(-hazard(*values)),
        "logcdf": lambda *values: _log_complement(-hazard(*values)),
        "logsf": lambda *values: -hazard(*values),
        "ppf": lambda p, *shapes: inverse(-np.log1p(-p), *shapes),
        "isf": lambda p, *shapes: inverse(-np.log(p), *shapes),
    }


def _log_normal(x: Value) -> Value:
    return -0.5 * np.square(x) - _LOG_ROOT_TWO_PI


declare(
    "norm",
    **_symmetric(logpdf=_log_normal, cdf=ndtr, logcdf=log_ndtr, ppf=ndtri),
    mean=_constant(0),
    var=_constant(1),
    entropy=_constant(_LOG_ROOT_TWO_PI + 0.5),
)
declare(
    "halfnorm",
    support=_POSITIVE,
    logpdf=lambda x: _log_normal(x) + _LOG_TWO,
    cdf=lambda x: erf(x * _ROOT_HALF),
    sf=lambda x: 2 * ndtr(-x),
    ppf=lambda p: erfinv(p) / _ROOT_HALF,
    isf=lambda p: erfcinv(p) / _ROOT_HALF,
    mean=_constant(math.sqrt(2 / math.pi)),
    var=_constant(1 - 2 / math.pi),
)
declare(
    "lognorm",
    "s",
    _POSITIVE,
    is_open=True,
    logpdf=lambda x, s: _log_normal(np.log(x) / s) - np.log(x) - np.log(s),
    cdf=lambda x, s: ndtr(np.log(x) / s),
    sf=lambda x, s: ndtr(-np.log(x) / s),
    logcdf=lambda x, s: log_ndtr(np.log(x) / s),
    logsf=lambda x, s: log_ndtr(-np.log(x) / s),
    ppf=lambda p, s: np.exp(s * ndtri(p)),
    isf=lambda p, s: np.exp(-s * ndtri(p)),
    mean=lambda s: np.exp(s * s / 2),
    var=lambda s: np.exp(s * s) * np.expm1(s * s),
    entropy=lambda s: np.log(s) + (_LOG_ROOT_TWO_PI + 0.5),
)
declare(
    "t",
    "df",
    **_symmetric(
        logpdf=lambda x, df: incomplete.student_log_density(df, x),
        cdf=lambda x, df: stdtr(df, x),
        ppf=lambda p, df: stdtrit(df, p),
    ),
    mean=lambda df: where(df > 1, 0.0, np.inf),
    var=lambda df: where(df > 2, 1 / (1 - 2 / df), where(df > 1, np.inf, np.nan)),
)
declare(
    "expon",
    support=_POSITIVE,
    logpdf=np.negative,
    **_of_hazard(lambda x: x, lambda hazard: hazard),
    mean=_constant(1),
    var=_constant(1),
    entropy=_constant(1),
)
declare(
    "weibull_min",
    "c",
    _POSITIVE,
    logpdf=lambda x, c: np.log(c) + xlogy(c - 1, x) - x**c,
    **_of_hazard(np.power, lambda hazard, c: hazard ** (1 / c)),
    mean=lambda c: gamma(1 + 1 / c),
    var=lambda c: gamma(1 + 2 / c) - np.square(gamma(1 + 1 / c)),
)
declare(
    "rayleigh",
    support=_POSITIVE,
    is_open=True,
    logpdf=lambda x: np.log(x) - 0.5 * x * x,
    **_of_hazard(lambda x: 0.5 * x * x, lambda hazard: np.sqrt(2 * hazard)),
    mean=_constant(math.sqrt(math.pi / 2)),
    var=_constant(2 - math.pi / 2),
)
declare(
    "pareto",
    "b",
    (1.0, np.inf),
    logpdf=lambda x, b: np.log(b) - (b + 1) * np.log(x),
    **_of_hazard(lambda x, b: b * np.log(x), lambda hazard, b: np.exp(hazard / b)),
)


def _gumbel_exponent(x: Value) -> Value:
    """`exp(-x)`, capped where the probabilities are 0 or 1 already: an overflow would make their slopes NaN."""
    return np.exp(np.minimum(-x, 100))


declare(
    "gumbel_r",
    pdf=lambda x: _gumbel_exponent(x) * np.exp(-_gumbel_exponent(x)),
    logpdf=lambda x: -x - np.exp(-x),
    cdf=lambda x: np.exp(-_gumbel_exponent(x)),
    sf=lambda x: -np.expm1(-_gumbel_exponent(x)),
    logcdf=lambda x: -np.exp(-x),
    ppf=lambda p: -np.log(-np.log(p)),
    isf=lambda p: -np.log(-np.log1p(-p)),
    mean=_constant(np.euler_gamma),
    var=_constant(math.pi**2 / 6),
)


def _gamma(unit: float) -> dict[str, Any]:
    """The gamma distribution, with its point and its shape both counted in halves for chi-squared."""
    return {
        "logpdf": lambda x, a: xlogy(a / unit - 1, x / unit) - x / unit - (gammaln(a / unit) + math.log(unit)),
        "cdf": lambda x, a: gammainc(a / unit, x / unit),
        "sf": lambda x, a: gammaincc(a / unit, x / unit),
        "ppf": lambda p, a: unit * gammaincinv(a / unit, p),
        "isf": lambda p, a: unit * gammainccinv(a / unit, p),
        "mean": lambda a: a,
        "var": lambda a: unit * a,
        "entropy": lambda a: a / unit + gammaln(a / unit) + (1 - a / unit) * digamma(a / unit) + math.log(unit),
    }


declare("gamma", "a", _POSITIVE, **_gamma(1))
declare("chi2", "df", _POSITIVE, **_gamma(2))
declare(
    "invgamma",
    "a",
    _POSITIVE,
    is_open=True,
    logpdf=lambda x, a: -(a + 1) * np.log(x) - 1 / x - gammaln(a),
    cdf=lambda x, a: gammaincc(a, 1 / x),
    sf=lambda x, a: gammainc(a, 1 / x),
    ppf=lambda p, a: 1 / gammainccinv(a, p),
    isf=lambda p, a: 1 / gammaincinv(a, p),
)
declare(
    "beta",
    "a b",
    (0.0, 1.0),
    logpdf=lambda x, a, b: xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b),
    cdf=lambda x, a, b: incomplete.betainc(a, b, x),
    sf=lambda x, a, b: incomplete.betaincc(a, b, x),
    ppf=lambda p, a, b: incomplete.betaincinv(a, b, p),
    isf=lambda p, a, b: incomplete.betainccinv(a, b, p),
    mean=lambda a, b: a / (a + b),
    var=lambda a, b: a * b / (np.square(a + b) * (a + b + 1)),
    entropy=lambda a, b: betaln(a, b) - (a - 1) * digamma(a) - (b - 1) * digamma(b) + (a + b - 2) * digamma(a + b),
)
declare(
    "uniform",
    support=(0.0, 1.0),
    logpdf=lambda x: x * 0,
    cdf=lambda x: x,
    sf=lambda x: 1 - x,
    ppf=lambda p: p,
    isf=lambda p: 1 - p,
    mean=_constant(0.5),
    var=_constant(1 / 12),
    entropy=_constant(0),
)
declare(
    "laplace",
    **_symmetric(
        logpdf=lambda x: -np.abs(x) - _LOG_TWO,
        cdf=lambda x: where(x > 0, 1 - 0.5 * np.exp(-x), 0.5 * np.exp(x)),
        logcdf=lambda x: where(x > 0, np.log1p(-0.5 * np.exp(-x)), x - _LOG_TWO),
        ppf=lambda p: where(p > 0.5, -np.log(2 * (1 - p)), np.log(2 * p)),
    ),
    mean=_constant(0),
    var=_constant(2),
    entropy=_constant(1 + _LOG_TWO),
)
declare(
    "logistic",
    **_symmetric(
        logpdf=lambda x: -np.logaddexp(0, x) - np.logaddexp(0, -x),
        cdf=sigmoid,
        logcdf=lambda x: -np.logaddexp(0, -x),
        ppf=lambda p: np.log(p) - np.log1p(-p),
    ),
    mean=_constant(0),
    var=_constant(math.pi**2 / 3),
    entropy=_constant(2),
)


def _log_cauchy(x: Value) -> Value:
    is_huge = np.abs(x) > 1e100  # Its square could overflow.
    size = where(is_huge, np.abs(x) - 1, np.square(x))
    return np.log1p(size) * where(is_huge, -2.0, -1.0) - math.log(math.pi)


def _cauchy_quantile(p: Value) -> Value:
    tail = where(p < 0.5, -1 / np.tan(math.pi * p), 1 / np.tan(math.pi * (1 - p)))
    return where(np.abs(p - 0.5) < 0.25, np.tan(math.pi * (p - 0.5)), tail)


declare(
    "cauchy",
    **_symmetric(logpdf=_log_cauchy, cdf=lambda x: np.arctan2(1, -x) / math.pi, ppf=_cauchy_quantile),
    pdf=lambda x: 1 / (math.pi * (1 + x * x)),
    entropy=_constant(math.log(4 * math.pi)),
)
declare(
    "halfcauchy",
    support=_POSITIVE,
    logpdf=lambda x: _log_cauchy(x) + _LOG_TWO,
    cdf=lambda x: np.arctan(x) * (2 / math.pi),
    sf=lambda x: np.arctan2(1, x) * (2 / math.pi),
    ppf=lambda p: np.tan(math.pi / 2 * p),
    isf=lambda p: 1 / np.tan(math.pi / 2 * p),
)


def _log_delayed(x: Value, k: Value) -> Value:
    """`exp(1 / 2K² - x / K) Φ(x - 1 / K)`. On its left one factor overflows and one vanishes, so they are merged."""
    z = x - 1 / k
    left = np.log(0.5 * erfcx(where(z < 0, z, 0) * -_ROOT_HALF)) - 0.5 * x * x
    return where(z < 0, left, (0.5 / k - x) / k + np.log(ndtr(where(z < 0, 0, z))))


declare(
    "exponnorm",
    "K",
    logpdf=lambda x, k: _log_delayed(x, k) - np.log(k),
    cdf=lambda x, k: ndtr(x) - np.exp(_log_delayed(x, k)),
    sf=lambda x, k: ndtr(-x) + np.exp(_log_delayed(x, k)),
    mean=lambda k: k,
    var=lambda k: 1 + k * k,
)

_LAGUERRE = np.polynomial.laguerre.laggauss(40)


def _log_skewed(x: Value, a: Value) -> Value:
    return _log_normal(x) + log_ndtr(a * x) + _LOG_TWO


def _skewed_cdf(x: Value, a: Value) -> Value:
    """Φ(x) - 2 T(x, a) cancels in the light tail, which is ∫ₐ^∞ exp(-x² (1 + t²) / 2) / π (1 + t²) dt instead."""
    is_light = (x < 0) & (a * x < -2)
    square, slant = (where(is_light, each, 1)[..., None] for each in (x * x, a))
    t_squared = slant * slant + 2 * _LAGUERRE[0] / square
    terms = _LAGUERRE[1] * np.exp(-0.5 * square * (1 + slant * slant)) / (square * np.sqrt(t_squared) * (1 + t_squared))
    return where(is_light, np.sum(terms, -1) / math.pi, ndtr(x) - 2 * owens_t(x, a))


declare(
    "skewnorm",
    "a",
    is_valid=np.isfinite,
    logpdf=_log_skewed,
    pdf=lambda x, a: 2 * np.exp(_log_normal(x)) * ndtr(a * x),
    cdf=_skewed_cdf,
    sf=lambda x, a: _skewed_cdf(-x, -a),
    mean=lambda a: a * np.sqrt(2 / math.pi / (1 + a * a)),
    var=lambda a: 1 - 2 / math.pi * a * a / (1 + a * a),
)


def _log_mass(a: Value, b: Value) -> Value:
    """Of the normal distribution between two points, which may both lie far out."""
    a, b = where(a > 0, -b, a), where(a > 0, -a, b)
    low, high = (where(np.isinf(x), stop_gradient(log_ndtr(x)), log_ndtr(x)) for x in (a, b))
    return high + _log_complement(low - high)


def _truncated_tail(low: Value, high: Value, a: Value, b: Value) -> Value:
    return _log_mass(low, high) - _log_mass(a, b)


def _truncated_log_tail(x: Value, a: Value, b: Value, *, is_lower: bool) -> Value:
    own, other = (_truncated_tail(a, x, a, b), _truncated_tail(x, b, a, b))[:: 1 if is_lower else -1]
    return where(own > -_LOG_TWO, np.log1p(-np.exp(other)), own)


declare(
    "truncnorm",
    "a b",
    lambda a, b: (a, b),
    is_valid=np.less,
    logpdf=lambda x, a, b: _log_normal(x) - _log_mass(a, b),
    cdf=lambda x, a, b: np.exp(_truncated_tail(a, x, a, b)),
    sf=lambda x, a, b: np.exp(_truncated_tail(x, b, a, b)),
    logcdf=functools.partial(_truncated_log_tail, is_lower=True),
    logsf=functools.partial(_truncated_log_tail, is_lower=False),
)
