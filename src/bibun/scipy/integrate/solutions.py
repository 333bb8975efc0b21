"""An ODE's solution at given times, and its derivatives.

A derivative is the solution of equations of its own, with their own control of the steps' errors. That alone can
leave it far out, beside an accurate solution. So it is solved at tighter tolerances until two results agree.
"""

import dataclasses
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.dual import push_forward
from bibun.autodiff.reverse import linearize
from bibun.control import tapes
from bibun.control.direct import repeat_while, row, when
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Value
from bibun.scipy.integrate.adjoints import integrate_backwards
from bibun.scipy.integrate.equations import FIRST, MOST_IN_A_TRIAL, UNSETTLED, Controls, Equations
from bibun.scipy.integrate.stepping import GOING, State
from bibun.scipy.solving.closures import Closure
from bibun.scipy.solving.derivatives import (
    MOST_FORWARD,
    checked_by_differences,
    for_each,
    joined,
    jump_guard,
    may_jump,
    moved,
    parted,
    relative_steps,
    slope_along,
)

_AGREEMENT = 30
"""In tolerances. It is about the error of the looser of two results, and the tighter one is kept."""
_TIGHTEST = 3e-15
_RTOL_FOR_DIFFERENCES = 5e-14


@dataclasses.dataclass(frozen=True)
class Solution(Equations):
    """Operands: controls, times, start and parameters. Results: the states, the status and the evaluations."""

    def run(self, *operands: Value) -> list[Value]:
        controls, times, start, parameters = self.taken_apart(operands)
        (states,), progress = self.sample(self.system(controls, parameters), controls, (start,), times)
        return [*self.checked(progress.status, states), progress.status, progress.evaluations]

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value]) -> tuple[Any, Any]:
        given = tapes.dense(wanted := _movable([x is not None for x in tangents]), tangents, operands)
        if not given:
            results, slope = list(self(*operands)), 0.0
        elif len(direction := joined(given)) > MOST_FORWARD:
            *results, slopes = self._sensitivities(wanted, operands, direction[None])
            slope = slopes[:, 0]
        else:  # With the whole Jacobian, any number of directions cost one solve.
            *results, slopes = self._sensitivities(wanted, operands, np.eye(len(direction)))
            slope = np.sum(slopes * direction[:, None], axis=1)
        if tangents[FIRST] is not None:
            slope = slope + self._velocities(operands, results[0]) * tangents[FIRST][:, None]
        return tuple(results), (slope + np.zeros(results[0].shape), None, None)

    def vjp(self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> Any:
        seeds, movable = gradients[0], _movable(wanted)
        found: list[Value] = [None] * len(operands)
        if count := sum(np.size(x) for x in compress(operands, movable)):
            if count > MOST_FORWARD:
                (gradient,) = Gradient(self.slope, self.method, movable, raises=self.raises)(*operands, seeds)
            else:
                gradient = self.forward_gradient(movable, operands, seeds)
            found = parted(gradient, movable, operands)
        if wanted[FIRST]:
            found[FIRST] = np.sum(seeds * self._velocities(operands, results[0]), axis=1)
        return found

    def forward_gradient(self, wanted: tuple[bool, ...], operands: Sequence[Value], seeds: Value) -> Value:
        directions = np.eye(sum(np.size(x) for x in compress(operands, wanted)))
        slopes = self._sensitivities(wanted, operands, directions, stop_gradient(seeds))[-1]
        return np.sum(seeds[:, None] * slopes, axis=(0, 2))

    def _sensitivities(self, wanted: tuple[bool, ...], operands: Sequence[Value], *more: Value) -> tuple[Value, ...]:
        return Sensitivities(self.slope, self.method, wanted, raises=self.raises)(*operands, *more)

    def _velocities(self, operands: Sequence[Value], states: Value) -> Value:
        """The derivatives in time. A stiff slope would magnify the states' errors, so there all time is stretched."""
        _, times, _, parameters = self.taken_apart(operands)
        slopes = for_each(lambda t, y: self.slope(t, y, *parameters), times, states)
        if self.method == "explicit":
            return slopes
        wanted, is_later = tuple(at == FIRST + 2 for at in range(len(operands))), times[:, None] > 0
        stretched = self._sensitivities(wanted, operands, parameters[0].reshape(1, 1))[-1][:, 0]
        return np.where(is_later, stretched / np.where(is_later, times[:, None], 1), slopes)


class _Estimate(NamedTuple):
    slopes: Value
    status: Value
    states: Value
    others: Any
    """The evaluations, for sensitivities. For an adjoint, the largest size that each gradient had on the way."""


@dataclasses.dataclass(frozen=True)
class Derivative(Equations):
    """A derivative of a `Solution` in the wanted ones of its operands, which come first among its own."""

    wanted: tuple[bool, ...]

    def restated(self, *operands: Value) -> Sequence[Value]:
        """The same results in terms of a larger `Solution`, which has derivatives in turn."""
        raise NotImplementedError

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value]) -> tuple[Any, Any]:
        return self(*operands), push_forward(self.restated, operands, tangents)[1]

    def vjp(self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> Any:
        return linearize(self.restated, operands, wanted)[1](gradients)

    def settled(
        self,
        controls: Controls,
        estimate: Callable[[Controls], _Estimate],
        agree: Callable[[_Estimate, Value], Value],
        blank: _Estimate,
    ) -> _Estimate:
        """Tighten until an estimate agrees with the slopes of the one before, or two in a row fail."""
        rtol = np.min(controls.rtol)

        def tighten(carry: tuple[Value, _Estimate, Value, Value]) -> tuple[Value, _Estimate, Value, Value]:
            """The carry: the next factor, the last estimate, whether that has settled, and whether to go on."""
            factor, earlier, _, _ = carry
            later = estimate(controls.tightened(factor))
            # Slopes along two different paths, as of a chaotic system, may agree by chance.
            margin = 0.03 * np.max(np.abs(later.states), axis=0) + _AGREEMENT * controls.atol
            is_same_path = np.all(np.abs(later.states - earlier.states) <= margin)
            has_settled = (later.status == GOING) & (earlier.status == GOING) & is_same_path
            has_settled &= agree(later, earlier.slopes)
            is_hopeless = (later.status != GOING) & (earlier.status != GOING) & (earlier.status != UNSETTLED)
            return factor / 10, later, has_settled, ~has_settled & ~is_hopeless & (factor / 10 * rtol > _TIGHTEST)

        # The first estimate is only for comparison, so it may be ten times looser than asked, up to an rtol of 1e-3.
        first_factor = np.clip(1e-3 / rtol, np.minimum(1, 1e-2 / rtol), 10)
        start = first_factor, blank._replace(status=UNSETTLED), False, True
        _, found, has_settled, _ = repeat_while(lambda carry: carry[3], tighten, start)
        return found._replace(status=np.where(has_settled | (found.status != GOING), found.status, UNSETTLED))

    def has_jumps(self) -> bool:
        return may_jump(self.slope.tape, [False, True, *self.wanted[FIRST + 2 :]])

    def accurately(self, operands: Sequence[Value], step: Value, sizes: Value) -> Value:
        """The states, for difference quotients, after a step of the wanted operands. `sizes` are their own."""
        controls, times, start, parameters = self.taken_apart(moved(operands, self.wanted, step))
        rtol, most = np.float64(_RTOL_FOR_DIFFERENCES), np.int64(MOST_IN_A_TRIAL)
        controls = controls._replace(rtol=rtol, atol=rtol * sizes, most_evaluations=most)
        (states,), progress = self.sample(self.system(controls, parameters), controls, (start,), times)
        return np.where(progress.status == GOING, states, np.nan)


@dataclasses.dataclass(frozen=True)
class Sensitivities(Derivative):
    """Further operands: directions, one a row; and seeds, if only the gradient that those give has to be accurate.

    Results: those of the `Solution`, and its derivatives by time, direction and state.
    """

    def run(self, *given: Value) -> list[Value]:
        operands, (directions, *seeds) = given[: len(self.wanted)], given[len(self.wanted) :]
        controls, times, start, parameters = self.taken_apart(operands)
        point = joined(list(compress(operands, self.wanted)))
        # Scaled so, a sensitivity is in the units of the state, and can have its tolerances.
        lengths = relative_steps(point, directions, 1.0)[:, None]
        scaled = directions * lengths

        def estimate(controls: Controls) -> _Estimate:
            alone = self.system(controls, parameters)

            def slope(t: Value, state: State) -> State:
                return alone.slope(t, state)[0], self._slopes(t, state[0], state[1], scaled, operands)

            def error(errors: State, before: State, after: State) -> Value:
                """Each sensitivity is judged as a whole, with the weights of the states that it moves."""
                weights = 1 / controls.scale(before[0], after[0])
                own, allowed = (
                    np.sum(np.square(x * weights), axis=1) for x in (errors[1], controls.scale(before[1], after[1]))
                )
                return np.maximum(alone.error(errors, before, after), np.max(own / allowed))

            state = start, self._starts(scaled, operands)
            (states, slopes), end = self.sample(alone._replace(slope=slope, error=error), controls, state, times)
            return _Estimate(slopes, end.status, states, end.evaluations)

        def agree(later: _Estimate, earlier: Value) -> Value:
            change, rtol = np.abs(later.slopes - earlier), np.min(controls.rtol)
            if not seeds:
                sizes = np.max(np.abs(later.slopes), axis=0)
                rounding = 1e-14 * np.max(sizes, axis=1, keepdims=True)
                return np.all(change <= _AGREEMENT * (rtol * sizes + controls.atol + rounding))
            weights, terms = np.abs(seeds[0])[:, None], seeds[0][:, None] * later.slopes
            # At an optimum the terms cancel, and no tolerance could give the sum to a fraction of itself.
            size = np.maximum(np.abs(np.sum(terms, axis=(0, 2))), 0.1 * np.sum(np.abs(terms), axis=(0, 2)))
            allowed = _AGREEMENT * (rtol * size + np.sum(np.max(weights, axis=0) * controls.atol))
            return ~np.any(np.sum(weights * change, axis=(0, 2)) > allowed)

        shape = (len(times), len(start))
        blank = _Estimate(np.zeros((shape[0], len(directions), shape[1])), GOING, np.zeros(shape), 0)
        slopes, status, states, evaluations = self.settled(controls, estimate, agree, blank)
        slopes = slopes / lengths
        if self.has_jumps():
            reach, sizes = relative_steps(point, directions)[:, None], controls.typical(np.max(np.abs(states), axis=0))
            tolerance = np.clip(_AGREEMENT * np.min(controls.rtol), 1e-6, 1e-2)
            rows, is_found = checked_by_differences(
                np.moveaxis(slopes * reach, 1, 0),
                lambda i, step: self.accurately(operands, row(directions * reach, i) * step, sizes),
                lambda slope: tolerance * np.max(np.abs(slope), axis=0) + 3e-6 * sizes,
                np.where(status == GOING, len(directions), 0),
            )
            slopes, status = np.moveaxis(rows, 0, 1) / reach, np.where(is_found, status, UNSETTLED)
        states, slopes = self.checked(status, states, slopes)
        return [states, status, evaluations, slopes]

    def restated(self, *given: Value) -> list[Value]:
        operands, directions = given[: len(self.wanted)], given[len(self.wanted)]
        controls, times, start, parameters = self.taken_apart(operands)
        shape = (len(directions) + 1, len(start))
        # A move of the time's multiplier is kept relative to it, so that it multiplies the larger system's time too.
        is_stretch = (np.arange(directions.shape[1]) == len(start) * self.wanted[FIRST + 1]) & self.wanted[FIRST + 2]
        relative = directions / np.where(is_stretch, parameters[0], 1)

        def slope(t: Value, flat: Value, *others: Value) -> Value:
            state, known = flat.reshape(shape), [*operands[: FIRST + 1], flat[: shape[1]], *others[:-1]]
            slopes = self._slopes(t, state[0], state[1:], others[-1] * np.where(is_stretch, others[0], 1), known)
            return joined([self.slope(t, state[0], *others[:-1]), slopes])

        first = joined([start, self._starts(directions, operands)])
        closure = Closure.of(slope, [np.float64(0), first, *parameters, relative])
        rtol, atol = (np.tile(x, shape[0]) if x.ndim else x for x in controls[:2])
        found, status, evaluations = Solution(closure, self.method, raises=self.raises)(
            *controls._replace(rtol=rtol, atol=atol), times, first, *parameters, relative
        )
        found = found.reshape(-1, *shape)
        slopes = found[:, 1:]
        if self.has_jumps():
            checked = self(*map(stop_gradient, given))[-1]
            sizes = np.max(np.abs(checked), axis=(0, 2), keepdims=True)
            allowed = 100 * (np.maximum(np.max(controls.rtol), 1e-6) * sizes + np.max(controls.atol))
            slopes = slopes * jump_guard(checked, slopes, allowed, self.raises)
        return [found[:, 0], status, evaluations, slopes]

    def _starts(self, directions: Value, operands: Sequence[Value]) -> Value:
        size = len(operands[FIRST + 1])
        return directions[:, :size] if self.wanted[FIRST + 1] else np.zeros((len(directions), size))

    def _slopes(self, t: Value, y: Value, tangents: Value, directions: Value, operands: Sequence[Value]) -> Value:
        def one(tangent: Value, direction: Value) -> Value:
            moves = parted(direction, self.wanted, operands)[FIRST + 2 :]
            return slope_along(self.slope, [t, y, *operands[FIRST + 2 :]], [None, tangent, *moves])

        return for_each(one, tangents, directions)


@dataclasses.dataclass(frozen=True)
class Gradient(Derivative):
    """Further operand: the states' gradient. Result: that of the wanted operands, as one vector."""

    def run(self, *given: Value) -> list[Value]:
        *operands, seeds = given
        controls, _, start, _ = self.taken_apart(operands)
        point, rtol = joined(list(compress(operands, self.wanted))), np.min(controls.rtol)
        units = np.maximum(np.abs(point), 1)

        def estimate(controls: Controls) -> _Estimate:
            return _Estimate(*integrate_backwards(self, controls, self.wanted, operands, seeds))

        def agree(later: _Estimate, earlier: Value) -> Value:
            size = np.maximum(np.abs(later.slopes), 0.1 * later.others) * units
            floor = np.sum(np.max(np.abs(seeds), axis=0) * controls.atol)
            allowed = _AGREEMENT * (rtol * np.maximum(size, 0.1 * np.max(size)) + floor)
            return ~np.any(np.abs(later.slopes - earlier) * units > allowed)

        blank = _Estimate(np.zeros(len(point)), GOING, np.zeros((2, len(start))), np.zeros(len(point)))
        gradient, status, (_, sizes), _ = self.settled(controls, estimate, agree, blank)
        if self.has_jumps():
            gradient, is_found = when(
                status == GOING,
                lambda x: self._past_jumps(x[0], operands, seeds, controls.typical(sizes)),
                (gradient, True),
            )
            status = np.where(is_found, status, UNSETTLED)
        return self.checked(status, gradient)

    def restated(self, *given: Value) -> list[Value]:
        solution = Solution(self.slope, self.method, raises=self.raises)
        return [solution.forward_gradient(self.wanted, given[:-1], given[-1])]

    def _past_jumps(
        self, gradient: Value, operands: Sequence[Value], seeds: Value, sizes: Value
    ) -> tuple[Value, Value]:
        """One mixed direction shows whether any jump matters. Only then does each parameter get its own solves."""
        point = joined(list(compress(operands, self.wanted)))
        reach, places = np.where(point == 0, 1, np.abs(point)), np.arange(len(point))
        mixed, scaled = np.random.default_rng(0).normal(size=len(point)), gradient * reach
        tolerance = np.clip(_AGREEMENT * np.min(operands[0]), 1e-6, 1e-3)
        allowed = tolerance * np.linalg.norm(scaled) + 3e-6 * np.linalg.norm(seeds * sizes)

        def check(slopes: Value, direction: Callable[[Value], Value]) -> tuple[Value, Value]:
            def total(i: Value, step: Value) -> Value:
                return np.sum(seeds * self.accurately(operands, direction(i) * reach * step, sizes))

            return checked_by_differences(slopes, total, lambda slope: allowed + tolerance * np.abs(slope))

        expected = np.sum(scaled * mixed)[None]
        differs = check(expected, lambda _: mixed)[0][0] != expected[0]
        scaled, is_found = when(differs, lambda x: check(x[0], lambda i: places == i), (scaled, True))
        return scaled / reach, is_found


def _movable(flags: Sequence[bool]) -> tuple[bool, ...]:
    """The flags of the start and the parameters alone."""
    return tuple(bool(flag) and at > FIRST for at, flag in enumerate(flags))
