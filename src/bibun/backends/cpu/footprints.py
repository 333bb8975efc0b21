"""Which bytes each part of a step touches, and whether two parts may touch the same ones."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from bibun.backends.cpu.kernel import Kernel
from bibun.lowering.memory import Branch, Buffer, Launch, Repeat, Step, View, blocks_of
from bibun.ops.primitive import Shape

_EVERYTHING = 1 << 60


class Footprint(NamedTuple):
    """The bytes at `start`, plus each stride any number of times below its count."""

    start: int
    walks: tuple[tuple[int, int], ...]


class Touch(NamedTuple):
    buffer: Buffer
    offset: int
    parts: tuple[Footprint, ...]
    writes: bool


def touches(step: Step) -> list[Touch]:
    """What a step touches. Of a step that is no kernel, assume that one part writes every buffer that it names."""
    if isinstance(step, Launch):
        patterns = _patterns(step.kernel)
        return [
            Touch(view.buffer, view.offset * view.dtype.itemsize, *pattern)
            for view, pattern in zip(step.views, patterns, strict=True)
            if view.buffer.contents is None
        ]
    inner = [touch for block in blocks_of(step) for each in block for touch in touches(each)]
    if isinstance(step, Repeat):
        cursors = {buffer: (view, stride) for buffer, view, stride in step.cursors}
        return [
            _swept(touch, step.count, *cursors[touch.buffer]) if touch.buffer in cursors else touch for touch in inner
        ]
    whole = (Footprint(-_EVERYTHING, ((1, 2 * _EVERYTHING),)),)
    views = [step.flag] if isinstance(step, Branch) else getattr(step, "views", [])
    return inner + [Touch(view.buffer, 0, whole, True) for view in views]


@functools.lru_cache(maxsize=8192)
def cross(one: Sequence[Footprint], other: Sequence[Footprint], distance: int) -> bool:
    """Whether different parts may touch one byte, where the other's footprints lie `distance` further on."""
    other = [each._replace(start=each.start + distance) for each in other]
    if not _meet(_hull(one), _hull(other)):
        return False
    if len(_spacings(one) | _spacings(other)) == 1 and _are_alike(one) and _are_alike(other):
        # Evenly spaced parts meet or not by how many lie between them, which spares trying every pair.
        return any(_meet(one[0], b) for b in other[1:]) or any(_meet(a, other[0]) for a in one[1:])
    return any(s != t and _meet(a, b) for (s, a), (t, b) in itertools.product(enumerate(one), enumerate(other)))


def _hull(footprints: Sequence[Footprint]) -> Footprint:
    start = min(each.start for each in footprints)
    last = max(each.start + sum(stride * (count - 1) for stride, count in each.walks) for each in footprints)
    return Footprint(start, ((1, last - start + 1),))


def _spacings(footprints: Sequence[Footprint]) -> set[int]:
    return {b.start - a.start for a, b in itertools.pairwise(footprints)}


def _are_alike(footprints: Sequence[Footprint]) -> bool:
    return all(each.walks == footprints[0].walks for each in footprints)


@functools.lru_cache(maxsize=2048)
def _patterns(kernel: Kernel) -> list[tuple[tuple[Footprint, ...], bool]]:
    written = {store.port for store in kernel.stores}
    patterns = []
    for port, (dtype, moves, via, _) in enumerate(kernel.accesses):
        if via is None:
            strides = [move * dtype.itemsize for move in moves]
            parts = tuple(_footprint(kernel, part, strides, dtype.itemsize) for part in range(kernel.parts))
        else:
            parts = (Footprint(-_EVERYTHING, ((1, 2 * _EVERYTHING),)),) * kernel.parts
        patterns.append((parts, port in written))
    return patterns


def _footprint(kernel: Kernel, part: int, strides: list[int], itemsize: int) -> Footprint:
    start, lengths = 0, list(kernel.lengths)
    if kernel.parts > 1:
        loop = kernel.outer[0]
        first, last = (min(trip * kernel.step(loop), lengths[loop]) for trip in kernel.bounds(part))
        start, lengths[loop] = first * strides[loop], last - first
    return _extended(Footprint(start, ((1, itemsize),)), strides, tuple(lengths))


def _extended(footprint: Footprint, strides: Sequence[int], counts: Shape) -> Footprint:
    walks = [(stride, count) for stride, count in zip(strides, counts, strict=True) if stride and count > 1]
    start = footprint.start + sum(min(stride, 0) * (count - 1) for stride, count in walks)
    return Footprint(start, (*footprint.walks, *((abs(stride), count) for stride, count in walks)))


def _swept(touch: Touch, count: int, first: View, stride: int) -> Touch:
    size = first.dtype.itemsize
    parts = tuple(_extended(each, [stride * size], (count,)) for each in touch.parts)
    return Touch(first.buffer, touch.offset + first.offset * size, parts, touch.writes)


def _meet(a: Footprint, b: Footprint) -> bool:
    """They are apart if they are as intervals, or as intervals modulo one of their strides."""
    for modulus in {4 * _EVERYTHING, *(stride for stride, _ in a.walks + b.walks)}:
        a_span, b_span = (sum(s * (n - 1) for s, n in each.walks if s % modulus) for each in (a, b))
        gap = (b.start - a.start) % modulus
        if gap > a_span and gap + b_span < modulus:
            return False
    return True
