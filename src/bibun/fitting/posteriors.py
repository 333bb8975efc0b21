"""The posterior of a fit's parameters, under priors that are flat within their bounds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.tasks import Task
from bibun.ops.primitive import Value
from bibun.sampling.chains import run_chains
from bibun.sampling.posterior import Posterior
from bibun.transforms.derivatives import vmap
from bibun.trees import flatten


class _Coordinates(NamedTuple):
    """Standard errors from the best fit, bent near a bound so that they never pass it."""

    best: np.ndarray
    unit: np.ndarray
    edges: np.ndarray
    """Where the bounds would be without the bend. Those that are absent are far away."""
    bounds: np.ndarray
    is_bounded: bool

    def point(self, z: Value) -> tuple[Value, Value]:
        """The free parameters, and the log of the Jacobian up to a constant."""
        if not self.is_bounded:
            return self.best + self.unit * z, 0.0
        below, above = np.logaddexp(0, self.edges[0] - z), np.logaddexp(0, z - self.edges[1])
        point = np.clip(self.best + self.unit * (z + below - above), self.bounds[0], self.bounds[1])
        return point, -np.sum(below + above)


class _Density:
    def __init__(self, task: Task, coordinates: _Coordinates, is_scaled: bool) -> None:
        self.task, self.coordinates, self.is_scaled = task, coordinates, is_scaled
        self.is_used = np.isfinite(task.y * task.weight)
        self.y, self.weight = (np.where(self.is_used, x, 0) for x in (task.y, task.weight))
        self.points = np.array(float(np.count_nonzero(self.is_used)))
        self.is_whole = bool(self.is_used.all())

    def __call__(self, z: Value) -> Value:
        task, model, (point, stretch) = self.task, self.task.model, self.coordinates.point(z)
        curve = model.curve(task.x, model.complete(list(point), task.settings), len(task.y))
        curve = curve if self.is_whole else np.where(self.is_used, curve, 0)
        squares = model.likelihood.cost(curve, self.y, self.weight, task.spread)
        # An unknown scale of the noise, with a prior that is flat in its log, integrates out.
        return stretch - (self.points * np.log(squares) if self.is_scaled else squares) / 2


def posterior_of(result: Any, task: Any, settings: Sequence[Any]) -> Posterior:
    """`settings` are those of `run_chains`."""
    _check(result, task)
    model, (lower, upper) = task.model, task.bounds
    best, errors = result.parameters[model.free], np.sqrt(result.covariance.diagonal())[model.free]
    unit = np.fmin(np.where(errors > 0, errors, np.inf), (upper - lower) / 4)
    if np.isinf(unit).any():
        name = model.names[model.free[np.argmax(unit)]]
        raise ValueError(f"{name} has no standard error, and so no posterior; fix it, or bound it on both sides.")
    edges = np.clip((task.bounds - best) / unit, -1e30, 1e30)
    coordinates = _Coordinates(best, unit, edges, task.bounds, bool(np.isfinite(task.bounds).any()))
    found, statistics = run_chains(_Density(task, coordinates, result.variance is None), np.zeros(len(best)), *settings)
    points, _ = coordinates.point(found)

    def whole(point: Value) -> Value:
        return np.stack(model.complete(list(point), task.settings))

    table = np.broadcast_to(result.parameters, (*points.shape[:2], len(model.names))).copy()
    table[..., model.free] = points
    if model.ties:
        table = vmap(whole)(points.reshape(-1, len(best))).reshape(table.shape)
    varies = np.array([name not in model.fixed for name in model.names]) & (np.ptp(table, axis=(0, 1)) > 0)
    varies[model.free] = True
    columns: dict[str, Any] = {}
    for name, place in model.places.items():
        if np.all(varies[place]):
            columns[name] = table[..., place]
        else:  # A vector with fixed elements is listed by its others.
            columns |= {model.names[at]: table[..., at] for at in model.positions("sample", name) if varies[at]}
    leaves, structure = flatten(columns)
    vectors = np.concatenate([x.reshape(*x.shape[:2], -1) for x in leaves], axis=2)
    return Posterior(vectors, statistics, structure, [x.shape[2:] for x in leaves])


def _check(result: Any, task: Any) -> None:
    reasons = {
        "it has not converged": not result.converged,
        "it is a search for peaks, or a part of a global fit": task is None or result.pooled_freedom is not None,
        "a robust loss is no likelihood": task is not None and task.model.loss is not None,
        "the true values of x are unknowns too": result.likelihood == "orthogonal",
        f"its model cannot be differentiated ({result.obstacle})": result.obstacle is not None,
    }
    for reason, holds in reasons.items():
        if holds:
            raise ValueError(f"this fit cannot be sampled, since {reason}. Write its log density for bb.sample.")
