"""Emits what one GPU thread does for a nest. The code for single elements is the CPU's, with one lane."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from bibun.backends.cuda.scheduling import Grid
from bibun.codegen.elements import ElementEmitter, IterationPoint
from bibun.codegen.elementwise import LOWERING_RULES
from bibun.codegen.ir import BOOL, BYTE, POINTER, WORD, Function, Module, Phi, Register
from bibun.lowering.nest import REDUCTIONS, needed

SLOT_BITS = 16
"""An operand is one word: its low bits pick the table's slot that holds a base address, the rest is an offset."""
_RADIX = 8
_COUNT = np.dtype(np.uint32)


def emit_grid(module: Module, name: str, grid: Grid) -> None:
    """Define `void name(table, *operands)`. It does nothing if the table's first byte says that a check has failed."""
    code = Function(module, name, [(POINTER, 1)] + [(WORD, 1)] * len(grid.accesses))
    thread = Thread(code, name, grid)
    with code.when(code.parameters[0].load(BYTE).equals(0)):
        thread.run()
    code.finish()


class Thread:
    def __init__(self, code: Function, name: str, grid: Grid) -> None:
        self.code, self.name, self.grid = code, name, grid
        table, *words = code.parameters
        bases = [table.offset(word & (2**SLOT_BITS - 1), WORD).load(POINTER) for word in words]
        pointers = [base.offset(word >> SLOT_BITS) for base, word in zip(bases, words, strict=True)]
        self.elements = ElementEmitter(code, grid.operations, grid.stores, grid.accesses, pointers)
        self.reductions = [number for number, each in enumerate(grid.operations) if each.name in REDUCTIONS]
        self.inner_stores = [store for store in grid.stores if store.inner]
        self.outer_stores = [store for store in grid.stores if not store.inner]
        self.thread, self.block = (code.call(f"llvm.nvvm.read.ptx.sreg.{n}.x", [], _COUNT) for n in ("tid", "ctaid"))
        self.member = self.thread % grid.team if grid.adjacent else self.thread / grid.teams

    def run(self) -> None:
        code, grid = self.code, self.grid
        # The GPU divides 32-bit numbers much faster.
        counted = _COUNT if grid.blocks * grid.teams < 2**31 else WORD
        team = self.thread / grid.team if grid.adjacent else self.thread % grid.teams
        number = self.block.astype(counted) * grid.teams + team.astype(counted)
        active = number < grid.tiles
        places = self._places(self._counters(number, grid.parallel))
        epilogue = needed(grid.operations, [store.operation for store in self.outer_stores], inner=False)
        with self._loops(grid.serial, IterationPoint(), []) as serial:
            points = [IterationPoint(serial.counters + point.counters) for point, _ in places]
            totals = self._reduce(points, active)
            with code.when(active & self.member.equals(0)):
                # Every load comes before any store, so that they can all be under way at once.
                results = [self.elements.compute(epilogue, *each) for each in zip(points, totals, strict=True)]
                for point, (_, inside), values in zip(points, places, results, strict=True):
                    with code.when(inside):
                        for store in self.outer_stores:
                            if grid.atomic and store.accumulates:
                                self.elements.add_atomically(
                                    self.elements.arrays[store.access_id], point, values[store.operation]
                                )
                            else:
                                self.elements.write([store], point, values)

    def _counters(self, number: Register, loops: Sequence[int]) -> dict[int, Register]:
        counters = {}
        for loop in loops:
            trips = self.grid.trips(loop)
            counters[loop] = (number if loop == loops[-1] else number % trips).astype(WORD)
            number = number / trips
        return counters

    def _places(self, counters: dict[int, Register]) -> list[tuple[IterationPoint, Register]]:
        """Each result of the tile, and whether it exists. One that does not stands on the thread's first."""
        grid, places = self.grid, []
        for steps in itertools.product(*(range(size) for _, size in grid.tile)):
            own, inside = dict(counters), self.code.literal(True, BOOL)
            for (loop, _), step in zip(grid.tile, steps, strict=True):
                own[loop] = own[loop] + step * grid.trips(loop)
                if (step + 1) * grid.trips(loop) > grid.lengths[loop]:
                    fits = own[loop] < grid.lengths[loop]
                    own[loop], inside = fits.select(own[loop], counters[loop]), inside & fits
            places.append((IterationPoint(tuple((loop, counter, 1) for loop, counter in own.items())), inside))
        return places

    @contextlib.contextmanager
    def _loops(self, loops: Sequence[int], point: IterationPoint, phis: Sequence[Phi]) -> Iterator[IterationPoint]:
        with contextlib.ExitStack() as stack:
            for loop in loops:
                point = point.counting(loop, stack.enter_context(self.code.loop(0, self.grid.lengths[loop], phis)), 1)
            yield point

    def _reduce(self, points: list[IterationPoint], active: Register) -> list[dict[int, Register]]:
        code, grid = self.code, self.grid
        if not grid.spread and not grid.inner:
            return [{} for _ in points]
        length = math.prod(grid.lengths[loop] for loop in grid.spread)
        rounds, rest = divmod(length, grid.team)
        terms = (rounds + 1) * math.prod(grid.lengths[loop] for loop in grid.inner)
        sums = [{n: Phi(self.elements.neutral(n, terms)) for n in self.reductions} for _ in points]
        phis = [phi for each in sums for phi in each.values()]
        counted = _COUNT if length < 2**31 else WORD

        def take(turn: Register) -> None:
            counters = self._counters(turn.astype(counted) * grid.team + self.member.astype(counted), grid.spread)
            with self._loops(grid.inner, IterationPoint(tuple((*each, 1) for each in counters.items())), phis) as inner:
                for point, accumulators in zip(points, sums, strict=True):
                    self._accumulate(IterationPoint(point.counters + inner.counters), accumulators)

        with code.when(active, phis):
            if rounds:
                with code.loop(0, rounds, phis) as turn:
                    take(turn)
            if rest:
                with code.when(self.member < rest, phis):
                    take(code.literal(rounds))
        if grid.team > 1 and phis:
            self._combine([(grid.operations[n].name, phi) for each in sums for n, phi in each.items()])
        return [{n: phi.value.astype(grid.operations[n].dtype) for n, phi in each.items()} for each in sums]

    def _accumulate(self, point: IterationPoint, accumulators: dict[int, Phi]) -> None:
        operations = self.grid.operations
        roots = [*self.reductions, *(store.operation for store in self.inner_stores)]
        body = [number for number in needed(operations, roots, inner=True) if number not in self.reductions]
        values = self.elements.compute(body, point, {})
        for number, phi in accumulators.items():
            name, (first, *others) = operations[number].name, (values[each] for each in operations[number].operands)
            if name == "dot":
                phi.value = first.multiply_add(others[0], phi.value)
            else:
                phi.value = LOWERING_RULES[REDUCTIONS[name]].emit(phi.value, first.astype(phi.value.dtype))
            values[number] = phi.value
        self.elements.write(self.inner_stores, point, values)

    def _combine(self, sums: list[tuple[str, Phi]]) -> None:
        """Leave the team's totals with its first member. Each member reads only what later ones have written."""
        code, grid, symbol = self.code, self.grid, f"{self.name}_shared"
        size = 8 * grid.threads
        code.module.declarations[symbol] = (
            f"@{symbol} = internal addrspace(3) global [{size * len(sums)} x i8] undef, align 8"
        )
        shared = code.compute(POINTER, 1, f"addrspacecast ptr addrspace(3) @{symbol} to ptr")
        own = [
            shared.offset(size * n).offset(self.thread.astype(WORD), phi.value.dtype) for n, (_, phi) in enumerate(sums)
        ]
        holders, apart = grid.team, 1 if grid.adjacent else grid.teams
        while holders > 1:
            readers = max(1, holders // _RADIX)
            with code.when((self.member >= readers) & (self.member < holders)):
                for place, (_, phi) in zip(own, sums, strict=True):
                    place.store(phi.value)
            code.call("llvm.nvvm.barrier0", [])
            with code.when(self.member < readers, [phi for _, phi in sums]):
                for place, (name, phi) in zip(own, sums, strict=True):
                    for other in range(readers, holders, readers):
                        part = place.offset(other * apart, phi.value.dtype).load(phi.value.dtype)
                        phi.value = LOWERING_RULES[REDUCTIONS[name]].emit(phi.value, part)
            holders = readers
