"""Calls a user's model, in the dialect or as it stands."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.ops import recording
from bibun.ops.calling import call_user
from bibun.ops.primitive import Value, Wrapper

_MOST_NODES = 20_000  # A Python loop over the points would take minutes to compile, and runs uncompiled instead.


def call(function: Callable[..., Any], x: Value, values: Sequence[Value]) -> Value:
    with dialect.nan_outside_domains():
        curve = dialect.call(_on_a_copy, function, x, *values)
    if (trace := recording.running_trace()) is not None and len(trace.nodes) > _MOST_NODES:
        raise TypeError("the model is too long to compile.")
    return np.stack(curve) if isinstance(curve, list | tuple) else curve


def call_plainly(function: Callable[..., Any], x: Any, values: Sequence[Value]) -> np.ndarray:
    """On NumPy's own arrays and numbers, and with SciPy's own functions, as `curve_fit` would call it."""
    curve = function(x.copy() if is_array(x) else x, *map(np.float64, values))
    if curve is None:
        raise TypeError("the model returns None; return the curve.")
    return np.asarray(curve) * np.float64(1)


def is_array(x: Any) -> bool:
    """Any other x, such as a table or a dict, goes to the model as it is."""
    return isinstance(x, np.ndarray | Wrapper)


def _on_a_copy(function: Callable[..., Any], x: Value, *values: Value) -> Value:
    """The model gets a copy of x, since `x -= center` is a common first line."""
    return call_user(function, dialect.promotable(x.copy()) if is_array(x) else x, *values)
