"""Writes the straight-line code that checks reachable state against a trace, and finds the trace's inputs.

An object is either pinned, and checked by identity, or loose, and checked by its type and its slots so that another
like it will do. Arguments are loose, and so is what the function rebinds or the caller keeps replacing.
"""

import collections
import operator
import types
from collections.abc import Collection
from numbers import Number
from typing import Any, NamedTuple

from bibun.autodiff.variable import Parameter, Variable
from bibun.capture.calls.inputs import Inputs, supplied_slots
from bibun.capture.calls.layouts import native_type
from bibun.capture.calls.source import Source
from bibun.capture.calls.watches import Watches
from bibun.capture.state.caches import cached_arrays
from bibun.capture.state.reach import Holder
from bibun.capture.state.slots import MISSING, Attribute, Entry, Item, Slot, builtin_base
from bibun.capture.state.stand_ins import Scene, contents, differs, is_constant, is_data, is_grad
from bibun.capture.state.values import is_plain_array, is_scalar, items_of
from bibun.ops.devices import DeviceArray


class Assumption(NamedTuple):
    """Something that a trace took for granted, kept to explain why it had to be made again."""

    about: str
    value: Any

    def conflicts_with(self, other: "Assumption") -> bool:
        return self.about != other.about or differs(self.value, other.value)


