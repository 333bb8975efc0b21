"""Emits what one GPU thread does for a nest that is spread over many."""

import math
from collections.abc import Sequence

import numpy as np

from bibun.backends.cuda.grids import Grid
from bibun.backends.cuda.nests import NestEmitter, Sums
from bibun.codegen.elements import IterationPoint
from bibun.codegen.ir import BOOL, BYTE, POINTER, WORD, Function, Module, Phi, Register

SLOT_BITS = 16
"""An operand is one word: its low bits pick the table's slot that holds a base address, the rest is an offset."""
_COUNT = np.dtype(np.uint32)
_ONE_STAGE = 16
_AT_ONCE = 4
"""A thread loads for this many results before it stores them."""


def begin_kernel(module: Module, name: str, count: int) -> tuple[Function, list[Register]]:
    """Begin `void name(table, *operands)`, and give the operands' addresses."""
    code = Function(module, name, [(POINTER, 1)] + [(WORD, 1)] * count)
    table, *words = code.parameters
    pointers = []
    for word in words:
        address = table.offset(word & (2**SLOT_BITS - 1), WORD).load(WORD) + (word >> SLOT_BITS)
        pointer = code.compute(POINTER, 1, f"inttoptr {address} to ptr addrspace(1)")
        pointers.append(code.compute(POINTER, 1, f"addrspacecast ptr addrspace(1) {pointer.name} to ptr"))
    # In a graph, a kernel may start while those before it still run, and gets this far.
    # LLVM would move loads across its own intrinsics for these.
    code.emit('call void asm sideeffect "griddepcontrol.wait; griddepcontrol.launch_dependents;", "~{memory}"()')
    return code, pointers


