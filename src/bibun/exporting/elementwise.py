"""Elementwise primitives: ONNX's operator where it means what NumPy's function does, and otherwise a formula.

Operands are widened first, so a formula meets only float32, float64, int64 and bool. ONNX Runtime has the inverse and
hyperbolic functions in float32 alone, so these are formulas too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.exporting.graph import BOOL, DOUBLE, FORMULAS, SINGLE, Graph, Tensor, Unsupported, exports, has_minus_zero
from bibun.ops import special
from bibun.ops.gathering import INDEX
from bibun.ops.primitive import Value
from bibun.ops.slopes import Elementwise
from bibun.tape.tape import Node

_SAME_WHEN_SIGNED = {"add", "subtract", "multiply", "equal", "not_equal", "where", "left_shift", "invert"}
_SAME_WHEN_SIGNED |= {"bitwise_and", "bitwise_or", "bitwise_xor"}
"""These give the same bits for uint64 as for int64."""
_LOGICAL = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "invert": "Not"}


@exports(Elementwise)
def _elementwise(graph: Graph, node: Node, *operands: Value) -> Value:
    name = node.primitive.name
    if name not in FORMULAS:
        raise Unsupported
    if name not in _SAME_WHEN_SIGNED and any(x.dtype == np.uint64 for x in operands):
        raise Unsupported("of uint64")
    takes_bools = name in _LOGICAL or name.startswith("logical") or name in ("where", "equal", "not_equal")
    return FORMULAS[name](*(x if x.dtype == BOOL and takes_bools else x.widened() for x in operands))


def formula(function: Callable[..., Value]) -> Any:
    FORMULAS[function.__name__.lstrip("_")] = function
    return function


def _operator(name: str, dtype: np.dtype | None = None, **attributes: Any) -> Callable[..., Value]:
    return lambda x, *others: x.graph.add(name, x, *others, dtype=dtype, **attributes)


def _by_kind(for_floats: Callable[..., Value], for_integers: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, *others: (for_floats if x.dtype.kind == "f" else for_integers)(x, *others)


def _logical(name: str) -> Callable[..., Value]:
    return lambda *operands: _operator(name)(*(x.astype(BOOL) for x in operands))


def _bitwise(name: str) -> Callable[..., Value]:
    return lambda x, *others: _operator(name if x.dtype == BOOL else f"Bitwise{name}")(x, *others)


def select(condition: Value, a: Any, b: Any) -> Value:
    """ONNX's `Where`. In ONNX Runtime it may turn -0.0 into 0.0."""
    graph, dtype = condition.graph, next((x.dtype for x in (a, b) if isinstance(x, Tensor)), INDEX)
    return graph.add("Where", condition, graph.lift(a, dtype), graph.lift(b, dtype), dtype=dtype)


@formula
def where(condition: Value, a: Any, b: Any) -> Value:
    """It keeps -0.0, with which gradients mark what is unused. Only the first choice can lose its sign."""
    if isinstance(a, Tensor) and a.dtype == BOOL:
        return (condition & a) | (~condition & b)
    known = a.value if isinstance(a, Tensor) else np.asarray(a)
    if known is not None and not has_minus_zero(known):
        return select(condition, a, b)
    if a.dtype.kind != "f":
        return select(condition, a, b)
    one = a.graph.lift(1, a.dtype)
    # ONNX Runtime would undo a `Not` by swapping the choices back.
    return select(condition, one, b) * select(condition ^ True, one, a)


# Signs and rounding.


@formula
def _add(a: Value, b: Value) -> Value:
    """ONNX Runtime drops the addition of a constant 0.0, which is how code gets rid of -0.0."""
    for x, zero in ((a, b), (b, a)):
        if x.dtype.kind == "f" and zero.value is not None and zero.value.size == 1 and not any(zero.value.tobytes()):
            return select(x == 0, zero, x)
    return a.graph.add("Add", a, b)


