"""Leaves one kind of loop to reverse: it has carries that change and distinct constants, and no slices or stacks."""

from typing import Any

from bibun.control.branches import Cond
from bibun.control.scan import scan
from bibun.control.sweeps.building import Builder, Function, Values, build, split
from bibun.control.while_loops import while_loop
from bibun.ops.primitive import ArrayType
from bibun.ops.windows import Region
from bibun.tape.parts import Part
from bibun.tape.tape import Node, Tape

LOOPS = (scan, while_loop)


def is_control(node: Node) -> bool:
    return node.primitive in LOOPS or isinstance(node.primitive, Cond)


def normalized(new: Builder, node: Node, values: Values) -> Any:
    """As `Builder.copy`, but a loop or a branch comes out in normal form, with all that it holds."""
    if not is_control(node):
        return new.copy(node, values)
    new.site = node.site
    operands = [values[operand] for operand in node.operands]
    return _loop(new, node, operands) if node.primitive in LOOPS else _branch(new, node, operands)


def _branch(new: Builder, node: Node, operands: list[int]) -> list[int]:
    distinct = list(dict.fromkeys(operands[1:]))

    def side(tape: Tape) -> Function:
        return lambda inner, xs: inner.inline(tape, [xs[distinct.index(x)] for x in operands[1:]], normalized)

    sides = {name: build(side(tape), new.types(distinct), node.site) for name, tape in node.params.items()}
    return new.call(node.primitive, [operands[0], *distinct], **sides)


def _loop(new: Builder, node: Node, operands: list[int]) -> list[int]:
    body, carried, scanned = node.params["body"], node.params["carried"], node.params.get("scanned", 0)
    length, direction = node.params.get("length"), -1 if node.params.get("reverse") else 1
    stacks = [new.full(0, kind) for kind in node.type[carried:]]
    if length == 0:
        return [*operands[:carried], *stacks]
    moving = [at for at in range(carried) if body.outputs[at] != body.inputs[at]]
    constants = list(dict.fromkeys(x for at, x in enumerate(operands) if at not in moving))
    first_row = new.integer(0 if direction > 0 else node.params["length"] - 1)

    def arguments(inner: Builder, xs: list[int]) -> list[int]:
        (position,), carries, _, fixed = split(xs, 1, len(moving), len(stacks))
        found = [
            carries[moving.index(at)] if at in moving else fixed[constants.index(x)] for at, x in enumerate(operands)
        ]
        for at in range(carried, carried + scanned):
            found[at] = _row(inner.nodes[found[at]].type, position).read(inner, found[at])
        return found

    def step(inner: Builder, xs: list[int]) -> list[int]:
        (position,), _, wholes, _ = split(xs, 1, len(moving), len(stacks))
        results = inner.inline(body, arguments(inner, xs), normalized)
        rows = zip(wholes, results[carried:], strict=True)
        filled = [_row(inner.nodes[whole].type, position).write(inner, whole, row, add=False) for whole, row in rows]
        return [inner.plus(position, direction), *(results[at] for at in moving), *filled]

    def test(inner: Builder, xs: list[int]) -> list[int]:
        return inner.inline(node.params["test"], arguments(inner, xs))

    starts = [first_row, *(operands[at] for at in moving), *stacks]
    _, carries, stacks = split(new.loop(step, length or test, starts, constants), 1, len(moving))
    return [*(carries[moving.index(at)] if at in moving else operands[at] for at in range(carried)), *stacks]


def _row(whole: ArrayType, position: int) -> Part:
    start, walks = Region.box(whole.shape)
    return Part(Region(start, walks[1:]), ((0, position),))
