"""Differences, integrals, interpolation and convolution."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.lib.stride_tricks import sliding_window_view

from bibun.ops import sequences
from bibun.ops.complex_parts import conj
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.functions.taking import take
from bibun.ops.layouts import alike, laid_out_by
from bibun.ops.operands import array_operand, inexact_operand, operand
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype, as_shape, spread_to
from bibun.ops.windows import slice_along

# Up to this many elements a correlation is a product with a sliding window, which compiled code can fuse.
_LARGEST_WINDOW = 2**18


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Value:
    a = array_operand(a)
    axis = normalize_axis_index(axis, a.ndim)
    if n < 0:
        raise ValueError(f"np.diff needs an order that is not negative, but got {n}.")
    if n and (prepend is not None or append is not None):
        parts = [array_operand(part) for part in (prepend, a, append) if part is not None]
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = np.concatenate([part if part.shape else spread_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = slice_along(a, axis, 1), slice_along(a, axis, 0, -1)
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return a


@implements(np.ediff1d)
def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Value:
    steps = np.diff(array_operand(ary).ravel())
    parts = [as_dtype(array_operand(x), steps.dtype) for x in (to_begin, steps, to_end) if x is not None]
    return np.concatenate(parts, None)


@implements(np.gradient)
def gradient(f: Any, *spacings: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = inexact_operand(f)
    axes = tuple(range(f.ndim)) if axis is None else normalize_axis_tuple(axis, f.ndim)
    if not spacings or (len(spacings) == 1 and not np.ndim(spacings[0])):
        spacings = (spacings or (1.0,)) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient got {len(spacings)} spacings for {len(axes)} axes; give one, or one for each.")
    if edge_order not in (1, 2) or any(f.shape[each] <= edge_order for each in axes):
        raise ValueError(f"np.gradient needs edge_order 1 or 2 and more points, but got {edge_order} and {f.shape}.")
    results = tuple(_gradient_along(f, *pair, edge_order) for pair in zip(axes, spacings, strict=True))
    return results[0] if len(results) == 1 else results


def _gradient_along(f: Value, axis: int, spacing: Any, edge_order: int) -> Value:
    """The slope of the parabola through each point and its neighbours.

    It is a weighted sum of the three, as in NumPy: another arrangement gives NaN for inf where a step is zero.
    """
    y, spacing = np.moveaxis(f, axis, -1), inexact_operand(spacing)
    if spacing.shape not in ((), y.shape[-1:]):
        raise ValueError(f"np.gradient got coordinates of shape {spacing.shape} for an axis of length {y.shape[-1]}.")
    if spacing.shape:
        steps = diff(spacing)
        uneven, even = _uneven_slopes(y, steps, edge_order), _even_slopes(y, steps[0], edge_order)
        # NumPy takes equal steps for one spacing. That matters only at inf and NaN, and lacks the others' derivatives.
        slopes = where(np.all(steps == steps[0]) & ~np.isfinite(uneven), even, uneven)
    else:
        slopes = _even_slopes(y, spacing, edge_order)
    return laid_out_by(np.moveaxis(as_dtype(slopes, f.dtype), -1, axis), alike, f)


def _even_slopes(y: Value, step: Value, edge_order: int) -> Value:
    if edge_order == 1:
        first, last = diff(y[..., :2]) / step, diff(y[..., -2:]) / step
    else:
        first = _weighted(y[..., :3], -1.5 / step, 2 / step, -0.5 / step)
        last = _weighted(y[..., -3:], 0.5 / step, -2 / step, 1.5 / step)
    return np.concatenate([first, (y[..., 2:] - y[..., :-2]) / (2 * step), last], -1)


def _uneven_slopes(y: Value, steps: Value, edge_order: int) -> Value:
    def slopes(points: Value, between: Value, numerators: Callable[[Value, Value], tuple[Value, ...]]) -> Value:
        a, b = between[:-1], between[1:]
        return _weighted(points, *map(operator.truediv, numerators(a, b), (a * (a + b), a * b, b * (a + b))))

    if edge_order == 1:
        first, last = diff(y[..., :2]) / steps[0], diff(y[..., -2:]) / steps[-1]
    else:
        first = slopes(y[..., :3], steps[:2], lambda a, b: (-(2 * a + b), a + b, -a))
        last = slopes(y[..., -3:], steps[-2:], lambda a, b: (b, -(a + b), a + 2 * b))
    return np.concatenate([first, slopes(y, steps, lambda a, b: (-b, b - a, a)), last], -1)


def _weighted(y: Value, before: Value, middle: Value, after: Value) -> Value:
    return before * y[..., :-2] + middle * y[..., 1:-1] + after * y[..., 2:]


@implements(np.unwrap)
def unwrap(p: Value, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Value:
    p = as_dtype(p, np.result_type(p, period))
    along = normalize_axis_index(axis, p.ndim)
    steps = diff(p, axis=along)
    # A jump loses the nearest whole number of periods; where two are as near, the smaller.
    half = period / 2 if p.dtype.kind == "f" else period // 2
    wrapped = (steps + half) % period - half
    wrapped = where((2 * wrapped == -period) & (steps > 0), -wrapped, wrapped)
    changes = where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    return np.concatenate(
        [slice_along(p, along, 0, 1), slice_along(p, along, 1) + np.cumsum(changes, along, p.dtype)], along
    )


@implements(np.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    y = array_operand(y)
    along = normalize_axis_index(axis, y.ndim)
    if x is None:
        steps = operand(dx)
    elif (x := array_operand(x)).ndim == 1:
        steps = as_shape(diff(x), (max(len(x) - 1, 0), *(1,) * (y.ndim - along - 1)))
    else:
        steps = diff(x, axis=axis)
    return np.sum(steps * (slice_along(y, along, 1) + slice_along(y, along, 0, -1)) / 2.0, axis)


@implements(np.interp)
def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None) -> Value:
    x, xp = (as_dtype(array_operand(each), np.dtype(float)) for each in (x, xp))
    fp = as_dtype(fp := array_operand(fp), np.result_type(fp, float))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(f"np.interp needs xp and fp to be vectors of one length, but got {xp.shape} and {fp.shape}.")
    if period is not None:
        period, left, right = abs(period), None, None
        order = np.argsort(xp % period)
        x, xp, fp = x % period, take(xp % period, order), take(fp, order)
        xp, fp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period]), np.concatenate([fp[-1:], fp, fp[:1]])
    lower = np.clip(np.searchsorted(xp, x, "right") - 1, 0, max(len(xp) - 2, 0))
    upper = np.minimum(lower + 1, len(xp) - 1)
    x0, x1, f0, f1 = take(xp, lower), take(xp, upper), take(fp, lower), take(fp, upper)
    below, above, at_end = x < xp[0], x > xp[-1], x == x1
    slope = (f1 - f0) / where(x1 == x0, 1, x1 - x0)
    # Measuring from the knot that x lies on gives its value exactly, whatever its neighbour holds.
    offset = where(below | above, 0, x - where(at_end, x1, x0))
    inside = where((offset == 0) & ~np.isfinite(slope), 0, slope) * offset + where(at_end, f1, f0)
    # Beside an infinite value, NumPy measures from the other knot instead, or takes the value that both have.
    from_above = stop_gradient(slope * (x - x1) + f1)
    mended = where(np.isnan(from_above) & (f0 == f1), f0, from_above)
    inside = f0 if len(xp) == 1 else where(np.isnan(inside) & ~np.isnan(x) & (offset != 0), mended, inside)
    inside = where(below, fp[0] if left is None else operand(left), inside)
    return where(above, fp[-1] if right is None else operand(right), inside)


def _signals(a: Any, v: Any, mode: str) -> tuple[Value, Value]:
    a, v = np.atleast_1d(array_operand(a)), np.atleast_1d(array_operand(v))
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError(f"a convolution takes two vectors that are not empty, but got shapes {a.shape} and {v.shape}.")
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"a convolution's mode is 'full', 'same' or 'valid', not {mode!r}.")
    return a, v


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: str = "valid") -> Value:
    a, v = _signals(a, v, mode)
    return _sliding_products(conj(v), a, mode)[::-1] if v.size > a.size else _sliding_products(a, conj(v), mode)


def _sliding_products(a: Value, v: Value, mode: str) -> Value:
    """The correlation with a kernel that is no longer, and that is not conjugated."""
    n = v.size
    before, after = margins = sequences.margins(n, mode)
    padded = np.pad(a, margins) if before else a
    if (padded.size - n + 1) * n > _LARGEST_WINDOW:
        return sequences.correlate(padded, v, mode=mode)
    windows = sliding_window_view(padded, n)
    if not before or (not isinstance(v, Wrapper) and np.isfinite(v).all()):
        return windows @ v
    # The padding must meet nothing of the kernel, or its zeros would turn an infinity there into NaN.
    inside = sliding_window_view(np.pad(np.ones(len(a), bool), margins), n)
    ends = (slice(before), slice(len(windows) - after, None))
    first, last = (np.vecdot(conj(windows[end]), where(inside[end], v, np.zeros((), v.dtype))) for end in ends)
    return np.concatenate([first, sliding_window_view(a, n) @ v, last])


@implements(np.convolve)
def convolve(a: Any, v: Any, mode: str = "full") -> Value:
    a, v = _signals(a, v, mode)
    return _sliding_products(v, a[::-1], mode) if v.size > a.size else _sliding_products(a, v[::-1], mode)
