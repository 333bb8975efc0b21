"""Turns a list into `Rows` when a loop is found to need that, and has the loop traced again.

The code that meets the list is deep in the loop's body, but the rows must be made outside it. So it raises `NeedsRows`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.capture.extents.copies import Copying
from bibun.capture.extents.items import (
    Contents,
    ItemType,
    Nested,
    common_type,
    has_only_numbers,
    is_a_number,
    packed,
    refill,
)
from bibun.capture.extents.lists import Borrowed, InnerRows, Late, Rows, item_type, items_type
from bibun.capture.flow.merging import Mismatch
from bibun.capture.heap.overlay import Effect
from bibun.ops.recording import running_trace
from bibun.tape.tracing import CompileError, user_site

_GUESS = 4096
"""The room for the items of a loop whose length is not known. The call is traced again if that is too little."""
LONGEST = 2**24


class NeedsRows(CompileError):
    """A list from outside a body has to be made into rows of this type, with room for more."""

    def __init__(self, target: Any, kind: ItemType, more: int, bounds: Sequence[float] = (), site: Any = None) -> None:
        super().__init__("a loop changes a list.", user_site())
        self.target, self.kind, self.more, self.appending = target, kind, more, site
        self.bounds = tuple(bounds)
        """The most steps of each loop that was running, by which `more` has yet to be multiplied."""


class NeedsToRead(NeedsRows):
    """It is only indexed, and so can be as it was once the loop has ended."""


class NeedsToReplace(NeedsRows):
    """An array in it is bound anew, which those who hold the old one must not see."""


class NeedsToReorder(NeedsRows):
    """The lists in it change places."""


class Converting(Copying):
    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self._extending: dict[int, Rows] = {}
        """By the id of a shared list, what the running loop appends to it."""
        self._held: dict[int, Rows] = {}
        """By its id, the rows of a list that stays as it is: one that is shared, or that a loop has borrowed."""

    def rows_in(self, value: Any) -> Rows | None:
        if self._held and id(value) in self._held:
            return self._held[id(value)]
        is_marked = type(value) is list and len(value) == 1 and isinstance(value[0], Rows)
        return value[0] if is_marked and not self.recording.is_shared(value) else None

    def is_view(self, container: Any) -> bool:
        return type(self.rows_in(container)) is InnerRows

    def begin_segment(self) -> None:
        self._held = {}

    def speculate(self, attempt: Callable[[], Any]) -> Any:
        """Lists become rows in the heap that holds them, and are as they were if the attempt fails."""
        undoing: list[Callable[[], Any]] = []
        targets = []
        extending, held, overlaps, result = set(self._extending), dict(self._held), self.overlaps.copy(), None
        try:
            while isinstance(result := super().speculate(attempt), NeedsRows):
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

    def _make_rows(self, need: NeedsRows, undoing: list[Callable[[], Any]]) -> None:
        target, bounds = need.target, need.bounds[len(self.bounds) :]
        known = [each if isinstance(each, int) else int(each) for each in bounds if each < LONGEST]
        steps = math.prod(known) * (_GUESS if len(known) < len(bounds) else 1)
        more = need.more * max(steps, 1) * self.recording.hints.room
        if type(self.rows_in(target)) is Borrowed:
            del self._held[id(target)]
        if (rows := self.rows_in(target) or self._extending.get(id(target))) is not None:
            undoing.append(functools.partial(vars(rows).update, dict(vars(rows))))
            rows.enlarge(common_type(need.kind, rows.kind), more)
            if type(need) is NeedsToReorder:
                rows.order = running_trace().lift(np.arange(rows.room))
        elif type(need) is NeedsToRead and type(need.kind) is not Nested:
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
            rows.copies.are_replaced |= type(need) is NeedsToReplace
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


def _replace(target: list, rows: Rows, undoing: list[Callable[[], Any]]) -> None:
    undoing.append(functools.partial(target.__setitem__, slice(None), list(target)))
    target[:] = [rows]
