"""Tells the bands that are only background from peaks. A spline takes them in, as further curves of its own."""

from collections.abc import Sequence

import numpy as np

from bibun.fitting.peaks.mixtures import Line, Window, total
from bibun.fitting.peaks.shapes import SHAPES, TAILS

_EDGE, _TRAILING = 12, 4  # Tails, in standard deviations.
_FLAT = 1.75  # Two like lines that just make one maximum are about so flat.


def is_clear(line: Line, weight: np.ndarray) -> bool:
    """Whether it is ten standard errors high. A fainter line does not set the scale that tells peaks from baseline."""
    part, curve = line.trace
    return bool(np.sum(np.square(curve * weight[part])) > 100)


def is_flat(line: Line) -> bool:
    return line.shape is SHAPES["flat_topped"] and line.values[4] > _FLAT


def usual_width(lines: Sequence[Line], weight: np.ndarray) -> float | None:
    """A line that an end cuts short may be only a flank of the background, and says nothing of the peaks' scale."""
    inside = [line for line in lines if abs(line.center) < 0.5 - line.width / 2]
    widths = sorted(line.width for line in inside if is_clear(line, weight))
    return widths[int(0.4 * (len(widths) - 1))] if widths else None


def is_background(window: Window, line: Line, lines: Sequence[Line]) -> bool:
    """Whether it has no maximum in the data, is a continuum that begins at an edge, or is far broader than the others
    and fills the data or runs off them.

    A baseline that cannot bend does without it only if it is broad and low.
    """
    room, is_supple = 0.5 - abs(line.center), bool(window.baseline.pieces)
    if is_supple and room < 0.5 * line.width and not _shows_maximum(window, line):
        # One that is as wide as the others, and whose top is in the data, is a peak that the end cuts short.
        like = usual_width([other for other in lines if other is not line], window.weight) or 0
        if room < 0.15 * line.width or not like / 2 < line.width < 2 * like:
            return True
    # An exponential tail, however long, is a peak's if that rises from a stretch of baseline and returns to it.
    is_whole = line.shape.name in TAILS and room > line.width and _share_at_the_ends(line) < 0.05
    tail = _tail(line) if is_supple and not is_whole else 0
    # A slit gives all its lines one width. A far wider flat top is only a level stretch between two steps.
    if is_supple and is_flat(line) and line.width > 4 * (usual_width(lines, window.weight) or np.inf):
        return True
    is_narrow = line.width < min(0.2, max(room, 0.04))
    if is_narrow and abs(tail) < _TRAILING and room > 0.6 * line.width:
        return False
    usual = usual_width([other for other in lines if other is not line], window.weight) or np.inf
    if is_supple and room < min(0.6 * line.width, 0.15) and line.width > 2 * usual:
        return True
    if abs(tail) > _EDGE and line.width > np.clip(3 * usual, 0.06, 0.15):
        return True
    if abs(tail) >= _TRAILING and line.width > max(usual, (0.5 + line.center * np.sign(tail)) / 1.5):
        return True  # The data begin with its rise, as they do at a filter's or a discriminator's threshold.
    if is_narrow or min(line.width, 0.5) < 6 * usual:
        return False
    return is_supple or bool(line.width > room and 4 * abs(line.height) < max(other.height for other in lines))


