"""Products of arrays."""

import itertools
import string
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops.complex_parts import conj
from bibun.ops.contraction import contract
from bibun.ops.functions.einsum import contract_all
from bibun.ops.layouts import laid_out_by, on_corners
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value
from bibun.ops.registry import implements
from bibun.ops.shaping import as_shape, row_major, spread_to
from bibun.ops.sizes import broadcast_shapes
from bibun.ops.views import as_array


@implements(np.matmul, np.linalg.matmul)
def matmul(a: Value, b: Value) -> Value:
    left, right = getattr(a, "shape", ()), getattr(b, "shape", ())
    if len(left) == len(right) == 2:
        return contract(a, b, labels=("ik", "kj", "ij"))
    if not left or not right:
        raise ValueError(f"@ needs at least one axis on each side, but got shapes {left} and {right}; use *.")
    try:
        stack = broadcast_shapes(left[:-2], right[:-2])
    except ValueError:
        raise ValueError(f"cannot multiply stacks of shapes {left} and {right}: their leading axes differ.") from None
    letters = string.ascii_uppercase[: len(stack)]
    row, column = "i" * (len(left) > 1), "j" * (len(right) > 1)
    if len(left) > 2 and len(right) > 2:
        a, b = spread_to(a, stack + left[-2:]), spread_to(b, stack + right[-2:])
    labels = (letters * (len(left) > 2) + row + "k", letters * (len(right) > 2) + "k" + column, letters + row + column)
    product = contract(a, b, labels=labels)
    return row_major(product) if len(left) == 2 < len(right) else product


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    a, b = array_operand(a), array_operand(b)
    if not np.iterable(axes):
        axes = (range(-axes, 0), range(axes))
    first, second = (normalize_axis_tuple(each, x.ndim) for each, x in zip(axes, (a, b), strict=True))
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ValueError(f"cannot multiply arrays of shapes {a.shape} and {b.shape}: axes {first} and {second} differ.")
    left, right = list(string.ascii_letters[: a.ndim]), list(string.ascii_letters[a.ndim : a.ndim + b.ndim])
    for mine, other in zip(first, second, strict=True):
        right[other] = left[mine]
    out = [letter for letter in left + right if (letter in left) != (letter in right)]
    return as_array(contract_all([a, b], ["".join(left), "".join(right)], "".join(out)))


@implements(np.dot)
def dot(a: Any, b: Any) -> Value:
    a, b = array_operand(a), array_operand(b)
    if a.shape[-1:] > (1,) and b.shape:
        return matmul(a, b) if b.ndim <= 2 else tensordot(a, b, (-1, -2))
    product = tensordot(a, b, (-1, -min(b.ndim, 2))) if a.shape and b.shape else a * b
    if max(a.ndim, b.ndim) > 2 or product.dtype.char not in "fd" or product.size == 1 or 1 not in (a.size, b.size):
        return product
    # NumPy has BLAS add a multiple of one array to zeros, and BLAS skips a multiple of zero, even of inf or NaN.
    factor = as_shape(a if a.size == 1 else b, ())
    return row_major(np.where((factor == 0) & np.isnan(product), 0, product))


@implements(np.inner)
def inner(a: Any, b: Any) -> Value:
    a, b = array_operand(a), array_operand(b)
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim > 1 else dot(a, b)


@implements(np.vdot)
def vdot(a: Any, b: Any) -> Value:
    return matmul(np.ravel(conj(array_operand(a))), np.ravel(array_operand(b)))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(a: Any, b: Any, *, axis: int = -1) -> Value:
    a, b = (np.moveaxis(array_operand(x), axis, -1) for x in (a, b))
    product = matmul(conj(a)[..., None, :], b[..., None])
    return laid_out_by(as_shape(product, product.shape[:-2]), on_corners(np.vecdot), a, b)


if hasattr(np, "matvec"):  # NumPy 2.2 has these.
    implements(np.matvec)(lambda a, b: np.squeeze(matmul(a, b[..., None]), -1))
    implements(np.vecmat)(lambda a, b: np.squeeze(matmul(conj(a)[..., None, :], b), -2))


@implements(np.outer, np.linalg.outer)
def outer(a: Any, b: Any) -> Value:
    a, b = array_operand(a), array_operand(b)
    return as_shape(a, (a.size, 1)) * as_shape(b, (b.size,))


@implements(np.kron)
def kron(a: Any, b: Any) -> Value:
    a, b = array_operand(a), array_operand(b)
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape, strict=True))
    left, right = tuple(n for m, _ in pairs for n in (m, 1)), tuple(n for _, m in pairs for n in (1, m))
    return as_shape(as_shape(a, left) * as_shape(b, right), tuple(m * n for m, n in pairs))


@implements(np.cross, np.linalg.cross)
def cross(a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Value:
    if axis is not None:
        axisa = axisb = axisc = axis
    u, v = list(np.moveaxis(array_operand(a), axisa, 0)), list(np.moveaxis(array_operand(b), axisb, 0))
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError(f"np.cross takes vectors of 2 or 3 components, but got {len(u)} and {len(v)}.")
    z = u[0] * v[1] - u[1] * v[0]
    if len(u) == len(v) == 2:
        return row_major(z)
    u, v = [*u, 0], [*v, 0]
    return np.moveaxis(row_major(np.stack([u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], z], -1)), -1, axisc)


@implements(np.trace)
def trace(a: Value, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Value:
    return np.sum(np.diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.linalg.trace)
def last_trace(x: Value, *, offset: int = 0, dtype: Any = None) -> Value:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Any) -> Value:
    factors = [array_operand(x) for x in arrays]
    shapes = [x.shape for x in factors]
    ends_fit = len(shapes) > 1 and {len(shapes[0]), len(shapes[-1])} <= {1, 2}
    if (
        not ends_fit
        or any(len(each) != 2 for each in shapes[1:-1])
        or any(a[-1] != b[0] for a, b in itertools.pairwise(shapes))
    ):
        raise ValueError(f"arrays of shapes {shapes} do not form a chain of matrix products.")
    lengths = [factors[0].shape[0] if factors[0].ndim == 2 else 1, *(shape[-1] for shape in shapes[:-1])]
    lengths.append(shapes[-1][1] if len(shapes[-1]) == 2 else 1)
    # For each stretch, its least cost and where to split it for that. Ties go as in NumPy, so inf and NaN do too.
    best = {(at, at + 1): (0, at) for at in range(len(factors))}
    for start, stop in sorted(itertools.combinations(range(len(lengths)), 2), key=lambda pair: pair[1] - pair[0]):
        if stop - start > 1:
            best[start, stop] = min(
                (best[start, at][0] + best[at, stop][0] + lengths[start] * lengths[at] * lengths[stop], at)
                for at in range(start + 1, stop)
            )

    def product(start: int, stop: int) -> Value:
        split = best[start, stop][1]
        return factors[start] if split == start else dot(product(start, split), product(split, stop))

    return product(0, len(factors))
