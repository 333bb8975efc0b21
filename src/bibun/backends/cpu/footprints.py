"""Dependence analysis: which bytes each shard of a step accesses, and whether two shards may overlap."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from bibun.backends.cpu.kernel import Kernel
from bibun.lowering.memory import Branch, Buffer, Launch, Repeat, Step, View, blocks_of, shards_of
from bibun.ops.primitive import Shape

_EVERYTHING = 1 << 60


class Footprint(NamedTuple):
    """The bytes at `start`, plus each stride any number of times below its count."""

    start: int
    walks: tuple[tuple[int, int], ...]


class MemoryEffect(NamedTuple):
    buffer: Buffer
    offset: int
    shards: tuple[Footprint, ...]
    writes: bool


def effects_of(step: Step) -> list[MemoryEffect]:
    """What a step reads and writes. A step that is no kernel is taken to write the whole of each of its buffers."""
    if isinstance(step, Launch):
        patterns = _patterns(step.kernel)
        return [
            MemoryEffect(view.buffer, view.offset * view.dtype.itemsize, *pattern)
            for view, pattern in zip(step.views, patterns, strict=True)
            if view.buffer.contents is None
        ]
    inner = [effect for block in blocks_of(step) for each in block for effect in effects_of(each)]
    if isinstance(step, Repeat):
        cursors = {buffer: (view, stride) for buffer, view, stride in step.cursors}
        return [
            _swept(effect, step.count, *cursors[effect.buffer]) if effect.buffer in cursors else effect
            for effect in inner
        ]
    whole = (Footprint(-_EVERYTHING, ((1, 2 * _EVERYTHING),)),) * shards_of(step)
    views = [step.flag] if isinstance(step, Branch) else getattr(step, "views", [])
    return inner + [MemoryEffect(view.buffer, 0, whole, True) for view in views]


@functools.lru_cache(maxsize=8192)
def shards_overlap(one: Sequence[Footprint], other: Sequence[Footprint], distance: int) -> bool:
    """Whether two different shards may access one byte, with `other` shifted by `distance` bytes."""
    other = [each._replace(start=each.start + distance) for each in other]
    if not _intersect(_hull(one), _hull(other)):
        return False
    pairs: Iterable[tuple[int, int]] = itertools.product(range(len(one)), range(len(other)))
    if len(_gaps(one) | _gaps(other)) == 1 and _are_alike(one[:-1]) and _are_alike(other[:-1]):
        # For evenly spaced shards only the difference of their numbers matters, but the last may be short.
        ends = [{0} if _are_alike(each) else {0, len(each) - 1} for each in (one, other)]
        pairs = itertools.chain(
            itertools.product(ends[0], range(len(other))), itertools.product(range(len(one)), ends[1])
        )
    return any(s != t and _intersect(one[s], other[t]) for s, t in pairs)


def _hull(footprints: Sequence[Footprint]) -> Footprint:
    start = min(each.start for each in footprints)
    last = max(each.start + sum(stride * (count - 1) for stride, count in each.walks) for each in footprints)
    return Footprint(start, ((1, last - start + 1),))


def _gaps(footprints: Sequence[Footprint]) -> set[int]:
    return {b.start - a.start for a, b in itertools.pairwise(footprints)}


def _are_alike(footprints: Sequence[Footprint]) -> bool:
    return all(each.walks == footprints[0].walks for each in footprints)


@functools.lru_cache(maxsize=2048)
def _patterns(kernel: Kernel) -> list[tuple[tuple[Footprint, ...], bool]]:
    written = {store.access_id for store in kernel.stores}
    patterns = []
    for access_id, (dtype, loop_strides, indirect) in enumerate(kernel.accesses):
        if not indirect:
            strides = [move * dtype.itemsize for move in loop_strides]
            shards = tuple(_footprint(kernel, shard, strides, dtype.itemsize) for shard in range(kernel.shards))
        else:
            shards = (Footprint(-_EVERYTHING, ((1, 2 * _EVERYTHING),)),) * kernel.shards
        patterns.append((shards, access_id in written))
    return patterns


def _footprint(kernel: Kernel, shard: int, strides: list[int], itemsize: int) -> Footprint:
    start, lengths = 0, list(kernel.for_shard(shard).lengths)
    if kernel.shards > 1:
        loop = kernel.outer[0]
        first, last = (min(trip * kernel.step(loop), lengths[loop]) for trip in kernel.bounds(shard))
        start, lengths[loop] = first * strides[loop], last - first
    return _extended(Footprint(start, ((1, itemsize),)), strides, tuple(lengths))


def _extended(footprint: Footprint, strides: Sequence[int], counts: Shape) -> Footprint:
    walks = [(stride, count) for stride, count in zip(strides, counts, strict=True) if stride and count > 1]
    start = footprint.start + sum(min(stride, 0) * (count - 1) for stride, count in walks)
    return Footprint(start, (*footprint.walks, *((abs(stride), count) for stride, count in walks)))


def _swept(effect: MemoryEffect, count: int, first: View, stride: int) -> MemoryEffect:
    size = first.dtype.itemsize
    shards = tuple(_extended(each, [stride * size], (count,)) for each in effect.shards)
    return MemoryEffect(first.buffer, effect.offset + first.offset * size, shards, effect.writes)


def _intersect(a: Footprint, b: Footprint) -> bool:
    """Conservative. They are disjoint if their intervals are, either outright or modulo one of their strides."""
    for modulus in {4 * _EVERYTHING, *(stride for stride, _ in a.walks + b.walks)}:
        a_span, b_span = (sum(s * (n - 1) for s, n in each.walks if s % modulus) for each in (a, b))
        gap = (b.start - a.start) % modulus
        if gap > a_span and gap + b_span < modulus:
            return False
    return True
