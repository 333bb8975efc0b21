"""Layers that standardise their input over a batch, a group of channels or the last axes."""

import math
from typing import Any

import numpy as np

from bibun.eager.fused import fused
from bibun.nn import init
from bibun.nn.checks import (
    Pattern,
    Size,
    as_tuple,
    expect_count,
    expect_multiple,
    expect_shape,
    float_dtype,
    on_input,
    setting,
)
from bibun.nn.dense import new_parameter
from bibun.nn.module import Module
from bibun.nn.precision import at_least_float32
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.operands import float_operand
from bibun.ops.primitive import Shape, Value, Wrapper
from bibun.ops.shaping import as_shape, reduce_sum


@at_least_float32
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Value:
    """Standardise each channel. In `training`, use the batch's statistics and move the running ones towards them."""
    layer = "BatchNorm"
    x = _with_channels(layer, input)
    axes = (0, *range(2, x.ndim))
    if training and math.prod(x.shape[axis] for axis in axes) < 2:
        raise ValueError(
            f"{layer} needs more than one value a channel when training, but got input of shape {x.shape}; "
            "call eval() to predict, or drop a last batch of one."
        )
    return _by_channel(layer, x, axes, running_mean, running_var, weight, bias, training, momentum, eps)


@at_least_float32
def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: float = 1e-5,
) -> Value:
    """Standardise each channel of each example. The running statistics move towards the mean of the examples'."""
    layer = "InstanceNorm"
    x = _with_channels(layer, input)
    if use_input_stats and math.prod(x.shape[2:]) < 2:
        raise ValueError(f"{layer} needs more than one value in each example's channel, but got shape {x.shape}.")
    axes = tuple(range(2, x.ndim))
    return _by_channel(layer, x, axes, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)


def _by_channel(
    layer: str,
    x: Value,
    axes: Shape,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    eps: float,
) -> Value:
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError(f"{layer} needs both running_mean and running_var, or neither of them with training=True.")
    _check_eps(layer, eps, positive=True)
    given = {"running_mean": running_mean, "running_var": running_var, "a weight": weight, "a bias": bias}
    mean, variance, weight, bias = (_per_channel(layer, what, value, x) for what, value in given.items())
    if training:
        y, mean, variance = _by_batch_statistics(x, axes, weight, bias, eps)
        if running_mean is not None:
            if 0 not in axes:
                mean, variance = _mean(mean, (0,)), _mean(variance, (0,))
            count = math.prod(x.shape[axis] for axis in axes)
            _track(running_mean, mean, momentum)
            _track(running_var, stop_gradient(variance) * (count / (count - 1)), momentum)
        return y
    return _by_running_statistics(x, mean, variance, weight, bias, eps)


@fused()
def _by_batch_statistics(x: Value, axes: Shape, weight: Value, bias: Value, eps: float) -> tuple[Value, Value, Value]:
    mean, centred, variance = _moments(x, axes)
    return _scaled(centred, variance, weight, bias, eps), mean, variance


@fused()
def _by_running_statistics(x: Value, mean: Value, variance: Value, weight: Value, bias: Value, eps: float) -> Value:
    return _scaled(x - mean, variance, weight, bias, eps)


def _scaled(centred: Value, variance: Value, weight: Value, bias: Value, eps: float) -> Value:
    return _affine(centred, (1 if weight is None else weight) / np.sqrt(variance + setting(eps, centred)), bias)


