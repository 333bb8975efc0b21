"""Banded systems. As in SciPy, row `upper + i - j` of the bands holds the matrix's element `i, j` in its column `j`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from bibun.backends.cpu import lapack
from bibun.backends.cpu.libraries import LIBRARY_CALLS
from bibun.lowering.memory import View, allocate
from bibun.ops import factorings
from bibun.ops.complex_parts import conj
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.slopes import common_dtype
from bibun.scipy.linalg.arguments import checked, solved
from bibun.scipy.rows import stands_for


def _shifted(x: Value, by: int, axis: int) -> Value:
    """Moved towards the end of a negative axis, with zeros moving in."""
    n, rest = x.shape[axis], (slice(None),) * (-1 - axis)
    by = max(-n, min(by, n))
    kept = x[(..., slice(max(-by, 0), n - max(by, 0)), *rest)]
    return np.pad(kept, [(max(by, 0), max(-by, 0)) if at == axis else (0, 0) for at in range(-x.ndim, 0)]) if by else x


def _transposed(bands: Value, lower: int, upper: int) -> Value:
    offsets = range(lower, -upper - 1, -1)
    return np.stack([_shifted(bands[..., upper + offset, :], offset, -1) for offset in offsets], -2)


class SolveBanded(factorings.Lapack):
    """Its first operand is the bands as LAPACK takes them, with room above for what row exchanges fill in."""

    name = "solve_banded"

    def stored(self, bands: Value, lower: int) -> Value:
        return np.pad(bands, [(0, 0)] * (bands.ndim - 2) + [(lower, 0), (0, 0)])

    def bands(self, stored: Value, lower: int) -> Value:
        return stored[..., lower:, :]

    def evaluate(self, stored: Value, b: Value, lower: int, upper: int) -> Value:
        bands, x = self.bands(stored, lower), np.empty(b.shape, np.result_type(stored, b))
        for index in np.ndindex(b.shape[:-2]):
            x[index] = scipy.linalg.solve_banded((lower, upper), bands[index], b[index], check_finite=False)
        return x

    def abstract_eval(self, stored: ArrayType, b: ArrayType, **params: Any) -> ArrayType:
        return ArrayType(b.shape, common_dtype(stored, b))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False, wanted[0])

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], x: Value, lower: int, upper: int) -> Value:
        change, db = tangents
        for row in range(0 if change is None else lower + upper + 1):
            moved = _shifted(self.bands(change, lower)[..., row, :, None] * x, row - upper, -2)
            db = -moved if db is None else db - moved
        return self(operands[0], db, lower=lower, upper=upper)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], x: Value, lower: int, upper: int) -> list:
        to_b = solve_bands(_transposed(self.bands(operands[0], lower), lower, upper), gradient, upper, lower)
        if not wanted[0]:
            return [None, to_b]
        rows = [np.sum(_shifted(to_b, upper - row, -2) * x, -1) for row in range(lower + upper + 1)]
        return [self.stored(-np.stack(rows, -2), lower), to_b]


class SolveTridiagonal(SolveBanded):
    """LAPACK's routine for these is several times as fast, and takes each band as a column."""

    name = "solve_tridiagonal"

    def stored(self, bands: Value, lower: int) -> Value:
        return bands.mT

    bands = stored  # type: ignore[assignment]


def _banded_arguments(n: int, columns: int, stored: View, b: View, lower: int, upper: int) -> list[Any]:
    return [n, lower, upper, columns, stored, 2 * lower + upper + 1, allocate((n,), np.dtype(np.intc)), b, n]


def _tridiagonal_arguments(n: int, columns: int, stored: View, b: View, **params: Any) -> list[Any]:
    below, middle, above = (stored._replace(shape=(n - 1,), strides=(1,), offset=start) for start in (2 * n, n, 1))
    return [n, columns, below, middle._replace(shape=(n,)), above, b, n]


banded, tridiagonal = SolveBanded(), SolveTridiagonal()
lapack.ROUTINES[banded] = lapack.Routine("dgbsv", _banded_arguments, "singular matrix")
lapack.ROUTINES[tridiagonal] = lapack.Routine("dgtsv", _tridiagonal_arguments, "singular matrix")
LIBRARY_CALLS[banded] = LIBRARY_CALLS[tridiagonal] = lapack.call_lapack


def solve_bands(bands: Value, b: Value, lower: int, upper: int) -> Value:
    """For like stacks of matrices."""
    primitive = tridiagonal if lower == upper == 1 and bands.shape[-1] > 1 else banded
    return primitive(primitive.stored(bands, lower), b, lower=lower, upper=upper)


@stands_for(scipy.linalg.solve_banded)
def solve_banded(
    l_and_u: Any, ab: Any, b: Any, overwrite_ab: bool = False, overwrite_b: bool = False, check_finite: bool = True
) -> Value:
    (lower, upper), bands = map(int, l_and_u), checked(ab, check_finite)
    if min(lower, upper) < 0 or bands.shape[-2:-1] != (lower + upper + 1,):
        raise ValueError(f"{lower} lower and {upper} upper diagonals do not fit bands of shape {bands.shape}.")
    return solved(functools.partial(solve_bands, lower=lower, upper=upper), bands, b, check_finite)


@stands_for(scipy.linalg.solveh_banded)
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Value:
    half = checked(ab, check_finite)
    width = half.shape[-2] - 1
    other = conj(_transposed(half, *((width, 0) if lower else (0, width))))
    top, bottom = (other, half) if lower else (half, other)
    # LAPACK does not read the imaginary part of the diagonal.
    bands = np.concatenate([top[..., :-1, :], top[..., -1:, :].real, bottom[..., 1:, :]], -2)
    return solve_banded((width, width), bands, b, check_finite=check_finite)
