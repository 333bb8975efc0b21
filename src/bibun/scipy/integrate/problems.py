"""From users' functions and times to the solvers' operands, and back. `compile` runs all of this natively."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.batched import Batched
from bibun.capture.origins import native
from bibun.control import tapes
from bibun.dialect.scalars import is_raising
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.primitive import Value, Wrapper, snapshot
from bibun.ops.recording import running_trace
from bibun.ops.registry import Unsupported
from bibun.ops.views import as_scalar
from bibun.scipy.integrate.equations import MOST_EVALUATIONS, MOST_IN_A_TRIAL, Controls
from bibun.scipy.integrate.paths import Path
from bibun.scipy.integrate.solutions import Solution
from bibun.scipy.integrate.stepping import GOING, Method
from bibun.scipy.integrate.surveys import FEWEST_POINTS, Events, Survey
from bibun.scipy.integrate.tableaus import ROSENBROCK
from bibun.scipy.solving.closures import Closure, close, doubles, is_plain
from bibun.scipy.solving.derivatives import for_each, may_jump
from bibun.scipy.solving.implicit import Root
from bibun.scipy.solving.results import Result, message, number
from bibun.tape.tracing import cutting_observer

_LEAST_RTOL = 100 * np.finfo(float).eps
_FEWEST_FORCED_STEPS = 100
"""Over the span, if the function reads the time. A state at rest would otherwise stride over a pulse."""


class Request(NamedTuple):
    """What `solve_ivp` and `odeint` have in common."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    start: Any
    method: Method
    rtol: Any
    atol: Any
    first_step: Any
    longest_step: Any
    is_time_first: bool = True
    takes_columns: bool = False
    margin: float = 1.0
    """On the tolerances, where SciPy's method of that name is more accurate than they ask."""
    most_steps: Any = 0
    """For `odeint`: on average, from one of its times to the next. 0 leaves it to the solver."""

    @property
    def takes_scipys_steps(self) -> bool:
        return (self.method, self.margin) == ("explicit", 1)


class Problem(NamedTuple):
    """The solvers' time is the user's, less `origin`, times `sign`."""

    solution: Solution
    controls: Controls
    start: Value
    sign: Value
    origin: Value
    constants: tuple[Value, ...]
    takes_scipys_steps: bool = False

    def solve(self, times: Value) -> tuple[Value, ...]:
        return self.solution(*self.controls, times, self.start, self.sign, self.origin, *self.constants)

    def states(self, times: Value) -> Value:
        """At times in any order."""
        if len(times) < 2:
            return self.solve(times)[0] if len(times) else np.zeros((0, len(self.start)))
        order = np.argsort(stop_gradient(times), kind="stable")
        return np.take(self.solve(np.take(times, order))[0], np.argsort(order, kind="stable"), axis=0)

    def elapsed(self, t: Value) -> Value:
        return self.sign * (t - self.origin)


class DenseOutput:
    """The solution as a function of time. Each call solves the equations once, for all the times that it is given."""

    def __init__(self, problem: Problem, t_min: Value, t_max: Value) -> None:
        self._problem, self.t_min, self.t_max = problem, t_min, t_max

    def __call__(self, t: Any) -> Any:
        if type(t) is Path:
            return Path(_evaluate(self._problem, t.array), t.axis, t.solve)
        return _evaluate(self._problem, t)


@native
def _evaluate(problem: Problem, t: Any) -> Value:
    times = problem.elapsed(doubles(t))
    if times.ndim > 1:
        raise ValueError(f"the solution takes a time or a vector of them, but got shape {times.shape}.")
    require(~(times < 0), "the ODE's solution is asked for before its start.")
    states = problem.states(times.reshape(-1))
    return states.T if times.ndim else states[0]


@native
def solve_at(request: Request, t: Any) -> Any:
    """`odeint`."""
    t = doubles(t)
    if t.ndim != 1 or not len(t):
        raise ValueError(f"t must be a vector of times, but has shape {t.shape}.")
    request = request._replace(most_steps=request.most_steps * max(len(t) - 1, 1))
    problem = _posed("odeint", request, t[0], t[-1])
    if is_plain([t, problem.start, *problem.controls, *problem.constants]):
        return NotImplemented
    times = problem.elapsed(t)
    require(~(times[1:] < times[:-1]), "the values in t must ascend or descend; repeated ones are allowed.")
    return problem.solve(times)[0]


