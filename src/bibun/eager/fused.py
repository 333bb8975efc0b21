"""Makes a library function one node of an eager graph, by tracing it once for each signature.

A small call then runs straight-line NumPy code, with the same arithmetic and none of the bookkeeping. A large one runs
generated kernels. Up to a limit on signatures, which of the two depends on the shapes alone, so that a run can be
repeated bit for bit.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.levels import innermost
from bibun.ops.primitive import PLAIN

Function = TypeVar("Function", bound=Callable[..., Any])

LARGE = 1 << 16
"""The elements, in all arrays together, from which compiling a pass or two over them pays within hundreds of calls."""
_WARM = 3
_MOST_SIGNATURES = 64
"""A function whose shapes keep changing is not traced beyond this many times."""
_QUIET = frozenset(["ignore", "warn"])
_SETTINGS = (type(None), bool, int, float, str)


def fused(native_from: float = LARGE / 4) -> Callable[[Function], Function]:
    """For a function of arrays and plain settings that reads and changes nothing else, and returns new arrays."""

    def decorate(function: Any) -> Any:
        known: dict[tuple, Any] = {}
        counts = [0, 0]
        """Of the small signatures and of the large, so that many small ones leave room for a large one."""
        visits: dict[tuple, int] = {}

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if innermost():
                return function(*args, **kwargs)
            signature: list[Any] = [*kwargs]
            operands = []
            for value in (*args, *kwargs.values()) if kwargs else args:
                data = value._value if isinstance(value, Variable) and not value.level else value
                if type(data) in PLAIN:
                    operands.append(value)
                    signature.append((data.shape, data.dtype))
                elif value is data and (type(value) in _SETTINGS or _is_shape(value)):
                    # As numbers, -0.0 would equal 0.0, and NaN would not equal itself.
                    signature.append((type(value), value.hex() if type(value) is float else value))
                else:
                    return function(*args, **kwargs)
            primitive = known.get(key := tuple(signature))
            if primitive is None:
                if len(visits) > 16 * _MOST_SIGNATURES:
                    visits.clear()
                visits[key] = visits.get(key, 0) + 1
                is_large = sum(each.size for each in operands) >= native_from
                if (is_large or visits[key] >= _WARM) and counts[is_large] < _MOST_SIGNATURES:
                    counts[is_large] += 1
                    primitive = known[key] = _traced(function, args, kwargs, operands, is_large)
            if not primitive or (primitive.native and traps_errors()):
                return function(*args, **kwargs)
            return primitive(*operands, saved=[])

        return call

    return decorate


def traps_errors() -> bool:
    """Whether the user has asked NumPy to stop at an overflow or a NaN, which generated code would not do."""
    return not _QUIET.issuperset(np.geterr().values())


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and all(type(each) is int for each in value)


def _traced(function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Any], native: bool) -> Any:
    from bibun.eager.calls import trace_call  # Importing a layer should not load the compiler.

    def on_arrays(*arrays: Any) -> Any:
        given = iter(arrays)
        values = [next(given) if any(value is x for x in operands) else value for value in (*args, *kwargs.values())]
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return trace_call(function.__name__.lstrip("_"), on_arrays, operands, native)
