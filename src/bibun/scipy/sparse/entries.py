"""A sparse matrix as a list of entries, and its arithmetic in terms of gathering and scattering.

Entries at one place add up, and some may be zero. So the number of entries of a sum, a transpose or a slice follows
from shapes alone, and compiled code needs to know nothing of the pattern. What does need it calls `_from_pattern`.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.origins import native
from bibun.ops.conversions import ConversionError
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX, check_index, gather, require, scatter
from bibun.ops.operands import array_operand, operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import unsupported
from bibun.ops.shaping import as_dtype, spread_to
from bibun.tape.tracing import CompileError, cutting_observer, refuse


class Entries(NamedTuple):
    values: Value
    rows: Value
    columns: Value
    """These two are int64. If they are plain arrays, they are known to be in range."""
    shape: tuple[int, int]
    is_diagonal: bool = False
    """The values are those of the main diagonal of a square matrix, in order."""


def indices(x: Any) -> Value:
    return as_dtype(np.ravel(without_derivatives(x)), INDEX).copy()


def in_range(index: Value, size: int) -> Value:
    message = "index {index} is out of bounds for a sparse matrix's axis of size {size}"
    return check_index(index, size=size, wrap=False, message=message, error=ValueError)


def _at(index: Value, size: int) -> Value:
    return in_range(index, size) if isinstance(index, Wrapper) else index


def summed(values: Value, index: Value, size: int) -> Value:
    return scatter(np.zeros((size, *values.shape[1:]), values.dtype), _at(index, size), values, add=True)


def _from_pattern(function: Callable[..., Sequence[np.ndarray]], *arrays: Value) -> Sequence[Value]:
    """A function of index arrays whose results' lengths depend on their contents.

    `compile` calls it once if it can guard those contents, and otherwise each time, at a cut.
    """
    try:
        return function(*map(np.asarray, arrays))
    except (CompileError, ConversionError):
        if (observer := cutting_observer(arrays)) is None:
            refuse(
                "this operation on a sparse matrix needs its pattern, which differs between examples or steps here.",
                "Make the pattern outside the loop or vmap; sums, slices and products with dense arrays need none.",
            )
    return observer.call("a sparse matrix's pattern", lambda *real: (function(*real), None), arrays)[0]


def _merged(places: np.ndarray) -> Sequence[np.ndarray]:
    return np.unique(places, return_inverse=True)


def _common(places: np.ndarray, others: np.ndarray) -> Sequence[np.ndarray]:
    return np.intersect1d(places, others, assume_unique=True, return_indices=True)[1:]


def _pairs(inner: np.ndarray, others: np.ndarray) -> Sequence[np.ndarray]:
    """The positions of all pairs of equal indices. `others` is in order."""
    starts = np.searchsorted(others, inner)
    counts = np.searchsorted(others, inner, "right") - starts
    left = np.repeat(np.arange(len(counts)), counts)
    return left, np.arange(len(left)) + (starts - (np.cumsum(counts) - counts))[left]


def taken(x: Value, index: Value) -> Value:
    return gather(x, _at(index, len(x)))


def _places(a: Entries) -> Value:
    return a.rows * a.shape[1] + a.columns


@native
def from_triplets(values: Any, rows: Any, columns: Any, shape: Any) -> Entries:
    values, rows, columns = array_operand(values), indices(rows), indices(columns)
    if not values.shape == rows.shape == columns.shape:
        raise ValueError(
            f"all index and data arrays must have the same length, but their shapes are {values.shape}, {rows.shape} "
            f"and {columns.shape}."
        )
    if shape is None:
        shape = [int(np.max(each)) + 1 for each in (rows, columns)]
    height, width = map(operator.index, shape)
    in_range(rows, height)
    in_range(columns, width)
    return Entries(values, rows, columns, (height, width))


@native
def from_diagonals(values: Any, offsets: Any, shape: Any) -> Entries:
    """As SciPy's DIA format holds them: each value in its own column."""
    values, offsets, (height, width) = np.atleast_2d(array_operand(values))[:, : shape[1]], indices(offsets), shape
    if len(offsets) != len(values):
        raise ValueError(f"number of diagonals ({len(values)}) does not match the number of offsets ({len(offsets)})")
    columns = np.tile(np.arange(values.shape[1]), len(values))
    rows = columns - np.repeat(offsets, values.shape[1])
    return _only(Entries(values.flatten(), rows, columns, (height, width)), (rows >= 0) & (rows < height))


@native
def from_dense(array: Any) -> Entries:
    """A zero among bibun's arrays keeps its entry, since it may have a derivative."""
    array = np.atleast_2d(array_operand(array))
    if array.ndim > 2:
        raise unsupported("sparse arrays of more than two axes")
    rows, columns = np.nonzero(np.ones(array.shape, bool) if isinstance(array, Wrapper) else array)
    return Entries(
        np.ravel(array).copy() if rows.size == array.size else array[rows, columns], rows, columns, array.shape
    )


