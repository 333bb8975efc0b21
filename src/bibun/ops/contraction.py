"""The one product: matrix products, batched products and convolutions are all contractions of two arrays."""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.primitive import ArrayType, Primitive, Shape, Value
from bibun.ops.slopes import common_dtype


class Contract(Primitive):
    """An einsum of two operands, with `labels` such as `("ik", "kj", "ij")`.

    Each letter stands in at least two of the three, at most once in each, and with one length.
    """

    name = "contract"

    def evaluate(self, a: Value, b: Value, labels: tuple[str, str, str]) -> Value:
        return _as_matmul(labels, a.shape, b.shape)(a, b)

    def specialised(self, *types: ArrayType, **params: Any) -> Callable[..., Any]:
        return _as_matmul(params["labels"], *(each.shape for each in types))

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [common_dtype(*types)] * 2

    def abstract_eval(self, a: ArrayType, b: ArrayType, labels: tuple[str, str, str]) -> ArrayType:
        lengths = _lengths(labels, a.shape, b.shape)
        return ArrayType(tuple(lengths[letter] for letter in labels[2]), common_dtype(a, b))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (wanted[1], wanted[0], False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, labels: tuple) -> Value:
        (da, db), (a, b) = tangents, operands
        terms = [self(x, y, labels=labels) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
        return sum(terms[1:], terms[0])

    def vjp(
        self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Value, labels: tuple
    ) -> list[Value]:
        (a, b), (left, right, out) = operands, labels
        return [
            self(gradient, b, labels=(out, right, left)) if wanted[0] else None,
            self(a, gradient, labels=(left, out, right)) if wanted[1] else None,
        ]

    def batch(self, batched: Sequence[bool], a: Value, b: Value, labels: tuple[str, str, str]) -> Value:
        new = next(letter for letter in string.ascii_letters if letter not in "".join(labels))
        return self(a, b, labels=(new * batched[0] + labels[0], new * batched[1] + labels[1], new + labels[2]))


contract = Contract()


def _lengths(labels: tuple[str, str, str], left: Shape, right: Shape) -> dict[str, int]:
    lengths = dict(zip(labels[0], left, strict=True))
    for letter, n in zip(labels[1], right, strict=True):
        if lengths.setdefault(letter, n) != n:
            raise ValueError(
                f"cannot multiply arrays of shapes {left} and {right}: "
                f"an axis that they share has length {lengths[letter]} in the first and {n} in the second."
            )
    return lengths


@functools.lru_cache(maxsize=1024)
def _as_matmul(labels: tuple[str, str, str], left_shape: Shape, right_shape: Shape) -> Callable[[Value, Value], Value]:
    """Plan the contraction as one `np.matmul` of stacked matrices."""
    left, right, out = labels
    lengths = _lengths(labels, left_shape, right_shape)
    if len(left) == len(right) == len(out) == 2 and out[0] in right and out[1] in left and set(left) != set(out):
        swapped = _as_matmul((right, left, out), right_shape, left_shape)
        return lambda a, b: swapped(b, a)
    stack = [letter for letter in out if letter in left and letter in right]
    rows = [letter for letter in out if letter not in right]
    columns = [letter for letter in out if letter not in left]
    inner = [letter for letter in left if letter not in out]
    if not stack and len(rows) == len(columns) == len(inner) == 1:
        # On small matrices `dot` takes half the time of `@`; but it scales by a single element, and so loses 0 · inf.
        is_small = all(1 < math.prod(shape) < 4096 for shape in (left_shape, right_shape))
        product: Any = np.ndarray.dot if is_small else np.matmul
        if left[0] in inner:
            return (lambda a, b: product(a.T, b.T)) if right[0] in columns else lambda a, b: product(a.T, b)
        return (lambda a, b: product(a, b.T)) if right[0] in columns else product

    first, second = _as_matrices(left, stack, rows, inner, lengths), _as_matrices(right, stack, inner, columns, lengths)
    order = stack + rows + columns
    shape, axes = [lengths[letter] for letter in order], tuple(map(order.index, out))
    return lambda a, b: (first(a) @ second(b)).reshape(shape).transpose(axes)


def _as_matrices(
    term: str, stack: list[str], rows: list[str], columns: list[str], lengths: dict[str, int]
) -> Callable[[Value], Value]:
    """Plan how an operand becomes a stack of matrices."""
    if term[-1:] in rows and columns:
        # Merging axes may copy, which is quick only while the last axis stays last. matmul takes a transpose as it is.
        turned = _as_matrices(term, stack, columns, rows, lengths)
        return lambda x: turned(x).mT
    axes = tuple(map(term.index, stack + rows + columns))
    shape = [math.prod(lengths[letter] for letter in group) for group in (*stack, rows, columns)]
    return lambda x: x.transpose(axes).reshape(shape)
