"""Decides what a call is: followed instruction by instruction, modelled, run natively, or unknown and so a cut."""

import builtins
import collections
import contextlib
import functools
import inspect
import math
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING, attribute
from bibun.capture import containers
from bibun.capture.bytecode import NULL
from bibun.capture.frames import Abort, Frame, Generator, Machine, program_of
from bibun.capture.heap import Heap
from bibun.capture.models import MODELS, as_python_number, item_of, models
from bibun.capture.operands import NO_KEYWORDS, SEQUENCES, VIEWS, ArrayMethod, Interpreted, Opaque
from bibun.capture.operators import BINARY, carries_gradient, gives_symbol
from bibun.capture.origins import FILTERS, Origin, Transparent, is_pure_python, origin_of_class, origin_of_function
from bibun.capture.segments import call_on_one_line
from bibun.capture.values import (
    C_METHODS,
    DISPATCHER,
    IMMUTABLE_TYPE,
    Symbol,
    is_users_variable,
    stands_for_numpy,
)
from bibun.custom.function import Function
from bibun.dialect.table import wrappers_in
from bibun.ops.calling import calling_through, running_caller
from bibun.ops.modes import Setting
from bibun.ops.primitive import Wrapper
from bibun.ops.recording import running_trace
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError, Traced, locating, refuse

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
_NUMPY_PACKAGES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib", "numpy.polynomial", "numpy._core", "numpy.dtypes")
_NUMPY_FILES_AND_SETTINGS = (
    "load",
    "save",
    "genfromtxt",
    "fromfile",
    "fromregex",
    "memmap",
    "open_memmap",
    "set",
    "get",
)
_WRITE_FIRST_ARGUMENT = ("at", "copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "fill")
_GIVE_BOOLS = (np.allclose, np.array_equal, np.array_equiv)
_OPERATOR_METHODS = {name for names in BINARY.values() for name in names} - {"__mod__"}
_ERRSTATE_DECORATOR = np.errstate()(print).__code__
_FRAME_CODE = (lambda get_frame: get_frame()).__code__
_SHORT = 32
_CACHE = type(functools.cache(int))


class Interpreter(Machine):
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
        return next((frame for frame in reversed(self.frames) if not frame.is_library), None)

    def site(self) -> Site | None:
        return None if (frame := self.users_frame()) is None else Site(frame.code.co_filename, frame.line)

    def with_users_traceback(self, error: BaseException) -> BaseException:
        """The error with the frames that Python would show, in place of the interpreter's."""
        frames = self.unwound[1] if self.unwound[0] is error else []
        error = error.error if isinstance(error, Abort) else error
        tail = None if isinstance(error, CompileError) else users_part(error.__traceback__)
        for frame, line in frames:
            code = _FRAME_CODE.replace(
                co_filename=frame.code.co_filename, co_name=frame.code.co_name, co_firstlineno=line
            )
            tail = types.TracebackType(tail, types.FunctionType(code, frame.globals)(sys._getframe), -1, line)
        return error.with_traceback(tail)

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
        if not self.heap.can_cut():
            refuse(
                f"{self.name_of(function)} is called inside a traced loop or branch, where it would run only once.",
                "Call it outside and pass in what it gives; or use bb.random, bb.debug_print or a bb.Function.",
            )
        return self.heap.cut(function, args, kwargs)

    def as_arrays(self, result: Any) -> Any:
        """A primitive's real results as the traced arrays that the engine expects."""
        if isinstance(result, tuple | list):
            return tuple(map(self.as_arrays, self.items(result)))
        lifted = self.heap.lift(result) if type(result) is Symbol else running_trace().lift(result)
        return lifted.snapshot()

    # Calls.

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        while (kind := type(function)) is types.MethodType:
            function, args = function.__func__, (function.__self__, *args)
        if (model := MODELS.get(id(function))) is not None:
            return model(self, *args, **kwargs)
        if kind is types.FunctionType:
            return self._call_function(function, args, kwargs)
        if kind is ArrayMethod:
            return self._call_array_method(function, args, kwargs)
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
                self._call_numpy(function, args, kwargs)
                if _is_pure_numpy(function)
                else self.unknown(function, args, kwargs)
            )
        if kind is _CACHE:
            return self._call_cached(function, args, kwargs)
        if issubclass(kind, Transparent):
            return self.call(self.get_plainly(function, "__wrapped__"), args, kwargs)
        method = self.lookup(kind, "__call__")
        if method is MISSING:
            raise TypeError(f"{self.type_of(function).__name__!r} object is not callable")
        if type(method) is types.WrapperDescriptorType and id(method) not in MODELS:
            return self.unknown(function, args, kwargs)
        return self.call(self.bind(method, function, kind), args, kwargs)

    def _call_function(self, function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        origin = origin_of_function(function)
        if origin is Origin.ENGINE:
            return self._call_engine(function, args, kwargs)
        if function in FILTERS:
            length = self.length(args[0])
            is_worth_asking = type(length) is Symbol and (length.source.varying or length.value > _SHORT)
            return self.heap.query(function, *args) if is_worth_asking else True
        if origin is Origin.FOREIGN:
            if function.__code__ is _ERRSTATE_DECORATOR:
                return self._call_in_errstate(function, args, kwargs)
            if function.__globals__ is vars(inspect) and function.__qualname__.startswith("unwrap"):
                origin = Origin.LIBRARY
            elif _is_pure_numpy(function):
                return self._call_numpy(function, args, kwargs)
            elif not self._is_worth_following(function, args, kwargs):
                return self.unknown(function, args, kwargs)
        return self._follow(function, args, kwargs, origin is Origin.LIBRARY)

    def _is_worth_following(self, function: types.FunctionType, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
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
        frame, cells = Frame(self, body.__code__, body.__globals__, self.in_library), body.__closure__ or ()
        frame.locals[len(frame.locals) - len(cells) :] = cells
        frame.run()
        named = {key: self.fix(x) if key.startswith("__") else x for key, x in frame.namespace.items()}
        methods = [
            each for each in named.values() if type(each) is types.FunctionType and not self.heap.is_shared(each)
        ]
        self.heap.definitions.update(dict.fromkeys([kind := type(name, bases, named), *methods], self.heap))
        return kind

    def _follow(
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
        frame = Frame(self, code, function.__globals__, is_library)
        frame.locals[len(frame.locals) - len(cells) :] = cells
        self._bind_arguments(frame, function, args, kwargs)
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

    def _call_in_errstate(self, decorated: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        inside = dict(zip(decorated.__code__.co_freevars, decorated.__closure__, strict=True))
        settings = {name: getattr(inside["self"].cell_contents, f"_{name}") for name in ("all", *np.geterr())}
        with np.errstate(**settings):
            return self.call(self.get_attribute(decorated, "__wrapped__"), args, kwargs)

    def _call_cached(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """In a body, where there can be no cut, a guard makes the call instead. It is almost always a look-up."""
        if _is_bibuns(function.__wrapped__):
            return self.library_value(self._call_engine(function, args, kwargs))
        if self.heap.can_cut() or kwargs or wrappers_in(args) or not self.heap.is_shared(function):
            return self.unknown(function, args, kwargs)
        return self.heap.outside(self.heap.query, operator.call, function, *map(self.key, args))

    def _call_engine(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if args and isinstance(args[0], Variable) and function.__name__ in ("__init__", "data", "grad"):
            args, kwargs = [*map(self.held_by_variable, args)], {k: self.held_by_variable(x) for k, x in kwargs.items()}
        given = [self.prepare(each, lift=True, for_engine=True) for each in args]
        return self.natively(function, given, kwargs and self.prepare(kwargs, lift=True, for_engine=True))

    def _call_array_method(self, method: ArrayMethod, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        array, name = self.heap.current(args[0]), method.__name__
        if isinstance(array, Wrapper):
            if name == "item" and len(args) == 1:
                return item_of(self, array)
            is_numpys = stands_for_numpy(array) and not inspect.isfunction(getattr(type(array), name, None))
            if is_numpys or (name in ("item", "tolist") and array.level <= 0 and self.heap.can_cut()):
                return self.unknown(method, args, kwargs)
            if isinstance(array, Variable):
                return self._call_engine(method, args, kwargs)
        elif name in ("tofile", "dump"):
            return self.unknown(method, args, kwargs)
        return self._call_numpy(method, args, kwargs)

    def _call_numpy(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Or a function of `math`. Those that take bibun's arrays do so themselves, or have a row in the dialect."""
        if not kwargs and gives_symbol(function, args):
            return self.heap.query(function, *args)
        is_method = type(function) is ArrayMethod
        row = dialect.replacement(getattr(np.ndarray, function.__name__, None) if is_method else function)
        dispatches = row or is_method or "like" in kwargs or _dispatches(function)
        try:
            given, named = self.prepare((list(args), kwargs), lift=bool(dispatches))
        except Opaque:
            if type(function) is types.FunctionType and self._is_worth_following(function, args, kwargs):
                return self._follow(function, args, kwargs, is_library=False)
            return self.unknown(function, args, kwargs)
        if not (arrays := wrappers_in([*given, *named.values()])):
            return self.natively(row if function is np.fromiter else function, given, named)
        if function.__name__ in _WRITE_FIRST_ARGUMENT:
            given = [self.writable(given[0], arrays), *given[1:]]
        if isinstance(out := named.get("out"), np.ndarray | Wrapper):
            named = named | {"out": self.writable(out, arrays)}
        elif type(function) is np.ufunc and len(given) == function.nin + 1:
            given = [*given[:-1], self.writable(given[-1], arrays)]
        is_plain_method = is_method and not isinstance(given[0], Wrapper)
        if (
            (not dispatches or (is_plain_method and not row))
            and all(map(stands_for_numpy, arrays))
            and self.heap.can_cut()
        ):
            return self.unknown(function, args, kwargs)
        if not dialect.gives_number(function) and function not in _GIVE_BOOLS:
            return self.natively(function if not row or is_method != is_plain_method else row, given, named, function)
        given = [x.concretize() if is_users_variable(x) and not carries_gradient(x) else x for x in given]
        result = self.natively(row or function, given, named, function)
        return as_python_number(result, result.dtype) if isinstance(result, Traced) and result.level < 0 else result

    def _call_builtin(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        owner, name = function.__self__, function.__name__
        if (
            name == "__new__" and issubclass(owner, (*_STARTING_EMPTY[1:], BaseException))
        ) or function is object.__new__:
            return function(
                args[0], *self.prepare(tuple(args[1:]), lift=False, for_engine=True) * issubclass(owner, BaseException)
            )
        if isinstance(owner, type) and (found := vars(owner).get(name)) is not function and found is not None:
            return self.call(found, (owner, *args), kwargs)
        if owner is not None and not isinstance(owner, type | types.ModuleType):
            return self.call(getattr(type(owner), name), (owner, *args), kwargs)
        if owner is math or _is_pure_numpy(function):
            return self._call_numpy(function, args, kwargs)
        if id(function) in _PURE_BUILTINS or function.__module__ == "cmath":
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
            return self._call_numpy(owner if name == "__call__" else getattr(owner, name), rest, kwargs)
        if base is np.ndarray and not self.heap.is_shared(owner):
            return self._call_array_method(ArrayMethod(name), args, kwargs)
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
        if base is getattr(builtins, "frozendict", None) and name in ("__getitem__", "get", "__contains__", "__len__"):
            return self.heap.query(method, owner, *map(self.key, rest))
        return self.unknown(method, args, kwargs)

    def _call_class(self, kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if (method := self.lookup(type(kind), "__call__")) is not type.__call__ and not issubclass(kind, np.dtype):
            return self.call(self.bind(method, kind, type(kind)), args, kwargs)
        return self.construct(kind, *args, **kwargs)

    def construct(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`type.__call__`."""
        origin = origin_of_class(kind)
        if _is_pure_numpy(kind) and kind is not np.ndarray:
            return self._call_numpy(kind, args, kwargs)
        if origin is Origin.ENGINE and not issubclass(kind, Variable):
            return self._call_engine(kind, args, kwargs)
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


def users_part(traceback: types.TracebackType | None) -> types.TracebackType | None:
    """What follows the last frame of capture's own."""
    found = traceback
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        if (
            frame.f_globals.get("__package__") == __package__
            or frame.f_code.co_code == call_on_one_line.__code__.co_code
        ):
            found = traceback
    return found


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


def _dispatches(function: Any) -> bool:
    return (
        type(function) in (np.ufunc, DISPATCHER)
        or type(getattr(function, "__self__", None)) is np.ufunc
        or function is math.prod
    )


def _is_pure_numpy(function: Any) -> bool:
    if type(function) is np.ufunc:
        return True
    module, name = str(getattr(function, "__module__", "")), function.__name__
    is_numpys = module == "numpy" or module.startswith(_NUMPY_PACKAGES[1:])
    return is_numpys and (not name.startswith(_NUMPY_FILES_AND_SETTINGS) or name in ("setdiff1d", "setxor1d"))
