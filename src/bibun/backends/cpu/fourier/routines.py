"""The native routines of a Fourier transform. None depends on a length or a layout, so each is compiled once.

Each lane of a vector holds another line of the array. A block of lines is loaded into a scratch buffer of such
vectors, transformed there in place by decimation in frequency, and stored. Tables say where each vector lies, so
reversing the digits, exchanging the parts for an inverse, and packing a real line all cost nothing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bibun.codegen import jit
from bibun.codegen.ir import INT, POINTER, WORD, Function, Module, Register
from bibun.codegen.machine import host

STAGE_WORDS = 6
"""A stage's routine, its array, and up to four arguments."""


def lanes_of(dtype: np.dtype) -> int:
    """Wider vectors would push the scratch buffer out of the first cache."""
    return min(host().vector_bytes, 32) // dtype.itemsize


def roots(steps: np.ndarray | int, order: int) -> np.ndarray:
    """`exp(-2j * pi * steps / order)`, exact on the axes."""
    steps = 4 * (np.asarray(steps, np.int64) % order)
    quarters = (2 * steps + order) // (2 * order)
    return np.exp(-0.5j * np.pi * (steps - quarters * order) / order) * np.array([1, -1j, -1, 1j])[quarters % 4]


class Number(NamedTuple):
    x: Register
    y: Register

    def plus(self, other: "Number") -> "Number":
        return Number(self.x + other.x, self.y + other.y)

    def minus(self, other: "Number") -> "Number":
        return Number(self.x - other.x, self.y - other.y)

    def times(self, x: Register | float, y: Register | float) -> "Number":
        return Number(self.x.multiply_add(x, -(self.y * y)), self.x.multiply_add(y, self.y * x))

    def turned(self, steps: int, order: int) -> "Number":
        if 4 * steps % order:
            root = complex(roots(steps, order))
            return self.times(root.real, root.imag)
        x, y = self
        return Number(*[(x, y), (y, -x), (-x, -y), (-y, x)][4 * steps // order % 4])


def _transformed(points: Sequence[Number]) -> list[Number]:
    """A short transform, written out."""
    count = len(points)
    if count == 2:
        return [points[0].plus(points[1]), points[0].minus(points[1])]
    if count % 2 == 0:
        even, odd = _transformed(points[::2]), _transformed(points[1::2])
        odd = [each.turned(k, count) for k, each in enumerate(odd)]
        return [*map(Number.plus, even, odd), *map(Number.minus, even, odd)]
    # Opposite points share their cosines and sines.
    sums, gaps = (list(map(way, points[1 : count // 2 + 1], points[::-1])) for way in (Number.plus, Number.minus))
    results = [functools.reduce(Number.plus, sums, points[0])] * count
    for k in range(1, count // 2 + 1):
        weights = roots(k * np.arange(1, count // 2 + 1), count)
        mean = _weighted(sums, weights.real, points[0])
        swing = _weighted(gaps[1:], weights.imag[1:], Number(*(part * weights.imag[0] for part in gaps[0])))
        results[k], results[-k] = mean.minus(swing.turned(1, 4)), mean.plus(swing.turned(1, 4))
    return results


def _weighted(terms: Sequence[Number], weights: np.ndarray, total: Number) -> Number:
    for term, weight in zip(terms, weights, strict=True):
        total = Number(term.x.multiply_add(weight, total.x), term.y.multiply_add(weight, total.y))
    return total


class Stage:
    """A routine being defined. It takes its arguments, the plan, the plan's numbers, the scratch buffer, the arrays
    of the operand's and the result's parts, and the offset of each lane's line in those."""

    def __init__(self, code: Function, dtype: np.dtype) -> None:
        self.code, self.dtype, self.lanes = code, dtype, lanes_of(dtype)
        given, self.plan, self.numbers, self.scratch, self.arrays, self.lines = code.parameters
        self.part, *self.arguments = [_word(given, at) for at in range(STAGE_WORDS - 1)]

    def line(self, part: Register, lane: int = 0) -> Register:
        """Where a lane's line starts in one of the four arrays."""
        array = self.arrays.offset(part, WORD).load(POINTER)
        return array.offset(_word(self.lines, (part >> 1) * self.lanes + lane), self.dtype)

    def number(self, index: Register) -> Register:
        return self.numbers.offset(index, self.dtype).load(self.dtype).splat(self.lanes)

    def slot(self, index: Register) -> Register:
        """The vector of the scratch buffer that this word of the plan names."""
        return self.scratch.offset(_word(self.plan, index))

    def load(self, pointer: Register) -> Register:
        return pointer.load(self.dtype, self.lanes)


def butterflies(stage: Stage, radix: int, is_last: bool, is_direct: bool) -> None:
    """In each of some groups, transform the points that lie a span apart, and multiply them by twiddle factors.

    Where the lanes are neighbours in memory, a first round reads the arrays directly and a last one writes them, so
    that arithmetic hides the wait. That last one is given a table of each group's first row, and a scale.
    """
    code, (groups, span, factors, stride) = stage.code, stage.arguments
    half = stage.lanes * stage.dtype.itemsize
    parts = [stage.line(stage.part), stage.line(stage.part ^ 1)] if is_direct else []

    def slots(first: Register, gap: Register | int) -> list[list[Register]]:
        points = [stage.scratch.offset((first + gap * at) * (2 * half)) for at in range(radix)]
        return [[each, each.moved(half)] for each in points]

    def rows(first: Register, gap: Register) -> list[list[Register]]:
        starts = [part.offset(first * stride, stage.dtype) for part in parts]
        return [[start.offset(gap * stride * at, stage.dtype) for start in starts] for at in range(radix)]

    def transformed(places: list[list[Register]]) -> list[Number]:
        return _transformed([Number(*map(stage.load, each)) for each in places])

    def store(places: list[Register], result: Sequence[Register]) -> None:
        for place, vector in zip(places, result, strict=True):
            place.store(vector)

    with code.loop(0, groups) as group:
        if is_last:
            places = slots(group * radix, 1)
            targets = rows(_word(stage.plan, span + group), groups) if is_direct else places
            for target, result in zip(targets, transformed(places), strict=True):
                store(target, [each * stage.number(factors) for each in result] if is_direct else result)
            return
        with code.loop(0, span) as step:
            places, factor = slots(group * span * radix + step, span), factors + step * (2 * radix - 2)
            for at, result in enumerate(transformed(rows(step, span) if is_direct else places)):
                turned = result.times(*(stage.number(factor + (2 * at - n)) for n in (2, 1))) if at else result
                store(places[at], turned)


def mirrored(stage: Stage) -> None:
    """Between the spectrum of a real line and that of its even and odd points, taken as complex ones.

    For each pair of opposite frequencies the plan has four vectors to read, and four to write.
    """
    count, table, factors, _ = stage.arguments
    with stage.code.loop(0, count) as pair:
        slots = [stage.slot(table + pair * 8 + at) for at in range(8)]
        x, y, other_x, other_y = map(stage.load, slots[:4])
        even = Number(x + other_x, y - other_y)
        odd = Number(x - other_x, y + other_y).times(*(stage.number(factors + pair * 2 + at) for at in range(2)))
        for slot, value in zip(slots[4:], (*even.plus(odd), even.x - odd.x, odd.y - even.y), strict=True):
            slot.store(value)


def copied(stage: Stage, layout: str, is_store: bool) -> None:
    """To or from the scratch buffer. In the array, neighbours lie "across" the lines, "along" them, or neither."""
    code, lanes, dtype, (count, stride, table, factor) = stage.code, stage.lanes, stage.dtype, stage.arguments
    starts = [stage.line(stage.part, lane) for lane in range(lanes)]
    scale = stage.number(factor)
    if layout == "along":
        with code.loop(0, (count + (lanes - 1)) >> (lanes.bit_length() - 1)) as tile:
            first = (tile * lanes < count - lanes).select(tile * lanes, count - lanes)  # The last tile overlaps.
            slots = [stage.slot(table + first + at) for at in range(lanes)]
            rows = [start.offset(first, dtype) for start in starts]
            sources, targets = (slots, rows) if is_store else (rows, slots)
            for target, vector in zip(targets, _transposed(list(map(stage.load, sources))), strict=True):
                target.store(vector * scale if is_store else vector)
        return
    with code.loop(0, count) as point:
        slot, places = stage.slot(table + point), [start.offset(point * stride, dtype) for start in starts]
        if not is_store:
            slot.store(stage.load(places[0]) if layout == "across" else _packed([x.load(dtype) for x in places]))
        elif layout == "across":
            places[0].store(stage.load(slot) * scale)
        else:
            vector = stage.load(slot) * scale
            for lane, place in enumerate(places):
                place.store(vector.shuffle(vector, [lane]))


def _packed(scalars: list[Register]) -> Register:
    vector = scalars[0].splat(len(scalars))
    for lane, scalar in enumerate(scalars[1:], 1):
        vector = vector.code.compute(vector.dtype, vector.lanes, f"insertelement {vector}, {scalar}, i32 {lane}")
    return vector


def _transposed(rows: list[Register]) -> list[Register]:
    """Each round exchanges the blocks beside the diagonal, in blocks of twice the size."""
    size = len(rows)
    for block in (1 << power for power in range(size.bit_length() - 1)):
        low = [lane + (size - block if lane & block else 0) for lane in range(size)]
        high = [lane + block for lane in low]
        rows = [rows[at & ~block].shuffle(rows[at | block], high if at & block else low) for at in range(size)]
    return rows


def _word(table: Register, index: Register | int) -> Register:
    return table.offset(index, WORD).load(WORD)


@functools.cache
def stage_routine(define: Callable[..., None], dtype: np.dtype, *options: object) -> jit.Routine:
    """The cache keeps it alive."""
    code = Function(Module(host(), 2), "stage", [(POINTER, 1)] * 6)
    define(Stage(code, dtype), *options)
    code.finish()
    return jit.Routine(jit.load(code.module), "stage")


@functools.cache
def driver() -> jit.Routine:
    """Takes each block of lines through a plan's stages.

    The plan starts with the counts of stages, blocks and lanes. `lines` has each block's offsets in the operand, and
    then in the result. The scratch buffer follows one vector of zeros.
    """
    code = Function(Module(host()), "fourier", [(POINTER, 1)] * 9)
    plan, lines, numbers, scratch, *parts, status = code.parameters
    stages, blocks, lanes = (_word(plan, at) for at in range(3))
    arrays = code.scratch(8 * len(parts))
    for at, part in enumerate(parts):
        arrays.offset(at, WORD).store(part)
    scratch.moved(-32).store(code.literal(0, WORD, 4))
    with code.loop(0, blocks) as block, code.loop(0, stages) as number:
        stage = plan.offset(number * STAGE_WORDS + 3, WORD)
        own = lines.offset(block * 2 * lanes, WORD)
        code.call(stage.load(POINTER), [stage.offset(1, WORD), plan, numbers, scratch, arrays, own])
    status.store(code.literal(0, INT))
    code.finish()
    return jit.Routine(jit.load(code.module), "fourier")
