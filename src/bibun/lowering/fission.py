"""Loop fission: takes `exp`, `log` and the like out of a scalar loop, to compute them in vectors for many rounds.

For each block of rounds, one loop stacks their operands, and another does all the rest in its own order. So sums round
as they did, and the first check to fail is the same one.
"""

from bibun.control import tapes
from bibun.control.scan import scan
from bibun.ops import elementwise
from bibun.ops.primitive import Value
from bibun.ops.shaping import cast, spread_to
from bibun.ops.slopes import Elementwise
from bibun.tape.tape import Node, Tape, constant, is_effectful
from bibun.tape.tracing import record

_COSTLY = (
    *(elementwise.exp, elementwise.expm1, elementwise.log, elementwise.log1p, elementwise.logaddexp),
    *(elementwise.sin, elementwise.cos, elementwise.tanh, elementwise.sigmoid),
)
_SHORTEST, _BLOCK = 12, 256


def split(loop: Node) -> list[Node]:
    """Scans that do the work of this one, one after another: over blocks, and over the rounds that are left."""
    body, carried, length = loop.params["body"], loop.params["carried"], loop.params["length"]
    if loop.params["scanned"] or len(body.outputs) > carried or length < _SHORTEST:
        return [loop]
    nodes, early, middle = body.nodes, _early(body, carried), set[int]()
    for number, node in enumerate(nodes):
        is_plain = (isinstance(node.primitive, Elementwise) or node.primitive is cast) and not node.type.shape
        if is_plain and number not in early and all(each in early or each in middle for each in node.operands):
            middle.add(number)
    if not any(nodes[number].primitive in _COSTLY for number in middle):
        return [loop]

    varying = tapes.dependents(body, [True] * carried)
    # Truth values are cheaper to compute again in vectors than to stack.
    truths = {n for n in early if isinstance(nodes[n].primitive, Elementwise) and nodes[n].type.dtype == bool}
    inside = tapes.ancestors(body, middle, early - truths)
    operands = sorted(n for n in inside - middle - truths if nodes[n].primitive is not constant)
    stacked, fixed = [n for n in operands if n in varying], [n for n in operands if n not in varying]
    used = {each for number, node in enumerate(nodes) if number not in middle for each in node.operands}
    results = sorted(middle & {*used, *body.outputs})
    moving = [at for at in range(carried) if body.inputs[at] in early]
    carries, constants = body.inputs[:carried], body.inputs[carried:]
    first = tapes.section(
        body, [*(carries[at] for at in moving), *constants], [*(body.outputs[at] for at in moving), *stacked]
    )
    # A carry that has been stacked is read from there, which breaks its chain of dependences.
    last = tapes.section(body, [*carries, *stacked, *results, *constants], body.outputs, tapes.effects(body))
    blocks = -(-length // _BLOCK)
    size = length // blocks

    def block(*given: Value) -> tuple[Value, ...]:
        rest, counts = given[carried:], {"length": size, "reverse": False}
        stacks = scan(*(given[at] for at in moving), *rest, body=first, carried=len(moving), scanned=0, **counts)
        stacks = stacks[len(moving) :]
        values = tapes.section(body, [*stacked, *fixed], results).replay(
            [*stacks, *tapes.section(body, constants, fixed).replay(rest)]
        )
        rows = [*stacks, *(spread_to(value, (size,)) for value in values)]
        return scan(*given[:carried], *rows, *rest, body=last, carried=carried, scanned=len(rows), **counts)

    outer, _ = record(block, body.input_types)
    outer = Tape(tuple(node._replace(site=loop.site) for node in outer.nodes), outer.inputs, outer.outputs)
    whole = loop._replace(params=loop.params | {"body": outer, "length": blocks})
    return [whole, loop._replace(params=loop.params | {"length": length - blocks * size})]


def _early(body: Tape, carried: int) -> set[int]:
    """The cheap scalars that can be computed ahead of their round, with the constants that they are read from."""
    late = {number for number in body.inputs[:carried] if body.nodes[number].type.shape}
    while True:
        for number, node in enumerate(body.nodes):
            is_cheap = node.primitive not in _COSTLY and not node.primitive.multiple and not is_effectful(node)
            if node.operands and not (is_cheap and late.isdisjoint(node.operands) and not node.type.shape):
                late.add(number)
        tainted = {old for old, new in zip(body.inputs[:carried], body.outputs, strict=True) if new in late}
        if tainted <= late:
            return set(range(len(body.nodes))) - late
        late |= tainted
