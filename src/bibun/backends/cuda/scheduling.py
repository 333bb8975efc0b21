"""Chooses how a nest is spread over a GPU's threads."""

import functools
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
_SHARED_BYTES = 48 * 1024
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

    def trips(self, loop: int) -> int:
        return -(-self.lengths[loop] // dict(self.tile).get(loop, 1))

    @property
    def tiles(self) -> int:
        return math.prod(map(self.trips, self.parallel))

    @property
    def blocks(self) -> int:
        return -(-self.tiles // self.teams)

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
    order = _by_contiguity(nest, accesses)
    parallel = tuple(loop for loop in order if loop not in nest.reduced and loop not in serial)
    reduced = [loop for loop in order if loop in nest.reduced]
    tile = _tile(nest, accesses, parallel) if not serial else ()
    grid = Grid(
        nest.lengths, nest.operations, nest.stores, accesses, parallel, serial, (), (), tile, atomic, 1, 1, False
    )

    sums = sum(each.name in REDUCTIONS for each in nest.operations) * math.prod(size for _, size in tile)
    fitting = 1 << ((_SHARED_BYTES // (8 * max(sums, 1))).bit_length() - 1)
    depth, team = math.prod(nest.lengths[loop] for loop in reduced), 1
    adjacent = bool(reduced) and order[0] == reduced[0]
    if not serial and not any(each.name == "cumsum" for each in nest.operations):
        most = min(fitting, 256 if tile else 512)
        most = most if adjacent or grid.tiles < 512 else min(most, 32)
        while team < most and depth > _TERMS * team and (grid.tiles * team < _BUSY or (adjacent and team < 8)):
            team *= 2
    spread: list[int] = []
    while team > 1 and reduced and math.prod(nest.lengths[loop] for loop in spread) < 4 * team:
        spread.append(reduced.pop(0))
    threads = max(team, min(fitting, 128 if adjacent or team < 16 else 256))
    return Schedule(
        strides,
        grid._replace(
            spread=tuple(spread), inner=tuple(reversed(reduced)), team=team, teams=threads // team, adjacent=adjacent
        ),
    )


def _by_contiguity(nest: LoopNest, accesses: tuple[StridedAccess, ...]) -> list[int]:
    """The loops, from the one along which neighbouring threads would touch the fewest lines of memory."""
    operations = nest.operations
    body = needed(operations, [n for n, each in enumerate(operations) if each.name in REDUCTIONS], inner=True)
    repeated = {operations[n].detail for n in body if operations[n].name == "load"}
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


def _tile(nest: LoopNest, accesses: tuple[StridedAccess, ...], parallel: Shape) -> tuple[tuple[int, int], ...]:
    """In a product, each element that a thread loads serves a whole row or column of its tile."""
    operations = nest.operations
    size = next((size for least, size in _TILES if math.prod(nest.lengths) >= least), 1)
    product = next((each for each in operations if each.name == "dot"), None)
    if product is None or size == 1 or any(store.inner for store in nest.stores):
        return ()
    left, right = (
        {
            loop
            for number in needed(operations, [operand], inner=True)
            for loop in parallel
            if operations[number].name == "load" and accesses[operations[number].detail].loop_strides[loop]
        }
        for operand in product.operands
    )
    loops = [max(sorted(own), key=nest.lengths.__getitem__) for own in (left - right, right - left) if own]
    return tuple((loop, min(size, nest.lengths[loop])) for loop in loops)
