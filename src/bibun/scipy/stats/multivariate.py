"""Distributions of vectors. Each method is a function of its point and SciPy's parameters, in SciPy's order."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.stats

from bibun.capture.origins import native
from bibun.dialect.table import StandIn, wrappers_in
from bibun.ops import factorings
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported
from bibun.ops.shaping import as_dtype
from bibun.ops.special import digamma, gammaln, xlogy
from bibun.scipy.rows import is_ours, real_operand, stands_for

_LOG_TWO_PI = math.log(2 * math.pi)
_SINGULAR = 1e6 * np.finfo(float).eps
"""To SciPy, an eigenvalue below this fraction of the largest is zero."""


def _doubles(x: Any) -> Value:
    return as_dtype(real_operand(x, "stats"), np.dtype(float))


@native
def _mean_and_covariance(mean: Any, cov: Any) -> tuple[Value, Value]:
    cov = _doubles(1.0 if cov is None else cov)
    mean = np.zeros(len(cov) if cov.ndim == 2 else 1) if mean is None else _doubles(mean)
    if (size := mean.size) == 1:
        mean, cov = mean.reshape(1), cov.reshape(1, 1)
    if mean.ndim != 1:
        raise ValueError(f"Array 'mean' must be a vector of length {size}.")
    cov = cov * np.eye(size) if cov.ndim == 0 else np.diag(cov) if cov.ndim == 1 else cov
    if cov.shape != (size, size):
        raise ValueError(f"Dimension mismatch: array 'cov' is of shape {cov.shape}, but 'mean' has length {size}.")
    return mean, cov


def _deviations(x: Any, mean: Value) -> Value:
    x = np.atleast_1d(_doubles(x))
    return (x[:, None] if x.ndim == 1 and len(mean) == 1 else x) - mean


def _distances(deviations: Value, cov: Value) -> tuple[Value, Value]:
    """The squares of Mahalanobis' distances, and the logarithm of the determinant. As in SciPy, only the lower
    triangle is read."""
    factor = factorings.cholesky(cov)
    rows = deviations.reshape(-1, len(cov))
    if len(rows) > len(cov):  # A product is much quicker than a substitution for each of many points.
        white = factorings.solve_triangular(factor, np.eye(len(cov)), lower=True) @ rows.T
    else:
        white = factorings.solve_triangular(factor, rows.T, lower=True)
    return np.sum(np.square(white), 0).reshape(deviations.shape[:-1]), 2 * np.sum(np.log(np.diagonal(factor)))


def _singular_log_density(deviations: Value, cov: Value) -> Value:
    """The density within the covariance's range. Its null space is filled in, so that a factor exists."""
    cov = where(np.tri(len(cov), dtype=bool), cov, cov.T)
    values, vectors = np.linalg.eigh(stop_gradient(cov))
    largest = np.max(np.abs(values))
    require(values >= -_SINGULAR * largest, "The input matrix must be symmetric positive semidefinite.")
    is_null = values <= _SINGULAR * largest
    # Through the pseudo-inverse, the null space has its derivative too.
    null = where(np.any(is_null), np.eye(len(cov)) - cov @ factorings.pinv(cov, cutoff=_SINGULAR), 0)
    distances, logarithm = _distances(deviations, cov + largest * null)
    nullity = np.sum(is_null)
    density = -0.5 * ((len(cov) - nullity) * _LOG_TWO_PI + logarithm - nullity * np.log(largest) + distances)
    stray = np.linalg.norm(stop_gradient(deviations) @ (vectors * is_null), axis=-1)
    return where(stray > 1e3 * _SINGULAR * largest, -np.inf, density)


@native
def _normal_logpdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False) -> Value:
    mean, cov = _mean_and_covariance(mean, cov)
    if allow_singular:
        return np.squeeze(_singular_log_density(_deviations(x, mean), cov))[()]
    distances, logarithm = _distances(_deviations(x, mean), cov)
    return np.squeeze(-0.5 * (distances + (len(mean) * _LOG_TWO_PI + logarithm)))[()]


