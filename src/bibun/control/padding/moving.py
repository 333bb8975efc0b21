"""Rules for the primitives that move elements. No padding may land among the actual ones, or lead outside an array."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.control.padding.replay import Padding, pads, unchanged
from bibun.ops.dynamic_slices import dynamic_slice, dynamic_update_slice
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX, gather, scatter
from bibun.ops.primitive import ArrayType, Shape, Value, zeros
from bibun.ops.shaping import as_dtype, as_order, as_shape, reshape
from bibun.ops.sizes import Size, is_same, lengths_in
from bibun.ops.windows import Region, concatenate, place, window
from bibun.tape.tape import Node

# Reshaping.


@pads(reshape)
def _reshape(padding: Padding, node: Node, types: Sequence[ArrayType], x: Value) -> Value:
    """Where a padded axis is merged into one before it, or split off, the actual elements have to close ranks."""
    old, new = ([n for n in shape if not is_same(n, 1)] for shape in (types[0].shape, node.type.shape))
    before, after = 1, 1
    while old and new and is_same(old[0], new[0]):
        before, old, new = before * padding.bound(old[0]), old[1:], new[1:]
    while old and new and is_same(old[-1], new[-1]):
        after, old, new = after * padding.bound(old[-1]), old[:-1], new[:-1]
    if not lengths_in((*old[1:], *new[1:])) or 0 in x.shape:
        return unchanged(padding, node, types, x)
    (old, left), (new, right) = _without_fixed_end(old), _without_fixed_end(new)
    common = math.gcd(left, right)
    rows = _old_positions(padding, (*old, left // common), (*new, right // common))
    table = as_order(as_shape(x, (before, math.prod(x.shape) // (before * after * common), after * common)), [1, 0, 2])
    return as_shape(as_order(gather(table, rows), [1, 0, 2]), padding.bound(node.type.shape))


def _without_fixed_end(shape: list[int]) -> tuple[list[int], int]:
    """The axes up to the last padded one, and the size of those after it."""
    end = max((axis + 1 for axis, n in enumerate(shape) if type(n) is Size), default=0)
    return shape[:end], math.prod(shape[end:])


def _old_positions(padding: Padding, old: Shape, new: Shape) -> Value:
    """For each element of the padded new shape, row by row, its place in the padded old one."""
    rank: Value = 0
    for axis, n in enumerate(new):
        positions = np.arange(padding.bound(n), dtype=INDEX).reshape(-1, *[1] * (len(new) - 1 - axis))
        rank = rank * padding.actual(n) + positions
    found, stride = 0, 1
    for n in old[:0:-1]:
        found, rank, stride = (
            found + rank % padding.actual(n) * stride,
            rank // padding.actual(n),
            stride * padding.bound(n),
        )
    found = found + np.minimum(rank, padding.bound(old[0]) - 1) * stride
    return as_shape(found, (math.prod(padding.bound(new)),))


# Regions.


class _Part(NamedTuple):
    """A region of a padded array, once `margins` are added in front of that array's axes."""

    region: Region
    shifts: dict[int, Value]
    margins: Shape

    @classmethod
    def of(cls, padding: Padding, region: Region, axes: Shape, shifts: Sequence[Value]) -> "_Part":
        """A start that depends on a length is a shift back from where it lies at the bounds. A walk that goes
        backwards from there takes as many steps as at the bounds, and needs the margin for them."""
        found, fixed = dict(zip(axes, shifts, strict=True)), padding.bound(region)
        margins = [0] * len(region.start)
        for walk in region.walks:
            if type(walk.length) is Size and walk.axis in found:
                padding.lengths.fail("a slice has both a computed start and a length that varies")
            if type(walk.length) is Size and walk.step < 0:
                margins[walk.axis] -= padding.bound(walk.step * (walk.length - 1))
        if lengths_in(walk.step for walk in region.walks):
            padding.lengths.fail("a slice has a step that varies")
        for axis, start in enumerate(region.start):
            if type(start) is Size:
                found[axis] = found.get(axis, 0) + padding.actual(start) - fixed.start[axis]
        moved = tuple(first + margin for first, margin in zip(fixed.start, margins, strict=True))
        return cls(fixed._replace(start=moved), dict(sorted(found.items())), tuple(margins))

    def read(self, x: Value) -> Value:
        return self._call(window, dynamic_slice, self._with_margins(x))

    def written(self, x: Value, part: Value, add: bool) -> Value:
        whole = self._call(place, dynamic_update_slice, self._with_margins(x), part, add=add)
        return window(whole, region=Region.box(x.shape, self.margins)) if any(self.margins) else whole

    def _with_margins(self, x: Value) -> Value:
        if not any(self.margins):
            return x
        shape = tuple(n + margin for n, margin in zip(x.shape, self.margins, strict=True))
        return place(zeros(ArrayType(shape, x.dtype)), x, region=Region.box(x.shape, self.margins), add=False)

    def _call(self, static: Any, dynamic: Any, *operands: Value, **params: Any) -> Value:
        if not self.shifts:
            return static(*operands, region=self.region, **params)
        shifts = [as_dtype(shift, INDEX) for shift in self.shifts.values()]
        return dynamic(*operands, *shifts, region=self.region, axes=tuple(self.shifts), **params)


