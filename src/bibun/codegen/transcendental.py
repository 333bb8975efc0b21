"""Vector versions of the common mathematical functions, each within a few units in the last place.

LLVM has no vector math library. Each function here reduces its argument to a short interval and sums a series there.
"""

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from bibun.codegen.cython import exported
from bibun.codegen.ir import INT, Function, Phi, Register, type_name

_LOG_TWO = Fraction("0.693147180559945309417232121458176568075500134360255254")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910")
_DOUBLE = np.dtype(np.float64)


def from_libm(name: str) -> Callable[..., Register]:
    """The C library's function, called for each lane in turn."""

    def call(*arguments: Register) -> Register:
        x = arguments[0]
        return x.code.call(name + "f" * _is_single(x), arguments, x.dtype, pure=True)

    return functools.partial(_lane_by_lane, name, call)


def with_scalar_from_libm(name: str, in_vectors: Callable[[Register], Register]) -> Callable[[Register], Register]:
    """In a scalar loop the C library's version has the shorter latency, and Python's `math` module has its bits.

    The optimiser is told of the vector version, which it takes instead if it can vectorise the loop.
    """

    def emit(x: Register) -> Register:
        module = x.code.module
        if x.lanes > 1 or not module.is_optimised:
            return in_vectors(x)
        scalar, lanes = name + "f" * _is_single(x), module.machine.vector_bytes // x.dtype.itemsize
        if lanes < 2:
            return from_libm(name)(x)
        if (vector := f"{scalar}.vector") not in module.definitions:
            code = Function(module, vector, [(x.dtype, lanes)], type_name(x.dtype, lanes))
            code.finish(in_vectors(code.parameters[0]))
        variant = f' "vector-function-abi-variant"="_ZGV_LLVM_N{lanes}v_{scalar}({vector})"'
        return x.code.call(scalar, [x], x.dtype, pure=True, attributes=variant)

    return emit


def from_scipy(name: str) -> Callable[..., Register]:
    """The C function behind a ufunc of `scipy.special`, called for each lane in turn."""

    def call(*arguments: Register) -> Register:
        code, start = arguments[0].code, b"double (" + b"double, " * len(arguments)
        versions = exported("scipy.special.cython_special", name)
        code.module.addresses[f"scipy.{name}"] = next(at for kind, at in versions.items() if kind.startswith(start))
        doubles = [x.astype(_DOUBLE) for x in arguments]
        # Cython adds a flag to the parameters, which these functions ignore.
        return code.call(f"scipy.{name}", [*doubles, code.literal(0, INT)], _DOUBLE, pure=True).astype(
            arguments[0].dtype
        )

    return functools.partial(_lane_by_lane, name, call)


def _lane_by_lane(name: str, call: Callable[..., Register], *arguments: Register) -> Register:
    x = arguments[0]
    if x.lanes == 1:
        return call(*arguments)
    wrapper, module = f"{name}.{x.suffix}", x.code.module
    if wrapper not in module.definitions:
        code = Function(module, wrapper, [(x.dtype, x.lanes)] * len(arguments), x.type)
        spills = [code.scratch(x.lanes * x.dtype.itemsize) for _ in arguments]
        for spill, parameter in zip(spills, code.parameters, strict=True):
            spill.store(parameter)
        with code.loop(0, x.lanes) as lane:
            places = [spill.offset(lane, x.dtype) for spill in spills]
            places[0].store(call(*[place.load(x.dtype) for place in places]))
        code.finish(spills[0].load(x.dtype, x.lanes))
    return x.code.call(wrapper, arguments, x.dtype, x.lanes, pure=True)


def exp(x: Register) -> Register:
    limit = 105 if _is_single(x) else 746
    power, rest = _split_exponential(_clamp(x, -limit, limit))
    # Two factors reach the subnormal numbers and infinity, which a single one cannot.
    half = power >> 1
    return (rest + 1) * _two_to(half) * _two_to(power - half)


def expm1(x: Register) -> Register:
    power, rest = _split_exponential(_clamp(x, -40, 89 if _is_single(x) else 710))
    half = _two_to(power - 1)
    result = half.multiply_add(rest, half - 0.5) * 2
    return (abs(x) < 1e-20).select(x, result)


