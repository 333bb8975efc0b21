"""B-splines: their values at points, and sums of them over grids. Interpolation and resampling share these."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.gathering import check_index, gather
from bibun.ops.primitive import Value, Wrapper


def picked(table: Value, index: Value) -> Value:
    """`table[index]`, for int64 indices that were made to be in range."""
    if isinstance(index, Wrapper):
        index = check_index(index, size=len(table), wrap=False, message="index {index} is outside a grid of {size}")
    return gather(table, np.asarray(index) if isinstance(index, np.generic) else index)


def interval_of(edges: Value, x: Value) -> Value:
    """Each holds its left end. The first and the last reach out to infinity."""
    return np.searchsorted(edges[1:-1], x, "right")


def basis(x: Value, knot: Callable[[int], Value], degree: int, derivative: int = 0) -> list[Value]:
    """The `degree + 1` B-splines that are not zero at `x`, by the recursion of Cox and de Boor.

    `knot(0)` and `knot(1)` are the ends of the interval that holds `x`, and so on outwards.
    """
    knot, weights = functools.cache(knot), [np.ones((), x.dtype) * (derivative <= degree)]
    for order in range(1, degree + 1):
        carried: Value = 0
        for at in range(order):
            left, right = knot(at + 1 - order), knot(at + 1)
            share = weights[at] / (right - left + (right == left))
            falling, rising = (-order, order) if order > degree - derivative else (right - x, x - left)
            weights[at], carried = carried + share * falling, share * rising
        weights.append(carried)
    return [np.broadcast_to(weight, x.shape) for weight in weights]


def tensor_sum(values: Value, indices: Sequence[Sequence[Value]], weights: Sequence[Sequence[Value]]) -> Value:
    """For each leading axis of `values`, a few positions and their weights at each point. The other axes follow."""
    rank, rest = len(indices), values.shape[len(indices) :]
    table = values.reshape(math.prod(values.shape[:rank]), *rest)
    stride, places, factors = 1, 0, 1
    for axis in reversed(range(rank)):
        spread = (slice(None), *[None] * (rank - 1 - axis))
        places = places + np.stack(indices[axis])[spread] * stride
        factors = np.stack(weights[axis])[spread] * factors
        stride *= values.shape[axis]
    return np.sum(picked(table, places) * with_axes(factors, len(rest)), tuple(range(rank)))


def with_axes(x: Value, count: int) -> Value:
    """With more axes at its end."""
    return x[(..., *[None] * count)] if count else x


def filled(condition: Value, fill: Value, result: Value) -> Value:
    """`fill` at the points where a condition holds. The result has their axes first."""
    return where(with_axes(condition, result.ndim - condition.ndim), fill, result)
