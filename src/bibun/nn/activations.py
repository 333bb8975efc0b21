"""Nonlinearities."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun.eager.fused import LARGE, fused
from bibun.nn.checks import expect_choice, expect_multiple, on_input, setting
from bibun.nn.module import Module
from bibun.nn.precision import at_least_float32
from bibun.ops import elementwise
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.extrema import reduce_max
from bibun.ops.functions.ufuncs import write
from bibun.ops.gathering import require
from bibun.ops.levels import innermost
from bibun.ops.operands import array_operand, float_operand
from bibun.ops.primitive import Value
from bibun.ops.random import random
from bibun.ops.shaping import as_dtype, reduce_sum

_GELU_FORMS = ("none", "tanh")


def relu(input: Any, inplace: bool = False) -> Value:
    """`max(x, 0)`, with a slope of 0 at 0."""
    x = array_operand(input)
    return deliver(_relu(x) if _is_large(x) else elementwise.relu(x), input, inplace)


def sigmoid(input: Any) -> Value:
    """`1 / (1 + exp(-x))`."""
    x = float_operand(input)
    return _sigmoid(x) if _is_large(x) else elementwise.sigmoid(x)


def tanh(input: Any) -> Value:
    """The hyperbolic tangent."""
    return elementwise.tanh(float_operand(input))


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Value:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return deliver(_leaky_relu(float_operand(input), negative_slope), input, inplace)


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Value:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return deliver(_elu(float_operand(input), alpha), input, inplace)


@fused()
def gelu(input: Any, approximate: str = "none") -> Value:
    """`x` times the normal distribution function of `x`, or with `approximate="tanh"` the form that GPT-2 uses."""
    x = float_operand(input)
    if expect_choice("GELU", "approximate", approximate, _GELU_FORMS) == "tanh":
        # 1 + tanh(z) is 2 sigmoid(2z), which does not cancel where z is negative.
        scale = 2 * math.sqrt(2 / math.pi)
        return x * elementwise.sigmoid(x * (scale + scale * 0.044715 * (x * x)))
    from scipy.special import erfc

    return 0.5 * x * as_dtype(erfc(x * -math.sqrt(0.5)), x.dtype)


def silu(input: Any, inplace: bool = False) -> Value:
    """`x * sigmoid(x)`."""
    return deliver(_silu(float_operand(input)), input, inplace)


def mish(input: Any, inplace: bool = False) -> Value:
    """`x * tanh(softplus(x))`."""
    return deliver(_mish(float_operand(input)), input, inplace)


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Value:
    """`x` limited to an interval, with a slope of 0 at its ends."""
    require(min_val <= max_val, "Hardtanh expects min_val to be at most max_val.")
    return deliver(_hardtanh(float_operand(input), min_val, max_val), input, inplace)


def hardswish(input: Any, inplace: bool = False) -> Value:
    """0 below -3, `x` above 3, and `x * (x + 3) / 6` between."""
    return deliver(_hardswish(float_operand(input)), input, inplace)


@fused()
def glu(input: Any, dim: int = -1) -> Value:
    """The first half along `dim`, times the sigmoid of the second."""
    x = float_operand(input)
    axis = normalize_axis_index(dim, x.ndim, "GLU")
    expect_multiple(on_input("GLU", x), f"the length of axis {dim}", x.shape[axis], "the number of halves", 2)
    values, gates = np.split(x, 2, axis)
    return values * elementwise.sigmoid(gates)


@fused()
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x` is above the threshold."""
    x = float_operand(input)
    beta = setting(beta, x)
    scaled = x * beta
    return where(scaled > threshold, x, np.logaddexp(scaled, 0) / beta)


@fused()
def logsigmoid(input: Any) -> Value:
    """`log(sigmoid(x))`, which stays finite for very negative `x`."""
    return -np.logaddexp(-float_operand(input), 0)


def softmax(input: Any, dim: int | None = None, *, dtype: Any = None, axis: int | None = None) -> Value:
    """Probabilities along an axis, given as PyTorch's `dim` or NumPy's `axis`. The input is first cast to `dtype`."""
    return _softmax(input if dtype is None else as_dtype(array_operand(input), np.dtype(dtype)), dim, axis)


def log_softmax(input: Any, dim: int | None = None, *, dtype: Any = None, axis: int | None = None) -> Value:
    """The logarithm of `softmax`, which stays finite where a probability rounds to 0."""
    return _log_softmax(input if dtype is None else as_dtype(array_operand(input), np.dtype(dtype)), dim, axis)


@at_least_float32
def gumbel_softmax(logits: Any, tau: float = 1, hard: bool = False, *, dim: int = -1) -> Value:
    """A differentiable draw of a class. With `hard` it is one-hot, and has the gradient of the soft draw."""
    require(tau > 0, "gumbel_softmax expects a positive tau.")
    x = float_operand(logits)
    soft = softmax((x + random.gumbel(size=x.shape, dtype=x.dtype)) / setting(tau, x), dim)
    if not hard:
        return soft
    fixed = stop_gradient(soft)
    chosen = np.argmax(fixed, dim)[..., None] == np.arange(x.shape[dim])
    return np.moveaxis(as_dtype(chosen, x.dtype), -1, dim) + (soft - fixed)