def tanh(x: Register) -> Register:
    power, rest = _split_exponential(_clamp(abs(x) * 2, None, 40))
    scale = _two_to(power)
    grown = scale.multiply_add(rest, scale - 1)
    return _divide(grown, grown + 2).intrinsic("copysign", x)


def _divide(a: Register, b: Register) -> Register:
    """For a divisor far from zero and infinity. A GPU's own division branches, so no two could overlap."""
    if not (a.code.machine.triple.startswith("nvptx") and _is_single(a)):
        return a / b
    inverse = a.code.call("llvm.nvvm.rcp.approx.ftz.f", [b], b.dtype, pure=True)
    return (-(a * inverse)).multiply_add(b, a).multiply_add(inverse, a * inverse)


def sigmoid(x: Register) -> Register:
    small = exp(-abs(x))
    return _divide((x >= 0).select(1, small), small + 1)


def log(x: Register) -> Register:
    info = np.finfo(x.dtype)
    subnormal = x < info.tiny
    bits = subnormal.select(x * 2.0**info.nmant, x).viewed("i")
    power = (bits - x.like(math.sqrt(0.5)).viewed("i")) >> info.nmant
    count = power.astype(np.dtype(np.int32)).astype(x.dtype) - subnormal.select(x.like(info.nmant), 0)
    result = _reduced_log(count, (bits - (power << info.nmant)).viewed("f") - 1)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _reduced_log(power: Register, f: Register) -> Register:
    """The logarithm of 2**power · (1 + f), where 1 + f is between √½ and √2. That of 1 + f is 2·artanh(s)."""
    s = f / (f + 2)
    series = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if _is_single(f) else 10)])
    high, low = _pieces(_LOG_TWO, f.dtype, 2)
    return power.multiply_add(high, power.multiply_add(low, s.multiply_add(series - f, f)))


def log1p_of_fraction(x: Register) -> Register:
    """For x from 0 to 1, which needs no special case and one division."""
    is_large = x > math.sqrt(2) - 1
    return _reduced_log(is_large.select(x.like(1), 0), is_large.select(x.multiply_add(0.5, -0.5), x))


def log1p(x: Register) -> Register:
    whole = x + 1
    # The second term puts back what rounding 1 + x lost.
    correction = ((whole > 0) & (whole < math.inf)).select((x - (whole - 1)) / whole, 0)
    return whole.equals(1).select(x, log(whole) + correction)


def sin(x: Register) -> Register:
    return x.equals(0).select(x, _circular(x, 0, "sin"))


def cos(x: Register) -> Register:
    return _circular(x, 1, "cos")


def arctan2(y: Register, x: Register) -> Register:
    if x.lanes == 1:
        return from_libm("atan2")(y, x)
    is_steep = abs(y) > abs(x)
    small, large = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = small.equals(large).select(large.equals(0).select(x.like(0), 1), small / large)
    is_wide = ratio > math.sqrt(2) - 1  # Then measure from the diagonal.
    t = is_wide.select((ratio - 1) / (ratio + 1), ratio)
    series = _polynomial(t * t, [-((-1) ** k) / (2 * k + 3) for k in range(9 if _is_single(x) else 20)])
    angle = (t * (t * t)).multiply_add(series, t) + is_wide.select(x.like(math.pi / 4), 0)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return (x.viewed("i") < 0).select(math.pi - angle, angle).intrinsic("copysign", y)


def power(base: Register, exponent: Register) -> Register:
    if not _is_single(base) or base.lanes == 1:
        return from_libm("pow")(base, exponent)
    result = exp(log(base.astype(_DOUBLE)) * exponent.astype(_DOUBLE)).astype(base.dtype)
    ordinary = (base > 0) & (base < math.inf) & (abs(exponent) < math.inf)
    return _unless_any(~(ordinary | (base.equals(0) & (exponent > 0))), result, "pow", base, exponent)


def erf(x: Register) -> Register:
    if not _is_single(x):
        return from_libm("erf")(x)
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(7)]
    return (abs(x) < 0.5).select(x * _polynomial(x * x, terms), (1 - _tail(abs(x))).intrinsic("copysign", x))


