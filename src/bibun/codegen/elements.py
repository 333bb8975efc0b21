"""Code for one iteration of a loop nest: loading, computing and storing one vector of elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bibun.codegen.elementwise import LOWERING_RULES
from bibun.codegen.ir import BOOL, BYTE, INT, WORD, Function, Register
from bibun.lowering.nest import REDUCTIONS, BufferAccess, Operation, Store
from bibun.ops.primitive import Shape

_LONG_SUM = 256
"""A float32 sum of more terms than this in one accumulator is kept in float64."""


class StridedAccess(NamedTuple):
    """A buffer access whose layout is settled: the stride of each loop, in elements."""

    dtype: np.dtype
    loop_strides: Shape
    indirect: tuple[tuple[int, int], ...] = ()
    """For each index that is known only at run time: its stride, and the access that loads it."""

    @classmethod
    def of(cls, access: BufferAccess, strides: Shape, loop_strides: Shape) -> "StridedAccess":
        return cls(access.dtype, loop_strides, tuple((strides[axis], via) for axis, via in access.indirect))

    def elements(self, lengths: Sequence[int]) -> int:
        """About how many different ones it touches, in loops of these lengths."""
        walks = [(abs(move), n) for move, n in zip(self.loop_strides, lengths, strict=True) if move]
        return min(math.prod(n for _, n in walks), 1 + sum(move * (n - 1) for move, n in walks))

    def is_shuffled(self, loop: int) -> bool:
        """Whether a vector along this loop can be picked from two plain loads, as one part of a complex array can."""
        return self.loop_strides[loop] in (2, -1) and not self.indirect


class IterationPoint(NamedTuple):
    """A point in a nest's iteration space, and the vector of lanes that starts there."""

    counters: tuple[tuple[int, Register, int], ...] = ()
    """For each open loop: which loop of the nest it walks, its counter, and the elements in one count."""
    shifts: tuple[tuple[int, int], ...] = ()
    """Constant distances along loops."""
    vector: int | None = None
    lanes: int = 1
    filled: int = 1
    """The lanes that lie inside the arrays."""

    def counting(self, loop: int, counter: Register, step: int) -> "IterationPoint":
        return IterationPoint((*self.counters, (loop, counter, step)), *self[1:])

    def shifted(self, loop: int, distance: int) -> "IterationPoint":
        return IterationPoint(self.counters, (*self.shifts, (loop, distance)), *self[2:]) if distance else self

    def along(self, vector: int | None, lanes: int, filled: int) -> "IterationPoint":
        return IterationPoint(self.counters, self.shifts, vector, lanes, filled)


class MemRef(NamedTuple):
    pointer: Register
    access: StridedAccess
    invariant: bool = True
    """The kernel never writes it, so equal loads can be merged."""

    def address(self, point: IterationPoint) -> Register:
        pointer, (dtype, loop_strides, _) = self.pointer, self.access
        for loop, counter, step in point.counters:
            if loop_strides[loop]:
                pointer = pointer.offset(counter.scaled(loop_strides[loop] * step), dtype)
        return pointer.offset(sum(loop_strides[loop] * distance for loop, distance in point.shifts), dtype)


