"""The residual stack: for each dtype, a long array and the position of its top, threaded through loops as carries."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from bibun.control.sweeps.building import Builder, Function, split
from bibun.ops.gathering import check_index
from bibun.ops.primitive import ArrayType
from bibun.ops.shaping import cast
from bibun.ops.windows import Region, Walk
from bibun.tape.parts import Part

_FULL = (
    "the gradient of a loop needs more memory than there is for what one of its steps stores. Split the work among "
    "more steps of the outermost loop, or look for an inner loop that does not end."
)

Sizes = Counter[np.dtype]
"""A number of elements for each dtype."""


def sizes_of(types: Iterable[ArrayType]) -> Sizes:
    sizes = Sizes()
    for kind in types:
        sizes[_stored(kind.dtype)] += kind.size
    return +sizes


def bytes_of(sizes: Sizes) -> int:
    return sum(dtype.itemsize * count for dtype, count in sizes.items())


class Stack:
    """Its nodes on one tape. A push or a pop changes them."""

    def __init__(self, new: Builder, arrays: dict[np.dtype, int], tops: dict[np.dtype, int], limits: Sizes) -> None:
        self.new, self._arrays, self._tops = new, arrays, tops
        self.limits = limits
        """Where a top is out of room. The array is longer, by all that can be pushed between two checks."""
        self._above = Sizes()
        """What lies above the nodes of the tops. One addition then serves many pushes."""

    def state(self, dtypes: Collection[np.dtype]) -> tuple[list[int], list[int]]:
        """The arrays and the tops that a loop or a branch is to take as operands."""
        self._move(Sizes())
        return [self._arrays[dtype] for dtype in dtypes], [self._tops[dtype] for dtype in dtypes]

    def update(self, dtypes: Collection[np.dtype], arrays: Sequence[int] = (), tops: Sequence[int] = ()) -> None:
        self._arrays.update(zip(dtypes, arrays, strict=False))
        self._tops.update(zip(dtypes, tops, strict=False))

    def inside(self, new: Builder, dtypes: Collection[np.dtype], arrays: Sequence[int], tops: Sequence[int]) -> "Stack":
        """The stack on the tape of a loop or a branch, whose arguments these are."""
        inner = Stack(new, {}, {}, self.limits)
        inner.update(dtypes, arrays, tops)
        return inner

    def loop(
        self,
        dtypes: Collection[np.dtype],
        step: Function,
        until: int | Function,
        carries: Sequence[int],
        constants: Sequence[int],
    ) -> list[int]:
        """A loop that pushes: it carries the arrays and the tops in front of its own carries."""
        arrays, tops = self.state(dtypes)
        found = self.new.loop(step, until, [*arrays, *tops, *carries], constants)
        arrays, tops, results = split(found, len(dtypes), len(dtypes))
        self.update(dtypes, arrays, tops)
        return results

    def push(self, values: Sequence[int]) -> None:
        new = self.new
        for value, kind in zip(values, new.types(values), strict=True):
            dtype, part = self._next(kind, self._above)
            self._arrays[dtype] = part.write(new, self._arrays[dtype], new.add(cast, value, dtype=dtype), add=False)

    def pop(self, types: Sequence[ArrayType]) -> list[int]:
        """The last values that were pushed, in the order in which they were."""
        self._move(sizes_of(types))
        values, passed = [], Sizes()
        for kind in types:
            dtype, part = self._next(kind, passed)
            values.append(self.new.add(cast, part.read(self.new, self._arrays[dtype]), dtype=kind.dtype))
        return values

    def check(self) -> None:
        """Raise `MemoryError` if it is full. The tops come out of the check, so that no pass can drop it."""
        self._move(Sizes())
        params = {"wrap": False, "message": _FULL, "error": MemoryError}
        self._tops = {
            at: self.new.add(check_index, top, size=self.limits[at], **params) for at, top in self._tops.items()
        }

    def _move(self, down: Sizes) -> None:
        self._tops = {at: self.new.plus(top, self._above[at] - down[at]) for at, top in self._tops.items()}
        self._above = Sizes()

    def _next(self, kind: ArrayType, passed: Sizes) -> tuple[np.dtype, Part]:
        """Where a value lies that follows those `passed`, which it then joins."""
        dtype = _stored(kind.dtype)
        walks = tuple(Walk(0, math.prod(kind.shape[axis + 1 :]), n) for axis, n in enumerate(kind.shape))
        passed[dtype] += kind.size
        return dtype, Part(Region((passed[dtype] - kind.size,), walks), ((0, self._tops[dtype]),))


def _stored(dtype: np.dtype) -> np.dtype:
    """Half precision has no kernels, and Python would copy the whole stack for each push."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype
