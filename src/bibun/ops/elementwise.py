"""NumPy's elementwise functions, each with its slope."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.complex_parts import conj, imag, join, real, real_part
from bibun.ops.primitive import NUMBERS, ArrayType, Value, is_complex
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import Elementwise, Gate, Slope, common_dtype, loop_dtypes


def declare(ufunc: np.ufunc, *slopes: Slope) -> Elementwise:
    """A ufunc with a slope for each operand, or with none if it is piecewise constant."""
    return implements(ufunc)(Elementwise(ufunc, slopes or [None] * ufunc.nin))


def _for_complex(primitive: Elementwise, function: Callable[[Value], Value] | None = None, slope: Slope = None) -> None:
    """Give a ufunc another meaning for complex numbers, or just another slope."""
    other = function or Elementwise(primitive.evaluate, [slope])
    implements(primitive.evaluate)(lambda x: other(x) if is_complex(x) else primitive(x))


def _share(wins: Callable[[Value, Value], Value]) -> tuple[Gate, Gate]:
    """The gradient goes to the operand that wins; a tie splits it."""
    return (
        Gate(lambda g, a, b, y: where(wins(b, a), 0, where(a == b, g * 0.5, g))),
        Gate(lambda g, a, b, y: where(wins(a, b), 0, where(a == b, g * 0.5, g))),
    )


def _inverse(x: Value) -> Value:
    # A Python number stays one, and so stays weak; but Python refuses to divide by zero.
    return np.divide(1, x).item() if type(x) in NUMBERS else 1 / x


def _direction(z: Value) -> Value:
    """`np.sign` of a complex number, which has a derivative."""
    size = np.abs(z)
    size = size + (size == 0)
    return join(real(z) / size, imag(z) / size)


def _gap(a: Value, b: Value) -> Value:
    """`a - b`, but 0 between equal infinities."""
    tie = (a == b) & np.isinf(a)
    return where(tie, 0, a - b)


add = declare(np.add, 1, 1)
reorderable_add = Elementwise(np.add, (1, 1), "reorderable_add")
"""A step of a sum whose terms compiled code may take in any order, as it does those of `np.sum`."""
subtract = declare(np.subtract, 1, -1)
negative = declare(np.negative, -1)
positive = declare(np.positive, 1)
multiply = declare(np.multiply, lambda a, b, y: b, lambda a, b, y: a)
divide = declare(np.divide, lambda a, b, y: _inverse(b), lambda a, b, y: -y / b)
square = declare(np.square, lambda x, y: 2 * x)
sqrt = declare(np.sqrt, lambda x, y: 0.5 / y)
maximum = declare(np.maximum, *_share(lambda a, b: a > b))
minimum = declare(np.minimum, *_share(lambda a, b: a < b))
ARITHMETIC = (add, subtract, multiply, negative, square)
"""So cheap that compiled code would rather compute them again than store them."""
remainder = declare(np.remainder, 1, lambda a, b, y: -(a // b))

exp = declare(np.exp, lambda x, y: y)
expm1 = declare(np.expm1, lambda x, y: np.exp(x))
log = declare(np.log, lambda x, y: 1 / x)
log1p = declare(np.log1p, lambda x, y: 1 / (1 + x))
sin = declare(np.sin, lambda x, y: np.cos(x))
cos = declare(np.cos, lambda x, y: -np.sin(x))
tanh = declare(np.tanh, lambda x, y: 1 - y * y)
tan = declare(np.tan, lambda x, y: 1 + y * y)
sinh = declare(np.sinh, lambda x, y: np.cosh(x))
cosh = declare(np.cosh, lambda x, y: np.sinh(x))
# (1 - x) * (1 + x) keeps its digits near ±1, where 1 - x * x cancels.
arcsin = declare(np.arcsin, lambda x, y: 1 / np.sqrt((1 - x) * (1 + x)))
arccos = declare(np.arccos, lambda x, y: -1 / np.sqrt((1 - x) * (1 + x)))
arctan = declare(np.arctan, lambda x, y: 1 / (1 + x * x))
arcsinh = declare(np.arcsinh, lambda x, y: 1 / np.hypot(x, 1))
arccosh = declare(np.arccosh, lambda x, y: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)))
arctanh = declare(np.arctanh, lambda x, y: 1 / ((1 - x) * (1 + x)))
arctan2 = declare(
    np.arctan2, lambda a, b, y: b / (r := np.hypot(a, b)) / r, lambda a, b, y: -(a / (r := np.hypot(a, b))) / r
)
absolute = declare(np.absolute, lambda x, y: conj(_direction(x)) if is_complex(x) else np.sign(x))
fabs = declare(np.fabs, lambda x, y: np.sign(x))
# Like abs, hypot has the slope 0 at the tip of its cone. NumPy's name for it is taken in cones.py.
hypot = Elementwise(np.hypot, [lambda a, b, y: a / (y + (y == 0)), lambda a, b, y: b / (y + (y == 0))])
exp2 = declare(np.exp2, lambda x, y: y * math.log(2))
log2 = declare(np.log2, lambda x, y: (1 / math.log(2)) / x)
log10 = declare(np.log10, lambda x, y: (1 / math.log(10)) / x)
logaddexp = declare(np.logaddexp, lambda a, b, y: sigmoid(_gap(a, b)), lambda a, b, y: sigmoid(_gap(b, a)))
logaddexp2 = declare(
    np.logaddexp2, lambda a, b, y: sigmoid(_gap(a, b) * math.log(2)), lambda a, b, y: sigmoid(_gap(b, a) * math.log(2))
)
cbrt = declare(np.cbrt, lambda x, y: 1 / (3 * y * y))
reciprocal = declare(np.reciprocal, lambda x, y: -y * y)
fmax = declare(np.fmax, *_share(lambda a, b: (a > b) | (b != b)))
fmin = declare(np.fmin, *_share(lambda a, b: (a < b) | (b != b)))
fmod = declare(np.fmod, 1, lambda a, b, y: np.rint((y - a) / b))
copysign = declare(np.copysign, lambda a, b, y: np.sign(a) * np.sign(y), None)
heaviside = declare(np.heaviside, None, Gate(lambda g, a, b, y: where(a == 0, g, 0)))
ldexp = declare(np.ldexp, Gate(lambda g, a, b, y: np.ldexp(g, b)), None)
nextafter = declare(np.nextafter, 1, None)
deg2rad = implements(np.radians)(declare(np.deg2rad, math.pi / 180))
rad2deg = implements(np.degrees)(declare(np.rad2deg, 180 / math.pi))

gcd, lcm, spacing, bitwise_count = map(declare, (np.gcd, np.lcm, np.spacing, np.bitwise_count))
sign, floor, ceil, trunc, rint, floor_divide = map(
    declare, (np.sign, np.floor, np.ceil, np.trunc, np.rint, np.floor_divide)
)
equal, not_equal, less, less_equal, greater, greater_equal = map(
    declare, (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
)
isnan, isinf, isfinite, signbit = map(declare, (np.isnan, np.isinf, np.isfinite, np.signbit))
logical_and, logical_or, logical_xor, logical_not = map(
    declare, (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
)
bitwise_and, bitwise_or, bitwise_xor, invert, left_shift, right_shift = map(
    declare, (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift)
)

# Written in the result, these slopes are right on either side of a branch cut, and on it.
_for_complex(arcsin, slope=lambda x, y: 1 / np.cos(y))
_for_complex(arccos, slope=lambda x, y: -1 / np.sin(y))
_for_complex(arcsinh, slope=lambda x, y: 1 / np.cosh(y))
_for_complex(arccosh, slope=lambda x, y: 1 / np.sinh(y))
_for_complex(sign, lambda z: where(np.isinf(z), sign(z), _direction(z))[()])


class Power(Elementwise):
    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return loop_dtypes(np.power, types)


def _power(a: Any, b: Any) -> Any:
    if type(b) is int and b == 3 and type(a) is np.ndarray and a.dtype.kind == "f":
        return a * a * a  # NumPy calls pow for each element, which is many times slower.
    return np.power(a, b)


class Where(Elementwise):
    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [np.dtype(bool), *[common_dtype(*types[1:])] * 3]


class KeepsDtype(Elementwise):
    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype] * (len(types) + 1)


class BinaryExponent(Elementwise):
    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype, np.dtype(np.intc)]


class Predicate(Elementwise):
    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype, np.dtype(bool)]


def _sigmoid(x: Any) -> Any:
    x = np.asarray(x)
    x = x if x.dtype.kind == "f" else as_dtype(x, np.dtype(float))
    zero, one = _zero_and_one(x.dtype)
    return np.exp(np.minimum(x, zero)) / (one + np.exp(-abs(x)))


def _relu(x: Any) -> Any:
    if (y := np.maximum(x, 0)).dtype.kind == "c":
        raise TypeError(f"relu takes real numbers, but got {y.dtype}; apply it to the .real and the .imag.")
    return y


@functools.cache
def _zero_and_one(dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """NumPy takes as long to convert a Python number as to go through hundreds of elements."""
    return np.zeros((), dtype), np.ones((), dtype)


# Adding a comparison moves 0 ** -1 and log(0) out of the way, at the points where their factor is zero.
power = Power(
    _power,
    [
        lambda a, b, y: b * a ** (b - 1 + (b == 0) * (1 if type(b) in NUMBERS else a == 0)),
        lambda a, b, y: y * np.log(as_dtype(a + (a == 0), y.dtype)),
    ],
    "power",
)
implements(np.power)(power)
wrap_index = KeepsDtype(lambda at, size: np.where((at >= 0) & (at < size), at, at + size), [None, None], "wrap_index")
"""Counts a negative index from the end. One that is out of range stays so."""
integer_power = Power(lambda a, b: np.power(a, np.maximum(b, 0)), [None, None], "integer_power")
"""What lowering makes of `power`, behind a check that no exponent is negative."""
where: Where = Where(
    np.where,
    [
        None,
        Gate(lambda g, c, a, b, y: where(c, g, 0), lambda c, a, b, y: as_dtype(c, np.dtype(bool))),
        Gate(lambda g, c, a, b, y: where(c, 0, g), lambda c, a, b, y: np.logical_not(c)),
    ],
)
# The identity, with no derivative at any level. It takes a value out of its Variable.
stop_gradient = KeepsDtype(np.array, [None], "stop_gradient")
sigmoid: Elementwise = Elementwise(_sigmoid, [lambda x, y: y * (1 - y)], "sigmoid")
binary_exponent = BinaryExponent(lambda x: np.frexp(x)[1], [None], "binary_exponent")
is_not_minus_zero = Predicate(lambda x: (x != 0) | ~np.signbit(real_part(x)), [None], "is_not_minus_zero")
relu = KeepsDtype(_relu, [Gate(lambda g, x, y: where(y <= 0, 0, g), lambda x, y: ~(y <= 0))], "relu")


def _is_below_normal(x: Value) -> Value:
    # Half precision is computed in single, where its subnormals are normal numbers.
    tiny = np.finfo(np.promote_types(x.dtype, np.float32)).tiny
    return (x < tiny) & (x > -tiny)


def flush_in_place(x: Value) -> None:
    """Set an array's subnormal elements to zero."""
    if isinstance(x, np.ndarray):
        np.copyto(x, 0, where=_is_below_normal(x))  # Two arrays of floats fewer than the primitive makes.
    else:
        x[...] = flush_subnormal(x)


flush_subnormal = KeepsDtype(lambda x: np.where(_is_below_normal(x), 0, x)[()], [lambda x, y: 1], "flush_subnormal")
