"""Fits a sum of peaks on a baseline, from given starting values.

The baseline is linear, so it is projected out (variable projection). In the basis of Demmler and Reinsch a spline's
penalty only shrinks each coefficient by a factor, and so each step can afford to choose the stiffness anew, as the one
with the greatest marginal likelihood. A cost is -2 log of that likelihood: for a fixed baseline, just χ².
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.shapes import Shape

_CHUNK = 2048
_PRICE_OF_BENDING = 4  # In χ². It keeps a straight background straight.


@dataclass(frozen=True, eq=False)
class Line:
    """One peak of a mixture, on the points `x`."""

    x: np.ndarray
    shape: Shape
    values: np.ndarray

    @cached_property
    def outline(self) -> tuple[float, float, float]:
        """Its height, centre and full width at half maximum, whatever the shape's own parameters mean."""
        height, center, width, *extras = self.values.tolist()
        top, tall, wide = self.shape.outline(extras)
        return height * tall, center + width * top, width * wide

    @property
    def height(self) -> float:
        return self.outline[0]

    @property
    def center(self) -> float:
        return self.outline[1]

    @property
    def width(self) -> float:
        return self.outline[2]

    def within(self, widths: float) -> slice:
        """The points within so many widths of its centre."""
        return slice(*self.x.searchsorted([self.center - widths * self.width, self.center + widths * self.width]))

    @cached_property
    def trace(self) -> tuple[slice, np.ndarray]:
        part = self.within(self.shape.reach) if len(self.x) > _CHUNK else slice(0, len(self.x))
        return part, self.shape.curve(self.x[part], self.values)

    def reshaped(self, shape: Shape) -> "Line":
        return self if shape is self.shape else line_of(self.x, shape, *self.outline)


def line_of(x: np.ndarray, shape: Shape, height: float, center: float, width: float) -> Line:
    extras = [extra.start for extra in shape.extras]
    top, tall, wide = shape.outline(extras)
    return Line(x, shape, np.array([height / tall, center - top * width / wide, width / wide, *extras]))


def total(lines: Sequence[Line], count: int) -> np.ndarray:
    curve = np.zeros(count)
    for line in lines:
        curve[line.trace[0]] += line.trace[1]
    return curve


def point_of(lines: Sequence[Line]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(line.values for line in lines)])


def places_of(lines: Sequence[Line]) -> list[np.ndarray]:
    """Where each line's values are in their point."""
    ends = np.cumsum([len(line.values) for line in lines], dtype=int)
    return [np.arange(end - len(line.values), end) for line, end in zip(lines, ends, strict=True)]


class Mixture(NamedTuple):
    lines: tuple[Line, ...]
    rest: np.ndarray
    """The weighted data less the peaks. The baseline is still in it."""
    projection: np.ndarray
    """Of `rest`, on the baseline's modes."""
    cost: float
    stiffness: int
    """The row of `Window.shrinkage` that suits it best."""
    steps: int = 0
    converged: bool = True


