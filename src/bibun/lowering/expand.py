"""Rules that rewrite a tape into the few forms from which kernels are made."""

import functools
import math
import string
from collections.abc import Sequence

import numpy as np

from bibun.custom.rules import PassThrough
from bibun.lowering.memory import IN_REGISTERS
from bibun.lowering.slices import join_gradients, join_in_place, slice_first, uninitialized, with_last_places
from bibun.ops import elementwise
from bibun.ops.cones import Variant
from bibun.ops.contraction import contract
from bibun.ops.dynamic_slices import scratch
from bibun.ops.extrema import reduce_max
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.shaping import broadcast, cast, reduce_sum
from bibun.ops.windows import Region, Walk, window
from bibun.tape.rewriting import Rewriter, rewrite
from bibun.tape.simplify import RULES
from bibun.tape.tape import Marker, Node, Tape, argument, constant, pick

_DEPTH = 1024
"""How many terms of a product are summed in one run, at most about twice over."""
_FEW_RUNS = 32
"""A kernel adds up its blocks' totals one after another, which beyond so many runs loses more digits than a split."""
_ROWS_AT_ONCE = 128
"""Of a large matrix in `vector @ matrix`. A walk down whole columns would touch too many pages."""
_MANY_RESULTS = 100_000
"""With this many, threads have enough to share, and a kernel can block the sums for the cache itself."""

duplicate = Marker("duplicate")
"""A copy that is not simplified away."""

assertion = Marker("assertion")
"""Has a flag and an index as operands. If the flag is set, `check_index` is called back to raise its error."""
assertion.effectful = assertion.only_raises = assertion.multiple = True


def expand(tape: Tape, *, kernels_block_sums: bool) -> Tape:
    split = functools.partial(_split_long_products, only_evenly=kernels_block_sums)
    first = (_leave_unfilled, slice_first, join_in_place, join_gradients, split, _check_natively)
    rules = (*first, _merge_operands, *RULES, _check_exponents, _take_roots)
    # Simplifying first makes the runs of additions that `with_last_places` looks for.
    return rewrite(with_last_places(plain(tape)), rules)


def plain(tape: Tape) -> Tape:
    """Simplified, and without what only matters to derivatives."""
    return rewrite(tape, (drop_barriers, *RULES))


def with_copies(tape: Tape, in_place: Sequence[bool]) -> Tape:
    """Make a node of each copy that the outputs need, so that it can be fused. Those `in_place` need none."""
    nodes, outputs, taken = list(tape.nodes), [], set(tape.inputs)
    for output, is_there in zip(tape.outputs, in_place, strict=True):
        node = nodes[output]
        outputs.append(output)
        if output in taken and node.type.size and not is_there:
            outputs[-1] = len(nodes)
            nodes.append(Node(duplicate, (output,), {}, node.type._replace(weak=False), node.site))
        taken.add(output)
    return Tape(tuple(nodes), tape.inputs, tuple(outputs))


def drop_barriers(new: Rewriter, node: Node) -> int | None:
    """All differentiation has been done by now, so what only stops or redirects derivatives goes."""
    if isinstance(node.primitive, Variant):
        return new.add(node.primitive.plain, *node.operands)
    if node.primitive is pick and isinstance((whole := new.nodes[node.operands[0]]).primitive, PassThrough):
        return whole.operands[node.params["index"]]
    passes = isinstance(node.primitive, PassThrough) and not node.primitive.multiple
    return node.operands[0] if passes or node.primitive is elementwise.stop_gradient else None


