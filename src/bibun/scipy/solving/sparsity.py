"""Reads the structure of a Jacobian from a tape: whether it is diagonal, or a narrow band in some order."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from bibun.ops import elementwise
from bibun.ops.gathering import gather
from bibun.ops.primitive import Value
from bibun.ops.shaping import broadcast, cast, reduce_sum, reshape, transpose
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import concatenate, place, window
from bibun.scipy.solving.closures import Closure
from bibun.tape.tape import Node, Tape, constant

_SMALLEST = 12
"""Fewer states than this are quicker as a dense matrix."""
_MOVING = (reshape, transpose, broadcast, window, concatenate, gather)


class Band(NamedTuple):
    order: np.ndarray
    width: int
    """In that order, no state depends on one that is further away than this."""


@functools.lru_cache(maxsize=32)
def band_of(slope: Closure, position: int) -> Band | None:
    """Of the Jacobian in the input at this position, if it has one that is worth using."""
    (size,) = slope.tape.input_types[position].shape
    if size < _SMALLEST or (pattern := _pattern(slope.tape, position)) is None:
        return None
    pattern = sparse.csr_array(pattern + pattern.T)
    rows, columns = pattern.nonzero()

    def in_order(order: np.ndarray) -> Band:
        places = np.argsort(order)
        return Band(order, int(np.max(np.abs(places[rows] - places[columns]), initial=1)))

    orders = np.arange(size), reverse_cuthill_mckee(pattern, symmetric_mode=True).astype(np.int64)
    best = min(map(in_order, orders), key=lambda band: band.width)
    return best if 5 * best.width <= size else None


@functools.lru_cache(maxsize=32)
def is_elementwise(function: Closure) -> bool:
    """Whether each element of the result depends on no other element of the first input than its own."""
    pattern = _pattern(function.tape, 0)
    return pattern is not None and np.array_equal(*pattern.nonzero())


def _pattern(tape: Tape, position: int) -> sparse.csr_array | None:
    """Which elements of the input each element of the result may depend on. None if an operation may mix them all."""
    size = tape.input_types[position].size
    found = {tape.inputs[position]: sparse.eye_array(size, format="csr")}
    for index, node in enumerate(tape.nodes):
        if found.keys().isdisjoint(node.operands):
            continue
        if (links := _links(tape, node, [at in found for at in node.operands])) is None:
            return None
        if node.type.dtype.kind in "fc":
            total = sum(link @ found[at] for link, at in zip(links, node.operands, strict=True) if link is not None)
            found[index] = sparse.csr_array(total).sign()
    return found.get(tape.outputs[0], sparse.csr_array((size, size)))


def _links(tape: Tape, node: Node, moves: list[bool]) -> list[sparse.csr_array | None] | None:
    """For each operand that moves, the matrix of the elements that each element of the result reads."""
    primitive, operands = node.primitive, [tape.nodes[at] for at in node.operands]
    if primitive.multiple or (primitive is gather and operands[1].primitive is not constant):
        return None

    def numbered(at: int) -> list[Value]:
        """The operands, with the elements of one numbered from 1, and zeros for the others."""
        arrays = [np.zeros(x.type.shape, np.int64) for x in operands]
        arrays[at] = np.arange(1, arrays[at].size + 1).reshape(arrays[at].shape)
        return arrays

    def link(at: int) -> sparse.csr_array | None:
        arrays, shape = numbered(at), node.type.shape
        targets = np.arange(math.prod(shape)).reshape(shape)
        if isinstance(primitive, Elementwise) or primitive in (cast, elementwise.stop_gradient):
            sources = arrays[at]
        elif primitive is reduce_sum:
            sources = arrays[at]
            targets = targets if node.params["keepdims"] else np.expand_dims(targets, node.params["axes"])
        elif primitive is gather:
            sources = gather.evaluate(arrays[0], operands[1].params["value"])
        elif primitive in _MOVING or (primitive is place and not node.params["region"].overlapping()):
            sources = primitive.evaluate(*arrays, **node.params)
        else:
            return None
        targets, sources = (x.ravel() for x in np.broadcast_arrays(targets, sources))
        read = sources > 0
        entries = np.ones(read.sum()), (targets[read], sources[read] - 1)
        return sparse.csr_array(entries, shape=(math.prod(shape), arrays[at].size))

    links = [link(at) if flag else None for at, flag in enumerate(moves)]
    return None if any(flag and each is None for flag, each in zip(moves, links, strict=True)) else links
