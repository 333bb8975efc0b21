"""A Python list of numbers or arrays that a native loop appends to or indexes. Its items are then rows of arrays."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.assumptions import Unequal
from bibun.capture.bodies.aliases import owner
from bibun.capture.bodies.identities import identify
from bibun.capture.bodies.nesting import version
from bibun.capture.extents.copies import Copies
from bibun.capture.extents.items import (
    Either,
    ItemType,
    Nested,
    common_type,
    leaf_types,
    reordered,
    unpacked,
    widened,
)
from bibun.capture.extents.ragged import MOST_STORED, reaching
from bibun.capture.flow.iterators import as_integer
from bibun.capture.flow.merging import Mismatch, is_number
from bibun.capture.heap.unions import UNIONS, code_of, kinds_of, tag_of, tagged
from bibun.capture.heap.values import Surrogate, Symbol, is_users_variable, stands_for_numpy
from bibun.capture.interpreter.python_numbers import require_exact
from bibun.ops import levels
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand
from bibun.ops.primitive import ArrayType, Value, Wrapper, snapshot, type_of, zeros
from bibun.ops.recording import running_trace
from bibun.ops.shaping import broadcast
from bibun.ops.views import RunTimeView, assign, is_contiguous, view
from bibun.tape.intervals import difference, interval_of, is_within
from bibun.tape.tracing import Traced, refuse, user_site


def _moving(method: Any) -> Any:
    """A list only passes its items on, so they keep their gradients even under `no_grad`."""

    @functools.wraps(method)
    def run(*args: Any) -> Any:
        with levels.pause(-1):
            return method(*args)

    return run


class Rows(Surrogate):
    """A list's items. Each number or array in an item has a column, with a row for each item that there is room for.

    It is the only element of the real list, whose methods the machine does not run.
    """

    STANDS_FOR = list

    def __init__(self, machine: Any, kind: ItemType, columns: Sequence[Value], count: Any) -> None:
        self.machine, self._kind, self.own_columns = machine, kind, columns
        self.target: list[Any] = [self]
        """The real list."""
        self.children: dict[int, list[Any]] = {}
        """By position, the lists among its items that the code has had in hand."""
        self.graphs: set[tuple[bool, ...]] = set()
        """For each item that it has been given, which of the Variables in that have a graph."""
        self.copies = Copies()
        self.order: Value = None
        """For each position, the row that holds its list, once lists have changed places."""
        self.unordered = Late(self._rebuilt_rows)
        self.reserved: frozenset[Any] = frozenset()
        """The appending instructions for which it has room."""
        self.successor: Rows | None = None
        """What has taken over its items, once the list has become an item of another."""
        self._versions: list[Any] = []
        """Of its columns, when they held what the list does."""
        self.holder, self._own = machine.heap, reaching(machine)
        self._state = {"count": count}  # As a place of the heap, loops and branches carry it.

    @classmethod
    @_moving
    def of(cls, machine: Any, items: Sequence[Any], kind: ItemType, room: int) -> "Rows":
        rows = cls(machine, kind, _blank(kind, room), len(items))
        parts = _columns_of(machine, items, kind) if items else []
        for column, part in zip(rows.columns, parts, strict=False):
            machine.set_item(column, slice(len(items)), part)
        for item in items if any(map(is_users_variable, parts)) else items[:1]:
            rows._note_graphs(leaves_of(machine, item, kind))
        return rows

    def _note_graphs(self, leaves: Sequence[Value]) -> None:
        if not any(isinstance(x, Wrapper) and x.level > 0 for x in leaves):  # Those do not show what they stand for.
            self.graphs.add(tuple(x.requires_grad for x in leaves if is_users_variable(x)))

    @_moving
    def enlarge(self, kind: ItemType, more: int) -> None:
        if more and self.order is not None:
            raise Mismatch("the code appends to a list whose rows have changed places.", user_site())
        old, room = widened(self.kind, kind, iter(self.columns)), self.room
        self._kind, self.own_columns = kind, _blank(kind, room + more)
        for column, part in zip(self.columns, old, strict=True):
            self.machine.set_item(column, slice(room), part)

    def mark_unwritten(self) -> None:
        self._versions = list(map(version, self.columns))

    @property
    def kind(self) -> ItemType:
        return self._kind

    @property
    def room(self) -> int:
        return self.own_columns[0].shape[0]

    @property
    def columns(self) -> list[Value]:
        return [self.machine.heap.current(self._own(each)) for each in self.own_columns]

    @property
    def count(self) -> Any:
        return self.machine.get_item(self._own(self._state), "count")

    @count.setter
    def count(self, count: Any) -> None:
        self.machine.set_entry(self._own(self._state), "count", count)

    @property
    def has_left(self) -> bool:
        """Whether the list has become a real one, at a cut."""
        return self.machine.rows_in(self.target) is not self and self.machine.recording.is_shared(self.target)

    @property
    def is_written(self) -> bool:
        return self.order is not None or self._versions != list(map(version, self.columns))

    def growth(self) -> int | None:
        """How many items the present body has appended, if that is a constant."""
        return difference(self.count, self.machine.heap.first_value(self._own(self._state), "count"))

    def holding(self, kind: ItemType) -> tuple[list[Any], ItemType]:
        """The outermost list, and the type that its items need for this one's to have that type."""
        return self.target, kind

    def position(self, index: Any) -> Any:
        at, count = as_integer(self.machine, index), self.count
        low, high = interval_of(at)
        if low < 0:
            at = at + count if high < 0 else where(at < 0, at + count, at)
        if not is_within(at, interval_of(count)[0]):
            require((at >= 0) & (at < count), "list index out of range", IndexError)
        return at

    @_moving
    def item(self, at: Any) -> Any:
        if type(self.kind) is not Nested:
            self.machine.note_picked(self)
            leaves = iter([self.machine.get_item(each, at) for each in self.columns])
            return self.as_given(_assembled(self.kind, leaves, self._handed))
        at = at if self.order is None else self.machine.get_item(self._own(self.order), at)
        if type(at) is int and at not in self.children and self.machine.heap is self.holder:
            self.children[at] = InnerRows(self, at).target
        return self._own(self.children[at]) if type(at) is int and at in self.children else InnerRows(self, at).target

    def as_given(self, value: Any) -> Any:
        """A column takes only the data of Variables that have no graphs, as under `no_grad`."""
        if self.graphs != {(False,)} or not stands_for_numpy(value):
            return value
        variable = Variable(value, requires_grad=False)
        variable._computed = value.is_scalar
        return variable

    def _handed(self, row: Value) -> Value:
        """A view, unless another item may take its place. A write into a copy must fail."""
        if not (self.copies.are_replaced or type(self) is InnerRows):
            return row
        self.machine.link(copy := snapshot(row), self.copies, self.machine.heap)
        return _read_only(copy)

    def holds(self, at: Any, item: Any) -> bool:
        """Whether it is the very item at this position, which `items[at] += x` ends by storing again."""
        origin = getattr(self.machine.heap.current(item), "_origin", None)
        if origin is None or origin.parent is not self.columns[0] or type_of(item) != self.kind:
            return False
        if not isinstance(origin.primitive, RunTimeView):
            return type(at) is int and origin.params == self.machine.get_item(origin.parent, at)._origin.params
        return len(index := origin.primitive.items) == 1 and difference(index[0], at) == 0

    @_moving
    def put(self, at: Any, item: Any) -> None:
        self._note_graphs(leaves := leaves_of(self.machine, item, self.kind))
        for column, leaf in zip(self.columns, leaves, strict=True):
            require_exact(leaf, column.dtype)
            self.machine.set_item(column, at, leaf)

    def place(self, at: Any, inner: "InnerRows") -> None:
        self.machine.set_item(self._own(self.order), at, inner.row)

    def _in_order(self) -> list[Value]:
        return [x if self.order is None else self.machine.get_item(x, self._own(self.order)) for x in self.columns]

    def filled(self) -> list[Any]:
        """The columns, without their spare rows."""
        return [self.machine.get_item(each, slice(self.count)) for each in self._in_order()]

    def as_array(self) -> Any:
        """What `np.array` makes of the list, as a view."""
        return self.machine.get_item(self._stacked(self.kind, iter(self._in_order()), 1), slice(self.count))

    def _stacked(self, kind: ItemType, columns: Iterator[Value], depth: int) -> Value:
        if type(kind) is tuple:
            return np.stack([self._stacked(each, columns, depth) for each in kind], depth)
        if type(kind) is Nested:
            return self._stacked(kind.item, columns, depth + 1)
        values = next(columns)
        if type(kind) is Either:
            self._require_dtype(kind, self.machine.get_item(next(columns), slice(self.count)))
        return values

    def _require_dtype(self, kind: Either, tags: Any) -> None:
        """NumPy takes an array's dtype from the items that there are."""
        machine, dtypes = self.machine, {each.dtype for each in kind.kinds}
        if len(dtypes) > 1:
            least = min(code_of(each) for each in kind.kinds if each.dtype == kind.type.dtype)
            if np.result_type(*dtypes) == kind.type.dtype:
                fits = machine.call(np.any, (machine.binary(operator.ge, tags, least),))
            else:
                fits = machine.call(np.all, (machine.binary(operator.ge, tags, least),))
            require(fits, "the items of a list do not have the type that was expected.", Unequal)

    def rebuilt(self) -> tuple[Any, ...]:
        return reordered, self.unordered, self.order

    def _rebuilt_rows(self) -> tuple[Any, ...]:
        if any(self.graphs):  # Rows of the columns would not be Variables with graphs of their own.
            raise Mismatch("a list of Variables leaves the function.", user_site())
        if self.copies.are_foreign or (
            self.copies.are_replaced and any(map(self.machine.is_foreign_array, self.copies.first))
        ):
            raise Mismatch("a list holds arrays from outside the function.", user_site())
        self.copies.have_left = True
        first = () if self.copies.are_replaced else tuple(self.copies.first)
        return functools.partial(_with_first, self.kind), first, self.count, *self.columns


