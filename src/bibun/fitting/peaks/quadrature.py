"""Stands two nodes in for each run of points over which some lines are nearly straight.

They are the nodes of Gauss's rule for the points' weights. So a fit costs as much as its lines have detail, however
finely they are sampled, and it is still a least-squares problem: that of the points, for changes linear in each run.
"""

from typing import NamedTuple

import numpy as np

PAST_TIES = 1.0001
"""Widths begin as multiples of the sampling. Times this, their ends miss the points, and rounding decides nothing."""
_RUNS_IN_A_WIDTH = 4
_LONGEST_RUN = 1 / 80  # Half a piece of the finest spline.
_WORTHWHILE = 150  # Points saved.


class Points(NamedTuple):
    x: np.ndarray
    weight: np.ndarray
    rest: np.ndarray
    """Weighted."""
    modes: np.ndarray
    """Weighted, one a row."""


def thinned(points: Points, centers: np.ndarray, widths: np.ndarray) -> Points:
    x = points.x
    if len(x) <= _WORTHWHILE:
        return points
    scales = np.maximum(np.abs(x - centers[:, None]) - widths[:, None] / 2, widths[:, None]).min(axis=0)
    steps = np.diff(x, prepend=x[0]) * PAST_TIES / np.minimum(scales / _RUNS_IN_A_WIDTH, _LONGEST_RUN)
    # Two nodes are exact for a run of two points, so none need be shorter.
    runs = np.floor(np.cumsum(np.where(steps > 2, 1, np.minimum(steps, 0.5))))
    if 2 * runs[-1] > len(x) - _WORTHWHILE:
        return points
    starts = np.flatnonzero(np.diff(runs, prepend=-1))
    lengths, mass = np.diff(starts, append=len(x)), points.weight**2

    def sums(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts, axis=-1)

    whole, offset = sums(mass) + 1e-100, x - np.repeat(x[starts], lengths)
    mean = sums(mass * offset) / whole
    offset -= np.repeat(mean, lengths)
    variance = sums(mass * offset * offset) / whole + 1e-24
    lean = sums(mass * offset * offset * offset) / (2 * whole * variance)
    nodes = lean + np.sqrt(lean * lean + variance) * [[-1], [1]]
    weight = np.sqrt(whole * variance / (variance + nodes * nodes))
    level, tilt = weight / whole, weight * nodes / (whole * variance)

    def at_nodes(values: np.ndarray) -> np.ndarray:
        weighted = values * points.weight
        means = sums(weighted)
        weighted *= offset
        slopes = sums(weighted)
        return np.concatenate([means * level[side] + slopes * tilt[side] for side in (0, 1)], axis=-1)

    return Points((x[starts] + mean + nodes).ravel(), weight.ravel(), at_nodes(points.rest), at_nodes(points.modes))
