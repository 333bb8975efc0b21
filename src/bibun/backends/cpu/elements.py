"""Code for one step of a nest: loading, computing and storing one vector of elements."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bibun.backends.cpu.ir import BOOL, BYTE, WORD, Function, Register
from bibun.backends.cpu.kernel import Access, Kernel
from bibun.backends.cpu.operations import RECIPES
from bibun.backends.cpu.records import operand_address
from bibun.lowering.nest import REDUCTIONS, Store

_LONG_SUM = 256
"""A float32 sum of more terms than this in one accumulator is kept in float64."""


class Spot(NamedTuple):
    """A place in the loops, and the lanes that start there."""

    counters: tuple[tuple[int, Register, int], ...] = ()
    """For each open loop: which loop of the nest it walks, its counter, and the elements in one count."""
    shifts: tuple[tuple[int, int], ...] = ()
    """Constant distances along loops."""
    vector: int | None = None
    lanes: int = 1
    filled: int = 1
    """The lanes that lie inside the arrays."""

    def counting(self, loop: int, counter: Register, step: int) -> "Spot":
        return Spot((*self.counters, (loop, counter, step)), *self[1:])

    def shifted(self, loop: int, distance: int) -> "Spot":
        return Spot(self.counters, (*self.shifts, (loop, distance)), *self[2:]) if distance else self

    def along(self, vector: int | None, lanes: int, filled: int) -> "Spot":
        return Spot(self.counters, self.shifts, vector, lanes, filled)


class Array(NamedTuple):
    pointer: Register
    access: Access
    steady: bool = True
    """Nothing is written to it between two loads."""

    def address(self, spot: Spot) -> Register:
        pointer, (dtype, moves, _, _) = self.pointer, self.access
        for loop, counter, step in spot.counters:
            if moves[loop]:
                pointer = pointer.offset(counter * (moves[loop] * step), dtype)
        return pointer.offset(sum(moves[loop] * distance for loop, distance in spot.shifts), dtype)


class Elements:
    def __init__(self, code: Function, kernel: Kernel, operands: Register) -> None:
        self.code, self.kernel = code, kernel
        written = {store.port for store in kernel.stores}
        self.arrays = [
            Array(operand_address(operands, port), access, port not in written)
            for port, access in enumerate(kernel.accesses)
        ]

    def compute(self, numbers: Sequence[int], spot: Spot, values: dict[int, Register]) -> dict[int, Register]:
        """Add the listed operations' values to those given."""
        for number in numbers:
            if number in values:
                continue
            name, operands, dtype, detail = self.kernel.operations[number]
            if name == "load":
                values[number] = self.load(self.arrays[detail], spot)
            elif name == "literal":
                values[number] = self.code.literal(
                    np.frombuffer(detail, computed_as(dtype))[0], computed_as(dtype), spot.lanes
                )
            elif name == "cast":
                values[number] = values[operands[0]].astype(dtype)
            else:
                values[number] = RECIPES[name].emit(*(values[operand] for operand in operands))
        return values

    def neutral(self, number: int, terms: int, lanes: int = 1) -> Register:
        """What a reduction's accumulator starts from, given how many terms it will take."""
        name, _, dtype, _ = self.kernel.operations[number]
        if REDUCTIONS[name] == "add":
            is_long = name == "sum" and dtype.kind == "f" and terms > _LONG_SUM
            return self.code.literal(0, np.dtype(np.float64) if is_long else dtype, lanes)
        ends = {"f": (-math.inf, math.inf), "b": (0, 1)}.get(dtype.kind) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return self.code.literal(ends[REDUCTIONS[name] == "minimum"], dtype, lanes)

    def write(self, stores: Sequence[Store], spot: Spot, values: dict[int, Register]) -> None:
        for number, port, _, accumulates in stores:
            array, value = self.arrays[port], values[number]
            self.store(array, spot, RECIPES["add"].emit(self.load(array, spot), value) if accumulates else value)

    def load(self, array: Array, spot: Spot) -> Register:
        dtype, lanes = computed_as(array.access.dtype), spot.lanes
        stored = BYTE if dtype == BOOL else dtype
        pointer, contiguous = self._locate(array, spot)
        if pointer.lanes == 1 and not contiguous:
            return pointer.load(stored, pure=array.steady).astype(dtype).splat(lanes)
        if contiguous and spot.filled == lanes:
            return pointer.load(stored, lanes, pure=array.steady).astype(dtype)
        blank = self.code.literal(0, stored, lanes)
        name = f"llvm.masked.load.{blank.suffix}.p0" if contiguous else f"llvm.masked.gather.{blank.suffix}.v{lanes}p0"
        return self.code.call(name, [pointer, self.mask(spot), blank], stored, lanes, pure=array.steady).astype(dtype)

    def store(self, array: Array, spot: Spot, value: Register) -> None:
        value = value.astype(BYTE) if value.dtype == BOOL else value
        pointer, contiguous = self._locate(array, spot)
        if spot.lanes == 1 or (contiguous and spot.filled == spot.lanes):
            pointer.store(value)
        elif contiguous and spot.filled == 1:
            # LLVM 22 turns a masked store of one lane into a scalar one, and forgets a truncation folded into it.
            pointer.store(value.shuffle(value, [0]))
        else:
            name = f"store.{value.suffix}.p0" if contiguous else f"scatter.{value.suffix}.v{spot.lanes}p0"
            self.code.call(f"llvm.masked.{name}", [value, pointer, self.mask(spot)])

    def mask(self, spot: Spot) -> Register:
        return self.code.vector([lane < spot.filled for lane in range(spot.lanes)], BOOL)

    def _locate(self, array: Array, spot: Spot) -> tuple[Register, bool]:
        """One pointer, or one for each lane; and whether the lanes are neighbours in memory."""
        dtype, moves, via, via_stride = array.access
        pointer = array.address(spot)
        move = 0 if spot.vector is None or spot.lanes == 1 else moves[spot.vector]
        if via is not None:
            positions = self.arrays[via]
            varies = spot.vector is not None and positions.access.moves[spot.vector] != 0
            distances = self.load(positions, spot if varies else spot.along(None, 1, 1)) * via_stride
            if distances.lanes > 1:
                return pointer.offset(
                    distances + self.code.vector([move * n for n in range(spot.lanes)], WORD), dtype
                ), False
            pointer = pointer.offset(distances, dtype)
        if move in (0, 1):
            return pointer, move == 1
        small = abs(move) * spot.lanes < 2**31
        return pointer.offset(
            self.code.vector([move * n for n in range(spot.lanes)], np.dtype(np.int32) if small else WORD), dtype
        ), False


def computed_as(dtype: np.dtype) -> np.dtype:
    """Half precision is only ever copied, which an integer of its size does as well."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.char == "e" else dtype