class Late(Surrogate):
    """An object that is made once the tape has run, from what the rows hold when the segment ends."""

    def __init__(self, rebuilt: Callable[[], tuple[Any, ...]]) -> None:
        self.rebuilt = rebuilt  # type: ignore[method-assign]


class InnerRows(Rows):
    """A list that is an item of another, and so keeps its length."""

    def __init__(self, outer: Rows, at: Any) -> None:
        super().__init__(outer.machine, None, (), outer.kind.length)
        self._first_outer, self._at, self.graphs, self.copies = outer, at, outer.graphs, outer.copies

    @property
    def _outer(self) -> Rows:
        return self._first_outer.successor or self._first_outer

    @property
    def kind(self) -> ItemType:
        return self._outer.kind.item

    @property
    def columns(self) -> list[Value]:
        if self._outer.has_left:
            refuse(
                "a list that a computed index picked from another is used after a cut.", "Index the outer list again."
            )
        return [self.machine.get_item(each, self._own(self._at)) for each in self._outer.columns]

    @property
    def row(self) -> Any:
        return self._own(self._at)

    def is_in(self, rows: Rows) -> bool:
        return self._outer is rows

    @property
    def has_left(self) -> bool:
        return self._outer.has_left

    def holding(self, kind: ItemType) -> tuple[list[Any], ItemType]:
        return self._outer.holding(self._outer.kind._replace(item=kind))

    def rebuilt(self) -> tuple[Any, ...]:
        outer = self._outer
        is_real = self.machine.recording.is_shared(outer.target)
        return (
            operator.getitem,
            tuple(outer.children.values())
            if is_real
            else outer.target
            if type(outer) is InnerRows
            else outer.unordered,
            self._at,
        )


