"""A sample line for each supported operation. The tests run each line in every mode, with NumPy as the oracle.

A line is an expression over the arrays of `SHAPES`. Those with `p` or `P` in their names lie in (0.1, 0.9).
"""

import re

import numpy as np
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

SHAPES = {"s": (), "p": (), "u": (3,), "v": (5,), "w": (5,), "vp": (5,), "c": (3, 1), "cp": (3, 1), "E": (0, 3)}
SHAPES |= {"A": (3, 5), "B": (5, 3), "P": (3, 5), "Q": (3, 3), "T": (2, 3, 5), "R": (2, 3, 3), "W": (2, 1, 5, 3)}
INTEGERS = {"i": np.array([2, 0, -1, 0]), "j": np.array([[1], [0], [1]]), "k": np.array(1), "n": np.uint8([3, 9, 4])}


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def changed(x, change):
    x = x * 1
    change(x)
    return x


NAMES = {
    "np": np,
    "la": np.linalg,
    "fft": np.fft,
    "emath": np.emath,
    "special": scipy.special,
    "sliding_window_view": sliding_window_view,
    "assigned": assigned,
    "changed": changed,
    "at": np.s_,
    "mask": np.array([True, False, True]),
    "grid": np.arange(15).reshape(3, 5) % 4 == 1,
    "shift": 3 * np.eye(3, dtype=np.float32),
    "knots": np.array([-0.9, -0.4, 0.05, 0.5, 0.9]),
}

ANYWHERE = """absolute fabs negative positive conjugate square reciprocal cbrt exp exp2 expm1 sin cos tan sinh cosh tanh
    arctan arcsinh deg2rad radians rad2deg degrees sign floor ceil trunc rint isnan isinf isfinite signbit logical_not
    modf frexp"""
IN_UNIT_INTERVAL = "sqrt log log2 log10 log1p arcsin arccos arctanh"
BINARY = """add subtract multiply divide floor_divide remainder fmod divmod maximum minimum fmax fmin hypot arctan2
    logaddexp logaddexp2 copysign heaviside nextafter equal not_equal less less_equal greater greater_equal
    logical_and logical_or logical_xor"""
ON_INTEGERS = "bitwise_and bitwise_or bitwise_xor left_shift right_shift gcd lcm floor_divide remainder power divide"
SPECIAL = "erf erfc erfcx erfinv expit logit log_expit gamma gammaln psi ndtr ndtri log_ndtr"
REDUCTIONS = "sum prod mean var std max min amax amin ptp median average any all count_nonzero"
NAN_REDUCTIONS = "nansum nanprod nanmean nanvar nanstd nanmax nanmin nanmedian nanargmax nanargmin"

