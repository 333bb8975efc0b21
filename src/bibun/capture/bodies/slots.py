"""The state that a body rebinds: where it lies, and which parts of it a tape carries."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bibun.autodiff.boundaries import is_numeric
from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING, same
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.forms import Form
from bibun.capture.heap.overlay import Effect, Heap, Reader
from bibun.ops import path_conditions
from bibun.ops.primitive import Value, Wrapper
from bibun.trees import flatten, items_of, unflatten


class Slot:
    """Something outside a body that the body rebinds. `owner` is what the enclosing heap holds."""

    def __init__(self, owner: Any, key: Any, path: str) -> None:
        self.owner, self.key, self.path = owner, key, path

    @property
    def keeps_identity(self) -> bool:
        """Whether it holds the very array that it is given, which a gradient need not."""
        return type(self) is Place or self.key == "data"

    def get(self, heap: BodyHeap) -> Any:
        return getattr(heap.adopt(self.owner), self.key)

    def preset(self, heap: BodyHeap, value: Any) -> None:
        setattr(heap.adopt(self.owner), self.key, value)

    def store(self, heap: Heap, value: Any) -> None:
        """Set it in the enclosing heap, after the loop or branch."""
        setattr(self.owner, self.key, value)


class Place(Slot):
    """An attribute, item, global or cell."""

    def __init__(self, owner: Any, key: Any, path: str, read: Reader, effect: Effect) -> None:
        super().__init__(owner, key, path)
        self.read, self.effect = read, effect

    def get(self, heap: BodyHeap) -> Any:
        return heap.get(self.read, heap.adopt(self.owner), heap.adopt(self.key))

    def preset(self, heap: BodyHeap, value: Any) -> None:
        heap.preset(heap.adopt(self.owner), heap.adopt(self.key), value)

    def store(self, heap: Heap, value: Any) -> None:
        heap.set(self.read, self.owner, self.key, self.effect._replace(arguments=(*self.effect.arguments, value)))


class PathCondition(Slot):
    """Whether a Variable's gradient would be there eagerly, which is carried along with it."""

    def get(self, heap: BodyHeap) -> Value:
        return as_flag(path_conditions.of(heap.adopt(self.owner)._grad))

    def preset(self, heap: BodyHeap, value: Value) -> None:
        _keep_condition(heap.adopt(self.owner), value)

    def store(self, heap: Heap, value: Value) -> None:
        _keep_condition(self.owner, value)


def _keep_condition(variable: Variable, condition: Value) -> None:
    if variable._grad is not None:
        path_conditions.keep(variable._grad, condition)


@dataclass
class Held:
    """The arrays and numbers in a slot's value are carried; the rest must not change."""

    slot: Slot
    start: Any
    forms: list[Form]
    """Of the arrays and numbers in it."""
    outline: Any = None
    """`outline_of` of its value afterwards."""


_GAP: Any = object()


def as_flag(condition: Value) -> Value:
    return np.bool_(condition) if type(condition) is bool else condition


def _is_carried(leaf: Any) -> bool:
    return is_numeric(leaf) and type(leaf) is not bool  # Python code branches on flags.


def carried_in(*trees: Any) -> list[Value]:
    return [leaf for leaf in flatten(trees)[0] if _is_carried(leaf)]


def containers_in(tree: Any) -> list[Any]:
    """The lists, dicts and dataclasses in it, itself first. Unlike a tuple, each can be told from a copy."""
    found, waiting = dict[int, Any](), [tree]
    for each in waiting:
        if id(each) not in found and (items_of(each) or type(each) in (list, dict)):
            found[id(each)] = each
            waiting += items_of(each)
    return [each for each in found.values() if not isinstance(each, tuple)]


def outline_of(tree: Any) -> tuple[Any, list[Any]]:
    """A tree with gaps in place of its arrays and numbers."""
    found, structure = flatten(tree)
    return structure, [_GAP if _is_carried(leaf) else leaf for leaf in found]


def filled(outline: tuple[Any, list[Any]], values: Any) -> Any:
    return unflatten(outline[0], [next(values) if leaf is _GAP else leaf for leaf in outline[1]])


def are_alike(a: tuple[Any, list[Any]], b: tuple[Any, list[Any]]) -> bool:
    return a[0] == b[0] and all(x is y or (type(x) is str and x == y) for x, y in zip(a[1], b[1], strict=True))


def is_gradient(slot: Slot) -> bool:
    return type(slot) is Slot and slot.key == "_grad"


def is_unchanged(start: Any, value: Any) -> bool:
    """Whether a slot was set to the constants that it held already."""
    (old, structure), (new, other) = flatten(start), flatten(value)
    pairs = zip(old, new, strict=False)
    return structure == other and all(not isinstance(x, np.ndarray | Wrapper) and same(x, y) for x, y in pairs)


def described(value: Any) -> str:
    if _is_carried(value):
        return "an array"
    if value is MISSING:
        return "not set"
    found, structure = flatten(value)
    return repr(value) if not found or found[0] is value else str(structure)
