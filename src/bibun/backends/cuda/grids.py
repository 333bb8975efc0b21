"""Nests as they are spread over a GPU's threads."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bibun.codegen.elements import StridedAccess
from bibun.lowering.nest import REDUCTIONS, Operation, Store, needed
from bibun.ops.primitive import Shape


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

    @property
    def cycles(self) -> int:
        """About how long one thread would take for all of it."""
        return 4 * math.prod(self.lengths) * len(self.operations)

    @property
    def tile_size(self) -> int:
        return math.prod(size for _, size in self.tile)

    @property
    def term(self) -> list[int]:
        """The operations that make one term of its reductions, and add it."""
        roots = [number for number, each in enumerate(self.operations) if each.name in REDUCTIONS]
        return needed(self.operations, roots, inner=True)

    @property
    def epilogue(self) -> list[int]:
        return needed(self.operations, [store.operation for store in self.stores if not store.inner], inner=False)

    def loaded(self, numbers: Sequence[int]) -> list[StridedAccess]:
        return [self.accesses[self.operations[n].detail] for n in numbers if self.operations[n].name == "load"]

    @property
    def written(self) -> set[int]:
        return {store.access_id for store in self.stores}

    @property
    def is_indirect(self) -> bool:
        return any(access.indirect for access in self.accesses)

    def split(self, loop: int, length: int) -> "Grid":
        """With a loop cut into runs of `length`, and a new loop over the runs. No team may share the loop."""
        runs = len(self.lengths)
        return self._replace(
            lengths=(*self.lengths[:loop], length, *self.lengths[loop + 1 :], self.lengths[loop] // length),
            accesses=tuple(
                each._replace(loop_strides=(*each.loop_strides, each.loop_strides[loop] * length))
                for each in self.accesses
            ),
            parallel=tuple(n for each in self.parallel for n in ((loop, runs) if each == loop else (each,))),
            inner=tuple(n for each in self.inner for n in ((runs, loop) if each == loop else (each,))),
        )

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


class Place(NamedTuple):
    """Where a member's part of an array lies."""

    operand: int | None
    """None for its block's shared memory."""
    distance: int
    """The bytes from one member's part to the next; or from the start of shared memory."""


class Stage(NamedTuple):
    """A nest whose blocks one block runs in turn, with a place for each access."""

    grid: Grid
    places: tuple[Place, ...]


class FusedRegion(NamedTuple):
    """A kernel in which each block takes one member of a batch through several nests."""

    phases: tuple[tuple[Stage, ...], ...]
    """The stages of one phase are independent. Between phases the block's threads wait for one another."""
    blocks: int
    threads: int
    shared_bytes: int

    @property
    def stages(self) -> list[Stage]:
        return [stage for phase in self.phases for stage in phase]

    @property
    def operands(self) -> int:
        return len({place.operand for stage in self.stages for place in stage.places} - {None})

    @property
    def written(self) -> set[int]:
        found = (stage.places[access_id].operand for stage in self.stages for access_id in stage.grid.written)
        return {operand for operand in found if operand is not None}

    @property
    def is_indirect(self) -> bool:
        return any(stage.grid.is_indirect for stage in self.stages)
