"""Elementwise functions of complex numbers in terms of their parts.

They keep NumPy's branch cuts, where the sign of a zero chooses the side, and none overflows unless its result does.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bibun.ops import elementwise
from bibun.ops.elementwise import where
from bibun.ops.primitive import Value


class Pair(NamedTuple):
    x: Value
    y: Value


def select(condition: Value, a: Pair, b: Pair) -> Pair:
    return Pair(where(condition, a.x, b.x), where(condition, a.y, b.y))


def multiply(a: Pair, b: Pair) -> Pair:
    """A real factor's zero takes part too: it decides the sign of a zero in the product, and so a later branch."""
    return Pair(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x)


def divide(a: Pair, b: Pair) -> Pair:
    """Smith's way, as in NumPy."""
    is_flat, is_zero = abs(b.x) >= abs(b.y), (b.x == 0) & (b.y == 0)
    large, small = where(is_flat, b.x, b.y), where(is_flat, b.y, b.x)
    ratio = where(is_zero, 0, small / large)
    scale = 1 / where(is_zero, 0, large + small * ratio)
    x, y = where(is_zero, 0, a.x * ratio), where(is_zero, 0, a.y * ratio)
    return Pair(where(is_flat, a.x + y, x + a.y) * scale, where(is_flat, a.y - x, y - a.x) * scale)


def reciprocal(z: Pair) -> Pair:
    is_flat = abs(z.y) <= abs(z.x)
    large, small = where(is_flat, z.x, z.y), where(is_flat, z.y, z.x)
    ratio = small / large
    scale = large + small * ratio
    return Pair(where(is_flat, 1, ratio) / scale, where(is_flat, -ratio, -1) / scale)


