"""The methods of SciPy's distributions of one variable, frozen or not. `compile` interprets all but `_evaluated`."""

import functools
from collections.abc import Callable
from typing import Any

import scipy.stats

from bibun.capture.origins import native
from bibun.dialect.table import StandIn, wrappers_in
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported
from bibun.scipy.rows import is_ours, stands_for
from bibun.scipy.stats.families import AT_POINTS, FAMILIES, SUMMARIES, bound, evaluate

_POINTS = ("x", "k", "q")
_SCIPYS_FROZEN = type(scipy.stats.norm()), type(scipy.stats.poisson(1))


@native
def _name_of(kind: type) -> str | None:
    """A subclass may have other formulas, so only SciPy's own classes count."""
    name = kind.__name__.removesuffix("_gen")
    return name if name in FAMILIES and type(getattr(scipy.stats, name)) is kind else None


@native
def _has(name: str | None, method: str) -> bool:
    return name is not None and method in FAMILIES[name].formulas


@native
def _evaluated(name: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
    points = () if method in SUMMARIES else args[:1] or [kwargs[key] for key in _POINTS if key in kwargs]
    if len(points) != (method in AT_POINTS):
        raise TypeError(f"scipy.stats.{name}.{method} needs one point at which to be evaluated.")
    parameters = {key: x for key, x in kwargs.items() if args or key not in _POINTS or not points}
    return evaluate(name, method, points, bound(name, args[len(points) :], parameters))


def _method_row(method: str) -> Callable[..., Any]:
    def implementation(distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_ours(args, list(kwargs.values())):
            return NotImplemented
        if not _has(name := _name_of(type(distribution)), method):
            raise unsupported(f"scipy.stats.{distribution.name}.{method}")
        return _evaluated(name, method, args, kwargs)

    return implementation


def _frozen_row(method: str) -> Callable[..., Any]:
    def implementation(frozen: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _method_row(method)(frozen.dist, *args, *kwargs.values(), *frozen.args, **frozen.kwds)

    return implementation


_ROWS: dict[Callable[..., Any], Callable[..., Any]] = {}
"""For each of SciPy's methods, the function that takes bibun's arrays too."""
for _method in (*AT_POINTS, *SUMMARIES):
    for _kinds, _row in (
        ((scipy.stats.rv_continuous, scipy.stats.rv_discrete), _method_row),
        (_SCIPYS_FROZEN, _frozen_row),
    ):
        for _callee in {getattr(_kind, _method) for _kind in _kinds if hasattr(_kind, _method)}:
            _ROWS[_callee] = stands_for(_callee, followed=True)(_row(_method))


class Distribution:
    """One of SciPy's distributions, whose methods take bibun's arrays. Called with its parameters, it is frozen."""

    def __init__(self, dist: Any) -> None:
        self.dist = dist

    def __call__(self, *args: Any, **kwargs: Any) -> "Frozen":
        return Frozen(self.dist, args, kwargs)

    freeze = __call__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        row = _ROWS.get(getattr(type(self.dist), name, None))  # type: ignore[arg-type]
        return getattr(self.dist, name) if row is None else functools.partial(row, self.dist)


class Frozen(StandIn):
    """A distribution with its parameters, which may be bibun's arrays. What it lacks, SciPy's own does."""

    def __init__(self, dist: Any, args: tuple[Any, ...], kwds: dict[str, Any]) -> None:
        self.dist, self.args, self.kwds = dist, args, kwds

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in AT_POINTS or name in SUMMARIES:
            return functools.partial(self._call, getattr(Distribution(self.dist), name))
        return getattr(self.dist.freeze(*self.args, **self.kwds), name)

    def restored(self) -> Any:
        return self if wrappers_in([*self.args, *self.kwds.values()]) else self.dist.freeze(*self.args, **self.kwds)

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return method(*args, *kwargs.values(), *self.args, **self.kwds)


@stands_for(scipy.stats.rv_continuous.__call__, followed=True)
def _freeze(distribution: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = _name_of(type(distribution))
    if name is None or not is_ours(args, list(kwargs.values())):
        return NotImplemented
    bound(name, args, kwargs)
    return Frozen(distribution, args, kwargs)
