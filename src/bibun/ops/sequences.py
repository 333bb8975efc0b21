"""Primitives that run along one axis: the running sum and the sorting order."""

from typing import Any

import numpy as np

from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType, Linear, Primitive, Value
from bibun.ops.windows import slice_along


class Cumsum(Linear):
    """The dtype stays."""

    name = "cumsum"

    def evaluate(self, x: Value, axis: int) -> Value:
        return np.add.accumulate(x, axis, x.dtype)

    def infer(self, x: ArrayType, axis: int) -> ArrayType:
        return ArrayType(x.shape, x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, axis: int) -> Value:
        return slice_along(cumsum(slice_along(gradient, axis, None, step=-1), axis=axis), axis, None, step=-1)

    def batch(self, batched: Any, x: Value, axis: int) -> Value:
        return cumsum(x, axis=axis + 1)


class Argsort(Primitive):
    """Stable, with NaN last."""

    name = "argsort"

    def evaluate(self, x: Value, axis: int) -> Value:
        return np.argsort(x, axis, stable=True).astype(INDEX, copy=False)

    def infer(self, x: ArrayType, axis: int) -> ArrayType:
        return ArrayType(x.shape, INDEX)

    def push(self, *arguments: Any, axis: int) -> None:
        return None

    def batch(self, batched: Any, x: Value, axis: int) -> Value:
        return argsort(x, axis=axis + 1)


cumsum, argsort = Cumsum(), Argsort()
