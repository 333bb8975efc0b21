"""Values as they enter and leave a transform."""

from typing import Any, Literal

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.variable import Variable
from bibun.ops.operands import Proxy, array_operand
from bibun.ops.primitive import Value, Wrapper, snapshot, type_of, zeros
from bibun.ops.shaping import as_dtype, cast, derivative_as, row_major, spread_to
from bibun.ops.views import as_array


def is_numeric(x: Any) -> bool:
    """Whether it is an array or a number that primitives take."""
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "fciub"
    return isinstance(x, Wrapper | Proxy | float | int | complex)


def entering(x: Any) -> Value:
    """An array that is not weak, and that neither the caller nor the transformed function can change for the other."""
    x = array_operand(x)
    return snapshot(as_dtype(x, x.dtype))


def leaving(x: Any, level: int) -> Value:
    """A result of the function that ran at `level`, out of any Variable that the function made itself."""
    x = array_operand(x)
    while isinstance(x, Variable) and x.level > level:
        x = x._value
    if isinstance(x, nesting.Transformed):
        x.check_running()
    return snapshot(x) if isinstance(x, Wrapper) and x.level < level else x


def fresh(x: Value, order: Literal["C", "K"] = "C") -> Value:
    """A copy for the caller to keep and to write into."""
    while isinstance(x, Variable) and x._in_transform and x.level not in nesting.running:
        x = x._value
    if not isinstance(x, Wrapper):
        return np.array(x, order=order)
    return as_array(cast(row_major(x) if order == "C" else x, dtype=x.dtype))


def fresh_derivative(derivative: Value, like: Value) -> Value:
    """As `fresh`, with zeros for None."""
    return fresh(zeros(like) if derivative is None else derivative)


def fitted(derivative: Value, like: Value) -> Value:
    """The derivative, in the shape and dtype of the value that it belongs to."""
    shape, dtype, _ = type_of(like)
    return None if derivative is None or dtype.kind not in "fc" else spread_to(derivative_as(derivative, dtype), shape)
