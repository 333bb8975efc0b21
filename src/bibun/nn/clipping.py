"""Gradient clipping, to be called between `backward` and the optimizer's step."""

import functools
import math
from collections.abc import Iterable

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops import ranks
from bibun.ops.complex_parts import squared_size
from bibun.ops.primitive import Value


def clip_grad_norm_(
    parameters: Variable | Iterable[Variable], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Value:
    """Scale the gradients so that their joint norm is at most `max_norm`. Returns the norm that they had."""
    _check_bound("max_norm", max_norm)
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be positive or inf, but got {norm_type}.")
    gradients = _gradients(parameters)
    if not gradients:
        return np.float32(0)
    # The square of a float16 overflows from 256 on.
    wide = [each.astype(np.float32) if each.dtype == np.float16 else each for each in gradients]
    if order == math.inf:
        norm = functools.reduce(np.maximum, [np.max(np.abs(gradient)) for gradient in wide])
    elif order == 2:
        norm = np.sqrt(sum(np.sum(squared_size(gradient)) for gradient in wide))
    else:
        norm = sum(np.sum(np.abs(gradient) ** order) for gradient in wide) ** (1 / order)
    if error_if_nonfinite and not np.isfinite(norm):
        raise RuntimeError(f"the gradients' norm is {norm}, so they cannot be clipped; lower the learning rate.")
    scale = np.minimum(max_norm / (norm + 1e-6), 1)
    for gradient, widened in zip(gradients, wide, strict=True):
        gradient *= scale.astype(widened.dtype)
    return norm


def clip_grad_value_(parameters: Variable | Iterable[Variable], clip_value: float) -> None:
    """Limit each element of each gradient, or both parts of a complex one, to [-clip_value, clip_value]."""
    _check_bound("clip_value", clip_value)
    for gradient in _gradients(parameters):
        for part in (gradient.real, gradient.imag) if gradient.dtype.kind == "c" else [gradient]:
            part[...] = np.minimum(np.maximum(part, -clip_value), clip_value)


def _gradients(parameters: Variable | Iterable[Variable]) -> list[Value]:
    listed = [parameters] if isinstance(parameters, Variable) else list(parameters)
    if not listed:
        raise ValueError("there are no parameters to clip; pass model.parameters(), freshly called.")
    if wrong := [type(each).__name__ for each in listed if not isinstance(each, Variable)]:
        raise TypeError(f"clipping needs parameters, such as model.parameters(), but got a {wrong[0]}.")
    unique = {id(each): each for each in listed}.values()
    ranks.job.average_gradients(list(unique))  # It is the whole batch's gradient that is clipped, not one rank's.
    return [parameter.grad.data for parameter in unique if parameter.grad is not None and parameter.size]


def _check_bound(name: str, bound: Value) -> None:
    if isinstance(bound, int | float) and not bound >= 0:
        raise ValueError(f"{name} must be at least 0, but got {bound}.")
