"""Real frames in place of interpreted ones, so that tracebacks, warnings and logs show the user's lines."""

import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from bibun.tape.tracing import CompileError

_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


def caller_at(frame: Any, line: int) -> Callable[..., Any]:
    """A function of a callee, arguments and keywords, which makes that call as if from a line of a frame's code."""
    if frame is None:
        return types.FunctionType(_CALL, {})
    code = _CALL.replace(co_filename=frame.code.co_filename, co_name=frame.code.co_name, co_firstlineno=line)
    return types.FunctionType(code, frame.globals)


def with_frames(error: BaseException, frames: Sequence[tuple[Any, int]]) -> BaseException:
    """The error as if it had left these frames, at these lines, the innermost first."""
    tail = None if isinstance(error, CompileError) else users_part(error.__traceback__)
    for frame, line in frames:
        tail = types.TracebackType(tail, caller_at(frame, line)(sys._getframe, (), {}), -1, line)
    return error.with_traceback(tail)


def users_part(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """What follows the last frame of capture's own."""
    found = traceback
    while traceback is not None:
        frame, has_run, traceback = traceback.tb_frame, traceback.tb_lasti >= 0, traceback.tb_next
        is_caller = has_run and frame.f_code.co_code == _CALL.co_code
        if is_caller or str(frame.f_globals.get("__package__")).startswith(str(__package__)):
            found = traceback
    return found
