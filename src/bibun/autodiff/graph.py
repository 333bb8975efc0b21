"""The graph that `Variable`s record, and the backward walk over it."""

import heapq
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import Primitive, Shape, Value
from bibun.ops.shaping import as_dtype, sum_to
from bibun.ops.slopes import Elementwise

_clock = itertools.count(-1, -1)


class Node:
    """How one differentiable value came about. It is apart from its `Variable`, whose data it does not keep alive.

    A leaf has no primitive. Nor has one result of a primitive with several: its only parent stands for them all,
    and `params["index"]` says which it is.
    """

    __slots__ = ("dtype", "name", "operands", "order", "owner", "params", "parents", "primitive", "result", "shape")
    shape: Shape
    dtype: np.dtype

    def __init__(
        self,
        primitive: Primitive | None,
        params: dict[str, Any],
        parents: "Sequence[Node | None]",
        operands: Sequence[Value] = (),
        result: Value = None,
    ) -> None:
        self.primitive = primitive
        self.params = params
        self.parents = parents
        """A node for each operand that needs a gradient, and None for each constant."""
        self.operands = operands
        """The values that the primitive's rule reads. The others are anything with their shape and dtype."""
        self.result = result
        self.order = next(_clock)
        """Later nodes have lower numbers, so a heap gives each node after all that use it."""
        self.owner: weakref.ref[Any] | None = None
        self.name: str | None = None

    def __repr__(self) -> str:
        return f"Node({self.primitive or ('pick' if self.parents else 'leaf')})"


def backpropagate(
    seeds: Iterable[tuple[Node, Value]], attach: Callable[[Node], tuple[Sequence[Value], Value]] | None = None
) -> Iterator[tuple[Node, Value]]:
    """Yield each node that the seeds depend on, with its whole gradient.

    The rules run on the saved values. To record them in turn, `attach` gives a node's operands and result as
    `Variable`s that are joined to the graph.
    """
    gradients: dict[Node, Value] = {}
    waiting: list[tuple[int, Node]] = []
    selected: set[Node] = set()  # Their gradients came through a selection, where zero may mean "unused".

    def send(node: Node, gradient: Value) -> None:
        if gradient.shape != node.shape:
            gradient = sum_to(gradient, node.shape)
        if gradient.dtype != node.dtype:
            gradient = as_dtype(gradient, node.dtype)
        if node in gradients:
            gradients[node] = gradients[node] + gradient
        else:
            gradients[node] = gradient
            heapq.heappush(waiting, (node.order, node))

    for node, gradient in seeds:
        send(node, gradient)
    while waiting:
        node = heapq.heappop(waiting)[1]
        gradient, primitive, parents = gradients.pop(node), node.primitive, node.parents
        behind_selection = node in selected
        if primitive is None:
            yield node, gradient
            for whole in filter(None, parents):
                if whole not in gradients:
                    gradients[whole] = [None] * len(whole.result)
                    heapq.heappush(waiting, (whole.order, whole))
                earlier = gradients[whole][node.params["index"]]
                gradients[whole][node.params["index"]] = gradient if earlier is None else earlier + gradient
                if behind_selection:
                    selected.add(whole)
            continue
        if not primitive.multiple:
            yield node, gradient
        operands, result = (node.operands, node.result) if attach is None else attach(node)
        wanted = [parent is not None for parent in parents]
        if behind_selection and isinstance(primitive, Elementwise):
            pulled: Sequence[Value] = primitive.pull(gradient, wanted, operands, result, guarded=True)
        else:
            pulled = primitive.pull(gradient, wanted, operands, result, **node.params)
        for parent, part in zip(parents, pulled, strict=True):
            if parent is not None and part is not None:
                send(parent, part)
                if behind_selection or primitive.selects:
                    selected.add(parent)
