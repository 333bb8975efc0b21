"""Makes one value of those that two paths have. What differs between them becomes a result of a loop or branch."""

import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.boundaries import is_numeric
from bibun.backends.guards import same
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.bodies.slots import containers_in
from bibun.capture.flow.iterators import Cursor
from bibun.capture.forms import Form
from bibun.capture.heap.overlay import Heap
from bibun.capture.heap.values import ATOMS, Surrogate, Symbol, is_constant
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.origins import Origin, origin_of_class
from bibun.ops.primitive import Value, Wrapper, zeros
from bibun.ops.recording import recording
from bibun.ops.sizes import Size, is_same
from bibun.tape.tracing import CompileError, user_site

ABSENT: Any = object()
"""The value on a side that never gets to this point, so that any would do."""


class Mismatch(CompileError):
    """A variable holds different kinds of thing on two paths."""


class Sometimes(Surrogate):
    """A value that only some paths have. The others have `OTHERWISE`."""

    OTHERWISE: Any

    def __init__(self, value: Any, is_given: Any) -> None:
        self.value, self.is_given = value, is_given

    @classmethod
    def parts(cls, value: Any) -> tuple[Any, Any]:
        if type(value) is cls:
            return value.value, value.is_given
        return (ABSENT, ABSENT) if value is ABSENT else (ABSENT, False) if value is cls.OTHERWISE else (value, True)


class Maybe(Sometimes):
    """A variable that only some paths have bound."""

    OTHERWISE = NULL


class Optional(Sometimes):
    """A value that is None on some paths. It lies only in variables, and on its way to one or to a test."""

    OTHERWISE = None

    def rebuilt(self) -> tuple[Any, ...]:
        return _value_or_none, self.value, self.is_given


def _value_or_none(value: Any, is_given: bool) -> Any:
    return value if is_given else None


# A skeleton says how to make a value from the results. It is one of these three.


class Leaf(NamedTuple):
    position: int


