"""Winograd's F(2, 3): two rows of a convolution with three taps take four products in place of six.

Larger tiles save more, but lose digits, and let a NaN reach results whose windows do not hold it. A second axis saves
more too, but doubles the transformed arrays again, and is often the one that vectors run along.
Even so, an infinite input may give NaN in the windows that hold it, and a tap of 0 still passes on rounding errors.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from bibun.lowering.slices import assembled
from bibun.ops.contraction import contract
from bibun.ops.elementwise import add, multiply, subtract
from bibun.ops.windows import Region, Walk, concatenate, place, window
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Node

_REUSE = 1.3
"""The multiply-adds for each element moved, and each byte of a vector, from which the transforms pay."""
_LEAST_WORK = 1 << 24
"""Below this many multiply-adds, the time saved is not worth the further kernels to compile."""


class _Taps(NamedTuple):
    """A window's two walks along one axis of an array, by their positions."""

    region: Region
    taps: int
    rows: int

    @classmethod
    def of(cls, region: Region) -> "_Taps | None":
        """Those of the first axis that the window slides along, if they are of this kind."""
        for axis in range(len(region.start)):
            walks = sorted((walk.length, at, walk.step) for at, walk in enumerate(region.walks) if walk.axis == axis)
            if len(walks) > 1 and walks[0][0] > 1:
                (taps, first, gap), (rows, second, step), *others = walks
                return cls(region, first, second) if taps == 3 < rows and gap == step == 1 and not others else None
        return None

    @property
    def axis(self) -> int:
        return self.region.walks[self.rows].axis

    @property
    def length(self) -> int:
        return self.region.walks[self.rows].length

    @property
    def pairs(self) -> int:
        return self.length // 2

    def moved(self, start: int, taps: tuple[int, int], rows: int) -> Region:
        """The same window but for its start along the axis, the step and count of its taps, and its count of rows."""
        starts, walks = list(self.region.start), list(self.region.walks)
        starts[self.axis], walks[self.taps], walks[self.rows] = start, Walk(self.axis, *taps), Walk(self.axis, 1, rows)
        return Region(tuple(starts), tuple(walks))

    def last_row(self) -> Region:
        return self.moved(self.region.start[self.axis] + self.length - 1, (1, 3), 1)


def with_fewer_products(new: Rewriter, node: Node, vector_bytes: int) -> int | None:
    """A rule for a product with a window. A convolution sums over the taps, and its weight's gradient over the rows."""
    if node.primitive is not contract or node.type.dtype.char != "f":
        return None
    for side in range(2):
        view, other = new.nodes[node.operands[side]], node.operands[1 - side]
        if view.primitive is not window or (found := _Taps.of(view.params["region"])) is None:
            continue
        own, theirs, out = (node.params["labels"][at] for at in (side, 1 - side, 2))
        tap, row, source = own[found.taps], own[found.rows], view.operands[0]
        work = math.prod(dict(zip(own + theirs, view.type.shape + new.nodes[other].type.shape, strict=True)).values())
        moved = node.type.size + new.nodes[source].type.size + new.nodes[other].type.size
        if work < max(_LEAST_WORK, _REUSE * vector_bytes * moved):
            continue
        if tap not in out and row not in theirs:
            return _convolution(new, other, source, found, (theirs, own, out))
        if row not in out and tap not in theirs:
            return _weight_gradient(new, other, source, found, (theirs, own, out))
    return None


# Each transformed array holds its four parts one after another, along the axis of the taps or the rows.


def _convolution(new: Rewriter, weight: int, source: int, found: _Taps, labels: tuple[str, str, str]) -> int:
    theirs, own, out = labels
    tap, axis = own[found.taps], out.index(own[found.rows])
    transformed = _of_weight(new, weight, theirs.index(tap)), _of_input(new, source, found)
    m0, m1, m2, m3 = _unstacked(new, new.add(contract, *transformed, labels=(theirs, own, tap + out)))
    rows = [new.add(add, m0, new.add(add, m1, m2)), new.add(subtract, new.add(subtract, m1, m2), m3)]
    result = _interleaved(new, rows, axis, found.length)
    if found.length % 2 == 0:
        return result
    last = new.add(contract, weight, new.add(window, source, region=found.last_row()), labels=labels)
    region = Region.along(new.nodes[result].type.shape, axis, found.length - 1, 1)
    return new.add(place, result, last, region=region, add=False)


