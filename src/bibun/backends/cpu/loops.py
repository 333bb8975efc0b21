"""Emits a kernel's loops: around the results, around the reductions, and over a register tile's epilogue."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bibun.backends.cpu.kernel import Kernel, Passes
from bibun.backends.cpu.packed import PackedProduct, allocated
from bibun.backends.cpu.passes import accumulator_bytes
from bibun.backends.cpu.records import operand_address
from bibun.codegen.elements import ElementEmitter, IterationPoint, MemRef, StridedAccess
from bibun.codegen.elementwise import LOWERING_RULES, is_long
from bibun.codegen.ir import INT, POINTER, WORD, Function, Module, Phi, Register
from bibun.lowering.nest import REDUCTIONS, needed

_UNROLLED = 48
"""Short loops are fully unrolled, up to this many operations."""
_COMPENSATED_TERMS = 4096
"""A float64 sum of more terms than this in each lane uses compensated summation."""

Extents = dict[int, int]


def emit_kernel(module: Module, name: str, kernel: Kernel) -> None:
    """Define `void name(operands, first, last)`. A sharded kernel runs that range of its outermost loop."""
    code = Function(module, name, [(POINTER, 1), (WORD, 1), (WORD, 1)])
    emit_loops(code, kernel, [operand_address(code.parameters[0], number) for number in range(len(kernel.accesses))])
    code.finish()


def emit_loops(code: Function, kernel: Kernel, pointers: Sequence[Register], unroll: int = 1) -> None:
    """Loops of up to `unroll` iterations in all are written out."""
    if kernel.blocks:
        PackedProduct(code, kernel, pointers).emit()
        return
    emitter = Emitter(code, kernel, pointers, unroll)
    if kernel.passes:
        emitter.reduce_in_passes(kernel.passes)
        return
    for point, extents in emitter.walk(
        emitter.steps(kernel.outer), IterationPoint(), sharded=kernel.shard_loop, unroll=unroll
    ):
        if kernel.across is not None:
            emitter.transpose(point, extents)
        elif kernel.inner:
            emitter.reduce(point, extents)
        else:
            emitter.emit_epilogue(emitter.in_lanes(point, extents), {})


class _Carry(NamedTuple):
    """One block of a reduction in passes."""

    cursor: Register
    """Points to the address of the next tile's accumulators."""
    is_later: Register
    is_last: Register

    def add(self, sums: Sequence[Phi]) -> None:
        """Add the earlier blocks' totals to a tile's sums, and keep those for the next."""
        first = self.cursor.load(POINTER)
        sizes = itertools.accumulate((each.value.lanes * each.value.dtype.itemsize for each in sums), initial=0)
        *slots, end = map(first.offset, sizes)
        self.cursor.store(end)
        with first.code.when(self.is_later, sums):
            for slot, each in zip(slots, sums, strict=True):
                each.value = each.value + slot.load(each.value.dtype, each.value.lanes)
        for slot, each in zip(slots, sums, strict=True):
            slot.store(each.value)


