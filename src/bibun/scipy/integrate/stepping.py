"""Adaptive steps of an explicit method, of a stiff one, or of whichever suits the equations at the time.

A state is a tuple of arrays. The first is a vector whose slope depends on no other. The rest, such as its
sensitivities, follow it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from bibun.autodiff.dual import push_forward
from bibun.control import tapes
from bibun.control.direct import repeat, repeat_while, row, select, when, with_row
from bibun.ops.primitive import Value, type_of
from bibun.ops.windows import filled
from bibun.scipy.integrate.factors import DenseFactors, finite
from bibun.scipy.integrate.tableaus import COUPLING, DRIFT, EXPLICIT, GAMMA, ROSENBROCK, Tableau
from bibun.tape.tracing import record

Method = Literal["explicit", "stiff", "switching"]
State = tuple[Value, ...]
Notes = TypeVar("Notes")

GOING, STALLED, EXHAUSTED, STOPPED = range(4)
_RESOLUTION = 10 * np.finfo(float).eps
_SWITCH_AFTER = 3
_MOST_WRITTEN = 5000


class System(NamedTuple):
    slope: Callable[[Value, State], State]
    error: Callable[[State, State, State], Value]
    """The square of an error's size in tolerances, given the error and the states before and after."""
    method: Method
    factors: DenseFactors
    are_tangents: bool = True
    """The followers are rows with the leader's Jacobian. Otherwise they are integrals, on which no slope depends."""


class Progress(NamedTuple):
    t: Value
    state: State
    h: Value
    """The length of the next step."""
    is_stiff: Value
    evidence: Value = 0
    """For the other method."""
    was_rejected: Value = False
    last_ideal: Value = 0.0
    """The length that would have suited the last step, if that was a stiff one."""
    evaluations: Value = 0
    status: Value = GOING


class Step(NamedTuple):
    t: Value
    h: Value
    end: Value
    start: State
    stages: State
    dense: Value
    is_accepted: Value

    def at(self, t: Value) -> State:
        weights = polynomial(self.dense, (t - self.t) / self.h)
        return tuple(y + _combined(weights, k) for y, k in zip(self.start, self.stages, strict=True))


def polynomial(coefficients: Value, x: Value) -> Value:
    """With the powers from 1 to 4."""
    return x * (coefficients[0] + x * (coefficients[1] + x * (coefficients[2] + x * coefficients[3])))


def first_step(slope: Callable[[Value, Value], Value], y: Value, scale: Value, end: Value) -> Value:
    """As in Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I, section II.4."""

    def size(x: Value) -> Value:
        return np.sqrt(np.mean(np.square(x / scale)))

    start = slope(np.float64(0), y)
    trial = np.minimum(np.where((size(y) < 1e-5) | (size(start) < 1e-5), 1e-6, 0.01 * size(y) / size(start)), end)
    change = np.fmax(size(start), size(slope(trial, y + trial * start) - start) / trial)
    found = np.fmin(100 * trial, np.where(change <= 1e-15, np.maximum(1e-6, trial * 1e-3), (0.01 / change) ** 0.2))
    return np.where(found > 0, found, 1e-6 * end)


def march(
    system: System,
    progress: Progress,
    end: Value,
    limits: tuple[Value, Value],
    visit: Callable[[Step, Notes], tuple[Notes, Value]],
    notes: Notes,
) -> tuple[Progress, Notes]:
    """Step to `end`, within the longest step and the most evaluations. `visit` sees each attempt, and may stop it."""

    def advance(carry: tuple[Progress, Notes]) -> tuple[Progress, Notes]:
        later, step = _attempt(system, carry[0], end, *limits)
        notes, stops = visit(step, carry[1])
        return later._replace(status=np.where(stops, STOPPED, later.status)), notes

    return repeat_while(lambda carry: (carry[0].t < end) & (carry[0].status == GOING), advance, (progress, notes))


