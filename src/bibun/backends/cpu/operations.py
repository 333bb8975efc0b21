"""The code for each elementwise primitive. It rounds as NumPy does: nothing is fused or reordered here."""

import math
from collections.abc import Callable
from typing import NamedTuple

from bibun.backends.cpu import transcendental
from bibun.backends.cpu.ir import BOOL, Register
from bibun.backends.cpu.transcendental import from_libm


class Recipe(NamedTuple):
    emit: Callable[..., Register]
    kinds: str = "f"
    """The kinds of dtype that it handles. For the others, NumPy is called back."""
    cycles: float = 0.4
    """About how long one vector takes."""


def is_long(name: str) -> bool:
    """Whether an operation is a long chain of vector instructions, each of which waits for the one before."""
    return name in RECIPES and 8 <= RECIPES[name].cycles < 100


def _maximum(a: Register, b: Register) -> Register:
    larger = (a > b).select(a, b)
    return a.differs(a).select(a, larger) if a.dtype.kind == "f" else larger


def _minimum(a: Register, b: Register) -> Register:
    smaller = (a < b).select(a, b)
    return a.differs(a).select(a, smaller) if a.dtype.kind == "f" else smaller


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


def _log_add_exp(a: Register, b: Register) -> Register:
    return a.equals(b).select(a + math.log(2), _maximum(a, b) + transcendental.log1p(transcendental.exp(-abs(a - b))))


def _rounding(name: str) -> Recipe:
    return Recipe(lambda x: x.intrinsic(name) if x.dtype.kind == "f" else x, "fiub")


def _libm(name: str) -> Recipe:
    return Recipe(from_libm(name), cycles=300)


ALL, NUMBERS, INTEGERS = "fiub", "fiu", "iub"

RECIPES = {
    "add": Recipe(lambda a, b: a | b if a.dtype == BOOL else a + b, ALL),
    "subtract": Recipe(lambda a, b: a - b, NUMBERS),
    "multiply": Recipe(lambda a, b: a * b, ALL),
    "divide": Recipe(lambda a, b: a / b, cycles=3),
    "negative": Recipe(lambda x: -x, NUMBERS),
    "positive": Recipe(lambda x: x, NUMBERS),
    "square": Recipe(lambda x: x * x, NUMBERS),
    "reciprocal": Recipe(lambda x: 1 / x, cycles=3),
    "sqrt": Recipe(lambda x: x.intrinsic("sqrt"), cycles=5),
    "absolute": Recipe(abs, ALL),
    "fabs": Recipe(abs),
    "sign": Recipe(_sign, "fi", 2),
    "copysign": Recipe(lambda a, b: a.intrinsic("copysign", b)),
    "maximum": Recipe(_maximum, ALL, 1),
    "minimum": Recipe(_minimum, ALL, 1),
    "fmax": Recipe(lambda a, b: ((a > b) | b.differs(b)).select(a, b), ALL, 1),
    "fmin": Recipe(lambda a, b: ((a < b) | b.differs(b)).select(a, b), ALL, 1),
    "relu": Recipe(lambda x: (x < 0).select(0, x), NUMBERS),
    "where": Recipe(Register.select, ALL),
    "heaviside": Recipe(lambda x, middle: x.equals(0).select(middle, (x > 0).select(1, (x < 0).select(0, x)))),
    "floor_divide": Recipe(lambda a, b: _divide_down(a, b)[0], NUMBERS, 100),
    "remainder": Recipe(lambda a, b: _divide_down(a, b)[1], NUMBERS, 100),
    "deg2rad": Recipe(lambda x: x * (x.like(math.pi) / 180)),
    "rad2deg": Recipe(lambda x: x * (x.like(180) / math.pi)),
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")},
    "equal": Recipe(Register.equals, ALL),
    "not_equal": Recipe(Register.differs, ALL),
    "less": Recipe(lambda a, b: a < b, ALL),
    "less_equal": Recipe(lambda a, b: a <= b, ALL),
    "greater": Recipe(lambda a, b: a > b, ALL),
    "greater_equal": Recipe(lambda a, b: a >= b, ALL),
    "isnan": Recipe(lambda x: x.differs(x), ALL),
    "isinf": Recipe(lambda x: abs(x).equals(math.inf)),
    "isfinite": Recipe(lambda x: abs(x) < math.inf if x.dtype.kind == "f" else x.equals(x), ALL),
    "signbit": Recipe(lambda x: x.viewed("i") < 0),
    "logical_and": Recipe(lambda a, b: a.astype(BOOL) & b.astype(BOOL), ALL),
    "logical_or": Recipe(lambda a, b: a.astype(BOOL) | b.astype(BOOL), ALL),
    "logical_xor": Recipe(lambda a, b: a.astype(BOOL) ^ b.astype(BOOL), ALL),
    "logical_not": Recipe(lambda x: ~x.astype(BOOL), ALL),
    "bitwise_and": Recipe(lambda a, b: a & b, INTEGERS),
    "bitwise_or": Recipe(lambda a, b: a | b, INTEGERS),
    "bitwise_xor": Recipe(lambda a, b: a ^ b, INTEGERS),
    "invert": Recipe(lambda x: ~x, INTEGERS),
    "left_shift": Recipe(lambda a, count: _shift(a, count, left=True), "iu"),
    "right_shift": Recipe(lambda a, count: _shift(a, count, left=False), "iu"),
    "exp": Recipe(transcendental.exp, cycles=8),
    "expm1": Recipe(transcendental.expm1, cycles=9),
    "log": Recipe(transcendental.log, cycles=13),
    "log1p": Recipe(transcendental.log1p, cycles=18),
    "log2": _libm("log2"),
    "log10": _libm("log10"),
    "logaddexp": Recipe(_log_add_exp, cycles=28),
    "tanh": Recipe(transcendental.tanh, cycles=11),
    "sigmoid": Recipe(transcendental.sigmoid, cycles=11),
    "sin": Recipe(transcendental.sin, cycles=13),
    "cos": Recipe(transcendental.cos, cycles=13),
    "power": Recipe(transcendental.power, cycles=100),
    "erf": Recipe(transcendental.erf, cycles=30),
    "erfc": Recipe(transcendental.erfc, cycles=30),
    **{name: _libm(name) for name in ("tan", "sinh", "cosh", "exp2", "cbrt", "hypot", "fmod", "nextafter")},
    **{f"arc{name}": _libm(f"a{name}") for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
