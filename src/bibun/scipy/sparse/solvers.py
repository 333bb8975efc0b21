"""The primitives that solve sparse systems. Their derivatives are those of the exact solution, by one more solve.

The first operands of each are a square matrix's values, rows and columns, and then the right side.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from bibun.control.direct import repeat_while
from bibun.ops.complex_parts import conj
from bibun.ops.gathering import INDEX, gather, require, scatter
from bibun.ops.primitive import ArrayType, Primitive, Value, zeros
from bibun.scipy.kernels import compiles
from bibun.scipy.sparse import factors


def _product(values: Value, rows: Value, columns: Value, x: Value) -> Value:
    terms = values.reshape(-1, *(1,) * (x.ndim - 1)) * gather(x, columns)
    return scatter(np.zeros(x.shape, terms.dtype), rows, terms, add=True)


def _changed_side(change: Value, rows: Value, columns: Value, db: Value, x: Value) -> Value:
    """The right side of the system that the solution's tangent solves."""
    if change is None:
        return db
    moved = _product(change, rows, columns, x)
    return -moved if db is None else db - moved


class SparseSolve(Primitive):
    """The right side is a matrix. With `transposed`, rows and columns change roles, but the factors are the same."""

    name = "spsolve"

    def evaluate(self, values: Value, rows: Value, columns: Value, b: Value, transposed: bool) -> Value:
        return factors.solve(values, rows, columns, b, transposed)

    def abstract_eval(self, values: ArrayType, rows: Any, columns: Any, b: ArrayType, transposed: bool) -> ArrayType:
        return ArrayType(b.shape, np.result_type(values.dtype, b.dtype))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, True, True, False, wanted[0])

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], x: Value, transposed: bool) -> Value:
        rows, columns = operands[2:0:-1] if transposed else operands[1:3]
        return self(*operands[:3], _changed_side(tangents[0], rows, columns, tangents[3], x), transposed=transposed)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], x: Value, transposed: bool) -> list[Value]:
        rows, columns = operands[2:0:-1] if transposed else operands[1:3]
        to_b = self(*operands[:3], gradient, transposed=not transposed)
        return [-np.sum(gather(to_b, rows) * gather(x, columns), 1) if wanted[0] else None, None, None, to_b]

    def batch(self, batched: Sequence[bool], *operands: Value, transposed: bool) -> Value:
        if any(batched[:3]):
            size = len(operands[list(batched).index(True)])
            examples = ([x[at] if flag else x for flag, x in zip(batched, operands, strict=True)] for at in range(size))
            return np.stack([self(*example, transposed=transposed) for example in examples])
        size, n, width = (b := operands[3]).shape
        x = self(*operands[:3], np.moveaxis(b, 0, 1).reshape(n, size * width), transposed=transposed)
        return np.moveaxis(x.reshape(n, size, width), 1, 0)


class ConjugateGradients(Primitive):
    """After the right side come the start and, if there is one, the preconditioner's values, rows and columns.

    It gives the solution and SciPy's `info`.
    """

    name = "cg"
    multiple = True

    def evaluate(self, *operands: Value, rtol: float, atol: float, maxiter: int) -> tuple[Value, Value]:
        def matrix(values: Value, rows: Value, columns: Value) -> Any:
            return scipy.sparse.csr_array((values, (rows, columns)), (len(b), len(b)))

        b, start, *rest = operands[3:]
        options = {"rtol": rtol, "atol": atol, "maxiter": maxiter, "M": matrix(*rest) if rest else None}
        x, info = scipy.sparse.linalg.cg(matrix(*operands[:3]), b.copy(), start.copy(), **options)
        return x, np.int64(info)

    def abstract_eval(self, *types: ArrayType, **params: Any) -> tuple[ArrayType, ...]:
        return ArrayType(types[3].shape, types[3].dtype), ArrayType((), INDEX)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Any, **params: Any) -> list[Value]:
        side = _changed_side(tangents[0], operands[1], operands[2], tangents[3], result[0])
        return [None if side is None else self._again(operands[:3], side, operands[5:], result[1], params), None]

    def vjp(self, gradients: Any, wanted: Any, operands: Sequence[Value], result: Any, **params: Any) -> list[Value]:
        values, rows, columns, _, _, *rest = operands
        to_b = self._again((values, columns, rows), gradients[0], [*map(conj, rest)], result[1], params)
        to_values = -gather(to_b, rows) * gather(result[0], columns) if wanted[0] else None
        return [to_values, None, None, to_b, *[None] * (1 + len(rest))]

    def _again(self, matrix: Sequence[Value], b: Value, rest: Sequence[Value], info: Value, params: Any) -> Value:
        # The absolute tolerance is in the units of the first right side, which are not those of a derivative.
        tolerances = {"rtol": params["rtol"] or 1e-10, "atol": 0.0}
        x, status = self(*matrix, b, zeros(b), *rest, **params | tolerances)
        message = "scipy.sparse.linalg.cg did not converge, so it has no derivative. Raise maxiter, or use spsolve."
        require((info == 0) & (status == 0), message, np.linalg.LinAlgError)
        return x


sparse_solve, conjugate_gradients = SparseSolve(), ConjugateGradients()


@compiles(conjugate_gradients)
def _iterated(*operands: Value, rtol: float, atol: float, maxiter: int) -> list[Value]:
    def step(state: list[Value]) -> list[Value]:
        x, r, p, rho, count = state
        z = _product(rest[0], rest[1], rest[2], r) if rest else r
        p = z + (later := r @ z) / rho * p
        q = _product(values, rows, columns, p)
        alpha = later / (p @ q)
        return [x + alpha * p, r - alpha * q, p, later, count + 1]

    def goes_on(state: list[Value]) -> Value:
        return ~(np.sqrt(state[1] @ state[1]) < limit) & (state[-1] < maxiter) & (size != 0)

    values, rows, columns, b, start, *rest = operands
    size = np.sqrt(b @ b)
    limit = np.maximum(atol, rtol * size)
    first = [start, b - _product(values, rows, columns, start), np.zeros_like(b), b.dtype.type(1), np.int64(0)]
    x, *_, count = repeat_while(goes_on, step, first)
    return [np.where(size == 0, 0, x), np.where(count == maxiter, count, 0)]
