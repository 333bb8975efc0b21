"""Checks a claim of convergence against the cost itself, without derivatives.

Derivatives mislead where the model jumps, where it takes steps of its own choosing, and at a saddle such as d = 0 in
exp(-(x d)²). Least squares then stops although a lower cost lies close by.
"""

from collections.abc import Callable

import numpy as np

from bibun.ops.primitive import Value

Cost = Callable[[np.ndarray], float]


def autocorrelation(residuals: Value) -> Value:
    """How alike neighbours are, as they are where a fit has missed. NaN is a point that was left out."""
    residuals = np.where(np.isfinite(residuals), residuals, 0)
    return np.sum(residuals[1:] * residuals[:-1]) / (np.sum(residuals * residuals) + 1e-300)


def lower_point(
    cost: Cost, point: np.ndarray, covariance: np.ndarray, sizes: np.ndarray, bounds: np.ndarray, margin: float
) -> np.ndarray | None:
    """The lowest of some points nearby, if it is lower by `margin`. `sizes` serve where the errors say nothing."""
    errors = np.sqrt(np.maximum(covariance.diagonal(), 0))
    is_open = ~(errors > 0) | (errors > sizes) | (point <= bounds[0]) | (point >= bounds[1])
    moves = [times * covariance[at] / errors[at] for at in np.flatnonzero(errors > 0) for times in (0.7, 3)]
    axes = np.eye(len(point))
    moves += [share * sizes[at] * axes[at] for at in np.flatnonzero(is_open) for share in (0.01, 0.1, 0.5)]
    trials = [np.clip(point + sign * move, *bounds) for move in moves for sign in (1, -1)]
    costs = [cost(trial) for trial in trials]
    return trials[int(np.argmin(costs))] if costs and min(costs) < cost(point) - margin else None


def around(point: np.ndarray, sizes: np.ndarray, bounds: np.ndarray, count: int) -> np.ndarray:
    """Starts up to a third of each size away, one a row: past the jumps that fence a minimum in."""
    moves = np.random.default_rng(0).uniform(-1, 1, (count, len(point))) * np.geomspace(1 / 3, 0.05, count)[:, None]
    return np.clip(point + moves * np.where(point == 0, sizes, np.abs(point)), *bounds)


def along_valley(point: np.ndarray, covariance: np.ndarray, bounds: np.ndarray, count: int) -> np.ndarray:
    """Starts from one to thirty standard errors away, one a row, in the directions that the data leave most open."""
    errors = np.sqrt(np.maximum(covariance.diagonal(), 1e-300))
    sizes, axes = np.linalg.eigh(np.nan_to_num(covariance / errors / errors[:, None]))
    moves = np.random.default_rng(0).normal(size=(count, len(point))) * np.sqrt(np.maximum(sizes, 0)) @ axes.T
    return np.clip(point + moves * errors * np.geomspace(1, 30, count)[:, None], *bounds)


def descend(cost: Cost, point: np.ndarray, sizes: np.ndarray, bounds: np.ndarray, margin: float) -> np.ndarray:
    """Nelder and Mead's simplex."""
    from scipy.optimize import minimize

    inward = np.where(point + 0.1 * sizes > bounds[1], -0.1, 0.1)
    simplex = np.clip(point + np.vstack([0 * point, np.diag(inward * sizes)]), *bounds)
    options = {"initial_simplex": simplex, "xatol": np.inf, "fatol": 1e-3 * margin, "maxfev": 150 * len(point)}
    return minimize(cost, point, method="Nelder-Mead", bounds=bounds.T, options=options).x
