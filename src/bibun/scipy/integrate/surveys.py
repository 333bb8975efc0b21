"""A first pass over an ODE, without derivatives, which finds its steps' times and its events."""

import dataclasses
from typing import NamedTuple

import numpy as np

from bibun.control.direct import repeat, row, when, with_row
from bibun.ops.dynamic_slices import scratch
from bibun.ops.gathering import gather
from bibun.ops.primitive import ArrayType, Value
from bibun.scipy.integrate.equations import CROWDED, Equations
from bibun.scipy.integrate.stepping import GOING, STOPPED, Step
from bibun.scipy.solving.closures import DOUBLE, Closure
from bibun.scipy.solving.implicit import brent

FEWEST_POINTS = 1000
"""Of a solution whose times are left to the solver."""
_MOST_STEPS = 2**20
_MOST_EVENTS = 2**14
_EPSILON = np.finfo(float).eps


class Events(NamedTuple):
    values: Closure
    """One for each event, of the time, the state and parameters of their own."""
    directions: tuple[float, ...]
    limits: tuple[int, ...]
    """The occurrence at which each ends the solution, or 0."""


class _Crossings(NamedTuple):
    values: Value
    times: Value
    """By occurrence and event, flattened. Infinity marks those that have not happened."""
    counts: Value
    stop: Value


@dataclasses.dataclass(frozen=True)
class Survey(Equations):
    """Operands: those of a `Solution`, whose last time is the end, and then the events' parameters.

    Results: fractions of the whole time, which are evenly spread over the steps, and the number of steps. Then the
    times of the events, by occurrence and event, and how many there are of each.
    """

    events: Events | None
    lists_steps: bool
    """The fractions are those of the steps themselves, and then ones, if there is room for them all."""
    points: int = FEWEST_POINTS

    def run(self, *operands: Value) -> list[Value]:
        controls, times, start, rest = self.taken_apart(operands)
        parameters, others = (rest[: len(self.slope.tape.inputs) - 2], rest[len(self.slope.tape.inputs) - 2 :])
        end, limits = times[-1], self.events.limits if self.events else ()
        most = max(limits) + 1 if limits and all(limits) else _MOST_EVENTS

        def visit(step: Step, notes: tuple[Value, Value, _Crossings]) -> tuple[tuple[Value, Value, _Crossings], Value]:
            starts, count, crossings = notes
            starts, count = with_row(starts, count, step.t), np.minimum(count + step.is_accepted, _MOST_STEPS - 1)
            if self.events is None:
                return (starts, count, crossings), False
            crossings = when(step.is_accepted, lambda x: self._crossed(step, x, others), crossings)
            return (starts, count, crossings), (crossings.stop < np.inf) | np.any(crossings.counts == most)

        values = self.events.values(np.float64(0), start, *others) if self.events else np.zeros(0)
        crossings = _Crossings(values, np.full(most * len(limits), np.inf), np.zeros(len(limits), np.int64), np.inf)
        starts = scratch((end > 0).astype(np.int64), kind=ArrayType((_MOST_STEPS,), DOUBLE), serial=0)
        system = self.system(controls, parameters)
        progress, (starts, count, crossings) = self.integrate(
            system, controls, (start,), end, visit, (starts, 0, crossings)
        )

        stop = np.minimum(crossings.stop, end)
        starts, places = with_row(starts, count, stop), np.linspace(0, 1, self.points) * count
        if self.lists_steps:
            places = np.where(count < self.points, np.minimum(np.arange(self.points), count), places)
        below = np.clip(places.astype(np.int64), 0, np.maximum(count - 1, 0))
        left, right = gather(starts, below), gather(starts, np.minimum(below + 1, count))
        is_within = (stop > 0) & (places < count)
        fractions = np.where(is_within, np.minimum((left + (places - below) * (right - left)) / stop, 1), 1)
        fractions = np.concatenate([[0.0], fractions[1:-1], [1.0]])
        status = np.where(
            progress.status == STOPPED, np.where(crossings.stop < np.inf, GOING, CROWDED), progress.status
        )
        if self.events is None:
            return [*self.checked(status, fractions), count]
        found = crossings.times.reshape(most, len(limits))
        fractions, times = self.checked(status, fractions, found)
        return [fractions, count, times, np.sum(found <= stop, axis=0)]

    def _crossed(self, step: Step, before: _Crossings, others: list[Value]) -> _Crossings:
        events = self.events
        assert events is not None
        directions, width = np.array(events.directions), len(events.limits)

        def values_at(t: Value) -> Value:
            return events.values(t, step.at(t)[0], *others)

        old, new = before.values, values_at(step.end)
        rises, falls = (old <= 0) & (new >= 0), (old >= 0) & (new <= 0)
        happens = (rises & (directions >= 0)) | (falls & (directions <= 0))

        def locate(i: Value, now: _Crossings) -> _Crossings:
            ends, values = np.stack([step.t, step.end]), np.stack([row(old, i), row(new, i)])
            time, _, _ = brent(lambda t: row(values_at(t), i), ends, values, lambda _: 4 * _EPSILON * step.end, 200)
            count = row(now.counts, i)
            stop = np.where(count + 1 == row(np.array(events.limits), i), np.minimum(now.stop, time), now.stop)
            return _Crossings(
                new, with_row(now.times, count * width + i, time), with_row(now.counts, i, count + 1), stop
            )

        return repeat(
            width, lambda i, now: when(row(happens, i), lambda x: locate(i, x), now), before._replace(values=new)
        )
