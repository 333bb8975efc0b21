"""Real frames in place of interpreted ones, so that tracebacks, warnings and logs show the user's lines."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from bibun.tape.tracing import CompileError

_CALL = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
_CALL_IN_SCOPE = compile("__call()", "", "eval")


def caller_at(frame: Any, line: int) -> Callable[..., Any]:
    """A function of a callee, arguments and keywords, which makes that call as if from a line of a frame's code."""
    if frame is None:
        return types.FunctionType(_CALL, {})
    code = _CALL.replace(co_filename=frame.code.co_filename, co_name=frame.code.co_name, co_firstlineno=line)
    return types.FunctionType(code, frame.globals)


class InScope:
    """Makes a call as if from a frame's present line, with some of its local variables."""

    def __init__(self, name: str, frame: Any) -> None:
        self.__name__, self._globals = name, frame.globals
        self._code = _CALL_IN_SCOPE.replace(co_filename=frame.code.co_filename, co_firstlineno=frame.line)

    def __call__(self, names: dict[str, Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return eval(self._code, self._globals, {**names, "__call": functools.partial(function, *args, **kwargs)})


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
        if is_caller or str(frame.f_globals.get("__package__")).startswith("bibun.capture"):
            found = traceback
    return found