def _weight_gradient(new: Rewriter, gradient: int, source: int, found: _Taps, labels: tuple[str, str, str]) -> int:
    theirs, own, out = labels
    tap, axis = own[found.taps], theirs.index(own[found.rows])
    transformed = _of_gradient(new, gradient, axis, found.pairs), _of_input(new, source, found)
    product = new.add(contract, *transformed, labels=(tap + theirs, own, out))
    u0, u1, u2, u3 = (_slice(new, product, out.index(tap), at, 1) for at in range(4))
    mean, half = _halved(new, new.add(add, u1, u2)), _halved(new, new.add(subtract, u1, u2))
    result = new.add(concatenate, new.add(add, u0, mean), half, new.add(subtract, mean, u3), axis=out.index(tap))
    if found.length % 2 == 0:
        return result
    last = _slice(new, gradient, axis, found.length - 1, 1), new.add(window, source, region=found.last_row())
    return new.add(add, result, new.add(contract, *last, labels=labels))


def _of_weight(new: Rewriter, weight: int, axis: int) -> int:
    w0, w1, w2 = (_slice(new, weight, axis, at, 1) for at in range(3))
    ends = new.add(add, w0, w2)
    middle = [_halved(new, new.add(operation, ends, w1)) for operation in (add, subtract)]
    return new.add(concatenate, w0, *middle, w2, axis=axis)


def _of_input(new: Rewriter, source: int, found: _Taps) -> int:
    """As a window whose taps walk over the parts."""
    axis, pairs = found.axis, found.pairs
    d0, d1, d2, d3 = (_slice(new, source, axis, found.region.start[axis] + at, pairs, 2) for at in range(4))
    parts = [new.add(subtract, d0, d2), new.add(add, d1, d2), new.add(subtract, d2, d1), new.add(subtract, d1, d3)]
    return new.add(window, new.add(concatenate, *parts, axis=axis), region=found.moved(0, (pairs, 4), pairs))


def _of_gradient(new: Rewriter, gradient: int, axis: int, pairs: int) -> int:
    """With a first axis over the parts."""
    g0, g1 = (_slice(new, gradient, axis, at, pairs, 2) for at in range(2))
    joined = new.add(concatenate, g0, new.add(add, g0, g1), new.add(subtract, g0, g1), g1, axis=axis)
    region = Region.along(new.nodes[joined].type.shape, axis, 0, pairs)
    return new.add(window, joined, region=region._replace(walks=(Walk(axis, pairs, 4), *region.walks)))


def _slice(new: Rewriter, array: int, axis: int, start: int, length: int, step: int = 1) -> int:
    return new.add(window, array, region=Region.along(new.nodes[array].type.shape, axis, start, length, step))


def _unstacked(new: Rewriter, array: int) -> list[int]:
    count, *shape = new.nodes[array].type.shape
    walks = Region.box((count, *shape)).walks[1:]
    return [new.add(window, array, region=Region((at, *[0] * len(shape)), walks)) for at in range(count)]


def _halved(new: Rewriter, array: int) -> int:
    return new.add(multiply, array, new.constant(0.5, new.nodes[array].type.dtype))


def _interleaved(new: Rewriter, rows: Sequence[int], axis: int, length: int) -> int:
    """Even and odd rows. Any that `length` has beyond those are left unset."""
    first = new.nodes[rows[0]]
    shape = Region.along(first.type.shape, axis, 0, length).shape
    regions = [Region.along(shape, axis, at, first.type.shape[axis], 2) for at in range(2)]
    return assembled(new, first._replace(type=first.type._replace(shape=shape)), zip(rows, regions, strict=True))
