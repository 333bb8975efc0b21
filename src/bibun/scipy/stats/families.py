"""What a family of distributions declares, and what all have in common: location, scale, support and bad parameters."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.origins import native
from bibun.ops.elementwise import where
from bibun.ops.operands import without_derivatives
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.sizes import broadcast_shapes
from bibun.scipy.rows import real_operand

Formula = Callable[..., Value]


class Family(NamedTuple):
    """Each formula takes a standardised point, if it has one, and then the shapes. It need hold only in the support."""

    shapes: tuple[str, ...]
    formulas: Mapping[str, Formula]
    is_valid: Formula
    support: Callable[..., tuple[Any, Any]]
    is_open: bool
    """The density is zero at the ends of the support."""
    is_discrete: bool


FAMILIES: dict[str, Family] = {}
"""By their names in `scipy.stats`."""

_OUTSIDE = {"cdf": (0.0, 1.0), "sf": (1.0, 0.0), "logcdf": (-np.inf, 0.0), "logsf": (0.0, -np.inf)}
"""The values below and above the support."""
_DENSITIES = {"pdf": 0.0, "pmf": 0.0, "logpdf": -np.inf, "logpmf": -np.inf}
AT_POINTS = (*_DENSITIES, *_OUTSIDE, "ppf", "isf")
SUMMARIES = ("mean", "var", "std", "entropy")


def declare(
    name: str,
    shapes: str = "",
    support: Any = (-np.inf, np.inf),
    *,
    is_valid: Formula | None = None,
    is_open: bool = False,
    **formulas: Formula,
) -> None:
    """Shapes must be positive, unless `is_valid` says otherwise. The methods that follow from those given are added."""
    is_discrete = "logpmf" in formulas
    density = "pmf" if is_discrete else "pdf"
    derived = {
        density: lambda *values: np.exp(formulas[f"log{density}"](*values)),
        "logcdf": lambda *values: _log_probability(formulas["cdf"](*values), formulas["sf"](*values)),
        "logsf": lambda *values: _log_probability(formulas["sf"](*values), formulas["cdf"](*values)),
    }
    if "var" in formulas:
        derived["std"] = lambda *values: np.sqrt(formulas["var"](*values))
    FAMILIES[name] = Family(
        tuple(shapes.split()),
        derived | formulas,
        is_valid or (lambda *values: functools.reduce(np.logical_and, [x > 0 for x in values], np.True_)),
        support if callable(support) else lambda *values: support,
        is_open,
        is_discrete,
    )


def _log_probability(p: Value, complement: Value) -> Value:
    return where(p > 0.5, np.log1p(-complement), np.log(p))


@native
def bound(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The shapes, the location and the scale."""
    family = FAMILIES[name]
    names = (*family.shapes, "loc", *["scale"] * (not family.is_discrete))
    given = {"loc": 0.0, "scale": 1.0} | dict(zip(names, args, strict=False)) | dict(kwargs)
    if len(args) > len(names) or kwargs.keys() - set(names[len(args) :]) or set(names) - given.keys():
        raise TypeError(
            f"scipy.stats.{name} has the parameters {', '.join(names)}, but got {len(args)} by position and "
            f"{', '.join(kwargs) or 'none'} by name."
        )
    return [given[each] for each in (*family.shapes, "loc", "scale")]


@np.errstate(all="ignore")
def evaluate(name: str, method: str, points: Sequence[Any], parameters: Sequence[Any]) -> Value:
    """A method's value at its one point, or with none. Like SciPy's, it is in double precision."""
    family = FAMILIES[name]
    values = [as_dtype(real_operand(x, f"stats.{name}"), np.dtype(float)) for x in (*points, *parameters)]
    *shapes, loc, scale = values[len(points) :]
    formula, is_valid = family.formulas[method], family.is_valid(*shapes) & (scale > 0)
    if method in SUMMARIES:
        result = _rescaled(method, formula(*shapes), loc, scale)
    elif method in ("ppf", "isf"):
        p, ends = values[0], family.support(*shapes)
        at_zero, at_one = ends if method == "ppf" else ends[::-1]
        result = where(p == 0, at_zero, where(p == 1, at_one, where((p > 0) & (p < 1), formula(p, *shapes), np.nan)))
        result = result * scale + loc
    else:
        x = values[0] if _is(loc, 0) else values[0] - loc
        x = without_derivatives(x) if family.is_discrete else x if _is(scale, 1) else x / scale
        result = (
            _density(family, method, x, shapes, scale) if method in _DENSITIES else _tail(family, method, x, shapes)
        )
    return spread_to(_unless(~is_valid, np.nan, result), broadcast_shapes(*(x.shape for x in values)))[()]


def _is(x: Value, number: float) -> bool:
    return not isinstance(x, Wrapper) and not x.shape and x == number


def _unless(condition: Value, value: float, otherwise: Value) -> Value:
    """A selection that is left out where it is known to select nothing, as for most constants."""
    is_needless = not isinstance(condition, Wrapper) and not np.any(condition)
    return otherwise if is_needless else where(condition, value, otherwise)


def _rescaled(method: str, standard: Value, loc: Value, scale: Value) -> Value:
    if method == "entropy":
        return standard + np.log(scale)
    return standard * scale + loc if method == "mean" else standard * (scale * scale if method == "var" else scale)


def _density(family: Family, method: str, x: Value, shapes: Sequence[Value], scale: Value) -> Value:
    result = family.formulas[method](x, *shapes)
    if not _is(scale, 1):
        result = result - np.log(scale) if method == "logpdf" else result / scale
    low, high = family.support(*shapes)
    tests = [x <= low, x >= high] if family.is_open else [x < low, x > high]
    # No point lies beyond an infinite end.
    tests = [test for test, end in zip(tests, (low, high), strict=True) if family.is_open or not _is_infinite(end)]
    if family.is_discrete:
        tests.append(np.floor(x) < x)
    return _unless(functools.reduce(np.logical_or, tests, np.False_), _DENSITIES[method], result)


def _is_infinite(end: Any) -> bool:
    return isinstance(end, float) and np.isinf(end)


def _tail(family: Family, method: str, x: Value, shapes: Sequence[Value]) -> Value:
    (low, high), (below, above) = family.support(*shapes), _OUTSIDE[method]
    result = family.formulas[method](np.floor(x) if family.is_discrete else x, *shapes)
    return _unless(x >= high, above, _unless(x < low if family.is_discrete else x <= low, below, result))
