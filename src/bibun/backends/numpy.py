"""The back end that generates no code: it replays the tape through NumPy, one node at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from bibun.backends.interface import Executable
from bibun.lowering.memory import dense_strides
from bibun.tape.tape import Marker, Tape, subtapes


class NumpyExecutable(Executable):
    """Like native code, it gives no floating-point warnings. Unlike that, it obeys `np.errstate(all="raise")`."""

    @property
    def callbacks(self) -> set[str]:
        return set(_primitive_names(self.tape))

    def run(self, *arrays: Any) -> Any:
        count = len(self.tape.inputs)
        results = iter(range(count, len(self.argument_types)))
        targets = [self.writes[n] if n in self.writes else next(results) for n in range(len(self.tape.outputs))]
        if len(arrays) != len(self.argument_types):
            return NotImplemented
        if not all(self._fits(array, position, position in targets) for position, array in enumerate(arrays)):
            return NotImplemented
        if any(n != at and np.may_share_memory(arrays[at], other) for at in targets for n, other in enumerate(arrays)):
            return NotImplemented
        quiet: dict[str, Any] = {error: "ignore" for error, action in np.geterr().items() if action == "warn"}
        with np.errstate(**quiet):
            values = self.tape.replay(arrays[:count])  # These are copies, so no write below changes another's value.
        for position, value in zip(targets, values, strict=True):
            arrays[position][...] = value
        return None

    def _fits(self, array: Any, position: int, is_written: bool) -> bool:
        kind = self.argument_types[position]
        if kind.weak:
            return type(array) is float
        if type(array) is not np.ndarray or (array.shape, array.dtype) != (kind.shape, kind.dtype):
            return False
        planned = self.strides.get(position, dense_strides(kind.shape))
        axes = zip(array.shape, array.strides, planned, strict=True)
        is_laid_out = not array.size or all(n == 1 or stride == step * array.itemsize for n, stride, step in axes)
        return is_laid_out and array.flags.aligned and (array.flags.writeable or not is_written)


def _primitive_names(tape: Tape) -> Iterator[str]:
    for node in tape.nodes:
        if not isinstance(node.primitive, Marker):
            yield node.primitive.name
        for inner in subtapes(node):
            yield from _primitive_names(inner)
