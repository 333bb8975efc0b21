"""Cotangent masks into and out of a tape. They travel in the signs of zeros, so a loop carries no extra array."""

from functools import partial

import numpy as np

from bibun.ops.complex_parts import real_part
from bibun.ops.cotangents import Mask
from bibun.ops.elementwise import where
from bibun.ops.primitive import Value


def marked(gradient: Value, mask: Mask | None) -> Value:
    """The same gradient, with -0.0 for the zeros that are used and 0.0 for the others."""
    if gradient is None:
        return None
    signed = -(0.0 - gradient)
    return signed if mask is None else where(mask(), signed, 0)


def is_used(gradient: Value) -> Value:
    """The booleans of the mask in a gradient that is `marked`."""
    return (gradient != 0) | np.signbit(real_part(gradient))


def read_marks(gradient: Value) -> Mask | None:
    return None if gradient is None else Mask(partial(is_used, gradient))


def unmarked(gradient: Value) -> Value:
    """A `marked` gradient as users may see it: adding zero turns -0.0 into 0.0."""
    return None if gradient is None else gradient + 0.0