class ElementEmitter:
    def __init__(
        self,
        code: Function,
        operations: Sequence[Operation],
        stores: Sequence[Store],
        accesses: Sequence[StridedAccess],
        pointers: Sequence[Register],
    ) -> None:
        self.code, self.operations = code, operations
        written = {store.access_id for store in stores}
        self.arrays = [
            MemRef(pointer, access, access_id not in written)
            for access_id, (pointer, access) in enumerate(zip(pointers, accesses, strict=True))
        ]
        # An index that is the same in every iteration moves the pointer once, in front of the loops.
        for access_id, array in enumerate(self.arrays):
            if array.access.indirect and not any(any(accesses[via].loop_strides) for _, via in array.access.indirect):
                pointer, _ = self._locate(array, IterationPoint())
                self.arrays[access_id] = array._replace(pointer=pointer, access=array.access._replace(indirect=()))

    def compute(
        self, numbers: Sequence[int], point: IterationPoint, values: dict[int, Register]
    ) -> dict[int, Register]:
        """Add the listed operations' values to those given."""
        for number in numbers:
            if number in values:
                continue
            name, operands, dtype, detail = self.operations[number]
            if name == "load":
                values[number] = self.load(self.arrays[detail], point)
            elif name == "literal":
                values[number] = self.code.literal(
                    np.frombuffer(detail, computed_as(dtype))[0], computed_as(dtype), point.lanes
                )
            elif name == "cast":
                values[number] = values[operands[0]].astype(dtype)
            else:
                values[number] = LOWERING_RULES[name].emit(*(values[operand] for operand in operands))
        return values

    def hoist(self, numbers: Sequence[int], stores: Sequence[Store], point: IterationPoint, lanes: int) -> None:
        """Work out addresses and load constants in front of loops that start at `point`, which LLVM does not do."""
        loaded = [self.arrays[self.operations[n].detail] for n in numbers if self.operations[n].name == "load"]
        for array in (*loaded, *(self.arrays[store.access_id] for store in stores)):
            if any(array.access.loop_strides) or array.access.indirect or not array.invariant:
                array.address(point._replace(shifts=()))
            else:
                self.load(array, point.along(None, lanes, lanes))

    def neutral(self, number: int, terms: int, lanes: int = 1) -> Register:
        """What a reduction's accumulator starts from, given how many terms it will take."""
        name, _, dtype, _ = self.operations[number]
        if REDUCTIONS[name] == "add":
            is_long = name == "sum" and dtype.kind == "f" and terms > _LONG_SUM
            return self.code.literal(0, np.dtype(np.float64) if is_long else dtype, lanes)
        ends = {"f": (-math.inf, math.inf), "b": (0, 1)}.get(dtype.kind) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.code.literal(ends[REDUCTIONS[name] == "minimum"], dtype, lanes)

    def write(self, stores: Sequence[Store], point: IterationPoint, values: dict[int, Register]) -> None:
        for number, access_id, _, accumulates in stores:
            array, value = self.arrays[access_id], values[number]
            self.store(
                array, point, LOWERING_RULES["add"].emit(self.load(array, point), value) if accumulates else value
            )

    def load(self, array: MemRef, point: IterationPoint) -> Register:
        dtype, lanes = computed_as(array.access.dtype), point.lanes
        stored = BYTE if dtype == BOOL else dtype
        if point.vector is not None and point.filled == lanes > 1 and array.access.is_shuffled(point.vector):
            # The two vectors start at the first element and end at the last, so nothing beyond those is read.
            first, move = array.address(point), array.access.loop_strides[point.vector]
            low, high = (first.offset(at, stored) for at in ((0, lanes - 1) if move == 2 else (1 - lanes,) * 2))
            picks = [2 * n + (2 * n >= lanes) for n in range(lanes)] if move == 2 else range(lanes)[::-1]
            low, high = (each.load(stored, lanes, pure=array.invariant) for each in (low, high))
            return low.shuffle(high, picks).astype(dtype)
        pointer, contiguous = self._locate(array, point)
        if pointer.lanes == 1 and not contiguous:
            return pointer.load(stored, pure=array.invariant).astype(dtype).splat(lanes)
        if contiguous and point.filled == lanes:
            return pointer.load(stored, lanes, pure=array.invariant).astype(dtype)
        blank = self.code.literal(0, stored, lanes)
        name = f"llvm.masked.load.{blank.suffix}.p0" if contiguous else f"llvm.masked.gather.{blank.suffix}.v{lanes}p0"
        arguments = [pointer, *self._alignment_and_mask(point), blank]
        return self.code.call(name, arguments, stored, lanes, pure=array.invariant).astype(dtype)

    def store(self, array: MemRef, point: IterationPoint, value: Register) -> None:
        value = value.astype(BYTE) if value.dtype == BOOL else value
        pointer, contiguous = self._locate(array, point)
        if point.lanes == 1 or (contiguous and point.filled == point.lanes):
            pointer.store(value)
        elif contiguous and point.filled == 1:
            # LLVM 22 turns a masked store of one lane into a scalar one, and forgets a truncation folded into it.
            pointer.store(value.shuffle(value, [0]))
        else:
            name = f"store.{value.suffix}.p0" if contiguous else f"scatter.{value.suffix}.v{point.lanes}p0"
            self.code.call(f"llvm.masked.{name}", [value, pointer, *self._alignment_and_mask(point)])

    def _alignment_and_mask(self, point: IterationPoint) -> list[Register]:
        """LLVM 20 needs the alignment as an argument. LLVM 22 has dropped it, but still reads this form."""
        return [self.code.literal(1, INT), self.mask(point)]

    def add_atomically(self, array: MemRef, point: IterationPoint, value: Register) -> None:
        """Add one element, where other threads of a GPU may be adding to it too."""
        pointer, _ = self._locate(array, point)
        operation = "fadd" if value.dtype.kind == "f" else "add"
        text = f'atomicrmw {operation} {pointer}, {value} syncscope("device") monotonic'
        self.code.compute(value.dtype, 1, text, pure=False)

    def mask(self, point: IterationPoint) -> Register:
        return self.code.vector([lane < point.filled for lane in range(point.lanes)], BOOL)

    def _locate(self, array: MemRef, point: IterationPoint) -> tuple[Register, bool]:
        """One pointer, or one for each lane; and whether the lanes are neighbours in memory."""
        dtype, loop_strides, indirect = array.access
        pointer = array.address(point)
        move = 0 if point.vector is None or point.lanes == 1 else loop_strides[point.vector]
        for stride, via in indirect:
            positions = self.arrays[via]
            varies = point.vector is not None and positions.access.loop_strides[point.vector] != 0
            distances = self.load(positions, point if varies else point.along(None, 1, 1)).scaled(stride)
            if distances.lanes > 1:  # Only an access with a single index has such a one.
                return pointer.offset(
                    distances + self.code.vector([move * n for n in range(point.lanes)], WORD), dtype
                ), False
            pointer = pointer.offset(distances, dtype)
        if move in (0, 1):
            return pointer, move == 1
        small = abs(move) * point.lanes < 2**31
        return pointer.offset(
            self.code.vector([move * n for n in range(point.lanes)], np.dtype(np.int32) if small else WORD), dtype
        ), False


def computed_as(dtype: np.dtype) -> np.dtype:
    """Half precision is only ever copied, which an integer of its size does as well."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.char == "e" else dtype
