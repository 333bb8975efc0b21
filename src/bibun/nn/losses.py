"""Losses. A prediction and its target must have one shape: broadcasting them is nearly always a mistake."""

import math
from typing import Any

import numpy as np

from bibun.eager.fused import fused
from bibun.nn.activations import below_peak, log_softmax
from bibun.nn.checks import (
    expect_broadcast,
    expect_choice,
    expect_fraction,
    expect_shape,
    integers,
    is_off,
    on_input,
    setting,
)
from bibun.nn.module import Module
from bibun.nn.precision import at_least_float32
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.gathering import check_index, gather, require
from bibun.ops.operands import array_operand, float_operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, as_shape, reduce_sum

_REDUCTIONS = ("mean", "sum", "none")
_LOG_FLOOR = -100
_LEAST_VARIANCE = 1e-12


@fused()
@at_least_float32
def mse_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Value:
    """The squared error. Given a `weight` for each element, the mean divides by their sum."""
    x, y = _pair("mse_loss", input, target)
    return _reduce_by_weight("mse_loss", np.square(x - y), weight, reduction)


@fused()
@at_least_float32
def l1_loss(input: Any, target: Any, *, reduction: str = "mean", weight: Any = None) -> Value:
    """The absolute error. Given a `weight` for each element, the mean divides by their sum."""
    x, y = _pair("l1_loss", input, target)
    return _reduce_by_weight("l1_loss", abs(x - y), weight, reduction)


@fused()
@at_least_float32
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0, weight: Any = None) -> Value:
    """Half the squared error up to `delta`, and linear beyond it. As in PyTorch, the mean divides by the count."""
    require(delta > 0, "huber_loss expects a positive delta.")
    x, y = _pair("huber_loss", input, target)
    losses = _rounded_size(x - y, delta) * setting(delta, x)
    return _reduce("huber_loss", _weighted("huber_loss", "weight", losses, weight), reduction)


@fused()
@at_least_float32
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Value:
    """The Huber loss divided by its threshold, `beta`."""
    require(beta >= 0, "smooth_l1_loss expects a beta of 0 or more.")
    x, y = _pair("smooth_l1_loss", input, target)
    return _reduce("smooth_l1_loss", _rounded_size(x - y, beta), reduction)


@fused()
@at_least_float32
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Value:
    """The loss of logits of shape (batch, classes, ...), against integer labels or class probabilities."""
    name = "cross_entropy"
    x, axis = _scores(name, input)
    target, weight = array_operand(target), _class_weights(name, weight, x, axis)
    smoothing = expect_fraction(name, "label_smoothing", label_smoothing)
    smoothing = setting(smoothing, x)
    if target.shape == x.shape and target.dtype.kind == "f":
        if ignore_index is not None and ignore_index >= 0:
            raise ValueError(f"{name} cannot use ignore_index with class probabilities; give integer labels.")
        if not is_off(smoothing):
            target = target * (1 - smoothing) + smoothing / x.shape[axis]
        return _reduce(name, -_sum_classes(log_softmax(x, axis) * target, weight, axis), reduction)

    labels, counted = _labels(name, target, x, axis, ignore_index)
    shifted = below_peak(x, axis)
    log_total = np.log(reduce_sum(np.exp(shifted), axes=(axis,), keepdims=False))
    losses = log_total - _pick(shifted, labels, axis)
    weights = None if weight is None else gather(weight, labels)
    if weights is not None:
        losses = losses * weights
    if not is_off(smoothing):
        spread = _sum_classes(np.expand_dims(log_total, axis) - shifted, weight, axis)
        losses = losses * (1 - smoothing) + spread * (smoothing / x.shape[axis])
    return _reduce_labelled(name, losses, counted, weights, reduction)


