"""The guards that native code can vouch for. Where it sees no change at all, their lines of Python are skipped.

Where it does see one, those lines decide: an equal number in place of another is no reason for a new trace.
"""

import gc
import types
from collections import OrderedDict
from typing import Any

from bibun.backends.cpu.watching import ANYTHING, Check, Row
from bibun.capture.state.reach import Holder
from bibun.capture.state.slots import Attribute, Entry, Member, Slot

_IDLE_ENTRIES = 4
"""A dict is gone through whole, which pays unless it has more than about this many entries for each guarded one."""


class Watches:
    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._values: dict[tuple[int, type], tuple[dict, dict[Any, Any]]] = {}
        """By an owner's id and the kind of its slots: the dict that holds them, and the values that must stay."""

    def watch_items(self, holder: Holder) -> bool:
        """Watch the keys of a dict and their order, if that can be done."""
        owner = holder.owner
        return isinstance(owner, dict) and not isinstance(owner, OrderedDict) and self._open(holder, Entry, owner)

    def watch_names(self, holder: Holder) -> bool:
        """Watch the names that a class or an instance defines, and an instance's class."""
        owner = holder.owner
        if isinstance(owner, type):
            return self._open(holder, Attribute, *gc.get_referents(vars(owner)))
        # Functions seldom have attributes, and other code may intercept `__dict__`.
        is_plain = type(owner) not in (dict, types.FunctionType) and not hasattr(
            type(owner).__getattribute__, "__code__"
        )
        if not (is_plain and type(owner).__dictoffset__ and self._open(holder, Attribute, vars(owner))):
            return False
        self._rows.append((Check.INSTANCE, owner, type(owner), vars(owner)))
        return True

    def watch(self, slot: Slot) -> bool:
        """Watch that a slot keeps its value, if that can be done."""
        if (id(slot.owner), type(slot)) in self._values:
            self._values[id(slot.owner), type(slot)][1][slot.key] = slot.value
        elif type(slot) is Member and slot.key == "__class__":
            return (id(slot.owner), Attribute) in self._values
        elif type(slot.owner) is types.CellType:
            self._rows.append((Check.CELL, slot.owner, slot.value, None))
        elif type(slot) is Member and type(slot.owner) is types.FunctionType and slot.key == "__code__":
            self._rows.append((Check.FUNCTION, slot.owner, slot.value, None))
        else:
            return False
        return True

    def rows(self) -> list[Row]:
        rows = list(self._rows)
        for entries, values in self._values.values():
            rows.append((Check.DICT, entries, dict.__len__(entries), None))
            rows += [(Check.ENTRY, entries, key, values.get(key, ANYTHING)) for key in dict.keys(entries)]
        return rows

    def _open(self, holder: Holder, kind: type, entries: dict) -> bool:
        if holder.whole or dict.__len__(entries) > _IDLE_ENTRIES * (len(holder.slots) + 2):
            return False
        self._values[id(holder.owner), kind] = (entries, {})
        return True
