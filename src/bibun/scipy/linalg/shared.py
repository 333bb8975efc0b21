"""The functions that NumPy has too, with SciPy's arguments and defaults."""

from typing import Any

import numpy as np
import scipy.linalg

from bibun.ops import factorings
from bibun.ops.complex_parts import complex_counterpart
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype
from bibun.scipy.linalg.arguments import checked, square
from bibun.scipy.linalg.factored import assumed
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