def _attempt(system: System, now: Progress, end: Value, longest: Value, most: Value) -> tuple[Progress, Step]:
    t, state = now.t, now.state
    is_stiff = now.is_stiff if system.method == "switching" else system.method == "stiff"
    planned = np.minimum(now.h, longest)
    is_last = t + planned >= end
    reached = np.where(is_last, end, t + planned)
    h = reached - t

    stages, stiffness = _stages(system, t, state, h, is_stiff)
    tableau = _tableau(system.method, is_stiff)
    later = tuple(y + _combined(tableau.b, k) for y, k in zip(state, stages, strict=True))
    error = system.error(tuple(_combined(tableau.error, k) for k in stages), state, later)
    if system.method != "explicit":
        error = np.maximum(error, system.error(tuple(k[-1] for k in stages), state, later))
    is_accepted = (error < 1) & (np.sum(np.abs(later[0])) < np.inf)

    ideal = h * 0.9 * np.exp(-0.1 * np.log(error))
    # Where the steps have been shrinking they go on so (Gustafsson, 1994), which spares a rejection at every other one.
    trend = np.where(is_stiff & is_accepted & (now.last_ideal > ideal), ideal / now.last_ideal, 1)
    grown = np.minimum(ideal * trend, h * np.where(now.was_rejected, 1, 10))
    following = np.where(is_accepted | (error >= 1), np.maximum(grown, 0.2 * h), 0.2 * h)
    following = np.where(is_accepted & is_last, np.maximum(following, planned), following)
    status = np.where(now.evaluations >= most, EXHAUSTED, GOING)
    status = np.where(is_accepted | (following > _RESOLUTION * np.abs(t) + 1e-290), status, STALLED)
    status = np.where(reached < np.inf, status, STALLED)
    progress = now._replace(
        t=np.where(is_accepted, reached, t),
        state=select(is_accepted, later, state),
        h=np.maximum(following, _RESOLUTION * np.abs(reached)),
        was_rejected=~is_accepted,
        last_ideal=np.where(is_accepted, np.where(is_stiff, np.minimum(ideal, 1.5 * h), 0), now.last_ideal),
        evaluations=now.evaluations + _stage_count(is_stiff),
        status=status,
    )
    if system.method == "switching":
        progress = _switched(system, progress, stages, stiffness)
    return progress, Step(t, h, reached, state, stages, tableau.dense, is_accepted)


def _tableau(method: Method, is_stiff: Value) -> Tableau:
    if method != "switching":
        return ROSENBROCK if is_stiff else EXPLICIT
    pairs = zip(EXPLICIT.padded(len(DRIFT)), ROSENBROCK, strict=True)
    return Tableau(*(row(np.stack(pair), is_stiff.astype(np.int64)) for pair in pairs))


