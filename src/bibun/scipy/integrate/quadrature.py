"""`quad`, by adaptive Gauss–Kronrod rules. Its derivative is the integral of the integrand's, to the same accuracy."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import scipy.integrate
from numpy.polynomial import legendre

from bibun.autodiff.reverse import linearize
from bibun.capture.origins import native
from bibun.control import tapes
from bibun.control.direct import repeat, repeat_while, row, select, sweep, with_row
from bibun.dialect.scalars import is_raising
from bibun.eager.algorithms import Algorithm
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.ops.views import as_scalar
from bibun.scipy.rows import refuse_options, stands_for
from bibun.scipy.solving.closures import Closure, close, doubles, is_plain
from bibun.scipy.solving.derivatives import (
    MOST_FORWARD,
    checked_by_differences,
    for_each,
    joined,
    jump_guard,
    may_jump,
    moved,
    parted,
    slope_along,
)

_SPARE_INTERVALS = 350
"""Beyond the user's limit, since bisection makes more at a singularity than SciPy's extrapolation does."""
_SEARCHING_INTERVALS, _SEARCHING_RTOL = 50, 1e-6
"""Up to so many intervals, the absolute tolerance is at most this share of the integral of the magnitude.

Otherwise the faint tail of a narrow peak, or an integral in small units, would pass for zero.
"""
_EPSILON = np.finfo(float).eps


def _gauss_kronrod(order: int) -> tuple[np.ndarray, np.ndarray]:
    """On [0, 1]: the nodes, and the weights of Kronrod's rule and of the Gaussian one within it."""
    x, w = legendre.leggauss(2 * order)
    basis = legendre.legvander(x, order + 1)
    # The added nodes are the roots of the polynomial that is orthogonal to lower ones under the weight P(order).
    products = (basis[:, :-1] * (w * basis[:, order])[:, None]).T @ basis
    added = legendre.legroots([*np.linalg.solve(products[:, :-1], -products[:, -1]), 1]).real
    own, gauss = legendre.leggauss(order)
    nodes = np.concatenate([own, added])
    kronrod = np.linalg.solve(legendre.legvander(nodes, 2 * order).T, np.eye(2 * order + 1)[0])
    return (nodes + 1) / 2, np.stack([kronrod, np.pad(gauss / 2, (0, order + 1))])


