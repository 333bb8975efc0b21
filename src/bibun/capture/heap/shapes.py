"""The arguments whose shapes a trace leaves open, and the guard that finds their lengths."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from bibun.backends.guards import Check
from bibun.capture.heap.guards import Guards, Source
from bibun.ops.counting import traced
from bibun.ops.primitive import ArrayType, Shape
from bibun.ops.sizes import Lengths, Size, lengths_in, substituted

_KEPT_SHAPES = 4096


class VaryingShapes:
    def __init__(self) -> None:
        self.lengths = Lengths(traced)
        self._shapes: dict[Source, Shape] = {}
        self._by_change: dict[int, tuple[Size, int]] = {}
        self._exact: list[Shape] = []
        """For each length, the values that are left to segments of their own, which are quicker to enter."""

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def __contains__(self, source: Source) -> bool:
        return source in self._shapes

    def of(self, source: Source, kind: ArrayType, exact: Sequence[Sequence[int]]) -> ArrayType:
        """Axes that have changed by the same amount share one unknown, as those of inputs and targets do."""
        shape = list(kind.shape)
        for axis, (length, first) in enumerate(zip(kind.shape, exact, strict=True)):
            if length > 1 and length not in first:
                if (change := length - first[0]) not in self._by_change:
                    self._by_change[change] = self.lengths.new(length), length
                    self._exact.append(tuple(first))
                size, value = self._by_change[change]
                shape[axis] = size + (length - value)
        return self.given(source, kind, shape)

    def given(self, source: Source, kind: ArrayType, shape: Sequence[Any]) -> ArrayType:
        """The array's type with this shape, which may hold unknowns."""
        if lengths_in(shape):
            self._shapes[source] = tuple(shape)
        return kind._replace(shape=tuple(shape))

    def guard(self, guards: Guards) -> Source:
        """The source of the call's lengths. It fails unless they explain all the shapes, and meet the conditions."""
        read = [guards.read(getattr, [each, "shape"], f"the shape or dtype of {each.path}") for each in self._shapes]
        match = functools.lru_cache(_KEPT_SHAPES)(
            functools.partial(_match, self.lengths, tuple(self._shapes.values()), self._exact)
        )
        found = guards.read(match, read, read[0].path)
        found.expect(Check.TYPE, tuple)
        return found


def _match(lengths: Lengths, patterns: tuple[Shape, ...], exact: list[Shape], *shapes: Shape) -> Shape | None:
    if list(map(len, patterns)) != list(map(len, shapes)):
        return None
    found: dict[Any, int] = {}
    for size, length in zip(itertools.chain(*patterns), itertools.chain(*shapes), strict=True):
        if type(size) is Size:
            found.setdefault(size.terms[0], length)  # An unknown first stands by itself.
    values = tuple(found.values())
    if all(map(operator.contains, exact, values)) or not lengths.hold(values):
        return None
    return values if substituted(patterns, lengths.unknowns(values)) == shapes else None
