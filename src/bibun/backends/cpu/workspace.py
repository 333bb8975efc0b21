"""The memory in which a program keeps its intermediate arrays."""

import weakref

import numpy as np

from bibun.backends.cpu.records import aligned_zeros
from bibun.lowering.arena import CACHED
from bibun.system import reserve

_shared: "weakref.WeakValueDictionary[int, Workspace]" = weakref.WeakValueDictionary()


class Workspace:
    def __init__(self, size: int, reserved: int = 0) -> None:
        """Of the `size`, `reserved` bytes are room for stacks, most of which is never used."""
        self.needed = max(size - reserved, 0)
        try:
            self.memory = aligned_zeros(self.needed)
            if reserved:
                self.memory = np.frombuffer(reserve(size), np.uint8)
        except (MemoryError, OSError, ValueError):  # NumPy raises the last for a size beyond 63 bits.
            raise MemoryError(
                f"compiled code needs {size / 2**30:,.1f} GiB for its intermediate arrays; use smaller arrays."
            ) from None
        self.user = np.zeros(1, np.int64)
        """The identity of the thread whose call is using the memory, or zero."""


def shared_workspace(size: int) -> Workspace:
    """One for all large programs of about this size, whose calls then take turns. Pages cost nothing until used."""
    if size <= CACHED:
        return Workspace(size)
    rounded = 1 << (size - 1).bit_length()
    try:
        return _shared.get(rounded) or _shared.setdefault(rounded, Workspace(rounded))
    except MemoryError:  # Unused pages do count against a limit on the address space.
        return Workspace(size)
