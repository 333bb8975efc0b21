"""The arguments whose shapes a trace leaves open, and the guard that finds their lengths."""

import functools
from collections.abc import Sequence
from typing import Any

from bibun.backends.guards import Check
from bibun.capture.guards import Guards, Source
from bibun.ops.counting import traced
from bibun.ops.primitive import ArrayType, Shape
from bibun.ops.sizes import Lengths, Size, substituted

_KEPT_SHAPES = 4096


class VaryingShapes:
    def __init__(self) -> None:
        self.lengths = Lengths(traced)
        self._shapes: dict[Source, Shape] = {}
        self._by_change: dict[int, tuple[Size, int]] = {}

    def __bool__(self) -> bool:
        return bool(self._shapes)

    def __contains__(self, source: Source) -> bool:
        return source in self._shapes

    def of(self, source: Source, kind: ArrayType, changes: Sequence[int | None]) -> ArrayType:
        """Axes that have changed by the same amount share one unknown, as those of inputs and targets do."""
        shape = list(kind.shape)
        for axis, change in enumerate(changes):
            if change is not None:
                if change not in self._by_change:
                    self._by_change[change] = self.lengths.new(shape[axis]), shape[axis]
                size, length = self._by_change[change]
                shape[axis] = size + (shape[axis] - length)
        if any(change is not None for change in changes):
            self._shapes[source] = tuple(shape)
        return kind._replace(shape=tuple(shape))

    def guard(self, guards: Guards) -> Source:
        """The source of the call's lengths. It fails unless they explain all the shapes, and meet the conditions."""
        read = [guards.read(getattr, [each, "shape"], f"the shape or dtype of {each.path}") for each in self._shapes]
        match = functools.lru_cache(_KEPT_SHAPES)(functools.partial(_match, self.lengths, tuple(self._shapes.values())))
        found = guards.read(match, read, read[0].path)
        found.expect(Check.TYPE, tuple)
        return found


def _match(lengths: Lengths, patterns: tuple[Shape, ...], *shapes: Shape) -> Shape | None:
    if list(map(len, patterns)) != list(map(len, shapes)):
        return None
    found: dict[Any, int] = {}
    for pattern, shape in zip(patterns, shapes, strict=True):
        for size, length in zip(pattern, shape, strict=True):
            if type(size) is Size:
                found.setdefault(size.terms[0], length)  # An unknown first stands by itself.
    values = tuple(found.values())
    return values if lengths.hold(values) and substituted(patterns, lengths.unknowns(values)) == shapes else None
