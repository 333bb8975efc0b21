"""Which tape, if any, is being recorded. Prints, loops and branches join it even when no operand is traced."""

from contextvars import ContextVar
from typing import Any

import numpy as np

from bibun.ops.modes import Setting, mode
from bibun.ops.primitive import Primitive, Value, Wrapper

_running: ContextVar[Any] = mode("running", None)

running_trace = _running.get
"""The innermost open `Trace`, or None. Its `lift(value)` gives the same value as one of its own traced arrays."""


def recording(trace: Any) -> Setting[Any]:
    return Setting(_running, trace)


class Retrace(Exception):
    """Raised by native code, which has then done nothing, if the trace has assumed too much of a loop."""


class Recorded(Primitive):
    """A primitive that joins the running trace even when its operands are constants, or belong to an outer one."""

    def __call__(self, *operands: Value, **params: Any) -> Value:
        trace = running_trace()
        if trace is None or any(isinstance(x, Wrapper) and x.level >= trace.level for x in operands):
            return super().__call__(*operands, **params)
        return trace.lift(np.False_).apply(self, operands, params)
