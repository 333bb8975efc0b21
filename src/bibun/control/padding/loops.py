"""Rules for loops and branches. Their tapes take the lengths as further constants."""

import dataclasses
import itertools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from bibun.control import tapes
from bibun.control.branches import Cond
from bibun.control.loop_vjp import Call, loop_vjp
from bibun.control.padding.replay import Padding, pads
from bibun.control.scan import scan
from bibun.control.while_loops import while_loop
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice, scratch
from bibun.ops.gathering import INDEX
from bibun.ops.primitive import ArrayType, Value, type_of
from bibun.ops.shaping import as_dtype
from bibun.ops.sizes import Size
from bibun.ops.windows import Region
from bibun.tape.tape import Node, Tape

_serials = itertools.count(-1, -1)


@pads(Cond, while_loop)
def _with_inner_tapes(padding: Padding, node: Node, types: Any, *operands: Value) -> Value:
    inner = {name: padding.inner(each) for name, each in node.params.items() if isinstance(each, Tape)}
    return node.primitive(*operands, *padding.given, **node.params | inner)


@pads(scan)
def _scan(padding: Padding, node: Node, types: Any, *operands: Value) -> Value:
    """It takes only the actual number of steps, and carries what it stacks."""
    body, length, carried, scanned = (node.params[name] for name in ("body", "length", "carried", "scanned"))
    if type(length) is not Size:
        return _with_inner_tapes(padding, node, types, *operands)
    count = as_dtype(padding.actual(length), INDEX)
    stacks = [scratch(count, kind=padding.bound(kind), serial=next(_serials)) for kind in node.type[carried:]]
    state, replay = carried + len(stacks), padding.replayer(body)

    def step(done: Value, *values: Value) -> list[Value]:
        count, *rest = values[state:]
        at = count - 1 - done if node.params["reverse"] else done
        rows = [dynamic_slice(x, at, **_first_row(x)) for x in rest[:scanned]]
        results = replay(*values[:carried], *rows, *rest[scanned:])
        pairs = zip(values[carried:state], results[carried:], strict=True)
        filled = [dynamic_update_slice(x, y, at, add=False, **_first_row(x)) for x, y in pairs]
        return [done + 1, *results[:carried], *filled]

    starts = [np.int64(0), *operands[:carried], *stacks, count, *operands[carried:], *padding.given]
    kinds = [type_of(x)._replace(weak=False) for x in starts]
    test = tapes.retrace(lambda done, *values: [done < values[state]], kinds)
    return while_loop(*starts, test=test, body=tapes.retrace(step, kinds), carried=1 + state)[1:]


def _first_row(x: Value) -> dict[str, Any]:
    whole = Region.box(x.shape)
    return {"region": whole._replace(walks=whole.walks[1:]), "axes": (0,)}


@pads(loop_vjp)
def _reversal(padding: Padding, node: Node, types: Sequence[ArrayType], *operands: Value) -> Value:
    """The gradient of the padded loop, whose padding is marked as unused."""
    call, inner = Call.of(**node.params), dataclasses.replace(padding, is_differentiated=True)
    (primals, _, seeds), (taken, results, kinds) = call.split(operands), call.split(types)
    loop = Node(call.loop, (), call.params, tuple(results), node.site)
    seeds = [padding.masked(seed, kind.shape, 0.0) for seed, kind in zip(seeds, kinds, strict=True)]
    return call.gradients(lambda *xs: list(compress(inner.apply(loop, taken, *xs), call.given)), primals, seeds)
