"""Primitives that read and write a region whose start is known only at run time.

The `region` is static. Each of the last operands is an int64 scalar that shifts it along the matching one of `axes`,
which ascend. The shifted region is known to lie inside the array: `check_index` sees to that beforehand.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops.gathering import INDEX, gather, scatter
from bibun.ops.primitive import ArrayType, Primitive, Shape, Value, Wrapper, zeros
from bibun.ops.shaping import align_batch, as_shape, batch_all, shifted
from bibun.ops.windows import Region, Walk, filled, place, window


def moved(region: Region, axes: Shape, shifts: Sequence[Value]) -> Region:
    """The region itself, once its shifts are known."""
    start = list(region.start)
    for axis, shift in zip(axes, shifts, strict=True):
        start[axis] += int(shift)
    return region._replace(start=tuple(start))


def _are_known(shifts: Sequence[Value]) -> bool:
    return not any(isinstance(shift, Wrapper) for shift in shifts)


class DynamicSlice(Primitive):
    """`window`, with shifts. Operands: the array, then the shifts."""

    name = "dynamic_slice"
    selects = True

    def __call__(self, *operands: Value, **params: Any) -> Value:
        x, *shifts = operands
        if isinstance(x, Wrapper) and _are_known(shifts):  # The gradient of a window is sparse.
            return window(x, region=moved(params["region"], params["axes"], shifts))
        return super().__call__(*operands, **params)

    def evaluate(self, x: Value, *shifts: Value, region: Region, axes: Shape) -> Value:
        return window.evaluate(x, moved(region, axes, shifts)).copy("K")

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype] + [INDEX] * (len(types) - 1)

    def abstract_eval(self, x: ArrayType, *shifts: ArrayType, region: Region, axes: Shape) -> ArrayType:
        return window.abstract_eval(x, region)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, *[True] * (len(wanted) - 1), False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        return dynamic_slice(tangents[0], *operands[1:], **params)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value, **params: Any) -> list[Value]:
        x, *shifts = operands
        return [dynamic_update_slice(zeros(x), gradient, *shifts, add=True, **params)] + [None] * len(shifts)

    def batch(self, batched: Sequence[bool], x: Value, *shifts: Value, region: Region, axes: Shape) -> Value:
        if not any(batched[1:]):
            return dynamic_slice(x, *shifts, region=region.batched(x.shape[0]), axes=shifted(axes))
        return gather(*as_rows(x, batched[0], batch_all(batched[1:], shifts), region, axes))


class DynamicUpdateSlice(Primitive):
    """`place`, with shifts. Operands: the base, the part that is written or added, then the shifts."""

    name = "dynamic_update_slice"
    selects = True

    def __call__(self, *operands: Value, **params: Any) -> Value:
        base, part, *shifts = operands
        if _are_known(shifts):
            return place(base, part, region=moved(params["region"], params["axes"], shifts), add=params["add"])
        return super().__call__(*operands, **params)

    def evaluate(self, base: Value, part: Value, *shifts: Value, region: Region, axes: Shape, add: bool) -> Value:
        return place.evaluate(base, part, moved(region, axes, shifts), add)

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype] * 2 + [INDEX] * (len(types) - 2)

    def abstract_eval(
        self, base: ArrayType, part: ArrayType, *shifts: ArrayType, region: Region, axes: Shape, add: bool
    ) -> ArrayType:
        return place.abstract_eval(base, part, region, add)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, False, *[True] * (len(wanted) - 2), False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        return dynamic_update_slice(*filled(tangents[:2], operands[:2]), *operands[2:], **params)

    def vjp(
        self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Any, add: bool, **where: Any
    ) -> list[Value]:
        _, part, *shifts = operands
        to_base = gradient
        if wanted[0] and not add:
            to_base = dynamic_update_slice(gradient, zeros(part), *shifts, add=False, **where)
        return [to_base, dynamic_slice(gradient, *shifts, **where) if wanted[1] else None] + [None] * len(shifts)

    def batch(self, batched: Sequence[bool], *operands: Value, region: Region, axes: Shape, add: bool) -> Value:
        base, part, *shifts = batch_all(batched, operands)
        if not any(batched[2:]):
            region = region.batched(base.shape[0])
            return dynamic_update_slice(base, part, *operands[2:], region=region, axes=shifted(axes), add=add)
        return as_shape(scatter(*as_rows(base, True, shifts, region, axes), part, add=add), base.shape)


class Scratch(Primitive):
    """Zeros, of which only the elements that are written later will be read, so that compiled code need not fill them.

    Its operands are the integers that say how much will be written. `serial` tells apart those of one tape.
    """

    name = "scratch"

    def evaluate(self, *lengths: Value, kind: ArrayType, serial: int) -> Value:
        return np.zeros(kind.shape, kind.dtype)

    def abstract_eval(self, *lengths: ArrayType, kind: ArrayType, serial: int) -> ArrayType:
        return kind

    def jvp(self, *arguments: Any, **params: Any) -> None:
        return None

    def batch(self, batched: Sequence[bool], *lengths: Value, kind: ArrayType, serial: int) -> Value:
        return zeros(kind._replace(shape=(len(batch_all(batched, lengths)[0]), *kind.shape)))


dynamic_slice, dynamic_update_slice, scratch = DynamicSlice(), DynamicUpdateSlice(), Scratch()


def as_rows(x: Value, is_batched: bool, shifts: Sequence[Value], region: Region, axes: Shape) -> tuple[Value, Value]:
    """For a batch of shifts: `x` as a table of the rows that the region takes whole, and the index of its rows."""
    shape, walks = x.shape[is_batched:], list(region.walks)
    split = len(shape)
    while split - 1 > axes[-1] and walks and walks[-1] == Walk(split - 1, 1, shape[split - 1]):
        split -= 1
        walks.pop()
    count = math.prod(shape[:split])
    strides = [math.prod(shape[axis + 1 : split]) for axis in range(split)]
    within: Value = np.int64(sum(start * stride for start, stride in zip(region.start, strides, strict=False)))
    for walk in walks:
        within = np.add.outer(within, np.arange(walk.length, dtype=INDEX) * walk.step * strides[walk.axis])
    first = sum(shift * strides[axis] for axis, shift in zip(axes, shifts, strict=True))
    if is_batched:
        first, count = first + np.arange(x.shape[0]) * count, x.shape[0] * count
    return as_shape(x, (count, *shape[split:])), align_batch(first, len(walks)) + within
