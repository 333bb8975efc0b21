"""Puts an operation that stands for a whole tape back as that tape, once no transform is left to meet it."""

from collections.abc import Sequence
from typing import Any

from bibun.control.sweeps.building import Builder, Values, build
from bibun.ops.primitive import ArrayType
from bibun.ops.recording import Recorded
from bibun.tape.tape import Node, Tape, subtapes


class Inlined(Recorded):
    multiple = True

    def tape(self, types: Sequence[ArrayType], **params: Any) -> Tape:
        """What it computes, for operands of these types."""
        raise NotImplementedError

    def abstract_eval(self, *types: ArrayType, **params: Any) -> tuple[ArrayType, ...]:
        return tuple(self.tape(types, **params).output_types)


def inlined(tape: Tape) -> Tape:
    if not _has_any(tape):
        return tape
    new = build(lambda builder, inputs: builder.inline(tape, inputs, _copy), tape.input_types)
    nodes = list(new.nodes)
    for index, kind in zip(new.inputs, tape.input_types, strict=True):  # Some are weak.
        nodes[index] = nodes[index]._replace(type=kind)
    return Tape(tuple(nodes), new.inputs, new.outputs)


def _has_any(tape: Tape) -> bool:
    return any(isinstance(node.primitive, Inlined) or any(map(_has_any, subtapes(node))) for node in tape.nodes)


def _copy(builder: Builder, node: Node, values: Values) -> Any:
    if isinstance(node.primitive, Inlined):
        operands = [values[at] for at in node.operands]
        return builder.inline(node.primitive.tape(builder.types(operands), **node.params), operands, _copy)
    params = {name: inlined(x) if isinstance(x, Tape) else x for name, x in node.params.items()}
    return builder.copy(node._replace(params=params), values)
