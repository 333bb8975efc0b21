"""All-reduce as a primitive, which compiled code carries out by calling MPI itself."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.backends.cpu.libraries import LIBRARY_CALLS
from bibun.codegen import jit
from bibun.codegen.ir import INT, POINTER, WORD, Function, Module
from bibun.codegen.machine import host
from bibun.distributed import transport
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.memory import Branch, Callback, Foreign, View, allocate, dense_strides
from bibun.ops.primitive import ArrayType, Linear, Value, type_of
from bibun.ops.recording import Recorded
from bibun.tape.tape import Node

_MOST_ELEMENTS = 2**31 - 1


class AllReduce(Recorded, Linear):
    """Combines an array with those of the other ranks by `op`: "sum", "max" or "min". `purpose` is for errors."""

    name = "all_reduce"
    effectful = True

    def evaluate(self, x: Value, op: str, purpose: str) -> np.ndarray:
        x = np.asarray(x, order="C")
        transport.agree(_described(type_of(x), op, purpose))
        result = np.empty_like(x)
        datatype, operation = _handles(x.dtype, op)
        transport.communicator().Allreduce([x, datatype], [result, datatype], operation)
        return result

    def abstract_eval(self, kind: ArrayType, **params: Any) -> ArrayType:
        return kind._replace(weak=False)

    def transpose(self, gradient: Value, kind: ArrayType, op: str, purpose: str) -> Value:
        return self(gradient, op=op, purpose=f"differentiating {purpose}")

    def batch(self, batched: Sequence[bool], x: Value, **params: Any) -> Value:
        return self(x, **params)

    def lower_on_cpu(self, node: Node, operands: Sequence[Materialized], block: Block) -> list[View]:
        kind, mpi = node.type, transport.mpi()
        purpose = _described(kind, **node.params)
        source = operands[0].laid_out(dense_strides(kind.shape), node.site)
        result, status = allocate(kind.shape, kind.dtype), allocate((), np.dtype(np.intc))
        handles = (transport.communicator(), mpi.INT64_T, mpi.MAX, *_handles(kind.dtype, node.params["op"]))
        library = ctypes.cast(ctypes.CDLL(mpi.__file__).MPI_Allreduce, ctypes.c_void_p).value
        settings = np.array([library, kind.size, *(each.handle for each in handles)], np.uint64)

        def fail() -> NoReturn:
            raise transport.disagreement(purpose)

        views = [constant_view(settings), constant_view(transport.signature(purpose)), source, result, status]
        block.steps += [
            Foreign(_caller().address, views, self.name, node.site),
            Branch(status, [Callback(fail, [], 0, self.name, node.site, only_raises=True)]),
        ]
        return [result]


reduce_over_ranks = AllReduce()
LIBRARY_CALLS[reduce_over_ranks] = reduce_over_ranks.lower_on_cpu


def _described(kind: ArrayType, op: str, purpose: str) -> str:
    if kind.size > _MOST_ELEMENTS:
        raise ValueError(f"MPI reduces at most {_MOST_ELEMENTS} elements at once, but {purpose} has {kind.size}.")
    return f"{purpose} ({op} of {kind})"


def _handles(dtype: np.dtype, op: str) -> tuple[Any, Any]:
    mpi = transport.mpi()
    return mpi.Datatype.fromcode(dtype.char), getattr(mpi, op.upper())


@functools.cache
def _caller() -> jit.Routine:
    """Native code that does what `evaluate` does. The cache keeps it alive."""
    module = Module(host())
    code = Function(module, "all_reduce", [(POINTER, 1)] * 5)
    settings, signature, source, result, status = code.parameters
    library = settings.load(POINTER)
    # A handle is an int in MPICH and a pointer in Open MPI. Either is passed in a register, so a word serves for both.
    count, communicator, int64, maximum, datatype, op = (settings.offset(n, WORD).load(WORD) for n in range(1, 7))
    largest = code.scratch(16)
    code.call(library, [signature, largest, code.literal(2, INT), int64, maximum, communicator], INT)
    agreed = (largest.load(WORD) + largest.offset(1, WORD).load(WORD)).equals(0)
    with code.when(agreed):
        code.call(library, [source, result, count.astype(INT), datatype, op, communicator], INT)
    status.store((~agreed).astype(INT))
    code.finish()
    return jit.Routine(jit.load(module), "all_reduce")
