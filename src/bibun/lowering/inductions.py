"""A loop's integers that move by the same stride in each round, and what they say about its trips and its checks."""

import operator
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bibun.control import tapes
from bibun.ops import elementwise
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.primitive import Primitive, Value
from bibun.ops.slopes import Elementwise
from bibun.tape.parts import Part, split_constant
from bibun.tape.rewriting import prune
from bibun.tape.tape import Node, Tape, constant, pick, subtapes
from bibun.tape.tracing import record

_LONGEST_STRIDE, _FARTHEST = 1 << 20, 1 << 40
"""Within these, nothing that is worked out here can overflow."""
_MOST_NODES = 200
"""In a longer body the checks cost too little for a second copy of it."""
_SUMS: dict[Primitive, Callable[..., int]] = {
    elementwise.add: operator.add,
    elementwise.subtract: operator.sub,
    elementwise.negative: operator.neg,
}
_COMPARISONS: dict[Primitive, tuple[int, int, int]] = {
    elementwise.less: (0, 1, 1),
    elementwise.less_equal: (0, 1, 0),
    elementwise.greater: (1, 0, 1),
    elementwise.greater_equal: (1, 0, 0),
}
"""The positions of the lower and the higher operand, and the least difference between them."""


def strides_of(tape: Tape, loop: Node) -> dict[int, int]:
    """For the int64 scalars of a loop's body or test whose stride is known. A loop's constant has stride 0."""
    body, carried = loop.params["body"], loop.params["carried"]
    fixed = tape.inputs[carried + loop.params.get("scanned", 0) :]
    strides = {number: 0 for number in fixed if _is_integer(tape.nodes[number])}
    for number, old, new in zip(tape.inputs[:carried], body.inputs, body.outputs, strict=False):
        start, step = split_constant(body.nodes, new) if _is_integer(body.nodes[old]) else (None, 0)
        if start == old and abs(step) < _LONGEST_STRIDE:
            strides[number] = step
    for number, node in enumerate(tape.nodes):
        if _is_integer(node) and (node.primitive is constant or isinstance(node.primitive, Elementwise)):
            stride = _stride(node, tape.nodes, [strides.get(operand) for operand in node.operands])
            if stride is not None and abs(stride) < _LONGEST_STRIDE:
                strides[number] = stride
    return strides


def _is_integer(node: Node) -> bool:
    return not node.primitive.multiple and node.type[:2] == ((), INDEX)


def _stride(node: Node, nodes: Sequence[Node], strides: list[int | None]) -> int | None:
    if None in strides or node.primitive is elementwise.power:  # It may raise.
        return None
    if not any(strides):
        return 0
    if node.primitive in _SUMS:
        return _SUMS[node.primitive](*strides)
    for operand, other in zip(node.operands, strides[::-1], strict=True):
        if node.primitive is elementwise.multiply and nodes[operand].primitive is constant and other:
            return other * int(nodes[operand].params["value"])
    return None


def most_trips(loop: Node) -> int | None:
    """If each round indexes an array at a place that no earlier one has, there are no more rounds than places."""
    body = loop.params["body"]
    nodes, strides, bounds = body.nodes, strides_of(body, loop), []
    for node in nodes:
        if node.primitive is check_index and strides.get(node.operands[0]):
            bounds.append(2 * node.params["size"])  # Or from the end.
        elif node.primitive in (dynamic_slice, dynamic_update_slice):
            shape = nodes[node.operands[0]].type.shape
            bounds += [shape[axis] for axis, shift in Part.of(node).shifts if strides.get(shift)]
    return min(bounds, default=None)


