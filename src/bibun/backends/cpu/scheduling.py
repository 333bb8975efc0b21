"""Chooses how a nest runs on a processor: the loop along the lanes, the arrays' layouts, tiles, order and threads."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from bibun.backends.cpu import costs, sharing
from bibun.backends.cpu.kernel import Kernel
from bibun.codegen.elements import StridedAccess
from bibun.codegen.elementwise import is_long
from bibun.codegen.machine import Machine
from bibun.codegen.support import has_kernel
from bibun.lowering.arena import gap_after
from bibun.lowering.division import FORK, REMOTE
from bibun.lowering.indices import address, loops_of
from bibun.lowering.memory import dense_strides
from bibun.lowering.nest import Plan, Port, Sketch
from bibun.ops.primitive import Shape
from bibun.tape.tape import Node, Tape

TRANSPOSE_BLOCK = 8
_OWN_CACHE = 768 * 1024
_WORTH_MORE_CODE = 2000
_STREAMED = 20
"""The bytes that a core moves in a cycle, once they no longer fit its own cache."""


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    threads: int

    def is_native(self, node: Node, tape: Tape) -> bool:
        return has_kernel(node, tape)

    def plan(self, sketch: Sketch) -> Plan:
        return _plan(sketch, self.machine, self.threads)


@functools.lru_cache(maxsize=2048)
def _plan(sketch: Sketch, machine: Machine, threads: int) -> Plan:
    sketch = sharing.as_its_inputs(sketch, threads) if threads > 1 else sketch
    order = sorted(_natural_order(sketch), key=lambda loop: loop != sketch.shared)
    # Two lanes must not write one element, nor can a running sum be spread over them.
    barred = [
        loop
        for store in sketch.stores
        if (via := sketch.ports[store.port].via) is not None
        for loop in loops_of(sketch.ports[via].at)
    ]
    barred += sketch.reduced * any(operation.name == "cumsum" for operation in sketch.operations)
    vectors: list[int | None] = [
        loop for loop in reversed(order) if loop not in (*barred, sketch.shared) and sketch.lengths[loop] > 1
    ]
    options = [_vectorised(sketch, order, vector, machine, threads) for vector in (*vectors, None)]
    _, strides, kernel, ordered = min(options, key=lambda option: option[0])
    kernel = _interleaved(kernel)
    size = sum(math.prod(port.shape) * port.dtype.itemsize for port in sketch.ports if loops_of(port.at)) / kernel.parts
    if size > _OWN_CACHE:
        kernel = kernel._replace(cycles=max(kernel.cycles, min(size, 8 * math.prod(kernel.lengths)) / _STREAMED))
    if sketch.shared is None:
        # An array that is copied into another layout first may be divided in any way.
        spacings = [
            port.spacing if own == port.strides else None for port, own in zip(sketch.ports, strides, strict=True)
        ]
        # The second stages of a divided tape come together at its end, and share one fork.
        is_second = any(port.in_pieces for port in sketch.ports)
        kernel = sharing.shared(kernel, ordered, spacings, threads, FORK / 4 if is_second else 1.5 * FORK)
    kernel = kernel._replace(prefetched=_far_ports(kernel))
    return Plan(strides, kernel, tuple(sharing.spacing_of(kernel, access) for access in kernel.accesses))


def _interleaved(kernel: Kernel) -> Kernel:
    """Take several vectors a step, where one alone would leave the processor waiting on `exp` or the like."""
    names = [operation.name for operation in kernel.operations]
    chains, vector = sum(map(is_long, names)), kernel.vector
    if (
        vector is None
        or not 0 < chains < 4
        or any(step > kernel.lanes or (step > 1 and loop != vector) for loop, step in kernel.tile)
    ):
        return kernel
    if kernel.cycles < _WORTH_MORE_CODE or any(
        access.moves[vector] not in (0, 1) or access.via is not None for access in kernel.accesses
    ):
        return kernel
    lanes = kernel.lanes * min(
        4 if chains == 1 else 2, 1 << (max(kernel.lengths[vector] // kernel.lanes, 1).bit_length() - 1)
    )
    return kernel._replace(
        lanes=lanes, tile=tuple((loop, lanes if loop == vector else step) for loop, step in kernel.tile)
    )


def _far_ports(kernel: Kernel) -> Shape:
    """The arrays whose lines a product should fetch while it multiplies, so that its epilogue does not wait."""
    vector = kernel.vector
    if (
        len(kernel.tile) != 2
        or len(kernel.inner) != 1
        or vector not in kernel.outer
        or kernel.trips(kernel.inner[0]) < 32
    ):
        return ()
    ports = [
        port
        for port, (_, moves, via, _) in enumerate(kernel.accesses)
        if via is None and moves[vector] == 1 and moves[kernel.tile[0][0]] and not moves[kernel.inner[0]]
    ]
    size = math.prod(kernel.lengths[loop] for loop in kernel.outer) / kernel.parts
    if size * sum(kernel.accesses[port].dtype.itemsize for port in ports) < _OWN_CACHE:
        return ()
    # State that is updated in place has a port to read and one to write.
    written = tuple(store.port for store in kernel.stores if store.port in ports)
    return written if len(written) > 1 else tuple(ports)


def _natural_order(sketch: Sketch) -> list[int]:
    """The loops from the outermost, as an array that they all walk lies in memory."""
    loops = list(range(len(sketch.lengths)))
    if sketch.ordered and not sketch.stores[0].accumulates:  # The last write to an element must come last.
        return loops
    for wanted in (loops, [loop for loop in loops if loop not in sketch.reduced]):
        for port in sketch.ports:
            moves = port.strides and address(port.at, port.strides, len(loops))[1]
            if moves and all(moves[loop] for loop in wanted):
                return sorted(loops, key=lambda loop: -abs(moves[loop]))
    known = [address(port.at, port.strides, len(loops))[1] for port in sketch.ports if port.strides]
    return sorted(
        loops,
        key=lambda loop: (1, -max(abs(each[loop]) for each in known)) if loop in sketch.reduced and known else (0, 0),
    )


def _vectorised(
    sketch: Sketch, order: list[int], vector: int | None, machine: Machine, threads: int
) -> tuple[float, tuple[Shape, ...], Kernel, list[int]]:
    """The cost of running one loop along the lanes; with the layouts, the kernel and its ordered loops."""
    # Adding to lanes that partly overlap those just written stalls, so such a loop goes outside the others.
    neighbours = [loops_of((at,)) for at in sketch.ports[sketch.stores[0].port].at if vector in loops_of((at,))]
    stalling = neighbours[0] if neighbours and vector in sketch.ordered else []
    order = sorted(
        order, key=lambda loop: 3 if loop == vector else 1 if loop in stalling else 2 * (loop not in order[:2])
    )
    written = {store.port for store in sketch.stores}
    is_copy = len(sketch.operations) == 1 and len(sketch.ports) == 2 and not sketch.stores[0].accumulates
    multiplies = any(operation.name == "dot" for operation in sketch.operations)
    strides, copying = [], 0.0
    for number, port in enumerate(sketch.ports):
        own = port.strides
        if own is None:
            own = _new_layout(port, order, padded=multiplies)
        elif not is_copy and (turned := _turned(port, vector)) is not None:
            # Is a copy cheaper than gathering or scattering each time?
            size = math.prod(port.shape)
            streams = size * port.dtype.itemsize > 2 * _OWN_CACHE
            crosses = threads > 1 and size > 4096 and not (port.in_pieces and sketch.shared is not None)
            copy = (40 + size * (costs.TRANSPOSE + (crosses or streams) * port.dtype.itemsize * REMOTE / 2)) * (
                port.copy_weight or 0
            )
            touches = math.prod(n for loop, n in enumerate(sketch.lengths) if multiplies or loop in loops_of(port.at))
            if copy + 200 < touches * (costs.SCATTER if number in written else costs.GATHER):
                own, copying = turned, copying + copy
        strides.append(own)

    moves = [address(port.at, own, len(order))[1] for port, own in zip(sketch.ports, strides, strict=True)]
    lengths, loops, vector = _merged(sketch, order, moves, vector)
    accesses = tuple(
        StridedAccess(port.dtype, tuple(each[loop] for loop in loops), port.via, 0 if port.via is None else own[0])
        for port, own, each in zip(sketch.ports, strides, moves, strict=True)
    )
    inner = tuple(at for at, loop in enumerate(loops) if loop in sketch.reduced)
    outer = tuple(at for at in range(len(loops)) if at not in inner)
    kernel = Kernel(lengths, outer, inner, sketch.operations, sketch.stores, accesses)
    if sketch.shared is not None:
        kernel = kernel._replace(parts=sketch.lengths[sketch.shared])
    if vector is not None:
        kernel = kernel._replace(
            vector=loops.index(vector), lanes=_lanes(sketch, lengths[loops.index(vector)], machine)
        )
    kernel = (is_copy and _transposing(kernel)) or costs.with_best_tile(kernel, machine)
    kernel = kernel._replace(cycles=kernel.cycles / kernel.parts)
    copying = copying / kernel.parts + sharing.contention(kernel)
    return (
        kernel.cycles + copying,
        tuple(strides),
        kernel,
        [at for at, loop in enumerate(loops) if loop in sketch.ordered],
    )


def _new_layout(port: Port, order: list[int], *, padded: bool) -> Shape:
    axes = sorted(
        range(len(port.shape)), key=lambda axis: max(map(order.index, loops_of((port.at[axis],))), default=-1)
    )
    long = [axis for axis in axes if port.shape[axis] > 1]
    if port.preferred is not None and long[-1:] == [axis for axis in port.preferred if port.shape[axis] > 1][-1:]:
        axes = list(port.preferred)
    return _strides(port, axes, padded=padded and port.preferred is None)


def _strides(port: Port, axes: Sequence[int], *, padded: bool) -> Shape:
    """Padded rows start on a cache line, and are not so far apart by a power of two that they share cache sets."""
    shape = list(port.shape)
    if padded and len(axes) > 1 + port.in_pieces and (size := shape[axes[-1]] * port.dtype.itemsize) > 192:
        size = -(-size // 64) * 64
        shape[axes[-1]] = (size + 64 * (size % 1024 == 0)) // port.dtype.itemsize
    if not port.in_pieces:
        return dense_strides(tuple(shape), axes)
    strides = dense_strides(tuple(shape), sorted(axes, key=lambda axis: axis > 0))
    piece = strides[0] * port.dtype.itemsize
    return (-(-(piece + gap_after(piece)) // 64) * 64 // port.dtype.itemsize, *strides[1:])


def _turned(port: Port, vector: int | None) -> Shape | None:
    """A layout that is contiguous along the lanes, if the port's is not and a copy may stand in for it."""
    strides = port.strides
    axis = next((axis for axis, at in enumerate(port.at) if (vector, 1) in at.steps), None)
    if (
        strides is None
        or axis is None
        or (port.in_pieces and axis == 0)
        or strides[axis] in (0, 1)
        or port.copy_weight is None
        or port.via is not None
    ):
        return None
    return _strides(
        port, sorted(range(len(strides)), key=lambda other: (other == axis, -abs(strides[other]))), padded=True
    )


def _merged(
    sketch: Sketch, order: list[int], moves: list[Shape], vector: int | None
) -> tuple[Shape, list[int], int | None]:
    """Join loops that every array walks as one. Each joined loop goes by its innermost member's number."""
    lengths = {loop: sketch.lengths[loop] for loop in order if sketch.lengths[loop] > 1 or loop in sketch.reduced[-1:]}
    for low in reversed(order):
        for high in reversed(order):
            alike = (low in sketch.reduced) == (high in sketch.reduced) and not {low, high} & {
                *sketch.ordered,
                sketch.shared,
            }
            present = low != high and low in lengths and high in lengths and high != vector
            if present and alike and all(each[high] == each[low] * lengths[low] for each in moves):
                lengths[low] *= lengths.pop(high)
    return tuple(lengths.values()), list(lengths), vector


def _lanes(sketch: Sketch, length: int, machine: Machine) -> int:
    dtypes = [operation.dtype for operation in sketch.operations]
    floats = [dtype for dtype in dtypes if dtype.kind == "f"]
    most = machine.vector_bytes // min(8, max(4, *(dtype.itemsize for dtype in floats or dtypes)))
    return min(most, 1 << (length - 1).bit_length())


def _transposing(kernel: Kernel) -> Kernel | None:
    """A copy between arrays that are contiguous along different loops moves square blocks through the registers."""
    source, target = kernel.accesses
    vector = kernel.vector
    if vector is None or target.moves[vector] != 1 or source.moves[vector] in (0, 1) or 1 not in source.moves:
        return None
    across = source.moves.index(1)
    if kernel.parts > 1 and across == kernel.outer[0]:
        return None
    outer = (*(loop for loop in kernel.outer if loop not in (across, vector)), across, vector)
    kernel = kernel._replace(outer=outer, across=across, lanes=TRANSPOSE_BLOCK, tile=((across, TRANSPOSE_BLOCK),))
    return kernel._replace(cycles=math.prod(map(kernel.trips, outer)) * TRANSPOSE_BLOCK**2 * costs.TRANSPOSE)
