"""The backward pass: the chain rule, applied to a graph's nodes from the last to the first."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from bibun.autodiff import multiple, presence, slices
from bibun.autodiff.graph import Node
from bibun.autodiff.usage import either, of_operands, summed_to
from bibun.ops.primitive import Value
from bibun.ops.shaping import as_dtype, sum_to
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import place, window

_ALL_USED = itertools.repeat(None)


def backpropagate(
    seeds: Sequence[tuple[Node, Value]],
    attach: Callable[[Node], tuple[Sequence[Value], Value]] | None = None,
    leaves_only: bool = False,
    usages: dict[Node, Any] | None = None,
) -> Iterator[tuple[Node, Value]]:
    """Yield each node that the seeds depend on, with its whole gradient.

    The rules run on the saved values. To record them in turn, for a higher order, `attach` gives a node's operands and
    result as `Variable`s that are joined to the graph.

    Beside each gradient goes its usage, which a first reading can pass over. `usages` has those of the seeds, if not
    all their elements are used; the walk leaves those of the leaves in it.
    """
    gradients: dict[Node, Value] = {}
    waiting: list[tuple[int, Node]] = []
    usages = {} if usages is None else usages
    private: slices.Private = {}
    parts: Iterable[tuple[Node | None, Value, Any]] = [(root, seed, usages.get(root)) for root, seed in seeds]
    for_parents: Callable[..., Iterable[Any]] = zip
    while True:
        # 1. A value's gradient is the sum of a part from each of its uses, in the value's own shape and dtype.
        for parent, part, usage in parts:
            if parent is None or part is None:
                continue
            if part.shape != parent.shape:
                part, usage = sum_to(part, parent.shape), summed_to(usage, parent.shape)
            if part.dtype is not parent.dtype:
                part = as_dtype(part, parent.dtype)
            if parent in gradients:
                gradients[parent], usages[parent] = gradients[parent] + part, either(usages[parent], usage)
            else:
                gradients[parent], usages[parent] = part, usage
                if parent.parents:
                    heappush(waiting, (parent.order, parent))

        # 2. Take the latest node that is waiting. All its uses came later still, so its sum is complete.
        if not waiting:
            yield from gradients.items()  # Only the leaves are left.
            return
        node = heappop(waiting)[1]
        gradient, usage, primitive = gradients.pop(node), usages.pop(node), node.primitive
        if not leaves_only and not (primitive and primitive.multiple):
            yield node, gradient
        if primitive is None:  # One of several results waits for the others.
            multiple.hand_on(node, gradient, usage, gradients, usages, waiting)
            parts = ()
            continue

        # 3. Its primitive's rule, `vjp`, turns that gradient into a part for each operand.
        operands, result = (node.operands, node.result) if attach is None else attach(node)
        passed = None
        if isinstance(primitive, Elementwise):
            pulled: Sequence[Value] = primitive.vjp(gradient, node.wanted, operands, result, usage)
        elif hasattr(primitive, "pull_used"):  # It has a body, and finds its operands' usages as it goes.
            pulled, passed = primitive.pull_used(gradient, usage, node.wanted, operands, result, **node.params)
            if node.params and for_parents is zip and presence.has_branches(node):
                for_parents = presence.where_present([root for root, _ in seeds])
        elif primitive is window:
            pulled, passed = slices.pull_read(node, gradient, usage, gradients, usages, private)
        elif primitive is place and leaves_only and type(gradient) is np.ndarray:
            pulled = slices.pull_write(node, gradient, private)
        else:
            pulled = primitive.vjp(gradient, node.wanted, operands, result, **node.params)
        if passed is None:
            passed = of_operands(node, gradient, usage) if usage or primitive.selects else _ALL_USED
        parts = for_parents(node.parents, pulled, passed)
