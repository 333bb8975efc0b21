"""Solving by way of triangular factors: Cholesky's, and those of Gaussian elimination."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from bibun.backends.cpu import lapack
from bibun.backends.cpu.libraries import LIBRARY_CALLS
from bibun.codegen.ir import WORD, Function, Register
from bibun.ops import factorings
from bibun.ops.complex_parts import adjoint
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX, check_index, gather, scatter
from bibun.ops.operands import array_operand, without_derivatives
from bibun.ops.primitive import ArrayType, Primitive, Value, is_complex
from bibun.ops.registry import unsupported
from bibun.ops.shaping import as_dtype, spread_to
from bibun.scipy.kernels import kernel_of
from bibun.scipy.linalg.arguments import solved, square, transposition
from bibun.scipy.rows import stands_for

_triangular = factorings.solve_triangular


class Lu(factorings.Lapack):
    """Both factors in one matrix, and the row exchanges as numbers of its dtype."""

    name = "lu"
    multiple = True
    effectful = False

    def evaluate(self, a: Value) -> tuple[Value, Value]:
        factors, pivots = np.empty_like(a), np.empty(a.shape[:-1], a.dtype)
        for index in np.ndindex(a.shape[:-2]):
            factors[index], pivots[index] = scipy.linalg.lu_factor(a[index], check_finite=False)
        return factors, pivots

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return ArrayType(a.shape, a.dtype), ArrayType(a.shape[:-1], a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value]) -> list[Value]:
        lower, upper = _with_unit_diagonal(np.tril(result[0])), np.triu(result[0])
        half = _triangular(lower, _permuted(tangents[0], result[1]), lower=True)
        inner = _triangular(upper.mT, half.mT, lower=True).mT
        return [lower @ np.tril(inner, -1) + np.triu(inner) @ upper, None]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        if (gradient := gradients[0]) is None:
            return [None]
        lower, upper = _with_unit_diagonal(np.tril(result[0])), np.triu(result[0])
        inner = np.tril(lower.mT @ np.tril(gradient, -1), -1) + np.triu(np.triu(gradient) @ upper.mT)
        half = _triangular(upper, inner.mT, lower=False).mT
        return [_permuted(_triangular(lower.mT, half, lower=False), result[1], inverse=True)]


class Permutation(Primitive):
    """The order in which LAPACK's exchanges leave the rows. They are int64, along the last axis, and in range."""

    name = "permutation"

    def evaluate(self, pivots: Value) -> Value:
        result = np.empty_like(pivots)
        for index in np.ndindex(pivots.shape[:-1]):
            order = list(range(pivots.shape[-1]))
            for row, other in enumerate(pivots[index].tolist()):
                order[row], order[other] = order[other], order[row]
            result[index] = order
        return result

    def abstract_eval(self, pivots: ArrayType) -> ArrayType:
        return ArrayType(pivots.shape, INDEX)

    def batch(self, batched: Any, pivots: Value) -> Value:
        return self(pivots)


lu, permutation = Lu(), Permutation()
lapack.ROUTINES[lu] = lapack.ROUTINES[factorings.slogdet]._replace(finish=lambda factors, pivots: [factors, pivots - 1])
LIBRARY_CALLS[lu] = lapack.call_lapack