def thread_and_block(code: Function) -> list[Register]:
    return [code.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", [], _COUNT) for name in ("tid", "ctaid")]


def emit_grid(module: Module, name: str, grid: Grid) -> None:
    """The kernel writes nothing if the table's first byte says that a check has failed."""
    code, pointers = begin_kernel(module, name, len(grid.accesses))
    Thread(code, name, grid, pointers).run()
    code.finish()


class Thread:
    """A member of a team sums its share of the terms for a whole tile, and then finishes its share of the results."""

    def __init__(self, code: Function, name: str, grid: Grid, pointers: Sequence[Register]) -> None:
        self.code, self.name, self.grid = code, name, grid
        self.running = code.parameters[0].load(BYTE).equals(0)
        self.nest = NestEmitter(code, grid, pointers)
        self.thread, block = thread_and_block(code)
        self.member = self.thread % grid.team if grid.adjacent else self.thread / grid.teams
        self.counters, self.active = self._tile(block)
        # Elsewhere only the last stores wait for the flag, so that the loads need not.
        if self.nest.inner_stores or any(access.indirect for access in grid.accesses):
            self.active &= self.running
        self.size = grid.tile_size
        self.finishers = min(grid.team, self.size)

    def run(self) -> None:
        code, grid, nest = self.code, self.grid, self.nest
        with nest.loops(grid.serial, IterationPoint()) as serial:
            first = self.member % self.finishers
            own = [self._place(first + step, serial) for step in range(0, self.size, self.finishers)]
            finishes = self.active & (self.member < self.finishers)
            loaded = self._load_early(own[0][0], finishes) if grid.team > 1 and len(own) == 1 else {}
            sums = self._reduce([self._place(first.like(step), serial)[0] for step in range(self.size)])
            if grid.team > 1 and nest.reductions:
                sums = self._combine(sums)
            with code.when(finishes):
                for start in range(0, len(own), _AT_ONCE):
                    part = list(zip(own, sums, strict=True))[start : start + _AT_ONCE]
                    results = [nest.elements.compute(nest.epilogue, p, loaded | nest.totals(s)) for (p, _), s in part]
                    for ((point, inside), _), values in zip(part, results, strict=True):
                        with code.when(inside & self.running):
                            self._store(point, values)

    def _store(self, point: IterationPoint, values: dict[int, Register]) -> None:
        elements = self.nest.elements
        for store in self.nest.outer_stores:
            if self.grid.atomic and store.accumulates:
                elements.add_atomically(elements.arrays[store.access_id], point, values[store.operation])
            else:
                elements.write([store], point, values)

    def _load_early(self, point: IterationPoint, wanted: Register) -> dict[int, Register]:
        """What the epilogue reads arrives while the sums are made."""
        operations = self.grid.operations
        loads = [n for n in self.nest.epilogue if operations[n].name == "load" and operations[n].dtype.char != "e"]
        phis = {number: Phi(self.code.literal(0, operations[number].dtype)) for number in loads}
        with self.code.when(wanted, list(phis.values())):
            for number, value in self.nest.elements.compute(loads, point, {}).items():
                phis[number].value = value
        return {number: phi.value for number, phi in phis.items()}

    def _tile(self, block: Register) -> tuple[dict[int, Register], Register]:
        """Which tile the thread's team has along each loop, and whether that exists."""
        grid = self.grid
        # The GPU divides 32-bit numbers much faster.
        counted = _COUNT if grid.blocks * grid.teams < 2**31 else WORD
        team = (self.thread / grid.team if grid.adjacent else self.thread % grid.teams).astype(counted)
        number = block.astype(counted) * grid.teams + team
        return _digits(number, {loop: grid.trips(loop) for loop in grid.parallel}), number < grid.tiles

    def _place(self, number: Register, serial: IterationPoint) -> tuple[IterationPoint, Register]:
        """A result of the tile, and whether it exists. One that does not stands on the tile's first."""
        grid, own, inside = self.grid, dict(self.counters), self.code.literal(True, BOOL)
        for loop, size in grid.tile:
            step, number = _divided(number, size)
            # Neighbouring threads are to touch neighbouring elements.
            first = own[loop] * size if grid.adjacent else own[loop]
            own[loop] = first + step.astype(WORD) * (1 if grid.adjacent else grid.trips(loop))
            if grid.lengths[loop] % size:
                fits = own[loop] < grid.lengths[loop]
                own[loop], inside = fits.select(own[loop], first), inside & fits
        return IterationPoint(serial.counters + tuple((loop, counter, 1) for loop, counter in own.items())), inside

    def _reduce(self, points: list[IterationPoint]) -> list[Sums]:
        code, grid, nest = self.code, self.grid, self.nest
        if not grid.spread and not grid.inner:
            return [{} for _ in points]
        lengths = {loop: grid.lengths[loop] for loop in grid.spread}
        rounds, rest = divmod(length := math.prod(lengths.values()), grid.team)
        sums = [nest.start((rounds + 1) * math.prod(grid.lengths[loop] for loop in grid.inner)) for _ in points]
        phis = [phi for each in sums for phi in each.values()]
        member = self.member.astype(_COUNT if length < 2**31 and len(lengths) > 1 else WORD)

        def take(number: Register) -> None:
            counters = tuple((*each, 1) for each in _digits(number, lengths).items())
            nest.reduce(grid.inner, grid.unroll, [IterationPoint(each.counters + counters) for each in points], sums)

        def take_round(base: Register, step: int) -> None:
            take(base.astype(member.dtype) * grid.team + member + step * grid.team)

        with code.when(self.active, phis):
            nest.unrolled(rounds, 1 if grid.inner else grid.unroll, phis, take_round)
            has_more, last = member < rest, member + rounds * grid.team
            if rest and (nest.inner_stores or grid.inner):
                with code.when(has_more, phis):
                    take(last)
            elif rest:  # A branch would keep these loads from starting with the others.
                before = [phi.value for phi in phis]
                take(has_more.select(last, 0))
                for phi, old in zip(phis, before, strict=True):
                    phi.value = has_more.select(phi.value, old)
        return sums

    def _combine(self, sums: list[Sums]) -> list[Sums]:
        """The totals of the thread's own results. In a large team, groups of finishers each add some members' sums."""
        code, grid, nest, finishers = self.code, self.grid, self.nest, self.finishers
        apart = 1 if grid.adjacent else grid.teams
        row = grid.threads + apart  # The gap keeps the finishers on different banks.
        share = grid.team if grid.team <= _ONE_STAGE else max(finishers, 1 << grid.team.bit_length() // 2)
        groups, thread, member = grid.team // share, self.thread.astype(WORD), self.member.astype(WORD)
        dtypes = {number: phi.value.dtype for number, phi in sums[0].items()}
        stored = {number: BYTE if dtype == BOOL else dtype for number, dtype in dtypes.items()}
        shared = {n: self._shared(n, (self.size + (groups > 1)) * row * stored[n].itemsize) for n in dtypes}

        def put(own: Sums, at: Register) -> None:
            for number, phi in own.items():
                shared[number].offset(at, stored[number]).store(phi.value.astype(stored[number]))

        def add(own: Sums, at: Register, count: int, step: int) -> None:
            for number, phi in own.items():
                first, kind = shared[number].offset(at, stored[number]), stored[number]
                parts = [first.offset(n * step, kind).load(kind).astype(dtypes[number]) for n in range(count)]
                while len(parts) > 1:
                    parts = [nest.combined(number, *pair) for pair in zip(parts[::2], parts[1::2], strict=True)]
                phi.value = parts[0]

        for result, own in enumerate(sums):
            put(own, thread + result * row)
        code.call("llvm.nvvm.barrier0", [])
        sums = sums[: self.size // finishers]
        phis = [phi for each in sums for phi in each.values()]
        with code.when(member < finishers * groups, phis):
            start = thread + (member / finishers * share - member) * apart + member % finishers * row
            for turn, own in enumerate(sums):
                add(own, start + turn * finishers * row, share, apart)
            if groups > 1:
                put(sums[0], thread + self.size * row)
        if groups > 1:
            code.call("llvm.nvvm.barrier0", [])
            with code.when(member < finishers, phis):
                add(sums[0], thread + self.size * row, groups, finishers * apart)
        return sums

    def _shared(self, number: int, size: int) -> Register:
        symbol = f"{self.name}_shared{number}"
        self.code.module.constants.append(f"@{symbol} = internal addrspace(3) global [{size} x i8] undef, align 16")
        return self.code.compute(POINTER, 1, f"addrspacecast ptr addrspace(3) @{symbol} to ptr")


def _divided(number: Register, size: int) -> tuple[Register, Register]:
    """The remainder and the quotient. Those of a literal are literals, so that equal loads are seen to be equal."""
    if number.name.isdigit():
        return number.like(int(number.name) % size), number.like(int(number.name) // size)
    return number % size, number / size


def _digits(number: Register, bases: dict[int, int]) -> dict[int, Register]:
    """A counter for each loop, from the one that changes fastest."""
    counters = {}
    for position, (loop, base) in enumerate(bases.items(), 1):
        counters[loop] = (number if position == len(bases) else number % base).astype(WORD)
        number = number / base
    return counters
