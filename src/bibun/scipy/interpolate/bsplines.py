"""Splines as sums of B-splines."""

import operator
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.origins import native
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype
from bibun.scipy.interpolate.pieces import doubles, points, samples, with_points_at
from bibun.scipy.linalg.banded import solve_bands
from bibun.scipy.rows import refuse_options
from bibun.scipy.splines import basis, filled, interval_of, picked, tensor_sum, with_axes


class Spline(NamedTuple):
    """As SciPy's `BSpline` holds it: the knots, the coefficients along their first axis, and the degree."""

    t: Value
    c: Value
    k: int
    extrapolate: Any = True
    axis: int = 0


def support(t: Value, k: int, x: Value, nu: int = 0) -> tuple[list[Value], list[Value]]:
    """The numbers of the B-splines that are not zero at each point, and their values."""
    first = interval_of(t[k : len(t) - k], x)
    return [first + each for each in range(k + 1)], basis(x, lambda offset: picked(t, first + (k + offset)), k, nu)


@native
def evaluated(spline: Spline, x: Any, nu: int = 0, extrapolate: Any = None) -> Value:
    if operator.index(nu) < 0:
        raise NotImplementedError("Cannot do derivative order < 0.")
    t, c, k, x = points(spline.t), doubles(spline.c), spline.k, points(x)
    extrapolate, low, high = spline.extrapolate if extrapolate is None else extrapolate, t[k], t[len(t) - k - 1]
    x = low + (x - low) % (high - low) if extrapolate == "periodic" else x
    indices, weights = support(t, k, x, nu)
    y = tensor_sum(c, [indices], [weights])
    return with_points_at(
        spline.axis, filled(np.isnan(x) if extrapolate else ~((x >= low) & (x <= high)), np.nan, y), x
    )


@native
def given(t: Any, c: Any, k: int, extrapolate: Any = True, axis: int = 0) -> Spline:
    t, c, k = points(t), np.moveaxis(doubles(c), axis, 0), operator.index(k)
    if k < 0 or t.ndim != 1 or not k < len(t) - k - 1 <= len(c):
        raise ValueError(f"knots of shape {t.shape}, {len(c)} coefficients and the degree {k} are inconsistent.")
    require(t[1:] >= t[:-1], "Knots must be in a non-decreasing order.")
    return Spline(t, c, k, extrapolate, axis % c.ndim)


@native
def derivative(spline: Spline, nu: int = 1) -> Spline:
    t, c, k = spline[:3]
    refuse_options("interpolate.BSpline.derivative", nu=not 0 <= nu <= k)
    for degree in range(k, k - nu, -1):
        spans = t[degree + 1 : -1] - t[1 : -degree - 1]
        t, c = t[1:-1], np.diff(c[: len(spans) + 1], axis=0) * with_axes(degree / spans, c.ndim - 1)
    return spline._replace(t=t, c=c, k=k - nu)


@native
def through(
    x: Any, y: Any, k: int = 3, t: Any = None, bc_type: Any = None, axis: int = 0, check_finite: bool = True
) -> Spline:
    """With the knots that make the ends not-a-knot."""
    refuse_options("interpolate.make_interp_spline", t=t is not None, bc_type=bc_type not in (None, "not-a-knot"))
    x, y, axis = samples(x, y, axis, fewest=k + 1)
    require(x[1:] > x[:-1], "Expect x to be a 1D strictly increasing sequence.")
    if check_finite:
        require(np.all(np.isfinite(x)) & np.all(np.isfinite(y)), "Array must not contain infs or nans.")
    n, inner = len(x), x if k % 2 else (x[1:] + x[:-1]) / 2
    inner = inner[(k + 1) // 2 : len(inner) - (k + 1) // 2] if k else x[1:]
    t = np.concatenate([np.repeat(x[:1], k + 1), inner, np.repeat(x[-1:], k + 1)])
    if k < 2:
        return Spline(t, y.copy(), k, True, axis)
    # Each point's interval follows from its place among the knots, so the matrix's pattern is known.
    rows = np.arange(n)
    first = np.clip(rows - k // 2, 0, n - k - 1)
    weights = np.stack(basis(x, lambda offset: picked(t, first + (k + offset)), k))
    sources, columns = np.full((2 * k + 1, n), weights.size), first + np.arange(k + 1)[:, None]
    sources[k + rows - columns, columns] = np.arange(weights.size).reshape(weights.shape)
    bands = picked(np.append(weights, 0.0), sources)
    return Spline(t, solve_bands(as_dtype(bands, y.dtype), y.reshape(n, -1), k, k).reshape(y.shape), k, True, axis)
