"""Stands between the code and a list that a loop has made into `Rows`: its methods, its items and its length."""

import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.capture.assumptions import Outgrown
from bibun.capture.bodies.aliases import owner
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.extents.converting import LONGEST, Converting, NeedsRows, NeedsToRead, NeedsToReorder, NeedsToReplace
from bibun.capture.extents.items import (
    ItemType,
    Nested,
    common_type,
    has_only_numbers,
    is_a_number,
    leaf_types,
)
from bibun.capture.extents.list_functions import call_on_rows
from bibun.capture.extents.lists import Borrowed, InnerRows, Rows, Table, item_type, items_type
from bibun.capture.extents.ragged import Ragged
from bibun.capture.flow.frames import UsersFrame
from bibun.capture.flow.iterators import Indexed, Items
from bibun.capture.flow.merging import Mismatch
from bibun.capture.heap.values import is_users_variable
from bibun.dialect.table import wrappers_in
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.tape.intervals import interval_of
from bibun.tape.tracing import user_site

_LARGEST_STACKED = 2**14
"""A `for` over arrays of more elements is unrolled, since stacking them would cost more than that saves."""
_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_READING = ("__getitem__", "__contains__", "__reversed__", "__add__", "__mul__", "__eq__", "copy", "index", "count")


class Listing(Converting):
    def check_leaving(self, values: Sequence[Any], *, is_final: bool) -> None:
        """After a cut it would be too late to unroll the loop, should the code take a Variable from its list."""
        super().check_leaving(values, is_final=is_final)
        for frame in self.frames if self.structure.is_native and not is_final else ():
            live = frame.live_variables() if isinstance(frame, UsersFrame) else ()
            if any((rows := self.rows_in(x)) is not None and any(map(any, rows.graphs)) for x in live):
                raise Mismatch("a list of Variables that a loop has filled is used after a cut.", user_site())

    def note_picked(self, rows: Rows) -> None:
        """An item that is taken from rows has the graph of them all."""
        if any(map(any, rows.graphs)):
            self.blur_graphs()
        elif len(rows.graphs) > 1:
            raise Mismatch("a list holds both Variables and other arrays.", user_site())

    def is_foreign_array(self, item: Any) -> bool:
        """Whether the item has memory that the function did not make, or that a list has lent to a loop."""
        heap: Any = self.heap
        found = self.items(item) if type(item) is tuple else [item]
        while found := [x for each in found if (x := owner(heap, each)) is not None]:
            if any(x is column for x in found for rows in self._held.values() for column in rows.own_columns):
                return True
            if not isinstance(heap, BodyHeap):
                break
            heap, found = heap.parent, [heap.outer(x) for x in found if heap.is_shared(x)]
        return any(map(heap.is_shared, found))

    # Changes.

    def _append(self, target: list, item: Any) -> None:
        rows, kind = self.rows_in(target) or self._extending.get(id(target)), item_type(self, item)
        if type(rows) is InnerRows:
            raise Mismatch("the code appends to a list that is an item of another.", user_site())
        if type(rows) is not Borrowed and id(target) in self._held:
            raise Mismatch("a loop indexes a list from outside the function, and appends to it.", user_site())
        here = (self.frames[-1].code, self.frames[-1].position)
        if rows is None or here not in rows.reserved:
            raise NeedsRows(target, kind, 1, self.bounds, here)
        self._check_type(rows, kind)
        count = rows.count
        if (most := interval_of(count)[1]) >= rows.room:
            if most < LONGEST:
                raise NeedsRows(target, rows.kind, most + 1 - rows.room)
            self.structure.may_outgrow = True
            require(count < rows.room, "a list has outgrown its room.", Outgrown)
        rows.copies.are_foreign |= self.is_foreign_array(item)
        rows.put(count, item)
        self._hand_over(item, rows, count, [])
        rows.count = count + 1
        self.counters.add(rows)

    def _check_type(self, rows: Rows, kind: ItemType) -> None:
        outermost = rows.holding(wider := common_type(rows.kind, kind))
        if wider != rows.kind and self.nesting:
            raise NeedsRows(*outermost, 0)
        if wider != rows.kind:
            self._make_rows(NeedsRows(*outermost, 0), [])

    def _set_row(self, rows: Rows, index: Any, item: Any) -> Any:
        kind, at = item_type(self, item), rows.position(index)
        if rows.holds(at, item):
            return None
        if type(rows) is Rows and type(moved := self.rows_in(item)) is InnerRows and moved.is_in(rows):
            if rows.order is None and self.nesting:
                raise NeedsToReorder(rows.target, kind, 0)
            if rows.order is not None:
                return rows.place(at, moved)
        if type(rows.kind) is Nested or not (self.nesting or is_a_number(rows.kind)):
            return NotImplemented
        if not (has_only_numbers(rows.kind) or rows.copies.are_replaced):
            raise NeedsToReplace(*rows.holding(kind), 0)
        self._check_type(rows, kind)
        rows.copies.are_foreign |= self.is_foreign_array(item)
        rows.put(at, item)
        self.note_copied(item, rows.copies)
        return None

    def _call_on_list(self, name: str, target: list, args: Sequence[Any]) -> Any:
        rows, is_outside = self.rows_in(target), self.heap is not self.recording and self.heap.is_shared(target)
        if name == "append" and len(args) == 1 and self.bounds and self.nesting and is_outside:
            return self._append(target, args[0])
        self._check_readable(target)
        if (
            name == "__setitem__"
            and type(args[0]) is not slice
            and (rows or (self.nesting and self._is_computed(args[0])))
        ):
            if rows is None and is_outside:
                raise NeedsToReplace(target, item_type(self, args[1]), 0)
            if rows is not None and self._set_row(rows, *args) is None:
                return None
        if rows is None:
            return NotImplemented
        if name == "append" and is_outside and self.nesting:
            return self._append(target, args[0])
        if name == "__len__":
            return rows.count
        if name == "__getitem__" and type(args[0]) is not slice:
            return rows.item(rows.position(args[0]))
        if name == "__iter__":
            return self.get_iter(target)
        if name == "__getitem__" and not isinstance(rows.kind, Nested):
            if type(rows) is Borrowed:
                return self.items(target)[self.prepare(args[0], lift=False)]
            self.note_picked(rows)
            parts = [self.call(np.copy, (self.get_item(each, args[0]),)) for each in rows.filled()]
            columns = [each.stored().source if type(each) is Ragged else each for each in parts]
            return self._sliced(rows, args[0], columns, self.call(len, (parts[0],))) if len(columns[0]) else []
        if self.heap is not rows.holder or (type(rows) is InnerRows and id(target) not in self._held):
            if name in _READING:
                return self.call(getattr(list, name), (self.items(target), *args))
            raise Mismatch(f"a loop calls {name} on a list that it has made into an array.", user_site())
        if id(target) not in self._held:
            target[:], rows.target = self.items(target), [rows]
        elif name not in _READING:
            self.heap.flush(target)
        return NotImplemented

    def _sliced(self, whole: Rows, key: slice, columns: list[Value], count: Any) -> list[Any]:
        part, copies = Rows(self, whole.kind, columns, count), whole.copies
        part.graphs = set(whole.graphs)
        if not has_only_numbers(whole.kind):
            self.note_columns(part)
            self.note_sliced(copies, part.copies)
            is_forward = all(x is None or (type(x) is int and x >= 0) for x in (key.start, key.step))
            part.copies.are_foreign = copies.are_foreign
            if is_forward and not copies.are_replaced:
                part.copies.first = copies.first[key.start :: key.step]
            else:
                part.copies.are_foreign |= any(map(self.is_foreign_array, copies.first))
        return part.target

    # Reading.

    def _check_readable(self, container: Any) -> None:
        if self._extending and id(container) in self._extending:
            raise Mismatch("a loop reads a list from outside the function, and appends to it.", user_site())

    def _table(self, sequence: Any) -> Rows:
        """Rows to read a list or a tuple from, at a position that is known only at run time."""
        if not self.truth(sequence):
            raise Mismatch("the code indexes an empty list.", user_site())
        is_outside, kind = self.heap.is_shared(sequence), item_type(self, self.item(sequence, 0))
        if self.recording.is_shared(sequence) and has_only_numbers(kind) and type(kind) is not Nested:
            return self._shared_rows(sequence, Table)
        if self.recording.is_shared(sequence) and has_only_numbers(kind) and type(sequence) is list:
            raise NeedsToRead(sequence, kind, 0)
        kind = items_type(self, items := self.items(sequence))
        if is_outside and type(sequence) is list and type(kind) is Nested:  # Its items may be written into.
            raise NeedsRows(sequence, kind, 0)
        if has_only_numbers(kind):
            return Table.of(self, items, kind, len(items))
        if type(kind) is Nested or not is_outside or any(map(is_users_variable, wrappers_in(items))):
            raise Mismatch("the code picks one of some arrays by a computed index.", user_site())
        raise NeedsToRead(sequence, kind, 0)

    def items(self, sequence: Any) -> list[Any]:
        self._check_readable(sequence)
        if (rows := self.rows_in(sequence)) is None:
            return super().items(sequence)
        self.note_picked(rows)  # In front of the cut that its length may need.
        return [rows.item(at) for at in range(self.fix(rows.count))]

    def item(self, sequence: Any, index: Any) -> Any:
        rows = self.rows_in(sequence)
        return super().item(sequence, index) if rows is None else rows.item(rows.position(index))

    def length(self, container: Any) -> Any:
        self._check_readable(container)
        return super().length(container) if (rows := self.rows_in(container)) is None else rows.count

    def prepare(self, value: Any, *, lift: bool, for_engine: bool = False) -> Any:
        if type(value) is list and self.rows_in(value):
            value = self.items(value)
        return super().prepare(value, lift=lift, for_engine=for_engine)

    def get_iter(self, value: Any) -> Any:
        return iter(self.items(value)) if self.rows_in(value) else super().get_iter(value)

    def rows_of(self, value: Any) -> Indexed | None:
        found = super().rows_of(value)
        if isinstance(found, Items) and not found.is_uniform:
            found.is_uniform = self.rows_in(value) is not None or self._may_be_rows(value)
        return found

    def _may_be_rows(self, sequence: Any) -> bool:
        """Judged by its first item alone."""
        try:
            if not self.truth(sequence):
                return False
            kind = item_type(self, self.item(sequence, 0))
        except (Mismatch, TypeError):
            return False
        return has_only_numbers(kind) or max(each.size for each in leaf_types(kind)) <= _LARGEST_STACKED

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = NotImplemented
        if args and type(first := args[0]) in (list, tuple):
            if type(function) in _METHODS and function.__objclass__ is type(first):
                result = self._call_method(function.__name__, first, args[1:])
            elif rows := self.rows_in(first):
                result = call_on_rows(self, function, rows, args[1:], kwargs)
        return super().intercept(function, args, kwargs) if result is NotImplemented else result

    def _call_method(self, name: str, sequence: Any, args: Sequence[Any]) -> Any:
        if type(sequence) is list and (result := self._call_on_list(name, sequence, args)) is not NotImplemented:
            return result
        if name == "__getitem__" and self.nesting and self._is_computed(args[0]) and not self.in_library:
            table = self.rows_in(sequence) or self._table(sequence)
            return table.item(table.position(args[0]))
        return NotImplemented