def versions(loop: Node) -> tuple[Tape, Node] | None:
    """Loop versioning: an innermost loop without the checks of its strided indices, and a guard for it.

    The guard takes what the body takes in its first round, and says whether those checks will pass in every round.
    """
    body = loop.params["body"]
    inside = list(_all_nodes(body))
    if len(inside) > _MOST_NODES or any("body" in node.params for node in inside):
        return None
    strides = strides_of(body, loop)
    checks = {
        n: node for n, node in enumerate(body.nodes) if node.primitive is check_index and node.operands[0] in strides
    }
    limit = _limit(loop) if "test" in loop.params else None
    if not checks or (limit is None and "test" in loop.params):
        return None

    def guard(*first: Value) -> list[Value]:
        last, holds = (loop.params["length"] - 1, True) if limit is None else _last_round(loop, limit, first)
        holds = holds & (last < _FARTHEST)
        indices = [check.operands[0] for check in checks.values()]
        starts = tapes.section(body, body.inputs, indices).replay(first)
        for check, index, start in zip(checks.values(), indices, starts, strict=True):
            for end in (start, start + strides[index] * np.minimum(last, _FARTHEST)):
                holds = holds & (end >= 0) & (end < check.params["size"])
        return [np.logical_and(holds, True)]

    same = {number: check.operands[0] for number, check in checks.items()}
    nodes = [
        Node(constant, (), {"value": np.zeros((), INDEX)}, node.type)
        if number in checks
        else node._replace(operands=tuple(same.get(each, each) for each in node.operands))
        for number, node in enumerate(body.nodes)
    ]
    unchecked = prune(Tape(tuple(nodes), body.inputs, tuple(same.get(each, each) for each in body.outputs)))
    return record(guard, body.input_types)[0], loop._replace(params=loop.params | {"body": unchecked})


def _all_nodes(tape: Tape) -> Iterator[Node]:
    for node in tape.nodes:
        yield node
        for inner in subtapes(node):
            yield from _all_nodes(inner)


def _limit(loop: Node) -> tuple[Tape, Node] | None:
    """A comparison of strided integers that ends a `while` in time: in its test, or in the flag that it carries."""
    test, body = loop.params["test"], loop.params["body"]
    found = [(test, number) for number in _conjuncts(test, test.outputs[0])]
    flags = [at for at, number in enumerate(test.inputs[: len(body.outputs)]) if (test, number) in found]
    found += [(body, number) for at in flags for number in _conjuncts(body, body.outputs[at])]
    for tape, number in found:
        node, strides = tape.nodes[number], strides_of(tape, loop)
        if node.primitive in _COMPARISONS and all(operand in strides for operand in node.operands):
            low, high, _ = _COMPARISONS[node.primitive]
            if strides[node.operands[low]] > strides[node.operands[high]]:
                return tape, node
    return None


def _conjuncts(tape: Tape, number: int) -> Iterator[int]:
    """Truth values that hold wherever this one does."""
    yield number
    node = tape.nodes[number]
    if node.primitive in (elementwise.bitwise_and, elementwise.logical_and):
        for operand in node.operands:
            if tape.nodes[operand].type.dtype == bool:
                yield from _conjuncts(tape, operand)
    elif node.primitive is pick and (otherwise := (branch := tape.nodes[node.operands[0]]).params.get("when_false")):
        result = otherwise.nodes[otherwise.outputs[node.params["index"]]]
        if result.primitive is constant and not result.params["value"].any():  # Python's `and`.
            yield from _conjuncts(tape, branch.operands[0])


def _last_round(loop: Node, limit: tuple[Tape, Node], first: Sequence[Value]) -> tuple[Value, Value]:
    """The number of a round after which none runs, and whether that can be trusted."""
    tape, comparison = limit
    *positions, least = _COMPARISONS[comparison.primitive]
    operands, strides = [comparison.operands[at] for at in positions], strides_of(tape, loop)
    low, high = tapes.section(tape, tape.inputs, operands).replay(first)
    last = (high - low - least) // (strides[operands[0]] - strides[operands[1]]) + (tape is loop.params["body"])
    return np.maximum(last, 0), (np.minimum(low, high) > -_FARTHEST) & (np.maximum(low, high) < _FARTHEST)
