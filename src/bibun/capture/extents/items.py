"""The type of a list's items, and the way between a real list and its columns, one for each leaf of an item."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.flow.merging import Mismatch
from bibun.capture.forms import STEPS, joined
from bibun.capture.heap.unions import INT, TAG, are_held_exactly, code_of, restored
from bibun.capture.heap.values import NUMPY_SCALARS
from bibun.ops.primitive import ArrayType, Value, type_of
from bibun.tape.tracing import user_site

_NUMBERS = {type(x): type_of(x) for x in (False, 0, 0.0, 0j, *(kind(0) for kind in NUMPY_SCALARS))}


class Nested(NamedTuple):
    """The type of a list that is an item of another."""

    length: int
    item: Any


class Either(NamedTuple):
    """That of numbers of several types. They have a second column, of tags."""

    type: ArrayType
    kinds: frozenset[ArrayType]


ItemType = Any
"""An `ArrayType`, an `Either`, a `Nested`, or a tuple of such types."""


def common_type(a: ItemType, b: ItemType) -> ItemType:
    if isinstance(a, ArrayType | Either) and isinstance(b, ArrayType | Either):
        first, second = (x if isinstance(x, Either) else Either(x, frozenset([x])) for x in (a, b))
        widest = joined(first.type, second.type, "an item of a list", STEPS)
        return a if a == b else Either(widest, first.kinds | second.kinds)
    if type(a) is type(b) is Nested and a.length == b.length:
        return Nested(a.length, common_type(a.item, b.item))
    if type(a) is type(b) is tuple and len(a) == len(b):
        return tuple(map(common_type, a, b))
    raise Mismatch("the items of a list are not all alike.", user_site())


def leaf_types(kind: ItemType) -> list[ArrayType]:
    if type(kind) is Nested:
        return [ArrayType((kind.length, *each.shape), each.dtype) for each in leaf_types(kind.item)]
    if type(kind) is Either:
        return [kind.type, TAG]
    return [leaf for each in kind for leaf in leaf_types(each)] if type(kind) is tuple else [kind]


def is_a_number(kind: ItemType) -> bool:
    return type(kind) is Either or (isinstance(kind, ArrayType) and not kind.shape)


def has_only_numbers(kind: ItemType) -> bool:
    if type(kind) is Nested:
        return has_only_numbers(kind.item)
    return all(map(has_only_numbers, kind)) if type(kind) is tuple else is_a_number(kind)


def widened(old: ItemType, new: ItemType, columns: Iterator[Value]) -> list[Value]:
    """The columns for items of a wider type. A number stands for a column of tags that are all the same."""
    if type(old) is Nested:
        return widened(old.item, new.item, columns)
    if type(old) is tuple:
        return [column for pair in zip(old, new, strict=True) for column in widened(*pair, columns)]
    return (
        [next(columns)]
        if type(new) is not Either
        else [next(columns), next(columns) if type(old) is Either else code_of(old)]
    )


class Packing:
    """There is one for each type of item, so that a guard checks the type by identity."""

    def __init__(self, kind: ItemType) -> None:
        self.kind = kind


_packing = functools.lru_cache(maxsize=1024)(Packing)


def packed(items: Sequence[Any]) -> tuple[Any, ...]:
    """A `Packing` and the columns, for a real list of numbers, or of lists or tuples of them."""
    kind, columns = _packed(items)
    return _packing(kind), *columns


def _packed(items: Sequence[Any]) -> tuple[ItemType, list[np.ndarray]]:
    types = set(map(type, items))
    if types in ({list}, {tuple}) and len(lengths := set(map(len, items))) == 1 and (length := lengths.pop()):
        if types == {list}:
            kind, columns = _packed(list(itertools.chain.from_iterable(items)))
            return Nested(length, kind), [each.reshape(len(items), length, *each.shape[1:]).copy() for each in columns]
        kinds, parts = zip(*map(_packed, zip(*items, strict=True)), strict=True)
        if Nested not in map(type, kinds):
            return kinds, list(itertools.chain.from_iterable(parts))
    if not types or not types <= _NUMBERS.keys() or not are_held_exactly(found := [_NUMBERS[each] for each in types]):
        raise Mismatch("the items of a list are not all alike.")
    if type(kind := functools.reduce(common_type, found)) is not Either:
        return kind, [np.array(items, kind.dtype)]
    values, codes = np.array(items, kind.type.dtype), {each: code_of(_NUMBERS[each]) for each in types}
    tags = np.array([codes[each] for each in map(type, items)])
    if values.dtype.kind == "f" and np.any((tags == code_of(INT)) & (np.abs(values) >= 2**53)):
        raise Mismatch("a list holds floats, and an integer that no float can hold.")
    return kind, [values, tags]


def unpacked(kind: ItemType, count: int, *columns: Any) -> list[Any]:
    """The real list."""
    columns = tuple(each[:count] for each in columns)
    if type(kind) is Nested:
        return [unpacked(kind.item, kind.length, *row) for row in zip(*columns, strict=True)]
    if type(kind) is Either:
        is_plain = isinstance(columns[0], np.ndarray)
        return list(map(restored, columns[1].tolist(), columns[0])) if is_plain else list(columns[0])
    if type(kind) is not tuple:
        return columns[0].tolist() if kind.weak and isinstance(columns[0], np.ndarray) else list(columns[0])
    rest = iter(columns)
    return list(zip(*(unpacked(x, count, *itertools.islice(rest, len(leaf_types(x)))) for x in kind), strict=True))


def reordered(items: list[Any], order: np.ndarray | None) -> list[Any]:
    return list(items) if order is None else [items[at] for at in order[: len(items)].tolist()]


class Contents(NamedTuple):
    """What a list from outside the function is to hold."""

    items: list[Any]
    order: np.ndarray | None = None


def refill(target: list[Any], contents: Contents) -> None:
    """The lists in it stay the same objects."""
    items, order = contents
    if items and type(items[0]) is list:
        for row, new in zip(target, items, strict=False):
            refill(row, Contents(new))
        items = target[: len(items)]
    target[: len(items)] = reordered(items, order)
