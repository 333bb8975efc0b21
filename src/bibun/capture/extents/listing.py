"""Turns the lists that native loops append to or index into `Rows`, and stands between those and the code."""

import contextlib
import functools
import math
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.capture.assumptions import Outgrown, TooLarge, Unequal
from bibun.capture.bodies.aliases import owner
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.extents.copies import Copying
from bibun.capture.extents.items import (
    Contents,
    Either,
    ItemType,
    Nested,
    common_type,
    has_only_numbers,
    is_a_number,
    leaf_types,
    packed,
    refill,
)
from bibun.capture.extents.lists import Borrowed, InnerRows, Late, Rows, Table, item_type, items_type
from bibun.capture.extents.ragged import Ragged
from bibun.capture.flow.frames import UsersFrame
from bibun.capture.flow.iterators import Indexed, Items
from bibun.capture.flow.merging import Mismatch
from bibun.capture.heap.overlay import Effect
from bibun.capture.heap.unions import INT, as_kind, as_sum, code_of, tagged
from bibun.capture.heap.values import DISPATCHER, is_users_variable
from bibun.capture.interpreter.array_calls import is_pure_numpy
from bibun.dialect.table import wrappers_in
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.recording import running_trace
from bibun.tape.intervals import interval_of
from bibun.tape.tracing import CompileError, user_site

_GUESS = 4096
"""The room for the items of a loop whose length is not known. The call is traced again if that is too little."""
_LONGEST = 2**24
_LARGEST_STACKED = 2**14
"""A `for` over arrays of more elements is unrolled, since stacking them would cost more than that saves."""
_JOINING = (np.concatenate, np.hstack, np.vstack, np.column_stack, np.dstack, np.block, np.stack)


class _Needs(CompileError):
    """A list from outside a body has to be made into rows of this type, with room for more."""

    def __init__(self, target: Any, kind: ItemType, more: int, bounds: Sequence[float] = (), site: Any = None) -> None:
        super().__init__("a loop changes a list.", user_site())
        self.target, self.kind, self.more, self.appending = target, kind, more, site
        self.bounds = tuple(bounds)
        """The most steps of each loop that was running, by which `more` has yet to be multiplied."""


class _NeedsToRead(_Needs):
    """It is only indexed, and so can be as it was once the loop has ended."""


class _NeedsToReplace(_Needs):
    """An array in it is bound anew, which those who hold the old one must not see."""


class _NeedsToReorder(_Needs):
    """The lists in it change places."""


