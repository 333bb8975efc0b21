"""A nest as it is spread over a GPU's threads."""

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
