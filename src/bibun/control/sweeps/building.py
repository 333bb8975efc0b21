"""Builds tapes with loops and branches in them. A value is the index of its node."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bibun.control.scan import scan
from bibun.control.while_loops import while_loop
from bibun.ops import elementwise
from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType, Primitive
from bibun.tape.rewriting import Rewriter, prune
from bibun.tape.simplify import RULES
from bibun.tape.tape import Node, Site, Tape, argument, pick

Values = dict[int, Any]
"""By a node of an old tape, the new node that holds its value, or a list of them if it has several results."""
Function = Callable[["Builder", list[int]], Sequence[int]]
"""Adds nodes to a tape, given its arguments, and gives its outputs."""


class Builder(Rewriter):
    def types(self, indices: Iterable[int]) -> list[ArrayType]:
        return [self.nodes[index].type for index in indices]

    def integer(self, value: int) -> int:
        return self.constant(value, INDEX)

    def plus(self, index: int, number: int) -> int:
        return self.add(elementwise.add, index, self.integer(number)) if number else index

    def call(self, primitive: Primitive, operands: Iterable[int], **params: Any) -> list[int]:
        """The results of a primitive that has several."""
        return self._picks(self.add(primitive, *operands, **params))

    def copy(self, node: Node, values: Values) -> Any:
        """A node of another tape, whose operands have `values` here."""
        self.site = node.site
        if node.primitive is pick:
            return values[node.operands[0]][node.params["index"]]
        index = self.insert(node.renumbered(values))
        return self._picks(index) if node.primitive.multiple else index

    def inline(
        self, tape: Tape, arguments: Sequence[int], copy: Callable[["Builder", Node, Values], Any] = copy
    ) -> list[int]:
        values: Values = dict(zip(tape.inputs, arguments, strict=True))
        for index, node in enumerate(tape.nodes):
            if index not in values:
                values[index] = copy(self, node, values)
        return [values[index] for index in tape.outputs]

    def loop(
        self, step: Function, until: int | Function, carries: Sequence[int], constants: Sequence[int]
    ) -> list[int]:
        """The last carries, after a number of steps or once a test fails. Functions take carries, then constants."""
        operands, site = [*carries, *constants], self.site
        body = build(step, self.types(operands), site)
        if isinstance(until, int):
            return self.call(scan, operands, body=body, length=until, carried=len(carries), scanned=0, reverse=False)
        test = build(until, self.types(operands), site)
        return self.call(while_loop, operands, test=test, body=body, carried=len(carries))

    def _picks(self, whole: int) -> list[int]:
        kinds = enumerate(self.nodes[whole].type)
        return [self.insert(Node(pick, (whole,), {"index": at}, kind, self.site)) for at, kind in kinds]


def build(function: Function, types: Iterable[ArrayType], site: Site | None = None) -> Tape:
    new = Builder(RULES)
    new.site = site
    inputs = [new.insert(Node(argument, (), {}, kind._replace(weak=False), site)) for kind in types]
    outputs = tuple(function(new, list(inputs)))
    return prune(Tape(tuple(new.nodes), tuple(inputs), outputs))


def split(items: Sequence[Any], *lengths: int) -> list[list[Any]]:
    """Runs of these lengths, and then the rest."""
    runs, start = [], 0
    for length in lengths:
        runs.append(list(items[start : start + length]))
        start += length
    return [*runs, list(items[start:])]
