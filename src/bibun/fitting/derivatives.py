"""A function's derivative in each of a few numbers: by forward mode, or else by difference quotients."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bibun.autodiff.dual import push_forward
from bibun.ops.primitive import Value
from bibun.transforms.derivatives import vmap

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


def derivatives_abreast(function: Callable[[Sequence[Value]], Value], point: Sequence[Value]) -> tuple[Value, list]:
    """The same in one pass, for numbers. A solver then runs once, and not once for each."""

    def pushed(direction: Value) -> tuple[Value, Value]:
        (value,), (slope,) = push_forward(lambda *arguments: [function(arguments)], point, list(direction))
        return value, np.zeros(np.shape(value)) if slope is None else slope

    value, slopes = vmap(pushed, out_axes=(None, 0))(np.eye(len(point)))
    return value, list(slopes)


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


class _Quotient(NamedTuple):
    error: float
    """Roughly, as a share of the slope: how far the function is from straight over the step."""
    change: float
    """As a share of the function."""
    slope: Value


def _may_go_on(last: _Quotient, step: float, size: float, is_longer: bool) -> bool:
    """A model may take very long at far values, so only a parameter that hardly moves it gets over 1% of its size."""
    if not is_longer:
        return not last.change < 1e-8 and step > 1e-15 * size + 1e-30
    return step < 0.01 * size or (last.change < 1e-8 and step < (1e30 if last.change else 0.3 * max(size, 1)))


def quotients(function: Callable[[Sequence[Value]], Value], point: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The same from plain numbers alone, to second order in the step."""
    value = function(point)

    def change(at: int, step: float) -> Value:
        try:
            return function([*point[:at], point[at] + step, *point[at + 1 :]]) - value
        except (ArithmeticError, ValueError):  # It is outside the model's domain.
            return value * np.nan

    def quotient(at: int, step: float) -> _Quotient:
        step = (point[at] + step) - point[at]
        ahead, behind = change(at, step), change(at, -step)
        first, second = ahead - behind, ahead + behind
        for sign, near in [(1, ahead), (-1, behind)]:
            if (lost := ~np.isfinite(first) & np.isfinite(near)).any():
                far = change(at, 2 * sign * step)
                first, second = np.where(lost, sign * (4 * near - far), first), np.where(lost, far - 2 * near, second)
        size, bend, whole = (np.linalg.norm(np.extract(np.isfinite(first), each)) for each in (first, second, value))
        error = (bend + 1e-11 * whole) / size if 0 < size < np.inf else np.inf
        return _Quotient(
            error, (size + bend) / (whole + 1e-300) if np.isfinite(first).any() else np.inf, first / (2 * step)
        )

    def slope(at: int) -> Value:
        """A longer step sees past rounding and a solver's noise; a shorter one suits a narrow line far from 0."""
        size = abs(point[at])
        best = begun = quotient(at, _STEP * (size or 1))
        for rung in (_RUNG, 1 / _RUNG):
            step, last = _STEP * (size or 1), begun
            while best.error > _STRAIGHT and _may_go_on(last, step * rung, size, rung > 1):
                trial = quotient(at, step := step * rung)
                # A step that is lost in rounding, or leaps over the whole feature, says nothing of the next.
                if not (trial.error < last.error or last.error > 0.3):
                    break
                best, last = min(best, trial, key=lambda each: each.error), trial
        return best.slope

    with np.errstate(all="ignore"):
        return value, [slope(at) for at in range(len(point))]