def background_bands(window: Window, lines: Sequence[Line]) -> list[Line]:
    """With them go the broad bands beside them that make no hump in the data: a step takes several to fit."""
    bands = [line for line in lines if is_background(window, line, lines)]
    if window.baseline.pieces:
        levels = window.levels(window.mixture(lines))
        bands += [line for line in lines if line not in bands and _is_in_a_hollow(window, levels, line)]
    broad = [line for line in lines if line.width > 0.15 and line not in bands]
    level = window.y - total([line for line in lines if line not in (*bands, *broad)], len(window.x))
    for line in broad:
        places = line.center + line.width * np.array([-0.5, 0, 0.5])
        left, top, right = (level[np.argsort(np.abs(window.x - at))[: len(level) // 30 + 1]].mean() for at in places)
        is_beside = any(abs(line.center - band.center) < line.width + band.width / 2 for band in bands)
        if is_beside and top - max(left, right) < 0.1 * line.height:
            bands.append(line)
    return bands


def asked_for(bands: Sequence[Line], peaks: Sequence[Line], count: int, centers: np.ndarray | None) -> list[Line]:
    """The bands that stay peaks because the user expects them: humps that make up the count, or at given centres."""
    if count and not peaks:
        return list(bands)
    humps = [band for band in bands if _share_at_the_ends(band) < 0.3]
    if centers is not None:
        spare = [at for at in centers if all(abs(at - peak.center) > peak.width / 2 for peak in peaks)]
        humps = [hump for hump in humps if any(abs(at - hump.center) < 0.15 * hump.width for at in spare)]
        count = len(peaks) + len(spare)
    return sorted(humps, key=lambda hump: -hump.height * hump.width)[: max(count - len(peaks), 0)]


def curves_of(band: Line, x: np.ndarray) -> list[np.ndarray]:
    """What a spline gains by taking it in. A tail must decay, so one that lasts also brings the step that does not.

    That step's slopes in its place and width come too. They leave both open, and add their errors to the peaks'.
    """
    curves = [band.shape.curve(x, band.values) / band.height]
    if band.shape.name in TAILS and abs(_tail(band)) > _EDGE and _share_at_the_ends(band) > 0.5:
        t = (x - band.values[1]) / band.values[2]
        rise = SHAPES["gaussian"].profile(t)
        curves += [band.shape.profile(t, 1e9), rise, t * rise]
    return curves


def is_pedestal(line: Line, lines: Sequence[Line]) -> bool:
    """Whether it is a low, broad foot under several narrow lines or a far taller one, as imperfect wings leave."""
    narrow = [other for other in lines if 3.5 * other.width < line.width]
    above = [other for other in narrow if abs(other.center - line.center) < 0.7 * line.width]
    if any(
        abs(other.center - line.center) < other.width / 2 and other.height > 3 * abs(line.height) for other in above
    ):
        return True
    is_continuum = len(above) > 1 and line.width > 0.025  # A piece of the finest spline.
    return any(other.height > 10 * abs(line.height) for other in (lines if is_continuum else above))


def _is_in_a_hollow(window: Window, levels: np.ndarray, line: Line) -> bool:
    """Whether the baseline sinks under it by half its height. The two then only make up a step or a dip together."""
    left, top, right = levels @ window.baseline.basis(np.clip(line.center + line.width * np.arange(-1, 2), -0.5, 0.5))
    return bool(((left + right) / 2 - top) * np.sign(line.height) > 0.5 * abs(line.height))


def _share_at_the_ends(line: Line) -> float:
    """Of its height, at the end of the data where more is left."""
    return float(np.max(line.shape.curve(np.array([-0.5, 0.5]), line.values) / (line.height or 1)))


def _tail(line: Line) -> float:
    """Negative towards low x. For a skewed line, that of an exponentially modified Gaussian that is as lopsided."""
    return (TAILS | {"skewed": 8}).get(line.shape.name, 0) * float(line.values[-1])


def _shows_maximum(window: Window, line: Line) -> bool:
    """Whether the data fall by five standard errors between its top and their nearer end."""
    beyond = window.x * np.sign(line.center) > abs(line.center)
    fall = (line.height - line.shape.curve(window.x[beyond], line.values)) * window.weight[beyond]
    return bool(fall @ fall > 25)


def cut_off(y: np.ndarray) -> np.ndarray:
    """Which points are dead channels: one value at an end of the data, from which they jump to a lasting level."""
    dead = np.zeros(len(y), dtype=bool)
    for values, marks in [(y, dead), (y[::-1], dead[::-1])] if len(y) > 50 else ():
        run = int(np.argmax(values != values[0]))
        rise = values[run : run + max(len(y) // 10, 20)] - values[0]
        if run < 4 or len(y) - run < 50 or np.ptp(rise[5:]) == 0:
            continue
        steps, level = np.diff(rise, prepend=0), rise.max()
        if np.quantile(rise[5:], 0.1) > 0.05 * level > 0 and steps[:4].max() > 0.1 * level > 0.005 * np.ptp(y):
            steepest = int(steps[:4].argmax())
            marks[: run + steepest + int(np.argmax(steps[steepest:] < 0.1 * level))] = True
    return dead
