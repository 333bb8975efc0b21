"""Decides whether threads share a kernel that its tape's division leaves out, and along which loop."""

import math
from collections.abc import Sequence

from bibun.backends.cpu.kernel import Kernel
from bibun.codegen.elements import StridedAccess
from bibun.lowering.division import FORK, REMOTE, STRIPE
from bibun.lowering.indices import address
from bibun.lowering.nest import Sketch
from bibun.lowering.parts import divided

_PRIVATE_CACHE = 1 << 20


def as_its_inputs(sketch: Sketch, threads: int) -> Sketch:
    """The sketch, divided exactly as its largest array was when it was written, if it can be."""
    port = max(sketch.ports, key=lambda port: math.prod(port.shape) if port.strides else 0)
    if sketch.shared is None and port.spacing and port.strides and port.via is None:
        moves = address(port.at, port.strides, len(sketch.lengths))[1]
        for loop, n in enumerate(sketch.lengths):
            if (
                n % threads == 0
                and moves[loop] * n == port.spacing * threads
                and loop not in sketch.reduced + sketch.ordered
            ):
                return divided(sketch, loop, threads)
    return sketch


def shared(kernel: Kernel, ordered: Sequence[int], spacings: Sequence[int | None], threads: int, fork: float) -> Kernel:
    """The cheapest way to run a tiled kernel. `spacings` are those of its arrays' buffers."""
    threads = min(threads, max(2, int(math.sqrt(kernel.cycles / FORK))))
    options = [kernel]
    for loop in kernel.outer if threads > 1 and kernel.cycles + _exchange(kernel, spacings) > fork else ():
        if loop not in ordered and (trips := kernel.trips(loop)) > 1:
            longest = min(kernel.lengths[loop], -(-trips // threads) * kernel.step(loop))
            outer = (loop, *(other for other in kernel.outer if other != loop))
            cycles = kernel.cycles * longest / kernel.lengths[loop]
            options.append(kernel._replace(outer=outer, parts=min(threads, trips), cycles=cycles))
    # An inner loop must be clearly better to win, since its parts are less contiguous.
    totals = [
        (option.cycles + fork * (option.parts > 1) + _exchange(option, spacings)) * (1 + 0.02 * rank)
        for rank, option in enumerate(options)
    ]
    best = options[totals.index(min(totals))]
    loop, threads = best.outer[0] if best.parts > 1 else 0, best.parts
    if (
        threads == 1
        or loop == kernel.outer[0]
        or kernel.lengths[loop] % threads
        or loop in (kernel.vector, kernel.across)
    ):
        return best
    # Equal parts need not be the outermost loop: put a loop over the threads around the order that the tiles want.
    lengths = tuple(n // threads if other == loop else n for other, n in enumerate(kernel.lengths))
    accesses = tuple(each._replace(moves=(*each.moves, each.moves[loop] * lengths[loop])) for each in kernel.accesses)
    return best._replace(lengths=(*lengths, threads), outer=(len(lengths), *kernel.outer), accesses=accesses)


def spacing_of(kernel: Kernel, access: StridedAccess) -> int:
    """How many elements apart the parts start in an array. It is 0 if the kernel has only one."""
    if kernel.parts == 1:
        return 0
    loop = kernel.outer[0]
    return abs(access.moves[loop]) * kernel.lengths[loop] // kernel.parts


def contention(kernel: Kernel) -> float:
    """The cycles lost where threads write narrow stripes of one array."""
    total = 0.0
    for access in (kernel.accesses[store.port] for store in kernel.stores):
        if 0 < (run := (spacing := spacing_of(kernel, access)) * access.dtype.itemsize) < STRIPE:
            rows = math.prod(n for n, move in zip(kernel.lengths, access.moves, strict=True) if abs(move) > spacing)
            total += (rows - 1) * (run + 256 * (run % 64 > 0)) * REMOTE
    return total


def _exchange(kernel: Kernel, spacings: Sequence[int | None]) -> float:
    """The cycles that the slowest thread spends on fetching from other cores, and that later ones will spend."""
    total, written = 0.0, {store.port for store in kernel.stores}
    for port, (access, earlier) in enumerate(zip(kernel.accesses, spacings, strict=True)):
        now = spacing_of(kernel, access)
        walks = [(abs(move), n) for n, move in zip(kernel.lengths, access.moves, strict=True) if move]
        elements = min(math.prod(n for _, n in walks), 1 + sum(move * (n - 1) for move, n in walks))
        size = min(elements * access.dtype.itemsize, 8 * _PRIVATE_CACHE)
        if port in written:
            total += size / 4 if now and size < _PRIVATE_CACHE else 0
        elif earlier is not None and not (now == earlier == 0 and kernel.parts == 1):
            is_alike = now and abs(now - earlier) <= earlier / 4
            total += 0 if is_alike else size / (kernel.parts if now else 1) / (2 if earlier else 1)
    return total * REMOTE + contention(kernel)
