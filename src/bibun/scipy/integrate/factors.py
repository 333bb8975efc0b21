"""The linear systems of a stiff step: (shift - J) x = r, for many r.

Small and banded ones are eliminated without pivoting. A poor pivot shows as an error, and the shorter step that follows
makes the diagonal dominate.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.control.direct import repeat, row, sweep
from bibun.ops.gathering import gather
from bibun.ops.primitive import Value
from bibun.scipy.solving.derivatives import for_each, slope_along
from bibun.scipy.solving.sparsity import Band

_UNROLLED, _WITHOUT_LAPACK = 4, 32


def finite(x: Value) -> Value:
    """For Jacobians. The step can do without the infinite slope of `sqrt(y)` at 0."""
    return np.where(np.abs(x) < np.inf, x, 0)


class DenseFactors:
    """The factors are the transposed inverse."""

    def __init__(self, size: int) -> None:
        self.size, self.probes, self.is_cheap = size, np.eye(size), size <= _WITHOUT_LAPACK

    def blank(self) -> Any:
        return np.zeros((self.size, self.size))

    def factor(self, slope: Callable[[Value], Value], y: Value, shift: Value) -> tuple[Any, Value]:
        """The factors, and a bound on the size of J's eigenvalues."""
        columns = finite(for_each(lambda probe: slope_along(slope, [y], [probe]), self.probes))
        return self._factors(columns, shift), np.max(np.sum(np.abs(columns), axis=0))

    def solve(self, factors: Any, sides: Value) -> Value:
        """For a vector, or for each row of a matrix."""
        return sides @ factors

    def _factors(self, columns: Value, shift: Value) -> Any:
        matrix, places = shift * self.probes - columns, np.arange(self.size)
        if self.size > _WITHOUT_LAPACK:
            return np.linalg.inv(matrix)

        def eliminate(k: Value, matrix: Value) -> Value:
            is_pivot, top, side = places == k, row(matrix, k), row(matrix.T, k)
            top = np.where(is_pivot, 1, top) * (1 / row(top, k))
            return np.where(is_pivot[:, None], top, np.where(is_pivot, 0, matrix) - side[:, None] * top)

        if self.size > _UNROLLED:
            return repeat(self.size, eliminate, matrix)
        for k in range(self.size):
            matrix = eliminate(k, matrix)
        return matrix


class BandedFactors(DenseFactors):
    """For each state in the band's order: L below the diagonal, U beside it over the pivot, and 1 over the pivot."""

    def __init__(self, band: Band) -> None:
        self.order, self.width = band
        self.size, self.places, self.is_cheap = len(self.order), np.argsort(self.order), self.width <= 8
        # No row meets two states that are a whole band apart, so one probe serves for all such.
        self.period = 2 * self.width + 1
        self.probes = (self.places % self.period == np.arange(self.period)[:, None]).astype(float)

    def blank(self) -> Any:
        return np.zeros((self.size, self.width)), np.zeros((self.size, self.width)), np.zeros(self.size)

    def solve(self, factors: Any, sides: Value) -> Value:
        lower, upper, scales = (x.reshape(*x.shape, *[1] * (sides.ndim - 1)) for x in factors)
        start = np.zeros((self.width, *sides.shape[:-1]))

        def forward(owed: Value, rows: tuple[Value, Value]) -> tuple[Value, Value]:
            value = rows[0] - owed[0]
            return np.concatenate([owed[1:], start[:1]]) + rows[1] * value, value

        def backward(known: Value, rows: tuple[Value, Value, Value]) -> tuple[Value, Value]:
            value = rows[0] * rows[2] - np.sum(rows[1][1:] * known[1:], axis=0) - rows[1][0] * known[0]
            return np.concatenate([value[None], known[:-1]]), value

        halfway = sweep(forward, start, (gather(sides.T, self.order), lower))
        return gather(sweep(backward, start, (halfway, upper, scales), reverse=True), self.places).T

    def _factors(self, columns: Value, shift: Value) -> Any:
        """A square window slides down the diagonal. It enters from an identity matrix, and leaves into one."""
        width, size = self.width, self.size
        entering = np.arange(size + width + 1)[:, None]
        earlier = entering - np.arange(width, -1, -1)

        def entries(i: np.ndarray, j: np.ndarray) -> Value:
            i, j = np.broadcast_arrays(i, j)
            is_inside = (np.minimum(i, j) >= 0) & (np.maximum(i, j) < size)
            slopes = gather(columns.reshape(-1), j % self.period * size + self.order[np.clip(i, 0, size - 1)])
            return (i == j) * shift - is_inside * slopes

        def eliminate(square: Value, edges: tuple[Value, Value]) -> tuple[Value, tuple[Value, Value, Value]]:
            scale = 1 / square[0, 0]
            lower = square[1:, 0] * scale
            rest = np.concatenate([square[1:, 1:] - lower[:, None] * square[0, 1:], edges[1][:, None]], axis=1)
            return np.concatenate([rest, edges[0][None]]), (lower, square[0, 1:] * scale, scale)

        edges = entries(entering, earlier), entries(earlier[:, :-1], entering)
        return tuple(x[width + 1 :] for x in sweep(eliminate, np.eye(width + 1), edges))
