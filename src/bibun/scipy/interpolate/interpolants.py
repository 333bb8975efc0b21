"""The objects that stand for SciPy's interpolants, and the calls of SciPy's own. `compile` interprets this file."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.interpolate

from bibun.dialect.table import StandIn, wrappers_in
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.ops.registry import unsupported
from bibun.scipy.interpolate import bsplines, pieces, tables
from bibun.scipy.rows import is_ours, refuse_options, stands_for


class Interpolant(StandIn):
    """It holds what SciPy's does, under the same names, but those may be bibun's arrays."""

    def __init__(self, data: Any, kind: Any) -> None:
        self._data, self._kind = data, kind

    def library_class(self) -> type:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._data if name in self._data._fields else self._scipys(), name)

    def restored(self) -> Any:
        return self if wrappers_in(self._data) else self._scipys()

    def _scipys(self) -> Any:
        """SciPy's own, which does the rest where no derivative would be lost. `type.__call__` passes its row by."""
        raise NotImplementedError


class Piecewise(Interpolant):
    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Value:
        return pieces.evaluated(self._data, x, nu, extrapolate)

    def derivative(self, nu: int = 1) -> "Piecewise":
        return Piecewise(pieces.derivative(self._data, nu), self._kind)

    def antiderivative(self, nu: int = 1) -> "Piecewise":
        return Piecewise(pieces.antiderivative(self._data, nu), self._kind)

    def integrate(self, a: Any, b: Any, extrapolate: Any = None) -> Value:
        return pieces.integral(self._data, a, b, extrapolate)

    def _scipys(self) -> Any:
        return self._kind.construct_fast(*map(np.asarray, self._data[:2]), *self._data[2:])


class Spline(Interpolant):
    def __call__(self, x: Any, nu: int = 0, extrapolate: Any = None) -> Value:
        return bsplines.evaluated(self._data, x, nu, extrapolate)

    def derivative(self, nu: int = 1) -> "Spline":
        return Spline(bsplines.derivative(self._data, nu), self._kind)

    def _scipys(self) -> Any:
        return self._kind.construct_fast(*map(np.asarray, self._data[:2]), *self._data[2:])


class Table(Interpolant):
    def __call__(self, x: Any) -> Value:
        return tables.looked_up(self._data, x)

    def _scipys(self) -> Any:
        x, y, axis, kind, _, raises, fill = self._data
        return type.__call__(self._kind, np.asarray(x), np.asarray(y), kind, axis, True, raises, fill)


class Grid(Interpolant):
    def __call__(self, xi: Any, method: str | None = None, *, nu: Any = None) -> Value:
        return tables.on_grid(self._data, xi, method, nu=nu)

    def _scipys(self) -> Any:
        grid, values = tuple(map(np.asarray, self._data.grid)), np.asarray(self._data.values)
        return type.__call__(self._kind, grid, values, *self._data[2:])


MAKERS: dict[str, Callable[..., Any]] = {}
"""By SciPy's names. Called directly, they give the objects here even for plain data, which can then meet Variables."""


def _makes(name: str, stand_in: type[Interpolant], build: Callable[..., Any]) -> None:
    kind = scipy.interpolate.BSpline if stand_in is Spline else getattr(scipy.interpolate, name)

    def make(*args: Any, **kwargs: Any) -> Any:
        return stand_in(build(*args, **kwargs), kind)

    def implementation(*args: Any, **kwargs: Any) -> Any:
        return make(*args, **kwargs) if is_ours(args, list(kwargs.values())) else NotImplemented

    MAKERS[name] = make
    stands_for(getattr(scipy.interpolate, name), followed=True)(implementation)


def _grid(
    points: Any, values: Any, *args: Any, solver: Any = None, solver_args: Any = None, **kwargs: Any
) -> tables.Grid:
    refuse_options("interpolate.RegularGridInterpolator", solver=solver is not None, solver_args=bool(solver_args))
    return tables.grid(points, values, *args, **kwargs)


_makes("PPoly", Piecewise, pieces.given)
_makes("CubicSpline", Piecewise, pieces.cubic)
_makes("CubicHermiteSpline", Piecewise, pieces.hermite)
_makes("PchipInterpolator", Piecewise, pieces.monotone)
_makes("BSpline", Spline, bsplines.given)
_makes("make_interp_spline", Spline, bsplines.through)
_makes("interp1d", Table, tables.table)
_makes("RegularGridInterpolator", Grid, _grid)


