"""What every back end provides: one subclass of `Executable`."""

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from bibun.ops.primitive import Shape
from bibun.tape.tape import Tape


class Executable(abc.ABC):
    """A tape, made ready to run on arrays of fixed types.

    `writes` maps the position of an output to the position of the input that it overwrites. `strides` gives, in
    elements, those of the inputs that are not in C order. `on_host` lists the inputs that are ndarrays or floats even
    though the back end's own arrays lie on a device.
    """

    array_type: ClassVar[type] = np.ndarray
    """The class of its inputs and results."""

    run: Callable[..., Any]
    """`run(*inputs, *results)` computes the tape and returns None. Each output that overwrites no input is stored, in
    order, in one of `results`. A weak float input is a Python float.

    It returns NotImplemented, having done nothing, unless each array is exactly an `array_type` of the planned dtype,
    shape and strides, aligned, writeable if it is written, and apart in memory from every other array that is written.
    If the tape raises, no input has been written. It may be called from several threads.
    """

    def __init__(
        self,
        tape: Tape,
        writes: Mapping[int, int] | None = None,
        strides: Mapping[int, Shape] | None = None,
        on_host: Collection[int] = (),
    ) -> None:
        self.tape, self.writes, self.strides, self.on_host = tape, dict(writes or {}), dict(strides or {}), on_host
        self.result_types = [kind for position, kind in enumerate(tape.output_types) if position not in self.writes]
        self.argument_types = [*tape.input_types, *(kind._replace(weak=False) for kind in self.result_types)]
        """Those of `run`'s arguments."""

    @staticmethod
    def empty(shape: Shape, dtype: np.dtype) -> Any:
        """An array to hold a result."""
        return np.empty(shape, dtype)

    @property
    @abc.abstractmethod
    def callbacks(self) -> set[str]:
        """The names of the primitives that it evaluates in Python. Raising a failed check's error does not count."""

    @property
    def kept_bytes(self) -> int:
        """The host's memory that it keeps between calls for intermediate arrays."""
        return 0

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Run on inputs that fit, and return new results."""
        results = [self.empty(kind.shape, kind.dtype) for kind in self.result_types]
        if self.run(*inputs, *results) is NotImplemented:
            raise ValueError("the arrays do not have the types and layouts for which this tape was compiled.")
        return results
