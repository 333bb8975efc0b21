"""The code for each elementwise primitive. It rounds as NumPy does: nothing is fused or reordered here."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bibun.codegen import transcendental
from bibun.codegen.ir import BOOL, BYTE, Phi, Register
from bibun.codegen.transcendental import from_libm, from_scipy, with_scalar_from_libm


class LoweringRule(NamedTuple):
    emit: Callable[..., Register]
    kinds: str = "f"
    """The kinds of dtype that it handles. For the others, NumPy is called back."""
    cycles: float = 0.4
    """About how long one vector takes."""
    needs_host: bool = False
    """It calls a library that only a CPU has."""


def is_long(name: str) -> bool:
    """Whether an operation is a long chain of vector instructions, each of which waits for the one before."""
    return name in LOWERING_RULES and 8 <= LOWERING_RULES[name].cycles < 100


def _add_in_any_order(a: Register, b: Register) -> Register:
    return a.code.compute(a.dtype, a.lanes, f"fadd reassoc {a}, {b.name}") if a.dtype.kind == "f" else a + b


def _maximum(a: Register, b: Register) -> Register:
    larger = (a > b).select(a, b)
    return a.differs(a).select(a, larger) if a.dtype.kind == "f" else larger


def _minimum(a: Register, b: Register) -> Register:
    smaller = (a < b).select(a, b)
    return a.differs(a).select(a, smaller) if a.dtype.kind == "f" else smaller


def _extremum(on_arm: str, elsewhere: Callable[[Register, Register], Register]) -> LoweringRule:
    """On Arm NumPy uses the processor's own instructions, for which -0.0 is less than 0.0."""

    def emit(a: Register, b: Register) -> Register:
        return a.intrinsic(on_arm, b) if a.dtype.kind == "f" and a.code.machine.is_arm else elsewhere(a, b)

    return LoweringRule(emit, ALL, 1)


def _sign(x: Register) -> Register:
    return (x > 0).select(1, (x < 0).select(-1, x.equals(0).select(0, x)))


def _divide_down(a: Register, b: Register) -> tuple[Register, Register]:
    """NumPy's `divmod`, whose remainder has the divisor's sign."""
    if a.dtype.kind == "f":
        rest = from_libm("fmod")(a, b)
        quotient = (a - rest) / b
    else:
        # The processor traps on a zero divisor, and on the most negative number over -1.
        flips = b.equals(-1) if a.dtype.kind == "i" else b.code.literal(False, BOOL, b.lanes)
        safe = (b.equals(0) | flips).select(1, b)
        quotient, rest = b.equals(0).select(0, flips.select(-a, a / safe)), a % safe
    wrong_side = rest.differs(0) & (rest < 0).differs(b < 0)
    quotient, rest = wrong_side.select(quotient - 1, quotient), wrong_side.select(rest + b, rest)
    if a.dtype.kind == "f":
        quotient = b.equals(0).select(a / b, quotient.intrinsic("rint").intrinsic("copysign", a / b))
        rest = rest.intrinsic("copysign", b)
    return quotient, rest


def _shift(a: Register, count: Register, *, left: bool) -> Register:
    bits = 8 * a.dtype.itemsize
    beyond = a >> (bits - 1) if a.dtype.kind == "i" and not left else 0
    return (count.viewed("u") < bits).select(a << count if left else a >> count, beyond)


def _integer_power(base: Register, exponent: Register) -> Register:
    """By repeated squaring, with overflow as in NumPy."""
    phis = result, square, left = Phi(base.like(1)), Phi(base), Phi((exponent > 0).select(exponent, 0))
    with base.code.repeat(phis) as again:
        result.value = (left.value & 1).equals(0).select(result.value, result.value * square.value)
        square.value, left.value = square.value * square.value, left.value >> 1
        again.value = left.value.differs(0).in_any_lane()
    return result.value


def _wrap_index(index: Register, size: Register) -> Register:
    is_outside = (index.viewed("u") >= size.viewed("u")) | (size < 0)
    if index.lanes > 1 or not index.code.module.is_optimised:
        return is_outside.select(index + size, index)
    # As a branch it merges with the check that follows, which leaves one comparison for an index in range.
    with index.code.when(is_outside.unlikely(), [result := Phi(index)]):
        result.value = index + size
    return result.value


def _log_add_exp(a: Register, b: Register) -> Register:
    excess = transcendental.log1p_of_fraction(transcendental.exp(-abs(a - b)))
    return a.equals(b).select(a + math.log(2), _maximum(a, b) + excess)


def _rounding(name: str) -> LoweringRule:
    return LoweringRule(lambda x: x.intrinsic(name) if x.dtype.kind == "f" else x, "fiub")


def _libm(name: str) -> LoweringRule:
    return LoweringRule(from_libm(name), cycles=300)


ALL, NUMBERS, INTEGERS = "fiub", "fiu", "iub"

LOWERING_RULES = {
    "add": LoweringRule(lambda a, b: a | b if a.dtype == BOOL else a + b, ALL),
    "reorderable_add": LoweringRule(_add_in_any_order, NUMBERS),
    "subtract": LoweringRule(lambda a, b: a - b, NUMBERS),
    "multiply": LoweringRule(lambda a, b: a * b, ALL),
    "divide": LoweringRule(lambda a, b: a / b, cycles=3),
    "negative": LoweringRule(lambda x: -x, NUMBERS),
    "positive": LoweringRule(lambda x: x, NUMBERS),
    "square": LoweringRule(lambda x: x * x, NUMBERS),
    "reciprocal": LoweringRule(lambda x: 1 / x, cycles=3),
    "sqrt": LoweringRule(lambda x: x.intrinsic("sqrt"), cycles=5),
    "absolute": LoweringRule(abs, ALL),
    "fabs": LoweringRule(abs),
    "sign": LoweringRule(_sign, "fi", 2),
    "copysign": LoweringRule(lambda a, b: a.intrinsic("copysign", b)),
    "maximum": _extremum("maximum", _maximum),
    "minimum": _extremum("minimum", _minimum),
    "fmax": _extremum("maxnum", lambda a, b: ((a > b) | b.differs(b)).select(a, b)),
    "fmin": _extremum("minnum", lambda a, b: ((a < b) | b.differs(b)).select(a, b)),
    "relu": LoweringRule(lambda x: (x < 0).select(0, x), NUMBERS),
    "flush_subnormal": LoweringRule(lambda x: (abs(x) < np.finfo(x.dtype).tiny).select(0, x)),
    "where": LoweringRule(Register.select, ALL),
    "heaviside": LoweringRule(lambda x, middle: x.equals(0).select(middle, (x > 0).select(1, (x < 0).select(0, x)))),
    "floor_divide": LoweringRule(lambda a, b: _divide_down(a, b)[0], NUMBERS, 100),
    "remainder": LoweringRule(lambda a, b: _divide_down(a, b)[1], NUMBERS, 100),
    "deg2rad": LoweringRule(lambda x: x * (x.like(math.pi) / 180)),
    "rad2deg": LoweringRule(lambda x: x * (x.like(180) / math.pi)),
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "equal": LoweringRule(Register.equals, ALL),
    "not_equal": LoweringRule(Register.differs, ALL),
    "less": LoweringRule(lambda a, b: a < b, ALL),
    "less_equal": LoweringRule(lambda a, b: a <= b, ALL),
    "greater": LoweringRule(lambda a, b: a > b, ALL),
    "greater_equal": LoweringRule(lambda a, b: a >= b, ALL),
    "isnan": LoweringRule(lambda x: x.differs(x), ALL),
    "isinf": LoweringRule(lambda x: abs(x).equals(math.inf)),
    "isfinite": LoweringRule(lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x.equals(x), ALL),
    "signbit": LoweringRule(lambda x: x.viewed("i") < 0),
    "is_not_minus_zero": LoweringRule(lambda x: x.viewed("i").differs(-(1 << (8 * x.dtype.itemsize - 1)))),
    "logical_and": LoweringRule(lambda a, b: a.astype(BOOL) & b.astype(BOOL), ALL),
    "logical_or": LoweringRule(lambda a, b: a.astype(BOOL) | b.astype(BOOL), ALL),
    "logical_xor": LoweringRule(lambda a, b: a.astype(BOOL) ^ b.astype(BOOL), ALL),
    "logical_not": LoweringRule(lambda x: ~x.astype(BOOL), ALL),
    "bitwise_and": LoweringRule(lambda a, b: a & b, INTEGERS),
    "bitwise_or": LoweringRule(lambda a, b: a | b, INTEGERS),
    "bitwise_xor": LoweringRule(lambda a, b: a ^ b, INTEGERS),
    "invert": LoweringRule(lambda x: ~x, INTEGERS),
    "left_shift": LoweringRule(lambda a, count: _shift(a, count, left=True), "iu"),
    "right_shift": LoweringRule(lambda a, count: _shift(a, count, left=False), "iu"),
    "bitwise_count": LoweringRule(lambda x: abs(x).intrinsic("ctpop").astype(BYTE), "iu", 2),
    "wrap_index": LoweringRule(_wrap_index, "i"),
    "integer_power": LoweringRule(_integer_power, "iu", 100),
    "exp": LoweringRule(with_scalar_from_libm("exp", transcendental.exp), cycles=8),
    "expm1": LoweringRule(transcendental.expm1, cycles=9),
    "log": LoweringRule(with_scalar_from_libm("log", transcendental.log), cycles=13),
    "log1p": LoweringRule(transcendental.log1p, cycles=18),
    "log2": _libm("log2"),
    "log10": _libm("log10"),
    "logaddexp": LoweringRule(_log_add_exp, cycles=20),
    "tanh": LoweringRule(transcendental.tanh, cycles=11),
    "sigmoid": LoweringRule(transcendental.sigmoid, cycles=11),
    "sin": LoweringRule(with_scalar_from_libm("sin", transcendental.sin), cycles=13),
    "cos": LoweringRule(with_scalar_from_libm("cos", transcendental.cos), cycles=13),
    "arctan2": LoweringRule(transcendental.arctan2, cycles=24),
    "power": LoweringRule(transcendental.power, cycles=100),
    "erf": LoweringRule(transcendental.erf, cycles=30),
    "erfc": LoweringRule(transcendental.erfc, cycles=30),
    **{name: _libm(name) for name in ("tan", "sinh", "cosh", "exp2", "cbrt", "hypot", "fmod", "nextafter")},
    **{f"arc{name}": _libm(f"a{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{
        name: LoweringRule(from_scipy(name), cycles=400, needs_host=True)
        for name in ("gamma", "gammaln", "psi", "beta", "betaln", "erfcx", "erfinv", "ndtri", "log_ndtr")
    },
}