LINES = r"""
np.arccosh(1 + P), np.spacing(n), np.invert(n), np.bitwise_count(n), np.ldexp(A, j), np.exp(E), np.add(E, u)
np.power(P, c), np.power(2.5, A), np.power(A, 3), np.float_power(P, c), A ** 2, P ** 0.5, A ** -1, vp ** s
A + c, 1 - A, A * 0.5, 2 / A, A // 0.3, A % c, divmod(A, 0.3), -A, +A, abs(A), A > c, (A > 0) & (c < 0), ~(A == 0)
A * n[:, None], np.float64(2) * A, [1, 2, 3] * u, np.add(u, [s, p, 1.5]), n * 2, n / 2, n < 300, n - u
np.add(A, c, dtype=np.float64), np.multiply(n, n, dtype=np.int64), np.sqrt(n), np.exp(k)
np.divide(A, c, out=np.zeros_like(A), where=c > 0), np.sqrt(A, out=A * 2, where=A > 0), np.sum(A, 0, out=v * 1)
np.add.reduce(A), np.multiply.reduce(T, (0, 2)), np.subtract.reduce(A, 1), np.maximum.reduce(A, None, keepdims=True)
np.logaddexp.reduce(A, 1), np.hypot.reduce(c, 1), np.fmax.reduce(A, 1), np.logical_or.reduce(A > 0), np.gcd.reduce(n)
np.add.accumulate(A, 1), np.maximum.accumulate(v), np.divide.accumulate(A), np.logaddexp.accumulate(A, 1)
np.subtract.outer(u, A), np.multiply.outer(s, v), np.multiply.reduce(E), np.logical_and.reduce(E)
changed(u, lambda x: np.add.at(x, i, v[:4])), changed(A, lambda x: np.subtract.at(x, (j, i), s))
special.xlogy(c, P), special.xlog1py(c, P), special.xlogy(2, vp), special.betaln(cp, P), special.erfcx(80 * vp)
special.voigt_profile(4 * A, cp, vp), special.voigt_profile(v, 0.01, p), special.voigt_profile(v, p, 0)
special.gammaln(v), special.psi(v - 2), special.erf(i), special.expit(i)
np.where(A > 0, A, c), np.where(grid, 0, A), np.where(u, s, 2.0), np.select([A > 0.5, c > 0], [A, c], s)
np.clip(A, -0.5, 0.5), np.clip(A, c, None), np.clip(A, -p, cp)
A.clip(max=0.3), np.clip(n, -1, 5), np.clip(u, None, None)
np.choose(j, [A, v]), np.nan_to_num(np.where(grid, np.nan, A), nan=2), np.sinc(A), np.sinc(A / 9), np.fix(3 * A)
np.round(A, 1), np.around(100 * A, -1), A.round(), np.real(A)
A.real, np.imag(A), A.conj(), np.isposinf(A), np.isneginf(A)
np.isclose(A, c, atol=0.3), np.allclose(A, A + 1e-9), np.array_equal(v, w), np.array_equal(v, u)
np.astype(A, np.float64), (3 * A).astype(int), A.astype(A.dtype, copy=False), n.astype(float), np.copy(A), A.copy()
np.sum(E), np.prod(E, 0), np.sum(n), np.sum(A > 0, 1)
np.mean(n), np.sum(A, dtype=np.float64), np.sum(A, ()), np.prod(n)
np.sum(A, 1, where=grid, initial=2), np.max(A, 0, where=grid, initial=-2)
np.mean(A, where=grid), np.max(E, 0, initial=1)
np.var(T, (0, 2), ddof=1), np.std(A, 0, correction=1), np.var(n), np.prod(A, 0, where=grid), np.prod(c, 1), np.any(E, 0)
A.sum(1), A.prod(), A.mean(0), A.var(), A.std(1)
A.max(1), A.min(), (A > 0).any(0), (A > 0).all(), A.argmax(), A.argmin(0)
np.average(A, 1, vp), np.average(A, weights=P, returned=True), np.average(T, (2, 1), P.T, keepdims=True)
np.argmax(T, 1), np.argmin(A, keepdims=True), np.argmax(A, -1, keepdims=True), np.argmax(A > 0, 1), np.argmax(s)
np.cumsum(A), np.cumsum(T, -2), np.cumprod(A, 1), np.cumprod(v), np.cumsum(E, 0), np.cumsum(n), A.cumsum(0), s.cumprod()
np.nancumsum(np.where(grid, np.nan, A), 1), np.cov(A), np.cov(v, w), np.cov(B, rowvar=False, bias=True), np.corrcoef(A)
np.sort(A), np.sort(T, 1), np.sort(A, None)
np.argsort(A, 0), np.argsort(i, stable=True), changed(A, lambda x: x.sort(0))
np.median(v[:4]), np.quantile(A, 0.3, 1), np.percentile(T, [10, 100], (0, 2), keepdims=True), np.quantile(v, p)
np.searchsorted(knots, A), np.searchsorted(np.sort(v), v, "right"), np.searchsorted(v, s, sorter=np.argsort(v))
A[1], A[-1, 2], A[1:], A[::-1, 1::2], A[:, 4:0:-3], T[..., 1]
T[None, 0, ..., None], A[5:], A[...], s[None], s[()], E[:, 1]
A[i], A[:, i], A[j, i], A[[0, 0]], T[:, j, i], T[j, :, i], T[0, :, i], T[1, i], T[..., None, i], T[j, None, i], A[[]]
A[k], A[k, 1:], A[n % 3], T[::-1, i, 1:], T[:, 1, i], T[j, ..., i], A[np.int64(1)], v[np.argmax(w)], A[np.argmin(u)]
A[mask], A[grid], T[:, grid], T[1, mask]
A[mask, [0, 4]], A[[True, False, True], 1:], u[True], u[None, mask], v[range(2)]
assigned(A, 1, v), assigned(A, at[::2, 1:], s)
assigned(A, at[..., None, 0], c), assigned(v, at[:], w[None]), assigned(s, (), p)
assigned(A, at[1:, ::-1], A[:2]), assigned(u, i, v[:4])
assigned(T, at[j[:2, 0], :, i[:2]], u), assigned(A, at[:, i], c)
assigned(A, grid, v[:4]), assigned(A, mask, v)
assigned(A, k, v), assigned(T, at[::-1, i[:2], 1], s), assigned(u, at[:2], [s, 1])
assigned(A, A > 0, s), assigned(A, u > 0, v), assigned(T, at[0, :, v > 0], 0), assigned(T, at[..., A > 0], s)
np.take(A, i), np.take(T, j, 1), A.take(7 * i, 1, mode="wrap"), np.take(v, 3 * i, mode="clip"), np.take(A, 1, 0)
np.take_along_axis(A, j, 1), np.take_along_axis(A, i, None), changed(A, lambda x: np.put_along_axis(x, j, c, 1))
np.compress(mask, A, 0), np.delete(A, [0, 2], 1), np.insert(A, 1, u, 1), np.insert(v, [0, 5], s), np.resize(u, (2, 4))
np.diagonal(A, 1), T.diagonal(-1, 2, 1), np.diagonal(A, 9)
la.diagonal(R), np.diag(Q), np.diag(u, -1), np.diagflat(c, 2)
np.tril(A), np.triu(T, 1), np.tril(u, -1), changed(A, lambda x: np.fill_diagonal(x, u)), changed(A, lambda x: x.fill(2))
np.reshape(A, (5, -1)), A.reshape(15), A.T.reshape(-1), A.reshape(5, 3, order="F"), np.ravel(T), A.flatten(), E.ravel()
np.expand_dims(A, (0, -1)), np.squeeze(W), c.squeeze(1), np.atleast_1d(s), np.atleast_2d(v, A), np.atleast_3d(A)
np.transpose(T), T.transpose(1, -1, 0), A.T, T.mT, np.swapaxes(T, 0, -1), np.matrix_transpose(T), la.matrix_transpose(A)
np.moveaxis(W, (0, 1), (-1, 0)), np.rollaxis(T, 2), np.broadcast_to(c, (2, 3, 4)), np.broadcast_arrays(c, v)
np.flip(T), np.flip(T, (0, -1)), np.flipud(A), np.fliplr(A), np.rot90(A), np.rot90(T, 2, (1, 2)), np.rot90(A, -1)
sliding_window_view(v, 3), sliding_window_view(T, (2, 2), (1, 2))[:, :, ::2], sliding_window_view(A, (1, 5))
np.shape(A), np.ndim(A), np.size(A), np.size(A, 1), len(A), A.nbytes, list(A), np.iscomplexobj(A), np.isrealobj(A)
np.result_type(A, 1.0).itemsize, np.can_cast(A, np.float32), np.common_type(A)(1), np.iscomplex(u), np.isreal(u)
np.diag_indices_from(Q), np.tril_indices_from(A), np.triu_indices_from(A, 1)
np.concatenate([A, c], -1), np.concatenate([A, s], None), np.concatenate([E, B]), np.concatenate([u]), np.concatenate(A)
np.stack([v, w], 1), np.stack([s, 2 * p]), np.stack([u, n], dtype=float)
np.hstack([s, v]), np.hstack([A, c]), np.vstack([v, A])
np.dstack([A, P]), np.column_stack([u, A]), np.append(A, s)
np.append(A, c, 1), np.block([[Q, c], [u, s]]), np.unstack(T, axis=1)
np.split(A, 3), np.split(v, [1, 4, 9]), np.array_split(A, 2, 1), np.hsplit(A, [2]), np.vsplit(T, 2), np.dsplit(T, [1])
np.tile(A, 2), np.tile(u, (2, 1, 2)), np.tile(u, 1)
np.repeat(A, 2), A.repeat([1, 0, 3], 0), np.repeat(s, 3), np.repeat(u, 1)
np.roll(A, 4), np.roll(T, (1, -7), (0, 2)), np.roll(v, 0), np.roll(v, k), np.roll(E, 1, 0)
np.meshgrid(u, v), np.meshgrid(u, knots, s, indexing="ij", sparse=True)
np.pad(A, 1), np.pad(A, ((0, 1), (2, 0)), constant_values=0.5)
np.pad(A, (1, 2), constant_values=((1, 2), (3, 4))), np.pad(u, 0)
np.pad(A, (4, 2), "reflect"), np.pad(A, 4, "symmetric")
np.pad(v, (7, 0), "wrap"), np.pad(A, 2, "edge"), np.pad(u, 0, "edge")
np.pad(A, (1, 2), "mean"), np.pad(v, 2, "maximum", stat_length=2), np.pad(A, (2, 3), "linear_ramp", end_values=(1, 2))
np.zeros_like(A), np.ones_like(A, int), np.full_like(A, 2.5, shape=4), np.full_like(A, v), np.empty_like(A).shape
np.zeros(3, like=A), np.ones((2, 1), A.dtype, like=A)
np.full(3, s, like=s), np.empty(2, like=A).shape, np.eye(2, 3, like=A)
np.identity(2, like=A), np.arange(4, like=A)
np.tri(3, like=A), np.array([[s, 1], [p, s]], like=s), np.asarray(A, like=A)
np.asanyarray(knots, like=u)[k], np.ascontiguousarray(u, like=u), changed(A, lambda x: np.copyto(x, v, where=grid))
assigned(np.zeros_like(A), at[1, 1:4], u), changed(A, lambda x: np.clip(x, -0.5, 0.5, x))
np.linspace(s, p, 7), np.linspace(0, u, 4, endpoint=False, retstep=True, axis=1)
np.linspace(s, 1, 1), np.logspace(s, p, 3)
np.vander(v, 3), np.vander(u, increasing=True)
A @ B, np.matmul(T, B), T @ W, u @ T, T @ v, v @ w, la.matmul(Q, R), E @ A, E.T @ E, n @ A, grid @ B
np.dot(A, B), np.dot(T, W), v.dot(w), np.dot(s, A), np.dot(T, v), np.inner(T, A), np.inner(s, v), np.vdot(A, B)
np.vecdot(T, v), np.vecdot(A, u, axis=0), la.vecdot(A, P), np.matvec(T, v), np.vecmat(u, T), la.multi_dot([u, A, B, Q])
np.tensordot(T, A), np.tensordot(T, B, ([1, 2], [1, 0])), np.tensordot(u, v, 0), la.tensordot(A, B, axes=1)
np.outer(A, u), la.outer(u, v), np.kron(c, T), np.kron(u, s), np.trace(T, 1, 1, 2), Q.trace(), la.trace(R)
np.cross(B, u), np.cross(A, P, axis=0), la.cross(R, Q)
np.einsum("ij,jk", A, B), np.einsum("bij,jk,kl,l->bi", T, B, Q, u)
np.einsum("...ij,...jk->...ik", T, W), np.einsum("ij->ji", A)
np.einsum("ii", Q), np.einsum("bii->bi", R)
np.einsum("ij,ik->i", A, Q), np.einsum("i,j", u, v), np.einsum("ij,ij->j", A, c)
np.einsum(A, [0, 1], v, [1], [0]), np.einsum(",i->", s, v)
np.einsum("i,i,i", v, w, vp, optimize=True), np.einsum("ji,i", E, u)
la.norm(T), la.norm(A, axis=1), la.norm(v, 1)
la.norm(v, 3), la.norm(v, 0), la.norm(A, np.inf, 0, True), la.norm(v, -np.inf)
la.norm(A, "fro"), la.norm(A, "nuc"), la.norm(A, 2)
la.norm(T, 1, (2, 1), True), la.norm(A, -np.inf), la.norm(s), la.norm(E)
la.vector_norm(T, axis=(0, 2), ord=1), la.matrix_norm(T), la.cond(Q + shift), la.cond(Q + shift, 1).real
la.solve(Q + shift, u), la.solve(R + shift, A), la.solve(Q + shift, T), la.solve(R + shift, u), la.inv(R + shift)
la.det(Q), la.det(R), la.slogdet(R - shift)
la.matrix_power(R, 3), la.matrix_power(Q + shift, -2), la.matrix_power(Q, 0)
la.cholesky(Q + shift), la.cholesky(R + shift, upper=True), la.eigh(R), la.eigh(Q, "U"), la.eigvalsh(Q)
la.qr(B), la.qr(T), la.qr(Q, "r"), la.qr(B, "complete").R, la.svdvals(T), la.svd(A, compute_uv=False)
la.svd(B, full_matrices=False), la.svd(T, False), la.svd(Q), la.svd(B).U[:, :3], la.svd(A).Vh[:3]
la.pinv(B), la.pinv(T), la.pinv(np.outer(u, v), 1e-5), la.lstsq(B, v), la.lstsq(A, Q, rcond=None)
np.diff(A), np.diff(A, 2, 0), np.diff(v, prepend=s, append=u)
np.diff(A > 0), np.gradient(A), np.gradient(v, p, edge_order=2)
np.gradient(A, np.cumsum(vp), axis=1), np.gradient(v, knots, edge_order=2)
np.gradient(n), np.gradient(u[:2], knots[:2])
np.trapezoid(A), np.trapezoid(B, v, axis=0), np.trapezoid(A, P), np.trapezoid(v, dx=p), np.trapezoid(u[:1])
np.interp(A, knots, v), np.interp(2 * u, knots + w / 9, v, s, 2)
np.interp(3 * v, knots, w, period=2), np.interp(u, [0], [1])
np.convolve(v, u), np.convolve(u[:2], v, "same"), np.convolve(v, w[:4], "same"), np.convolve(v, u, "valid")
np.correlate(v, u), np.correlate(u[:2], v, "same"), np.correlate(v, w[:4], "same"), np.correlate(u, v, "full")
np.asfortranarray(A, like=A), np.copy(T, "F"), np.full((2, 3), s, order="F", like=s), A.T.astype(A.dtype, order="C")
np.polyint(v), np.polyint(u, 2, [s, p]), np.polyint(u, 2, 1.5), np.nancumprod(np.where(grid, np.nan, A), 1)
np.unwrap(9 * v), np.unwrap(9 * A, axis=0), np.unwrap(9 * T, 5), np.unwrap(3 * v, period=1 + p)
np.cumulative_sum(v), np.cumulative_sum(A, axis=1, include_initial=True), np.cumulative_prod(v, include_initial=True)
np.unwrap(5 * i, period=4), np.resize(E, (2, 2)), np.zeros_like(v, device="cpu"), np.linspace(s, p, 3, device="cpu")
np.polyfit(v, w, 2), np.polyfit(knots, B, 1, w=vp), np.polyder(v, 2), la.matrix_rank(T), la.matrix_rank(np.outer(u, v))
np.digitize(A, knots), np.digitize(v, knots[::-1], True), np.bincount([2, 0, 2], u, 4)
np.apply_along_axis(np.diag, 1, T), np.apply_along_axis(np.dot, 0, A, u), changed(A, lambda x: np.putmask(x, grid, u))
np.sum(A, 0, None, None, True), np.std(A, 0, None, None, 1), A.max(0, None, True), np.median(A, overwrite_input=False)
np.zeros_like(A, subok=False), np.array(A, copy=True, like=A), A.astype(float, order="C"), la.pinv(B, hermitian=False)
np.polyval(u, A), np.polyval([2, 0, 1], s), np.polyval(v, knots), np.polyval(A, v)
np.ediff1d(A), np.ediff1d(v, u, 0), np.geomspace(p, vp, 4), np.geomspace(-2, -p, 3, False), special.beta(cp, P)
A.flat[::4], A.T.flat[i], A.flat[3], list(c.flat), changed(Q, lambda x: x.T.flat.__setitem__(at[1:4], u))
np.angle(A + 0.3j), np.angle(v, True), np.sort_complex(v), np.abs(np.exp(1j * A) + c) ** 2, (A + 1j * c).imag
fft.fft(A), fft.ifft(A, 4, 0, "ortho"), fft.rfft(A, 6), fft.irfft(A), fft.irfft(A, 5, 0, "forward"), fft.hfft(v)
fft.ihfft(v), fft.fft2(T), fft.ifft2(A, (4, 2)), fft.rfft2(A), fft.irfft2(A), fft.fftshift(A), fft.ifftshift(A, 1)
fft.fftn(T, axes=(0, 2)), fft.ifftn(A), fft.rfftn(T, (2, 4), (2, 0)), fft.irfftn(T, norm="ortho"), fft.fft(s[None])
np.partition(A, 2), np.argpartition(A, (0, 2), 0), np.partition(T, -3, None), np.lexsort((v, np.round(w)))
np.lexsort(A)
np.nanquantile(np.where(grid, np.nan, A), cp[:, 0], 1), np.nanpercentile(np.where(grid, np.nan, A), 30)
np.nanmedian(T, 1)
np.isin(A, A[0]), np.isin(T[0], T, invert=True), np.isin(i, [0, 5]), np.unravel_index(n, (2, 5)), np.ix_(i, [1, 0])
np.unravel_index(np.argmax(A), A.shape, "F"), np.ravel_multi_index((j, n), (2, 10)), A[np.ix_(j[:, 0], i)]
np.histogram(A, 4, (-1, 1), weights=P), np.histogram(v, knots), np.histogram(A, 3, density=True)
np.histogram_bin_edges(n)
np.histogram2d(v, w, 2, weights=vp), np.histogramdd(B, (1, 2, knots), [(-1, 1)] * 3, density=True), np.histogram(s, 3)
np.polyadd(u, v), np.polysub(v, s), np.polymul(u, v), np.polydiv(v, np.append(1.0, u)), np.polydiv(u, v), np.poly(u)
np.roots(v + 1j * w), np.poly(Q + 1j * shift), emath.sqrt(A - 1), emath.log(v - 1), emath.arcsin(u + 2)
emath.power(s - 1, p)
emath.log2(-vp), emath.log10(-p), emath.logn(2, -vp), emath.arccos(u - 2), emath.arctanh(u + 2)
la.eigvals(Q + 1j * shift), la.eig(R + 1j * Q)
np.piecewise(u, [mask], [np.sin, 2]), np.piecewise(A, [grid, ~grid], [lambda x: x - x.mean(), np.exp])
"""

