"""Fits a sum of peaks on a baseline to a stretch of a spectrum, from given starting values."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bibun.compilation import compile as compiled
from bibun.fitting import solver
from bibun.fitting.derivatives import derivatives
from bibun.fitting.peaks.shapes import Shape
from bibun.ops.primitive import Value
from bibun.transforms.control import while_loop

_BLOCK = 128
MOST_NATIVE = 16
"""Beyond so many peaks, each block of points attends only to those near it."""
BROADEST = 0.25
"""As a share of the range of x, for a band that may only be making up for the baseline."""
_REACH = 30  # In widths. There a Lorentzian has fallen to 0.03%.


class Mixture(NamedTuple):
    shape: Shape
    peaks: np.ndarray
    levels: np.ndarray
    """The baseline's coefficients."""
    cost: float = np.inf
    status: float = solver.CONVERGED
    steps: int = 0

    @property
    def point(self) -> np.ndarray:
        return np.append(self.peaks, self.levels)

    def at(self, point: np.ndarray) -> "Mixture":
        return self._replace(peaks=point[: self.peaks.size].reshape(self.peaks.shape), levels=point[self.peaks.size :])


def _solve(shape: Shape, blocks: Value, table: Value, controls: Value, levels: int) -> Value:
    """`blocks` hold x, the weight, and the weighted y and baseline curves; `table` the start and the bounds.

    The number of blocks in use is a run-time value and spare peaks are held at 0, so few versions are compiled.
    """
    used, size, limit, tolerance = controls

    def evaluate(point: Value) -> tuple[Value, Value]:
        peaks = list(point[:-levels].reshape(len(shape.fields), -1, 1))

        def add_block(carry: tuple[Value, Value]) -> tuple[Value, Value]:
            block = blocks[carry[0]]
            curves, slopes = derivatives(lambda peak: shape.curve(block[0], peak) * block[1], peaks)
            residual = block[2] - np.sum(curves, axis=0) - np.sum(point[-levels:, None] * block[3:], axis=0)
            rows = np.concatenate([*slopes, block[3:], residual[None]])
            return carry[0] + 1, carry[1] + rows @ rows.T

        empty = np.zeros((len(point) + 1, len(point) + 1))
        gram = while_loop(lambda carry: carry[0] < used, add_block, (np.int64(0), empty))[1]
        return gram[-1, -1], gram

    state = solver.minimize(solver.Problem(evaluate, table[1], table[2], size, limit, tolerance), table[0])
    return np.concatenate([state.point, np.stack([state.cost, state.status, state.steps])])


