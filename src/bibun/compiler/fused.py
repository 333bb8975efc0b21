"""Makes a library function one node of an eager graph, by tracing it once for each signature.

A small call then runs straight-line NumPy code, with the same arithmetic and none of the bookkeeping. A large one runs
generated kernels. Up to a limit on signatures, which of the two depends on the shapes alone, so that a run can be
repeated bit for bit.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.ops.levels import innermost
from bibun.ops.primitive import PLAIN

Function = TypeVar("Function", bound=Callable[..., Any])

LARGE = 1 << 16
"""The elements, in all arrays together, from which compiling pays within some tens of calls."""
_WARM = 3
_MOST_SIGNATURES = 64
"""A function whose shapes keep changing is not traced beyond this many times."""
_SETTINGS = (type(None), bool, int, float, str)
_updates: dict[Hashable, Callable[..., Any]] = {}


def fused(native_from: float = LARGE) -> Callable[[Function], Function]:
    """For a function of arrays and plain settings that reads and changes nothing else, and returns new arrays."""

    def decorate(function: Any) -> Any:
        known: dict[tuple, Any] = {}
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
            if primitive is None and len(known) < _MOST_SIGNATURES:
                if len(visits) > 16 * _MOST_SIGNATURES:
                    visits.clear()
                visits[key] = visits.get(key, 0) + 1
                is_large = sum(each.size for each in operands) >= native_from
                if is_large or visits[key] >= _WARM:
                    primitive = known[key] = _traced(function, args, kwargs, operands, is_large)
            return primitive(*operands, saved=[]) if primitive else function(*args, **kwargs)

        return call

    return decorate


def in_place(function: Callable[..., None], key: Hashable, *arrays: Any) -> None:
    """Call a function that writes into some of its arrays, as kernels if it can be. `key` says what it computes."""
    if not innermost() and all(type(x) in PLAIN and x.dtype.char in "fd" for x in arrays):
        key = (key, *((x.shape, x.dtype) for x in arrays))
        if key not in _updates and len(_updates) < 4 * _MOST_SIGNATURES:
            from bibun.compiler.fused_calls import trace_update

            _updates[key] = trace_update(function, arrays)
        if key in _updates and _updates[key](*map(np.asarray, arrays)) is None:
            return
    function(*arrays)


def _is_shape(value: Any) -> bool:
    return type(value) is tuple and all(type(each) is int for each in value)


def _traced(function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Any], native: bool) -> Any:
    from bibun.compiler.fused_calls import trace_call

    def on_arrays(*arrays: Any) -> Any:
        given = iter(arrays)
        values = [next(given) if any(value is x for x in operands) else value for value in (*args, *kwargs.values())]
        return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return trace_call(function.__name__.lstrip("_"), on_arrays, operands, native)
