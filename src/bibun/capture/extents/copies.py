"""Rows hold copies of the arrays that a list was given. This notices where the code, or its caller, could tell.

Each list has a token, which is noted to overlap those arrays. What is done to one of them then shows on the token.
"""

import collections
import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.capture.bodies.aliases import Binding, lie_apart, owner, view_steps
from bibun.capture.bodies.jobs import Recording
from bibun.capture.bodies.nesting import BodyHeap, lineage
from bibun.capture.extents.machine import Machine
from bibun.capture.flow.branches import Counter
from bibun.capture.flow.merging import Mismatch
from bibun.capture.flow.overlaps import Overlaps, Sharing
from bibun.capture.heap.overlay import Heap
from bibun.ops.views import Origin
from bibun.tape.tracing import user_site

_TWO_NAMES = "the code writes into an array that is in a list, and that has another name."


class Copies:
    """Whether the rows may stand for the arrays that they are copies of. They may while those have no other names."""

    def __init__(self) -> None:
        self.token = np.zeros(1)
        self.first: list[Any] = []
        """The items with which the list began."""
        self.parts: list[tuple[weakref.ref[Any], list[Origin]]] = []
        """For each array that it has been given, the owner of its memory and the steps from that."""
        self.sharers: set[Copies] = set()
        """The lists that may hold one of its arrays too. It is among them if it may hold one twice."""
        self.are_named = self.are_foreign = False
        """Some array has outlived the step that put it in the list; some is from outside the function."""
        self.are_written = self.are_replaced = False
        """The code writes into items; it binds items anew."""
        self.have_left = False
        """The list is returned, stored or passed to an unknown call."""

    def note_named(self) -> None:
        self.are_named = True
        if self.are_written:
            raise Mismatch(_TWO_NAMES, user_site())

    def may_hold(self, whole: Any, steps: list[Origin]) -> bool:
        """For an array that overlaps the token."""
        known = [each for reference, each in self.parts if reference() is whole]
        return not (known and all(lie_apart(whole, steps, each) for each in known))


