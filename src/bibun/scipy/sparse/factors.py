"""Factors of plain sparse matrices. The last two are kept, since a derivative or a later step needs them again."""

import collections
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

Solver = Callable[[np.ndarray, bool], np.ndarray]
"""`solver(b, transposed)`, for a matrix `b`."""

_KEPT = 2
_BAND_WORK, _BAND_MEMORY = 3000, 64
"""The most operations and numbers for each entry at which LAPACK's banded factors are taken rather than SuperLU's."""


class _Recent(threading.local):
    """The latest results of a function of arrays, found again by comparing those."""

    def __init__(self) -> None:
        self.results: collections.deque[tuple[list[Any], Any]] = collections.deque(maxlen=_KEPT)

    def get(self, function: Callable[..., Any], first: Any, *arrays: np.ndarray) -> Any:
        for position, ((known, *others), result) in enumerate(self.results):
            if known == first and all(map(_are_same, others, arrays)):
                self.results.rotate(-position)
                return result
        result = function(first, *arrays)
        self.results.appendleft(([first, *(x.copy() for x in arrays)], result))
        return result


def _are_same(a: np.ndarray, b: np.ndarray) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool((a == b).all())


class Pattern:
    """All that follows from the places of a square matrix's entries."""

    def __init__(self, n: int, rows: np.ndarray, columns: np.ndarray) -> None:
        places, self.slots = np.unique(columns * n + rows, return_inverse=True)
        self.n, (self.columns, self.rows) = n, np.divmod(places, n)
        self.pointers = np.searchsorted(self.columns, np.arange(n + 1))
        mirrors = np.minimum(np.searchsorted(places, mirrored := self.rows * n + self.columns), len(places) - 1)
        self.mirrors = mirrors if np.array_equal(places[mirrors], mirrored) else None
        reordered = scipy.sparse.csgraph.reverse_cuthill_mckee(self.matrix(np.ones(len(places))))
        self.order = min(np.arange(n), reordered, key=self._width)
        self.positions, self.width = np.argsort(self.order), self._width(self.order)
        self.is_banded = n * self.width <= min(_BAND_MEMORY, _BAND_WORK / max(self.width, 1)) * len(places)

    def _width(self, order: np.ndarray) -> int:
        positions = np.argsort(order)
        return int(np.abs(positions[self.rows] - positions[self.columns]).max(initial=0))

    def matrix(self, values: np.ndarray) -> Any:
        return scipy.sparse.csc_array((values, self.rows.astype(np.intc), self.pointers.astype(np.intc)), (self.n,) * 2)

    @functools.cached_property
    def lower_band(self) -> tuple[np.ndarray, np.ndarray]:
        """The entries of the reordered matrix's lower triangle, and their places in LAPACK's storage."""
        rows, columns = self.positions[self.rows], self.positions[self.columns]
        return (chosen := np.flatnonzero(rows >= columns)), (columns * self.width + rows)[chosen]

    @functools.cached_property
    def whole_band(self) -> np.ndarray:
        return self.positions[self.columns] * (3 * self.width) + self.positions[self.rows] + 2 * self.width


def _factored(pattern: Pattern, entries: np.ndarray) -> Solver | None:
    """None for a singular matrix."""
    values = np.bincount(pattern.slots, entries.real, len(pattern.rows)).astype(float, copy=False)
    if entries.dtype.kind == "c":
        values = values + 1j * np.bincount(pattern.slots, entries.imag)
    if not pattern.is_banded:
        try:
            factors = scipy.sparse.linalg.splu(pattern.matrix(values))
        except RuntimeError:
            return None
        return lambda b, transposed: factors.solve(b, "T" if transposed else "N")
    if (solver := _by_cholesky(pattern, values) or _by_elimination(pattern, values)) is None:
        return None
    return lambda b, transposed: solver(b[pattern.order], transposed)[pattern.positions]


def _by_cholesky(pattern: Pattern, values: np.ndarray) -> Solver | None:
    """For a positive definite matrix. The order of an assembly's sums may leave it symmetric only to rounding."""
    if pattern.mirrors is None or values.dtype.kind == "c":
        return None
    chosen, places = pattern.lower_band
    band, lower = np.zeros((pattern.n, pattern.width + 1)), values[chosen]
    band.reshape(-1)[places] = lower
    if (gaps := np.abs(lower - values[pattern.mirrors[chosen]])).any():
        sizes = np.sqrt(np.abs(band[:, 0]))[pattern.positions]
        if not (gaps <= 4 * np.finfo(float).eps * sizes[pattern.rows[chosen]] * sizes[pattern.columns[chosen]]).all():
            return None
    factor, status = scipy.linalg.lapack.dpbtrf(band.T, lower=True, overwrite_ab=True)
    return None if status else lambda b, transposed: scipy.linalg.lapack.dpbtrs(factor, b, lower=True)[0]


def _by_elimination(pattern: Pattern, values: np.ndarray) -> Solver | None:
    width, band = pattern.width, np.zeros((pattern.n, 3 * pattern.width + 1), values.dtype)
    band.reshape(-1)[pattern.whole_band] = values
    factorize, substitute = scipy.linalg.get_lapack_funcs(("gbtrf", "gbtrs"), [values])
    factors, pivots, status = factorize(band.T, width, width, overwrite_ab=True)
    return None if status else lambda b, transposed: substitute(factors, width, width, b, pivots, int(transposed))[0]


_patterns, _solvers = _Recent(), _Recent()


def solve(values: np.ndarray, rows: np.ndarray, columns: np.ndarray, b: np.ndarray, transposed: bool) -> np.ndarray:
    """In double precision. As in SciPy, a singular matrix gives a warning and NaN."""
    dtype = np.result_type(values, b)
    if not b.size:
        return np.empty(b.shape, dtype)
    solver = _solvers.get(_factored, _patterns.get(Pattern, len(b), rows, columns), values)
    if solver is None:
        warnings.warn("Matrix is exactly singular", scipy.sparse.linalg.MatrixRankWarning, stacklevel=2)
        return np.full(b.shape, np.nan, dtype)
    return solver(b.astype(np.promote_types(dtype, float), copy=False), transposed).astype(dtype, copy=False)
