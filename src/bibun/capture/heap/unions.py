"""Numbers whose type depends on the path taken, as that of a sum which starts at `0` and may have floats added.

A tape holds such a number in the widest of its types. Beside it goes a tag, which says the type that Python would have.
Most code cannot tell, so most tags are never read, and are pruned.
"""

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of
from bibun.ops.shaping import cast
from bibun.ops.slopes import common_dtype
from bibun.tape.intervals import interval_of
from bibun.tape.tracing import Traced

TAG = ArrayType((), np.dtype(np.int64))
INT = ArrayType((), np.dtype(int), weak=True)
_KINDS = [
    *map(type_of, (False, 0, 0.0, 0j)),
    *dict.fromkeys(ArrayType((), np.dtype(code)) for code in "?bBhHiIlLqQefdFD"),
]
"""By tag. Among the types of one number, the tag of a sum is the greatest."""


class Union(NamedTuple):
    kinds: frozenset[ArrayType]
    tag: Value


UNIONS: dict[int, tuple[Any, Union]] = {}
"""By the number's id, for as long as that lives."""


def code_of(kind: ArrayType) -> int:
    return _KINDS.index(kind)


def are_held_exactly(kinds: Collection[ArrayType]) -> bool:
    """Whether the widest of these types holds the values of the others as they are."""
    widest = common_dtype(*kinds)
    return len(set(kinds)) == 1 or (widest in (int, float, complex) and all(x.weak or x.dtype == widest for x in kinds))


def kinds_of(value: Value) -> frozenset[ArrayType]:
    return UNIONS[id(value)][1].kinds if id(value) in UNIONS else frozenset([type_of(value)])


def tag_of(value: Value) -> Value:
    return UNIONS[id(value)][1].tag if id(value) in UNIONS else np.int64(code_of(type_of(value)))


def has_kind(value: Value, kinds: Iterable[ArrayType]) -> Value:
    """Whether it has one of these types. That is a bool where it is known."""
    if len(wanted := kinds_of(value).intersection(kinds)) in (0, len(kinds_of(value))):
        return bool(wanted)
    return functools.reduce(np.logical_or, (tag_of(value) == code for code in sorted(map(code_of, wanted))))


def tagged(value: Value, kinds: Iterable[ArrayType], tag: Value) -> Value:
    """The number, which is known by no other name yet, as one that has the type that the tag says."""
    low, high = interval_of(tag) if isinstance(tag := stop_gradient(tag), Wrapper) else (int(tag),) * 2
    if len(kinds := frozenset(each for each in kinds if low <= code_of(each) <= high)) == 1:
        return as_kind(value, *kinds)
    if kinds and isinstance(tag, Traced):  # Any other differs across a `vmap`, where it has no one type eagerly.
        value = value if isinstance(value, Wrapper) else tag.recorder.lift(value)
        mark(value, Union(kinds, tag))
    return value


def mark(value: Value, union: Union) -> None:
    UNIONS[id(value)] = (weakref.ref(value, functools.partial(UNIONS.pop, id(value))), union)


def tagged_like(copy: Value, original: Value) -> Value:
    if id(original) in UNIONS:
        mark(copy, UNIONS[id(original)][1])
    return copy


def as_sum(total: Value, count: Value) -> Value:
    """What `sum` gives, which for no items is the integer 0."""
    if interval_of(count)[0] > 0:
        return total
    return tagged(total, {INT, *kinds_of(total)}, where(count > 0, tag_of(total), np.int64(code_of(INT))))


def as_kind(value: Value, kind: ArrayType) -> Value:
    if type_of(value) == kind:
        return value
    if not issubclass(type(value), Wrapper):
        return restored(code_of(kind), value)
    value = value.real if value.dtype.kind == "c" and kind.dtype.kind != "c" else value
    value = cast(value if kind.dtype.kind in "fc" else stop_gradient(value), dtype=kind.dtype)
    if isinstance(value, Traced):
        value.weak = kind.weak
    return value if isinstance(value, Wrapper) else restored(code_of(kind), value)


def restored(tag: Any, number: Any) -> Any:
    """The real number, once the tape has run."""
    kind = _KINDS[tag]
    number = kind.dtype.type(number if kind.dtype.kind == "c" else number.real)
    return number.item() if kind.weak else number