class Fixed:
    """An object from outside."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return type(other) is Fixed and _is_same(self.value, other.value)


class Built(NamedTuple):
    kind: type
    keys: tuple[Any, ...]
    parts: tuple[Any, ...]


class Merger:
    """The two sides are heaps nested in `outside`, or that heap itself. Each gets a column of numbers and arrays."""

    def __init__(self, machine: Any, outside: Heap, heaps: Sequence[Heap]) -> None:
        self.machine, self.outside, self.heaps = machine, outside, heaps
        self.columns: tuple[list[Value], list[Value]] = ([], [])
        self.pairs: list[tuple[Any, Any]] = []
        """For each result, its two values, or ABSENT."""
        self._known: dict[tuple[int, int], tuple[Any, Any, Any]] = {}
        self._opened: set[int] = set()
        self.copied: list[Any] = []
        """The containers from outside that are taken apart. Their copies cannot follow changes to them."""

    def path(self, first: Sequence[Any] | None, second: Sequence[Any] | None, frame: Any, position: int) -> list[Any]:
        """The skeletons of the values of a frame's path, on one side or both."""
        names, takes_none = frame.decoded.names, frame.takes_optional(position)
        count, skeletons = len(first or second or ()), []
        self._opened = set()
        for at, pair in enumerate(zip(first or [ABSENT] * count, second or [ABSENT] * count, strict=True)):
            with _named(names[at] if at < len(names) else "a value"):
                is_open = at < len(names) or (takes_none and at == count - 1)
                is_returned = at == count - 1 and frame.decoded.instructions[position][0] == "return_value"
                merge = self._merge_result if is_returned else self._merge_variable if is_open else self.merge
                skeletons.append(merge(*pair))
        return skeletons

    def _merge_result(self, a: Any, b: Any) -> Any:
        """The items of a tuple that is returned may be None on one path, as in `return None, None`."""
        sides = [(heap, x) for heap, x in self._sides(a, b) if x is not ABSENT]
        if all(type(x) is tuple for _, x in sides) and len({len(x) for _, x in sides}) == 1:
            count = len(sides[0][1])
            columns = [[ABSENT] * count if x is ABSENT else self._open(heap, x).parts for heap, x in self._sides(a, b)]
            if any(x is None or type(x) is Optional for column in columns for x in column):
                return Built(tuple, (), tuple(map(self._merge_variable, *columns)))
        return self._merge_variable(a, b)

    def _merge_variable(self, a: Any, b: Any) -> Any:
        if all(x is NULL or x is ABSENT for x in (a, b)):
            return Fixed(NULL)
        if any(x is NULL or type(x) is Maybe for x in (a, b)):
            (first, is_first), (second, is_second) = Maybe.parts(a), Maybe.parts(b)
            return Built(Maybe, (), (self._merge_variable(first, second), self.merge(is_first, is_second)))
        is_mixed = (a is None) != (b is None) and a is not ABSENT and b is not ABSENT
        if is_mixed or Optional in (type(a), type(b)):
            return Built(Optional, (), tuple(map(self.merge, Optional.parts(a), Optional.parts(b))))
        return self.merge(a, b)

    def merge(self, first: Any, second: Any) -> Any:
        a, b = (heap.current(x) if isinstance(x, np.ndarray | Wrapper) else x for heap, x in self._sides(first, second))
        if (id(a), id(b)) not in self._known:
            self._known[id(a), id(b)] = found = (self._merge(a, b), a, b)
            for heap, x, alone in zip(self.heaps, (a, b), ((a, ABSENT), (ABSENT, b)), strict=True):
                # On a path that only one side reaches, the same result can stand for what that side has made.
                if type(found[0]) is Leaf and x is not ABSENT and self._outer(heap, x) is ABSENT:
                    self._known.setdefault((id(alone[0]), id(alone[1])), found)
        return self._known[id(a), id(b)][0]

    def leaf(self, a: Any, b: Any) -> Leaf:
        if any(heap.is_leaf(x) for heap, x in self._sides(a, b)):
            raise Mismatch("is a Variable that has a gradient of its own, on one path only")
        first, second = (x if x is ABSENT else self._number(heap, x) for heap, x in self._sides(a, b))
        self.pairs.append((first, second))
        self.columns[0].append(blank(second) if first is ABSENT else first)
        self.columns[1].append(blank(first) if second is ABSENT else second)
        return Leaf(len(self.pairs) - 1)

    def _sides(self, a: Any, b: Any) -> list[tuple[Heap, Any]]:
        return list(zip(self.heaps, (a, b), strict=True))

    def _merge(self, a: Any, b: Any) -> Any:
        present = [(heap, x) for heap, x in self._sides(a, b) if x is not ABSENT]
        outer = [self._outer(heap, x) for heap, x in present]
        if outer[0] is not ABSENT and _is_same(outer[0], outer[-1]):
            return Fixed(outer[0])
        if any(x is NULL or type(x) is Maybe for x in (a, b)):  # An inlined comprehension keeps one on the stack.
            return self._merge_variable(a, b)
        if all(is_number(x) for _, x in present):
            return self.leaf(a, b)
        opened = [None if x is ABSENT else self._open(heap, x) for heap, x in self._sides(a, b)]
        kinds = [(*each[:2], len(each.parts)) for each in opened if each]
        if kinds[0] != kinds[-1]:
            raise Mismatch(f"is {_described(a)} on one path but {_described(b)} on another")
        columns = (each.parts if each else [ABSENT] * kinds[0][2] for each in opened)
        return Built(kinds[0][0], kinds[0][1], tuple(map(self.merge, *columns)))

    def _outer(self, heap: Any, value: Any) -> Any:
        """The object outside that this is, or ABSENT for one that the side has made."""
        kind = type(value)
        if issubclass(kind, Sometimes):
            return ABSENT
        if heap is self.outside or kind in ATOMS or kind in (Symbol, Size, Cursor) or value is NULL:
            return value
        if heap.is_shared(value):
            return heap.outer(value)
        return (
            value
            if isinstance(value, np.dtype) or (kind is not types.BuiltinMethodType and is_constant(value))
            else ABSENT
        )

    def _number(self, heap: Heap, value: Any) -> Value:
        if type(value) is Size:
            with recording(self.machine.recording.trace):  # Any body can capture it from there.
                return value.traced()
        if type(value) is not Symbol:
            return value
        return heap.lift(value) if self.machine.may_lift(value) else heap.fix(value)

    def _open(self, heap: Heap, value: Any) -> Built:
        """A container, with its own items for parts."""
        kind, machine = type(value), self.machine
        if not issubclass(kind, tuple) and kind not in (slice, types.MethodType):
            # A copy stands for the one with which a loop starts, which `loops.py` allows only while nobody can tell.
            is_made = not heap.is_shared(value) or heap is self.outside
            if not (is_made and (kind in (list, dict) or _is_plain_instance(kind))) or id(value) in self._opened:
                raise Mismatch(f"is {_described(value)} on one path, and not the same on another")
            if heap is self.outside:
                self.copied.append(value)
            elif machine.is_view(value) or any(value is each for each in _stored_containers(heap)):
                raise Mismatch(f"is {_described(value)} that is also kept elsewhere")
            self._opened.add(id(value))
        with machine.using(heap):
            if issubclass(kind, tuple | list):
                return Built(kind, (), tuple(machine.items(value)))
            if kind in _FIELDS:
                return Built(kind, (), tuple(machine.get_attribute(value, name) for name in _FIELDS[kind]))
            entries = machine.entries(value if kind is dict else machine.get_attribute(value, "__dict__"))
        if not all(type(key) in ATOMS for key in entries):
            raise Mismatch("is a dict with objects for keys")
        return Built(kind, tuple(entries), tuple(entries.values()))


