"""Runs the compiler's own passes that leave only primitives on real arrays, with no derivative still to be taken."""

from bibun.control.loop_vjp import loop_vjp
from bibun.control.padding import all_nodes
from bibun.lowering.complex_pairs import without_complex
from bibun.lowering.decompositions import decomposed
from bibun.lowering.expand import drop_barriers
from bibun.lowering.inlining import inlined
from bibun.lowering.reversal import Reservation, with_sweeps
from bibun.ops.factorings import Lapack
from bibun.ops.sizes import NeedsSize, sizes_in
from bibun.tape.rewriting import Rewriter, rewrite
from bibun.tape.simplify import RULES
from bibun.tape.tape import Node, Tape, subtapes

_STACK_BYTES = 2**20
"""For the gradient of a loop with no bound on its steps. A runtime may copy the stack in each step, so it is small."""


def prepared(tape: Tape) -> Tape:
    tape = inlined(tape)
    for node in all_nodes(tape):
        if node.primitive is loop_vjp and _has_sizes(node):
            site = next((each.site for each in node.params["body"].nodes if each.site), node.site)
            raise NeedsSize(f"the gradient of the loop at {site} needs fixed shapes for what it stores")
    return _plain(without_complex(with_sweeps(tape, Reservation(_STACK_BYTES))))


def _has_sizes(node: Node) -> bool:
    inner = [(each.params, each.type) for tape in subtapes(node) for each in all_nodes(tape)]
    return bool(sizes_in((node.params, inner)))


def _simplify(new: Rewriter, node: Node) -> int | None:
    """Only where shapes are fixed. Each comparison of a size would be one more length that needs a trace of its own."""
    if sizes_in((node.type, node.params, [new.nodes[at].type for at in node.operands])):
        return None
    return next((found for rule in RULES if (found := rule(new, node)) is not None), None)


def _plain(tape: Tape) -> Tape:
    tape = rewrite(tape, (drop_barriers, _simplify))
    nodes = []
    for node in tape.nodes:
        params = {name: _plain(x) if isinstance(x, Tape) else x for name, x in node.params.items()}
        if isinstance(node.primitive, Lapack) and "parts" not in params:
            parts = decomposed(node, [tape.nodes[at].type for at in node.operands])
            params["parts"] = parts and _plain(parts)
        nodes.append(node._replace(params=params))
    return Tape(tuple(nodes), tape.inputs, tape.outputs)
