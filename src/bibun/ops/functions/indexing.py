"""Reading and writing items."""

import operator
from typing import Any

from bibun.ops.gathering import check_index, gather
from bibun.ops.operands import array_operand, operand
from bibun.ops.primitive import Shape, Value, zeros
from bibun.ops.shaping import as_dtype, as_shape, cast, reshape, spread_to
from bibun.ops.views import assign, view
from bibun.ops.windows import Region, Walk, place, window

OUT_OF_BOUNDS = "index {index} is out of bounds for an axis with size {size}."


def _region(x: Value, key: Any) -> tuple[Region, Shape]:
    """The region that a basic index names, and the shape that NumPy gives it."""
    shape = zeros(x)[key].shape
    items = [item for item in (key if isinstance(key, tuple) else (key,)) if item is not None]
    at = next((position for position, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (x.ndim - len(items) + (at < len(items)))
    start, walks = [], []
    for axis, (item, n) in enumerate(zip(items, x.shape, strict=True)):
        if isinstance(item, slice):
            steps = range(n)[item]
            start.append(steps.start)
            walks.append(Walk(axis, steps.step, len(steps)))
        else:
            start.append(operator.index(item) % n)
    return Region(tuple(start), tuple(walks)), shape


def get_item(x: Value, key: Any) -> Value:
    if getattr(key, "ndim", 0) or hasattr(key, "level") or isinstance(key, list):
        return gather(x, check_index(array_operand(key), size=len(x), wrap=True, message=OUT_OF_BOUNDS))
    region, shape = _region(x, key)
    if not shape:
        return cast(window(x, region=region), dtype=x.dtype)
    part = view(window, x, region=region)
    return part if part.shape == shape else view(reshape, part, shape=shape)


def set_item(x: Value, key: Any, value: Any) -> None:
    region, shape = _region(x, key)
    part = as_shape(spread_to(as_dtype(operand(value), x.dtype), shape), region.shape)
    assign(x, place(x, part, region=region, add=False))
