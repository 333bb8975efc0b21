"""How the modules here take the place of SciPy's functions, methods and classes."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from bibun.capture.origins import native
from bibun.dialect.examples import watching_draws
from bibun.dialect.promotion import is_data
from bibun.dialect.table import ROWS, Function, Row, wrappers_in
from bibun.ops.conversions import ConversionError
from bibun.ops.operands import array_operand, float_operand, resolved
from bibun.ops.primitive import Value
from bibun.ops.recording import running_trace
from bibun.ops.registry import Unsupported, unsupported


def stands_for(callee: Function, *, followed: bool = False) -> Callable[[Function], Function]:
    """Declare the meaning of one of SciPy's callees for bibun's arrays. The result takes plain data too.

    The implementation gets the calls that have bibun's arrays among their arguments, or in lists there. `compile` runs
    it natively, so it may read nothing else. One that reads objects or calls functions is `followed`: it gets every
    call, and `compile` interprets it.

    SciPy's own callee gets the calls for which the implementation returns NotImplemented, and those for which it
    raises `Unsupported` although no derivative is needed.
    """

    def register(implementation: Function) -> Function:
        @functools.wraps(implementation)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            found, result = wrappers_in([*args, *kwargs.values()]), NotImplemented
            try:
                if found or followed:
                    result = implementation(*map(resolved, args), **{name: resolved(x) for name, x in kwargs.items()})
            except Unsupported as error:
                held = [x for value in (*args, *kwargs.values()) for x in getattr(value, "__dict__", {}).values()]
                if not all(map(is_data, found + wrappers_in(held))):
                    raise
                try:
                    return callee(*args, **kwargs)
                except ConversionError:  # A function among the arguments holds a value that needs a derivative.
                    raise error from None
            return watching_draws(callee)(*args, **kwargs) if result is NotImplemented else result

        replaced.__doc__ = implementation.__doc__ or f"SciPy's `{callee.__name__}`, for bibun's arrays too."
        ROWS[id(callee)] = ROWS[id(replaced)] = Row(callee, replaced, False, False, implementation, followed)
        return replaced

    return register


@native
def is_ours(*values: Any) -> bool:
    """For a `followed` implementation: whether to take a call with these values, or leave it to SciPy.

    Under `compile` a call on constants is taken too, since SciPy's would be a cut.
    """
    return running_trace() is not None or bool(wrappers_in(values))


def real_operand(x: Any, function: str) -> Value:
    """An array of floats, for a function whose rules are for real numbers alone."""
    if np.iscomplexobj(x := array_operand(x)):
        raise unsupported(f"scipy.{function} of complex numbers")
    return float_operand(x)


def refuse_options(function: str, **is_given: Any) -> None:
    """Raise for the first option that is flagged, as in `refuse_options("signal.lfilter", zi=zi is not None)`."""
    for name, flag in is_given.items():
        if flag:
            raise unsupported(f"scipy.{function} with this value of {name}")


def the_rest_of(module: ModuleType) -> Callable[[str], Any]:
    """A module's `__getattr__` that gives SciPy's own object for each public name that it lacks."""

    def look_up(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(f"module 'bibun.{module.__name__}' has no attribute {name!r}")
        return getattr(module, name)

    return look_up
