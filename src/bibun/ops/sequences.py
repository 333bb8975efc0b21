"""Primitives that run along one axis: the running sum, the sorting order and long correlations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.counting import count_to
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import INDEX, gather, scatter
from bibun.ops.primitive import ArrayType, Linear, Primitive, Value, zeros
from bibun.ops.shaping import as_shape, batch_all
from bibun.ops.windows import slice_along


class Cumsum(Linear):
    """The dtype stays."""

    name = "cumsum"

    def evaluate(self, x: Value, axis: int) -> Value:
        return np.add.accumulate(x, axis, x.dtype)

    def abstract_eval(self, x: ArrayType, axis: int) -> ArrayType:
        return ArrayType(x.shape, x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, axis: int) -> Value:
        return slice_along(cumsum(slice_along(gradient, axis, None, step=-1), axis=axis), axis, None, step=-1)

    def batch(self, batched: Any, x: Value, axis: int) -> Value:
        return cumsum(x, axis=axis + 1)


class Argsort(Primitive):
    """With NaN last. `kind` is NumPy's."""

    name = "argsort"

    def evaluate(self, x: Value, axis: int, kind: Any) -> Value:
        return np.argsort(x, axis, kind).astype(INDEX, copy=False)

    def abstract_eval(self, x: ArrayType, axis: int, kind: Any) -> ArrayType:
        return ArrayType(x.shape, INDEX)

    def jvp(self, *arguments: Any, **params: Any) -> None:
        return None

    def batch(self, batched: Any, x: Value, axis: int, kind: Any) -> Value:
        return self(x, axis=axis + 1, kind=kind)


class Sort(Primitive):
    """The values alone, which NumPy finds ten times as fast as their order. Its derivatives need that order."""

    name = "sort"
    moves = True

    def evaluate(self, x: Value, kind: Any) -> Value:
        return np.sort(x, kind=kind)

    def abstract_eval(self, x: ArrayType, kind: Any) -> ArrayType:
        return ArrayType(x.shape, x.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, kind: Any) -> Value:
        return gather(as_shape(tangents[0], (result.size,)), _sorting_places(operands[0]))

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Any, kind: Any) -> list[Value]:
        blank = zeros(ArrayType((gradient.size,), gradient.dtype))
        return [as_shape(scatter(blank, _sorting_places(operands[0]), gradient, add=True), gradient.shape)]

    def batch(self, batched: Any, x: Value, kind: Any) -> Value:
        return self(x, kind=kind)


def _sorting_places(x: Value) -> Value:
    """For each element of the array that is sorted along its last axis, its place in the flattened original."""
    starts = as_shape(count_to(math.prod(x.shape[:-1])) * x.shape[-1], (*x.shape[:-1], 1))
    return argsort(stop_gradient(x), axis=len(x.shape) - 1, kind="stable") + starts


class Argpartition(Argsort):
    """NumPy leaves the order within the parts open, and `partition` may settle it otherwise than `argpartition`."""

    name = "argpartition"

    def evaluate(self, x: Value, axis: int, kind: tuple[Callable[..., Any], tuple[int, ...]]) -> Value:
        """`kind` is the one of those two to follow, and the places that it puts right."""
        function, places = kind
        found = function(x, places[0] if len(places) == 1 else places, axis)
        if function is np.partition:
            ranks = np.argsort(np.argsort(found, axis, stable=True), axis)
            found = np.take_along_axis(np.argsort(x, axis, stable=True), ranks, axis)
        return found.astype(INDEX, copy=False)


class Correlate(Primitive):
    """The "valid" correlation along the last axis with a kernel that is no longer. The leading axes are the same.

    It equals a contraction with a sliding window, but its derivatives never hold that window's elements. With
    another `mode`, `a` is padded for it, and the padding takes no part: its zeros would turn an infinity into NaN.
    Nothing is conjugated.
    """

    name = "correlate"

    def evaluate(self, a: Value, kernel: Value, mode: Any = "valid") -> Value:
        result = np.empty(*self.abstract_eval(a, kernel)[:2])
        before, after = margins(kernel.shape[-1], mode)
        for index in np.ndindex(a.shape[:-1]):
            result[index] = np.correlate(a[index][before : a.shape[-1] - after], kernel[index].conj(), mode)
        return result

    def abstract_eval(self, a: ArrayType, kernel: ArrayType, mode: str = "valid") -> ArrayType:
        return ArrayType((*a.shape[:-1], a.shape[-1] - kernel.shape[-1] + 1), np.result_type(a.dtype, kernel.dtype))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (wanted[1], wanted[0], False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        (da, dkernel), (a, kernel) = tangents, operands
        if da is None or dkernel is None:
            return correlate(a, dkernel, **params) if da is None else correlate(da, kernel, **params)
        return correlate(da, kernel, **params) + correlate(a, dkernel, **params)

    def vjp(
        self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Value, **params: Any
    ) -> list[Value]:
        (a, kernel), to_a = operands, None
        if wanted[0]:
            short, long = sorted((gradient, kernel), key=lambda x: x.shape[-1])
            widths = [(0, 0)] * (long.ndim - 1) + [(short.shape[-1] - 1,) * 2]
            to_a = correlate(np.pad(long, widths), slice_along(short, short.ndim - 1, None, step=-1))
        return [to_a, correlate(a, gradient) if wanted[1] else None]

    def batch(self, batched: Sequence[bool], *operands: Value, **params: Any) -> Value:
        return correlate(*batch_all(batched, operands), **params)


def margins(length: int, mode: str) -> tuple[int, int]:
    """How far a kernel of this length hangs over each end of the signal."""
    return {"valid": (0, 0), "same": (length // 2, (length - 1) // 2), "full": (length - 1, length - 1)}[mode]


cumsum, argsort, argpartition, correlate = Cumsum(), Argsort(), Argpartition(), Correlate()
sort = Sort()
