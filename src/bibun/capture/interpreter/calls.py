"""Decides what a call is: followed instruction by instruction, modelled, run natively, or unknown and so a cut."""

import builtins
import cmath
import collections
import contextlib
import functools
import inspect
import math
import operator
import re
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING
from bibun.capture.heap.overlay import Heap
from bibun.capture.heap.values import (
    C_METHODS,
    CACHE,
    DISPATCHER,
    IMMUTABLE_TYPE,
    Symbol,
    is_varying,
)
from bibun.capture.interpreter.array_calls import call_array_method, call_engine, call_numpy, is_pure_numpy
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.caches import look_up
from bibun.capture.interpreter.following import Follower
from bibun.capture.interpreter.frames import Abort, Frame
from bibun.capture.interpreter.libraries import (
    call_library,
    follow_without_row,
    is_in_library,
    needs_plain_data,
    refuse_own_arithmetic,
)
from bibun.capture.interpreter.models import containers, models
from bibun.capture.interpreter.operands import (
    FROZEN_DICT,
    NO_KEYWORDS,
    SEQUENCES,
    VIEWS,
    ArrayMethod,
    Interpreted,
    as_dict,
)
from bibun.capture.interpreter.operators import BINARY
from bibun.capture.interpreter.tracebacks import InScope
from bibun.capture.origins import FILTERS, Origin, Transparent, origin_of_class, origin_of_function
from bibun.custom.function import Function
from bibun.dialect.table import StandIn, library_row, wrappers_in
from bibun.ops.calling import calling_through, running_caller
from bibun.ops.modes import Setting
from bibun.ops.recording import running_trace
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError, locating, refuse

_CONTAINERS = (*SEQUENCES, *VIEWS, dict, set, frozenset, types.MappingProxyType)
_PURE_CLASSES: tuple[type, ...] = (
    *(int, float, complex, str, bytes, range, slice, type(None), np.generic, np.dtype, types.UnionType, BaseException),
    *(operator.itemgetter, operator.attrgetter),
)
"""Their constructors and methods read nothing but their arguments."""
_PURE_BUILTINS = {
    id(each) for each in (format, repr, ascii, chr, ord, bin, hex, oct, object, type.__or__, type.__ror__)
}
_STARTING_EMPTY = (object, list, dict, set, collections.deque, types.SimpleNamespace)
_OPERATOR_METHODS = {name for names in BINARY.values() for name in names} - {"__mod__"}
_ERRSTATE_DECORATOR = np.errstate()(print).__code__
_SHORT = 32


