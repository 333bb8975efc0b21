"""Runs the compiler's own passes that leave only primitives on real arrays, with no derivative still to be taken."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from bibun.control import tapes
from bibun.control.loop_vjp import Call, loop_vjp
from bibun.control.padding import all_nodes
from bibun.control.scan import Loop, scan
from bibun.control.scan_reverse import BackwardLoop, reversal
from bibun.control.sweeps.building import Builder, Values, build
from bibun.lowering.complex_pairs import without_complex
from bibun.lowering.decompositions import decomposed
from bibun.lowering.expand import drop_barriers
from bibun.lowering.inlining import inlined
from bibun.lowering.reversal import Reservation, with_sweeps
from bibun.ops.cotangents import Mask
from bibun.ops.factorings import Lapack
from bibun.ops.primitive import Value, type_of
from bibun.ops.sizes import NeedsSize, sizes_in
from bibun.tape.masks import marked
from bibun.tape.rewriting import Rewriter, rewrite
from bibun.tape.simplify import RULES
from bibun.tape.tape import Node, Tape, subtapes

_STACK_BYTES = 2**20
"""For the gradient of a loop with no bound on its steps. A runtime may copy the stack in each step, so it is small."""


def prepared(tape: Tape) -> Tape:
    tape = _with_stacks(inlined(tape))
    for node in all_nodes(tape):
        if _reverses_sizes(node):
            site = next((each.site for each in node.params["body"].nodes if each.site), node.site)
            raise NeedsSize(f"the gradient of the loop at {site} needs fixed shapes for what it stores")
    return _plain(without_complex(with_sweeps(tape, Reservation(_STACK_BYTES))))


def _reverses_sizes(node: Node) -> bool:
    """Whether it is a loop's gradient for which the sweeps would need a stack of unknown height."""
    if node.primitive is not loop_vjp:
        return False
    inner = [(each.params, each.type) for tape in subtapes(node) for each in all_nodes(tape)]
    return bool(sizes_in((node.params, inner)))


def _with_stacks(tape: Tape) -> Tape:
    """Reverses each such scan as a dense cell's is, by a second scan over residuals that the first one stacks."""
    if not any(map(_reverses_sizes, all_nodes(tape))):
        return tape
    return build(lambda new, inputs: new.inline(tape, inputs, _copy_with_stacks), tape.input_types)


def _copy_with_stacks(new: Builder, node: Node, values: Values) -> Any:
    if _reverses_sizes(node) and (call := Call.of(**node.params)).loop is scan:
        operands = [values[at] for at in node.operands]
        gradients = tapes.retrace(lambda *xs: _scanned_gradients(call, xs), new.types(operands))
        return new.inline(inlined(gradients), operands, _copy_with_stacks)
    params = {name: _with_stacks(x) if isinstance(x, Tape) else x for name, x in node.params.items()}
    return new.copy(node._replace(params=params), values)


def _scanned_gradients(call: Call, operands: Sequence[Value]) -> list[Value]:
    """The results of `loop_vjp`."""
    primals, ends, given = call.split(operands)
    loop, seeds = Loop.of(primals, **call.params), tapes.scattered(call.given, given)
    plan = reversal(loop.body, len(loop.carries), len(loop.arrays), call.wanted)
    stacks = loop._replace(body=plan.forward).run()[plan.carried :]

    def backward(counting: bool) -> list[Value]:
        back = BackwardLoop(plan, call.given, guarded=True, counting=counting)
        starts, count = tapes.dense(back.seeded, seeds, map(type_of, ends)), len(back.carries)
        carries, arrays = [*starts[:count], *back.totals], [*starts[count:], *loop.arrays, *stacks]
        results = Loop(back.body(), carries, arrays, loop.constants, loop.length, not loop.reverse).run()
        return back.gradients(results, arrays)

    found, uses = backward(counting=False), backward(counting=True)
    for at in range(plan.carried, len(found)):  # Those of the carries are marked already.
        found[at] = marked(found[at], Mask(partial(np.not_equal, uses[at], 0)) if plan.partial[-1][at] else None)
    return tapes.dense(call.wanted, found, map(type_of, primals))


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