def _in_range(z: Pair) -> tuple[Value, Callable[[Callable[[float], float]], Value]]:
    """The size of `z` over an even power of two that keeps its square in range; and any function of that power."""
    size, limit = abs(z.x) + abs(z.y), np.finfo(z.x.dtype).maxexp
    large, unit = 2.0 ** (limit // 2 - 4), 2.0 ** (limit * 3 // 4)

    def of_unit(function: Callable[[float], float]) -> Value:
        high, usual, low = (z.x.dtype.type(function(each)) for each in (unit, 1.0, 1 / unit))
        return where(size > large, high, where(size < 1 / large, low, usual))

    x, y = (part * of_unit(lambda each: 1 / each) for part in z)
    return where(np.isinf(x) | np.isinf(y), np.inf, np.sqrt(x * x + y * y)), of_unit


def absolute(z: Pair) -> Value:
    size, of_unit = _in_range(z)
    return size * of_unit(float)


def sign(z: Pair) -> Pair:
    size = absolute(z)
    x, y = (where(np.isinf(part), np.sign(part), part / where(size == 0, 1, size)) for part in z)
    return select(np.isinf(z.x) & np.isinf(z.y), Pair(np.nan, np.nan), Pair(x, y))


def sqrt(z: Pair) -> Pair:
    size, of_unit = _in_range(z)
    large = np.sqrt((abs(z.x) * of_unit(lambda each: 1 / each) + size) * 0.5) * of_unit(math.sqrt)
    small = abs(z.y) / where(large == 0, 1, large + large)
    large, small = where(np.isinf(z.y), np.inf, large), where(np.isinf(z.y), np.inf, small)
    return Pair(where(z.x < 0, small, large), np.copysign(where(z.x < 0, large, small), z.y))


def log(z: Pair) -> Pair:
    size, of_unit = _in_range(z)
    large, small = np.maximum(abs(z.x), abs(z.y)), np.minimum(abs(z.x), abs(z.y))
    is_near_one = (large > 0.5) & (large < 2)  # There the logarithm of a rounded size would lose its digits.
    near = 0.5 * np.log1p((large - 1) * (large + 1) + small * small)
    return Pair(where(is_near_one, near, np.log(size) + of_unit(math.log)), np.arctan2(z.y, z.x))


def _exponential(x: Value) -> tuple[Value, Value]:
    """Two factors of `exp(x)`. The second is 1, unless the whole would overflow before a small sine meets it."""
    is_large = x > math.log(np.finfo(x.dtype).max) - 1
    first = np.exp(where(is_large, x * 0.5, x))
    return first, where(is_large, first, 1)


def _times(size: Value, wave: Value, more: Value = 1) -> Value:
    """An exact zero wins over an infinity or NaN, as it does on the axes."""
    return where(
        wave == 0, wave * np.copysign(1, size), where(size == 0, size * np.copysign(1, wave), size * wave * more)
    )


def exp(z: Pair) -> Pair:
    size, more = _exponential(z.x)
    return Pair(_times(size, np.cos(z.y), more), _times(size, np.sin(z.y), more))


def expm1(z: Pair) -> Pair:
    return Pair(np.expm1(z.x) * np.cos(z.y) - 2 * np.square(np.sin(z.y / 2)), np.exp(z.x) * np.sin(z.y))


def _hyperbolic(x: Value) -> tuple[Value, Value, Value]:
    """`sinh` and `cosh`, and a further factor of both."""
    is_large = abs(x) > math.log(np.finfo(x.dtype).max) - 1
    grown = np.expm1(where(is_large, abs(x) * 0.5, abs(x)))
    inverse = 1 / (grown + 1)
    sinh = np.copysign(0.5 * where(is_large, grown, grown + grown * inverse), x)
    return sinh, 0.5 * (grown + 1 + inverse), where(is_large, grown, 1)


def sinh(z: Pair) -> Pair:
    odd, even, more = _hyperbolic(z.x)
    return Pair(_times(odd, np.cos(z.y), more), _times(even, np.sin(z.y), more))


def cosh(z: Pair) -> Pair:
    odd, even, more = _hyperbolic(z.x)
    return Pair(_times(even, np.cos(z.y), more), _times(odd, np.sin(z.y), more))


def tanh(z: Pair) -> Pair:
    (odd, even, _), sine, cosine = _hyperbolic(z.x), np.sin(z.y), np.cos(z.y)
    scale, is_far = odd * odd + cosine * cosine, abs(z.x) > 20
    x = where(is_far, np.copysign(1, z.x), where(z.x == 0, z.x, odd * even / scale))
    return Pair(x, _times(where(is_far, 4 * np.exp(-2 * abs(z.x)), 1 / scale), sine * cosine))


def _turned(function: Callable[[Pair], Pair]) -> Callable[[Pair], Pair]:
    """`-1j * function(1j * z)`."""

    def turned(z: Pair) -> Pair:
        x, y = function(Pair(-z.y, z.x))
        return Pair(y, -x)

    return turned


def _bounded(z: Pair) -> tuple[Pair, Value]:
    """A point that lies in the same direction, if a part is infinite; and whether one is."""
    far, is_infinite = float(np.finfo(z.x.dtype).max) ** 0.25, np.isinf(z.x) | np.isinf(z.y)
    return Pair(*(where(np.isinf(p), np.copysign(far, p), where(is_infinite, p * 0, p)) for p in z)), is_infinite


def _inverse_sine(z: Pair) -> tuple[Value, Value, Value]:
    """Kahan's formulas: the real parts of `arcsin` and `arccos`, and the imaginary part of the first."""
    z, is_infinite = _bounded(z)
    below, above = sqrt(Pair(1 - z.x, -z.y)), sqrt(Pair(1 + z.x, z.y))
    height = np.arcsinh(below.x * above.y - below.y * above.x)
    height = where(is_infinite, np.copysign(np.inf, z.y), height)
    return np.arctan2(z.x, below.x * above.x - below.y * above.y), 2 * np.arctan2(below.x, above.x), height


def arcsin(z: Pair) -> Pair:
    angle, _, height = _inverse_sine(z)
    return Pair(angle, height)


def arccos(z: Pair) -> Pair:
    _, angle, height = _inverse_sine(z)
    return Pair(angle, -height)


def arccosh(z: Pair) -> Pair:
    _, angle, height = _inverse_sine(z)
    return Pair(abs(height), np.copysign(angle, z.y))


def arctanh(z: Pair) -> Pair:
    (x, y), is_infinite = _bounded(z)
    gap = absolute(Pair(1 - abs(x), y))
    ratio = 4 * (abs(x) / gap) / gap
    height = where(np.isinf(ratio), 0.5 * (math.log(2) - np.log(gap)), 0.25 * np.log1p(ratio))
    angle = 0.5 * np.arctan2(y, 0.5 * ((1 - x) * (1 + x) - y * y))
    return Pair(np.copysign(where(is_infinite, 0, height), x), angle)


def _scaled(z: Pair, factor: float) -> Pair:
    return Pair(z.x * factor, z.y * factor)


def power(a: Pair, b: Pair) -> Pair:
    general = exp(multiply(log(a), b))
    at_zero = where(b.x > 0, a.x.dtype.type(0), np.nan)
    general = select((a.x == 0) & (a.y == 0), Pair(at_zero, at_zero), general)
    # NumPy multiplies instead for a whole exponent under 100, which leaves a real base's power real.
    is_whole = (b.y == 0) & (b.x == np.rint(b.x)) & (abs(b.x) < 100)
    left, square, product = abs(b.x), a, Pair(a.x.dtype.type(1), a.x.dtype.type(0))
    for _ in range(7):  # By squaring: such an exponent has seven bits.
        half = np.floor(left * 0.5)
        left, square, product = (
            half,
            multiply(square, square),
            select(left > half + half, multiply(product, square), product),
        )
    product = select(b.x < 0, divide(Pair(1.0, 0.0), product), product)
    return select(is_whole & ((a.x != 0) | (a.y != 0) | (b.x == 0)), product, general)


def whole_power(z: Pair, exponent: int) -> Pair:
    """For an exponent that is known, and not zero."""
    result = z
    for bit in bin(abs(exponent))[3:]:
        result = multiply(result, result)
        result = multiply(z, result) if bit == "1" else result
    at_zero = 0.0 if exponent > 0 else np.nan
    return select(
        (z.x == 0) & (z.y == 0), Pair(at_zero, at_zero), result if exponent > 0 else divide(Pair(1.0, 0.0), result)
    )


def _is_nan(z: Pair) -> Value:
    return np.isnan(z.x) | np.isnan(z.y)


def _is_true(z: Pair) -> Value:
    return (z.x != 0) | (z.y != 0)


def _ordered(strictly: np.ufunc, on_tie: np.ufunc) -> Callable[[Pair, Pair], Value]:
    """By the real parts, and then by the imaginary ones."""
    return lambda a, b: (strictly(a.x, b.x) & (a.y == a.y) & (b.y == b.y)) | ((a.x == b.x) & on_tie(a.y, b.y))


_at_most, _at_least = _ordered(np.less, np.less_equal), _ordered(np.greater, np.greater_equal)

_BY_UFUNC: dict[Callable[..., Value], Callable[..., Value]] = {
    np.multiply: multiply,
    np.divide: divide,
    np.square: lambda z: multiply(z, z),
    np.reciprocal: reciprocal,
    np.conjugate: lambda z: Pair(z.x, -z.y),
    np.absolute: absolute,
    np.sign: sign,
    np.sqrt: sqrt,
    np.exp: exp,
    np.exp2: lambda z: exp(_scaled(z, math.log(2))),
    np.expm1: expm1,
    np.log: log,
    np.log2: lambda z: _scaled(log(z), 1 / math.log(2)),
    np.log10: lambda z: _scaled(log(z), 1 / math.log(10)),
    np.log1p: lambda z: log(Pair(1 + z.x, z.y)),
    np.sinh: sinh,
    np.cosh: cosh,
    np.tanh: tanh,
    np.sin: _turned(sinh),
    np.cos: lambda z: cosh(Pair(-z.y, z.x)),
    np.tan: _turned(tanh),
    np.arcsin: arcsin,
    np.arccos: arccos,
    np.arctan: _turned(arctanh),
    np.arcsinh: _turned(arcsin),
    np.arccosh: arccosh,
    np.arctanh: arctanh,
    np.equal: lambda a, b: (a.x == b.x) & (a.y == b.y),
    np.not_equal: lambda a, b: (a.x != b.x) | (a.y != b.y),
    np.less: _ordered(np.less, np.less),
    np.less_equal: _at_most,
    np.greater: _ordered(np.greater, np.greater),
    np.greater_equal: _at_least,
    np.maximum: lambda a, b: select(_is_nan(a) | _at_least(a, b), a, b),
    np.minimum: lambda a, b: select(_is_nan(a) | _at_most(a, b), a, b),
    np.fmax: lambda a, b: select(_is_nan(b) | _at_least(a, b), a, b),
    np.fmin: lambda a, b: select(_is_nan(b) | _at_most(a, b), a, b),
    np.isnan: _is_nan,
    np.isinf: lambda z: np.isinf(z.x) | np.isinf(z.y),
    np.isfinite: lambda z: np.isfinite(z.x) & np.isfinite(z.y),
    np.logical_not: lambda z: ~_is_true(z),
    np.logical_and: lambda a, b: _is_true(a) & _is_true(b),
    np.logical_or: lambda a, b: _is_true(a) | _is_true(b),
    np.logical_xor: lambda a, b: _is_true(a) ^ _is_true(b),
    elementwise.power.evaluate: power,
    elementwise.is_not_minus_zero.evaluate: lambda z: elementwise.is_not_minus_zero(z.x) | (z.y != 0),
}
formula_of = _BY_UFUNC.get
"""By the function that an elementwise primitive evaluates, the same on pairs."""
