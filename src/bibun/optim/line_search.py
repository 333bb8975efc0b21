"""A search along a line for a step that meets the strong Wolfe conditions (Nocedal and Wright, section 3.5).

Its constants and safeguards are PyTorch's, so that both try the same steps.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from bibun.ops.primitive import Value

_DECREASE, _CURVATURE = 1e-4, 0.9


class Trial(NamedTuple):
    step: float
    loss: float
    slope: float
    """Of the loss along the line."""
    gradient: Value


def strong_wolfe(attempt: Callable[[float], Trial], start: Trial, step: float, budget: int, shortest: float) -> Trial:
    """The best trial found from `step` on, in `budget` more attempts, or until the interval is below `shortest`."""

    def is_too_high(trial: Trial) -> bool:
        return not trial.loss <= start.loss + _DECREASE * trial.step * start.slope  # NaN is too high.

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -_CURVATURE * start.slope

    # Lengthen the step until a minimum lies behind it.
    last, trial, used = start, attempt(step), 0
    while used < budget:
        if is_too_high(trial) or (used > 1 and trial.loss >= last.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        step = _cubic_minimum(last, trial, trial.step + 0.01 * (trial.step - last.step), trial.step * 10)
        last, trial, used = trial, attempt(step), used + 1
    else:
        last = start

    # Then narrow the interval. `best` is the end with the lower loss.
    best, other = (trial, last) if trial.loss < last.loss else (last, trial)
    was_near_an_end = False
    while used < budget and abs(best.step - other.step) >= shortest:
        low, high = min(best.step, other.step), max(best.step, other.step)
        step, margin = _cubic_minimum(best, other, low, high), 0.1 * (high - low)
        is_near_an_end = min(high - step, step - low) < margin
        if is_near_an_end and (was_near_an_end or not low < step < high):
            step, is_near_an_end = high - margin if high - step < step - low else low + margin, False
        trial, used, was_near_an_end = attempt(step), used + 1, is_near_an_end
        if is_too_high(trial) or trial.loss >= best.loss:
            best, other = (trial, best) if trial.loss < best.loss else (best, trial)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.step - best.step) >= 0 else other
    return best


def _cubic_minimum(first: Trial, second: Trial, low: float, high: float) -> float:
    """Of the cubic with both trials' losses and slopes, within the bounds. Where there is none, their middle."""
    a, b = (first, second) if first.step <= second.step else (second, first)
    if a.step < b.step:
        bend = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.step - b.step)
        square = bend * bend - a.slope * b.slope
        if 0 <= square < math.inf and (divisor := b.slope - a.slope + 2 * math.sqrt(square)):
            return min(max(b.step - (b.step - a.step) * (b.slope + math.sqrt(square) - bend) / divisor, low), high)
    return (low + high) / 2
