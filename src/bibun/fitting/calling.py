"""Calls a user's model, in the dialect."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.ops import recording
from bibun.ops.calling import call_user
from bibun.ops.primitive import Value

_MOST_NODES = 20_000  # A Python loop over the points would take minutes to compile, and runs uncompiled instead.


def call(function: Callable[..., Any], x: Value, values: Sequence[Value]) -> Value:
    with dialect.nan_outside_domains():
        curve = dialect.call(_on_a_copy, function, x, *values)
    if (trace := recording.running_trace()) is not None and len(trace.nodes) > _MOST_NODES:
        raise TypeError("the model is too long to compile.")
    return np.stack(curve) if isinstance(curve, list | tuple) else curve


def _on_a_copy(function: Callable[..., Any], x: Value, *values: Value) -> Value:
    """The model gets a copy of x, since `x -= center` is a common first line."""
    return call_user(function, dialect.promotable(x.copy()), *values)
