"""Finds where a detector was saturated. A flat top is no line shape, and would be fitted as several peaks."""

import numpy as np

from bibun.fitting.peaks import noise
from bibun.fitting.peaks.mixtures import Line, Mixture, Window, places_of

_FEWEST_IN_A_TOP = 3  # Exact data may have two equal points, one on each side of a centre.
_LEAST_FALL = 20  # In rounding steps. A parabola that rounding made flat falls by 16 at most.


def saturated(y: np.ndarray) -> np.ndarray:
    """Which points are held at a ceiling, in a `y` that is finite and in order of x."""
    at_top = y == y.max()
    if not (_is_ceiling(y, at_top) or (at_top := _plateau(y)).any()):
        return np.zeros(len(y), dtype=bool)
    # At the rim only the points that noise pulled down are under the ceiling. Keeping them would lower the peak.
    deviation = min(np.median(noise.estimate(y[~at_top]).deviation), np.ptp(y) / 10)
    rim = (noise.smoothed(y, 2) > y.max() - 2.5 * deviation) | at_top
    stretches = np.cumsum(~rim)
    return rim & np.isin(stretches, stretches[at_top])


def cost_of_doubling(window: Window, best: Mixture, limits: np.ndarray, ties: np.ndarray, peak: int) -> float:
    """The rise in the cost when one peak is held twice as tall, and the rest is fitted again."""
    height = places_of(best.lines)[peak][0]
    doubled = 1 + (ties[ties[:, height] != 0] != 0).any(axis=0)
    lines = [
        Line(line.x, line.shape, line.values * doubled[place])
        for line, place in zip(best.lines, places_of(best.lines), strict=True)
    ]
    free = ties[ties[:, height] == 0]
    return window.fit(window.mixture(lines), lines, limits=limits, ties=free, steps=100, reach=40).cost - best.cost


def _plateau(y: np.ndarray) -> np.ndarray:
    """A top that dark subtraction has left not quite level. No sum of bands is so flat and then falls so sharply."""
    near = y >= y.max() - 0.01 * np.ptp(y)
    stretches = np.cumsum(~near)
    run = np.flatnonzero(near & (stretches == stretches[y.argmax()]))
    ends = run[0] - len(run) // 4, run[-1] + len(run) // 4
    is_plateau = len(run) >= 12 and ends[0] >= 0 and ends[1] < len(y) and len(run) < len(y) / 4
    return np.isin(np.arange(len(y)), run if is_plateau and y[list(ends)].max() < y.max() - 0.15 * np.ptp(y) else [])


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
