"""Puts a tape's large convolutions in the forms that a CPU runs fastest."""

import functools
import math

from bibun.backends.cpu.winograd import with_fewer_products
from bibun.codegen.machine import Machine
from bibun.lowering.expand import plain
from bibun.ops.contraction import contract
from bibun.ops.elementwise import add
from bibun.ops.windows import Region, Walk, place, window
from bibun.tape.rewriting import Rewriter, rewrite
from bibun.tape.simplify import RULES
from bibun.tape.tape import Node, Tape

_LARGE = 1 << 17
"""The elements of a sliding window from which its product is worth the further passes."""
_WASTE, _STORE = 1.2, 8
"""Adding into a window costs about so many times a plain product, and so many terms more for each element."""


def with_fast_convolutions(tape: Tape, machine: Machine) -> Tape:
    if not any(map(_slides, tape.nodes)):
        return tape
    # A rule sees only what comes before a node, so the sums that are then cropped take a pass of their own.
    tape = rewrite(plain(tape), (_gather_cropped, *RULES))
    return rewrite(
        tape, (_gather_whole, functools.partial(with_fewer_products, vector_bytes=machine.vector_bytes), *RULES)
    )


def _slides(node: Node) -> bool:
    if node.primitive not in (window, place):
        return False
    region = node.params["region"]
    return math.prod(region.shape) >= _LARGE and bool(region.overlapping())


def _gather_cropped(new: Rewriter, node: Node) -> int | None:
    if node.primitive is not window or (crop := node.params["region"]).walks != Region.box(crop.shape).walks:
        return None
    return _gathered(new, new.nodes[node.operands[0]], crop)


def _gather_whole(new: Rewriter, node: Node) -> int | None:
    return _gathered(new, node, Region.box(node.type.shape)) if node.primitive is place else None


def _gathered(new: Rewriter, node: Node, crop: Region) -> int | None:
    """A block of a transposed convolution, such as an input's gradient, as a convolution with the flipped weight.

    Each result is then summed in a register and stored once, where it was added to for each tap.
    """
    if node.primitive is not place or not _slides(node) or len(crop.walks) != node.type.ndim:
        return None
    base, product, region = node.operands[0], new.nodes[node.operands[1]], node.params["region"]
    if product.primitive is not contract:
        return None
    *terms, out = product.params["labels"]
    side = int(out[region.overlapping()[0]] in terms[1])
    (weight, of_weight), (signal, of_signal) = ((product.operands[at], terms[at]) for at in (side, 1 - side))
    shape = new.nodes[signal].type.shape
    padded, margins, flipped = list(shape), [0] * len(shape), Region.box(new.nodes[weight].type.shape)
    walks = dict(zip(of_signal, Region.box(shape).walks, strict=True))
    letters = ""
    for axis, (start, length) in enumerate(zip(crop.start, crop.shape, strict=True)):
        along = {letter: walk for letter, walk in zip(out, region.walks, strict=True) if walk.axis == axis}
        if list(along.values()) == [Walk(axis, 1, length)] and start == region.start[axis]:
            letters += "".join(along)
            continue
        rows, taps = ([each for each in along if each not in term] for term in (of_weight, of_signal))
        if (len(along), len(rows), len(taps)) != (2, 1, 1) or along[rows[0]].step != 1 or along[taps[0]].step < 1:
            return None
        (_, gap, count), at = along[taps[0]], of_signal.index(rows[0])
        padded[at], margins[at] = length + gap * (count - 1), region.start[axis] + gap * (count - 1) - start
        if not all(0 <= each <= gap * (count - 1) for each in (margins[at], padded[at] - shape[at] - margins[at])):
            return None
        walks |= {rows[0]: Walk(at, 1, length), taps[0]: Walk(at, gap, count)}
        flipped, letters = _flipped(flipped, of_weight.index(taps[0])), letters + rows[0]
    depth = math.prod(n for letter, n in zip(of_signal, shape, strict=True) if letter not in out)
    if math.prod(walks[letter].length for letter in of_signal) > math.prod(shape) * (_WASTE + _STORE / depth):
        return None

    zeros = new.full(0, node.type._replace(shape=tuple(padded)))
    surrounded = new.add(place, zeros, signal, region=Region.box(shape, tuple(margins)), add=False)
    windows = new.add(window, surrounded, region=Region((0,) * len(shape), tuple(walks.values())))
    result = new.add(
        contract, new.add(window, weight, region=flipped), windows, labels=(of_weight, "".join(walks), letters)
    )
    return result if new.uniform(base) == 0 else new.add(add, new.add(window, base, region=crop), result)


def _flipped(box: Region, axis: int) -> Region:
    starts, walks = list(box.start), list(box.walks)
    starts[axis], walks[axis] = box.shape[axis] - 1, Walk(axis, -1, box.shape[axis])
    return Region(tuple(starts), tuple(walks))
