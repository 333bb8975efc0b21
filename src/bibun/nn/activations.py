"""Nonlinearities."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from bibun.eager.fused import LARGE, fused
from bibun.nn.checks import expect_choice, setting
from bibun.nn.module import Module
from bibun.nn.precision import at_least_float32
from bibun.ops import elementwise
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.extrema import reduce_max
from bibun.ops.functions.ufuncs import write
from bibun.ops.operands import array_operand, float_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, reduce_sum

_GELU_FORMS = ("none", "tanh")


def relu(input: Any, inplace: bool = False) -> Value:
    """`max(x, 0)`, with a slope of 0 at 0."""
    x = array_operand(input)
    return deliver(_relu(x) if x.size >= LARGE else elementwise.relu(x), input, inplace)


def sigmoid(input: Any) -> Value:
    """`1 / (1 + exp(-x))`."""
    x = float_operand(input)
    return _sigmoid(x) if x.size >= LARGE else elementwise.sigmoid(x)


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


@fused()
@at_least_float32
def softmax(input: Any, dim: int | None = None, *, axis: int | None = None) -> Value:
    """Probabilities along an axis, given as PyTorch's `dim` or NumPy's `axis`."""
    x = float_operand(input)
    along = _axis("Softmax", x, dim, axis)
    powers = np.exp(below_peak(x, along))
    # One division a row, here and in the backward pass, rather than one an element.
    return powers * (1 / reduce_sum(powers, axes=(along,), keepdims=True))


@fused()
@at_least_float32
def log_softmax(input: Any, dim: int | None = None, *, axis: int | None = None) -> Value:
    """The logarithm of `softmax`, which stays finite where a probability rounds to 0."""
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
