"""A bound on the trips of a `while`, by which code for a short one need not look for Ctrl-C."""

from bibun.ops import elementwise
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.shaping import cast
from bibun.tape.parts import Part
from bibun.tape.tape import Node, Tape, constant, pick

_SUMS = (elementwise.add, elementwise.subtract)
_ONE_TO_ONE = (*_SUMS, elementwise.negative, cast, check_index)


def most_trips(body: Tape, carried: int) -> int | None:
    """If each round indexes an array at a place that no earlier one has, there are no more rounds than places."""
    nodes, moving = body.nodes, set()
    for counter, output in zip(body.inputs[:carried], body.outputs, strict=False):
        node = nodes[output]
        if node.primitive in _SUMS and node.operands[0] == counter and node.type[:2] == ((), INDEX):
            if _is_step(nodes[node.operands[1]]):
                moving.add(counter)
    varying, bounds = set(body.inputs[:carried]), []
    for number, node in enumerate(nodes):
        changing = [operand for operand in node.operands if operand in varying]
        if changing or node.primitive is pick:
            varying.add(number)
        is_scaled = node.primitive is elementwise.multiply and any(_is_step(nodes[each]) for each in node.operands)
        if (is_scaled or node.primitive in _ONE_TO_ONE) and node.type.dtype == INDEX and len(changing) == 1 and changing[0] in moving:
            moving.add(number)
        elif node.primitive in (dynamic_slice, dynamic_update_slice):
            shape = nodes[node.operands[0]].type.shape
            bounds += [2 * shape[axis] for axis, shift in Part.of(node).shifts if shift in moving]  # Or from the end.
    return min(bounds, default=None)


def _is_step(node: Node) -> bool:
    return node.primitive is constant and node.type[:2] == ((), INDEX) and 0 < abs(int(node.params["value"])) < 2**31
