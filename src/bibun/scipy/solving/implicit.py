"""Roots, whose derivatives come from the implicit function theorem and not from the search for them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.reverse import linearize
from bibun.control import tapes
from bibun.control.direct import repeat_while, select
from bibun.eager.algorithms import Algorithm
from bibun.ops.primitive import Value
from bibun.scipy.solving.closures import Closure
from bibun.scipy.solving.derivatives import for_each, slope_along


@dataclasses.dataclass(frozen=True)
class Root(Algorithm):
    """Operands: some that guide the search, then the residual's parameters. The first result is the root, a vector.

    This class itself takes a root that is already known.
    """

    residual: Closure
    """Of the vector and the parameters."""
    is_elementwise: bool

    def run(self, *operands: Value) -> Sequence[Value]:
        return operands[:1]

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value]) -> tuple[Any, Any]:
        results, moves, parameters = self(*operands), self.parameters(tangents), self.parameters(operands)
        change = slope_along(self.residual, [results[0], *parameters], [None, *moves])
        return results, (self._solved(results[0], parameters, -change), *[None] * (len(results) - 1))

    def vjp(self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> Any:
        parameters, asked = self.parameters(operands), self.parameters(wanted)
        _, pull = linearize(tapes.replayer(self.residual.tape), [results[0], *parameters], [False, *asked])
        found = pull([self._solved(results[0], parameters, -gradients[0], is_transposed=True)])[1:]
        return [None] * (len(operands) - len(found)) + found

    def parameters(self, items: Sequence[Any]) -> list[Any]:
        """Their part of a list with an item for each operand."""
        return list(items[len(items) + 1 - len(self.residual.tape.inputs) :])

    def slope(self, x: Value, parameters: Sequence[Value], direction: Value) -> Value:
        return slope_along(lambda x: self.residual(x, *parameters), [x], [direction])

    def jacobian(self, x: Value, parameters: Sequence[Value]) -> Value:
        return for_each(lambda direction: self.slope(x, parameters, direction), np.eye(len(x))).T

    def _solved(self, x: Value, parameters: Sequence[Value], side: Value, is_transposed: bool = False) -> Value:
        if self.is_elementwise:
            return side / self.slope(x, parameters, np.ones(len(x)))
        matrix = self.jacobian(x, parameters)
        return np.linalg.solve(matrix.T if is_transposed else matrix, side)


class _Point(NamedTuple):
    x: Value
    y: Value


class Bracket(NamedTuple):
    best: _Point
    previous: _Point
    opposite: _Point
    """Its value has the other sign than the best one's."""
    step: Value
    earlier_step: Value
    count: Value


def brent(
    f: Callable[[Value], Value],
    ends: Value,
    values: Value,
    tolerance: Callable[[Value], Value],
    most: Value,
    is_hyperbolic: bool = False,
) -> tuple[Value, Value, Value]:
    """Brent's method, between two ends whose values differ in sign. Gives the root, its success and the steps.

    It extrapolates along a parabola, or along a hyperbola as Bus and Dekker (1975) do.
    """

    def arranged(now: Bracket) -> Bracket:
        span = now.best.x - now.previous.x
        has_crossed = np.sign(now.best.y) * np.sign(now.previous.y) < 0
        now = select(has_crossed, now._replace(opposite=now.previous, step=span, earlier_step=span), now)
        swapped = now._replace(best=now.opposite, previous=now.best, opposite=now.best)
        return select(np.abs(now.opposite.y) < np.abs(now.best.y), swapped, now)

    def is_found(now: Bracket) -> Value:
        return (now.best.y == 0) | (np.abs(now.opposite.x - now.best.x) < tolerance(now.best.x))

    def advance(now: Bracket) -> Bracket:
        best, previous, opposite = now[:3]
        least, half = tolerance(best.x) / 2, (opposite.x - best.x) / 2
        near, far = ((point.y - best.y) / (point.x - best.x) for point in (previous, opposite))
        if is_hyperbolic:
            curved = (opposite.y - previous.y) / (opposite.y * near - previous.y * far)
        else:
            curved = (opposite.y * far - previous.y * near) / (near * far * (opposite.y - previous.y))
        guess = -best.y * np.where(previous.x == opposite.x, 1 / near, curved)
        is_closing = (np.abs(now.earlier_step) > least) & (np.abs(best.y) < np.abs(previous.y))
        is_safe = is_closing & (2 * np.abs(guess) < np.minimum(np.abs(now.earlier_step), 3 * np.abs(half) - least))
        step = np.where(is_safe, guess, half)
        x = best.x + np.where(np.abs(step) > least, step, np.where(half > 0, least, -least))
        return arranged(
            Bracket(_Point(x, f(x)), best, opposite, step, np.where(is_safe, now.step, half), now.count + 1)
        )

    first, second = _Point(ends[0], values[0]), _Point(ends[1], values[1])
    start = arranged(Bracket(second, first, first, 0.0, 0.0, 0))
    last = repeat_while(lambda now: ~is_found(now) & (now.count < most) & (now.best.y == now.best.y), advance, start)
    return last.best.x, is_found(last) & (last.best.y == last.best.y), last.count
