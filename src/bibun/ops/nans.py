"""`detect_nan`: a mode in which the first NaN raises, and the error names the line that made it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NoReturn

import numpy as np

from bibun.ops.devices import is_in_memory
from bibun.ops.modes import Setting, mode
from bibun.ops.primitive import Value, Wrapper

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), np.__file__))
_detecting: ContextVar[bool] = mode("detecting", False)

detecting = _detecting.get
"""Whether `detect_nan` is on. Compiled code has no lines to name, so it then runs eagerly."""


@contextmanager
def detect_nan() -> Iterator[None]:
    """Raise `FloatingPointError` at the first NaN, in a value or a derivative, and name the line that made it.

    It holds in this thread or task, within a `with` block or a decorated function. It is slow: use it to debug.
    """
    # Plain arrays never reach the engine, but NumPy can report on those itself.
    with Setting(_detecting, True), np.errstate(invalid="call", call=_on_invalid):
        yield


def _on_invalid(kind: str, flags: int) -> NoReturn:
    raise FloatingPointError(f"{users_line()}: an operation gave NaN, from operands outside its domain.")


def users_line() -> str:
    """The innermost running line outside bibun and NumPy. Only this mode's reports look at the stack."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith((*_LIBRARIES, "<bibun")):
        frame = frame.f_back
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def holds_nan(value: Any) -> bool:
    """Whether a value, or any of a sequence of them, is known to have a NaN in it or in a tangent."""
    if isinstance(value, list | tuple):
        return any(map(holds_nan, value))
    if not is_in_memory(value):
        return holds_nan(value.sources())
    return isinstance(value, float | np.generic | np.ndarray | Wrapper) and bool(np.any(value != value))


def check_result(operation: Any, operands: Any, result: Value) -> None:
    if holds_nan(result):
        cause = "was given a NaN" if holds_nan(operands) else "gave NaN, in its value or its tangent"
        raise FloatingPointError(f"{users_line()}: {operation} {cause}.")


def check_gradients(operation: Any, line: str | None, gradients: Any) -> None:
    """`line` is the one that called the operation, if this mode was on then."""
    if holds_nan(gradients):
        remedy = "" if line else " To learn which line called it, run the forward pass under detect_nan too."
        raise FloatingPointError(f"{line or users_line()}: the gradient of {operation} is NaN.{remedy}")
