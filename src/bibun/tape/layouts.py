"""The order in memory that NumPy would give a traced array, which decides whether a reshape of it is a view.

A tape has no memory, so the order is worked out from its nodes, and only when something depends on it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.layouts import corner
from bibun.ops.primitive import Params, Shape
from bibun.ops.sequences import cumsum
from bibun.ops.shaping import Reduction, cast
from bibun.ops.sizes import lengths_in, sizes_in, substituted, with_numbers
from bibun.ops.slopes import Elementwise
from bibun.ops.views import Guess
from bibun.ops.windows import concatenate
from bibun.tape.tape import Node, pick, subtapes


class Layouts:
    """For each node, an uninitialised boolean array with the strides that its value would have."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.given: dict[int, Callable[[], np.ndarray]] = {}
        """For the arguments and constants that need not be row-major, a function that gives an array in their order."""
        self.of_twins: dict[int, Callable[[], np.ndarray]] = {}
        """By the id of an array that stands for a real one. That one's memory may have gaps, and writes keep them."""
        self.models: dict[int, int] = {}
        """For a copy that is laid out like another node, that node."""
        self._known: dict[int, Any] = {}

    def of(self, index: int) -> np.ndarray:
        needed, waiting = {index}, [index]
        while waiting:
            found = {each for each in self._sources(waiting.pop()) if each not in self._known} - needed
            needed |= found
            waiting += found
        for each in sorted(needed - self._known.keys()):
            sources = [self._known[source] for source in self._sources(each)]
            memory = self._derive(each, sources)
            is_guess = memory.ndim > 1 and any(isinstance(source, Guess) for source in (memory, *sources))
            self._known[each] = memory.view(Guess if is_guess else np.ndarray)
        return self._known[index]

    def _sources(self, index: int) -> Sequence[int]:
        node = self.nodes[index]
        if index in self.models:
            return [self.models[index]]
        if node.primitive is pick:
            node = self.nodes[node.operands[0]]
        return node.operands if _follows_operands(node) or subtapes(node) else ()

    def _derive(self, index: int, sources: list[np.ndarray]) -> np.ndarray:
        node = self.nodes[index]
        primitive, shape = node.primitive, with_numbers(node.type.shape)
        if index in self.given:
            return _one_example(self.given[index](), shape)
        if index in self.models:
            return _in_order_of(sources[0], shape)
        if primitive.views:
            return primitive.evaluate(*sources, **_numbered(node.params))
        if len(shape) < 2:
            return np.empty(shape, bool)
        if primitive is pick:
            return self._result_of_body(node, sources)
        if isinstance(primitive, Elementwise):  # NumPy's ufuncs leave the choice to this iterator.
            corners = [*map(corner, sources), None]
            return _in_order_of(np.nditer(corners, ["zerosize_ok"]).operands[-1], shape)
        if not sources:
            return np.empty(shape, bool)
        return _in_order_of(primitive.evaluate(*map(corner, sources), **node.params), shape)

    def _result_of_body(self, node: Node, operands: list[np.ndarray]) -> np.ndarray:
        owner, shape = self.nodes[node.operands[0]], with_numbers(node.type.shape)
        bodies = [tape for tape in subtapes(owner) if len(tape.outputs) == len(owner.type)]
        found = []
        for tape in bodies:
            inner = Layouts(tape.nodes)
            # A branch's first operand is its condition, so the two are matched from the end.
            inner.given = {index: each.view for index, each in zip(tape.inputs[::-1], operands[::-1], strict=False)}
            output = inner.of(tape.outputs[node.params["index"]])
            found.append(_in_order_of(output if output.ndim == len(shape) else np.stack([corner(output)] * 2), shape))
        if not found:
            return np.empty(shape, bool)
        is_agreed = len({each.squeeze().strides for each in found}) == 1
        return found[0] if is_agreed else found[0].view(Guess)


def _numbered(params: Params) -> Params:
    lengths = lengths_in(sizes_in(params))
    return params if lengths is None else substituted(params, lengths.values)


def _follows_operands(node: Node) -> bool:
    primitive = node.primitive
    return primitive.views or isinstance(primitive, Elementwise | Reduction) or primitive in (cast, cumsum, concatenate)


def _in_order_of(model: np.ndarray, shape: Shape) -> np.ndarray:
    return np.empty_like(model, bool, shape=shape)


def _one_example(memory: np.ndarray, shape: Shape) -> np.ndarray:
    """A loop's body is given one row of an array at a time."""
    memory = memory[0, ...] if memory.ndim > len(shape) and len(memory) else memory
    return _in_order_of(memory, shape) if memory.ndim == len(shape) else np.empty(shape, bool)
