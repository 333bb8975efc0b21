"""The primitives that are no loop nests, but that native code can compute by calling a library."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu import lapack
from bibun.backends.cpu.fourier.plans import TRANSFORMS, call_fourier
from bibun.backends.cpu.gram import call_syrk
from bibun.lowering.blocks import Block, Materialized
from bibun.lowering.decompositions import decomposed
from bibun.lowering.memory import Callback, View
from bibun.lowering.program import lower_anew
from bibun.ops.contraction import contract
from bibun.ops.primitive import ArrayType, Primitive
from bibun.ops.sequences import sort
from bibun.tape.tape import Node

LIBRARY_CALLS: dict[Primitive, Callable[[Node, Sequence[Materialized], Block], Sequence[View] | None]]
"""Each adds a node's steps to a block and returns its results, or None to decline. Higher layers add their own."""
LIBRARY_CALLS = dict.fromkeys(lapack.ROUTINES, lapack.call_lapack) | dict.fromkeys(TRANSFORMS, call_fourier)


def _sort(node: Node, operands: Sequence[Materialized], block: Block) -> list[View] | None:
    """The usual callback would copy the array three times, which NumPy's sort is quick enough to feel."""
    if block.repeats > 1:  # A loop's own function calls Python only on copies.
        return None
    view = block.copied(operands[0].view, site=node.site)
    function: Any = functools.partial(np.ndarray.sort, **node.params)
    block.steps.append(Callback(function, [view, view], 1, node.primitive.name, node.site, in_place=True))
    return [view]


LIBRARY_CALLS |= {sort: _sort, contract: call_syrk}


def call_library(node: Node, operands: Sequence[Materialized], block: Block) -> Sequence[View] | None:
    """In a loop, a small factoring or sort is made of kernels instead, which can join the loop's function."""
    types = [ArrayType(value.shape, value.view.dtype) for value in operands]
    if block.repeats > 1 and (tape := decomposed(node, types)):
        return lower_anew(tape, operands, block)
    return LIBRARY_CALLS[node.primitive](node, operands, block) if node.primitive in LIBRARY_CALLS else None
