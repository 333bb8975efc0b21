"""Goes through a tape, and applies each primitive's rule for padded arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.control import tapes
from bibun.ops.counting import iota, size_value
from bibun.ops.dynamic_slices import scratch
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType, Shape, Value
from bibun.ops.sequences import cumsum
from bibun.ops.shaping import as_dtype, broadcast, cast, transpose
from bibun.ops.sizes import Lengths, Size, sizes_in, substituted
from bibun.ops.slopes import Elementwise
from bibun.tape.tape import Node, Tape, argument, constant, pick, subtapes
from bibun.tape.tracing import locating, record

LENGTH = ArrayType((), INDEX)

Rule = Callable[..., Value]
"""`rule(padding, node, types, *operands)` gives a node's padded value. `types` are the operands', with their sizes."""
_RULES: dict[Any, Rule] = {}
"""By the primitive or one of its classes."""


def pads(*primitives: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, rule))
        return rule

    return register


def specialized(tape: Tape, unknowns: Sequence[int]) -> Tape:
    def fixed(node: Node) -> Node:
        params, kind = substituted(node.params, unknowns), substituted(node.type, unknowns)
        if node.primitive in (size_value, iota):
            return Node(constant, (), {"value": np.asarray(node.primitive.evaluate(**params))}, kind, node.site)
        inner = {name: specialized(each, unknowns) for name, each in params.items() if isinstance(each, Tape)}
        return node._replace(params=params | inner, type=kind)

    return Tape(tuple(map(fixed, tape.nodes)), tape.inputs, tape.outputs)


def padded(tape: Tape, lengths: Lengths, bounds: Sequence[int]) -> Tape:
    """It raises `NeedsSize` for a primitive that has no rule."""
    outermost = Padding(lengths, lengths.unknowns(bounds), bounds)
    return record(outermost.replayer(tape), outermost.input_types(tape))[0]


def all_nodes(tape: Tape) -> Iterator[Node]:
    for node in tape.nodes:
        yield node
        for inner in subtapes(node):
            yield from all_nodes(inner)


@dataclasses.dataclass
class Padding:
    lengths: Lengths
    bounds: Sequence[int]
    """Those of all the unknowns."""
    given: Sequence[Value]
    """The lengths, as arrays of the running trace."""
    is_differentiated: bool = False
    """The padded code has yet to be reversed, which will sum along axes that it only carries along."""

    @functools.cached_property
    def _unknowns(self) -> list[Value]:
        return self.lengths.unknowns(self.given)

    def bound(self, value: Any) -> Any:
        """A size, a shape, a type or parameters, as they are once padded."""
        return substituted(value, self.bounds)

    def actual(self, size: Any) -> Value:
        return size.at(self._unknowns) if type(size) is Size else size

    def inside(self, shape: Shape, axes: Sequence[int] | None = None) -> Value:
        """Where an array that is padded from `shape` has no padding along these axes or all. None if everywhere."""
        found = None
        for axis in range(len(shape)) if axes is None else axes:
            if type(shape[axis]) is Size:
                positions = np.arange(self.bound(shape[axis]), dtype=INDEX).reshape(-1, *[1] * (len(shape) - 1 - axis))
                flags = positions < self.actual(shape[axis])
                found = flags if found is None else found & flags
        return found

    def masked(self, x: Value, shape: Shape, fill: Value, axes: Sequence[int] | None = None) -> Value:
        return x if (inside := self.inside(shape, axes)) is None else where(inside, x, as_dtype(fill, x.dtype))

    def input_types(self, tape: Tape) -> list[ArrayType]:
        return [*map(self.bound, tape.input_types), *[LENGTH] * len(self.given)]

    def replayer(self, tape: Tape) -> Callable[..., list[Value]]:
        """A function of the tape's padded inputs, and then the lengths."""
        count = len(tape.inputs)
        return lambda *xs: dataclasses.replace(self, given=xs[count:])._replay(tape, xs[:count])

    def inner(self, tape: Tape) -> Tape:
        return tapes.retrace(self.replayer(tape), self.input_types(tape))

    def apply(self, node: Node, types: Sequence[ArrayType], *operands: Value) -> Value:
        inner = [(each.params, each.type) for tape in subtapes(node) for each in all_nodes(tape)]
        if not sizes_in((node.params, node.type, types, inner)):
            return node.primitive(*operands, **node.params)
        rule = next((_RULES[key] for key in (node.primitive, *type(node.primitive).__mro__) if key in _RULES), None)
        if rule is None:
            self.lengths.fail(f"{node.primitive} cannot work on padded arrays")
        return rule(self, node, types, *operands)

    def _replay(self, tape: Tape, arguments: Sequence[Value]) -> list[Value]:
        values: dict[int, Value] = dict(zip(tape.inputs, arguments, strict=True))
        with locating(lambda: node.site):
            for index, node in enumerate(tape.nodes):
                operands = [values[operand] for operand in node.operands]
                if node.primitive is constant:
                    values[index] = node.params["value"]
                elif node.primitive is pick:
                    values[index] = operands[0][node.params["index"]]
                elif node.primitive is not argument:
                    values[index] = self.apply(node, [tape.nodes[at].type for at in node.operands], *operands)
        return [values[index] for index in tape.outputs]


@pads(Elementwise, cast, transpose, broadcast, cumsum, scratch, iota)
def unchanged(padding: Padding, node: Node, types: Any, *operands: Value) -> Value:
    return node.primitive(*operands, **padding.bound(node.params))


@pads(size_value)
def _size(padding: Padding, node: Node, types: Any) -> Value:
    return padding.actual(node.params["size"])
