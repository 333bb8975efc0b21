"""Views that reshape an array, move its axes or walk over it."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from bibun.ops import shaping, views
from bibun.ops.functions.indexing import get_item
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Shape, Value, zeros
from bibun.ops.recording import running_trace
from bibun.ops.registry import implements, unsupported
from bibun.ops.sizes import as_length, broadcast_shapes, sizes_in
from bibun.ops.views import as_array, copy, is_contiguous, view
from bibun.ops.windows import Region, Walk, window


@implements(np.reshape)
def reshape(a: Value, shape: Any, order: str = "C") -> Value:
    shape = _completed(shape, a.size) if sizes_in((a.shape, shape)) else zeros(a).reshape(shape).shape
    if order == "F":
        return transpose(view(shaping.reshape, transpose(a), shape=shape[::-1]))
    if order != "C":
        raise unsupported(f"order={order!r}, which depends on the layout in memory")
    return view(shaping.reshape, a, shape=shape)


def _completed(shape: Any, size: int) -> Shape:
    """With the length that -1 stands for. A shape that does not fit is left for the primitive to refuse."""
    lengths = list(map(as_length, shape if isinstance(shape, tuple | list) else [shape]))
    if len(unknown := [axis for axis, n in enumerate(lengths) if n < 0]) > 1:
        raise ValueError("can only specify one unknown dimension")
    for axis in unknown:
        lengths[axis] = size // math.prod(lengths[:axis] + lengths[axis + 1 :])
    return tuple(lengths)


def _rearranged(function: Any, a: Value, *args: Any) -> Shape:
    """The shape that a function of NumPy's gives, if it only adds or drops axes of length one."""
    long = iter([n for n in a.shape if n != 1])
    model = np.broadcast_to(False, [1 if n == 1 else 0 for n in a.shape])
    return tuple(1 if n else next(long) for n in function(model, *args).shape)


@implements(np.ravel)
def ravel(a: Value, order: str = "C") -> Value:
    if order in ("C", "F") and running_trace() is not None:  # The layout is not asked for until a write needs it.
        return view(views.ravel, transpose(a) if order == "F" else a, shape=(a.size,))
    flat = reshape(a, a.size, order)
    return flat if is_contiguous(transpose(a) if order == "F" else a) else copy(flat)


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    return view(shaping.reshape, a, shape=_rearranged(np.expand_dims, a, axis))


@implements(np.squeeze)
def squeeze(a: Value, axis: Any = None) -> Value:
    return view(shaping.reshape, a, shape=_rearranged(np.squeeze, a, axis))


def _at_least(function: Any) -> None:
    @implements(function)
    def at_least(*arrays: Any) -> Any:
        shaped = [(a, _rearranged(function, a)) for a in map(array_operand, arrays)]
        results = tuple(a if a.shape == shape else reshape(a, shape) for a, shape in shaped)
        return results[0] if len(results) == 1 else results


_function: Any
for _function in (np.atleast_1d, np.atleast_2d, np.atleast_3d):
    _at_least(_function)


@implements(np.transpose)
def transpose(a: Value, axes: Any = None) -> Value:
    ndim = len(a.shape)
    axes = tuple(range(ndim - 1, -1, -1)) if axes is None else normalize_axis_tuple(axes, ndim)
    return view(shaping.transpose, a, axes=axes)


@implements(np.swapaxes)
def swapaxes(a: Value, axis1: int, axis2: int) -> Value:
    axes = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    axes[first], axes[second] = second, first
    return view(shaping.transpose, a, axes=tuple(axes))


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: Value) -> Value:
    return swapaxes(x, -1, -2)


def _moves_axes(function: Any) -> None:
    @implements(function)
    def move(a: Value, *args: Any, **kwargs: Any) -> Value:
        # An empty array whose lengths count its axes shows where NumPy sends each.
        return transpose(a, function(np.empty(range(a.ndim), bool), *args, **kwargs).shape)


for _function in (np.moveaxis, np.rollaxis):
    _moves_axes(_function)


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    array = as_array(array.snapshot()) if getattr(array, "is_scalar", False) else array  # A scalar has no views.
    return view(shaping.broadcast, array, shape=broadcast_shapes(shape))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any) -> tuple[Value, ...]:
    arrays = [array_operand(a) for a in args]
    shape = broadcast_shapes(*(a.shape for a in arrays))
    return tuple(a if a.shape == shape else broadcast_to(a, shape) for a in arrays)


@implements(np.flip)
def flip(m: Value, axis: Any = None) -> Value:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return get_item(m, tuple(slice(None, None, -1 if each in axes else 1) for each in range(m.ndim)))


@implements(np.flipud)
def flipud(m: Value) -> Value:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: Value) -> Value:
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: Value, k: int = 1, axes: Any = (0, 1)) -> Value:
    first, second = normalize_axis_tuple(axes, m.ndim)
    flipped = flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@implements(sliding_window_view)
def sliding_windows(x: Value, window_shape: Any, axis: Any = None) -> Value:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    shape, widths = list(x.shape), list(map(as_length, [window_shape] if np.ndim(window_shape) == 0 else window_shape))
    if len(widths) != len(axes):
        raise ValueError(f"a window of shape {window_shape} needs as many axes to slide along, but has {len(axes)}.")
    for each, width in zip(axes, widths, strict=True):
        if not 0 <= width <= shape[each]:
            raise ValueError(f"a window of shape {window_shape} does not fit into an array of shape {x.shape}.")
        shape[each] -= width - 1
    shape += widths
    walks = tuple(Walk(each, 1, n) for each, n in zip([*range(x.ndim), *axes], shape, strict=True))
    return view(window, x, region=Region((0,) * x.ndim, walks))


@implements(np.shape)
def shape_of(a: Value) -> tuple[int, ...]:
    return a.shape


@implements(np.ndim)
def ndim_of(a: Value) -> int:
    return len(a.shape)


@implements(np.size)
def size_of(a: Value, axis: Any = None) -> int:
    return a.size if axis is None else math.prod(a.shape[each] for each in normalize_axis_tuple(axis, a.ndim))
