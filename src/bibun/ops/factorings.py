"""LAPACK's factorings and solvers, as primitives.

Each takes stacks of float32 or float64 matrices, with the same leading axes on every operand. As in NumPy, those for
symmetric matrices read only one triangle; their derivatives are those of the function of that triangle.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.primitive import ArrayType, Primitive, Value, zeros
from bibun.ops.shaping import batch_all
from bibun.ops.slopes import common_dtype


class Lapack(Primitive):
    effectful = True

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [common_dtype(*types)] * len(types)

    def batch(self, batched: Sequence[bool], *operands: Value, **params: Any) -> Value:
        return self(*batch_all(batched, operands), **params)


class Solve(Lapack):
    """`x` such that `a @ x == b`, where `b` is a stack of matrices too."""

    name = "solve"

    def evaluate(self, a: Value, b: Value) -> Value:
        return np.linalg.solve(a, b)

    def abstract_eval(self, a: ArrayType, b: ArrayType, **params: Any) -> ArrayType:
        return ArrayType(b.shape, common_dtype(a, b))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False, wanted[0])

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], x: Value, **params: Any) -> Value:
        da, db = tangents
        if da is not None:
            moved = self.part_read(da, **params) @ x
            db = -moved if db is None else db - moved
        return self(operands[0], db, **params)

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], x: Value, **params: Any) -> list:
        to_b = self.transposed(operands[0], gradient, **params)
        return [-self.part_read(to_b @ x.mT, **params) if wanted[0] else None, to_b]

    def part_read(self, a: Value, **params: Any) -> Value:
        return a

    def transposed(self, a: Value, b: Value, **params: Any) -> Value:
        return solve(a.mT, b)


class SolveTriangular(Solve):
    """`solve` with the `lower` or the upper triangle of `a`."""

    name = "solve_triangular"

    def evaluate(self, a: Value, b: Value, lower: bool) -> Value:  # type: ignore[override]
        if a.ndim > 2 or not b.size:
            return np.linalg.solve(self.part_read(a, lower=lower), b)
        return importlib.import_module("scipy.linalg").solve_triangular(a, b, lower=lower, check_finite=False)

    def part_read(self, a: Value, **params: Any) -> Value:
        return np.tril(a) if params["lower"] else np.triu(a)

    def transposed(self, a: Value, b: Value, **params: Any) -> Value:
        return solve_triangular(a.mT, b, lower=not params["lower"])


class Cholesky(Lapack):
    name = "cholesky"

    def evaluate(self, a: Value) -> Value:
        return np.linalg.cholesky(a)

    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return ArrayType(a.shape, a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, factor: Value) -> Value:
        half = solve_triangular(factor, _mirror(tangents[0]), lower=True)
        return factor @ _lower_half(solve_triangular(factor, half.mT, lower=True))

    def vjp(self, gradient: Value, wanted: Any, operands: Any, factor: Value) -> list[Value]:
        half = solve_triangular(factor.mT, _lower_half(factor.mT @ gradient), lower=False)
        return [_fold(solve_triangular(factor.mT, half.mT, lower=False))]


class Slogdet(Lapack):
    """The determinant's sign, and the logarithm of its size."""

    name = "slogdet"
    multiple = True
    effectful = False

    def evaluate(self, a: Value) -> tuple[Value, ...]:
        return tuple(np.linalg.slogdet(a))

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return (ArrayType(a.shape[:-2], a.dtype),) * 2

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Any) -> list[Value]:
        return [None, np.sum(inverse(operands[0]).mT * tangents[0], (-2, -1))]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Sequence[Value], result: Any) -> list[Value]:
        return [None if gradients[1] is None else gradients[1][..., None, None] * inverse(operands[0]).mT]


class Det(Lapack):
    name = "det"
    effectful = False

    def evaluate(self, a: Value) -> Value:
        return np.linalg.det(a)

    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return ArrayType(a.shape[:-2], a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True, False)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
        return np.sum(cofactors(operands[0]) * tangents[0], (-2, -1))

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value) -> list[Value]:
        return [gradient[..., None, None] * cofactors(operands[0])]


class Cofactors(Lapack):
    """The determinant's gradient, which exists at a singular matrix too. Its own derivative needs the inverse."""

    name = "cofactors"

    def evaluate(self, a: Value) -> Value:
        determinant = np.linalg.det(a)[..., None, None]
        if np.all(np.abs(determinant) > np.sqrt(np.finfo(a.dtype).tiny)):
            return determinant * np.linalg.inv(a).mT
        finite = np.isfinite(a).all((-2, -1), keepdims=True)
        u, s, vh = np.linalg.svd(np.where(finite, a, 0))
        others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
        sign = np.sign(np.linalg.det(u) * np.linalg.det(vh))
        return np.where(finite, (u * (sign[..., None] * others)[..., None, :]) @ vh, np.nan)

    def abstract_eval(self, a: ArrayType) -> ArrayType:
        return ArrayType(a.shape, a.dtype)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
        turned = inverse(operands[0]).mT
        return result * np.sum(turned * tangents[0], (-2, -1), keepdims=True) - result @ tangents[0].mT @ turned

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value) -> list[Value]:
        return [self.jvp([gradient], operands, result)]  # A Hessian is its own transpose.


