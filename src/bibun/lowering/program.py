"""Lowers a whole tape, with its loops and branches, to steps."""

import itertools
import math
from collections.abc import Mapping, Sequence

from bibun.lowering.blocks import Block, Materialized
from bibun.lowering.expand import plain
from bibun.lowering.fission import split
from bibun.lowering.in_place import rotation
from bibun.lowering.inductions import most_trips, versions
from bibun.lowering.lowering import Lowering
from bibun.lowering.memory import Branch, Repeat, View, allocate
from bibun.lowering.nest_builder import NestBuilder
from bibun.lowering.promotion import promoted
from bibun.lowering.sharding import choose_sharding
from bibun.ops.primitive import ArrayType
from bibun.tape.tape import Node, Tape

_TYPICAL_TRIPS = 16
_WORTH_MORE_CODE = 200
"""The rounds in a call from which a loop gets a second version, or is split."""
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
            results, continued = lowering.place_results(group.position), lowering.updates(group.position)
            _CONTROL[node.primitive.name](node, operands, results, continued, block)
        elif block.library and (views := block.library(node, operands, block)):
            lowering.set_results(group.position, views)
        else:
            lowering.call_back(group.position)
    lowering.finish()


def lower_anew(tape: Tape, inputs: Sequence[Materialized], block: Block) -> list[View]:
    """Lower a tape whose outputs go to new memory."""
    results = [allocate(shape, dtype) for shape, dtype, _ in tape.output_types]
    lower(tape, inputs, results, block)
    return results


def _loop(
    node: Node, operands: list[Materialized], results: list[View], continued: dict[int, int], block: Block
) -> None:
    carries = [results[at] for at in sorted(continued, key=continued.__getitem__)]
    # The small ones come last, so that they can start in the function that the loop may become.
    for value, view in sorted(zip(operands, carries, strict=False), key=lambda pair: -math.prod(pair[1].shape)):
        block.copy(value.view, view, node.site)
        view.buffer.shard_stride = None  # From the second round on, the body has written it.
    rounds = [[carries[slot] for slot in slots] for slots in rotation(node)]
    node = node._replace(params={name: plain(x) if isinstance(x, Tape) else x for name, x in node.params.items()})
    is_long = block.repeats * node.params.get("length", _WORTH_MORE_CODE) >= _WORTH_MORE_CODE

    def add_loop(node: Node, block: Block, *, is_usual: bool) -> None:
        is_tuned = is_long and is_usual and len(rounds) == 1
        if is_tuned and (tape := promoted(node, [ArrayType(x.shape, x.view.dtype) for x in operands])):
            lower(tape, [Materialized(view, block) for view in carries] + operands[len(carries) :], results, block)
        elif "test" in node.params:
            _while(node, operands, results, rounds, block)
        else:
            for part in split(node) if is_tuned else [node]:
                _scan(part, operands, results, rounds, block)

    if not (is_long and (found := versions(node))):
        add_loop(node, block, is_usual=True)
        return
    guard, unchecked = found
    (flag,) = lower_anew(guard, [Materialized(view, block) for view in carries] + operands[len(carries) :], block)
    fast, slow = block.nested(), block.nested()
    add_loop(unchecked, fast, is_usual=True)
    add_loop(node, slow, is_usual=False)
    block.steps.append(Branch(flag, fast.steps, slow.steps))


def _scan(
    node: Node, operands: list[Materialized], results: list[View], rounds: list[list[View]], block: Block
) -> None:
    body, carried, scanned, length = (node.params[name] for name in ("body", "carried", "scanned", "length"))
    arrays = [value.view for value in operands[carried : carried + scanned]] + results[carried:]
    whole, rest = divmod(length, len(rounds))
    for done, count, period in ((0, whole, len(rounds)), (length - rest, 1, rest)):
        if count and period:
            inner, repeat = block.nested(count), Repeat(count, [], carries=rounds[0])
            for turn in range(period):
                row, step = (length - 1 - done - turn, -period) if node.params["reverse"] else (done + turn, period)
                rows = [repeat.cursor(view.row(row), step * view.strides[0]) for view in arrays]
                inputs = [Materialized(view, inner) for view in rounds[turn] + rows[:scanned]]
                targets = rounds[(turn + 1) % len(rounds)] + rows[scanned:]
                lower(body, inputs + operands[carried + scanned :], targets, inner)
            repeat.body = inner.steps
            block.steps.append(repeat)


def _while(
    node: Node, operands: list[Materialized], results: list[View], rounds: list[list[View]], block: Block
) -> None:
    constants = operands[len(results) :]
    branches: list[Branch] = []
    for turn, carries in enumerate(rounds):
        flag = allocate(*node.params["test"].output_types[0][:2])
        test, inner, leaving = (block.nested(_TYPICAL_TRIPS) for _ in range(3))
        following = rounds[(turn + 1) % len(rounds)]
        for name, part, targets in (("test", test, [flag]), ("body", inner, following)):
            lower(node.params[name], [Materialized(view, part) for view in carries] + constants, targets, part)
        # A loop that ends in a later round puts the carries back, and its first round's test then fails too.
        leaving.copy_all(carries, results)
        branches.append(Branch(flag, inner.steps, leaving.steps, test.steps, loops=not turn))
    for earlier, later in itertools.pairwise(branches):
        earlier.when_true.append(later)
    branches[0].carries, branches[0].most_trips = results, most_trips(node)
    block.steps.append(branches[0])


def _cond(
    node: Node, operands: list[Materialized], results: list[View], continued: dict[int, int], block: Block
) -> None:
    sides = {name: block.nested() for name in ("when_true", "when_false")}
    for name, side in sides.items():
        # An operand that is overwritten must be copied into another layout where it is read, not ahead of that.
        inputs = [Materialized(value.view, side) if value.view in results else value for value in operands[1:]]
        lower(node.params[name], inputs, results, side)
    block.steps.append(Branch(operands[0].view, sides["when_true"].steps, sides["when_false"].steps))


_CONTROL = {"scan": _loop, "while": _loop, "cond": _cond}
