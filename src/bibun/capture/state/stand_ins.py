"""Puts stand-ins into reachable state, reports what the code did to that state, and puts everything back."""

import copy
import dataclasses
import functools
import operator
import os
import pickle
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.variable import Parameter, Variable
from bibun.capture.state.code import site_of
from bibun.capture.state.forbidden import RISKY_IN_NUMPY, Forbidden
from bibun.capture.state.lazy_gradients import Unread
from bibun.capture.state.lifting import LIFTED
from bibun.capture.state.reach import Holder, Reach
from bibun.capture.state.slots import MISSING, Attribute, Entry, Slot, builtin_base
from bibun.capture.state.values import is_plain_array, is_scalar, items_of
from bibun.codegen import jit  # noqa: F401 - a fork must take this module's lock before LLVM's, which is registered first.
from bibun.ops.primitive import Wrapper
from bibun.tape.tracing import CompileError

lock = threading.RLock()
"""Held from before a walk until its stand-ins are gone."""
scenes: list["Scene"] = []
"""Those whose stand-ins are in place."""

if hasattr(os, "register_at_fork"):
    # A child must not inherit stand-ins. Its one thread keeps its identity, so it can release the lock.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

VARIABLE_FIELDS = [name for base in Variable.__mro__[:-1] for name in base.__slots__ if name != "__weakref__"]  # type: ignore[attr-defined]
_IMMUTABLE = (tuple, functools.partial, MethodType)


def is_constant(value: Any) -> bool:
    """Whether it is a scalar or a tuple of them, such as a shape."""
    return all(map(is_scalar, value)) if type(value) is tuple else is_scalar(value)


def differs(a: Any, b: Any) -> bool:
    """Whether code could tell `a` from `b`, which `is_constant`."""
    if type(a) is not type(b):
        return True
    if type(b) is tuple:
        return len(a) != len(b) or any(map(differs, a, b))
    return repr(a) != repr(b) if isinstance(b, float | complex | np.inexact) else bool(a != b)


def contents(data: Any) -> Any:
    """Something that is equal for as long as `data` is unchanged."""
    if type(data) is memoryview or is_plain_array(data):
        data = np.asarray(data)
    if type(data) is np.ndarray:
        return data.shape, data.dtype, data.tobytes()
    return pickle.dumps(data)


class _Reader:
    """Gives a Variable its earlier gradient back, and notes that it was wanted."""

    def __init__(self, variable: Variable, read: set[int]) -> None:
        self.key, self.read, self.earlier = id(variable), read, variable._grad
        self.value: Any = self.earlier.read.value if isinstance(self.earlier, Unread) else variable.grad  # type: ignore[attr-defined]

    def __call__(self) -> Any:
        self.read.add(self.key)
        return self.earlier.read() if isinstance(self.earlier, Unread) else self.value


