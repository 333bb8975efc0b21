"""Estimates, in cycles, by which schedules are compared; and the search for the best register tile."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from bibun.backends.cpu.kernel import Kernel
from bibun.codegen.elementwise import LOWERING_RULES
from bibun.codegen.machine import Machine
from bibun.lowering.nest import REDUCTIONS, needed

GATHER, SCATTER, TRANSPOSE = 1.5, 3.0, 0.35
"""Cycles for each element."""
_VECTOR_LOAD, _SPLAT = 1.2, 0.5
_LATENCY = 4
_CACHED = 384 * 1024
"""The bytes that stay in a core's own cache while other data streams past."""
_CODE = 6
"""The penalty for each accumulator's code size: of tiles that run about equally fast, the smaller wins."""


def with_best_tile(kernel: Kernel, machine: Machine) -> Kernel:
    """The kernel, tiled, with its `cycles` estimated."""
    reductions = [n for n, operation in enumerate(kernel.operations) if operation.name in REDUCTIONS]
    body, body_accesses = _work(kernel, reductions, inner=True)
    final, final_accesses = _work(kernel, [], inner=False)
    results = math.prod(kernel.lengths[loop] for loop in kernel.outer)
    vectors = math.prod(kernel.trips(loop) for loop in kernel.outer)
    final += sum(_access(kernel, access_id, written) for access_id, written in final_accesses)
    if not reductions:
        return kernel._replace(
            cycles=vectors * (final + 0.5) + vectors / max(kernel.trips(kernel.outer[-1]), 1) if kernel.outer else final
        )

    depth = math.prod(kernel.trips(loop) for loop in kernel.inner)
    across_lanes = kernel.vector in kernel.inner
    accesses = [
        (kernel.accesses[access_id].loop_strides, _access(kernel, access_id, written))
        for access_id, written in body_accesses
    ]
    is_product = len(reductions) == 1 and body <= 0.5 and kernel.operations[reductions[0]].name == "dot"
    most = machine.registers if is_product else 4 // len(reductions) if body < 2 and depth >= 8 else 1
    best: tuple[float, int | None, int, int | None, int] = (math.inf, None, 1, None, 1)
    for rows, columns in _tile_loops(kernel):
        depends = tuple(
            (rows is not None and loop_strides[rows] != 0, columns is not None and loop_strides[columns] != 0, cost)
            for loop_strides, cost in accesses
        )
        height, width = (1 if loop is None else kernel.trips(loop) for loop in (rows, columns))
        cycles, r, c = _search(height, width, depth, body, depends, max(most, 1), across_lanes, machine.registers)
        cycles *= vectors / (height * width)
        # After a horizontal reduction, the epilogue handles at most four results at a time.
        cycles += results * final / min(c, 4) if across_lanes else vectors * final
        best = min(best, (cycles, rows, r, columns, c), key=lambda option: option[0])
    cycles, rows, r, columns, c = best
    tile = [(rows, r), (columns, c * (kernel.lanes if columns == kernel.vector else 1))]
    return _arranged(kernel._replace(tile=tuple((loop, n) for loop, n in tile if loop is not None), cycles=cycles))


def _arranged(kernel: Kernel) -> Kernel:
    """Put the tiled loops innermost. The inner one's operand is read again and again, so it should be small."""
    tiled = [loop for loop, step in kernel.tile if step > 1]
    if len(tiled) < 2:
        return kernel
    rows, columns = tiled
    reread = sum(
        access.dtype.itemsize
        * math.prod(kernel.lengths[each] for each in (columns, *kernel.inner) if access.loop_strides[each])
        for access in kernel.accesses
        if access.loop_strides[columns] and not access.loop_strides[rows]
    )
    # Results that stream through the cache leave less of it.
    streams = (
        math.prod(kernel.lengths[loop] for loop in kernel.outer) * len(kernel.stores) * 4 > 4 * _CACHED * kernel.shards
    )
    is_deep = math.prod(kernel.lengths[loop] for loop in kernel.inner) >= 32
    pair = (rows, columns) if reread <= (_CACHED / 3 if streams and is_deep else _CACHED) else (columns, rows)
    return kernel._replace(outer=(*(loop for loop in kernel.outer if loop not in tiled), *pair))


