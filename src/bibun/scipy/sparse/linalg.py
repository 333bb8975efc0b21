"""`scipy.sparse.linalg` for bibun's arrays. `compile` interprets what is not marked native."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse.linalg

from bibun.capture.origins import native
from bibun.ops.operands import array_operand, inexact_operand, without_derivatives
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported
from bibun.ops.shaping import as_dtype
from bibun.scipy.rows import is_ours, refuse_options, stands_for, the_rest_of
from bibun.scipy.sparse.entries import Entries, in_range
from bibun.scipy.sparse.matrices import SparseArray, adopted, is_sparse
from bibun.scipy.sparse.solvers import conjugate_gradients, sparse_solve

__all__ = ["cg", "factorized", "splu", "spsolve"]
__getattr__ = the_rest_of(scipy.sparse.linalg)


def _operands(a: Entries, b: Value) -> list[Value]:
    """The matrix and the right side, in one dtype."""
    n = a.shape[0]
    if a.shape != (n, n) or b.shape[:1] != (n,) or b.ndim > 2:
        raise ValueError(f"expected a square matrix and a right side to fit, but got shapes {a.shape} and {b.shape}.")
    values = inexact_operand(a.values)
    dtype = np.result_type(values.dtype, b.dtype, np.float32)
    return [as_dtype(values, dtype), in_range(a.rows, n), in_range(a.columns, n), as_dtype(b, dtype)]


@native
def _solved(a: Entries, b: Any, transposed: bool = False) -> Value:
    *matrix, b = _operands(a, inexact_operand(b))
    return sparse_solve(*matrix, b[:, None] if b.ndim == 1 else b, transposed=transposed).reshape(b.shape)


@stands_for(scipy.sparse.linalg.spsolve, followed=True)
def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Any:
    if not (isinstance(A, SparseArray) or isinstance(b, SparseArray) or is_ours(A, b)):
        return NotImplemented
    refuse_options("sparse.linalg.spsolve", b=is_sparse(b) and b.shape[1] > 1)
    x = _solved(adopted(A).entries, adopted(b).toarray() if is_sparse(b) else b)
    return x[:, 0] if x.shape[1:] == (1,) else x


class Factors:
    """What `splu` gives where its result may meet bibun's arrays. For plain data it is SciPy's `SuperLU`."""

    def __init__(self, matrix: Any, args: Sequence[Any], options: dict[str, Any]) -> None:
        self._matrix, self.shape, self._scipys = adopted(matrix).copy(), matrix.shape, None
        if not is_ours(self._matrix.held):
            self._scipys = scipy.sparse.linalg.splu(self._matrix.to_scipy().tocsc(), *args, **options)

    def solve(self, rhs: Any, trans: str = "N") -> Value:
        if not is_ours(self._matrix.held, rhs) and self._scipys is not None:
            return self._scipys.solve(rhs, trans)
        if trans not in ("N", "T", "H"):
            raise ValueError("trans must be N, T, or H")
        if trans == "H":
            return np.conjugate(self.solve(np.conjugate(rhs), "T"))
        return _solved(self._matrix.entries, rhs, trans == "T")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._scipys is None:
            raise AttributeError(f"the factors of a matrix that holds bibun's arrays can solve, but have no {name!r}")
        return getattr(self._scipys, name)


@stands_for(scipy.sparse.linalg.splu, followed=True)
def splu(A: Any, *args: Any, **options: Any) -> Factors:
    return Factors(A, args, options)


@stands_for(scipy.sparse.linalg.factorized, followed=True)
def factorized(A: Any) -> Any:
    return Factors(A, (), {}).solve


@native
def _iterated(a: Entries, b: Any, x0: Any, m: Entries | None, rtol: Any, atol: Any, maxiter: Any) -> tuple[Value, Any]:
    if (b := inexact_operand(b)).shape[1:] not in ((), (1,)):
        raise ValueError(f"shapes of A {a.shape} and b {b.shape} are incompatible")
    *matrix, b = _operands(a, b.reshape(-1))
    start = np.zeros(b.shape, b.dtype) if x0 is None else as_dtype(without_derivatives(x0).reshape(b.shape), b.dtype)
    rest = []
    if m is not None:
        values, rows, columns, _ = _operands(m._replace(values=without_derivatives(m.values)), b)
        rest = [as_dtype(values, b.dtype), rows, columns]
    maxiter = 10 * len(b) if maxiter is None else operator.index(maxiter)
    x, info = conjugate_gradients(*matrix, b, start, *rest, rtol=float(rtol), atol=float(atol), maxiter=maxiter)
    return x, array_operand(info)[()]


@stands_for(scipy.sparse.linalg.cg, followed=True)
def cg(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: float = 1e-5,
    atol: float = 0.0,
    maxiter: Any = None,
    M: Any = None,
    callback: Any = None,
) -> Any:
    if not (isinstance(A, SparseArray) or isinstance(M, SparseArray) or is_ours(A, b, x0, M)):
        return NotImplemented
    if isinstance(A, scipy.sparse.linalg.LinearOperator) or isinstance(M, scipy.sparse.linalg.LinearOperator):
        raise unsupported("scipy.sparse.linalg.cg with a LinearOperator")
    refuse_options("sparse.linalg.cg", callback=callback is not None, x0=isinstance(x0, str))
    return _iterated(adopted(A).entries, b, x0, None if M is None else adopted(M).entries, rtol, atol, maxiter)