@kernel_of(permutation, lambda pivots: (pivots.size // pivots.shape[-1], pivots.shape[-1]))
def _exchange(code: Function, dtypes: Any, count: Register, n: Register, pivots: Register, result: Register) -> None:
    with code.loop(0, count) as matrix:
        exchanges, order = pivots.offset(matrix * n, WORD), result.offset(matrix * n, WORD)
        with code.loop(0, n) as row:
            order.offset(row, WORD).store(row)
        with code.loop(0, n) as row:
            here, there = order.offset(row, WORD), order.offset(exchanges.offset(row, WORD).load(WORD), WORD)
            first, second = here.load(WORD), there.load(WORD)
            here.store(second)
            there.store(first)


def _permuted(b: Value, pivots: Value, *, inverse: bool = False) -> Value:
    stack, n = b.shape[:-2], b.shape[-2]
    pivots = as_dtype(np.real(without_derivatives(pivots)), INDEX)
    order = permutation(
        check_index(pivots, size=n, wrap=False, message="pivot {index} is out of range for {size} rows")
    )
    order = spread_to(order, (*stack, n)) + n * np.arange(math.prod(stack)).reshape(*stack, 1)
    rows, order = b.reshape(order.size, b.shape[-1]), order.reshape(-1)
    moved = scatter(np.zeros(rows.shape, b.dtype), order, rows, add=True) if inverse else gather(rows, order)
    return moved.reshape(b.shape)


def _with_unit_diagonal(a: Value) -> Value:
    return where(np.eye(a.shape[-1], dtype=bool), 1, a)


def symmetric(a: Value, lower: bool) -> Value:
    """The symmetric matrix that has one triangle of `a`."""
    triangle = np.tri(a.shape[-1], dtype=bool)
    return where(triangle if lower else triangle.T, a, a.mT)


def hermitian(a: Value, lower: bool) -> Value:
    """The Hermitian one. LAPACK does not read the imaginary part of the diagonal."""
    if not is_complex(a):
        return symmetric(a, lower)
    off_diagonal = np.tril(a, -1) if lower else np.triu(a, 1)
    return where(np.eye(a.shape[-1], dtype=bool), a.real, off_diagonal + adjoint(off_diagonal))


_STRUCTURES: dict[Any, Callable[[Value, bool], Value]] = {
    **dict.fromkeys([None, "gen", "general", "banded"], lambda a, lower: a),
    **dict.fromkeys(["sym", "symmetric"], symmetric),
    **dict.fromkeys(["her", "hermitian", "pos", "positive definite"], hermitian),
    "diagonal": lambda a, lower: np.tril(np.triu(a)),
    "tridiagonal": lambda a, lower: np.tril(np.triu(a, -1), 1),
    "upper triangular": lambda a, lower: np.triu(a),
    "lower triangular": lambda a, lower: np.tril(a),
}


def assumed(a: Value, structure: Any, lower: bool) -> Value:
    """The matrix that SciPy takes `a` for, given `assume_a`."""
    if structure not in _STRUCTURES:
        raise ValueError(f"{structure} is not a recognized matrix structure")
    return _STRUCTURES[structure](a, lower)


@stands_for(scipy.linalg.solve)
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: Any = None,
    transposed: bool = False,
) -> Value:
    a = square(a, check_finite)
    if assume_a in ("pos", "positive definite") and not transposed:
        return cho_solve(cho_factor(a, lower, check_finite=False), b, check_finite=check_finite)
    a = assumed(a, assume_a, lower)
    return solved(factorings.solve, a.mT if transposed else a, b, check_finite)


@stands_for(scipy.linalg.solve_triangular)
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Value:
    a, trans = square(a, check_finite), transposition(trans)
    a = _with_unit_diagonal(a) if unit_diagonal else a
    a = adjoint(a) if trans == 2 else a.mT if trans else a
    return solved(functools.partial(_triangular, lower=bool(lower) != bool(trans)), a, b, check_finite)


@stands_for(scipy.linalg.cholesky)
def cholesky(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Value:
    return np.linalg.cholesky(square(a, check_finite), upper=not lower)


@stands_for(scipy.linalg.cho_factor)
def cho_factor(a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Value, bool]:
    return cholesky(a, lower, check_finite=check_finite), lower


@stands_for(scipy.linalg.cho_solve)
def cho_solve(c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Value:
    def substitute(factor: Value, b: Value) -> Value:
        return _triangular(adjoint(factor), _triangular(factor, b, lower=True), lower=False)

    factor, lower = square(c_and_lower[0], check_finite), c_and_lower[1]
    return solved(substitute, factor if np.all(lower) else adjoint(factor), b, check_finite)


@stands_for(scipy.linalg.lu_factor)
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Value, Value]:
    if len(set(array_operand(a).shape[-2:])) > 1:
        raise unsupported("scipy.linalg.lu_factor of a matrix that is not square")
    factors, pivots = lu(square(a, check_finite))
    return factors, as_dtype(np.real(without_derivatives(pivots)), np.dtype(np.int32))


@stands_for(scipy.linalg.lu_solve)
def lu_solve(lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True) -> Value:
    def substitute(factors: Value, b: Value) -> Value:
        if not trans:
            half = _triangular(_with_unit_diagonal(factors), _permuted(b, pivots), lower=True)
            return _triangular(factors, half, lower=False)
        turned = adjoint(factors) if trans == 2 else factors.mT
        x = _triangular(_with_unit_diagonal(turned), _triangular(turned, b, lower=True), lower=False)
        return _permuted(x, pivots, inverse=True)

    pivots, trans = array_operand(lu_and_piv[1]), transposition(trans)
    return solved(substitute, square(lu_and_piv[0], False), b, check_finite)
