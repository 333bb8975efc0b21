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
        """For each kernel, a bit set of itself and all that it transitively waits for."""

    def add(self, reads: Iterable[Hashable], writes: Iterable[Hashable]) -> None:
        """Add a kernel that reads and writes the memory with these keys."""
        number, read, written = len(self.waits), set(reads), set(writes)
        earlier = {self._writer[key] for key in read | written if key in self._writer}
        for key in written:
            earlier.update(self._readers.pop(key, ()))
            self._writer[key] = number
        for key in read - written:
            self._readers[key].append(number)
        waits, before = [], 1 << number
        for other in sorted(earlier, reverse=True):
            if not before >> other & 1:
                waits.append(other)
                before |= self._before[other]
        self.waits.append(waits)
        self._before.append(before)
