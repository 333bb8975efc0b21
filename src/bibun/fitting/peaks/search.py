"""Finds how many peaks there are and of what shapes, by adding, splitting, reshaping, merging and removing them.

One score judges every move: the mixture's cost, which includes the baseline's, and a price for each peak and shape.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bibun.display.progress import tick
from bibun.fitting.peaks.background import is_background, is_flat
from bibun.fitting.peaks.candidates import Outline, bumps, is_dip
from bibun.fitting.peaks.mixtures import Line, Mixture, Window, line_of, total
from bibun.fitting.peaks.overlap import (
    are_alike,
    could_be_part,
    distance,
    groups_of,
    has_twin,
    is_hidden,
    neighbours_of,
    undershoots,
    unlikeness_of,
)
from bibun.fitting.peaks.shapes import SHAPES, TAILS, Shape

# No real line has exactly its model's shape. Changes below these shares of the signal are no evidence for a peak.
_ANY_PEAK, _TWIN_PEAK, _DOUBTFUL_PEAK = 0.002, 0.007, 0.05
_FOOT = 1.5  # Times that share, for a low, wider peak under a band's top.
_HIDDEN = 3  # And for one that shows not even as a shoulder, where the shapes are imperfect.
_PEARSON, _FLAT_TOPPED = SHAPES["pearson7"], SHAPES["flat_topped"]
_ASYMMETRIC = [SHAPES[name] for name in ("skewed", "emg", "fronting_emg")]
_COMMON = [
    SHAPES[name] for name in ("gaussian", "lorentzian", "pseudo_voigt", "emg", "fronting_emg", "skewed", "voigt")
]
_PRICE_OF_AN_EXTRA = 2
_PRICE_OF_A_TOP = 10  # In peaks.
_FEW = 16


@dataclass
class Search:
    window: Window
    shape: Shape
    """That of a new peak. A band that it fits poorly takes another, so as not to be split."""
    has_dips: bool
    """Whether peaks may also point the other way."""
    is_exact: bool = True
    """Whether the shapes fit to within the noise. If not, lines must be farther apart to be beyond doubt."""
    extras: tuple[float, ...] = ()
    """Those of a new peak, where the others have shown them."""
    tops: tuple[Outline, ...] = ()
    """The maxima that anyone would see in the data. Where the fit is poor, χ² alone would let them merge or go."""
    settled: set[tuple] = field(default_factory=set)
    """The moves that failed, which are not tried again while their peaks stay much as they are."""

    @cached_property
    def penalty(self) -> float:
        """By how much a peak must lower χ². Noise alone does so in fewer than one spectrum in a hundred."""
        return float(3 * np.log(len(self.window.x)) + 6)

    def price(self, lines: Sequence[Line]) -> float:
        return self.penalty * sum([1 + (line.height < 0) + 0.6 * (line.shape is not self.shape) for line in lines])

    def score(self, mixture: Mixture) -> float:
        return mixture.cost + self.price(mixture.lines) + _PRICE_OF_A_TOP * self.penalty * self._bare(mixture)

    def _bare(self, mixture: Mixture) -> int:
        """How many of the tops have no line of their own."""
        if not (self.tops and mixture.lines):
            return len(self.tops)
        _, places, sizes = np.array(self.tops).T
        _, centers, widths = np.array([line.outline for line in mixture.lines]).T
        apart = np.abs(places - centers[:, None]) / sizes + (widths[:, None] > 10 * sizes)
        nearest = apart.min(axis=1) < 0.6
        return len(self.tops) - len(set(apart.argmin(axis=1)[nearest].tolist()))

    def line(self, outline: Sequence[float]) -> Line:
        height, center, width = outline
        return line_of(self.window.x, self.shape, height, center, max(width, 1.5 * self.window.narrowest), *self.extras)

    def move(
        self, mixture: Mixture, old: Sequence[Line], new: Sequence[Line], steps: int = 25, slack: float = 0
    ) -> Mixture:
        """Replace some lines with others, and fit those with their neighbours.

        The fit is given up once it cannot come within `slack` of the score that it began with.
        """
        start = self.window.replaced(mixture, old, new)
        near = neighbours_of([line for line in mixture.lines if line not in old], [*old, *new])
        goal = mixture.cost + self.price(old) - self.price(new)
        return self._fit(start, [*near, *new], steps, goal + slack)

    def _fit(self, mixture: Mixture, free: Sequence[Line], steps: int = 25, goal: float = np.inf) -> Mixture:
        tick()
        # Where the model is far from the data, a gain is judged against that misfit, and its last digits do not count.
        excess = 0.003 * max(mixture.cost - len(self.window.x), 0)
        options = {"tolerance": 7.5 / steps + excess, "goal": goal, "is_rough": True}
        found = self.window.fit(mixture, free, steps=steps, **options)
        moved = found.lines[len(found.lines) - len(free) :]
        if any(unlikeness_of(before, after) > 0.7 for before, after in zip(free, moved, strict=True)):
            found = self.window.fit(found, moved, **options)  # It has left the points that were chosen for it.
        if gone := [line for line in found.lines if not line.values[0]]:
            return self.window.replaced(found, gone, [])
        return found

    def polish(self, mixture: Mixture) -> Mixture:
        """Fit every line again, a few neighbours at a time."""
        lines = sorted(mixture.lines, key=lambda line: line.center)
        while lines:
            ends = range(3, 9) if len(lines) > 8 else ()
            end = max(ends, key=lambda at: distance(lines[at - 1], lines[at]), default=8)
            mixture, lines = self._fit(mixture, lines[:end]), lines[end:]
        return mixture

    def settle(self, lines: Sequence[Line], most: int) -> Mixture:
        """The best mixture of at most so many lines that moves lead to from these."""
        grown = self.untangle(self.with_edges(self.grow(self.polish(self.window.mixture(lines)), most)))
        pruned = self.prune(grown)
        if pruned is grown or (untangled := self.untangle(pruned)) is pruned:
            return pruned
        return self.prune(untangled)

    def grow(self, mixture: Mixture, most: int) -> Mixture:
        for _ in range(12):
            before = mixture
            for place in [line.center for line in sorted(mixture.lines, key=self.strength, reverse=True)]:
                line = min(mixture.lines, key=lambda line: abs(line.center - place), default=None)
                if line and len(mixture.lines) < most and self.misfit(mixture, line) > 1.2:
                    mixture = self._take(mixture, ("mend", *self._key(line.outline)), self._mended(mixture, line))
            for bump in self._bumps(mixture):
                if len(mixture.lines) < most:
                    mixture = self._take(mixture, ("add", *self._key(bump)), self._added(mixture, bump))
            if mixture is before:
                break
        return mixture

    def with_edges(self, mixture: Mixture) -> Mixture:
        """A continuum that is cut off near an end of the data is one edge, where moves make it a heap of peaks."""
        for shape in _ASYMMETRIC[1:] if self.window.baseline.pieces else ():
            sign = TAILS[shape.name]
            near = [line for line in mixture.lines if -0.49 < sign * line.center < -0.35 and line.height > 0]
            near.sort(key=lambda line: sign * line.center)
            if not near or near[0].shape is shape:
                continue
            first, rise = near[0], min(near[0].width / 2, 0.03)
            heap = [line for line in near if distance(first, line) < 0.8 and 1.5 * line.width > first.width]
            edge = line_of(self.window.x, shape, sum(line.height for line in heap), first.center, 0.2, 0.7 / rise)
            trial = self.move(mixture, heap, [edge], steps=60)
            if self.score(trial) < self.score(mixture):
                mixture = trial
        return mixture

    def _key(self, outline: Outline) -> tuple:
        height, center, width = outline
        size = round(6 * np.log(max(width, self.window.narrowest)))
        return height > 0, size, round(4 * center / np.exp(size / 6))

    def _take(self, mixture: Mixture, key: tuple, trials: Iterator[Mixture]) -> Mixture:
        if key in self.settled:
            return mixture
        for trial in sorted(trials, key=self.score):
            new, old = _difference(trial, mixture), _difference(mixture, trial)
            if self.is_better(trial, mixture) and self._count_unsound(new, trial) <= self._count_unsound(old, mixture):
                return trial
        self.settled.add(key)
        return mixture

    def _bumps(self, mixture: Mixture) -> list[Outline]:
        window, most = self.window, 4 + len(mixture.lines) // 2
        residuals = window.residuals(mixture)
        found = bumps(window.x, residuals, window.weight, 3.5, most)
        if self.has_dips:
            dips = bumps(window.x, -residuals, window.weight, 5.5, 3)
            signal = total(mixture.lines, len(window.x))
            found += [(-depth, at, width) for depth, at, width in dips if np.interp(at, window.x, signal) < depth]
        # A supple baseline may have taken up a broad band, which a stiffer one leaves in the residuals.
        stiff = int(np.searchsorted(window.shrinkage.sum(axis=1), 4))
        if mixture.stiffness > stiff:
            found += bumps(window.x, window.residuals(mixture._replace(stiffness=stiff)), window.weight, 6, 2)
        return found

    def _added(self, mixture: Mixture, bump: Outline) -> Iterator[Mixture]:
        yield self.move(mixture, [], [self.line(bump)])

    def _mended(self, mixture: Mixture, line: Line) -> Iterator[Mixture]:
        """Fits in which a line has another shape, is split in two, or has a new neighbour."""
        window, part = self.window, line.within(2.5)
        yield from self._reshaped(mixture, line)
        yield self.split(mixture, line)
        if part.stop - part.start > 8 and line.height > 0:
            for bump in bumps(window.x[part], window.residuals(mixture, part), window.weight[part], 3, 1):
                yield from self._added(mixture, bump)

    def _reshaped(self, mixture: Mixture, line: Line) -> Iterator[Mixture]:
        skewed = mixture if line.shape.name == "skewed" else self.move(mixture, [line], [line.reshaped(_ASYMMETRIC[0])])
        if skewed is not mixture:
            yield skewed
        fitted = line if skewed is mixture else skewed.lines[-1] if skewed.lines else line
        if fitted.shape.name == "skewed" and (skewed is mixture or skewed.cost < mixture.cost - self.penalty / 4):
            left, right, skew = fitted.values[3:]
            shape = _ASYMMETRIC[1 if skew + 0.2 * (right - left) > 0 else 2]
            if shape is not line.shape and min(left, right) < 0.5:
                yield self.move(skewed, [fitted], [fitted.reshaped(shape)])

    def split(self, mixture: Mixture, line: Line) -> Mixture:
        height, center, width = line.outline
        halves = [self.line((0.7 * height, center + side * width, 0.7 * width)) for side in (-0.25, 0.25)]
        if line.shape is not self.shape:  # Its longer side is then likely to be a shoulder.
            low, high = line.shape.curve(center + width * np.array([-0.6, 0.6]), line.values)
            shoulder = (0.35 * height, center + 0.55 * width * np.sign(high - low), 0.7 * width)
            halves = [self.line((0.9 * height, center, 0.7 * width)), self.line(shoulder)]
        return self.move(mixture, [line], halves)

    def prune(self, mixture: Mixture) -> Mixture:
        tried: set[tuple] = set()
        known: dict[Line, tuple[float, tuple]] = {}
        for _ in range(4 * len(mixture.lines)):  # A line is tried again if the removal of another has moved it.
            known = {line: known.get(line) or (self.strength(line), self._key(line.outline)) for line in mixture.lines}
            if not (untried := [line for line, (_, key) in known.items() if key not in tried]):
                break
            line = min(untried, key=known.__getitem__)
            tried.add(known[line][1])
            if self._count_unsound([line], mixture):
                mixture = self.move(mixture, [line], [])
                continue
            is_close = any(other is not line and distance(line, other) < 0.5 for other in mixture.lines)
            is_plain = line.width * self.window.shrinkage[-1].sum() < 0.3 and self.strength(line) > 20 * self.penalty
            trials: list[Mixture] = []
            if is_close or not is_plain or could_be_part(line, mixture.lines, self.is_exact):
                trials += self._without(mixture, line)
            if line.shape is not self.shape:
                trials.append(self.move(mixture, [line], [self.line(line.outline)]))
            for trial in sorted(trials, key=self.score):
                if not self.is_better(mixture, trial, line):
                    tried -= {self._key(other.outline) for other in trial.lines if distance(line, other) < 0.5}
                    mixture = trial
                    break
        return mixture

    def _without(self, mixture: Mixture, line: Line) -> Iterator[Mixture]:
        """Fits in which a line is removed, or is merged with the neighbour that it overlaps most."""
        # A doubtful line may go though the score rises, and that is judged from a fit that has been carried through.
        slack = self.strength(line) * could_be_part(line, mixture.lines, self.is_exact)
        yield self.move(mixture, [line], [], slack=slack)
        others = [other for other in mixture.lines if other is not line and other.height * line.height > 0]
        host = min(others, key=lambda other: distance(line, other), default=None)
        if host is None or distance(line, host) > 1:
            return
        heights, centers, widths = np.array([line.outline, host.outline]).T
        shares = heights * widths / (heights @ widths)
        width = np.sqrt(shares @ (widths**2 + 4 * (centers - shares @ centers) ** 2))
        merged = self.line((heights @ widths / width, shares @ centers, width))
        if distance(line, host) < 0.5 and shares[0] > 0.1:
            yield self.move(mixture, [line, host], [merged], slack=slack)
        if could_be_part(line, [host], self.is_exact):
            yield from self._reshaped(self.window.replaced(mixture, [line, host], [merged]), merged)

    def untangle(self, mixture: Mixture) -> Mixture:
        """One wide peak with small ones on it is often a local minimum, where the truth is a row of like peaks."""

        def merit(each: Mixture) -> float:
            # Between fits that the data can hardly tell apart, the one with distinct peaks is the likelier.
            return self.score(each) + sum(could_be_part(line, each.lines) for line in each.lines) * self.penalty / 3

        for group in groups_of(mixture.lines) if self.is_exact else ():
            odd = any(line.shape is not self.shape or could_be_part(line, group) for line in group)
            if not (odd and 1 < len(group) < 10 and set(group) <= set(mixture.lines)):
                continue
            if min(line.height for line in group) < 0 or max(self.misfit(mixture, line) for line in group) > 20:
                continue
            low = min(line.center - line.width / 2 for line in group)
            high = max(line.center + line.width / 2 for line in group)
            signal, trials = total(group, len(self.window.x)), [mixture]
            counts = range(max(len(group) - 2, 2), len(group) + 2)
            rows = [low + (high - low) * (np.arange(count) + 0.5) / count for count in counts]
            for centers in [*rows, np.array([line.center for line in group])]:
                heights = 0.8 * np.interp(centers, self.window.x, signal)
                row = [self.line((*each, (high - low) / len(centers))) for each in zip(heights, centers, strict=True)]
                trials.append(self.move(mixture, group, row, steps=100))
            mixture = min(trials, key=lambda trial: merit(trial) + (trial is not trials[0]))
        return mixture

    def with_count(self, mixture: Mixture, count: int) -> Mixture:
        while len(mixture.lines) > count:
            weakest = sorted(mixture.lines, key=lambda line: self.window.replaced(mixture, [line], []).cost)
            if len(weakest) > count + 4:
                mixture = self.polish(self.window.replaced(mixture, weakest[: -count - 4], []))
            else:
                mixture = min((each for line in weakest[:5] for each in self._without(mixture, line)), key=self.score)
        while len(mixture.lines) < count:
            window = self.window
            found = bumps(window.x, window.residuals(mixture), window.weight, -np.inf, 2)
            trials = [self.move(mixture, [], [self.line((max(height, 1e-9), *rest))]) for height, *rest in found]
            worst = sorted(mixture.lines, key=lambda line: self.misfit(mixture, line))[-6:]
            trials += [self.split(mixture, line) for line in worst]
            larger = [trial for trial in trials if len(trial.lines) > len(mixture.lines)]
            mixture = min(larger, key=self.score, default=window.replaced(mixture, [], [self.line((0, 0, 0.05))]))
        return mixture

    def with_common_shape(self, mixture: Mixture) -> Mixture:
        """One shape for all, if that fits as well: the strong peaks then tell the shape of the weak ones."""

        def merit(each: Mixture) -> float:
            shapes = [line.shape for line in each.lines]
            odd = len(shapes) - max(map(shapes.count, shapes), default=0)
            lopsided = any(shape in _ASYMMETRIC for shape in shapes)
            extras = sum(len(shape.extras) for shape in shapes)
            return each.cost + _PRICE_OF_AN_EXTRA * extras + self.penalty * (0.6 * odd + 0.2 * lopsided)

        best, present = mixture, {line.shape for line in mixture.lines}
        strong = [line for line in mixture.lines if self.strength(line) > 100 * self.penalty]
        for shape in _COMMON + [self.shape] * (self.shape not in _COMMON):
            if present <= {shape}:
                continue
            if shape.name == "skewed" and 2 * sum(line.shape is shape for line in strong) < max(
                len(strong), len(mixture.lines) / 2
            ):
                continue  # It has too many parameters for weak lines.
            # The strongest line most often settles it, and for far less work.
            band = self._strongest_band(mixture.lines)
            probe = self.move(mixture, band, [line.reshaped(shape) for line in band]).cost - mixture.cost
            if probe > (merit(mixture) - mixture.cost if shape in present or not shape.extras else 0.5):
                continue
            trial = self.polish(self.window.mixture([line.reshaped(shape) for line in mixture.lines]))
            trial = self.polish(trial) if len(trial.lines) > 8 else trial
            if are_alike(trial.lines, mixture.lines) and merit(trial) < merit(best):
                best = trial
        return best

    def with_family(self, mixture: Mixture) -> tuple["Search", list[Line]]:
        """A search whose new peaks have the shape that the strong ones show, and the lines to begin it from."""
        lines = [line for line in mixture.lines if not is_background(self.window, line, mixture.lines)]
        strong = [line for line in lines if self.strength(line) > 100 * self.penalty]
        family, models = self.shape, []
        for shape in _ASYMMETRIC[1:]:
            sign = TAILS[shape.name]
            tails = [line for line in strong if line.shape is shape and line.values[3] < 8]
            skews = [line for line in strong if line.shape.name == "skewed" and sign * line.values[5] > 0]
            if tails and 2 * len(tails) + len(skews) >= len(strong):
                family, models = shape, tails
        if strong and not models:
            family, models = self._shown_shape(mixture, strong)
        if family is self.shape:
            return self, list(mixture.lines)
        search = self._like(models)
        kept = {line for line in mixture.lines if line.shape is family or line not in lines}
        return search, [line if line in kept else search.line(line.outline) for line in mixture.lines]

    def with_flat_tops(self, mixture: Mixture) -> "Search":
        """A search for flat-topped lines, if the strongest maxima fit better so than as two lines each.

        A wide slit flattens every line. It must be seen before any is split, and one flat band is likelier a multiplet.
        """
        seen = [
            line
            for line in mixture.lines
            if line.width < 0.1 and line.shape is self.shape and self.window.weight[line.within(0.5)].all()
        ]
        strong = sorted(filter(self._stands_out, seen), key=lambda line: -abs(line.height))[:3]
        models = []
        for line in strong:
            trial = self.move(mixture, [line], [line.reshaped(_FLAT_TOPPED)])
            found = list(filter(is_flat, trial.lines))
            if found and trial.cost < min(mixture.cost - self.penalty, self.split(mixture, line).cost):
                models += found
            elif len(models) < 2 and self.strength(line) > 20 * self.penalty:
                return self
        return self._like(models) if models else self

    def _stands_out(self, line: Line) -> bool:
        """Whether the data fall away from it on both sides, as they do not on a step."""
        left, top, right = np.interp(line.center + line.width * np.arange(-1, 2), self.window.x, self.window.y)
        return bool(min((top - left) / line.height, (top - right) / line.height) > 0.5)

    def _shown_shape(self, mixture: Mixture, strong: Sequence[Line]) -> tuple[Shape, list[Line]]:
        """The shape that the strongest band plainly has, with its lines in that shape. A tail must also be the rule."""

        def refitted(band: Sequence[Line], shape: Shape) -> Mixture:
            return self.move(mixture, band, [line.reshaped(shape) for line in band])

        band = self._strongest_band(strong)
        shapes = SHAPES["voigt"], _PEARSON, *_ASYMMETRIC[1:] * self.is_exact
        trials = {shape: refitted(band, shape) for shape in shapes}
        # Pearson VII can mimic a Voigt, which has physics on its side, and then gives another area.
        shape = min(trials, key=lambda shape: trials[shape].cost + self.penalty / 3 * (shape is _PEARSON))
        plain = refitted(band, self.shape).cost
        # A pseudo-Voigt is 1% off a Voigt, which in a strong line would pass for noise and for further peaks.
        if not trials[shape].cost < min(plain - self.penalty, mixture.cost + self.penalty / 4):
            return self.shape, []
        if shape in _ASYMMETRIC:
            others = sorted(set(strong) - set(band), key=self.strength)[-4:]
            bands = [self._band_of(line, strong) for line in others]
            if 2 * sum(refitted(each, shape).cost < refitted(each, self.shape).cost for each in bands) < len(bands):
                return self.shape, []
        models = [line for line in _difference(trials[shape], mixture) if line.shape is shape]
        return shape if models else self.shape, models

    def _like(self, models: Sequence[Line]) -> "Search":
        """A search whose new peaks have the shape of these."""
        extras = np.median([line.values[3:] for line in models], axis=0)
        return replace(self, shape=models[0].shape, extras=tuple(extras.tolist()), settled=set())

    def in_one_shape(self, mixture: Mixture) -> Mixture:
        """A shape that is known leaves less room for doubt, so the search may get farther in the commonest one."""
        shapes = [line.shape for line in mixture.lines]
        if not (self.is_exact and 1 < len(shapes) <= _FEW):
            return mixture
        commonest = max(shapes, key=shapes.count)
        search = self._like([line for line in mixture.lines if line.shape is commonest])
        alike = [line if line.shape is commonest else search.line(line.outline) for line in mixture.lines]
        return min(mixture, search.settle(alike, len(shapes) + 2), key=search.score)

    def _strongest_band(self, lines: Sequence[Line]) -> list[Line]:
        return self._band_of(max(lines, key=self.strength), lines)

    def _band_of(self, top: Line, lines: Sequence[Line]) -> list[Line]:
        return [line for line in neighbours_of(lines, [top])[:3] if distance(line, top) < 1]

    def strength(self, line: Line) -> float:
        """The χ² of the line alone."""
        part, curve = line.trace
        return float(np.sum(np.square(curve * self.window.weight[part])))

    def misfit(self, mixture: Mixture, line: Line) -> float:
        part = _about(line)
        return _binned_power(self.window.residuals(mixture, part))

    def is_better(self, larger: Mixture, smaller: Mixture, tried: Line | None = None) -> bool:
        """Whether the dearer mixture explains more than noise and an imperfect line shape could.

        While peaks may be missing, a doubtful one is let in easily. It is `tried` strictly afterwards.
        """
        price = self.score(larger) - larger.cost - self.score(smaller) + smaller.cost
        gain, new, old = smaller.cost - larger.cost, _difference(larger, smaller), _difference(smaller, larger)
        if not gain > price + (price <= 0) * self.penalty / 4:
            return False
        if len(new) <= len(old):
            return True
        added = tried or max(new, key=lambda line: min((unlikeness_of(line, other) for other in old), default=0))
        needed, is_doubtful = max(price, self.penalty / 2), could_be_part(added, larger.lines, self.is_exact)
        if is_doubtful and gain < needed * self.misfit(larger, added) / (2 if tried else 8):
            return False
        part = _about(added, 4)
        change = np.abs(self.window.residuals(larger, part) - self.window.residuals(smaller, part))
        signal = np.abs(total(new, len(self.window.x))[part])
        if is_doubtful and (
            not tried or (has_twin(added, larger.lines, self.is_exact) and self.misfit(larger, added) < 2.5)
        ):
            signal *= _TWIN_PEAK
        elif is_doubtful:
            hosts = [line for line in new if abs(line.height) > 2 * abs(added.height) and line.width < added.width]
            feet = [_FOOT * abs(host.height) for host in hosts if abs(host.center - added.center) < 0.65 * added.width]
            if not self.is_exact:  # Then a slight shoulder is likelier to be the band's own shape.
                feet += [0.7 * abs(line.height) for line in new if abs(line.center - added.center) < 1.3 * line.width]
            signal = _DOUBTFUL_PEAK * np.maximum(
                signal, max([np.interp(added.center, self.window.x[part], signal), *feet])
            )
            if not self.is_exact and is_hidden(added, larger.lines):
                signal *= _HIDDEN
        else:
            signal *= _ANY_PEAK
        beyond = np.maximum(change - signal * self.window.weight[part], 0)
        return bool(beyond @ beyond > needed / 4)

    def _count_unsound(self, lines: Sequence[Line], mixture: Mixture) -> int:
        """Bands of background are welcome only beside a spline, which takes them in when the search is over."""
        strays = () if self.window.baseline.pieces else lines
        misplaced = sum(is_background(self.window, line, mixture.lines) for line in strays)
        return misplaced + sum(self._is_cancelled(line, mixture) for line in lines)

    def _is_cancelled(self, line: Line, mixture: Mixture) -> bool:
        """Whether it is a mere valley or a low point, or a peak for which a spline has sunk far below the data."""
        window = self.window
        if line.height < 0:
            peaks = [other for other in mixture.lines if other.height > 0 and other.width < 5 * line.width]
            is_foot = any(undershoots(other, line) for other in peaks)
            is_filled = np.interp(line.center, window.x, total(peaks, len(window.x))) > -0.7 * line.height
            is_glitch = line.width < 1.3 * window.narrowest
            tall = [other for other in peaks if other.height > -2 * line.height]
            rims = ([other for other in tall if (other.center - line.center) * side > 0] for side in (-1, 1))
            is_valley = sum(min((distance(line, other) for other in rim), default=np.inf) for rim in rims) < 3
            return bool(is_foot or is_filled or is_valley or is_glitch or not is_dip(window.x, window.y, line.outline))
        if not mixture.stiffness or line.width * window.shrinkage[mixture.stiffness].sum() < 0.4:
            return False
        if line.width > 0.3 or is_background(self.window, line, mixture.lines):  # The data do not show where it ends.
            return False
        left, top, right = np.interp(line.center + 0.75 * line.width * np.arange(-1, 2), window.x, window.y)
        if top - (left + right) / 2 > 0.4 * line.height and top > max(left, right):  # The data show it plainly.
            return False
        part, at = line.within(3), min(int(window.x.searchsorted(line.center)), len(window.x) - 1)
        if not window.weight[at]:
            return False
        rest = window.residuals(mixture, slice(at, at + 1))[0] / window.weight[at]
        peaks = [other for other in mixture.lines if other.width < 3 * line.width]
        baseline = window.y[at] - rest - total(peaks, len(window.x))[at]
        return bool(np.min((window.y[part] - baseline) / line.height, initial=np.inf) > 0.25)


def misfit(residuals: np.ndarray, line: Line) -> float:
    """The mean square of the weighted residuals about a line, in bins of a third of its width. Noise gives about 1."""
    return _binned_power(residuals[_about(line)])


def _about(line: Line, widths: float = 1.7) -> slice:
    near = line.within(widths)
    return slice(max(near.start - 2, 0), near.stop + 2)


def _binned_power(residuals: np.ndarray) -> float:
    bins = min(10, len(residuals))
    edges = np.arange(bins + 1) * len(residuals) // bins
    return float(np.mean(np.add.reduceat(residuals, edges[:-1]) ** 2 / np.diff(edges)))


def _difference(mixture: Mixture, other: Mixture) -> list[Line]:
    shared = set(other.lines)
    return [line for line in mixture.lines if line not in shared]
