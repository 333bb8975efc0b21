"""LAPACK's factorings and solvers, as primitives.

Each takes stacks of real or complex matrices, with the same leading axes on every operand. As in NumPy, those for
Hermitian matrices read only one triangle; their derivatives are those of the function of that triangle.

A `vjp` that is written with adjoints works on conjugated gradients: see `complex_parts`.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.complex_parts import adjoint, complex_counterpart, conj, real_counterpart, real_part
from bibun.ops.elementwise import stop_gradient, where
from bibun.ops.primitive import ArrayType, Params, Primitive, Value, Wrapper, is_complex, zeros
from bibun.ops.shaping import batch_all
from bibun.ops.slopes import common_dtype
from bibun.ops.windows import filled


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
        return factor @ _lower_half(solve_triangular(factor, adjoint(half), lower=True))

    def vjp(self, gradient: Value, wanted: Any, operands: Any, factor: Value) -> list[Value]:
        half = solve_triangular(factor.mT, _lower_half(factor.mT @ gradient), lower=False)
        return [_fold(solve_triangular(factor.mT, adjoint(half), lower=False))]


class Slogdet(Lapack):
    """The determinant's sign, and the logarithm of its size."""

    name = "slogdet"
    multiple = True
    effectful = False

    def evaluate(self, a: Value) -> tuple[Value, ...]:
        return tuple(np.linalg.slogdet(a))

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return ArrayType(a.shape[:-2], a.dtype), ArrayType(a.shape[:-2], real_counterpart(a.dtype))

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Any) -> list[Value]:
        rate = np.sum(inverse(operands[0]).mT * tangents[0], (-2, -1))
        return [1j * rate.imag * result[0] if is_complex(rate) else None, real_part(rate)]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Sequence[Value], result: Any) -> list[Value]:
        (to_sign, to_rate), (a,) = gradients, operands
        if to_sign is not None and is_complex(a):
            to_rate = (to_sign * result[0]).imag * 1j + (0 if to_rate is None else to_rate)
        return [None if to_rate is None else to_rate[..., None, None] * inverse(a).mT]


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
        return np.where(finite, (conj(u) * (sign[..., None] * others)[..., None, :]) @ conj(vh), np.nan)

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
        return ArrayType(a.shape[:-1], real_counterpart(a.dtype)), ArrayType(a.shape, a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value], lower: bool) -> list[Value]:
        values, vectors = result
        turned = _turned(adjoint(vectors), _mirror(tangents[0] if lower else adjoint(tangents[0])), vectors)
        moves = _in_phase([vectors @ _over_gaps(turned, values)], [vectors], _row(vectors, 0 if lower else -1))
        return [real_part(_diagonal(turned)), *moves]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value], lower: bool) -> list:
        (to_values, to_vectors), (values, vectors) = gradients, result
        left = zeros(vectors) if to_values is None else vectors * to_values[..., None, :]
        if to_vectors is not None:
            (to_vectors,) = _through_phases([to_vectors], [vectors], _row(vectors, 0 if lower else -1))
            left = left + vectors @ _over_gaps(adjoint(vectors) @ conj(to_vectors), values)
        folded = _fold(left @ adjoint(vectors))
        return [conj(folded) if lower else folded.mT]


