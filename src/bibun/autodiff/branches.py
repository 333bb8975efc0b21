"""The two-way branch as a primitive."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np

from bibun.autodiff import loops_tapes as tapes
from bibun.autodiff.loops_reverse import with_gradients
from bibun.autodiff.loops_scan import map_by_loop
from bibun.autodiff.presence import both, either
from bibun.autodiff.usage import marked, read_marks
from bibun.ops.elementwise import where
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.shaping import align_batch
from bibun.tape.tape import Tape, pick


class Cond(tapes.Structured):
    """Operands: a bool scalar, then what either tape takes. Only the chosen tape runs."""

    name = "cond"

    def evaluate(self, chosen: Value, *operands: Value, when_true: Tape, when_false: Tape) -> tuple[Value, ...]:
        return tuple((when_true if chosen else when_false).replay(operands))

    def infer(self, *types: ArrayType, when_true: Tape, when_false: Tape) -> tuple[ArrayType, ...]:
        return tuple(when_true.output_types)

    def trim(self, used: Sequence[bool], **branches: Tape) -> tuple[list[int], list[int], dict[str, Tape]]:
        """The positions of the operands and results that the `used` results need, and the parameters for just those."""
        results = list(compress(range(len(used)), used))
        inputs = sorted(set().union(*(tapes.inputs_read(tape, results) for tape in branches.values())))
        if not all(used) or len(inputs) < len(branches["when_true"].inputs):
            branches = {name: tapes.narrowed(tape, inputs, results) for name, tape in branches.items()}
        return [0, *(at + 1 for at in inputs)], results, branches

    def reaches(self, result: int, operand: Callable[[int], Value], when_true: Tape, when_false: Tape) -> list[Value]:
        """For each operand, whether a gradient of that result gets to it. `operand` gives one, or None if it cannot."""
        first, second = (_reaches(tape, result, lambda at: operand(at + 1)) for tape in (when_true, when_false))
        if (chosen := operand(0)) is None:
            return [False, *map(either, first, second)]
        other = np.logical_not(chosen)
        flags = [a if a is b else either(both(chosen, a), both(other, b)) for a, b in zip(first, second, strict=True)]
        return [False, *flags]

    def push_together(self, tangents: Sequence[Value], operands: Sequence[Value], **branches: Tape) -> tuple:
        chosen, *rest = operands
        inputs = [tangent is not None for tangent in tangents[1:]]
        outputs = reached(branches, inputs, differentiable=True)
        branches = {name: tapes.with_tangents(tape, inputs, outputs) for name, tape in branches.items()}
        starts = tapes.paired(inputs, rest, tapes.dense(inputs, tangents[1:], rest))
        return tapes.unpaired(outputs, self(chosen, *starts, **branches))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (*[True] * len(wanted), False)

    def pull_used(
        self, gradients: Any, usages: Any, wanted: Sequence[bool], operands: Any, result: Any, **branches: Tape
    ) -> tuple[list[Value], list[Any]]:
        """The chosen branch runs again with its backward pass, which spares the other from padding what this saves."""
        given = [gradient is not None for gradient in gradients]
        if guarded := any(usages):
            gradients = list(map(marked, gradients, usages))
        for name, tape in branches.items():
            joint = with_gradients(
                tapes.silenced(tape), wanted[1:], given, [guarded], lambda _, *pulled: list(map(marked, *pulled))
            )
            branches[name] = tapes.section(joint, joint.inputs, joint.outputs[len(given) :])
        pulled = tapes.scattered(wanted, self(*operands, *compress(gradients, given), **branches))
        return pulled, list(map(read_marks, pulled))

    def batch_where_needed(self, batched: Sequence[bool], *operands: Value, **branches: Tape) -> tuple:
        if batched[0] and not all(map(tapes.harmless, branches.values())):
            return map_by_loop(lambda *xs: self(*xs, **branches), batched, operands)
        size = tapes.batch_size(batched, operands)
        outputs = [flag or batched[0] for flag in reached(branches, batched[1:])]
        branches = {name: tapes.with_batch(tape, batched[1:], outputs, size) for name, tape in branches.items()}
        if not batched[0]:
            return self(*operands, **branches), outputs
        with np.errstate(all="ignore"):  # Each branch also meets the examples that are not meant for it.
            pairs = zip(*(branches[name].replay(operands[1:]) for name in ("when_true", "when_false")), strict=True)
        return [where(align_batch(operands[0], len(a.shape) - 1), a, b) for a, b in pairs], outputs


cond = Cond()


def _reaches(tape: Tape, result: int, given: Callable[[int], Value]) -> list[Value]:
    """For each input of a branch, whether a gradient of that result gets to it, through any branches within."""

    def value(operands: Sequence[int], position: int) -> Value:
        needed = tapes.ancestors(tape, [operands[position]])
        inputs = {index: given(at) for at, index in enumerate(tape.inputs) if index in needed}
        part = tapes.section(tape, list(inputs), [operands[position]])
        can_run = tapes.harmless(part) and all(x is not None for x in inputs.values())
        return part.replay(list(inputs.values()))[0] if can_run else None

    found: dict[int, Value] = {tape.outputs[result]: True}
    for index, node in reversed(list(enumerate(tape.nodes))):
        if index not in found or not (node.primitive.multiple or node.type.dtype.kind == "f"):
            continue
        operands = node.operands
        passes = [slope is not None for slope in getattr(node.primitive, "slopes", operands)]
        if node.primitive is pick and (whole := tape.nodes[operands[0]]).primitive is cond:
            operands = whole.operands
            passes = cond.reaches(node.params["index"], partial(value, operands), **whole.params)
        for operand, flag in zip(operands, passes, strict=True):
            found[operand] = either(found.get(operand, False), both(found[index], flag))
    return [found.get(index, False) for index in tape.inputs]


def reached(branches: dict[str, Tape], inputs: Sequence[bool], *, differentiable: bool = False) -> list[bool]:
    """The outputs that depend on the flagged inputs in either branch."""
    found = (tapes.spread(tape, inputs, differentiable=differentiable)[1] for tape in branches.values())
    return list(map(any, zip(*found, strict=True)))
