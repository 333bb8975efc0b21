"""Enters a Python function or a class's body: binds its arguments, and runs its frame."""

import builtins
import contextlib
import inspect
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

from bibun.backends.guards import MISSING, attribute
from bibun.capture.heap.values import (
    C_METHODS,
)
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.frames import Frame, Machine, program_of
from bibun.capture.interpreter.generators import Generator
from bibun.capture.origins import is_pure_python
from bibun.dialect.table import wrappers_in

_STRIDE, _FRAMES_PER_CALL = 32, 16
_lent, _lending = [0], threading.Lock()
"""By how much running traces have raised Python's limit on recursion."""


def recursion_limit() -> int:
    """As the user has set it."""
    with _lending:
        return sys.getrecursionlimit() - _lent[0]


def _lend(count: int) -> None:
    with _lending:
        sys.setrecursionlimit(sys.getrecursionlimit() + count)
        _lent[0] += count


@contextlib.contextmanager
def _more_stack(depth: int) -> Iterator[None]:
    """An interpreted call takes several of Python's frames, but only counts as one against the limit."""
    if depth > recursion_limit():
        raise RecursionError("maximum recursion depth exceeded")
    _lend(_STRIDE * _FRAMES_PER_CALL)
    try:
        yield
    finally:
        _lend(-_STRIDE * _FRAMES_PER_CALL)


class Follower(Machine):
    def is_worth_following(self, function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Another package's code is followed where a cut would fail or lose a gradient, or is seldom needed."""
        arrays = wrappers_in([*args, *kwargs.values()])
        if any(x.level > 0 for x in arrays) or (arrays and not self.heap.can_cut()):
            return True
        return bool(arrays) and is_pure_python(str(function.__globals__.get("__name__")).partition(".")[0])

    def define_class(self, body: types.FunctionType, name: str, *bases: Any, **options: Any) -> Any:
        """A plain class is private, like any object that the code makes. Python makes any other, at a cut."""
        is_plain = all(type(x) is type and type(self.lookup(x, "__init_subclass__")) in C_METHODS for x in bases)
        if options or not is_plain or program_of(body.__code__) is None:
            return self.unknown(builtins.__build_class__, (body, name, *bases), options)
        frame = Frame(self, body.__code__, body.__globals__, self.in_library, body.__closure__ or ())
        frame.run()
        named = {key: self.fix(x) if key.startswith("__") else x for key, x in frame.namespace.items()}
        methods = [
            each for each in named.values() if type(each) is types.FunctionType and not self.heap.is_shared(each)
        ]
        self.heap.definitions.update(dict.fromkeys([kind := type(name, bases, named), *methods], self.heap))
        return kind

    def follow(
        self, function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any], is_library: bool
    ) -> Any:
        heap, code, cells = self.heap, function.__code__, function.__closure__ or ()
        if heap.is_shared(function):
            if heap.is_pinned(function):
                cells = tuple(map(heap.pin, cells))
            else:
                heap.pin(heap.get(attribute, function, "__globals__"))
                cells = cells and tuple(
                    self.item(heap.get(attribute, function, "__closure__"), at) for at in range(len(cells))
                )
            if not (is_library and heap.is_pinned(function)):
                code = heap.get(attribute, function, "__code__")
        if program_of(code) is None:
            return self.unknown(function, args, kwargs)
        frame = self.frame_type(is_library)(self, code, function.__globals__, is_library, cells)
        self._bind_arguments(frame, function, args, kwargs)
        if (depth := len(self.frames) + 1) % _STRIDE:
            result = frame.run()
        else:
            with _more_stack(depth):
                result = frame.run()
        return Generator(frame) if code.co_flags & inspect.CO_GENERATOR else result

    def _bind_arguments(self, frame: Frame, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        code, values, extra = frame.code, frame.locals, {}
        count, end = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
        values[: min(count, len(args))] = args[:count]
        has_rest = bool(code.co_flags & inspect.CO_VARARGS)
        fits = has_rest or len(args) <= count
        for name, value in kwargs.items():
            if (at := frame.decoded.keywords.get(name)) is None:
                extra[name] = value
            else:
                fits, values[at] = fits and values[at] is NULL, value
        if has_rest:
            values[end] = tuple(args[count:])
        if code.co_flags & inspect.CO_VARKEYWORDS:
            values[end + has_rest], extra = extra, {}
        for at in range(min(len(args), count), end):
            if values[at] is NULL:
                values[at] = self._default(
                    function, at - count if at < count else code.co_varnames[at], frame.is_library
                )
                fits = fits and values[at] is not MISSING
        if extra or not fits:
            function(*[None] * len(args), **dict.fromkeys(kwargs))  # It raises, with Python's own words.

    def _default(self, function: Any, key: int | str, is_library: bool) -> Any:
        name = "__defaults__" if type(key) is int else "__kwdefaults__"
        is_fixed = is_library and self.heap.is_pinned(function)
        defaults = getattr(function, name) if is_fixed else self.heap.get(attribute, function, name)
        try:
            found = MISSING if defaults is None else self.get_item(defaults, key)
        except LookupError:
            return MISSING
        return (
            self.library_value(found) if is_fixed or (is_library and "<locals>" not in function.__qualname__) else found
        )
