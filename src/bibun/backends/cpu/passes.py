"""Blocking without packing, for a product of few results and long sums, such as a convolution's weight gradient."""

import math
from collections.abc import Callable, Sequence

from bibun.backends.cpu.kernel import Kernel, Passes
from bibun.codegen.elements import StridedAccess
from bibun.codegen.machine import Machine
from bibun.lowering.nest import REDUCTIONS
from bibun.ops.primitive import Shape

LONG_SUM = 512
"""The terms of a sum from which it may be cut for the cache."""
_BLOCK, _UNBLOCKED, _ACCUMULATORS = 1 / 6, 1 / 2, 1 / 2
"""Shares of the second-level cache: for a block of the operands, for operands that need none, and for the sums."""
_SHALLOWEST = 32
_RUN = 1024
"""The terms that are summed one after another, at most about twice over. Rounding errors grow with their number."""
_APART = 1024
"""Iterations that read this many bytes apart have no use for what the processor fetched for one another."""


def in_passes(kernel: Kernel, machine: Machine) -> Kernel:
    """The kernel with `passes`, if it is a product whose sums are too long for the cache or for their rounding."""
    reductions = [(each.name, each.dtype.kind) for each in kernel.operations if each.name in REDUCTIONS]
    if kernel.blocks or reductions != [("dot", "f")] or any(store.inner for store in kernel.stores):
        return kernel
    return _for_the_cache(kernel, machine) or _for_rounding(kernel) or kernel


def accumulator_bytes(kernel: Kernel) -> int:
    """Of the results that take each block together."""
    assert kernel.passes is not None
    count = kernel.lanes * next(each.dtype.itemsize for each in kernel.operations if each.name == "dot")
    for loop in kernel.outer:
        extent = kernel.step(loop) if loop in kernel.passes.outside else kernel.lengths[loop]
        count *= -(-extent // (kernel.lanes if loop == kernel.vector else 1))
    return count


def _for_the_cache(kernel: Kernel, machine: Machine) -> Kernel | None:
    """Where each tile would fetch the same or neighbouring lines from beyond the cache. It reorders the loops."""
    if len(kernel.overwriting) > 1 or math.prod(kernel.lengths[loop] for loop in kernel.inner) < LONG_SUM:
        return None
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
        return None
    blocked = _cut(kernel, outside, lengths, lambda: _bytes(read, lengths) / (_BLOCK * machine.cache_bytes))
    most = _ACCUMULATORS * machine.cache_bytes
    return blocked if _terms(kernel, lengths) >= _SHALLOWEST and accumulator_bytes(blocked) <= most else None


def _for_rounding(kernel: Kernel) -> Kernel | None:
    lengths = list(kernel.lengths)
    return _cut(kernel, kernel.outer, lengths, lambda: 0) if _terms(kernel, lengths) >= 2 * _RUN else None


def _cut(kernel: Kernel, outside: Shape, lengths: list[int], excess: Callable[[], float]) -> Kernel:
    """Shorten the reduced `lengths` from the outermost, until they are in no `excess` and make a short enough run."""
    steps = []
    for loop in kernel.inner:
        count, trips = math.ceil(max(excess(), _terms(kernel, lengths) // _RUN)), kernel.trips(loop)
        if count <= 1:
            break
        # A count that divides the loop needs no code for a remainder.
        count = next((n for n in range(count, min(2 * count, trips + 1)) if trips % n == 0), count)
        lengths[loop] = min(-(-trips // count) * kernel.step(loop), lengths[loop])
        steps.append((loop, lengths[loop]))
        if count < trips:
            break
    return kernel._replace(passes=Passes(outside, tuple(steps)), prefetched=())


def _terms(kernel: Kernel, lengths: Sequence[int]) -> int:
    """That one lane of an accumulator takes."""
    return math.prod(-(-lengths[loop] // kernel.step(loop)) for loop in kernel.inner)


def _bytes(accesses: Sequence[StridedAccess], lengths: Sequence[int]) -> int:
    """That loops of these lengths read."""
    return sum(access.elements(lengths) * access.dtype.itemsize for access in accesses)
