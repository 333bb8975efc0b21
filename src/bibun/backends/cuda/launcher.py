"""Starts a tape's kernels: it sends the table of their arrays' addresses, and the arrays that lie on the host."""

import math
import operator
import struct
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.backends.cuda.scheduling import CudaScheduler
from bibun.backends.cuda.steps import ARENA, TABLE, Steps
from bibun.tape.tape import Node, Tape

_PACKED_BYTES = 4096
"""An array of the host's up to this size travels with the table of addresses."""
lock = threading.RLock()
"""Held while a launcher is made or launched, as all share one stream and one flag for failed checks."""
_address = operator.attrgetter("memory.ptr")


class Launcher:
    """An array on the device is anything with the driver's `memory`. `to_library` says which products go to cuBLAS."""

    def __init__(
        self,
        tape: Tape,
        writes: Mapping[int, int],
        on_host: Collection[int],
        to_library: Callable[[Node, Tape], bool],
        *,
        replayed: bool = True,
    ) -> None:
        self.result_types = [kind for position, kind in enumerate(tape.output_types) if position not in writes]
        self._types = [*tape.input_types, *self.result_types]
        self._on_host = sorted(on_host)
        self.on_device = [n for n in range(len(self._types)) if n not in on_host]
        self._fetched = sorted(set(writes.values()).intersection(on_host))
        self._table = struct.Struct(f"{ARENA + 1 + len(self._types)}q")
        sizes = {n: self._types[n].size * self._types[n].dtype.itemsize for n in self._on_host}
        self._packed, size = {}, self._table.size
        for position, length in sizes.items():
            if length <= _PACKED_BYTES:
                self._packed[position] = size
                size += math.ceil(length / 8) * 8
        with lock:
            self.steps = Steps(
                tape, writes, self._types, [*self.on_device, *self._on_host], size, CudaScheduler(to_library)
            )
        self._driver, self._sent = self.steps.driver, b""
        self.is_graph = replayed and self.steps.fit_a_graph

    def launch(self, arrays: Sequence[Any]) -> None:
        """Start the kernels. The caller holds `lock`, and has checked the arrays."""
        driver, steps = self._driver, self.steps
        driver.enter()
        # All memory is taken before the first kernel runs, so that running out of it changes nothing.
        kept = [steps.arena() if self.is_graph else driver.allocate(steps.arena_size)]
        slots = [0, steps.table.ptr, kept[0].ptr, *map(_address, map(arrays.__getitem__, self.on_device))]
        packed = b""
        for position in self._on_host:
            data = np.asarray(arrays[position], self._types[position].dtype, order="C")
            if position in self._packed:
                slots.append(slots[TABLE] + self._packed[position])
                packed += data.tobytes() + bytes(-data.nbytes % 8)
            else:
                kept.append(driver.allocate(data.nbytes))
                slots.append(kept[-1].ptr)
                driver.upload(slots[-1], data)
        table = self._table.pack(*slots) + packed
        if table != self._sent or self._fetched or steps.checks:
            self._sent = b""  # If Ctrl-C comes now, the GPU may have either table.
            driver.upload(steps.table.ptr, table)
            self._sent = table

        if not self.is_graph:
            steps.run(slots)
        elif not steps.replay(slots[ARENA]):
            # The kernels after the check did nothing. Step by step, the same check raises its error.
            driver.upload(steps.table.ptr, table)
            steps.run(slots)
        for position in self._fetched:
            fetched = np.empty(*self._types[position][:2])
            driver.download(fetched, slots[steps.slots[position]])
            arrays[position][...] = fetched
