"""What a `for` goes through, as a length and a function from a position to an item. Either may be traced."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bibun.capture.heap.values import Surrogate, Symbol
from bibun.capture.interpreter.frames import Machine
from bibun.capture.interpreter.models.numbers import as_python_number
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Wrapper
from bibun.ops.sizes import Size, as_length
from bibun.tape.intervals import interval_of, narrow
from bibun.tape.tracing import Traced, refuse


class Indexed:
    """It is used in the heap that made it and in those nested in that, and never changes."""

    is_uniform = True
    """Its items have one type, so a traced integer can pick one."""

    def __init__(self, machine: Machine) -> None:
        self.machine, self._holder = machine, machine.heap

    def length(self) -> Any:
        """An integer, or infinity."""
        raise NotImplementedError

    def item(self, at: Any) -> Any:
        raise NotImplementedError

    def real(self) -> Any:
        """An iterable of Python's own with the same items, which may take a cut to make."""
        raise NotImplementedError

    def has(self, at: int) -> bool:
        return _known(self.machine, self.length()) > at

    def containers(self) -> list[Any]:
        """Those whose lengths, as they are at each step, decide when it ends."""
        return []

    def _own(self, value: Any) -> Any:
        return self.machine.heap.reach(value, self._holder)


class Steps(Indexed):
    """A `range`, or with no stop a count."""

    def __init__(self, machine: Machine, start: Any, stop: Any, step: Any) -> None:
        super().__init__(machine)
        self._bounds = start, stop, step

    def length(self) -> Any:
        start, stop, step = map(self._own, self._bounds)
        if stop is None:
            return math.inf
        if type(step) is int and abs(step) == 1:
            return larger(stop - start if step > 0 else start - stop, 0)
        return larger(-((start - stop) // step), 0)

    def item(self, at: Any) -> Any:
        start, stop, step = map(self._own, self._bounds)
        item = at if type(step) is int and step == 1 else at * step
        item = item if type(start) is int and not start else start + item
        if isinstance(item, Traced) and type(step) is int and stop is not None:
            (first, last), (low, high) = interval_of(start), interval_of(stop)
            narrow(item, *((first, high - 1) if step > 0 else (low + 1, last)))
        return item

    def real(self) -> Any:
        start, stop, step = (self.machine.fix(self._own(each)) for each in self._bounds)
        return self.machine.unknown(itertools.count, (start, step)) if stop is None else range(start, stop, step)


class Items(Indexed):
    """The rows of an array, or the items of a tuple or of a list, which may change while it is gone through."""

    def __init__(self, machine: Machine, container: Any) -> None:
        super().__init__(machine)
        self._container, self.is_uniform = container, type(container) not in (tuple, list)

    def length(self) -> Any:
        length = self.machine.call(len, (self._own(self._container),))
        return length if isinstance(length, Wrapper) else _known(self.machine, length)

    def item(self, at: Any) -> Any:
        return self.machine.get_item(self._own(self._container), at)

    def real(self) -> Any:
        return self._own(self._container)

    def containers(self) -> list[Any]:
        return [self._container]


class Rest(Indexed):
    """What a real iterator has left. Its items can only be taken in turn."""

    is_uniform = False

    def __init__(self, machine: Machine, iterator: Any) -> None:
        super().__init__(machine)
        self._iterator = iterator

    def length(self) -> Any:
        return math.inf

    def item(self, at: Any) -> Any:
        return self.machine.next(self.real())

    def real(self) -> Any:
        return self._own(self._iterator)


class Zipped(Indexed):
    def __init__(self, machine: Machine, parts: Sequence[Indexed]) -> None:
        super().__init__(machine)
        self._parts, self.is_uniform = parts, all(part.is_uniform for part in parts)

    def length(self) -> Any:
        lengths = [length for part in self._parts if (length := part.length()) is not math.inf]
        return functools.reduce(smaller, lengths) if lengths else math.inf

    def item(self, at: Any) -> Any:
        return tuple([part.item(at) for part in self._parts])  # A generator would not pass StopIteration on.

    def real(self) -> Any:
        return self.machine.unknown(zip, [part.real() for part in self._parts])

    def containers(self) -> list[Any]:
        return [each for part in self._parts for each in part.containers()]


class Product(Zipped):
    """The parts have fixed lengths."""

    def length(self) -> Any:
        return math.prod(part.length() for part in self._parts)

    def item(self, at: Any) -> Any:
        items = []
        for part in reversed(self._parts):
            items.append(part.item(at % part.length()))
            at = at // part.length()
        return tuple(reversed(items))

    def real(self) -> Any:
        return self.machine.unknown(itertools.product, [part.real() for part in self._parts])


class Shifted(Indexed):
    """What is left after `count` items."""

    def __init__(self, machine: Machine, whole: Indexed, count: Any) -> None:
        super().__init__(machine)
        self._whole, self._count, self.is_uniform = whole, count, whole.is_uniform

    def length(self) -> Any:
        return length if (length := self._whole.length()) is math.inf else length - self._own(self._count)

    def item(self, at: Any) -> Any:
        count = self._own(self._count)
        return self._whole.item(count if type(at) is int and not at else count + at)

    def real(self) -> Any:
        return self.machine.unknown(itertools.islice, (self._whole.real(), self._own(self._count), None))

    def containers(self) -> list[Any]:
        return self._whole.containers()


class Reversed(Indexed):
    def __init__(self, machine: Machine, whole: Indexed) -> None:
        super().__init__(machine)
        self._whole, self._length, self.is_uniform = whole, whole.length(), whole.is_uniform

    def length(self) -> Any:
        return self._own(self._length)

    def item(self, at: Any) -> Any:
        place = self.length() - 1 - at
        if isinstance(place, Traced):
            narrow(place, 0, math.inf)
        return self._whole.item(place)

    def has(self, at: int) -> bool:
        """A list may have shrunk."""
        return super().has(at) and self._whole.has(_known(self.machine, self.length()) - 1 - at)

    def real(self) -> Any:
        return self.machine.unknown(_backwards, (self._whole.real(), self.length()))


def _backwards(sequence: Any, length: int) -> Iterator[Any]:
    positions = itertools.takewhile(lambda at: at < len(sequence), reversed(range(length)))
    return map(sequence.__getitem__, positions)


class Cursor(Surrogate):
    """An iterator over an `Indexed`, of which `ahead` more items are known to exist."""

    STANDS_FOR = type(iter(range(0)))

    def __init__(self, sequence: Indexed, kind: type = STANDS_FOR) -> None:
        self.sequence, self.offset, self.ahead, self.STANDS_FOR = sequence, 0, 0, kind
        self.loop: tuple[Any, int, int] | None = None
        """The code and the latch of the loop that steps it, and its place on the stack there."""
        self._heap: Any = sequence.machine.heap

    def fork(self, **changes: Any) -> "Cursor":
        """A copy for the present heap."""
        vars(copy := Cursor(self.sequence)).update(vars(self), _heap=copy._heap, **changes)
        return copy

    def hand_over(self) -> "Cursor":
        """A copy that goes on in its place. Whoever else holds this one would not see how far that gets."""
        self._check()
        self._heap = None
        return self.fork()

    def real(self) -> Any:
        """An iterator of Python's own, through which this one goes from now on."""
        self._check()
        if type(self.sequence) is not Rest:
            machine = self.sequence.machine
            self.sequence, self.offset = Rest(machine, Shifted(machine, self.sequence, self.offset).real()), 0
        return self.sequence.real()

    def has_next(self) -> Any:
        return self.ahead > 0 or self.sequence.length() > self.offset

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        self._check()
        if not self.ahead and not self.sequence.has(self.offset):
            self.sequence = Steps(self.sequence.machine, 0, 0, 1)  # A list may grow, but its iterator has ended.
            raise StopIteration
        self.offset, self.ahead = self.offset + 1, max(self.ahead - 1, 0)
        return self.sequence.item(self.offset - 1)

    def _check(self) -> None:
        if self._heap is not self.sequence.machine.heap:
            refuse("an iterator is used both by a native loop or branch and outside it.", "Make it in the for line.")


class RunTimeRange(Surrogate):
    """A `range` with a bound that is known only at run time. Anything but a loop needs their values."""

    STANDS_FOR = range

    def __init__(self, machine: Machine, *bounds: Any) -> None:
        self._machine, self._holder, self._bounds = machine, machine.heap, bounds

    def _own_bounds(self) -> list[Any]:
        return [self._machine.heap.reach(each, self._holder) for each in self._bounds]

    def steps(self) -> Steps:
        return Steps(self._machine, *(as_integer(self._machine, each) for each in self._own_bounds()))

    def fixed(self) -> range:
        return range(*map(self._machine.fix, self._own_bounds()))

    def __iter__(self) -> Iterator[int]:
        return iter(self.fixed())


def indexed(machine: Any, value: Any) -> Indexed | None:
    kind = type(value)
    if kind is range:
        return Steps(machine, value.start, value.stop, value.step)
    if kind is RunTimeRange:
        return value.steps()
    if kind is Cursor and not machine.heap.is_shared(value):
        return Shifted(machine, value.sequence, value.hand_over().offset)
    return machine.rows_of(value)


def as_integer(machine: Machine, value: Any) -> Any:
    """A Python integer, or a traced one. A symbol that the trace has come to depend on is a constant."""
    if type(value) is Symbol and machine.may_lift(value) and not value.source.is_fixed:
        return machine.heap.lift(machine.call(operator.index, (value,)))
    if isinstance(value, Traced) and value.dtype.kind == "i":
        return as_python_number(stop_gradient(value), int)
    value = machine.call(int, (value,)) if isinstance(value, Wrapper) else value
    return value if isinstance(value, Wrapper) else as_length(_known(machine, value))


def _known(machine: Machine, value: Any) -> Any:
    """An integer that Python can compare."""
    return value if type(value) is Size else machine.fix(value)


def smaller(a: Any, b: Any) -> Any:
    (low, high), (least, most) = interval_of(a), interval_of(b)
    return a if high <= least else b if most <= low else _python_integer(np.minimum(a, b))


def larger(a: Any, b: Any) -> Any:
    (low, high), (least, most) = interval_of(a), interval_of(b)
    return a if low >= most else b if least >= high else _python_integer(np.maximum(a, b))


def _python_integer(value: Any) -> Any:
    if isinstance(value, Traced):
        value.weak = True
    return value if isinstance(value, Wrapper) else int(value)
