"""Where peaks may be, judged from the data or the residuals before anything is fitted there."""

import numpy as np

from bibun.fitting.peaks.noise import at_scale, differences, smoothed
from bibun.fitting.peaks.quadrature import PAST_TIES
from bibun.fitting.peaks.spikes import spikes

Outline = tuple[float, float, float]
"""A height, a centre and a full width at half maximum."""
_GRID = 400
_LASTING, _LONGEST_RISE = 0.3, 0.05  # Of the range of x.


def points_down(x: np.ndarray, y: np.ndarray, noise: np.ndarray) -> bool:
    """Whether the spectrum plainly hangs from its baseline, as a transmittance does."""
    kept = ~spikes(y, noise)  # One dead channel would outweigh all the dips.
    x, y = x[kept], y[kept]
    level = smoothed(y, 1)
    both = level, level - np.polyval(np.polyfit(x, level, 1), x)
    depth = np.median(level) - level.min()
    # Bands that fill the data pass for noise until they are fitted, but not on the scale of a few points.
    size = min(np.median(noise), 2 * at_scale(y, 4)) if len(y) > 100 else np.median(noise)
    inside = 0.02 * len(y) < level.argmin() < 0.98 * len(y) and depth > 8 * size
    plain, levelled = ((np.median(each) - each.min()) / (each.max() - np.median(each) + 1e-300) for each in both)
    # Where bands fill the data the median is far from the baseline, but their tips are still sharper than the gaps.
    return bool(inside and ((plain > 3 and levelled > 2) or (plain > 1.5 and levelled > 0.9 and _sharpest(y) > 0.1)))


