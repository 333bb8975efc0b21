"""Replaces each `loop_vjp` by its two sweeps. The forward one takes the place of the loop itself where it can."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from bibun.control.loop_vjp import Call, loop_vjp
from bibun.control.sweeps.building import Builder, Values, build
from bibun.control.sweeps.checkpoints import limits_of, plan_outermost
from bibun.control.sweeps.nested import flip_zeros
from bibun.control.sweeps.normal_form import is_control, normalized
from bibun.control.sweeps.plans import Sweeps
from bibun.control.sweeps.stack import Stack, bytes_of
from bibun.lowering.slices import uninitialized
from bibun.ops.primitive import ArrayType
from bibun.ops.windows import Region, place
from bibun.tape.simplify import simplify
from bibun.tape.tape import Node, Tape, pick, subtapes


@dataclass
class Reservation:
    """The bytes that are set aside for stacks whose height no count of steps bounds."""

    most: int
    """For one array."""
    total: int = 0


def with_sweeps(tape: Tape, room: Reservation) -> Tape:
    if not _has_reversal(tape):
        return tape
    tape = simplify(tape)
    recorders = {_recorder(tape, node): index for index, node in enumerate(tape.nodes) if node.primitive is loop_vjp}

    def expand(new: Builder, arguments: list[int]) -> list[int]:
        values: Values = dict(zip(tape.inputs, arguments, strict=True))
        begun: dict[int, _Reversal] = {}
        for index, node in enumerate(tape.nodes):
            new.site = node.site
            if index in recorders:
                reversal = begun[recorders[index]] = _Reversal(new, tape.nodes[recorders[index]], node, values, room)
                values[index] = reversal.results
            elif node.primitive is loop_vjp:
                reversal = begun.get(index) or _Reversal(new, node, _own_loop(tape, node), values, room)
                values[index] = reversal.gradients([values[seed] for seed in reversal.call.split(node.operands)[2]])
            elif index not in values:
                values[index] = new.copy(node, values)
        return [values[index] for index in tape.outputs]

    expanded = build(expand, tape.input_types)
    nodes = [_with_inner_sweeps(node, room) for node in expanded.nodes]
    return Tape(tuple(nodes), expanded.inputs, expanded.outputs)


class _Reversal:
    """A `loop_vjp` between its two sweeps."""

    def __init__(self, new: Builder, node: Node, loop: Node, values: Values, room: Reservation) -> None:
        self.call = call = Call.of(**node.params)
        self._operands = [values[operand] for operand in loop.operands]
        alone = loop._replace(operands=tuple(range(len(loop.operands))))
        tape = build(lambda inner, xs: normalized(inner, alone, dict(enumerate(xs))), new.types(self._operands))
        seeded, reached = (list(compress(range(len(flags)), flags)) for flags in (call.given, call.wanted))
        self._sweeps = Sweeps(tape, seeded, [], reached, dict.fromkeys(range(len(tape.inputs)), 0), plan_outermost)
        limits = limits_of(self._sweeps, room.most)
        room.total += bytes_of(limits)
        arrays = {dtype: _stack_array(new, size, dtype) for dtype, size in (self._sweeps.sizes + limits).items()}
        self._stack = Stack(new, arrays, dict.fromkeys(arrays, new.integer(0)), limits)
        self.results = self._sweeps.forward(self._stack, self._operands)

    def gradients(self, seeds: Sequence[int]) -> list[int]:
        new = self._stack.new
        return flip_zeros(
            new, self._sweeps.backward(self._stack, dict(enumerate(self._operands)), flip_zeros(new, seeds))
        )


def _stack_array(new: Builder, size: int, dtype: np.dtype) -> int:
    """One element is written, so that its memory is taken before the loops that share it, and not in each step."""
    array = new.insert(Node(uninitialized, (), {"serial": object()}, ArrayType((size + 1,), dtype), new.site))
    return new.add(place, array, new.constant(0, dtype), region=Region((0,), ()), add=False)


def _own_loop(tape: Tape, node: Node) -> Node:
    call = Call.of(**node.params)
    operands, results, _ = call.split(node.operands)
    return Node(call.loop, tuple(operands), call.params, tuple(tape.nodes[x].type for x in results), node.site)


def _recorder(tape: Tape, node: Node) -> int | None:
    """The loop that a `loop_vjp` reverses, if that is on the tape as it was."""
    call = Call.of(**node.params)
    operands, results, _ = call.split(node.operands)
    picks = [tape.nodes[index] for index in results]
    if any(each.primitive is not pick or each.params["index"] != at for at, each in enumerate(picks)):
        return None
    (index, *others), loop = {each.operands[0] for each in picks}, tape.nodes[picks[0].operands[0]]
    return index if not others and loop.primitive is call.loop and list(loop.operands) == operands else None


def _has_reversal(tape: Tape) -> bool:
    return any(
        node.primitive is loop_vjp or (is_control(node) and any(map(_has_reversal, subtapes(node))))
        for node in tape.nodes
    )


def _with_inner_sweeps(node: Node, room: Reservation) -> Node:
    if not is_control(node):
        return node
    inner = {name: with_sweeps(value, room) for name, value in node.params.items() if isinstance(value, Tape)}
    return node._replace(params=node.params | inner)
