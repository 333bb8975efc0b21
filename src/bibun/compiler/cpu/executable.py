"""A tape as something to call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import Shape
from bibun.tape.tape import Tape


class Executable:
    """`run(*inputs, *results)` computes the tape, and returns None.

    `writes` maps the position of an output to the position of the input that it overwrites. Every other output, in
    order, is stored in one of `results`. A weak float input is passed as a Python float; all else are ndarrays.

    `run` checks its arrays in native code. It returns NotImplemented, having done nothing, unless each is exactly an
    ndarray of the planned dtype and shape, aligned, with the planned strides (C order, or `strides[position]` in
    elements), writeable if it is written, and apart in memory from every other array that is written.
    If the tape raises, no input has been written. Calls from several threads take turns.
    """

    run: Callable[..., Any]

    def __init__(
        self, tape: Tape, writes: Mapping[int, int] | None = None, strides: Mapping[int, Shape] | None = None
    ) -> None:
        self.tape, self.writes = tape, dict(writes or {})
        self.result_types = [kind for position, kind in enumerate(tape.output_types) if position not in self.writes]
        types = [*tape.input_types, *self.result_types]
        written = {*self.writes.values(), *range(len(tape.inputs), len(types))}

        def run(*arrays: Any) -> Any:
            for position, (x, kind) in enumerate(zip(arrays, types, strict=True)):
                if kind.weak and position < len(tape.inputs):
                    if type(x) is not float:
                        return NotImplemented
                    continue
                if type(x) is not np.ndarray or x.shape != kind.shape or x.dtype != kind.dtype or not x.flags.aligned:
                    return NotImplemented
                planned = (strides or {}).get(position)
                if not (
                    x.flags.c_contiguous if planned is None else x.strides == tuple(s * x.itemsize for s in planned)
                ):
                    return NotImplemented
                others = [y for other, y in enumerate(arrays) if other != position]
                if position in written and (not x.flags.writeable or any(np.may_share_memory(x, y) for y in others)):
                    return NotImplemented
            with np.errstate(all="ignore"):
                outputs = tape.replay(arrays[: len(tape.inputs)])
            results = iter(arrays[len(tape.inputs) :])
            for position, value in enumerate(outputs):
                (arrays[self.writes[position]] if position in self.writes else next(results))[...] = value
            return None

        self.run = run

    def __call__(self, inputs: Sequence[Any]) -> list[np.ndarray]:
        """Run on inputs that have the planned layouts, and return new results."""
        results = [np.empty(kind.shape, kind.dtype) for kind in self.result_types]
        if self.run(*inputs, *results) is NotImplemented:
            raise ValueError("the arrays do not have the types and layouts for which this tape was compiled.")
        return results