class Scene:
    """Reachable state as it was when the scene was made. Arrays' contents are not kept."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.roots = reach.roots
        """The walk's roots. While stand-ins are in place, use these."""
        self.read_grads: set[int] = set()
        """The ids of the Variables whose earlier gradient was read."""
        self._placed: dict[Slot, Any] = {}
        self._rebuilt: dict[int, Any] = {}
        self._lifting = False
        self._fields = [[getattr(variable, name) for name in VARIABLE_FIELDS] for variable in reach.variables]
        self._frozen = {key: contents(data) for key, (_, data) in reach.frozen.items()}

    def place(self, stand_ins: Mapping[Any, Any], lifting: bool) -> None:
        self._lifting = lifting
        for slot in filter(_is_settable, self.reach.slots()):
            if is_grad(slot):
                new = Unread(_Reader(slot.owner, self.read_grads))
            elif (new := self._substitute(slot, stand_ins)) is slot.value:
                continue
            elif is_data(slot):
                slot.owner._origin = slot.owner._views = None
            self._placed[slot] = new
            slot.set(new)

    def rebound(self, *, constants: bool = False) -> list[tuple[Slot, Any]]:
        """The slots that now hold something else, each with its new value. Any other change is refused.

        A slot may take arrays, Variables, None, booleans and containers of them; with `constants`, any scalar too.
        """
        found = []
        for key, (path, data) in self.reach.frozen.items():
            if contents(data) != self._frozen[key]:
                self.refuse_change(path)
        for holder in self.reach.holders.values():
            for slot in filter(_is_settable, [*holder.slots, *self._additions(holder)]):
                old, new = self._placed.get(slot, slot.value), slot.get()
                if is_grad(slot) and id(slot.owner) in self.read_grads:
                    old = slot.value
                if new is old or (is_constant(old) and not differs(new, old)):
                    continue
                if not self._is_recordable(new, constants):
                    self.refuse_change(slot.path)
                found.append((slot, new))
        return found

    def restore(self) -> None:
        for holder in self.reach.holders.values():
            owner, items = holder.owner, holder.items
            if items is not None and not isinstance(owner, tuple | frozenset) and _is_rearranged(holder):
                base = builtin_base(owner)
                base.clear(owner)
                if isinstance(owner, dict):
                    for key, value in zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True):
                        base.__setitem__(owner, key, value)
                else:
                    (base.update if isinstance(owner, set) else base.extend)(owner, items)
            for slot in [*holder.slots, *self._new_names(holder)]:
                if slot.get() is not slot.value:
                    slot.set(slot.value)
        for variable, fields in zip(self.reach.variables, self._fields, strict=True):
            for name, value in zip(VARIABLE_FIELDS, fields, strict=True):
                setattr(variable, name, value)

    def refuse_change(self, path: str) -> NoReturn:
        self.refuse(
            path,
            f"the function changes {path}, which is Python state, so that would happen only once, while "
            "tracing. Keep a changing number in a 0-d array and update it in place (count = np.array(0), then "
            "count += 1), or return the value and store it outside.",
        )

    def refuse(self, path: str, message: str) -> NoReturn:
        """Raise an error at the line that names `path`."""
        site = site_of(reversed(re.findall(r"[^\W\d]\w*", path)), self.reach.codes)
        raise CompileError(message, site)

    def _substitute(self, slot: Slot, stand_ins: Mapping[Any, Any]) -> Any:
        value = slot.value
        if slot in self.reach.forbidden:
            return self._forbid(self.reach.forbidden[slot], slot.path)
        if slot in stand_ins or (id(value) in stand_ins and not slot.frozen):
            return stand_ins[slot if slot in stand_ins else id(value)]
        if not issubclass(type(value), _IMMUTABLE) or id(value) not in self.reach.holders:
            return value
        if id(value) not in self._rebuilt:
            slots = [each for each in self.reach.holders[id(value)].slots if not isinstance(each, Attribute)]
            parts = [self._substitute(each, stand_ins) for each in slots]
            same = all(part is each.value for part, each in zip(parts, slots, strict=True))
            self._rebuilt[id(value)] = value if same else _rebuild(value, parts)
        return self._rebuilt[id(value)]

    def _forbid(self, real: Any, path: str) -> Any:
        lifts = real is np and self._lifting
        if real is np and not lifts and RISKY_IN_NUMPY.isdisjoint(self.reach.users_names):
            return real
        if id(real) not in self._rebuilt:
            self._rebuilt[id(real)] = Forbidden(real, path, LIFTED if lifts else None)
        return self._rebuilt[id(real)]

    def _additions(self, holder: Holder) -> list[Slot]:
        owner, added = holder.owner, self._new_names(holder)
        if holder.items is not None and _is_rearranged(holder):
            keys = items_of(owner)[: len(owner)] if isinstance(owner, dict) and not holder.whole else []
            known = len(holder.items) // 2
            kept = all(map(operator.is_, keys[:known], holder.items))
            if len(keys) <= known or not kept or any(type(key) is not str for key in keys[known:]):
                self.refuse_change(holder.path)
            added += [Entry(owner, key, f"{holder.path}[{key!r}]") for key in keys[known:]]
        return added

    def _new_names(self, holder: Holder) -> list[Slot]:
        if holder.names is None:
            return []
        is_globals = type(holder.owner) is dict
        names = [name for name in list(holder.owner if is_globals else vars(holder.owner)) if name not in holder.names]
        if is_globals:
            known = {slot.key for slot in holder.slots}
            return [Entry(holder.owner, name, name) for name in names if name in self.reach.names and name not in known]
        return [Attribute(holder.owner, name, f"{holder.path}.{name}") for name in names if name != "__slotnames__"]

    def _is_recordable(self, value: Any, constants: bool) -> bool:
        leaves = _leaves(value)
        if any(isinstance(leaf, Parameter) and id(leaf) not in self.reach.holders for leaf in leaves):
            return False
        arrays = [isinstance(leaf, np.ndarray | Wrapper) for leaf in leaves]
        plain = [leaf is None or type(leaf) is bool or (constants and is_scalar(leaf)) for leaf in leaves]
        return value is not MISSING and (any(arrays) or all(plain))


@contextmanager
def standing_in(reach: Reach, stand_ins: Mapping[Any, Any], *, lifting: bool = False) -> Iterator[Scene]:
    """Replace arrays, by their ids, and the values of single `Slot`s. On leaving, restore all reachable state.

    With `lifting`, the user's code finds the `LIFTED` functions in NumPy.
    """
    with lock:
        scene = Scene(reach)
        scenes.append(scene)
        try:
            scene.place(stand_ins, lifting)
            yield scene
        finally:
            try:
                uninterrupted(scene.restore)
            finally:
                scenes.pop()


def uninterrupted(undo: Callable[[], None]) -> None:
    """Start `undo` again if Ctrl-C lands in it: state that is half put back would stay so for good."""
    try:
        undo()
    except KeyboardInterrupt:
        undo()
        raise


def _is_settable(slot: Slot) -> bool:
    return isinstance(slot, Attribute) or not isinstance(slot.owner, _IMMUTABLE)


def is_grad(slot: Slot) -> bool:
    return isinstance(slot.owner, Variable) and slot.key == "_grad"


def is_data(slot: Slot) -> bool:
    return isinstance(slot.owner, Variable) and slot.key == "_value"


def _is_rearranged(holder: Holder) -> bool:
    """Whether a container has changed in a way that its slots do not show."""
    assert holder.items is not None
    now, before = items_of(holder.owner), holder.items
    compared = len(before) if holder.whole else len(before) // 2 * isinstance(holder.owner, dict)
    return len(now) != len(before) or not all(map(operator.is_, now[:compared], before))


def _rebuild(value: Any, parts: list[Any]) -> Any:
    if isinstance(value, MethodType):
        return MethodType(*parts)
    if isinstance(value, tuple):
        return tuple.__new__(type(value), parts)
    rebuilt = copy.copy(value)
    rebuilt.__setstate__((*parts, vars(value)))
    return rebuilt


def _leaves(value: Any) -> list[Any]:
    """What is inside containers and dataclasses."""
    leaves, waiting, seen = [], [value], set()
    while waiting:
        each = waiting.pop()
        if id(each) in seen:
            continue
        seen.add(id(each))
        if isinstance(each, tuple | list | dict):
            waiting += each.values() if isinstance(each, dict) else each
        elif dataclasses.is_dataclass(type(each)):
            waiting += [getattr(each, field.name) for field in dataclasses.fields(each)]
        else:
            leaves.append(each)
    return leaves
