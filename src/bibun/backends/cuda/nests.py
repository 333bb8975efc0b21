"""Emits the parts of a nest that one thread runs by itself. Its elements have the CPU's code, with one lane."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from bibun.backends.cuda.grids import Grid
from bibun.codegen.elements import ElementEmitter, IterationPoint
from bibun.codegen.elementwise import LOWERING_RULES
from bibun.codegen.ir import Function, Phi, Register
from bibun.lowering.nest import REDUCTIONS, needed

Sums = dict[int, Phi]
"""One result's accumulator for each reduction."""

_MOST_SUMS = 64
_WRITTEN_OUT = 1024
"""Loops of no more operations than this in all are written out, so that their arrays can stay in registers."""


class NestEmitter:
    def __init__(self, code: Function, grid: Grid, pointers: Sequence[Register]) -> None:
        self.code, self.grid, operations = code, grid, grid.operations
        self.elements = ElementEmitter(code, operations, grid.stores, grid.accesses, pointers)
        self.reductions = [number for number, each in enumerate(operations) if each.name in REDUCTIONS]
        self.inner_stores = [store for store in grid.stores if store.inner]
        self.outer_stores = [store for store in grid.stores if not store.inner]
        roots = [*self.reductions, *(store.operation for store in self.inner_stores)]
        self.body = [number for number in needed(operations, roots, inner=True) if number not in self.reductions]
        self.epilogue = grid.epilogue

    @contextlib.contextmanager
    def loops(self, loops: Sequence[int], point: IterationPoint, phis: Sequence[Phi] = ()) -> Iterator[IterationPoint]:
        with contextlib.ExitStack() as stack:
            for loop in loops:
                point = point.counting(loop, stack.enter_context(self.code.loop(0, self.grid.lengths[loop], phis)), 1)
            yield point

    def unrolled(self, count: int, size: int, phis: Sequence[Phi], take: Callable[[Register, int], None]) -> None:
        """Take `count` steps, each named by a base and a constant to add. The loads of `size` are under way at once."""
        rounds = count // size if count >= 2 * size else 0
        if rounds:
            with self.code.loop(0, rounds, phis) as turn:
                for step in range(size):
                    take(turn.scaled(size), step)
        for step in range(rounds * size, count):
            take(self.code.literal(0), step)

    def start(self, terms: int) -> Sums:
        return {number: Phi(self.elements.neutral(number, terms)) for number in self.reductions}

    def reduce(self, loops: Sequence[int], size: int, points: Sequence[IterationPoint], sums: Sequence[Sums]) -> None:
        """Run reduced loops whole for several results at once, with `size` steps of the last one unrolled."""
        phis = [phi for each in sums for phi in each.values()]
        with self.loops(loops[:-1], IterationPoint(), phis) as outer:

            def take(base: Register | None = None, step: int = 0) -> None:
                for point, own in zip(points, sums, strict=True):
                    point = point._replace(counters=point.counters + outer.counters)
                    if base is not None:
                        point = point.counting(loops[-1], base, 1).shifted(loops[-1], step)
                    self._accumulate(point, own)

            if loops:
                self.unrolled(self.grid.lengths[loops[-1]], size, phis, take)
            else:
                take()

    def combined(self, number: int, total: Register, part: Register) -> Register:
        return LOWERING_RULES[REDUCTIONS[self.grid.operations[number].name]].emit(total, part.astype(total.dtype))

    def totals(self, sums: Sums) -> dict[int, Register]:
        return {number: phi.value.astype(self.grid.operations[number].dtype) for number, phi in sums.items()}

    def _accumulate(self, point: IterationPoint, sums: Sums) -> None:
        values = self.elements.compute(self.body, point, {})
        for number, phi in sums.items():
            operation = self.grid.operations[number]
            first, *others = (values[each] for each in operation.operands)
            is_product = operation.name == "dot"
            phi.value = (
                first.multiply_add(others[0], phi.value) if is_product else self.combined(number, phi.value, first)
            )
            values[number] = phi.value
        self.elements.write(self.inner_stores, point, values)


def emit_serially(code: Function, grid: Grid, pointers: Sequence[Register]) -> None:
    """The whole nest in one thread, whatever its schedule."""
    nest, lengths = NestEmitter(code, grid, pointers), grid.lengths
    outer, reduced = [*reversed(grid.parallel), *grid.serial], [*grid.inner, *reversed(grid.spread)]
    written: list[int] = []
    count, depth = 1, math.prod(lengths[loop] for loop in reduced)
    while outer and count * lengths[outer[-1]] <= min(_MOST_SUMS, _WRITTEN_OUT // len(grid.operations)):
        written.insert(0, outer.pop())
        count *= lengths[written[0]]
    if outer and not reduced:
        outer, written = outer + written, []
    with nest.loops(outer, IterationPoint()) as first:
        steps = itertools.product(*(range(lengths[loop]) for loop in written))
        points = [first._replace(shifts=tuple(zip(written, each, strict=True))) for each in steps]
        sums = [nest.start(depth) for _ in points]
        if reduced:
            is_short = count * depth * len(grid.operations) <= 2 * _WRITTEN_OUT
            nest.reduce(reduced, depth if is_short else 2, points, sums)
        for point, own in zip(points, sums, strict=True):
            nest.elements.write(nest.outer_stores, point, nest.elements.compute(nest.epilogue, point, nest.totals(own)))