def _padded(nodes: np.ndarray, weights: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.pad(nodes, (0, count - len(nodes)), "edge"), np.pad(weights, ((0, 0), (0, count - len(nodes))))


# QUADPACK's rules, so that whatever SciPy's first samples notice is noticed here too.
_FINITE_RULE = _gauss_kronrod(10)
_INFINITE_RULE = _padded(*_gauss_kronrod(7), len(_FINITE_RULE[0]))

_VALUE, _ERROR, _MAGNITUDE, _GAIN, _TAIL = range(5)
"""An interval's integral, its error, and the integral of the magnitude.

Then, at a singular end, what the last bisection added to the integral and what all further ones would add.
"""


class _Partition(NamedTuple):
    intervals: Value
    """For each, its start and its width."""
    sums: Value
    """By interval, then by the rows named above, then by component."""
    count: Value
    totals: Value
    """The sums over all the intervals."""


@dataclasses.dataclass(frozen=True)
class Integral(Algorithm):
    """Operands: the absolute and relative tolerances, then the parameters, of which the limits are the first two.

    Results: the integral and its error.
    """

    integrand: Closure
    """A vector, of a position from 0 to `pieces` and the parameters. It may be singular at whole numbers."""
    pieces: int
    limit: int

    def run(self, *operands: Value) -> list[Value]:
        value, error, is_good = self.estimate(*operands)
        return self.checked(is_good, value, error)

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value]) -> tuple[Any, Any]:
        wanted = (False, False, *(x is not None for x in tangents[2:]))
        if not any(wanted):
            return self(*operands), None
        direction = joined(tapes.dense(wanted, tangents, operands))
        return self(*operands), (direction @ self._jacobian(wanted, operands), None)

    def vjp(self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> Any:
        if gradients[0] is None or not any(asked := (False, False, *wanted[2:])):
            return [None] * len(operands)
        return parted(self._jacobian(asked, operands) @ gradients[0], asked, operands)

    def _jacobian(self, wanted: tuple[bool, ...], operands: Sequence[Value]) -> Value:
        """By parameter and component."""
        size = sum(math.prod(x.shape) for x in compress(operands, wanted))

        def slopes(u: Value, *parameters: Value) -> Value:
            def one(direction: Value) -> Value:
                return slope_along(self.integrand, [u, *parameters], parted(direction, wanted, operands)[1:])

            (value,), pull = linearize(tapes.replayer(self.integrand.tape), [u, *parameters], wanted[1:])

            def gradient(seed: Value) -> Value:
                return joined(tapes.dense(wanted[1:], pull([seed]), operands[1:]))

            rows = for_each(one, np.eye(size)) if size <= MOST_FORWARD else for_each(gradient, np.eye(len(value))).T
            # Far out, 1 / exp(x) is 0 and its slope is inf / inf.
            return np.where((np.abs(value) < 1e-150) & ~(np.abs(rows) < np.inf), 0, rows).reshape(-1)

        closure = Closure.of(slopes, [np.float64(0), *operands[2:]])
        return Slopes(closure, self.pieces, self.limit, self, wanted, raises=self.raises)(*operands)[0].reshape(
            size, -1
        )

    def estimate(self, absolute: Value, relative: Value, *parameters: Value) -> tuple[Value, Value, Value]:
        """The integral, its error, and whether that is within the tolerances."""
        (size,), capacity = self.integrand.tape.output_types[0].shape, self.limit + self.pieces
        is_infinite = np.isinf(np.stack(parameters[:2]))
        nodes, weights = (np.where(np.any(is_infinite), *x) for x in zip(_INFINITE_RULE, _FINITE_RULE, strict=True))

        def measured(interval: Value) -> tuple[Value, Value]:
            """Its row of sums, and whether the rule is too coarse even to estimate its error."""
            points = interval[0] + interval[1] * nodes
            values = for_each(lambda u: self.integrand(u, *parameters), points) * interval[1]
            fine, coarse = weights @ values
            spread, magnitude = (weights[0] @ np.abs(x) for x in (values - fine, values))
            ratio = 200 * np.abs(fine - coarse) / spread  # QUADPACK's estimate.
            error = np.where(spread > 0, spread * np.minimum(1, ratio * np.sqrt(ratio)), 0)
            is_unresolved = np.any((ratio >= 1) & (error > 50 * _EPSILON * magnitude))
            return np.stack([fine, error, magnitude, np.zeros(size), np.zeros(size)]), is_unresolved

        def allowed(totals: Value, is_searching: Value = False) -> Value:
            floor = np.where(is_searching, np.minimum(absolute, _SEARCHING_RTOL * totals[_MAGNITUDE]), absolute)
            return np.maximum(np.maximum(floor, relative * np.abs(totals[_VALUE])), 100 * _EPSILON * totals[_MAGNITUDE])

        def aimed_at(now: _Partition) -> Value:
            return allowed(now.totals, now.count < _SEARCHING_INTERVALS)

        def summed(now: _Partition) -> _Partition:
            return now._replace(
                totals=repeat(now.count, lambda i, total: total + row(now.sums, i), np.zeros((5, size)))
            )

        def bisect(now: _Partition) -> _Partition:
            scales = 1 / (aimed_at(now) + 1e-300)

            def compare(i: Value, worst: tuple[Value, Value]) -> tuple[Value, Value]:
                error = np.max(row(now.sums, i)[_ERROR] * scales)
                return select(error > worst[1], (i, error), worst)

            at, _ = repeat(now.count, compare, (0, -1.0))
            start, width = row(now.intervals, at)
            halves = np.stack([np.stack([start, width / 2]), np.stack([start + width / 2, width / 2])])
            found = sweep(lambda _, half: (None, measured(half)[0]), None, halves)
            found = _extrapolated(row(now.sums, at), found, np.stack([start, start + width]) % 1 == 0)
            intervals = with_row(with_row(now.intervals, at, halves[0]), now.count, halves[1])
            sums = with_row(with_row(now.sums, at, found[0]), now.count, found[1])
            return summed(_Partition(intervals, sums, now.count + 1, now.totals))

        whole = np.stack([np.arange(self.pieces), np.ones(self.pieces)], axis=1)
        sums, is_unresolved = sweep(lambda _, piece: (None, measured(piece)), None, whole)
        padded = (np.concatenate([x, np.zeros((self.limit, *x.shape[1:]))]) for x in (whole, sums))
        start = _Partition(*padded, self.pieces, np.sum(sums, axis=0))  # type: ignore[call-arg]
        # SciPy samples each half of the whole line from the start.
        least = self.pieces + np.any(is_unresolved).astype(np.int64) + np.all(is_infinite).astype(np.int64)

        def goes_on(now: _Partition) -> Value:
            return (np.any(now.totals[_ERROR] > aimed_at(now)) | (now.count < least)) & (now.count < capacity)

        totals = repeat_while(goes_on, bisect, start).totals
        is_good = np.all((totals[_ERROR] <= allowed(totals)) & (totals[_MAGNITUDE] < np.inf))
        return totals[_VALUE] + totals[_TAIL], np.maximum(totals[_ERROR], 50 * _EPSILON * totals[_MAGNITUDE]), is_good

    def checked(self, is_good: Value, *results: Value) -> list[Value]:
        if self.raises:
            problem = "quad cannot reach its tolerance for the integral or its derivative, which may diverge."
            remedy = "Raise limit or the tolerances, give the singular points, or substitute so that those stay put."
            require(is_good, f"{problem} {remedy}", RuntimeError)
        return [np.where(is_good, x, np.nan) for x in results]


def _extrapolated(whole: Value, halves: Value, is_at_end: Value) -> Value:
    """Towards a singular end, each bisection adds a fixed fraction of what the last one did. Sum that series."""
    gain = halves[0, _VALUE] + halves[1, _VALUE] - whole[_VALUE]
    ratio = gain / whole[_GAIN]
    tail = np.where((ratio > 0) & (ratio < 0.99), gain * ratio / (1 - ratio), 0)
    error = np.where((tail != 0) & (whole[_TAIL] != 0), 3 * np.abs(gain + tail - whole[_TAIL]) / (1 - ratio), np.inf)
    is_singular = is_at_end[:, None] & (halves[:, _ERROR] > halves[::-1, _ERROR])
    found = [np.where(is_singular, x, 0) for x in (gain, tail)]
    errors = np.where(is_singular, np.minimum(error, halves[:, _ERROR] + np.abs(tail)), halves[:, _ERROR])
    return np.stack([halves[:, _VALUE], errors, halves[:, _MAGNITUDE], *found], axis=1)


@dataclasses.dataclass(frozen=True)
class Slopes(Integral):
    """The integral of another's derivatives. Where that one's integrand jumps, difference quotients check it."""

    of: Integral
    wanted: tuple[bool, ...]

    def run(self, *operands: Value) -> list[Value]:
        point = joined(list(compress(operands, self.wanted)))
        point = np.where(np.isinf(point), 1, point)
        places, width = np.arange(len(point)), self.of.integrand.tape.output_types[0].size
        # A large parameter has a small derivative, for which the absolute tolerance would be too loose.
        absolute = operands[0] / np.repeat(np.maximum(np.abs(point), 1), width)
        value, error, is_good = self.estimate(absolute, *operands[1:])
        if may_jump(self.of.integrand.tape, self.wanted[1:]):
            reach = np.where(point == 0, 1, np.abs(point))[:, None]
            size = np.abs(self.of.estimate(*operands)[0])

            def accurately(i: Value, step: Value) -> Value:
                parameters = moved(operands, self.wanted, np.where(places == i, reach[:, 0] * step, 0))[2:]
                return self.of.estimate(np.float64(0), np.float64(1e-13), *parameters)[0]

            rows, is_good = checked_by_differences(
                value.reshape(-1, width) * reach, accurately, lambda slope: 1e-6 * np.abs(slope) + 1e-7 * size
            )
            value = (rows / reach).reshape(-1)
        return self.checked(is_good, value, error)

    def _jacobian(self, wanted: tuple[bool, ...], operands: Sequence[Value]) -> Value:
        jacobian = super()._jacobian(wanted, operands)
        if not may_jump(self.of.integrand.tape, self.wanted[1:]):
            return jacobian
        fixed = list(map(stop_gradient, operands))
        smooth, error = Integral(self.integrand, self.pieces, self.limit, raises=self.raises)(*fixed)
        checked, own_error = self(*fixed)
        allowed = 1e-5 * np.abs(checked) + 10 * (error + own_error)
        return jacobian * jump_guard(checked, smooth, allowed, self.raises)


@stands_for(scipy.integrate.quad, followed=True)
def quad(
    func: Callable[..., Any],
    a: Any,
    b: Any,
    args: Any = (),
    full_output: int = 0,
    epsabs: Any = 1.49e-8,
    epsrel: Any = 1.49e-8,
    limit: int = 50,
    points: Any = None,
    weight: Any = None,
    wvar: Any = None,
    wopts: Any = None,
    maxp1: int = 50,
    limlst: int = 50,
    complex_func: bool = False,
) -> Any:
    """SciPy's `quad` in native code, with derivatives in its limits and in all that the function uses."""
    is_native = isinstance(func, scipy.LowLevelCallable)
    refuse_options(
        "integrate.quad", func=is_native, full_output=full_output, weight=weight is not None, complex_func=complex_func
    )
    breaks = [] if points is None else list(points)
    return _integrated(func, args if isinstance(args, tuple) else (args,), (a, b), breaks, (epsabs, epsrel), limit)


@native
def _integrated(func: Any, args: tuple, ends: tuple, breaks: list, tolerances: tuple, limit: int) -> Any:
    def call(x: Value, func: Callable[..., Any], *args: Any) -> Value:
        return doubles(call_user(func, as_scalar(x), *args)).reshape(())

    a, b = (doubles(x).reshape(()) for x in ends)
    function, constants = close("quad's function", call, [a], (func, *args))
    inner, tolerances = doubles(breaks).reshape(-1), tuple(stop_gradient(doubles(x)) for x in tolerances)
    if is_plain([a, b, inner, *constants]):
        return NotImplemented
    sign = np.where(b < a, -1.0, 1.0)

    # The ends stay apart, since the derivative in one that is fixed may be infinite.
    def integrand(u: Value, a: Value, b: Value, inner: Value, *constants: Value) -> Value:
        if breaks:
            edges = np.concatenate([a[None], np.clip(inner, np.minimum(a, b), np.maximum(a, b)), b[None]])
            piece = np.minimum(stop_gradient(u).astype(np.int64), len(inner))
            u, a, b = u - piece, row(edges, piece), row(edges, piece + 1)
        x, stretch = _mapped(u, a, b)
        return np.where(stretch == 0, 0, function(x, *constants) * stretch)[None]

    parameters = a, b, sign * np.sort(sign * inner) if breaks else np.float64(0), *constants
    closure = Closure.of(integrand, [a, *parameters])
    value, error = Integral(closure, len(inner) + 1, limit + _SPARE_INTERVALS, raises=is_raising())(
        *tolerances, *parameters
    )
    return value[0], stop_gradient(error[0])


def _mapped(u: Value, a: Value, b: Value) -> tuple[Value, Value]:
    """A point between the ends, and its slope in `u`, which is from 0 to 1."""
    behind, ahead = (np.where(x == np.inf, 1.0, np.where(x == -np.inf, -1.0, 0.0)) for x in (a, b))
    a, b, is_finite = np.where(behind == 0, a, 0), np.where(ahead == 0, b, 0), (behind == 0) & (ahead == 0)
    # This runs between the ends' signs of infinity, where a finite end counts as 0.
    signed = behind * (1 - u) + ahead * u
    gap = np.where(signed * ahead > 0, 1 - u, u) * np.abs(ahead - behind)  # 1 - |signed|, without its rounding.
    gap = np.where(gap > 0, gap, 1)
    x = np.where(is_finite, a + (b - a) * u, a + b + signed / gap)
    return x, np.where(is_finite, b - a, (ahead - behind) / gap**2)