# Their shapes depend on the data, so they run only where the data is known.
EAGER_LINES = r"""
A[A > 0], np.nonzero(np.round(A)), np.flatnonzero(np.round(A)), np.argwhere(np.round(A)), np.where(np.round(v))
assigned(A, A > 0, 2 * A[A > 0]), np.repeat(u, n), np.round(v).nonzero(), A.compress(u > 0, 0)
np.unique(A), np.unique(np.round(A), True, True, True, 1), np.unique_all(v), np.unique_counts(i)
np.unique_inverse(u), np.sort(np.unique_values(v)), np.histogram(A, "sturges")[0], np.roots(v), np.poly(Q)
emath.sqrt(P)
la.eig(R), la.eigvals(Q + Q.T), np.real_if_close(A + 0j), np.real_if_close(A + 1j)
"""

SAMPLES = [
    *(f"np.{name}(A), np.{name}(s)" for name in ANYWHERE.split()),
    *(f"np.{name}(P), np.{name}(p)" for name in IN_UNIT_INTERVAL.split()),
    *(f"np.{name}(v, c), np.{name}(0.3, u), np.{name}(s, -0.35)" for name in BINARY.split()),
    *(f"np.{name}(n, j + 1), np.{name}(n, 2)" for name in ON_INTEGERS.split()),
    *(f"special.{name}(P), special.{name}(p)" for name in SPECIAL.split()),
    *(
        f"np.{name}(T), np.{name}(A, -1), np.{name}(T, (2, 0), keepdims=True), np.{name}(s)"
        for name in REDUCTIONS.split()
    ),
    *(f"np.{name}(np.where(grid, np.nan, A), 1), np.{name}(v)" for name in NAN_REDUCTIONS.split()),
    *LINES.strip().splitlines(),
]
if not hasattr(np, "matvec"):
    SAMPLES = [line.replace("np.matvec(T, v), np.vecmat(u, T), ", "") for line in SAMPLES]
