"""Finds spikes, such as a cosmic ray leaves: one or two points far from their neighbours, with no flanks."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

_SIDE = 3
_LEAST_HEIGHT = 6  # In standard deviations.
_LEAST_SHARPNESS = 9  # Height over the curvature of the flanks. A Lorentzian two points wide has 6.3.


def spikes(y: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Which points are spikes, in data or residuals that are in order of x."""
    if len(y) <= 20:
        return np.zeros(len(y), dtype=bool)
    y, deviation = (np.pad(each, _SIDE, mode="reflect") for each in (y, deviation))  # The first point is often 0.
    found = np.zeros(len(y), dtype=bool)
    for length in (1, 2):
        size = 2 * _SIDE + length
        middle = np.arange(_SIDE, _SIDE + length)
        sides, design = np.delete(np.arange(size), middle), np.vander(np.arange(size), 2)
        windows = sliding_window_view(y, size)
        off = windows - windows[:, sides] @ (design @ np.linalg.pinv(design[sides])).T
        # A spike raises the noise that is expected at its own level, so that of its flanks is taken.
        noise = sliding_window_view(deviation, size)[:, [0, -1]].max(axis=1)
        bend = np.sqrt(np.maximum(np.mean(off[:, sides] ** 2, axis=1) - 1.5 * noise**2, 0))
        heights = np.abs(off[:, middle])
        is_spike = (heights.min(axis=1) > _LEAST_HEIGHT * noise / length) & (
            heights.max(axis=1) > _LEAST_HEIGHT * noise
        )
        # A line that is narrower than the sampling still raises the point on each side of it.
        rises = (off[:, [_SIDE - 1, -_SIDE]] - off[:, [_SIDE - 2, 1 - _SIDE]]) * np.sign(off[:, middle].sum(axis=1))[
            :, None
        ]
        has_flanks = rises.min(axis=1) > np.maximum(2 * noise, 0.005 * heights.max(axis=1))
        is_spike &= (heights.max(axis=1) > _LEAST_SHARPNESS * bend) & ~has_flanks
        found[np.flatnonzero(is_spike)[:, None] + middle] = True
    return found[_SIDE:-_SIDE]
