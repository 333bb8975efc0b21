"""Functions whose results repeat, shift or pad an array."""

import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops.counting import count_to
from bibun.ops.functions.taking import one_axis, take
from bibun.ops.layouts import alike, by_columns_or_rows, laid_out_by
from bibun.ops.operands import array_operand, contents
from bibun.ops.primitive import Value, Wrapper, zeros
from bibun.ops.registry import implements, unsupported
from bibun.ops.shaping import as_dtype, as_shape, spread_to
from bibun.ops.sizes import Size
from bibun.ops.views import as_array, copy
from bibun.ops.windows import Region, concatenate, place, slice_along

_GIVE_INTEGERS = "Give the counts as Python integers."


@implements(np.tile)
def tile(A: Any, reps: Any) -> Value:
    a, counts = array_operand(A), np.atleast_1d(contents(reps, "np.tile", _GIVE_INTEGERS)).tolist()
    extra = len(counts) - a.ndim
    pairs = list(zip([1] * -extra + counts, (1,) * extra + a.shape, strict=True))
    spread = spread_to(as_shape(a, tuple(n for _, length in pairs for n in (1, length))), sum(pairs, ()))
    return as_shape(copy(spread), tuple(count * length for count, length in pairs))


@implements(np.repeat)
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Value:
    (a, axis), counts = one_axis(a, axis), contents(repeats, "np.repeat", _GIVE_INTEGERS)
    before, length, after = a.shape[:axis], a.shape[axis], a.shape[axis + 1 :]
    if counts.size != 1:
        return take(a, np.repeat(np.arange(length), counts), axis)
    count = operator.index(counts.item())
    spread = spread_to(as_shape(a, (*before, length, 1, *after)), (*before, length, count, *after))
    return as_shape(copy(spread), (*before, length * count, *after))


@implements(np.roll)
def roll(a: Value, shift: Any, axis: Any = None) -> Value:
    if axis is None:
        return as_array(as_shape(roll(as_shape(a, (a.size,)), shift, 0), a.shape))
    axes = normalize_axis_tuple(axis, a.ndim, allow_duplicate=True)
    shifts = list(shift) if np.iterable(shift) else [shift]
    original = a
    which, along = np.broadcast_arrays(np.arange(len(shifts)), axes)
    for step, each in zip((shifts[index] for index in which), along.tolist(), strict=True):
        length = a.shape[each]
        if isinstance(step, Wrapper) or type(step) is Size:
            a = take(a, count_to(length) - step, each, mode="wrap")
        else:
            cut = -int(step) % max(length, 1)
            a = concatenate(slice_along(a, each, cut), slice_along(a, each, 0, cut), axis=each)
    return laid_out_by(a, alike, original) if len(along) else copy(a)


@implements(np.meshgrid)
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> tuple[Value, ...]:
    vectors = [array_operand(x) for x in xi]
    shapes = [grid.shape for grid in np.meshgrid(*map(zeros, vectors), copy=False, sparse=True, indexing=indexing)]  # type: ignore[call-overload]
    grids = tuple(np.reshape(x, shape) for x, shape in zip(vectors, shapes, strict=True))
    if not sparse:
        grids = np.broadcast_arrays(*grids)
    return tuple(grid.copy() for grid in grids) if copy else grids


_STATISTICS: dict[str, Any] = {"maximum": np.max, "minimum": np.min, "mean": np.mean, "median": np.median}
_KEYWORDS = {"constant": "constant_values", "linear_ramp": "end_values", "reflect": "reflect_type"}
_KEYWORDS |= {"symmetric": "reflect_type", "edge": "", "wrap": ""} | dict.fromkeys(_STATISTICS, "stat_length")


@implements(np.pad)
def pad(array: Value, pad_width: Any, mode: str = "constant", **kwargs: Any) -> Value:
    if mode not in _KEYWORDS or kwargs.get("reflect_type", "even") != "even":
        raise unsupported(f"np.pad with mode={mode!r}" + "".join(f", {name}={kwargs[name]!r}" for name in kwargs))
    option = kwargs.pop(_KEYWORDS[mode], None)
    if kwargs:
        raise ValueError(f"np.pad's mode {mode!r} does not take {', '.join(kwargs)}.")
    if isinstance(pad_width, dict):
        by_axis = dict(zip(normalize_axis_tuple(list(pad_width), array.ndim), pad_width.values(), strict=True))
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(contents(pad_width, "np.pad", _GIVE_INTEGERS), (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"np.pad's widths must be integers that are not negative, but got {pad_width}.")
    if mode == "constant" and (values := array_operand(0 if option is None else option)).size == 1:
        shape = tuple(n + more for n, more in zip(array.shape, widths.sum(1).tolist(), strict=True))
        inside = Region.box(array.shape, tuple(widths[:, 0].tolist()))
        border = spread_to(as_dtype(as_shape(values, ()), array.dtype), shape)
        return as_array(laid_out_by(place(border, array, region=inside, add=False), by_columns_or_rows, array))

    options: Any = None if option is None or isinstance(option, str) else array_operand(option)
    result = array
    for axis, (before, after) in enumerate(widths.tolist()):
        if not before and not after:
            continue
        if mode in ("edge", "wrap", "reflect", "symmetric"):
            result = take(result, np.pad(np.arange(result.shape[axis]), (before, after), mode), axis)  # type: ignore[call-overload]
        else:
            first, last = (None, None) if options is None else np.broadcast_to(options, (array.ndim, 2))[axis]
            backwards = slice_along(result, axis, None, step=-1)
            end = slice_along(_border(backwards, axis, after, mode, last), axis, None, step=-1)
            result = concatenate(_border(result, axis, before, mode, first), result, end, axis=axis)
    return as_array(laid_out_by(copy(array) if result is array else result, by_columns_or_rows, array))


def _border(x: Value, axis: int, width: int, mode: str, option: Any) -> Value:
    """What goes in front of `x`."""
    if mode == "constant":
        border = option
    elif mode == "linear_ramp":
        edge = slice_along(x, axis, 0, 1)
        end = as_dtype(0 if option is None else option, x.dtype)
        border = np.linspace(end, np.squeeze(edge, axis), width, endpoint=False, dtype=x.dtype, axis=axis)
    else:
        border = _STATISTICS[mode](
            slice_along(x, axis, 0, None if option is None else int(option)), axis, keepdims=True
        )
        if border.dtype.kind != x.dtype.kind:
            border = np.rint(border)
    return spread_to(as_dtype(border, x.dtype), (*x.shape[:axis], width, *x.shape[axis + 1 :]))
