"""Functions that work element by element but are not ufuncs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops import complex_parts, elementwise
from bibun.ops.gathering import check_index
from bibun.ops.layouts import by_rows, laid_out_by
from bibun.ops.operands import array_operand, contents, inexact_operand, operand, ufunc_operand, without_derivatives
from bibun.ops.primitive import Value, is_complex, type_of
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import common_dtype
from bibun.ops.views import as_array, copy, view


@implements(np.where)
def where(condition: Any, *choices: Any) -> Value:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise ValueError("np.where takes a condition alone, or with both x and y.")
    return as_array(elementwise.where(operand(condition), operand(choices[0]), operand(choices[1])))


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Value:
    """A value that lies on a bound keeps its whole gradient, so a parameter that starts there can move."""
    result = a = array_operand(ufunc_operand(a))
    low, high = a_min if min is None else min, a_max if max is None else max
    if a.dtype.kind in "iu":  # A Python integer that the dtype cannot reach is no bound.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    for bound, beyond in ((low, elementwise.less), (high, elementwise.greater)):
        if bound is not None:
            bound = ufunc_operand(bound)
            replaced = beyond(result, bound)
            missing = bound != bound
            result = elementwise.where(replaced if missing is False else replaced | missing, bound, result)
    return copy(a) if result is a else result


@implements(np.select)
def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Value:
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(f"np.select needs a choice for each condition, but got {len(choicelist)} for {len(condlist)}.")
    choices = [operand(choice) for choice in (*choicelist, default)]
    result = as_dtype(choices.pop(), common_dtype(*map(type_of, choices), type_of(operand(default))))
    for condition, choice in reversed(list(zip(map(array_operand, condlist), choices, strict=True))):
        if condition.dtype.kind != "b":
            raise TypeError(f"np.select's conditions must be boolean, but one is {condition.dtype}.")
        result = elementwise.where(condition, choice, result)
    return as_array(laid_out_by(result, by_rows))


@implements(np.piecewise)
def piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **kwargs: Any) -> Value:
    x = array_operand(x)
    masks = list(as_dtype(array_operand(condlist), np.dtype(bool)).reshape(-1, *x.shape))
    if len(funclist) == len(masks) + 1:
        masks.append(~np.any(np.stack(masks), 0))
    if len(funclist) != len(masks):
        raise ValueError(f"np.piecewise got {len(funclist)} functions for {len(masks)} conditions.")
    result = np.zeros_like(x)
    for mask, piece in zip(masks, funclist, strict=True):
        if not callable(piece):
            result[mask] = piece
        elif (chosen := x[mask]).size:
            result[mask] = piece(chosen, *args, **kwargs)
    return result


@implements(np.choose)
def choose(a: Any, choices: Sequence[Any]) -> Value:
    index = without_derivatives(a)
    if index.dtype.kind == "f":
        raise TypeError(f"np.choose takes integers, but got {index.dtype}.")
    message = "there is no choice {index} among {size}."
    index = check_index(index, size=len(choices), wrap=False, message=message, error=ValueError)
    return select([index == each for each in range(len(choices))], list(choices), False)[()]


@implements(np.nan_to_num)
def nan_to_num(x: Value, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    result = x
    if is_complex(x):
        result = complex_parts.join(*(nan_to_num(part, True, nan, posinf, neginf) for part in (x.real, x.imag)))
    elif x.dtype.kind == "f":
        limits = np.finfo(x.dtype)
        high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        for found, stand_in in ((x != x, nan), (x == np.inf, high), (x == -np.inf, low)):
            result = elementwise.where(found, as_dtype(operand(stand_in), x.dtype), result)
    if copy or x.is_scalar:
        return result.copy() if result is x else result
    x[...] = result
    return x


@implements(np.sinc)
def sinc(x: Value) -> Value:
    angle = inexact_operand(x) * math.pi
    # Near 0 the quotient's derivatives cancel, while those of the series do not.
    near = np.abs(angle) < 0.5
    square, far = np.square(elementwise.where(near, angle, 0)), elementwise.where(near, 1, angle)
    series: Value = 1
    for n in range(16, 0, -2):
        series = 1 - series * square * (1 / (n * (n + 1)))
    return elementwise.where(near, series, np.sin(far) / far)


@implements(np.round, np.around)
def round_(a: Value, decimals: int = 0) -> Value:
    if a.dtype.kind not in "fc" and decimals >= 0:
        return copy(a)
    scale = 10.0 ** abs(decimals)
    return as_dtype(np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale, a.dtype)


@implements(np.fix)
def fix(x: Value) -> Value:
    return np.trunc(x)


def _component(part: complex_parts.Component, z: Value) -> Value:
    """A view, unless it is a scalar's."""
    return elementwise.positive(part(z)) if z.is_scalar else view(part, z)


@implements(np.real)
def real(val: Value) -> Value:
    return _component(complex_parts.real, val) if is_complex(val) else val


@implements(np.imag)
def imag(val: Value) -> Value:
    return _component(complex_parts.imag, val) if is_complex(val) else np.zeros_like(val)


@implements(np.angle)
def angle(z: Value, deg: bool = False) -> Value:
    """Its gradient at zero is zero, as that of `abs` is."""
    x, y = (complex_parts.real(z), complex_parts.imag(z)) if is_complex(z) else (z, 0)
    radians = np.arctan2(y, elementwise.where(z == 0, np.copysign(np.ones((), x.dtype), x), x))
    radians = elementwise.where(z == 0, without_derivatives(radians), radians)[()]
    return radians * (180 / math.pi) if deg else radians


@implements(np.real_if_close)
def real_if_close(a: Value, tol: float = 100) -> Value:
    if not is_complex(a):
        return a
    is_close = np.all(np.abs(imag(a)) < (tol * np.finfo(a.dtype).eps if tol > 1 else tol))
    remedy = "Take the .real, or keep the array complex."
    return real(a) if contents(is_close, "np.real_if_close", remedy, "dtype") else a


@implements(np.isposinf)
def isposinf(x: Value) -> Value:
    return x == np.inf


@implements(np.isneginf)
def isneginf(x: Value) -> Value:
    return x == -np.inf


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False) -> Value:
    a, b = (x if type_of(x).weak else without_derivatives(x) for x in (operand(a), operand(b)))
    with np.errstate(invalid="ignore"):
        b = b * 1.0
        close = ((abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close