@fused()
@at_least_float32
def layer_norm(input: Any, normalized_shape: Size, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    """Standardise over the last axes, which have `normalized_shape`."""
    x, axes, weight, bias = _last_axes("LayerNorm", input, normalized_shape, weight, bias)
    _check_eps("LayerNorm", eps)
    return _affine(_standardise(x, axes, eps), weight, bias)


@fused()
@at_least_float32
def rms_norm(input: Any, normalized_shape: Size, weight: Any = None, eps: float | None = None) -> Value:
    """Divide by the root mean square over the last axes. `eps` defaults to that of the dtype computed in."""
    x, axes, weight, _ = _last_axes("RMSNorm", input, normalized_shape, weight, None)
    eps = float(np.finfo(x.dtype).eps) if eps is None else eps
    _check_eps("RMSNorm", eps)
    return _affine(x * (1 / np.sqrt(_mean(np.square(x), axes) + setting(eps, x))), weight, None)


@fused()
@at_least_float32
def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Value:
    """Standardise each example over each group of channels."""
    layer = "GroupNorm"
    x = _with_channels(layer, input)
    expect_multiple(on_input(layer, x), "the channels", x.shape[1], "num_groups", num_groups)
    _check_eps(layer, eps)
    groups = as_shape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    settings = (_per_channel(layer, "a weight", weight, x), _per_channel(layer, "a bias", bias, x))
    weight, bias = (
        each if each is None else as_shape(each, (*groups.shape[1:3], *each.shape[1:])) for each in settings
    )
    return as_shape(_affine(_standardise(groups, tuple(range(2, groups.ndim)), eps), weight, bias), x.shape)


@at_least_float32
def normalize(input: Any, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Value:
    """Divide by the `p`-norm along `dim`, or by `eps` where that is larger."""
    x = float_operand(input)
    return x / np.maximum(np.linalg.norm(x, p, dim, keepdims=True), setting(eps, x))


@at_least_float32
def cosine_similarity(x1: Any, x2: Any, dim: int = 1, eps: float = 1e-8) -> Value:
    """The cosine of the angle between vectors along `dim`. The two broadcast, and each norm is at least `eps`."""
    first, second = np.broadcast_arrays(float_operand(x1), float_operand(x2))
    return np.sum(normalize(first, 2, dim, eps) * normalize(second, 2, dim, eps), dim)


def _check_eps(layer: str, eps: Any, positive: bool = False) -> None:
    """Zero is of use with fixed statistics, where a network has been folded or exported."""
    if (fits := eps > 0 if positive else eps >= 0) is not True:
        given = "" if isinstance(eps, Wrapper) else f", but got {eps}"
        require(fits, f"{layer} needs eps {'above 0' if positive else 'of 0 or more'}{given}.")


def _mean(x: Value, axes: Shape) -> Value:
    return reduce_sum(x, axes=axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Value, axes: Shape) -> tuple[Value, Value, Value]:
    """The mean, `x` less the mean, and the variance."""
    # Subtract the mean first: E[x²] - E[x]² cancels to nothing in float32.
    mean = _mean(x, axes)
    # The variance about any fixed point, less that point's squared offset, has all the same derivatives. Here the
    # offset is zero, and the backward pass need not sum the variance's gradient over the elements again.
    fixed = stop_gradient(mean)
    return mean, x - mean, _mean(np.square(x - fixed), axes) - np.square(mean - fixed)


def _standardise(x: Value, axes: Shape, eps: float) -> Value:
    _, centred, variance = _moments(x, axes)
    return centred * (1 / np.sqrt(variance + setting(eps, x)))


def _affine(x: Value, weight: Value, bias: Value) -> Value:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _track(running: Any, statistic: Value, momentum: Any) -> None:
    if getattr(running, "dtype", np.dtype(object)).kind != "f":
        raise TypeError("BatchNorm updates running_mean and running_var in place, so they must be arrays of floats.")
    running[...] = (
        stop_gradient(running) * (1 - momentum) + as_shape(stop_gradient(statistic), running.shape) * momentum
    )


def _with_channels(layer: str, input: Any, channels: int | str = "channels") -> Value:
    x = float_operand(input)
    return expect_shape(layer, "input", x, ("batch", channels, *x.shape[2:]))


def _per_channel(layer: str, what: str, values: Any, x: Value) -> Value:
    if values is None:
        return None
    values = expect_shape(on_input(layer, x), what, values, x.shape[1:2])
    return as_shape(values, values.shape + (1,) * (x.ndim - 2))


def _normalized_shape(layer: str, sizes: Size) -> Shape:
    shape = as_tuple(sizes)
    if not shape:
        raise ValueError(f"{layer} expects normalized_shape to have at least one axis.")
    return tuple([expect_count(layer, "normalized_shape", n) for n in shape])


def _last_axes(layer: str, input: Any, sizes: Size, weight: Any, bias: Any) -> tuple[Value, Shape, Value, Value]:
    shape = _normalized_shape(layer, sizes)
    x = expect_shape(layer, "input", float_operand(input), (..., *shape))
    weight = None if weight is None else expect_shape(layer, "a weight", weight, shape)
    bias = None if bias is None else expect_shape(layer, "a bias", bias, shape)
    return x, tuple(range(x.ndim - len(shape), x.ndim)), weight, bias


class _Normalization(Module):
    def __init__(self, shape: Shape, eps: Any, affine: bool, bias: bool, dtype: Any) -> None:
        super().__init__()
        self.eps = eps
        self.weight = new_parameter(shape, dtype, affine)
        self.bias = new_parameter(shape, dtype, affine and bias)
        _Normalization.reset_parameters(self)

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1), (self.bias, 0)):
            if parameter is not None:
                init.constant_(parameter, value)


