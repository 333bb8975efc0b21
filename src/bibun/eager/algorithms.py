"""Whole iterations, such as an ODE's solution, as single operations that have derivatives of their own.

No transform looks inside one. In a compiled function its loops become part of the program, and an eager call runs them
as native code too.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from bibun.backends.interface import Executable
from bibun.backends.selection import backend
from bibun.control import tapes
from bibun.control.scan import map_by_loop
from bibun.lowering.inlining import Inlined
from bibun.ops import levels
from bibun.ops.primitive import ArrayType, Params, Value, type_of
from bibun.ops.recording import recording
from bibun.tape.tape import Tape

_KEPT = 128


@dataclasses.dataclass(frozen=True)
class Algorithm:
    """A subclass's fields are its settings. Equal ones share their code."""

    raises: bool = dataclasses.field(kw_only=True)
    """Whether a failure raises. Otherwise, and always for the examples of a `vmap`, its results are NaN."""

    def __call__(self, *operands: Value) -> tuple[Value, ...]:
        return run_algorithm(*operands, algorithm=self)

    def run(self, *operands: Value) -> Sequence[Value]:
        """The results, for traced operands."""
        raise NotImplementedError

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value]) -> tuple[Any, Any]:
        """The results and their tangents. None stands for zero."""
        raise NotImplementedError

    def vjp(self, gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> Any:
        """A gradient, or None, for each operand."""
        raise NotImplementedError

    def flagging(self) -> Self:
        return dataclasses.replace(self, raises=False)


class RunAlgorithm(Inlined):
    name = "algorithm"

    def evaluate(self, *operands: Value, algorithm: Algorithm) -> tuple[Value, ...]:
        arrays = [np.require(x, None, ["C", "A", "E"]) for x in operands]
        with levels.outside(), recording(None):
            results = _executable(algorithm, tuple(map(type_of, arrays)))(arrays)
        return tuple(y if y.ndim else y[()] for y in results)

    def tape(self, types: Sequence[ArrayType], **params: Any) -> Tape:
        return _tape(params["algorithm"], tuple(kind._replace(weak=False) for kind in types))

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], params: Params) -> tuple[Any, Any]:
        return params["algorithm"].value_and_jvp(tangents, operands)

    def vjp(self, gradients: Any, wanted: Any, operands: Any, results: Any, algorithm: Algorithm) -> Any:
        return algorithm.vjp(gradients, wanted, operands, results)

    def batch(self, batched: Sequence[bool], *operands: Value, algorithm: Algorithm) -> Any:
        return map_by_loop(algorithm.flagging(), batched, [np.asarray(x) if np.isscalar(x) else x for x in operands])[0]


run_algorithm = RunAlgorithm()


@functools.lru_cache(maxsize=_KEPT)
def _tape(algorithm: Algorithm, types: tuple[ArrayType, ...]) -> Tape:
    with np.errstate(all="ignore"):
        return tapes.retrace(algorithm.run, types)


@functools.lru_cache(maxsize=_KEPT)
def _executable(algorithm: Algorithm, types: tuple[ArrayType, ...]) -> Executable:
    return backend()(_tape(algorithm, types))
