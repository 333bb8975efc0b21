"""A loop nest with its schedule: all that the emitter needs, and the key under which its code is shared."""

from typing import NamedTuple

from bibun.codegen.elements import StridedAccess
from bibun.lowering.memory import Shortfall
from bibun.lowering.nest import Operation, Store
from bibun.ops.primitive import Shape


class Passes(NamedTuple):
    """A product's long sums, cut into blocks. The results take one block while it is in cache, and then the next."""

    outside: Shape
    """The outer loops that stay outside the loops over blocks."""
    steps: tuple[tuple[int, int], ...]
    """The reduced loops that are cut, each with its extent in a block."""


class Kernel(NamedTuple):
    lengths: Shape
    outer: Shape
    """The loops over results, outermost first. The first is the one that is sharded."""
    inner: Shape
    """The reduced loops, likewise."""
    operations: tuple[Operation, ...]
    stores: tuple[Store, ...]
    accesses: tuple[StridedAccess, ...]
    overwriting: Shape = ()
    """The outer loops whose iterations may overwrite one another's results, so that they must keep their order."""
    vector: int | None = None
    """The vectorised loop."""
    lanes: int = 1
    tile: tuple[tuple[int, int], ...] = ()
    """The register tile: outer loops that are unrolled and jammed, each with its elements per iteration."""
    across: int | None = None
    """In a copy that transposes: the loop along which the source is contiguous."""
    shards: int = 1
    """Where there are more shards than threads, each thread runs several in turn."""
    prefetched: Shape = ()
    """The accesses that only the epilogue makes, to arrays that are too large to be in cache."""
    blocks: Shape = ()
    """For a product that works on packed blocks, each loop's extent in one. The register tile then lies within that."""
    passes: Passes | None = None
    cycles: float = 0
    shortfall: Shortfall | None = None
    """The loop that is shorter in the last shard, which therefore has code of its own."""

    @property
    def shard_loop(self) -> int | None:
        return self.outer[0] if self.shards > 1 else None

    def for_shard(self, shard: int) -> "Kernel":
        """The kernel whose code a shard runs."""
        if self.shortfall is None:
            return self
        loop, missing = self.shortfall
        length = self.lengths[loop] - missing * (shard == self.shards - 1)
        lengths = (*self.lengths[:loop], length, *self.lengths[loop + 1 :])
        # A packed panel has no gaps, so no block may be longer than its loop.
        return self._replace(lengths=lengths, blocks=tuple(map(min, self.blocks, lengths)), shortfall=None)

    def step(self, loop: int) -> int:
        if self.blocks:
            return self.blocks[loop]
        return dict(self.tile).get(loop, self.lanes if loop == self.vector else 1)

    def bounds(self, shard: int) -> tuple[int, int]:
        """The range of iterations of the outermost loop that a shard runs."""
        trips = self.trips(self.outer[0]) if self.shards > 1 else 0
        return -(-trips * shard // self.shards), -(-trips * (shard + 1) // self.shards)

    def trips(self, loop: int) -> int:
        return -(-self.lengths[loop] // self.step(loop))
