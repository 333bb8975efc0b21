"""The largest and the smallest element along axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.primitive import Shape, Value
from bibun.ops.shaping import Reduction, as_shape, cast, kept, reduce_sum


class Extremum(Reduction):
    """Elements that tie for the extremum share its derivative equally."""

    selects = True

    def __init__(self, name: str, combine: np.ufunc) -> None:
        self.name, self.combine = name, combine

    def jvp(
        self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, axes: Shape, keepdims: bool
    ) -> Value:
        winners, count = _winners(operands[0], result, axes)
        return as_shape(reduce_sum(where(winners, tangents[0], 0), axes=axes, keepdims=True) / count, result.shape)

    def vjp(
        self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value, axes: Shape, keepdims: bool
    ) -> list[Value]:
        winners, count = _winners(operands[0], result, axes)
        return [where(winners, as_shape(gradient, count.shape) / count, 0)]


def _winners(x: Value, result: Value, axes: Shape) -> tuple[Value, Value]:
    winners = (x == as_shape(result, kept(x.shape, axes))) | (x != x)
    return winners, reduce_sum(cast(winners, dtype=x.dtype), axes=axes, keepdims=True)


reduce_max = Extremum("max", np.maximum)
reduce_min = Extremum("min", np.minimum)
