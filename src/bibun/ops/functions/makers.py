"""Functions that make arrays. What they make can be written into with values of the kind that it is made like."""

from typing import Any

import numpy as np

from bibun.ops.counting import count_to
from bibun.ops.elementwise import where
from bibun.ops.functions.shapes import transpose
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, numeric_dtype, operand, without_derivatives
from bibun.ops.primitive import Value, Wrapper, type_of
from bibun.ops.recording import running_trace
from bibun.ops.registry import implements, implements_maker, unsupported
from bibun.ops.shaping import as_dtype, as_order, as_shape, cast, converted, row_major, spread_to
from bibun.ops.sizes import as_length, broadcast_shapes, sizes_in, sliced
from bibun.ops.slopes import common_dtype
from bibun.ops.views import as_array, copy, is_contiguous, laid_out_like
from bibun.ops.windows import Region, Walk, window


def _like(model: Value, value: Value) -> Value:
    """A copy of `value` that is traced or batched where `model` is, and that can take up its derivatives."""
    numeric_dtype(value.dtype)
    nothing = window(model, region=Region((0,) * model.ndim, (Walk(0, 1, 0),))) if model.shape else model
    result = value
    for layer in (without_derivatives(nothing), model):
        if isinstance(layer, Wrapper) and (not isinstance(result, Wrapper) or result.level < layer.level):
            result = layer.lift(result)  # type: ignore[attr-defined]
    return as_array(copy(value) if result is value else result)


def _has_order(x: Value, order: str | None) -> bool:
    """Whether `x` lies in memory as `order` asks. That decides which of its reshapes are views."""
    return order not in ("C", "F") or not x.shape or is_contiguous(transpose(x) if order == "F" else x)


def _in_order(new: Value, order: str | None, source: Value = None) -> Value:
    """A new array, laid out as `order` asks."""
    if order == "A":
        order = "F" if source is not None and _has_order(source, "F") else "C"
    # On a tape the steps below are free, while deriving the layout is not.
    if order not in ("C", "F") or len(new.shape) < 2 or (running_trace() is None and _has_order(new, order)):
        return new
    if order == "F":
        return transpose(_in_order(as_order(new, list(reversed(range(new.ndim)))), "C"))
    return row_major(new)


@implements_maker(np.full)
def full(like: Value, shape: Any, fill_value: Any, dtype: Any = None, order: str = "C", device: Any = None) -> Value:
    if device not in (None, "cpu"):
        raise ValueError(f"NumPy's only device is 'cpu', not {device!r}.")
    value = array_operand(fill_value) if dtype is None else converted(operand(fill_value), numeric_dtype(dtype))
    return _in_order(_like(like, spread_to(value, broadcast_shapes(shape))), order)