class Copying(Machine):
    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self._tokens: dict[int, Copies] = {}
        self._columns: dict[int, tuple[Any, Any]] = {}
        """By its id, each column that has held arrays in place of a list, with its rows."""
        self._settled: dict[Heap, Overlaps] = {}
        """For each heap around this one, the overlaps without those that other passes and sides have added."""

    def speculate(self, attempt: Callable[[], Any]) -> Any:
        outer, self._settled = self._settled, self._settled | {self.heap: self.overlaps.copy()}
        try:
            return super().speculate(attempt)
        finally:
            self._settled = outer

    def _lists_of(self, heap: Heap, array: Any, overlaps: Overlaps | None = None) -> list[Copies]:
        """Those that may hold the array."""
        others = (overlaps or self.overlaps).group(heap, array)[1:] if self._tokens else ()
        return [self._tokens[key] for each in others if (key := id(_outermost(heap, each))) in self._tokens]

    def _arrays(self, heap: Heap, array: Any) -> list[Any]:
        """The owner of its memory and those that may be the same, without any tokens."""
        return [x for x in self.overlaps.group(heap, array) if id(_outermost(heap, x)) not in self._tokens]

    def _picked_from(self, heap: Heap, array: Any) -> Copies | None:
        """The list of which it is an item, if it is a view of a column."""
        found = self._columns.get(id(_outermost(heap, owner(heap, array))))
        return found and found[1].copies

    # Arrays that go into lists.

    def note_columns(self, rows: Any) -> None:
        self._tokens[id(rows.copies.token)] = rows.copies
        self._columns |= {id(each): (each, rows) for each in rows.own_columns if each.ndim > 1}

    def link(self, array: Any, copies: Copies, heap: Heap) -> None:
        self._tokens[id(copies.token)] = copies
        self.overlaps.pair(heap, heap.reach(copies.token, self.recording), self._arrays(heap, array))

    def note_copied(self, item: Any, copies: Copies, *, is_kept: bool = False) -> None:
        """If it `is_kept`, a list that leaves the function holds the item itself again."""
        for each in self.items(item) if type(item) is tuple else ():
            self.note_copied(each, copies, is_kept=is_kept)
        if len(self.overlaps.group(self.heap, item)) > 1:
            for other in (copies, *self._lists_of(self.heap, item)):
                other.note_named()
        self._note_in(self.heap, item, copies, is_kept)

    def _note_in(self, heap: Heap, array: Any, copies: Copies, is_kept: bool) -> None:
        if not (group := self._arrays(heap, array)):
            return
        steps, settled = view_steps(heap.current(array)), None if heap is self.heap else self._settled.get(heap)
        sharers = [each for each in self._lists_of(heap, array, settled) if each.may_hold(group[0], steps)]
        for source in filter(None, (self._picked_from(heap, each) for each in group)):
            copies.note_named()
            source.note_named()
            sharers += (source, *source.sharers)
        _share([] if is_kept else [copies], sharers)
        copies.parts = [*(x for x in copies.parts if x[0]() is not None), (weakref.ref(group[0]), steps)]
        self.link(array, copies, heap)
        if isinstance(heap, BodyHeap):
            for each in filter(heap.is_shared, group):
                self._note_in(heap.parent, heap.outer(each), copies, is_kept)

    def note_sliced(self, whole: Copies, part: Copies) -> None:
        for each in (whole, part):
            each.note_named()
        _share([part], [whole, *whole.sharers, *[part] * (whole in whole.sharers)])

    @contextlib.contextmanager
    def stepping(self, heap: BodyHeap) -> Iterator[dict[Counter, int | None]]:
        with super().stepping(heap) as stepped:
            yield stepped
            for copies in self._tokens.values():
                if self._has_names(copies, heap):
                    copies.note_named()

    def sharing(self, recording: Recording, side: int, bindings: list[Binding]) -> Sharing:
        """A step's trace shows only what that step lists. The next may list the same array again."""
        found, heap = super().sharing(recording, side, bindings), recording.rebindings[side][0]
        if len(recording.tapes) == 1 and self._tokens:
            for array in (x for x in heap.arrays.values() if id(_outermost(heap, x)) not in self._tokens):
                _share(lists := self._lists_of(heap, array), lists)
            for carries, is_repeated in found.relatives():
                lists = [x for each in carries for x in self._lists_of(heap, each.before)]
                earlier = [x for each in carries for x in self._lists_of(heap, each.after)]
                earlier += [x for each in carries for x in self._lists_of(heap.parent, each.start)]
                _share(lists, earlier + lists * is_repeated)
        return found

    # Writes.

    def _has_names(self, copies: Copies, heap: Heap) -> bool:
        return len(self.overlaps.group(heap, heap.reach(copies.token, self.recording))) > 1

    def mark_stale(self, array: Any) -> None:
        if id(_outermost(self.heap, array)) in self._tokens:
            raise Mismatch(_TWO_NAMES, user_site())
        super().mark_stale(array)

    def writable(self, target: Any, values: Sequence[Any]) -> Any:
        if self._columns and (whole := owner(self.heap, target)) is not self.heap.current(target):
            self._check_item_write(whole)
        return super().writable(target, values)

    def _check_item_write(self, whole: Any) -> None:
        heaps = list(lineage(self.heap))
        for first, rows in self._columns.values():
            if rows.holder in heaps and whole is self.heap.current(self.heap.reach(first, rows.holder)):
                copies, own = rows.copies, set(map(id, rows.own_columns))
                former = [x for x, each in self._columns.values() if each is rows and id(x) not in own]
                has_views = any(rows.holder.current(x).children() for x in former)  # They would miss the write.
                if has_views or copies.are_named or any(self._has_names(copies, heap) for heap in heaps):
                    raise Mismatch(_TWO_NAMES, user_site())
                copies.are_written = True

    # Lists that leave the function.

    def check_leaving(self, values: Sequence[Any], *, is_final: bool) -> None:
        """The caller must not get two arrays where Python would have given it one."""
        if not self._tokens:
            return
        heap = self.heap
        leaving = collections.Counter(self._picked_from(heap, x) for x in values if owner(heap, x) is not x)
        leaving.update(2 * [each for each in self._tokens.values() if each.have_left])
        for value in (x for x in values if not self._picked_from(heap, x)):
            for copies in {each for found in self._lists_of(heap, value) for each in (found, *found.sharers)}:
                if leaving[copies] and (copies.are_replaced or not any(value is x for x in copies.first)):
                    raise Mismatch("an array leaves the function both in a list and under another name.", user_site())
        if not is_final:  # A list or items that are still held may leave later, when the loop cannot be unrolled.
            held = {id(x) for frame in self.frames for x in frame.locals}
            for column, rows in self._columns.values():
                if id(rows.target) in held or rows.holder.current(column).children():
                    leaving[rows.copies] += 2
        for copies in filter(None, leaving):
            owners = [id(x) for each in copies.first * copies.are_replaced if (x := owner(heap, each)) is not None]
            sharers = [*copies.sharers, *[copies] * (len(set(owners)) < len(owners))]
            if any(leaving[other] > (other is copies) for other in sharers):
                raise Mismatch("lists that leave the function may hold one array twice.", user_site())


def _share(lists: list[Copies], others: list[Copies]) -> None:
    for first, second in itertools.product(lists, others):
        first.sharers.add(second)
        second.sharers.add(first)


def _outermost(heap: Heap, array: Any) -> Any:
    while isinstance(heap, BodyHeap):
        array, heap = heap.outer(array), heap.parent
    return array
