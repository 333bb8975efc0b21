"""`np.linalg`: norms, and the front of the factorings."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops import factorings
from bibun.ops.complex_parts import adjoint, real_counterpart, real_part, squared_size
from bibun.ops.cones import cone_root
from bibun.ops.elementwise import absolute, where
from bibun.ops.functions.queries import is_known_true
from bibun.ops.functions.reductions import axes_of, max_, merged_first
from bibun.ops.layouts import laid_out_by, on_corners
from bibun.ops.operands import inexact_operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import implements, unsupported
from bibun.ops.shaping import as_dtype, as_shape, reduced_shape, row_major, spread_to
from bibun.ops.sizes import broadcast_shapes
from bibun.ops.slopes import Elementwise

EigResult, EighResult, QRResult, SVDResult, SlogdetResult = (
    type(getattr(np.linalg, name)(np.ones((0, 1, 1)))) for name in ("eig", "eigh", "qr", "svd", "slogdet")
)


def _matrices(a: Any, name: str, *, square: bool = False) -> Value:
    a = inexact_operand(a)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(f"np.linalg.{name} takes {'square ' * square}matrices, but got shape {a.shape}.")
    if a.dtype.char not in "fdFD":
        raise TypeError(f"np.linalg.{name} takes single or double precision, but got {a.dtype}; use astype.")
    return a


@implements(np.linalg.norm)
def norm(x: Value, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Value:
    x = inexact_operand(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if (ord is not None or axis is not None) and len(axes) not in (1, 2):
        raise ValueError(f"np.linalg.norm works over one axis or two, but got {len(axes)} of shape {x.shape}.")
    if ord is None or (ord in ("fro", "f") if len(axes) == 2 else ord == 2):
        return cone_root(np.sum(squared_size(x), axes, keepdims=keepdims), x, axes_of(x, axes))
    result = _vector_norm(x, ord, axes[0]) if len(axes) == 1 else _matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord)
    return as_shape(result, reduced_shape(x.shape, axes, keepdims))


def _vector_norm(x: Value, order: Any, axis: int) -> Value:
    if isinstance(order, str):
        raise ValueError(f"{order!r} is no norm of a vector.")
    if order == 0:
        return np.sum(x != 0, axis, real_counterpart(x.dtype))
    sizes = absolute(x) if 2 < order < np.inf else np.abs(x)  # Such a power has no curvature at 0 to lose.
    if order in (np.inf, -np.inf):
        return np.min(sizes, axis) if order < 0 else max_(sizes, axis, initial=None if x.shape[axis] else 0)
    order = float(order)
    return np.sum(sizes, axis) if order == 1 else cone_root(np.sum(sizes**order, axis), x, (axis,), order)


def _matrix_norm(x: Value, order: Any) -> Value:
    if order == "nuc":
        return np.sum(svdvals(x), -1)
    if order not in (1, -1, 2, -2, np.inf, -np.inf):
        raise ValueError(f"{order!r} is no norm of a matrix; use 'fro', 'nuc', ±1, ±2 or ±inf.")
    sizes = svdvals(x) if abs(order) == 2 else np.sum(np.abs(x), -2 if abs(order) == 1 else -1)
    return max_(sizes, -1, initial=None if sizes.shape[-1] else 0) if order > 0 else np.min(sizes, -1)


@implements(np.linalg.vector_norm)
def vector_norm(x: Value, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Value:
    axes = axes_of(x, axis)
    return as_shape(norm(merged_first(x, axes), ord, 0), reduced_shape(x.shape, axes, keepdims))


@implements(np.linalg.matrix_norm)
def matrix_norm(x: Value, *, keepdims: bool = False, ord: Any = "fro") -> Value:
    return norm(x, ord, (-2, -1), keepdims)


def _system(a: Value, b: Any, name: str) -> tuple[Value, Value, bool]:
    """Both sides as matrices of one dtype, and whether `b` was a vector."""
    b = inexact_operand(b)
    columns = as_shape(b, (b.size, 1)) if b.ndim == 1 else b
    if columns.shape[-2:-1] != a.shape[-2:-1]:
        raise ValueError(f"np.linalg.{name}: a right side of shape {b.shape} does not fit a matrix of shape {a.shape}.")
    dtype = np.result_type(a.dtype, b.dtype)
    return as_dtype(a, dtype), as_dtype(columns, dtype), b.ndim == 1


@implements(np.linalg.solve)
def solve(a: Any, b: Any) -> Value:
    a, b, vector = _system(_matrices(a, "solve", square=True), b, "solve")
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    x = factorings.solve(spread_to(a, stack + a.shape[-2:]), spread_to(b, stack + b.shape[-2:]))
    return as_shape(x, x.shape[:-1]) if vector else x


@implements(np.linalg.inv)
def inv(a: Value) -> Value:
    return factorings.inverse(_matrices(a, "inv", square=True))


@implements(np.linalg.det)
def det(a: Value) -> Value:
    return factorings.det(_matrices(a, "det", square=True))


@implements(np.linalg.slogdet)
def slogdet(a: Value) -> Any:
    return SlogdetResult(*factorings.slogdet(_matrices(a, "slogdet", square=True)))


@implements(np.linalg.cholesky)
def cholesky(a: Value, *, upper: bool = False) -> Value:
    a = _matrices(a, "cholesky", square=True)
    return row_major(factorings.cholesky(a.mT).mT) if upper else factorings.cholesky(a)


@implements(np.linalg.eigh)
def eigh(a: Value, UPLO: str = "L") -> Any:
    a = _matrices(a, "eigh", square=True)
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"UPLO is 'L' or 'U', not {UPLO!r}.")
    return EighResult(*factorings.eigh(a, lower=UPLO.upper() == "L"))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: Value, UPLO: str = "L") -> Value:
    return eigh(a, UPLO).eigenvalues


@implements(np.linalg.eig)
def eig(a: Value) -> Any:
    a = _matrices(a, "eig", square=True)
    values, vectors = factorings.eig(a)
    if a.dtype.kind == "f" and _gives_real(_eigenvalue) and is_known_true(values.imag == 0):
        return EigResult(real_part(values).copy(), real_part(vectors).copy())
    return EigResult(values, vectors)


@implements(np.linalg.eigvals)
def eigvals(a: Value) -> Value:
    return eig(a).eigenvalues


def companion_eigenvalues(a: Value, numpys_roots: Callable[[Any], Any]) -> Value:
    """A polynomial's roots, which are real where they can be if NumPy's function makes them so."""
    values = factorings.eig(_matrices(a, "eig", square=True))[0]
    is_real = a.dtype.kind == "f" and _gives_real(numpys_roots) and is_known_true(values.imag == 0)
    return real_part(values).copy() if is_real else values


def _eigenvalue(numbers: list[float]) -> np.ndarray:
    return np.linalg.eigvals(np.diag(numbers))


@functools.cache
def _gives_real(function: Callable[[Any], Any]) -> bool:
    """Whether it drops imaginary parts that are all zero. That differs among NumPy's releases and its functions."""
    return bool(function([1.0, 5.0, 1.0]).dtype.kind == "f")


