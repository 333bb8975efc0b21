"""Splits a long reduction with few results in two, since only one block of threads can work on each result."""

import math
import string
from typing import Any

from bibun.ops import elementwise
from bibun.ops.contraction import contract
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.primitive import Primitive
from bibun.ops.shaping import reduce_sum, reshape
from bibun.ops.windows import Region, Walk, window
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Node

_COMBINING = {
    contract: elementwise.add,
    reduce_sum: elementwise.add,
    reduce_max: elementwise.maximum,
    reduce_min: elementwise.minimum,
}
_LONG, _RUN = 2**16, 2**13
_BLOCKS = 1024


def split_long_reductions(new: Rewriter, node: Node) -> int | None:
    if node.primitive not in _COMBINING or not 0 < node.type.size <= _BLOCKS // 16 or node.type.dtype.char in "e?":
        return None
    shapes = [new.nodes[operand].type.shape for operand in node.operands]
    summed: list[tuple[int, ...]]
    params: dict[str, Any]
    total: Primitive
    if node.primitive is contract:
        left, right, out = labels = node.params["labels"]
        summed = [(axis, right.index(letter)) for axis, letter in enumerate(left) if letter not in out]
        spare = next(each for each in string.ascii_letters if each not in left + right)
        params, total = {"labels": tuple(spare + each for each in labels)}, reduce_sum
    else:
        summed = [(axis,) for axis in node.params["axes"]]
        params, total = {"axes": tuple(axis + 1 for (axis,) in summed), "keepdims": False}, node.primitive
    if (depth := math.prod(shapes[0][axes[0]] for axes in summed)) < _LONG:
        return None
    axes = max(summed, key=lambda axes: shapes[0][axes[0]])
    length = shapes[0][axes[0]]
    most = min(depth // _RUN, _BLOCKS // node.type.size, length)
    # With no remainder, what computes the operands can still be fused in.
    runs = next((count for count in range(most, most // 4, -1) if length % count == 0 and count > 1), most)
    size, rest = divmod(length, runs)

    def reduced(start: int, count: int, size: int) -> int:
        operands = []
        for operand, shape, axis in zip(node.operands, shapes, axes, strict=True):
            region = Region.along(shape, axis, start, size)
            region = region._replace(walks=(Walk(axis, size, count), *region.walks))
            operands.append(new.add(window, operand, region=region))
        parts = new.add(node.primitive, *operands, **params)
        return new.add(reshape, new.add(total, parts, axes=(0,), keepdims=False), shape=node.type.shape)

    whole = reduced(0, runs, size)
    return new.add(_COMBINING[node.primitive], whole, reduced(runs * size, 1, rest)) if rest else whole
