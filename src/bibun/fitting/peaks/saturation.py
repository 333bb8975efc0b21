"""Finds where a detector was saturated. A flat top is no line shape, and would be fitted as several peaks."""

import numpy as np

from bibun.fitting.peaks import noise
from bibun.fitting.peaks.mixtures import Mixture, Window

_FEWEST_IN_A_TOP = 3  # Exact data may have two equal points, one on each side of a centre.
_LEAST_FALL = 20  # In rounding steps. A parabola that rounding made flat falls by 16 at most.
_MOST_NEIGHBOURS = 8


def saturated(y: np.ndarray) -> np.ndarray:
    """Which points are held at a ceiling, in a `y` that is finite and in order of x."""
    at_top = y == y.max()
    if not _is_ceiling(y, at_top):
        return np.zeros(len(y), dtype=bool)
    # At the rim only the points that noise pulled down are under the ceiling. Keeping them would lower the peak.
    deviation = min(np.median(noise.noise_levels(y[~at_top], None)), np.ptp(y) / 10)
    rim = (noise.smoothed(y, 2) > y.max() - 2.5 * deviation) | at_top
    stretches = np.cumsum(~rim)
    return rim & np.isin(stretches, stretches[at_top])


def cost_of_doubling(window: Window, best: Mixture, limits: np.ndarray, ties: np.ndarray | None, peak: int) -> float:
    """The rise in the cost when one peak is held twice as tall, and it and its neighbours are fitted again."""
    near = np.argsort(np.abs(best.peaks[:, 1] - best.peaks[peak, 1]), kind="stable")[:_MOST_NEIGHBOURS]
    far = best.shape.total(window.x, best.peaks) - best.shape.total(window.x, best.peaks[near])
    rest = Window(window.x, window.y - far, window.weight, window.basis, window.widest)
    if ties is not None:
        places = np.arange(best.peaks.size).reshape(best.peaks.shape)[near]
        ties = ties[:, np.append(places, np.arange(best.peaks.size, len(best.point)))]
        ties = ties[ties.any(axis=1)]
    start, limits, own = best._replace(peaks=best.peaks[near]), limits[:, near], near == peak
    limits[:, own] = window.limits(start)[:, own]
    start.peaks[own, 0] = limits[0, own, 0] = 2 * best.peaks[peak, 0]
    return rest.fit_tied(start, limits, ties, 100, 1e-2 / len(window.x)).cost - best.cost


def _is_ceiling(y: np.ndarray, at_top: np.ndarray) -> bool:
    """It takes a run of exactly the greatest value, that is no baseline, and is not due to rounding or resampling."""
    if np.count_nonzero(at_top) < _FEWEST_IN_A_TOP or y.max() - np.quantile(y, 0.25) <= np.ptp(y) / 2:
        return False
    starts = np.flatnonzero(np.diff(y, prepend=np.nan))
    lengths, is_top = np.diff(starts, append=len(y)), at_top[starts]
    longest = np.argmax(lengths * is_top)
    start, length = starts[longest], lengths[longest]
    if length < _FEWEST_IN_A_TOP or length <= 2 * np.median(lengths[~is_top]):
        return False
    sides = y[max(start - length, 0) : start], y[start + length : start + 2 * length]
    fall = min(y.max() - side.min() for side in sides if len(side))
    return bool(fall > _LEAST_FALL * np.diff(np.unique(y)).min())
