"""An array with a length that is known only at run time."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.bodies.aliases import owner
from bibun.capture.extents.lengths import Extent, Index, Length, bound_of, broadcast, common, fold, is_one, value_of
from bibun.capture.heap.values import Surrogate
from bibun.ops import levels
from bibun.ops.dynamic_slices import scratch
from bibun.ops.functions.indexing import get_item, written
from bibun.ops.operands import array_operand, operand
from bibun.ops.primitive import ArrayType, Value, Wrapper, snapshot, type_of
from bibun.ops.recording import running_trace
from bibun.ops.shaping import as_dtype
from bibun.tape.tracing import CompileError, Traced, refuse, user_site

MOST_STORED = 2**28
"""The most elements that a buffer may have to be given for a length that could be so large."""


class Reader(NamedTuple):
    """The elements of an array as they were at one moment."""

    read: Callable[[Index], Value]
    owners: tuple[Any, ...] = ()
    """Of the memory that it reads."""


class View(NamedTuple):
    source: Any
    locate: Callable[[Index], Index]
    """The index in the source of an element."""
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """`function(source, *arguments)` is the view, as NumPy takes it."""


class NeedsMemory(CompileError):
    """An array from outside a body has to be stored, in front of that."""

    def __init__(self, array: "Ragged") -> None:
        super().__init__("a loop or branch writes into a computed array whose length varies.", user_site())
        self.array = array


class Ragged(Surrogate):
    """It is a `View` of another array, or else its elements are computed where they are read.

    What it holds belongs to the heap that made it, and `own` gives that to a nested one.
    """

    STANDS_FOR = np.ndarray

    def __init__(self, machine: Any, shape: Sequence[Length], dtype: np.dtype, contents: Reader | View) -> None:
        self.machine, self._shape, self.dtype, self.contents = machine, shape, dtype, contents
        self.own, self.holder = reaching(machine), machine.heap
        self._paused = levels.paused()
        """It has a gradient or none by where it was made, not by where it is stored."""

    @property
    def shape(self) -> tuple[Length, ...]:
        return tuple(x._replace(value=self.own(x.value)) if isinstance(x, Extent) else x for x in self._shape)

    def reader(self) -> Reader:
        if isinstance(view := self.contents, Reader):
            return view
        source = reader_of(self.machine, self.own(view.source))
        return source._replace(read=lambda index: source.read(view.locate(index)))

    def stored(self) -> View:
        """Give it memory, if it has none."""
        if isinstance(self.contents, Reader):
            if self.machine.heap is not self.holder:
                raise NeedsMemory(self)
            key = tuple(slice(value_of(length)) for length in self._shape)
            with levels.pause(self._paused):
                buffer = evaluated(self._shape, self.dtype, self.contents)
            self.contents = View(buffer, lambda index: index, operator.getitem, (key,))
        return self.contents

    def rebuilt(self) -> tuple[Any, ...]:
        view = self.stored()
        return view.function, self.own(view.source), *map(self.own, view.arguments)


def reaching(machine: Any) -> Callable[[Any], Any]:
    """A function that gives what stands for a value of the present heap, in whichever is running when it is called."""
    holder = machine.heap
    return lambda value: machine.heap.reach(value, holder)


def shape_of(x: Any) -> tuple[Length, ...]:
    return x.shape if type(x) is Ragged else type_of(x).shape


def reader_of(machine: Any, x: Any) -> Reader:
    if type(x) is Ragged:
        return x.reader()
    x = machine.heap.current(x) if isinstance(x, np.ndarray | Wrapper) else x
    own, kept = reaching(machine), snapshot(x)
    if not shape_of(x):
        return Reader(lambda index: own(kept))
    return Reader(lambda index: get_item(own(kept), index), (owner(machine.heap, x),))


def made(machine: Any, shape: Sequence[Length], dtype: np.dtype, reader: Reader) -> Any:
    """A new array, which is an ordinary one if its lengths are fixed."""
    if any(isinstance(length, Extent) for length in shape):
        ragged = Ragged(machine, shape, dtype, _remembering(reader))
        if levels.paused() >= 0:  # Computed after `no_grad` has ended, it would have a gradient.
            ragged.stored()
        return ragged
    return evaluated(shape, dtype, reader) if shape else as_dtype(reader.read(()), dtype)


def evaluated(shape: Sequence[Length], dtype: np.dtype, reader: Reader) -> Value:
    """The elements, at the start of a buffer that would hold the most that there can be."""
    if math.prod(bounds := tuple(map(bound_of, shape))) > MOST_STORED:
        refuse(f"an array whose length varies might have over {MOST_STORED:,} elements.", "Give it a fixed length.")
    trace, lengths = running_trace(), [value_of(length) for length in shape]
    lengths = [x if isinstance(x, Wrapper) and x.level > trace.level else trace.lift(x) for x in lengths or [0]]
    blank = scratch(*lengths, kind=ArrayType(bounds, dtype), serial=len(trace.nodes))
    return fold(shape, lambda index, buffer: [written(buffer, index, reader.read(index))], [blank])[0]


def _remembering(reader: Reader) -> Reader:
    """An array that is used twice in one expression is computed once."""
    last: list[Any] = [(), None]

    def read(index: Index) -> Value:
        is_fresh = any(isinstance(at, Traced) and at.recorder is running_trace() for at in index)
        if not (is_fresh and len(index) == len(last[0]) and all(map(operator.is_, index, last[0]))):
            last[:] = index, reader.read(index)
        return last[1]

    return reader._replace(read=read)


def spread(reader: Reader, shape: Sequence[Length]) -> Reader:
    """The same array under broadcasting, which takes an index with as many axes or more."""
    ones = list(map(is_one, shape))
    return reader._replace(
        read=lambda index: reader.read(
            tuple(0 if one else at for one, at in zip(ones, index[len(index) - len(ones) :], strict=True))
        )
    )


def example(x: Any) -> Any:
    """A small real array, on which NumPy shows the dtype that it would give."""
    if type(x) is not Ragged and type_of(x).weak:
        return type_of(x).dtype.type(1).item() if isinstance(x, Wrapper) else x
    return np.ones([1] * len(shape_of(x)), x.dtype)


def elementwise(machine: Any, function: Callable[..., Any], *operands: Any) -> Any:
    with np.errstate(all="ignore"):
        dtype = function(*map(example, operands)).dtype
    shapes = list(map(shape_of, operands))
    readers = [spread(reader_of(machine, x), shape) for x, shape in zip(operands, shapes, strict=True)]
    owners = tuple({id(each): each for reader in readers for each in reader.owners}.values())
    return made(machine, broadcast(shapes), dtype, Reader(lambda at: function(*(x.read(at) for x in readers)), owners))


def write(machine: Any, target: Any, value: Any, combine: Callable[[Value, Value], Value] | None = None) -> None:
    """`target[...] = value`, or with `combine` an operator in place."""
    shape, given = list(shape_of(target)), list(shape_of(value))
    while len(given) > len(shape) and is_one(given[0]):
        given.pop(0)
    if len(given) > len(shape):
        raise ValueError(f"cannot write an array of {len(given)} axes into one of {len(shape)}.")
    for axis, length in enumerate(given, len(shape) - len(given)):
        shape[axis] = shape[axis] if is_one(length) else common(shape[axis], length)
    views = []
    while type(target) is Ragged:
        views.append(target.stored())
        target = target.own(views[-1].source)
    target, reader = machine.heap.current(target), reader_of(machine, value)
    if type(value) is Ragged and any(
        owner(machine.heap, each) is owner(machine.heap, target) for each in reader.owners
    ):
        buffer = evaluated(value.shape, value.dtype, reader)  # It must all be read before any of it is written.
        reader = Reader(lambda index: get_item(buffer, index))
    padding, read = (0,) * (len(shape_of(value)) - len(shape)), spread(reader, shape_of(value)).read

    def step(index: Index, array: Value) -> list[Value]:
        element = read(padding + index)
        for view in views:
            index = view.locate(index)
        return [written(array, index, element if combine is None else combine(get_item(array, index), element))]

    machine.set_item(target, ..., fold(shape, step, [snapshot(array_operand(target))])[0])


def as_operand(machine: Any, value: Any) -> Any:
    """Raises `Opaque` or TypeError for anything but numbers."""
    return value if type(value) is Ragged else operand(machine.prepare(value, lift=True))
