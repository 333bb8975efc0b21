"""Values looked up in a table over one axis or over a grid, with SciPy's rules for points outside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.origins import native
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.operands import inexact_operand, operand
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported
from bibun.scipy.interpolate import bsplines
from bibun.scipy.interpolate.pieces import points, with_points_at
from bibun.scipy.splines import filled, interval_of, picked, tensor_sum, with_axes

_DEGREES = {"zero": 0, "slinear": 1, "quadratic": 2, "cubic": 3, "quintic": 5}
_STEPS = ("linear", "nearest", "nearest-up", "previous", "next")


class Table(NamedTuple):
    """What `interp1d` holds."""

    x: Value
    y: Value
    axis: int
    kind: str
    spline: bsplines.Spline | None
    bounds_error: bool
    fill_value: Any


def _extrapolates(fill_value: Any) -> bool:
    return isinstance(fill_value, str) and fill_value == "extrapolate"


@native
def table(
    x: Any,
    y: Any,
    kind: Any = "linear",
    axis: int = -1,
    copy: bool = True,
    bounds_error: Any = None,
    fill_value: Any = np.nan,
    assume_sorted: bool = False,
) -> Table:
    x, y = inexact_operand(x), inexact_operand(y)
    if x.ndim != 1 or not y.ndim or len(x) != y.shape[axis] or not len(x):
        raise ValueError(f"x of shape {x.shape} and y of shape {y.shape} must be equal in length along axis {axis}.")
    if not (isinstance(kind, int) or kind in _STEPS or kind in list(_DEGREES)[:-1]):
        raise NotImplementedError(f"{kind} is unsupported: Use fitpack routines for other types.")
    if bounds_error and _extrapolates(fill_value):
        raise ValueError("Cannot extrapolate and raise at the same time.")
    if assume_sorted:
        x, y = (x.copy(), y.copy()) if copy else (x, y)
    else:
        x, y = (
            picked(x, order := np.argsort(x, kind="stable")),
            np.moveaxis(picked(np.moveaxis(y, axis, 0), order), 0, axis),
        )
    spline = (
        None
        if kind in _STEPS
        else bsplines.through(x, np.moveaxis(y, axis, 0), _DEGREES.get(kind, kind), check_finite=False)
    )
    raises = not _extrapolates(fill_value) if bounds_error is None else bounds_error
    return Table(x, y, axis % y.ndim, kind, spline, raises, fill_value)


@native
def looked_up(table: Table, x: Any) -> Value:
    x, edges, values, kind = (
        inexact_operand(x),
        inexact_operand(table.x),
        np.moveaxis(table.y, table.axis, 0),
        table.kind,
    )
    below, above, last = x < edges[0], x > edges[-1], len(edges) - 1
    if table.bounds_error:
        require(~(below | above), "A value in x_new is outside the interpolation range.")
    if table.spline is not None:
        y = bsplines.evaluated(table.spline, x)
    elif kind == "linear":
        low, high = (index := interval_of(edges, x)), np.minimum(index + 1, last)
        left, width = picked(edges, low), picked(edges, high) - picked(edges, low)
        share = with_axes((x - left) / where(width == 0, 1, width), values.ndim - 1)
        start, end = picked(values, low), picked(values, high)
        # On a knot the neighbour takes no part, even if it is NaN.
        rise = where(np.isfinite(end - start) | ((share != 0) & (share != 1)), end - start, 0)
        y = where(share == 1, end, start) + where(share == 1, share - 1, share) * rise
    elif kind in ("previous", "next"):
        index = np.searchsorted(edges, x, "right") - 1 if kind == "previous" else np.searchsorted(edges, x)
        y = filled(below if kind == "previous" else above, np.nan, picked(values, np.clip(index, 0, last)))
    else:
        y = picked(values, np.searchsorted(edges[1:] / 2 + edges[:-1] / 2, x, "left" if kind == "nearest" else "right"))
    if not (table.bounds_error or _extrapolates(fill := table.fill_value)):
        pair = map(operand, fill if isinstance(fill, tuple) and len(fill) == 2 else (fill, fill))
        fills = [each.reshape(()) if np.size(each) == 1 and np.ndim(each) else each for each in pair]
        y = filled(below, fills[0], filled(above, fills[1], y)).astype(y.dtype)
    return with_points_at(table.axis, y, x)


class Grid(NamedTuple):
    """What `RegularGridInterpolator` holds. Each axis rises."""

    grid: tuple[Value, ...]
    values: Value
    method: str
    bounds_error: bool
    fill_value: Any


@native
def grid(
    points_: Sequence[Any], values: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan
) -> Grid:
    axes, values = [points(each) for each in points_], inexact_operand(values)
    if [each.shape for each in axes] != [(n,) for n in values.shape[: len(axes)]]:
        raise ValueError(f"axes of shapes {[each.shape for each in axes]} do not fit values of shape {values.shape}.")
    for at, edges in enumerate(axes):
        falls = np.all(edges[1:] < edges[:-1])
        require(
            falls | np.all(edges[1:] > edges[:-1]),
            f"The points in dimension {at} must be strictly ascending or descending",
        )
        axes[at], values = where(falls, edges[::-1], edges), where(falls, np.flip(values, at), values)
    return Grid(tuple(axes), values, method, bounds_error, fill_value)


def _coordinates(xi: Any, rank: int) -> list[Value]:
    if isinstance(xi, tuple) and len(xi) > 1:
        found = list(np.broadcast_arrays(*map(points, xi)))
    else:
        xi = points(xi[0] if isinstance(xi, tuple) else xi)
        found = list(np.moveaxis(xi.reshape(-1, rank) if xi.ndim < 2 else xi, -1, 0))
    if len(found) != rank:
        raise ValueError(f"The requested sample points xi have dimension {len(found)}, but the grid has {rank}.")
    return found


@native
def on_grid(table: Grid, xi: Any, method: str | None = None, *, nu: Any = None) -> Value:
    method, values, rank = method or table.method, table.values, len(table.grid)
    if method not in ("linear", "nearest", "slinear", "cubic", "quintic"):
        raise unsupported(f"scipy.interpolate.RegularGridInterpolator with the method {method!r}")
    if nu is not None and method not in _DEGREES:
        raise ValueError(
            f"Can only compute derivatives for the methods 'slinear', 'cubic' and 'quintic', not {method!r}."
        )
    coordinates, supports = _coordinates(xi, rank), []
    for axis, (edges, x) in enumerate(zip(map(points, table.grid), coordinates, strict=True)):
        if method in _DEGREES:
            spline = bsplines.through(edges, values, _DEGREES[method], axis=axis)
            values = np.moveaxis(spline.c, 0, axis)
            supports.append(bsplines.support(spline.t, spline.k, x, 0 if nu is None else int(nu[axis])))
            continue
        low, high = (index := interval_of(edges, x)), np.minimum(index + 1, len(edges) - 1)
        share = (x - picked(edges, low)) / (picked(edges, high) - picked(edges, low)) if len(edges) > 1 else 0 * x
        nearest = [where(share <= 0.5, low, high)], [np.ones(x.shape, np.finfo(values.dtype).dtype)]
        supports.append(([low, high], [1 - share, share]) if method == "linear" else nearest)
    y = tensor_sum(values, *zip(*supports, strict=True))
    is_nan = np.any(np.isnan(np.stack(coordinates)), 0)
    is_outside = np.any(
        np.stack([(x < edges[0]) | (x > edges[-1]) for edges, x in zip(table.grid, coordinates, strict=True)]), 0
    )
    if table.bounds_error:
        require(~(is_outside | is_nan), "One of the requested xi is out of bounds")
        return y
    return filled(is_nan, np.nan, y if table.fill_value is None else filled(is_outside, operand(table.fill_value), y))
