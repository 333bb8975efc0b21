"""Finds everything that a function can reach, without running it."""

import array
import collections
import dataclasses
import enum
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bibun.autodiff.variable import Parameter, Variable
from bibun.capture.state.caches import cached_arrays, is_users_cache
from bibun.capture.state.code import Author, author_of, names_in, names_in_methods
from bibun.capture.state.forbidden import BUILTINS, Forbidden, is_forbidden
from bibun.capture.state.lazy_gradients import Unread
from bibun.capture.state.slots import MISSING, Attribute, Cell, Entry, Item, Member, Setting, Slot
from bibun.capture.state.values import CONTAINERS, is_plain_array, is_scalar, items_of, members_of, wrapped_by
from bibun.ops.primitive import Wrapper
from bibun.tape.tape import Tape
from bibun.tape.tracing import Trace

_LIBRARY_DECORATORS = ("fused.<locals>.decorate.<locals>.call", "at_least_float32.<locals>.widened")
_OPAQUE = (Tape, Trace, Forbidden, np.ufunc, types.CodeType, types.MemberDescriptorType, types.GetSetDescriptorType)
_NAMESPACES = ("SimpleNamespace", "Namespace", "_local")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_NEVER_RUN = {*_CONSTRUCTORS, "__repr__", "__str__", "__del__", "__getstate__", "__setstate__", "__reduce__"}
_NEVER_RUN |= {"__init_subclass__", "__class_getitem__", "__dir__", "__deepcopy__", "__copy__", "__reduce_ex__"}
_DATACLASS_METHODS = ("__eq__", "__hash__", "__setattr__", "__delattr__", "__replace__")
_LONG = 16


@dataclass(eq=False)
class Holder:
    """A reachable object, and those of its slots that the code could read or write."""

    owner: Any
    path: str
    slots: list[Slot] = field(default_factory=list)
    items: list[Any] | None = None
    """For a container, `items_of` it."""
    whole: bool = False
    """The container has no slots, and is compared as a whole."""
    names: set[str] | None = None
    """For a namespace, all the names that it defines."""
    builtins: set[str] = field(default_factory=set)
    """For globals, the built-ins that the code names, and that a new global could hide."""
    unique: bool = False
    """No other object can take its place, however alike they look."""


