"""The result of a batch that was fitted on a GPU. Fetching its data and curves would take far longer than the fits."""

import copy
import weakref
from collections import deque
from dataclasses import fields, replace
from typing import Any

from bibun.fitting.blocks import fetched
from bibun.fitting.results import FitResult
from bibun.ops.devices import DeviceArray

_LARGE = ("y", "weight", "fitted", "scores", "origin", "unscaled")
_recent: "deque[weakref.ref[DeviceResult]]" = deque()
_MOST_KEPT = 2
"""Older results leave the GPU, so that a list of them does not fill it. A loop's previous one is still among these."""


def _from_host(name: str) -> Any:
    return property(lambda self: getattr(self._with_covariance() if name == "unscaled" else self._with_data(), name))


def _from_device(name: str) -> Any:
    return property(lambda self: getattr(self._inner, name))


class DeviceResult(FitResult):
    """Its large arrays stay on the GPU until they are first read, and the statistics of its rows are computed there."""

    _inner: FitResult
    y, weight, fitted, scores, origin, unscaled = map(_from_host, _LARGE)
    is_batch, stderr, points, observations = map(_from_device, ("is_batch", "stderr", "points", "observations"))
    omitted, chi_squared, degrees_of_freedom = map(_from_device, ("omitted", "chi_squared", "degrees_of_freedom"))

    def __init__(self, *arguments: Any, **named: Any) -> None:
        vars(self)["_inner"] = inner = FitResult(*arguments, **named)
        vars(self).update({each.name: getattr(inner, each.name) for each in fields(inner) if each.name not in _LARGE})
        _recent.append(weakref.ref(self))
        alive = [result for each in tuple(_recent) if (result := each())]
        _recent.clear()
        _recent.extend(map(weakref.ref, alive[-_MOST_KEPT:]))
        for result in alive[:-_MOST_KEPT]:
            result._fetched()

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._fetched(), name, value)
        vars(self)[name] = value

    def __getitem__(self, at: int) -> FitResult:
        return self._inner[at]

    def __copy__(self) -> FitResult:
        return replace(self._fetched())

    def __deepcopy__(self, memo: dict[int, Any]) -> FitResult:
        return copy.deepcopy(self._fetched(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (FitResult,), self._fetched().__getstate__()

    def _with_data(self) -> FitResult:
        inner = self._inner
        if isinstance(inner.y, DeviceArray):
            inner.origin = inner.origin.on_host()  # It holds the same y.
            inner.y, inner.weight = inner.origin.task.y, None if inner.weight is None else inner.origin.task.weight
        inner.fitted, inner.scores = fetched(inner.fitted), fetched(inner.scores)
        return inner

    def _with_covariance(self) -> FitResult:
        inner = self._inner
        inner.unscaled = inner.unscaled._replace(finite=fetched(inner.unscaled.finite))
        return inner

    def _fetched(self) -> FitResult:
        self._with_data()
        return self._with_covariance()
