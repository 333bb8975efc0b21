"""What loops and branches have in common as primitives."""

from collections.abc import Iterator, Sequence
from typing import Any

from bibun.autodiff.batched import repeated
from bibun.control import tapes
from bibun.control.dependence import WithPaths
from bibun.ops.primitive import Params, Value
from bibun.ops.recording import Recorded
from bibun.tape.tape import Node, Tape


class Structured(Recorded, WithPaths):
    """A primitive that owns tapes. Its derivatives and its batching are the same primitive over transformed tapes.

    It gives `value_and_jvp`, `masked_vjp` and `batch_where_needed`, in place of `jvp`, `vjp` and `batch`.
    """

    multiple = has_body = True

    def batch(self, batched: Sequence[bool], *operands: Value, **params: Any) -> tuple[Value, ...]:
        results, flags = self.batch_where_needed(batched, *operands, **params)
        size = tapes.batch_size(batched, operands)
        return tuple(y if flag else repeated(y, size) for y, flag in zip(results, flags, strict=True))

    def has_branches(self, params: Params) -> bool:
        return any(node.primitive.has_branches(node.params) for node in _inner_nodes(params))

    def pads(self, params: Params) -> bool:
        return any(node.primitive.pads(node.params) for node in _inner_nodes(params))


def _inner_nodes(params: Params) -> Iterator[Node]:
    return (node for tape in params.values() if isinstance(tape, Tape) for node in tape.nodes)
