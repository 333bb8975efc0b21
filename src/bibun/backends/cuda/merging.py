"""Merges neighbouring elementwise kernels. A small one costs a GPU about a microsecond, whatever it does."""

import math

from bibun.backends.cuda.grids import Grid
from bibun.codegen.elements import StridedAccess
from bibun.lowering.memory import Buffer, Launch, Step, blocks_of, dense_strides
from bibun.ops.primitive import Shape

_MOST_OPERATIONS = 200


def merge_kernels(steps: list[Step]) -> None:
    merged: list[Step] = []
    for step in steps:
        for block in blocks_of(step):
            merge_kernels(block)
        last = merged[-1] if merged else None
        if isinstance(last, Launch) and isinstance(step, Launch) and (both := _merged(last, step)):
            merged[-1] = both
        else:
            merged.append(step)
    steps[:] = merged


def _merged(first: Launch, second: Launch) -> Launch | None:
    """One kernel for both, if each thread would depend only on its own elements."""
    one, other = first.kernel, second.kernel
    if not (_is_elementwise(one) and _is_elementwise(other) and math.prod(one.lengths) == math.prod(other.lengths)):
        return None
    finer = max(one, other, key=lambda grid: len(grid.parallel))
    if len(one.operations + other.operations) > _MOST_OPERATIONS or any(
        len(grid.parallel) > 1 and grid.lengths != finer.lengths for grid in (one, other)
    ):
        return None
    accesses, views = (*_on_loops(one, finer.lengths), *_on_loops(other, finer.lengths)), first.views + second.views
    count, operations = len(one.accesses), list(one.operations)
    values = {store.access_id: store.operation for store in one.stores}
    written = {*values, *(count + store.access_id for store in other.stores)}
    forwarded = {}
    for earlier in range(count):
        for later in range(count, len(views)):
            a, b = views[earlier], views[later]
            if _root(a.buffer) is _root(b.buffer) and (earlier in written or later in written):
                if (a.buffer, a.offset, accesses[earlier]) != (b.buffer, b.offset, accesses[later]):
                    return None
                if earlier in values:
                    forwarded[later] = values[earlier]
    moved: list[int] = []
    for operation in other.operations:
        detail = count + operation.detail if operation.name == "load" else operation.detail
        if operation.name == "load" and detail in forwarded:
            moved.append(forwarded[detail])
        else:
            moved.append(len(operations))
            operations.append(operation._replace(operands=tuple(moved[n] for n in operation.operands), detail=detail))
    stores = [each._replace(operation=moved[each.operation], access_id=count + each.access_id) for each in other.stores]
    grid = finer._replace(operations=tuple(operations), stores=(*one.stores, *stores), accesses=accesses)
    return Launch(grid, views, second.site)


def _is_elementwise(kernel: object) -> bool:
    if not isinstance(kernel, Grid) or kernel.term or kernel.spread or kernel.inner or kernel.serial or kernel.atomic:
        return False
    return not any(each.indirect for each in kernel.accesses) and not any(each.accumulates for each in kernel.stores)


def _on_loops(grid: Grid, lengths: Shape) -> tuple[StridedAccess, ...]:
    """Its accesses in a nest of these lengths, which are its own unless it has at most one loop."""
    if len(grid.parallel) > 1:
        return grid.accesses
    dense = [stride * (n > 1) for n, stride in zip(lengths, dense_strides(lengths), strict=True)]
    steps = (math.prod(access.loop_strides[loop] for loop in grid.parallel) for access in grid.accesses)
    return tuple(
        access._replace(loop_strides=tuple(step * stride for stride in dense))
        for access, step in zip(grid.accesses, steps, strict=True)
    )


def _root(buffer: Buffer) -> Buffer:
    return buffer if buffer.within is None else _root(buffer.within)
