"""Profile intervals: how far one parameter can go, with the others fitted anew, before the cost has risen too much."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.results import FitError

_FARTHEST = 1e9  # Times the first step.


class Profile(NamedTuple):
    refit: Callable[[float, Any], tuple[float, Any]]
    """The least cost with the parameter at a value, from a solution nearby; and the solution there."""
    solution: Any
    cost: float
    bounds: np.ndarray


def interval(profile: Profile, name: str, value: float, reach: float, rise: float) -> tuple[float, float]:
    """Where the cost has risen by `rise`, as a parabola would at `reach` from the value."""
    if not rise > 0:
        return (float(value), float(value)) if rise == 0 else (np.nan, np.nan)
    reach = reach if 0 < reach < np.inf else 0.1 * (abs(value) or 1)
    low, high = (_end(profile, name, value, side * reach, rise, profile.bounds[int(side > 0)]) for side in (-1, 1))
    return float(low), float(high)


def _end(profile: Profile, name: str, value: float, first: float, rise: float, bound: float) -> float:
    from scipy.optimize import brentq

    inside, solution, known = value, profile.solution, {value: -1.0}

    def excess(at: float) -> float:
        """It is 0 at the end, and nearly straight. Each fit starts from the last one that was inside."""
        nonlocal inside, solution
        if at not in known:
            cost, found = profile.refit(at, solution)
            if cost < profile.cost - 0.05 * rise:
                raise FitError(f"the fit is better at {name} = {at:g} than at {value:g}; fit again from there.")
            known[at] = min(np.sqrt(max(cost - profile.cost, 0) / rise), 100) - 1 if cost < np.inf else 99
            if known[at] < 0:
                inside, solution = at, found
        return known[at]

    # Short steps at first keep the other parameters in their valley.
    step = first / 2 if not value else np.sign(first) * min(abs(first) / 2, max(abs(value), 0.01 * abs(first)))
    while inside != bound and abs(step) < _FARTHEST * abs(first):
        trial = min(value + step, bound) if first > 0 else max(value + step, bound)
        if (found := excess(trial)) >= 0:
            return brentq(excess, inside, trial, xtol=1e-5 * abs(trial - inside) + 1e-300)
        step *= np.clip(1.05 / (found + 1.001), 1.2, 2.5)
    return bound