def _work(kernel: Kernel, reductions: Sequence[int], *, inner: bool) -> tuple[float, list[tuple[int, bool]]]:
    """The cycles of arithmetic in one iteration inside or outside the reduced loops, and its loads and stores."""
    stores = [store for store in kernel.stores if store.inner == inner]
    cycles, access_ids = 0.0, [(store.access_id, True) for store in stores]
    for number in needed(kernel.operations, [*reductions, *(store.operation for store in stores)], inner=inner):
        operation = kernel.operations[number]
        if operation.name == "load":
            access_ids.append((operation.detail, False))
        elif operation.name in LOWERING_RULES:
            cost = LOWERING_RULES[operation.name].cycles
            cycles += cost * kernel.lanes / 16 if cost >= 100 else cost
        elif operation.name != "literal":
            cycles += 0.5
    return cycles, access_ids


def _access(kernel: Kernel, access_id: int, written: bool) -> float:
    access, vector = kernel.accesses[access_id], kernel.vector
    if vector is None:
        return _SPLAT * (1 + written)
    if access.loop_strides[vector] in (0, 1) and (
        not any(kernel.accesses[via].loop_strides[vector] for _, via in access.indirect)
    ):
        return _VECTOR_LOAD if access.loop_strides[vector] else _SPLAT
    if access.is_shuffled(vector) and not written:
        return 2 * _VECTOR_LOAD
    return 8 + kernel.lanes * (SCATTER if written else GATHER)


def _tile_loops(kernel: Kernel) -> Iterator[tuple[int | None, int | None]]:
    # A tile along an overwriting loop would take its next rows before the loops within it have ended.
    barred = (kernel.vector, *kernel.overwriting[:-1])
    others = [loop for loop in reversed(kernel.outer[kernel.shards > 1 :]) if loop not in barred]
    if kernel.vector in kernel.outer:
        return ((rows, kernel.vector) for rows in others) if others else iter([(None, kernel.vector)])
    if len(others) < 2:
        return iter([(None, others[0] if others else None)])
    return ((rows, columns) for columns, rows in itertools.combinations(others, 2))


@functools.lru_cache(maxsize=4096)
def _search(
    height: int,
    width: int,
    depth: int,
    arithmetic: float,
    accesses: tuple[tuple[bool, bool, float], ...],
    most: int,
    across_lanes: bool,
    registers: int,
) -> tuple[float, int, int]:
    """The cycles, rows and columns of the best tile. An access is: varies by row, varies by column, its cost."""

    @functools.cache
    def one(r: int, c: int) -> float:
        compute = arithmetic * r * c
        memory = sum(cost * (r if by_row else 1) * (c if by_column else 1) for by_row, by_column, cost in accesses)
        step = max(compute, memory, _LATENCY) + 0.15 * min(compute, memory) + 0.3
        return depth * step + 10 + r * c * (2 if across_lanes else 0.5) + 8 * across_lanes

    def whole(r: int, c: int) -> float:
        # A remainder tile is more code to compile, so sizes that divide evenly are favoured.
        return (1 + 0.015 * (height % r > 0) + 0.015 * (width % c > 0)) * sum(
            row_count * column_count * one(rows, columns) + _CODE * (rows * columns + 10)
            for rows, row_count in ((r, height // r), (height % r, 1))
            for columns, column_count in ((c, width // c), (width % c, 1))
            if rows and columns
        )

    shapes = [
        (r, c)
        for c in range(1, min(width, 8) + 1)
        for r in range(1, min(height, 16, most // c) + 1)
        if r * c + c + 2 <= registers
    ]
    return min((whole(r, c), r, c) for r, c in shapes)
