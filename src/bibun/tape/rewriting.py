"""The one mechanism under passes that rebuild a tape node by node."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import ArrayType, Primitive, type_of
from bibun.ops.shaping import broadcast
from bibun.tape.tape import Node, Site, Tape, argument, constant, is_effectful, pick

Rule = Callable[["Rewriter", Node], int | None]
"""Given a node whose operands are on the new tape, returns a node there with the same value, or None to keep it."""


class Rewriter:
    """A new tape being built. Equal nodes become one, and the rules see every node, also those that rules add."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self.nodes: list[Node] = []
        self.site: Site | None = None
        self._known: dict[Any, int] = {}

    def add(self, primitive: Primitive, *operands: int, **params: Any) -> int:
        kind = primitive.abstract_eval(*(self.nodes[index].type for index in operands), **params)
        return self.insert(Node(primitive, operands, params, kind, self.site))

    def constant(self, value: Any, dtype: np.dtype | None = None) -> int:
        array = np.asarray(value, dtype)
        return self.insert(Node(constant, (), {"value": array}, type_of(array), self.site))

    def full(self, value: Any, kind: ArrayType) -> int:
        return self.add(broadcast, self.constant(value, kind.dtype), shape=kind.shape)

    def uniform(self, index: int) -> Any:
        """The number that fills a node's whole array, if that is known; otherwise None."""
        node = self.nodes[index]
        if node.primitive is broadcast:
            node = self.nodes[node.operands[0]]
        return node.params["value"].item() if node.primitive is constant and node.type.size == 1 else None

    def insert(self, node: Node) -> int:
        key = _identity(node)
        if (index := self._known.get(key)) is not None:
            return index
        for rule in self.rules:
            if (index := rule(self, node)) is not None:
                break
        else:
            index = len(self.nodes)
            self.nodes.append(node)
        if key is not None:
            self._known[key] = index
        return index


def rewrite(tape: Tape, rules: Sequence[Rule]) -> Tape:
    """Apply rules to each node. Inputs and outputs keep their positions."""
    new = Rewriter(rules)
    moved: list[int] = []
    for node in tape.nodes:
        new.site = node.site
        moved.append(new.insert(node.renumbered(moved)))
    return prune(Tape(tuple(new.nodes), tuple(moved[i] for i in tape.inputs), tuple(moved[i] for i in tape.outputs)))


def prune(tape: Tape) -> Tape:
    """Drop the nodes that no output and no effect depends on."""
    nodes, live = list(tape.nodes), {*tape.inputs, *tape.outputs}
    picks: dict[int, list[int]] = defaultdict(list)
    for index in reversed(range(len(nodes))):
        node = nodes[index]
        if index in live or is_effectful(node):
            if node.primitive is pick:
                picks[node.operands[0]].append(index)
            elif node.primitive.has_body:
                _trim(nodes, index, picks[index])
            live.add(index)
            live.update(nodes[index].operands)
    moved = {index: position for position, index in enumerate(sorted(live))}
    return Tape(
        tuple([nodes[index].renumbered(moved) for index in moved]),
        tuple(moved[index] for index in tape.inputs),
        tuple(moved[index] for index in tape.outputs),
    )


def _trim(nodes: list[Node], index: int, picks: list[int]) -> None:
    """Have a loop or branch drop the results that are not picked, and the operands that only they need."""
    node: Any = nodes[index]
    picked = {nodes[each].params["index"] for each in picks}
    operands, results, params = node.primitive.trim([at in picked for at in range(len(node.type))], **node.params)
    nodes[index] = node._replace(
        operands=tuple(node.operands[at] for at in operands), params=params, type=tuple(node.type[at] for at in results)
    )
    for each in picks:
        nodes[each] = nodes[each]._replace(params={"index": results.index(nodes[each].params["index"])})


def _identity(node: Node) -> Any:
    """What two nodes share if one can stand for the other, or None if none can."""
    if node.primitive is constant:
        return node.type, node.params["value"].tobytes()
    if node.primitive is argument or (is_effectful(node) and not node.primitive.only_raises):
        return None
    return node.primitive, node.operands, tuple(node.params.items())
