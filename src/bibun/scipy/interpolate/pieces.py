"""Piecewise polynomials, and the cubic ones through given points."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun.capture.origins import native
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import require
from bibun.ops.operands import float_operand, inexact_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, spread_to
from bibun.scipy.linalg.banded import solve_bands
from bibun.scipy.splines import filled, interval_of, picked, with_axes


class Pieces(NamedTuple):
    """As SciPy's `PPoly` holds them: `c` has the highest power first, then an axis of intervals, then the values'."""

    c: Value
    x: Value
    extrapolate: Any
    axis: int


def points(x: Any) -> Value:
    return as_dtype(float_operand(x), np.dtype(float))


def doubles(y: Any) -> Value:
    return as_dtype(y := inexact_operand(y), np.promote_types(y.dtype, float))


def with_points_at(axis: int, y: Value, x: Value) -> Value:
    """The axes of the points, which come first, moved to where the data had its own."""
    return np.moveaxis(y, range(x.ndim), range(axis, axis + x.ndim)) if axis else y


@native
def evaluated(pieces: Pieces, x: Any, nu: int = 0, extrapolate: Any = None) -> Value:
    if operator.index(nu) < 0:
        raise ValueError("Order of derivative cannot be negative")
    x, (c, edges, *_) = points(x), derivative(pieces, nu)
    extrapolate = pieces.extrapolate if extrapolate is None else extrapolate
    if extrapolate == "periodic":
        x = edges[0] + (x - edges[0]) % (edges[-1] - edges[0])
    direction = np.sign(edges[-1] - edges[0])  # SciPy's breakpoints may fall.
    index = interval_of(edges * direction, x * direction)
    offset, y = with_axes(x - picked(edges, index), c.ndim - 2), picked(c[0], index)
    for row in c[1:]:
        y = y * offset + picked(row, index)
    if not extrapolate or len(c) == 1:
        is_outside = ((x - edges[0]) * direction < 0) | ((x - edges[-1]) * direction > 0)
        y = filled(np.isnan(x) | (is_outside & (not extrapolate)), np.nan, y)
    return with_points_at(pieces.axis, y, x)


@native
def derivative(pieces: Pieces, nu: int = 1) -> Pieces:
    if nu <= 0:
        return antiderivative(pieces, -nu) if nu else pieces
    c = pieces.c
    factors = np.array([math.perm(power, nu) for power in range(len(c) - 1, nu - 1, -1)], float)
    return pieces._replace(c=c[:-nu] * with_axes(factors, c.ndim - 1) if nu < len(c) else np.zeros_like(c[:1]))


@native
def antiderivative(pieces: Pieces, nu: int = 1) -> Pieces:
    if nu <= 0:
        return derivative(pieces, -nu)
    c, widths = pieces.c, with_axes(np.diff(pieces.x), pieces.c.ndim - 2)
    for _ in range(nu):
        c, areas = c / with_axes(np.arange(len(c), 0, -1.0), c.ndim - 1), 0
        for row in c:
            areas = (areas + row) * widths
        c = np.concatenate([c, np.concatenate([np.zeros_like(c[0, :1]), np.cumsum(areas[:-1], 0)])[None]])  # type: ignore[index]
    return pieces._replace(c=c, extrapolate=pieces.extrapolate != "periodic" and pieces.extrapolate)


@native
def integral(pieces: Pieces, a: Any, b: Any, extrapolate: Any = None) -> Value:
    extrapolate = pieces.extrapolate if extrapolate is None else extrapolate
    primitive, ends, x = antiderivative(pieces)._replace(axis=0), np.stack([points(a), points(b)]), pieces.x
    if extrapolate != "periodic":
        return np.diff(evaluated(primitive, ends, 0, extrapolate), axis=0)[0]
    turns = np.floor((ends - x[0]) / (x[-1] - x[0]))
    within = evaluated(primitive, ends - turns * (x[-1] - x[0]), 0, True)
    return within[1] - within[0] + (turns[1] - turns[0]) * evaluated(primitive, x[-1], 0, True)


def samples(x: Any, y: Any, axis: int, *, fewest: int = 2) -> tuple[Value, Value, int]:
    """The points, their values with that axis first, and the axis."""
    x, y = points(x), doubles(y)
    axis = normalize_axis_index(axis, y.ndim)
    if x.ndim != 1 or len(x) < fewest or len(x) != y.shape[axis]:
        raise ValueError(
            f"x must be a vector of at least {fewest} points, one for each of y's along axis {axis}, but their shapes "
            f"are {x.shape} and {y.shape}."
        )
    return x, np.moveaxis(y, axis, 0), axis


def _finite_samples(x: Any, y: Any, axis: int) -> tuple[Value, Value, int]:
    x, y, axis = samples(x, y, axis)
    require(np.all(np.isfinite(x)) & np.all(np.isfinite(y)), "`x` and `y` must contain only finite values.")
    require(x[1:] > x[:-1], "`x` must be strictly increasing sequence.")
    return x, y, axis


def _hermite(x: Value, y: Value, slopes: Value, axis: int, extrapolate: Any) -> Pieces:
    widths = with_axes(np.diff(x), y.ndim - 1)
    secants = np.diff(y, axis=0) / widths
    bends = (slopes[:-1] + slopes[1:] - 2 * secants) / widths
    c = np.stack([bends / widths, (secants - slopes[:-1]) / widths - bends, slopes[:-1], y[:-1]])
    return Pieces(c, x.copy(), True if extrapolate is None else extrapolate, axis)


@native
def hermite(x: Any, y: Any, dydx: Any, axis: int = 0, extrapolate: Any = None) -> Pieces:
    if (slopes := doubles(dydx)).shape != np.shape(y := doubles(y)):
        raise ValueError("The shapes of `y` and `dydx` must be identical.")
    x, y, axis = _finite_samples(x, y, axis)
    return _hermite(x, y, np.moveaxis(slopes, axis, 0), axis, extrapolate)


@native
def monotone(x: Any, y: Any, axis: int = 0, extrapolate: Any = None) -> Pieces:
    """The slopes of Fritsch and Butland: a harmonic mean of the secants, or zero where those differ in sign."""

    def end(near: int, far: int) -> Value:
        slope = ((2 * h[near] + h[far]) * m[near] - h[near] * m[far]) / (h[near] + h[far])
        overshoots = (np.sign(m[near]) != np.sign(m[far])) & (np.abs(slope) > 3 * np.abs(m[near]))
        return where(np.sign(slope) != np.sign(m[near]), 0, where(overshoots, 3 * m[near], slope))[None]

    x, y, axis = _finite_samples(x, y, axis)
    m = np.diff(y, axis=0) / (h := with_axes(np.diff(x), y.ndim - 1))
    if len(x) == 2:
        return _hermite(x, y, np.concatenate([m, m]), axis, extrapolate)
    is_steady, before, after = np.sign(m[1:]) * np.sign(m[:-1]) > 0, 2 * h[1:] + h[:-1], h[1:] + 2 * h[:-1]
    inner = (before + after) * m[:-1] * m[1:] / where(is_steady, before * m[1:] + after * m[:-1], 1)
    return _hermite(x, y, np.concatenate([end(0, 1), where(is_steady, inner, 0), end(-1, -2)]), axis, extrapolate)


def _tridiagonal(below: Value, middle: Value, above: Value, b: Value) -> Value:
    bands = np.stack([np.pad(above, (1, 0)), middle, np.pad(below, (0, 1))])
    return solve_bands(as_dtype(bands, b.dtype), b, 1, 1)


def _end_equation(condition: Any, h: Value, m: Value, outward: int) -> tuple[Value, Value, Value]:
    """The factors of the slopes at an end and beside it, and the right side. `h` and `m` run inward from that end."""
    if isinstance(condition, str):
        if condition == "not-a-knot" and len(h) > 1:
            both = h[0] + h[1]
            return h[1], both, ((h[0] + 2 * both) * h[1] * m[0] + h[0] ** 2 * m[1]) / both
        if condition not in ("not-a-knot", "natural", "clamped"):
            raise ValueError(f"bc_type={condition} is not allowed at one end.")
        condition = {"not-a-knot": (1, m[0]), "natural": (2, 0.0), "clamped": (1, 0.0)}[condition]
    order, value = condition[0], spread_to(doubles(condition[1]).reshape(-1), m.shape[1:])
    if order not in (1, 2):
        raise ValueError("The specified derivative order must be 1 or 2.")
    one = np.float64(1)
    return (one, 0 * one, value) if order == 1 else (2 * one, one, 3 * m[0] + outward * 0.5 * value * h[0])


def _periodic_slopes(h: Value, m: Value) -> Value:
    """The cyclic system, as a tridiagonal one for all slopes but the last, and one more equation."""
    if len(h) < 3:
        return spread_to(np.sum(m / h[:, None], 0) / np.sum(1 / h), (len(h) + 1, m.shape[1]))
    earlier = np.roll(h, 1)
    b = 3 * (h[:, None] * np.roll(m, 1, 0) + earlier[:, None] * m)
    corner = np.concatenate([h[:1], np.zeros(len(h) - 3), earlier[-2:-1]])
    both = _tridiagonal(h[1:-1], 2 * (earlier + h)[:-1], earlier[:-2], np.concatenate([b[:-1], corner[:, None]], 1))
    rest = earlier[-1] * both[0] + h[-1] * both[-1]
    last = (b[-1] - rest[:-1]) / (2 * (h[-1] + h[-2]) - rest[-1])
    slopes = both[:, :-1] - both[:, -1:] * last
    return np.concatenate([slopes, last[None], slopes[:1]])


@native
def cubic(x: Any, y: Any, axis: int = 0, bc_type: Any = "not-a-knot", extrapolate: Any = None) -> Pieces:
    x, y, axis = _finite_samples(x, y, axis)
    h = np.diff(x)
    m = np.diff(y.reshape(len(x), -1), axis=0) / h[:, None]
    if isinstance(bc_type, str) and bc_type == "periodic":
        first, last = stop_gradient(y[0]), stop_gradient(y[-1])
        require(
            np.abs(first - last) <= 1e-15 * (1 + np.abs(last)), "a periodic spline's first and last `y` must be equal."
        )
        slopes, extrapolate = _periodic_slopes(h, m), "periodic" if extrapolate is None else extrapolate
        return _hermite(x, y, slopes.reshape(y.shape), axis, extrapolate)
    conditions = (bc_type, bc_type) if isinstance(bc_type, str) else bc_type
    if len(conditions) != 2:
        raise ValueError("`bc_type` must contain 2 elements to specify start and end conditions.")
    left, right = _end_equation(conditions[0], h, m, -1), _end_equation(conditions[1], h[::-1], m[::-1], 1)
    if len(x) == 3 and all(isinstance(each, str) and each == "not-a-knot" for each in conditions):
        left, right = ((np.float64(1), np.float64(1), 2 * secant) for secant in m)  # The two would be one: a parabola.
    middle = np.concatenate([left[0][None], 2 * (h[:-1] + h[1:]), right[0][None]])
    b = np.concatenate([left[2][None], 3 * (h[1:, None] * m[:-1] + h[:-1, None] * m[1:]), right[2][None]])
    slopes = _tridiagonal(np.concatenate([h[1:], right[1][None]]), middle, np.concatenate([left[1][None], h[:-1]]), b)
    return _hermite(x, y, slopes.reshape(y.shape), axis, extrapolate)


@native
def given(c: Any, x: Any, extrapolate: Any = None, axis: int = 0) -> Pieces:
    c, x = np.moveaxis(doubles(c), (axis, axis + 1), (0, 1)), points(x)
    if x.ndim != 1 or len(x) < 2 or c.shape[1] != len(x) - 1:
        raise ValueError(f"coefficients of shape {c.shape} do not fit breakpoints of shape {x.shape}.")
    require(np.all(x[1:] >= x[:-1]) | np.all(x[1:] <= x[:-1]), "`x` must be strictly increasing or decreasing.")
    return Pieces(c, x, True if extrapolate is None else extrapolate, axis)