class Emitter:
    def __init__(self, code: Function, kernel: Kernel, pointers: Sequence[Register], unroll: int) -> None:
        self.code, self.kernel, self.unroll = code, kernel, unroll
        self.elements = ElementEmitter(code, kernel.operations, kernel.stores, kernel.accesses, pointers)
        operations = kernel.operations
        self.reductions = [number for number, operation in enumerate(operations) if operation.name in REDUCTIONS]
        self.inner_stores = [store for store in kernel.stores if store.inner]
        self.outer_stores = [store for store in kernel.stores if not store.inner]
        roots = [*self.reductions, *(store.operation for store in self.inner_stores)]
        self.body = [number for number in needed(operations, roots, inner=True) if number not in self.reductions]
        self.epilogue = needed(operations, [store.operation for store in self.outer_stores], inner=False)
        self.long_chains = any(is_long(operations[number].name) for number in self.epilogue)
        """The epilogue has long dependence chains, whose latency is hidden by interleaving several vectors."""

    def steps(self, loops: Sequence[int]) -> list[tuple[int, int, int]]:
        return [(loop, self.kernel.lengths[loop], self.kernel.step(loop)) for loop in loops]

    def walk(
        self,
        steps: Sequence[tuple[int, int, int]],
        point: IterationPoint,
        phis: Sequence[Phi] = (),
        *,
        sharded: int | None = None,
        unroll: int = 1,
    ) -> Iterator[tuple[IterationPoint, Extents]]:
        """Open a loop for each (loop, length, step), and yield inside them: for full steps, and for each remainder."""
        if not steps:
            yield point, {}
            return
        (loop, length, step), others = steps[0], steps[1:]
        whole, rest = divmod(length, step)

        def inside(point: IterationPoint, extent: int) -> Iterator[tuple[IterationPoint, Extents]]:
            for inner, extents in self.walk(others, point, phis, sharded=sharded, unroll=unroll):
                yield inner, {loop: extent, **extents}

        if loop == sharded:
            _, first, last = self.code.parameters
            with self.code.when(first < whole), self.code.loop(first, (last < whole).select(last, whole)) as counter:
                yield from inside(point.counting(loop, counter, step), step)
            if rest:
                with self.code.when(last > whole):
                    yield from inside(point.shifted(loop, whole * step), rest)
            return
        if whole < 2 or whole * math.prod(-(-n // each) for _, n, each in others) <= unroll:
            for count in range(whole):
                yield from inside(point.shifted(loop, count * step), step)
        else:
            if not others:
                self._hoist(loop, point)
            with self.code.loop(0, whole, phis) as counter:
                yield from inside(point.counting(loop, counter, step), step)
        if rest:
            yield from inside(point.shifted(loop, whole * step), rest)

    def _hoist(self, innermost: int, point: IterationPoint) -> None:
        """A tile of several rows has no registers to spare for this."""
        if not self.kernel.inner:
            self.elements.hoist(self.epilogue, self.outer_stores, point, self.kernel.lanes)
        elif innermost in self.kernel.inner and len(self.kernel.tile) < 2:
            self.elements.hoist(self.body, self.inner_stores, point, self.kernel.lanes)

    def in_lanes(self, point: IterationPoint, extents: Extents) -> IterationPoint:
        vector = self.kernel.vector
        return point.along(vector, self.kernel.lanes, extents[vector]) if vector in extents else point

    def emit_epilogue(self, point: IterationPoint, totals: dict[int, Register]) -> None:
        self.elements.write(self.outer_stores, point, self.elements.compute(self.epilogue, point, totals))

    def reduce_in_passes(self, passes: Passes) -> None:
        code, kernel = self.code, self.kernel
        inside = [loop for loop in kernel.outer if loop not in passes.outside]
        blocks = [(loop, kernel.lengths[loop], step) for loop, step in passes.steps]
        with allocated(code, accumulator_bytes(kernel)) as memory:
            cursor = code.scratch(8)
            for start, block in self.walk(
                [*self.steps(passes.outside), *blocks], IterationPoint(), sharded=kernel.shard_loop
            ):
                places = [counter * step for loop, counter, step in start.counters if loop in kernel.inner]
                done = sum(places, code.literal(sum(shift for loop, shift in start.shifts if loop in kernel.inner)))
                carry = _Carry(cursor, done > 0, done.equals(sum(n - block[loop] for loop, n, _ in blocks)))
                cursor.store(memory)
                for corner, extents in self.walk(self.steps(inside), start, sharded=kernel.shard_loop):
                    self.reduce(corner, block | extents, carry)

    def reduce(self, corner: IterationPoint, extents: Extents, carry: _Carry | None = None) -> None:
        """Run the reduced loops for one tile of results, each with its accumulators in registers."""
        kernel, lanes = self.kernel, self.kernel.lanes
        tiled = [(loop, extents[loop], lanes if loop == kernel.vector else 1) for loop, _ in kernel.tile]
        places = [
            [
                (loop, start, min(step, extent - start))
                for (loop, extent, step), start in zip(tiled, starts, strict=True)
            ]
            for starts in itertools.product(*(range(0, extent, step) for _, extent, step in tiled))
        ]

        def moved(point: IterationPoint, place: list[tuple[int, int, int]]) -> IterationPoint:
            for loop, start, _ in place:
                point = point.shifted(loop, start)
            return self.in_lanes(point, {loop: extent for loop, _, extent in place})

        terms = math.prod(map(kernel.trips, kernel.inner))
        sums = [{n: Phi(self.elements.neutral(n, terms, lanes)) for n in self.reductions} for _ in places]
        errors = [{n: Phi(each[n].value) for n in self._compensated_sums(terms)} for each in sums]
        steps = [(loop, extents.get(loop, length), step) for loop, length, step in self.steps(kernel.inner)]
        phis = [phi for each in sums + errors for phi in each.values()]
        unroll = max(self.unroll, _UNROLLED // (len(places) * (len(self.body) + 1)))
        loaded = [kernel.operations[n].detail for n in self.body if kernel.operations[n].name == "load"]
        for access_id in (*loaded, *kernel.prefetched):  # The loops reuse these, which LLVM may not hoist itself.
            self.elements.arrays[access_id].address(corner)
        if len(phis) > self.code.machine.registers // 2 and self.epilogue:
            # LLVM hoists the epilogue's constants out of all loops, and then spills accumulators to make room for them.
            self.code.free_vector_registers()
        for point, inner in self.walk(steps, corner, phis, unroll=unroll):
            if kernel.prefetched and len(point.counters) > len(corner.counters):
                self._prefetch(corner, tiled, point.counters[-1][1])
            for place, accumulators, lost in zip(places, sums, errors, strict=True):
                self._accumulate(moved(self.in_lanes(point, inner), place), accumulators, lost)
        if carry:
            carry.add(phis)
        if not self.outer_stores:
            return
        totals = [{n: phi.value for n, phi in each.items()} for each in sums]
        for each, lost in zip(totals, errors, strict=True):
            # The compensation term of an infinite sum is NaN, and is dropped.
            each |= {n: each[n] + (abs(phi.value) < math.inf).select(phi.value, 0) for n, phi in lost.items()}
        with self.code.when(carry.is_last) if carry else contextlib.nullcontext():
            if kernel.vector in kernel.inner:
                self._epilogue_across_lanes(corner, tiled, totals)
            elif (len(places) * len(self.epilogue) <= _UNROLLED and not self.long_chains) or len(places) == 1:
                for place, each in zip(places, totals, strict=True):
                    self.emit_epilogue(moved(corner, place), self._narrowed(each))
            else:
                spills = {n: self._spill([self._narrowed(each)[n] for each in totals]) for n in self.reductions}
                vectors = -(-tiled[-1][1] // lanes)
                together = vectors if self.long_chains and vectors <= 4 else 1 + (self.long_chains and vectors % 2 == 0)
                self._epilogue_from_spills(spills, corner, tiled, vectors * lanes, together * lanes)

    def transpose(self, corner: IterationPoint, extents: Extents) -> None:
        """Copy a square block whose rows are the source's and whose columns are the target's."""
        source, target = self.elements.arrays
        down, across, size = self.kernel.vector, self.kernel.across, self.kernel.lanes
        assert down is not None and across is not None
        rows = [
            self.elements.load(
                source, corner.shifted(down, min(row, extents[down] - 1)).along(across, size, extents[across])
            )
            for row in range(size)
        ]
        # Interleaving the first half of the rows with the second, log₂ times over, transposes them.
        half = size // 2
        picks = [[lane // 2 + start + size * (lane % 2) for lane in range(size)] for start in (0, half)]
        phis = [Phi(row) for row in rows]
        with self.code.loop(0, half.bit_length(), phis):  # Written out, these shuffles take LLVM very long.
            mixed = [phis[row].value.shuffle(phis[row + half].value, each) for row in range(half) for each in picks]
            for phi, row in zip(phis, mixed, strict=True):
                phi.value = row
        rows = [phi.value for phi in phis]
        for column in range(extents[across]):
            self.elements.store(target, corner.shifted(across, column).along(down, size, extents[down]), rows[column])

    def _prefetch(self, corner: IterationPoint, tiled: list[tuple[int, int, int]], counter: Register) -> None:
        """Prefetch one cache line of each epilogue array per iteration, to spread the requests over the product."""
        (rows, height, _), (columns, width, lanes) = tiled
        shift = (width // lanes).bit_length()
        row, column = counter >> shift, counter & ((1 << shift) - 1)
        with self.code.when(row < height):
            point = corner.counting(rows, row, 1).counting(columns, column, lanes)
            for access_id in self.kernel.prefetched:
                hints = [self.code.literal(hint, INT) for hint in (0, 2, 1)]  # To be read; into the second cache; data.
                self.code.call("llvm.prefetch.p0", [self.elements.arrays[access_id].address(point), *hints])

    def _compensated_sums(self, terms: int) -> list[int]:
        """The float64 sums that are long enough to need compensation, to match NumPy's pairwise summation."""
        operations, is_long_row = (
            self.kernel.operations,
            terms > _COMPENSATED_TERMS and self.kernel.vector in self.kernel.inner,
        )
        return [
            n for n in self.reductions if is_long_row and operations[n].name == "sum" and operations[n].dtype == "d"
        ]

    def _accumulate(self, point: IterationPoint, accumulators: dict[int, Phi], errors: dict[int, Phi]) -> None:
        values = self.elements.compute(self.body, point, {})
        for number, phi in accumulators.items():
            name, operands, _, _ = self.kernel.operations[number]
            if name == "dot":
                total = values[operands[0]].multiply_add(values[operands[1]], phi.value)
            else:
                total = LOWERING_RULES[REDUCTIONS[name]].emit(phi.value, values[operands[0]].astype(phi.value.dtype))
            if number in errors:
                error = values[operands[0]].astype(total.dtype) - (total - phi.value)
                errors[number].value = self._in_filled_lanes(point, errors[number].value + error, errors[number].value)
            total = self._in_filled_lanes(point, total, phi.value)
            values[number] = phi.value = total
        self.elements.write(self.inner_stores, point, values)

    def _in_filled_lanes(self, point: IterationPoint, new: Register, old: Register) -> Register:
        is_cut_short = point.vector in self.kernel.inner and point.filled < point.lanes
        return self.elements.mask(point).select(new, old) if is_cut_short else new

    def _narrowed(self, totals: dict[int, Register]) -> dict[int, Register]:
        return {number: total.astype(self.kernel.operations[number].dtype) for number, total in totals.items()}

    def _epilogue_across_lanes(
        self, corner: IterationPoint, tiled: list[tuple[int, int, int]], totals: list[dict[int, Register]]
    ) -> None:
        folded = {n: _fold_lanes([each[n] for each in totals], self.kernel.operations[n].name) for n in self.reductions}
        if len(totals) == 1:
            self.emit_epilogue(corner, self._narrowed({number: partials[0] for number, partials in folded.items()}))
            return
        spills = {
            n: self._spill([partial.astype(self.kernel.operations[n].dtype) for partial in partials])
            for n, partials in folded.items()
        }
        loop, width, _ = tiled[-1]
        access_ids = [store.access_id for store in self.outer_stores]
        access_ids += [
            self.kernel.operations[n].detail for n in self.epilogue if self.kernel.operations[n].name == "load"
        ]
        plain = all(
            self.kernel.accesses[access_id].loop_strides[loop] in (0, 1)
            and not self.kernel.accesses[access_id].indirect
            for access_id in access_ids
        )
        plain &= not any(self.kernel.accesses[store.access_id].indirect for store in self.outer_stores)
        self._epilogue_from_spills(spills, corner, tiled, width, 1 << (width - 1).bit_length() if plain else 1)

    def _spill(self, partials: list[Register]) -> tuple[Register, np.dtype]:
        dtype = partials[0].dtype
        memory = self.code.scratch(sum(partial.lanes for partial in partials) * dtype.itemsize)
        for position, partial in enumerate(partials):
            flat = MemRef(memory, StridedAccess(dtype, (1,)))
            lanes = partial.lanes
            self.elements.store(flat, IterationPoint().shifted(0, position * lanes).along(0, lanes, lanes), partial)
        return memory, dtype

    def _epilogue_from_spills(
        self,
        spills: dict[int, tuple[Register, np.dtype]],
        corner: IterationPoint,
        tiled: list[tuple[int, int, int]],
        width: int,
        lanes: int,
    ) -> None:
        """Loop over a tile that lies on the stack in rows of `width`, so that a long epilogue is emitted once."""
        last = tiled[-1][0]
        loop_strides = tuple(1 if loop == last else width for loop in range(len(self.kernel.lengths)))
        steps = [(loop, extent, lanes if loop == last else 1) for loop, extent, _ in tiled]
        self.elements.hoist(self.epilogue, self.outer_stores, corner, lanes)
        for point, extents in self.walk(steps, IterationPoint()):
            point = point.along(last, lanes, extents[last])
            totals = {
                number: self.elements.load(MemRef(memory, StridedAccess(dtype, loop_strides), invariant=False), point)
                for number, (memory, dtype) in spills.items()
            }
            self.emit_epilogue(
                point._replace(counters=corner.counters + point.counters, shifts=corner.shifts + point.shifts), totals
            )


def _fold_lanes(vectors: list[Register], reduction: str) -> list[Register]:
    """Reduce each vector across its lanes. The results come packed in order, so the vectors share their shuffles."""
    combine, run = LOWERING_RULES[REDUCTIONS[reduction]].emit, vectors[0].lanes
    while run > 1:  # Each partial result takes `run` neighbouring lanes.
        lanes, alone = vectors[0].lanes, len(vectors) == 1
        low = [lane for lane in range(lanes if alone else 2 * lanes) if lane % run < run // 2]
        high = [lane + run // 2 for lane in low]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(a.shuffle(b, low), a.shuffle(b, high)) for a, b in pairs]
        run //= 2
    return vectors
