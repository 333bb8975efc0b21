"""The engine's graph as the book sees it: operations with inputs and a generation, and chains that can be cut."""

import weakref
from collections.abc import Sequence
from typing import Any

from bibun.autodiff.graph import Node, pick
from bibun.custom.rules import PassThrough
from bibun.ops.primitive import ArrayType, Primitive

_LABELS = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "power": "Pow",
    "square": "Pow",
    "contract": "MatMul",
    "window": "GetItem",
    "gather": "GetItem",
    "broadcast": "BroadcastTo",
    "relu": "ReLU",
}


def label_of(primitive: Primitive) -> str:
    """The book's name for an operation. A user's own keeps its class name."""
    if isinstance(primitive, PassThrough):
        return primitive.name
    return _LABELS.get(primitive.name) or primitive.name.title().replace("_", "")


def operation_of(node: Node) -> Node:
    """The node that holds the primitive, which several results share."""
    return node if node.primitive is not pick else node.parents[0]  # type: ignore[return-value]


def history(node: Node) -> list[Node]:
    """The node and all that it depends on, each after its parents."""
    found, seen = [node], {node, None}
    for each in found:
        for parent in each.parents:
            if parent not in seen:
                seen.add(parent)
                found.append(parent)  # type: ignore[arg-type]
    return sorted(found, key=lambda each: -each.order)


def generation_of(node: Node) -> int:
    """The number of operations on the longest path from a leaf."""
    depths: dict[Node | None, int] = {}
    for each in history(node):
        depths[each] = max((depths.get(parent, 0) for parent in each.parents), default=0) + (
            each.primitive not in (None, pick)
        )
    return depths[node]


def cut(node: Node) -> None:
    """Turn a result's node into a leaf, for the graphs that already use it too."""
    # A node without an owner stands for several results, or serves every call of a compiled function.
    if node.parents and node.owner is not None:
        node.primitive, node.params, node.result = None, {}, None
        node.parents = node.wanted = node.operands = ()
    elif node.primitive is not None and node.primitive.multiple and node.primitive.name == "compiled":
        # Its other results, such as recurrent state, would be ancestors too if the call had run eagerly.
        node.parents = [None] * len(node.parents)


class Creator:
    """The built-in operation that made a variable."""

    def __init__(self, node: Node, kind: Any) -> None:
        self._node, self._kind = node, kind

    @property
    def parents(self) -> Sequence[Node | None]:
        """The engine walks a creator as it walks a node."""
        return self._node.parents

    @property
    def inputs(self) -> list[Any]:
        """The variables that went in. One that is gone has no data, unless the graph needed that."""
        operation, inputs = operation_of(self._node), []
        pairs = list(zip(operation.parents, operation.operands, strict=True))
        for parent, saved in pairs[operation.primitive.count if isinstance(operation.primitive, PassThrough) else 0 :]:
            owner = parent.owner() if parent is not None and parent.owner is not None else None
            if owner is None:
                owner = self._kind(None, parent and parent.name)
                if not isinstance(saved, Node | ArrayType):
                    owner.data = saved.copy() if hasattr(saved, "copy") else saved
                owner._node = parent
            inputs.append(owner)
        return inputs

    @property
    def outputs(self) -> list[weakref.ref[Any] | None]:
        return [self._node.owner]

    @property
    def generation(self) -> int:
        return generation_of(self._node) - 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Creator) and operation_of(other._node) is operation_of(self._node)

    def __hash__(self) -> int:
        return hash(operation_of(self._node))

    def __repr__(self) -> str:
        return f"<{label_of(operation_of(self._node).primitive)}>"
