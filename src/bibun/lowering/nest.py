"""A loop nest: what one kernel computes, apart from where its arrays lie."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from bibun.lowering.indices import Index
from bibun.lowering.memory import Shortfall
from bibun.ops.primitive import Shape

REDUCTIONS = {"sum": "add", "dot": "add", "cumsum": "add", "max": "maximum", "min": "minimum"}
"""Each with the operation that combines two partial results."""

Indirect: TypeAlias = tuple[tuple[int, int], ...]
"""For each index that is known only at run time: the axis along which it moves, and the access that loads it."""


class Operation(NamedTuple):
    """One step on single elements: "load", "literal", "cast", a reduction or an elementwise primitive's name."""

    name: str
    operands: tuple[int, ...]
    dtype: np.dtype
    detail: Any = None
    """For a load, the position of its buffer access; for a literal, its bytes."""


class Store(NamedTuple):
    operation: int
    access_id: int
    inner: bool = False
    """It is made inside the reduced loops."""
    accumulates: bool = False


class BufferAccess(NamedTuple):
    """An array that a nest reads or writes, before its layout is settled."""

    shape: Shape
    dtype: np.dtype
    at: Index
    strides: Shape | None
    """In elements. None for a new array, whose layout is free."""
    indirect: Indirect = ()
    copy_weight: float | None = None
    """How much of the cost of a copy in another layout falls on this nest. None if no copy will do."""
    preferred: Shape | None = None
    """The order of axes that would let a later reshape be a view."""
    shard_stride: int | None = None
    """The `Buffer.shard_stride` of the buffer that is read."""
    is_sharded: bool = False
    """Its first axis indexes the shards."""


class LoopNest(NamedTuple):
    """A nest whose layouts and schedule are still to be chosen."""

    lengths: Shape
    reduced: Shape
    operations: tuple[Operation, ...]
    stores: tuple[Store, ...]
    accesses: tuple[BufferAccess, ...]
    ordered: Shape = ()
    """Loops whose iterations may write the same element, so that they cannot run in parallel."""
    shard_loop: int | None = None
    """The loop that has one iteration for each shard."""
    shortfall: Shortfall | None = None


class Schedule(NamedTuple):
    """How a back end runs a loop nest."""

    strides: tuple[Shape, ...]
    """For each access. Where they differ from the array's own, the kernel works on a copy."""
    kernel: Any
    shard_strides: tuple[int, ...] = ()
    """For each access, where threads have private caches: its buffer's new `shard_stride`."""


def needed(operations: Sequence[Operation], roots: Sequence[int], *, inner: bool) -> list[int]:
    """What must be computed for `roots`, in order. Outside the reduced loops, reductions count as given."""
    wanted = set(roots)
    for number in range(max(roots, default=-1), -1, -1):
        if number in wanted and (inner or operations[number].name not in REDUCTIONS):
            wanted.update(operations[number].operands)
    return sorted(wanted)


def trimmed(nest: LoopNest) -> tuple[LoopNest, list[int]]:
    """The nest without dead operations; and the old positions of its remaining accesses."""
    kept = needed(nest.operations, [store.operation for store in nest.stores], inner=True)
    used = {nest.operations[n].detail for n in kept if nest.operations[n].name == "load"}
    used |= {store.access_id for store in nest.stores}
    access_ids = sorted(used | {via for access_id in used for _, via in nest.accesses[access_id].indirect})
    place = dict(zip(kept, itertools.count()))

    def renumbered(operation: Operation) -> Operation:
        detail = access_ids.index(operation.detail) if operation.name == "load" else operation.detail
        return operation._replace(operands=tuple(place[n] for n in operation.operands), detail=detail)

    return nest._replace(
        operations=tuple(renumbered(nest.operations[n]) for n in kept),
        stores=tuple(
            each._replace(operation=place[each.operation], access_id=access_ids.index(each.access_id))
            for each in nest.stores
        ),
        accesses=tuple(
            each._replace(indirect=tuple((axis, access_ids.index(via)) for axis, via in each.indirect))
            for each in (nest.accesses[access_id] for access_id in access_ids)
        ),
    ), access_ids
