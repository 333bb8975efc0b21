"""Places a program's buffers in one arena, where those that are never needed at the same time share memory."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from bibun.lowering.memory import Buffer, Step, blocks_of, views_of

ALIGNMENT = 64
CACHED = 1 << 20
"""A buffer up to this size is reused only by one that is sharded alike, so each cache line stays on its core."""


def plan_arena(steps: Sequence[Step]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset in bytes, and the arena's size."""
    starting, ending = defaultdict(list), defaultdict(list)
    for buffer, (first, last) in _lifetimes(steps).items():
        starting[first].append(buffer)
        ending[last].append(buffer)
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []
    spare: dict[tuple[int, int | None], list[int]] = defaultdict(list)
    size = 0
    for time in sorted({*starting, *ending}):
        for buffer in starting[time]:
            need = _padded(buffer)
            if like := spare[need, buffer.shard_stride]:
                offsets[buffer] = like.pop()
                continue
            gap = min((gap for gap in gaps if gap[1] - gap[0] >= need), key=lambda gap: gap[1] - gap[0], default=None)
            if buffer.size <= CACHED:
                offsets[buffer], size = size, size + need
            elif gap is None:
                offsets[buffer] = gaps.pop()[0] if gaps and gaps[-1][1] == size else size
                size = offsets[buffer] + need
            else:
                offsets[buffer], at = gap[0], gaps.index(gap)
                gaps[at : at + 1] = [(gap[0] + need, gap[1])] * (gap[0] + need < gap[1])
        for buffer in ending[time]:
            if buffer.size <= CACHED:
                spare[_padded(buffer), buffer.shard_stride].append(offsets[buffer])
            else:
                _release(gaps, offsets[buffer], offsets[buffer] + _padded(buffer))
    return offsets, size


def gap_after(size: int) -> int:
    """The padding after one shard's memory. A core's prefetcher runs far past its end, and would steal the next's."""
    return min(max(-(-size // 1024) * 2048, 4096), 32768) + ALIGNMENT


def _padded(buffer: Buffer) -> int:
    # One line more than it needs: buffers of a power-of-two size would otherwise compete for the same cache sets.
    return -(-buffer.size // ALIGNMENT) * ALIGNMENT + (gap_after(buffer.size) if buffer.shard_stride else ALIGNMENT)


def _release(gaps: list[tuple[int, int]], start: int, stop: int) -> None:
    at = bisect.bisect(gaps, (start, stop))
    if at < len(gaps) and gaps[at][0] == stop:
        stop = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        at -= 1
        start = gaps.pop(at)[0]
    gaps.insert(at, (start, stop))


def _lifetimes(steps: Sequence[Step]) -> dict[Buffer, list[int]]:
    """The first and the last moment at which each arena buffer is needed."""
    lives: dict[Buffer, list[int]] = {}
    now = 0

    def visit(block: Sequence[Step]) -> set[Buffer]:
        nonlocal now
        touched: set[Buffer] = set()
        for step in block:
            now += 1
            began = now
            own = [view.buffer for view in views_of(step) if view.buffer.in_arena]
            for buffer in own:
                lives.setdefault(buffer, [now, now])
            inside = set(own).union(*map(visit, blocks_of(step)))
            # What was there before a loop is needed again on its next round.
            for buffer in inside:
                if lives[buffer][0] <= began:
                    lives[buffer][1] = now
            touched |= inside
        return touched

    visit(steps)
    return lives
