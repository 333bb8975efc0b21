"""The iterations that find roots. Each takes SciPy's steps as far as it can, so that it finds the same root."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from bibun.control.direct import repeat_while, select, when
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.scipy.solving.derivatives import may_jump, slope_along
from bibun.scipy.solving.implicit import Root

_EPSILON = np.finfo(float).eps
_MEMORY = 0.8
"""How much of its scale an unknown keeps at each step, when the equations come to depend on it less."""


class Stopping(NamedTuple):
    absolute: Value
    relative: Value
    most_steps: Value

    def tolerance(self, x: Value) -> Value:
        return self.absolute + self.relative * np.abs(x)


@dataclasses.dataclass(frozen=True)
class Search(Root):
    """Operands: the `Stopping`, starting vectors as rows, the parameters. Results: the root, its success, the steps."""

    failure: ClassVar[str] = "the iteration has not converged to a root. Start nearer to one, or allow more steps."

    def run(self, *operands: Value) -> list[Value]:
        x, is_found, steps = self.search(Stopping(*operands[:3]), operands[3], list(operands[4:]))
        is_found = is_found & (np.abs(x) < np.inf)
        if self.raises:
            require(is_found, self.failure, RuntimeError)
        return [np.where(is_found, x, np.nan), is_found, steps]

    def search(self, stopping: Stopping, starts: Value, parameters: list[Value]) -> tuple[Value, Value, Value]:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Bracketing(Search):
    narrow: Callable[..., tuple[Value, Value, Value]]
    """`brent`, or a function that is called as it is."""

    def search(self, stopping: Stopping, starts: Value, parameters: list[Value]) -> tuple[Value, Value, Value]:
        def f(x: Value) -> Value:
            return self.residual(x[None], *parameters)[0]

        ends = starts[:, 0]
        values = np.stack([f(ends[0]), f(ends[1])])
        is_bracket = np.sign(values[0]) * np.sign(values[1]) <= 0
        if self.raises:
            require(is_bracket, "f(a) and f(b) must have different signs, and neither may be NaN.")
        most = np.where(is_bracket, stopping.most_steps, 0)
        x, is_found, steps = self.narrow(f, ends, values, stopping.tolerance, most)
        return x[None], is_found & is_bracket, steps

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value]) -> tuple[Any, Any]:
        results, (slope, *rest) = super().value_and_jvp(tangents, operands)
        return results, (self._unless_at_a_jump(slope, results[0], operands), *rest)

    def vjp(self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> Any:
        return super().vjp([self._unless_at_a_jump(gradients[0], results[0], operands)], wanted, operands, results)

    def _unless_at_a_jump(self, derivative: Value, x: Value, operands: Sequence[Value]) -> Value:
        """A bracket also closes on a jump across zero, where the implicit function theorem does not hold."""
        x, *operands = map(stop_gradient, (x, *operands))
        stopping, ends, parameters = Stopping(*operands[:3]), operands[3], operands[4:]
        if not may_jump(self.residual.tape, [True, *[False] * len(parameters)]):
            return derivative
        reach = np.maximum(100 * stopping.tolerance(x), 1e-7 * np.abs(ends[1] - ends[0]))
        is_jump = np.abs(self.residual(x, *parameters)) > reach * np.abs(self.slope(x, parameters, np.ones(1)))
        if self.raises:
            problem = "the function jumps across zero instead of passing through it, so its root has no derivative."
            require(~is_jump, f"{problem} Solve for the place of the jump with a continuous function.", RuntimeError)
        return derivative * np.where(is_jump, np.nan, 1)


_Split = tuple[Value, Value, Value, Value]


class _Interval(NamedTuple):
    ends: Value
    values: Value
    x: Value
    y: Value
    steps: Value


def _narrowed(
    split: Callable[..., _Split], ends: Value, values: Value, tolerance: Callable, most: Value
) -> tuple[Value, Value, Value]:
    """`split` takes ends and their values. It gives closer ones, and then its best point and the value there."""

    def is_found(now: _Interval) -> Value:
        return (now.y == 0) | ((np.abs(now.ends[1] - now.ends[0]) < tolerance(now.x)) & (now.y == now.y))

    start = _Interval(ends, values, *select(values[0] == 0, (ends[0], values[0]), (ends[1], values[1])), 0)
    last = repeat_while(
        lambda now: ~is_found(now) & (now.steps < most) & (now.y == now.y),
        lambda now: _Interval(*split(now.ends, now.values), now.steps + 1),
        start,
    )
    return last.x, is_found(last), last.steps


def _divided(ends: Value, values: Value, x: Value, y: Value) -> tuple[Value, Value]:
    """The point takes the place of the end whose value has its sign."""
    is_replaced = np.sign(values) == np.sign(y)
    return np.where(is_replaced, x, ends), np.where(is_replaced, y, values)


def bisection(f: Callable[[Value], Value], *problem: Any) -> tuple[Value, Value, Value]:
    def split(ends: Value, values: Value) -> _Split:
        y = f(x := ends[0] + (ends[1] - ends[0]) / 2)
        return *_divided(ends, values, x, y), x, y

    return _narrowed(split, *problem)


def ridders(
    f: Callable[[Value], Value], ends: Value, values: Value, tolerance: Callable[[Value], Value], most: Value
) -> tuple[Value, Value, Value]:
    """False position, after an exponential factor has put the ends and the middle in line (Ridders, 1979)."""

    def split(ends: Value, values: Value) -> _Split:
        half = (ends[1] - ends[0]) / 2
        height = f(middle := ends[0] + half)
        # Scaled, since products of the values may overflow or vanish.
        first, second, centre = (y / np.max(np.abs(values)) for y in (values[0], values[1], height))
        step = np.sign(first) * half * centre / np.sqrt(centre * centre - first * second)
        reach = np.maximum(np.abs(half) - tolerance(middle) / 2, 0)
        y = f(x := middle + np.clip(np.where(step == step, step, 0), -reach, reach))
        return *_divided(*_divided(ends, values, middle, height), x, y), x, np.where(height == height, y, np.nan)

    return _narrowed(split, ends, values, tolerance, most)


class _Iterate(NamedTuple):
    x: Value
    memory: Value
    is_found: Value
    steps: Value


def _iterate(
    stopping: Stopping, step: Callable[[Value, Value], tuple[Value, Value]], x: Value, memory: Value, *, apart: bool
) -> tuple[Value, Value, Value]:
    """`x, memory = step(x, memory)` until it settles. Elements that are independent stop `apart`."""

    def advance(now: _Iterate) -> _Iterate:
        x, memory = step(now.x, now.memory)
        is_close = np.abs(x - now.x) <= stopping.tolerance(now.x)
        is_close = is_close if apart else np.all(is_close)
        return _Iterate(np.where(now.is_found, now.x, x), memory, now.is_found | is_close, now.steps + 1)

    def goes_on(now: _Iterate) -> Value:
        return np.any(~now.is_found & (now.x == now.x)) & (now.steps < stopping.most_steps)

    last = repeat_while(goes_on, advance, _Iterate(x, memory, np.zeros(x.shape, bool), 0))
    return last.x, last.is_found, last.steps


@dataclasses.dataclass(frozen=True)
class Newton(Search):
    """For each element: the secant method, Newton's or Halley's, by the number of derivatives that it uses."""

    derivatives: int

    def search(self, stopping: Stopping, starts: Value, parameters: list[Value]) -> tuple[Value, Value, Value]:
        ones = np.ones(starts.shape[1])

        def tangent(x: Value, _: Value) -> tuple[Value, Value]:
            y, slope = self.residual(x, *parameters), self.slope(x, parameters, ones)
            step = np.where(np.abs(slope) < np.inf, y / slope, np.nan)
            if self.derivatives == 2:
                bend = step * slope_along(lambda x: self.slope(x, parameters, ones), [x], [ones]) / slope / 2
                step = np.where(np.abs(bend) < 1, step / (1 - bend), step)
            return np.where(y == 0, x, x - step), None

        def secant(x: Value, before: tuple[Value, Value]) -> tuple[Value, Value]:
            y = self.residual(x, *parameters)
            return np.where(y == 0, x, x - y * ((x - before[0]) / (y - before[1]))), (x, y)

        if self.derivatives:
            return _iterate(stopping, tangent, starts[0], None, apart=self.is_elementwise)
        first, second = ((x, self.residual(x, *parameters)) for x in starts)
        is_swapped = np.abs(second[1]) < np.abs(first[1])
        x, before = np.where(is_swapped, first[0], second[0]), select(is_swapped, second, first)
        x, is_found, steps = _iterate(stopping, secant, x, before, apart=self.is_elementwise)
        # A secant through a far and huge value gives a short step anywhere. A true root is also near by the tangent.
        distance = np.abs(tangent(x, None)[0] - x)
        return x, is_found & ~(distance > 1e3 * (stopping.tolerance(x) + _EPSILON * np.abs(x))), steps


@dataclasses.dataclass(frozen=True)
class FixedPoint(Search):
    """The residual is f(x) - x. Aitken's extrapolation makes it Steffensen's method."""

    extrapolates: bool

    def search(self, stopping: Stopping, starts: Value, parameters: list[Value]) -> tuple[Value, Value, Value]:
        def step(x: Value, _: Value) -> tuple[Value, Value]:
            first = self.residual(x, *parameters)
            if not self.extrapolates:
                return x + first, None
            second = self.residual(x + first, *parameters)
            return np.where(second == first, x + first + second, x - first * first / (second - first)), None

        return _iterate(stopping, step, starts[0], None, apart=self.is_elementwise)


class _Region(NamedTuple):
    x: Value
    y: Value
    scale: Value
    radius: Value
    is_found: Value
    steps: Value


class Dogleg(Search):
    """Powell's method, with MINPACK's scaling and trust region, and the exact Jacobian at every step."""

    def search(self, stopping: Stopping, starts: Value, parameters: list[Value]) -> tuple[Value, Value, Value]:
        norm = np.linalg.norm

        def advance(now: _Region) -> _Region:
            matrix = self.jacobian(now.x, parameters)
            matrix = np.where(np.abs(matrix) < np.inf, matrix, 0)
            lengths = norm(matrix, axis=0)
            scale = np.maximum(_MEMORY * now.scale, np.where(lengths + now.scale == 0, 1, lengths))
            matrix, size = matrix / scale, norm(scale * now.x)
            radius = np.where(now.steps > 0, now.radius, np.where(size > 0, 100 * size, 100))
            is_regular = np.linalg.slogdet(matrix)[1] > -np.inf
            # A singular matrix is made slightly regular, so that the step also goes where the slopes are zero.
            full = -np.linalg.solve(matrix + np.where(is_regular, 0, 1e-12 * np.pi) * np.eye(len(scale)), now.y)
            step = when(~(norm(full) <= radius), lambda full: _dogleg(matrix, now.y, full, radius), full)
            x = now.x + step / scale
            y, before = self.residual(x, *parameters), np.sum(np.square(now.y))
            ratio = (before - np.sum(np.square(y))) / (before - np.sum(np.square(now.y + matrix @ step)))
            radius = np.where(
                ratio > 0.5, 2 * norm(step), np.where(ratio > 0.1, radius, np.fmin(radius, norm(step)) / 2)
            )
            is_near = is_regular & (norm(full) <= stopping.relative * size + stopping.absolute)
            is_kept = (ratio > 1e-4) | (is_near & np.all(y == y))
            x, y = np.where(is_kept, x, now.x), np.where(is_kept, y, now.y)
            return _Region(x, y, scale, radius, is_near | np.all(y == 0), now.steps + 1)

        def goes_on(now: _Region) -> Value:
            can_move = (now.radius > _EPSILON * norm(now.scale * now.x)) & np.all(now.y == now.y)
            return ~now.is_found & (now.steps < stopping.most_steps) & can_move

        x = starts[0]
        y = self.residual(x, *parameters)
        last = repeat_while(goes_on, advance, _Region(x, y, np.zeros(len(x)), np.inf, np.all(y == 0), 0))
        # A root at 0 gives no size to be relative to, but its residual vanishes beside the first one.
        is_zero = (norm(last.y) <= _EPSILON * norm(y)) & (norm(last.x) <= stopping.relative * norm(x))
        return last.x, last.is_found | is_zero, last.steps


def _dogleg(matrix: Value, y: Value, full: Value, radius: Value) -> Value:
    """Where the path down the gradient, and then to the `full` step, leaves the region."""
    downhill = -(y @ matrix)
    steepness = np.linalg.norm(downhill)
    downhill = np.where(steepness > 0, downhill / steepness, 0)
    length = np.where(steepness > 0, np.minimum(steepness / np.sum(np.square(matrix @ downhill)), radius), 0)
    corner = length * downhill
    onward = (full - corner) / np.linalg.norm(full - corner)
    along = np.sum(corner * onward)
    step = corner + onward * (np.sqrt(along**2 + radius**2 - length**2) - along)
    return np.where(np.all(step == step) & (length < radius), step, corner)