@implements(np.full_like)
def full_like(a: Value, fill_value: Any, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Value:
    result = full(a, a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    return laid_out_like(a, result) if order == "K" and result.shape == a.shape else _in_order(result, order, a)


@implements(np.zeros_like, np.empty_like)
def zeros_like(a: Value, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Value:
    return full_like(a, 0, dtype, order, shape=shape)


@implements(np.ones_like)
def ones_like(a: Value, dtype: Any = None, order: str = "K", *, shape: Any = None) -> Value:
    return full_like(a, 1, dtype, order, shape=shape)


def _arange(like: Value, *bounds: Any, dtype: Any = int) -> Value:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = sliced(max(stop - start if step > 0 else start - stop, 0), slice(None, None, abs(step)))[1]
    return _like(like, as_dtype(count_to(count) * step + start, np.dtype(dtype or int)))


def _diagonals(compare: Any) -> Any:
    def make(like: Value, N: int, M: int | None = None, k: int = 0, dtype: Any = float) -> Value:
        return _like(
            like, as_dtype(compare(count_to(N)[:, None] + k, count_to(N if M is None else M)), np.dtype(dtype or float))
        )

    return make


def _makes_constant(function: Any, maker: Any, of_sizes: Any) -> None:
    """`of_sizes` makes it with primitives, for a shape that is not known yet."""

    @implements_maker(function)
    def make(like: Value, *args: Any, **kwargs: Any) -> Value:
        if sizes_in((args, kwargs)):
            return of_sizes(like, *args, **kwargs)
        made = maker(*args, **kwargs)
        return _in_order(_like(like, made), None if made.flags.c_contiguous else "F")


def _filled(value: float) -> Any:
    return lambda like, shape, dtype=None, order="C": full(like, shape, value, dtype or float, order)


_makes_constant(np.zeros, np.zeros, _filled(0))
_makes_constant(np.empty, np.zeros, _filled(0))
_makes_constant(np.ones, np.ones, _filled(1))
_makes_constant(np.arange, np.arange, _arange)
_makes_constant(np.tri, np.tri, _diagonals(np.greater_equal))
_makes_constant(np.eye, np.eye, _diagonals(np.equal))
_makes_constant(np.identity, np.identity, lambda like, n, dtype=None: np.eye(n, dtype=dtype or float, like=like))


@implements_maker(np.array)
def array(like: Value, object: Any, dtype: Any = None, *, copy: Any = True, order: Any = None, ndmin: int = 0) -> Value:
    if not copy:
        raise unsupported("numpy.array without a copy (use np.asarray)")
    value = array_operand(object)
    value = as_shape(value, (1,) * (ndmin - value.ndim) + value.shape)
    return _in_order(_like(like, value if dtype is None else converted(value, numeric_dtype(dtype))), order, value)


@implements_maker(np.asarray, np.asanyarray)
def asarray(like: Value, a: Any, dtype: Any = None, order: Any = None) -> Value:
    same = isinstance(a, Wrapper) and a.level >= like.level and (dtype is None or a.dtype == dtype)
    same = same and not (isinstance(a, Wrapper) and a.is_scalar) and _has_order(a, order)
    return a if same else array(like, a, dtype, order=order)


def _asks_for_order(function: Any, order: str) -> None:
    implements_maker(function)(lambda like, a, dtype=None: np.atleast_1d(asarray(like, a, dtype, order)))


_asks_for_order(np.ascontiguousarray, "C")
_asks_for_order(np.asfortranarray, "F")


@implements(np.copy)
def copy_of(a: Value, order: str = "K") -> Value:
    return _in_order(as_array(copy(a)), order, a)


@implements(np.astype)
def astype(x: Value, dtype: Any, order: str = "K", *, copy: bool = True) -> Value:
    result = converted(x, numeric_dtype(dtype))
    if result is x and (copy or not _has_order(x, order)):
        result = cast(x, dtype=x.dtype)
    if order != "K" and result is not x:
        result = _in_order(result, order, x)
    return result if x.is_scalar else as_array(result)


@implements(np.copyto)
def copyto(dst: Value, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = operand(src)
    kind = type_of(src)
    if not np.can_cast(common_dtype(kind, type_of(dst)) if kind.weak else kind.dtype, dst.dtype, casting):
        raise TypeError(f"cannot copy {kind.dtype} values into a {dst.dtype} array with casting={casting!r}.")
    dst[...] = src if where is True else np.where(where, as_dtype(src, dst.dtype), dst)


@implements(np.linspace)
def linspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, retstep: bool = False, dtype: Any = None, axis: int = 0
) -> Any:
    start, stop, num = operand(start), operand(stop), as_length(num)
    if num < 0:
        raise ValueError(f"np.linspace needs a count that is not negative, but got {num}.")
    common = common_dtype(type_of(start), type_of(stop))
    start, stop = (as_dtype(x, common if common.kind in "fc" else np.dtype(float)) for x in (start, stop))
    intervals = num - 1 if endpoint else num
    step = (stop - start) / max(intervals, 1)
    counts = as_shape(as_dtype(count_to(num), step.real.dtype), (num, *(1,) * step.ndim))
    points = counts * step + start
    if endpoint and num > 1:
        points = where(counts == num - 1, stop, points)
    if dtype is not None:
        points = as_dtype(np.floor(points) if numeric_dtype(dtype).kind in "iu" else points, np.dtype(dtype))
    points = np.moveaxis(points, 0, axis) if axis else points
    return (points, step if intervals > 0 else np.nan) if retstep else points


@implements(np.logspace)
def logspace(
    start: Any, stop: Any, num: int = 50, endpoint: bool = True, base: Any = 10.0, dtype: Any = None, axis: int = 0
) -> Value:
    if np.ndim(base):
        raise ValueError(f"np.logspace takes one base here, but got shape {np.shape(base)}.")
    points = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return points if dtype is None else as_dtype(points, numeric_dtype(dtype))


@implements(np.geomspace)
def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Value:
    start, stop = array_operand(start), array_operand(stop)
    start, stop = (as_dtype(x, np.result_type(start, stop, float)) for x in (start, stop))
    require((start != 0) & (stop != 0), "a geometric sequence cannot include zero.")
    fractions = np.linspace(0, 1, num, endpoint).reshape(-1, *(1,) * max(start.ndim, stop.ndim))
    # By logarithms, as in NumPy: the ratio of the ends may overflow.
    sign = start / abs(start) if start.dtype.kind == "c" else np.sign(start)
    first, last = np.log10(start / sign), np.log10(stop / sign)
    inner = sign * 10 ** (first + np.where(fractions == 0, 0.5, fractions) * (last - first))
    return np.where(fractions == 0, start, np.where(fractions == 1, stop, inner))


@implements(np.vander)
def vander(x: Value, N: int | None = None, increasing: bool = False) -> Value:
    if x.ndim != 1:
        raise ValueError(f"np.vander takes a vector, but got shape {x.shape}.")
    x = as_dtype(x, np.promote_types(x.dtype, int))
    powers = np.arange(len(x) if N is None else N, dtype=x.dtype)
    return x[:, None] ** (powers if increasing else powers[::-1])