@formula
def _signbit(x: Value) -> Value:
    return (x < 0) | (_reciprocal(x) < 0)


@formula
def _copysign(a: Value, b: Value) -> Value:
    return abs(a) * _unit(np.signbit(b), a.dtype)


def _unit(is_negative: Value, dtype: np.dtype) -> Value:
    return 1 - 2 * is_negative.astype(dtype)


@formula
def _sign(x: Value) -> Value:
    return select(np.isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


@formula
def _reciprocal(x: Value) -> Value:
    if x.dtype.kind != "f":
        raise Unsupported("of integers")
    return x.graph.add("Reciprocal", x)


# Division. ONNX truncates a quotient of integers, and fails where NumPy gives 0.


def _divisor(b: Value) -> Value:
    """The remainder by 0 or -1 is that by 1, which cannot overflow."""
    return select((b == 0) | (b == -1), 1, b)


def _integer_remainder(a: Value, b: Value) -> Value:
    return a.graph.add("Mod", a, _divisor(b))


def _integer_fmod(a: Value, b: Value) -> Value:
    return a - a.graph.add("Div", a, _divisor(b)) * _divisor(b)


def _integer_quotient(a: Value, b: Value) -> Value:
    rest = _integer_fmod(a, b)
    quotient = a.graph.add("Div", a, _divisor(b)) - _overshoots(rest, b).astype(a.dtype)
    return select((b == 0) | (b == -1), a * b, quotient)


def _overshoots(rest: Value, b: Value) -> Value:
    return (rest != 0) & ((rest < 0) ^ (b < 0))


def _float_remainder(a: Value, b: Value) -> Value:
    rest = np.fmod(a, b)
    return np.copysign(select(_overshoots(rest, b), rest + b, rest), b)


def _float_quotient(a: Value, b: Value) -> Value:
    rest = np.fmod(a, b)
    quotient = np.rint((a - rest) / b) - _overshoots(rest, b).astype(a.dtype)
    return np.copysign(select(b == 0, a / b, quotient), a / b)


def _two_to(count: Value) -> Value:
    """Zero where a shift leaves no bit."""
    powers = count.graph.lift(np.append(np.int64(1) << np.arange(64), 0))
    return count.graph.add("Gather", powers, select((count < 0) | (count > 63), 64, count))


@formula
def _right_shift(a: Value, count: Value) -> Value:
    return select((count < 0) | (count > 62), -(a < 0).astype(a.dtype), a // _two_to(count))


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring, since runtimes go through doubles."""
    base.graph.check(exponent < 0, "Integers to negative integer powers are not allowed.")
    result: Any = 1
    for bit in range(63):
        result, base = select((exponent & 1 << bit) == 0, result, result * base), base * base
    return result


# Exponentials and logarithms.


@formula
def _expm1(x: Value) -> Value:
    """Kahan's: the rounding of the exponential cancels in the ratio."""
    u = np.exp(x)
    return where(u == 1, x, select(abs(x) < 1, (u - 1) * (x / np.log(u)), u - 1))


@formula
def _log1p(x: Value) -> Value:
    u = 1 + x
    return where(u == 1, x, select(abs(x) < 1, np.log(u) * (x / (u - 1)), np.log(u)))


@formula
def _logaddexp(a: Value, b: Value) -> Value:
    return np.maximum(a, b) + np.log1p(np.exp(select(a == b, 0, -abs(a - b))))


@formula
def _logaddexp2(a: Value, b: Value) -> Value:
    return np.maximum(a, b) + np.log1p(np.exp2(select(a == b, 0, -abs(a - b)))) * math.log2(math.e)


def _logarithm(base: int) -> Callable[[Value], Value]:
    """Whole powers come out exact, as code that takes the floor expects."""

    def logarithm(x: Value) -> Value:
        y = np.log(x) / math.log(base)
        return select(base ** np.rint(y) == x, np.rint(y), y)

    return logarithm


@formula
def _cbrt(x: Value) -> Value:
    y = abs(x) ** (1 / 3)
    return np.copysign(select((y == 0) | np.isinf(y), y, y - (y - abs(x) / y / y) / 3), x)


@formula
def _sigmoid(x: Value) -> Value:
    """ONNX Runtime's own has no correct digit in the lower tail."""
    small = np.exp(-abs(x))
    return select(x > 0, 1, small) / (1 + small)


@formula
def _sinh(x: Value) -> Value:
    u = np.expm1(abs(x))
    return np.copysign(select(abs(x) < 1, 0.5 * (u + u / (u + 1)), np.cosh(x) - np.exp(-abs(x))), x)


@formula
def _cosh(x: Value) -> Value:
    root = np.exp(0.5 * abs(x))  # The exponential itself overflows before its half does.
    return 0.5 * root * root + 0.5 * np.exp(-abs(x))


@formula
def _arcsinh(x: Value) -> Value:
    size = abs(x)
    near = np.log1p(size + size * (size / (1 + np.hypot(size, 1))))
    return np.copysign(select(size > 1e9, np.log(size) + math.log(2), near), x)


@formula
def _arccosh(x: Value) -> Value:
    return select(x > 1e9, np.log(x) + math.log(2), np.log1p(x - 1 + np.sqrt(x - 1) * np.sqrt(x + 1)))


# Angles.


@formula
def _hypot(a: Value, b: Value) -> Value:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(a), abs(b))
    scaled = large * np.sqrt(1 + np.square(select(large == 0, 0, small / large)))
    return select(np.isinf(a) | np.isinf(b), np.inf, scaled)


@formula
def _arctan(x: Value) -> Value:
    rough = x.graph.add("Atan", x.astype(SINGLE)).astype(x.dtype)
    if x.dtype == SINGLE:
        return rough
    # The tangent of what is missing, which is so small that it equals its angle.
    sine, cosine = np.sin(rough), np.cos(rough)
    missing = select(np.isinf(x), cosine / sine, (x * cosine - sine) / (cosine + x * sine))
    return where(x == 0, x, rough + missing)


@formula
def _arctan2(a: Value, b: Value) -> Value:
    ratio = select(np.isinf(a) & np.isinf(b), 1, select((a == 0) & (b == 0), 0, abs(a / b)))
    return np.copysign(select(np.signbit(b), math.pi - np.arctan(ratio), np.arctan(ratio)), a)


# The error function.


@functools.cache
def _erfcx_series(dtype: np.dtype) -> np.ndarray:
    """Of `(x + 3) * erfcx(x)`, which is nearly flat in `(x - 3) / (x + 3)`."""

    def flat(t: np.ndarray) -> np.ndarray:
        x = 3 * (1 + t) / (1 - t)
        return (x + 3) * special.erfcx.evaluate(x)

    return np.polynomial.chebyshev.chebinterpolate(flat, 24 if dtype == DOUBLE else 11)


def _scaled_tail(x: Value) -> Value:
    """`erfcx(|x|)`, by Clenshaw's recurrence."""
    shifted, series = abs(x) + 3, _erfcx_series(x.dtype).tolist()
    twice = 2 - 12 / shifted
    later, last = 0.0, series[-1]
    for coefficient in series[-2:0:-1]:
        later, last = last, twice * last + (coefficient - later)
    return (0.5 * twice * last + (series[0] - later)) / shifted


@formula
def _erfc(x: Value) -> Value:
    tail = np.exp(-(x * x)) * _scaled_tail(x)
    return select(x < 0, 2 - tail, tail)


@formula
def _erf(x: Value) -> Value:
    total: Any = 0.0
    for n in range(12 if x.dtype == DOUBLE else 6, -1, -1):
        total = total * (x * x) + 2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1))
    return np.copysign(select(abs(x) < 0.5, x * total, 1 - _erfc(abs(x))), x)


