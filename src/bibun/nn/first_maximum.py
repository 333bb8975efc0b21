"""The maximum that pooling takes. Where elements tie, `np.max` shares the gradient, but PyTorch's pools do not."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.custom.rules import PassThrough
from bibun.ops.elementwise import where
from bibun.ops.extrema import reduce_max
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import ArrayType, Shape, Value
from bibun.ops.shaping import as_shape, kept, reduce_sum, shifted


def first_maximum(x: Value, axes: Shape) -> Value:
    """The maximum over `axes`, whose derivative is that of the first element to reach it."""
    return _from_first(reduce_max(without_derivatives(x), axes=axes, keepdims=False), x, axes=axes)


class _FromFirst(PassThrough):
    """Its operands are a maximum, and the array that it was taken of."""

    name = "max"
    selects = True

    def evaluate(self, peak: Value, x: Value, axes: Shape) -> Value:
        return peak

    def abstract_eval(self, peak: ArrayType, x: ArrayType, axes: Shape) -> ArrayType:
        return peak

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, axes: Shape) -> Value:
        return reduce_sum(where(_is_first(operands[1], result, axes), tangents[1], 0), axes=axes, keepdims=False)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value, axes: Shape) -> list[Value]:
        x = operands[1]
        return [None, where(_is_first(x, result, axes), as_shape(gradient, kept(x.shape, axes)), 0)]

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return False, True, True

    def batch(self, batched: Sequence[bool], peak: Value, x: Value, axes: Shape) -> Value:
        return self(peak, x, axes=shifted(axes))


def _is_first(x: Value, peak: Value, axes: Shape) -> Value:
    """Earlier places rank higher, so the highest rank among the winners is the first one's."""
    places = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    ranks = np.arange(math.prod(places), 0, -1, dtype=np.promote_types(x.dtype, np.float32)).reshape(places)
    winners = (x == as_shape(peak, kept(x.shape, axes))) | (x != x)
    return ranks == reduce_max(winners * ranks, axes=axes, keepdims=True)


_from_first = _FromFirst()
