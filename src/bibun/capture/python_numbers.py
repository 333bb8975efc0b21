"""Where a traced array that stands for a Python number, such as the result of `item`, would not act as one."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.capture.segments import TooLarge
from bibun.capture.values import Symbol, stands_for_numpy
from bibun.ops.gathering import require
from bibun.ops.primitive import Wrapper
from bibun.ops.recording import running_trace
from bibun.tape.intervals import interval_of, is_bounded
from bibun.tape.tape import Node, constant, subtapes
from bibun.tape.tracing import user_site

_DIVIDING = ("__truediv__", "__floordiv__", "__mod__", "__divmod__")
_ESTIMATES = {
    **{f"__{name}__": getattr(operator, name) for name in ("add", "sub", "mul", "pow", "floordiv", "neg", "abs")},
    "__lshift__": lambda number, places: number * 2.0**places,
}
"""The operators under which integers can overflow, as functions of floats."""
_SMALL_STEP = 2**16
_TOO_LONG = "a Python integer needs more than the 64 bits that compiled code gives it. Use floats, or work outside."


def is_python_number(value: Any) -> bool:
    return stands_for_numpy(value) and value.weak


def needs_python(method: str, left: Any, right: Any) -> bool:
    """Whether a tape cannot give what the operator does: a long integer, a complex power, or anything of a list's."""
    values = [x.value if type(x) is Symbol else x for x in (left, right)]
    kinds = {x.eager_type() if is_python_number(x) else type(x) for x in values}
    if not any(map(is_python_number, values)):  # NumPy compares an array with anything, element by element.
        return any(map(stands_for_numpy, values)) and not kinds.isdisjoint((str, bytes, type(None)))
    if not kinds.isdisjoint((list, tuple)) or any(type(x) is int and abs(x) >= 2**63 for x in values):
        return True
    if method == "__pow__":
        return kinds <= {bool, int, float}
    return method in ("__mul__", "__lshift__") and kinds <= {bool, int, str, bytes}


def exponent_like_python(base: Any, exponent: Any) -> Any:
    """Python gives a float for an integer to a negative power, where NumPy raises."""
    are_integers = all(type(x) is int or (is_python_number(x) and x.dtype.kind == "i") for x in (base, exponent))
    if not are_integers or interval_of(exponent)[0] >= 0:
        return exponent
    if interval_of(exponent)[1] <= 0:
        return 1.0 * exponent
    _raise_if(exponent < 0, TooLarge, "an integer is raised to a negative power. Make it a float.")
    return abs(exponent)


def check_like_python(method: str, operands: tuple[Any, ...], result: Any, *, in_body: bool) -> None:
    """Raise at run time where Python would, and where an integer has wrapped round."""
    left, right = operands[0], operands[-1]
    if method in _DIVIDING:
        _raise_if(right == 0, ZeroDivisionError, "division by zero")
    elif method == "__pow__" and (left == 0) is not False and (right < 0) is not False:
        _raise_if(np.logical_and(left == 0, right < 0), ZeroDivisionError, "division by zero")
    elif method in ("__lshift__", "__rshift__"):
        _raise_if(right < 0, ValueError, "negative shift count")
    if result.dtype.kind == "f" and method == "__pow__":
        _check_power(left, right, result)
    elif result.dtype.kind == "i" and method in _ESTIMATES and not _is_safe(method, operands, result, in_body):
        # One that has wrapped is off by 2**64 or more, which no rounding of the estimate can hide.
        has_wrapped = np.abs(_ESTIMATES[method](*(1.0 * x for x in operands)) - result) > 2.0**62
        _raise_if(has_wrapped, TooLarge, _TOO_LONG)


def _is_safe(method: str, operands: tuple[Any, ...], result: Any, in_body: bool) -> bool:
    """A loop that counts in small steps, or changes a sign, would not overflow in years, so it is spared the check."""
    if method == "__floordiv__":
        return in_body or interval_of(operands[1])[0] >= 0
    is_step = method in ("__add__", "__sub__") and any(max(map(abs, interval_of(x))) < _SMALL_STEP for x in operands)
    return is_bounded(result) or (in_body and (is_step or len(operands) == 1))


def holds_huge(nodes: Sequence[Node]) -> bool:
    """Whether a constant is so near the largest integer that a loop's small steps could overflow it."""
    values = (node.params["value"] for node in nodes if node.primitive is constant and node.type.dtype == np.int64)
    is_huge = any(each.size and max(int(each.max()), -int(each.min())) > 2**62 for each in values)
    return is_huge or any(holds_huge(tape.nodes) for node in nodes for tape in subtapes(node))


def _check_power(base: Any, exponent: Any, result: Any) -> None:
    if type(exponent) is not int:
        _raise_if((base < 0) & (exponent != np.floor(exponent)), TooLarge, "a power is complex. Use np.power.")
    if isinstance(exponent, Wrapper) or not 0 <= exponent <= 1:
        _raise_if(np.isinf(result) & np.isfinite(base) & np.isfinite(exponent), OverflowError, "result out of range")


def _raise_if(fails: Any, error: type[Exception], problem: str) -> None:
    """The check goes on the innermost trace, so that a branch that is not taken skips it."""
    if fails is not False:
        require(~running_trace().lift(fails), f"{user_site()}: {problem}", error)
