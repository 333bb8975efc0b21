"""An initial value problem in the one form that the solvers take: from time 0, forwards."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.control.direct import repeat_while, row, with_row
from bibun.eager.algorithms import Algorithm
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.scipy.integrate.factors import BandedFactors, DenseFactors
from bibun.scipy.integrate.stepping import (
    EXHAUSTED,
    GOING,
    STALLED,
    Method,
    Notes,
    Progress,
    State,
    Step,
    System,
    first_step,
    march,
)
from bibun.scipy.solving.closures import Closure
from bibun.scipy.solving.sparsity import band_of

UNSETTLED, CROWDED = 4, 5
FAILURES = {
    STALLED: "the ODE's steps have become too short to go on. The solution or its derivative may grow without bound "
    "there, the function may give NaN, or the span may be infinite with no terminal event to end it.",
    EXHAUSTED: 'the ODE takes too many steps. If it is stiff, use method="LSODA"; if mxstep is set, raise it.',
    UNSETTLED: "the derivative of the ODE's solution does not settle as the tolerance is tightened, so it cannot be "
    "trusted. The system may be chaotic over this time, or rtol too small; shorten the one or raise the other.",
    CROWDED: "the ODE has more steps or events than can be stored; solve it over several shorter times.",
}

MOST_EVALUATIONS, MOST_IN_A_TRIAL = 10**9, 10**7
"""A trial is a solve whose failure is no error, as in a fit or a sampler."""


class Controls(NamedTuple):
    """The first operands of every algorithm here. None has a derivative."""

    rtol: Value
    atol: Value
    first_step: Value
    """0 leaves it to the solver."""
    longest_step: Value
    most_evaluations: Value

    def tightened(self, factor: Value) -> "Controls":
        """For a derivative's own solves, which take more steps than the user has allowed for."""
        most = np.maximum(self.most_evaluations, MOST_IN_A_TRIAL)
        return self._replace(rtol=self.rtol * factor, atol=self.atol * factor, most_evaluations=most)

    def typical(self, sizes: Value) -> Value:
        """The states' sizes, but more for one that is only rounding noise and so can have no relative accuracy."""
        return np.maximum(sizes, np.minimum(self.atol / self.rtol, 0.1 * np.max(sizes))) + self.atol

    def scale(self, before: Value, after: Value) -> Value:
        return self.atol + self.rtol * np.maximum(np.abs(before), np.abs(after)) + 1e-100


FIRST = len(Controls._fields)
"""The position of the times among the operands. The start follows, and then the parameters."""


@dataclasses.dataclass(frozen=True)
class Equations(Algorithm):
    slope: Closure
    """Of the time, the state and the parameters. The first of those multiplies the time, and so the slope."""
    method: Method

    @staticmethod
    def taken_apart(operands: Sequence[Value]) -> tuple[Controls, Value, Value, list[Value]]:
        return Controls(*operands[:FIRST]), operands[FIRST], operands[FIRST + 1], list(operands[FIRST + 2 :])

    def factors(self) -> DenseFactors:
        band = None if self.method == "explicit" else band_of(self.slope, 1)
        size = 0 if self.method == "explicit" else self.slope.tape.input_types[1].size
        return DenseFactors(size) if band is None else BandedFactors(band)

    def system(self, controls: Controls, parameters: Sequence[Value]) -> System:
        def error(errors: State, before: State, after: State) -> Value:
            return np.mean(np.square(errors[0] / controls.scale(before[0], after[0])))

        return System(lambda t, state: (self.slope(t, state[0], *parameters),), error, self.method, self.factors())

    def integrate(
        self,
        system: System,
        controls: Controls,
        start: State,
        end: Value,
        visit: Callable[[Step, Notes], tuple[Notes, Value]],
        notes: Notes,
    ) -> tuple[Progress, Notes]:
        scale = controls.scale(start[0], start[0])
        h = first_step(lambda t, y: system.slope(t, (y, *start[1:]))[0], start[0], scale, end)
        h = np.where(controls.first_step > 0, controls.first_step, h)
        status = np.where(np.isnan(end), STALLED, GOING)
        progress = Progress(0.0, start, h, is_stiff=False, status=status)
        return march(system, progress, end, (controls.longest_step, controls.most_evaluations), visit, notes)

    def sample(self, system: System, controls: Controls, start: State, times: Value) -> tuple[State, Progress]:
        """The states at times that ascend."""
        count = len(times)

        def visit(step: Step, notes: tuple[Value, State]) -> tuple[Any, Value]:
            def is_within(notes: tuple[Value, State]) -> Value:
                return step.is_accepted & (notes[0] < count) & (row(times, np.minimum(notes[0], count - 1)) <= step.end)

            def note(notes: tuple[Value, State]) -> tuple[Value, State]:
                at, found = notes
                return at + 1, tuple(with_row(x, at, y) for x, y in zip(found, step.at(row(times, at)), strict=True))

            return repeat_while(is_within, note, notes), False

        blank = tuple(np.broadcast_to(y, (count, *y.shape)) for y in start)
        progress, (_, found) = self.integrate(system, controls, start, times[-1], visit, (0, blank))
        return found, progress

    def checked(self, status: Value, *results: Value) -> list[Value]:
        """The results, or the error or NaN of a failure."""
        if not self.raises:
            return [np.where(status == GOING, x, np.nan) for x in results]
        for failure, message in FAILURES.items():
            require(status != failure, message, RuntimeError)
        return list(results)
