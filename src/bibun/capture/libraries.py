"""Calls of another library's functions, such as SciPy's, that have a row in the dialect."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.following import Follower
from bibun.capture.operands import Opaque
from bibun.capture.operators import carries_gradient
from bibun.dialect.table import Row, wrappers_in
from bibun.ops.registry import Unsupported


def call_library(machine: Follower, row: Row, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the implementation declines or does not support, the library itself does at a cut."""
    given = [_as_array(machine, x) for x in args]
    named = {name: _as_array(machine, x) for name, x in kwargs.items()}
    try:
        if row.is_followed:
            result = machine.call(row.implementation, given, named)
        else:
            result = _call_natively(machine, row, given, named)
    except Unsupported:
        if not machine.heap.can_cut() or _needs_derivative(machine, [*given, *named.values()]):
            raise
        result = NotImplemented
    return machine.unknown(row.callee, args, kwargs) if result is NotImplemented else result


def _call_natively(machine: Follower, row: Row, args: list[Any], kwargs: dict[str, Any]) -> Any:
    try:
        given, named = machine.prepare((args, kwargs), lift=True)
    except Opaque:
        return NotImplemented
    function = row.implementation if wrappers_in([*given, *named.values()]) else row.callee
    return machine.natively(function, given, named, row.callee)


def _as_array(machine: Follower, value: Any) -> Any:
    """Another library's array, such as a pandas Series, is read at a cut, since no guard knows its contents."""
    is_array = machine.is_foreign(value) and hasattr(type(value), "__array__")
    return machine.call(np.asarray, (value,)) if is_array else value


def _needs_derivative(machine: Follower, values: list[Any]) -> bool:
    """Objects that the traced code made, such as sparse matrices, may hold its arrays too."""
    held = [x for value in values if not machine.heap.is_shared(value) for x in getattr(value, "__dict__", {}).values()]
    return any(x.level > 0 or (isinstance(x, Variable) and carries_gradient(x)) for x in wrappers_in([*values, *held]))
