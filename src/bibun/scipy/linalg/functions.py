"""Functions of matrices, and Sylvester's equation, which the derivative of the square root solves."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.linalg

from bibun.control.direct import repeat
from bibun.ops import factorings
from bibun.ops.complex_parts import adjoint
from bibun.ops.elementwise import where
from bibun.ops.primitive import ArrayType, Value, is_complex, zeros
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import common_dtype
from bibun.ops.windows import filled
from bibun.scipy.kernels import compiles
from bibun.scipy.linalg.arguments import checked, square
from bibun.scipy.rows import refuse_options, stands_for


def _for_each(function: Callable[..., np.ndarray], *stacks: np.ndarray) -> np.ndarray:
    result = np.empty(stacks[-1].shape, np.result_type(*stacks))
    for index in np.ndindex(result.shape[:-2]):
        result[index] = function(*(stack[index] for stack in stacks))
    return result


class MatrixFunction(factorings.Lapack):
    """The transpose of its derivative is its derivative at the transposed matrix."""

    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return ArrayType(a.shape, a.dtype)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value) -> list[Value]:
        return [self.jvp([gradient.mT], operands, result).mT]


class Exponential(MatrixFunction):
    name = "expm"
    effectful = False

    def evaluate(self, a: Value) -> Value:
        return scipy.linalg.expm(a)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
        return frechet(operands[0], tangents[0])


def _doubled(a: Value, corner: Value) -> Value:
    """[[a, corner], [0, a]]."""
    return np.concatenate([np.concatenate([a, corner], -1), np.concatenate([zeros(a), a], -1)], -2)


class Frechet(factorings.Lapack):
    """The exponential's derivative at `a` in the direction `e`: the corner of the exponential of `_doubled(a, e)`."""

    name = "expm_frechet"
    effectful = False

    def evaluate(self, a: Value, e: Value) -> Value:
        size, n = _norm(e), a.shape[-1]
        size = np.where(size > 0, size, 1)  # A large direction would cost squarings, and so digits.
        return scipy.linalg.expm(_doubled(a, e / size))[..., :n, n:] * size

    def abstract_eval(self, a: ArrayType, e: ArrayType) -> ArrayType:
        return ArrayType(a.shape, common_dtype(a, e))

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
        if tangents[0] is None:
            return self(operands[0], tangents[1])
        n = result.shape[-1]
        return self(_doubled(*operands), _doubled(*filled(tangents, operands)))[..., :n, n:]

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Any) -> list[Value]:
        whole, n = self(_doubled(*operands).mT, _doubled(zeros(gradient), gradient)), gradient.shape[-1]
        return [whole[..., :n, :n] + whole[..., n:, n:], whole[..., :n, n:]]


class SquareRoot(MatrixFunction):
    name = "sqrtm"

    def evaluate(self, a: Value) -> Value:
        def root_of(matrix: np.ndarray) -> np.ndarray:
            root = scipy.linalg.sqrtm(matrix)
            if not is_complex(a) and np.any(np.abs(root.imag) > math.sqrt(np.finfo(a.dtype).eps) * np.abs(root).max()):
                raise ValueError(
                    "scipy.linalg.sqrtm: this real matrix has a complex root, but here a dtype cannot depend on the "
                    "data. Pass a.astype(complex)."
                )
            return root if is_complex(a) else root.real

        return _for_each(root_of, a)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, root: Value) -> Value:
        return sylvester(root, root, tangents[0])


class Sylvester(factorings.Lapack):
    """`x` such that `a @ x + x @ b == q`."""

    name = "sylvester"

    def evaluate(self, a: Value, b: Value, q: Value) -> Value:
        return _for_each(scipy.linalg.solve_sylvester, a, b, q)

    def abstract_eval(self, a: ArrayType, b: ArrayType, q: ArrayType) -> ArrayType:
        return ArrayType(q.shape, common_dtype(a, b, q))

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], x: Value) -> Value:
        da, db, dq = tangents
        terms = [
            each for each in (dq, da if da is None else -da @ x, db if db is None else -x @ db) if each is not None
        ]
        return self(*operands[:2], sum(terms[1:], terms[0]))

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], x: Value) -> list[Value]:
        to_q = self(operands[0].mT, operands[1].mT, gradient)
        return [-to_q @ x.mT if wanted[0] else None, -x.mT @ to_q if wanted[1] else None, to_q]


