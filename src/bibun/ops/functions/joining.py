"""Joining arrays and splitting them."""

import functools
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun.ops import windows
from bibun.ops.functions.indexing import get_item
from bibun.ops.operands import array_operand, contents, numeric_dtype, operand
from bibun.ops.primitive import Value
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype, as_shape


@implements(np.concatenate)
def concatenate(arrays: Iterable[Any], axis: int | None = 0, *, dtype: Any = None) -> Value:
    parts = list(arrays)
    if axis is None and dtype is None:  # Only here can a part be a Python number, which stays weak.
        parts = [operand(part) for part in parts]
        common = np.result_type(*parts)
        parts = [as_dtype(part, common) for part in parts]
    parts = [array_operand(part) for part in parts]
    if dtype is not None:
        if lossy := [part.dtype for part in parts if not np.can_cast(part.dtype, dtype, "same_kind")]:
            raise TypeError(f"cannot join {lossy[0]} arrays as {np.dtype(dtype)}; convert them with astype.")
        parts = [as_dtype(part, numeric_dtype(dtype)) for part in parts]
    if axis is None:
        parts = [as_shape(part, (part.size,)) for part in parts]
    if not all(part.shape for part in parts):
        raise ValueError("0-d arrays cannot be concatenated; use np.stack or np.hstack.")
    return windows.concatenate(*parts, axis=normalize_axis_index(axis or 0, parts[0].ndim))


@implements(np.stack)
def stack(arrays: Iterable[Any], axis: int = 0, *, dtype: Any = None) -> Value:
    parts = [array_operand(part) for part in arrays]
    shape = parts[0].shape
    if others := [part.shape for part in parts if part.shape != shape]:
        raise ValueError(f"np.stack needs arrays of the same shape, but got {shape} and {others[0]}.")
    axis = normalize_axis_index(axis, len(shape) + 1)
    return concatenate([as_shape(part, (*shape[:axis], 1, *shape[axis:])) for part in parts], axis, dtype=dtype)


@implements(np.hstack)
def hstack(tup: Iterable[Any], *, dtype: Any = None) -> Value:
    parts = [np.atleast_1d(array_operand(part)) for part in tup]
    return concatenate(parts, int(parts[0].ndim > 1), dtype=dtype)


@implements(np.vstack)
def vstack(tup: Iterable[Any], *, dtype: Any = None) -> Value:
    return concatenate([np.atleast_2d(array_operand(part)) for part in tup], 0, dtype=dtype)


@implements(np.dstack)
def dstack(tup: Iterable[Any]) -> Value:
    return concatenate([np.atleast_3d(array_operand(part)) for part in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Iterable[Any]) -> Value:
    return concatenate(
        [part if part.ndim > 1 else as_shape(part, (part.size, 1)) for part in map(array_operand, tup)], 1
    )


@implements(np.append)
def append(arr: Any, values: Any, axis: int | None = None) -> Value:
    return concatenate([array_operand(arr), array_operand(values)], axis)


@implements(np.block)
def block(arrays: Any) -> Value:
    def depth(item: Any) -> int:
        return 1 + max(map(depth, item)) if isinstance(item, list) else 0

    def most_axes(item: Any) -> int:
        return max(map(most_axes, item)) if isinstance(item, list) else np.ndim(item)

    def assemble(item: Any, levels: int) -> Value:
        if isinstance(item, list) != bool(levels):
            raise ValueError("np.block needs lists that are all nested to the same depth.")
        if levels:
            return concatenate([assemble(each, levels - 1) for each in item], -levels)
        item = array_operand(item)
        return as_shape(item, (1,) * (ndim - item.ndim) + item.shape)

    arrays = arrays if isinstance(arrays, list) or np.ndim(arrays) == 0 else [arrays]
    ndim = max(depth(arrays), most_axes(arrays))
    return assemble(arrays, depth(arrays)) if isinstance(arrays, list) else arrays.copy()


def _cuts(indices_or_sections: Any) -> np.ndarray:
    return contents(indices_or_sections, "splitting at computed positions", "Give them as Python integers.")


@functools.lru_cache(maxsize=256, typed=True)
def _even_bounds(length: int, count: int) -> list[int]:
    return list(itertools.accumulate(map(len, np.array_split(np.empty((length, 0)), count)), initial=0))


@implements(np.array_split)
def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    ary, cuts = array_operand(ary), _cuts(indices_or_sections)
    axis = normalize_axis_index(axis, ary.ndim)
    bounds = [0, *cuts.tolist(), ary.shape[axis]] if cuts.ndim else _even_bounds(ary.shape[axis], cuts.item())
    return [get_item(ary, (*[slice(None)] * axis, slice(*ends))) for ends in itertools.pairwise(bounds)]


@implements(np.split)
def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Value]:
    cuts, length = _cuts(indices_or_sections), np.shape(ary)[axis]
    if not cuts.ndim and length % cuts.item():
        raise ValueError(f"an axis of length {length} does not split into {cuts} equal parts; use np.array_split.")
    return array_split(ary, cuts, axis)


@implements(np.hsplit)
def hsplit(ary: Any, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, int(np.ndim(ary) > 1))


@implements(np.vsplit)
def vsplit(ary: Any, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, 0)


@implements(np.dsplit)
def dsplit(ary: Any, indices_or_sections: Any) -> list[Value]:
    return split(ary, indices_or_sections, 2)


@implements(np.unstack)
def unstack(x: Value, *, axis: int = 0) -> tuple[Value, ...]:
    return tuple(np.moveaxis(x, axis, 0))


@implements(np.apply_along_axis)
def apply_along_axis(func1d: Any, axis: int, arr: Value, *args: Any, **kwargs: Any) -> Value:
    axis = normalize_axis_index(axis, arr.ndim)
    rows = np.moveaxis(arr, axis, -1)
    if 0 in rows.shape[:-1]:
        raise ValueError(f"np.apply_along_axis has no vector to call its function on in shape {arr.shape}.")
    results = stack([func1d(rows[index], *args, **kwargs) for index in np.ndindex(rows.shape[:-1])])
    results, own = as_shape(results, rows.shape[:-1] + results.shape[1:]), results.ndim - 1
    return np.moveaxis(results, range(-own, 0), range(axis, axis + own))