@native
def solve_over(request: Request, span: Any, t_eval: Any, is_dense: bool, events: Sequence[tuple] | None) -> Any:
    """`solve_ivp`'s result, and how many of its times are SciPy's steps, if it gives those. The rest are padding.

    Each event is its function, its direction, and the occurrence that is terminal or 0.
    """
    first, last = (doubles(t).reshape(()) for t in span)
    problem = _posed("solve_ivp", request, first, last)
    crossings, others = _posed_events(problem, events, request.args) if events else (None, [])
    t = None if t_eval is None else doubles(t_eval)
    if is_plain([t, last, problem.start, problem.origin, *problem.controls, *problem.constants, *others]):
        return NotImplemented, None
    stop, has_stopped, t_events, y_events = problem.elapsed(last), np.False_, None, None
    if t is not None:
        times = _checked_times(problem, t, stop)
    length = None
    if t is None or crossings:
        operands = *problem.controls, stop[None], problem.start, problem.sign, problem.origin, *problem.constants
        operands = tuple(map(stop_gradient, (*operands, *others)))
        lists_steps = t is None and problem.takes_scipys_steps and _may_set_a_length(operands)
        survey = Survey(problem.solution.slope, request.method, crossings, lists_steps, raises=is_raising())
        fractions, steps, *found = survey(*operands)  # With events, `found` is their times and their counts.
        if t is None and (points := _points_for(steps)) > survey.points:
            fractions = dataclasses.replace(survey, points=points)(*operands)[0]
        if lists_steps:
            length = np.clip(steps + 1, 2, len(fractions))
    if crossings:
        roots, t_events, y_events = _located(problem, crossings, others, *found)
        for at, limit in enumerate(crossings.limits):
            if 0 < limit == len(roots[at]):
                is_reached = found[1][at] == limit
                stop, has_stopped = np.where(is_reached, roots[at][-1], stop), has_stopped | is_reached
        last = np.where(has_stopped, problem.origin + problem.sign * stop, last)
    if t is None:
        times = fractions * stop
        t = np.where(fractions == 1, last, problem.origin + problem.sign * times)
        states, status, evaluations = problem.solve(times)
    elif crossings and any(crossings.limits):
        t, (states, status, evaluations) = _until(problem, t, times, stop)
    else:
        states, status, evaluations = problem.solve(times)
    is_good = status == GOING
    result = Result(
        t=snapshot(t),
        y=states.T,
        sol=DenseOutput(problem, np.minimum(first, last), np.maximum(first, last)) if is_dense else None,
        t_events=t_events if crossings or events is None else [],
        y_events=y_events if crossings or events is None else [],
        nfev=number(stop_gradient(evaluations)),
        status=number(np.where(is_good, has_stopped.astype(np.int64), -1)),
        success=number(is_good),
        message=message(is_good, "The solver has reached the end, or a terminal event.", "The solver has failed."),
    )
    return result, length


def _posed(name: str, request: Request, first: Value, last: Value) -> Problem:
    start = doubles(request.start)
    if start.ndim != 1 or not len(start):
        raise ValueError(f"y0 must be a vector, but has shape {start.shape}.")

    def call(t: Value, y: Value, function: Callable[..., Any], *args: Any) -> Value:
        state = y[:, None] if request.takes_columns else y
        arguments = (as_scalar(t), state) if request.is_time_first else (state, as_scalar(t))
        slope = doubles(call_user(function, *arguments, *args))
        if math.prod(slope.shape) not in (1, len(start)):
            raise ValueError(f"{name}'s function returns shape {slope.shape}, but y0 has {len(start)} elements.")
        return np.broadcast_to(slope.reshape(-1), start.shape)

    function, constants = close(f"{name}'s function", call, [first, start], (request.function, *request.args))
    sign = np.where(last < first, -1.0, 1.0)
    slope = Closure.of(
        lambda t, y, sign, origin, *rest: sign * function(origin + sign * t, y, *rest),
        [first, start, sign, first, *constants],
    )
    solution = Solution(slope, request.method, raises=is_raising())
    controls = _controls(request, len(start))
    if is_forced := _may_hide_a_pulse(function, request):
        longest = stop_gradient(np.abs(last - first)) / _FEWEST_FORCED_STEPS
        controls = controls._replace(longest_step=np.minimum(controls.longest_step, longest))
    return Problem(
        solution, controls, start, sign, first, tuple(constants), request.takes_scipys_steps and not is_forced
    )


def _may_hide_a_pulse(function: Closure, request: Request) -> bool:
    """RK45 takes SciPy's steps, and so sees what SciPy sees. It keeps them unless the function jumps in time."""
    if request.takes_scipys_steps:
        return may_jump(function.tape, [at == 0 for at in range(len(function.tape.inputs))])
    return 0 in tapes.inputs_read(function.tape, [0])


def _points_for(steps: Value) -> int:
    """More than the steps, if Python can have their number here. Few sizes occur, since each needs its own code."""
    quadruplings = np.ceil(np.log2(np.maximum((steps + 1) / FEWEST_POINTS, 1)) / 2).astype(np.int64)
    return FEWEST_POINTS * 4 ** (_known(quadruplings[None]) or [0])[0]