def _sharpest(y: np.ndarray) -> float:
    """From -1 if the sharpest turns are all maxima, to 1 if they are all minima."""
    blocks = {max(len(y) // count, 1) for count in (200, 100, 50, 25)}
    cubes = np.concatenate([differences(y, 2, block) / np.sqrt(block) for block in blocks]) ** 3
    return float(cubes.sum() / (np.abs(cubes).sum() + 1e-300))


def maxima(x: np.ndarray, y: np.ndarray, noise: np.ndarray) -> list[Outline]:
    """The maxima that stand clear of the noise on both sides, in the data as they are or averaged more and more."""
    found: list[Outline] = []
    reach = 1
    while not found or 30 * reach < len(x):
        places, level = x[::reach], smoothed(y, reach)[::reach]
        turns = _turning_points(level, 7 * noise[::reach] / np.sqrt(2 * reach + 1))
        known = np.array([center for _, center, _ in found])
        for left, top, right in zip(turns[::2], turns[1::2], turns[2::2], strict=False):
            height = level[top] - max(level[left], level[right])
            low = left + np.flatnonzero(level[left:top] < level[top] - height / 2)[-1]
            high = top + np.flatnonzero(level[top : right + 1] < level[top] - height / 2)[0]
            if not np.any((known >= places[low]) & (known <= places[high])):
                found.append((height, places[top], (places[high] - places[low]) * (1 - 1 / (high - low))))
        reach *= 3
        if reach > len(x):
            break
    return found


def minima(x: np.ndarray, y: np.ndarray, noise: np.ndarray) -> list[Outline]:
    """The dips below the running median. Valleys between crowded peaks are among them."""
    stride = len(y) // 400 + 1
    reach = len(y) // stride // 10 + 1
    below = np.maximum(np.interp(x, x[::stride], np.median(_around(y[::stride], reach), axis=1)) - y, 0)
    return [(-depth, center, width) for depth, center, width in maxima(x, below, noise)]


def is_dip(x: np.ndarray, y: np.ndarray, outline: Outline) -> bool:
    """Whether the data there go below their lower level on both sides, as they do not in a valley between peaks."""
    height, center, width = outline
    ends = x.searchsorted(center + width * PAST_TIES * np.array([-7, -1, -0.3, 0.3, 1, 7]))
    left, top, right = (y[first:end] for first, end in ends.reshape(3, 2))
    if width > 0.15 or not (len(left) and len(top) and len(right)):
        return False
    return bool(top.mean() < (np.quantile(left, 0.1) + np.quantile(right, 0.1)) / 2 + 0.4 * height)


def edges(x: np.ndarray, y: np.ndarray, noise: np.ndarray) -> list[Outline]:
    """The steps to a level that lasts, such as absorption edges. A width is that of the rise, and negative for a fall.

    A morphological opening takes away whatever is narrower than its window, and leaves the steps as sharp as they are.
    """
    grid = np.linspace(x[0], x[-1], _GRID)
    level, reach = np.interp(grid, x, smoothed(y, len(y) // _GRID + 1)), int(_LASTING * _GRID / 2)
    floor = _around(_around(level, reach).min(axis=1), reach).max(axis=1)
    found = []
    for side in (1, -1):
        at, low, high = grid[::side], floor[::side], level[::side]
        near = int(_LONGEST_RISE * _GRID)
        rises = np.where(np.arange(_GRID - near) < 0.7 * _GRID, low[near:] - low[:-near], 0)
        first = int(rises.argmax())
        start, end = max(first - near, 0), first + 2 * near
        rise = low[end] - low[start]
        is_tall = rise > max(10 * np.interp(at[first], x, noise), 0.25 * (high[start : end + near].max() - low[start]))
        # On a slope, a peak's flank would pass for a step.
        if is_tall and rises[first] > 0.75 * rise and np.ptp(low[max(start - 3 * near, 0) : start + 1]) < 0.2 * rise:
            places = np.interp(
                [0.12, 0.5, 0.88], np.maximum.accumulate(low[start:end] - low[start]) / rise, at[start:end]
            )
            found.append((rise, places[1], places[2] - places[0]))
    return found


def _around(values: np.ndarray, reach: int) -> np.ndarray:
    return np.lib.stride_tricks.sliding_window_view(np.pad(values, reach, mode="edge"), 2 * reach + 1)


def _turning_points(level: np.ndarray, margin: np.ndarray) -> list[int]:
    """Valleys and tops in turn, from a valley on, between which the level moves by more than the margin."""
    levels, margins = level.tolist(), margin.tolist()
    found, rising, extreme = [], False, 0
    for at, value in enumerate(levels):
        change = value - levels[extreme] if rising else levels[extreme] - value
        if change > 0:
            extreme = at
        elif -change > max(margins[at], margins[extreme]):
            found.append(extreme)
            rising, extreme = not rising, at
    return [*found, extreme]


def bumps(x: np.ndarray, residuals: np.ndarray, weight: np.ndarray, least: float, most: int) -> list[Outline]:
    """Stretches of the weighted residuals, of any width, that stand `least` standard errors above their own flanks.

    The clearest come first, and those that only repeat a clearer one are left out.
    """
    count, reach = len(x), 1
    tables: list[np.ndarray] = []
    sums, masses = (np.append(0, np.cumsum(each)) for each in (residuals * weight, weight**2))
    while not tables or 4 * reach < count:
        places = np.arange(0, count, max(1, reach // 2))
        edges = np.clip(places + np.array([[-4 * reach], [-reach], [reach + 1], [4 * reach + 1]]), 0, count)
        total, mass = np.diff(sums[edges], axis=0), np.diff(masses[edges], axis=0) + 1e-100
        heights = total[1] / mass[1] - (total[0] + total[2]) / (mass[0] + mass[2])
        scores = heights / np.sqrt(1 / mass[1] + 1 / (mass[0] + mass[2]))
        tops = (scores > least) & (scores >= np.roll(scores, 1)) & (scores >= np.roll(scores, -1))
        widths = x[edges[2, tops] - 1] - x[edges[1, tops]]
        tables.append(np.stack([scores[tops], 1.3 * heights[tops], x[places[tops]], widths]))
        reach = int(reach * 1.5) + 1
    table = np.hstack(tables)
    found: list[Outline] = []
    while table.size and len(found) < most:
        _, height, center, width = table[:, table[0].argmax()].tolist()
        found.append((height, center, width))
        apart = np.abs(table[2] - center) > np.maximum(table[3], width) * 0.75 * PAST_TIES
        table = table[:, apart | (5 * PAST_TIES * table[3] < width)]
    return found
