"""Gradients that a step uses but does not store: it keeps their factors, and `.grad` multiplies them when it is read.

A dense layer's weight gradient is a product of two thin matrices. The update consumes it while it is in registers, and
writing it out as well would add a quarter to the memory that a step moves.
"""

import functools
from collections.abc import Sequence

import numpy as np

from bibun.backends.cpu.records import aligned_zeros
from bibun.capture.state.lazy_gradients import Deferred
from bibun.control import tapes
from bibun.lowering.arena import CACHED
from bibun.ops.contraction import contract
from bibun.ops.primitive import ArrayType
from bibun.ops.shaping import reshape, transpose
from bibun.tape.tape import Tape

_SMALLER = 4
"""How many times less memory the factors must take."""


class Factors:
    """Buffers for some nodes of a tape. Each call fills them, and then hands out the same `Deferred` gradients."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.buffers: dict[int, np.ndarray] = {}
        self._used = {operand for node in tape.nodes for operand in node.operands}

    def defer(self, gradient: int) -> Deferred | None:
        """What can stand for the node `gradient`, or None if that is better stored."""
        nodes = self.tape.nodes
        product, kind = nodes[gradient], nodes[gradient].type
        # A gradient that the step does not use itself is what the caller wants from it.
        if gradient not in self._used or kind.size * kind.dtype.itemsize <= CACHED:
            return None
        while product.primitive in (reshape, transpose):
            product = nodes[product.operands[0]]
        factors = list(dict.fromkeys(product.operands))
        if product.primitive is not contract or _SMALLER * sum(nodes[each].type.size for each in factors) > kind.size:
            return None
        self.buffers |= {each: _aligned(nodes[each].type) for each in factors if each not in self.buffers}
        section = tapes.section(self.tape, factors, [gradient])
        return Deferred(functools.partial(_multiply, section, [self.buffers[each] for each in factors]), kind.shape)


def _aligned(kind: ArrayType) -> np.ndarray:
    """The step's own products read it, and are slower where vectors straddle cache lines."""
    return aligned_zeros(kind.size * kind.dtype.itemsize).view(kind.dtype).reshape(kind.shape)


@np.errstate(all="ignore")
def _multiply(tape: Tape, buffers: Sequence[np.ndarray]) -> np.ndarray:
    return tape.replay(buffers)[0]
