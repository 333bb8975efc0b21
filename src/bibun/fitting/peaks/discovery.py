"""Searches a spectrum in rounds. Each round's residuals give a better model of the noise for the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bibun.fitting.peaks.background import asked_for, background_bands, curves_of, is_clear, is_pedestal, usual_width
from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.candidates import Outline, edges, is_dip, maxima, minima
from bibun.fitting.peaks.mixtures import Line, Mixture, Window, line_of, total
from bibun.fitting.peaks.noise import FLOOR, Noise, at_scale, estimate, least, oversampling
from bibun.fitting.peaks.quadrature import PAST_TIES
from bibun.fitting.peaks.search import Search, misfit
from bibun.fitting.peaks.shapes import SHAPES, Shape
from bibun.fitting.peaks.spikes import spikes

MAX_PEAKS = 1000
_ROUNDS = 3
_WORST_SHAPE = 0.015  # Of a line's height.
_WORST_WING = 0.2  # Of the signal, beyond about three widths.


@dataclass
class Spectrum:
    """Data in the search's units and in order of x, with what has been learnt of them so far."""

    x: np.ndarray
    y: np.ndarray
    sigma: np.ndarray | None
    sign: float
    """-1 if `y` was turned over, to make its dips peaks."""
    baseline: Baseline
    saturated: np.ndarray
    drops_spikes: bool
    whole: np.ndarray | None
    """The y of the whole spectrum, if this is a range of it. One full of bands has no quiet stretch of its own."""
    is_white: bool
    """Whether the noise is known to be independent from point to point."""
    spikes: np.ndarray = field(init=False)
    needles: np.ndarray = field(init=False)
    """The spikes that were first fitted as lines, as they may be on a peak."""
    noise: Noise = field(init=False)
    """Of the points that are kept."""
    misfit: np.ndarray = field(init=False)
    """The factor by which each point's error exceeds the noise, because the shapes are not quite right."""
    fitted: np.ndarray = field(init=False)
    slack: float = 1
    """By what factor the spline may have more freedom than usual."""
    ceiling: float = np.inf
    """The most that correlated noise can typically amount to. Peaks that are not yet fitted look like more."""
    zeros: tuple[float, ...] = ()
    """The x at which the baseline is held at 0, since it would sink below that."""

    def __post_init__(self) -> None:
        self.spikes, self.needles = np.zeros((2, len(self.x)), dtype=bool)
        self.misfit = np.ones(len(self.x))
        self.learn(None)

    @property
    def kept(self) -> np.ndarray:
        return ~(self.saturated | self.spikes)

    @property
    def is_exact(self) -> bool:
        """Whether the shapes fit to within the noise."""
        return bool(self.misfit.max() < 1.3)

    def learn(self, fitted: np.ndarray | None, is_early: bool = False) -> None:
        """Estimate the noise and mark the spikes, from the data alone or from a fit's residuals."""
        self._estimate(fitted, is_early)
        if not self.drops_spikes:
            return
        # All are judged anew, since the top of a peak that was not yet fitted may have passed for one.
        known, found = ~self.saturated, np.zeros(len(self.x), dtype=bool)
        deviation = np.interp(np.flatnonzero(known), np.flatnonzero(self.kept), self.noise.deviation)
        found[known] = spikes(self.y[known], deviation)
        if fitted is not None:  # On a steep flank a spike shows only in the residuals, but so does a poor fit.
            rest, signal = (self.y - fitted)[known], (fitted - np.median(fitted))[known]
            sharpness = np.convolve(
                np.abs(np.diff(signal, 2, prepend=signal[0], append=signal[-1])), np.ones(5), "same"
            )
            found[known] &= ~self.spikes[known] | (np.abs(rest) > 3 * deviation)
            found[known] |= spikes(rest, deviation) & (np.abs(rest) > np.maximum(0.1 * signal, sharpness))
        found |= self.needles
        if np.any(found != self.spikes):
            self.spikes = found
            self._estimate(fitted, is_early)

    def with_spikes(self) -> "Spectrum":
        """Take the spikes back, and look for no more."""
        self.drops_spikes, self.spikes = False, np.zeros(len(self.x), dtype=bool)
        self.learn(None)
        return self

    def without_needles(self, window: Window, lines: Sequence[Line]) -> list[Line]:
        """Among wide lines, one as narrow as the sampling allows is a spike."""
        narrow = [line for line in lines if line.width < 1.3 * window.narrowest]
        wide = [line for line in lines if line not in narrow and is_clear(line, window.weight)]
        if (
            not self.drops_spikes
            or len(narrow) > len(wide)
            or (usual_width(wide, window.weight) or 0) < 4 * window.narrowest
        ):
            return list(lines)
        for line in narrow:
            self.needles[line.within(1)] = True
        return [line for line in lines if line not in narrow]

    def _estimate(self, fitted: np.ndarray | None, is_early: bool) -> None:
        kept = self.kept
        sigma = None if self.sigma is None else self.sigma[kept]
        fitted = None if fitted is None else self.sign * fitted[kept]
        self.noise = estimate(self.sign * self.y[kept], sigma, fitted, is_early, self.is_white)
        if len(self.noise.correlation) > 1 and (excess := np.median(self.noise.effective) / self.ceiling) > 1:
            self.noise = self.noise._replace(deviation=self.noise.deviation / excess)

    def limit_noise(self, lines: Sequence[Line]) -> bool:
        """Lower the ceiling, if the noise is correlated and something shows the peaks' scale.

        Smoothing widens the peaks too, so noise is not correlated over much more than the tallest one's width.
        """
        if not (lines or self.whole is not None) or len(self.noise.correlation) == 1:
            return False
        y = self.y[self.kept] if self.whole is None else self.whole
        points = _points_across(self.y, lines) // 2 if lines else round(self.noise.sharing)
        ripples = min(6 * at_scale(y, points), 200 * at_scale(y, 2 * oversampling(y)))
        self.ceiling = max(min(self.ceiling, 8 * float(np.median(self.noise.effective)), ripples), least(y), FLOOR)
        return True

    def window(self, lines: Sequence[Line], deviation: np.ndarray | None = None, slack: float = 1) -> Window:
        """What varies on the scale of the peaks is peaks, so their width limits how supple a spline may be."""
        weight = np.zeros(len(self.x))
        weight[self.kept] = 1 / (self.noise.effective if deviation is None else deviation)
        width = usual_width(lines, weight) or 0.05
        freedom = self.slack * slack * min(1.5 + 0.6 / width, 6 + 0.07 / width) + self.baseline.sampled
        return Window(self.x, self.y, weight / self.misfit, self.baseline, freedom, self.zeros)

    def allow_for_misfit(self, lines: Sequence[Line], tolerated: float) -> None:
        """A band that no shape fits to within the noise must not bend the baseline, or breed peaks beside it.

        Its points get the error that brings the misfit down to what is tolerated, but only as much as an imperfect
        shape could explain: a greater misfit means that a peak is missing.
        """
        self.misfit = np.ones(len(self.x))
        weight = np.zeros(len(self.x))
        weight[self.kept] = 1 / self.noise.effective
        residuals = (self.y - self.fitted) * weight
        # Far wings can be wrong only by a share of the signal that is there. Else they would hide plain weak lines.
        limit = _WORST_WING * (np.maximum(self.y, self.fitted) - self.y[self.kept].min())
        for line in sorted(lines, key=lambda line: -abs(line.height)):
            top, part = line.within(0.5), line.within(30)
            excess = misfit(residuals / self.misfit, line) / tolerated - 1
            if excess > 0 and weight[top].any():
                usual = np.mean(weight[top] / self.misfit[top])
                height = min(abs(line.height), np.ptp(self.y[line.within(2)]) / 0.8)  # A spline may have sunk under it.
                most = _WORST_SHAPE * height * np.sqrt(np.clip((top.stop - top.start) / 3, 1, 9))
                spread = 1 / (1 + np.square((self.x[part] - line.center) / (1.2 * line.width)))
                error = min(1.3 * np.sqrt(excess) / usual, most) * spread
                error = np.where(spread > 0.15, error, np.minimum(error, limit[part]))
                self.misfit[part] = np.hypot(self.misfit[part], error * weight[part])

    def take_in(
        self, window: Window, lines: Sequence[Line], count: int = 0, centers: np.ndarray | None = None
    ) -> list[Line]:
        """Add the bands of background to the spline's curves, but for those that `count` or `centers` ask for."""
        bands = background_bands(window, lines)
        bands += [line for line in lines if line not in bands and not self.is_exact and is_pedestal(line, lines)]
        wanted = asked_for(bands, [line for line in lines if line not in bands], count, centers)
        bands = [band for band in bands if band not in wanted]
        if not (bands and self.baseline.pieces):
            return list(lines)
        known = np.unique(self.x)[None] if self.baseline.step is None else self.baseline.step
        curves = [curve for line in bands for curve in curves_of(line, known[0])]
        self.baseline = self.baseline._replace(step=np.vstack([known, *curves]))
        return [line for line in lines if line not in bands]

    def follow(self, window: Window, mixture: Mixture, is_early: bool) -> None:
        signal = total(mixture.lines, len(self.x))
        self.fitted = signal + window.levels(mixture) @ window.baseline.basis(self.x)
        self.learn(self.fitted, is_early)
        if self.baseline.name == "shirley":
            self.baseline = self.baseline.under(self.x, signal)


