"""Indexing that gives, or is done on, an array whose length is known only at run time."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.extents.lengths import Extent, Index, Length, bound_of, broadcast, common, fold, length_of, value_of
from bibun.capture.extents.ragged import Ragged, View, made, reaching, reader_of, shape_of, spread
from bibun.capture.flow.iterators import Steps, as_integer, larger, smaller
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.functions.indexing import DynamicIndex, positions, written
from bibun.ops.gathering import INDEX, require
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of, zeros
from bibun.ops.shaping import as_dtype
from bibun.ops.views import view
from bibun.tape.intervals import difference, interval_of, narrow
from bibun.tape.tracing import Traced


class Run(NamedTuple):
    """A slice, clipped to its axis."""

    start: Value
    step: int
    length: Length


def nonzero(machine: Any, mask: Any) -> Ragged:
    """`np.argwhere`."""
    shape, reader = shape_of(mask), reader_of(machine, mask)
    most = math.prod(map(bound_of, shape))

    def step(index: Index, places: Value, count: Any) -> list[Value]:
        if isinstance(count, Traced):
            narrow(count, 0, most - 1)
        for axis, at in enumerate(index):  # Writing each, and counting only some, needs no branch.
            places = written(places, (count, axis), at)
        return [places, count + (reader.read(index) != 0)]

    blank = zeros(ArrayType((most, len(shape)), INDEX))
    places, count = map(stop_gradient, fold(shape, step, [blank, np.int64(0)]))
    count = as_integer(machine, count)
    if isinstance(count, Traced):
        narrow(count, 0, most)
    return Ragged(
        machine,
        (Extent(count, most), len(shape)),
        INDEX,
        View(places, lambda index: index, operator.getitem, (slice(count),)),
    )


def columns(machine: Any, table: Ragged) -> tuple[Ragged, ...]:
    return tuple(select(machine, table, (slice(None), axis)) for axis in range(bound_of(table.shape[1])))


def select(machine: Any, x: Any, items: Sequence[Any], key: Any = None) -> Any:
    """`x[items]`. Each item is None, `...`, a slice, a number or an array. `key` is the index as the user has it."""
    selected, is_view = selection(machine, x, items, key)
    is_fixed = not any(isinstance(length, Extent) for length in selected.shape)
    if is_view and selected.shape and is_fixed and type(x) is not Ragged:
        return view(
            _Window(machine, x, items),
            machine.promoted(x, [each for each in _bounds(items) if isinstance(each, Wrapper)]),
        )
    return selected if is_view and selected.shape else made(machine, selected.shape, x.dtype, selected.reader())


def selection(machine: Any, x: Any, items: Sequence[Any], key: Any = None) -> tuple[Ragged, bool]:
    """The selected elements in their places, and whether NumPy gives them so, as a view."""
    lengths, own, original = iter(shape_of(x)), reaching(machine), tuple(items) if key is None else key
    items = _expanded(machine, shape_of(x), items)
    arrays = [item for item in items if _is_picking(item) and shape_of(item)]
    picked = broadcast(list(map(shape_of, arrays))) if arrays else ()
    picking = [at for at, item in enumerate(items) if _is_picking(item)]
    # The axes of index arrays stand where those do if they are neighbours, and otherwise in front.
    first = picking[0] if picking and picking[-1] - picking[0] < len(picking) else 0
    shape: list[Length] = []
    rules: list[Callable[[Index], Value]] = []
    for at, item in enumerate(items):
        if at == first:
            own_axes = slice(len(shape), len(shape) + len(picked))
            shape += picked
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            run = _clipped(machine, item, whole := next(lengths))
            rules.append(_walking(run, len(shape), bound_of(whole), own))
            shape.append(run.length)
        elif item is not ...:
            rules.append(_looking_up(machine, item, next(lengths), own_axes if shape_of(item) else None))
    located = View(x, lambda index: tuple(rule(index) for rule in rules), operator.getitem, (original,))
    return Ragged(machine, shape, x.dtype, located), not arrays


def _is_picking(item: Any) -> bool:
    return not (item is None or item is ... or type(item) is slice)


def is_mask(item: Any) -> bool:
    return isinstance(item, Ragged | Wrapper | np.ndarray) and item.dtype.kind == "b"


def _bounds(items: Sequence[Any]) -> list[Any]:
    return [each for item in items if type(item) is slice for each in (item.start, item.stop)]


def _expanded(machine: Any, shape: Sequence[Length], items: Sequence[Any]) -> list[Any]:
    """With an item for each axis: slices after the ellipsis, and integer arrays for the masks."""
    widths = [0 if item is None or item is ... else len(shape_of(item)) if is_mask(item) else 1 for item in items]
    ellipses = sum(item is ... for item in items)
    if sum(widths) > len(shape) or ellipses > 1:
        raise IndexError(f"too many indices for an array of {len(shape)} axes.")
    found, axis = [], 0
    for item, width in zip([*items, ...][: len(items) + 1 - ellipses], [*widths, 0], strict=False):
        if item is ...:
            found += [..., *[slice(None)] * (width := len(shape) - sum(widths))]
        elif is_mask(item):
            for lengths in zip(shape[axis:], shape_of(item), strict=False):
                common(*lengths, IndexError)
            found += columns(machine, machine.nonzero(item))
        elif _is_picking(item) and (item.dtype if type(item) is Ragged else type_of(item).dtype).kind not in "iu":
            raise IndexError("an index is made of integers, booleans, slices, None and ...")
        else:
            found.append(item)
        axis += width
    return found


def _clipped(machine: Any, part: slice, whole: Length) -> Run:
    step, size = 1 if part.step is None else part.step, value_of(whole)
    if not step:
        raise ValueError("slice step cannot be zero")
    if part.start is None and part.stop is None and step == 1:
        return Run(0, 1, whole)
    ends = (0, size) if step > 0 else (-1, size - 1)

    def clipped(bound: Any, default: Any) -> Value:
        if bound is None:
            return default
        low, high = interval_of(bound)
        if high < 0:
            bound = bound + size
        elif low < 0:
            bound = as_integer(machine, where(bound < 0, bound + size, bound))
        return smaller(larger(bound, ends[0]), ends[1])

    start, stop = map(clipped, (part.start, part.stop), ends if step > 0 else ends[::-1])
    apart = difference(stop, start)
    count = (Steps(machine, start, stop, step) if apart is None else Steps(machine, 0, apart, step)).length()
    return Run(start, step, length_of(count, -(-bound_of(whole) // abs(step))))


def _walking(run: Run, axis: int, bound: int, own: Callable[[Any], Any]) -> Callable[[Index], Value]:
    def rule(index: Index) -> Value:
        at = index[axis] if run.step == 1 else index[axis] * run.step
        place = at if type(run.start) is int and not run.start else own(run.start) + at
        # Only a loop's counter is sure to be in range wherever it is computed.
        if isinstance(place, Traced) and interval_of(index[axis])[1] < bound_of(run.length) and place.level > 0:
            narrow(place, 0, bound - 1)
        return place

    return rule


def _looking_up(machine: Any, item: Any, whole: Length, axes: slice | None) -> Callable[[Index], Value]:
    own = reaching(machine)

    def checked(place: Value) -> Value:
        if not isinstance(whole, Extent):
            return positions(place, whole) if isinstance(place, Wrapper) else int(positions(place, whole))
        size, place = own(whole.value), as_dtype(place, INDEX)
        require(
            (place >= -size) & (place < size), "an index is out of bounds for an axis whose length varies.", IndexError
        )
        return positions(where(place < 0, place + size, place), whole.bound)

    if axes is None:
        place = checked(item)
        return lambda index: own(place)
    read = spread(reader_of(machine, item), shape_of(item)).read
    return lambda index: checked(read(index[axes]))


class _Window(DynamicIndex):
    """A basic index with slices of fixed lengths, whose starts are known only at run time."""

    def __init__(self, machine: Any, x: Value, items: Sequence[Any]) -> None:
        fixed, starts = _expanded(machine, x.shape, items), {}
        fixed = [item for item in fixed if item is not ...]
        axes = itertools.accumulate((item is not None for item in fixed), initial=0)
        for at, (axis, item) in enumerate(zip(axes, list(fixed), strict=False)):
            if type(item) is slice and any(isinstance(each, Wrapper) for each in _bounds([item])):
                start, step, length = _clipped(machine, item, x.shape[axis])
                reach = (bound_of(length) - 1) * abs(step) if length else 0
                fixed[at] = (
                    slice(0, reach + bool(length), step) if step > 0 else slice(reach, None if length else reach, step)
                )
                starts[axis] = (start if step > 0 else start - reach) if length else 0
        super().__init__(x, tuple(fixed))
        shifts = sorted((dict(zip(self.axes, self.shifts, strict=True)) | starts).items(), key=lambda pair: pair[0])
        self.items, (self.axes, self.shifts) = tuple(items), (tuple(axis for axis, _ in shifts), [x for _, x in shifts])
