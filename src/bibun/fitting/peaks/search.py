"""Finds how many peaks there are, and escapes local minima, by adding, splitting, merging and removing peaks.

The window's weights are 1 / noise, so that a cost is a χ².
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bibun.fitting.losses import spread
from bibun.fitting.peaks import noise
from bibun.fitting.peaks.mixtures import MOST_NATIVE, Mixture, Window
from bibun.fitting.peaks.shapes import FLEXIBLE, Shape

# No real line has exactly its model's shape. Changes below these shares of the signal are no evidence for a peak.
_ANY_PEAK = 0.002
_DOUBTFUL_PEAK = 0.025
_MOST_UNCUT = 8


@dataclass
class Search:
    window: Window
    penalty: float
    """By how much a peak must lower χ²."""

    def run(self, shape: Shape) -> Mixture:
        found = self.settle(self.window.on_baseline(shape, shape.peaks([])))
        if not self.doubtful(found).any():
            return found
        # Several peaks may be standing in for one band of another shape. Count again with a shape that can adapt.
        bands = self.prune(self.window.fit(reshaped(found, FLEXIBLE)))
        if len(bands.peaks) == len(found.peaks):
            return found
        if not self.is_noise(bands):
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

    def grow(self, mixture: Mixture) -> Mixture:
        spare = (len(self.window.x) - len(mixture.levels) - 2) // len(mixture.shape.fields)
        while len(mixture.peaks) < min(MOST_NATIVE, spare):
            larger = next((each for each in self.additions(mixture) if self.is_better(each, mixture, _ANY_PEAK)), None)
            if larger is None:
                break
            mixture = larger
        return mixture

    def prune(self, mixture: Mixture) -> Mixture:
        while True:
            doubtful = self.doubtful(mixture) & (mixture.shape is FLEXIBLE)
            for at in np.lexsort([strengths(mixture.peaks), ~doubtful]):
                smaller = self.without(mixture, at)
                if not self.is_better(mixture, smaller, _DOUBTFUL_PEAK if doubtful[at] else _ANY_PEAK, final=True):
                    mixture = smaller
                    break
            else:
                return mixture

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

    def is_better(self, larger: Mixture, smaller: Mixture, misfit: float, *, final: bool = False) -> bool:
        """Whether the extra peak explains more than noise and an imperfect line shape could."""
        window, gain = self.window, smaller.cost - larger.cost
        variance = larger.cost / max(len(window.x) - len(larger.point), 1)
        if not gain > self.penalty * min(variance, 1):
            return False
        # While peaks are still missing the residuals overstate the noise, so they count only at the end.
        variance = (
            max(min(variance, spread(window.residuals(larger)) ** 2), 0.5) if final else np.clip(variance, 0.5, 1)
        )
        change = np.abs(window.curve(larger) - window.curve(smaller))
        beyond = np.maximum(change - misfit * larger.shape.total(window.x, larger.peaks), 0) * window.weight
        needed = self.penalty * variance
        return bool(gain > needed and beyond @ beyond > needed / 3)

    def is_noise(self, mixture: Mixture) -> bool:
        """Whether the residuals are no larger than their own differences suggest."""
        residuals = self.window.residuals(mixture)
        white = np.mean(np.diff(residuals) ** 2) / 2 * (1 + 3 / np.sqrt(len(residuals)))
        return bool(np.mean(residuals**2) <= max(white, 0.5))

    def doubtful(self, mixture: Mixture) -> np.ndarray:
        """Which peaks could be part of a neighbour: those inside it, and small ones on its flanks."""
        height, center, width = mixture.peaks[:, :3].T[:, :, None]
        wider, apart = np.maximum(width, width.T), np.abs(center - center.T)
        unlike = wider / np.minimum(width, width.T)
        inside = (apart < 0.65 * wider) & (unlike < 5) & (height <= height.T)
        if inside.sum() > len(height) and self.is_noise(mixture):  # Then a pair of like widths is a true doublet.
            inside &= (unlike > 1.4) | (apart < 0.3 * wider)
        flanking = (height < 0.25 * height.T) & (apart < 1.5 * (width + width.T)) & (width > 0.4 * width.T)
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
        """The height, centre and width of the best bump in the residuals, and of the best elsewhere or of another size."""
        window, count = self.window, len(residuals)
        sums, masses = (np.append(0, np.cumsum(each)) for each in (residuals * window.weight, window.weight**2))
        found, reach = [], 1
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
        if len(found.peaks) < MOST_NATIVE or len(tops) < 5:
            return found
    edges, pieces = noise.cuts(window.y, 1 / window.weight, tops), [shape.peaks([])]
    for part in map(slice, edges, edges[1:]):
        x = window.x[part]
        if span := np.ptp(x):
            basis = np.polynomial.legendre.legvander(2 * (x - x[0]) / span - 1, 2 if len(x) > 40 else 1).T
            piece = Window(x, window.y[part], window.weight[part], basis, min(span / 2, window.widest))
            pieces.append(Search(piece, search.penalty).run(shape).peaks)
    narrow = np.vstack(pieces)

    # What the pieces took for their baselines may hold broad bands, which the spectrum's own baseline cannot follow.
    rest = Window(window.x, window.y - shape.total(window.x, narrow), window.weight, window.basis, window.widest)
    rest.narrowest = min(6 * np.median(narrow[:, 2]), rest.widest / 2) if len(narrow) else rest.narrowest
    start = window.on_baseline(shape, narrow)
    joined = window.fit(start, window.limits(start, nearby=True), steps=8, tolerance=1e-3)
    if search.is_noise(joined):
        return joined
    broad = Search(rest, max(search.penalty, 0.02 * start.cost)).settle(rest.on_baseline(shape, shape.peaks([])))
    return window.on_baseline(shape, np.vstack([narrow, broad.peaks]))
