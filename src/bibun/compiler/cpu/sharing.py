"""Decides whether threads share a kernel, and along which loop.

Reading what another core has just written costs more than a light kernel's arithmetic. So each buffer remembers how it
was divided when it was written, and a kernel prefers the loop that leaves each part on its core.
"""

import math
from collections.abc import Sequence

from bibun.compiler.cpu import costs
from bibun.compiler.cpu.kernel import Access, Kernel
from bibun.compiler.cpu.machine import Machine

FORK = 1200
"""The cycles that it takes to hand parts to the workers and hear back."""
REMOTE = 0.06
"""The cycles that a byte takes from another core's cache."""
_PRIVATE_CACHE = 1 << 20


def shared(
    kernel: Kernel, ordered: Sequence[int], parts: Sequence[int | None], machine: Machine, threads: int
) -> Kernel:
    """The cheapest way to run a tiled kernel. `parts` are those of its arrays' buffers."""
    threads = min(threads, max(2, int(math.sqrt(kernel.cycles / FORK))))
    options = [kernel]
    if threads > 1 and (kernel.cycles > FORK or any(parts)):
        loops = [loop for loop in kernel.outer if loop not in ordered]
        options += [option for loop in loops if (option := _divided(kernel, loop, machine, threads))]
    # An inner loop must be clearly better to win, since its parts are less contiguous.
    totals = [(option.cycles + _exchange(option, parts)) * (1 + 0.02 * rank) for rank, option in enumerate(options)]
    return options[totals.index(min(totals))]


def part_of(kernel: Kernel, access: Access) -> int:
    """How many elements apart the threads start in an array. It is 0 if one thread runs the kernel."""
    if kernel.threads == 1:
        return 0
    loop = kernel.outer[0]
    return abs(access.moves[loop]) * kernel.lengths[loop] // kernel.threads


def _divided(kernel: Kernel, loop: int, machine: Machine, threads: int) -> Kernel | None:
    length, unit = kernel.lengths[loop], kernel.lanes if kernel.vector == loop or kernel.across == loop else 1
    if length <= unit:
        return None
    if length % (threads * unit) or length == threads:
        threads, trips = min(threads, kernel.trips(loop)), kernel.trips(loop)
        longest = min(length, -(-trips // threads) * kernel.step(loop))
        outer = (loop, *(other for other in kernel.outer if other != loop))
        cycles = kernel.cycles * longest / length + FORK
        return kernel._replace(outer=outer, threads=threads, cycles=cycles) if threads > 1 else None
    # Equal parts: tile one of them, and put a loop over the threads around it.
    lengths = tuple(n // threads if other == loop else n for other, n in enumerate(kernel.lengths))
    part = kernel._replace(lengths=lengths, cycles=kernel.cycles / threads)
    if kernel.across is None:
        part = costs.with_best_tile(part._replace(tile=()), machine)
    accesses = tuple(each._replace(moves=(*each.moves, each.moves[loop] * lengths[loop])) for each in kernel.accesses)
    outer = (len(lengths), *part.outer)
    return part._replace(
        lengths=(*lengths, threads), outer=outer, accesses=accesses, threads=threads, cycles=part.cycles + FORK
    )


def _exchange(kernel: Kernel, parts: Sequence[int | None]) -> float:
    """The cycles that the slowest thread spends on fetching from other cores."""
    total = 0.0
    for access, earlier in zip(kernel.accesses, parts, strict=True):
        now = part_of(kernel, access)
        if (
            earlier is None
            or (now == earlier == 0 and kernel.threads == 1)
            or (now and abs(now - earlier) <= earlier / 4)
        ):
            continue
        size = access.dtype.itemsize * math.prod(
            n for n, move in zip(kernel.lengths, access.moves, strict=True) if move
        )
        span = access.dtype.itemsize * (
            1 + sum(abs(move) * (n - 1) for n, move in zip(kernel.lengths, access.moves, strict=True))
        )
        total += min(size, span, _PRIVATE_CACHE) / (kernel.threads if now else 1) / (2 if earlier else 1)
    return total * REMOTE
