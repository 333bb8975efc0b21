"""Functions that pick elements by position, and diagonals and triangles."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bibun.ops.counting import count_to
from bibun.ops.elementwise import where
from bibun.ops.functions.indexing import get_item, set_item, written
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.layouts import by_columns_or_rows, laid_out_by
from bibun.ops.operands import array_operand, contents, operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import implements, unsupported
from bibun.ops.shaping import as_dtype, as_shape, reshape, row_major, transpose
from bibun.ops.sizes import broadcast_shapes
from bibun.ops.views import copy, memory_of, view
from bibun.ops.windows import Region, window


def one_axis(a: Any, axis: int | None) -> tuple[Value, int]:
    """An array and the axis to work along. None stands for the flattened array."""
    a = array_operand(a)
    if axis is None or not a.shape:
        a = as_shape(a, (a.size,))
    return a, normalize_axis_index(axis or 0, a.ndim)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Value:
    a, axis = one_axis(a, axis)
    index, length = without_derivatives(indices), a.shape[axis]
    if index.dtype.kind != "f" or not index.size:
        index = as_dtype(index, INDEX)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"np.take's mode is 'raise', 'wrap' or 'clip', not {mode!r}.")
    if mode != "raise":
        index = index % max(length, 1) if mode == "wrap" else np.clip(index, 0, length - 1)
    result = get_item(a, (*[slice(None)] * axis, index), any_layout=True)
    result = row_major(result) if axis else result
    return result if index.shape else copy(result)


def _along_axis(a: Value, indices: Any, axis: int) -> tuple[Value, ...]:
    index = without_derivatives(indices)
    if index.ndim != a.ndim:
        raise ValueError(f"indices of shape {index.shape} need as many axes as the array of shape {a.shape}.")
    if index.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, but their dtype is {index.dtype}.")
    grids = (as_shape(count_to(n), (n, *(1,) * (a.ndim - 1 - each))) for each, n in enumerate(a.shape))
    return tuple(index if each == axis else grid for each, grid in enumerate(grids))


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Value:
    arr, axis = one_axis(arr, axis)
    return get_item(arr, _along_axis(arr, indices, axis))


@implements(np.put_along_axis)
def put_along_axis(arr: Value, indices: Any, values: Any, axis: int | None) -> None:
    table, axis = one_axis(arr, axis)
    arr[...] = as_shape(written(table, _along_axis(table, indices, axis), values), arr.shape)


@implements(np.compress)
def compress(condition: Any, a: Any, axis: int | None = None) -> Value:
    return take(a, np.flatnonzero(contents(condition, "np.compress", "Use np.where, which keeps the shape.")), axis)


@implements(np.delete)
def delete(arr: Any, obj: Any, axis: int | None = None) -> Value:
    arr, axis = one_axis(arr, axis)
    left = np.delete(np.arange(arr.shape[axis]), _constant_places(obj, "np.delete"))
    return get_item(arr, (*[slice(None)] * axis, left)) if np.ndim(obj) else take(arr, left, axis)


@implements(np.insert)
def insert(arr: Any, obj: Any, values: Any, axis: int | None = None) -> Value:
    arr, axis = one_axis(arr, axis)
    values = as_dtype(operand(values), arr.dtype)
    sources = np.arange(arr.size + values.size)
    old, new = sources[: arr.size].reshape(arr.shape), sources[arr.size :].reshape(values.shape)
    pool = np.concatenate([arr, values], axis=None)
    result = take(pool, np.insert(old, _constant_places(obj, "np.insert"), new, axis))
    return laid_out_by(result, by_columns_or_rows, arr)


def _constant_places(places: Any, name: str) -> Any:
    return contents(places, name, "Give the positions as Python integers.") if isinstance(places, Wrapper) else places


@implements(np.ix_)
def ix_(*args: Any) -> tuple[Value, ...]:
    vectors = [np.flatnonzero(x) if x.dtype.kind == "b" else x for x in map(array_operand, args)]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(f"np.ix_ takes vectors, but got shapes {[x.shape for x in vectors]}.")
    return tuple(x.reshape([len(x) if own == at else 1 for own in range(len(args))]) for at, x in enumerate(vectors))


def _places(index: Any, size: int) -> Value:
    if (index := without_derivatives(index)).dtype.kind not in "iub":
        raise TypeError(f"indices must be integers, but their dtype is {index.dtype}.")
    message = "index {index} is out of bounds for size {size}."
    return check_index(as_dtype(index, INDEX), size=size, wrap=False, message=message, error=ValueError)


def _steps(shape: Any, order: str) -> list[tuple[int, int]]:
    """The length and the stride of each axis."""
    if order not in ("C", "F"):
        raise ValueError(f"the order is 'C' or 'F', not {order!r}.")
    shape = tuple(shape) if np.iterable(shape) else (shape,)
    return [(n, math.prod(shape[axis + 1 :] if order == "C" else shape[:axis])) for axis, n in enumerate(shape)]


@implements(np.unravel_index)
def unravel_index(indices: Any, shape: Any, order: str = "C") -> tuple[Value, ...]:
    steps = _steps(shape, order)
    places = _places(indices, math.prod(n for n, _ in steps))
    return tuple(places // stride % n for n, stride in steps)


@implements(np.ravel_multi_index)
def ravel_multi_index(multi_index: Any, dims: Any, *, order: str = "C") -> Value:
    return sum(_places(index, n) * stride for index, (n, stride) in zip(multi_index, _steps(dims, order), strict=True))


@implements(np.diagonal)
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Value:
    a = array_operand(a)
    first, second = normalize_axis_tuple((axis1, axis2), a.ndim)
    if first > second:
        first, second, offset = second, first, -offset
    rows, columns = a.shape[first], a.shape[second]
    others = [axis for axis in range(a.ndim) if axis not in (first, second)]
    order = [*others, first]
    if others:  # The axes keep their order in memory, the diagonal taking its place by the sum of two strides.
        strides = list(memory_of(a).strides)
        strides[first] += strides[second]
        order.sort(key=lambda axis: -abs(strides[axis]))
    at = order.index(first)
    moved = view(transpose, a, axes=(*order[: at + 1], second, *order[at + 1 :]))
    flat = view(reshape, moved, shape=(*moved.shape[:at], rows * columns, *moved.shape[at + 2 :]))
    length = max(min(rows + min(offset, 0), columns - max(offset, 0)), 0)
    start = (offset if offset >= 0 else -offset * columns) if length else 0
    part = view(window, flat, region=Region.along(flat.shape, at, start, length, columns + 1))
    return part if order == [*others, first] else view(transpose, part, axes=tuple(map(order.index, (*others, first))))


@implements(np.linalg.diagonal)
def last_diagonal(x: Any, *, offset: int = 0) -> Value:
    return diagonal(x, offset, -2, -1)


@implements(np.diag)
def diag(v: Value, k: int = 0) -> Value:
    if v.ndim not in (1, 2):
        raise ValueError(f"np.diag takes a vector or a matrix, but got shape {v.shape}.")
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k)


@implements(np.diagflat)
def diagflat(v: Value, k: int = 0) -> Value:
    n, start = v.size + abs(k), k if k >= 0 else -k * (v.size + abs(k))
    places = slice(start, start + v.size * (n + 1), n + 1)
    return reshape(written(np.zeros(n * n, v.dtype), places, as_shape(v, (v.size,))), shape=(n, n))


@implements(np.fill_diagonal)
def fill_diagonal(a: Value, val: Any, wrap: bool = False) -> None:
    if wrap:
        raise unsupported("np.fill_diagonal with wrap=True")
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"an array of shape {a.shape} has no main diagonal to fill.")
    steps, val = np.arange(min(a.shape)), array_operand(val)
    set_item(a, (steps,) * a.ndim, take(val, steps, mode="wrap"))


def _below(m: Value, k: int) -> Value:
    """The mask of the elements on or below diagonal `k`."""
    return count_to(m.shape[-2:][0])[:, None] + k >= count_to(m.shape[-1])


@implements(np.tril)
def tril(m: Value, k: int = 0) -> Value:
    return where(_below(m, k), m, m.dtype.type(0))


@implements(np.triu)
def triu(m: Value, k: int = 0) -> Value:
    return where(_below(m, k - 1), m.dtype.type(0), m)


@implements(np.resize)
def resize(a: Value, new_shape: Any) -> Value:
    shape = broadcast_shapes(new_shape)
    if not a.size:
        return np.zeros_like(a, shape=shape)
    return take(a, np.arange(math.prod(shape)).reshape(shape), mode="wrap")


@implements(np.putmask)
def putmask(a: Value, mask: Any, values: Any) -> None:
    values = as_dtype(operand(values), a.dtype)
    if values.size:
        a[...] = where(as_shape(array_operand(mask), a.shape), resize(values, a.shape), a)


@implements(np.bincount)
def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Value:
    """Where the values are not known, `minlength` is the length, and a run-time check sees that it suffices."""
    try:
        bins = contents(x, "np.bincount", "Give it a minlength that is above every value.")
    except (TypeError, RuntimeError):
        if not minlength or x.ndim != 1 or x.dtype.kind not in "biu":
            raise
        message = "np.bincount got {index}, but under compile or vmap it needs 0 <= x < minlength = {size}."
        bins, length = check_index(x, size=minlength, wrap=False, message=message, error=ValueError), minlength
    else:
        length = len(counts := np.bincount(bins, minlength=minlength))
        if weights is None:
            return counts
    return written(
        np.zeros(length, INDEX if weights is None else float), bins, 1 if weights is None else weights, add=True
    )