exponential, frechet, square_root, sylvester = Exponential(), Frechet(), SquareRoot(), Sylvester()


def _norm(a: Value) -> Value:
    return np.max(np.sum(np.abs(a), -2, keepdims=True), -1, keepdims=True, initial=0)


def _times(a: list[Value], b: list[Value]) -> list[Value]:
    """The product of two matrices, each in a list with its derivative if that is wanted."""
    return [a[0] @ b[0], *(da @ b[0] + a[0] @ db for da, db in zip(a[1:], b[1:], strict=True))]


@compiles(exponential)
@compiles(frechet)
def _by_squaring(*operands: Value) -> list[Value]:
    """Taylor's series to the twentieth power for a matrix that has been halved enough, and then as many squarings.

    Roots of the norms of powers bound the series' rest, and ask for fewer halvings than the matrix's own norm would
    (Al-Mohy and Higham, 2009). The series needs no solve, so a stack of small matrices is vectorised.
    """

    def squared(done: Value, total: list[Value]) -> list[Value]:
        return [where(done < halvings, new, old) for new, old in zip(_times(total, total), total, strict=True)]

    x = [as_dtype(each, np.dtype(float)) for each in operands]
    powers = [[np.eye(x[0].shape[-1]), 0.0][: len(x)], x, x2 := _times(x, x), _times(x2, x), _times(x2, x2)]
    radius = np.maximum(np.log(_norm(powers[3][0])) / 3, np.log(_norm(powers[4][0])) / 4)
    halvings = np.ceil((radius - math.log(1.4)) / math.log(2))
    halvings = where(halvings > 0, np.minimum(halvings, 250), 0)
    powers[1:] = [[each * np.exp2(-k * halvings) for each in powers[k]] for k in range(1, 5)]
    total = [each / math.factorial(20) for each in powers[4]]
    for first in range(16, -1, -4):
        total = [
            sum((powers[k][at] * (1 / math.factorial(first + k)) for k in range(4)), each)
            for at, each in enumerate(total)
        ]
        total = _times(total, powers[4]) if first else total
    return [as_dtype(repeat(np.max(halvings), squared, total)[-1], operands[0].dtype)]


@stands_for(scipy.linalg.expm)
def expm(A: Any) -> Value:
    if not is_complex(a := square(A, False)):
        return exponential(a)
    x, y, n = np.real(a), np.imag(a), a.shape[-1]
    whole = exponential(np.concatenate([np.concatenate([x, -y], -1), np.concatenate([y, x], -1)], -2))
    return whole[..., :n, :n] + 1j * whole[..., n:, :n]


@stands_for(scipy.linalg.sqrtm)
def sqrtm(A: Any, disp: bool = True) -> Value:
    refuse_options("linalg.sqrtm", disp=not disp)
    return square_root(square(A, False))


@stands_for(scipy.linalg.solve_sylvester)
def solve_sylvester(a: Any, b: Any, q: Any) -> Value:
    a, b, q = square(a, True), square(b, True), checked(q, True)
    if q.shape != a.shape[:-1] + b.shape[-1:] or a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"q of shape {q.shape} does not fit a of shape {a.shape} and b of shape {b.shape}.")
    dtype = np.result_type(a.dtype, b.dtype, q.dtype)
    return sylvester(*(as_dtype(x, dtype) for x in (a, b, q)))


@stands_for(scipy.linalg.solve_continuous_lyapunov)
def solve_continuous_lyapunov(a: Any, q: Any) -> Value:
    a = square(a, True)
    return solve_sylvester(a, adjoint(a), q)