def _only(a: Entries, is_kept: Value) -> Entries:
    """Where the pattern is not known, the others become zeros at the place of one that is kept."""
    if not isinstance(is_kept, Wrapper):
        kept = np.flatnonzero(is_kept)
        return Entries(gather(a.values, kept), a.rows[kept], a.columns[kept], a.shape)
    if not a.values.size or 0 in a.shape:
        return Entries(a.values[:0], np.zeros(0, INDEX), np.zeros(0, INDEX), a.shape)
    first = np.max(where(is_kept, _places(a), 0))
    rows, columns = where(is_kept, a.rows, first // a.shape[1]), where(is_kept, a.columns, first % a.shape[1])
    return Entries(where(is_kept, a.values, a.values.dtype.type(0)), rows, columns, a.shape)


@native
def with_values(a: Any, values: Any) -> Any:
    if (values := array_operand(values)).shape != a.values.shape:
        raise ValueError(f"a sparse matrix with {len(a.values)} entries cannot take values of shape {values.shape}.")
    return a._replace(values=values)


@native
def transposed(a: Entries) -> Entries:
    return Entries(a.values, a.columns, a.rows, (a.shape[1], a.shape[0]), a.is_diagonal)


@native
def canonical(a: Entries, by_rows: bool) -> Entries:
    """With one entry for each place, in order."""
    if not by_rows:
        return transposed(canonical(transposed(a), True))
    places, slots = _from_pattern(_merged, _places(a))
    rows, columns = np.divmod(places, max(a.shape[1], 1))
    return Entries(summed(a.values, slots, len(places)), rows, columns, a.shape, a.is_diagonal)


@native
def without_zeros(a: Entries) -> Entries:
    (kept,) = _from_pattern(np.nonzero, a.values != 0)
    return Entries(taken(a.values, kept), taken(a.rows, kept), taken(a.columns, kept), a.shape)


@native
def count_zeros(values: Value) -> Value:
    count = np.sum(without_derivatives(values) == 0)
    return count if isinstance(count, Wrapper) else int(count)


@native
def pointers_of(major: Value, size: int) -> Value:
    return np.cumsum(summed(np.ones(len(major), INDEX), major + 1, size + 1))


@native
def dense(a: Entries) -> Value:
    return summed(a.values, _places(a), math.prod(a.shape)).reshape(a.shape)


@native
def diagonal(a: Entries, k: int) -> Value:
    length = max(min(a.shape[0] + min(k, 0), a.shape[1] - max(k, 0)), 0)
    return summed(a.values, where(a.columns - a.rows == k, a.columns if k < 0 else a.rows, length), length + 1)[:-1]


@native
def total(a: Entries, axis: int | None) -> Value:
    values = as_dtype(a.values, np.zeros(0, a.values.dtype).sum().dtype)
    if axis not in (None, 0, 1, -1, -2):
        raise ValueError(f"axis {axis} is out of range for a sparse matrix.")
    return np.sum(values) if axis is None else summed(values, a.rows if axis % 2 else a.columns, a.shape[1 - axis % 2])


@native
def joined(parts: Sequence[Entries], shape: tuple[int, int]) -> Entries:
    values, rows, columns = (np.concatenate([part[at] for part in parts]) for at in range(3))
    return Entries(values, rows, columns, shape)


@native
def added(a: Entries, b: Entries) -> Entries:
    if a.shape != b.shape:
        raise ValueError(f"inconsistent shapes {a.shape} and {b.shape}")
    return a._replace(values=a.values + b.values) if a.is_diagonal and b.is_diagonal else joined([a, b], a.shape)


@native
def combined(function: Any, a: Any, other: Any) -> Entries:
    """The product or quotient with a number, or with a dense array that broadcasts to the matrix's shape."""
    if np.ndim(other := operand(other)) == 0:
        return a._replace(values=function(a.values, other))
    other = np.atleast_2d(other)
    if np.broadcast_shapes(other.shape, a.shape) != a.shape:
        raise unsupported(f"broadcasting a sparse matrix of shape {a.shape} to meet an array of shape {other.shape}")
    height, width = other.shape
    places = (a.rows * width if height > 1 else 0 * a.rows) + (a.columns if width > 1 else 0)
    return a._replace(values=function(a.values, taken(other.reshape(-1), places)))


@native
def multiplied(a: Entries, b: Entries) -> Entries:
    """Element by element."""
    if a.shape != b.shape:
        raise unsupported(f"multiplying sparse matrices of shapes {a.shape} and {b.shape} element by element")
    a, b = canonical(a, True), canonical(b, True)
    left, right = _from_pattern(_common, _places(a), _places(b))
    values = taken(a.values, left) * taken(b.values, right)
    return Entries(values, taken(a.rows, left), taken(a.columns, left), a.shape)


@native
def times_dense(a: Entries, x: Any) -> Value:
    x = array_operand(x)
    if x.ndim not in (1, 2) or len(x) != a.shape[1]:
        raise ValueError(f"matmul: dimension mismatch between a sparse matrix of shape {a.shape} and {x.shape}.")
    values = a.values if x.ndim == 1 else a.values[:, None]
    return values * x if a.is_diagonal else summed(values * taken(x, a.columns), a.rows, a.shape[0])


@native
def times_sparse(a: Entries, b: Entries) -> Entries:
    if a.shape[1] != b.shape[0]:
        raise ValueError(f"matmul: dimension mismatch between sparse matrices of shapes {a.shape} and {b.shape}.")
    if a.is_diagonal or b.is_diagonal:
        return combined(np.multiply, *((b, a.values[:, None]) if a.is_diagonal else (a, b.values)))
    a, b = canonical(a, True), canonical(b, True)
    left, right = _from_pattern(_pairs, a.columns, b.rows)
    values, shape = taken(a.values, left) * taken(b.values, right), (a.shape[0], b.shape[1])
    return canonical(Entries(values, taken(a.rows, left), taken(b.columns, right), shape), True)


@native
def kronecker(a: Entries, b: Entries) -> Entries:
    rows = (a.rows[:, None] * b.shape[0] + b.rows).ravel()
    columns = (a.columns[:, None] * b.shape[1] + b.columns).ravel()
    shape = (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1])
    return Entries((a.values[:, None] * b.values).ravel(), rows, columns, shape, a.is_diagonal and b.is_diagonal)


