"""A tape as GPU kernels to call."""

import math
import operator
import struct
import sys
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.backends.cuda.arrays import CudaArray, empty
from bibun.backends.cuda.scheduling import Card
from bibun.backends.cuda.steps import ARENA, TABLE, Steps
from bibun.backends.cuda.trials import library_wins
from bibun.capture.state.values import is_plain_array
from bibun.ops.views import assign, family
from bibun.tape.tape import Node, Tape

_PACKED_BYTES = 4096
"""An array of the host's up to this size travels with the table of addresses."""
_lock = threading.RLock()
_signature, _address = operator.attrgetter("__class__", "shape", "dtype"), operator.attrgetter("memory.ptr")


class CudaExecutable:
    """`run(*inputs, *results)` starts the tape on the GPU and returns None, or NotImplemented if the types differ.

    `writes` is as on the CPU. The inputs at the positions `on_host` are ndarrays or floats, which are sent on each
    call, and fetched again if they are written. If the tape raises, no input has been written.
    """

    def __init__(
        self,
        tape: Tape,
        writes: Mapping[int, int],
        on_host: Collection[int] = (),
        *,
        replayed: bool = True,
        to_library: Callable[[Node, Tape], bool] = library_wins,
    ) -> None:
        self.tape, self._written = tape, set(writes.values())
        self.result_types = [kind for position, kind in enumerate(tape.output_types) if position not in writes]
        self._types = [*tape.input_types, *self.result_types]
        self._on_host = sorted(on_host)
        self._on_card = [n for n in range(len(self._types)) if n not in on_host]
        self._expected = [(CudaArray, *self._types[n][:2]) for n in self._on_card]
        self._changed = sorted(self._written.difference(on_host))
        self._fetched = sorted(self._written.intersection(on_host))
        self._table = struct.Struct(f"{ARENA + 1 + len(self._types)}q")
        sizes = {n: self._types[n].size * self._types[n].dtype.itemsize for n in self._on_host}
        self._packed, size = {}, self._table.size
        for position, length in sizes.items():
            if length <= _PACKED_BYTES:
                self._packed[position] = size
                size += math.ceil(length / 8) * 8
        with _lock:
            self.steps = Steps(tape, writes, self._types, [*self._on_card, *self._on_host], size, Card(to_library))
        self._driver, self._sent = self.steps.driver, b""
        self.is_graph = replayed and self.steps.fit_a_graph

    def __call__(self, inputs: Sequence[Any]) -> list[CudaArray]:
        results = [empty(kind.shape, kind.dtype) for kind in self.result_types]
        if self.run(*inputs, *results) is NotImplemented:
            raise ValueError("the arrays do not have the types for which this tape was compiled.")
        return results

    def run(self, *arrays: Any) -> Any:
        try:
            if [*map(_signature, map(arrays.__getitem__, self._on_card))] != self._expected:
                return NotImplemented
        except AttributeError:
            return NotImplemented
        for position in self._on_host:
            if not self._fits(arrays[position], position):
                return NotImplemented
        with _lock:
            self._driver.enter()
            repeats = len(set(map(id, arrays))) < len(arrays)
            for position in self._changed:
                array = arrays[position]
                if repeats or array._views or array._origin:
                    return self._run_on_copies(arrays)
                if sys.getrefcount(array.memory) > 2:  # A snapshot shares it.
                    array.memory = array.duplicate().memory
            self._start(arrays)
        return None

    def _fits(self, value: Any, position: int) -> bool:
        kind = self._types[position]
        if kind.weak:
            return type(value) is float
        if position in self._written and not (is_plain_array(value) and value.flags.writeable):
            return False
        plain = is_plain_array(value) or isinstance(value, np.generic)
        return plain and value.shape == kind.shape and value.dtype.type is kind.dtype.type

    def _run_on_copies(self, arrays: Sequence[Any]) -> Any:
        """Views hold their own copies of the values, so they have to be told of a write."""
        for position in self._changed:
            related = set(map(id, family(arrays[position])))
            if sum(id(array) in related for array in arrays) > 1:
                raise ValueError(
                    "on the GPU, a compiled function cannot write into an array while it also takes that array a "
                    "second time, or a view of it. Copy one of them, or take the view inside the function."
                )
        copies = [array.duplicate() if n in self._changed else array for n, array in enumerate(arrays)]
        self._start(copies)
        for position in self._changed:
            assign(arrays[position], copies[position])

    def _start(self, arrays: Sequence[Any]) -> None:
        driver, steps = self._driver, self.steps
        # All memory is taken before the first kernel runs, so that running out of it changes nothing.
        kept = [steps.arena() if self.is_graph else driver.allocate(steps.arena_size)]
        slots = [0, steps.table.ptr, kept[0].ptr, *map(_address, map(arrays.__getitem__, self._on_card))]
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
            self._sent = b""  # If Ctrl-C comes now, the card may have either table.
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
