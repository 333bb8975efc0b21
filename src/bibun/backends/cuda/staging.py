"""Plans one member's way through a region: what lies in its block's shared memory, and where its threads must meet."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bibun.backends.cuda.grids import FusedRegion, Grid, Place, Stage
from bibun.backends.cuda.scheduling import in_one_block
from bibun.codegen.elements import StridedAccess
from bibun.lowering.memory import Buffer, Launch, View
from bibun.lowering.nest import Operation, Store
from bibun.tape.tape import Site

_VECTOR_BYTES = 16
_MOST_OPERANDS = 500
_MOST_THREADS, _RESULTS_A_THREAD = 256, 8


class Slice(NamedTuple):
    """Where an access starts for the first member, and how much further for each next one, in elements."""

    buffer: Buffer
    offset: int
    stride: int


class Share(NamedTuple):
    """One member's share of a kernel, with a slice for each access."""

    grid: Grid
    slices: list[Slice]
    site: Site | None

    def reach(self, access_id: int) -> range:
        """The elements among which the first member's lie."""
        pairs = zip(self.grid.lengths, self.grid.accesses[access_id].loop_strides, strict=True)
        moves, first = [(n - 1) * stride for n, stride in pairs], self.slices[access_id].offset
        return range(first + sum(min(x, 0) for x in moves), first + sum(max(x, 0) for x in moves) + 1)

    def size(self, access_id: int) -> int:
        """In bytes."""
        return len(self.reach(access_id)) * self.grid.accesses[access_id].dtype.itemsize


