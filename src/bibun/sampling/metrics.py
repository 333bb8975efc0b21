"""Learns the metric from draws and their gradients.

As in nutpie, it minimises the Fisher divergence from a round Gaussian. For a Gaussian that is exact after a few draws,
even if those have not yet reached its bulk.
"""

import numpy as np

from bibun.sampling.nuts import Metric

_MOST_AXES = 64
_MOST_DRAWS = 256
_WORTH_AN_AXIS = 1.6
"""The ratio of variances from which one is kept."""


def first_metric(gradient: np.ndarray) -> Metric:
    size, most = len(gradient), min(len(gradient), _MOST_AXES)
    scale = 1 / np.sqrt(np.maximum(np.abs(gradient), 1))
    return Metric(scale, np.zeros((most, size)), np.zeros(most), np.array(0))


def learnt(earlier: Metric, positions: np.ndarray, gradients: np.ndarray) -> Metric:
    """A scale for each coordinate, and then any correlations that also hold in draws which they were not fitted to."""
    positions, gradients = positions - positions.mean(0), gradients - gradients.mean(0)
    spread, steepness = (np.einsum("ij,ij->j", x, x) for x in (positions, gradients))
    # Where the density is flat or a pure exponential, the gradients say nothing of its width.
    scale = np.sqrt(np.where(steepness > 0, np.sqrt(spread / steepness), spread / len(positions)))
    scale = np.where((scale > 0) & (scale < np.inf), scale, earlier.scale)
    plain = Metric(scale, earlier.axes, earlier.gains, np.array(0))
    positions, gradients, held = positions[-_MOST_DRAWS:] / scale, gradients[-_MOST_DRAWS:] * scale, len(positions) // 4
    held = min(held, _MOST_DRAWS // 4)
    if len(scale) < 2 or held < 4 or not np.isfinite(misfit := np.sum(np.square(positions + gradients)[:held])):
        return plain
    axes, widths = _principal_axes(positions[held:], gradients[held:], len(earlier.axes))
    positions, gradients = positions[:held], gradients[:held]
    left = positions + gradients + (positions @ axes.T * (1 / widths - 1) + gradients @ axes.T * (widths - 1)) @ axes
    if not np.sum(np.square(left)) < 0.7 * misfit:
        return plain
    found = Metric(scale, np.zeros_like(earlier.axes), np.zeros_like(earlier.gains), np.array(len(axes)))
    found.axes[: len(axes)], found.gains[: len(axes)] = axes, widths - 1
    return found


def _principal_axes(positions: np.ndarray, gradients: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Those of the geometric mean of the draws' covariance and the inverse of the gradients', with their widths."""
    positions, gradients, basis = positions - positions.mean(0), gradients - gradients.mean(0), None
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