@implements(np.linalg.qr)
def qr(a: Value, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise unsupported(f"np.linalg.qr with mode={mode!r}")
    a = _matrices(a, "qr")
    rows, columns = a.shape[-2:]
    q, r = factorings.qr(a[..., :rows] if columns > rows else a)
    if columns > rows:
        r = np.concatenate([r, adjoint(q) @ a[..., rows:]], -1)
    elif mode == "complete" and rows > columns:
        q = np.concatenate([q, factorings.completion(a, of="q")], -1)
        r = np.concatenate([r, np.zeros((*a.shape[:-2], rows - columns, columns), a.dtype)], -2)
    if a.ndim > 2:
        r = laid_out_by(r, on_corners(lambda memory: np.triu(np.zeros_like(memory))), a)
    return r if mode == "r" else QRResult(q, r)


@implements(np.linalg.svd)
def svd(a: Value, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a = _matrices(a, "svd")
    u, s, vh = factorings.svd(a)
    if not compute_uv:
        return s
    if full_matrices and a.shape[-2] > a.shape[-1]:
        u = np.concatenate([u, factorings.completion(a, of="u")], -1)
    elif full_matrices and a.shape[-2] < a.shape[-1]:
        vh = np.concatenate([vh, factorings.completion(a, of="v").mT], -2)
    return SVDResult(u, s, vh)


@implements(np.linalg.svdvals)
def svdvals(x: Value) -> Value:
    return svd(x, compute_uv=False)


@functools.cache
def _cond_refuses_nan() -> bool:
    """NumPy 2.4 raises, and 2.6 gives NaN."""
    try:
        np.linalg.cond(np.array([[0, np.nan], [1, 2]]))
    except np.linalg.LinAlgError:
        return True
    return False


@implements(np.linalg.cond)
def cond(x: Value, p: Any = None) -> Value:
    if p in (None, 2, -2):
        # NumPy gives inf for an infinite matrix, even where its SVD refuses one. A NaN is left for the SVD to refuse.
        is_zeroed = np.any(~np.isfinite(x), (-2, -1), keepdims=True)
        s = svdvals(where(is_zeroed & ~np.isnan(x) if _cond_refuses_nan() else is_zeroed, 0, x))
        ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
    else:
        x = _matrices(x, "cond", square=True)
        singular = factorings.slogdet(without_derivatives(x))[0] == 0
        inverse = inv(where(singular[..., None, None], np.eye(x.shape[-1], dtype=x.dtype), x))
        ratio = where(singular, np.nan, matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p))
    return where(np.isnan(ratio) & ~np.any(np.isnan(x), (-2, -1)), np.inf, ratio)[()]


@implements(np.linalg.pinv)
def pinv(a: Value, rcond: float | None = None, *, rtol: Any = 1e-15) -> Value:
    a = _matrices(a, "pinv")
    cutoff = rtol if rcond is None else rcond
    return factorings.pinv(a, cutoff=float(max(a.shape[-2:]) * np.finfo(a.dtype).eps if cutoff is None else cutoff))


class _OfFullRank(Elementwise):
    """The residuals of `lstsq`, if its rank is full. It is not `effectful`, so it raises only if they are used."""

    def __init__(self) -> None:
        super().__init__(self._checked, [1, None], "of_full_rank")

    def _checked(self, residuals: Value, is_full: Value) -> Value:
        if not np.all(is_full):
            raise ValueError(
                "np.linalg.lstsq has no residuals for this matrix, whose rank is deficient, and a traced array cannot "
                "change its shape. Compute np.sum((b - a @ x) ** 2, 0) instead."
            )
        return np.array(residuals)

    def batch(self, batched: Sequence[bool], *operands: Value) -> Value:
        """Examples of any rank share one shape, so all keep their residuals."""
        return operands[0]


_of_full_rank = _OfFullRank()


@implements(np.linalg.lstsq)
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Value, Value, Value, Value]:
    a, b, vector = _system(_matrices(a, "lstsq"), b, "lstsq")
    rows, columns = a.shape[-2:]
    # NumPy solves in float64 whatever it is given.
    epsilon = np.finfo(float).eps
    cutoff = float(epsilon * max(rows, columns) if rcond is None else epsilon if rcond < 0 else rcond)
    wide = as_dtype(a, np.promote_types(a.dtype, float))
    x, s = as_dtype(factorings.pinv(wide, cutoff=cutoff) @ b, a.dtype), svdvals(wide)
    sizes = without_derivatives(s)
    rank = np.sum(sizes > cutoff * sizes[..., :1], -1, np.intc)
    residuals = np.sum(squared_size(b - a @ x), -2)
    # NumPy gives none for a deficient rank.
    if rows <= columns or (not isinstance(rank, Wrapper) and np.any(rank < columns)):
        residuals = residuals[..., :0]
    elif isinstance(rank, Wrapper):
        residuals = _of_full_rank(residuals, rank == columns)
    return as_shape(x, x.shape[:-1]) if vector else x, residuals, rank, as_dtype(s, real_counterpart(a.dtype))


@implements(np.linalg.matrix_power)
def matrix_power(a: Value, n: int) -> Value:
    n = operator.index(n)
    _matrices(a, "matrix_power", square=True)
    if n == 0:
        return np.full_like(a, np.eye(a.shape[-1]))
    squares = [inv(a) if n < 0 else a]
    while len(squares) < n.bit_length():
        squares.append(squares[-1] @ squares[-1])
    if abs(n) == 3:  # The one case in which NumPy multiplies from the other side.
        return squares[1] @ squares[0]
    return functools.reduce(operator.matmul, [square for bit, square in enumerate(squares) if abs(n) >> bit & 1])


@implements(np.linalg.matrix_rank)
def matrix_rank(A: Value, tol: Any = None) -> Value:
    s = svdvals(np.atleast_2d(without_derivatives(A)))
    limit = s[..., :1] * (max(A.shape[-2:]) * np.finfo(s.dtype).eps) if tol is None else np.expand_dims(tol, -1)
    return np.sum(s > limit, -1)
