"""Gradients that a step uses but does not store: it keeps their factors, and `.grad` multiplies them when it is read.

A dense layer's weight gradient is a product of two thin matrices. The update consumes it while it is in registers, and
writing it out as well would add a quarter to the memory that a step moves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bibun.autodiff.variable import LazyGradient
from bibun.backends.cpu.records import aligned_zeros
from bibun.control import tapes
from bibun.lowering.arena import CACHED
from bibun.ops.contraction import contract
from bibun.ops.primitive import ArrayType
from bibun.ops.shaping import reshape, transpose
from bibun.tape.tape import Node, Tape

_SMALLER = 4
"""How many times less memory the factors must take."""


class Factors(NamedTuple):
    nodes: list[int]
    tape: Tape
    """From them to the gradient."""


class Deferred(LazyGradient):
    """Each call of the step fills the same `factors` again."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.factors = tape, list(map(_aligned, tape.input_types))

    def resolve(self) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.tape.replay(self.factors)[0]


def factors_of(nodes: Sequence[Node], gradient: int) -> Factors | None:
    """What can stand for the node `gradient`, or None if that is better stored."""
    product, kind = nodes[gradient], nodes[gradient].type
    if kind.size * kind.dtype.itemsize <= CACHED:
        return None
    while product.primitive in (reshape, transpose):
        product = nodes[product.operands[0]]
    factors = list(dict.fromkeys(product.operands))
    if product.primitive is not contract or _SMALLER * sum(nodes[each].type.size for each in factors) > kind.size:
        return None
    return Factors(factors, tapes.section(Tape(tuple(nodes[: gradient + 1]), (), ()), factors, [gradient]))


def _aligned(kind: ArrayType) -> np.ndarray:
    """The step's own products read it, and are slower where vectors straddle cache lines."""
    return aligned_zeros(kind.size * kind.dtype.itemsize).view(kind.dtype).reshape(kind.shape)
