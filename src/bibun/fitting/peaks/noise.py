"""What can be told of a spectrum before anything is fitted: its noise, its plain maxima, and where to cut it."""

from itertools import pairwise

import numpy as np

_FLOOR = 1e-4  # Of the data's range. Without one, exact data would make every rounding error a peak.
_MOST_MAXIMA = 4


def smoothed(y: np.ndarray, reach: int) -> np.ndarray:
    return np.convolve(np.pad(y, reach, mode="edge"), np.full(2 * reach + 1, 1 / (2 * reach + 1)), mode="valid")


def noise_levels(y: np.ndarray, sigma: np.ndarray | None, fitted: np.ndarray | float = 0.0) -> np.ndarray:
    """Each point's standard deviation, raised where neighbours share their noise. `sigma` gives only its pattern.

    Sharp peaks look like noise, unless they are in the `fitted` curve.
    """
    floor, pattern = _FLOOR * np.ptp(y) + 1e-13, np.ones(len(y)) if sigma is None else sigma / np.median(sigma)
    if len(y) < 8:
        return pattern * max(0.02 * np.ptp(y), floor)
    rough, level = _roughness(y - fitted, 1) / pattern[2:-2], smoothed(y, 2)
    noise = max(_deviation(rough), 1e-150) * pattern
    if sigma is None and len(y) >= 100 and rough.any():
        order = np.argsort(level[2:-2])
        trend = np.corrcoef(np.arange(len(order)), np.minimum(rough, 4 * _deviation(rough))[order])[0, 1]
        if trend * np.sqrt(len(order)) > 4.5:  # The noise grows with the signal.
            cuts = [int(len(order) * (1 - share)) for share in 0.5 ** np.arange(1, 12) if len(order) * share >= 12]
            groups = np.split(order, [len(order) // 4, *cuts])
            above = level - level.min()
            heights = [np.median(above[2:-2][group]) for group in groups]
            spreads = np.maximum.accumulate([max(_deviation(rough[group]), 1e-150) for group in groups])
            noise = np.interp(above, heights, spreads) * np.maximum(above / (heights[-1] + floor), 1) ** 0.75
    # On smoothed data the differences at sharp peaks are mostly signal, so the raise does not apply to them in full.
    shared = _sharing(y - fitted) * np.sqrt(noise * np.min(noise / pattern) * pattern)
    return np.maximum(
        np.maximum(noise, shared) * _noisy_stretches(rough * pattern[2:-2] / noise[2:-2]), floor * pattern
    )


def ceiling(x: np.ndarray, y: np.ndarray, whole_x: np.ndarray, whole_y: np.ndarray) -> np.ndarray:
    """The most noise that a range of a spectrum can have. One full of bands has no quiet stretch to show its own."""
    known = np.flatnonzero(np.isfinite(whole_y))
    known = known[np.argsort(whole_x[known], kind="stable")]
    levels = np.interp(x, whole_x[known], noise_levels(whole_y[known], None))
    # The range may really be rougher than the rest.
    return np.maximum(levels, _deviation(_roughness(y, 1))) if len(y) >= 8 else levels + np.inf


def _noisy_stretches(sizes: np.ndarray) -> np.ndarray | float:
    """How much noisier than expected each part is, such as the end of a detector's range, where that is plain."""
    if (count := len(sizes) // 200) < 2:
        return 1.0
    ratios = np.array([1.48 * np.median(part) for part in np.array_split(sizes, count)])
    places = (np.arange(len(sizes) + 4) + 0.5) * count / (len(sizes) + 4) - 0.5
    return np.interp(places, np.arange(count), np.where(ratios > 1.6, ratios, 1))


def _roughness(y: np.ndarray, lag: int) -> np.ndarray:
    """Fourth differences, which leave little of a smooth signal, scaled to keep the size of white noise."""
    for _ in range(4):
        y = y[lag:] - y[:-lag]
    return np.abs(y) / np.sqrt(70)


def _deviation(sizes: np.ndarray) -> float:
    """Sharp peaks are clipped, at a level that is not 0 even for counts that are mostly 0."""
    return 1.26 * float(np.mean(np.minimum(sizes, 4.5 * np.median(sizes) or np.inf)))


def _sharing(y: np.ndarray) -> float:
    """Smoothed or interpolated noise looks small from point to point, but adds up as larger noise would."""
    if len(y) < 200:
        return 1.0
    length = (len(y) - 12) // 40 * 40
    near, far = (np.quantile(_roughness(y, lag)[:length].reshape(-1, 40).mean(axis=1), 0.2) for lag in (1, 3))
    ratio = far / near if near > 0 else 1.0
    return float(min(ratio * np.sqrt(min(ratio, 4)), 30)) if ratio > 1.6 else 1.0


def points_down(x: np.ndarray, y: np.ndarray, noise: np.ndarray) -> bool:
    """Whether the spectrum plainly hangs from its baseline, as a transmittance does."""
    level = smoothed(y, 1)
    tilted = level - np.polyval(np.polyfit(x, level, 1), x)
    depth = np.median(level) - level.min()
    inside = 0.02 * len(y) < level.argmin() < 0.98 * len(y) and depth > 8 * np.median(noise)
    mostly = all(
        np.median(each) - each.min() > ratio * (each.max() - np.median(each))
        for each, ratio in [(level, 3), (tilted, 2)]
    )
    return bool(inside and mostly)


def maxima(y: np.ndarray, noise: np.ndarray) -> list[int]:
    """The places of the maxima that stand clear of the noise on both sides."""
    levels, margins = smoothed(y, 1).tolist(), (5 * noise).tolist()
    found, rising, extreme = [], False, 0
    for at, level in enumerate(levels):
        change = level - levels[extreme] if rising else levels[extreme] - level
        if change > 0:
            extreme = at
        elif -change > max(margins[at], margins[extreme]):
            found += [extreme] * rising
            rising, extreme = not rising, at
    return found


def cuts(y: np.ndarray, noise: np.ndarray, tops: list[int]) -> list[int]:
    """Where to cut a long pattern so that each piece has few maxima: in its widest and lowest valleys."""
    level, middles, floors, widths = smoothed(y, 1), [], [], []
    for left, right in pairwise(tops):
        valley = level[left:right]
        depth = min(level[left], level[right]) - valley.min()
        bottom = left + np.flatnonzero(valley <= valley.min() + 0.15 * depth + noise[left:right])
        middles.append(int(bottom[len(bottom) // 2]))
        floors.append(valley.min())
        widths.append(len(bottom))
    raised = [(floor - min(floors[max(at - 2, 0) : at + 3])) / noise[middles[at]] for at, floor in enumerate(floors)]
    merit = np.array(widths) / np.sqrt(10 + np.array(raised))
    chosen, pending = [], [(0, len(middles))]
    while pending:
        first, end = pending.pop()
        if end - first >= _MOST_MAXIMA:
            margin = (end - first) // 8
            at = first + margin + int(merit[first + margin : end - margin].argmax())
            chosen.append(middles[at])
            pending += [(first, at), (at + 1, end)]
    return [0, *sorted(chosen), len(y)]
