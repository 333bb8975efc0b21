"""A loop nest: what one kernel computes, apart from where its arrays lie."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.lowering.indices import Index
from bibun.ops.primitive import Shape

REDUCTIONS = {"sum": "add", "dot": "add", "cumsum": "add", "max": "maximum", "min": "minimum"}
"""Each with the operation that combines two partial results."""


class Operation(NamedTuple):
    """One step on single elements: "load", "literal", "cast", a reduction or an elementwise primitive's name."""

    name: str
    operands: tuple[int, ...]
    dtype: np.dtype
    detail: Any = None
    """A load's port, or a literal's bytes."""


class Store(NamedTuple):
    operation: int
    port: int
    inner: bool = False
    """It is made inside the reduced loops."""
    accumulates: bool = False


class Port(NamedTuple):
    """An array that a nest reads or writes, before its layout is settled."""

    shape: Shape
    dtype: np.dtype
    at: Index
    strides: Shape | None
    """In elements. None for a new array, whose layout is free."""
    via: int | None = None
    """The port whose element is this one's position along its first axis."""
    copy_weight: float | None = None
    """How much of the cost of a copy in another layout falls on this nest. None if no copy will do."""
    preferred: Shape | None = None
    """The order of axes that would let a later reshape be a view."""
    spacing: int | None = None
    """That of the buffer that is read."""
    in_pieces: bool = False
    """Its first axis has one entry for each part."""


class Sketch(NamedTuple):
    """A nest whose layouts and schedule are still to be chosen."""

    lengths: Shape
    reduced: Shape
    operations: tuple[Operation, ...]
    stores: tuple[Store, ...]
    ports: tuple[Port, ...]
    ordered: Shape = ()
    """Loops whose steps may write the same element, so that they cannot be shared among threads."""
    shared: int | None = None
    """A loop that has one step for each part."""


class Plan(NamedTuple):
    """A device's way of running a sketch."""

    strides: tuple[Shape, ...]
    """For each port. Where they differ from the port's own, a copy stands in for it."""
    kernel: Any
    spacings: tuple[int, ...] = ()
    """For each port, on a device whose threads have caches of their own: what its buffer's `spacing` becomes."""


def needed(operations: Sequence[Operation], roots: Sequence[int], *, inner: bool) -> list[int]:
    """What must be computed for `roots`, in order. Outside the reduced loops, reductions count as given."""
    wanted = set(roots)
    for number in range(max(roots, default=-1), -1, -1):
        if number in wanted and (inner or operations[number].name not in REDUCTIONS):
            wanted.update(operations[number].operands)
    return sorted(wanted)


def trimmed(sketch: Sketch) -> tuple[Sketch, list[int]]:
    """The sketch without what its stores do not need; and the numbers that its remaining ports had."""
    kept = needed(sketch.operations, [store.operation for store in sketch.stores], inner=True)
    used = {sketch.operations[n].detail for n in kept if sketch.operations[n].name == "load"}
    used |= {store.port for store in sketch.stores}
    ports = sorted(used | {via for port in used if (via := sketch.ports[port].via) is not None})
    place = dict(zip(kept, itertools.count()))

    def renumbered(operation: Operation) -> Operation:
        detail = ports.index(operation.detail) if operation.name == "load" else operation.detail
        return operation._replace(operands=tuple(place[n] for n in operation.operands), detail=detail)

    return sketch._replace(
        operations=tuple(renumbered(sketch.operations[n]) for n in kept),
        stores=tuple(
            each._replace(operation=place[each.operation], port=ports.index(each.port)) for each in sketch.stores
        ),
        ports=tuple(
            each if each.via is None else each._replace(via=ports.index(each.via))
            for each in (sketch.ports[port] for port in ports)
        ),
    ), ports
