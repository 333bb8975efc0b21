"""The graph that `Variable`s record, and the backward walk over it."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from bibun.autodiff.usage import either, of_operands, summed_to
from bibun.ops.primitive import Primitive, Shape, Value, Wrapper
from bibun.ops.shaping import as_dtype, sum_to
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import place, window

_clock = itertools.count(-1, -1)
_ALL_USED = itertools.repeat(None)

Private = dict["Node | None", weakref.ref[np.ndarray]]
"""The gradients that a walk has copied for one node alone, and so may change."""


class Node:
    """How one differentiable value came about. It is apart from its `Variable`, whose data it does not keep alive.

    A leaf has no primitive. Nor has one result of a primitive with several: its only parent stands for them all,
    and `params["index"]` says which it is.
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
        self.name: str | None = None

    def __repr__(self) -> str:
        return f"Node({self.primitive or ('pick' if self.parents else 'leaf')})"


class Extended(tuple):
    """A primitive's `count` results, then what its `run_saving` kept for the backward pass."""

    count: int  # type: ignore[assignment]


def extended(results: Sequence[Value], saved: Sequence[Value]) -> Extended:
    both = Extended((*results, *saved))
    both.count = len(results)
    return both


def backpropagate(
    seeds: Sequence[tuple[Node, Value]],
    attach: Callable[[Node], tuple[Sequence[Value], Value]] | None = None,
    leaves_only: bool = False,
    usages: dict[Node, Any] | None = None,
) -> Iterator[tuple[Node, Value]]:
    """Yield each node that the seeds depend on, with its whole gradient.

    The rules run on the saved values. To record them in turn, `attach` gives a node's operands and result as
    `Variable`s that are joined to the graph. `usages` says which elements of the seeds are used, if not all are;
    the walk leaves those of the leaves in it.
    """
    gradients: dict[Node, Value] = {}
    waiting: list[tuple[int, Node]] = []
    usages = {} if usages is None else usages
    private: Private = {}
    pulled: Sequence[Value]
    parts: Iterable[tuple[Node | None, Value, Any]] = [(root, seed, usages.get(root)) for root, seed in seeds]
    while True:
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
        if not waiting:
            yield from gradients.items()  # Only the leaves are left.
            return

        node = heappop(waiting)[1]
        gradient = gradients.pop(node)
        primitive = node.primitive
        usage = usages.pop(node)
        if primitive is None:
            if not leaves_only:
                yield node, gradient
            parts = ()
            for whole in filter(None, node.parents):
                if whole not in gradients:
                    count = whole.result.count if type(whole.result) is Extended else len(whole.result)
                    gradients[whole], usages[whole] = [None] * count, [None] * count
                    heappush(waiting, (whole.order, whole))
                index = node.params["index"]
                if gradients[whole][index] is not None:
                    gradient, usage = gradients[whole][index] + gradient, either(usages[whole][index], usage)
                gradients[whole][index], usages[whole][index] = gradient, usage
            continue

        if not leaves_only and not primitive.multiple:
            yield node, gradient
        operands, result = (node.operands, node.result) if attach is None else attach(node)
        if isinstance(primitive, Elementwise):
            pulled = primitive.pull(gradient, node.wanted, operands, result, usage)
            passed = of_operands(node, gradient, usage) if usage or primitive.selects else _ALL_USED
        elif hasattr(primitive, "pull_used"):
            pulled, passed = primitive.pull_used(gradient, usage, node.wanted, operands, result, **node.params)
        else:
            passed = of_operands(node, gradient, usage) if usage or primitive.selects else _ALL_USED
            if primitive is window and _add_in_place(node, gradient, gradients, private):
                for whole, usage in zip(filter(None, node.parents), passed, strict=True):
                    usages[whole] = either(usages[whole], usage)
                pulled = ()
            elif primitive is place and leaves_only and type(gradient) is np.ndarray and node.parents[0]:
                pulled = _split_in_place(node, gradient, private)
            else:
                pulled = primitive.pull(gradient, node.wanted, operands, result, **node.params)
        parts = zip(node.parents, pulled, passed)  # noqa: B905 - any keyword takes this hot call off its fast path.


def _add_in_place(node: Node, gradient: Value, gradients: dict[Any, Value], private: Private) -> bool:
    """Add a slice's gradient to that of its array, if both are plain, at a cost that depends on the slice alone."""
    whole, region = node.parents[0], node.params["region"]
    if type(gradients.get(whole)) is not np.ndarray or isinstance(gradient, Wrapper) or region.overlapping():
        return False
    gradients[whole] = _writable(whole, gradients[whole], private)
    region.view(gradients[whole])[...] += gradient
    return True


def _split_in_place(node: Node, gradient: np.ndarray, private: Private) -> list[Value]:
    """The gradients of an array and of a part that was written into it, at a cost that depends on the part alone."""
    rest = _writable(node, gradient, private)
    private[node.parents[0]] = private[node]
    written = node.params["region"].view(rest)
    part = written.copy() if node.wanted[1] else None
    if not node.params["add"]:
        written[...] = 0
    return [rest, part]


def _writable(node: Node | None, gradient: np.ndarray, private: Private) -> np.ndarray:
    if node not in private or private[node]() is not gradient:
        gradient = gradient.copy()
        private[node] = weakref.ref(gradient)
    return gradient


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