class Eigh(Lapack):
    """Eigenvalues and eigenvectors. Where eigenvalues repeat, only they have derivatives, and only first ones."""

    name = "eigh"
    multiple = True

    def evaluate(self, a: Value, lower: bool) -> tuple[Value, ...]:
        return tuple(np.linalg.eigh(a, "L" if lower else "U"))

    def abstract_eval(self, a: ArrayType, lower: bool) -> tuple[ArrayType, ...]:
        return ArrayType(a.shape[:-1], a.dtype), ArrayType(a.shape, a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value], lower: bool) -> list[Value]:
        values, vectors = result
        turned = _turned(vectors, _mirror(tangents[0] if lower else tangents[0].mT), vectors)
        return [_diagonal(turned), vectors @ _over_gaps(turned, values)]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value], lower: bool) -> list:
        (to_values, to_vectors), (values, vectors) = gradients, result
        left = zeros(vectors) if to_values is None else vectors * to_values[..., None, :]
        if to_vectors is not None:
            left = left + vectors @ _over_gaps(vectors.mT @ to_vectors, values)
        folded = _fold(left @ vectors.mT)
        return [folded if lower else folded.mT]


class Qr(Lapack):
    """The reduced factoring of matrices that have no more columns than rows."""

    name = "qr"
    multiple = True
    effectful = False

    def evaluate(self, a: Value) -> tuple[Value, ...]:
        return tuple(np.linalg.qr(a))

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return ArrayType(a.shape, a.dtype), ArrayType((*a.shape[:-2], a.shape[-1], a.shape[-1]), a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value]) -> list[Value]:
        q, r = result
        scaled = solve_triangular(r.mT, tangents[0].mT, lower=True).mT
        turned = q.mT @ scaled
        upper = np.triu(turned) + np.triu(turned.mT, 1)
        return [scaled - q @ upper, upper @ r]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        q, r = result
        to_q, to_r = (zeros(x) if gradient is None else gradient for gradient, x in zip(gradients, result, strict=True))
        to_scaled = to_q + q @ _mirror(r @ to_r.mT - to_q.mT @ q)
        return [solve_triangular(r, to_scaled.mT, lower=False).mT]


class Svd(Lapack):
    """The thin factoring `u, s, vh`. Where singular values repeat, only they have derivatives, and only first ones."""

    name = "svd"
    multiple = True

    def evaluate(self, a: Value) -> tuple[Value, ...]:
        return _unless_infinite(a, lambda x: np.linalg.svd(x, full_matrices=False))

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        *stack, m, n = a.shape
        k = min(m, n)
        return tuple(ArrayType((*stack, *shape), a.dtype) for shape in ((m, k), (k,), (k, n)))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value]) -> list[Value]:
        (da,), (u, s, vh) = tangents, result
        turned, row = _turned(u, da, vh.mT), s[..., None, :]
        du = u @ _over_gaps(_plus_transpose(turned * row), s * s)
        dv = vh.mT @ _over_gaps(_plus_transpose(turned.mT * row), s * s)
        if u.shape[-2] > s.shape[-1]:
            du = du + _divided(da @ vh.mT - u @ turned, row)
        if vh.shape[-1] > s.shape[-1]:
            dv = dv + _divided(da.mT @ u - vh.mT @ turned.mT, row)
        return [du, _diagonal(turned), dv.mT]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        (to_u, to_s, to_vh), (u, s, vh) = gradients, result
        terms = [] if to_s is None else [(u * to_s[..., None, :]) @ vh]
        if to_u is not None:
            terms.append(_through_singular_vectors(to_u, u, s) @ vh)
        if to_vh is not None:
            terms.append(u @ _through_singular_vectors(to_vh.mT, vh.mT, s).mT)
        return [sum(terms[1:], terms[0])]


