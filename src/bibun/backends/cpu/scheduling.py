"""Schedules a loop nest for a CPU: the vectorised loop, array layouts, register tiles, loop order and threads."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bibun.backends.cpu import blocking, costs, parallelism
from bibun.backends.cpu.gram import is_gram
from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.passes import in_passes
from bibun.codegen.elements import StridedAccess
from bibun.codegen.elementwise import is_long
from bibun.codegen.machine import Machine
from bibun.codegen.support import has_kernel
from bibun.lowering.arena import gap_after
from bibun.lowering.indices import address, loops_of
from bibun.lowering.memory import Shortfall
from bibun.lowering.nest import BufferAccess, LoopNest, Schedule
from bibun.lowering.sharding import FORK_CYCLES, REMOTE_BYTE_CYCLES
from bibun.ops.primitive import Shape
from bibun.tape.tape import Node, Tape

TRANSPOSE_BLOCK = 8
_OWN_CACHE = 768 * 1024
_WORTH_MORE_CODE = 2000
_LONG_ROW = 24
"""The elements from which a row is worth vectorising along."""
_SAME_SETS = 16384
"""A walk in multiples of so many bytes meets only a few sets of the second-level cache."""
_STREAMED = 20
"""The bytes that a core moves in a cycle, once they no longer fit its own cache."""


@dataclass(frozen=True)
class CpuScheduler:
    machine: Machine
    threads: int
    blocks_sums = True

    def is_native(self, node: Node, tape: Tape) -> bool:
        return has_kernel(node, tape) and not is_gram(node, tape)

    def schedule(self, nest: LoopNest) -> Schedule:
        return _schedule(nest, self.machine, self.threads)


@functools.lru_cache(maxsize=2048)
def _schedule(nest: LoopNest, machine: Machine, threads: int) -> Schedule:
    nest = parallelism.sharded_like_its_input(nest, threads) if threads > 1 else nest
    order = sorted(_natural_order(nest), key=lambda loop: loop != nest.shard_loop)
    # A scatter's index loops cannot be vectorised, as two lanes might write one element; nor can a prefix sum.
    barred = [
        loop
        for store in nest.stores
        for _, via in nest.accesses[store.access_id].indirect
        for loop in loops_of(nest.accesses[via].at)
    ]
    barred += nest.reduced * any(operation.name == "cumsum" for operation in nest.operations)
    vectors: list[int | None] = [
        loop for loop in reversed(order) if loop not in (*barred, nest.shard_loop) and nest.lengths[loop] > 1
    ]
    options = [_vectorised(nest, order, vector, machine, threads) for vector in (*vectors, None)]
    _, strides, kernel, ordered = min(options, key=lambda option: option[0])
    kernel = blocking.blocked(_interleaved(kernel), ordered, machine, threads)
    size = (
        sum(math.prod(access.shape) * access.dtype.itemsize for access in nest.accesses if loops_of(access.at))
        / kernel.shards
    )
    if size > _OWN_CACHE:
        kernel = kernel._replace(cycles=max(kernel.cycles, min(size, 8 * math.prod(kernel.lengths)) / _STREAMED))
    if nest.shard_loop is None:
        # An array that is first copied into another layout puts no constraint on the sharding.
        shard_strides = [
            access.shard_stride if own == access.strides else None
            for access, own in zip(nest.accesses, strides, strict=True)
        ]
        # The second stages of split reductions run back to back at the end of the tape, so they share one fork.
        is_second = any(access.is_sharded for access in nest.accesses)
        kernel = parallelism.parallelized(
            kernel, ordered, shard_strides, threads, FORK_CYCLES / 4 if is_second else 1.5 * FORK_CYCLES
        )
    kernel = in_passes(kernel._replace(prefetched=_prefetched_accesses(kernel)), machine)
    return Schedule(strides, kernel, tuple(parallelism.shard_stride_of(kernel, access) for access in kernel.accesses))


def _interleaved(kernel: Kernel) -> Kernel:
    """Take several vectors a step, where one alone would leave the processor waiting on `exp` or the like."""
    names = [operation.name for operation in kernel.operations]
    long_chains, vector = sum(map(is_long, names)), kernel.vector
    if (
        vector is None
        or not 0 < long_chains < 4
        or any(step > kernel.lanes or (step > 1 and loop != vector) for loop, step in kernel.tile)
    ):
        return kernel
    if kernel.cycles < _WORTH_MORE_CODE or any(
        access.loop_strides[vector] not in (0, 1)
        or any(any(kernel.accesses[via].loop_strides) for _, via in access.indirect)
        for access in kernel.accesses
    ):
        return kernel
    lanes = kernel.lanes * min(
        4 if long_chains == 1 else 2, 1 << (max(kernel.lengths[vector] // kernel.lanes, 1).bit_length() - 1)
    )
    return kernel._replace(
        lanes=lanes, tile=tuple((loop, lanes if loop == vector else step) for loop, step in kernel.tile)
    )


def _prefetched_accesses(kernel: Kernel) -> Shape:
    """The arrays whose lines a product should fetch while it multiplies, so that its epilogue does not wait."""
    vector = kernel.vector
    if (
        kernel.blocks
        or len(kernel.tile) != 2
        or len(kernel.inner) != 1
        or vector not in kernel.outer
        or kernel.trips(kernel.inner[0]) < 32
    ):
        return ()
    access_ids = [
        access_id
        for access_id, (_, loop_strides, indirect) in enumerate(kernel.accesses)
        if not indirect
        and loop_strides[vector] == 1
        and loop_strides[kernel.tile[0][0]]
        and not loop_strides[kernel.inner[0]]
    ]
    size = math.prod(kernel.lengths[loop] for loop in kernel.outer) / kernel.shards
    if size * sum(kernel.accesses[access_id].dtype.itemsize for access_id in access_ids) < _OWN_CACHE:
        return ()
    # State that is updated in place is both loaded and stored; prefetch it once.
    written = tuple(store.access_id for store in kernel.stores if store.access_id in access_ids)
    return written if len(written) > 1 else tuple(access_ids)


def _natural_order(nest: LoopNest) -> list[int]:
    """The loops from the outermost, in the memory order of an array that all of them index."""
    loops = list(range(len(nest.lengths)))
    if nest.ordered and not nest.stores[0].accumulates:  # Overlapping writes must keep their order.
        return loops
    for wanted in (loops, [loop for loop in loops if loop not in nest.reduced]):
        for access in nest.accesses:
            loop_strides = access.strides and address(access.at, access.strides, len(loops))[1]
            if loop_strides and all(loop_strides[loop] for loop in wanted):
                return sorted(loops, key=lambda loop: -abs(loop_strides[loop]))
    known = [address(access.at, access.strides, len(loops))[1] for access in nest.accesses if access.strides]
    return sorted(
        loops,
        key=lambda loop: (1, -max(abs(each[loop]) for each in known)) if loop in nest.reduced and known else (0, 0),
    )


def _vectorised(
    nest: LoopNest, order: list[int], vector: int | None, machine: Machine, threads: int
) -> tuple[float, tuple[Shape, ...], Kernel, list[int]]:
    """The cost of vectorising one loop; with the layouts, the kernel and the loops that must stay in order."""
    # A load that partly overlaps the last store defeats store forwarding, so such a loop is moved outwards.
    neighbours = [loops_of((at,)) for at in nest.accesses[nest.stores[0].access_id].at if vector in loops_of((at,))]
    stalling = neighbours[0] if neighbours and vector in nest.ordered else []
    order = sorted(
        order, key=lambda loop: 3 if loop == vector else 1 if loop in stalling else 2 * (loop not in order[:2])
    )
    written = {store.access_id for store in nest.stores}
    is_copy = len(nest.operations) == 1 and len(nest.accesses) == 2 and not nest.stores[0].accumulates
    multiplies = any(operation.name == "dot" for operation in nest.operations)
    strides, copying = [], 0.0
    for number, access in enumerate(nest.accesses):
        own = access.strides
        if own is None:
            own = _new_layout(access, order, padded=multiplies)
            long = [axis for axis in access.preferred or () if access.shape[axis] > 1]
            if own[long[-1]] != 1 if long else _is_turned(access, own):  # Its reader will have to turn it.
                copying += math.prod(access.shape) * costs.TRANSPOSE
        elif not is_copy and (turned := _transposed_strides(access, vector)) is not None:
            # Is a copy cheaper than gathering or scattering each time?
            size = math.prod(access.shape)
            streams = size * access.dtype.itemsize > 2 * _OWN_CACHE
            crosses = threads > 1 and size > 4096 and not (access.is_sharded and nest.shard_loop is not None)
            copy = (
                40 + size * (costs.TRANSPOSE + (crosses or streams) * access.dtype.itemsize * REMOTE_BYTE_CYCLES / 2)
            ) * (access.copy_weight or 0)
            touches = math.prod(n for loop, n in enumerate(nest.lengths) if multiplies or loop in loops_of(access.at))
            is_shuffled = address(access.at, own, len(order))[1][vector or 0] in (2, -1) and not access.indirect
            each = costs.SCATTER if number in written else costs.TRANSPOSE if is_shuffled else costs.GATHER
            if copy + 200 < touches * each:
                own, copying = turned, copying + copy
        strides.append(own)

    loop_strides = [address(access.at, own, len(order))[1] for access, own in zip(nest.accesses, strides, strict=True)]
    lengths, loops, short = _merged(nest, order, loop_strides, vector)
    accesses = tuple(
        StridedAccess.of(access, own, tuple(each[loop] for loop in loops))
        for access, own, each in zip(nest.accesses, strides, loop_strides, strict=True)
    )
    inner = tuple(at for at, loop in enumerate(loops) if loop in nest.reduced)
    outer = tuple(at for at in range(len(loops)) if at not in inner)
    ordered = [at for at, loop in enumerate(loops) if loop in nest.ordered]
    overwriting = () if all(store.accumulates for store in nest.stores) else tuple(ordered)
    kernel = Kernel(lengths, outer, inner, nest.operations, nest.stores, accesses, overwriting)
    if nest.shard_loop is not None:
        short = short and short._replace(place=loops.index(short.place))
        kernel = kernel._replace(shards=nest.lengths[nest.shard_loop], shortfall=short)
    if vector is not None:
        kernel = kernel._replace(vector=loops.index(vector), lanes=_lanes(nest, lengths[loops.index(vector)], machine))
    kernel = (is_copy and _transposing(kernel)) or costs.with_best_tile(kernel, machine)
    kernel = kernel._replace(cycles=kernel.cycles / kernel.shards)
    copying = copying / kernel.shards + parallelism.contention(kernel)
    return kernel.cycles + copying, tuple(strides), kernel, ordered


def _is_turned(access: BufferAccess, strides: Shape) -> bool:
    """Whether a matrix is column-major though its rows would fill vectors. Its readers mostly want it row-major."""
    axes = [axis for axis, n in enumerate(access.shape) if n > 1][access.is_sharded :]
    return len(axes) == 2 and access.shape[axes[-1]] >= _LONG_ROW and strides[axes[-1]] != 1


def _new_layout(access: BufferAccess, order: list[int], *, padded: bool) -> Shape:
    axes = sorted(
        range(len(access.shape)), key=lambda axis: max(map(order.index, loops_of((access.at[axis],))), default=-1)
    )
    long = [axis for axis in axes if access.shape[axis] > 1]
    if access.preferred is not None and long[-1:] == [axis for axis in access.preferred if access.shape[axis] > 1][-1:]:
        axes = list(access.preferred)
    return _strides(access, axes, padded=padded and access.preferred is None)


def _strides(access: BufferAccess, axes: Sequence[int], *, padded: bool) -> Shape:
    """Padded rows start on a cache line. No rows or planes are a large power of two apart, and so share cache sets."""
    size, strides = access.dtype.itemsize, [0] * len(axes)
    own = [axis for axis in axes if axis or not access.is_sharded]
    reach = size
    for rank, axis in enumerate(reversed(own)):
        if padded and rank == 1 and reach > 192:
            reach += -reach % 64
            reach += 64 * (reach % 1024 == 0)
        elif access.preferred is None and access.shape[axis] > 1 and reach % _SAME_SETS == 0:
            reach += 64
        strides[axis], reach = reach // size, reach * access.shape[axis]
    if access.is_sharded:
        strides[0] = -(-(reach + gap_after(reach)) // 64) * 64 // size
    return tuple(strides)


def _transposed_strides(access: BufferAccess, vector: int | None) -> Shape | None:
    """A layout that is contiguous along the vectorised loop, if the array's is not and it may be copied."""
    strides = access.strides
    axis = next((axis for axis, at in enumerate(access.at) if (vector, 1) in at.steps), None)
    if (
        strides is None
        or axis is None
        or (access.is_sharded and axis == 0)
        or strides[axis] in (0, 1)
        or access.copy_weight is None
        or access.indirect
    ):
        return None
    return _strides(
        access, sorted(range(len(strides)), key=lambda other: (other == axis, -abs(strides[other]))), padded=True
    )


