"""The rows of `complex` and `cmath`."""

import cmath
from typing import Any

import numpy as np

from bibun.dialect.scalars import is_python_eagerly, one_number
from bibun.dialect.table import Function, register, register_replacement, wrappers_in
from bibun.ops.complex_parts import join
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, resolved
from bibun.ops.primitive import Value, Wrapper, is_complex
from bibun.ops.shaping import as_shape, cast


def _number(x: Any, callee: Function) -> Value:
    if not isinstance(x := resolved(x), Wrapper):
        cmath.isnan(x)  # `complex` would parse a string.
        return np.complex128(x)
    if (x := array_operand(x)).size != 1:
        raise TypeError(f"{callee.__name__} takes one number, but got an array of shape {x.shape}; use NumPy.")
    return cast(as_shape(x, ()), dtype=np.dtype(complex))


def _complex(*args: Any, **kwargs: Any) -> Any:
    """As with `float`, a user's own Variable gives its value, or its error."""
    if all(x.level == 0 for x in wrappers_in([*args, *kwargs.values()])):
        return complex(*args, **kwargs)
    return _from_parts(*args, **kwargs)


def _from_parts(real: Any = 0.0, imag: Any = None) -> Value:
    first = _number(real, complex)
    if imag is None:
        return first
    second = _number(imag, complex)
    x = first.real - second.imag if is_complex(array_operand(imag)) else first.real
    return join(x, second.real + first.imag if is_complex(array_operand(real)) else second.real)


def _declare(callee: Function, function: Function, infinity: type[Exception] | None = None) -> None:
    """`infinity` is what `callee` raises in place of an infinite result, if it can fail at all."""

    def on_numbers(*args: Any) -> Value:
        if len(args) != getattr(function, "nin", len(args)):  # A ufunc would take a further one for its output.
            raise TypeError(f"cmath.{callee.__name__} cannot take {len(args)} arguments.")
        numbers = [_number(x, callee) for x in args]
        result = function(*numbers)
        if infinity is not None and is_python_eagerly(numbers):
            problem = "math domain error" if infinity is ValueError else "math range error"
            require(np.isfinite(result) | ~np.isfinite(sum(numbers[1:], numbers[0])), problem, infinity)
        return result

    register(callee, on_numbers, gives_number=True)


def _log(z: Value, base: Value = None) -> Value:
    return np.log(z) if base is None else np.log(z) / np.log(base)


def _rect(r: Any, phi: Any) -> Value:
    r, phi = one_number(r, cmath.rect), one_number(phi, cmath.rect)
    return join(r * np.cos(phi), r * np.sin(phi))


def _isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Value:
    a, b = (stop_gradient(_number(x, cmath.isclose)) for x in (a, b))
    with np.errstate(invalid="ignore"):
        near = np.abs(a - b) <= np.maximum(rel_tol * np.maximum(np.abs(a), np.abs(b)), abs_tol)
    return (a == b) | (near & np.isfinite(a) & np.isfinite(b))


for _name in ("sqrt", "tan", "tanh", "asin", "acos", "asinh", "acosh", "isnan", "isinf", "isfinite"):
    _declare(getattr(cmath, _name), getattr(np, _name))
for _name in ("exp", "sin", "cos", "sinh", "cosh"):
    _declare(getattr(cmath, _name), getattr(np, _name), OverflowError)
for _name in ("log10", "atan", "atanh"):
    _declare(getattr(cmath, _name), getattr(np, _name), ValueError)
_declare(cmath.log, _log, ValueError)
_declare(cmath.phase, lambda z: np.angle(z))
_declare(cmath.polar, lambda z: (np.abs(z), np.angle(z)))
register(cmath.rect, _rect, gives_number=True)
register(cmath.isclose, _isclose, gives_number=True)
register_replacement(complex, _complex, gives_number=True)
