"""Buffers, views of them, and the steps of a program that use them."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bibun.ops.primitive import ArrayType, Shape
from bibun.tape.tape import Site

IN_REGISTERS = 256
"""The bytes of the largest buffer that a subroutine keeps among its own variables."""


@dataclass(eq=False)
class Buffer:
    """Memory in the arena, unless it is an argument, a constant or a cursor."""

    size: int = 0
    argument: int | None = None
    contents: np.ndarray | None = None
    within: "Buffer | None" = None
    """This is a loop's cursor, which moves through that buffer."""
    shard_stride: int | None = None
    """The distance in elements between the shards that wrote it: 0 if there was one, None if unknown."""

    @property
    def in_arena(self) -> bool:
        return self.argument is None and self.contents is None and self.within is None


class Partition(NamedTuple):
    """Cuts an axis into shards, each of which has `own` of its `whole` units. The last has what is left."""

    shards: int
    own: int
    whole: int

    @classmethod
    def even(cls, shards: int) -> "Partition":
        return cls(shards, 1, shards)

    @property
    def is_even(self) -> bool:
        return self.shards * self.own == self.whole

    def fits(self, length: int) -> bool:
        return length % self.whole == 0

    def share(self, length: int) -> int:
        return length // self.whole * self.own

    def shortfall(self, place: int, length: int) -> "Shortfall | None":
        return None if self.is_even else Shortfall(place, self.shards * self.share(length) - length)


class Shortfall(NamedTuple):
    """Along this axis or loop the last shard has fewer elements than the others, and must not touch the rest."""

    place: int
    """An axis, for an array; a loop, for a nest."""
    missing: int


class View(NamedTuple):
    """An array in a buffer. The offset and strides count elements."""

    buffer: Buffer
    dtype: np.dtype
    shape: Shape
    strides: Shape
    offset: int = 0

    def row(self, index: int) -> "View":
        return View(self.buffer, self.dtype, self.shape[1:], self.strides[1:], self.offset + index * self.strides[0])

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(n == 1 or stride == dense for n, stride, dense in pairs)

    def sharded(self, axis: int, partition: Partition) -> "View":
        """The same elements, with a new first axis over the shards of `axis`. A short last one reaches past its end."""
        shape = tuple(partition.share(n) if other == axis else n for other, n in enumerate(self.shape))
        strides = (self.strides[axis] * shape[axis], *self.strides)
        return self._replace(shape=(partition.shards, *shape), strides=strides)

    def reshaped(self, shape: Shape) -> "View | None":
        """The same elements in another shape, if the layout allows that without a copy."""
        runs: list[list[int]] = []  # Lengths and strides of the stretches that are evenly spaced.
        for n, stride in zip(self.shape, self.strides, strict=True):
            if runs and runs[-1][1] == n * stride:
                runs[-1] = [runs[-1][0] * n, stride]
            elif n != 1:
                runs.append([n, stride])
        strides = []
        for n in reversed(shape):
            if n == 1:
                strides.append(0)
                continue
            if runs[-1][0] % n:
                return None
            length, stride = runs.pop()
            strides.append(stride)
            runs += [[length // n, stride * n]] * (length != n)
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps, for axes in `order` from the outermost; by default C order."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = stride
        stride *= shape[axis]
    return tuple(strides)


def allocate(shape: Shape, dtype: np.dtype, strides: Shape | None = None) -> View:
    strides = dense_strides(shape) if strides is None else strides
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if math.prod(shape) else 0
    return View(Buffer(span * dtype.itemsize), dtype, shape, strides)


def argument_view(position: int, kind: ArrayType, strides: Shape | None = None) -> View:
    return View(Buffer(argument=position), kind.dtype, kind.shape, strides or dense_strides(kind.shape))


@dataclass
class Launch:
    """Runs a kernel. Only the buffers and offsets of its views matter."""

    kernel: Any
    views: list[View]
    site: Site | None


@dataclass
class Callback:
    """Calls Python with ndarrays for `views`; the function's results are stored in the last `results` of them."""

    function: Callable[..., Sequence[Any]]
    views: list[View]
    results: int
    name: str
    site: Site | None
    only_raises: bool = False
    """It is reached only when a check has failed, to raise that error."""
    in_place: bool = False
    """The function gets the results themselves, and nothing else, and changes them."""


@dataclass
class Foreign:
    """Calls a library's function with pointers to `views`. The last is its status, which becomes 0 or 1."""

    address: int
    views: list[View]
    name: str
    site: Site | None
    cycles: int = 0
    """Roughly how long it takes, by which a loop knows when to look for Ctrl-C."""
    shards: int = 1
    """It is called this many times at once, on different threads."""
    moves: Sequence[int] = ()
    """By how many elements each view moves from one shard to the next."""

    def views_for(self, shard: int) -> list[View]:
        moves = self.moves or [0] * len(self.views)
        return [view._replace(offset=view.offset + shard * n) for view, n in zip(self.views, moves, strict=True)]


@dataclass
class Repeat:
    """Runs `body` a number of times. Each cursor starts at a view, and moves by a number of elements each time."""

    count: int
    cursors: list[tuple[Buffer, View, int]]
    body: "list[Step]" = field(default_factory=list)
    carries: list[View] = field(default_factory=list)
    """What one round leaves for the next."""

    def cursor(self, first: View, step: int) -> View:
        """A view that is `first` on the first round."""
        buffer = Buffer(within=first.buffer)
        self.cursors.append((buffer, first, step))
        return first._replace(buffer=buffer, offset=0)


@dataclass
class Branch:
    """Runs `test`, then one of two blocks, as `flag` says. If it `loops`, it starts again after the first block."""

    flag: View
    when_true: "list[Step]"
    when_false: "list[Step]" = field(default_factory=list)
    test: "list[Step]" = field(default_factory=list)
    loops: bool = False
    carries: list[View] = field(default_factory=list)
    most_trips: int | None = None


@dataclass(eq=False)
class Subroutine:
    """Runs `steps` as one function, which is given the start of each buffer in `views`. Others are its own.

    `callbacks` are those among the steps, in order, but on copies of their arrays in the last view's buffer.
    """

    steps: "list[Step]"
    views: list[View]
    callbacks: list[Callback]
    site: Site | None


Step = Launch | Callback | Foreign | Repeat | Branch | Subroutine


def shards_of(step: Step) -> int:
    """Not counting the steps inside it."""
    return step.kernel.shards if isinstance(step, Launch) else step.shards if isinstance(step, Foreign) else 1


def is_loop(step: Step) -> bool:
    return isinstance(step, Repeat) or (isinstance(step, Branch) and step.loops)


def views_of(step: Step) -> list[View]:
    """Those that it uses itself, and not only through the steps inside it."""
    if isinstance(step, Repeat):
        return [view for _, view, _ in step.cursors] + step.carries
    return [step.flag, *step.carries] if isinstance(step, Branch) else step.views


def blocks_of(step: Step) -> list[list[Step]]:
    if isinstance(step, Branch):
        return [step.test, step.when_true, step.when_false]
    return [step.body] if isinstance(step, Repeat) else []


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in blocks_of(step):
            yield from all_steps(block)


def callback_names(steps: Iterable[Step]) -> set[str]:
    every = [each for step in steps for each in (step.callbacks if isinstance(step, Subroutine) else [step])]
    return {step.name for step in every if isinstance(step, Callback) and not step.only_raises}
