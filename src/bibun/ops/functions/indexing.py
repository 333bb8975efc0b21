"""Reading and writing items, with every kind of index."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX, check_index, gather, scatter
from bibun.ops.layouts import laid_out_by
from bibun.ops.operands import array_operand, contents, operand
from bibun.ops.primitive import Shape, Value, Wrapper
from bibun.ops.shaping import as_order, as_shape, converted, reshape, spread_to
from bibun.ops.sizes import Size, broadcast_shapes, sliced
from bibun.ops.views import Mutable, RunTimeView, assign, copy, is_contiguous, view
from bibun.ops.windows import Region, Walk, place, window

_OUT_OF_BOUNDS = "index {index} is out of bounds for an axis with size {size}."
_BASIC = frozenset([int, Size, slice, type(None), type(...)])
_ALL = slice(None)


def positions(index: Value, size: int) -> Value:
    """An integer index as positions in `range(size)`, or an `IndexError`."""
    return check_index(index, size=size, wrap=True, message=_OUT_OF_BOUNDS)


def _items(key: Any) -> tuple[tuple[Any, ...], bool]:
    """The parts of an index, and whether all are basic. The others become integer or boolean arrays."""
    items = key if isinstance(key, tuple) else (key,)
    if not _BASIC.issuperset(map(type, items)):
        items = tuple(item if type(item) in _BASIC else _advanced(item) for item in items)
        return items, _BASIC.issuperset(map(type, items))
    return items, True


def _advanced(item: Any) -> Any:
    if isinstance(item, Wrapper):
        index: Value = item
    elif hasattr(item, "__index__") and not isinstance(item, (bool, np.bool_, np.ndarray)):
        return operator.index(item)
    else:
        index = array_operand(item) if isinstance(item, (list, tuple)) else np.asarray(item)
        if not isinstance(item, np.ndarray) and not index.size:
            index = index.astype(INDEX)
    if index.dtype.kind not in "iub":
        raise IndexError(
            f"an index is made of integers, booleans, slices, None and ..., but got {type(item).__name__} of "
            f"{index.dtype}; convert it with astype(int)."
        )
    return index


def _is_mask(item: Any) -> bool:
    return type(item) not in _BASIC and item.dtype.kind == "b"


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _spare_axes(shape: Shape, items: tuple[Any, ...]) -> int:
    """How many axes the ellipsis stands for."""
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(f"too many indices for an array of shape {shape}: {used} were given.")
    if sum([item is ... for item in items]) > 1:
        raise IndexError("an index can only have a single ellipsis ('...').")
    return len(shape) - used


def _region(x: Value, items: tuple[Any, ...]) -> tuple[Region, Shape]:
    """The region that a basic index names, and the shape that NumPy gives it."""
    shape = x.shape
    if len(items) == len(shape) == 1 and type(items[0]) is int and -shape[0] <= items[0] < shape[0]:
        return Region((items[0] + shape[0] * (items[0] < 0),), ()), ()  # One element of a vector, as loops take them.
    if ... not in items:
        items = (*items, ...)
    spare = len(shape) - len(items) + 1 + items.count(None)
    if spare < 0 or items.count(...) > 1:
        _spare_axes(shape, items)
    start: list[int] = []
    walks, result = [], []
    for item in items:
        axis = len(start)
        if item is None:
            result.append(1)
        elif item is ...:
            for each in range(axis, axis + spare):
                start.append(0)
                walks.append(Walk(each, 1, shape[each]))
                result.append(shape[each])
        elif type(item) is slice:
            first, length, step = sliced(shape[axis], item)
            start.append(first if length else 0)
            walks.append(Walk(axis, step if length > 1 else 1, length))
            result.append(length)
        elif -shape[axis] <= item < shape[axis]:
            start.append(item + shape[axis] * (item < 0))
        else:
            raise IndexError(f"index {item} is out of bounds for axis {axis} with size {shape[axis]}.")
    return Region(tuple(start), tuple(walks)), tuple(result)


class DynamicIndex(RunTimeView):
    """A basic index, but for integers that are known only at run time. Those shift its region."""

    def __init__(self, x: Value, items: tuple[Any, ...]) -> None:
        self.items, self.example_items = items, tuple(item if type(item) in _BASIC else 0 for item in items)
        spare = _spare_axes(x.shape, items)
        region, self.shape = _region(x, self.example_items)
        axes = itertools.accumulate((spare if item is ... else _axes_used(item) for item in items), initial=0)
        shifting = {axis: item for axis, item in zip(axes, items, strict=False) if type(item) not in _BASIC}
        self.shifts = [positions(item, x.shape[axis]) for axis, item in shifting.items()]
        self.region, self.axes = region, tuple(shifting)

    @staticmethod
    def fits(x: Value, items: tuple[Any, ...]) -> bool:
        return bool(x.size) and all(
            type(item) in _BASIC or (isinstance(item, Wrapper) and not item.shape and not _is_mask(item))
            for item in items
        )

    def __call__(self, x: Value) -> Value:
        return as_shape(dynamic_slice(x, *self.shifts, region=self.region, axes=self.axes), self.shape)

    def written(self, x: Value, part: Value, add: bool = False) -> Value:
        part = as_shape(_fit(part, x.dtype, self.shape), self.region.shape)
        return dynamic_update_slice(x, part, *self.shifts, region=self.region, axes=self.axes, add=add)

    def example(self, memory: np.ndarray) -> np.ndarray:
        return memory[self.example_items]


class Selection:
    """An index with arrays in it. Its basic part is a region, whose indexed axes become one that `gather` reads."""

    def __init__(self, x: Value, items: tuple[Any, ...]) -> None:
        self.items = items
        basic, indices = _separate(x, items)
        self.region, self.part_shape = _region(x, basic)
        self.whole = self.region.shape == x.shape and all(walk.step == 1 for walk in self.region.walks)
        others = [axis for axis in range(len(self.part_shape)) if axis not in indices]
        self.order = [*indices, *others]
        lengths = [self.part_shape[axis] for axis in indices]
        self.table_shape = (math.prod(lengths), *(self.part_shape[axis] for axis in others))
        self.index = _flat_index(list(indices.values()), lengths)

        # The index's own axes stand where the indexed ones were if those are neighbours, and otherwise in front.
        picking = [at for at, item in enumerate(items) if not (item is None or item is ... or type(item) is slice)]
        before = min(indices) if picking[-1] - picking[0] < len(picking) else 0
        self.rows_shape = self.index.shape + self.table_shape[1:]
        axes, own = list(range(len(self.rows_shape))), self.index.ndim
        self.result_order = axes[own : own + before] + axes[:own] + axes[own + before :]

    def __call__(self, x: Value) -> Value:
        return as_order(gather(self._table(x), self.index), self.result_order)

    def written(self, x: Value, part: Value, add: bool = False) -> Value:
        part = _fit(part, x.dtype, tuple(self.rows_shape[axis] for axis in self.result_order))
        table = scatter(self._table(x), self.index, as_order(part, _inverse(self.result_order)), add=add)
        moved = as_shape(table, tuple(self.part_shape[axis] for axis in self.order))
        changed = as_shape(as_order(moved, _inverse(self.order)), self.region.shape)
        return changed if self.whole else place(x, changed, region=self.region, add=False)

    def layout(self, memory: np.ndarray) -> np.ndarray:
        """NumPy puts the index's axes outermost in memory, and keeps the others in the order that they had."""
        part = memory[_separate(memory, self.items)[0]].transpose(self.order)
        strides = part.strides[part.ndim - len(self.table_shape) + 1 :]
        own = self.index.ndim
        order = [*range(own), *(own + at for at in sorted(range(len(strides)), key=lambda at: -abs(strides[at])))]
        rows = np.empty([self.rows_shape[axis] for axis in order], bool)
        return rows.transpose(_inverse(order)).transpose(self.result_order)

    def _table(self, x: Value) -> Value:
        part = as_shape(x if self.whole else window(x, region=self.region), self.part_shape)
        return as_shape(as_order(part, self.order), self.table_shape)


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _separate(x: Value, items: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[int, Value]]:
    """The index with whole slices in place of its arrays, and integer arrays for the axes that those slices leave."""
    spare = _spare_axes(x.shape, items)
    basic: list[Any] = []
    indices = {}
    source = axis = 0
    for item in items:
        used = spare if item is ... else _axes_used(item)
        if type(item) in _BASIC:
            basic.append(item)
            axis += 0 if isinstance(item, int) else 1 if item is None else used
        else:
            arrays = [item]
            if _is_mask(item):
                _check_mask(item, x.shape[source : source + used])
                mask = contents(item, "indexing by a boolean mask", "Use np.where(mask, x, 0), which keeps the shape.")
                arrays = list(np.atleast_1d(mask).nonzero())
            for array in arrays:
                basic.append(_ALL if used else None)
                indices[axis] = array
                axis += 1
        source += used
    return tuple(basic), indices