class _BatchNorm(_Normalization):
    spatial: tuple[Pattern, ...]
    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        dtype: Any = None,
        bias: bool = True,
    ) -> None:
        self.num_features = expect_count(type(self).__name__, "num_features", num_features)
        _check_eps(type(self).__name__, eps, positive=True)
        super().__init__((num_features,), eps, affine, bias, dtype)
        self.momentum, self.affine, self.track_running_stats = momentum, affine, track_running_stats
        for name, start in (
            ("running_mean", np.zeros(num_features, float_dtype(dtype))),
            ("running_var", np.ones(num_features, float_dtype(dtype))),
            ("num_batches_tracked", np.zeros((), np.int64)),
        ):
            self.register_buffer(name, start if track_running_stats else None)

    def reset_running_stats(self) -> None:
        if self.running_mean is not None:
            self.running_mean[...], self.running_var[...], self.num_batches_tracked[...] = 0, 1, 0

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.reset_running_stats()

    def forward(self, input: Any) -> Value:
        patterns = [("batch", self.num_features, *axes) for axes in self.spatial]
        x = expect_shape(type(self).__name__, "input", input, *patterns)
        if self.running_mean is None or (self.training and not self.track_running_stats):
            return batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        # Without a momentum, the running statistics are the plain mean over all batches.
        momentum = 1 / (self.num_batches_tracked + 1) if self.momentum is None else self.momentum
        y = batch_norm(
            x, self.running_mean, self.running_var, self.weight, self.bias, self.training, momentum, self.eps
        )
        if self.training:
            self.num_batches_tracked[...] = self.num_batches_tracked + 1
        return y


class BatchNorm1d(_BatchNorm):
    """Standardises each channel of (batch, channels) or (batch, channels, length)."""

    spatial = ((), ("length",))


class BatchNorm2d(_BatchNorm):
    """Standardises each channel of (batch, channels, height, width)."""

    spatial = (("height", "width"),)


class BatchNorm3d(_BatchNorm):
    """Standardises each channel of (batch, channels, depth, height, width)."""

    spatial = (("depth", "height", "width"),)


class _InstanceNorm(_BatchNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        dtype: Any = None,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, dtype=dtype, bias=bias)

    def forward(self, input: Any) -> Value:
        one = (self.num_features, *self.spatial[0])
        x = expect_shape(type(self).__name__, "input", input, ("batch", *one), one)
        batch = x[None] if x.ndim == len(one) else x
        own = self.training or not self.track_running_stats
        momentum = 0.0 if self.momentum is None else self.momentum
        y = instance_norm(batch, self.running_mean, self.running_var, self.weight, self.bias, own, momentum, self.eps)
        return as_shape(y, x.shape)


class InstanceNorm1d(_InstanceNorm):
    """Standardises each channel of each example in (batch, channels, length)."""

    spatial = (("length",),)


class InstanceNorm2d(_InstanceNorm):
    """Standardises each channel of each example in (batch, channels, height, width)."""

    spatial = (("height", "width"),)


class InstanceNorm3d(_InstanceNorm):
    """Standardises each channel of each example in (batch, channels, depth, height, width)."""

    spatial = (("depth", "height", "width"),)


class LayerNorm(_Normalization):
    """Standardises over the last axes, which have `normalized_shape`."""

    def __init__(
        self,
        normalized_shape: Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape = _normalized_shape("LayerNorm", normalized_shape)
        super().__init__(self.normalized_shape, eps, elementwise_affine, bias, dtype)
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Any) -> Value:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_Normalization):
    """Divides by the root mean square over the last axes."""

    def __init__(
        self, normalized_shape: Size, eps: float | None = None, elementwise_affine: bool = True, *, dtype: Any = None
    ) -> None:
        self.normalized_shape = _normalized_shape("RMSNorm", normalized_shape)
        super().__init__(self.normalized_shape, eps, elementwise_affine, False, dtype)
        self.elementwise_affine = elementwise_affine

    def forward(self, input: Any) -> Value:
        return rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(_Normalization):
    """Standardises each example over each of `num_groups` groups of channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        dtype: Any = None,
        bias: bool = True,
    ) -> None:
        self.num_channels = expect_count("GroupNorm", "num_channels", num_channels)
        expect_multiple("GroupNorm", "num_channels", num_channels, "num_groups", num_groups)
        super().__init__((num_channels,), eps, affine, bias, dtype)
        self.num_groups, self.affine = num_groups, affine

    def forward(self, input: Any) -> Value:
        x = _with_channels("GroupNorm", input, self.num_channels)
        return group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class CosineSimilarity(Module):
    """Applies `functional.cosine_similarity`."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim, self.eps = dim, eps

    def forward(self, x1: Any, x2: Any) -> Value:
        return cosine_similarity(x1, x2, self.dim, self.eps)
