"""The result of a global fit."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bibun.fitting import saving
from bibun.fitting.parameters import places_of
from bibun.fitting.results import Band, Estimate, FitResult, Interval, Path, Statistics


@saving.loaded_as("global")
@dataclass(eq=False, repr=False)
class GlobalResult(Statistics):
    """A shared parameter is one number, and any other an array with one entry a data set. The statistics are pooled.

    `result[i]` is one set's `FitResult`, whose errors allow for those of the shared parameters.
    """

    parts: list[FitResult]
    """One batch, or one result a set."""
    shared: list[str]
    free: int
    message: str
    iterations: int

    def __len__(self) -> int:
        return len(self.parts[0].y) if self.parts[0].is_batch else len(self.parts)

    def __getitem__(self, at: int) -> FitResult:
        return self.parts[0][at] if self.parts[0].is_batch else self.parts[at]

    def __iter__(self) -> Iterator[FitResult]:
        return (self[at] for at in range(len(self)))

    @property
    def names(self) -> list[str]:
        return self.parts[0].names

    @property
    def likelihood(self) -> str:
        return self.parts[0].likelihood

    @cached_property
    def failed(self) -> np.ndarray:
        """Which sets' own parameters did not converge. Their values are NaN."""
        return ~np.hstack([part.converged for part in self.parts])

    @property
    def converged(self) -> bool:
        return not self.failed.all()

    @cached_property
    def parameters(self) -> np.ndarray:
        """One row a set, in the order of `names`."""
        return np.where(self.failed[:, None], np.nan, np.vstack([part.parameters for part in self.parts]))

    @cached_property
    def covariance(self) -> np.ndarray:
        """That of each row of `parameters`."""
        return np.concatenate([part.covariance.reshape(-1, len(self.names), len(self.names)) for part in self.parts])

    @cached_property
    def values(self) -> dict[str, Any]:
        return self._by_name(self.parameters)

    @cached_property
    def stderr(self) -> dict[str, Any]:
        return self._by_name(np.sqrt(self.covariance.diagonal(0, -2, -1)))

    @property
    def undetermined(self) -> list[str]:
        """In any set."""
        return [name for name in self.names if any(name in part.undetermined for part in self.parts)]

    @property
    def at_bounds(self) -> list[str]:
        """In any set."""
        return [name for name in self.names if any(name in part.at_bounds for part in self.parts)]

    @property
    def fitted(self) -> Any:
        """An array or a list, as `y` was."""
        return self._each(lambda part: part.fitted)

    @property
    def residuals(self) -> Any:
        return self._each(lambda part: part.residuals)

    @property
    def points(self) -> int:
        return int(self._total(lambda part: part.points))

    @property
    def observations(self) -> int:
        return int(self._total(lambda part: part.observations))

    @property
    def omitted(self) -> int:
        return int(sum(np.sum(part.omitted) for part in self.parts))

    @property
    def rss(self) -> float:
        return self._total(lambda part: part.rss)

    @property
    def total_squares(self) -> float:
        return self._total(lambda part: part.total_squares)

    @cached_property
    def chi_squared(self) -> float:
        return self._total(lambda part: part.chi_squared)

    @property
    def degrees_of_freedom(self) -> Any:
        return self.parts[0].pooled_freedom

    def predict(self, x: Any = None) -> Any:
        """Each set's fitted model at `x`, or at its own x."""
        return self._each(lambda part: part.predict(x))

    def band(self, x: Any = None, level: float = 0.95, **options: Any) -> Band:
        """Each set's band, with the options of `FitResult.band`."""
        found = self._each(lambda part: part.band(x, level, **options))
        return found if isinstance(found, Band) else Band._make(map(list, zip(*found, strict=True)))

    def propagate(self, function: Callable[..., Any]) -> Estimate:
        """Numbers for a function of shared parameters alone, and otherwise one entry a set."""
        if all(self._is_shared(name) for name in self._first.arguments_of(function)):
            return self._first.propagate(function)
        return Estimate(*map(np.array, zip(*(each.propagate(function) for each in self), strict=True)))

    def interval(self, name: str, level: float = 0.95) -> Interval:
        """A profile interval. Each of its points fits all the sets again, so for one set's own use `result[i]`."""
        if self._is_shared(name):
            return self._first.interval(name, level)
        return Interval(*map(np.array, zip(*(each.interval(name, level) for each in self), strict=True)))

    def plot(self, path: Path | None = None, *, title: str = "", xlabel: str = "x", ylabel: str = "y") -> Any:
        """A matplotlib figure of up to twenty of the sets, with their fits and residuals."""
        from bibun.fitting import figures

        chosen = np.unique(np.linspace(0, len(self) - 1, 20).round().astype(int))
        return figures.plot_sets([self[at] for at in chosen], path, title, xlabel, ylabel)

    def to_rows(self) -> list[dict[str, Any]]:
        """One row a set, with each value and its standard error."""
        return [row for part in self.parts for row in part.to_rows()]

    def to_json(self) -> str:
        return json.dumps(saving.global_to_dict(self), allow_nan=False)

    def report(self) -> Any:
        from bibun.fitting import reports

        return reports.of_global(self)

    @cached_property
    def _first(self) -> FitResult:
        return self[int(self.failed.argmin())]

    def _is_shared(self, name: str) -> bool:
        place = places_of(self.names).get(name)
        return set(self.names[place] if isinstance(place, slice) else [name]) <= set(self.shared)

    def _by_name(self, table: np.ndarray) -> dict[str, Any]:
        row = table[self.failed.argmin()]
        return {
            name: (row[place].copy() if isinstance(place, slice) else float(row[place]))
            if self._is_shared(name)
            else table[:, place].copy()
            for name, place in places_of(self.names).items()
        }

    def _each(self, function: Callable[[FitResult], Any]) -> Any:
        return function(self.parts[0]) if self.parts[0].is_batch else [function(part) for part in self.parts]

    def _total(self, function: Callable[[FitResult], Any]) -> float:
        return float(np.hstack([function(part) for part in self.parts])[~self.failed].sum())
