"""A Python list of numbers or arrays that a native loop appends to or indexes. Its items are then rows of arrays."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from bibun.capture.extents.ragged import MOST_STORED, reaching
from bibun.capture.flow.iterators import as_integer
from bibun.capture.flow.merging import Mismatch, is_number
from bibun.capture.forms import STEPS, joined
from bibun.capture.values import Symbol, is_users_variable
from bibun.ops import levels
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of
from bibun.ops.recording import running_trace
from bibun.ops.shaping import broadcast
from bibun.ops.views import view
from bibun.tape.intervals import difference, interval_of, is_within
from bibun.tape.tracing import Traced, user_site


class Nested(NamedTuple):
    """The type of a list that is an item of another."""

    length: int
    item: Any


ItemType = Any
"""An `ArrayType`, a `Nested`, or a tuple of such types."""


def _moving(method: Any) -> Any:
    """A list only passes its items on, so they keep their gradients even under `no_grad`."""

    @functools.wraps(method)
    def run(*args: Any) -> Any:
        with levels.pause(-1):
            return method(*args)

    return run


class Rows:
    """A list's items. Each number or array in an item has a column, with a row for each item that there is room for.

    It is the only element of the real list, whose methods the machine does not run.
    """

    STANDS_FOR = list

    def __init__(self, machine: Any, kind: ItemType, columns: Sequence[Value], count: Any) -> None:
        self.machine, self._kind, self._columns = machine, kind, columns
        self.target: list[Any] = [self]
        """The real list."""
        self.reserved: frozenset[Any] = frozenset()
        """The appending instructions for which it has room."""
        self.successor: Rows | None = None
        """What has taken over its items, once the list has become an item of another."""
        self.holder, self._own = machine.heap, reaching(machine)
        self._state = {"count": count}  # As a place of the heap, loops and branches carry it.

    @classmethod
    @_moving
    def of(cls, machine: Any, items: Sequence[Any], kind: ItemType, room: int) -> "Rows":
        rows = cls(machine, kind, _blank(kind, room), len(items))
        for column, part in zip(rows.columns, _columns_of(machine, items, kind) if items else (), strict=False):
            machine.set_item(column, slice(len(items)), part)
        return rows

    @_moving
    def enlarge(self, kind: ItemType, more: int) -> None:
        old, room = self.columns, self.room
        self._kind, self._columns = kind, _blank(kind, room + more)
        for column, part in zip(self.columns, old, strict=True):
            self.machine.set_item(column, slice(room), part)

    @property
    def kind(self) -> ItemType:
        return self._kind

    @property
    def room(self) -> int:
        return self._columns[0].shape[0]

    @property
    def columns(self) -> list[Value]:
        return [self.machine.heap.current(self._own(each)) for each in self._columns]

    @property
    def count(self) -> Any:
        return self.machine.get_item(self._own(self._state), "count")

    @count.setter
    def count(self, count: Any) -> None:
        self.machine.set_entry(self._own(self._state), "count", count)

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
        if type(self.kind) is Nested:
            return InnerRows(self, at).target
        return _assembled(self.kind, iter([self.machine.get_item(each, at) for each in self.columns]))

    @_moving
    def put(self, at: Any, item: Any) -> None:
        for column, leaf in zip(self.columns, leaves_of(self.machine, item, self.kind), strict=True):
            self.machine.set_item(column, at, leaf)

    def filled(self) -> list[Any]:
        """The columns, without their spare rows."""
        return [self.machine.get_item(each, slice(self.count)) for each in self.columns]

    def as_array(self) -> Any:
        """What `np.array` makes of the list, as a view."""
        return self.machine.get_item(_stacked(self.kind, iter(self.columns), 1), slice(self.count))

    def rebuilt(self) -> tuple[Any, ...]:
        return functools.partial(_real_list, self.kind), self.count, *self.columns


class InnerRows(Rows):
    """A list that is an item of another, and so keeps its length."""

    def __init__(self, outer: Rows, at: Any) -> None:
        super().__init__(outer.machine, None, (), outer.kind.length)
        self._first_outer, self._at = outer, at

    @property
    def _outer(self) -> Rows:
        return self._first_outer.successor or self._first_outer

    @property
    def kind(self) -> ItemType:
        return self._outer.kind.item

    @property
    def columns(self) -> list[Value]:
        return [self.machine.get_item(each, self._own(self._at)) for each in self._outer.columns]

    def holding(self, kind: ItemType) -> tuple[list[Any], ItemType]:
        return self._outer.holding(self._outer.kind._replace(item=kind))


class Table(Rows):
    """A copy to read from."""

    def holding(self, kind: ItemType) -> NoReturn:
        raise Mismatch("the code writes into a list that it has picked by a computed index.", user_site())


def _blank(kind: ItemType, room: int) -> list[Value]:
    if room * max(each.size for each in _leaf_types(kind)) > MOST_STORED:
        raise Mismatch(f"a list would need over {MOST_STORED:,} elements.", user_site())
    return [running_trace().lift(np.broadcast_to(x.dtype.type(0), (room, *x.shape))) for x in _leaf_types(kind)]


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
    if is_users_variable(item) and item.requires_grad and item.creator is None:
        raise Mismatch("a list holds a Variable that has a gradient of its own.", user_site())
    kind = type_of(item.value if type(item) is Symbol else item)
    if not kind.shape and (isinstance(item, np.ndarray) or not getattr(item, "is_scalar", True)):
        raise Mismatch("a list holds an array with no axes.", user_site())
    return kind


def common_type(a: ItemType, b: ItemType) -> ItemType:
    if isinstance(a, ArrayType) and isinstance(b, ArrayType):
        return joined(a, b, "an item of a list", STEPS)
    if type(a) is type(b) is Nested and a.length == b.length:
        return Nested(a.length, common_type(a.item, b.item))
    if type(a) is type(b) is tuple and len(a) == len(b):
        return tuple(map(common_type, a, b))
    raise Mismatch("the items of a list are not all alike.", user_site())


def leaves_of(machine: Any, item: Any, kind: ItemType) -> list[Value]:
    if type(kind) is tuple:
        return [leaf for pair in zip(machine.items(item), kind, strict=True) for leaf in leaves_of(machine, *pair)]
    if type(kind) is not Nested:
        return [machine.prepare(item, lift=True)]
    if (rows := machine.rows_in(item)) is not None:
        return rows.filled()
    return _columns_of(machine, machine.items(item), kind.item)


def _columns_of(machine: Any, items: Sequence[Any], kind: ItemType) -> list[Value]:
    if _are_constants(items):
        return [np.array(items, kind.dtype)]
    parts = [leaves_of(machine, each, kind) for each in items]
    return [array_operand(list(column)) for column in zip(*parts, strict=True)]


def _leaf_types(kind: ItemType) -> list[ArrayType]:
    if type(kind) is Nested:
        return [ArrayType((kind.length, *each.shape), each.dtype) for each in _leaf_types(kind.item)]
    return [leaf for each in kind for leaf in _leaf_types(each)] if type(kind) is tuple else [kind]


def _assembled(kind: ItemType, leaves: Iterator[Value]) -> Any:
    if type(kind) is tuple:
        return tuple(_assembled(each, leaves) for each in kind)
    leaf = next(leaves)
    if kind.shape:  # It is a copy of the item, so a write into it must fail.
        return (
            view(broadcast, leaf, shape=leaf.shape) if isinstance(leaf, Wrapper) else np.broadcast_to(leaf, leaf.shape)
        )
    if isinstance(leaf, Traced):
        leaf.weak = kind.weak
    return leaf.item() if kind.weak and not isinstance(leaf, Wrapper) else leaf


def _stacked(kind: ItemType, columns: Iterator[Value], depth: int) -> Value:
    if type(kind) is tuple:
        return np.stack([_stacked(each, columns, depth) for each in kind], depth)
    return _stacked(kind.item, columns, depth + 1) if type(kind) is Nested else next(columns)


def _real_list(kind: ItemType, count: int, *columns: Any) -> list[Any]:
    columns = tuple(each[:count] for each in columns)
    if type(kind) is Nested:
        return [_real_list(kind.item, kind.length, *row) for row in zip(*columns, strict=True)]
    if type(kind) is not tuple:
        return columns[0].tolist() if kind.weak and isinstance(columns[0], np.ndarray) else list(columns[0])
    ends = np.cumsum([len(_leaf_types(each)) for each in kind]).tolist()
    parts = (
        _real_list(each, count, *columns[end - len(_leaf_types(each)) : end])
        for each, end in zip(kind, ends, strict=True)
    )
    return list(zip(*parts, strict=True))