def _stages(system: System, t: Value, state: State, h: Value, is_stiff: Value) -> tuple[State, Value]:
    """Each part's stages, stacked. Also a bound on h |J|, if the step is stiff.

    Light equations get their stages written out, which keeps all in registers. Others get one loop for both methods,
    so that the code holds the user's function once.
    """
    tableau, inverse = _tableau(system.method, is_stiff), 1 / h

    def linearized(_: Any) -> tuple[Any, Value, State]:
        factors, size = system.factors.factor(lambda y: system.slope(t, (y, *state[1:]))[0], state[0], inverse / GAMMA)
        _, drifts = push_forward(lambda t: system.slope(t, state), [t], [h])
        return factors, size * h, tuple(drifts)

    def solved(slopes: State, stages: Sequence[Any], i: Value, factors: Any, drifts: State) -> State:
        parts = zip(slopes, stages, drifts, strict=True)
        lead, *rest = (
            f + (_combined(row(COUPLING, i), k) * inverse + (0 if drift is None else row(DRIFT, i) * finite(drift)))
            for f, k, drift in parts
        )
        lead = system.factors.solve(factors, lead)
        _, pulls = push_forward(lambda y: system.slope(t, (y, *state[1:]))[1:], [state[0]], [lead])
        rest = [x if pull is None else x + finite(pull) for x, pull in zip(rest, pulls, strict=True)]
        return lead, *(system.factors.solve(factors, x) if system.are_tangents else x * (GAMMA * h) for x in rest)

    def slopes_at(tableau: Tableau, stages: Sequence[Any], i: Value) -> State:
        point = tuple(_combined(row(tableau.a, i), k, y) for y, k in zip(state, stages, strict=True))
        return system.slope(t + row(tableau.c, i) * h, point)

    def written_out(own: Tableau) -> tuple[State, Value]:
        stages: list[list[Value]] = [[] for _ in state]
        factors, stiffness, drifts = linearized(None) if own is ROSENBROCK else (None, 0.0, ())
        for i in range(len(own.c)):
            slopes = slopes_at(own, stages, i)
            new = solved(slopes, stages, i, factors, drifts) if own is ROSENBROCK else [f * h for f in slopes]
            stages = [[*k, x] for k, x in zip(stages, new, strict=True)]
        return tuple(np.stack(k + [0 * k[0]] * (len(tableau.c) - len(k))) for k in stages), stiffness

    empty = tuple(np.zeros((len(tableau.c), *y.shape)) for y in state)
    if _is_light(system, state):
        found = when(is_stiff, lambda _: written_out(ROSENBROCK), (empty, 0.0))
        return when(np.logical_not(is_stiff), lambda _: written_out(EXPLICIT), found)

    def densely(_: Any) -> tuple[Any, Value, State]:
        factors, stiffness, drifts = linearized(None)
        return factors, stiffness, tuple(filled(drifts, state))

    factors, stiffness, drifts = when(is_stiff, densely, (system.factors.blank(), 0.0, tuple(k[0] for k in empty)))

    def stage(i: Value, stages: State) -> State:
        slopes = when(is_stiff, lambda x: solved(x, stages, i, factors, drifts), slopes_at(tableau, stages, i))
        scale = np.where(is_stiff, 1, h)
        return tuple(with_row(k, i, f * scale) for k, f in zip(stages, slopes, strict=True))

    return repeat(_stage_count(is_stiff), stage, empty), stiffness


def _is_light(system: System, state: State) -> bool:
    """Whether the written stages are few enough operations to compile quickly, and into one function."""
    tape, _ = record(lambda t, *state: system.slope(t, state), [type_of(x) for x in (np.float64(0), *state)])
    nodes = [node for node in tapes.tidied(tape).nodes if not node.primitive.views and node.operands]
    if any(node.primitive.multiple for node in nodes):
        return False
    size, slope = sum(x.size for x in state), sum(node.type.size for node in nodes)
    explicit, stiff = 7 * (slope + 7 * size), 9 * (2 * slope + (18 + 2 * len(state[0])) * size)
    return explicit * (system.method != "stiff") + stiff * (system.method != "explicit") <= _MOST_WRITTEN


def _stage_count(is_stiff: Value) -> Value:
    return np.where(is_stiff, len(ROSENBROCK.c), len(EXPLICIT.c))


def _switched(system: System, now: Progress, stages: State, stiffness: Value) -> Progress:
    """The explicit method's last two stages are at one time, so their difference shows h |J| along the error."""
    apart = np.pad(EXPLICIT.a[-1] - EXPLICIT.a[-2], (0, len(DRIFT) - len(EXPLICIT.c)))
    parts = stages if system.are_tangents else stages[:1]
    response = sum(np.sum(np.square(k[6] - k[5])) for k in parts)
    distance = sum(np.sum(np.square(_combined(apart, k))) for k in parts)
    limit = 1.0 if system.factors.is_cheap else 2.5
    is_unsuited = np.where(now.is_stiff, stiffness < limit / 2, response > limit**2 * distance)
    evidence = np.where(is_unsuited, now.evidence + 1, np.maximum(now.evidence - 1, 0))
    switches = evidence >= _SWITCH_AFTER
    return now._replace(is_stiff=now.is_stiff ^ switches, evidence=np.where(switches, 0, evidence))


def _combined(weights: Value, stages: Value, start: Value = None) -> Value:
    """A list of stages has known weights. The latest comes last, so that the rest of the sum need not wait for it."""
    if isinstance(stages, list):
        terms = [start] * (start is not None) + [w * k for w, k in zip(weights.tolist(), stages, strict=False) if w]
        return functools.reduce(np.add, terms) if terms else 0.0
    total = np.sum(weights.reshape(-1, *[1] * (stages.ndim - 1)) * stages, axis=0)
    return total if start is None else start + total