@native
def _normal_entropy(mean: Any = None, cov: Any = 1) -> Value:
    mean, cov = _mean_and_covariance(mean, cov)
    return 0.5 * len(mean) * (_LOG_TWO_PI + 1) + np.sum(np.log(np.diagonal(factorings.cholesky(cov))))


def _concentrations(alpha: Any) -> Value:
    alpha = _doubles(alpha)
    if alpha.ndim != 1:
        raise ValueError(f"Parameter vector 'a' must be one dimensional, but a.shape = {alpha.shape}.")
    require(~(alpha <= 0), "All parameters must be greater than 0")
    return alpha


def _log_beta(alpha: Value) -> Value:
    return np.sum(gammaln(alpha)) - gammaln(np.sum(alpha))


@native
@np.errstate(all="ignore")
def _dirichlet_logpdf(x: Any, alpha: Any) -> Value:
    x, alpha = _doubles(x), _concentrations(alpha)
    if len(x) not in (len(alpha), len(alpha) - 1):
        raise ValueError(f"'x' needs as many entries as 'alpha' or one fewer, but has {len(x)} for {len(alpha)}.")
    if len(x) < len(alpha):
        x = np.concatenate([x, 1 - np.sum(x, 0, keepdims=True)])
    exponents = (alpha - 1).reshape(-1, *(1,) * (x.ndim - 1))
    require(~((x < 0) | (x > 1)), "Each entry in 'x' must lie between zero and one.")
    require((x != 0) | (exponents >= 0), "Each entry in 'x' must be greater than zero if its alpha is less than one.")
    require(~(np.abs(np.sum(x, 0) - 1) > 1e-9), "The input vector 'x' must lie within the normal simplex.")
    return np.squeeze(np.sum(xlogy(exponents, x), 0) - _log_beta(alpha))[()]


@native
def _dirichlet_mean(alpha: Any) -> Value:
    alpha = _concentrations(alpha)
    return np.squeeze(alpha / np.sum(alpha))


@native
def _dirichlet_entropy(alpha: Any) -> Value:
    total = np.sum(alpha := _concentrations(alpha))
    return _log_beta(alpha) + (total - len(alpha)) * digamma(total) - np.sum((alpha - 1) * digamma(alpha))


@native
@np.errstate(all="ignore")
def _multinomial_logpmf(x: Any, n: Any, p: Any) -> Value:
    x, n, p = np.trunc(given := _doubles(x)), np.trunc(_doubles(n)), _doubles(p)
    if x.shape[-1:] != p.shape[-1:] or not x.ndim:
        raise ValueError(f"x and p need last axes of one length, but have the shapes {x.shape} and {p.shape}.")
    require(~(np.abs(1 - np.sum(p, -1)) > 1e-6), "scipy.stats.multinomial needs probabilities that add up to 1.")
    result = gammaln(n + 1) + np.sum(xlogy(x, p) - gammaln(x + 1), -1)
    result = where(np.any((x != given) | (x < 0), -1) | (np.sum(x, -1) != n), -np.inf, result)
    return where(np.any((p < 0) | (p > 1), -1) | (n < 0), np.nan, result)[()]


