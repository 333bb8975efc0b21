"""Rules that make a tape shorter. None changes a value by more than rounding, nor what becomes of NaN or infinity."""

import math

import numpy as np

from bibun.ops import elementwise
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import scratch
from bibun.ops.gathering import scatter
from bibun.ops.shaping import broadcast, cast, reduce_sum, reshape, transpose
from bibun.ops.sizes import sizes_in
from bibun.ops.slopes import Elementwise
from bibun.ops.windows import Region, concatenate, place, window
from bibun.tape.parts import WRITES, Part, fix_known_shifts, forward_writes, merge_reads, merge_writes
from bibun.tape.rewriting import Rewriter, rewrite
from bibun.tape.tape import Marker, Node, Tape, constant

_LARGEST_FOLD = 1 << 16
_LARGEST_EXPONENT = 8


def simplify(tape: Tape) -> Tape:
    return rewrite(tape, RULES)


def _is_pure(node: Node) -> bool:
    return not (type(node.primitive) is Marker or node.primitive.multiple or node.primitive.effectful)


def fold_constants(new: Rewriter, node: Node) -> int | None:
    for index in node.operands:
        if new.nodes[index].primitive is not constant:
            return None
    if not _is_pure(node):
        return None
    if node.primitive in (broadcast, scratch) or sizes_in((node.type, node.params)) or node.type.size > _LARGEST_FOLD:
        return None
    with np.errstate(all="ignore"):
        value = node.primitive.evaluate(*(new.nodes[index].params["value"] for index in node.operands), **node.params)
    return new.constant(np.array(value, node.type.dtype, order="C"))


def drop_empty(new: Rewriter, node: Node) -> int | None:
    if not _is_pure(node):
        return None
    if 0 in node.type.shape:
        return new.constant(np.empty(node.type.shape, node.type.dtype))
    filled = [index for index in node.operands if 0 not in new.nodes[index].type.shape]
    if tuple(filled) == node.operands:
        return None
    if node.primitive in (reduce_sum, contract):
        return new.full(0, node.type)
    if node.primitive is concatenate:
        return new.add(concatenate, *filled, **node.params)
    return node.operands[0] if node.primitive in (*WRITES, scatter) else None


def merge_views(new: Rewriter, node: Node) -> int | None:
    primitive = node.primitive
    if primitive not in (reshape, transpose, broadcast, window, cast):
        return None
    source = new.nodes[node.operands[0]]
    if primitive is transpose:
        axes = node.params["axes"]
        if source.primitive is transpose:
            return new.add(transpose, *source.operands, axes=tuple(source.params["axes"][axis] for axis in axes))
        if axes == tuple(range(len(axes))):
            return node.operands[0]
    elif primitive is not window and source.type == node.type:
        return node.operands[0]
    elif primitive is cast and source.primitive is elementwise.trunc and node.type.dtype.kind == "i":
        return new.add(cast, *source.operands, **node.params)  # It truncates anyway.
    elif primitive in (reshape, broadcast) and source.primitive is primitive:
        return new.add(primitive, *source.operands, **node.params)
    value = new.uniform(node.operands[0]) if primitive is not cast and source.type.shape else None
    return None if value is None else new.full(value, node.type)


def drop_whole_regions(new: Rewriter, node: Node) -> int | None:
    if node.primitive not in (window, place):
        return None
    region, shape = node.params["region"], new.nodes[node.operands[0]].type.shape
    if region.walks != Region.box(shape).walks:
        return None
    return new.add(elementwise.add, *node.operands) if node.params.get("add") else node.operands[-1]


def _has_array_of_halves(new: Rewriter, node: Node) -> bool:
    """NumPy takes a single exponent of 0.5 as a square root, but not an array of them. They differ at -inf and -0.0."""
    last = node.operands[-1]
    return node.primitive is elementwise.power and new.nodes[last].type.size > 1 and new.uniform(last) == 0.5


def broadcast_late(new: Rewriter, node: Node) -> int | None:
    """Compute on the small arrays, and broadcast the result if that is still needed."""
    if not (isinstance(node.primitive, Elementwise) or node.primitive is cast) or _has_array_of_halves(new, node):
        return None
    operands = [new.nodes[i].operands[0] if new.nodes[i].primitive is broadcast else i for i in node.operands]
    if tuple(operands) == node.operands or any(new.nodes[index].type.weak for index in operands):
        return None
    return new.add(broadcast, new.add(node.primitive, *operands, **node.params), shape=node.type.shape)


def use_identities(new: Rewriter, node: Node) -> int | None:
    primitive, operands = node.primitive, node.operands
    if not isinstance(primitive, Elementwise) or len(operands) < 2:
        return None
    same = None
    if primitive is elementwise.where and (condition := new.uniform(operands[0])) is not None:
        same = operands[1 if condition else 2]
    for other, known in (operands[:2], operands[1::-1]):
        value = new.uniform(known)
        if primitive is elementwise.multiply and value == 1 and not isinstance(value, complex):
            same = other
        elif primitive is elementwise.bitwise_and and isinstance(value, bool):
            same = other if value else known
    value = new.uniform(operands[1])
    if isinstance(value, float) and primitive is elementwise.divide:
        fraction, exponent = math.frexp(value)
        if abs(fraction) == 0.5 and abs(exponent) < -np.finfo(node.type.dtype).minexp:  # Its inverse is exact.
            same = new.add(elementwise.multiply, operands[0], new.constant(1 / value, node.type.dtype))
    elif isinstance(value, int | float) and primitive is elementwise.power and not _has_array_of_halves(new, node):
        same = _small_power(new, operands[0], value)
    return None if same is None else new.add(broadcast, same, shape=node.type.shape)


def _small_power(new: Rewriter, base: int, exponent: float) -> int | None:
    dtype = new.nodes[base].type.dtype
    if exponent == 0.5:
        return new.add(elementwise.sqrt, base)
    if exponent in (-1, -2, -3) and dtype.kind == "f":
        # Invert first: the power of a large base overflows before its inverse underflows.
        inverse = new.add(elementwise.divide, new.constant(1, dtype), base)
        return _small_power(new, inverse, -exponent)
    if exponent not in range(_LARGEST_EXPONENT + 1):
        return None
    result = base if exponent else new.constant(1, dtype)
    for bit in bin(int(exponent))[3:]:
        result = new.add(elementwise.multiply, result, result)
        if bit == "1":
            result = new.add(elementwise.multiply, result, base)
    return result


def accumulate_slices(new: Rewriter, node: Node) -> int | None:
    """The gradient of a slice is mostly zeros: add its part alone, and add parts for one region to each other first."""
    if node.primitive is place and node.params["add"]:
        below = new.nodes[node.operands[0]]
        if below.primitive is place and below.params == node.params and new.uniform(below.operands[0]) == 0:
            both = new.add(elementwise.add, below.operands[1], node.operands[1])
            return new.add(place, below.operands[0], both, **node.params)
    if node.primitive is not elementwise.add:
        return None
    for other, index in (node.operands, node.operands[::-1]):
        padded = new.nodes[index]
        fits = padded.type == new.nodes[other].type
        if fits and padded.primitive in WRITES and padded.params["add"] and new.uniform(padded.operands[0]) == 0:
            return Part.of(padded).write(new, other, padded.operands[1], add=True)
    return None


RULES = (
    *(merge_views, fold_constants, drop_empty, drop_whole_regions, broadcast_late, use_identities, accumulate_slices),
    *(fix_known_shifts, forward_writes, merge_reads, merge_writes),
)
