"""Scalar promotion: a loop that touches one element of an array, as `y[i] += ...` does, carries just that element.

LLVM does this too, but not in a loop that a check can leave.
"""

from bibun.control import tapes
from bibun.lowering.inductions import strides_of
from bibun.ops import elementwise
from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType
from bibun.tape.parts import READS, WRITES, Part
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Node, Tape, argument, pick


def promoted(loop: Node, types: list[ArrayType]) -> Tape | None:
    """A tape with the loop's operands and results, which reads such an element first and writes it back last."""
    body, strides = loop.params["body"], strides_of(loop.params["body"], loop)
    for at in range(loop.params["carried"]):
        if (found := _one_element(loop, at)) and all(strides.get(shift) == 0 for _, shift in found[0].shifts):
            part, versions = found
            break
    else:
        return None
    # A carry that never moves has stride 0 too, so the shifts are computed from all operands.
    new = Rewriter(())
    new.site = loop.site
    inputs = [new.insert(Node(argument, (), {}, kind)) for kind in types]
    moved = dict(zip(body.inputs, inputs, strict=True))
    for number in sorted(tapes.ancestors(body, [shift for _, shift in part.shifts]) - set(moved)):
        node = body.nodes[number]
        moved[number] = new.insert(node._replace(operands=tuple(moved[each] for each in node.operands)))

    def clipped(axis: int, shift: int) -> int:
        """The index need not be in range if no round runs."""
        low, high = (new.constant(n - part.region.start[axis], INDEX) for n in (0, types[at].shape[axis] - 1))
        return new.add(elementwise.minimum, new.add(elementwise.maximum, moved[shift], low), high)

    outside = part._replace(shifts=tuple((axis, clipped(axis, shift)) for axis, shift in part.shifts))
    operands = [outside.read(new, number) if position == at else number for position, number in enumerate(inputs)]
    params = {
        name: _on_element(x, at, part, versions if x is body else set()) if isinstance(x, Tape) else x
        for name, x in loop.params.items()
    }
    inner = new.add(loop.primitive, *operands, **params)
    outputs = [new.insert(Node(pick, (inner,), {"index": n}, kind)) for n, kind in enumerate(new.nodes[inner].type)]
    outputs[at] = outside.write(new, inputs[at], outputs[at], add=False)
    return Tape(tuple(new.nodes), tuple(inputs), tuple(outputs))


def _one_element(loop: Node, at: int) -> tuple[Part, set[int]] | None:
    """The one element of a carry that the loop reads and writes, and the nodes that are versions of that carry."""
    body, test = loop.params["body"], loop.params.get("test")
    if body.input_types[at].size < 2 or (test and at in tapes.inputs_read(test, [0])):
        return None
    versions, parts = {body.inputs[at]}, set()
    for number, node in enumerate(body.nodes):
        if not versions.isdisjoint(node.operands):
            if node.primitive not in (*READS, *WRITES) or not versions.isdisjoint(node.operands[1:]):
                return None
            parts.add(Part.of(node))
            versions |= {number} if node.primitive in WRITES else set()
    if len(parts) != 1 or [output in versions for output in body.outputs] != [
        n == at for n in range(len(body.outputs))
    ]:
        return None
    (part,) = parts
    return None if part.region.walks else (part, versions)


def _on_element(tape: Tape, at: int, part: Part, versions: set[int]) -> Tape:
    new, moved = Rewriter(()), list[int]()
    for number, node in enumerate(tape.nodes):
        new.site, operands = node.site, tuple(moved[each] for each in node.operands)
        if number == tape.inputs[at]:
            moved.append(new.insert(node._replace(type=ArrayType(part.region.shape, node.type.dtype))))
        elif number in versions:
            moved.append(new.add(elementwise.add, *operands[:2]) if node.params["add"] else operands[1])
        elif node.operands and node.operands[0] in versions:
            moved.append(operands[0])
        else:
            moved.append(new.insert(node._replace(operands=operands)))
    return Tape(tuple(new.nodes), tuple(moved[n] for n in tape.inputs), tuple(moved[n] for n in tape.outputs))