@pads(window, dynamic_slice)
def _read(padding: Padding, node: Node, types: Any, x: Value, *shifts: Value) -> Value:
    return _Part.of(padding, node.params["region"], node.params.get("axes", ()), shifts).read(x)


@pads(place, dynamic_update_slice)
def _write(padding: Padding, node: Node, types: Sequence[ArrayType], base: Value, new: Value, *shifts: Value) -> Value:
    region, add = node.params["region"], node.params["add"]
    part = _Part.of(padding, region, node.params.get("axes", ()), shifts)
    spilling = [at for at in range(len(region.walks)) if not _ends_with_array(region, at, types[0].shape)]
    if (inside := padding.inside(region.shape, spilling)) is not None:
        new = where(inside, new, as_dtype(-0.0, base.dtype) if add else part.read(base))
    return part.written(base, new, add)


def _ends_with_array(region: Region, at: int, shape: Shape) -> bool:
    """Then this walk's padding meets only the array's."""
    axis, step, length = region.walks[at]
    is_alone = sum(walk.axis == axis for walk in region.walks) == 1
    return is_alone and step == 1 and is_same(region.start[axis] + length, shape[axis])


@pads(concatenate)
def _concatenate(padding: Padding, node: Node, types: Sequence[ArrayType], *parts: Value) -> Value:
    """Each part overwrites the padding of the one before it."""
    axis, lengths = node.params["axis"], [kind.shape[node.params["axis"]] for kind in types]
    if not lengths_in(lengths[:-1]):
        return unchanged(padding, node, types, *parts)
    whole = zeros(padding.bound(node.type))
    for x, kind, start in zip(parts, types, itertools.accumulate(lengths, initial=0), strict=False):
        region = Region.along(kind.shape, axis, start, kind.shape[axis])
        whole = _Part.of(padding, region, (), ()).written(whole, x, add=False)
    return whole


# Arrays of indices.


@pads(gather)
def _gather(padding: Padding, node: Node, types: Sequence[ArrayType], x: Value, index: Value) -> Value:
    return gather(x, padding.masked(index, types[1].shape, 0))


@pads(scatter)
def _scatter(padding: Padding, node: Node, types: Sequence[ArrayType], base: Value, index: Value, rows: Value) -> Value:
    """The padding adds nothing to the first row, or is written to a spare one."""
    shape = types[1].shape
    if node.params["add"] or not lengths_in(shape):
        rows = padding.masked(rows, types[2].shape, -0.0, range(len(shape)))
        return unchanged(padding, node, types, base, padding.masked(index, shape, 0), rows)
    longer = concatenate(base, zeros(ArrayType((1, *base.shape[1:]), base.dtype)), axis=0)
    written = scatter(longer, padding.masked(index, shape, base.shape[0]), rows, add=False)
    return window(written, region=Region.box(base.shape))
