"""Emits a blocked product. For each block of results it packs blocks of the operands, sums their products, and then
runs the epilogue.

Packed operands are read in order, whatever their strides, and are padded with zeros to whole register tiles.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

from bibun.backends.cpu.blocking import Product
from bibun.backends.cpu.kernel import Kernel
from bibun.codegen.elements import ElementEmitter, IterationPoint
from bibun.codegen.elementwise import is_long
from bibun.codegen.ir import POINTER, Function, Phi, Register
from bibun.lowering.nest import needed

_LINE = 64

Counters = dict[int, Register]
Strides = dict[int, int]
"""By loop, how far a step moves through a packed buffer, in elements."""


@contextlib.contextmanager
def allocated(code: Function, size: int) -> Iterator[Register]:
    """Aligned bytes. A thread's stack is too small, and memory from the arena would not be in this core's cache."""
    memory = code.call("malloc", [code.literal(size + _LINE)], POINTER)
    yield memory.offset(-memory.convert("ptrtoint", code.literal(0).dtype) & (_LINE - 1))
    code.call("free", [memory])


class PackedProduct:
    def __init__(self, code: Function, kernel: Kernel, pointers: Sequence[Register]) -> None:
        product = Product.of(kernel)
        assert product is not None
        self.code, self.kernel, self.product = code, kernel, product
        self.elements = ElementEmitter(code, kernel.operations, kernel.stores, kernel.accesses, pointers)
        self.dtype, self.tile = kernel.operations[product.operation].dtype, dict(kernel.tile)
        (self.row, self.height), (self.column, self.width) = kernel.tile
        self.spans: dict[int, tuple[Register, Register]] = {}
        """By loop, where the present block starts, and its extent."""

        self.depths, depth = self._dense(kernel.inner, 1, {})
        self.by_rows = kernel.accesses[product.left].loop_strides[kernel.inner[-1]] == 1
        """The left operand is packed row by row, as it lies. Otherwise the rows of a tile lie side by side."""
        # A vector may be stored past the end of a run. The next run, or these gaps, take what is left over.
        self.left_moves = (self._odd(depth + kernel.lanes), 1) if self.by_rows else (1, self.height)
        panel = self._odd(self.height * (self.left_moves[0] if self.by_rows else depth + 1))
        self.left_strides, left_size = self._dense(product.rows, panel, self.tile)
        self.right_strides, right_size = self._dense(product.columns, self._odd(depth * self.width), self.tile)
        columns, row_size = self._dense(product.columns, self.width, self.tile)
        self.sum_row = self._odd(row_size)
        rows, sums_size = self._dense(product.rows, self.sum_row * self.height, self.tile)
        self.sum_strides = rows | columns
        self.sizes = left_size, right_size, sums_size

    def emit(self) -> None:
        sides = (*self.product.columns, *self.product.rows)
        loops = [*(loop for loop in self.kernel.outer if loop not in sides), *sides]
        with allocated(self.code, sum(self.sizes) * self.dtype.itemsize) as self.left:
            self.right = self.left.offset(self.sizes[0], self.dtype)
            self.sums = self.right.offset(self.sizes[1], self.dtype)
            self._results(
                sorted(loops, key=lambda loop: self.kernel.trips(loop) > 1), [self.product.right, self.product.left]
            )

    def _results(self, loops: Sequence[int], unpacked: Sequence[int]) -> None:
        kernel = self.kernel
        if all(kernel.trips(loop) == 1 for loop in kernel.inner):  # An operand is packed as soon as it is settled.
            for _ in self._blocks(kernel.inner):
                unmoving = {self.product.left: self.product.columns, self.product.right: self.product.rows}
                ready = [each for each in unpacked if set(loops) <= set(unmoving[each])]
                unpacked = [each for each in unpacked if each not in ready]
                self._pack(ready)
        if loops:
            for _ in self._blocks(loops[:1]):
                self._results(loops[1:], unpacked)
            return
        for _ in self._blocks(kernel.inner):
            self._pack(unpacked)
            self._multiply()
        self._epilogue()

    def _blocks(self, loops: Sequence[int]) -> Iterator[None]:
        if not loops:
            yield
            return
        code, kernel, (loop, *others) = self.code, self.kernel, loops
        length, step = code.literal(kernel.lengths[loop]), kernel.step(loop)
        if kernel.trips(loop) == 1 and loop != kernel.shard_loop:
            self.spans[loop] = code.literal(0), length
            yield from self._blocks(others)
            return
        is_sharded = loop == kernel.shard_loop
        first, last = code.parameters[1:] if is_sharded else map(code.literal, (0, kernel.trips(loop)))
        with code.when(first < last), code.loop(first, last) as block:
            left = length - block * step
            self.spans[loop] = block * step, (left < step).select(left, step)
            yield from self._blocks(others)

    # Within a block.

    def _walk(
        self, steps: Sequence[tuple[int, int]], *, whole: bool = False
    ) -> Iterator[tuple[Counters, dict[int, int]]]:
        """Yields each loop's counter and the elements in its step. The last may be short, unless all are `whole`."""
        if not steps:
            yield {}, {}
            return
        code, ((loop, step), *others) = self.code, steps
        length, extent = self.kernel.lengths[loop], self.spans[loop][1]

        def inside(counter: Register, elements: int) -> Iterator[tuple[Counters, dict[int, int]]]:
            for counters, extents in self._walk(others, whole=whole):
                yield {loop: counter} | counters, {loop: elements} | extents

        if self.kernel.blocks[loop] == 1 or length <= step:
            yield from inside(code.literal(0), min(length, step))
            return
        count = (extent + (step - 1) * whole) / step
        with code.when(count > 0), code.loop(0, count) as counter:
            yield from inside(counter, step)
        if length % step and not whole:
            with code.when(count * step < extent):
                yield from inside(count, length % step)

    def _point(self, counters: Counters, steps: dict[int, int]) -> IterationPoint:
        """In the whole iteration space."""
        starts = [(loop, start, 1) for loop, (start, _) in self.spans.items()]
        return IterationPoint((*starts, *((loop, counter, steps.get(loop, 1)) for loop, counter in counters.items())))

    def _place(self, buffer: Register, counters: Counters, strides: Strides) -> Register:
        for loop, counter in counters.items():
            buffer = buffer.offset(counter.scaled(strides[loop]), self.dtype) if loop in strides else buffer
        return buffer

    def _in_memory_order(self, access_id: int, outer: Sequence[int]) -> list[int]:
        """The reduced loops keep their order among themselves, which is that of the packed operand."""
        strides, inner = self.kernel.accesses[access_id].loop_strides, iter(self.kernel.inner)
        order = sorted([*outer, *self.kernel.inner], key=lambda loop: -abs(strides[loop]))
        return [next(inner) if loop in self.kernel.inner else loop for loop in order]

    def _pack(self, access_ids: Sequence[int]) -> None:
        for access_id in access_ids:
            (self._pack_left if access_id == self.product.left else self._pack_right)()

    def _pack_right(self) -> None:
        source, lanes = self.elements.arrays[self.product.right], self.kernel.lanes
        strides = self.right_strides | {loop: depth * self.width for loop, depth in self.depths.items()}
        loops = self._in_memory_order(self.product.right, self.product.columns)
        for counters, extents in self._walk([(loop, self.tile.get(loop, 1)) for loop in loops]):
            point, target = self._point(counters, self.tile), self._place(self.right, counters, strides)
            for start in range(0, self.width, lanes):
                vector = self.code.literal(0, self.dtype, lanes)
                if (filled := min(extents[self.column] - start, lanes)) > 0:
                    vector = self.elements.load(
                        source, point.shifted(self.column, start).along(self.column, lanes, filled)
                    )
                target.offset(start, self.dtype).store(vector)

    def _pack_left(self) -> None:
        source, lanes, last = self.elements.arrays[self.product.left], self.kernel.lanes, self.kernel.inner[-1]
        steps = self.tile | ({last: lanes} if self.by_rows else {})
        strides = self.left_strides | {x: n * self.left_moves[1] * steps.get(x, 1) for x, n in self.depths.items()}
        loops = self._in_memory_order(self.product.left, self.product.rows)
        for counters, extents in self._walk([(loop, steps.get(loop, 1)) for loop in loops]):
            point, target = self._point(counters, steps), self._place(self.left, counters, strides)
            if not self.by_rows:
                down = point.along(self.row, 1 << (self.height - 1).bit_length(), extents[self.row])
                target.store(self.elements.load(source, down))
            for row in range(self.height * self.by_rows):
                along = point.shifted(self.row, min(row, extents[self.row] - 1)).along(last, lanes, extents[last])
                target.offset(row * self.left_moves[0], self.dtype).store(self.elements.load(source, along))

    def _multiply(self) -> None:
        code, kernel, dtype, lanes = self.code, self.kernel, self.dtype, self.kernel.lanes
        depth = math.prod((self.spans[loop][1] for loop in kernel.inner), start=code.literal(1))
        earlier = [self.spans[loop][0] for loop in kernel.inner if kernel.trips(loop) > 1]
        places = list(itertools.product(range(self.height), range(0, self.width, lanes)))
        loops = (*self.product.columns, *self.product.rows)
        for counters, _ in self._walk([(loop, self.tile.get(loop, 1)) for loop in loops], whole=True):
            left, right = (
                self._place(self.left, counters, self.left_strides),
                self._place(self.right, counters, self.right_strides),
            )
            totals = [Phi(code.literal(0, dtype, lanes)) for _ in places]
            code.free_vector_registers()
            with code.loop(0, depth, totals) as k:
                a, b = left.offset(k.scaled(self.left_moves[1]), dtype), right.offset(k.scaled(self.width), dtype)
                for (row, column), total in zip(places, totals, strict=True):
                    factor = a.offset(row * self.left_moves[0], dtype).load(dtype, pure=True).splat(lanes)
                    total.value = factor.multiply_add(
                        b.offset(column, dtype).load(dtype, lanes, pure=True), total.value
                    )
            corner = self._place(self.sums, counters, self.sum_strides)
            targets = [corner.offset(row * self.sum_row + column, dtype) for row, column in places]
            if earlier:
                with code.when(sum(earlier[1:], earlier[0]) > 0, totals):
                    for target, total in zip(targets, totals, strict=True):
                        total.value += target.load(dtype, lanes)
            for target, total in zip(targets, totals, strict=True):
                target.store(total.value)

    def _epilogue(self) -> None:
        kernel, product = self.kernel, self.product
        numbers = needed(kernel.operations, [store.operation for store in kernel.stores], inner=False)
        has_long_chains = any(is_long(kernel.operations[number].name) for number in numbers)
        lanes = kernel.lanes * (2 if has_long_chains and not self.width % (2 * kernel.lanes) else 1)
        moves = kernel.accesses[kernel.stores[0].access_id].loop_strides
        loops = sorted([*product.rows, *product.columns[:-1]], key=lambda loop: -abs(moves[loop]))
        strides = self.sum_strides | {self.row: self.sum_row, self.column: lanes}
        for row, _ in self._walk([(loop, 1) for loop in loops]):
            self.elements.hoist(numbers, kernel.stores, self._point(row, {}), lanes)
            for column, extents in self._walk([(self.column, lanes)]):
                point = self._point(row | column, {self.column: lanes}).along(self.column, lanes, extents[self.column])
                totals = {product.operation: self._place(self.sums, row | column, strides).load(self.dtype, lanes)}
                self.elements.write(kernel.stores, point, self.elements.compute(numbers, point, totals))

    # Layouts.

    def _dense(self, loops: Sequence[int], size: int, steps: dict[int, int]) -> tuple[Strides, int]:
        """Of a block along these loops, in which one step of each takes `size` elements; and its size."""
        strides = {}
        for loop in reversed(loops):
            strides[loop], size = size, size * -(-self.kernel.blocks[loop] // steps.get(loop, 1))
        return strides, size

    def _odd(self, size: int) -> int:
        """An odd number of cache lines, so that runs which lie this far apart share no cache set."""
        line = _LINE // self.dtype.itemsize
        return (-(-size // line) | 1) * line
