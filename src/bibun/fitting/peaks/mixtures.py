"""Fits a sum of peaks on a baseline, from given starting values.

The baseline is linear, so it is projected out (variable projection). In the basis of Demmler and Reinsch a spline's
penalty only shrinks each coefficient by a factor, and so each step can afford to choose the stiffness anew, as the one
with the greatest marginal likelihood. A cost is -2 log of that likelihood: for a fixed baseline, just χ².
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.descent import descend
from bibun.fitting.peaks.quadrature import PAST_TIES, Points, thinned
from bibun.fitting.peaks.shapes import TAILS, Shape

_CHUNK = 2048
_LONGEST_TAIL = 40
_FIRMNESS = 10  # Times the greatest weight of a point.
_RULED_OUT = 4  # In χ²: two standard errors.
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

    @cached_property
    def height(self) -> float:
        return self.outline[0]

    @cached_property
    def center(self) -> float:
        return self.outline[1]

    @cached_property
    def width(self) -> float:
        return self.outline[2]

    def within(self, widths: float) -> slice:
        """The points within so many widths of its centre."""
        reach = widths * self.width * PAST_TIES
        return slice(*self.x.searchsorted([self.center - reach, self.center + reach]))

    @cached_property
    def trace(self) -> tuple[slice, np.ndarray]:
        part = self.within(self.shape.reach) if len(self.x) > _CHUNK else slice(0, len(self.x))
        return part, self.shape.curve(self.x[part], self.values)

    def reshaped(self, shape: Shape) -> "Line":
        return self if shape is self.shape else line_of(self.x, shape, *self.outline)


def line_of(x: np.ndarray, shape: Shape, height: float, center: float, width: float, *extras: float) -> Line:
    extras = extras or tuple(extra.start for extra in shape.extras)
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


def linearizer(x: np.ndarray, weight: np.ndarray, lines: Sequence[Line]) -> Callable[[np.ndarray], np.ndarray]:
    """A function of the lines' point: their weighted derivatives in each value, one a row, and last their weighted sum.

    Lines of one shape are worked out together, since the points are few and NumPy's calls take most of the time.
    """
    places, size = places_of(lines), sum(len(line.values) for line in lines)
    groups = [
        (shape, np.array([place for line, place in zip(lines, places, strict=True) if line.shape is shape]).T)
        for shape in dict.fromkeys(line.shape for line in lines)
    ]

    def linearize(point: np.ndarray) -> np.ndarray:
        rows = np.zeros((size + 1, len(x)))
        for shape, place in groups:
            height, center, width, *extras = point[place][..., None]
            t = (x - center) / width
            value, slope, *others = shape.linearize(t, extras)
            rows[-1] += height[:, 0] @ value
            slope = slope * (-height / width)
            rows[place] = value, slope, slope * t, *(other * height for other in others)
        rows *= weight
        return rows

    return linearize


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
        self,
        x: np.ndarray,
        y: np.ndarray,
        weight: np.ndarray,
        baseline: Baseline,
        most_freedom: float = np.inf,
        zeros: Sequence[float] = (),
    ) -> None:
        """The baseline is held at 0 at the x of `zeros`, as if it had been measured there, alone and precisely."""
        self.x, self.y, self.weight, self.baseline = x, y, weight, baseline
        gaps = np.diff(x)
        self.narrowest = min(1.2 * float(np.quantile(gaps[gaps > 0], 0.2)), 0.25)
        self._usual_weight = float(np.median(weight))
        basis = baseline.basis(x) * weight
        held = baseline.basis(np.array(zeros)) * (_FIRMNESS * weight.max()) if zeros else basis[:, :0]
        self.to_levels, roughness = _modes(basis @ basis.T + held @ held.T, baseline)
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
        self._data = y * weight - (0 if zeros else self.modes[~rough] @ (y * weight) @ self.modes[~rough])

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

    def supplest(self, mixture: Mixture) -> int:
        """The least stiffness that the data do not rule out. Errors must allow for its being their choice."""
        costs = self.prices - self.shrinkage @ np.square(mixture.projection)
        return int(np.flatnonzero(costs <= costs.min() + _RULED_OUT)[-1])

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
            # A longer tail is for a continuum that is cut off near an end. Elsewhere it would be a mere step.
            if (side := TAILS.get(line.shape.name)) and side * line.center > -0.35:
                pairs[-1] = pairs[-1][0], max(_LONGEST_TAIL, line.values[3])
        return np.array(pairs, dtype=float).reshape(-1, 2).T.copy()

    def chunks(self, lines: Sequence[Line], reach: float) -> list[tuple[slice, list[int]]]:
        """Stretches of points, each with the positions of the lines that reach it: `reach` widths, or more if tall."""
        # A Lorentzian's wings fall to the noise only at half the square root of its height.
        wings = [min(0.3 * (abs(line.height) * self._usual_weight) ** 0.5, line.shape.reach) for line in lines]
        parts = [line.within(max(reach, wing)) for line, wing in zip(lines, wings, strict=True)]
        first, end = max(min(each.start for each in parts) - 8, 0), max(each.stop for each in parts) + 8
        length = end if len(lines) < 16 else int(np.clip(np.median([p.stop - p.start for p in parts]), 256, _CHUNK))
        chunks = [slice(at, min(at + length, end)) for at in range(first, min(end, len(self.x)), length)]
        return [
            (
                chunk,
                [at for at, each in enumerate(parts) if each.start - 8 < chunk.stop and each.stop + 8 > chunk.start],
            )
            for chunk in chunks
        ]

    def points(self, mixture: Mixture, part: slice) -> Points:
        return Points(self.x[part], self.weight[part], mixture.rest[part], self.modes[:, part])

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
        is_rough: bool = False,
        goal: float = np.inf,
    ) -> Iterator[tuple[np.ndarray, bool]]:
        """Levenberg–Marquardt's points, each with whether a step from it promises less than `tolerance` in χ².

        `ties` has a row for each free direction, which says how far each value moves with it. Beyond `reach` widths,
        the lines' tails are held as they are. A rough fit uses only as many points as the lines need. It is given up
        once a cost as low as `goal` is out of reach.
        """
        places, origin = places_of(free), point_of(free)
        lower, upper = self.limits(free) if limits is None else limits
        start = np.clip(origin, lower, upper)
        stretches: list[tuple] = []
        outside, unmoved = mixture.rest @ mixture.rest, mixture.projection
        for part, near in self.chunks(free, reach):
            if lines := [free[at] for at in near]:
                points = self.points(mixture, part)
                if is_rough:
                    points = thinned(points, *np.array([line.values[1:3] for line in lines]).T)
                linearize = linearizer(points.x, points.weight, lines)
                chosen = np.concatenate([*(places[at] for at in near), [len(origin)]])
                stretches.append((chosen, linearize, points.rest + linearize(origin[chosen[:-1]])[-1], points.modes.T))
                outside, unmoved = outside - points.rest @ points.rest, unmoved - points.modes @ points.rest

        def products(point: np.ndarray, linearize: Any, target: np.ndarray, modes: np.ndarray) -> tuple[Any, Any]:
            rows = linearize(point)
            np.subtract(target, rows[-1], out=rows[-1])
            return rows @ rows.T, rows @ modes

        def evaluate(point: np.ndarray) -> tuple[float, np.ndarray]:
            if len(stretches) == 1:
                gram, across = products(point, *stretches[0][1:])
            else:
                gram, across = np.zeros((len(point) + 1,) * 2), np.zeros((len(point) + 1, len(self.modes)))
                for chosen, *stretch in stretches:
                    own, shared = products(point[chosen[:-1]], *stretch)
                    gram[np.ix_(chosen, chosen)] += own
                    across[chosen] += shared
            across[-1] += unmoved
            cost, stiffness = self._cost(gram[-1, -1] + outside, across[-1])
            return cost, gram - across * self.shrinkage[stiffness] @ across.T

        if ties is None:
            # The slopes hold only within a line's width. A weak line that leaps farther lands by chance.
            widths = np.concatenate([np.full(len(place), place[2]) for place in places])
            shares = np.concatenate([[np.inf, 0.5, 0.5, *[np.inf] * (len(place) - 3)] for place in places])
            yield from descend(evaluate, start, lower, upper, steps, tolerance, goal, lambda at: shares * at[widths])
            return
        bordered = np.pad(ties, (0, 1))
        bordered[-1, -1] = 1

        def evaluate_tied(move: np.ndarray) -> tuple[float, np.ndarray]:
            cost, gram = evaluate(origin + move @ ties)
            return cost, bordered @ gram @ bordered.T

        with np.errstate(all="ignore"):
            least = np.where(ties > 0, (lower - origin) / ties, -np.inf).max(axis=1, initial=-np.inf)
            most = np.where(ties > 0, (upper - origin) / ties, np.inf).min(axis=1, initial=np.inf)
        moves = descend(evaluate_tied, np.zeros(len(ties)), np.minimum(least, 0), np.maximum(most, 0), steps, tolerance)
        yield from ((origin + move @ ties, converged) for move, converged in moves)


def _modes(gram: np.ndarray, baseline: Baseline) -> tuple[np.ndarray, np.ndarray]:
    """Coefficients, one set a column, of curves that are orthonormal and that the penalty keeps apart; and its size."""
    differences = baseline.differences() if baseline.pieces else gram[:0]
    scale = 100 * np.trace(gram) / max(len(gram), 1)
    sizes, axes = np.linalg.eigh(gram + scale * differences.T @ differences)
    kept = sizes > 1e-14 * sizes.max(initial=0)
    whitening = axes[:, kept] / np.sqrt(sizes[kept])
    if not baseline.pieces:
        return whitening, np.zeros(kept.sum())
    shares, turns = np.linalg.eigh(whitening.T @ gram @ whitening)
    shares, turns = shares[shares > 1e-11], turns[:, shares > 1e-11]
    modes = whitening @ turns / np.sqrt(shares)
    # As 1 / shares - 1 it would cancel to a few digits for the smoothest modes, which set the spline's stiffness.
    roughness = np.maximum(scale * np.square(differences @ modes).sum(axis=0), 1e-12)
    roughness[-2 - baseline.sampled :] = 0
    return modes, roughness
