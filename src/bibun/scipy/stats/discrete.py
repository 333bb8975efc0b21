"""The discrete families. A count has no derivative, but the parameters have."""

import numpy as np

from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.primitive import Value
from bibun.ops.special import xlog1py, xlogy
from bibun.scipy.special.gamma import betainc, betaincc, gammainc, gammaincc, log_factorial, log_gamma_ratio
from bibun.scipy.stats.families import declare


def _is_probability(p: Value) -> Value:
    return (p >= 0) & (p <= 1)


def _is_count(n: Value) -> Value:
    return (n >= 0) & (np.floor(n) == n)


def _log_choose(n: Value, k: Value) -> Value:
    return log_factorial(n) - (log_factorial(k) + log_factorial(n - k))


def _power(base: Value, k: Value) -> Value:
    return base ** np.floor(k)


def _poisson_mass(k: Value, mu: Value) -> Value:
    # At a rate of zero the logarithm has no derivative, but the mass has.
    at_zero = _power(where(mu == 0, mu, 0), k) * np.exp(-mu - log_factorial(k))
    return where(mu == 0, at_zero, np.exp(_log_poisson(k, mu)))


def _log_poisson(k: Value, mu: Value) -> Value:
    return xlogy(k, mu) - log_factorial(k) - mu


def _log_binomial(k: Value, n: Value, p: Value) -> Value:
    n = stop_gradient(n)
    return _log_choose(n, k) + xlogy(k, p) + xlog1py(n - k, -p)


def _binomial_mass(k: Value, n: Value, p: Value) -> Value:
    is_sure = (p == 0) | (p == 1)
    sure = np.minimum(np.exp(_log_choose(n, k)), 1e300) * _power(p, k) * _power(1 - p, n - k)
    return where(is_sure, sure, np.exp(_log_binomial(k, n, p)))


declare(
    "poisson",
    "mu",
    (0.0, np.inf),
    is_valid=lambda mu: mu >= 0,
    logpmf=_log_poisson,
    pmf=_poisson_mass,
    cdf=lambda k, mu: gammaincc(k + 1, mu),
    sf=lambda k, mu: gammainc(k + 1, mu),
    mean=lambda mu: mu,
    var=lambda mu: mu,
)
declare(
    "binom",
    "n p",
    lambda n, p: (0.0, n),
    is_valid=lambda n, p: _is_count(n) & _is_probability(p),
    logpmf=_log_binomial,
    pmf=_binomial_mass,
    cdf=lambda k, n, p: betaincc(k + 1, n - k, p),
    sf=lambda k, n, p: betainc(k + 1, n - k, p),
    mean=lambda n, p: n * p,
    var=lambda n, p: n * p * (1 - p),
)
declare(
    "bernoulli",
    "p",
    (0.0, 1.0),
    is_valid=_is_probability,
    logpmf=lambda k, p: xlogy(k, p) + xlog1py(1 - k, -p),
    pmf=lambda k, p: k * p + (1 - k) * (1 - p),
    cdf=lambda k, p: 1 - p + k,
    sf=lambda k, p: p - k,
    mean=lambda p: p,
    var=lambda p: p * (1 - p),
    entropy=lambda p: -xlogy(p, p) - xlog1py(1 - p, -p),
)
declare(
    "nbinom",
    "n p",
    (0.0, np.inf),
    is_valid=lambda n, p: (n > 0) & (p > 0) & (p <= 1),
    logpmf=lambda k, n, p: log_gamma_ratio(n, k) - log_factorial(k) + n * np.log(p) + xlog1py(k, -p),
    cdf=lambda k, n, p: betainc(n, k + 1, p),
    sf=lambda k, n, p: betaincc(n, k + 1, p),
    mean=lambda n, p: n * (1 - p) / p,
    var=lambda n, p: n * (1 - p) / (p * p),
)
declare(
    "geom",
    "p",
    (1.0, np.inf),
    is_valid=lambda p: (p > 0) & (p <= 1),
    logpmf=lambda k, p: xlog1py(k - 1, -p) + np.log(p),
    cdf=lambda k, p: -np.expm1(k * np.log1p(-p)),
    sf=lambda k, p: np.exp(k * np.log1p(-p)),
    logsf=lambda k, p: k * np.log1p(-p),
    mean=lambda p: 1 / p,
    var=lambda p: (1 - p) / (p * p),
)