def _exponential(function: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *args, **kwargs: np.exp(function(*args, **kwargs))


METHODS: dict[str, dict[str, Any]] = {
    "multivariate_normal": {"logpdf": _normal_logpdf, "pdf": _exponential(_normal_logpdf), "entropy": _normal_entropy},
    "dirichlet": {
        "logpdf": _dirichlet_logpdf,
        "pdf": _exponential(_dirichlet_logpdf),
        "mean": _dirichlet_mean,
        "entropy": _dirichlet_entropy,
    },
    "multinomial": {"logpmf": _multinomial_logpmf, "pmf": _exponential(_multinomial_logpmf)},
}
_PARAMETERS = {
    "multivariate_normal": ("mean", "cov", "allow_singular"),
    "dirichlet": ("alpha",),
    "multinomial": ("n", "p"),
}


def _method_row(name: str, method: str) -> Callable[..., Any]:
    def implementation(distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = tuple(map(_as_matrix, args)), {key: _as_matrix(x) for key, x in kwargs.items()}
        return METHODS[name][method](*args, **kwargs) if is_ours(args, list(kwargs.values())) else NotImplemented

    return implementation


def _as_matrix(value: Any) -> Any:
    """Its property would be a cut under `compile`, so the matrix is read where it is kept, if it is."""
    if not isinstance(value, scipy.stats.Covariance):
        return value
    kept = vars(value).get("_covariance")
    return value.covariance if kept is None else kept


def _call_frozen(name: str, method: str, parameters: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    if name == "multivariate_normal" and method == "entropy":
        if parameters.get("allow_singular"):
            raise unsupported("the entropy of a frozen scipy.stats.multivariate_normal with allow_singular")
        parameters = {key: x for key, x in parameters.items() if key != "allow_singular"}
    return _ROWS[name, method](getattr(scipy.stats, name), *args, **kwargs, **parameters)


def _frozen_row(name: str, method: str) -> Callable[..., Any]:
    def implementation(frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(args, list(kwargs.values())):
            return NotImplemented
        return _call_frozen(
            name,
            method,
            {key: getattr(frozen, "cov_object" if key == "cov" else key) for key in _PARAMETERS[name]},
            *args,
            **kwargs,
        )

    return implementation


def _freezing_row(name: str) -> Callable[..., Any]:
    def implementation(distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_others = len(args) > len(_PARAMETERS[name]) or any(key not in _PARAMETERS[name] for key in kwargs)
        if has_others or not is_ours(args, list(kwargs.values())):
            return NotImplemented
        return Multivariate(name)(*args, **kwargs)

    return implementation


class Multivariate:
    """One of SciPy's distributions of vectors, whose methods take bibun's arrays. Called, it is frozen."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> "FrozenMultivariate":
        return FrozenMultivariate(self._name, dict(zip(_PARAMETERS[self._name], args, strict=False)) | kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        distribution = getattr(scipy.stats, self._name)
        if name in METHODS[self._name]:
            return functools.partial(_ROWS[self._name, name], distribution)
        return getattr(distribution, name)


class FrozenMultivariate(StandIn):
    """Such a distribution with its parameters, which may be bibun's arrays. What it lacks, SciPy's own does."""

    def __init__(self, name: str, parameters: dict[str, Any]) -> None:
        self._name, self._parameters = name, parameters

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in METHODS[self._name]:
            return functools.partial(_call_frozen, self._name, name, self._parameters)
        if self._name == "multivariate_normal" and name in ("mean", "cov"):
            moments = _mean_and_covariance(self._parameters.get("mean"), _as_matrix(self._parameters.get("cov")))
            return moments[name == "cov"]
        return getattr(_FROZEN[self._name](**self._parameters), name)

    def restored(self) -> Any:
        return self if wrappers_in(self._parameters.values()) else _FROZEN[self._name](**self._parameters)


_ROWS: dict[tuple[str, str], Callable[..., Any]] = {}
_FROZEN: dict[str, type] = {
    "multivariate_normal": type(scipy.stats.multivariate_normal()),
    "dirichlet": type(scipy.stats.dirichlet([1.0])),
    "multinomial": type(scipy.stats.multinomial(1, [1.0])),
}
for _name, _methods in METHODS.items():
    _kind = type(getattr(scipy.stats, _name))
    stands_for(_kind.__call__, followed=True)(_freezing_row(_name))
    for _method in _methods:
        _ROWS[_name, _method] = stands_for(getattr(_kind, _method), followed=True)(_method_row(_name, _method))
        stands_for(getattr(_FROZEN[_name], _method), followed=True)(_frozen_row(_name, _method))