class Window:
    """Points in order of x, their weights (1 / noise, or 0 to leave one out), and the baselines to choose from."""

    def __init__(
        self, x: np.ndarray, y: np.ndarray, weight: np.ndarray, baseline: Baseline, most_freedom: float = np.inf
    ) -> None:
        self.x, self.y, self.weight, self.baseline = x, y, weight, baseline
        gaps = np.diff(x)
        self.narrowest = min(1.2 * float(np.quantile(gaps[gaps > 0], 0.2)), 0.25)
        basis = baseline.basis(x) * weight
        self.to_levels, roughness = _modes(basis @ basis.T, baseline)
        self.modes = self.to_levels.T @ basis
        """Orthonormal curves, one a row."""
        self.shrinkage, self.prices = np.ones((1, len(roughness))), np.zeros(1)
        if (rough := roughness > 0).any():
            strengths = np.geomspace(10 / roughness[rough].min(), 1e-3 / roughness.max(), 70)
            shrinkage = 1 / (1 + strengths[:, None] * roughness)
            allowed = shrinkage.sum(axis=1) <= most_freedom
            shrinkage, stiffened = shrinkage[allowed], strengths[allowed, None] * roughness[rough]
            self.shrinkage = np.vstack([~rough, shrinkage])
            self.prices = np.append(0, _PRICE_OF_BENDING - np.log(stiffened / (1 + stiffened)).sum(axis=1))
        # An offset far greater than the noise would cancel the cost's digits.
        self._data = y * weight - self.modes[~rough] @ (y * weight) @ self.modes[~rough]

    def mixture(self, lines: Sequence[Line]) -> Mixture:
        """These peaks as they are, with the best baseline under them."""
        rest = self._data - total(lines, len(self.x)) * self.weight
        projection = self.modes @ rest
        return Mixture(tuple(lines), rest, projection, *self._cost(rest @ rest, projection))

    def replaced(self, mixture: Mixture, old: Sequence[Line], new: Sequence[Line]) -> Mixture:
        change = total(old, len(self.x)) - total(new, len(self.x))
        parts = [line.trace[0] for line in (*old, *new)]
        part = slice(min((each.start for each in parts), default=0), max((each.stop for each in parts), default=0))
        change[part] *= self.weight[part]
        rest, projection = mixture.rest + change, mixture.projection + self.modes[:, part] @ change[part]
        gone = set(old)
        lines = (*(line for line in mixture.lines if line not in gone), *new)
        return Mixture(lines, rest, projection, *self._cost(rest @ rest, projection))

    def _cost(self, squares: float, projection: np.ndarray) -> tuple[float, int]:
        costs = self.prices - self.shrinkage @ (projection * projection)
        best = int(costs.argmin())
        return float(squares + costs[best]), best

    def residuals(self, mixture: Mixture, part: slice = slice(None)) -> np.ndarray:
        """Weighted."""
        return mixture.rest[part] - self.shrinkage[mixture.stiffness] * mixture.projection @ self.modes[:, part]

    def levels(self, mixture: Mixture) -> np.ndarray:
        """The baseline's coefficients."""
        rest = (self.y - total(mixture.lines, len(self.x))) * self.weight
        return self.to_levels @ (self.shrinkage[mixture.stiffness] * (self.modes @ rest))

    def limits(self, lines: Sequence[Line]) -> np.ndarray:
        """The lower and the upper bounds of their point. A peak stays a peak, and a dip a dip."""
        pairs: list[Any] = []
        for line in lines:
            pairs += [(0, np.inf) if line.values[0] >= 0 else (-np.inf, 0), (self.x[0], self.x[-1])]
            pairs += [(self.narrowest, 1), *((extra.lower, extra.upper) for extra in line.shape.extras)]
        return np.array(pairs, dtype=float).reshape(-1, 2).T.copy()

    def chunks(self, lines: Sequence[Line], reach: float) -> list[tuple[slice, list[int]]]:
        """Stretches of points, each with the positions of the lines that come within `reach` widths of it."""
        parts = [line.within(reach) for line in lines]
        first, end = max(min(each.start for each in parts) - 8, 0), max(each.stop for each in parts) + 8
        length = _CHUNK if len(lines) < 16 else int(np.clip(np.median([p.stop - p.start for p in parts]), 256, _CHUNK))
        chunks = [slice(at, min(at + length, end)) for at in range(first, min(end, len(self.x)), length)]
        return [
            (
                chunk,
                [at for at, each in enumerate(parts) if each.start - 8 < chunk.stop and each.stop + 8 > chunk.start],
            )
            for chunk in chunks
        ]

    def linearize(self, part: slice, peaks: Sequence[tuple[Shape, np.ndarray]]) -> np.ndarray:
        """The weighted derivatives in each value of these peaks, one a row, and last their weighted sum."""
        x = self.x[part]
        rows, at = np.empty((sum(len(values) for _, values in peaks) + 1, len(x))), 0
        rows[-1] = 0
        for shape, values in peaks:
            height, center, width, *extras = values.tolist()
            t = (x - center) * (1 / width)
            rows[at], slope, *others = shape.linearize(t, extras)
            rows[-1] += height * rows[at]
            np.multiply(slope, -height / width, out=rows[at + 1])
            np.multiply(rows[at + 1], t, out=rows[at + 2])
            for row, other in enumerate(others, at + 3):
                np.multiply(other, height, out=rows[row])
            at += len(values)
        rows *= self.weight[part]
        return rows

    def fit(self, mixture: Mixture, free: Sequence[Line], **options: Any) -> Mixture:
        """Fit some of the lines, which then come last. The options are those of `path`."""
        if not free:
            return mixture
        *points, (point, converged) = self.path(mixture, free, **options)
        moved = [Line(self.x, line.shape, point[place]) for line, place in zip(free, places_of(free), strict=True)]
        return self.replaced(mixture, free, moved)._replace(steps=len(points), converged=converged)

    def path(
        self,
        mixture: Mixture,
        free: Sequence[Line],
        limits: np.ndarray | None = None,
        ties: np.ndarray | None = None,
        steps: int = 25,
        tolerance: float = 0.1,
        reach: float = 5,
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Levenberg–Marquardt's points, each with whether a step from it promises less than `tolerance` in χ².

        `ties` has a row for each free direction, which says how far each value moves with it. Beyond `reach` widths,
        the lines' tails are held as they are.
        """
        places, origin = places_of(free), point_of(free)
        lower, upper = self.limits(free) if limits is None else limits
        start = np.clip(origin, lower, upper)
        stretches = []
        for part, near in self.chunks(free, reach):
            if near:
                held = sum(free[at].shape.curve(self.x[part], free[at].values) for at in near) * self.weight[part]
                chosen = np.concatenate([*(places[at] for at in near), [len(origin)]])
                stretches.append((part, near, held + mixture.rest[part], chosen))
        outside = mixture.rest @ mixture.rest - sum(mixture.rest[part] @ mixture.rest[part] for part, *_ in stretches)
        unmoved = mixture.projection - sum(self.modes[:, part] @ mixture.rest[part] for part, *_ in stretches)

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            gram, across = np.zeros((len(point) + 1,) * 2), np.zeros((len(point) + 1, len(self.modes)))
            for part, near, target, chosen in stretches:
                rows = self.linearize(part, [(free[at].shape, point[places[at]]) for at in near])
                rows[-1] = target - rows[-1]
                gram[np.ix_(chosen, chosen) if len(near) < len(free) else ...] += rows @ rows.T
                across[chosen] += rows @ self.modes[:, part].T
            across[-1] += unmoved
            cost, stiffness = self._cost(gram[-1, -1] + outside, across[-1])
            return cost, gram - across * self.shrinkage[stiffness] @ across.T

        if ties is None:
            yield from _descend(evaluate, start, lower, upper, steps, tolerance)
            return
        bordered = np.pad(ties, (0, 1))
        bordered[-1, -1] = 1

        def evaluate_tied(move: np.ndarray) -> tuple[float, np.ndarray]:
            cost, gram = evaluate(origin + move @ ties)
            return cost, bordered @ gram @ bordered.T

        with np.errstate(all="ignore"):
            least = np.where(ties > 0, (lower - origin) / ties, -np.inf).max(axis=1, initial=-np.inf)
            most = np.where(ties > 0, (upper - origin) / ties, np.inf).min(axis=1, initial=np.inf)
        moves = _descend(
            evaluate_tied, np.zeros(len(ties)), np.minimum(least, 0), np.maximum(most, 0), steps, tolerance
        )
        yield from ((origin + move @ ties, converged) for move, converged in moves)


def _modes(gram: np.ndarray, baseline: Baseline) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients, one set a column, of curves that are orthonormal and that the penalty keeps apart; and its size."""
    penalty = baseline.roughness() * 100 * np.trace(gram) / len(gram) if baseline.pieces else 0 * gram
    sizes, axes = np.linalg.eigh(gram + penalty)
    kept = sizes > 1e-14 * sizes.max(initial=0)
    whitening = axes[:, kept] / np.sqrt(sizes[kept])
    if not baseline.pieces:
        return whitening, np.zeros(kept.sum())
    shares, turns = np.linalg.eigh(whitening.T @ gram @ whitening)
    shares, turns = shares[shares > 1e-11], turns[:, shares > 1e-11]
    roughness = np.maximum(1 / shares - 1, 1e-12)
    roughness[-2 - baseline.sampled :] = 0
    return whitening @ turns / np.sqrt(shares), roughness


def _descend(
    evaluate: Any, point: np.ndarray, lower: np.ndarray, upper: np.ndarray, steps: int, tolerance: float
) -> Iterator[tuple[np.ndarray, bool]]:
    """A search makes hundreds of rough fits, for which `solver`'s care over the last digits would double the time."""
    cost, gram = evaluate(point)
    damping, scale = 1e-3, np.zeros(len(point))
    for _ in range(steps):
        downhill, scale = gram[-1, :-1], np.maximum(gram.diagonal()[:-1], 0.5 * scale)
        step, pushed = np.zeros(len(point)), downhill
        moving = scale > 1e-200
        for _ in range(3):  # A value on a bound is held if its own slope, or the others' step, would drag it outside.
            outward = ((point <= lower) & (pushed < 0)) | ((point >= upper) & (pushed > 0))
            if pushed is step and not outward.any():
                break
            moving &= ~outward
            matrix = gram[:-1, :-1][moving][:, moving]
            matrix.flat[:: len(matrix) + 1] += damping * scale[moving]
            step = pushed = np.zeros(len(point))
            step[moving] = np.linalg.solve(matrix, downhill[moving])
        promise = step @ downhill
        if not promise > tolerance and (damping <= 1e-4 or damping > 1):
            yield point, bool(np.isfinite(cost))
            return
        yield point, False
        trial = np.minimum(np.maximum(point + step, lower), upper)
        with np.errstate(all="ignore"):
            new_cost, new_gram = evaluate(trial)
        if new_cost < cost and np.isfinite(new_gram.trace()):
            damping = max(damping * (0.1 if cost - new_cost > 0.3 * promise else 2), 1e-10)
            point, cost, gram = trial, new_cost, new_gram
        else:
            damping = max(damping * 10, 1e-5)
    yield point, False