class Eig(Lapack):
    """Eigenvalues and eigenvectors, always complex. Each vector has length 1, and its largest entry is real.

    A repeated value that lacks a full set of vectors moves as a root of a change that splits it, so its slope in that
    direction is infinite. Rounding makes it huge instead, and such terms cancel to a plausible error. NaN marks them.
    """

    name = "eig"
    multiple = True

    def evaluate(self, a: Value) -> tuple[Value, ...]:
        return tuple(x.astype(complex_counterpart(a.dtype), copy=False) for x in np.linalg.eig(a))

    def abstract_eval(self, a: ArrayType) -> tuple[ArrayType, ...]:
        return tuple(ArrayType(shape, complex_counterpart(a.dtype)) for shape in (a.shape[:-1], a.shape))

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value]) -> list[Value]:
        values, vectors = result
        turned = _turned(left := inverse(vectors), tangents[0], vectors)
        reach = _diagonal(abs(stop_gradient(left)) @ abs(stop_gradient(tangents[0])) @ abs(stop_gradient(vectors)))
        size = np.max(abs(stop_gradient(tangents[0])), (-2, -1), initial=0)[..., None]
        turned = turned * _nan_where(_repeats(values) & _is_huge(reach, size), reach)[..., None]
        move = vectors @ _over_gaps(turned, values)
        move = move - vectors * np.sum(conj(vectors) * move, -2, keepdims=True).real
        return [_diagonal(turned), *_in_phase([move], [vectors], _largest_real(vectors))]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        (to_values, to_vectors), (values, vectors) = gradients, result
        right = zeros(vectors) if to_values is None else to_values[..., None] * vectors.mT
        if to_vectors is not None:
            (to_move,) = _through_phases([to_vectors], [vectors], _largest_real(vectors))
            to_move = to_move - conj(vectors) * np.sum(vectors * to_move, -2, keepdims=True).real
            right = right + _over_gaps(vectors.mT @ to_move, values) @ vectors.mT
        return [solve(vectors.mT, right)]

    def masked_vjp(self, gradients: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        (gradient,), masks = super().masked_vjp(gradients, mask, wanted, operands, result, params)
        is_suspect, vectors = _repeats(result[0]), stop_gradient(result[1])
        if not isinstance(is_suspect, Wrapper) and not is_suspect.any():
            return [gradient], masks
        if gradients[1] is None and mask and mask[0]:
            is_suspect = is_suspect & mask[0]()
        reach = where(is_suspect[..., None], abs(inverse(vectors)), 0).mT @ abs(vectors).mT
        return [gradient * _nan_where(_is_huge(reach, 1), reach)], masks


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
        upper = adjoint(_fold(adjoint(q) @ scaled))
        return [scaled - q @ upper, upper @ r]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        q, r = result
        to_q, to_r = (zeros(x) if gradient is None else gradient for gradient, x in zip(gradients, result, strict=True))
        to_scaled = to_q + conj(q @ _mirror(r @ to_r.mT - to_q.mT @ q))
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
        values = ArrayType((*stack, k), real_counterpart(a.dtype))
        return ArrayType((*stack, m, k), a.dtype), values, ArrayType((*stack, k, n), a.dtype)

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, True)

    def jvp(self, tangents: Sequence[Value], operands: Any, result: Sequence[Value]) -> list[Value]:
        (da,), (u, s, vh) = tangents, result
        v, row = adjoint(vh), s[..., None, :]
        turned = _turned(adjoint(u), da, v)
        du = u @ _over_gaps(_plus_adjoint(turned * row), s * s)
        dv = v @ _over_gaps(_plus_adjoint(adjoint(turned) * row), s * s)
        if u.shape[-2] > s.shape[-1]:
            du = du + _divided(da @ v - u @ turned, row)
        if v.shape[-2] > s.shape[-1]:
            dv = dv + _divided(adjoint(da) @ u - v @ adjoint(turned), row)
        if is_complex(da):
            du = du + 1j * u * _divided(_diagonal(turned).imag, s)[..., None, :]
            order = 1 if u.shape[-2] < v.shape[-2] else -1
            du, dv = _in_phase([du, dv][::order], [u, v][::order], _row([u, v][::order][0], 0))[::order]
        return [du, real_part(_diagonal(turned)), adjoint(dv)]

    def vjp(self, gradients: Sequence[Value], wanted: Any, operands: Any, result: Sequence[Value]) -> list[Value]:
        (to_u, to_s, to_vh), (u, s, vh) = gradients, result
        v, to_v = adjoint(vh), None if to_vh is None else adjoint(to_vh)
        terms = [] if to_s is None else [(u * to_s[..., None, :]) @ vh]
        if is_complex(u) and (to_u is not None or to_v is not None):
            order, given = 1 if u.shape[-2] < v.shape[-2] else -1, filled([to_u, to_v], [u, v])
            to_u, to_v = _through_phases(given[::order], [u, v][::order], _row([u, v][::order][0], 0))[::order]
            terms.append(-1j * u * _divided(np.sum(to_u * u, -2).imag, s)[..., None, :] @ vh)
        if to_u is not None:
            terms.append(_through_singular_vectors(conj(to_u), u, s) @ vh)
        if to_v is not None:
            terms.append(u @ adjoint(_through_singular_vectors(conj(to_v), v, s)))
        return [conj(sum(terms[1:], terms[0]))]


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
        turned = adjoint(da)
        outside_rows, outside_columns = turned - (turned @ a) @ p, turned - (p @ a) @ turned
        return (p @ adjoint(p)) @ outside_rows + (outside_columns @ adjoint(p) - p @ da) @ p

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], p: Value, cutoff: float) -> list[Value]:
        (a,), g = operands, gradient
        if a.shape[-2] < a.shape[-1]:
            return [self.vjp(g.mT, wanted, [a.mT], p.mT, cutoff)[0].mT]
        inner = p @ g.mT
        return [conj((g.mT - a @ inner) @ (p @ adjoint(p)) + adjoint(p) @ (inner - inner @ (p @ a) - adjoint(inner)))]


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
eig, slogdet, det, cofactors, pinv, completion = Eig(), Slogdet(), Det(), Cofactors(), Pinv(), Completion()


def inverse(a: Value) -> Value:
    return solve(a, np.broadcast_to(np.eye(a.shape[-1], dtype=a.dtype), a.shape))


def _unless_infinite(a: np.ndarray, factor: Callable[[np.ndarray], Sequence[np.ndarray]]) -> tuple[np.ndarray, ...]:
    """The factors, but NaN for a matrix that holds an infinity, from which LAPACK's SVD may never return."""
    infinite = np.isinf(a)
    if not infinite.any():
        return tuple(factor(a))
    np.linalg.svdvals(a)  # This always returns, and raises in the releases of NumPy that refuse such a matrix.
    parts = tuple(factor(np.where(infinite, 0, a)))
    for part in parts:
        part[infinite.any((-2, -1))] = np.nan
    return parts