def _split_long_products(new: Rewriter, node: Node, *, only_evenly: bool) -> int | None:
    """Split a product's long inner axis into blocks (split-K), which stay in cache and can go to different threads."""
    if node.primitive is not contract or not 0 < node.type.size < _MANY_RESULTS:
        return None
    left, right, out = node.params["labels"]
    shapes = [new.nodes[index].type.shape for index in node.operands]
    inner = [(n, letter) for letter, n in zip(left, shapes[0], strict=True) if letter not in out]
    length, letter = max(inner, default=(0, ""))
    by_columns = (len(out), right, shapes[0]) == (1, letter + out, (length,)) and new.nodes[
        node.operands[1]
    ].primitive is argument
    depth = _ROWS_AT_ONCE if by_columns and node.type.size >= 256 and length * node.type.size > 1 << 19 else _DEPTH
    # The partial results take no more memory than the operands do.
    runs = min(length // depth, sum(map(math.prod, shapes)) // node.type.size)
    if runs < 2 or length // runs >= 2 * depth:
        return None
    if depth == _DEPTH and any(math.prod(shape) == node.type.size * math.prod(n for n, _ in inner) for shape in shapes):
        return None  # An operand is read only once, so what computes it can be fused in instead.
    # Prefer a count that leaves no remainder and has many factors of two, so that it shards like the rest.
    even = [count for count in range(runs * 2 // 3 + 1, runs * 4 // 3 + 1) if length % count == 0]
    runs = max(even, key=lambda count: (count & -count, -abs(count - runs)), default=runs - runs % 2)
    if only_evenly and depth == _DEPTH and length % runs and runs <= _FEW_RUNS:
        return None  # The rest of the tape could not be sharded along this axis.
    spare = next(each for each in string.ascii_letters if each not in left + right)
    size = length // runs

    def summed(start: int, count: int, size: int) -> int:
        operands = []
        for index, shape, labels in zip(node.operands, shapes, (left, right), strict=True):
            region = Region.along(shape, axis := labels.index(letter), start, size)
            operands.append(
                new.add(window, index, region=region._replace(walks=(Walk(axis, size, count), *region.walks)))
            )
        partial = new.add(contract, *operands, labels=(spare + left, spare + right, spare + out))
        return new.add(reduce_sum, partial, axes=(0,), keepdims=False)

    total = summed(0, runs, size)
    return new.add(elementwise.add, total, summed(runs * size, 1, length % runs)) if length % runs else total


def _merge_operands(new: Rewriter, node: Node) -> int | None:
    """An array that a branch is given twice could not be updated in place."""
    if not (node.primitive.has_body and node.primitive.name == "cond"):
        return None
    chosen, *operands = node.operands
    if len(unique := list(dict.fromkeys(operands))) == len(operands):
        return None

    def merged(tape: Tape) -> Tape:
        same = {own: tape.inputs[operands.index(operand)] for own, operand in zip(tape.inputs, operands, strict=True)}
        # The inputs go in front, as one may now be used earlier than it stood.
        inputs = list(dict.fromkeys(same.values()))
        order = inputs + [number for number in range(len(tape.nodes)) if number not in same]
        moved = {number: position for position, number in enumerate(order)}
        moved |= {own: moved[first] for own, first in same.items()}
        nodes = [tape.nodes[n]._replace(operands=tuple(moved[each] for each in tape.nodes[n].operands)) for n in order]
        return Tape(tuple(nodes), tuple(range(len(inputs))), tuple(moved[number] for number in tape.outputs))

    params = {name: merged(tape) for name, tape in node.params.items()}
    return new.insert(node._replace(operands=(chosen, *unique), params=params))


def _leave_unfilled(new: Rewriter, node: Node) -> int | None:
    if node.primitive is not scratch:
        return None
    if node.type.size * node.type.dtype.itemsize <= IN_REGISTERS:  # To LLVM an unset variable is undefined behaviour.
        return new.full(0, node.type)
    return new.insert(Node(uninitialized, (), {"serial": len(new.nodes)}, node.type, node.site))


def _take_roots(new: Rewriter, node: Node) -> int | None:
    """`r ** 1.5` and the like by a square root. Its derivative would differ at 0, so this is no simplification."""
    exponent = new.uniform(node.operands[1]) if node.primitive is elementwise.power else None
    if exponent not in (-2.5, -1.5, -0.5, 1.5, 2.5):
        return None
    zero, one, infinity = (new.constant(value, node.type.dtype) for value in (0, 1, np.inf))
    # Such a power ignores the sign of a zero or an infinity.
    base = new.add(elementwise.add, node.operands[0], zero)
    is_lowest = new.add(elementwise.equal, base, new.add(elementwise.negative, infinity))
    result = new.add(elementwise.sqrt, base := new.add(elementwise.where, is_lowest, infinity, base))
    result = new.add(elementwise.divide, one, result) if exponent < 0 else result
    for _ in range(int(abs(exponent))):
        result = new.add(elementwise.divide if exponent < 0 else elementwise.multiply, result, base)
    return new.add(broadcast, result, shape=node.type.shape)


def _check_exponents(new: Rewriter, node: Node) -> int | None:
    if node.primitive is not elementwise.power or node.type.dtype.kind == "f":
        return None
    is_negative = new.add(elementwise.less, node.operands[1], new.constant(0, node.type.dtype))
    message = "Integers to negative integer powers are not allowed."
    new.add(check_index, new.add(cast, is_negative, dtype=INDEX), size=1, wrap=False, message=message, error=ValueError)
    return new.add(elementwise.integer_power, *node.operands)


def _check_natively(new: Rewriter, node: Node) -> int | None:
    if node.primitive is not check_index:
        return None
    (index,), size, source = node.operands, node.params["size"], new.nodes[node.operands[0]]
    never_in_range = False
    if source.primitive is constant:
        try:
            return new.constant(check_index.evaluate(source.params["value"], **node.params))
        except (IndexError, ValueError):
            never_in_range = True  # It is raised if this code is ever reached.
    positions = new.add(cast, index, dtype=INDEX)
    if node.type.size == 0:
        return positions
    if node.params["wrap"] and source.type.dtype.kind == "i":
        positions = new.add(elementwise.wrap_index, positions, new.constant(size, INDEX))
    # Read as unsigned, a negative position is a huge one.
    unsigned = new.add(cast, positions, dtype=np.dtype(np.uint64))
    largest = new.add(reduce_max, unsigned, axes=tuple(range(node.type.ndim)), keepdims=False)
    outside = new.add(elementwise.greater_equal, largest, new.constant(size, np.dtype(np.uint64)))
    new.insert(Node(assertion, (outside, index), node.params, (), node.site))
    return new.full(0, node.type) if never_in_range else positions
