"""CSR and CSC as they are stored, and their product with a vector, which needs no list of entries."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from bibun.capture.origins import native
from bibun.codegen.ir import BOOL, WORD, Function, Phi, Register
from bibun.ops.gathering import INDEX, require
from bibun.ops.operands import array_operand, without_derivatives
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.ops.shaping import as_dtype, batch_all
from bibun.scipy.kernels import kernel_of
from bibun.scipy.sparse import entries
from bibun.scipy.sparse.entries import Entries

_MALFORMED = "a sparse matrix has an index out of bounds, or pointers that do not rise from 0 to its number of values."


class Compressed(NamedTuple):
    """Its indices are checked where they are used."""

    values: Value
    minor: Value
    pointers: Value
    shape: tuple[int, int]
    by_rows: bool


@native
def compressed(values: Any, minor: Any, pointers: Any, shape: Any, by_rows: bool) -> Compressed:
    values, minor, pointers = array_operand(values), without_derivatives(minor), without_derivatives(pointers)
    if shape is None:
        shape = (len(pointers) - 1, int(np.max(minor)) + 1)[:: 1 if by_rows else -1]
    height, width = map(operator.index, shape)
    if pointers.shape != ((height if by_rows else width) + 1,) or values.ndim != 1 or values.shape != minor.shape:
        raise ValueError(
            f"values, indices and pointers of shapes {values.shape}, {minor.shape} and {pointers.shape} do not make a "
            f"sparse matrix of shape {height, width}."
        )
    minor, pointers = (x if x.dtype.kind == "i" else as_dtype(x, INDEX) for x in (minor, pointers))
    return Compressed(values, minor, pointers, (height, width), by_rows)


def _are_in_order(pointers: Value, count: int) -> Value:
    return (pointers[0] == 0) & (pointers[-1] == count) & np.all(pointers[1:] >= pointers[:-1])


@native
def listed(a: Compressed | Entries) -> Entries:
    if isinstance(a, Entries):
        return a
    require(_are_in_order(pointers := entries.indices(a.pointers), len(a.values)), _MALFORMED)
    major = np.cumsum(entries.summed(np.ones(len(pointers) - 1, INDEX), pointers[1:], len(a.values) + 1))[:-1]
    rows, columns = (major, a.minor) if a.by_rows else (a.minor, major)
    return entries.from_triplets(a.values, rows, columns, a.shape)


@native
def transposed(a: Compressed | Entries) -> Compressed | Entries:
    if isinstance(a, Entries):
        return entries.transposed(a)
    return a._replace(shape=(a.shape[1], a.shape[0]), by_rows=not a.by_rows)


@native
def times_dense(a: Compressed | Entries, x: Any) -> Value:
    x = array_operand(x)
    if isinstance(a, Entries) or x.shape != a.shape[1:] or (dtype := np.result_type(a.values, x)).kind != "f":
        return entries.times_dense(listed(a), x)
    return _product(
        as_dtype(a.values, dtype), a.minor, a.pointers, as_dtype(x, dtype), shape=a.shape, by_rows=a.by_rows
    )


class Product(Primitive):
    name = "sparse_product"
    effectful = only_raises = True

    def evaluate(self, values: Value, minor: Value, pointers: Value, x: Value, shape: Any, by_rows: bool) -> Value:
        is_inside = not minor.size or (minor.min() >= 0 and minor.max() < shape[by_rows])
        require(is_inside and _are_in_order(pointers, len(values)), _MALFORMED)
        return (scipy.sparse.csr_array if by_rows else scipy.sparse.csc_array)((values, minor, pointers), shape) @ x

    def abstract_eval(self, values: ArrayType, *rest: ArrayType, shape: Any, by_rows: bool) -> ArrayType:
        return ArrayType(shape[:1], values.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (wanted[3], True, True, wanted[0], False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        pairs = (tangents[0], operands[3]), (operands[0], tangents[3])
        terms = [self(a, *operands[1:3], x, **params) for a, x in pairs if a is not None and x is not None]
        return sum(terms[1:], terms[0])

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Any, **params: Any) -> list[Value]:
        values, minor, pointers, x = operands
        to_x = times_dense(transposed(Compressed(values, minor, pointers, **params)), gradient) if wanted[3] else None
        if not wanted[0]:
            return [None, None, None, to_x]
        pattern = listed(Compressed(minor, minor, pointers, **params))
        return [entries.taken(gradient, pattern.rows) * entries.taken(x, pattern.columns), None, None, to_x]

    def batch(self, batched: Sequence[bool], *operands: Value, **params: Any) -> Value:
        if batched[1] or batched[2]:
            return np.stack([self(*each, **params) for each in zip(*batch_all(batched, operands), strict=True)])
        values, minor, pointers, x = operands
        a = listed(Compressed(minor, minor, pointers, **params))
        terms = (values.T if batched[0] else values[:, None]) * entries.taken(
            x.T if batched[3] else x[:, None], a.columns
        )
        return entries.summed(terms, a.rows, a.shape[0]).T


_product = Product()


def _sizes(values: ArrayType, *rest: ArrayType, shape: Any, by_rows: bool) -> list[int]:
    return [values.size, shape[not by_rows], shape[by_rows], by_rows]


@kernel_of(_product, _sizes, _MALFORMED)
def _multiply(code: Function, dtypes: Sequence[np.dtype], *arguments: Register) -> Register:
    count, majors, minors, by_rows, values, indices, pointers, x, y = arguments
    dtype, has_failed = dtypes[-1], Phi(code.literal(False, BOOL))

    def read(array: Register, at: Register | int, position: int) -> Register:
        return array.offset(at, dtypes[position]).load(dtypes[position]).astype(WORD)

    def emit(gathers: bool) -> None:
        """A bad index is noted and read as zero, so that the loops need no way out."""
        with code.loop(0, majors, [has_failed]) as major:
            start, stop = read(pointers, major, 2), read(pointers, major + 1, 2)
            is_bad = (start.viewed("u") > stop.viewed("u")) | (stop.viewed("u") > count.viewed("u"))
            has_failed.value = has_failed.value | is_bad
            own = Phi(code.literal(0, dtype) if gathers else x.offset(major, dtype).load(dtype))
            with (
                code.when(~is_bad & (start < stop), [own, has_failed]),
                code.loop(start, stop, [own, has_failed]) as at,
            ):
                minor, value = read(indices, at, 1), values.offset(at, dtype).load(dtype)
                is_outside = minor.viewed("u") >= minors.viewed("u")
                has_failed.value = has_failed.value | is_outside
                other = (x if gathers else y).offset(is_outside.select(0, minor), dtype)
                if gathers:
                    own.value = own.value + value * other.load(dtype)
                else:
                    other.store(other.load(dtype) + value * own.value)
            if gathers:
                y.offset(major, dtype).store(own.value)

    with code.when(by_rows.differs(0), [has_failed]):
        emit(gathers=True)
    with code.when(by_rows.equals(0), [has_failed]):
        with code.loop(0, minors) as row:
            y.offset(row, dtype).store(code.literal(0, dtype))
        emit(gathers=False)
    return has_failed.value | read(pointers, 0, 2).differs(0) | read(pointers, majors, 2).differs(count)