def _check_mask(mask: Value, shape: Shape) -> None:
    if mask.shape != shape:
        raise IndexError(f"a boolean index of shape {mask.shape} does not match the axes of shape {shape} under it.")


def _flat_index(indices: list[Value], lengths: list[int]) -> Value:
    if len(indices) > 1:
        try:
            broadcast_shapes(*(index.shape for index in indices))
        except ValueError:
            shapes = ", ".join(str(index.shape) for index in indices)
            raise IndexError(f"index arrays of shapes {shapes} could not be broadcast together.") from None
    flat = positions(indices[0], lengths[0])
    for index, length in zip(indices[1:], lengths[1:], strict=True):
        flat = flat * length + positions(index, length)
    return flat


def _fit(value: Any, dtype: np.dtype, shape: Shape) -> Value:
    """A value as it is assigned to a selection."""
    value = converted(operand(value), dtype)
    given = value.shape
    if given == shape:
        return value
    while len(given) > len(shape) and given[0] == 1:
        given = given[1:]
    if len(given) > len(shape) or any(n not in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False)):
        raise ValueError(f"cannot write an array of shape {value.shape} into a selection of shape {shape}.")
    return spread_to(as_shape(value, given), shape)


def get_item(x: Value, key: Any, any_layout: bool = False) -> Value:
    items, basic = _items(key)
    if basic:
        region, shape = _region(x, items)
        if not shape and ... not in items:
            return copy(window(x, region=region))  # NumPy gives a scalar.
        part = view(window, x, region=region)
        return part if len(shape) == len(region.walks) else view(reshape, part, shape=shape)
    if len(items) == 1 and items[0].ndim and not _is_mask(items[0]) and x.shape:
        rows = gather(x, positions(items[0], x.shape[0]))
        if len(x.shape) < 3 or any_layout or is_contiguous(x):
            return rows
        return laid_out_by(rows, Selection(x, items).layout, x)
    if DynamicIndex.fits(x, items):
        index = DynamicIndex(x, items)
        if index.shape and all(type(item) in _BASIC or item.is_scalar for item in items):
            return view(index, x)
        if len(index.shape) < 2 or any_layout or is_contiguous(x):  # NumPy copies for a 0-d array.
            return index(x)
    selection = Selection(x, items)
    if len(selection.table_shape) < 3 or any_layout or is_contiguous(x):
        return selection(x)
    return laid_out_by(selection(x), selection.layout, x)


