"""How eager transforms run users' code: as it is, but with each callee looked up in the dialect's table first."""

import functools
import itertools
import os
import sys
import weakref
from contextlib import AbstractContextManager, suppress
from traceback import walk_tb
from types import BuiltinMethodType, CodeType, FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any

import numpy as np

from bibun.autodiff.batched import Batched, seeded_by_example
from bibun.autodiff.dual import Dual
from bibun.autodiff.variable import Variable
from bibun.dialect import bytecode, examples
from bibun.dialect.draws import note_call_on
from bibun.dialect.makers import MAKERS
from bibun.dialect.promotion import adopted, is_data, promote_for
from bibun.dialect.scalars import UFUNC_OF
from bibun.dialect.scopes import Scope, current_scope
from bibun.dialect.table import ROWS, Function, library_row, operator_row, wrappers_in
from bibun.ops.calling import calling_through, running_caller
from bibun.ops.conversions import ConversionError, refused_in
from bibun.ops.levels import paused
from bibun.ops.modes import Setting
from bibun.ops.operands import Proxy, resolved, ufunc_operand
from bibun.ops.primitive import PLAIN
from bibun.ops.registry import UFUNCS

# Their code checks for real ndarrays throughout, so it could not carry bibun's arrays anyway.
_LIBRARIES = ("bibun", "numpy", "scipy", "pandas", "matplotlib")
_STANDARD_FILES = (os.path.dirname(functools.__file__), "<frozen")
_PLAIN = PLAIN | {float, int, complex, bool, str, type(None)}
_DISPATCHED = _PLAIN | {Variable, Dual, Batched}
_INDEXED_BY_NUMPY = (np.ndarray, type(np.r_), type(np.c_))

_codes: dict[int, tuple[weakref.ref[CodeType], CodeType | None]] = {}
"""By a code object's id, its instrumented form, or None if it is left alone."""


