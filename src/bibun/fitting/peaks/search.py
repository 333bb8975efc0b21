"""Finds how many peaks there are, and escapes local minima, by adding, splitting, merging and removing peaks.

The window's weights are 1 / noise, so that a cost is a χ².
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bibun.fitting.losses import spread
from bibun.fitting.peaks import noise
from bibun.fitting.peaks.mixtures import BROADEST, MOST_NATIVE, Mixture, Window
from bibun.fitting.peaks.shapes import FLEXIBLE, Shape

# No real line has exactly its model's shape. Changes below these shares of the signal are no evidence for a peak.
_ANY_PEAK = 0.002
_DOUBTFUL_PEAK = 0.05
_FOOT = 1.5  # Times that share.
_LEAST_NOISE = 1e-3  # Of a long pattern's range. Below it lie hundreds of ripples that nobody wants listed.
_MOST_UNCUT = 8


@dataclass
class Search:
    window: Window
    penalty: float
    """By how much a peak must lower χ²."""
    ground: float = -np.inf
    """No peak is added that pushes the baseline below this."""

    def run(self, shape: Shape) -> Mixture:
        found = self.untangle(self.settle(self.window.on_baseline(shape, shape.peaks([]))))
        if len(found.peaks) < 2 or (self.is_noise(found) and not self.doubtful(found).any()):
            return found
        # Several peaks may be standing in for one band of another shape. Count again with a shape that can adapt.
        bands = self.prune(self.window.fit(reshaped(found, FLEXIBLE)))
        if len(bands.peaks) == len(found.peaks):
            return found
        if len(found.peaks) > 0.6 * MOST_NATIVE and not self.is_noise(bands):  # Heaps may have crowded others out.
            bands = self.settle(bands)
        start = reshaped(bands, shape)
        return self.window.fit(start, self.window.limits(start, nearby=True))

    def settle(self, mixture: Mixture) -> Mixture:
        for _ in range(3):
            grown = self.grow(mixture)
            pruned = self.prune(grown)
            stuck = len(pruned.peaks) <= len(mixture.peaks) and pruned.cost > mixture.cost - self.penalty
            if stuck or len(pruned.peaks) == len(grown.peaks):
                return pruned
            mixture = pruned
        return mixture

    def untangle(self, mixture: Mixture) -> Mixture:
        """One wide peak with small ones on it is often a local minimum, where the truth is a row of like peaks."""
        if not (doubts := self.doubtful(mixture).sum()) or not self.is_noise(mixture):
            return mixture
        order = np.argsort(mixture.peaks[:, 1])
        peaks, best, merit = mixture.peaks[order], mixture, mixture.cost + doubts * self.penalty / 3
        for start in self._rows(mixture._replace(peaks=peaks)):
            other = self.window.fit(start, steps=100, tolerance=1e-6)
            # Between fits that the data can hardly tell apart, the one with distinct peaks is the likelier.
            if (score := other.cost + self.doubtful(other).sum() * self.penalty / 3) < merit - 1:
                best, merit = other, score
        return mixture if best is mixture else self.settle(best)

    def _rows(self, mixture: Mixture) -> Iterator[Mixture]:
        """Starts in which a group of overlapping peaks becomes a row of as many, or one more, of one width."""
        shape, peaks, doubtful = mixture.shape, mixture.peaks, self.doubtful(mixture)
        reach = np.maximum.accumulate(peaks[:, 1] + 0.7 * peaks[:, 2])[:-1]
        ends = np.flatnonzero(reach < np.minimum.accumulate((peaks[:, 1] - 0.7 * peaks[:, 2])[::-1])[-2::-1]) + 1
        for group in np.split(np.arange(len(peaks)), ends):
            if not doubtful[group].any():
                continue
            low, high = (peaks[group, 1] - peaks[group, 2] / 2).min(), (peaks[group, 1] + peaks[group, 2] / 2).max()
            for count in range(len(group), len(group) + 1 + (len(peaks) < MOST_NATIVE)):
                width = (high - low) / count
                even = low + width * (np.arange(count) + 0.5)
                for centers in [even, peaks[group, 1]][: 1 + (count == len(group))]:
                    heights = 0.8 * shape.total(centers, peaks[group])
                    row = shape.peaks(np.column_stack([heights, centers, np.full(count, width)]))
                    yield mixture._replace(peaks=np.vstack([np.delete(peaks, group, axis=0), row]))

    def grow(self, mixture: Mixture) -> Mixture:
        spare = (len(self.window.x) - len(mixture.levels) - 2) // len(mixture.shape.fields)
        while len(mixture.peaks) < min(MOST_NATIVE, spare):
            larger = next((each for each in self.additions(mixture) if self.is_welcome(each, mixture)), None)
            if larger is None:
                break
            mixture = larger
        return mixture

    def is_welcome(self, larger: Mixture, smaller: Mixture) -> bool:
        """The second count, with the flexible shape, must not build the first one's heaps again."""
        if self.ground > -np.inf and np.min(larger.levels @ self.window.basis) < self.ground:
            return False
        if larger.shape is not FLEXIBLE:
            return self.is_better(larger, smaller)
        doubts = [np.sum(self.doubtful(each) | self.background(each)) for each in (larger, smaller)]
        return self.is_better(larger, smaller, larger.peaks[:, 0].max() if doubts[0] > doubts[1] else 0)

    def prune(self, mixture: Mixture) -> Mixture:
        # While peaks were missing the residuals overstated the noise. Now they count.
        variance = min(self._variance(mixture), spread(self.window.residuals(mixture)) ** 2)
        untried, changed = np.ones(len(mixture.peaks), dtype=bool), False
        while len(untried) and (changed or untried.any()):
            peaks, floors = mixture.peaks, self._floors(mixture)
            if not untried.any():  # The removals may have made a peak doubtful after it had passed.
                untried, changed = floors > 0, False
                continue
            at = np.lexsort([strengths(peaks), floors == 0, ~untried])[0]
            smaller, untried[at] = self.without(mixture, at), False
            if not self.is_better(mixture, smaller, floors[at], variance):
                overlapped = np.abs(peaks[:, 1] - peaks[at, 1]) < np.minimum(peaks[:, 2], peaks[at, 2]) * 2
                mixture, untried, changed = smaller, np.delete(untried | overlapped, at), True
        return mixture

    def _floors(self, mixture: Mixture) -> np.ndarray:
        """For each doubtful peak, the height of the band or spectrum that it may be part of; 0 for the others."""
        peaks, background, doubtful = mixture.peaks, self.background(mixture), self.doubtful(mixture)
        plain = peaks[~background & ~doubtful, 0]
        one_sided = np.abs(peaks[:, 1:2] - self.window.x[[0, -1]]).min(axis=1) < peaks[:, 2] / 4
        floors = background * (np.median(plain) if len(plain) else 0) * np.where(one_sided, 2, 0.6)
        if mixture.shape is FLEXIBLE:
            # A low, wider peak under a band's top is most often that band's foot, and needs more evidence still.
            height, center, width = peaks[:, :3].T[:, :, None]
            foot = (np.abs(center - center.T) < 0.65 * width) & (3 * height < height.T)
            foot &= (width > width.T) & (width < 3 * width.T)
            tops = FLEXIBLE.total(peaks[:, 1], peaks)
            floors = np.maximum(floors, doubtful * np.maximum(tops, _FOOT * np.max(foot * tops, axis=1)))
        return floors

    def _variance(self, mixture: Mixture) -> float:
        return mixture.cost / max(len(self.window.x) - len(mixture.point), 1)

    def with_count(self, mixture: Mixture, count: int) -> Mixture:
        if len(mixture.peaks) > min(count + 4, max(count, MOST_NATIVE)):
            kept = np.argsort(-strengths(mixture.peaks))[: min(count + 4, max(count, MOST_NATIVE))]
            mixture = self.window.fit(mixture._replace(peaks=mixture.peaks[kept]))
        while len(mixture.peaks) > count:
            mixture = min((self.without(mixture, at) for at in range(len(mixture.peaks))), key=_cost)
        while len(mixture.peaks) < count:
            mixture = min(self.additions(mixture), key=_cost)
        return mixture

    def from_centers(self, shape: Shape, centers: np.ndarray) -> Mixture:
        """Centres that turn out to be on peaks are kept. If one is not, the search may move the peaks anywhere."""
        window = self.window
        best = min((window.fit(start, steps=100) for start in self.starts_at(shape, centers)), key=_cost)
        height, center, width = best.peaks[:, :3].T
        astray = (np.abs(center - centers) > width / 2) | (width > 0.3 * np.ptp(window.x))
        if len(centers) > MOST_NATIVE or not np.any(astray | (height * np.interp(center, window.x, window.weight) < 3)):
            return best
        other = self.with_count(self.run(shape), len(centers))
        return other if other.cost < best.cost - self.penalty else best

    def starts_at(self, shape: Shape, centers: np.ndarray) -> Iterator[Mixture]:
        window = self.window
        above = noise.smoothed(window.y, 1) - np.quantile(window.y, 0.1)
        heights = np.maximum(np.interp(centers, window.x, above), 0.02 * np.ptp(window.y))
        gaps = np.diff(centers, prepend=-np.inf, append=np.inf)
        apart = np.minimum(np.minimum(gaps[1:], gaps[:-1]), window.widest / 4)
        for share in (0.8, 0.25, 0.06):
            widths = np.maximum(share * apart, 2 * window.narrowest)
            yield window.on_baseline(shape, shape.peaks(np.column_stack([heights, centers, widths])))

    def is_better(self, larger: Mixture, smaller: Mixture, floor: float = 0, variance: float | None = None) -> bool:
        """Whether the extra peak explains more than noise and an imperfect line shape could."""
        window = self.window
        needed = self.penalty * max(min(self._variance(larger), 1) if variance is None else variance, 0.5)
        if not smaller.cost - larger.cost > needed:
            return False
        change = np.abs(window.curve(larger) - window.curve(smaller))
        signal = np.maximum(larger.shape.total(window.x, larger.peaks), floor)
        beyond = np.maximum(change - (_DOUBTFUL_PEAK if floor else _ANY_PEAK) * signal, 0) * window.weight
        return bool(beyond @ beyond > needed / 3)

    def is_sunken(self, mixture: Mixture) -> bool:
        """Whether the baseline has dropped far below all the data, to make room for a vast peak that bends it."""
        vast = mixture.peaks[self.background(mixture), 0].max(initial=0)
        y = self.window.y
        clearance = np.min(y - mixture.levels @ self.window.basis)
        return bool(len(mixture.levels) and vast and (vast > np.ptp(y) / 2 or clearance > 0.2 * np.ptp(y)))

    def is_noise(self, mixture: Mixture) -> bool:
        """Whether the residuals are no larger than their own differences suggest."""
        residuals = self.window.residuals(mixture)
        white = np.mean(np.diff(residuals) ** 2) / 2 * (1 + 3 / np.sqrt(len(residuals)))
        return bool(np.mean(residuals**2) <= max(white, 0.5))

    def background(self, mixture: Mixture) -> np.ndarray:
        """Which peaks could be part of the baseline: those far wider than a tall one that run off the data."""
        height, center, width = mixture.peaks[:, :3].T
        room = np.minimum(center - self.window.x[0], self.window.x[-1] - center)
        return (width > 5 * width[height >= 0.1 * height.max(initial=0)].min(initial=np.inf)) & (width > room)

    def doubtful(self, mixture: Mixture) -> np.ndarray:
        """Which peaks could be part of a neighbour: those inside it, and small ones on its flanks."""
        height, center, width = mixture.peaks[:, :3].T[:, :, None]
        wider, apart = np.maximum(width, width.T), np.abs(center - center.T)
        unlike = wider / np.minimum(width, width.T)
        inside = (apart < 0.65 * wider) & (unlike < 5) & (height <= height.T)
        if inside.sum() > len(height) and self.is_noise(mixture):  # Then a pair of like widths is a true doublet.
            inside &= (unlike > 1.4) | (apart < 0.55 * wider)
        # The data say little of the shape of a band that fills them, so even narrower ripples may belong to it.
        slimmest = np.where(0.5 * np.ptp(self.window.x) < width.T, 0.1, 0.4) * width.T
        flanking = (height < 0.25 * height.T) & (apart < 1.5 * (width + width.T)) & (width > slimmest)
        return np.any((inside | flanking) & ~np.eye(len(height), dtype=bool), axis=1)

    def additions(self, mixture: Mixture) -> Iterator[Mixture]:
        """Fits with one more peak: first where the residuals call for it, then with each peak split in two."""
        window, shape, peaks = self.window, mixture.shape, mixture.peaks
        residuals = window.residuals(mixture)
        bumps = self._bumps(residuals)
        yield window.fit(mixture._replace(peaks=np.vstack([peaks, shape.peaks(bumps[0])])))
        nearness = np.exp(-np.square((window.x - peaks[:, 1:2]) / peaks[:, 2:3]))
        misfits = nearness @ (noise.smoothed(residuals, 2) ** 2 - 0.2)
        for at in np.argsort(-misfits)[: 6 if len(peaks) < MOST_NATIVE else 1]:
            halves = np.array([peaks[at], peaks[at]])
            halves[:, :3] *= 0.7, 1, 0.7
            halves[:, 1] += np.array([-0.25, 0.25]) * peaks[at, 2]
            yield window.fit(mixture._replace(peaks=np.vstack([np.delete(peaks, at, axis=0), halves])))
        for bump in bumps[1:]:
            yield window.fit(mixture._replace(peaks=np.vstack([peaks, shape.peaks(bump)])))

    def without(self, mixture: Mixture, at: int) -> Mixture:
        """The fit with one peak merged into a neighbour that it overlaps, or else removed."""
        gone, rest = mixture.peaks[at], np.delete(mixture.peaks, at, axis=0)
        dropped = self.window.fit(mixture._replace(peaks=rest))
        distance = np.abs(rest[:, 1] - gone[1]) / (rest[:, 2] + gone[2])
        if not len(rest) or distance.min() > 0.5 or not gone[0] > 0:
            return dropped
        pair = np.array([gone, rest[distance.argmin()]])
        areas = pair[:, 0] * pair[:, 2]
        merged = areas @ pair / areas.sum()
        merged[2] = np.sqrt(areas @ (pair[:, 2] ** 2 + 4 * (pair[:, 1] - merged[1]) ** 2) / areas.sum())
        merged[0] = areas.sum() / merged[2]
        rest[distance.argmin()] = merged
        return min(dropped, self.window.fit(mixture._replace(peaks=rest)), key=_cost)

    def _bumps(self, residuals: np.ndarray) -> list[tuple[float, float, float]]:
        """The height, centre and width of the best bump in the residuals, and of the best that is unlike it."""
        window, count = self.window, len(residuals)
        sums, masses = (np.append(0, np.cumsum(each)) for each in (residuals * window.weight, window.weight**2))
        found: list[tuple[float, float, float, float]] = []
        reach = 1
        while not found or 4 * reach < count:
            places = np.arange(0, count, max(1, reach // 3))
            edges = np.clip(places + np.array([[-3 * reach], [-reach], [reach + 1], [3 * reach + 1]]), 0, count)
            total, mass = np.diff(sums[edges], axis=0), np.diff(masses[edges], axis=0)
            sides = mass[0] + mass[2] + 1e-300
            # A bump stands above its own flanks, and not merely above 0.
            heights = total[1] / mass[1] - (total[0] + total[2]) / sides
            scores = heights / np.sqrt(1 / mass[1] + 1 / sides)
            best = scores.argmax()
            width = max(window.x[edges[2, best] - 1] - window.x[edges[1, best]], window.narrowest)
            score = scores[best] if width > window.narrowest else -np.inf
            found.append((score, max(heights[best], 1e-6), window.x[places[best]], width))
            reach = int(reach * 1.6) + 1
        first, *others = sorted(found, reverse=True)
        others = [each for each in others if abs(each[2] - first[2]) > first[3] or each[3] > 4 * first[3]]
        return [each[1:] for each in [first, *others[:1]]]


def _cost(mixture: Mixture) -> float:
    return mixture.cost


def strengths(peaks: np.ndarray) -> np.ndarray:
    return peaks[:, 0] * np.sqrt(peaks[:, 2])


def reshaped(mixture: Mixture, shape: Shape) -> Mixture:
    return mixture._replace(shape=shape, peaks=shape.peaks(mixture.peaks[:, :3]))


def find(search: Search, shape: Shape) -> Mixture:
    """Search a whole spectrum. A long pattern is cut into pieces with baselines of their own, which are then joined."""
    window = search.window
    tops = noise.maxima(window.y, 1 / window.weight)
    if len(tops) <= _MOST_UNCUT:
        found = search.run(shape)
        if search.is_sunken(found):
            bounded = Window(window.x, window.y, window.weight, window.basis, min(window.widest, BROADEST))
            other = Search(bounded, search.penalty).run(shape)
            # A true broad band fits better whole than as several.
            whole = search.is_noise(found) and len(found.peaks) < len(other.peaks) and found.cost < other.cost
            found = found if whole else other
        # A search that ends nearly full, and with a poor fit, had no room for some of the bands.
        crowded = len(found.peaks) > 0.6 * MOST_NATIVE and not search.is_noise(found)
        if not (crowded or len(found.peaks) >= MOST_NATIVE) or len(tops) < 5:
            return found
    weight = np.minimum(window.weight, 1 / (_LEAST_NOISE * np.ptp(window.y)))
    edges, pieces = noise.cuts(window.y, 1 / weight, noise.maxima(window.y, 1 / weight)), [shape.peaks([])]
    for part in map(slice, edges, edges[1:]):
        x = window.x[part]
        if span := np.ptp(x):
            basis = np.polynomial.legendre.legvander(2 * (x - x[0]) / span - 1, 2 if len(x) > 40 else 1).T
            piece = Window(x, window.y[part], weight[part], basis, min(span / 2, window.widest))
            pieces.append(Search(piece, search.penalty).run(shape).peaks)
    narrow = np.vstack(pieces)

    start = window.on_baseline(shape, narrow)
    joined = window.fit(start, window.limits(start, nearby=True), steps=8, tolerance=1e-3)
    return joined if search.is_noise(joined) else _with_broad_bands(search, start)


def _with_broad_bands(search: Search, narrow: Mixture) -> Mixture:
    """What the pieces took for their baselines may hold bands, which the spectrum's own baseline cannot follow."""
    window, shape = search.window, narrow.shape
    y = window.y - shape.total(window.x, narrow.peaks)
    # These are judged against all that is left unexplained, and not against the noise.
    misfit = np.std(window.residuals(narrow) / window.weight)
    weight = 1 / np.hypot(1 / window.weight, misfit)
    rest = Window(window.x, y, weight, window.basis, window.widest * BROADEST)
    ground = min(window.y.min(), np.min(narrow.levels @ window.basis)) - 0.03 * np.ptp(window.y)
    if len(narrow.peaks):
        rest.narrowest = min(2 * np.median(narrow.peaks[:, 2]), rest.widest / 2)
    broad = Search(rest, max(search.penalty, 0.01 * len(y)), ground if len(window.basis) else -np.inf)
    peaks = broad.settle(rest.on_baseline(shape, shape.peaks([]))).peaks
    return window.on_baseline(shape, np.vstack([narrow.peaks, peaks]))
