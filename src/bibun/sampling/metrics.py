"""Learns the metric from draws and their gradients.

As in nutpie, it minimises the Fisher divergence from a round Gaussian. For a Gaussian that is exact after a few draws,
even if those have not yet reached its bulk.
"""

import numpy as np

from bibun.sampling.nuts import Metric

_MOST_AXES = 64
_MOST_DRAWS = 256
_ROUND = 0.04
"""The Fisher divergence for each coordinate that is not worth reducing."""
_WORTH_AN_AXIS = 1.3
"""The ratio of variances from which one is kept."""


def first_metric(gradient: np.ndarray) -> Metric:
    size, most = len(gradient), min(len(gradient), _MOST_AXES)
    scale = 1 / np.sqrt(np.maximum(np.abs(gradient), 1))
    return Metric(scale, np.zeros((most, size)), np.zeros(most), np.array(0))


def learnt(earlier: Metric, positions: np.ndarray, gradients: np.ndarray, has_edges: bool) -> tuple[Metric, bool]:
    """A scale for each coordinate, and then any correlations that also hold in draws which they were not fitted to.

    Also says whether the density is close to a round Gaussian in that metric. One that `has_edges` ends abruptly.
    """
    positions, gradients = _centered(positions), _centered(gradients)
    spread, steepness = (np.einsum("ij,ij->j", x, x) for x in (positions, gradients))
    # Where the density is flat or a pure exponential, the gradients say nothing of its width.
    is_curved = steepness * spread > 1e-12
    scale = np.sqrt(np.where(is_curved, np.sqrt(spread / steepness), spread / len(positions)))
    if has_edges:  # Nor do they show an edge.
        widest = _widest(np.sqrt(spread / len(positions)), earlier.scale)
        is_curved &= scale < widest
        scale = np.where(is_curved, scale, widest)
    scale = np.where((scale > 0) & (scale < np.inf), scale, earlier.scale)
    metric = Metric(scale, earlier.axes, earlier.gains, np.array(0))
    positions, gradients = positions[-_MOST_DRAWS:] / scale, gradients[-_MOST_DRAWS:] * scale
    gradients = np.where(is_curved, gradients, -positions)  # As if round, or an axis would stretch them without end.
    if (held := len(positions) // 4) < 4:
        return metric, False
    misfits = positions[:held] + gradients[:held]
    # For a round Gaussian each gradient is minus the position.
    misfit, negligible = np.vdot(misfits, misfits), _ROUND * -np.vdot(positions[:held], gradients[:held])
    if len(scale) > 1 and negligible < misfit < np.inf:
        axes, widths = _principal_axes(positions[held:], gradients[held:], len(earlier.axes))
        misfits += (positions[:held] @ axes.T * (1 / widths - 1) + gradients[:held] @ axes.T * (widths - 1)) @ axes
        if (left := np.vdot(misfits, misfits)) < 0.7 * misfit:
            misfit, metric = left, Metric(scale, 0 * earlier.axes, 0 * earlier.gains, np.array(len(axes)))
            metric.axes[: len(axes)], metric.gains[: len(axes)] = axes, widths - 1
    return metric, bool(misfit <= 2 * negligible) and not has_edges


def _widest(deviations: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """The largest scales that draws beside an edge bear out.

    The coordinates that moved least for their scale are those that an edge confines. They shorten the steps of all the
    others, whose small moves are therefore no reason to shrink.
    """
    moves = deviations / earlier
    return np.maximum(2 * deviations, np.where(moves <= 1.5 * moves.min(), 0, earlier))


def _centered(rows: np.ndarray) -> np.ndarray:
    return rows - np.add.reduce(rows) / len(rows)


def _principal_axes(positions: np.ndarray, gradients: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of the geometric mean of the draws' covariance and the inverse of the gradients', with their widths."""
    positions, gradients, basis = _centered(positions), _centered(gradients), None
    if positions.shape[1] > 2 * len(positions):
        basis = np.linalg.qr(np.concatenate([positions, gradients]).T)[0]
        positions, gradients = positions @ basis, gradients @ basis
    spread, steepness = positions.T @ positions, gradients.T @ gradients
    # A direction that neither has seen gets a width of 1.
    is_complete = len(positions) > positions.shape[1] + 1
    ridge = np.eye(len(spread)) * ((1e-12 if is_complete else 1e-5) * np.trace(spread) / len(spread) + 1e-300)
    values, vectors = np.linalg.eigh(steepness + ridge)
    roots = np.sqrt(np.maximum(values, ridge[0, 0]))
    inner, turned = np.linalg.eigh((vectors * roots).T @ (spread + ridge) @ (vectors * roots))
    half = (vectors / roots) @ (turned * np.maximum(inner, 1e-15 * inner[-1]) ** 0.25)
    axes, widths, _ = np.linalg.svd(half)
    excess = 2 * np.abs(np.log(widths))
    kept = np.argsort(-excess)[: min(most, np.count_nonzero(excess > np.log(_WORTH_AN_AXIS)))]
    return (axes[:, kept] if basis is None else basis @ axes[:, kept]).T, widths[kept]
