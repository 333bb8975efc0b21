"""Makes a result of a solution, and answers what a result later asks of the fit that made it."""

import functools
from typing import Any

import numpy as np

from bibun.fitting import driver, profiles, solver
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.derivatives import derivatives, quotients
from bibun.fitting.likelihoods import NORMAL, POISSON
from bibun.fitting.results import FitResult
from bibun.fitting.tasks import COST, NEGATIVE, REASONS, STATUS, STEPS, Solution, Task


class Origin:
    def __init__(self, task: Task, curvature: Any = 1.0) -> None:
        """`curvature` is that of a robust cost over that of χ²."""
        self.task, self.curve, self.curvature = task, task.model.curve, curvature

    def row(self, at: int) -> "Origin":
        return Origin(self.task.row(at), self.curvature[at] if np.ndim(self.curvature) else self.curvature)

    def path(self) -> list[Any]:
        task = self.task.mended()
        points = {state.point.tobytes(): state.point for state in driver.steps(task)}
        return [task.model.complete(list(point), task.settings) for point in points.values()]

    def profile(self, at: int, point: np.ndarray) -> profiles.Profile:
        """Along one of the free parameters."""

        def refit(value: float, start: np.ndarray) -> tuple[float, np.ndarray]:
            outcome = driver.solve(self.task.starting(start).pinning(at, value)).outcome
            return outcome[COST], outcome[:COST]

        return profiles.Profile(refit, point, refit(point[at], point)[0], self.task.bounds[:, at])

    def interval(self, result: FitResult, name: str, reach: float) -> tuple[float, float]:
        """`reach` is how many standard errors the interval would span on each side, were the model linear."""
        model, at = self.task.model, result.names.index(name)
        profile = self.profile(model.free.index(at), result.parameters[model.free])
        error, rise = np.sqrt(result.covariance[at, at]), reach**2 * result.scale * self.curvature
        if error == np.inf:  # Far along a flat valley, only rounding would end it.
            return float(profile.bounds[0]), float(profile.bounds[1])
        rise = 0 if rise < 1e-22 * self.task.size else rise  # The data are exact.
        return profiles.interval(profile, name, result.parameters[at], reach * error, rise)


def for_errors(task: Task, solution: Solution) -> Solution:
    """With the matrix from which the covariance comes. For counts near 0 that is not the one of the last step."""
    if task.model.likelihood is not POISSON:
        return solution
    is_settled = solution.outcome[..., STATUS, None] == solver.CONVERGED
    factors = POISSON.error_weights(solution.curve, np.isfinite(task.y * task.weight) & is_settled)
    rows: Any = (factors < 1).any(axis=-1)
    if not rows.any():
        return solution
    still = task.starting(solution.outcome[..., :COST])._replace(weight=task.weight * factors)
    still.settings[..., -2] = 0  # No steps.
    inverse = solution.inverse.copy()
    inverse[rows] = driver.solve(still.row(rows) if rows.ndim else still).inverse
    return solution._replace(inverse=inverse)


def result_of(origin: Origin, solution: Solution, dropped: int, variance: Any, weighted: bool) -> FitResult:
    task, outcome = origin.task, solution.outcome
    model = task.model
    values, curve, uncertainty = outcome[..., :COST], solution.curve, Uncertainty(solution.inverse, solution.blind)
    scores = None if model.likelihood is NORMAL and not model.is_complex else task.scores(values, curve)
    if model.likelihood is POISSON:
        is_negative = ((curve < -1e-3) & np.isfinite(task.y)).any(axis=-1) & (outcome[..., STATUS] == solver.CONVERGED)
        outcome[..., STATUS] = np.where(is_negative, NEGATIVE, outcome[..., STATUS])
    if len(model.free) < len(model.names):
        shape, held = outcome.shape[:-1], task.settings.T

        def complete(point: Any, held: np.ndarray = held, shape: tuple = shape) -> Any:
            return np.stack([np.broadcast_to(each, shape) for each in model.complete(point, held)], axis=-1)

        if model.obstacle:
            pairs = zip(np.atleast_2d(values), np.atleast_2d(task.settings), strict=True)
            rows = [quotients(functools.partial(complete, held=own, shape=()), list(point)) for point, own in pairs]
            values = np.reshape([each for each, _ in rows], (*shape, -1))
            slopes = np.reshape([np.transpose(each) for _, each in rows], (*values.shape, -1))
        else:
            values, each = derivatives(complete, list(values.T))
            slopes = np.stack(each, axis=-1)
        uncertainty = uncertainty.mapped(slopes)
    if outcome.ndim == 1:
        steps, status = outcome[STEPS : STATUS + 1].tolist()
        steps, converged, message = int(steps), status == solver.CONVERGED, REASONS[status]
    else:
        steps, converged = outcome[:, STEPS].astype(int), outcome[:, STATUS] == solver.CONVERGED
        message = [REASONS[status] for status in outcome[:, STATUS].tolist()]  # type: ignore[assignment]
        values = np.where(converged[:, None], values, np.nan)
        curve[~converged] = np.nan
    y, weight = task.y, task.weight
    if model.is_complex:
        y, curve, weight = map(_joined, (y, curve, weight))
    return FitResult(
        *(model.names, values, uncertainty, task.x, y, weight if weighted else None, curve, len(model.free)),
        *(converged, message, steps, variance, dropped, model.fixed, list(model.tied), origin),
        bounds=task.bounds,
        held=model.held,
        likelihood=model.likelihood.name,
        scores=scores,
        obstacle=model.obstacle,
        formula=model.formula,
    )


def _joined(parts: np.ndarray) -> np.ndarray:
    real, imaginary = np.split(parts, 2, axis=-1)
    return real + 1j * imaginary
