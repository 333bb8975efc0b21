"""Primitives that turn a `Size` into values. Padding or the actual lengths replace them before a tape is lowered."""

from typing import Any

import numpy as np

from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.recording import Recorded, running_trace
from bibun.ops.sizes import Size


class SizeValue(Recorded):
    name = "size"

    def evaluate(self, size: int) -> Value:
        return np.int64(size)

    def abstract_eval(self, size: Size) -> ArrayType:
        size.require_64_bits()
        return ArrayType((), INDEX)


class Iota(Recorded):
    """`np.arange(size)`."""

    name = "iota"

    def evaluate(self, size: int) -> Value:
        return np.arange(size, dtype=INDEX)

    def abstract_eval(self, size: int) -> ArrayType:
        return ArrayType((size,), INDEX)


size_value, iota = SizeValue(), Iota()


def traced(value: Any) -> Value:
    """A size, which stays a Python integer in promotion, or an ndarray, as an array of the running trace."""
    if type(value) is not Size:
        return running_trace().lift(value)
    number = size_value(size=value)
    number.weak = True
    return number


def count_to(size: Any) -> Value:
    """`np.arange(size)`, for a `Size` too."""
    return iota(size=size) if type(size) is Size else np.arange(size, dtype=INDEX)
