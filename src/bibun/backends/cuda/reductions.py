"""Splits a long reduction with few results in two, since only one block of threads can work on each result."""

import math

from bibun.ops import elementwise
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.shaping import reduce_sum, reshape
from bibun.ops.windows import Region, Walk, window
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Node

_COMBINING = {reduce_sum: elementwise.add, reduce_max: elementwise.maximum, reduce_min: elementwise.minimum}
_LONG, _RUN = 2**16, 2**13
_BLOCKS = 1024


def split_long_reductions(new: Rewriter, node: Node) -> int | None:
    if node.primitive not in _COMBINING or not 0 < node.type.size <= _BLOCKS // 16:
        return None
    source, axes = new.nodes[node.operands[0]], node.params["axes"]
    shape = source.type.shape
    depth = math.prod(shape[axis] for axis in axes)
    if depth < _LONG or source.type.dtype != node.type.dtype or node.type.dtype.char == "e":
        return None
    axis = max(axes, key=shape.__getitem__)
    most = min(depth // _RUN, _BLOCKS // node.type.size, shape[axis])
    # With no remainder, what computes the operand can still be fused in.
    runs = next((count for count in range(most, most // 4, -1) if shape[axis] % count == 0 and count > 1), most)
    size, rest = divmod(shape[axis], runs)

    def reduced(start: int, count: int, size: int) -> int:
        region = Region.along(shape, axis, start, size)
        parts = new.add(window, *node.operands, region=region._replace(walks=(Walk(axis, size, count), *region.walks)))
        parts = new.add(node.primitive, parts, axes=tuple(each + 1 for each in axes), keepdims=False)
        return new.add(reshape, new.add(node.primitive, parts, axes=(0,), keepdims=False), shape=node.type.shape)

    total = reduced(0, runs, size)
    return new.add(_COMBINING[node.primitive], total, reduced(runs * size, 1, rest)) if rest else total