class Guards:
    def __init__(
        self, source: Source, scene: Scene, inputs: Inputs, rebound: Collection[Slot], replaced: Collection[str]
    ) -> None:
        """Use after the scene is restored. `replaced` holds the paths at which new objects keep appearing."""
        self.source, self.scene, self.reach, self.inputs = source, scene, scene.reach, inputs
        self.lines: list[str] = []
        self.watches = Watches()
        self.watched_lines: list[str] = []
        """Those that hold for sure while the watches see no change."""
        self.assumptions: dict[str, Assumption] = {}
        self.pinned: dict[int, Any] = {}
        self._rebound, self._replaced, self._written = rebound, replaced, inputs.written()
        self._bound: set[int] = set()
        self._loose: list[Any] = []
        self._holders: collections.deque[Holder] = collections.deque()
        self._undecided: collections.deque[tuple[Slot, str]] = collections.deque()

        args, kwargs, *captured = self.reach.roots
        # An object whose id is a key somewhere is known by its identity.
        keys = [slot.key for slot in self.reach.slots() if type(slot.key) is int and slot.key in self.reach.holders]
        for each in (*captured, *self.reach.anchors.values(), *(self.reach.holders[key].owner for key in keys)):
            self._pin(each)
        self._drain()
        for name, value in (("args", args), ("kwargs", kwargs)):
            self._check_arguments(name, value)
        self._drain()
        self._check_contents()
        self._check_distinct()

    def _miss_if(self, condition: str) -> None:
        self.lines.append(f"if {condition}: break")

    def _drain(self) -> None:
        """Pinned objects go first, so that one that is also reached by a loose path stays pinned."""
        while self._holders or self._undecided:
            if self._holders:
                self._check_holder(self._holders.popleft())
            else:
                self._check_loose(*self._undecided.popleft())

    def _pin(self, value: Any) -> None:
        if id(value) not in self._bound:
            self._bound.add(id(value))
            self.pinned[id(value)] = self.source.namespace[self.source.name(value)] = value
            if id(value) in self.reach.holders:
                self._holders.append(self.reach.holders[id(value)])

    def _check_arguments(self, name: str, value: Any) -> None:
        if not value:
            self._miss_if(name)
            self.source.namespace[self.source.name(value)] = value
        else:
            self.lines.append(f"{self.source.name(value)} = {name}")
            self._bound.add(id(value))
            self._holders.append(self.reach.holders[id(value)])

    def _check_holder(self, holder: Holder) -> None:
        owner, constant = holder.owner, self.source.constant
        name, pinned = self.source.name(owner), id(owner) in self.pinned
        if holder.items is not None and not (pinned and isinstance(owner, tuple | frozenset)):
            start = len(self.lines)
            self._check_container(holder, name, pinned)
            self._set_aside(start, pinned and self.watches.watch_items(holder))
        if holder.names is not None:
            start = len(self.lines)
            self._check_names(holder, name)
            self._set_aside(start, pinned and self.watches.watch_names(holder))
        for builtin in sorted(holder.builtins):
            self._miss_if(f"{builtin!r} in {name}")
        if isinstance(owner, types.FunctionType) and not pinned:
            self._miss_if(f"{name}.__globals__ is not {constant(owner.__globals__)}")
        if isinstance(owner, Variable):
            self._check_variable(holder, name, pinned)
        by_position = self._check_keys(holder, name, pinned)
        for slot in holder.slots:
            if slot.value is MISSING:
                if not slot.fixed and (type(owner) is not dict or slot in self._rebound):
                    self._miss_if(f"{constant(type(slot)(None, slot.key, ''))}.peek({name}) is not {constant(MISSING)}")
            elif pinned and slot.fixed and slot not in self.inputs.numbers:
                if not is_scalar(slot.value):
                    self._settle(slot.value)
            elif not is_grad(slot) and not is_data(slot):
                start = len(self.lines)
                self._check_slot(slot, by_position.get(slot) or slot.reading(name, constant), pinned)
                is_settled = slot not in self.inputs.numbers and (
                    is_scalar(slot.value) or id(slot.value) in self.pinned
                )
                self._set_aside(start, pinned and is_settled and self.watches.watch(slot))

    def _set_aside(self, start: int, is_watched: bool) -> None:
        if is_watched:
            self.watched_lines += self.lines[start:]
            del self.lines[start:]

    def _check_names(self, holder: Holder, name: str) -> None:
        """A new attribute may hide the class's, or change what `hasattr` says."""
        owner = holder.owner
        namespace, expression = (owner, name) if type(owner) is dict else (vars(owner), f"{name}.__dict__")
        if isinstance(owner, type):
            expression = self.source.constant(namespace)  # Each `__dict__` would make another view of it.
        # Functions seldom have attributes, and a script's own globals come and go.
        seldom = isinstance(owner, types.FunctionType) or namespace.get("__name__") == "__main__"
        if not seldom or any(slot.owner is owner and slot.value is MISSING for slot in self._rebound):
            self._miss_if(f"len({expression}) != {len(namespace)}")
            self._check_none_deleted(holder, name, expression)
            self.assumptions[f"{holder.path}.__dict__"] = Assumption("length", len(namespace))

    def _check_none_deleted(self, holder: Holder, name: str, namespace: str) -> None:
        """A deleted attribute would make room in the count for a new one."""
        owner, constant = holder.owner, self.source.constant
        if isinstance(owner, type):
            self._miss_if(f"next(reversed({namespace})) is not {constant(next(reversed(vars(owner))))}")
        elif type(owner) is not dict:
            for key in sorted(vars(owner).keys() - {slot.key for slot in holder.slots}, key=str):
                is_backed = type(key) is not str or hasattr(type(owner), key) or hasattr(type(owner), "__getattr__")
                self.lines.append(
                    f"{namespace}[{constant(key)}]" if is_backed else Attribute(owner, key, "").reading(name, constant)
                )

    def _check_keys(self, holder: Holder, name: str, pinned: bool) -> dict[Slot, str]:
        """Check the keys of a dict that are objects. If they are loose, say how to find their values."""
        keys = _object_keys(holder)
        if pinned or not keys:
            for key in keys:
                self._settle(key)
            return {}
        entries = [slot for slot in holder.slots if isinstance(slot, Entry)]
        self.lines.append(f"{name}_items = {self.source.constant(items_of)}({name})")
        for index, slot in enumerate(entries):
            key = Item(None, index, f"list({holder.path})[{index}]", slot.key)
            self._check_slot(key, f"{name}_items[{index}]", pinned=False)
        return {slot: f"{name}_items[{index}]" for index, slot in enumerate(entries, len(entries))}

    def _settle(self, value: Any) -> None:
        """Take as it is an object that cannot be replaced where it was found."""
        if id(value) in self._bound and id(value) not in self.pinned:
            self._miss_if(f"{self.source.name(value)} is not {self.source.constant(value)}")
        self._pin(value)

    def _check_container(self, holder: Holder, name: str, pinned: bool) -> None:
        owner, constant = holder.owner, self.source.constant
        base = builtin_base(owner)
        length = base.__len__(owner)
        self.assumptions[f"len({holder.path})"] = Assumption("length", length)
        if holder.whole:
            copy = base(base.items(owner) if isinstance(owner, dict) else base.__iter__(owner))
            self._miss_if(f"{constant(base)}.__ne__({name}, {constant(copy)})")
            assert holder.items is not None
            if any(isinstance(item, Number) for item in holder.items):  # Python takes 1, 1.0 and True for equal.
                self._miss_if(f"{constant(_changed)}({name}, {constant(holder.items)})")
            self.assumptions[holder.path] = Assumption("contents", holder.items)
        elif isinstance(owner, dict) and length > 1 and self._needs_order(holder, pinned):
            keys = name if type(owner) is dict else f"{constant(base)}.keys({name})"
            self._miss_if(f"[*{keys}] != {constant([*base.keys(owner)])}")
        elif type(owner).__len__ is base.__len__:
            self._miss_if(f"len({name}) != {length}" if length else name)
        else:
            self._miss_if(f"{constant(base)}.__len__({name}) != {length}")

    def _needs_order(self, holder: Holder, pinned: bool) -> bool:
        """Whether to compare a dict's keys in order. Loose keys that are objects are checked by position instead."""
        if not pinned:
            return not _object_keys(holder)
        return isinstance(holder.owner, collections.OrderedDict) or self.reach.iterates

    def _check_variable(self, holder: Holder, name: str, pinned: bool) -> None:
        variable = holder.owner
        data, grad = (next(filter(test, holder.slots)) for test in (is_data, is_grad))
        self._miss_if(f"{name}._node is {'not ' * (variable._node is None)}None")
        self.assumptions[f"{holder.path}.requires_grad"] = Assumption("value", variable.requires_grad)
        changed = id(data.value) in self._written or data in self._rebound or grad in self._rebound
        if isinstance(variable, Parameter):
            self._check_slot(data, f"{name}._value", pinned)
        else:
            if changed and variable._node is not None and not variable._node.parents:
                self._miss_if(f"{name}._node.parents")
            # A graph may share data that has not been exposed, so it must not be written or handed on.
            exposes = id(data.value) in self._written or id(data.value) in self.inputs.exported
            self._check_slot(data, f"{name}.data" if exposes else f"{name}._value", pinned)
        if id(variable) in self.scene.read_grads:
            self._check_slot(grad, f"{name}.{'_grad' if grad.value is None else 'grad'}", pinned=False)

    def _check_slot(self, slot: Slot, expression: str, pinned: bool) -> None:
        value, constant = slot.value, self.source.constant
        if slot in self.inputs.numbers:
            self.lines.append(f"{self.source.name(slot)} = {expression}")
            if type(value) is not float or not self.inputs.stand_ins[slot].touched:
                self._miss_if(f"type({self.source.name(slot)}) is not {constant(type(value))}")
        elif is_scalar(value) or self._is_known_by_value(value):
            self.assumptions[slot.path] = Assumption("value", value)
            if value is None or type(value) is bool:
                self._miss_if(f"{expression} is not {value}")
            else:
                self.source.namespace[self.source.name(value)] = value
                known = constant(value)
                self._miss_if(f"{expression} is not {known} and {constant(differs)}({expression}, {known})")
        elif id(value) in self._bound:
            self._miss_if(f"{expression} is not {self.source.name(value)}")
        elif (is_plain_array(value) or isinstance(value, DeviceArray)) and not slot.frozen:
            self._bind_array(slot, expression)
        elif self._can_be_loose(slot) and (not pinned or slot in self._rebound or slot.path in self._replaced):
            self._undecided.append((slot, expression))
        else:
            self._pin(value)
            self._miss_if(f"{expression} is not {self.source.name(value)}")
            self.assumptions[slot.path] = Assumption("identity", id(value))

    def _is_known_by_value(self, value: Any) -> bool:
        if not is_constant(value) or id(value) in self._bound or id(value) not in self.reach.holders:
            return False
        slots = self.reach.holders[id(value)].slots
        self.assumptions.update((slot.path, Assumption("value", slot.value)) for slot in slots)
        return not any(slot in self.inputs.numbers for slot in slots)

    def _bind_array(self, slot: Slot, expression: str) -> None:
        array, name = slot.value, self.source.name(slot.value)
        self._bound.add(id(array))
        self._loose.append(array)
        self.lines.append(f"{name} = {expression}")
        if self.inputs.is_touched(array):  # The native code checks it.
            self.assumptions[slot.path] = Assumption("shape or dtype", str(native_type(array)))
        elif not is_data(slot):
            self._miss_if(f"type({name}) is not {self.source.constant(type(array))}")

    def _can_be_loose(self, slot: Slot) -> bool:
        holder = self.reach.holders.get(id(slot.value))
        return holder is not None and not holder.unique and not slot.frozen and slot not in self.reach.forbidden

    def _check_loose(self, slot: Slot, expression: str) -> None:
        value, name = slot.value, self.source.name(slot.value)
        if id(value) in self._bound:
            self._miss_if(f"{expression} is not {name}")
            return
        self._bound.add(id(value))
        self._loose.append(value)
        self._miss_if(f"type({name} := {expression}) is not {self.source.constant(type(value))}")
        self.assumptions[slot.path] = Assumption("type", type(value).__name__)
        self._holders.append(self.reach.holders[id(value)])

    def _check_contents(self) -> None:
        fixed = [(path, self.source.constant(data), data) for path, data in self.reach.frozen.values()]
        read = [(self.inputs.path(array), self.source.name(array), array) for array in self.inputs.read.values()]
        for path, name, data in fixed + read:
            known = contents(data)
            self._miss_if(f"{self.source.constant(contents)}({name}) != {self.source.constant(known)}")
            self.assumptions[path] = Assumption("contents", known)
        for cache in filter(cached_arrays, self.reach.caches.values()):
            self._miss_if(f"{self.source.constant(cache)}.cache_info().currsize < {cache.cache_info().currsize}")

    def _check_distinct(self) -> None:
        """Objects that were apart must stay apart if one of their kind is changed, or the code can tell with `is`."""
        kinds = {type(slot.owner) for slot in self._rebound}
        if self.reach.compares_identity:
            supplied = [slot.value for slot in supplied_slots(self.reach) if not is_scalar(slot.value)]
            kinds.update(type(each) for each in supplied if id(each) not in self.pinned)
        loose = [self.source.name(each) for each in self._loose if type(each) in kinds]
        others = frozenset(key for key, each in self.pinned.items() if type(each) in kinds)
        if len(loose) > 1 or (loose and others):
            ids = ", ".join(f"id({name})" for name in loose)
            self._miss_if(f"len({{{ids}}} - {self.source.constant(others)}) != {len(loose)}")


def _changed(container: Any, items: list[Any]) -> bool:
    now = items_of(container)
    return any(map(operator.is_not, now, items)) and any(map(differs, now, items))


def _object_keys(holder: Holder) -> list[Any]:
    return [slot.key for slot in holder.slots if isinstance(slot, Entry) and not is_scalar(slot.key)]