_FIELDS = {slice: ("start", "stop", "step"), types.MethodType: ("__func__", "__self__")}


class Builder:
    """Makes values from their skeletons. Those that were one object are one again."""

    def __init__(self, results: Sequence[Value], adopt: Callable[[Any], Any] = lambda value: value) -> None:
        self._results, self._adopt = results, adopt
        self.made: dict[int, tuple[Any, Any]] = {}
        """By the skeleton's id, each container with its contents."""

    def __call__(self, skeleton: Any) -> Any:
        if type(skeleton) is Leaf:
            return self._results[skeleton.position]
        if type(skeleton) is Fixed:
            return self._adopt(skeleton.value)
        if id(skeleton) not in self.made:
            parts = list(map(self, skeleton.parts))
            self.made[id(skeleton)] = (_assembled(skeleton.kind, skeleton.keys, parts), parts)
        return self.made[id(skeleton)][0]

    def mutable(self) -> list[tuple[list[Any], list[Any]]]:
        """For each container that can change, what it holds now and what it was made with."""
        found = [(x, parts) for x, parts in self.made.values() if not isinstance(x, (tuple, Sometimes, *_FIELDS))]
        return [
            (x if type(x) is list else [*(x if type(x) is dict else vars(x)).values()], parts) for x, parts in found
        ]


def _assembled(kind: Any, keys: Sequence[Any], parts: list[Any]) -> Any:
    if kind is Maybe:
        return parts[0] if parts[1] is True else Maybe(*parts)
    if kind is Optional:
        return _value_or_none(*parts) if type(parts[1]) is bool else Optional(*parts)
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    if kind is list or kind in _FIELDS:
        return list(parts) if kind is list else kind(*parts)
    entries = dict(zip(keys, parts, strict=True))
    if kind is dict:
        return entries
    vars(instance := object.__new__(kind)).update(entries)
    return instance


def entering(heap: BodyHeap, value: Any) -> Any:
    """A frame's value in a nested heap."""
    if issubclass(kind := type(value), Sometimes):
        inner = entering(heap, value.value) if kind is Maybe else heap.adopt(value.value)
        return kind(inner, heap.adopt(value.is_given))
    if type(value) is tuple and Optional in map(type, value):
        return tuple(entering(heap, each) for each in value)
    return value if value is NULL else value.fork() if type(value) is Cursor else heap.adopt(value)


def is_number(value: Any) -> bool:
    """Or an array of numbers."""
    return is_numeric(value.value if type(value) is Symbol else value)


def blank(like: Value) -> Value:
    """A zero of the same form, for a side on which the value is never read."""
    form = Form.of(like)
    zero = form.type.dtype.type(0)
    return zero.item() if form.type.weak else zero if form.scalar else zeros(like)


def _stored_containers(heap: Any) -> list[Any]:
    """Those that a body has bound to attributes and items."""
    return containers_in(tuple(effect.arguments[-1] for effect in heap.effects.values()))


def _is_same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is Cursor:
        return (a.sequence, a.offset, a.ahead) == (b.sequence, b.offset, b.ahead)
    if type(a) is type(b) is Symbol:
        return a.source is b.source
    return a is b or (type(a) in ATOMS and same(a, b)) or (type(a) is Size and is_same(a, b))


def _is_plain_instance(kind: type) -> bool:
    return all(origin_of_class(base) is Origin.USER and "__slots__" not in vars(base) for base in kind.__mro__[:-1])


def _described(value: Any) -> str:
    if is_number(value):
        return "a number or an array"
    return repr(value) if type(value) in ATOMS else f"a {type(value).__name__}"


@contextmanager
def _named(name: str) -> Iterator[None]:
    try:
        yield
    except Mismatch as error:
        raise Mismatch(f"{name} {error}.", user_site()) from None