EAGER_SAMPLES = EAGER_LINES.strip().splitlines()


class Sample:
    """A line as a function of the arrays that it names. It returns a flat list of results."""

    def __init__(self, line):
        self.line, self.code = line, compile(line, "<sample>", "eval")
        words = set(re.findall(r"(?<![.\w\"])\w+", re.sub(r'"[^"]*"', "", line)))
        self.floats = [name for name in SHAPES if name in words]
        self.integers = [name for name in INTEGERS if name in words]

    def arguments(self, dtype=np.float64, seed=0):
        """The float or complex arrays, then the integer ones."""
        arrays = []
        for name in self.floats:
            rng = np.random.default_rng([seed, *name.encode()])
            signs = 1 if "p" in name.lower() else rng.choice([-1, 1], SHAPES[name])
            arrays.append(np.array(rng.uniform(0.1, 0.9, SHAPES[name]) * signs, dtype))
            if arrays[-1].dtype.kind == "c":
                arrays[-1].imag = rng.uniform(-0.9, 0.9, SHAPES[name])
        return arrays + [INTEGERS[name].copy() for name in self.integers]

    def __call__(self, *arrays):
        return leaves(eval(self.code, NAMES | dict(zip(self.floats + self.integers, arrays, strict=True))))

    def __repr__(self):
        return self.line[:48]


def leaves(result):
    return [leaf for item in result for leaf in leaves(item)] if isinstance(result, tuple | list) else [result]