def _merged(
    nest: LoopNest, order: list[int], loop_strides: list[Shape], vector: int | None
) -> tuple[Shape, list[int], Shortfall | None]:
    """Collapse loops that are contiguous in every array. The merged loop keeps its innermost member's number."""
    lengths = {loop: nest.lengths[loop] for loop in order if nest.lengths[loop] > 1 or loop in nest.reduced[-1:]}
    short = nest.shortfall
    for low in reversed(order):
        for high in reversed(order):
            alike = (low in nest.reduced) == (high in nest.reduced) and not {low, high} & {
                *nest.ordered,
                nest.shard_loop,
            }
            present = low != high and low in lengths and high in lengths and high != vector
            is_whole = short is None or short.place != low
            if present and alike and is_whole and all(x[high] == x[low] * lengths[low] for x in loop_strides):
                short = Shortfall(low, short.missing * lengths[low]) if short and short.place == high else short
                lengths[low] *= lengths.pop(high)
    return tuple(lengths.values()), list(lengths), short


def _lanes(nest: LoopNest, length: int, machine: Machine) -> int:
    dtypes = [operation.dtype for operation in nest.operations]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    most = machine.vector_bytes // min(8, max(4, *(dtype.itemsize for dtype in floats or dtypes)))
    return min(most, 1 << (length - 1).bit_length())


def _transposing(kernel: Kernel) -> Kernel | None:
    """A copy between arrays that are contiguous along different loops moves square blocks through the registers."""
    source, target = kernel.accesses
    vector = kernel.vector
    if (
        vector is None
        or target.loop_strides[vector] != 1
        or source.loop_strides[vector] in (0, 1)
        or 1 not in source.loop_strides
    ):
        return None
    across = source.loop_strides.index(1)
    if kernel.shards > 1 and across == kernel.outer[0]:
        return None
    outer = (*(loop for loop in kernel.outer if loop not in (across, vector)), across, vector)
    kernel = kernel._replace(outer=outer, across=across, lanes=TRANSPOSE_BLOCK, tile=((across, TRANSPOSE_BLOCK),))
    return kernel._replace(cycles=math.prod(map(kernel.trips, outer)) * TRANSPOSE_BLOCK**2 * costs.TRANSPOSE)
