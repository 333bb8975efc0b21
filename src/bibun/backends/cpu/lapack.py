"""Calls SciPy's LAPACK straight from native code for the common solvers, where going through Python would dominate."""

import ctypes
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.memory import Branch, Callback, Foreign, Repeat, View, allocate, dense_strides
from bibun.lowering.program import lower
from bibun.ops import factorings
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.tape.tape import Node
from bibun.tape.tracing import record

_INTEGER, _DOUBLE = np.dtype(np.intc), np.dtype(np.float64)


def _cholesky(n: int, columns: int, a: View) -> tuple[str, list[Any]]:
    return "dpotrf", ["L", n, a, n]


def _solve(n: int, columns: int, a: View, b: View) -> tuple[str, list[Any]]:
    return "dgesv", [n, columns, a, n, allocate((n,), _INTEGER), b, n]


def _solve_triangular(n: int, columns: int, a: View, b: View, lower: bool) -> tuple[str, list[Any]]:
    return "dtrtrs", ["L" if lower else "U", "N", "N", n, columns, a, n, b, n]


ROUTINES: dict[Primitive, Callable[..., tuple[str, list[Any]]]] = {
    factorings.cholesky: _cholesky,
    factorings.solve: _solve,
    factorings.solve_triangular: _solve_triangular,
}


def call_lapack(node: Node, operands: Sequence[Materialized], block: Block) -> View | None:
    """Add the steps that compute `node`. Like NumPy, they work in double precision."""
    if not node.type.size or not _takes_c_ints():
        return None
    shape, is_cholesky = node.type.shape, node.primitive is factorings.cholesky
    work = [_computed(lambda x: x.astype(_DOUBLE), value, block) for value in operands]
    repeat = Repeat(math.prod(shape[:-2]), [])
    matrices = [repeat.cursor(view, math.prod(view.shape[-2:])) for view in work]
    name, arguments = ROUTINES[node.primitive](*shape[-2:], *matrices, **node.params)

    def fail() -> NoReturn:
        problem = "Matrix is not positive definite" if is_cholesky else "Singular matrix"
        raise np.linalg.LinAlgError(f"{problem} ({node.site})")

    status, cycles = allocate((), _INTEGER), shape[-2] ** 2 * sum(shape[-2:])
    repeat.body = [
        Foreign(_exported(name)[1], [*map(_by_reference, arguments), status], name, node.site, cycles),
        Branch(status, [Callback(fail, [], 0, name, node.site, only_raises=True)]),
    ]
    block.steps.append(repeat)
    if not is_cholesky and node.type.dtype == _DOUBLE:
        return work[-1]
    return _computed(
        lambda x: (np.tril(x) if is_cholesky else x).astype(node.type.dtype), Materialized(work[-1], block), block
    )


def _computed(function: Callable[[Value], Value], source: Materialized, block: Block) -> View:
    """A new stack of matrices, each stored column by column as LAPACK wants."""
    tape, _ = record(lambda x: [function(x)], [ArrayType(source.view.shape, source.view.dtype)])
    ((shape, dtype, _),) = tape.output_types
    axes = list(range(len(shape)))
    target = allocate(shape, dtype, dense_strides(shape, axes[:-2] + axes[:-3:-1]))
    lower(tape, [source], [target], block)
    return target


def _by_reference(argument: View | int | str) -> View:
    if isinstance(argument, View):
        return argument
    return constant_view(
        np.array(ord(argument), np.uint8) if isinstance(argument, str) else np.array(argument, _INTEGER)
    )


def _takes_c_ints() -> bool:
    """From 1.18, SciPy can be built to take 64-bit integers instead. Its LAPACK is then reached through Python."""
    return _exported("dgesv")[0].startswith(b"void (int *, int *,")


@functools.cache
def _exported(name: str) -> tuple[bytes, int]:
    """A routine's C signature and address."""
    capsule = importlib.import_module("scipy.linalg.cython_lapack").__pyx_capi__[name]
    signature = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return signature, unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature)
