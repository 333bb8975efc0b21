"""A function's derivative in each of a few numbers: by forward mode, or else by difference quotients."""

from collections.abc import Callable, Sequence

import numpy as np

from bibun.autodiff.dual import push_forward
from bibun.ops.primitive import Value

Differentiate = Callable[[Callable[[Sequence[Value]], Value], Sequence[Value]], tuple[Value, list[Value]]]

_STEP, _RUNG = 1e-5, 30
_STRAIGHT = 1e-3  # The second difference over the first.


def derivatives(function: Callable[[Sequence[Value]], Value], point: Sequence[Value]) -> tuple[Value, list[Value]]:
    """A function's value, and its derivative in each argument in turn, so that no pass carries zeros along."""
    slopes = []
    for chosen, argument in enumerate(point):
        tangents = [np.ones(np.shape(argument)) if at == chosen else None for at in range(len(point))]
        (value,), (slope,) = push_forward(lambda *arguments: [function(arguments)], point, tangents)
        slopes.append(np.zeros(np.shape(value)) if slope is None else slope)
    return (value if slopes else function(point)), slopes


def mended_derivatives(function: Callable[[Sequence[Value]], Value], point: Sequence[Value]) -> tuple[Value, list]:
    """The same, with a difference quotient for each element that the chain rule leaves as 0 times infinity.

    In `1 / (1 + k / x)` at x = 0 the value does not move at all, so the quotient is the exact slope, 0.
    """
    with np.errstate(all="ignore"):
        value, slopes = derivatives(function, point)
        for at, argument in enumerate(point):
            step = np.where(argument == 0, 1e-8, 1e-6 * np.abs(argument))
            ahead, behind = (
                (function([*point[:at], argument + move, *point[at + 1 :]]) - value) / move for move in (step, -step)
            )
            quotient = np.where(np.isfinite(ahead), np.where(np.isfinite(behind), (ahead + behind) / 2, ahead), behind)
            slopes[at] = np.where(np.isfinite(slopes[at]), slopes[at], quotient)
    return value, slopes


def quotients(function: Callable[[Sequence[Value]], Value], point: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The same from plain numbers alone, to second order in the step."""
    value = function(point)

    def change(at: int, step: float) -> Value:
        try:
            return function([*point[:at], point[at] + step, *point[at + 1 :]]) - value
        except (ArithmeticError, ValueError):  # It is outside the model's domain.
            return value * np.nan

    def quotient(at: int, step: float) -> tuple[float, Value]:
        """How far the function is from straight over the step, and its slope."""
        step = (point[at] + step) - point[at]
        ahead, behind = change(at, step), change(at, -step)
        first, second = ahead - behind, ahead + behind
        for sign, near in [(1, ahead), (-1, behind)]:
            if (lost := ~np.isfinite(first) & np.isfinite(near)).any():
                far = change(at, 2 * sign * step)
                first, second = np.where(lost, sign * (4 * near - far), first), np.where(lost, far - 2 * near, second)
        size, bend, whole = (np.linalg.norm(np.extract(np.isfinite(first), each)) for each in (first, second, value))
        return (bend + 1e-11 * whole) / size if 0 < size < np.inf else np.inf, first / (2 * step)

    def slope(at: int) -> Value:
        """A longer step sees past rounding and a solver's noise; a shorter one suits a narrow line far from 0."""
        size = abs(point[at])
        best = begun = quotient(at, _STEP * (size or 1))
        for rung in (_RUNG, 1 / _RUNG):
            step, last = _STEP * (size or 1), begun
            while best[0] > _STRAIGHT and 1e-15 * size + 1e-30 * (not size) < step < 1e30:
                # Where a step shows nothing, as it is lost in rounding or leaps the whole feature, the next may.
                is_lost = not np.any(last[1])
                is_blind = last[0] > 0.3 and (is_lost and step < 0.01 * max(size, 1) if rung > 1 else not is_lost)
                step *= rung
                trial = quotient(at, step)
                if not (trial[0] < last[0] or is_blind):
                    break
                best, last = min(best, trial, key=lambda each: each[0]), trial
        return best[1]

    with np.errstate(all="ignore"):
        return value, [slope(at) for at in range(len(point))]
