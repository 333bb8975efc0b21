"""The ufuncs of `scipy.special`. SciPy is imported when one of its functions is first evaluated."""

import functools
import importlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.ops.elementwise import sigmoid, where
from bibun.ops.layouts import laid_out_by, on_corners
from bibun.ops.operands import float_operand
from bibun.ops.primitive import Value, type_of
from bibun.ops.registry import UFUNCS, Implementation
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import Elementwise, Slope, common_dtype, loop_dtypes

_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)
_ROOT_TWO_PI = math.sqrt(2 * math.pi)


@functools.cache
def scipy_ufunc(name: str) -> Any:
    """With SCIPY_ARRAY_API set, SciPy wraps its ufuncs in functions."""
    return inspect.unwrap(getattr(importlib.import_module("scipy.special"), name))


def _stands_for(name: str) -> Callable[[Implementation], Implementation]:
    """Register a function for SciPy's ufunc, whose choice of dtypes it then follows. Called directly, it does not."""

    def register(function: Implementation) -> Implementation:
        def dispatched(*operands: Value) -> Value:
            return function(*map(as_dtype, operands, loop_dtypes(scipy_ufunc(name), map(type_of, operands))))

        UFUNCS[name] = dispatched
        return function

    return register


def _from_scipy(name: str, *slopes: Slope) -> Elementwise:
    def evaluate(*operands: Any) -> Any:
        return scipy_ufunc(name)(*_in_floats(*operands))

    return Elementwise(evaluate, slopes, name)


def _declare(name: str, *slopes: Slope) -> Elementwise:
    return _stands_for(name)(_from_scipy(name, *slopes))


def _in_floats(*operands: Value) -> list[Value]:
    dtype = common_dtype(*map(type_of, operands))
    return [as_dtype(x, dtype if dtype.kind in "fc" else np.dtype(float)) for x in operands]


def _erfcx_slope(x: Value, y: Value) -> Value:
    # 2xy - 2/√π cancels as x grows, so the asymptotic series takes over there.
    far = x > (50 if y.dtype == np.float64 else 7)
    u = 0.5 / np.square(where(far, x, 1))
    series = u * (1 - 3 * u * (1 - 5 * u * (1 - 7 * u * (1 - 9 * u * (1 - 11 * u)))))
    return where(far, -_TWO_OVER_ROOT_PI * series, 2 * x * y - _TWO_OVER_ROOT_PI)


erf = _declare("erf", lambda x, y: _TWO_OVER_ROOT_PI * np.exp(-x * x))
erfc = _declare("erfc", lambda x, y: -_TWO_OVER_ROOT_PI * np.exp(-x * x))
erfcx = _declare("erfcx", _erfcx_slope)
erfinv = _declare("erfinv", lambda x, y: np.exp(y * y) / _TWO_OVER_ROOT_PI)
ndtri = _declare("ndtri", lambda x, y: _ROOT_TWO_PI * np.exp(0.5 * y * y))
log_ndtr = _declare("log_ndtr", lambda x, y: np.exp(-0.5 * x * x - y) / _ROOT_TWO_PI)
gamma = _declare("gamma", lambda x, y: y * digamma(x))
gammaln = _declare("gammaln", lambda x, y: digamma(x))
digamma: Elementwise = _declare("psi", lambda x, y: hurwitz_zeta(2, x))
betaln = _declare("betaln", lambda a, b, y: digamma(a) - digamma(a + b), lambda a, b, y: digamma(b) - digamma(a + b))
beta = _declare(
    "beta", lambda a, b, y: y * (digamma(a) - digamma(a + b)), lambda a, b, y: y * (digamma(b) - digamma(a + b))
)
# It is here for digamma's derivatives, in which the order is a constant.
hurwitz_zeta: Elementwise = _from_scipy("zeta", None, lambda order, x, y: -order * hurwitz_zeta(order + 1, x))
_stands_for("expit")(sigmoid)


