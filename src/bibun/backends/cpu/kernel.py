"""A loop nest with its schedule: all that the emitter needs, and the key under which its code is shared."""

from typing import NamedTuple

from bibun.codegen.elements import StridedAccess
from bibun.lowering.nest import Operation, Store
from bibun.ops.primitive import Shape


class Kernel(NamedTuple):
    lengths: Shape
    outer: Shape
    """The loops over results, outermost first. Threads share the first."""
    inner: Shape
    """The reduced loops, likewise."""
    operations: tuple[Operation, ...]
    stores: tuple[Store, ...]
    accesses: tuple[StridedAccess, ...]
    vector: int | None = None
    """The loop that runs along the lanes."""
    lanes: int = 1
    tile: tuple[tuple[int, int], ...] = ()
    """Outer loops that take several elements a step, each with its own accumulator; with that number."""
    across: int | None = None
    """In a copy that transposes: the loop along which the source is contiguous."""
    parts: int = 1
    """Into how many its first loop is divided. Where there are more parts than threads, each thread takes several."""
    prefetched: Shape = ()
    """Ports that only the epilogue touches, and that are too large to be in cache."""
    cycles: float = 0

    def step(self, loop: int) -> int:
        return dict(self.tile).get(loop, self.lanes if loop == self.vector else 1)

    def bounds(self, part: int) -> tuple[int, int]:
        """The trips of the first loop that a part starts at and stops before."""
        trips = self.trips(self.outer[0]) if self.parts > 1 else 0
        return -(-trips * part // self.parts), -(-trips * (part + 1) // self.parts)

    def trips(self, loop: int) -> int:
        return -(-self.lengths[loop] // self.step(loop))
