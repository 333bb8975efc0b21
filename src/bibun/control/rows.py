"""Finds the counters of a loop, and the parts of arrays that its steps read or write one after another."""

from collections.abc import Sequence
from typing import NamedTuple

from bibun.ops import elementwise
from bibun.ops.dynamic_slices import moved
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.primitive import Primitive, Value, Wrapper
from bibun.ops.shaping import cast
from bibun.ops.windows import Region, Walk
from bibun.tape.parts import Part
from bibun.tape.tape import Node, Tape, constant
from bibun.tape.tracing import Traced


class Progression(NamedTuple):
    """An integer at the first step, and what each step adds."""

    first: int
    step: int


def counter_step(body: Tape, at: int, carried: int) -> tuple[Primitive, int] | None:
    """If a carry is an integer that changes by the same amount at each step: the operation, and that amount's node."""
    node, own = body.nodes[body.outputs[at]], body.inputs[at]
    if node.type.shape or node.type.dtype.kind != "i" or node.primitive not in (elementwise.add, elementwise.subtract):
        return None
    is_swapped = node.primitive is elementwise.add and node.operands[1] == own
    first, step = node.operands[::-1] if is_swapped else node.operands
    is_fixed = body.nodes[step].primitive is constant or step in body.inputs[carried:]
    return (node.primitive, step) if first == own and is_fixed else None


def progressions(body: Tape, carries: Sequence[Value], length: int) -> dict[int, Progression]:
    """Of the int64 scalars that follow from literals and from counters whose starts are known."""
    found: dict[int, Progression] = {}
    for at, start in enumerate(carries):
        if (counter := counter_step(body, at, len(carries))) and (first := _known(start)) is not None:
            primitive, step = counter[0], body.nodes[counter[1]]
            if step.primitive is constant and step.type.dtype == INDEX:
                found[body.inputs[at]] = Progression(first, int(primitive.evaluate(0, step.params["value"])))
    for index, node in enumerate(body.nodes):
        follows = not node.primitive.multiple and node.type[:2] == ((), INDEX) and found.keys() >= {*node.operands}
        if follows and (progression := _derived(node, [found[operand] for operand in node.operands], length)):
            found[index] = progression
    return found


def swept(node: Node, known: dict[int, Progression], length: int, shape: tuple[int, ...]) -> Region | None:
    """All that a dynamic slice or update touches of an array of this shape, with the steps along a new first axis."""
    region, shifts = Part.of(node)
    if len(shifts) != 1 or shifts[0][1] not in known:
        return None
    axis, (first, step) = shifts[0][0], known[shifts[0][1]]
    whole = Region(moved(region, (axis,), [first]).start, (Walk(axis, step, length), *region.walks))
    try:
        whole.check(shape)
    except IndexError:  # The loop raises it, at the right step.
        return None
    return None if whole.overlapping() else whole


def _derived(node: Node, operands: list[Progression], length: int) -> Progression | None:
    if node.primitive is constant:
        return Progression(int(node.params["value"]), 0)
    if node.primitive in (elementwise.add, elementwise.subtract):
        (a, b), sign = operands, 1 if node.primitive is elementwise.add else -1
        return Progression(a.first + sign * b.first, a.step + sign * b.step)
    if node.primitive is elementwise.multiply and not all(each.step for each in operands):
        a, b = operands
        return Progression(a.first * b.first, a.first * b.step + a.step * b.first)
    if node.primitive is check_index:
        first, step = operands[0]
        return operands[0] if min(first, first + step * (length - 1)) >= 0 else None
    return operands[0] if node.primitive is cast else None


def _known(value: Value) -> int | None:
    if not isinstance(value, Wrapper):
        return int(value)
    if not isinstance(value, Traced):
        return None
    node = value.recorder.nodes[value.index]
    node = value.recorder.nodes[node.operands[0]] if node.primitive is cast else node
    return int(node.params["value"]) if node.primitive is constant else None
