"""A tape as GPU kernels to call."""

import operator
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.backends.cuda.arrays import Borrowed, CudaArray, empty
from bibun.backends.cuda.launcher import Launcher, lock
from bibun.backends.cuda.trials import library_wins
from bibun.backends.interface import Executable
from bibun.lowering.memory import all_steps, callback_names
from bibun.ops.operands import computes_as_ndarray
from bibun.ops.primitive import Shape
from bibun.ops.views import assign, family
from bibun.tape.tape import Tape

_signature = operator.attrgetter("__class__", "shape", "dtype")


class CudaExecutable(Executable):
    """`run` starts the kernels and does not wait for them.

    Arrays on the device are always in C order. Inputs `on_host` may have any strides: they are sent on each call, and
    fetched again if they are written.
    """

    array_type = CudaArray
    empty = staticmethod(empty)

    def __init__(
        self,
        tape: Tape,
        writes: Mapping[int, int] | None = None,
        strides: Mapping[int, Shape] | None = None,
        on_host: Collection[int] = (),
        *,
        replayed: bool = True,
    ) -> None:
        super().__init__(tape, writes, strides, on_host)
        self._launcher = launcher = Launcher(tape, self.writes, on_host, library_wins, replayed=replayed)
        self.steps, self.is_graph = launcher.steps, launcher.is_graph
        self._written = set(self.writes.values())
        self._changed = sorted(self._written.difference(on_host))
        self._expected = [(CudaArray, *self.argument_types[n][:2]) for n in launcher.on_device]

    @property
    def callbacks(self) -> set[str]:
        return callback_names(all_steps(self.steps.steps))

    def run(self, *arrays: Any) -> Any:
        try:
            if [*map(_signature, map(arrays.__getitem__, self._launcher.on_device))] != self._expected:
                return NotImplemented
        except AttributeError:
            return NotImplemented
        for position in self.on_host:
            if not self._fits(arrays[position], position):
                return NotImplemented
        with lock:
            repeats = len(set(map(id, arrays))) < len(arrays)
            for position in self._changed:
                array = arrays[position]
                if repeats or array._views or array._origin:
                    return self._run_on_copies(arrays)
                if sys.getrefcount(array.memory) > 2 or type(array.memory) is Borrowed:  # Something shares it.
                    array.memory = array.duplicate().memory
            self._launcher.launch(arrays)
        return None

    def _fits(self, value: Any, position: int) -> bool:
        kind = self.argument_types[position]
        if kind.weak:
            return type(value) is float
        is_array = type(value) is np.ndarray or (isinstance(value, np.ndarray) and computes_as_ndarray(type(value)))
        if position in self._written and not (is_array and value.flags.writeable):
            return False
        plain = is_array or isinstance(value, np.generic)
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
        self._launcher.launch(copies)
        for position in self._changed:
            assign(arrays[position], copies[position])
