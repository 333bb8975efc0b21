"""The last fit of all the peaks at once, with the user's constraints, and its errors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bibun.display.progress import tick
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.peaks.baselines import baseline_for
from bibun.fitting.peaks.constraints import Constraints, Units
from bibun.fitting.peaks.discovery import Spectrum
from bibun.fitting.peaks.errors import uncertainty_of
from bibun.fitting.peaks.mixtures import Line, Mixture, Window, line_of, places_of, point_of, total
from bibun.fitting.peaks.model import measures
from bibun.fitting.peaks.overlap import groups_of
from bibun.fitting.peaks.saturation import cost_of_doubling
from bibun.fitting.peaks.shapes import SHAPES, Shape

_LEAST_RISE = 9  # In χ²: three standard errors.
_MANY = 16
_REACH = 30  # In widths. There a Lorentzian has fallen to 0.03%.


class Finished(NamedTuple):
    window: Window
    start: list[Line]
    best: Mixture
    limits: np.ndarray
    ties: np.ndarray
    uncertainty: Uncertainty
    free: float

    def path(self) -> list[Mixture]:
        window, start, places = self.window, self.start, places_of(self.start)
        steps = window.path(window.mixture(start), start, self.limits, self.ties, 60, 1e-3, _REACH) if start else ()
        return [
            window.mixture([Line(line.x, line.shape, point[at]) for line, at in zip(start, places, strict=True)])
            for point, _ in steps
        ]


def finish(
    spectrum: Spectrum,
    lines: Sequence[Line],
    constraints: Constraints,
    units: Units,
    anchors: np.ndarray | None,
    may_drop: bool,
    may_reshape: bool,
    absolute_sigma: bool,
) -> Finished:
    """`anchors` are the least and the greatest centre of each line. If `may_drop`, lines of no clear area go."""
    if absolute_sigma:
        spectrum.misfit[:] = 1
    lines = sorted(lines, key=lambda line: line.center) if anchors is None else list(lines)
    while True:
        found = _fit(spectrum, start := lines, constraints, units, anchors, absolute_sigma)
        if may_reshape and len(lines) <= _MANY and (bands := _bands_of(found.best.lines)):
            alike = _fit(
                spectrum, _with_one_profile(found.best.lines, bands), constraints, units, anchors, absolute_sigma, bands
            )
            saved = len(found.ties) - len(alike.ties)
            if alike.best.converged and alike.best.cost < found.best.cost + 2 * saved + _LEAST_RISE / 2:
                found = alike
        lines = list(found.best.lines)
        if may_drop and len(peaks := spectrum.take_in(found.window, lines)) < len(lines):
            lines = peaks
            continue
        if spectrum.baseline.name == "spline" and not (found.best.stiffness or spectrum.baseline.sampled):
            spectrum.baseline, lines = baseline_for("linear"), start
            continue
        if not (may_drop and (unclear := _unclear(found))):
            return _with_hidden_tops(spectrum, found)
        # Most often it is only the wings that are unclear, and a shape with fewer parameters settles those.
        for line in unclear:
            band = [other for other in lines if abs(line.center - other.center) < (line.width + other.width) / 2]
            shaped = [other for other in band if may_reshape and other.shape.extras]
            # A neighbour's shape is given up only after the line's own, and not if that is much the stronger.
            shaped = [line] if line in shaped else [other for other in shaped if other.height < 3 * line.height]
            lines = [other for other in lines if other not in (shaped or [line])]
            lines += [other.reshaped(_plainest(other)) for other in shaped]
        lines.sort(key=lambda line: line.center)


def _bands_of(lines: Sequence[Line]) -> list[list[int]]:
    """The positions of overlapping lines of one shape. One's tail could stand in for its neighbour's area."""
    groups = [group for group in groups_of(lines) if len({line.shape for line in group}) == 1 < len(group)]
    return [[lines.index(line) for line in group] for group in groups if group[0].shape.extras]


def _with_one_profile(lines: Sequence[Line], bands: Sequence[Sequence[int]]) -> list[Line]:
    lines = list(lines)
    for band in bands:
        extras = np.median([lines[at].values[3:] for at in band], axis=0)
        for at in band:
            lines[at] = line_of(lines[at].x, lines[at].shape, *lines[at].outline, *extras)
    return lines


def _plainest(line: Line) -> Shape:
    fractions = [value for name, value in zip(line.shape.fields, line.values, strict=True) if "fraction" in name]
    return SHAPES["lorentzian" if fractions and np.mean(fractions) > 0.5 else "gaussian"]


def _fit(
    spectrum: Spectrum,
    lines: list[Line],
    constraints: Constraints,
    units: Units,
    anchors: np.ndarray | None,
    absolute_sigma: bool,
    bands: Sequence[Sequence[int]] = (),
) -> Finished:
    """The lines of each of `bands` share their extras."""
    trusted = spectrum.sigma[spectrum.kept] if absolute_sigma and spectrum.sigma is not None else None
    window = spectrum.window(lines, trusted)
    limits = window.limits(lines)
    for at, (line, place) in enumerate(zip(lines, places_of(lines), strict=True)):
        if anchors is not None:
            limits[:, place[1]] = anchors[:, at] + line.values[1] - line.center
        elif not (constraints.shares_shapes or constraints.spacings is not None or constraints.names):
            # Lines must not wander off to mend the baseline, or make up for a shape that was named wrongly.
            limits[:, place[1]] = np.clip(line.values[1] + np.array([-0.7, 0.7]) * line.width, *limits[:, place[1]])
            limits[1, place[2]] = min(max(3 * line.width, window.narrowest), 1)
    start, limits, ties = constraints.apply(lines, limits, units)
    places = places_of(lines)
    for shared in (each for band in bands for each in np.array([places[at][3:] for at in band]).T):
        rows = ties[:, shared].any(axis=1)
        ties = np.vstack([ties[~rows], ties[rows].sum(axis=0)])
    is_tied, is_large = len(ties) < ties.shape[1], len(lines) > _MANY
    lines = start
    for attempt in range(20):
        tick()
        options = {"limits": limits, "ties": ties if is_tied else None, "reach": _REACH if is_large else np.inf}
        best = window.mixture(lines)
        # It may creep along a valley, by amounts far below its errors. That is done on fewer points, and cut short.
        tolerance = 0.1 * max(best.cost / len(spectrum.x), 1) * max(len(lines) / _MANY, 1)
        rough = window.fit(best, lines, steps=500, tolerance=tolerance, is_rough=True, **options)
        best = min(rough, best, key=lambda mixture: mixture.cost)
        last = tolerance if is_large else 1e-12
        best = window.fit(best, best.lines, steps=12, tolerance=last, is_rough=is_large, **options)
        best = best._replace(steps=rough.steps + best.steps, converged=rough.converged or best.converged)
        lines, baseline = list(best.lines), spectrum.baseline
        if baseline.name == "shirley" and attempt < 19:
            following = baseline.under(spectrum.x, total(lines, len(spectrum.x)))
            if np.abs(following.step - baseline.step).max() > (1e-3 if is_large else 1e-6):
                spectrum.baseline = following
        if spectrum.baseline is baseline:
            break
        window = spectrum.window(lines, trusted)
    uncertainty, free, _ = uncertainty_of(window, best, ties, None if trusted is not None else spectrum.noise)
    return Finished(window, start, best, limits, ties, uncertainty, free)


def _unclear(found: Finished) -> list[Line]:
    """The lines whose area is within its error of nothing, or whose area and height are both within about two.

    Of neighbours only the worst, since it blurs the rest.
    """
    lines = found.best.lines
    point = np.append(point_of(lines), found.window.levels(found.best))
    values, slopes = measures([line.shape for line in lines], places_of(lines), point)
    with np.errstate(all="ignore"):
        heights, areas = (np.abs(values[:, at]) / np.sqrt(found.uncertainty.variance(slopes[:, at])) for at in (1, 3))
        clarity = np.nan_to_num(np.minimum(areas, np.fmax(heights, areas) / 2))
    unclear: list[Line] = []
    for at in np.argsort(clarity):
        line = lines[at]
        is_apart = all(abs(line.center - other.center) > 2 * (line.width + other.width) for other in unclear)
        # A top that saturation hides leaves a line's size open, but not that it is there.
        if clarity[at] < 1.2 and is_apart and np.count_nonzero(found.window.weight[line.within(0.5)] == 0) < 3:
            unclear.append(line)
    return unclear


def _with_hidden_tops(spectrum: Spectrum, found: Finished) -> Finished:
    """Flanks alone leave a long, curved valley in the cost, which the curvature at its lowest point does not show."""
    uncertainty = found.uncertainty
    for at, (line, place) in enumerate(zip(found.best.lines, places_of(found.best.lines), strict=True)):
        if not (spectrum.saturated[line.within(0.5)].any() and found.ties[:, place[0]].any()):
            continue
        if cost_of_doubling(found.window, found.best, found.limits, found.ties, at) < _LEAST_RISE:
            uncertainty = uncertainty.without(np.delete(place, 1).tolist())
    return found._replace(uncertainty=uncertainty)
