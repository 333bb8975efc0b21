"""The attributes of a `Function`, with their arrays taken out so that the graph can hold them as operands."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.boundaries import is_numeric
from bibun.autodiff.variable import Variable
from bibun.ops.operands import Forwarding, operand
from bibun.ops.primitive import Value, Wrapper, snapshot
from bibun.trees import Structure, flatten, unflatten


class Slot(NamedTuple):
    position: int
    """Where the array is, among a call's inputs, outputs and kept arrays."""
    kind: type


class Attributes(NamedTuple):
    structure: Structure
    leaves: list[Any]
    """A `Slot` for each array, and anything else as it is."""

    def shifted(self, offset: int) -> "Attributes":
        leaves = [x._replace(position=x.position + offset) if type(x) is Slot else x for x in self.leaves]
        return Attributes(self.structure, leaves)

    def filled(self, arrays: Sequence[Value], as_variable: Callable[[Value], Variable]) -> dict[str, Any]:
        def restored(slot: Slot) -> Any:
            x = arrays[slot.position]
            if slot.kind is Variable:
                return as_variable(x)
            if slot.kind is float and not isinstance(x, Wrapper):
                return float(x)
            # The user's code may write into it, and a graph can be walked more than once.
            return x if isinstance(x, np.ndarray) and not x.flags.writeable else snapshot(x)

        return unflatten(self.structure, [restored(x) if type(x) is Slot else x for x in self.leaves])


def take_arrays(
    attributes: Mapping[str, Any], start: int, known: Mapping[int, int], old: Collection[int]
) -> tuple[Attributes, list[Value], list[int]]:
    """Take the arrays out of the attributes, and number them from `start`. Also give the indices of the new floats.

    `known` maps the ids of arrays that already have a position to it. What has its id in `old` is not new.
    """

    def is_taken(x: Any) -> bool:
        return is_array(x) or (type(x) is float and id(x) not in old)

    # The other attributes are left alone, so that a list that the user holds stays that list.
    leaves, structure = flatten({name: x for name, x in attributes.items() if any(map(is_taken, flatten(x)[0]))})
    arrays: list[Value] = []
    new_floats = []
    for index, x in enumerate(leaves):
        if id(x) in known:
            leaves[index] = Slot(known[id(x)], np.ndarray)
        elif is_taken(x):
            is_users = isinstance(x, Variable) and not x._in_transform
            leaves[index] = Slot(start + len(arrays), Variable if is_users else type(x))
            if id(x) not in old and (type(x) is float or x.dtype.kind in "fc"):
                new_floats.append(len(arrays))
            arrays.append(np.float64(x) if type(x) is float else operand(x) if isinstance(x, Forwarding) else x)
    return Attributes(structure, leaves), arrays, new_floats


def hides_arrays(value: Any) -> bool:
    """Whether it is, or is a method of, one of bibun's own objects that holds a transform's or a trace's arrays.

    A sparse matrix or its factors may. Unlike a tree's, such arrays cannot be taken out.
    """
    owner = value.__self__ if type(value) is MethodType else value
    if isinstance(owner, Wrapper) or not type(owner).__module__.startswith("bibun."):
        return False
    held = flatten([x for x in getattr(owner, "__dict__", {}).values() if not callable(x)])[0]
    return any(x.level != 0 if isinstance(x, Wrapper) else hides_arrays(x) for x in held)


@contextmanager
def noting_reads(instance: Any) -> Iterator[set[str]]:
    """Collect the attributes of `instance` that are read, or looked for, before they are assigned."""
    read: set[str] = set()
    assigned: set[str] = set()
    kind: Any = type(instance)

    def get(self: Any, name: str) -> Any:
        if name not in assigned:
            read.add(name)
        return kind.__getattribute__(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        assigned.add(name)
        kind.__setattr__(self, name, value)

    members = {"__slots__": (), "__module__": kind.__module__, "__getattribute__": get, "__setattr__": put}
    instance.__class__ = type(kind)(kind.__name__, (kind,), members)
    try:
        yield read
    finally:
        instance.__class__ = kind


def is_array(x: Any) -> bool:
    return (type(x) is np.ndarray or isinstance(x, np.generic | Wrapper | Forwarding)) and is_numeric(x)