def _controls(request: Request, size: int) -> Controls:
    rtol, atol, first, longest = (
        stop_gradient(doubles(x)) for x in (request.rtol, request.atol, request.first_step, request.longest_step)
    )
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value.shape not in ((), (size,)):
            raise ValueError(f"{name} has shape {value.shape}; give a number, or one for each of the {size} states.")
        require(value >= 0, f"{name} must not be negative.")
    require((first >= 0) & (longest > 0), "the first and the longest step must be positive.")
    given = stop_gradient(doubles(request.most_steps)) * len(ROSENBROCK.c)
    default = MOST_EVALUATIONS if is_raising() else MOST_IN_A_TRIAL
    most = np.where(given > 0, np.minimum(given, 2.0**62), default).astype(np.int64)
    return Controls(np.maximum(rtol * request.margin, _LEAST_RTOL), atol * request.margin, first, longest, most)


def _checked_times(problem: Problem, t: Value, end: Value) -> Value:
    if t.ndim != 1 or not len(t):
        raise ValueError(f"t_eval must be a vector of times, but has shape {t.shape}.")
    times = problem.elapsed(t)
    require(~((times < 0) | (times > end)), "the values in t_eval are not all within t_span.")
    require(~(times[1:] < times[:-1]), "the values in t_eval are not sorted in the direction of t_span.")
    return times


def _posed_events(problem: Problem, events: Sequence[tuple], args: tuple[Any, ...]) -> tuple[Events, list[Value]]:
    functions, directions, limits = zip(*events, strict=True)

    def call(t: Value, y: Value, *given: Any) -> Value:
        functions, args = given[: len(events)], given[len(events) :]
        return np.stack([doubles(call_user(each, as_scalar(t), y.copy(), *args)).reshape(()) for each in functions])

    function, constants = close("solve_ivp's event", call, [problem.origin, problem.start], (*functions, *args))
    others = [problem.sign, problem.origin, *constants]
    values = Closure.of(
        lambda t, y, sign, origin, *rest: function(origin + sign * t, y, *rest),
        [problem.origin, problem.start, *others],
    )
    return Events(values, tuple(map(float, directions)), limits), others


def _may_set_a_length(values: Sequence[Value]) -> bool:
    """Whether Python can have them, by a cut if they are traced."""
    is_plain_here = running_trace() is None or cutting_observer() is not None
    return is_plain_here and not any(isinstance(x, Batched) for x in values)


def _known(counts: Value) -> list[int] | None:
    """Their values, if Python can have them here."""
    if isinstance(counts, Wrapper) and cutting_observer([counts]) is None:
        return None
    return [int(count) for count in counts]


def _located(problem: Problem, events: Events, others: list[Value], found: Value, counts: Value) -> tuple[list, ...]:
    """For each event: its elapsed times, its times and its states, with their derivatives."""
    known = _known(counts)
    lengths = known or list(events.limits)
    if known is None and not all(lengths):
        raise Unsupported(
            "how often an event of solve_ivp happens is not known under vmap or in a compiled loop. "
            "Make it terminal, at its first occurrence or a later one."
        )
    owners = np.repeat(np.arange(len(lengths)), lengths)
    occurrences = np.concatenate([np.arange(length) for length in lengths])
    times = states = None
    if len(owners):
        has_happened = occurrences < np.take(counts, owners)
        guess = np.where(has_happened, found[occurrences, owners], 0)
        split = len(problem.constants)

        def residual(times: Value, has_happened: Value, start: Value, *rest: Value) -> Value:
            controls, (sign, origin, *rest) = Controls(*rest[:5]), rest[5:]  # type: ignore[assignment]
            states = Problem(problem.solution, controls, start, sign, origin, rest[:split]).states(times)
            values = for_each(lambda t, y: events.values(t, y, *rest[split:]), times, states)
            return np.where(has_happened, values[np.arange(len(owners)), owners], times)

        given = (
            has_happened,
            problem.start,
            *problem.controls,
            problem.sign,
            problem.origin,
            *problem.constants,
            *others,
        )
        (times,) = Root(Closure.of(residual, [guess, *given]), True, raises=False)(guess, *given)
        states = np.where(has_happened[:, None], problem.states(times), np.nan)
        times = np.where(has_happened, times, np.nan)
    ends = np.cumsum(lengths).tolist()
    parts = [slice(end - length, end) if length else None for end, length in zip(ends, lengths, strict=True)]
    roots = [times[part] if part else np.zeros(0) for part in parts]  # type: ignore[index]
    t_events = [problem.origin + problem.sign * each if len(each) else each for each in roots]
    return roots, t_events, [states[part] if part else np.zeros(0) for part in parts]  # type: ignore[index]


def _until(problem: Problem, t: Value, times: Value, stop: Value) -> tuple[Value, tuple[Value, ...]]:
    """The times up to a terminal event, and the solution there. If their number cannot be known, the rest get NaN."""
    is_within = ~(times > stop)
    states, *rest = problem.solve(np.where(is_within, times, stop_gradient(stop)))
    if (known := _known(np.sum(is_within)[None])) is None:
        return t, (np.where(is_within[:, None], states, np.nan), *rest)
    return t[: known[0]], (states[: known[0]], *rest)
