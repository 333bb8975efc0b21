"""The backward pass: the chain rule, applied to a graph's nodes from the last to the first."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any

import numpy as np

from bibun.autodiff import activity, paths
from bibun.autodiff.graph import Node
from bibun.ops import nans
from bibun.ops.cotangents import Cotangent, Mask, Sparse, union
from bibun.ops.primitive import PLAIN, Shape, Value
from bibun.ops.shaping import as_dtype, derivative_as, sum_to


def backpropagate(
    seeds: Sequence[tuple[Node, Value, Mask | None]],
    attach: Callable[[Node], tuple[Sequence[Value], Value]] | None = None,
    leaves_only: bool = False,
) -> Iterator[tuple[Node, Value, Mask | None]]:
    """Yield each node that the seeds depend on, with its whole gradient and that gradient's mask.

    The rules run on the saved values. To record them in turn, for a higher order, `attach` gives a node's operands and
    result as `Variable`s that are joined to the graph.
    """
    sums, certain, detecting = _Sums(), None, nans.detecting()
    activities: dict[Node, Value] = {}
    for root, gradient, mask in seeds:
        sums.add([root], [gradient], [mask])
    while sums.waiting:
        # All the uses of the latest node came later still, so its sum is complete.
        node = heappop(sums.waiting)[1]
        primitive, (gradient, mask) = node.primitive, sums.totals.pop(node)
        sums.spare = sums.private.pop(node, None) if sums.private else None
        if not (leaves_only or primitive.multiple):
            sums.spare = None
            yield node, gradient, mask

        operands, result = (node.operands, node.result) if attach is None else attach(node)
        parts, masks = primitive.masked_vjp(gradient, mask, node.wanted, operands, result, node.params)

        # Zero times infinity must stay zero for a constant element, and behind a branch that was not taken.
        if primitive.steep:
            parts = activity.confine(node, parts, activities)
        if primitive.has_body and certain is None and primitive.has_branches(node.params):
            certain = paths.certain_from([root for root, _, _ in seeds])
        if certain and not certain[node]:
            parts, masks = paths.only_if_used(primitive, gradient, mask, parts, masks)
        if detecting:
            nans.check_gradients(primitive, node.line, parts)
        sums.add(node.parents, parts, masks)
    for leaf, (gradient, mask) in sums.totals.items():
        yield leaf, gradient, mask


class _Sums:
    """The gradient of each node that the walk has reached and not yet passed: a part from each of its uses so far."""

    __slots__ = ("private", "spare", "totals", "waiting")

    def __init__(self) -> None:
        self.totals: dict[Node, Cotangent] = {}
        self.waiting: list[tuple[int, Node]] = []
        """A heap of those nodes, but for the leaves."""
        self.private: dict[Node, np.ndarray] = {}
        """The arrays that were copied for one node's sum, and that sparse parts may therefore change."""
        self.spare: np.ndarray | None = None
        """That of the node whose rule has just run, which is free for one of its parents."""

    def add(self, nodes: Sequence[Node | None], parts: Sequence[Value], masks: Sequence[Any]) -> None:
        totals = self.totals
        for node, part, mask in zip(nodes, parts, masks):  # noqa: B905 - a keyword takes this hot call off its fast path.
            if node is None or part is None:
                continue
            is_first = node not in totals
            if is_first and node.parents:
                heappush(self.waiting, (node.order, node))
            if type(part) not in PLAIN and isinstance(part, Sparse):  # An `isinstance` that fails is slow.
                totals[node] = part.add_to(totals.get(node), mask, partial(self._writable, node))
                continue
            if part.shape != node.shape:
                part, mask = sum_to(part, node.shape), mask and Mask(partial(_any_to, node.shape), mask)
            if part.dtype is not node.dtype:
                part = derivative_as(part, node.dtype)
            if not is_first:
                total, used = totals[node]
                part, mask = total + part, mask and union(used, mask)
            totals[node] = part, mask

    def _writable(self, node: Node, array: np.ndarray) -> np.ndarray:
        if array is not self.spare and array is not self.private.get(node):
            array = array.copy()
        self.private[node] = array
        return array


def _any_to(shape: Shape, used: Value) -> Value:
    """An element that was broadcast is used if any of its copies is."""
    return sum_to(as_dtype(used, np.dtype(np.float32)), shape) != 0