@fused()
@at_least_float32
def nll_loss(
    input: Any, target: Any, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Value:
    """The negative log likelihood of integer labels, given log probabilities of shape (batch, classes, ...)."""
    name = "nll_loss"
    x, axis = _scores(name, input)
    labels, counted = _labels(name, target, x, axis, ignore_index)
    weights = None if weight is None else gather(_class_weights(name, weight, x, axis), labels)
    losses = -_pick(x, labels, axis)
    return _reduce_labelled(name, losses if weights is None else losses * weights, counted, weights, reduction)


@fused()
@at_least_float32
def binary_cross_entropy(input: Any, target: Any, weight: Any = None, *, reduction: str = "mean") -> Value:
    """The loss of probabilities. As in PyTorch, each logarithm stops at -100, and the slope at ±1e12."""
    name = "binary_cross_entropy"
    x, y = _pair(name, input, target)
    require(
        (x >= 0) & (x <= 1) & (y >= 0) & (y <= 1),
        f"{name} expects input and target between 0 and 1; for logits use binary_cross_entropy_with_logits.",
    )
    # Near 0 and 1 the slope is PyTorch's, (x - y) / 1e-12, so that a certain, wrong prediction can still recover.
    fixed = stop_gradient(x)
    is_certain = fixed * (1 - fixed) < _LEAST_VARIANCE
    slope = where(is_certain, stop_gradient(x - y) / _LEAST_VARIANCE, 0)
    steep, x = slope * (x - fixed), where(is_certain, fixed, x)
    log_yes = where(x == 0, _LOG_FLOOR, np.maximum(np.log(where(x == 0, 1, x)), _LOG_FLOOR))
    log_no = where(x == 1, _LOG_FLOOR, np.log1p(where(x == 1, 0, -x)))
    return _reduce(name, _weighted(name, "weight", (y - 1) * log_no - y * log_yes + steep, weight), reduction)


@fused()
@at_least_float32
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Value:
    """The loss of `sigmoid(input)`, without its rounding. `pos_weight` scales the part due to positive targets."""
    name = "binary_cross_entropy_with_logits"
    x, y = _pair(name, input, target)
    surprise = np.logaddexp(-x, 0)
    if pos_weight is not None:
        surprise = surprise * (1 - y + _weighted(name, "pos_weight", y, pos_weight))
    return _reduce(name, _weighted(name, "weight", (1 - y) * x + surprise, weight), reduction)


@fused()
@at_least_float32
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Value:
    """The divergence of `target` from the log probabilities `input`. The usual definition is `"batchmean"`."""
    expect_choice("kl_div", "a reduction", reduction, (*_REDUCTIONS, "batchmean"))
    x, y = _pair("kl_div", input, target)
    losses = np.exp(y) * (y - x) if log_target else y * where(y == 0, 0, np.log(where(y == 0, 1, y)) - x)
    if reduction == "batchmean":
        return losses.sum() / (x.shape[0] if x.shape else 1)
    return _reduce("kl_div", losses, reduction)


@fused()
@at_least_float32
def gaussian_nll_loss(
    input: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6, reduction: str = "mean"
) -> Value:
    """The negative log likelihood of `target`, for the mean `input`. The variance may lack the last axis."""
    name = "gaussian_nll_loss"
    x, y = _pair(name, input, target)
    variance = as_dtype(array_operand(var), x.dtype)
    if variance.shape == x.shape[:-1] and x.shape:
        variance = variance[..., None]
    require(expect_broadcast(name, "a var", variance, x.shape) >= 0, f"{name} expects var to be 0 or more.")
    # The floor passes the gradient on, so that a variance below it can still grow.
    fixed = stop_gradient(variance)
    variance = where(fixed < eps, variance - fixed + setting(eps, x), variance)
    losses = 0.5 * (np.log(variance) + np.square(x - y) / variance)
    return _reduce(name, losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction)


@fused()
@at_least_float32
def poisson_nll_loss(
    input: Any, target: Any, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
) -> Value:
    """The negative log likelihood of the counts in `target`. `full` adds Stirling's formula for `log(target!)`."""
    x, y = _pair("poisson_nll_loss", input, target)
    losses = np.exp(x) - y * x if log_input else x - y * np.log(x + setting(eps, x))
    if full:
        counts = where(y > 1, y, 1)
        losses = losses + where(y > 1, counts * np.log(counts) - counts + 0.5 * np.log(2 * math.pi * counts), 0)
    return _reduce("poisson_nll_loss", losses, reduction)


def _pair(name: str, input: Any, target: Any) -> tuple[Value, Value]:
    x, y = float_operand(input), array_operand(target)
    if x.shape != y.shape:
        raise ValueError(
            f"{name} got input of shape {x.shape} and a target of shape {y.shape}; reshape one to match the other."
        )
    return x, y if y.dtype.kind == "f" else as_dtype(y, x.dtype)


def _rounded_size(error: Value, radius: Any) -> Value:
    """The absolute error, with a parabola in place of its corner."""
    size, radius = abs(error), setting(radius, error)
    return where(size < radius, np.square(error) * (0.5 / (radius + (radius == 0))), size - 0.5 * radius)


def _reduce(name: str, losses: Value, reduction: str) -> Value:
    if expect_choice(name, "a reduction", reduction, _REDUCTIONS) == "none":
        return losses
    total = reduce_sum(losses, axes=tuple(range(losses.ndim)), keepdims=False)
    return total if reduction == "sum" else total / losses.size


def _weighted(name: str, what: str, losses: Value, weight: Any) -> Value:
    if weight is None:
        return losses
    return losses * as_dtype(expect_broadcast(name, f"a {what}", weight, losses.shape), losses.dtype)


def _reduce_by_weight(name: str, losses: Value, weight: Any, reduction: str) -> Value:
    if weight is None:
        return _reduce(name, losses, reduction)
    weights = _weighted(name, "weight", np.ones(losses.shape, losses.dtype), weight)
    return _reduce_labelled(name, losses * weights, None, weights, reduction)


def _scores(name: str, input: Any) -> tuple[Value, int]:
    """The scores, and the axis of their classes."""
    x = float_operand(input)
    if not x.shape:
        expect_shape(name, "input", x, ("classes",), ("batch", "classes"))
    return x, min(x.ndim - 1, 1)


def _class_weights(name: str, weight: Any, x: Value, axis: int) -> Value:
    return None if weight is None else as_dtype(expect_shape(name, "a weight", weight, (x.shape[axis],)), x.dtype)


def _labels(name: str, target: Any, x: Value, axis: int, ignore_index: int | None) -> tuple[Value, Value]:
    """The checked labels, with 0 for those that are ignored, and which ones count: None if all must."""
    shape = x.shape[:axis] + x.shape[axis + 1 :]
    labels = integers(name, "labels", expect_shape(on_input(name, x), "labels", target, shape))
    counted = None
    if ignore_index is not None and (ignore_index >= 0 or labels.dtype.kind == "i"):
        counted = labels != ignore_index
        labels = labels * counted
    message = name + " got the label {index}, but there are {size} classes, numbered from 0."
    return check_index(labels, size=x.shape[axis], wrap=False, message=message), counted


def _along_classes(values: Value, x: Value, axis: int) -> Value:
    return as_shape(values, values.shape + (1,) * (x.ndim - axis - 1))


def _pick(x: Value, labels: Value, axis: int) -> Value:
    """Each label's score. A comparison fuses with the work around it, and an index would not."""
    column = as_shape(labels, (*labels.shape[:axis], 1, *labels.shape[axis:]))
    chosen = column == _along_classes(np.arange(x.shape[axis]), x, axis)
    return reduce_sum(where(chosen, x, 0), axes=(axis,), keepdims=False)


def _sum_classes(x: Value, weight: Value, axis: int) -> Value:
    return reduce_sum(x if weight is None else x * _along_classes(weight, x, axis), axes=(axis,), keepdims=False)


def _reduce_labelled(name: str, losses: Value, counted: Value, weights: Value, reduction: str) -> Value:
    """A mean is over the weights of the labels that count."""
    if counted is not None:
        losses = where(counted, losses, 0)
        weights = as_dtype(counted, losses.dtype) if weights is None else weights * counted
    if reduction != "mean" or weights is None:
        return _reduce(name, losses, reduction)
    return _reduce(name, losses, "sum") / _reduce(name, weights, "sum")


class _Loss(Module):
    reductions: tuple[str, ...] = _REDUCTIONS

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = expect_choice(type(self).__name__, "a reduction", reduction, self.reductions)


class _WeightedLoss(_Loss):
    weight: Any

    def __init__(self, weight: Any = None, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.register_buffer("weight", weight)


class MSELoss(_Loss):
    """Applies `functional.mse_loss`."""

    def forward(self, input: Any, target: Any) -> Value:
        return mse_loss(input, target, reduction=self.reduction)


class L1Loss(_Loss):
    """Applies `functional.l1_loss`."""

    def forward(self, input: Any, target: Any) -> Value:
        return l1_loss(input, target, reduction=self.reduction)


class HuberLoss(_Loss):
    """Applies `functional.huber_loss`."""

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.delta = delta

    def forward(self, input: Any, target: Any) -> Value:
        return huber_loss(input, target, self.reduction, self.delta)


class SmoothL1Loss(_Loss):
    """Applies `functional.smooth_l1_loss`."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction)
        self.beta = beta

    def forward(self, input: Any, target: Any) -> Value:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta)


class CrossEntropyLoss(_WeightedLoss):
    """Applies `functional.cross_entropy`."""

    def __init__(
        self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean", label_smoothing: float = 0.0
    ) -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index
        self.label_smoothing = expect_fraction("CrossEntropyLoss", "label_smoothing", label_smoothing)

    def forward(self, input: Any, target: Any) -> Value:
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class NLLLoss(_WeightedLoss):
    """Applies `functional.nll_loss`."""

    def __init__(self, weight: Any = None, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__(weight, reduction=reduction)
        self.ignore_index = ignore_index

    def forward(self, input: Any, target: Any) -> Value:
        return nll_loss(input, target, self.weight, ignore_index=self.ignore_index, reduction=self.reduction)


class BCELoss(_WeightedLoss):
    """Applies `functional.binary_cross_entropy`."""

    def forward(self, input: Any, target: Any) -> Value:
        return binary_cross_entropy(input, target, self.weight, reduction=self.reduction)


class BCEWithLogitsLoss(_WeightedLoss):
    """Applies `functional.binary_cross_entropy_with_logits`."""

    pos_weight: Any

    def __init__(self, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None) -> None:
        super().__init__(weight, reduction=reduction)
        self.register_buffer("pos_weight", pos_weight)

    def forward(self, input: Any, target: Any) -> Value:
        return binary_cross_entropy_with_logits(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )


class KLDivLoss(_Loss):
    """Applies `functional.kl_div`."""

    reductions = (*_REDUCTIONS, "batchmean")

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction)
        self.log_target = log_target

    def forward(self, input: Any, target: Any) -> Value:
        return kl_div(input, target, reduction=self.reduction, log_target=self.log_target)


class GaussianNLLLoss(_Loss):
    """Applies `functional.gaussian_nll_loss`."""

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)
        self.full, self.eps = full, eps

    def forward(self, input: Any, target: Any, var: Any) -> Value:
        return gaussian_nll_loss(input, target, var, self.full, self.eps, self.reduction)


class PoissonNLLLoss(_Loss):
    """Applies `functional.poisson_nll_loss`."""

    def __init__(
        self, log_input: bool = True, full: bool = False, *, eps: float = 1e-8, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction=reduction)
        self.log_input, self.full, self.eps = log_input, full, eps

    def forward(self, log_input: Any, target: Any) -> Value:
        return poisson_nll_loss(log_input, target, self.log_input, self.full, eps=self.eps, reduction=self.reduction)
