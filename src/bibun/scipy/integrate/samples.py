"""Integrals of sampled values."""

from typing import Any

import numpy as np
import scipy.integrate

from bibun.ops.operands import array_operand, operand
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype
from bibun.scipy.rows import stands_for


def _values_and_steps(y: Any, x: Any, dx: Any, axis: int) -> tuple[Value, Value]:
    """Both with the axis of integration last."""
    y = array_operand(y)
    values = np.moveaxis(y, axis, -1)
    if x is None:
        return values, operand(dx)
    x = array_operand(x)
    if x.ndim not in (1, y.ndim):
        raise ValueError("If given, shape of x must be 1-D or the same as y.")
    points = x if x.ndim == 1 else np.moveaxis(x, axis, -1)
    if points.shape[-1] != values.shape[-1]:
        raise ValueError("If given, length of x along axis must be the same as y.")
    return values, np.diff(points)


@stands_for(scipy.integrate.trapezoid)
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Value:
    y, steps = _values_and_steps(y, x, dx, axis)
    return np.sum(steps * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@stands_for(scipy.integrate.cumulative_trapezoid)
def cumulative_trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None) -> Value:
    y, steps = _values_and_steps(y, x, dx, axis)
    if not y.shape[-1]:
        raise ValueError("At least one point is required along `axis`.")
    sums = np.cumsum(steps * (y[..., 1:] + y[..., :-1]) / 2.0, -1)
    if initial is not None:
        if initial != 0:
            raise ValueError("`initial` must be `None` or `0`.")
        sums = np.concatenate([np.zeros((*sums.shape[:-1], 1), sums.dtype), sums], -1)
    return np.moveaxis(sums, -1, axis)


@stands_for(scipy.integrate.simpson)
def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Value:
    y, steps = _values_and_steps(y, x, dx, axis)
    count = y.shape[-1]
    if count < 3:
        return np.sum(steps * (y[..., 1:] + y[..., :-1]) / 2.0, -1)
    # Some of SciPy's releases widen single precision, for some counts and spacings.
    ones = np.ones(5 if count % 2 else 4, y.dtype)
    y = as_dtype(
        y, scipy.integrate.simpson(ones, x=None if x is None else np.arange(len(ones), dtype=steps.dtype)).dtype
    )
    end = count - 1 + count % 2
    first, middle, last = y[..., 0 : end - 2 : 2], y[..., 1 : end - 1 : 2], y[..., 2:end:2]
    if x is None:
        total = np.sum(first + 4.0 * middle + last, -1) * (steps / 3.0)
        return total if count % 2 else total + steps * (5 * y[..., -1] + 8 * y[..., -2] - y[..., -3]) / 12
    a, b = steps[..., 0 : end - 1 : 2], steps[..., 1 : end - 1 : 2]
    parabolas = first * (2.0 - _ratio(b, a)) + middle * (a + b) * _ratio(a + b, a * b) + last * (2.0 - _ratio(a, b))
    total = np.sum((a + b) / 6.0 * parabolas, -1)
    if count % 2:
        return total
    # The interval that is left over lies under the parabola through the last three points.
    a, b = steps[..., -2], steps[..., -1]
    total = total + _ratio(b * (2 * b + 3 * a), 6 * (a + b)) * y[..., -1] + _ratio(b * (b + 3 * a), 6 * a) * y[..., -2]
    return total - _ratio(b**3, 6 * a * (a + b)) * y[..., -3]


def _ratio(top: Value, bottom: Value) -> Value:
    """Zero where points coincide, as in SciPy."""
    return np.where(bottom == 0, 0.0, top / np.where(bottom == 0, 1, bottom))