class Table(Rows):
    """A copy to read from."""

    def holding(self, kind: ItemType) -> NoReturn:
        raise Mismatch("the code writes into a list that it has picked by a computed index.", user_site())


class Borrowed(Rows):
    """The arrays in a list, stacked for the time of one loop. What that writes into them is then written back."""

    def lend(self, items: Sequence[Any]) -> None:
        machine = self.machine
        self._parts = list(zip(*(leaves_of(machine, each, self.kind) for each in items), strict=True))
        self._versions = list(map(version, self.columns))
        arrays = [x for part in self._parts for x in part if np.shape(x)]
        are_apart = len(set(map(id, arrays))) == len(arrays)
        self._is_writable = are_apart and all(owner(machine.heap, x) is x and is_contiguous(x) for x in arrays)
        for column, part in zip(self.columns, self._parts, strict=True):
            machine.overlaps.add(machine.heap, column, part)
            identify(machine.heap, column)

    def _handed(self, row: Value) -> Value:
        return row if self._is_writable else _read_only(row)

    @_moving
    def give_back(self) -> None:
        for column, part, old in zip(self.columns, self._parts, self._versions, strict=True):
            for at, array in enumerate(part if version(column) != old else ()):
                assign(self.machine.promoted(self.machine.heap.current(array), [column]), column[at])


