"""Keeps float16 out of sums and squares, which overflow at 65,504."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype

Arguments = ParamSpec("Arguments")
_HALF = np.dtype(np.float16)


def at_least_float32(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """If the first argument is float16, compute in float32, and round the result once."""
    first = function.__code__.co_varnames[0]

    @functools.wraps(function)
    def widened(*args: Any, **kwargs: Any) -> Value:
        x = args[0] if args else kwargs.get(first)
        if getattr(x, "dtype", None) != _HALF:
            return function(*args, **kwargs)
        wide = as_dtype(x, np.dtype(np.float32))
        call: Callable[..., Value] = function
        result = call(wide, *args[1:], **kwargs) if args else call(**{**kwargs, first: wide})
        # An array of wider floats would have promoted the result anyway.
        arrays = [each for each in (*args, *kwargs.values()) if getattr(each, "shape", ())]
        promoted = any(each.dtype.kind == "f" and each.dtype != _HALF for each in arrays)
        return result if promoted else as_dtype(result, _HALF)

    return widened
