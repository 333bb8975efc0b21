"""The rows of `math` and the builtins, which would turn an array of bibun's into a Python number."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from bibun.dialect.table import Function, register, register_replacement, wrappers_in
from bibun.ops import special
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import require
from bibun.ops.modes import Setting, mode
from bibun.ops.operands import array_operand, operand, resolved
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.shaping import as_shape, cast

_FLOAT, _INT = np.dtype(float), np.dtype(int)
UFUNC_OF: dict[Function, np.ufunc] = {}
"""For a function of `math`, NumPy's that gives the same for a double."""
_raising: ContextVar[bool] = mode("raising", True)


is_raising = _raising.get
"""False within `nan_outside_domains`."""


def nan_outside_domains() -> Setting[Any]:
    """Let `math` give NaN for traced values too, for a solver that tries a step and rejects it if that happens."""
    return Setting(_raising, False)


def one_number(x: Any, callee: Function) -> Value:
    """An argument as `math` takes it: one double."""
    if not isinstance(x := resolved(x), Wrapper | list | tuple):
        return np.float64(math.ldexp(x, 0))  # Not `float`, which would parse a string.
    x = array_operand(x)
    if x.size != 1:
        name = callee.__name__ if callee is float else f"{callee.__module__}.{callee.__name__}"
        raise TypeError(f"{name} takes one number, but got an array of shape {x.shape}; use NumPy's function.")
    return cast(as_shape(x, ()), dtype=_FLOAT)


def is_python_eagerly(values: Iterable[Value]) -> bool:
    """Whether these are only traced, so that without the compiler `math` itself would run, and might raise.

    Under differentiation and batching, a value outside the domain gives NaN, as in NumPy.
    """
    return _raising.get() and all(each.level < 0 for each in wrappers_in(values))


def _declare(callee: Function, function: Function, infinity: type[Exception] | None = None) -> None:
    """`infinity` is what `callee` raises in place of an infinite result, if it can fail at all."""

    def on_numbers(*args: Any) -> Value:
        if len(args) != getattr(function, "nin", len(args)):  # A ufunc would take a further one for its output.
            raise TypeError(f"math.{callee.__name__} cannot take {len(args)} arguments.")
        numbers = [one_number(x, callee) for x in args]
        result = function(*numbers)
        if infinity is not None and is_python_eagerly(numbers):
            given_nan = functools.reduce(operator.or_, map(np.isnan, numbers))
            given_finite = functools.reduce(operator.and_, map(np.isfinite, numbers))
            require(given_nan | ~np.isnan(result), "math domain error")
            problem = "math domain error" if infinity is ValueError else "math range error"
            require(~(given_finite & np.isinf(result)), problem, infinity)
        return result

    register(callee, on_numbers, gives_number=True)
    if type(function) is np.ufunc:
        UFUNC_OF[callee] = function


def _log(x: Value, base: Value = None) -> Value:
    return np.log(x) if base is None else np.log(x) / np.log(base)


def _hypot(*sides: Value) -> Value:
    return functools.reduce(np.hypot, sides) if len(sides) > 1 else np.abs(sides[0])


def _pow(x: Value, y: Value) -> Value:
    if is_python_eagerly([x, y]):
        require(~((x == 0) & (y < 0) & np.isfinite(y)), "math domain error")
    return np.power(x, y)


def _with_poles(function: Function) -> Function:
    def checked(x: Value) -> Value:
        if is_python_eagerly([x]):
            require(~((x <= 0) & (x == np.floor(x)) & np.isfinite(x)), "math domain error")
        return function(x)

    return checked


def _rounding(callee: Function, ufunc: np.ufunc) -> Function:
    def rounded(x: Any) -> Value:
        if isinstance(x, Wrapper) and x.dtype.kind not in "fc" and not x.shape:
            return cast(x, dtype=_INT)
        x = stop_gradient(one_number(x, callee))
        require(~np.isnan(x), "cannot convert float NaN to integer")
        require(np.abs(x) < 2.0**63, f"the result of math.{callee.__name__} does not fit 64 bits", OverflowError)
        return cast(ufunc(x), dtype=_INT)

    return rounded


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Value:
    a, b = (stop_gradient(one_number(x, math.isclose)) for x in (a, b))
    with np.errstate(invalid="ignore"):
        near = np.abs(a - b) <= np.maximum(rel_tol * np.maximum(np.abs(a), np.abs(b)), abs_tol)
    return (a == b) | (near & np.isfinite(a) & np.isfinite(b))


