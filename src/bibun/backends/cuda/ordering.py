"""Finds which of a graph's kernels must wait for which, so that the others run side by side."""

from collections import defaultdict
from collections.abc import Hashable, Iterable


class Ordering:
    def __init__(self) -> None:
        self.waits: list[list[int]] = []
        """For each kernel, the earlier ones that it waits for."""
        self._writer: dict[Hashable, int] = {}
        self._readers: dict[Hashable, list[int]] = defaultdict(list)
        self._before: list[int] = []
        """For each kernel, a bit for all that have ended by the time that it has."""

    def add(self, reads: Iterable[Hashable], writes: Iterable[Hashable]) -> None:
        """Add a kernel that touches these pieces of memory."""
        number, read, written = len(self.waits), set(reads), set(writes)
        earlier = {self._writer[piece] for piece in read | written if piece in self._writer}
        for piece in written:
            earlier.update(self._readers.pop(piece, ()))
            self._writer[piece] = number
        for piece in read - written:
            self._readers[piece].append(number)
        waits, before = [], 1 << number
        for other in sorted(earlier, reverse=True):
            if not before >> other & 1:
                waits.append(other)
                before |= self._before[other]
        self.waits.append(waits)
        self._before.append(before)
