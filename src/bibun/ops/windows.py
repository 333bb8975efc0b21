"""Primitives that read and write regular parts of an array: slices, sliding windows and concatenation."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from bibun.ops.cotangents import Cotangent, Mask, Sparse, union
from bibun.ops.primitive import ArrayType, Linear, Params, Primitive, Shape, Value, Wrapper, type_of, zeros
from bibun.ops.shaping import batch_all
from bibun.ops.sizes import lengths_in, sliced
from bibun.ops.slopes import common_dtype


class Walk(NamedTuple):
    """One axis of a window: `length` steps of `step` along `axis` of the whole array."""

    axis: int
    step: int
    length: int


class Region(NamedTuple):
    """A regular part of an array: its first element's index, and a walk for each of its own axes.

    No walk along an axis is an integer index, one is a slice, and two are a sliding window.
    """

    start: Shape
    walks: tuple[Walk, ...]

    @classmethod
    def box(cls, shape: Shape, start: Shape | None = None) -> "Region":
        """A block of this shape, which is the whole array unless it has a `start`."""
        return cls(start or (0,) * len(shape), tuple(Walk(axis, 1, n) for axis, n in enumerate(shape)))

    @classmethod
    def along(cls, shape: Shape, axis: int, start: int, length: int, step: int = 1) -> "Region":
        """A slice along one axis, and all of the others."""
        walks = [Walk(axis, step, length) if other == axis else Walk(other, 1, n) for other, n in enumerate(shape)]
        return cls(tuple(start * (other == axis) for other in range(len(shape))), tuple(walks))

    @property
    def shape(self) -> Shape:
        return tuple(walk.length for walk in self.walks)

    def overlapping(self) -> list[int]:
        """Walks that may revisit elements. With these held still, the rest visit each element at most once."""
        found, reach = [], [0] * len(self.start)
        for position, walk in sorted(enumerate(self.walks), key=lambda item: (abs(item[1].step), -item[1].length)):
            if walk.length > 1 and abs(walk.step) <= reach[walk.axis]:
                found.append(position)
            else:
                reach[walk.axis] += abs(walk.step) * (walk.length - 1)
        return found

    def check(self, shape: Shape) -> None:
        """Generated code trusts a region, so one that leaves its array must not get that far."""
        for axis, (start, n) in enumerate(zip(self.start, shape, strict=True)):
            spans = [walk.step * (walk.length - 1) for walk in self.walks if walk.axis == axis]
            low, high = start + sum(min(span, 0) for span in spans), start + sum(max(span, 0) for span in spans)
            if (low < 0 or high >= n) and 0 not in self.shape:
                raise IndexError(f"a window from {low} to {high} is out of bounds for axis {axis} with size {n}.")

    def view(self, x: Value) -> np.ndarray:
        if (key := _as_slices(self, x.shape)) is not None:
            return x[key]
        if 0 in self.shape:
            return np.empty(self.shape, x.dtype)
        corner = x[(*(slice(start, None) for start in self.start), ...)]
        return as_strided(corner, self.shape, [x.strides[walk.axis] * walk.step for walk in self.walks])

    def batched(self, size: int) -> "Region":
        return Region((0, *self.start), (Walk(0, 1, size), *(walk._replace(axis=walk.axis + 1) for walk in self.walks)))


@functools.lru_cache(maxsize=4096)
def _as_slices(region: Region, shape: Shape) -> tuple[Any, ...] | None:
    """The basic index that names a region, if one does. NumPy is much quicker with that than with strides."""
    region.check(shape)
    key: list[Any] = list(region.start)
    previous = -1
    for axis, step, length in region.walks:
        if axis <= previous or not step or not length:
            return None
        stop = key[axis] + step * length
        key[axis], previous = slice(key[axis], stop if stop >= 0 else None, step), axis
    return (*key, ...)


@functools.lru_cache(maxsize=4096)
def _overlaps(region: Region) -> bool:
    return bool(region.overlapping())


# The dense rules of a slice make a whole array, so a loop over an array's elements would take quadratic time with them.
# For plain gradients these two change one array in place instead.


class _Patch(Sparse):
    """Zeros like `whole`, but for `part` in a region that does not overlap itself."""

    __slots__ = ("part", "region", "whole")

    def __init__(self, part: Value, region: Region, whole: Any) -> None:
        self.part, self.region, self.whole = part, region, whole

    def add_to(self, total: Cotangent | None, mask: Any, writable: Callable[[np.ndarray], np.ndarray]) -> Cotangent:
        gradient, earlier = total or (np.zeros(self.whole.shape, self.whole.dtype), mask)
        if type(gradient) is np.ndarray:
            gradient = writable(gradient) if total else gradient
            self.region.view(gradient)[...] += self.part
        else:
            gradient = gradient + window.transpose(self.part, self.whole, self.region)
        return gradient, union(earlier, mask)


class _Cleared(Sparse):
    """`whole`, but for zeros in a region."""

    __slots__ = ("region", "whole")

    def __init__(self, whole: np.ndarray, region: Region) -> None:
        self.whole, self.region = whole, region

    def add_to(self, total: Cotangent | None, mask: Any, writable: Callable[[np.ndarray], np.ndarray]) -> Cotangent:
        gradient = writable(self.whole)
        self.region.view(gradient)[...] = 0
        return (gradient, mask) if total is None else (total[0] + gradient, union(total[1], mask))


class Window(Linear):
    name = "window"
    views = selects = True

    def evaluate(self, x: Value, region: Region) -> Value:
        return region.view(np.asarray(x))

    def abstract_eval(self, x: ArrayType, region: Region) -> ArrayType:
        region.check(x.shape)
        return ArrayType(region.shape, x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, region: Region) -> Value:
        return place(zeros(x), gradient, region=region, add=True)

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        if isinstance(gradient, Wrapper) or lengths_in(operands[0].shape) or _overlaps(params["region"]):
            return super().masked_vjp(gradient, mask, wanted, operands, result, params)
        masks = self.operand_masks(gradient, mask, wanted, operands, result, params)
        return [_Patch(gradient, params["region"], operands[0])], masks

    def batch(self, batched: Any, x: Value, region: Region) -> Value:
        return window(x, region=region.batched(x.shape[0]))


class Place(Primitive):
    """A copy of `base` with `part`, which has the region's shape, written or added there. Only sums may overlap."""

    name = "place"
    selects = True

    def evaluate(self, base: Value, part: Value, region: Region, add: bool) -> Value:
        result = np.array(base, order="C")
        target: Value = region.view(result)
        if not add:
            target[...] = part
            return result
        if _as_slices(region, result.shape) is not None:
            target += part
            return result
        held = region.overlapping()
        steps = [range(n) if position in held else [slice(None)] for position, n in enumerate(region.shape)]
        for index in itertools.product(*steps):
            target[index] += part[index] if index else part
        return result

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype] * 2

    def abstract_eval(self, base: ArrayType, part: ArrayType, region: Region, add: bool) -> ArrayType:
        region.check(base.shape)
        if part.shape != region.shape:
            raise ValueError(f"cannot write an array of shape {part.shape} into a part of shape {region.shape}.")
        return ArrayType(base.shape, base.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, False, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        return place(*filled(tangents, operands), **params)

    def vjp(
        self,
        gradient: Value,
        wanted: Sequence[bool],
        operands: Sequence[Value],
        result: Value,
        region: Region,
        add: bool,
    ) -> list[Value]:
        to_base = gradient if add or not wanted[0] else place(gradient, zeros(operands[1]), region=region, add=False)
        return [to_base, window(gradient, region=region) if wanted[1] else None]

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        if type(gradient) is not np.ndarray or params["add"] or not wanted[0]:
            return super().masked_vjp(gradient, mask, wanted, operands, result, params)
        masks = self.operand_masks(gradient, mask, wanted, operands, result, params)
        part = params["region"].view(gradient).copy() if wanted[1] else None
        return [_Cleared(gradient, params["region"]), part], masks

    def batch(self, batched: Sequence[bool], *operands: Value, region: Region, add: bool) -> Value:
        base, part = batch_all(batched, operands)
        return place(base, part, region=region.batched(base.shape[0]), add=add)


class Concatenate(Primitive):
    name = "concatenate"
    moves = True

    def evaluate(self, *parts: Value, axis: int) -> Value:
        return np.concatenate(parts, axis)

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [common_dtype(*types)] * len(types)

    def abstract_eval(self, *parts: ArrayType, axis: int) -> ArrayType:
        if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) != 1:
            shapes = ", ".join(str(part.shape) for part in parts)
            raise ValueError(f"cannot join arrays of shapes {shapes} along axis {axis}: the other axes must match.")
        first = parts[0].shape
        length = sum(part.shape[axis] for part in parts)
        return ArrayType((*first[:axis], length, *first[axis + 1 :]), common_dtype(*parts))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False,) * (len(wanted) + 1)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, axis: int) -> Value:
        return concatenate(*filled(tangents, operands), axis=axis)

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Any, axis: int) -> list:
        regions = self.regions([part.shape for part in operands], axis)
        return [window(gradient, region=region) if flag else None for flag, region in zip(wanted, regions, strict=True)]

    def operand_masks(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> list:
        # One split serves all the parts. Splitting anew for each would take quadratic time.
        parts = mask and Mask(lambda used: self.vjp(used, wanted, operands, None, **params), mask)
        return [Mask(operator.itemgetter(at), parts) if parts and flag else None for at, flag in enumerate(wanted)]

    def batch(self, batched: Sequence[bool], *parts: Value, axis: int) -> Value:
        return concatenate(*batch_all(batched, parts), axis=axis + 1)

    def regions(self, shapes: Sequence[Shape], axis: int) -> list[Region]:
        """Where each part lies in the result."""
        starts = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
        return [Region.along(shape, axis, start, shape[axis]) for shape, start in zip(shapes, starts, strict=False)]


window, place, concatenate = Window(), Place(), Concatenate()


def slice_along(x: Value, axis: int, start: int | None, stop: int | None = None, step: int = 1) -> Value:
    """`x[start:stop:step]` along one axis, as a value rather than a live view."""
    first, count, _ = sliced(x.shape[axis], slice(start, stop, step))
    return window(x, region=Region.along(x.shape, axis, first if count else 0, count, step))


def filled(tangents: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    """The tangents, with zeros in place of None."""
    return [zeros(type_of(x)) if tangent is None else tangent for tangent, x in zip(tangents, operands, strict=True)]
