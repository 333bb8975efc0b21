"""The graph that `Variable`s record: a node for each operation, which points to the nodes of its operands."""

import itertools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from bibun.ops.cotangents import Cotangent, Sparse, union
from bibun.ops.modes import Setting, mode
from bibun.ops.primitive import Params, Primitive, Shape, Value, Wrapper, placeholder

_clock = itertools.count(-1, -1)
_copying: ContextVar[bool] = mode("copying", True)

# Until glibc has freed one large block, it hands a graph's memory back to the system after each step, and the page
# faults of the next then take longer than its arithmetic. This block is never touched.
np.empty(16 << 20, np.uint8)


class Node:
    """How one differentiable value came about. It is apart from its `Variable`, whose data it does not keep alive.

    A leaf has no primitive and no parents. An operation with several results has one node, and each result a `pick`.
    """

    __slots__ = (
        *("primitive", "params", "parents", "wanted", "operands", "result"),
        *("shape", "dtype", "order", "owner", "name", "line", "bypasses"),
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
        self.primitive: Any = primitive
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
        self.line: str | None = None
        """The user's line that made it, if `detect_nan` was on."""
        self.bypasses: Sequence[weakref.ref[Any]] = ()
        """Other results of its operation, from which it may have been computed in there. No rule gives their part."""

    def __repr__(self) -> str:
        return f"Node({self.primitive or 'leaf'})"


class _Entry(Sparse):
    """The cotangent of one among `count` results."""

    __slots__ = ("count", "gradient", "index")

    def __init__(self, gradient: Value, index: int, count: int) -> None:
        self.gradient, self.index, self.count = gradient, index, count

    def add_to(self, total: Cotangent | None, mask: Any, writable: Any) -> Cotangent:
        gradients, masks = total or ([None] * self.count, [None] * self.count)
        gradient, index = self.gradient, self.index
        if gradients[index] is not None:  # `create_graph` gives a result a second pick.
            gradient, mask = gradients[index] + gradient, union(masks[index], mask)
        gradients[index], masks[index] = gradient, mask
        return gradients, masks


class _Pick(Primitive):
    """Result number `index` of its operand, which is the node of an operation with several."""

    name = "pick"

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        return [_Entry(gradient, params["index"], len(operands[0].result))], [mask]


pick = _Pick()


def picked(whole: Node, index: int) -> Node:
    """A node for one of the results of `whole`."""
    return Node(pick, {"index": index}, [whole], [whole], None, (True,))


@contextmanager
def keep_references() -> Iterator[None]:
    """Let the graph keep references to the arrays that it needs, rather than copies.

    This saves time and memory. In return, do not change those arrays before `backward`.
    """
    with Setting(_copying, False):
        yield


def saved(value: Value, exposed: bool) -> Value:
    """What a graph keeps of a value that a rule will read: a copy, if it is `exposed` to users' writes."""
    if type(value) is not np.ndarray:
        return value.snapshot() if exposed and isinstance(value, Wrapper) else value
    # A small view would keep its whole array alive.
    if (exposed or (type(base := value.base) is np.ndarray and base.size > 4 * value.size)) and _copying.get():
        return value.copy("K")
    return value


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


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """The roots, and all that they depend on."""
    found = list(dict.fromkeys(roots))
    seen = set(found)
    for node in found:
        for parent in node.parents:
            if parent is not None and parent not in seen:
                seen.add(parent)
                found.append(parent)
    return found


def leaves(roots: Iterable[Node]) -> list[Node]:
    return [node for node in ancestors(roots) if not node.parents]
