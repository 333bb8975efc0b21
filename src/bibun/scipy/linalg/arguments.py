"""The checks and conversions with which SciPy's linear algebra begins.

Its `overwrite_a` and the like only give leave to overwrite, so they change nothing here.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.operands import inexact_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, spread_to


def checked(a: Any, check_finite: bool) -> Value:
    a = inexact_operand(a)
    if check_finite:
        require(np.all(np.isfinite(stop_gradient(a))), "array must not contain infs or NaNs")
    return as_dtype(a, np.promote_types(a.dtype, np.float32))


def square(a: Any, check_finite: bool) -> Value:
    a = np.atleast_2d(checked(a, check_finite))
    if a.shape[-1] != a.shape[-2]:
        raise ValueError(f"expected a square matrix, but got shape {a.shape}.")
    return a


def solved(solver: Callable[[Value, Value], Value], a: Value, b: Any, check_finite: bool) -> Value:
    """`solver(a, b)` for two like stacks of matrices, where `b` may be given as a vector."""
    b = np.atleast_1d(checked(b, check_finite))
    columns = b[:, None] if b.ndim == 1 else b
    if columns.shape[-2] != a.shape[-1]:
        raise ValueError(f"shapes of a {a.shape} and b {b.shape} are incompatible.")
    stack, dtype = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2]), np.result_type(a.dtype, b.dtype)
    x = solver(*(spread_to(as_dtype(each, dtype), stack + each.shape[-2:]) for each in (a, columns)))
    return x[..., 0] if b.ndim == 1 else x


def transposition(trans: Any) -> int:
    """0 for the matrix itself, 1 for its transpose and 2 for its conjugate transpose."""
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans is 0, 1, 2, 'N', 'T' or 'C', not {trans!r}.")
    return "NTC".index(trans) if isinstance(trans, str) else int(trans)