def _nan_unless_zero(derivative: Value, like: Value) -> Value:
    return where(np.any(derivative, (-2, -1), keepdims=True), np.nan, zeros(like))


def _repeats(values: Value) -> Value:
    """Whether each eigenvalue equals another, up to rounding."""
    plain = stop_gradient(values)
    is_near = abs(plain[..., None] - plain[..., None, :]) <= 100 * np.finfo(plain.dtype).eps * abs(plain[..., None])
    return np.sum(is_near, -1) > 1


def _is_huge(slope: Value, unit: Value) -> Value:
    return ~(slope * np.sqrt(np.finfo(slope.dtype).eps) <= unit)


def _nan_where(condition: Value, like: Value) -> Value:
    """A factor, so that higher derivatives are NaN there too."""
    return where(condition, like.dtype.type(np.nan), like.dtype.type(1))


def _diagonal(a: Value) -> Value:
    return np.diagonal(a, 0, -2, -1).copy()


def _plus_adjoint(a: Value) -> Value:
    return a + adjoint(a)


def _mirror(a: Value) -> Value:
    """The Hermitian matrix with this lower triangle."""
    mirrored = where(np.tri(a.shape[-1], dtype=bool), a, adjoint(a))
    return where(np.eye(a.shape[-1], dtype=bool), a.real, mirrored) if is_complex(a) else mirrored


def _fold(a: Value) -> Value:
    """The transpose of `_mirror`."""
    return _lower_half(_plus_adjoint(a))


def _lower_half(a: Value) -> Value:
    """The lower triangle, with its diagonal halved."""
    return np.tril(a) * (1 - np.eye(a.shape[-1], dtype=a.dtype) / 2)


def _divided(a: Value, b: Value) -> Value:
    """`a / b`, where 0 / 0 is 0: a vector that is not used may be one that has no derivative."""
    return a / where((a == 0) & (b == 0), 1, b)


def _turned(left: Value, a: Value, right: Value) -> Value:
    """`left @ a @ right`, with 0 for what is only rounding, which the gap between repeated values would blow up."""
    product = left @ a @ right
    plain, left, a, right = map(stop_gradient, (product, left, a, right))
    noise = abs(left) @ abs(a) @ abs(right) * float(sum(a.shape[-2:]) * np.finfo(a.dtype).eps)
    return product - where(abs(plain) < noise, plain, 0)


def _over_gaps(a: Value, values: Value) -> Value:
    """`a[i, j] / (values[j] - values[i])` off the diagonal, and 0 on it."""
    return _divided(where(np.eye(a.shape[-1], dtype=bool), 0, a), values[..., None, :] - values[..., None])


# A complex vector of a factoring could have any phase. LAPACK chooses the one that makes one entry, its anchor, real.


def _row(vectors: Value, index: int) -> Value:
    rows = np.arange(vectors.shape[-2])[:, None]
    return rows == index % max(len(rows), 1)


def _largest_real(vectors: Value) -> Value:
    plain = stop_gradient(vectors)
    largest = np.argmax(where(plain.imag == 0, abs(plain.real), 0), -2, keepdims=True)
    return np.arange(vectors.shape[-2])[:, None] == largest


def _anchor_weights(vectors: Value, is_anchor: Value) -> Value:
    """Where an anchor all but vanishes, the phase spins so fast that it would swamp the rest. It is held still."""
    counts = is_anchor & (abs(stop_gradient(vectors)) > np.cbrt(np.finfo(vectors.dtype).eps))
    return where(counts, 1 / where(counts, vectors, 1), 0)


def _in_phase(moves: list[Value], bases: list[Value], is_anchor: Value) -> list[Value]:
    """Tangents of the columns of some `bases`, all turned alike so that the first one's anchors stay real."""
    if not is_complex(bases[0]):
        return moves
    spin = 1j * np.sum(_anchor_weights(bases[0], is_anchor) * moves[0], -2, keepdims=True).imag
    return [move - spin * vectors for move, vectors in zip(moves, bases, strict=True)]


def _through_phases(gradients: list[Value], bases: list[Value], is_anchor: Value) -> list[Value]:
    """The transpose of `_in_phase`."""
    if not is_complex(bases[0]):
        return gradients
    to_spin = sum(np.sum(g * vectors, -2, keepdims=True).imag for g, vectors in zip(gradients, bases, strict=True))
    return [gradients[0] - 1j * to_spin * _anchor_weights(bases[0], is_anchor), *gradients[1:]]


def _through_singular_vectors(gradient: Value, vectors: Value, s: Value) -> Value:
    turned, row = adjoint(vectors) @ gradient, s[..., None, :]
    result = vectors @ (_plus_adjoint(_over_gaps(turned, s * s)) * row)
    return result + _divided(gradient - vectors @ turned, row) if vectors.shape[-2] > s.shape[-1] else result
