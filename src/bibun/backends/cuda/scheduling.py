"""Chooses how a nest is spread over a GPU's threads."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from bibun.codegen.elements import StridedAccess
from bibun.codegen.support import has_kernel
from bibun.lowering.indices import address
from bibun.lowering.memory import dense_strides
from bibun.lowering.nest import REDUCTIONS, LoopNest, Operation, Schedule, Store, needed
from bibun.ops.primitive import Shape
from bibun.tape.tape import Node, Tape

_BUSY = 2**16
"""About this many threads keep a large GPU busy."""
_TERMS = 4
"""A team grows until each member has at most this many terms."""
_SHARED_BYTES = 44 * 1024
_UNROLL, _UNROLLED_OPERATIONS = 8, 400
_TILES = ((2**25, 4), (2**20, 2))
"""From this many multiplications on, a thread takes this many rows and columns of a product."""


class Grid(NamedTuple):
    """A nest with its schedule. A team of threads shares the reduced loops of one tile of results."""

    lengths: Shape
    operations: tuple[Operation, ...]
    stores: tuple[Store, ...]
    accesses: tuple[StridedAccess, ...]
    parallel: Shape
    """The loops that teams share out, from the one along which they are neighbours."""
    serial: Shape
    """Loops whose steps may overwrite one another, which each thread takes in order."""
    spread: Shape
    """The reduced loops that a team's members share out."""
    inner: Shape
    """The reduced loops that each member runs whole."""
    tile: tuple[tuple[int, int], ...]
    atomic: bool
    """Several threads may add to one element."""
    team: int
    teams: int
    """How many teams a block has."""
    adjacent: bool
    """A team's members are neighbouring threads, as the reduced loop is the one that is contiguous in memory."""
    unroll: int = 1
    """How many terms a thread loads at once."""
    patch: tuple[tuple[int, int], ...] = ()
    """How many tiles a block has along two loops, so that they share their operands in its cache. Else it has a run."""

    @property
    def cycles(self) -> int:
        """About how long one thread would take for all of it."""
        return 4 * math.prod(self.lengths) * len(self.operations)

    @property
    def patches(self) -> dict[int, int]:
        return {loop: -(-self.trips(loop) // dict(self.patch).get(loop, 1)) for loop in self.parallel}

    def trips(self, loop: int) -> int:
        return -(-self.lengths[loop] // dict(self.tile).get(loop, 1))

    @property
    def tiles(self) -> int:
        return math.prod(map(self.trips, self.parallel))

    @property
    def blocks(self) -> int:
        return math.prod(self.patches.values()) if self.patch else -(-self.tiles // self.teams)

    @property
    def threads(self) -> int:
        return self.team * self.teams


class CudaScheduler(NamedTuple):
    to_library: Callable[[Node, Tape], bool]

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
    order = [loop for loop in _by_contiguity(nest, accesses) if loop not in merged]
    parallel = tuple(loop for loop in order if loop not in nest.reduced and loop not in serial)
    reduced = tuple(loop for loop in order if loop in nest.reduced)
    adjacent = bool(reduced) and order[0] == reduced[0]
    grid = Grid(
        nest.lengths, nest.operations, nest.stores, accesses, parallel, serial, reduced, (), (), atomic, 1, 1, adjacent
    )
    return Schedule(strides, _tuned(grid))


def _tuned(grid: Grid) -> Grid:
    """Choose the sizes for a grid whose reduced loops are all still in `spread`."""
    size = next((size for least, size in _TILES if math.prod(grid.lengths) >= least), 1)
    grid = tiled(grid, (size, size))
    depth, team = math.prod(grid.lengths[loop] for loop in grid.spread), 1
    if not grid.serial and not any(each.name == "cumsum" for each in grid.operations):
        most = 256 if grid.tile else 512
        most = most if grid.adjacent or grid.tiles < 512 else min(most, 32)
        while team < most and depth > _TERMS * team and (grid.tiles * team < _BUSY or (grid.adjacent and team < 8)):
            team *= 2
    return sized(grid, team, max(team, 128 if grid.adjacent or team < 16 else 256), 1)


def tiled(grid: Grid, sizes: Shape) -> Grid:
    """In a product, each element that a thread loads serves a whole row or column of its tile."""
    pairs = zip(product_loops(grid), sizes, strict=False)
    tile = [(loop, min(size, 1 << grid.lengths[loop].bit_length() - 1)) for loop, size in pairs]
    return grid._replace(tile=tuple(each for each in tile if each[1] > 1))


def sized(grid: Grid, team: int, threads: int, fold: int) -> Grid:
    """With these sizes, or smaller ones if shared memory is short. A block has `fold` tiles along the second loop."""
    size = math.prod(size for _, size in grid.tile)
    widths = [8 if each.name == "sum" else each.dtype.itemsize for each in grid.operations if each.name in REDUCTIONS]
    while team > 1 and (size + 1) * sum(widths) * (threads + threads // team) > _SHARED_BYTES:
        threads //= 2
        team = min(team, threads)
    reduced, spread = list(grid.spread), list[int]()
    while team > 1 and reduced and math.prod(grid.lengths[loop] for loop in spread) < 4 * team:
        spread.append(reduced.pop(0))
    teams, loops = threads // team, sorted(product_loops(grid), key=grid.parallel.index)
    patch = tuple(zip(loops, (teams // fold, fold), strict=True)) if 1 < fold <= teams and len(loops) == 2 else ()
    unroll = max(1, min(_UNROLL, _UNROLLED_OPERATIONS // (size * len(_body(grid.operations)) or 1)))
    return grid._replace(
        spread=tuple(spread), inner=tuple(reversed(reduced)), team=team, teams=teams, unroll=unroll, patch=patch
    )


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


def _body(operations: tuple[Operation, ...]) -> list[int]:
    return needed(operations, [n for n, each in enumerate(operations) if each.name in REDUCTIONS], inner=True)


def _by_contiguity(nest: LoopNest, accesses: tuple[StridedAccess, ...]) -> list[int]:
    """The loops, from the one along which neighbouring threads would touch the fewest lines of memory."""
    operations = nest.operations
    repeated = {operations[n].detail for n in _body(operations) if operations[n].name == "load"}
    depth = math.prod(nest.lengths[loop] for loop in nest.reduced)

    def lines(loop: int) -> float:
        run = min(nest.lengths[loop], 32)
        return sum(
            (depth if access_id in repeated else 1)
            * (1 + min(abs(access.loop_strides[loop]), 32) * (run - 1) / 32)
            / run
            for access_id, access in enumerate(accesses)
        )

    return sorted(range(len(nest.lengths)), key=lambda loop: (lines(loop), -loop))


def product_loops(grid: Grid) -> list[int]:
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
