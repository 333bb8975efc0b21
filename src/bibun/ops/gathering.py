"""Primitives that read and write at positions known only at run time. All index the first axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.primitive import ArrayType, Primitive, Value, Wrapper, zeros
from bibun.ops.shaping import align_batch, batch_all, reshape
from bibun.ops.windows import filled

INDEX = np.dtype(np.int64)


class CheckIndex(Primitive):
    """Integers as int64 positions in `range(size)`, or an `IndexError`. Negative ones count from the end if `wrap`.

    `message` is a template with the fields `index` and `size`.
    """

    name = "check_index"
    effectful = only_raises = True

    def evaluate(self, index: Value, size: int, wrap: bool, message: str, error: type = IndexError) -> Value:
        index = np.asarray(index)
        positions = index.astype(INDEX)
        if np.maximum.reduce(positions.view(np.uint64), None, initial=0) < size:  # A negative one would be huge.
            return positions
        low, high = (index.min(), index.max()) if index.size else (0, -1)
        if low < -size * wrap or high >= size:
            raise error(message.format(index=high if high >= size else low, size=size))
        return positions % size if low < 0 else positions

    def abstract_eval(self, index: ArrayType, **params: Any) -> ArrayType:
        return ArrayType(index.shape, INDEX)

    def batch(self, batched: Any, index: Value, **params: Any) -> Value:
        return check_index(index, **params)


class Gather(Primitive):
    """`x[index]`, for an int64 `index` that is known to be in range."""

    name = "gather"
    selects = True

    def evaluate(self, x: Value, index: Value) -> Value:
        return x.take(index, axis=0)

    def abstract_eval(self, x: ArrayType, index: ArrayType) -> ArrayType:
        return ArrayType(index.shape + x.shape[1:], x.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
        return gather(tangents[0], operands[1])

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value) -> list[Value]:
        return [scatter(zeros(operands[0]), operands[1], gradient, add=True), None]

    def batch(self, batched: Sequence[bool], x: Value, index: Value) -> Value:
        return gather(*_flatten_batch(*batch_all(batched, (x, index)))) if batched[0] else gather(x, index)


class Scatter(Primitive):
    """A copy of `base` with `rows` written or added at `index`. Where a write repeats an index, the last one stays."""

    name = "scatter"
    selects = True

    def evaluate(self, base: Value, index: Value, rows: Value, add: bool) -> Value:
        result = np.array(base, order="C")
        if add:
            # NumPy's quick way with ufunc.at is for vectors only.
            width = math.prod(result.shape[1:])
            places = index if width == 1 else np.add.outer(index * width, np.arange(width))
            np.add.at(result.reshape(-1), np.ravel(places), np.ravel(rows))
        else:
            result[np.asarray(index, order="C")] = rows  # NumPy would write in the order of the memory.
        return result

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype, INDEX, types[0].dtype]

    def abstract_eval(self, base: ArrayType, index: ArrayType, rows: ArrayType, add: bool) -> ArrayType:
        if rows.shape != (needed := index.shape + base.shape[1:]):
            raise ValueError(f"cannot write an array of shape {rows.shape} into a selection of shape {needed}.")
        return ArrayType(base.shape, base.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True, False, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, add: bool) -> Value:
        base, _, rows = filled(tangents, operands)
        return scatter(base, operands[1], rows, add=add)

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Any, add: bool) -> list:
        base, index, rows = operands
        to_rows = gather(gradient, index) if wanted[2] else None
        if add:
            return [gradient, None, to_rows]
        if wanted[2] and math.prod(index.shape) > 1:
            writers = np.arange(math.prod(index.shape)).reshape(index.shape)
            stayed = gather(scatter(np.zeros(base.shape[0], INDEX), index, writers, add=False), index) == writers
            to_rows = where(reshape(stayed, shape=index.shape + (1,) * (len(base.shape) - 1)), to_rows, 0)
        return [scatter(gradient, index, zeros(rows), add=False) if wanted[0] else None, None, to_rows]

    def batch(self, batched: Sequence[bool], *operands: Value, add: bool) -> Value:
        base, index, rows = batch_all(batched, operands)
        return reshape(scatter(*_flatten_batch(base, index), rows, add=add), shape=base.shape)


check_index, gather, scatter = CheckIndex(), Gather(), Scatter()


def require(condition: Value, message: str, error: type[Exception] = ValueError) -> None:
    """Raise the error unless all are true. On a tape this is a run-time check."""
    if isinstance(condition, Wrapper):
        template = message.replace("{", "{{").replace("}", "}}")
        check_index(where(condition, 0, 1), size=1, wrap=False, message=template, error=error)
    elif not np.all(condition):
        raise error(message)


def _flatten_batch(x: Value, index: Value) -> tuple[Value, Value]:
    """Lay a batch's examples end to end, and point each index into its own."""
    size, length, *rest = x.shape
    starts = align_batch(np.arange(size) * length, len(index.shape) - 1)
    return reshape(x, shape=(size * length, *rest)), index + starts