def discover(
    spectrum: Spectrum, named: Shape | None, has_dips: bool, count: int, centers: np.ndarray | None
) -> tuple[Search, Mixture]:
    """`named`, `count` and `centers` are what was asked for. The count is 0 if it was left open."""
    shape = named or SHAPES["pseudo_voigt"]
    lines = _seeds(spectrum, shape, has_dips)
    if spectrum.limit_noise(lines):
        spectrum.learn(None)
        lines = _seeds(spectrum, shape, has_dips)
    if len(lines) > MAX_PEAKS:
        raise ValueError(f"there are {len(lines)} peaks, over the limit of {MAX_PEAKS}; fit ranges of x in turn.")
    search, seeds = Search(spectrum.window(lines, slack=0.7), shape, has_dips), lines
    mixture = search.polish(search.window.mixture([*seeds, *_steps(spectrum)]))
    if named is None and (search := search.with_flat_tops(mixture)).shape is not shape:
        flattened = [search.line(line.outline) if line.shape is shape else line for line in mixture.lines]
        mixture = search.polish(search.window.mixture(flattened))
    most, before = min(MAX_PEAKS, (int(spectrum.kept.sum()) - 3) // (len(shape.fields) + 1)), np.inf
    may_be_straight = True
    for attempt in range(_ROUNDS + 2 * (len(lines) < 15) if len(lines) < 40 else 2):
        if attempt:
            mixture = search.window.mixture(spectrum.without_needles(search.window, mixture.lines))
            spectrum.limit_noise(mixture.lines)  # Lines that fill the data give no seeds.
        spectrum.follow(search.window, mixture, is_early=not attempt)
        if attempt or len(lines) >= 10:  # A few maxima that fit poorly are likelier to be hiding more peaks.
            spectrum.allow_for_misfit(mixture.lines, 3 if attempt else 6)
        noise = np.log(spectrum.noise.effective)
        level = float(noise.mean() + noise.max() / 4 + np.log(spectrum.misfit).mean())
        is_steady = abs(level - before) < 0.12 and abs(len(mixture.lines) - len(lines)) <= len(lines) // 8
        following, lines = search, list(mixture.lines)
        if attempt and named is None and search.shape is shape:
            following, lines = search.with_family(mixture)
        may_be_too_stiff = attempt and spectrum.slack == 1 and mixture.stiffness
        if may_be_too_stiff and len(bands := background_bands(search.window, lines)) > 3:
            # So many only make up for a spline that is too stiff.
            spectrum.slack, lines = 1.5, [line for line in lines if line not in bands]
        elif following is search and (is_steady or (attempt >= _ROUNDS and level > before - 0.3)):
            break
        before, tops = level, _plain(spectrum, seeds)
        search = replace(following, window=spectrum.window(lines), tops=tops, is_exact=spectrum.is_exact, settled=set())
        mixture = search.settle(lines, most)
        if spectrum.spikes.any() and _are_like_spikes(search.window, mixture.lines):
            return discover(spectrum.with_spikes(), named, has_dips, count, centers)
        is_heap = 0 < len(mixture.lines) < 10 and min(line.width for line in mixture.lines) > 0.02
        if may_be_straight and is_heap and mixture.stiffness and mixture.cost < 2 * len(spectrum.x):
            # A spline under a heap of broad bands is often a local minimum, where the truth is more bands.
            straight = replace(search, window=spectrum.window(lines, slack=0), settled=set())
            other = search.window.mixture(straight.settle(mixture.lines, min(len(mixture.lines) + 4, most)).lines)
            may_be_straight = other.cost < 2 * len(spectrum.x)
            if other.cost < 1.2 * len(spectrum.x):
                mixture = min(mixture, other, key=search.score)
    if len(lines := spectrum.take_in(search.window, mixture.lines, count, centers)) < len(mixture.lines):
        search = replace(search, window=spectrum.window(lines), settled=set())
        mixture = search.window.mixture(lines)
        for line in [line for line in lines if line.width > 0.05]:  # The new curves may do its work as well.
            if line in mixture.lines and len(mixture.lines) > 1:
                mixture = min(mixture, search.move(mixture, [line], []), key=search.score)
    return search, mixture


def with_missing(spectrum: Spectrum, search: Search, mixture: Mixture, count: int) -> tuple[Search, Mixture]:
    """Peaks that are known to be there but were not found may have passed for correlated noise.

    They are looked for against the noise that the data show without a fit, which has no slow part.
    """
    if len(mixture.lines) >= count or len(spectrum.noise.correlation) == 1:
        return search, mixture
    spectrum.learn(None)
    search = replace(search, window=spectrum.window(mixture.lines), settled=set())
    mixture = search.with_count(search.settle(mixture.lines, count), count)
    spectrum.follow(search.window, mixture, is_early=False)
    return search, mixture


def _plain(spectrum: Spectrum, seeds: Sequence[Line]) -> tuple[Outline, ...]:
    """The maxima that stand far above the noise, as it is now known, and would show in a figure."""
    noises = np.interp([seed.center for seed in seeds], spectrum.x[spectrum.kept], spectrum.noise.effective)
    return tuple(seed.outline for seed, noise in zip(seeds, noises, strict=True) if seed.height > max(10 * noise, 0.02))


def _points_across(y: np.ndarray, lines: Sequence[Line]) -> int:
    """The width of the tallest band. A seed's own is taken from the nearest valley, which is high in a doublet."""
    top = max(lines, key=lambda line: abs(line.height))
    near, own = y[top.within(4)] * np.sign(top.height), top.within(0.5)
    return max(own.stop - own.start, int(np.sum(2 * near > near.min() + near.max())))


def _are_like_spikes(window: Window, lines: Sequence[Line]) -> bool:
    """Whether the spectrum's own lines are so narrow that nothing tells them from spikes."""
    tallest = sorted(lines, key=lambda line: -abs(line.height))[:7]
    widths = [line.width for line in tallest if is_clear(line, window.weight)]
    points = np.array(widths) / window.narrowest
    return bool(np.sum(points < 2) >= 3 or np.sum(points[:3] < 2.6) >= 2)


def _seeds(spectrum: Spectrum, shape: Shape, has_dips: bool) -> list[Line]:
    x, y, noise = spectrum.x[spectrum.kept], spectrum.y[spectrum.kept], spectrum.noise.effective
    dips = [line_of(spectrum.x, shape, *each) for each in minima(x, y, noise) if has_dips and is_dip(x, y, each)]
    for dip in dips:  # Filled in, since a dip's rims would pass for maxima.
        near = np.abs(x - dip.center) < 1.5 * PAST_TIES * dip.width
        y[near] = np.maximum(y[near], np.interp(x[near], x[~near], y[~near]))
    return [*dips, *(line_of(spectrum.x, shape, *each) for each in maxima(x, y, noise))]


def _steps(spectrum: Spectrum) -> list[Line]:
    """A step that is too sharp for a spline is a band with a very long tail, until the spline takes it in."""
    x, y = spectrum.x[spectrum.kept], spectrum.y[spectrum.kept]
    found = []
    for height, center, rise in edges(x, y, spectrum.noise.effective) if spectrum.baseline.pieces else ():
        width = max(abs(rise), 3 / len(x))
        shape = SHAPES["emg" if rise > 0 else "fronting_emg"]
        found.append(Line(spectrum.x, shape, np.array([height, center, width, min(3 / width, 500)])))
    return found


def at_centers(search: Search, found: Mixture, centers: np.ndarray) -> tuple[list[Line], np.ndarray]:
    """A line near each centre, and how far from the centre it may be."""
    lines = sorted(found.lines, key=lambda line: line.center)
    widths, offsets = np.array([line.width for line in lines]), np.array([line.center for line in lines])
    if len(lines) == len(centers) and np.all(np.abs(offsets - centers) < 1.5 * widths):
        return lines, np.abs(offsets - centers) + widths / 2
    window, gaps = search.window, np.diff(centers, prepend=-np.inf, append=np.inf)
    apart = np.maximum(np.minimum(gaps[1:], gaps[:-1]), window.narrowest)
    heights = np.maximum(np.interp(centers, window.x, total(lines, len(window.x))), 1e-3)
    nearest = widths[np.abs(centers[:, None] - offsets).argmin(axis=1)] if lines else np.full(len(centers), 0.02)
    outlines = zip(heights, centers, np.minimum(nearest, 1.5 * apart), strict=True)
    return [search.line(each) for each in outlines], np.minimum(nearest, apart) / 2