@fused()
@at_least_float32
def _softmax(input: Any, dim: int | None, axis: int | None) -> Value:
    x = float_operand(input)
    along = _axis("Softmax", x, dim, axis)
    powers = np.exp(below_peak(x, along))
    # One division a row, here and in the backward pass, rather than one an element.
    return powers * (1 / reduce_sum(powers, axes=(along,), keepdims=True))


@fused()
@at_least_float32
def _log_softmax(input: Any, dim: int | None, axis: int | None) -> Value:
    x = float_operand(input)
    along = _axis("LogSoftmax", x, dim, axis)
    shifted = below_peak(x, along)
    return shifted - np.log(reduce_sum(np.exp(shifted), axes=(along,), keepdims=True))


def below_peak(x: Value, axis: int) -> Value:
    """Shift `x` so that `exp` cannot overflow. A softmax does not depend on the shift, so it needs no gradient."""
    return x - reduce_max(stop_gradient(x), axes=(axis,), keepdims=True)


def deliver(result: Value, input: Any, inplace: bool) -> Value:
    """The result, written over the input if the caller asked for that."""
    return write(input, result) if inplace else result


def _is_large(x: Value) -> bool:
    """Whether an eager call of one operation is worth a kernel. A trace must not ask, or it holds for fewer sizes."""
    return not innermost() and x.size >= LARGE


@fused()
def _relu(x: Value) -> Value:
    return elementwise.relu(x)


@fused()
def _sigmoid(x: Value) -> Value:
    return elementwise.sigmoid(x)


@fused()
def _leaky_relu(x: Value, slope: float) -> Value:
    return where(x > 0, x, x * setting(slope, x))


@fused()
def _elu(x: Value, alpha: float) -> Value:
    positive = x > 0
    return where(positive, x, setting(alpha, x) * np.expm1(where(positive, 0, x)))


@fused()
def _silu(x: Value) -> Value:
    return x * elementwise.sigmoid(x)


@fused()
def _mish(x: Value) -> Value:
    return x * elementwise.tanh(np.logaddexp(x, 0))


@fused()
def _hardtanh(x: Value, low: float, high: float) -> Value:
    low, high = setting(low, x), setting(high, x)
    return where(x <= low, low, where(x >= high, high, x))


@fused()
def _hardswish(x: Value) -> Value:
    return where(x <= -3, 0, where(x >= 3, x, x * (x + 3) / 6))


def _axis(layer: str, x: Value, dim: int | None, axis: int | None) -> int:
    if dim is not None and axis is not None:
        raise TypeError(f"{layer} got both dim={dim} and axis={axis}; they mean the same, so give one.")
    given = axis if dim is None else dim
    if given is None and x.ndim > 2:
        raise ValueError(f"{layer} needs an axis for input of shape {x.shape}; give dim=-1 for the last.")
    return normalize_axis_index(-1 if given is None else given, x.ndim, layer)


class ReLU(Module):
    """Applies `functional.relu`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Value:
        return relu(input, self.inplace)


class Sigmoid(Module):
    """Applies `functional.sigmoid`."""

    def forward(self, input: Any) -> Value:
        return sigmoid(input)


class Tanh(Module):
    """Applies `functional.tanh`."""

    def forward(self, input: Any) -> Value:
        return tanh(input)


class LeakyReLU(Module):
    """Applies `functional.leaky_relu`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Any) -> Value:
        return leaky_relu(input, self.negative_slope, self.inplace)


class ELU(Module):
    """Applies `functional.elu`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace

    def forward(self, input: Any) -> Value:
        return elu(input, self.alpha, self.inplace)


class GELU(Module):
    """Applies `functional.gelu`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = expect_choice("GELU", "approximate", approximate, _GELU_FORMS)

    def forward(self, input: Any) -> Value:
        return gelu(input, self.approximate)


class SiLU(Module):
    """Applies `functional.silu`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Value:
        return silu(input, self.inplace)


class Mish(Module):
    """Applies `functional.mish`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Value:
        return mish(input, self.inplace)


class Hardtanh(Module):
    """Applies `functional.hardtanh`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace

    def forward(self, input: Any) -> Value:
        return hardtanh(input, self.min_val, self.max_val, self.inplace)


class Hardswish(Module):
    """Applies `functional.hardswish`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace

    def forward(self, input: Any) -> Value:
        return hardswish(input, self.inplace)


class GLU(Module):
    """Applies `functional.glu`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, input: Any) -> Value:
        return glu(input, self.dim)


class Softplus(Module):
    """Applies `functional.softplus`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold

    def forward(self, input: Any) -> Value:
        return softplus(input, self.beta, self.threshold)


class LogSigmoid(Module):
    """Applies `functional.logsigmoid`."""

    def forward(self, input: Any) -> Value:
        return logsigmoid(input)


class _AlongAxis(Module):
    def __init__(self, dim: int | None = None, *, axis: int | None = None) -> None:
        super().__init__()
        self.dim, self.axis = dim, axis


class Softmax(_AlongAxis):
    """Applies `functional.softmax`."""

    def forward(self, input: Any) -> Value:
        return softmax(input, self.dim, axis=self.axis)


class LogSoftmax(_AlongAxis):
    """Applies `functional.log_softmax`."""

    def forward(self, input: Any) -> Value:
        return log_softmax(input, self.dim, axis=self.axis)
