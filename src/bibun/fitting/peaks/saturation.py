"""Finds where a detector was saturated. A flat top is no line shape, and would be fitted as several peaks."""

import numpy as np

from bibun.fitting.peaks import noise

_FEWEST_IN_A_TOP = 3  # Exact data may have two equal points, one on each side of a centre.
_LEAST_FALL = 20  # In rounding steps. A parabola that rounding made flat falls by 16 at most.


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
