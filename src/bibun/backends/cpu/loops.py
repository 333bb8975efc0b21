"""Emits a kernel's loops: around the results, around the reductions, and over a register tile's epilogue."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from bibun.backends.cpu.elements import Array, Elements, Spot
from bibun.backends.cpu.ir import INT, POINTER, WORD, Cell, Function, Module, Register
from bibun.backends.cpu.kernel import Access, Kernel
from bibun.backends.cpu.operations import RECIPES, is_long
from bibun.lowering.nest import REDUCTIONS, needed

_FLUSH_TO_ZERO = 0x8000
_UNROLLED = 48
"""Short loops are written out, up to this many operations."""
_DRIFTING = 4096
"""A float64 sum of more terms than this in each lane also adds up its rounding errors."""

Extents = dict[int, int]


def emit_kernel(module: Module, name: str, kernel: Kernel) -> None:
    """Define `void name(operands, first, last)`. Where it has several parts, it takes those trips of its first loop."""
    code = Function(module, name, [(POINTER, 1), (WORD, 1), (WORD, 1)])
    if kernel.flushes:
        # Decaying state ends up subnormal, which some processors handle a hundred times more slowly.
        mode, flushing = code.scratch(4), code.scratch(4)
        code.call("llvm.x86.sse.stmxcsr", [mode])
        flushing.store(mode.load(INT) | _FLUSH_TO_ZERO)
        code.call("llvm.x86.sse.ldmxcsr", [flushing])
    emitter = Emitter(code, kernel)
    steps = [(loop, kernel.lengths[loop], kernel.step(loop)) for loop in kernel.outer]
    for spot, extents in emitter.walk(steps, Spot(), shared=kernel.parts > 1):
        if kernel.across is not None:
            emitter.transpose(spot, extents)
        elif kernel.inner:
            emitter.reduce(spot, extents)
        else:
            emitter.conclude(emitter.in_lanes(spot, extents), {})
    if kernel.flushes:
        code.call("llvm.x86.sse.ldmxcsr", [mode])
    code.finish()


class Emitter:
    def __init__(self, code: Function, kernel: Kernel) -> None:
        self.code, self.kernel = code, kernel
        self.elements = Elements(code, kernel, code.parameters[0])
        operations = kernel.operations
        self.reductions = [number for number, operation in enumerate(operations) if operation.name in REDUCTIONS]
        self.inner_stores = [store for store in kernel.stores if store.inner]
        self.outer_stores = [store for store in kernel.stores if not store.inner]
        roots = [*self.reductions, *(store.operation for store in self.inner_stores)]
        self.body = [number for number in needed(operations, roots, inner=True) if number not in self.reductions]
        self.epilogue = needed(operations, [store.operation for store in self.outer_stores], inner=False)
        self.chains = any(is_long(operations[number].name) for number in self.epilogue)
        """The epilogue is best run on several vectors at once, whose instructions fill each other's waits."""

    def walk(
        self,
        steps: Sequence[tuple[int, int, int]],
        spot: Spot,
        cells: Sequence[Cell] = (),
        *,
        shared: bool = False,
        unroll: int = 1,
    ) -> Iterator[tuple[Spot, Extents]]:
        """Open a loop for each (loop, length, step), and yield inside them: for whole steps, and for each rest."""
        if not steps:
            yield spot, {}
            return
        (loop, length, step), others = steps[0], steps[1:]
        whole, rest = divmod(length, step)

        def inside(spot: Spot, extent: int) -> Iterator[tuple[Spot, Extents]]:
            for inner, extents in self.walk(others, spot, cells, unroll=unroll):
                yield inner, {loop: extent, **extents}

        if shared:
            _, first, last = self.code.parameters
            with self.code.when(first < whole), self.code.loop(first, (last < whole).select(last, whole)) as counter:
                yield from inside(spot.counting(loop, counter, step), step)
            if rest:
                with self.code.when(last > whole):
                    yield from inside(spot.shifted(loop, whole * step), rest)
            return
        if whole < 2 or whole * math.prod(-(-n // each) for _, n, each in others) <= unroll:
            for count in range(whole):
                yield from inside(spot.shifted(loop, count * step), step)
        else:
            with self.code.loop(0, whole, cells) as counter:
                yield from inside(spot.counting(loop, counter, step), step)
        if rest:
            yield from inside(spot.shifted(loop, whole * step), rest)

    def in_lanes(self, spot: Spot, extents: Extents) -> Spot:
        vector = self.kernel.vector
        return spot.along(vector, self.kernel.lanes, extents[vector]) if vector in extents else spot

    def conclude(self, spot: Spot, totals: dict[int, Register]) -> None:
        self.elements.write(self.outer_stores, spot, self.elements.compute(self.epilogue, spot, totals))

    def reduce(self, corner: Spot, extents: Extents) -> None:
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

        def moved(spot: Spot, place: list[tuple[int, int, int]]) -> Spot:
            for loop, start, _ in place:
                spot = spot.shifted(loop, start)
            return self.in_lanes(spot, {loop: extent for loop, _, extent in place})

        terms = math.prod(map(kernel.trips, kernel.inner))
        sums = [{n: Cell(self.elements.neutral(n, terms, lanes)) for n in self.reductions} for _ in places]
        errors = [{n: Cell(each[n].value) for n in self._drifting(terms)} for each in sums]
        steps = [(loop, kernel.lengths[loop], kernel.step(loop)) for loop in kernel.inner]
        cells = [cell for each in sums + errors for cell in each.values()]
        for spot, inner in self.walk(steps, corner, cells, unroll=_UNROLLED // (len(places) * (len(self.body) + 1))):
            if kernel.prefetched and len(spot.counters) > len(corner.counters):
                self._prefetch(corner, tiled, spot.counters[-1][1])
            for place, accumulators, lost in zip(places, sums, errors, strict=True):
                self._accumulate(moved(self.in_lanes(spot, inner), place), accumulators, lost)
        if not self.outer_stores:
            return
        totals = [{n: cell.value for n, cell in each.items()} for each in sums]
        for each, lost in zip(totals, errors, strict=True):
            # The errors of an infinite sum are NaN.
            each |= {n: each[n] + (abs(cell.value) < math.inf).select(cell.value, 0) for n, cell in lost.items()}
        if kernel.vector in kernel.inner:
            self._conclude_across_lanes(corner, tiled, totals)
        elif (len(places) * len(self.epilogue) <= _UNROLLED and not self.chains) or len(places) == 1:
            for place, each in zip(places, totals, strict=True):
                self.conclude(moved(corner, place), self._narrowed(each))
        else:
            spills = {n: self._spill([self._narrowed(each)[n] for each in totals]) for n in self.reductions}
            vectors = -(-tiled[-1][1] // lanes)
            together = vectors if self.chains and vectors <= 4 else 1 + (self.chains and vectors % 2 == 0)
            self._conclude_from(spills, corner, tiled, vectors * lanes, together * lanes)

    def transpose(self, corner: Spot, extents: Extents) -> None:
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
        cells = [Cell(row) for row in rows]
        with self.code.loop(0, half.bit_length(), cells):  # Written out, these shuffles take LLVM very long.
            mixed = [cells[row].value.shuffle(cells[row + half].value, each) for row in range(half) for each in picks]
            for cell, row in zip(cells, mixed, strict=True):
                cell.value = row
        rows = [cell.value for cell in cells]
        for column in range(extents[across]):
            self.elements.store(target, corner.shifted(across, column).along(down, size, extents[down]), rows[column])

    def _prefetch(self, corner: Spot, tiled: list[tuple[int, int, int]], counter: Register) -> None:
        """Ask for one more line of each of the tile's far arrays, so that the requests are spread over the product."""
        (rows, height, _), (columns, width, lanes) = tiled
        shift = (width // lanes).bit_length()
        row, column = counter >> shift, counter & ((1 << shift) - 1)
        with self.code.when(row < height):
            spot = corner.counting(rows, row, 1).counting(columns, column, lanes)
            for port in self.kernel.prefetched:
                hints = [self.code.literal(hint, INT) for hint in (0, 2, 1)]  # To be read; into the second cache; data.
                self.code.call("llvm.prefetch.p0", [self.elements.arrays[port].address(spot), *hints])

    def _drifting(self, terms: int) -> list[int]:
        """The long sums along the lanes that have no wider type to be kept in. NumPy would add those in pairs."""
        operations, is_long_row = self.kernel.operations, terms > _DRIFTING and self.kernel.vector in self.kernel.inner
        return [
            n for n in self.reductions if is_long_row and operations[n].name == "sum" and operations[n].dtype == "d"
        ]

    def _accumulate(self, spot: Spot, accumulators: dict[int, Cell], errors: dict[int, Cell]) -> None:
        values = self.elements.compute(self.body, spot, {})
        for number, cell in accumulators.items():
            name, operands, _, _ = self.kernel.operations[number]
            if name == "dot":
                total = values[operands[0]].multiply_add(values[operands[1]], cell.value)
            else:
                total = RECIPES[REDUCTIONS[name]].emit(cell.value, values[operands[0]].astype(cell.value.dtype))
            if number in errors:
                error = values[operands[0]].astype(total.dtype) - (total - cell.value)
                errors[number].value = self._in_filled_lanes(spot, errors[number].value + error, errors[number].value)
            total = self._in_filled_lanes(spot, total, cell.value)
            values[number] = cell.value = total
        self.elements.write(self.inner_stores, spot, values)

    def _in_filled_lanes(self, spot: Spot, new: Register, old: Register) -> Register:
        is_cut_short = spot.vector in self.kernel.inner and spot.filled < spot.lanes
        return self.elements.mask(spot).select(new, old) if is_cut_short else new

    def _narrowed(self, totals: dict[int, Register]) -> dict[int, Register]:
        return {number: total.astype(self.kernel.operations[number].dtype) for number, total in totals.items()}

    def _conclude_across_lanes(
        self, corner: Spot, tiled: list[tuple[int, int, int]], totals: list[dict[int, Register]]
    ) -> None:
        folded = {n: _fold_lanes([each[n] for each in totals], self.kernel.operations[n].name) for n in self.reductions}
        if len(totals) == 1:
            self.conclude(corner, self._narrowed({number: partials[0] for number, partials in folded.items()}))
            return
        spills = {
            n: self._spill([partial.astype(self.kernel.operations[n].dtype) for partial in partials])
            for n, partials in folded.items()
        }
        loop, width, _ = tiled[-1]
        ports = [store.port for store in self.outer_stores]
        ports += [self.kernel.operations[n].detail for n in self.epilogue if self.kernel.operations[n].name == "load"]
        plain = all(
            self.kernel.accesses[port].moves[loop] in (0, 1) and self.kernel.accesses[port].via is None
            for port in ports
        )
        plain &= all(self.kernel.accesses[store.port].via is None for store in self.outer_stores)
        self._conclude_from(spills, corner, tiled, width, 1 << (width - 1).bit_length() if plain else 1)

    def _spill(self, partials: list[Register]) -> tuple[Register, np.dtype]:
        dtype = partials[0].dtype
        memory = self.code.scratch(sum(partial.lanes for partial in partials) * dtype.itemsize)
        for position, partial in enumerate(partials):
            flat = Array(memory, Access(dtype, (1,)))
            lanes = partial.lanes
            self.elements.store(flat, Spot().shifted(0, position * lanes).along(0, lanes, lanes), partial)
        return memory, dtype

    def _conclude_from(
        self,
        spills: dict[int, tuple[Register, np.dtype]],
        corner: Spot,
        tiled: list[tuple[int, int, int]],
        width: int,
        lanes: int,
    ) -> None:
        """Loop over a tile that lies on the stack in rows of `width`, so that a long epilogue is emitted once."""
        last = tiled[-1][0]
        moves = tuple(1 if loop == last else width for loop in range(len(self.kernel.lengths)))
        steps = [(loop, extent, lanes if loop == last else 1) for loop, extent, _ in tiled]
        for spot, extents in self.walk(steps, Spot()):
            spot = spot.along(last, lanes, extents[last])
            totals = {
                number: self.elements.load(Array(memory, Access(dtype, moves), steady=False), spot)
                for number, (memory, dtype) in spills.items()
            }
            self.conclude(
                spot._replace(counters=corner.counters + spot.counters, shifts=corner.shifts + spot.shifts), totals
            )


def _fold_lanes(vectors: list[Register], reduction: str) -> list[Register]:
    """Reduce each vector across its lanes. The results come packed in order, so the vectors share their shuffles."""
    combine, run = RECIPES[REDUCTIONS[reduction]].emit, vectors[0].lanes
    while run > 1:  # Each partial result takes `run` neighbouring lanes.
        lanes, alone = vectors[0].lanes, len(vectors) == 1
        low = [lane for lane in range(lanes if alone else 2 * lanes) if lane % run < run // 2]
        high = [lane + run // 2 for lane in low]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [combine(a.shuffle(b, low), a.shuffle(b, high)) for a, b in pairs]
        run //= 2
    return vectors
