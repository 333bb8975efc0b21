"""A fit that is ready to be run, and what running it gives."""

from typing import Any, NamedTuple

import numpy as np

from bibun.fitting import solver
from bibun.fitting.calling import is_array
from bibun.fitting.derivatives import derivatives, mended_derivatives
from bibun.fitting.models import Model

FLAT, TOO_FEW, RUNAWAY, MISLED, NEGATIVE = 5.0, 6.0, 7.0, 8.0, 9.0
REASONS = {
    solver.CONVERGED: "converged",
    solver.EXHAUSTED: "it was still moving at the limit of steps; start nearer, or raise max_iterations",
    solver.BLOCKED: "it ran into values at which the model is not finite; give bounds, or another start",
    solver.UNDEFINED: "the model or its derivative is not finite at the starting values; give others",
    FLAT: "the model does not respond to its parameters there; start nearer to the data",
    RUNAWAY: "some parameters grow without end and cancel each other; use a simpler model, or give bounds",
    MISLED: "the cost still falls nearby, where the model's derivatives say that it cannot; smooth the model's jumps, "
    "or give its solver fixed steps",
    TOO_FEW: "there are fewer points than free parameters",
    NEGATIVE: "the model expects negative counts at some points; use one that can stay above 0",
}
COST, STEPS, STATUS, LOST, PULL, LIKENESS = range(-6, 0)


class Task(NamedTuple):
    """One spectrum, or one a row. The fields after `model` are the arguments of `Model.solve`."""

    model: Model
    x: Any
    bounds: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    settings: np.ndarray
    spread: np.ndarray | None = None
    damping: np.ndarray = solver.DAMPING

    @property
    def points(self) -> Any:
        """How many are in use."""
        return np.isfinite(self.y * self.weight).sum(axis=-1)

    @property
    def size(self) -> float:
        return float(np.nansum(np.square(self.y * self.weight)))

    @property
    def predictors(self) -> np.ndarray:
        """x, if it has an entry for each of y's, or else the points' numbers."""
        count, parts = self.y.shape[-1], 1 + self.model.is_complex
        is_aligned = is_array(self.x) and self.x.shape[-1] * parts == count
        return np.tile(self.x, parts) if is_aligned else np.arange(float(count))

    def row(self, at: int | slice) -> "Task":
        weight = self.weight[at] if self.weight.ndim == 2 else self.weight
        return self._replace(y=self.y[at], weight=weight, settings=self.settings[at])

    def starting(self, point: np.ndarray) -> "Task":
        settings = self.settings.copy()
        settings[..., self.model.free] = point
        return self._replace(settings=settings)

    def pinning(self, positions: Any, values: Any) -> "Task":
        """With some of the free parameters held between equal bounds, which needs no new code."""
        bounds, settings = self.bounds.copy(), self.settings.copy()
        bounds[:, positions] = settings[..., np.array(self.model.free)[positions]] = values
        return self._replace(bounds=bounds, settings=settings)

    def scaled(self, scale: Any) -> "Task":
        """With another scale for its robust loss."""
        settings = self.settings.copy()
        settings[..., -1] = scale
        return self._replace(settings=settings)

    def mended(self) -> "Task":
        if self.model.differentiate is not derivatives:
            return self
        return self._replace(model=self.model.twin(differentiate=mended_derivatives))

    def curve(self, point: np.ndarray) -> np.ndarray:
        return self.model.curve(self.x, self.model.complete(list(point), self.settings), len(self.y))

    def scores(self, point: np.ndarray, curve: np.ndarray) -> np.ndarray:
        """The residuals whose squares add up to the plain cost, with NaN for the points that are left out."""
        model = self.model
        if (scores := model.likelihood.scores(curve, self.y, self.weight, self.spread)) is not None:
            return scores
        if self.y.ndim == 2:
            return np.stack([self.row(at).scores(point[at], curve[at]) for at in range(len(self.y))])
        weight = np.where(np.isfinite(self.y), self.weight, np.nan)
        with np.errstate(all="ignore"):
            return (
                self.mended().model.whiten(point, self.x, self.y, weight, self.settings, self.spread)[1][-1]
                + 0 * weight
            )

    def cost(self, point: np.ndarray) -> float:
        """Infinite outside the model's domain."""
        loss, scale = self.model.loss, self.settings[-1]
        try:
            with np.errstate(all="ignore"):
                scores = self.scores(point, self.curve(point))[np.isfinite(self.y * self.weight)]
                cost = scores.dot(scores) if loss is None else scale**2 * np.sum(loss.cost(np.square(scores / scale)))
            return float(cost) if cost == cost else np.inf
        except (ArithmeticError, ValueError):
            return np.inf

    def undefined_points(self) -> np.ndarray:
        """The positions of the points in use at which the model is not finite, for the starting values."""
        with np.errstate(all="ignore"):
            curve = self.curve(self.settings[self.model.free])
            return np.flatnonzero(np.isfinite(self.y * self.weight) & ~np.isfinite(curve))


class Solution(NamedTuple):
    outcome: np.ndarray
    """The free parameters, and then `COST`, `STEPS`, `STATUS`, `LOST`, `PULL` and `LIKENESS`."""
    inverse: np.ndarray
    curve: np.ndarray
    blind: np.ndarray | None = None
