"""Rules that simplify reads and writes of a part of an array, so that one through a view costs only its own size."""

from collections.abc import Sequence
from typing import NamedTuple

from bibun.ops import elementwise
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice, moved
from bibun.ops.gathering import INDEX, scatter
from bibun.ops.windows import Region, Walk, place, window
from bibun.tape.rewriting import Rewriter
from bibun.tape.tape import Node, constant

READS, WRITES = (window, dynamic_slice), (place, dynamic_update_slice)
_LOOK_AHEAD = 500


class Part(NamedTuple):
    """Where a node reads or writes: a region, and for some axes the node that shifts it."""

    region: Region
    shifts: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, node: Node) -> "Part":
        axes = node.params.get("axes", ())
        return cls(
            node.params["region"], tuple(zip(axes, node.operands[len(node.operands) - len(axes) :], strict=True))
        )

    def read(self, new: Rewriter, base: int) -> int:
        if not self.shifts:
            return new.add(window, base, region=self.region)
        axes, shifts = zip(*self.shifts, strict=True)
        return new.add(dynamic_slice, base, *shifts, region=self.region, axes=axes)

    def write(self, new: Rewriter, base: int, value: int, add: bool) -> int:
        if not self.shifts:
            return new.add(place, base, value, region=self.region, add=add)
        axes, shifts = zip(*self.shifts, strict=True)
        return new.add(dynamic_update_slice, base, value, *shifts, region=self.region, axes=axes, add=add)

    def is_parallel_to(self, other: "Part") -> bool:
        """Whether the two are either the same elements in the same order, or have none in common."""
        walked = {walk.axis for walk in self.region.walks}
        mine, theirs = dict(self.shifts), dict(other.shifts)
        return self.region.walks == other.region.walks and all(
            (self.region.start[axis], mine.get(axis)) == (other.region.start[axis], theirs.get(axis)) for axis in walked
        )

    def is_apart_from(self, other: "Part", nodes: Sequence[Node]) -> bool:
        """Whether the two have no element in common, as along some axis one ends before the other starts."""

        def span(part: Part, axis: int) -> tuple[int | None, int, int]:
            shift, distance = split_constant(nodes, dict(part.shifts).get(axis))
            reaches = [step * (n - 1) for along, step, n in part.region.walks if along == axis]
            start = part.region.start[axis] + distance
            return shift, start + sum(min(n, 0) for n in reaches), start + sum(max(n, 0) for n in reaches)

        spans = ((span(self, axis), span(other, axis)) for axis in range(len(self.region.start)))
        return any(a[0] == b[0] and (a[2] < b[1] or b[2] < a[1]) for a, b in spans)

    def inside(self, new: Rewriter, outer: "Part") -> "Part":
        """This part of the part `outer`, as a part of the whole."""
        through, start, shifts = outer.region.walks, list(outer.region.start), dict(outer.shifts)
        for (axis, step, _), first in zip(through, self.region.start, strict=True):
            start[axis] += step * first
        for own, shift in self.shifts:
            axis, step, _ = through[own]
            shift = new.add(elementwise.multiply, shift, new.constant(step, INDEX))
            shifts[axis] = new.add(elementwise.add, shifts[axis], shift) if axis in shifts else shift
        walks = tuple(Walk(through[own].axis, through[own].step * step, n) for own, step, n in self.region.walks)
        return Part(Region(tuple(start), walks), tuple(sorted(shifts.items())))


def split_constant(nodes: Sequence[Node], shift: int | None) -> tuple[int | None, int]:
    """A shift as another node plus a number."""
    distance = 0
    while shift is not None and (node := nodes[shift]).primitive in (elementwise.add, elementwise.subtract):
        first, second = node.operands
        if node.primitive is elementwise.add and nodes[first].primitive is constant:
            first, second = second, first
        if nodes[second].primitive is not constant or abs(term := int(nodes[second].params["value"])) >= 2**31:
            break
        shift, distance = first, distance + (term if node.primitive is elementwise.add else -term)
    return shift, distance


def fix_known_shifts(new: Rewriter, node: Node) -> int | None:
    if node.primitive not in (dynamic_slice, dynamic_update_slice):
        return None
    region, shifts = Part.of(node)
    known = {axis: value for axis, shift in shifts if (value := new.uniform(shift)) is not None}
    if not known:
        return None
    part = Part(moved(region, tuple(known), list(known.values())), tuple(s for s in shifts if s[0] not in known))
    if node.primitive is dynamic_slice:
        return part.read(new, node.operands[0])
    return part.write(new, node.operands[0], node.operands[1], node.params["add"])


def merge_reads(new: Rewriter, node: Node) -> int | None:
    """`a[i][j]` is `a[i, j]`, unless `a` has been updated since: its old value would then have to be kept whole."""
    if node.primitive not in READS:
        return None
    source, part = new.nodes[node.operands[0]], Part.of(node)
    if source.primitive not in READS or dynamic_slice not in (node.primitive, source.primitive):
        return None
    base = source.operands[0]
    for user in new.nodes[node.operands[0] : node.operands[0] + _LOOK_AHEAD]:
        if (user.primitive in (*WRITES, scatter) and user.operands[0] == base) or (
            user.primitive.has_body and base in user.operands and new.nodes[base].type in user.type
        ):
            return None
    return part.inside(new, Part.of(source)).read(new, base)


def forward_writes(new: Rewriter, node: Node) -> int | None:
    """A part that has just been written is what was written there."""
    if node.primitive not in READS:
        return None
    source, part = new.nodes[node.operands[0]], Part.of(node)
    if source.primitive in WRITES and not source.params["add"] and Part.of(source) == part:
        return source.operands[1]
    if node.primitive is dynamic_slice and (value := new.uniform(node.operands[0])) is not None:
        return new.full(value, node.type)
    return None


def merge_writes(new: Rewriter, node: Node) -> int | None:
    """A write through a view puts back the whole of that view. Write only what has changed in it."""
    if node.primitive not in WRITES or node.params["add"]:
        return None
    (base, value), part = node.operands[:2], Part.of(node)
    made, below = new.nodes[value], new.nodes[base]
    if below.primitive in WRITES and Part.of(below) == part and below.operands[1] == value and not below.params["add"]:
        return base
    if not (made.primitive in READS or made.primitive in WRITES or (made.primitive is elementwise.add and part.shifts)):
        return None
    old = part.read(new, base)
    if value == old:
        return base
    if made.primitive in WRITES and made.operands[0] == old:
        return Part.of(made).inside(new, part).write(new, base, made.operands[1], made.params["add"])
    if made.primitive is elementwise.add and old in made.operands:
        term = made.operands[made.operands[0] == old]
        return part.write(new, base, term, add=True) if new.nodes[term].type.shape == made.type.shape else None
    return None