def _piecewise_of(own: Any) -> Piecewise:
    if not isinstance(own, scipy.interpolate.PPoly):
        raise unsupported(f"scipy.interpolate.{type(own).__name__}")
    return Piecewise(pieces.Pieces(*_fields(own, "c", "x", "extrapolate", "axis")), type(own))


def _spline_of(own: Any) -> Spline:
    return Spline(bsplines.Spline(*_fields(own, "t", "c", "k", "extrapolate", "axis")), type(own))


def _table_of(own: Any) -> Table:
    if not isinstance(own, scipy.interpolate.interp1d):
        raise unsupported(f"scipy.interpolate.{type(own).__name__}")
    spline = None
    if own._kind == "spline":  # Its coefficients have the values' other axes flattened.
        spline = _spline_of(own._spline)._data
        spline = spline._replace(c=spline.c.reshape(len(spline.c), *np.moveaxis(own.y, own.axis, 0).shape[1:]))
    return Table(
        tables.Table(own.x, own.y, own.axis, own._kind, spline, own.bounds_error, own._fill_value_orig), type(own)
    )


def _grid_of(own: Any) -> Grid:
    return Grid(tables.Grid(*_fields(own, "grid", "values", "method", "bounds_error", "fill_value")), type(own))


def _fields(own: Any, *names: str) -> list[Any]:
    """Read past SciPy's properties, at which `compile` would have to cut.

    Its version 1.17 holds the values under private names, and later ones in an inner object.
    """
    holder = getattr(own, "_delegate_to", own)
    return [getattr(holder, f"_{name}" if hasattr(holder, f"_{name}") else name) for name in names]


def _called(adopt: Callable[[Any], Interpolant], method: str, own: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(adopt(own), method)(*args, **kwargs) if is_ours(args, list(kwargs.values())) else NotImplemented


for _kind, _method, _adopt in (
    (scipy.interpolate.PPoly, "__call__", _piecewise_of),
    (scipy.interpolate.PPoly, "integrate", _piecewise_of),
    (scipy.interpolate.BSpline, "__call__", _spline_of),
    (scipy.interpolate.interp1d, "__call__", _table_of),
    (scipy.interpolate.RegularGridInterpolator, "__call__", _grid_of),
):
    stands_for(getattr(_kind, _method), followed=True)(functools.partial(_called, _adopt, _method))


@stands_for(scipy.interpolate.interpn)
def interpn(
    points: Any, values: Any, xi: Any, method: str = "linear", bounds_error: bool = True, fill_value: Any = np.nan
) -> Value:
    return tables.on_grid(tables.grid(points, values, method, bounds_error, fill_value), xi)


@stands_for(scipy.interpolate.splev)
def splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Value:
    refuse_options("interpolate.splev", tck=not isinstance(tck, tuple | list) or np.ndim(tck[1][0]) > 0)
    spline, x = bsplines.given(*tck), pieces.points(x)
    if ext not in range(4) or not 0 <= der <= spline.k:
        raise ValueError(f"ext must be 0, 1, 2 or 3, and der between 0 and the degree, but they are {ext} and {der}.")
    low, high = spline.t[spline.k], spline.t[-spline.k - 1]
    if ext == 2:
        require((x >= low) & (x <= high), "Found x value not in the domain")
    refuse_options("interpolate.splev", der=ext == 3 and der > 0)
    y = bsplines.evaluated(spline, where(x < low, low, where(x > high, high, x)) if ext == 3 else x, der)
    return where((x < low) | (x > high), 0, y) if ext == 1 else y


@stands_for(scipy.interpolate.UnivariateSpline.__call__, followed=True)
def _call_smoothing_spline(own: Any, x: Any, nu: int = 0, ext: Any = None) -> Any:
    if not is_ours(x):
        return NotImplemented
    ext = own.ext if ext is None else {"extrapolate": 0, "zeros": 1, "raise": 2, "const": 3}.get(ext, ext)
    return splev(x, own._eval_args, nu, ext)