class Pinv(Lapack):
    """The pseudo-inverse. Its rule holds wherever the rank stays, even where singular values repeat."""

    name = "pinv"

    def evaluate(self, a: Value, cutoff: float) -> Value:
        return _unless_infinite(a, lambda x: [np.linalg.pinv(x, cutoff)])[0]

    def abstract_eval(self, a: ArrayType, cutoff: float) -> ArrayType:
        return ArrayType((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype)

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], p: Value, cutoff: float) -> Value:
        (da,), (a,) = tangents, operands
        if a.shape[-2] < a.shape[-1]:  # The products below are ordered for tall matrices.
            return self.jvp([da.mT], [a.mT], p.mT, cutoff).mT
        outside_rows, outside_columns = da.mT - (da.mT @ a) @ p, da.mT - (p @ a) @ da.mT
        return (p @ p.mT) @ outside_rows + (outside_columns @ p.mT - p @ da) @ p

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], p: Value, cutoff: float) -> list[Value]:
        (a,), g = operands, gradient
        if a.shape[-2] < a.shape[-1]:
            return [self.vjp(g.mT, wanted, [a.mT], p.mT, cutoff)[0].mT]
        inner = p @ g.mT
        return [(g.mT - a @ inner) @ (p @ p.mT) + p.mT @ (inner - inner @ (p @ a) - inner.mT)]


class Completion(Lapack):
    """Orthonormal columns that complete those of a tall matrix's `u` or `q`, as NumPy's full factorings give them.

    Any rotation of them would do as well, so they have no derivative. NaN says so where they are used.
    """

    name = "completion"

    def evaluate(self, a: Value, of: str) -> Value:
        k = min(a.shape[-2:])
        if of == "q":
            return np.linalg.qr(a, "complete").Q[..., k:].copy()
        u, _, vh = _unless_infinite(a, np.linalg.svd)
        return (u if of == "u" else vh.mT)[..., k:].copy()

    def abstract_eval(self, a: ArrayType, of: str) -> ArrayType:
        return ArrayType((*a.shape[:-2], max(a.shape[-2:]), abs(a.shape[-2] - a.shape[-1])), a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, False)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Value, of: str) -> Value:
        return _nan_unless_zero(tangents[0], result)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Any, of: str) -> list[Value]:
        return [_nan_unless_zero(gradient, operands[0])]


solve, solve_triangular, cholesky, eigh, qr, svd = Solve(), SolveTriangular(), Cholesky(), Eigh(), Qr(), Svd()
slogdet, det, cofactors, pinv, completion = Slogdet(), Det(), Cofactors(), Pinv(), Completion()


def inverse(a: Value) -> Value:
    return solve(a, np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape))


def _unless_infinite(a: np.ndarray, factor: Callable[[np.ndarray], Sequence[np.ndarray]]) -> tuple[np.ndarray, ...]:
    """The factors, but NaN for a matrix that holds an infinity, from which LAPACK's SVD may never return."""
    infinite = np.isinf(a)
    if not infinite.any():
        return tuple(factor(a))
    parts = tuple(factor(np.where(infinite, 0, a)))
    for part in parts:
        part[infinite.any((-2, -1))] = np.nan
    return parts


def _nan_unless_zero(derivative: Value, like: Value) -> Value:
    return where(np.any(derivative, (-2, -1), keepdims=True), np.nan, zeros(like))


def _diagonal(a: Value) -> Value:
    return np.diagonal(a, 0, -2, -1).copy()


def _plus_transpose(a: Value) -> Value:
    return a + a.mT


def _mirror(a: Value) -> Value:
    """The symmetric matrix with this lower triangle."""
    return where(np.tri(a.shape[-1], dtype=bool), a, a.mT)


def _fold(a: Value) -> Value:
    """The transpose of `_mirror`."""
    return _lower_half(a + a.mT)


def _lower_half(a: Value) -> Value:
    """The lower triangle, with its diagonal halved."""
    return np.tril(a) * (1 - np.eye(a.shape[-1], dtype=a.dtype) / 2)


def _divided(a: Value, b: Value) -> Value:
    """`a / b`, where 0 / 0 is 0: a vector that is not used may be one that has no derivative."""
    return a / where((a == 0) & (b == 0), 1, b)


def _turned(left: Value, a: Value, right: Value) -> Value:
    """`left.mT @ a @ right`, with 0 for what is only rounding, which the gap between repeated values would blow up."""
    product = left.mT @ a @ right
    plain, left, a, right = map(stop_gradient, (product, left, a, right))
    noise = abs(left.mT) @ abs(a) @ abs(right) * float(sum(a.shape[-2:]) * np.finfo(a.dtype).eps)
    return product - where(abs(plain) < noise, plain, 0)


def _over_gaps(a: Value, values: Value) -> Value:
    """`a[i, j] / (values[j] - values[i])` off the diagonal, and 0 on it."""
    return _divided(where(np.eye(a.shape[-1], dtype=bool), 0, a), values[..., None, :] - values[..., None])


def _through_singular_vectors(gradient: Value, vectors: Value, s: Value) -> Value:
    turned, row = vectors.mT @ gradient, s[..., None, :]
    result = vectors @ (_plus_transpose(_over_gaps(turned, s * s)) * row)
    return result + _divided(gradient - vectors @ turned, row) if vectors.shape[-2] > s.shape[-1] else result