def _vector(items: Any, callee: Function) -> Value:
    if isinstance(items, Wrapper) and len(items.shape) == 1:
        return cast(items, dtype=_FLOAT)
    return np.stack([one_number(x, callee) for x in items])


def _fsum(items: Any) -> Value:
    """A pairwise sum that adds back each rounding error (Knuth's TwoSum), so it is as if in twice the precision."""
    terms, lost = _vector(items, math.fsum), 0.0
    with np.errstate(invalid="ignore"):
        while (half := len(terms) // 2) > 0:
            sums = terms[:half] + terms[half : 2 * half]
            a, b, rounded = map(stop_gradient, (terms[:half], terms[half : 2 * half], sums))
            lost += np.sum((a - (rounded - (rounded - a))) + (b - (rounded - a)))
            terms = np.concatenate([sums, terms[2 * half :]])
    return np.sum(terms) + np.where(np.isfinite(lost), lost, 0.0)


def _dist(p: Any, q: Any) -> Value:
    if len(p) != len(q):
        raise ValueError("both points must have the same number of dimensions")
    return _hypot(*(_vector(p, math.dist) - _vector(q, math.dist)))


def _on_iterable(callee: Function, function: Function) -> Function:
    """An iterator shows what it holds only once, so it is listed first."""

    def replaced(items: Any) -> Any:
        items = resolved(items) if isinstance(items, Wrapper | np.ndarray) else list(items)
        return function(items) if wrappers_in([items]) else callee(items)

    return replaced


def _float(*args: Any) -> Any:
    """A user's own Variable gives its value, or its error. What stands for plain data stays what it is."""
    if len(args) == 1 and isinstance(x := resolved(args[0]), Wrapper) and x.level != 0:
        return one_number(x, float)
    return float(*args)


def _extremum(callee: Function, beats: Callable[[Any, Any], Any]) -> Function:
    """Python's own choice, the first among equals, where comparisons are known; otherwise a selection."""

    def replaced(*args: Any, **kwargs: Any) -> Any:
        if not args or kwargs.get("key") is not None or (len(args) == 1 and isinstance(resolved(args[0]), np.ndarray)):
            return callee(*args, **kwargs)
        items = list(args[0]) if len(args) == 1 else args
        if not any(isinstance(x, Wrapper) for x in items):
            return callee(items, **kwargs) if len(args) == 1 else callee(*args, **kwargs)
        best = items[0]
        for x in items[1:]:
            better = beats(x, best)
            if isinstance(better, Wrapper) and not better.shape:
                best = where(better, operand(x), operand(best))
            elif better:
                best = x
        return best

    return replaced


_name: str
for _name in ("atan", "atan2", "tanh", "asinh", "cbrt", "fabs", "copysign", "degrees", "radians", "modf", "frexp"):
    _declare(getattr(math, _name), getattr(np, _name))
for _name in ("isnan", "isinf", "isfinite"):
    _declare(getattr(math, _name), getattr(np, _name))
for _name in ("sqrt", "log1p", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "acosh", "atanh", "fmod"):
    _declare(getattr(math, _name), getattr(np, _name), ValueError)
for _name in ("exp", "exp2", "expm1", "sinh", "cosh"):
    _declare(getattr(math, _name), getattr(np, _name), OverflowError)
_declare(math.log, _log, ValueError)
UFUNC_OF[math.log] = np.log  # With no base.
_declare(math.pow, _pow, OverflowError)
_declare(math.hypot, _hypot)
_declare(math.erf, special.erf)
_declare(math.erfc, special.erfc)
_declare(math.gamma, _with_poles(special.gamma), OverflowError)
_declare(math.lgamma, _with_poles(special.gammaln), OverflowError)
for _name in ("floor", "ceil", "trunc"):
    register(getattr(math, _name), _rounding(getattr(math, _name), getattr(np, _name)), gives_number=True)
register(math.ldexp, lambda x, i: np.ldexp(one_number(x, math.ldexp), i), gives_number=True)
register(math.isclose, _isclose, gives_number=True)
register(math.dist, _dist, gives_number=True)
register_replacement(math.fsum, _on_iterable(math.fsum, _fsum), gives_number=True)
register_replacement(float, _float, gives_number=True)
register_replacement(min, _extremum(min, operator.lt))
register_replacement(max, _extremum(max, operator.gt))
