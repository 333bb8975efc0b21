"""A function's derivative in each of a few numbers, by forward mode."""

from collections.abc import Callable, Sequence

import numpy as np

from bibun.autodiff.dual import push_forward
from bibun.ops.primitive import Value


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
