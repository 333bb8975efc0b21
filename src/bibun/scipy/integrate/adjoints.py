"""The gradient of an ODE's solution in many parameters, by the adjoint equations.

A forward pass stores the polynomial of each step. The backward pass takes steps of its own within each of those, and
stops at the times that have a gradient. Its time is the negative of the forward one.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from bibun.autodiff.reverse import linearize
from bibun.control import tapes
from bibun.control.direct import repeat_while, row, with_row
from bibun.ops.dynamic_slices import scratch
from bibun.ops.primitive import ArrayType, Value
from bibun.scipy.integrate.equations import CROWDED, FIRST, Controls, Equations
from bibun.scipy.integrate.stepping import GOING, STOPPED, Progress, State, Step, System, march, polynomial
from bibun.scipy.solving.closures import DOUBLE
from bibun.scipy.solving.derivatives import joined

_MOST_STORED = 2**25
"""Numbers. They take memory only as they are written."""


class _Forward(NamedTuple):
    steps: Value
    """For each: its start, then the state there, then the four coefficients."""
    count: Value
    sizes: Value
    """The largest value of each state."""


class _Backward(NamedTuple):
    progress: Progress
    step: Value
    step_end: Value
    waiting: Value
    """How many of the times have not been passed."""
    peaks: State


def integrate_backwards(
    equations: Equations, controls: Controls, wanted: Sequence[bool], operands: Sequence[Value], seeds: Value
) -> tuple[Value, Value, Value, Value]:
    """The wanted gradients as one vector; the status; each state's last value and largest size; and the largest
    size that each gradient had on the way.
    """
    _, times, start, parameters = equations.taken_apart(operands)
    flags = wanted[FIRST + 2 :]
    end, forward = _forwards(equations, controls, start, times[-1], parameters)
    moving = list(compress(parameters, flags))
    rtol = np.min(controls.rtol)
    units = forward.sizes + controls.atol / rtol + 1e-150
    # What the result changes by for a change of a tenth of a percent, in the state that matters most.
    floor = 1e-3 * np.max(np.abs(seeds) * units) + 1e-150

    def error(errors: State, before: State, after: State) -> Value:
        worst = np.mean(np.square(errors[0] / (floor / units + np.maximum(np.abs(before[0]), np.abs(after[0])))))
        for change, total, x in zip(errors[1:], after[1:], moving, strict=True):
            unit = np.maximum(np.abs(x), 1)
            worst = np.maximum(worst, np.square(np.max(np.abs(change) * unit) / (np.max(np.abs(total) * unit) + floor)))
        return worst / rtol**2

    def take_seeds(t: Value, adjoint: Value, waiting: Value) -> tuple[Value, Value]:
        """Add those that are due. Those that are zero are due at any time, and need no stop."""

        def is_due(carry: tuple[Value, Value]) -> Value:
            at = np.maximum(carry[1] - 1, 0)
            return (carry[1] > 0) & ((row(times, at) >= t) | np.all(row(seeds, at) == 0))

        return repeat_while(is_due, lambda x: (x[0] + row(seeds, x[1] - 1), x[1] - 1), (adjoint, waiting))

    def go_back(now: _Backward) -> _Backward:
        adjoint, waiting = take_seeds(-now.progress.t, now.progress.state[0], now.waiting)
        stored = row(forward.steps, now.step)
        begin, coefficients = stored[0], stored[1:].reshape(5, -1)

        def slope(back: Value, state: State) -> State:
            y = coefficients[0] + polynomial(coefficients[1:], (-back - begin) / (now.step_end - begin))
            arguments, asked = [-back, y, *parameters], [False, True, *flags]
            _, pull = linearize(tapes.replayer(equations.slope.tape), arguments, asked)
            return tuple(x.astype(DOUBLE) for x in tapes.dense(asked, pull([state[0]]), arguments))

        stop = np.maximum(begin, np.where(waiting > 0, row(times, np.maximum(waiting - 1, 0)), 0))
        system = System(slope, error, equations.method, equations.factors(), are_tangents=False)
        progress = now.progress._replace(state=(adjoint, *now.progress.state[1:]))
        limits = controls.longest_step, controls.most_evaluations
        progress, _ = march(system, progress, -stop, limits, lambda *_: (None, False), None)
        peaks = tuple(np.maximum(peak, np.abs(x)) for peak, x in zip(now.peaks, progress.state, strict=True))
        is_left = stop == begin
        return _Backward(progress, now.step - is_left, np.where(is_left, begin, now.step_end), waiting, peaks)

    state = tuple(np.zeros(x.shape) for x in (start, *moving))
    status = np.where(end.status == STOPPED, CROWDED, end.status)
    first = _Backward(
        Progress(-end.t, state, end.h, end.is_stiff, status=status), forward.count - 1, end.t, len(times), state
    )
    last = repeat_while(lambda now: (now.step >= 0) & (now.progress.status == GOING), go_back, first)
    adjoint, _ = take_seeds(0.0, last.progress.state[0], last.waiting)
    kept = [wanted[FIRST + 1], *[True] * len(moving)]
    gradient, peaks = (joined(list(compress(x, kept))) for x in ((adjoint, *last.progress.state[1:]), last.peaks))
    return gradient, last.progress.status, np.stack([end.state[0], forward.sizes]), peaks


def _forwards(
    equations: Equations, controls: Controls, start: Value, end: Value, parameters: Sequence[Value]
) -> tuple[Progress, _Forward]:
    width = 5 * len(start) + 1
    capacity = max(_MOST_STORED // width, 1000)

    def store(step: Step, notes: _Forward) -> tuple[_Forward, Value]:
        """A rejected step is overwritten by the next."""
        steps = with_row(notes.steps, notes.count, joined([step.t, step.start[0], step.dense @ step.stages[0]]))
        count = notes.count + step.is_accepted
        return _Forward(steps, count, np.maximum(notes.sizes, np.abs(step.start[0]))), count == capacity

    steps = scratch((end > 0).astype(np.int64), kind=ArrayType((capacity, width), DOUBLE), serial=0)
    system = equations.system(controls, parameters)
    progress, notes = equations.integrate(system, controls, (start,), end, store, _Forward(steps, 0, np.abs(start)))
    return progress, notes._replace(sizes=np.maximum(notes.sizes, np.abs(progress.state[0])))
