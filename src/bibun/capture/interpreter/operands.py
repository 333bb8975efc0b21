"""The interpreter's base: what it hands to native code, which must see neither symbols nor unguarded shared state."""

import builtins
import collections
import dataclasses
import enum
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.backends.guards import MISSING, attribute, entry
from bibun.capture.heap.overlay import Heap
from bibun.capture.heap.values import ATOMS, IMMUTABLE_TYPE, Surrogate, Symbol, builtin_base, is_constant, slot_names
from bibun.capture.origins import Origin, Transparent, origin_of_class, origin_of_function
from bibun.ops.operands import Proxy
from bibun.ops.primitive import Wrapper
from bibun.ops.recording import running_trace
from bibun.ops.sizes import Size
from bibun.tape.tracing import Traced, refuse

SEQUENCES = (tuple, list, collections.deque)
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
FROZEN_DICT = getattr(builtins, "frozendict", None)
VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_FUNCTIONS = (types.FunctionType, types.MethodType, functools.partial)
NO_KEYWORDS: dict[str, Any] = {}


class Opaque(Exception):
    """Native code could run this object's own methods, or read what no guard does."""


class ArrayMethod:
    """A method by its name, which suits a twin and the real array alike."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, array: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(array, self.__name__)(*args, **kwargs)


class Interpreted:
    """A callable in native hands. Calling it goes back into the interpreter, for as long as that is tracing."""

    def __init__(self, interpreter: "Operands", function: Any) -> None:
        self._interpreter, self._heap, self.function = interpreter, interpreter.heap, function
        self.__wrapped__ = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not vars(self._interpreter) or running_trace() is None:
            return self.function(*args, **kwargs)
        return self._interpreter.call_back(self.function, self._heap, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)


class Operands:
    """Its subclasses add attributes, operators and calls, each of which needs the others."""

    def __init__(self, heap: Heap) -> None:
        self.heap = heap
        self.in_bibun = True
        """The running frame is bibun's own. There a traced array does not pass for an ndarray."""
        self.in_library = True
        """It is bibun's, or that of one of Python's building blocks."""
        self.attempts = 0
        """How many custom rules are running. The engine has its own way with those that cannot be traced."""
        self.has_caught = False
        """An `except` of the user's has been reached."""
        self._originals: dict[int, tuple[Any, Any]] = {}
        """For the copy of a container that the engine was given, the container."""

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        raise NotImplementedError

    def unknown(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        """Make a call that cannot be followed."""
        raise NotImplementedError

    def call_back(self, function: Any, heap: Heap, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Serve native code that calls a function which `heap` held. That may be outside the present body."""
        given = list(map(self.original, args))
        result = self.call(self.heap.reach(function, heap), given, {k: self.original(x) for k, x in kwargs.items()})
        return self.prepare(result, lift=True, for_engine=True)

    def original(self, value: Any) -> Any:
        return self._originals.get(id(value), (None, value))[1]

    # Types and values.

    def type_of(self, value: Any) -> type:
        """What `type(value)` would be without the compiler."""
        if type(value) is Symbol:
            return type(value.value)
        if not isinstance(value, np.ndarray | Wrapper):
            return value.STANDS_FOR if issubclass(type(value), Surrogate | Size) else type(value)
        value = self.heap.current(value)
        if self.in_bibun or not isinstance(value, Traced):
            return type(value)
        return self.heap.real_type(value) or value.eager_type()

    def may_lift(self, symbol: Symbol) -> bool:
        """A rule that the engine calls while it transforms a loop's tape can take no new input."""
        return symbol.source.varying and not (
            self.attempts and running_trace() is not getattr(self.heap, "trace", None)
        )

    def fix(self, value: Any) -> Any:
        """The number or string behind a symbol or a traced integer. Anything else stays as it is."""
        if type(value) is Symbol:
            return self.heap.fix(value)
        if type(value) is Size:
            return operator.index(value)
        if isinstance(value, Traced) and value.is_scalar and value.dtype.kind in "biu":
            return value.item() if value.weak else value.dtype.type(value.item())
        return value

    def key(self, value: Any) -> Any:
        """A value that a dict or a set can hash and compare natively."""
        kind = type(value := self.fix(value))
        if kind in ATOMS or is_constant(value):
            return value
        if issubclass(kind, tuple):
            return tuple.__new__(kind, map(self.key, self.items(value)))
        if isinstance(value, Traced):
            if value.is_scalar:
                refuse("a traced float cannot be looked up in a set or dict.", "Compare it with == instead.")
            if not self.in_bibun:
                raise TypeError("unhashable type: 'numpy.ndarray'")
        if kind.__hash__ is object.__hash__ or kind.__hash__ is None:
            return value
        if kind is frozenset:
            return frozenset(self.members(value))
        if not kind.__flags__ & IMMUTABLE_TYPE:
            self._fix_fields(value)
            self.follow_key(value)
        elif self.heap.is_shared(value):
            self.fix(self.heap.query(repr, value))
        return value

    def follow_key(self, instance: Any) -> None:
        """Guard all else that its own `__hash__` and `__eq__` read."""
        raise NotImplementedError

    def _fix_fields(self, instance: Any) -> None:
        """Its own `__hash__` and `__eq__` are about to run natively, and may read any of its attributes."""
        for name, (read, owner) in self.fields(instance).items():
            item = self.heap.get(read, owner, name)
            fixed = self.key(item) if type(item).__hash__ is not None and not isinstance(item, Wrapper) else item
            if not self.heap.is_shared(owner) and fixed is not item:
                (dict.__setitem__ if read is entry else object.__setattr__)(owner, name, fixed)
            elif self.heap.has_writes(owner):
                self.heap.flush(owner)

    def fields(self, instance: Any) -> dict[str, tuple[Callable[[Any, Any], Any], Any]]:
        """For each of an instance's attributes, the reader and the owner of its place."""
        found: dict[str, Any] = dict.fromkeys(slot_names(type(instance)), (attribute, instance))
        if (namespace := self.heap.get(attribute, instance, "__dict__")) is not MISSING:
            return found | dict.fromkeys(self.members(namespace), (entry, namespace))
        return found

    # Built-in containers, past any methods of a subclass.

    def length(self, container: Any) -> Any:
        if not self.heap.is_shared(container):
            return builtin_base(container).__len__(container)
        if isinstance(container, dict) and self.heap.has_writes(container):
            return len(self.members(container))
        return self.heap.query(
            len if type(container).__flags__ & IMMUTABLE_TYPE else builtin_base(container).__len__, container
        )

    def item(self, sequence: Any, index: Any) -> Any:
        if self.heap.has_writes(sequence):
            index = range(self.fix(self.length(sequence)))[self.fix(index)]
        if not self.heap.is_shared(sequence):
            return builtin_base(sequence).__getitem__(sequence, self.fix(index))
        return self.heap.get(item_reader(sequence), sequence, index)

    def items(self, sequence: Any) -> list[Any]:
        if not self.heap.is_shared(sequence):
            return list(builtin_base(sequence).__iter__(sequence))
        return [self.item(sequence, index) for index in range(self.fix(self.length(sequence)))]

    def members(self, container: Any) -> list[Any]:
        """The keys of a dict, or the items of a set."""
        return self.heap.keys(container, tuple if type(container).__flags__ & IMMUTABLE_TYPE else _members)

    def entries(self, mapping: dict) -> dict[Any, Any]:
        return {key: self.heap.get(entry, mapping, key) for key in self.members(mapping)}

    # Native code's view.

    def prepare(self, value: Any, *, lift: bool, for_engine: bool = False) -> Any:
        """`value` as native code may have it: a guarded copy of a shared container, and a number for a symbol.

        With `lift`, a float that varies becomes an input of the tape. The engine calls no method of an object that it
        is given, so it can take any; for other code, such an object raises `Opaque`.
        """
        kind = type(value)
        if kind in ATOMS or kind is Size:
            return value
        if kind is Symbol:
            is_lifted = lift and self.may_lift(value) and isinstance(value.value, float | complex | np.inexact)
            return self.heap.lift(value) if is_lifted else self.heap.fix(value)
        if issubclass(kind, Wrapper) or (issubclass(kind, np.ndarray) and not self.heap.is_shared(value)):
            return self.heap.current(value)
        if issubclass(kind, Proxy) and not for_engine and not self.heap.is_shared(value):
            return self.heap.current(value.resolved())
        if (copy := self._prepare_container(value, lift, for_engine)) is not MISSING:
            if copy is not value and for_engine:
                self._originals[id(copy)] = (copy, value)
            return copy
        if _needs_following(value) and (for_engine or kind in _FUNCTIONS):
            return Interpreted(self, value)
        if for_engine or isinstance(value, np.dtype) or (is_constant(value) and not _has_users_attributes(value)):
            return value
        if self.heap.is_shared(value):
            if kind.__module__ == "numpy.lib._index_tricks_impl":  # np.r_, np.s_ and the like keep no state.
                return value
        elif isinstance(value, Iterator) and (kind.__flags__ & IMMUTABLE_TYPE or issubclass(kind, Surrogate)):
            return (self.prepare(item, lift=lift) for item in value)
        elif kind.__module__.partition(".")[0] == "numpy" or isinstance(value, BaseException | types.GenericAlias):
            return value
        raise Opaque

    def _prepare_container(self, value: Any, lift: bool, for_engine: bool) -> Any:
        kind, is_shared = type(value), self.heap.is_shared(value)
        if kind is tuple or kind is list or (issubclass(kind, tuple) and hasattr(kind, "_make")):
            items = self.items(value) if is_shared else value
            if ATOMS.issuperset(map(type, items)) and not is_shared:
                return value
            new = [self.prepare(item, lift=lift, for_engine=for_engine) for item in items]
            if not is_shared and all(map(operator.is_, new, items)):
                return value
            return new if kind is list else tuple.__new__(kind, new)
        if kind is slice:
            bounds = (self.heap.get(attribute, value, name) for name in ("start", "stop", "step"))
            return slice(*(each if type(each) is Size else self.fix(each) for each in bounds))
        if kind in _DICTS:
            pairs = {key: self.prepare(x, lift=lift, for_engine=for_engine) for key, x in self.entries(value).items()}
            if not is_shared and all(map(operator.is_, pairs.values(), value.values())):
                return value
            return type(value)(*[value.default_factory] if kind is collections.defaultdict else [], pairs)
        if kind in (set, frozenset):
            return kind(self.members(value)) if is_shared else value
        if kind is collections.deque:
            return kind([self.prepare(item, lift=lift, for_engine=for_engine) for item in self.items(value)])
        if issubclass(kind, VIEWS):
            mapping, name = self.heap.query(referent, value), view_name(value)
            pairs = dict.fromkeys(self.members(mapping)) if name == "keys" else self.entries(mapping)
            base = dict if kind in VIEWS else collections.OrderedDict
            return getattr(base(self.prepare(pairs, lift=lift, for_engine=for_engine)), name)()
        if for_engine and dataclasses.is_dataclass(kind) and not callable(value) and not is_constant(value):
            return self.copy_for_engine(value)
        return MISSING

    def copy_for_engine(self, instance: Any) -> Any:
        copy = object.__new__(type(instance))
        for name, (read, owner) in self.fields(instance).items():
            if (item := self.heap.get(read, owner, name)) is not MISSING:
                object.__setattr__(copy, name, self.prepare(item, lift=True, for_engine=True))
        return copy


def _needs_following(value: Any) -> bool:
    """Whether it is a callable that may run code outside the engine."""
    kind = type(value)
    if kind is types.FunctionType:
        return origin_of_function(value) is not Origin.ENGINE
    if not callable(value) or is_constant(value) or kind is np.errstate:
        return False
    # The engine works on its own kinds of object, such as a `Function`, and calls their methods through its hook.
    return issubclass(kind, Transparent) or Origin.ENGINE not in map(origin_of_class, kind.__mro__)


def _has_users_attributes(value: Any) -> bool:
    if isinstance(value, type):
        return origin_of_class(value) is Origin.USER
    return isinstance(value, types.ModuleType | enum.Enum) and not isinstance(value, int | str)


def referent(view: Any) -> Any:
    """The mapping that a proxy or a dict's view shows."""
    return as_dict(gc.get_referents(view)[0])


def as_dict(mapping: Any) -> Any:
    """The heap reads only dicts, and a copy of a frozendict serves as well as that."""
    return dict(FROZEN_DICT.items(mapping)) if FROZEN_DICT and isinstance(mapping, FROZEN_DICT) else mapping


def view_name(view: Any) -> str:
    """The method that made it: "keys", "values" or "items"."""
    return type(view).__name__.rpartition("_")[2]


def item_reader(sequence: Any) -> Callable[[Any, Any], Any]:
    return operator.getitem if type(sequence).__flags__ & IMMUTABLE_TYPE else builtin_base(sequence).__getitem__


def _members(container: Any) -> tuple[Any, ...]:
    return tuple(builtin_base(container).__iter__(container))
