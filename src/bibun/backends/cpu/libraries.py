"""The primitives that are no loop nests, but that native code can compute by calling a library."""

from collections.abc import Callable, Sequence

from bibun.backends.cpu import lapack
from bibun.lowering.blocks import Block, Materialized
from bibun.lowering.memory import View
from bibun.ops.primitive import Primitive
from bibun.tape.tape import Node

LIBRARY_CALLS: dict[Primitive, Callable[[Node, Sequence[Materialized], Block], View | None]]
"""Each adds a node's steps to a block and returns its result, or None to decline. Higher layers add their own."""
LIBRARY_CALLS = dict.fromkeys(lapack.ROUTINES, lapack.call_lapack)


def call_library(node: Node, operands: Sequence[Materialized], block: Block) -> View | None:
    return LIBRARY_CALLS[node.primitive](node, operands, block) if node.primitive in LIBRARY_CALLS else None
