"""Cache blocking of a product that is too large for the cache: whether to, and the extents of its blocks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.passes import LONG_SUM
from bibun.codegen.machine import Machine
from bibun.lowering.nest import REDUCTIONS

_PANEL = 16 * 1024
"""The bytes of the vector operand that a column of tiles reads again and again, from the first-level cache."""
_SHALLOWEST = 128
_FEWEST_ROWS, _FEWEST_COLUMNS, _FEWEST_TERMS = 24, 48, 48
"""With fewer uses of each element, packing it costs more than it saves."""
_FEWEST_USES = 140
"""A product of long sums that uses each element less often than this takes them in passes, unpacked."""
_WIDE_REACH = 8
"""With 64-byte vectors a tile uses what it loads so often that unpacked operands may be this many times the cache."""
_LIGHT = 8
"""The operations of a product whose epilogue is no more than a bias and a ReLU."""


class Product(NamedTuple):
    """A kernel whose one reduction multiplies elements of `left`, which are splat, by vectors of `right`."""

    operation: int
    left: int
    right: int
    rows: list[int]
    """The outer loops that move `left` alone. The tiled one is last."""
    columns: list[int]
    """Likewise for `right`."""

    @classmethod
    def of(cls, kernel: Kernel) -> "Product | None":
        operations = kernel.operations
        reductions = [number for number, each in enumerate(operations) if each.name in REDUCTIONS]
        if len(reductions) != 1 or len(kernel.tile) != 2 or any(store.inner for store in kernel.stores):
            return None
        name, operands, dtype, _ = operations[reductions[0]]
        if name != "dot" or dtype.kind != "f" or any(operations[each].name != "load" for each in operands):
            return None
        (row, _), (column, _) = kernel.tile
        left, right = sorted(
            (operations[x].detail for x in operands), key=lambda at: kernel.accesses[at].loop_strides[column]
        )
        a, b = kernel.accesses[left], kernel.accesses[right]
        is_gathered = any(any(kernel.accesses[via].loop_strides) for _, via in (*a.indirect, *b.indirect))
        if column != kernel.vector or (a.loop_strides[column], b.loop_strides[column], b.loop_strides[row]) != (
            0,
            1,
            0,
        ):
            return None
        others = [loop for loop in kernel.outer if loop not in (row, column)]
        rows = [loop for loop in others if not b.loop_strides[loop]]
        columns = [loop for loop in others if not a.loop_strides[loop] and loop not in rows]
        return None if is_gathered else cls(reductions[0], left, right, [*rows, row], [*columns, column])


def blocked(kernel: Kernel, ordered: Sequence[int], machine: Machine, threads: int) -> Kernel:
    """The kernel with `blocks`, if it is a product that gains by them."""
    product = Product.of(kernel)
    if product is None or kernel.overwriting:
        return kernel
    shard = kernel.shard_loop
    rows, columns = ([loop for loop in side if loop != shard] for side in (product.rows, product.columns))
    height, width, depth = (math.prod(kernel.lengths[loop] for loop in side) for side in (rows, columns, kernel.inner))
    size = kernel.operations[product.operation].dtype.itemsize
    reach = machine.cache_bytes * (_WIDE_REACH if machine.vector_bytes >= 64 else 1)
    if not _gains(kernel, product, height, width, depth, reach // size):
        return kernel

    blocks, steps, room = [1] * len(kernel.lengths), dict(kernel.tile), machine.cache_bytes // size
    deepest = max(_PANEL // (steps[columns[-1]] * size), _SHALLOWEST)
    is_deep = 2 * depth > 3 * deepest
    steps[kernel.inner[-1]] = kernel.lanes
    depth = _fill(blocks, kernel, kernel.inner, deepest if is_deep else depth, steps)
    if is_deep:  # The left block stays in the cache, while the right one and the sums stream past it.
        _fill(blocks, kernel, columns, 2 * room // depth, steps)
        _fill(blocks, kernel, rows, room // (2 * depth), steps)
    else:  # The right block is packed once for all rows, and the sums are still in the cache for the epilogue.
        _fill(blocks, kernel, rows, room // (16 * _fill(blocks, kernel, columns, room // depth, steps)), steps)
    if shard is None and threads > 1:
        free = [loop for loop in kernel.outer if loop not in ordered]
        loop = max(free, key=lambda loop: min(kernel.lengths[loop] // steps.get(loop, 1), 4 * threads), default=None)
        if loop is not None:
            count = -(-kernel.lengths[loop] // blocks[loop])
            blocks[loop] = _even_extent(kernel.lengths[loop], count + -count % threads, steps.get(loop, 1))
    return kernel._replace(blocks=tuple(blocks))


def _gains(kernel: Kernel, product: Product, height: int, width: int, depth: int, room: int) -> bool:
    """`room` is how many elements unpacked tiles can read at full speed."""
    is_light = len(kernel.operations) <= _LIGHT
    if height < _FEWEST_ROWS or width < _FEWEST_COLUMNS or (is_light and depth < _FEWEST_TERMS):
        return False
    if depth >= max(LONG_SUM, 4 * height, 4 * width) and height * width < _FEWEST_USES * (height + width):
        return False
    # Unpacked tiles run at full speed if they read their rows in order, and their columns from the cache.
    is_in_order = kernel.accesses[product.left].loop_strides[kernel.inner[-1]] == 1
    if is_light and is_in_order and kernel.lengths[product.columns[-1]] * depth < 0.85 * room:
        return False
    return (height + width) * depth + height * width * len(kernel.stores) > room


def _fill(blocks: list[int], kernel: Kernel, loops: Sequence[int], room: int, steps: dict[int, int]) -> int:
    """Take whole loops from the innermost, and then a part of one, up to about `room` elements. Gives how many."""
    taken = 1
    for loop in reversed(loops):
        length, step = kernel.lengths[loop], steps.get(loop, 1)
        blocks[loop] = _even_extent(length, -(-length // max(room // taken, step)), step)
        taken *= blocks[loop]
        if blocks[loop] < length:
            break
    return taken


def _even_extent(length: int, count: int, step: int) -> int:
    return min(-(-length // (count * step)) * step, length)
