"""Two primitives that keep Python loops in step with recorded ones."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.ops.primitive import ArrayType, Linear, Primitive, Value, zeros
from bibun.ops.shaping import transpose
from bibun.tape.tracing import Traced


class Unstack(Primitive):
    """All the rows of an array. Taking them one by one would give each a gradient as large as the whole."""

    name = "unstack"
    multiple = selects = True

    def evaluate(self, x: Value) -> tuple[Value, ...]:
        return tuple(x.copy())

    def abstract_eval(self, x: ArrayType) -> tuple[ArrayType, ...]:
        return (ArrayType(x.shape[1:], x.dtype),) * x.shape[0]

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, False)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Any) -> tuple[Value, ...]:
        return self(tangents[0])

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        return [np.stack([zeros(row) if g is None else g for g, row in zip(gradients, result, strict=True)])]

    def batch(self, batched: Any, x: Value) -> tuple[Value, ...]:
        return self(swap_leading(x))


class Barrier(Linear):
    """The identity, but that reverse mode raises `error` on reaching it. It leaves nothing on a tape."""

    name = "barrier"

    def __call__(self, *operands: Value, **params: Any) -> Value:
        (x,) = operands
        return x.snapshot() if isinstance(x, Traced) else super().__call__(x, **params)

    def evaluate(self, x: Value, **params: Any) -> Value:
        return x.copy()

    def transpose(self, gradient: Value, x: ArrayType, error: type[Exception], message: str) -> NoReturn:
        raise error(message)

    def batch(self, batched: Any, x: Value, **params: Any) -> Value:
        return self(x, **params)


unstack, barrier = Unstack(), Barrier()


def swap_leading(x: Value) -> Value:
    """Exchange the batch's axis and the loop's."""
    return transpose(x, axes=(1, 0, *range(2, len(x.shape))))
