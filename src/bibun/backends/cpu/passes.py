"""Cache blocking without packing, for a product of few results and long sums, such as a convolution's weight gradient."""

import math
from collections.abc import Sequence

from bibun.backends.cpu.kernel import Kernel, Passes
from bibun.codegen.elements import StridedAccess
from bibun.codegen.machine import Machine
from bibun.lowering.nest import REDUCTIONS

LONG_SUM = 512
_BLOCK, _UNBLOCKED, _ACCUMULATORS = 1 / 6, 1 / 2, 1 / 2
"""Shares of the second-level cache: for a block of the operands, for operands that need none, and for the sums."""
_SHALLOWEST = 32
_APART = 1024
"""Iterations that read this many bytes apart have no use for what the processor fetched for one another."""


def in_passes(kernel: Kernel, machine: Machine) -> Kernel:
    """The kernel with `passes`, if each of its tiles would otherwise fetch the same lines from beyond the cache."""
    reductions = [each.name for each in kernel.operations if each.name in REDUCTIONS]
    if kernel.blocks or reductions != ["dot"] or any(store.inner for store in kernel.stores):
        return kernel
    if math.prod(kernel.lengths[loop] for loop in kernel.inner) < LONG_SUM:
        return kernel
    read = [each for each in kernel.accesses if any(each.loop_strides[loop] for loop in kernel.inner)]
    shared = [
        loop
        for loop in kernel.outer
        if kernel.trips(loop) > (kernel.shards if loop == kernel.shard_loop else 1)
        and any(abs(each.loop_strides[loop]) * kernel.step(loop) * each.dtype.itemsize < _APART for each in read)
    ]
    outside = tuple(loop for loop in kernel.outer if loop not in shared and loop not in dict(kernel.tile))
    lengths = [1 if loop in outside else n for loop, n in enumerate(kernel.lengths)]
    if not shared or _bytes(read, lengths) <= _UNBLOCKED * machine.cache_bytes:
        return kernel

    steps = []
    for loop in kernel.inner:
        count, trips = math.ceil(_bytes(read, lengths) / (_BLOCK * machine.cache_bytes)), kernel.trips(loop)
        if count == 1:
            break
        # A count that divides the loop needs no code for a remainder.
        count = next((n for n in range(count, min(2 * count, trips + 1)) if trips % n == 0), count)
        lengths[loop] = min(-(-trips // count) * kernel.step(loop), lengths[loop])
        steps.append((loop, lengths[loop]))
        if count < trips:
            break
    blocked = kernel._replace(passes=Passes(outside, tuple(steps)), prefetched=())
    is_deep = math.prod(-(-lengths[loop] // kernel.step(loop)) for loop in kernel.inner) >= _SHALLOWEST
    return blocked if is_deep and accumulator_bytes(blocked) <= _ACCUMULATORS * machine.cache_bytes else kernel


def accumulator_bytes(kernel: Kernel) -> int:
    """Of the results that take each block together."""
    assert kernel.passes is not None
    inside = [loop for loop in kernel.outer if loop not in kernel.passes.outside]
    count = math.prod(-(-kernel.lengths[loop] // (kernel.lanes if loop == kernel.vector else 1)) for loop in inside)
    return count * kernel.lanes * next(each.dtype.itemsize for each in kernel.operations if each.name == "dot")


def _bytes(accesses: Sequence[StridedAccess], lengths: Sequence[int]) -> int:
    """That loops of these lengths read."""
    return sum(access.elements(lengths) * access.dtype.itemsize for access in accesses)
