"""Parallelizes a kernel that is not sharded with the rest of its tape: whether to, and along which loop."""

import math
from collections.abc import Sequence

from bibun.backends.cpu.kernel import Kernel
from bibun.codegen.elements import StridedAccess
from bibun.lowering.indices import address
from bibun.lowering.memory import Partition
from bibun.lowering.nest import LoopNest
from bibun.lowering.sharding import FALSE_SHARING_BYTES, FORK_CYCLES, REMOTE_BYTE_CYCLES
from bibun.lowering.splitting import split_loop

_PRIVATE_CACHE = 1 << 20


def sharded_like_its_input(nest: LoopNest, threads: int) -> LoopNest:
    """The nest, sharded as the producer of its largest array was, so that each thread reads what it wrote."""
    access = max(nest.accesses, key=lambda access: math.prod(access.shape) if access.strides else 0)
    if nest.shard_loop is None and access.shard_stride and access.strides and not access.indirect:
        loop_strides = address(access.at, access.strides, len(nest.lengths))[1]
        for loop, n in enumerate(nest.lengths):
            if (
                n % threads == 0
                and loop_strides[loop] * n == access.shard_stride * threads
                and loop not in nest.reduced + nest.ordered
            ):
                return split_loop(nest, loop, Partition.even(threads))
    return nest


def parallelized(
    kernel: Kernel, ordered: Sequence[int], shard_strides: Sequence[int | None], threads: int, fork: float
) -> Kernel:
    """The cheapest way to run a tiled kernel, serial or sharded. A fork and join costs `fork` cycles."""
    threads = min(threads, max(2, int(math.sqrt(kernel.cycles / FORK_CYCLES))))
    options = [kernel]
    for loop in kernel.outer if threads > 1 and kernel.cycles + _exchange(kernel, shard_strides) > fork else ():
        if loop not in ordered and (trips := kernel.trips(loop)) > 1:
            longest = min(kernel.lengths[loop], -(-trips // threads) * kernel.step(loop))
            outer = (loop, *(other for other in kernel.outer if other != loop))
            cycles = kernel.cycles * longest / kernel.lengths[loop]
            options.append(kernel._replace(outer=outer, shards=min(threads, trips), cycles=cycles))
    # An inner loop must be clearly better to win, since its shards are less contiguous.
    totals = [
        (option.cycles + fork * (option.shards > 1) + _exchange(option, shard_strides)) * (1 + 0.02 * rank)
        for rank, option in enumerate(options)
    ]
    best = options[totals.index(min(totals))]
    loop, threads = best.outer[0] if best.shards > 1 else 0, best.shards
    if (
        threads == 1
        or kernel.blocks
        or loop == kernel.outer[0]
        or kernel.lengths[loop] % threads
        or loop in (kernel.vector, kernel.across)
    ):
        return best
    # Strip-mine the loop and hoist only the part over threads, which keeps the loop order that the tiling chose.
    lengths = tuple(n // threads if other == loop else n for other, n in enumerate(kernel.lengths))
    accesses = tuple(
        each._replace(loop_strides=(*each.loop_strides, each.loop_strides[loop] * lengths[loop]))
        for each in kernel.accesses
    )
    return best._replace(lengths=(*lengths, threads), outer=(len(lengths), *kernel.outer), accesses=accesses)


def shard_stride_of(kernel: Kernel, access: StridedAccess) -> int:
    """The distance in elements between the starts of consecutive shards in an array; 0 if there is one shard."""
    if kernel.shards == 1:
        return 0
    loop = kernel.outer[0]
    return abs(access.loop_strides[loop]) * kernel.lengths[loop] // kernel.shards


def contention(kernel: Kernel) -> float:
    """The cycles lost to false sharing, where threads write interleaved runs of one array."""
    total = 0.0
    for access in (kernel.accesses[store.access_id] for store in kernel.stores):
        if 0 < (run := (shard_stride := shard_stride_of(kernel, access)) * access.dtype.itemsize) < FALSE_SHARING_BYTES:
            rows = math.prod(
                n for n, move in zip(kernel.lengths, access.loop_strides, strict=True) if abs(move) > shard_stride
            )
            total += (rows - 1) * (run + 256 * (run % 64 > 0)) * REMOTE_BYTE_CYCLES
    return total


def _exchange(kernel: Kernel, shard_strides: Sequence[int | None]) -> float:
    """The cycles spent on moving cache lines between cores: for this kernel's reads, and for later readers."""
    total, written = 0.0, {store.access_id for store in kernel.stores}
    for access_id, (access, earlier) in enumerate(zip(kernel.accesses, shard_strides, strict=True)):
        now = shard_stride_of(kernel, access)
        size = min(access.elements(kernel.lengths) * access.dtype.itemsize, 8 * _PRIVATE_CACHE)
        if access_id in written:
            total += size / 4 if now and size < _PRIVATE_CACHE else 0
        elif earlier is not None and not (now == earlier == 0 and kernel.shards == 1):
            is_alike = now and abs(now - earlier) <= earlier / 4
            total += 0 if is_alike else size / (kernel.shards if now else 1) / (2 if earlier else 1)
    return total * REMOTE_BYTE_CYCLES + contention(kernel)
