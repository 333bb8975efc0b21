"""The gradient of a value as it adds up. That of a part is added into that of the whole, in place.

Such a running sum is *signed*: it holds -0.0 where no gradient has come, and 0.0 where a zero has. Since -0.0 is the
identity of addition, adding to it keeps the cotangent mask up to date for nothing.
"""

import math
from collections import defaultdict
from functools import reduce
from typing import NamedTuple

import numpy as np

from bibun.ops.dynamic_slices import dynamic_update_slice
from bibun.ops.elementwise import add, is_not_minus_zero, where
from bibun.ops.primitive import ArrayType, Shape, Value
from bibun.ops.shaping import as_dtype, derivative_as, sum_to
from bibun.ops.windows import Region, place, window
from bibun.tape.parts import Part
from bibun.tape.tracing import Traced

_SMALLEST_STENCIL = 256


class Cotangent(NamedTuple):
    value: Value
    """Unless it is signed, it may hold anything where it is not used. That spares a selection at each operation."""
    used: Value = True
    """True, a boolean scalar, or booleans of the value's shape."""
    is_signed: bool = False

    @classmethod
    def of_signed(cls, value: Value) -> "Cotangent":
        return cls(value, is_not_minus_zero(value), is_signed=True)

    def signed(self) -> Value:
        if self.is_signed:
            return self.value
        return self.value + 0.0 if self.used is True else where(self.used, self.value + 0.0, -0.0)

    def plain(self) -> Value:
        return self.value if self.is_signed or self.used is True else where(self.used, self.value, 0)

    def plus(self, other: "Cotangent") -> "Cotangent":
        if self.used is other.used:
            return Cotangent(self.value + other.value, self.used, self.is_signed and other.is_signed)
        if self.used is True or other.used is True:
            return Cotangent(self.plain() + other.plain())
        return Cotangent.of_signed(self.signed() + other.signed())

    def fitted(self, kind: ArrayType) -> "Cotangent":
        """For an operand that was broadcast or cast. An element is used if any of its copies is."""
        if self.value.dtype != kind.dtype:
            return Cotangent(derivative_as(self.value, kind.dtype), self.used).fitted(kind)
        if self.value.shape == kind.shape:
            return self
        if not np.shape(self.used):
            return Cotangent(sum_to(self.value, kind.shape), self.used)
        return Cotangent(sum_to(self.plain(), kind.shape), sum_to(as_dtype(self.used, kind.dtype), kind.shape) != 0)


def unused(kind: ArrayType) -> Value:
    """A signed gradient to which nothing has been added."""
    return np.broadcast_to(np.array(-0.0, kind.dtype), kind.shape)


class Patches:
    """A signed gradient with changes that are yet to be made: first a part is `cleared`, then `terms` are added.

    The gradient of a stencil so reads the old values before it changes any, and goes over the array few times.
    """

    def __init__(self, base: Traced, cleared: Part | None = None) -> None:
        self.base, self.cleared = base, cleared
        self.terms: dict[Part, Cotangent] = {}

    def add(self, part: Part, term: Cotangent) -> "Patches":
        self.terms[part] = self.terms[part].plus(term) if part in self.terms else term
        return self

    def applied(self) -> Value:
        total, shape = self.base, self.base.shape
        alike: dict[tuple[int, int], list[Part]] = defaultdict(list)
        for part, term in self.terms.items():
            if part != self.cleared:
                alike[id(term.value), id(term.used)].append(part)
        terms = [(parts, self.terms[parts[0]].signed()) for parts in alike.values()]
        stencils = [
            _shifted_sum(term, [x.region for x in parts], shape) for parts, term in terms if _is_stencil(parts, shape)
        ]
        if self.cleared:
            own = self.terms.get(self.cleared)
            term = own.signed() if own else unused(ArrayType(self.cleared.region.shape, total.dtype))
            total = self._written(total, term, self.cleared, add=False)
        for parts, term in terms:
            for part in () if _is_stencil(parts, shape) else parts:
                total = self._written(total, term, part, add=True)
        return reduce(add, stencils, total)

    def _written(self, total: Value, term: Value, part: Part, add: bool) -> Value:
        shifts = [Traced(self.base.recorder, shift, scalar=True) for _, shift in part.shifts]
        axes = tuple(axis for axis, _ in part.shifts)
        return dynamic_update_slice(total, term, *shifts, region=part.region, axes=axes, add=add)


def _is_stencil(parts: list[Part], shape: Shape) -> bool:
    """Whether these are several fixed boxes that each cover most of a large array."""
    is_large = math.prod(parts[0].region.shape) >= max(_SMALLEST_STENCIL, 0.7 * math.prod(shape))
    return len(parts) > 2 and is_large and all(x == (Region.box(x.region.shape, x.region.start), ()) for x in parts)


def _shifted_sum(part: Value, regions: list[Region], shape: Shape) -> Value:
    """The sum of a signed part placed at each region. Each term is a window of the part with a border around it."""
    before = np.max([region.start for region in regions], 0).tolist()
    outer = (shape + np.ptp([region.start for region in regions], 0)).tolist()
    padded = place(
        unused(ArrayType(tuple(outer), part.dtype)), part, region=Region.box(part.shape, tuple(before)), add=False
    )
    starts = (tuple(np.subtract(before, region.start).tolist()) for region in regions)
    return reduce(add, (window(padded, region=Region.box(shape, start)) for start in starts))