class Listing(Copying):
    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self._extending: dict[int, Rows] = {}
        """By the id of a shared list, what the running loop appends to it."""
        self._held: dict[int, Rows] = {}
        """By its id, the rows of a list that stays as it is: one that is shared, or that a loop has borrowed."""

    def rows_in(self, value: Any) -> Rows | None:
        if id(value) in self._held:
            return self._held[id(value)]
        is_marked = type(value) is list and len(value) == 1 and isinstance(value[0], Rows)
        return value[0] if is_marked and not self.recording.is_shared(value) else None

    def is_view(self, container: Any) -> bool:
        return type(self.rows_in(container)) is InnerRows

    def begin_segment(self) -> None:
        self._held = {}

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

    # Making rows.

    def speculate(self, attempt: Callable[[], Any]) -> Any:
        """Lists become rows in the heap that holds them, and are as they were if the attempt fails."""
        undoing: list[Callable[[], Any]] = []
        targets = []
        extending, held, overlaps, result = set(self._extending), dict(self._held), self.overlaps.copy(), None
        try:
            while isinstance(result := super().speculate(attempt), _Needs):
                if self.heap.is_shared(result.target) and self.heap is not self.recording:
                    if self.nesting:
                        raise result
                    break
                targets.append(result.target)
                if (failure := super().speculate(functools.partial(self._make_rows, result, undoing))) is not None:
                    result = failure
                    break
        finally:
            for rows in filter(None, map(self.rows_in, targets)):
                rows.reserved = frozenset()  # The next loop makes room for itself.
            added = [self._extending.pop(key) for key in list(self._extending) if key not in extending]
            taken = [rows for key, rows in self._held.items() if key not in held and type(rows) is not InnerRows]
            if result is None or isinstance(result, Exception):
                self.overlaps, self._held = overlaps, held
                for undo in reversed(undoing):
                    undo()
        if isinstance(result, Exception) or not (added or taken):
            return result

        def commit() -> Any:
            paths = result()
            for rows in added:
                self.heap.change(Effect(list.extend, (rows.target, rows)))
            for rows in taken:
                self._release(rows, held)
            return paths

        return commit

    def _release(self, rows: Rows, earlier: dict[int, Rows]) -> None:
        """After the loop for which they were made. Rows that stand for a changed list are held until the next cut."""
        if type(rows) is Borrowed:
            rows.give_back()
        elif rows.is_written:
            self.heap.change(Effect(refill, (rows.target, Late(lambda: (Contents, rows.unordered, rows.order)))))
            return
        waiting = [rows]
        for each in waiting:
            waiting += (self._held[id(child)] for child in each.children.values())
            if self._held.pop(key := id(each.target)) and key in earlier:
                self._held[key] = earlier[key]

    def _make_rows(self, need: _Needs, undoing: list[Callable[[], Any]]) -> None:
        target, bounds = need.target, need.bounds[len(self.bounds) :]
        known = [each if isinstance(each, int) else int(each) for each in bounds if each < _LONGEST]
        steps = math.prod(known) * (_GUESS if len(known) < len(bounds) else 1)
        more = need.more * max(steps, 1) * self.recording.hints.room
        if type(self.rows_in(target)) is Borrowed:
            del self._held[id(target)]
        if (rows := self.rows_in(target) or self._extending.get(id(target))) is not None:
            undoing.append(functools.partial(vars(rows).update, dict(vars(rows))))
            rows.enlarge(common_type(need.kind, rows.kind), more)
            if type(need) is _NeedsToReorder:
                rows.order = running_trace().lift(np.arange(rows.room))
        elif type(need) is _NeedsToRead and type(need.kind) is not Nested:
            items = self.items(target)
            rows = self._held[id(target)] = Borrowed.of(self, items, need.kind, len(items))
            rows.lend(items)
        elif not self.heap.is_shared(target):
            items = list(target)
            rows = Rows.of(
                self, items, common_type(need.kind, items_type(self, items)) if items else need.kind, len(items) + more
            )
            rows.copies.first = [] if has_only_numbers(rows.kind) or type(rows.kind) is Nested else items
            for at, item in enumerate(() if is_a_number(rows.kind) else items):
                self._hand_over(item, rows, at, undoing, is_kept=bool(rows.copies.first))
            _replace(target, rows, undoing)
        elif more:
            rows = self._extending[id(target)] = Rows.of(self, [], need.kind, more)
        else:
            rows = self._shared_rows(target, Rows)
            changed = {
                at: row for at, row in self._rows_of(target) if any(map(self.heap.has_writes, self._lists_in(row)))
            }
            kinds = [need.kind, *(item_type(self, row) for row in changed.values())]
            rows.enlarge(functools.reduce(common_type, kinds, rows.kind), 0)  # This copies what the guard has made.
            for at, row in changed.items():
                rows.put(at, row)
            rows.mark_unwritten()
            self._hold(target, rows)
        if type(rows) is Rows and not has_only_numbers(rows.kind):
            self.note_columns(rows)
            undoing.append(functools.partial(setattr, rows.copies, "are_replaced", rows.copies.are_replaced))
            rows.copies.are_replaced |= type(need) is _NeedsToReplace
        rows.target, rows.reserved = target, rows.reserved | {need.appending}

    def _shared_rows(self, sequence: Any, kind: type[Rows]) -> Rows:
        """Rows for a list from outside the function. The guard packs it, unless writes to it are waiting."""
        self._lists_in(sequence)
        if not self.heap.has_writes(sequence):
            with contextlib.suppress(Mismatch):
                packing, *columns = self.items(self.heap.query(packed, sequence))
                return kind(self, packing.kind, columns, len(columns[0]))
        if not (items := self.items(sequence)) or not has_only_numbers(found := items_type(self, items)):
            raise Mismatch("a loop binds an item of a list of arrays from outside the function.", user_site())
        return kind.of(self, items, found, len(items))

    def _lists_in(self, sequence: Any) -> list[Any]:
        """Itself, and the lists that it holds if its first item is one."""
        if id(sequence) in self._held:
            return [sequence]
        if self.recording.is_changed(sequence) or id(sequence) in self._extending:
            raise Mismatch("a loop indexes a list from outside the function, whose length that changes.", user_site())
        return [sequence, *(each for _, row in self._rows_of(sequence) for each in self._lists_in(row))]

    def _rows_of(self, sequence: Any) -> list[tuple[int, Any]]:
        is_nested = self.truth(sequence) and type(self.item(sequence, 0)) is list
        return list(enumerate(self.items(sequence))) if is_nested else []

    def _hold(self, target: list, rows: Rows) -> None:
        if self.is_view(target) or not self.heap.is_shared(target):
            raise Mismatch("a list from outside the function holds a new list, or one that another does.", user_site())
        for at, child in enumerate(self.items(target) if type(rows.kind) is Nested else ()):
            rows.children[at] = child
            self._hold(child, InnerRows(rows, at))
        self._held[id(target)], rows.target = rows, target

    def _hand_over(
        self, item: Any, rows: Rows, at: Any, undoing: list[Callable[[], Any]], is_kept: bool = False
    ) -> None:
        """The rows now hold the item. A list becomes a view of them, and an array must not change."""
        if type(item) is not list:
            self.note_copied(item, rows.copies, is_kept=is_kept)
            return
        if self.heap.is_shared(item) or type(old := self.rows_in(item)) is InnerRows or (old and old.order is not None):
            raise Mismatch("a list holds one list twice, or one from outside.", user_site())
        inner = InnerRows(rows, at)
        inner.target, inner.children = item, {} if old is None else old.children
        if type(at) is int and self.heap is rows.holder:
            rows.children[at] = item
        if old is not None:
            undoing.append(functools.partial(vars(old).update, dict(vars(old))))
            old.successor = inner
        for position, each in enumerate(() if old or is_a_number(inner.kind) else item):
            self._hand_over(each, inner, position, undoing)
        _replace(item, inner, undoing)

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
            raise _Needs(target, kind, 1, self.bounds, here)
        self._check_type(rows, kind)
        count = rows.count
        if (most := interval_of(count)[1]) >= rows.room:
            if most < _LONGEST:
                raise _Needs(target, rows.kind, most + 1 - rows.room)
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
            raise _Needs(*outermost, 0)
        if wider != rows.kind:
            self._make_rows(_Needs(*outermost, 0), [])

    def _set_row(self, rows: Rows, index: Any, item: Any) -> Any:
        kind, at = item_type(self, item), rows.position(index)
        if rows.holds(at, item):
            return None
        if type(rows) is Rows and type(moved := self.rows_in(item)) is InnerRows and moved.is_in(rows):
            if rows.order is None and self.nesting:
                raise _NeedsToReorder(rows.target, kind, 0)
            if rows.order is not None:
                return rows.place(at, moved)
        if type(rows.kind) is Nested or not (self.nesting or is_a_number(rows.kind)):
            return NotImplemented
        if not (has_only_numbers(rows.kind) or rows.copies.are_replaced):
            raise _NeedsToReplace(*rows.holding(kind), 0)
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
                raise _NeedsToReplace(target, item_type(self, args[1]), 0)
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
        if id(container) in self._extending:
            raise Mismatch("a loop reads a list from outside the function, and appends to it.", user_site())

    def _table(self, sequence: Any) -> Rows:
        """Rows to read a list or a tuple from, at a position that is known only at run time."""
        if not self.truth(sequence):
            raise Mismatch("the code indexes an empty list.", user_site())
        is_outside, kind = self.heap.is_shared(sequence), item_type(self, self.item(sequence, 0))
        if self.recording.is_shared(sequence) and has_only_numbers(kind) and type(kind) is not Nested:
            return self._shared_rows(sequence, Table)
        if self.recording.is_shared(sequence) and has_only_numbers(kind) and type(sequence) is list:
            raise _NeedsToRead(sequence, kind, 0)
        kind = items_type(self, items := self.items(sequence))
        if is_outside and type(sequence) is list and type(kind) is Nested:  # Its items may be written into.
            raise _Needs(sequence, kind, 0)
        if has_only_numbers(kind):
            return Table.of(self, items, kind, len(items))
        if type(kind) is Nested or not is_outside or any(map(is_users_variable, wrappers_in(items))):
            raise Mismatch("the code picks one of some arrays by a computed index.", user_site())
        raise _NeedsToRead(sequence, kind, 0)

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
                result = self._call_on_rows(function, rows, args[1:], kwargs)
        return super().intercept(function, args, kwargs) if result is NotImplemented else result

    def _call_method(self, name: str, sequence: Any, args: Sequence[Any]) -> Any:
        if type(sequence) is list and (result := self._call_on_list(name, sequence, args)) is not NotImplemented:
            return result
        if name == "__getitem__" and self.nesting and self._is_computed(args[0]) and not self.in_library:
            table = self.rows_in(sequence) or self._table(sequence)
            return table.item(table.position(args[0]))
        return NotImplemented

    def _call_on_rows(self, function: Any, rows: Rows, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Functions that take the list for one array."""
        kind = rows.kind
        if function in (sum, min, max) and not args and not kwargs:
            return self._sum(rows) if function is sum else self._extremum(function, rows)
        is_numpys = type(function) in (DISPATCHER, np.ufunc, types.BuiltinFunctionType) and is_pure_numpy(function)
        if not is_numpys or self.in_library or (type(kind) is tuple and function not in (np.array, np.asarray)):
            return NotImplemented
        if function in _JOINING or not is_a_number(kind) or leaf_types(kind)[0].dtype != float:
            _require_items(rows)
        array = self.call(np.copy, (rows.as_array(),))
        array = array if function in (np.array, np.asarray) else rows.as_given(array)
        if function not in _JOINING:
            return self.call(function, (array, *args), kwargs)
        axis = self.fix(kwargs.get("axis", args[0] if args else 0))
        if type(axis) is not int or len(args) + len(kwargs) > 1 or not set(kwargs) <= {"axis"}:
            return NotImplemented
        depth = len(array.shape) - 1
        if (function is np.stack and not axis) or (function is np.vstack and depth == 1):
            return array
        if type(array) is Ragged:
            return NotImplemented
        if function is np.stack or (function is np.column_stack and depth == 1):
            return np.moveaxis(array, 0, axis if function is np.stack else 1).copy()
        if function is np.concatenate and -depth <= axis < depth:
            moved, axis = np.moveaxis(array, 0, axis % depth), axis % depth
            return moved.reshape(*moved.shape[:axis], -1, *moved.shape[axis + 2 :]).copy()
        return NotImplemented

    def _sum(self, rows: Rows) -> Any:
        kind, widest = rows.kind, leaf_types(rows.kind)[0]
        if not isinstance(kind, ArrayType | Either) or not (widest.dtype.kind in "fc" or widest.dtype == np.int64):
            return NotImplemented
        if widest.shape:
            _require_items(rows)
            return self.call(np.sum, (rows.as_array(), 0))
        values, *tags = rows.filled()
        kinds = kind.kinds if isinstance(kind, Either) else {kind}
        tag: Value = np.int64(code_of(widest))
        if INT in kinds:
            estimate = self.call(np.sum, (self.call(np.abs, (self.binary(operator.mul, values, 1.0),)),))
        for each in sorted(kinds, key=code_of, reverse=True)[1:]:
            tag = where(
                self.call(np.all, (self.binary(operator.le, tags[0], code_of(each)),)),
                max(code_of(each), code_of(INT)),
                tag,
            )
        if INT in kinds:
            most = 2.0**62 if widest.dtype.kind == "i" else 2.0 ** np.finfo(widest.dtype).nmant
            require((estimate < most) | (tag != code_of(INT)), "a sum of Python's integers is too large.", TooLarge)
        return as_sum(tagged(self.call(np.sum, (values,)), {*kinds, INT}, tag), rows.count)

    def _extremum(self, function: Any, rows: Rows) -> Any:
        if not is_a_number(kind := rows.kind):
            return NotImplemented
        self.note_picked(rows)
        values, *tags = rows.filled()
        found = self.call(function, (values,))
        if not tags:
            return as_kind(found, kind)
        first = self.call(np.argmax, (self.binary(operator.eq, values, found),))
        return tagged(found, kind.kinds, self.get_item(tags[0], first))


_METHODS = (types.MethodDescriptorType, types.WrapperDescriptorType)
_READING = ("__getitem__", "__contains__", "__reversed__", "__add__", "__mul__", "__eq__", "copy", "index", "count")


def _require_items(rows: Rows) -> None:
    if interval_of(rows.count)[0] <= 0:
        require(rows.count > 0, "a list is empty, so it has no items to take a shape from.", Unequal)


def _replace(target: list, rows: Rows, undoing: list[Callable[[], Any]]) -> None:
    undoing.append(functools.partial(target.__setitem__, slice(None), list(target)))
    target[:] = [rows]