class Interpreter(Follower):
    def run(self, call: Callable[[], Any]) -> Any:
        """Make a call, as the one that the engine goes through and that says where the user's code is."""
        with calling_through(self._call_for_engine), locating(self.site):
            return call()

    @contextlib.contextmanager
    def using(self, heap: Heap) -> Iterator[None]:
        outside, self.heap = self.heap, heap
        try:
            yield
        finally:
            self.heap = outside

    def _call_for_engine(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if type(function) is Interpreted or running_trace() is None or _is_bibuns(function):
            return function(*args, **kwargs)
        drop_effects, can_cut, self.attempts = self.heap.mark(), self.heap.can_cut(), self.attempts + 1
        try:
            holder = self.heap.definitions.get(function) if type(function) is types.FunctionType else None
            return self.call_back(function if holder else self.heap.pin(function), holder or self.heap, args, kwargs)
        except Exception as error:
            owner, is_tried = drop_effects(), not can_cut or any(x.level > 0 for x in wrappers_in(args))
            if owner is not None and is_tried and isinstance(error, CompileError):
                problem = f"a rule that cannot be traced changes {self.heap.path(owner)}, and would do so in its trial."
                raise Abort(CompileError(f"{problem} Make that state an input and an output.", self.site())) from None
            raise
        finally:
            self.attempts -= 1

    # Where the code is.

    def users_frame(self) -> Frame | None:
        for frame in self.frames[::-1]:
            if not frame.is_library:
                return frame
        return None

    def site(self) -> Site | None:
        return None if (frame := self.users_frame()) is None else Site(frame.code.co_filename, frame.line)

    def has_handler(self, counting_finally: bool) -> bool:
        """Whether the user's code would act on an exception here, beyond leaving one of bibun's or NumPy's modes."""
        for frame in self.frames:
            for handler in () if frame.is_library else frame.handlers():
                if handler.kind == "except" or (handler.kind == "finally" and counting_finally):
                    return True
                if handler.kind == "with" and not _is_mode(
                    frame.stack[handler.depth - 2 : handler.depth] or frame.stack[:1]
                ):
                    return True
        return False

    def name_of(self, function: Any) -> str:
        function = getattr(function, "__func__", function)
        named = getattr(function, "__qualname__", None) or getattr(function, "__name__", None)
        return named if isinstance(named, str) else self.heap.path(function)

    def unknown(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        is_transformed = any(x.level > 0 for x in wrappers_in([*args, *kwargs.values()]))
        if is_transformed and (type(function) is np.ufunc or any(function is each for each in BINARY)):
            for each in filter(self.is_foreign, args):
                refuse_own_arithmetic(each, self.site())
        if not self.heap.can_cut():
            refuse(
                f"{self.name_of(function)} is called inside a traced loop or branch, where it would run only once.",
                "Call it outside and pass in what it gives; or use bb.random, bb.debug_print or a bb.Function.",
            )
        if is_transformed and is_in_library(function):
            raise needs_plain_data(function, self.site())
        if found := [x for x in (*args, *kwargs.values()) if issubclass(type(x), StandIn)]:
            return self._unknown_with_restored(function, args, kwargs, found)
        if named := self._locals_named(function, [*args, *kwargs.values()]):
            return self.heap.cut(InScope(self.name_of(function), self.frames[-1]), (named, function, *args), kwargs)
        return self.heap.cut(function, args, kwargs)

    def _unknown_with_restored(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], found: list[Any]
    ) -> Any:
        own = {id(x): self.heap.cut(type(x).restored, (x,), NO_KEYWORDS) for x in found}
        given, named = [own.get(id(x), x) for x in args], {name: own.get(id(x), x) for name, x in kwargs.items()}
        result = self.heap.cut(function, given, named)
        for x in found:
            self.call(type(x).resume, (x, own[id(x)]))
        return result

    def _locals_named(self, function: Any, args: Sequence[Any]) -> dict[str, Any]:
        """pandas' `query`, numexpr and patsy look the names in an expression up in their caller's frame."""
        if type(function) is not types.FunctionType or not self.frames or self.in_library:
            return {}
        if str(function.__module__).partition(".")[0] in sys.stdlib_module_names:
            return {}
        texts = [self.fix(x) for x in args if self.type_of(x) is str and not is_varying(x)]
        words = {word for text in texts if not text.isidentifier() for word in re.findall(r"\w+", text)}
        named = {name: x for name, x in self.call(locals, ()).items() if name in words} if words else {}
        return {name: x for name, x in named.items() if not any(each.level > 0 for each in wrappers_in([x]))}

    # Calls.

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        while (kind := type(function)) is types.MethodType:
            function, args = function.__func__, (function.__self__, *args)
        if (result := self.intercept(function, args, kwargs)) is not NotImplemented:
            return result
        if (model := models.get(id(function))) is not None:
            return model(self, *args, **kwargs)
        if (row := library_row(function)) is not None:
            return call_library(self, row, args, kwargs)
        if kind is types.FunctionType:
            return self._call_function(function, args, kwargs)
        if kind is ArrayMethod:
            return call_array_method(self, function, args, kwargs)
        if kind is Interpreted:
            return self.call(self.heap.reach(function.function, function._heap), args, kwargs)
        if issubclass(kind, type):
            return self._call_class(function, args, kwargs)
        if kind in C_METHODS:
            return self._call_c_method(function, args, kwargs)
        if kind in (types.BuiltinFunctionType, types.MethodWrapperType):
            return self._call_builtin(function, args, kwargs)
        if kind is DISPATCHER or (kind is np.ufunc and not function.types[0].startswith("O")):
            return (
                call_numpy(self, function, args, kwargs)
                if is_pure_numpy(function)
                else self.unknown(function, args, kwargs)
            )
        if kind is CACHE:
            return self._call_cached(function, args, kwargs)
        if issubclass(kind, Transparent):
            return self.call(self.get_plainly(function, "__wrapped__"), args, kwargs)
        method = self.lookup(kind, "__call__")
        if method is MISSING:
            raise TypeError(f"{self.type_of(function).__name__!r} object is not callable")
        if type(method) is types.WrapperDescriptorType and id(method) not in models:
            return self.unknown(function, args, kwargs)
        return self.call(self.bind(method, function, kind), args, kwargs)

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """The result of a call that a subclass makes in its own way, or NotImplemented."""
        return NotImplemented

    def follow_rebindings(self, job: Any, recording: Any) -> Callable[[list[Any]], None] | None:
        """For a `scan`, `while_loop` or `cond` that rebinds state: what to call with the arrays that it leaves."""
        return None

    def _call_function(self, function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        origin = origin_of_function(function)
        if origin is Origin.ENGINE:
            return call_engine(self, function, args, kwargs)
        if function in FILTERS:
            length = self.length(args[0])
            is_worth_asking = type(length) is Symbol and (length.source.varying or length.value > _SHORT)
            return self.heap.query(function, *args) if is_worth_asking else True
        if origin is Origin.FOREIGN:
            if function.__code__ is _ERRSTATE_DECORATOR:
                return self._call_in_errstate(function, args, kwargs)
            if function.__globals__ is vars(inspect) and function.__qualname__.startswith("unwrap"):
                origin = Origin.LIBRARY
            elif is_pure_numpy(function):
                return call_numpy(self, function, args, kwargs)
            elif not self.is_worth_following(function, args, kwargs):
                return self.unknown(function, args, kwargs)
            elif is_in_library(function):
                return follow_without_row(self, function, args, kwargs)
        return self.follow(function, args, kwargs, origin is Origin.LIBRARY)

    def _call_in_errstate(self, decorated: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inside = dict(zip(decorated.__code__.co_freevars, decorated.__closure__, strict=True))
        settings = {name: getattr(inside["self"].cell_contents, f"_{name}") for name in ("all", *np.geterr())}
        with np.errstate(**settings):
            return self.call(self.get_attribute(decorated, "__wrapped__"), args, kwargs)

    def _call_cached(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if _is_bibuns(getattr(function, "__wrapped__", None)):  # Setting that may be an effect still to come.
            return self.library_value(call_engine(self, function, args, kwargs))
        if self.heap.can_cut() or kwargs or wrappers_in(args) or not self.heap.is_shared(function):
            return self.unknown(function, args, kwargs)
        return look_up(self.heap, function, list(map(self.key, args)), self.site())

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        owner, name = function.__self__, function.__name__
        if (
            name == "__new__" and issubclass(owner, (*_STARTING_EMPTY[1:], BaseException))
        ) or function is object.__new__:
            rest = tuple(args[1:]) if issubclass(owner, BaseException) else ()
            return function(args[0], *self.prepare(rest, lift=False, for_engine=True))
        if isinstance(owner, type) and (found := vars(owner).get(name)) is not function and found is not None:
            return self.call(found, (owner, *args), kwargs)
        if owner is not None and not isinstance(owner, type | types.ModuleType):
            return self.call(getattr(type(owner), name), (owner, *args), kwargs)
        if owner is math or owner is cmath or is_pure_numpy(function):
            return call_numpy(self, function, args, kwargs)
        if id(function) in _PURE_BUILTINS:
            return self.pure(function, args, kwargs)
        if name == "__new__" and isinstance(owner, type) and issubclass(owner, _PURE_CLASSES):
            return function(args[0], *self.prepare(tuple(args[1:]), lift=False, for_engine=True))
        return self.unknown(function, args, kwargs)

    def _call_c_method(self, method: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        base, name, (owner, *rest) = method.__objclass__, method.__name__, args
        if type(method) is types.ClassMethodDescriptorType:
            bound = method.__get__(None, owner)
            return (
                self.pure(bound, rest, kwargs)
                if issubclass(base, (*_PURE_CLASSES, *_CONTAINERS))
                else self.unknown(bound, rest, kwargs)
            )
        if issubclass(base, _CONTAINERS):
            return containers.call_method(self, method, owner, rest, kwargs)
        if base is np.ufunc:
            return call_numpy(self, owner if name == "__call__" else getattr(owner, name), rest, kwargs)
        if base is np.ndarray and not self.heap.is_shared(owner):
            return call_array_method(self, ArrayMethod(name), args, kwargs)
        if (
            name in _OPERATOR_METHODS
            and base in (int, float, complex, str, bytes)
            and not isinstance(rest[0], (Symbol, base, int, float))
        ):
            return NotImplemented
        is_private = not self.heap.is_shared(owner)
        if is_private and (
            hasattr(base, "__next__") or (name in ("__iter__", "__len__", "__reversed__") and type(owner) is not Symbol)
        ):
            return method(*args, **kwargs)
        if issubclass(base, BaseException) and is_private:
            return method(owner, *self.prepare(tuple(rest), lift=False, for_engine=True), **kwargs)
        if issubclass(base, _PURE_CLASSES) or id(method) in _PURE_BUILTINS:
            return self.pure(method, args, kwargs)
        if base is FROZEN_DICT and name in ("__getitem__", "get", "__contains__", "__len__"):
            return self.heap.query(method, owner, *map(self.key, rest))
        if base is FROZEN_DICT and name in ("keys", "values", "items", "__iter__", "__reversed__"):
            return self.call(getattr(dict, name), (self.heap.query(as_dict, owner),))
        return self.unknown(method, args, kwargs)

    def _call_class(self, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (method := self.lookup(type(kind), "__call__")) is not type.__call__ and not issubclass(kind, np.dtype):
            return self.call(self.bind(method, kind, type(kind)), args, kwargs)
        return self.construct(kind, *args, **kwargs)

    def construct(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`type.__call__`."""
        origin = origin_of_class(kind)
        if kind is np.ndarray and len(args) <= 2 and set(kwargs) <= {"shape", "dtype"}:  # It has no buffer to view.
            return self.call(np.empty, args, kwargs)
        if is_pure_numpy(kind) and kind is not np.ndarray:
            return call_numpy(self, kind, args, kwargs)
        if origin is Origin.ENGINE and not issubclass(kind, Variable):
            return call_engine(self, kind, args, kwargs)
        if (
            kind.__flags__ & IMMUTABLE_TYPE
            and (kind is object or issubclass(kind, _PURE_CLASSES))
            and not issubclass(kind, BaseException)
        ):
            return self.pure(kind, args, kwargs)
        base = next(each for each in kind.__mro__ if each.__flags__ & IMMUTABLE_TYPE)
        is_known = (
            issubclass(base, (*_STARTING_EMPTY[1:], tuple, frozenset, functools.partial, BaseException))
            or base is object
        )
        is_foreign = (
            origin is Origin.FOREIGN
            and not issubclass(kind, BaseException)
            and kind.__module__ not in ("builtins", "types")
        )
        if not is_known or is_foreign or hasattr(kind, "__del__"):
            return self.unknown(kind, args, kwargs)
        made = self.call(self.bind(self.lookup(kind, "__new__"), MISSING, kind), (kind, *args), kwargs)
        if issubclass(type(made), kind):
            self.call(self.special(made, "__init__"), args, kwargs)
        return made


def running_interpreter() -> Interpreter | None:
    found = getattr(running_caller(), "__self__", None)
    return found if isinstance(found, Interpreter) else None


models(type.__call__)(Interpreter.construct)
models(builtins.__build_class__)(Interpreter.define_class)


@models(Function.__call__)
def _call_custom_function(interpreter: Interpreter, instance: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The engine works on a guarded copy of the instance, and what it changes there is then done to the instance."""
    copy = interpreter.copy_for_engine(instance)
    before = dict(vars(copy))
    result = interpreter.natively(
        Function.__call__, (copy, *interpreter.prepare(args, lift=True, for_engine=True)), kwargs
    )
    for name, value in vars(copy).items():
        if before.get(name, MISSING) is not value:
            interpreter.set_plainly(instance, name, interpreter.original(value))
    return result


def _is_bibuns(function: Any) -> bool:
    function = getattr(function, "__func__", getattr(function, "func", function))
    return type(function) is types.FunctionType and str(function.__globals__.get("__name__")).startswith("bibun.")


def _is_mode(slots: Sequence[Any]) -> bool:
    """Whether the `__exit__` in one of these slots of a stack is that of `no_grad`, `np.errstate` or the like."""
    manager = next(each for each in reversed(slots) if each is not NULL).__self__
    return (
        isinstance(manager, np.errstate | Setting)
        or type(getattr(manager, "__dict__", {}).get("gen")) is types.GeneratorType
    )
