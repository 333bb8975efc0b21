"""Where a traced array that stands for a Python number, such as the result of `item`, would not act as one."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bibun.capture.assumptions import TooLarge
from bibun.capture.heap.unions import INT, has_kind, kinds_of
from bibun.capture.heap.values import Symbol, stands_for_numpy
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.path_conditions import both
from bibun.ops.primitive import Wrapper, is_complex, type_of
from bibun.ops.recording import running_trace
from bibun.tape.intervals import interval_of, is_bounded
from bibun.tape.tape import Node, constant, subtapes
from bibun.tape.tracing import Traced, user_site

_DIVIDING = ("__truediv__", "__floordiv__", "__mod__", "__divmod__")
_ESTIMATES = {
    **{f"__{name}__": getattr(operator, name) for name in ("add", "sub", "mul", "pow", "floordiv", "neg", "abs")},
    "__lshift__": lambda number, places: number * 2.0**places,
}
"""The operators under which integers can overflow, as functions of floats."""
_SMALL_STEP, _HUGE = 2**16, 2**62
_ROUNDED = "a Python integer shares a variable with floats, but no float can hold it. Make it a float."
_Failure = tuple[Any, type[Exception], str]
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


def as_complex_takes_it(left: Any, right: Any) -> Any:
    """NumPy's float64 scalar is a `float`, so a Python complex number to its left gives a Python number."""
    is_pythons = type(left) is complex or (is_python_number(left) and left.dtype.kind == "c")
    if is_pythons and stands_for_numpy(right) and right.is_scalar and right.dtype == np.float64:
        right = right.snapshot()
        right.weak = True
    return right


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
    """Raise at run time where Python would, and where an integer has wrapped round or been rounded."""
    if not (kinds := [kind for kind in kinds_of(result) if kind.weak]):
        return
    for fails, error, problem in _failures(method, operands, result, in_body):
        if fails is not False:
            _raise_if(both(has_kind(result, kinds), fails), error, problem)


def _failures(method: str, operands: tuple[Any, ...], result: Any, in_body: bool) -> Iterator[_Failure]:
    left, right = operands[0], operands[-1]
    if method in ("__lt__", "__le__", "__gt__", "__ge__") and any(map(is_complex, operands)):
        raise TypeError("Python's complex numbers have no order; compare their .real or their abs.")
    if method in _DIVIDING:
        yield right == 0, ZeroDivisionError, "division by zero"
    elif method == "__pow__" and (left == 0) is not False and (right < 0) is not False:
        yield np.logical_and(left == 0, right < 0), ZeroDivisionError, "division by zero"
    elif method in ("__lshift__", "__rshift__"):
        yield right < 0, ValueError, "negative shift count"
    if result.dtype.kind == "f":
        if method == "__pow__":
            yield from _failures_of_power(left, right, result)
        if INT in kinds_of(result) and len(operands) > 1:
            is_rounded = (np.abs(result) >= _exact_up_to(result.dtype)) | (result != np.floor(result))
            yield both(has_kind(result, [INT]), is_rounded), TooLarge, _ROUNDED
    elif result.dtype.kind == "i" and method in _ESTIMATES and not _is_safe(method, operands, result, in_body):
        # One that has wrapped is off by 2**64 or more, which no rounding of the estimate can hide.
        yield np.abs(_ESTIMATES[method](*(1.0 * x for x in operands)) - result) > 2.0**62, TooLarge, _TOO_LONG


def _exact_up_to(dtype: np.dtype) -> int:
    return 2 ** (np.finfo(dtype).nmant + 1)


def _may_exceed(value: Any, most: int) -> bool:
    """Whether it is a Python integer whose size may be above that."""
    is_integer = type(value) is int or (isinstance(value, Traced) and type_of(value) == INT)
    return is_integer and max(map(abs, interval_of(value))) > most


def require_exact(value: Any, dtype: np.dtype) -> None:
    """Of a Python integer that is about to be held as a float."""
    if dtype.kind in "fc" and isinstance(value, Traced) and _may_exceed(value, most := _exact_up_to(dtype)):
        require((value <= most) & (value >= -most), f"{user_site()}: {_ROUNDED}", TooLarge)


def require_room(value: Any) -> None:
    """Of a Python integer that enters a loop, whose small steps are not checked."""
    if isinstance(value, Traced) and _may_exceed(value, _HUGE):
        require((value <= _HUGE) & (value >= -_HUGE), f"{user_site()}: {_TOO_LONG}", TooLarge)


def comparable(left: Any, right: Any) -> tuple[Any, Any]:
    """Two numbers that compare as these do. Python compares an integer with a float exactly, where NumPy rounds it."""
    for whole, other, order in ((left, right, 1), (right, left, -1)):
        is_float = type(other) is float or (isinstance(other, Traced) and type_of(other) == type_of(0.0))
        if is_float and _may_exceed(whole, 2**53) and not (type(other) is float and not 2**53 <= abs(other) < math.inf):
            rounded, low = 1.0 * whole, whole & 0xFFFF
            error, is_tie = ((whole - low) - rounded) + low, rounded == other
            return (where(is_tie, error, rounded), where(is_tie, 0.0, other))[::order]
    return left, right


def _is_safe(method: str, operands: tuple[Any, ...], result: Any, in_body: bool) -> bool:
    """A loop that counts in small steps, or changes a sign, would not overflow in years, so it is spared the check."""
    if method == "__floordiv__":
        return in_body or interval_of(operands[1])[0] >= 0
    is_step = method in ("__add__", "__sub__") and any(max(map(abs, interval_of(x))) < _SMALL_STEP for x in operands)
    return is_bounded(result) or (in_body and (is_step or len(operands) == 1))


def holds_huge(nodes: Sequence[Node]) -> bool:
    """Whether a constant is so near the largest integer that a loop's small steps could overflow it."""
    values = (node.params["value"] for node in nodes if node.primitive is constant and node.type.dtype == np.int64)
    is_huge = any(each.size and max(int(each.max()), -int(each.min())) > _HUGE for each in values)
    return is_huge or any(holds_huge(tape.nodes) for node in nodes for tape in subtapes(node))


def _failures_of_power(base: Any, exponent: Any, result: Any) -> Iterator[_Failure]:
    if type(exponent) is not int:
        yield (base < 0) & (exponent != np.floor(exponent)), TooLarge, "a power is complex. Use np.power."
    if isinstance(exponent, Wrapper) or not 0 <= exponent <= 1:
        yield np.isinf(result) & np.isfinite(base) & np.isfinite(exponent), OverflowError, "result out of range"


def _raise_if(fails: Any, error: type[Exception], problem: str) -> None:
    """The check goes on the innermost trace, so that a branch that is not taken skips it."""
    if fails is not False:
        require(~running_trace().lift(fails), f"{user_site()}: {problem}", error)
