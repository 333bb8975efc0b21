"""Versions of the NumPy functions that never dispatch, for a second try at code that could not be traced.

With them `np.asarray(x)` passes a traced array through, and `np.zeros(n)` gives one that traced values can go into.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.capture.state.values import is_plain_array
from bibun.ops.primitive import Wrapper
from bibun.ops.recording import running_trace
from bibun.tape.tracing import Traced
from bibun.trees import flatten

_CONVERSIONS = ("array", "asarray", "asanyarray", "ascontiguousarray")
_FILLED = ("zeros", "ones", "empty", "full")
_CREATIONS = (*_FILLED, *(f"{name}_like" for name in _FILLED), "eye", "identity", "arange", "linspace")


def _lifting(function: Callable[..., Any], dispatches_by_like: bool) -> Callable[..., Any]:
    def lifted(*args: Any, **kwargs: Any) -> Any:
        wrappers = [each for each in flatten((args, kwargs))[0] if isinstance(each, Wrapper)]
        # A Variable must meet NumPy's own function, and be refused there if it would lose its gradient.
        if dispatches_by_like and wrappers and all(isinstance(each, Traced) for each in wrappers):
            kwargs.setdefault("like", wrappers[0])
        result, trace = function(*args, **kwargs), running_trace()
        is_new = is_plain_array(result) and result.flags.writeable and not any(result is each for each in args)
        return trace.lift(result) if trace is not None and is_new else result

    return lifted


LIFTED = {name: _lifting(getattr(np, name), name in (*_CONVERSIONS, "full")) for name in _CONVERSIONS + _CREATIONS}
