"""The functions that NumPy has too, with SciPy's arguments and defaults."""

from typing import Any

import numpy as np
import scipy.linalg

from bibun.ops import factorings
from bibun.ops.complex_parts import adjoint, complex_counterpart, conj
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, spread_to
from bibun.scipy.linalg.arguments import checked, square
from bibun.scipy.linalg.factored import assumed, mirrored
from bibun.scipy.rows import refuse_options, stands_for


@stands_for(scipy.linalg.inv)
def inv(
    a: Any, overwrite_a: bool = False, check_finite: bool = True, *, assume_a: Any = None, lower: bool = False
) -> Value:
    return np.linalg.inv(assumed(square(a, check_finite), assume_a, lower))


@stands_for(scipy.linalg.det)
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Value:
    a = square(a, check_finite)
    return np.linalg.det(as_dtype(a, np.promote_types(a.dtype, float)))


@stands_for(scipy.linalg.norm)
def norm(a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True) -> Value:
    return np.linalg.norm(checked(a, check_finite), ord, axis, keepdims)


@stands_for(scipy.linalg.eigh)
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: Any = None,
) -> Any:
    refuse_options("linalg.eigh", type=type != 1, subset_by_value=subset_by_value is not None)
    a = square(a, check_finite)
    if b is None:
        values, vectors = np.linalg.eigh(a, "L" if lower else "U")
    else:
        b = square(b, check_finite)
        factor = np.linalg.cholesky(as_dtype(b if lower else adjoint(b), dtype := np.result_type(a.dtype, b.dtype)))
        identity = spread_to(np.eye(b.shape[-1], dtype=dtype), b.shape)
        inverse = factorings.solve_triangular(factor, identity, lower=True)
        values, vectors = np.linalg.eigh(inverse @ mirrored(a, lower, conj) @ adjoint(inverse))
        vectors = adjoint(inverse) @ vectors
    if subset_by_index is not None:
        first, last = map(int, subset_by_index)
        if not 0 <= first <= last < a.shape[-1]:
            raise ValueError(f"subset_by_index must lie in [0, {a.shape[-1] - 1}], in order, but is {subset_by_index}.")
        values, vectors = values[..., first : last + 1], vectors[..., first : last + 1]
    return values if eigvals_only else (values, vectors)


@stands_for(scipy.linalg.eigvalsh)
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Value:
    return eigh(a, b, eigvals_only=True, **options)


@stands_for(scipy.linalg.eig)
def eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:
    refuse_options("linalg.eig", b=b is not None, left=left, homogeneous_eigvals=homogeneous_eigvals)
    a = square(a, check_finite)
    if not right:
        return factorings.eig(a)[0]
    values, vectors = np.linalg.eig(a)
    return as_dtype(values, complex_counterpart(a.dtype)), vectors


@stands_for(scipy.linalg.eigvals)
def eigvals(
    a: Any, b: Any = None, overwrite_a: bool = False, check_finite: bool = True, homogeneous_eigvals: bool = False
) -> Value:
    return eig(a, b, right=False, check_finite=check_finite, homogeneous_eigvals=homogeneous_eigvals)


@stands_for(scipy.linalg.svd)
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    refuse_options("linalg.svd", lapack_driver=lapack_driver != "gesdd")
    a = checked(a, check_finite)
    return tuple(np.linalg.svd(a, full_matrices)) if compute_uv else np.linalg.svdvals(a)


@stands_for(scipy.linalg.svdvals)
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Value:
    return np.linalg.svdvals(checked(a, check_finite))


@stands_for(scipy.linalg.qr)
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Value, ...]:
    refuse_options("linalg.qr", mode=mode not in ("full", "economic", "r"), pivoting=pivoting)
    q, r = np.linalg.qr(checked(a, check_finite), "reduced" if mode == "economic" else "complete")
    return (r,) if mode == "r" else (q, r)


@stands_for(scipy.linalg.pinv)
def pinv(a: Any, *, atol: Any = None, rtol: Any = None, return_rank: bool = False, check_finite: bool = True) -> Value:
    refuse_options("linalg.pinv", atol=bool(atol), return_rank=return_rank)
    a = checked(a, check_finite)
    return np.linalg.pinv(a, max(a.shape[-2:]) * np.finfo(a.dtype).eps if rtol is None else rtol)


@stands_for(scipy.linalg.lstsq)
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: Any = None,
) -> tuple[Value, ...]:
    refuse_options("linalg.lstsq", lapack_driver=lapack_driver not in (None, "gelsd"))
    a, b = checked(a, check_finite), checked(b, check_finite)
    x, residuals, rank, values = np.linalg.lstsq(a, b, np.finfo(a.dtype).eps if cond is None else cond)
    return x, residuals[0] if b.ndim == 1 and residuals.size else residuals, rank, values
