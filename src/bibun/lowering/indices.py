"""Which element of an array a loop nest touches at each step. Views only change this, so they cost nothing."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from bibun.ops.primitive import Shape
from bibun.ops.shaping import broadcast, reshape, transpose
from bibun.ops.windows import Region, window
from bibun.tape.tape import Node

VIEWS = (reshape, transpose, broadcast, window)


class Coordinate(NamedTuple):
    """`start`, plus a step times the counter of each of some loops."""

    start: int = 0
    steps: tuple[tuple[int, int], ...] = ()
    """Pairs of a loop and its step."""


Index: TypeAlias = tuple[Coordinate, ...]


def along(loop: int) -> Coordinate:
    return Coordinate(0, ((loop, 1),))


def identity(shape: Shape, first: int = 0) -> Index:
    """A new loop for each axis that is longer than one, numbered from `first`."""
    loops = iter(range(first, first + len(shape)))
    return tuple(Coordinate() if n == 1 else along(next(loops)) for n in shape)


def loops_of(index: Index) -> list[int]:
    return [loop for coordinate in index for loop, _ in coordinate.steps]


def visits_each_once(index: Index, shape: Shape, lengths: Sequence[int]) -> bool:
    """Whether each axis is walked from end to end by one loop of its own."""
    return all(
        n == 1 or (start == 0 and len(steps) == 1 and steps[0][1] == 1 and lengths[steps[0][0]] == n)
        for (start, steps), n in zip(index, shape, strict=True)
    )


def outermost_loop(at: Coordinate, length: int, lengths: Sequence[int]) -> int | None:
    """The loop whose first half of steps stays in the first half of an axis, and so on, if there is one."""
    if at.start == 0 and all(step > 0 for _, step in at.steps):
        return next((loop for loop, step in at.steps if step * lengths[loop] == length), None)
    return None


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The index into an operand of `shape` that is broadcast to what `index` walks."""
    return tuple(
        [Coordinate() if n == 1 else at for at, n in zip(index[len(index) - len(shape) :], shape, strict=True)]
    )


def region_index(index: Index, region: Region) -> Index:
    """The index into a whole array, given the index into a region of it."""
    return tuple(
        _combine(start, [(at, walk.step) for at, walk in zip(index, region.walks, strict=True) if walk.axis == axis])
        for axis, start in enumerate(region.start)
    )


def through(view: Node, shape: Shape, index: Index) -> Index | None:
    """The index into a view's operand, of `shape`; or None for a reshape that merges axes, which needs a layout."""
    if view.primitive is broadcast:
        return broadcast_index(index, shape)
    if view.primitive is transpose:
        return tuple(index[view.params["axes"].index(axis)] for axis in range(len(shape)))
    if view.primitive is window:
        return region_index(index, view.params["region"])
    pieces = [(at, n) for at, n in zip(index, view.type.shape, strict=True) if n != 1]
    result = []
    for n in reversed(shape):
        covered, parts = 1, []
        while covered < n:
            at, length = pieces.pop()
            parts.append((at, covered))
            covered *= length
        if covered != n:
            return None
        result.append(_combine(0, parts))
    return tuple(reversed(result))


def address(index: Index, strides: Sequence[int], loops: int) -> tuple[int, Shape]:
    """The offset of the first element, and how far each loop moves from it."""
    offset, loop_strides = 0, [0] * loops
    for (start, steps), stride in zip(index, strides, strict=True):
        offset += start * stride
        for loop, step in steps:
            loop_strides[loop] += step * stride
    return offset, tuple(loop_strides)


def _combine(start: int, parts: Iterable[tuple[Coordinate, int]]) -> Coordinate:
    steps: list[tuple[int, int]] = []
    for at, scale in parts:
        start += at.start * scale
        steps += [(loop, step * scale) for loop, step in at.steps]
    return Coordinate(start, tuple(steps))