@formula
def _log_ndtr(x: Value) -> Value:
    z = x * math.sqrt(0.5)
    return select(x < 0, np.log(0.5 * _scaled_tail(z)) - z * z, np.log1p(-0.5 * _erfc(z)))


def _same(x: Value, *models: Value) -> Value:
    return x


def _never(x: Value) -> Value:
    return x < x


_DIRECT = {"subtract": "Sub", "multiply": "Mul", "divide": "Div"}
_DIRECT |= {"negative": "Neg", "absolute": "Abs", "fabs": "Abs", "sqrt": "Sqrt", "exp": "Exp", "log": "Log"}
_DIRECT |= {"sin": "Sin", "cos": "Cos", "tanh": "Tanh"}
_COMPARISONS = {"equal": "Equal", "less": "Less", "less_equal": "LessOrEqual"}
_COMPARISONS |= {"greater": "Greater", "greater_equal": "GreaterOrEqual"}

FORMULAS |= {name: _operator(operator) for name, operator in _DIRECT.items()}
FORMULAS |= {name: _operator(operator, BOOL) for name, operator in _COMPARISONS.items()}
FORMULAS |= {name: _bitwise(operator) for name, operator in _LOGICAL.items()}
FORMULAS |= {f"logical_{operator.lower()}": _logical(operator) for operator in _LOGICAL.values()}
FORMULAS |= {
    **dict.fromkeys(("positive", "conjugate", "real"), _same),
    "reorderable_add": _add,
    "not_equal": lambda a, b: ~(a == b),
    "isnan": _by_kind(_operator("IsNaN", BOOL), _never),
    "isinf": _by_kind(lambda x: abs(x) == np.inf, _never),
    "isfinite": _by_kind(lambda x: abs(x) < np.inf, lambda x: x == x),
    "is_not_minus_zero": lambda x: (x != 0) | ~np.signbit(x),
    "floor": _by_kind(_operator("Floor"), _same),
    "ceil": _by_kind(_operator("Ceil"), _same),
    "rint": _by_kind(_operator("Round"), _same),
    "trunc": _by_kind(lambda x: np.copysign(np.floor(abs(x)), x), _same),
    "heaviside": lambda a, b: where(a == 0, b, (np.sign(a) + 1) * 0.5),
    "maximum": _by_kind(_operator("Max"), lambda a, b: select(a < b, b, a)),
    "minimum": _by_kind(_operator("Min"), lambda a, b: select(b < a, b, a)),
    "fmax": lambda a, b: where((a < b) | np.isnan(a), b, a),
    "fmin": lambda a, b: where((b < a) | np.isnan(a), b, a),
    "relu": _by_kind(_operator("Relu"), lambda x: np.maximum(x, 0)),
    "flush_subnormal": lambda x: select(abs(x) < np.finfo(x.dtype).tiny, 0, x),
    "wrap_index": lambda at, size: select((at >= 0) & (at < size), at, at + size),
    "fmod": _by_kind(_operator("Mod", fmod=1), _integer_fmod),
    "remainder": _by_kind(_float_remainder, _integer_remainder),
    "floor_divide": _by_kind(_float_quotient, _integer_quotient),
    "left_shift": lambda a, count: a * _two_to(count),
    "square": lambda x: x * x,
    "power": _by_kind(_operator("Pow"), _integer_power),
    "exp2": lambda x: 2**x,
    "log2": _logarithm(2),
    "log10": _logarithm(10),
    "tan": lambda x: np.sin(x) / np.cos(x),
    "arcsin": lambda x: np.arctan(x / np.sqrt((1 - x) * (1 + x))),
    "arccos": lambda x: 2 * np.arctan(np.sqrt((1 - x) / (1 + x))),
    "arctanh": lambda x: np.copysign(0.5 * np.log1p(2 * abs(x) / (1 - abs(x))), x),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "erfcx": lambda x: select(x < 0, 2 * np.exp(x * x) - _scaled_tail(x), _scaled_tail(x)),
}