def written(x: Value, key: Any, value: Any, add: bool = False) -> Value:
    """A copy of `x` with `value` written or added at `key`."""
    items, basic = _items(key)
    if basic:
        region, shape = _region(x, items)
        return place(x, as_shape(_fit(value, x.dtype, shape), region.shape), region=region, add=add)
    value = converted(operand(value), x.dtype)
    if DynamicIndex.fits(x, items):
        return DynamicIndex(x, items).written(x, value, add)
    arrays = [item for item in items if type(item) not in _BASIC]
    if len(arrays) == 1 and isinstance(arrays[0], Wrapper) and _is_mask(arrays[0]) and not add:
        alone = len(items) == 1 and value.ndim <= x.ndim - len(arrays[0].shape)
        if alone or value.size == 1:
            return _written_under_mask(x, items, value)
    return Selection(x, items).written(x, value, add)


def _written_under_mask(x: Value, items: tuple[Any, ...], value: Value) -> Value:
    """Where each chosen place gets the same value, the mask's contents need not be known."""
    spare = _spare_axes(x.shape, items)
    at, mask = next((at, item) for at, item in enumerate(items) if _is_mask(item))
    first = sum(spare if item is ... else 0 if isinstance(item, int) else 1 for item in items[:at])
    region, shape = _region(x, (*items[:at], *[_ALL] * mask.ndim, *items[at + 1 :]))
    _check_mask(mask, shape[first : first + mask.ndim])
    rest = shape[first + mask.ndim :]
    part = as_shape(window(x, region=region), shape)
    changed = where(as_shape(mask, mask.shape + (1,) * len(rest)), _fit(value, x.dtype, rest), part)
    return place(x, as_shape(changed, region.shape), region=region, add=False)


def set_item(x: Value, key: Any, value: Any) -> None:
    items, basic = _items(key)
    if not basic:
        return assign(x, written(x, items, value))
    region, shape = _region(x, items)
    origin = value._origin if isinstance(value, Mutable) else None
    if origin is not None and origin.parent is x and origin.params == {"region": region} and value.shape == shape:
        return  # The last step of `x[key] += y`, which has already written through the view.
    part = as_shape(_fit(value, x.dtype, shape), region.shape)
    if not x.overwrite(region, part):
        assign(x, place(x, part, region=region, add=False))


class Flat:
    """`x.flat`, which indexes the elements row by row."""

    def __init__(self, x: Value) -> None:
        self.x = x

    def __len__(self) -> int:
        return self.x.size

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: Any) -> Value:
        return copy(get_item(reshape(self.x, shape=(len(self),)), key))

    def __setitem__(self, key: Any, value: Any) -> None:
        flat, value = reshape(self.x, shape=(len(self),)), array_operand(value)
        if value.size > 1 and (shape := get_item(flat, key).shape):
            value = np.resize(value, shape)  # NumPy repeats or cuts the values to fit.
        if value.size:
            assign(self.x, as_shape(written(flat, key, value), self.x.shape))
