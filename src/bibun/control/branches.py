"""The two-way branch as a primitive."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from bibun.control import dependence, tapes
from bibun.control.scan import map_by_loop
from bibun.control.scan_reverse import with_gradients
from bibun.control.structured import Structured
from bibun.ops.elementwise import where
from bibun.ops.primitive import ArrayType, Params, Value, type_of
from bibun.ops.shaping import align_batch
from bibun.tape.masks import marked, read_marks, unmarked
from bibun.tape.tape import Node, Tape


class Cond(Structured):
    """Operands: a bool scalar, then what either tape takes. Only the chosen tape runs."""

    name = "cond"

    def __init__(self, *, is_padded: bool = False, is_python: bool = True) -> None:
        self.is_python = is_python
        """Eagerly it is Python's `if`. Within a branch that differs across a `vmap`, it is this primitive then too."""
        self.is_padded = is_padded
        """It is a derivative, and a branch gives zeros where Python's `if` would have left no derivative at all."""

    def _derivative(self, branches: Params, inputs: Sequence[bool]) -> "Cond":
        return _padding_cond if self.is_python and dependence.is_uneven(branches, inputs) else self

    def evaluate(self, chosen: Value, *operands: Value, when_true: Tape, when_false: Tape) -> tuple[Value, ...]:
        return tuple((when_true if chosen else when_false).replay(operands))

    def abstract_eval(self, *types: ArrayType, when_true: Tape, when_false: Tape) -> tuple[ArrayType, ...]:
        return tuple(when_true.output_types)

    def trim(self, used: Sequence[bool], **branches: Tape) -> tuple[list[int], list[int], dict[str, Tape]]:
        results = list(compress(range(len(used)), used))
        inputs = sorted(set().union(*(tapes.inputs_read(tape, results) for tape in branches.values())))
        if not all(used) or len(inputs) < len(branches["when_true"].inputs):
            branches = {name: tapes.narrowed(tape, inputs, results) for name, tape in branches.items()}
        return [0, *(at + 1 for at in inputs)], results, branches

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], params: Params) -> tuple:
        chosen, *rest = operands
        inputs = [tangent is not None for tangent in tangents[1:]]
        outputs, derivative = reached(params, inputs, differentiable=True), self._derivative(params, inputs)
        branches = {name: tapes.with_tangents(tape, inputs, outputs) for name, tape in params.items()}
        starts = tapes.paired(inputs, rest, tapes.dense(inputs, tangents[1:], rest))
        return tapes.unpaired(outputs, derivative(chosen, *starts, **branches))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (*[True] * len(wanted), False)

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        """The chosen branch runs again with its backward pass, which spares the other from padding what this saves."""
        given, guarded = [each is not None for each in gradient], any(mask)
        seeds = list(map(marked, gradient, mask)) if guarded else gradient
        branches = {}
        for name, tape in params.items():
            joint = with_gradients(
                tapes.silenced(tape), wanted[1:], given, [guarded], lambda _, *found: list(map(marked, *found))
            )
            branches[name] = tapes.section(joint, joint.inputs, joint.outputs[len(given) :])
        derivative = self._derivative(params, wanted[1:])
        found = tapes.scattered(wanted, derivative(*operands, *compress(seeds, given), **branches))
        return list(map(unmarked, found)), list(map(read_marks, found))

    def batch_where_needed(self, batched: Sequence[bool], *operands: Value, **branches: Tape) -> tuple:
        if batched[0]:
            branches = {name: _within_a_batch(tape) for name, tape in branches.items()}
        if batched[0] and not all(map(tapes.harmless, branches.values())):
            return map_by_loop(lambda *xs: _batched_cond(*xs, **branches), batched, operands)
        size = tapes.batch_size(batched, operands)
        outputs = [flag or batched[0] for flag in reached(branches, batched[1:])]
        branches = {name: tapes.with_batch(tape, batched[1:], outputs, size) for name, tape in branches.items()}
        if not batched[0]:
            return self(*operands, **branches), outputs
        with np.errstate(all="ignore"):  # Each branch also meets the examples that are not meant for it.
            pairs = zip(*(branches[name].replay(operands[1:]) for name in ("when_true", "when_false")), strict=True)
        return [where(align_batch(operands[0], len(a.shape) - 1), a, b) for a, b in pairs], outputs

    def has_paths(self, params: Params) -> bool:
        return self.is_python

    def has_branches(self, params: Params) -> bool:
        return self.is_python or super().has_branches(params)

    def pads(self, params: Params) -> bool:
        return self.is_padded or super().pads(params)

    def static_tags(self, types: Any, tags: Sequence[int], join: dependence.Join, params: Params) -> list[int]:
        return list(map(join, *(dependence.static_tags(tape, tags[1:], join) for tape in params.values())))

    def dynamic_tags(self, operands: Sequence[Value], tags: Value, params: Params) -> Value:
        types = [*map(type_of, operands[1:]), type_of(tags)]

        def tagging(tape: Tape) -> Tape:
            return tapes.retrace(lambda *xs: [dependence.dynamic_tags(tape, xs[:-1], xs[-1][1:])], types)

        return self(*operands, tags, **{name: tagging(tape) for name, tape in params.items()})[0]


cond, _padding_cond, _batched_cond = Cond(), Cond(is_padded=True), Cond(is_python=False)


def _within_a_batch(tape: Tape) -> Tape:
    def batched_node(node: Node) -> Node:
        inner = {name: _within_a_batch(value) for name, value in node.params.items() if isinstance(value, Tape)}
        primitive = _batched_cond if isinstance(node.primitive, Cond) else node.primitive
        return node._replace(primitive=primitive, params=node.params | inner)

    return Tape(tuple(map(batched_node, tape.nodes)), tape.inputs, tape.outputs)


def reached(branches: Params, inputs: Sequence[bool], *, differentiable: bool = False) -> list[bool]:
    """The outputs that depend on the flagged inputs in either branch."""
    found = (tapes.spread(tape, inputs, differentiable=differentiable)[1] for tape in branches.values())
    return list(map(any, zip(*found, strict=True)))
