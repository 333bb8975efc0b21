"""Chooses how a nest is spread over a GPU's threads."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from bibun.backends.cuda.grids import Grid
from bibun.codegen.elements import StridedAccess
from bibun.codegen.support import has_kernel
from bibun.lowering.indices import address
from bibun.lowering.memory import dense_strides
from bibun.lowering.nest import REDUCTIONS, LoopNest, Schedule, needed
from bibun.ops.primitive import Shape
from bibun.tape.tape import Node, Tape

_THREADS = 128
_EACH = 4
"""The elements that a thread takes of a large array. With one, blocks would end faster than they can be started."""
_TILES = ((1, 1), (1, 4), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8))
_MOST_TILED_OPERATIONS = 1024
_RESIDENT = 270_000
"""A large GPU holds about this many threads at once, in this many processors."""
_PROCESSORS = 132
_SHARED_BYTES = 44 * 1024
_UNROLL, _UNROLLED_OPERATIONS = 8, 400


class CudaScheduler(NamedTuple):
    to_library: Callable[[Node, Tape], bool]
    blocks_sums: bool = False

    def is_native(self, node: Node, tape: Tape) -> bool:
        return has_kernel(node, tape, on_host=False) and not self.to_library(node, tape)

    def schedule(self, nest: LoopNest) -> Schedule:
        return _schedule(nest)


@functools.lru_cache(maxsize=2048)
def _schedule(nest: LoopNest) -> Schedule:
    strides = tuple(dense_strides(p.shape, p.preferred) if p.strides is None else p.strides for p in nest.accesses)
    accesses = tuple(
        StridedAccess.of(access, own, address(access.at, own, len(nest.lengths))[1])
        for access, own in zip(nest.accesses, strides, strict=True)
    )
    added = [accesses[store.access_id].dtype for store in nest.stores if store.accumulates]
    atomic = bool(nest.ordered) and any(dtype.itemsize >= 4 for dtype in added)
    serial = () if atomic else tuple(sorted(nest.ordered))
    nest, merged = _merge_loops(nest, accesses)
    accesses = tuple(
        each._replace(loop_strides=tuple(0 if n in merged else x for n, x in enumerate(each.loop_strides)))
        for each in accesses
    )
    grid = Grid(
        nest.lengths, nest.operations, nest.stores, accesses, (), serial, (), (), (), atomic, 1, _THREADS, False
    )
    order = [loop for loop in _by_contiguity(grid, nest.reduced) if loop not in merged]
    grid = grid._replace(
        parallel=tuple(loop for loop in order if loop not in nest.reduced and loop not in serial),
        spread=tuple(loop for loop in order if loop in nest.reduced),
        adjacent=bool(order) and order[0] in nest.reduced,
    )
    return Schedule(strides, fastest(grid))


def fastest(grid: Grid) -> Grid:
    """The sizes for a grid whose reduced loops are all still in `spread`."""
    if grid.spread:
        return min(_candidates(grid), key=_nanoseconds)
    loops = [loop for loop in grid.parallel if grid.lengths[loop] >= _EACH]
    if grid.tiles > 2 * _RESIDENT and loops and len(grid.epilogue) * _EACH <= _MOST_TILED_OPERATIONS // 4:
        return grid._replace(tile=((loops[-1], _EACH),), teams=2 * _THREADS)
    return grid._replace(teams=_THREADS)


def _candidates(grid: Grid) -> Iterator[Grid]:
    depth, loops = math.prod(grid.lengths[loop] for loop in grid.spread), _product_loops(grid)
    is_serial = grid.serial or any(each.name == "cumsum" for each in grid.operations)
    widths = [8 if each.name == "sum" else each.dtype.itemsize for each in grid.operations if each.name in REDUCTIONS]
    term = len(grid.term)
    for sizes in _TILES if len(loops) == 2 else _TILES[:1]:
        tile = [(loop, min(n, 1 << grid.lengths[loop].bit_length() - 1)) for loop, n in zip(loops, sizes, strict=False)]
        tiled = grid._replace(tile=tuple(each for each in tile if each[1] > 1))
        size, tiles = tiled.tile_size, tiled.tiles
        if size > 1 and (size * term > _MOST_TILED_OPERATIONS or size * sum(widths) > 256):
            continue
        unroll = max(1, min(_UNROLL, _UNROLLED_OPERATIONS // max(size * term, 1)))
        for team in (1 << power for power in range(10)):
            if team > 1 and (is_serial or 2 * team > depth or (tiles * team > _RESIDENT and team > 32 * grid.adjacent)):
                break
            count = 0
            while (
                team > 1
                and count < len(grid.spread)
                and math.prod(grid.lengths[n] for n in grid.spread[:count]) < 4 * team
            ):
                count += 1
            shared = tiled._replace(
                spread=grid.spread[:count], inner=grid.spread[count:][::-1], team=team, unroll=unroll
            )
            for threads in (128, 256, 512)[: 2 + (team >= 32 and size <= 8)]:
                if team == 1 or (
                    team <= threads and (size + 1) * sum(widths) * (threads + threads // team) <= _SHARED_BYTES
                ):
                    yield shared._replace(teams=threads // team)


def _nanoseconds(grid: Grid) -> float:
    """About how long it takes, beyond any kernel's least. The weights are fitted to timings on an H200."""
    blocks, size, tile = -(-grid.blocks // _PROCESSORS), grid.tile_size, dict(grid.tile)
    warps, finishers = blocks * grid.threads / 32, min(size, grid.team)
    terms = -(-math.prod(grid.lengths[n] for n in grid.spread) // grid.team) * math.prod(
        grid.lengths[n] for n in grid.inner
    )
    members = min(grid.team, 32) if grid.adjacent else 32 // min(grid.teams, 32)

    def touched(access: StridedAccess, unit: int, along: int) -> float:
        """How many aligned runs of `unit` bytes one warp's access touches."""
        count = 1.0
        for loops, lanes in ((grid.spread, float(along)), (grid.parallel, 32 / members)):
            for loop in loops:
                run = min(lanes, grid.trips(loop))
                stride = abs(access.loop_strides[loop]) * (tile.get(loop, 1) if grid.adjacent else 1)
                count, lanes = count * (1 + min(stride * access.dtype.itemsize / unit, 1) * (run - 1)), lanes / run
        return count

    lines = sum(
        math.prod(n for loop, n in grid.tile if access.loop_strides[loop]) * touched(access, 128, members)
        for access in grid.loaded(grid.term)
    )
    finishing = size / finishers * len(grid.epilogue)
    rows = max(1, min(members, size) / 4) if grid.adjacent else min(members, size)
    sectors = touched(grid.accesses[grid.stores[-1].access_id], 32, 1) * rows * finishers / grid.team
    in_a_warp = 0.59 * terms * lines + size * (grid.team > 1) + 0.088 * finishing * sectors
    return warps * in_a_warp + 43 * blocks + 0.92 * terms * size + 10 * finishing


def _merge_loops(nest: LoopNest, accesses: tuple[StridedAccess, ...]) -> tuple[LoopNest, set[int]]:
    """Where a loop continues another in every array, lengthen that one. Also gives the loops that are then gone."""
    lengths, gone = list(nest.lengths), set[int]()
    free = [loop for loop in reversed(range(len(lengths))) if loop not in nest.ordered]
    for inner, outer in itertools.permutations(free, 2):
        alike = (inner in nest.reduced) == (outer in nest.reduced) and gone.isdisjoint((inner, outer))
        if alike and all(x.loop_strides[outer] == x.loop_strides[inner] * lengths[inner] for x in accesses):
            lengths[inner], lengths[outer] = lengths[inner] * lengths[outer], 1
            gone.add(outer)
    return nest._replace(lengths=tuple(lengths)), gone


def _by_contiguity(grid: Grid, reduced: Shape) -> list[int]:
    """The loops, from the one along which neighbouring threads would touch the fewest lines of memory."""
    repeated = {grid.operations[n].detail for n in grid.term if grid.operations[n].name == "load"}
    depth = math.prod(grid.lengths[loop] for loop in reduced)

    def lines(loop: int) -> float:
        run = min(grid.lengths[loop], 32)
        return sum(
            (depth if access_id in repeated else 1)
            * (1 + min(abs(access.loop_strides[loop]), 32) * (run - 1) / 32)
            / run
            for access_id, access in enumerate(grid.accesses)
        )

    return sorted(range(len(grid.lengths)), key=lambda loop: (lines(loop), -loop))


def _product_loops(grid: Grid) -> list[int]:
    """For each factor of a product, a loop along which only it changes; from the one along which results are nearer."""
    operations, accesses = grid.operations, grid.accesses
    product = next((each for each in operations if each.name == "dot"), None)
    if product is None or grid.serial or any(store.inner for store in grid.stores):
        return []
    left, right = (
        {
            loop
            for number in needed(operations, [operand], inner=True)
            for loop in grid.parallel
            if operations[number].name == "load" and accesses[operations[number].detail].loop_strides[loop]
        }
        for operand in product.operands
    )
    loops = [max(sorted(own), key=grid.lengths.__getitem__) for own in (left - right, right - left) if own]
    return sorted(loops, key=lambda loop: abs(accesses[grid.stores[0].access_id].loop_strides[loop]))