@_stands_for("ndtr")
def ndtr(x: Value) -> Value:
    return 0.5 * erfc(float_operand(x) * -math.sqrt(0.5))


@_stands_for("logit")
def logit(x: Value) -> Value:
    x = float_operand(x)
    # Near 1/2 the logarithm's argument is near 1, and log1p keeps the digits.
    return where(x < 0.25, np.log(x / (1 - x)), np.log1p((2 * np.maximum(x, 0.125) - 1) / (1 - x)))


@_stands_for("log_expit")
def log_expit(x: Value) -> Value:
    return -np.logaddexp(0, -float_operand(x))


@_stands_for("xlogy")
def xlogy(x: Value, y: Value) -> Value:
    x, y = _in_floats(x, y)
    return _times(x, np.log(where((x == 0) & ((y <= 0) | np.isinf(y)), 1, y)))


@_stands_for("xlog1py")
def xlog1py(x: Value, y: Value) -> Value:
    x, y = _in_floats(x, y)
    return _times(x, np.log1p(where((x == 0) & ((y <= -1) | np.isinf(y)), 0, y)))


def _times(x: Value, logarithm: Value) -> Value:
    """Their product, but that SciPy's is never -0.0 where `x` is zero."""
    product = x * logarithm
    return product + where(x == 0, product.dtype.type(0), product.dtype.type(-0.0))


_PAIRS = 13
_STEP = math.sqrt(math.pi / 12)


@_stands_for("voigt_profile")
def voigt_profile(x: Value, sigma: Value, gamma: Value) -> Value:
    """The convolution of a Gaussian with a Lorentzian, by the trapezoidal rule with a term for the integrand's pole.

    This is the modified trapezoidal rule for the Faddeeva function (Matta and Reichel; Al Azah and Chandler-Wilde).
    The sum's terms are all positive, so the tails keep their relative accuracy.
    """
    x, sigma, gamma = operands = _in_floats(x, sigma, gamma)
    dtype, width = x.dtype, sigma * math.sqrt(2)
    pole_counts = (gamma < width * (math.pi / _STEP)) & (np.abs(x) < width * 28)
    scale = 1 / where(pole_counts, width, 1)
    u, v = where(pole_counts, x * scale, 0), where(pole_counts, gamma * scale, 0)

    # Of two interleaved grids, take the one whose nodes are further from the pole.
    turns = u * (1 / _STEP) - np.rint(u * (1 / _STEP))
    halves = np.abs(turns) < 0.25
    counts = np.arange(_PAIRS).reshape(-1, *(1,) * len(halves.shape))
    grids = [(counts + 0.5) * _STEP, counts * _STEP]
    weights = [np.exp(-(grid**2)) * np.where(grid == 0, 0.5, 1) * (_STEP / math.pi**1.5) for grid in grids]
    node = where(halves, *(grid.astype(dtype) for grid in grids)) * width
    weight = where(halves, *(each.astype(dtype) for each in weights))
    spike = (sigma == 0) & (gamma == 0)
    floor = where(spike, 1, gamma * gamma)
    lorentzians = gamma * np.sum(weight / (np.square(x - node) + floor) + weight / (np.square(x + node) + floor), 0)

    # The pole adds the real part of 2 exp(-z²) q / (1 + q), where z = u + iv and q = ±exp(2πiz / step).
    angle, decay = turns * (2 * math.pi), np.exp(v * (-2 * math.pi / _STEP))
    q, twist = where(halves, decay, -decay), 2 * u * v
    fraction = q * (np.cos(angle - twist) + q * np.cos(twist)) / (1 + q * (2 * np.cos(angle) + q))
    pole = np.exp((v - u) * (v + u)) * fraction * (scale * _TWO_OVER_ROOT_PI)
    profile = where(spike & (x == 0), np.inf, lorentzians + where(pole_counts, pole, 0))
    return laid_out_by(where((sigma < 0) | (gamma < 0), np.nan, profile), on_corners(np.where), *operands)
