"""Lowers a whole tape, with its loops and branches, to steps."""

import math
from collections.abc import Mapping, Sequence

from bibun.lowering.blocks import Block, Materialized
from bibun.lowering.lowering import Lowering
from bibun.lowering.memory import Branch, Repeat, View, allocate
from bibun.lowering.nest_builder import NestBuilder
from bibun.lowering.sharding import choose_sharding
from bibun.ops.primitive import ArrayType
from bibun.tape.tape import Node, Tape

_TYPICAL_TRIPS = 16
_SHARED_STATE = 1 << 15
"""State of more elements than this is assumed to be updated by several threads."""


def lower_function(tape: Tape, arguments: Sequence[View], writes: Mapping[int, int], block: Block) -> list[View]:
    """Lower a tape whose `arguments` are its inputs and then its results. Returns where each output is stored."""
    results = iter(arguments[len(tape.inputs) :])
    targets = [arguments[writes[n]] if n in writes else next(results) for n in range(len(tape.outputs))]
    lower(tape, [Materialized(view, block) for view in arguments[: len(tape.inputs)]], targets, block, atomic=True)
    return targets


def lower(
    tape: Tape, inputs: Sequence[Materialized], targets: Sequence[View], block: Block, *, atomic: bool = False
) -> None:
    """Add to `block` the steps that leave the tape's outputs in `targets`."""
    lowering = Lowering(tape, inputs, targets, block, atomic=atomic)
    sharding = choose_sharding(lowering, block.threads)
    for buffer, number in lowering.overwritten.items() if atomic and block.threads > 1 else ():
        if (
            size := math.prod(lowering.materialized[number].shape)
        ) > _SHARED_STATE:  # As the previous call's update will have sharded it.
            buffer.shard_stride = size // block.threads
    for group in lowering.groups:
        node = lowering.tape.nodes[group.position]
        if group.native:
            NestBuilder(lowering, group, sharding).launch()
            continue
        operands = [lowering.memory(each) for each in node.operands]
        if node.primitive.multiple and node.primitive.name in _CONTROL:
            results = _CONTROL[node.primitive.name](node, operands, block)
            lowering.results[group.position] = [Materialized(view, block) for view in results]
        elif block.library and (result := block.library(node, operands, block)):
            lowering.materialized[group.position] = Materialized(result, block)
        else:
            lowering.call_back(group.position)
    lowering.finish()


def _scan(node: Node, operands: list[Materialized], block: Block) -> list[View]:
    carried, scanned, length = node.params["carried"], node.params["scanned"], node.params["length"]
    carries = _carries(operands[:carried], node, block)
    stacks = [_allocate(kind) for kind in node.type[carried:]]
    if length:
        body, repeat = block.nested(length), Repeat(length, [])

        def cursor(view: View) -> View:
            first, step = view._replace(shape=view.shape[1:], strides=view.strides[1:]), view.strides[0]
            if node.params["reverse"]:
                first, step = first._replace(offset=first.offset + (length - 1) * step), -step
            return repeat.cursor(first, step)

        slices = [cursor(value.view) for value in operands[carried : carried + scanned]]
        inputs = [Materialized(view, body) for view in carries + slices] + operands[carried + scanned :]
        lower(node.params["body"], inputs, carries + [cursor(view) for view in stacks], body)
        repeat.body = body.steps
        block.steps.append(repeat)
    return carries + stacks


def _while(node: Node, operands: list[Materialized], block: Block) -> list[View]:
    carried = node.params["carried"]
    carries = _carries(operands[:carried], node, block)
    flag = _allocate(node.params["test"].output_types[0])
    test, body = block.nested(_TYPICAL_TRIPS), block.nested(_TYPICAL_TRIPS)
    for name, inner, targets in (("test", test, [flag]), ("body", body, carries)):
        lower(node.params[name], [Materialized(view, inner) for view in carries] + operands[carried:], targets, inner)
    block.steps.append(Branch(flag, body.steps, test=test.steps, loops=True))
    return carries


def _cond(node: Node, operands: list[Materialized], block: Block) -> list[View]:
    results = [_allocate(kind) for kind in node.type]
    when_true, when_false = block.nested(), block.nested()
    lower(node.params["when_true"], operands[1:], results, when_true)
    lower(node.params["when_false"], operands[1:], results, when_false)
    block.steps.append(Branch(operands[0].view, when_true.steps, when_false.steps))
    return results


def _carries(starts: list[Materialized], node: Node, block: Block) -> list[View]:
    carries = [block.copied(value.view, site=node.site) for value in starts]
    for view in carries:
        view.buffer.shard_stride = None  # From the second round on, the body has written it.
    return carries


def _allocate(kind: ArrayType) -> View:
    return allocate(kind.shape, kind.dtype)


_CONTROL = {"scan": _scan, "while": _while, "cond": _cond}
