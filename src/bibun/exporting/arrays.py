"""Rules for the primitives that move, select, reduce and sort elements."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.exporting.elementwise import select
from bibun.exporting.graph import Graph, Tensor, Unsupported, exports
from bibun.lowering.slices import uninitialized
from bibun.ops.counting import iota, size_value
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice, scratch
from bibun.ops.gathering import INDEX, check_index, gather, scatter
from bibun.ops.primitive import Shape
from bibun.ops.sequences import argsort, cumsum, sort
from bibun.ops.shaping import broadcast, cast, reshape, transpose
from bibun.ops.sizes import is_same
from bibun.ops.views import Ravel
from bibun.ops.windows import Region, Walk, concatenate, window
from bibun.tape.tape import Node

exports(reshape, Ravel)(lambda graph, node, x, **_: graph.reshape(x, node.type.shape))
exports(transpose)(lambda graph, node, x, axes: graph.transpose(x, axes))
exports(broadcast)(lambda graph, node, x, shape: graph.add("Expand", x, shape))
exports(cast)(lambda graph, node, x, dtype: x.astype(dtype))
exports(concatenate)(lambda graph, node, *parts, axis: graph.add("Concat", *parts, axis=axis))
exports(scratch, uninitialized)(lambda graph, node, *_, **__: graph.zeros(node.type.shape, node.type.dtype))
exports(size_value)(lambda graph, node, size: graph.lift(size))
exports(iota)(lambda graph, node, size: graph.count(size))
exports(gather)(lambda graph, node, x, index: graph.add("Gather", x, index))
exports(cumsum)(lambda graph, node, x, axis: graph.add("CumSum", x.widened(), axis))


# Regions.


def _starts(graph: Graph, region: Region, axes: Shape, shifts: Sequence[Tensor]) -> list[Any]:
    starts: list[Any] = list(region.start)
    for axis, shift in zip(axes, shifts, strict=True):
        starts[axis] = shift if is_same(starts[axis], 0) else shift + starts[axis]
    return starts


def walks_along(region: Region, axis: int) -> list[int]:
    return [at for at, walk in enumerate(region.walks) if walk.axis == axis]


def _is_whole(region: Region, axis: int, start: Any, length: Any) -> bool:
    walks = [region.walks[at] for at in walks_along(region, axis)]
    is_first = type(start) is int and start == 0
    return is_first and len(walks) == 1 and is_same(walks[0].step, 1) and is_same(walks[0].length, length)


def _positions(graph: Graph, start: Any, walks: Sequence[Walk]) -> Tensor:
    """With an axis for each walk."""
    found = graph.lift(start)
    for walk in walks:
        found = graph.add("Unsqueeze", found, [-1]) + graph.count(walk.length) * walk.step
    return found


@exports(window, dynamic_slice)
def read(graph: Graph, node: Any, x: Tensor, *shifts: Tensor, region: Region, axes: Shape = ()) -> Tensor:
    """One axis at a time, so that the indices of a sliding window stay few."""
    shape = x.shape
    order: list[int] = []
    for axis, start in reversed(list(enumerate(_starts(graph, region, axes, shifts)))):
        order[:0] = own = walks_along(region, axis)
        walks = [region.walks[at] for at in own]
        if _is_whole(region, axis, start, shape[axis]):
            continue
        if len(walks) == 1 and type(step := walks[0].step) is int and step > 0:
            x = graph.add("Slice", x, [start], [start + step * walks[0].length], [axis], [step])
        else:
            x = graph.add("Gather", x, _positions(graph, start, walks), axis=axis)
    return graph.transpose(x, np.argsort(order).tolist())


@exports(dynamic_update_slice)
def write(
    graph: Graph, node: Node, base: Tensor, part: Tensor, *shifts: Tensor, region: Region, add: bool, axes: Shape = ()
) -> Tensor:
    shape, starts = base.shape, _starts(graph, region, axes, shifts)
    is_box = [(walk.axis, is_same(walk.step, 1)) for walk in region.walks] == [(at, True) for at in range(len(shape))]
    if is_box and shape and not shifts and not add and (fill := _fill(base)) is not None:
        after = [n - start - length for n, start, length in zip(shape, starts, region.shape, strict=True)]
        wide = part.widened()
        return graph.add("Pad", wide, [*starts, *after], graph.lift(fill, wide.dtype))
    whole = [axis for axis, n in enumerate(shape) if _is_whole(region, axis, starts[axis], n)]
    indexed = [axis for axis in range(len(shape)) if axis not in whole]
    strides = {axis: math.prod(shape[later] for later in indexed if later > axis) for axis in indexed}
    walks = [region.walks[at] for axis in indexed for at in walks_along(region, axis)]
    first = sum(graph.lift(starts[axis]) * strides[axis] for axis in indexed)
    index = _positions(graph, first, [walk._replace(step=walk.step * strides[walk.axis]) for walk in walks])
    rows = graph.transpose(part, [at for axis in indexed + whole for at in walks_along(region, axis)])
    width, height = (math.prod(shape[axis] for axis in each) for each in (whole, indexed))
    table = graph.reshape(graph.transpose(base, indexed + whole), (height, width))
    table = _scattered(graph, table, index, rows, (math.prod(walk.length for walk in walks), width), add)
    table = graph.reshape(table, [shape[axis] for axis in indexed + whole])
    return graph.transpose(table, np.argsort(indexed + whole).tolist())


def _fill(x: Tensor) -> Any:
    """The number that fills it, if that is known."""
    source = x.operands[0] if x.node.primitive is broadcast else x
    return source.value.item() if source.value is not None and source.value.size == 1 else None


def _scattered(graph: Graph, table: Tensor, index: Tensor, rows: Tensor, shape: Shape, add: bool) -> Tensor:
    index, rows = graph.reshape(index, (shape[0], 1)), graph.reshape(rows, shape)
    if not add:
        return graph.add("ScatterND", table, index, rows)
    # ONNX Runtime's threads race in ScatterND where an index repeats.
    return graph.add(
        "ScatterElements", table.widened(), graph.add("Expand", index, shape), rows.widened(), reduction="add"
    )


# Arrays of indices.


@exports(scatter)
def _scatter(graph: Graph, node: Node, base: Tensor, index: Tensor, rows: Tensor, add: bool) -> Tensor:
    height, shape = base.shape[0], (math.prod(index.shape), math.prod(base.shape[1:]))
    if not add and index.shape:  # ONNX leaves open which of several writes stays, so all write the last one's row.
        index = graph.reshape(index, shape[:1])
        last = graph.add(
            "ScatterElements", graph.zeros((height,), INDEX), index, graph.count(shape[0]), reduction="max"
        )
        rows = graph.add("Gather", graph.reshape(rows, shape), graph.add("Gather", last, index))
    return graph.reshape(
        _scattered(graph, graph.reshape(base, (height, shape[1])), index, rows, shape, add), base.shape
    )


@exports(check_index)
def _check_index(graph: Graph, node: Node, index: Tensor, size: Any, wrap: bool, message: str, **_: Any) -> Tensor:
    positions = index.astype(INDEX)
    if wrap and index.dtype.kind == "i":
        positions = select(positions < 0, positions + size, positions)
    text = message.format(index="given", size=size if type(size) is int else "known at run time")
    return positions + graph.check((positions < 0) | (positions >= size), text)


# Sorting.


@exports(argsort)
def _argsort(graph: Graph, node: Node, x: Tensor, axis: int, kind: Any) -> Tensor:
    """`TopK` is stable, but has no place for NaN. A second pass moves those to the end."""
    if x.dtype == np.uint64:
        raise Unsupported("of uint64")

    def order_of(keys: Tensor) -> Tensor:
        inputs = [keys, graph.vector([x.shape[axis]])]
        return graph.add_many("TopK", inputs, [keys.dtype, INDEX], axis=axis, largest=0)[1]

    if x.dtype.kind != "f":
        return order_of(x.widened())
    is_nan = np.isnan(x.widened())
    order = order_of(select(is_nan, np.inf, x.widened()))
    second = order_of(graph.add("GatherElements", is_nan, order, axis=axis).astype(INDEX))
    return graph.add("GatherElements", order, second, axis=axis)


@exports(sort)
def _sort(graph: Graph, node: Node, x: Tensor, kind: Any) -> Tensor:
    return graph.add("GatherElements", x, _argsort(graph, node, x, -1, kind), axis=-1)
