"""The book's functions. Each takes variables or arrays, and gives a variable."""

import math
import operator
from typing import Any

import numpy as np

from bibun.dezero.core import Function as Function
from bibun.dezero.core import Variable, data_of
from bibun.dezero.functions_conv import average_pooling as average_pooling
from bibun.dezero.functions_conv import col2im as col2im
from bibun.dezero.functions_conv import conv2d as conv2d
from bibun.dezero.functions_conv import conv2d_simple as conv2d_simple
from bibun.dezero.functions_conv import deconv2d as deconv2d
from bibun.dezero.functions_conv import im2col as im2col
from bibun.dezero.functions_conv import pooling as pooling
from bibun.dezero.functions_conv import pooling_simple as pooling_simple
from bibun.dezero.modes import Config, is_tracing
from bibun.dezero.operands import on_variables
from bibun.dezero.utils import sum_to as _sum_to
from bibun.eager.fused import LARGE, fused
from bibun.nn import activations, dropping, losses, normalization
from bibun.nn.checks import expect_fraction
from bibun.ops.functions.products import dot
from bibun.ops.operands import array_operand, float_operand, without_derivatives
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype

sin, cos, tanh, exp, log = map(on_variables, (np.sin, np.cos, np.tanh, np.exp, np.log))
add, sub, mul, div = map(on_variables, (operator.add, operator.sub, operator.mul, operator.truediv))
neg = on_variables(operator.neg)


@on_variables
def rsub(x0: Any, x1: Any) -> Value:
    return x1 - x0


@on_variables
def pow(x: Any, c: Any) -> Value:
    return x**c


# Shapes.


@on_variables
def reshape(x: Any, shape: Any) -> Value:
    return np.reshape(x, shape)


@on_variables
def transpose(x: Any, axes: Any = None) -> Value:
    return np.transpose(x, axes)


@on_variables
def get_item(x: Any, slices: Any) -> Value:
    return x[slices]


@on_variables
def expand_dims(x: Any, axis: int) -> Value:
    return np.expand_dims(x, axis)


@on_variables
def flatten(x: Any) -> Value:
    """Join all the axes but the first."""
    return x.reshape(x.shape[0], math.prod(x.shape[1:]))


@on_variables
def broadcast_to(x: Any, shape: Any) -> Value:
    return np.broadcast_to(x, shape)


sum_to = on_variables(_sum_to)


# Reductions.


@on_variables
def sum(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return np.sum(x, axis, keepdims=keepdims)


@on_variables
def average(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return np.mean(x, axis, keepdims=keepdims)


@on_variables
def max(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return np.max(x, axis, keepdims=keepdims)


@on_variables
def min(x: Any, axis: Any = None, keepdims: bool = False) -> Value:
    return np.min(x, axis, keepdims=keepdims)


# The parts of a network.


@on_variables
def matmul(x: Any, W: Any) -> Value:
    return dot(x, W)


@on_variables
@fused(8 * LARGE)
def linear(x: Any, W: Any, b: Any = None) -> Value:
    return dot(x, W) if b is None else dot(x, W) + b


@on_variables
def embed_id(x: Any, W: Any) -> Value:
    """The rows of `W` that `x` names."""
    return array_operand(W)[without_derivatives(x)]


@on_variables
def clip(x: Any, x_min: Any, x_max: Any) -> Value:
    """An element that is exactly at a bound keeps its whole gradient."""
    return np.where(x > x_max, x_max, np.where(x < x_min, x_min, x))


@on_variables
def sigmoid(x: Any) -> Value:
    return activations.sigmoid(x)


@on_variables
def relu(x: Any) -> Value:
    return activations.relu(x)


@on_variables
def leaky_relu(x: Any, slope: float = 0.2) -> Value:
    return activations.leaky_relu(x, slope)


@on_variables
def softmax(x: Any, axis: int = 1) -> Value:
    return activations.softmax(x, axis)


@on_variables
def log_softmax(x: Any, axis: int = 1) -> Value:
    return activations.log_softmax(x, axis)


@on_variables
def dropout(x: Any, dropout_ratio: float = 0.5) -> Value:
    """The mask comes from NumPy's global generator, as in the book; in compiled code, from `bb.random`."""
    if not Config.train or is_tracing():
        return dropping.dropout(x, dropout_ratio, Config.train)
    expect_fraction("dropout", "a ratio", dropout_ratio)
    x = float_operand(x)
    kept = np.asarray(np.random.rand(*x.shape) > dropout_ratio)
    return x * kept / x.dtype.type(1 - dropout_ratio or 1)


@on_variables
def batch_norm(x: Any, gamma: Any, beta: Any, mean: Any, var: Any, decay: float = 0.9, eps: float = 2e-5) -> Value:
    """Standardise each channel. While training, `mean` and the unbiased `var` are updated in place."""
    x, mean, var = float_operand(x), data_of(mean), data_of(var)
    if not Config.train or x.ndim < 2 or x.size != x.shape[1]:
        return normalization.batch_norm(x, mean, var, gamma, beta, Config.train, 1 - decay, eps)
    # The book allows a batch of one value, which is its own mean and has no variance.
    own = x.reshape(-1)
    y = normalization.batch_norm(x, own, np.zeros(own.shape, own.dtype), gamma, beta, eps=eps)
    mean[...] = decay * mean + (1 - decay) * without_derivatives(own)
    var *= decay
    return y


# Losses. Each divides by the length of the batch, not by the number of elements.


@on_variables
@fused()
def mean_squared_error(x0: Any, x1: Any) -> Value:
    difference = x0 - x1
    return _per_example((difference**2).sum(), difference)


@on_variables
def softmax_cross_entropy(x: Any, t: Any) -> Value:
    return losses.cross_entropy(x, without_derivatives(t).reshape(-1), ignore_index=None)


@on_variables
def sigmoid_cross_entropy(x: Any, t: Any) -> Value:
    return _per_example(losses.binary_cross_entropy_with_logits(x, _targets_for(x, t), reduction="sum"), x)


@on_variables
def binary_cross_entropy(p: Any, t: Any) -> Value:
    return _per_example(losses.binary_cross_entropy(p, _targets_for(p, t), reduction="sum"), p)


def accuracy(y: Any, t: Any) -> Variable:
    """The share of rows whose largest score is at their label. It has no gradient."""
    labels = without_derivatives(t)
    correct = without_derivatives(y).argmax(axis=1).reshape(labels.shape) == labels
    return Variable(correct.mean(), requires_grad=False)


def _per_example(total: Value, batch: Value) -> Value:
    return total / batch.shape[0] if batch.shape else total


def _targets_for(x: Value, t: Any) -> Value:
    t = array_operand(t)
    return as_dtype(t if t.ndim == x.ndim else t.reshape(x.shape), float_operand(x).dtype)


mean, batch_nrom = average, batch_norm  # The second is the book's own spelling.
linear_simple, sigmoid_simple, softmax_simple = linear, sigmoid, softmax
mean_squared_error_simple, softmax_cross_entropy_simple = mean_squared_error, softmax_cross_entropy
