"""The graph that `Variable`s record: a node for each operation, which points to the nodes of its operands."""

import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.storage import saved
from bibun.ops.primitive import Primitive, Shape, Value, placeholder

_clock = itertools.count(-1, -1)


class Node:
    """How one differentiable value came about. It is apart from its `Variable`, whose data it does not keep alive.

    A leaf has no primitive and no parents. For a node with a parent but no primitive, see `multiple`.
    """

    __slots__ = (
        *("primitive", "params", "parents", "wanted", "operands", "result"),
        *("shape", "dtype", "order", "owner", "name"),
    )
    shape: Shape
    dtype: np.dtype

    def __init__(
        self,
        primitive: Primitive | None,
        params: dict[str, Any],
        parents: "Sequence[Node | None]",
        operands: Sequence[Value] = (),
        result: Value = None,
        wanted: tuple[bool, ...] = (),
    ) -> None:
        self.primitive = primitive
        self.params = params
        self.parents = parents
        """A node for each operand that needs a gradient, and None for each constant."""
        self.wanted = wanted or tuple(map(bool, parents))
        self.operands = operands
        """The values that the primitive's rule reads. The others are anything with their shape and dtype."""
        self.result = result
        self.order = next(_clock)
        """Later nodes have lower numbers, so a heap gives each node after all that use it."""
        self.owner: weakref.ref[Any] | None = None
        """The Variable whose `grad` takes this node's gradient."""
        self.name: str | None = None

    def __repr__(self) -> str:
        return f"Node({self.primitive or ('pick' if self.parents else 'leaf')})"


def record(
    primitive: Primitive,
    operands: Sequence[Value],
    params: dict[str, Any],
    values: list,
    parents: list,
    result: Value,
    wanted: tuple[bool, ...] = (),
) -> Node:
    """A node that keeps only what the primitive's rule reads, out of reach of later writes.

    `values` are the operands out of their Variables. The node takes that list over.
    """
    node = Node(primitive, params, parents, values, None, wanted)
    reads = primitive.reads(node.wanted)
    if reads[-1]:
        node.result = result
    for index, value in enumerate(values):
        if reads[index]:
            values[index] = saved(value, value is operands[index] or operands[index]._exposed)
        else:
            values[index] = parents[index] or placeholder(value)
    return node


def leaves(roots: Iterable[Node]) -> list[Node]:
    """The leaves that the roots depend on."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        for parent in node.parents:
            if parent is not None and parent not in seen:
                seen.add(parent)
                found.append(parent)
    return [node for node in found if not node.parents]