def call(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function in the dialect. Under `compile`, which interprets it, that is a plain call."""
    if (caller := running_caller()) is not None:
        return caller(function, args, kwargs)
    with calling_through(_caller):
        return _caller(function, args, kwargs)


def active() -> AbstractContextManager[None]:
    """Put `call_user` in the dialect. A user's rule needs that too, and may run after its transform has returned."""
    return calling_through(running_caller() or _caller)


def _caller(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if current_scope() is not None:
        return resolved(followed(function)(*args, **kwargs))
    refused: dict[FrameType, ConversionError] = {}
    try:
        with Setting(refused_in, refused), Scope((args, kwargs)):
            return resolved(followed(function)(*args, **kwargs))
    except Exception as error:
        if (cause := _cause(error, refused)) is None:
            raise
        raise cause.with_traceback(_users_part(error.__traceback__)) from None


def _cause(error: Exception, refused: dict[FrameType, ConversionError]) -> ConversionError | None:
    """The refused conversion behind an error. NumPy reports any failure of `y[i] = v` as a ValueError."""
    for each in (error, error.__cause__ if type(error) is ValueError else None):
        if isinstance(each, ConversionError):
            return each
    return next((refused[frame] for frame, _ in walk_tb(error.__traceback__) if frame in refused), None)


def _users_part(traceback: TracebackType | None) -> TracebackType | None:
    """Without the frames below the user's last line, since the message names what was called there."""
    last, entry = None, traceback
    while entry is not None:
        last = entry if _is_instrumented(entry.tb_frame.f_code) else last
        entry = entry.tb_next
    if last is not None:
        last.tb_next = None
    return traceback and traceback.tb_next


def followed(callee: Any, *args: Any) -> Any:
    """What to call in place of `callee`. No frame comes between, since some libraries read their caller's."""
    if (row := ROWS.get(key := id(callee))) is not None:
        if len(args) == 1 and type(x := args[0]) is Variable and key in _UNARY:  # noqa: SIM102
            if not row.gives_number or (type(x._value) is np.float64 and x._node and x.level > max(paused(), 0)):
                return _UNARY[key]
        if args and (row.gives_number or key not in _EAGER):
            # Where the row has nothing to do, leaving it out saves time, and warnings name the user's line.
            needless = _DISPATCHED if row.dispatches else _PLAIN
            for x in args:
                if type(x) not in needless:
                    break
            else:
                return examples.watching_draws(callee) if row.is_followed else callee
        return _EAGER.get(key, row.replacement)
    if key in _EAGER:
        return _EAGER[key]
    kind = type(callee)
    function: Any
    if kind is FunctionType and (function := _function(callee)) is not callee:
        return function
    if kind is MethodType or kind is BuiltinMethodType:
        if type(callee.__self__) is ModuleType and kind is BuiltinMethodType:
            return callee
        note_call_on(callee.__self__)
        if seeded_by_example.get() is not None and examples.is_watched(callee.__self__):
            return examples.watched(callee)
    if kind is MethodType:
        function = followed(callee.__func__)
        if function is not callee.__func__:
            return MethodType(function, callee.__self__)
        return callee if seeded_by_example.get() is None else examples.watching_draws(callee)
    if kind is BuiltinMethodType:
        if not isinstance(callee.__self__, np.ndarray):
            return callee
        function = followed(method := getattr(np.ndarray, callee.__name__, None))
        return callee if function is method else MethodType(function, callee.__self__)
    if kind is functools.partial:
        return functools.partial(followed(callee.func), *callee.args, **callee.keywords)
    if (row := library_row(callee)) is not None:
        return row.replacement
    if kind is FunctionType:
        return callee if seeded_by_example.get() is None else examples.watching_draws(callee)
    if kind.__call__ is type.__call__:
        return _constructor(callee)
    if type(method := kind.__call__) is FunctionType and (function := followed(method)) is not method:
        return MethodType(function, callee) if _is_instance_method(kind, method) else callee
    return callee


def _indexed(container: Any, key: Any) -> Any:
    """NumPy lets no other type answer for `table[batched_index]` or `np.r_[v, w]`."""
    if type(key) is int or type(key) is slice or not issubclass(type(container), _INDEXED_BY_NUMPY):
        return container
    if all(map(is_data, wrappers_in([key]))):
        return container
    if promote_for(container, key):
        return container
    return _Answer(followed(type(container).__getitem__)(container, key))


def _operand(left: Any, right: Any, name: str) -> Any:
    """An operator is a call too, where another library's object meets one of bibun's arrays."""
    if type(left) in _DISPATCHED and type(right) in _DISPATCHED:
        return left
    if isinstance(right, Proxy) and isinstance(left, np.ndarray):
        return _Answer(getattr(right, f"__r{name}__")(left))
    if isinstance(left, Proxy) or not wrappers_in([left, right]):
        return left
    for owner, method, other in ((left, f"__{name}__", right), (right, f"__r{name}__", left)):
        if (row := operator_row(owner, method)) is not None:
            return _Answer(row.replacement(owner, other))
    if name == "matmul" and type(left).__module__.startswith("xarray."):
        ufunc_operand(left)  # This raises, and names the remedy where xarray's own error would not.
    return left


def _owner(instance: Any, name: str) -> Any:
    """A property is a call too."""
    kind: Any = type(instance)
    if name in _users_properties(kind) and type(member := getattr(kind, name)) is property:
        return _Answer(followed(member.fget)(instance))
    return instance


@functools.lru_cache(maxsize=256)
def _users_properties(kind: type) -> frozenset[str]:
    if kind.__getattribute__ is not object.__getattribute__ or hasattr(kind, "__getattr__"):
        return frozenset()
    members = [member for base in kind.__mro__ for member in vars(base).items()]
    return frozenset(name for name, each in members if type(each) is property and followed(each.fget) is not each.fget)


class _Answer:
    """Gives one value, whatever item, attribute or product it is asked for."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __getattribute__(self, _: Any) -> Any:
        return object.__getattribute__(self, "value")

    __getitem__ = __mul__ = __truediv__ = __matmul__ = __getattribute__


def _function(function: FunctionType) -> FunctionType:
    code = function.__code__
    if (key := id(code)) not in _codes:
        library_row(function)  # Its library may have a counterpart to load.
        _codes[key] = weakref.ref(code, functools.partial(_codes.pop, key)), _instrumented(function)
    if (new := _codes[key][1]) is None:
        return function
    twin = FunctionType(new, function.__globals__, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _instrumented(function: FunctionType) -> CodeType | None:
    code, package = function.__code__, str(function.__globals__.get("__name__")).partition(".")[0]
    is_standard = package in sys.stdlib_module_names and code.co_filename.startswith(_STANDARD_FILES)
    if bytecode.IS_KNOWN and package not in _LIBRARIES and not is_standard and not _is_instrumented(code):
        # Code that another tool has written may not have the compiler's form. It still runs, without the dialect.
        with suppress(LookupError, ValueError):
            return bytecode.instrumented(code, bytecode.Hooks(followed, _indexed, _owner, _operand, adopted))
    return None


def _is_instrumented(code: CodeType) -> bool:
    return bool(code.co_consts) and code.co_consts[-1] is adopted


def _is_instance_method(kind: type, method: FunctionType) -> bool:
    """A static method looks the same from its class."""
    return any(vars(base).get("__call__") is method for base in kind.__mro__)


def _constructor(kind: Any) -> Function:
    initialize = kind.__init__
    if kind.__new__ is not object.__new__ or type(initialize) is not FunctionType:
        return kind
    if (twin := _function(initialize)) is initialize:
        return kind if seeded_by_example.get() is None else examples.watching_draws(kind)

    def construct(*args: Any, **kwargs: Any) -> Any:
        instance = object.__new__(kind)
        twin(instance, *args, **kwargs)
        return instance

    return construct


def _following_first(callee: Function) -> Function:
    return lambda function, /, *args, **kwargs: callee(followed(function), *args, **kwargs)


_UFUNCS = {row.callee: row.callee for row in ROWS.values() if type(row.callee) is np.ufunc} | UFUNC_OF
_UNARY = {id(callee): UFUNCS[ufunc.__name__] for callee, ufunc in _UFUNCS.items() if ufunc.nin == 1}
"""Where NumPy's dispatch would end. Going there directly wins back the time that the look-up takes."""
_EAGER: dict[int, Function] = {id(callee): maker for callee, maker in MAKERS.items()}
_EAGER |= {id(callee): _following_first(callee) for callee in (map, functools.reduce, itertools.starmap)}
_EAGER |= {id(callee): examples.watched(callee) for callee in examples.FUNCTIONS}
