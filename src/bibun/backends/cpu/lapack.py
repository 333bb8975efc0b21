"""Calls SciPy's LAPACK straight from native code for the common solvers, where going through Python would dominate."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bibun.codegen.cython import exported
from bibun.lowering.blocks import Block, Materialized, constant_view
from bibun.lowering.decompositions import determinant, signed_logarithm
from bibun.lowering.memory import Branch, Callback, Foreign, Repeat, Step, View, allocate, dense_strides
from bibun.lowering.program import lower, lower_anew
from bibun.ops import factorings
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.tape.tape import Node
from bibun.tape.tracing import record

_INTEGER, _DOUBLE = np.dtype(np.intc), np.dtype(np.float64)
_CALL_CYCLES = 400


class Routine(NamedTuple):
    name: str
    arguments: Callable[..., list[Any]]
    """Given the order, the last operand's columns, and a view of each array, these are all but the status."""
    problem: str | None = None
    """What a status other than zero means, if that is an error."""
    finish: Callable[..., Sequence[Value]] | None = None
    """Makes the results from the arrays. Without it, the last operand's array is the result."""
    vector: np.dtype | None = None
    """It has one more array, of this dtype, with an entry for each row."""
    has_matrix: bool = False
    """After that it has a matrix like the last operand, for a result that does not overwrite it."""
    then: "Routine | None" = None
    """A second call, on the same arrays."""


def _eigh_arguments(n: int, columns: int, a: View, values: View, lower: bool) -> list[Any]:
    numbers, integers = 2 * n * n + 70 * n + 4200, 5 * n + 3  # Enough for the blocked algorithms.
    work = [allocate((numbers,), _DOUBLE), numbers, allocate((integers,), _INTEGER), integers]
    return ["V", "L" if lower else "U", n, a, n, values, *work]


def _slogdet(factors: Value, pivots: Value) -> list[Value]:
    exchanges = np.sum(pivots != np.arange(1, pivots.shape[-1] + 1), -1)
    return signed_logarithm(np.diagonal(factors, 0, -2, -1), exchanges & 1 == 1)


_LU = Routine("dgetrf", lambda n, _, a, pivots: [n, n, a, n, pivots], None, _slogdet, _INTEGER)
ROUTINES: dict[Primitive, Routine] = {
    factorings.cholesky: Routine(
        "dpotrf", lambda n, _, a: ["L", n, a, n], "Matrix is not positive definite", lambda a: [np.tril(a)]
    ),
    # For few right sides, the dgesv of some OpenBLAS releases factors on one thread.
    factorings.solve: Routine(
        "dgetrf",
        lambda n, _, a, b, pivots: [n, n, a, n, pivots],
        "Singular matrix",
        vector=_INTEGER,
        then=Routine("dgetrs", lambda n, columns, a, b, pivots: ["N", n, columns, a, n, pivots, b, n]),
    ),
    factorings.solve_triangular: Routine(
        "dtrtrs", lambda n, columns, a, b, lower: ["UL"[lower], "N", "N", n, columns, a, n, b, n], "Singular matrix"
    ),
    factorings.slogdet: _LU,
    factorings.det: _LU._replace(finish=lambda *arrays: determinant(*_slogdet(*arrays))),
    factorings.eigh: Routine(
        "dsyevd", _eigh_arguments, "Eigenvalues did not converge", lambda vectors, values: [values, vectors], _DOUBLE
    ),
}


def call_lapack(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
    """Add the steps that compute `node`. Like NumPy, they work in double precision."""
    routine, shape, dtype = ROUTINES[node.primitive], operands[-1].shape, operands[-1].view.dtype
    if 0 in shape or not takes_c_ints():
        return None
    arrays = [_by_columns(value, block) for value in operands]
    arrays += [allocate(shape[:-1], routine.vector)] if routine.vector else []
    arrays += [_allocate_by_columns(shape)] if routine.has_matrix else []
    repeat = Repeat(math.prod(shape[:-2]), [])
    current = [repeat.cursor(view, math.prod(view.shape[len(shape) - 2 :])) for view in arrays]
    for call in filter(None, (routine, routine.then)):
        repeat.body += _steps(call, call.arguments(*shape[-2:], *current, **node.params), shape, node)
    block.steps.append(repeat)
    if routine.finish is None:
        arrays = [arrays[len(operands) - 1]]
        if dtype == _DOUBLE:
            return arrays

    def finished(*values: Value) -> list[Value]:
        return [x.astype(dtype) for x in (routine.finish(*values) if routine.finish else values)]

    tape, _ = record(finished, [ArrayType(view.shape, view.dtype) for view in arrays])
    return lower_anew(tape, [Materialized(view, block) for view in arrays], block)


def _steps(routine: Routine, arguments: list[Any], shape: tuple[int, ...], node: Node) -> list[Step]:
    def fail() -> NoReturn:
        raise np.linalg.LinAlgError(f"{routine.problem} ({node.site})")

    name, status = routine.name, allocate((), _INTEGER)
    views, cycles = [*map(by_reference, arguments), status], _CALL_CYCLES + shape[-2] ** 2 * sum(shape[-2:])
    call = Foreign(_exported(name)[1], views, name, node.site, cycles)
    check = Branch(status, [Callback(fail, [], 0, name, node.site, only_raises=True)])
    return [call, check] if routine.problem else [call]


def _by_columns(source: Materialized, block: Block) -> View:
    """A new stack of matrices in double precision, each stored column by column as LAPACK wants."""
    tape, _ = record(lambda x: [x.astype(_DOUBLE)], [ArrayType(source.shape, source.view.dtype)])
    target = _allocate_by_columns(source.shape)
    lower(tape, [source], [target], block)
    return target


def _allocate_by_columns(shape: tuple[int, ...]) -> View:
    axes = list(range(len(shape)))
    return allocate(shape, _DOUBLE, dense_strides(shape, axes[:-2] + axes[:-3:-1]))


def by_reference(argument: View | int | float | str) -> View:
    if isinstance(argument, View):
        return argument
    if isinstance(argument, float):
        return constant_view(np.array(argument))
    return constant_view(
        np.array(ord(argument), np.uint8) if isinstance(argument, str) else np.array(argument, _INTEGER)
    )


def takes_c_ints() -> bool:
    """From 1.18, SciPy can be built to take 64-bit integers instead. Its LAPACK is then reached through Python."""
    return _exported("dgesv")[0].startswith(b"void (int *, int *,")


def _exported(name: str) -> tuple[bytes, int]:
    """A routine's C signature and address."""
    return next(iter(exported("scipy.linalg.cython_lapack", name).items()))