class Reach:
    """The state within reach of some functions and values.

    A function reaches its closure, its defaults and the globals that it names. An object offers its items, and those
    attributes that any reached code names; code that uses `getattr` or `vars` reaches them all.
    """

    def __init__(self, roots: Sequence[Any], paths: Sequence[str] = ()) -> None:
        self.roots = list(roots)
        self.holders: dict[int, Holder] = {}
        self.anchors: dict[int, Any] = {}
        """Objects that are reached through no slot, such as an instance's class or a function's globals."""
        self.arrays: dict[int, Any] = {}
        """ndarrays, and wrappers other than users' Variables."""
        self.frozen: dict[int, tuple[str, Any]] = {}
        """Data for which nothing can stand in, with its path."""
        self.variables: list[Variable] = []
        self.caches: dict[str, Any] = {}
        """The user's `functools.cache` functions, by their paths."""
        self.forbidden: dict[Slot, Any] = {}
        self.codes: dict[types.CodeType, None] = {}
        """The user's own code, in the order found."""
        self.names: set[str] = set()
        self.users_names: set[str] = set()
        self.imports: set[str] = set()
        self.unimported: set[str] = set()
        """Modules that the code may import, whose state is not there to be found yet."""
        self.reflecting: set[Author] = set()
        self.iterates = False
        """The user's code may go through a dict in order."""
        self.compares_identity = False
        self._waiting: dict[tuple[str, bool], list[Callable[[], Any]]] = collections.defaultdict(list)
        self._on_reflection: list[tuple[Author, Callable[[], Any]]] = []
        self._tasks: collections.deque[Callable[[], Any]] = collections.deque()
        self._found: set[tuple[int, type, Any]] = set()
        self._constructed: set[type] = set()

        self.root = self._holder(self.roots, "")
        for index in range(len(roots)):
            self._add(Item(self.roots, index, paths[index] if paths else getattr(roots[index], "__name__", "it")))
        # Base classes whose code is not read use these.
        self._name(["forward", "backward", "data", "maps"], by_user=False)
        while self._tasks:
            self._tasks.popleft()()
        del self._waiting, self._on_reflection  # These refer back to the walk, which would keep the arguments alive.

    def slots(self) -> list[Slot]:
        return [slot for holder in self.holders.values() for slot in holder.slots]

    def _holder(self, owner: Any, path: str) -> Holder:
        if id(owner) not in self.holders:
            self.holders[id(owner)] = Holder(owner, path)
        return self.holders[id(owner)]

    def _add(self, slot: Slot, value: Any = MISSING) -> None:
        if (key := (id(slot.owner), type(slot), slot.key)) in self._found:
            return
        self._found.add(key)
        slot.value = value = slot.get() if value is MISSING else value
        self.holders[id(slot.owner)].slots.append(slot)
        if value is MISSING or is_scalar(value):
            self._anchor(value, slot.path)
        elif not issubclass(type(value), (np.ndarray, Wrapper, types.CellType, *CONTAINERS)) and is_forbidden(value):
            self.forbidden[slot] = value
        else:
            self._tasks.append(lambda: self._visit(value, slot.path, slot.frozen))

    def _anchor(self, value: Any, path: str) -> None:
        # A member of the user's enum, or a number of the user's class, is compared by value but has attributes too.
        if value is not MISSING and (not is_scalar(value) or author_of(type(value).__module__) is Author.USER):
            self.anchors[id(value)] = value
            self._tasks.append(lambda: self._visit(value, path, isinstance(value, np.ndarray | tuple)))

    def _name(self, names: Iterable[str], by_user: bool) -> None:
        for name in sorted(set(names) - (self.users_names if by_user else self.names)):
            self.names.add(name)
            self._tasks += self._waiting.pop((name, False), ())
            if by_user:
                self.users_names.add(name)
                self._tasks += self._waiting.pop((name, True), ())

    def _reflect(self, author: Author) -> None:
        if author not in self.reflecting:
            self.reflecting.add(author)
            self._tasks += [task for reader, task in self._on_reflection if reader is author]

    def _when_named(self, name: str, task: Callable[[], Any], *readers: Author, by_user: bool = False) -> None:
        """Do `task` once some code names `name`, or code by one of `readers` reflects."""
        if name in (self.users_names if by_user else self.names) or not self.reflecting.isdisjoint(readers):
            task()
        else:
            self._waiting[name, by_user].append(task)
            self._on_reflection += [(reader, task) for reader in readers]

    def _visit(self, value: Any, path: str, frozen: bool) -> None:
        kind = type(value)
        if issubclass(kind, np.ndarray):
            if is_plain_array(value) and not frozen:
                self.arrays[id(value)] = value
            elif id(value) not in self.frozen:
                self.frozen[id(value)] = (path, value)
                for item in value.flat if value.dtype == object else ():
                    self._anchor(item, path)
        elif issubclass(kind, Wrapper) and not (isinstance(value, Variable) and value.level == 0):
            self.arrays[id(value)] = value
        elif issubclass(kind, type):
            self._visit_class(value, constructed=True)
        elif kind is types.ModuleType:
            self._visit_module(value)
        elif id(value) not in self.holders and not issubclass(kind, _OPAQUE):
            self._visit_object(self._holder(value, path), frozen)

    def _visit_object(self, holder: Holder, frozen: bool) -> None:
        value, path, kind = holder.owner, holder.path, type(holder.owner)
        if kind is types.FunctionType:
            self._visit_function(holder)
        elif kind is types.CellType:
            self._add(Member(value, "cell_contents", path))
        elif kind is types.MethodType:
            self._add(Member(value, "__func__", path, fixed=True))
            self._add(Member(value, "__self__", "self", fixed=True))
        elif issubclass(kind, functools.partial):
            for name in ("func", "args", "keywords"):
                self._add(Member(value, name, f"{path}.{name}", fixed=True))
        elif kind is ContextVar:
            holder.unique = True
            self._add(Setting(value, None, path))
        elif (inside := wrapped_by(value)) is not None:
            holder.unique = True
            if is_users_cache(value):
                self.caches[path] = value
                inside += cached_arrays(value)
            for each in inside:
                self._anchor(each, path)
        elif kind in (operator.attrgetter, operator.methodcaller):
            holder.unique = True
            self._reflect(Author.USER)
        elif kind in (bytearray, array.array, memoryview) or (
            hasattr(kind, "__array__") and author_of(kind.__module__) is Author.FOREIGN
        ):
            holder.unique = True
            self.frozen[id(value)] = (path, value)
        else:
            if issubclass(kind, Variable):
                self._visit_variable(value, path)
            elif issubclass(kind, CONTAINERS):
                self._visit_container(holder, frozen)
            if kind not in (*CONTAINERS, Variable, Parameter):
                self._visit_instance(holder, frozen)

    def _visit_variable(self, variable: Variable, path: str) -> None:
        self.variables.append(variable)
        self._add(Member(variable, "_value", f"{path}.data"), variable.data)
        unread = variable._grad
        grad = unread.read.value if isinstance(unread, Unread) else variable.grad  # type: ignore[attr-defined]
        self._add(Member(variable, "_grad", f"{path}.grad"), grad)
        self._when_named("name", functools.partial(self._add, Member(variable, "_name", f"{path}.name")), by_user=True)

    def _visit_container(self, holder: Holder, frozen: bool) -> None:
        container, path = holder.owner, holder.path
        holder.items = items = items_of(container)
        if isinstance(container, set | frozenset) or (len(items) > _LONG and all(map(is_scalar, items))):
            holder.whole = True
            for item in items:
                self._anchor(item, path)
        elif isinstance(container, dict):
            for index, key in enumerate(items[: len(items) // 2]):
                if not is_scalar(key):
                    self._tasks.append(functools.partial(self._visit, key, f"list({path})[{index}]", False))
                self._add(Entry(container, key, f"{path}[{key if is_scalar(key) else index!r}]", frozen=frozen))
        else:
            for index in range(len(items)):
                self._add(Item(container, index, f"{path}[{index}]", fixed=isinstance(container, tuple), frozen=frozen))

    def _visit_instance(self, holder: Holder, frozen: bool) -> None:
        instance, kind = holder.owner, type(holder.owner)
        author = author_of(kind.__module__)
        self._visit_class(kind, constructed=False)
        if author in (Author.USER, Author.LIBRARY):  # Not through `_add`: this gives no code the constructor.
            holder.slots.append(Member(instance, "__class__", f"{holder.path}.__class__", kind))
        if isinstance(instance, enum.Enum):
            self._when_named("value", functools.partial(self._name, ["_value_"], by_user=True))
        slots: list[Slot] = [Member(instance, name, f"{holder.path}.{name}") for name in members_of(kind)]
        if isinstance(getattr(instance, "__dict__", None), dict):
            holder.names = set(vars(instance))
            slots += [Attribute(instance, key, f"{holder.path}.{key}") for key in vars(instance) if type(key) is str]
        by_name = author in (Author.USER, Author.LIBRARY) or kind.__name__ in _NAMESPACES
        holder.unique = not by_name and holder.items is None
        inherited = [base for base in kind.__mro__ if author_of(base.__module__) is not Author.USER]
        searched = any(author_of(base.__module__) is Author.LIBRARY for base in inherited)
        for slot in slots:
            slot.frozen = author is Author.FOREIGN or (frozen and not by_name)
            if by_name:
                member = _is_member(slot.get())
                readers = [Author.USER, *[Author.LIBRARY] * (searched and member)]
                # That an optimizer has `steps` is no reason to guard the `steps` of the user's trainer.
                private = author is Author.USER and not member
                private = private and not any(slot.key in names_in_methods(base) for base in inherited)
                self._when_named(slot.key, functools.partial(self._add, slot), *readers, by_user=private)
            elif author is not Author.ENGINE:
                self._add(slot)
            elif not isinstance(slot.get(), dict):  # The engine's objects keep caches, and never rebind the rest.
                slot.fixed = True
                self._add(slot)
        if author is Author.ENGINE:
            holder.names = None

    def _visit_class(self, kind: type, constructed: bool) -> None:
        if (not constructed and id(kind) in self.holders) or kind in self._constructed:
            return
        if constructed:
            self._constructed.add(kind)
        for base in kind.__mro__:
            author = author_of(base.__module__)
            if author not in (Author.USER, Author.LIBRARY):
                continue
            known, holder = id(base) in self.holders, self._holder(base, base.__name__)
            self.anchors[id(base)], holder.unique = base, True
            holder.names = set(vars(base)) if author is Author.USER else None
            for name, value in vars(base).items():
                is_code = callable(value) or hasattr(type(value), "__get__")
                slot = Attribute(base, name, f"{holder.path}.{name}", fixed=is_code and author is Author.LIBRARY)
                if name in _CONSTRUCTORS and constructed:
                    self._add(slot)
                elif name in _CONSTRUCTORS and author is Author.USER:
                    self._when_named("__class__", functools.partial(self._add, slot), by_user=True)
                elif known or name in _NEVER_RUN or name.startswith("_abc_") or type(value) in _OPAQUE:
                    continue
                elif not name.startswith("__"):
                    readers = [Author.USER] * (author is Author.USER)
                    self._when_named(name, functools.partial(self._add, slot), *readers)
                elif is_code and not (name in _DATACLASS_METHODS and dataclasses.is_dataclass(base)):
                    self._add(slot)

    def _visit_module(self, module: types.ModuleType) -> None:
        namespace, author = vars(module), author_of(module.__name__)
        if id(module) in self.holders or author not in (Author.USER, Author.LIBRARY):
            return
        self._holder(module, module.__name__).unique = True
        if author is Author.USER:
            self._globals(namespace).names = set(namespace)
        for name in list(namespace):
            if not name.startswith("__"):
                task = functools.partial(self._add_global, namespace, name, f"{module.__name__}.{name}")
                self._when_named(name, task, *[Author.USER] * (author is Author.USER), by_user=author is Author.USER)

    def _visit_function(self, holder: Holder) -> None:
        function = holder.owner
        code, namespace = function.__code__, function.__globals__
        author = author_of(namespace.get("__name__"))
        if author is not Author.USER and code.co_qualname in _LIBRARY_DECORATORS:
            # These decorators hold only caches, which never change a result.
            holder.unique = True
            self._anchor(function.__wrapped__, function.__name__)
            return
        for index, name in enumerate(code.co_freevars):
            if name != "__class__":
                self._add(Cell(function, index, name, fixed=True))
        if author is not Author.USER and not code.co_freevars:
            holder.unique = True
        else:
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                fixed = author is not Author.USER or getattr(function, name) is None
                self._add(Member(function, name, f"{function.__name__}.{name}", fixed=fixed))
        if author not in (Author.USER, Author.LIBRARY):
            return
        names = names_in(code)
        self._name(names.attributes, by_user=author is Author.USER)
        if names.reflects:
            self._reflect(author)
        everything = author is Author.USER and not names.globals.isdisjoint(("globals", "eval", "exec"))
        for name in sorted(names.globals.union(key for key in namespace if everything and not key.startswith("_"))):
            self._add_global(namespace, name, name)
        if author is Author.USER:
            self.codes[code] = None
            self.imports |= names.imports
            self.iterates |= names.iterates
            self.compares_identity |= names.compares_identity
            holder.names = set(vars(function))
            for name in vars(function):
                self._when_named(name, functools.partial(self._add, Attribute(function, name, f"{holder.path}.{name}")))
            for name in names.imports:
                for each in {name, name.partition(".")[0], f"{namespace.get('__package__')}.{name}".rstrip(".")}:
                    if each in sys.modules:
                        self._anchor(sys.modules[each], each)
                    elif author_of(each) is Author.USER:
                        self.unimported.add(each)

    def _globals(self, namespace: dict[str, Any]) -> Holder:
        self.anchors[id(namespace)] = namespace
        holder = self._holder(namespace, "globals")
        holder.unique = True
        return holder

    def _add_global(self, namespace: dict[str, Any], name: str, path: str) -> None:
        value, is_builtin = namespace.get(name, MISSING), name in vars(sys.modules["builtins"])
        if author_of(namespace.get("__name__")) is not Author.USER:
            if value is not MISSING and not isinstance(value, (np.ndarray, *CONTAINERS)) and not _is_engine(value):
                self._anchor(value, path)
            return
        holder = self._globals(namespace)
        if value is MISSING and is_builtin:
            holder.builtins.add(name)
        if value is not MISSING or name in BUILTINS or not is_builtin:
            self._add(slot := Entry(namespace, name, path, fixed=value is MISSING and name in BUILTINS))
            if slot.fixed and slot in holder.slots:
                self.forbidden[slot] = BUILTINS[name]


def _is_engine(value: Any) -> bool:
    return author_of(getattr(value, "__module__", None)) is Author.ENGINE and not isinstance(value, Variable)


def _is_member(value: Any, depth: int = 0) -> bool:
    """Whether a module's search for its layers, parameters and buffers could find something in `value`."""
    if isinstance(value, CONTAINERS):
        return depth < _LONG and any(_is_member(item, depth + 1) for item in items_of(value))
    return callable(value) or isinstance(value, Parameter) or (depth == 0 and isinstance(value, np.ndarray))
