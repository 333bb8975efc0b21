"""Finds native steps for a node that is no loop nest."""

from collections.abc import Sequence

from bibun.backends.cpu.lapack import call_lapack
from bibun.lowering.blocks import Block, Materialized
from bibun.lowering.memory import View
from bibun.tape.tape import Node


def call_library(node: Node, operands: Sequence[Materialized], block: Block) -> View | None:
    """A primitive from a higher layer brings its own steps, as a method `lower_on_cpu` with these arguments."""
    return getattr(node.primitive, "lower_on_cpu", call_lapack)(node, operands, block)