def _selection(key: Any, size: int) -> tuple[Value, Value]:
    """The positions that a slice, a mask or integers choose; and for each position its rank among those, or -1."""
    if isinstance(key, slice):
        chosen: Value = np.arange(size)[key]
    elif (chosen := without_derivatives(key)).dtype.kind == "b":
        if chosen.size != size:
            raise IndexError(f"a mask of {chosen.size} elements does not fit an axis of size {size}.")
        (chosen,) = _from_pattern(np.nonzero, chosen.ravel())
    else:
        check_index(chosen := indices(chosen), size=size, wrap=True, message="index ({index}) out of range")
        chosen = where(chosen < 0, chosen + size, chosen)
    return chosen, scatter(np.full(size, -1), _at(chosen, size), np.arange(len(chosen)), add=False)


def _chosen_rows(a: Entries, key: Any) -> Entries:
    if isinstance(key, slice) and key == slice(None):
        return a._replace(values=a.values.copy())
    chosen, ranks = _selection(key, a.shape[0])
    is_unique, count = np.sum(ranks >= 0) == len(chosen), len(chosen)
    if not isinstance(is_unique, Wrapper) and not is_unique:
        return times_sparse(Entries(np.ones(count, a.values.dtype), np.arange(count), chosen, (count, a.shape[0])), a)
    require(is_unique, "in compiled code an index of a sparse matrix cannot repeat a row or a column.")
    return _only(Entries(a.values, rows := taken(ranks, a.rows), a.columns, (count, a.shape[1])), rows >= 0)


@native
def submatrix(a: Entries, rows: Any, columns: Any) -> Entries:
    """The crossings of these rows and columns."""
    return transposed(_chosen_rows(transposed(_chosen_rows(a, rows)), columns))


@native
def with_block(a: Entries, rows: Any, columns: Any, block: Any) -> Entries:
    """With a number or a dense array at the crossings of these rows and columns."""
    (rows, row_ranks), (columns, column_ranks) = _selection(rows, a.shape[0]), _selection(columns, a.shape[1])
    is_inside = (taken(row_ranks, a.rows) >= 0) & (taken(column_ranks, a.columns) >= 0)
    cleared = Entries(where(is_inside, a.values.dtype.type(0), a.values), *a[1:4])
    if not isinstance(block := array_operand(block), Wrapper) and not block.any():
        return cleared
    shape = (len(rows), len(columns))
    values = spread_to(block.reshape(shape) if block.size == math.prod(shape) else block, shape)
    stays = (taken(row_ranks, rows) == np.arange(shape[0]))[:, None] & (
        taken(column_ranks, columns) == np.arange(shape[1])
    )
    values = as_dtype(where(stays, values, 0), a.values.dtype).ravel()
    return joined([cleared, Entries(values, np.repeat(rows, shape[1]), np.tile(columns, shape[0]), a.shape)], a.shape)


@native
def with_points(a: Entries, rows: Any, columns: Any, values: Any) -> Entries:
    """With values at pairs of indices, which must differ."""
    rows, columns, values = (x.ravel() for x in np.broadcast_arrays(*map(array_operand, (rows, columns, values))))
    new = Entries(
        as_dtype(values, a.values.dtype), _selection(rows, a.shape[0])[0], _selection(columns, a.shape[1])[0], a.shape
    )
    if not len(places := np.sort(_places(new))):
        return a
    require(
        places[1:] != places[:-1], "an assignment to a sparse matrix that holds bibun's arrays cannot repeat a place."
    )
    is_inside = taken(places, np.searchsorted(places[:-1], _places(a))) == _places(a)
    return joined([a._replace(values=where(is_inside, a.values.dtype.type(0), a.values)), new], a.shape)
