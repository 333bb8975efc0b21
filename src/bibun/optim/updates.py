"""The arithmetic of each optimizer, for one parameter. Each function changes `value` and its buffers in place.

Coefficients come in the buffers' dtype, and whatever is the same for all elements is worked out by the caller.
"""

import numpy as np

from bibun.ops.elementwise import flush_in_place
from bibun.ops.primitive import Value


def accumulate(moment: Value, keep: Value, term: Value) -> None:
    moment *= keep
    moment += term
    # A decaying moment would stay subnormal for ever, and some processors take a hundred times as long over those.
    flush_in_place(moment)


def blend(average: Value, sample: Value, keep: Value, take: Value) -> None:
    accumulate(average, keep, sample * take)


def blend_square(average: Value, sample: Value, keep: Value, take: Value) -> None:
    # Scaling before squaring puts off overflow.
    term = sample * take
    term *= sample
    accumulate(average, keep, term)


def normalised(direction: Value, square: Value, eps: Value) -> Value:
    """A new array: `direction` over the root of `square`."""
    root = np.sqrt(square)
    root += eps
    return direction / root


def descend(value: Value, direction: Value, rate: Value) -> None:
    value -= direction * rate


def descend_normalised(value: Value, direction: Value, square: Value, rate: Value, eps: Value) -> None:
    change = normalised(direction, square, eps)
    change *= rate
    value -= change


def adam_corrections(lr: Value, eps: Value, beta1: Value, beta2: Value, steps: Value) -> tuple[Value, Value]:
    """Adam's rate and epsilon with both bias corrections folded in, which saves a division for each element."""
    root = np.sqrt(1 - beta2**steps)
    return lr * root / (1 - beta1**steps), eps * root


def adadelta_direction(
    gradient: Value, square: Value, change_square: Value, keep: Value, take: Value, eps: Value
) -> Value:
    blend_square(square, gradient, keep, take)
    direction = np.sqrt((change_square + eps) / (square + eps)) * gradient
    blend_square(change_square, direction, keep, take)
    return direction