class Window:
    """Points in order of x, their weights, and the curves that make the baseline."""

    def __init__(self, x: np.ndarray, y: np.ndarray, weight: np.ndarray, basis: np.ndarray, widest: float) -> None:
        self.x, self.y, self.weight, self.basis, self.widest = x, y, weight, basis, widest
        gaps = np.diff(x)
        self.narrowest = min(1.2 * float(np.quantile(gaps[gaps > 0], 0.2)), widest / 2)
        self.size = float(np.sum(np.square(y * weight)))

    @functools.cached_property
    def blocks(self) -> np.ndarray:
        capacity, levels = 16, 3 if len(self.basis) <= 3 else 16
        while capacity * _BLOCK < len(self.x):
            capacity *= 8
        rows = np.zeros((3 + levels, capacity * _BLOCK))
        filled = np.vstack([self.x, self.weight, self.y * self.weight, self.basis * self.weight])
        rows[: len(filled), : len(self.x)] = filled
        return np.ascontiguousarray(rows.reshape(-1, capacity, _BLOCK).transpose(1, 0, 2))

    def curve(self, mixture: Mixture) -> np.ndarray:
        return mixture.shape.total(self.x, mixture.peaks) + mixture.levels @ self.basis

    def residuals(self, mixture: Mixture) -> np.ndarray:
        return (self.y - self.curve(mixture)) * self.weight

    def on_baseline(self, shape: Shape, peaks: np.ndarray) -> Mixture:
        """These peaks as they are, with the best baseline under them."""
        rest = (self.y - shape.total(self.x, peaks)) * self.weight
        levels = np.linalg.lstsq((self.basis * self.weight).T, rest)[0]
        return Mixture(shape, peaks, levels, float(np.sum(np.square(rest - levels @ self.basis * self.weight))))

    def limits(self, mixture: Mixture, *, nearby: bool = False) -> np.ndarray:
        """Lower and upper bounds for each peak. Those kept `nearby` cannot wander off to mend the baseline."""
        extras = mixture.shape.extras
        lower = [0, self.x[0], self.narrowest, *(extra.lower for extra in extras)]
        upper = [np.inf, self.x[-1], self.widest, *(extra.upper for extra in extras)]
        limits = np.repeat(np.array([lower, upper])[:, None], len(mixture.peaks), axis=1)
        if nearby:
            center, width = mixture.peaks[:, 1], mixture.peaks[:, 2]
            limits[:, :, 1] = np.clip([center - width / 2, center + width / 2], self.x[0], self.x[-1])
            limits[:, :, 2] = width / 3, np.maximum(np.minimum(width * 2.5, BROADEST), width * 1.3)
            if len(width) > MOST_NATIVE:  # Broad bands could otherwise grow together while the baseline sinks.
                limits[1, :, 0] = np.where(width > BROADEST / 4, 1.2 * mixture.peaks[:, 0], np.inf)
        return limits

    def fit(
        self, start: Mixture, limits: np.ndarray | None = None, steps: int = 30, tolerance: float = 1e-4
    ) -> Mixture:
        shape, count = start.shape, len(start.peaks)
        if count == 0:
            return self.on_baseline(shape, start.peaks)
        limits = self.limits(start) if limits is None else limits
        start = start._replace(peaks=np.clip(start.peaks, *limits))
        if count > MOST_NATIVE:
            return self.fit_tied(start, limits, None, steps, tolerance)
        room, levels = max(4, 1 << (count - 1).bit_length()), self.blocks.shape[1] - 3
        table = np.zeros((3, room * len(shape.fields) + levels))
        peaks = np.tile(start.peaks[0], (3, room, 1))
        peaks[:, :, 0] = 0
        peaks[0, :count], peaks[1:, :count] = start.peaks, limits
        table[:, :-levels] = peaks.transpose(0, 2, 1).reshape(3, -1)
        table[0, -levels:][: len(start.levels)] = start.levels
        table[1:, -levels:] = [[-np.inf], [np.inf]]
        key = (self.blocks.shape, room)
        if key not in shape.solvers:
            shape.solvers[key] = compiled(functools.partial(_solve, shape))
        controls = np.array([-(-len(self.x) // _BLOCK), self.size, steps, tolerance])
        outcome = shape.solvers[key](self.blocks, table, controls, levels)
        found, (cost, status, taken) = outcome[:-3], outcome[-3:].tolist()
        peaks = found[:-levels].reshape(-1, room).T[:count]
        return Mixture(shape, peaks, found[-levels:][: len(start.levels)], cost, status, int(taken))

    def fit_tied(self, start: Mixture, limits: np.ndarray, ties: Any, steps: int, tolerance: float) -> Mixture:
        """From Python. `ties`, if given, has a row for each free parameter, with 1 for those that move with it."""
        found, state = solver.last(self.path(start, limits, ties, steps, tolerance))
        return found._replace(cost=float(state.cost), status=float(state.status), steps=int(state.steps))

    def path(
        self, start: Mixture, limits: np.ndarray, ties: Any, steps: int, tolerance: float
    ) -> Iterator[tuple[Mixture, solver.State]]:
        origin, endless = start.point, np.full(len(start.levels), np.inf)
        lower, upper = np.append(limits[0], -endless) - origin, np.append(limits[1], endless) - origin
        groups = np.arange(len(origin)) if ties is None else ties.argmax(axis=0)
        if ties is not None:
            lower, upper = np.where(ties, lower, -np.inf).max(axis=1), np.where(ties, upper, np.inf).min(axis=1)

        def evaluate(move: np.ndarray) -> tuple[float, np.ndarray]:
            gram = self.gram(start.at(origin + move[groups]), ties)
            return gram[-1, -1], gram

        problem = solver.Problem(evaluate, np.minimum(lower, 0), np.maximum(upper, 0), self.size, steps, tolerance)
        for state in solver.iterate(problem, np.zeros(len(lower)), solver.DENSE):
            yield start.at(origin + state.point[groups]), state

    def gram(self, mixture: Mixture, ties: Any = None) -> np.ndarray:
        """JᵀJ, bordered by the residual. With many peaks, a peak's derivatives are taken only where they matter."""
        shape, peaks, residuals = mixture.shape, mixture.peaks, self.residuals(mixture)
        gram = np.zeros((len(mixture.point) + 1,) * 2)
        places = np.arange(peaks.size).reshape(peaks.shape)
        reach, length = (_REACH, 1024) if len(peaks) > MOST_NATIVE else (np.inf, 4096)
        for first in range(0, len(self.x), length):
            part = slice(first, first + length)
            x = self.x[part]
            near = np.abs(np.clip(peaks[:, 1], x[0], x[-1]) - peaks[:, 1]) < reach * peaks[:, 2]
            _, slopes = derivatives(functools.partial(shape.curve, x), list(peaks[near].T[:, :, None]))
            rows = np.vstack([np.vstack([*slopes, self.basis[:, part]]) * self.weight[part], residuals[part]])
            chosen = np.append(places[near].T, np.arange(peaks.size, len(gram)))
            gram[np.ix_(chosen, chosen)] += rows @ rows.T
        if ties is None:
            return gram
        bordered = np.pad(ties, (0, 1))
        bordered[-1, -1] = 1
        return bordered @ gram @ bordered.T