def _read_only(row: Value) -> Value:
    return view(broadcast, row, shape=row.shape)


def _with_first(kind: ItemType, first: tuple[Any, ...], count: int, *columns: Any) -> list[Any]:
    return [*first, *unpacked(kind, count, *columns)[len(first) :]][:count]


def _blank(kind: ItemType, room: int) -> list[Value]:
    if room * max(each.size for each in leaf_types(kind)) > MOST_STORED:
        raise Mismatch(f"a list would need over {MOST_STORED:,} elements.", user_site())
    return [running_trace().lift(zeros(ArrayType((room, *x.shape), x.dtype))) for x in leaf_types(kind)]


def _are_constants(items: Sequence[Any]) -> bool:
    """Of one type, so that a long list need not be gone through."""
    return len(kinds := set(map(type, items))) == 1 and kinds <= {bool, int, float}


def items_type(machine: Any, items: Sequence[Any]) -> ItemType:
    return functools.reduce(common_type, (item_type(machine, x) for x in items[: 1 if _are_constants(items) else None]))


def item_type(machine: Any, item: Any) -> ItemType:
    if (rows := machine.rows_in(item)) is not None:
        return Nested(machine.fix(rows.count), rows.kind)
    if type(item) is list and (parts := machine.items(item)):
        return Nested(len(parts), items_type(machine, parts))
    if type(item) is tuple and item and list not in map(type, parts := machine.items(item)):
        return tuple(item_type(machine, each) for each in parts)
    if not is_number(item):
        raise Mismatch(
            f"a list holds a {machine.type_of(item).__name__} that is not made of numbers and arrays.", user_site()
        )
    if machine.heap.is_leaf(item):
        raise Mismatch("a list holds a Variable that has a gradient of its own.", user_site())
    kind = type_of(item.value if type(item) is Symbol else item)
    if not kind.shape and (isinstance(item, np.ndarray) or not getattr(item, "is_scalar", True)):
        raise Mismatch("a list holds an array with no axes.", user_site())
    return Either(kind, kinds_of(item)) if id(item) in UNIONS else kind


def leaves_of(machine: Any, item: Any, kind: ItemType) -> list[Value]:
    if type(kind) is tuple:
        return [leaf for pair in zip(machine.items(item), kind, strict=True) for leaf in leaves_of(machine, *pair)]
    if type(kind) is not Nested:
        is_lifted = type(item) is Symbol and machine.may_lift(item) and abs(item.value) < 2**53
        leaf = machine.heap.lift(item) if is_lifted else machine.prepare(item, lift=True)
        if type(kind) is Either and type(leaf) is int and kind.type.dtype.type(leaf).item() != leaf:
            raise Mismatch(f"a list would have to round {leaf}.", user_site())
        return [leaf, tag_of(leaf)] if type(kind) is Either else [leaf]
    if (rows := machine.rows_in(item)) is not None:
        columns = widened(rows.kind, kind.item, iter(rows.filled()))
        return [np.full(x.shape, y) if type(y) is int else y for x, y in zip(leaf_types(kind), columns, strict=True)]
    return _columns_of(machine, machine.items(item), kind.item)


def _columns_of(machine: Any, items: Sequence[Any], kind: ItemType) -> list[Value]:
    if _are_constants(items):
        own = type_of(items[0])
        tags = [np.full(len(items), code_of(own))] * (type(kind) is Either)
        return [np.array(items, leaf_types(kind)[0].dtype), *tags]
    parts = [leaves_of(machine, each, kind) for each in items]
    return [array_operand(list(column)) for column in zip(*parts, strict=True)]


def _assembled(kind: ItemType, leaves: Iterator[Value], handed: Callable[[Value], Value]) -> Any:
    if type(kind) is tuple:
        return tuple(_assembled(each, leaves, handed) for each in kind)
    if type(kind) is Either:
        return tagged(_assembled(kind.type, leaves, handed), kind.kinds, next(leaves))
    leaf = next(leaves)
    if kind.shape:
        return handed(leaf)
    if isinstance(leaf, Traced):
        leaf.weak = kind.weak
    return leaf.item() if kind.weak and not isinstance(leaf, Wrapper) else leaf