def erfc(x: Register) -> Register:
    if not _is_single(x):
        return from_libm("erfc")(x)
    tail = _tail(abs(x))
    return (x < 0).select(2 - tail, tail)


def _tail(x: Register) -> Register:
    """erfc in single precision, for x that is not negative."""
    x = _clamp(x, None, 10.5)
    high = (x.viewed("i") & -4096).viewed("f")  # Its square is exact.
    lost = (high - x) * (high + x)
    t = 2 / (x + 2)
    return exp(-(high * high)) * (
        _polynomial(lost, [1, 1, 1 / 2, 1 / 6, 1 / 24]) * t * _polynomial(t - 0.5, _tail_series())
    )


@functools.cache
def _tail_series() -> list[float]:
    """erfc(x)·exp(x²)/t as a polynomial in t - ½, where t = 2 / (2 + x), fitted at Chebyshev's points."""
    t = 0.58 + 0.42 * np.cos(np.pi * (np.arange(11) + 0.5) / 11)
    values = [math.erfc(2 / each - 2) * math.exp((2 / each - 2) ** 2) / each for each in t]
    return list(np.linalg.solve(np.vander(t - 0.5, increasing=True), values))


def _circular(x: Register, quarter_turns: int, name: str) -> Register:
    single = _is_single(x)
    count, quadrant = _nearest_multiple(x, 2 / math.pi)
    r = x
    for piece in _pieces(_HALF_PI, x.dtype, 4):
        r = count.multiply_add(-piece, r)
    square, terms = r * r, 4 if single else 8
    odd = (r * square).multiply_add(
        _polynomial(square, [-((-1) ** k) / math.factorial(2 * k + 3) for k in range(terms)]), r
    )
    even = _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in range(terms + 2)])
    quadrant = quadrant + quarter_turns
    value = (quadrant & 1).equals(0).select(odd, even)
    return _unless_any(abs(x) > (4e3 if single else 1e8), (quadrant & 2).equals(0).select(value, -value), name, x)


def _unless_any(awkward: Register, usual: Register, name: str, *arguments: Register) -> Register:
    """The usual result, but the C library's in the lanes that are awkward, if there are any."""
    code, result = usual.code, Phi(usual)
    with code.when(awkward.in_any_lane(), [result]):
        result.value = awkward.select(from_libm(name)(*arguments), usual)
    return result.value


def _split_exponential(x: Register) -> tuple[Register, Register]:
    """An integer n and a small r, such that exp(x) = 2**n · (1 + r)."""
    count, whole = _nearest_multiple(x, 1 / math.log(2))
    for piece in _pieces(_LOG_TWO, x.dtype, 2):
        x = count.multiply_add(-piece, x)
    series = _polynomial(x, [1 / math.factorial(k) for k in range(2, 8 if _is_single(x) else 14)])
    return whole, (x * x).multiply_add(series, x)


def _nearest_multiple(x: Register, inverse: float) -> tuple[Register, Register]:
    """x·inverse rounded, as a float and as an integer. Adding a huge number pushes the fraction out of its bits."""
    huge = x.like(1.5 * 2.0 ** np.finfo(x.dtype).nmant)
    shifted = x.multiply_add(inverse, huge)
    return shifted - huge, shifted.viewed("i") - huge.viewed("i")


@functools.cache
def _pieces(value: Fraction, dtype: np.dtype, count: int) -> list[float]:
    """Floats that add up to a constant. All but the last have so few bits that their multiples are exact."""
    pieces = []
    for _ in range(count - 1):
        scale = 2 ** ((np.finfo(dtype).nmant + 1) // 2 - math.frexp(value)[1])
        pieces.append(round(value * scale) / scale)
        value -= Fraction(pieces[-1])
    return [*pieces, float(value)]


def _two_to(power: Register) -> Register:
    info = np.finfo(f"f{power.dtype.itemsize}")
    return ((power + (info.maxexp - 1)) << info.nmant).viewed("f")


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.multiply_add(x, coefficient)
    return result


def _clamp(x: Register, low: float | None, high: float) -> Register:
    """NaN stays NaN."""
    x = (x > high).select(high, x)
    return x if low is None else (x < low).select(low, x)


def _is_single(x: Register) -> bool:
    return x.dtype.itemsize == 4