def staged(parts: Sequence[Share], count: int, private: Collection[Buffer], shared_bytes: int) -> Launch | None:
    """The parts as one kernel, if they fit a block. No other kernel uses the `private` buffers."""
    parts, copies = _with_copies(parts, private)
    shared = [*dict.fromkeys(x.buffer for part in parts for x in part.slices if x.buffer in private), *copies]
    for buffer in shared:
        parts = _padded(parts, buffer)
    phases = _phases(parts)
    starts, size = _layout(phases, shared)
    if size > shared_bytes:
        return None
    results = max(math.prod(part.grid.lengths[loop] for loop in part.grid.parallel) for part in parts)
    threads = min(1 << max(results // _RESULTS_A_THREAD, 32).bit_length() - 1, _MOST_THREADS)
    operands: dict[View, int] = {}

    def stage(part: Share) -> Stage:
        places = []
        for (buffer, offset, stride), access in zip(part.slices, part.grid.accesses, strict=True):
            if buffer in starts:
                places.append(Place(None, starts[buffer] + offset * access.dtype.itemsize))
            else:
                operand = operands.setdefault(View(buffer, access.dtype, (), (), offset), len(operands))
                places.append(Place(operand, stride * access.dtype.itemsize))
        stays = all(places[access_id].operand is None for access_id in part.grid.written)
        return Stage(in_one_block(part.grid, threads, stays), tuple(places))

    region = FusedRegion(tuple(tuple(map(stage, phase)) for phase in phases), count, threads, size)
    return Launch(region, list(operands), parts[-1].site) if len(operands) <= _MOST_OPERANDS else None


def _with_copies(parts: Sequence[Share], private: Collection[Buffer]) -> tuple[list[Share], list[Buffer]]:
    """A product reads each element of its factors many times, so those are first copied to shared memory."""
    result, made = [], []
    current: dict[tuple[Buffer, int, range], Buffer] = {}
    for part in parts:
        grid, slices = part.grid, list(part.slices)
        written = {slices[access_id].buffer for access_id in part.grid.written}
        for access_id in sorted({grid.operations[n].detail for n in grid.term if grid.operations[n].name == "load"}):
            access, (buffer, offset, stride), reach = grid.accesses[access_id], slices[access_id], part.reach(access_id)
            is_reused = any(grid.lengths[loop] > 1 and not access.loop_strides[loop] for loop in grid.parallel)
            if not is_reused or len(reach) == 1 or buffer in private or buffer in written or access.indirect:
                continue
            if (key := (buffer, stride, reach)) not in current:
                made.append(current.setdefault(key, Buffer()))
                ends = [Slice(buffer, reach.start, stride), Slice(current[key], 0, 0)]
                result.append(Share(_copying(len(reach), access), ends, part.site))
            slices[access_id] = Slice(current[key], offset - reach.start, 0)
        result.append(part._replace(slices=slices))
        current = {key: copy for key, copy in current.items() if key[0] not in written}
    return result, made


def _copying(length: int, access: StridedAccess) -> Grid:
    load, ends = Operation("load", (), access.dtype, 0), (StridedAccess(access.dtype, (1,)),) * 2
    return Grid((length,), (load,), (Store(0, 1),), ends, (0,), (), (), (), (), False, 1, 1, False)


def _padded(parts: list[Share], buffer: Buffer) -> list[Share]:
    """With a gap after each row of the buffer, so that threads which read different rows use different banks."""
    factors = [
        (stride, access.dtype.itemsize)
        for part in parts
        for access, each in zip(part.grid.accesses, part.slices, strict=True)
        for length, stride in zip(part.grid.lengths, access.loop_strides, strict=True)
        if each.buffer is buffer and length > 1 and stride > 1 and part.grid.term
    ]
    row, itemsize = min(factors, default=(1, 1))
    if row * itemsize % (2 * _VECTOR_BYTES):
        return parts
    padded = [_with_gaps(part, buffer, row, _VECTOR_BYTES // itemsize) for part in parts]
    return [part for part in padded if part] if all(padded) else parts


def _with_gaps(part: Share, buffer: Buffer, row: int, gap: int) -> Share | None:
    """None if an access would not have even strides then."""
    grid, slices = part.grid, list(part.slices)
    chosen = [access_id for access_id, each in enumerate(slices) if each.buffer is buffer]
    for access_id in chosen:
        for loop, stride in enumerate(grid.accesses[access_id].loop_strides):
            if 0 < stride < row < stride * grid.lengths[loop] and not grid.lengths[loop] % (row // stride):
                grid = grid.split(loop, row // stride)
    accesses = list(grid.accesses)
    for access_id in chosen:
        offset, strides = slices[access_id].offset, accesses[access_id].loop_strides
        moves = [(n - 1) * stride for n, stride in zip(grid.lengths, strides, strict=True) if stride % row]
        if min(moves, default=0) < 0 or offset % row + sum(moves) >= row:
            return None
        slices[access_id] = slices[access_id]._replace(offset=offset + offset // row * gap)
        accesses[access_id] = accesses[access_id]._replace(loop_strides=tuple(x + x // row * gap for x in strides))
    return part._replace(grid=grid._replace(accesses=tuple(accesses)), slices=slices)


def _phases(parts: Sequence[Share]) -> list[list[Share]]:
    """Each part runs as soon as it may. A barrier stands between phases."""
    phases: dict[int, list[Share]] = defaultdict(list)
    readable: dict[Buffer, int] = defaultdict(int)
    writable: dict[Buffer, int] = defaultdict(int)
    for part in parts:
        used, written = {x.buffer for x in part.slices}, {part.slices[n].buffer for n in part.grid.written}
        phase = max(*map(readable.__getitem__, used), *map(writable.__getitem__, written))
        phases[phase].append(part)
        readable.update(dict.fromkeys(written, phase + 1))
        writable.update({buffer: max(writable[buffer], phase + 1) for buffer in used})
    return [phases[phase] for phase in sorted(phases)]


def _layout(phases: Sequence[Sequence[Share]], buffers: Sequence[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's start in shared memory, and the bytes in all. The largest go first, each as low as it can."""
    sizes, times = dict.fromkeys(buffers, 0), defaultdict(list)
    for time, phase in enumerate(phases):
        for part in phase:
            for access_id, (buffer, _, _) in enumerate(part.slices):
                if buffer in sizes:
                    end = part.reach(access_id).stop * part.grid.accesses[access_id].dtype.itemsize
                    sizes[buffer] = max(sizes[buffer], -(-end // _VECTOR_BYTES) * _VECTOR_BYTES)
                    times[buffer].append(time)
    starts: dict[Buffer, int] = {}
    for buffer in sorted(buffers, key=lambda each: -sizes[each]):
        start, (first, *_), last = 0, times[buffer], times[buffer][-1]
        for other in sorted(starts, key=starts.__getitem__):
            if times[other][0] <= last and first <= times[other][-1] and starts[other] < start + sizes[buffer]:
                start = max(start, starts[other] + sizes[other])
        starts[buffer] = start
    return starts, max((starts[each] + sizes[each] for each in buffers), default=0)
