"""What every filter is made of: the correlation of arrays of any rank, and the ways to extend an array's ends."""

import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bibun.ops.complex_parts import join
from bibun.ops.gathering import gather
from bibun.ops.operands import operand
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.ops.shaping import as_dtype, batch_all, spread_to
from bibun.ops.slopes import common_dtype
from bibun.ops.windows import slice_along
from bibun.scipy.kernels import compiles


class CorrelateValid(Primitive):
    """Where the kernel lies wholly inside. The first axis of both is a stack.

    It is a product with a sliding window, but neither it nor its derivatives ever hold that window's elements.
    """

    name = "correlate_nd"

    def evaluate(self, a: Value, kernel: Value) -> Value:
        return _by_windows(a, kernel)[0]

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [common_dtype(*types)] * 2

    def abstract_eval(self, a: ArrayType, kernel: ArrayType) -> ArrayType:
        lengths = (n - k + 1 for n, k in zip(a.shape[1:], kernel.shape[1:], strict=True))
        return ArrayType((a.shape[0], *lengths), common_dtype(a, kernel))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (wanted[1], wanted[0], False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
        pairs = (tangents[0], operands[1]), (operands[0], tangents[1])
        terms = [self(a, kernel) for a, kernel in pairs if a is not None and kernel is not None]
        return sum(terms[1:], terms[0])

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Any) -> list[Value]:
        (a, kernel), to_a = operands, None
        if wanted[0]:
            small, large = sorted((kernel, gradient), key=lambda x: math.prod(x.shape))
            padded = np.pad(large, [(0, 0), *((n - 1, n - 1) for n in small.shape[1:])])
            to_a = self(padded, np.flip(small, tuple(range(1, small.ndim))))
        return [to_a, self(a, gradient) if wanted[1] else None]

    def batch(self, batched: Sequence[bool], a: Value, kernel: Value) -> Value:
        if not batched[1]:
            return np.moveaxis(self(np.moveaxis(a, 0, 1), kernel[:, None]), 1, 0)
        a, kernel = batch_all(batched, (a, kernel))
        result = self(*(x.reshape(math.prod(x.shape[:2]), *x.shape[2:]) for x in (a, kernel)))
        return result.reshape(a.shape[:2] + result.shape[1:])


correlate_stacks = CorrelateValid()


@compiles(correlate_stacks)
def _by_windows(a: Value, kernel: Value) -> list[Value]:
    axes = tuple(axis for axis in range(1, a.ndim) if kernel.shape[axis] > 1)
    lengths = tuple(kernel.shape[axis] for axis in axes)
    outer, inner = string.ascii_lowercase[: a.ndim], string.ascii_uppercase[: len(axes)]
    windows = sliding_window_view(a, lengths, axes) if axes else a
    return [np.einsum(f"{outer}{inner},a{inner}->{outer}", windows, kernel.reshape(len(kernel), *lengths))]


def correlate_valid(a: Value, kernel: Value) -> Value:
    """For arrays of one rank."""
    dtype = np.result_type(a.dtype, kernel.dtype)
    if any(n < k for n, k in zip(a.shape, kernel.shape, strict=True)):
        return np.zeros([max(n - k + 1, 0) for n, k in zip(a.shape, kernel.shape, strict=True)], dtype)
    if dtype.kind == "c":  # Only real sums have a kernel.
        (p, q), (r, s) = ((np.real(x), np.imag(x)) for x in (as_dtype(a, dtype), as_dtype(kernel, dtype)))
        return join(correlate_valid(p, r) - correlate_valid(q, s), correlate_valid(p, s) + correlate_valid(q, r))
    return correlate_stacks(as_dtype(a, dtype)[None], as_dtype(kernel, dtype)[None])[0]


def along(vector: Value, axis: int, ndim: int) -> Value:
    return vector.reshape([-1 if each == axis % ndim else 1 for each in range(ndim)])


def folded(index: Value, n: int, mode: str) -> Value:
    """The positions in `range(n)` whose values a mode of `scipy.ndimage` puts at these integers."""
    if mode in ("wrap", "grid-wrap"):
        return index % n
    if mode in ("reflect", "grid-mirror"):
        return np.minimum(index := index % (2 * n), 2 * n - 1 - index)
    if mode == "mirror":
        return np.minimum(index := index % max(2 * n - 2, 1), 2 * n - 2 - index)
    if mode not in ("nearest", "constant", "grid-constant"):
        raise RuntimeError(f"boundary mode not supported: {mode!r}")
    return np.clip(index, 0, n - 1)


def extended(x: Value, axis: int, before: int, after: int, mode: str, fill: Any = 0) -> Value:
    def margin(places: np.ndarray) -> Value:
        if mode in ("constant", "grid-constant") or not n:
            return spread_to(as_dtype(operand(fill), x.dtype), (*x.shape[:axis], len(places), *x.shape[axis + 1 :]))
        index = folded(places, n, mode)
        if len(places) > 1 and abs(step := int(index[1] - index[0])) == 1 and np.all(np.diff(index) == step):
            return slice_along(slice_along(x, axis, int(index.min()), int(index.max()) + 1), axis, None, step=step)
        return np.moveaxis(gather(np.moveaxis(x, axis, 0), index), 0, axis)

    n = x.shape[axis]
    return (
        np.concatenate([margin(np.arange(-before, 0)), x, margin(np.arange(n, n + after))], axis)
        if before or after
        else x
    )
