"""Calls of another library's functions, such as SciPy's, that have a row in the dialect."""

import contextlib
import inspect
import os
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.interpreter.following import Follower
from bibun.capture.interpreter.frames import Abort
from bibun.capture.interpreter.operands import Opaque
from bibun.capture.interpreter.operators import carries_gradient
from bibun.dialect.table import Row, wrappers_in
from bibun.ops.conversions import ConversionError
from bibun.ops.registry import LOADERS, Unsupported
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError, refusals, user_site


def call_library(machine: Follower, row: Row, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What the implementation declines or does not support, the library itself does at a cut."""
    given = [_as_array(machine, x) for x in args]
    named = {name: _as_array(machine, x) for name, x in kwargs.items()}
    try:
        if row.is_followed:
            result = machine.call(row.implementation, given, named)
        else:
            result = _call_natively(machine, row, given, named)
    except Unsupported as error:
        if not machine.heap.can_cut() or _needs_derivative(machine, [*given, *named.values()]):
            raise
        try:
            return machine.unknown(row.callee, args, kwargs)
        except CompileError:  # A function among the arguments holds a value that needs a derivative.
            (refusals.get() or []).clear()
            raise error from None
    return machine.unknown(row.callee, args, kwargs) if result is NotImplemented else result


def is_in_library(function: Any) -> bool:
    """Whether it is a function or a class of a library that has rows."""
    return isinstance(function, FunctionType | type) and str(function.__module__).partition(".")[0] in LOADERS


def needs_plain_data(function: Any, site: Site | None) -> CompileError:
    return CompileError(
        f"{function.__module__.partition('._')[0]}.{function.__qualname__} needs plain data, so it cannot take a value "
        "that is differentiated, batched or inside a native loop. Write it with NumPy's functions, or as a bb.Function "
        "with its own derivative.",
        site,
    )


def refuse_own_arithmetic(operand: Any, site: Site | None) -> None:
    """Of an operand such as a pandas Series or an xarray DataArray, beside a transform's value."""
    if hasattr(kind := type(operand), "to_numpy"):
        raise CompileError(
            f"the {kind.__module__.partition('.')[0]} {kind.__name__} has arithmetic of its own, which cannot take a "
            "value that is differentiated or batched. Use its .to_numpy(), in the order that you mean.",
            site,
        )


def follow_without_row(machine: Follower, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Some of the library's other functions are plain NumPy. The rest fail deep inside, and are then named."""
    site = user_site()
    try:
        if _uses_array_api(function) and any(x.level > 0 for x in wrappers_in([*args, *kwargs.values()])):
            with contextlib.suppress(Opaque):
                return machine.natively(function, *machine.prepare((args, kwargs), lift=True))
        return machine.follow(function, args, kwargs, is_library=False)
    except (Abort, TypeError) as caught:
        error = caught.error if isinstance(caught, Abort) else caught
        if type(error) not in (CompileError, ConversionError, Unsupported):
            raise
        named = needs_plain_data(function, site)
        named.__cause__ = error.with_traceback(None)  # Its frames are the interpreter's own.
        raise (Abort(named) if isinstance(caught, Abort) else named) from error


def _uses_array_api(function: Any) -> bool:
    """Whether SciPy would compute it with bibun's own functions. One that draws numbers must not run just once."""
    if not os.environ.get("SCIPY_ARRAY_API"):
        return False
    is_generic = "array_namespace" in getattr(inspect.unwrap(function), "__globals__", ())
    return is_generic and inspect.signature(function).parameters.keys().isdisjoint({"rng", "random_state"})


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
