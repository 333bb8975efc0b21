"""Sample lines for each row of `bibun.scipy`. The tests run each line in every mode, with SciPy as the oracle.

A line is an expression over the arrays of `SHAPES`, whose elements lie in (0.1, 0.9). An indented line continues it.
"""

import re

import numpy as np
from scipy import integrate, interpolate, linalg, ndimage, signal, sparse, special, stats
from scipy.sparse import linalg as sla

from bibun.scipy.stats.families import AT_POINTS, FAMILIES

SHAPES = {"s": (), "p": (), "u": (3,), "v": (6,), "w": (6,), "z": (9,), "c": (3, 1), "A": (3, 6), "B": (6, 2)}
SHAPES |= {"Q": (3, 3), "K": (2, 2), "M": (6, 5), "R": (2, 3, 3), "X": (2, 7), "l": (40,)}

I3, knots = np.eye(3), np.array([0.0, 0.15, 0.4, 0.55, 0.8, 1.0])
rows, columns = np.array([0, 1, 2, 0, 2, 2, 1, 0, 2]), np.array([0, 1, 2, 2, 0, 2, 0, 0, 1])
counts, table = np.array([0, 1, 3, 2, 5, 1]), np.sin(np.arange(30.0)).reshape(6, 5)
wide = np.where(np.arange(18).reshape(3, 6) % 4 == 1, 0, table.ravel()[:18].reshape(3, 6)) * (np.arange(6) != 4)


def fixed(matrix, value):
    matrix = matrix.tolil()
    matrix[0, :] = 0
    matrix[:, [1]] = value
    matrix[[0, 2], [0, -1]] = [1, 2]
    matrix[1, 1] += value
    matrix.setdiag(value**2, 1)
    return matrix.tocsr()


NAMES = {
    "fixed": fixed,
    "spd": lambda a: a @ a.mT + I3,
    "csr": sparse.csr_array(wide),
    "csc": sparse.csc_matrix(wide),
    "coo": sparse.coo_array(wide),
    "dia": sparse.diags([-1.0, 3, -1], [-1, 0, 1], (6, 6)),
    "assembled": lambda z: sparse.coo_array((z, (rows, columns)), (3, 3)).tocsr() + 3 * sparse.eye_array(3),
    "normal": stats.norm(0.3, scale=2),
    "counted": stats.poisson(2.5),
    "joint": stats.multivariate_normal([0.1, 0.2, 0.3], I3 + 0.2),
    "simplex": stats.dirichlet([1.5, 2, 3]),
    "dice": stats.multinomial(4, [0.2, 0.3, 0.5]),
    "spline": interpolate.CubicSpline(knots, table),
    "bspline": interpolate.make_interp_spline(knots, table.T, 2, axis=1),
    "lookup": interpolate.interp1d(knots, table.T, "cubic"),
    "smooth": interpolate.UnivariateSpline(knots, table[:, 0], s=0.1),
    "gridded": interpolate.RegularGridInterpolator((knots, knots[:5] * 1.2), table),
    "tck": interpolate.splrep(knots, table[:, 1]),
    "sos": signal.butter(4, 0.3, output="sos"),
}
NAMES |= {"np": np, "sp": sparse, "sla": sla, "la": linalg, "nd": ndimage, "ip": interpolate, "sg": signal}
NAMES |= {"special": special, "stats": stats, "integrate": integrate}
NAMES |= {"I3": I3, "knots": knots, "rows": rows, "columns": columns, "counts": counts, "table": table}

LINES = r"""
[f(4 * u - 2) for f in (special.j0, special.j1, special.i0, special.i1, special.i0e, special.i1e, special.exprel)]
[f(4 * u) for f in (special.y0, special.y1, special.k0, special.k1, special.k0e, special.k1e, special.exp1,
    special.expi)]
[f(1.5, 4 * u) for f in (special.jv, special.yv, special.iv, special.kv, special.ive, special.kve, special.jve,
    special.yve)]
special.yn(2, u), special.kn(counts, v + 1), special.jvp(1, u, 2), special.yvp(1, u), special.ivp(0.5, u),
    special.kvp(2, u)
special.spherical_jn(counts, 3 * v - 1.5), special.spherical_yn(1, u - 2, derivative=True),
    special.polygamma(counts, v + 1)
special.dawsn(30 * u), special.erfi(u), special.erfcinv(u), special.owens_t(u, c), special.ellipk(u - 0.3),
    special.ellipe(u - 0.3)
special.wofz(20 * u + 1j * c), special.lambertw(u - 0.3).real, special.lambertw(u + 1j * s, -1),
    special.jv(1, u + 1j * s)
special.hankel1(0, 3 * u), special.hankel2(1, u + 0.5j)
special.gammainc(3 * c, 4 * u), special.gammaincc(3 * c, 4 * u), special.gammaincinv(2 * s, u),
    special.gammainccinv(2, u)
special.betainc(3 * s, 2 * p, u), special.betaincc(2, 3, u), special.betaincinv(2, 3 * p, u),
    special.betainccinv(2, 3, u)
special.stdtr(5 * s, 4 * u - 2), special.stdtrit(5 * s, u), special.binom(u + 4, c), special.multigammaln(u + 2, 3),
    special.factorial(u)
special.entr(u), special.rel_entr(u, c), special.kl_div(u, c), special.huber(s, u), special.pseudo_huber(s, u),
    special.boxcox(u, c - 0.5), special.boxcox1p(u, s)
special.logsumexp(A), special.logsumexp(A, 1, keepdims=True), special.logsumexp(A, 0, c),
    *special.logsumexp(v, b=w - 0.6, return_sign=True)
special.logsumexp([s, p]), special.softmax(A), special.softmax(A, 1), special.log_softmax(A, axis=0)
integrate.trapezoid(A, knots), integrate.cumulative_trapezoid(v, w, initial=0), integrate.simpson(v, x=knots + s)

stats.norm(s, p).logpdf(u), stats.gamma(s + 1, scale=p).cdf(x=u), stats.poisson(mu=s).pmf(counts),
    stats.t(3, s).mean(), normal.logpdf(u), normal.ppf(u), counted.logpmf(np.round(5 * u))
stats.multivariate_normal.logpdf(A.T, u, spd(Q)), stats.multivariate_normal.pdf(u, cov=s),
    stats.multivariate_normal.entropy(u, spd(Q)), joint.logpdf(u), joint.pdf(Q)
stats.multivariate_normal(u, spd(Q)).logpdf(Q), stats.multivariate_normal(s, p).pdf(v),
    stats.multivariate_normal.logpdf(Q, u, u, True)
stats.dirichlet.logpdf(Q[:2] / 2, u), stats.dirichlet(u).pdf(c[:, 0] / c.sum()), stats.dirichlet.mean(u),
    stats.dirichlet.entropy(u), simplex.logpdf(u / u.sum())
stats.multinomial.logpmf([1, 0, 3], 4, u / u.sum()), stats.multinomial(4, u / u.sum()).pmf([[1, 1, 2], [1, 1, 1]])

la.solve(Q + I3, u), la.solve(Q + 2 * I3, A, assume_a="pos"), la.solve(Q + I3, u, True, assume_a="sym"),
    la.solve(Q + I3, u, transposed=True), la.inv(Q + I3), la.det(Q), la.norm(A, 1)
la.cholesky(Q + 2 * I3), la.cholesky(spd(Q), lower=True), la.cho_solve(la.cho_factor(spd(Q)), u),
    la.cho_solve(la.cho_factor(Q + 2 * I3, True), A)
la.solve_triangular(Q + I3, u), la.solve_triangular(Q, A, "T", True, True), *la.lu_factor(Q - I3[::-1]),
    [la.lu_solve(la.lu_factor(Q - I3[::-1]), A, k) for k in (0, 1)]
la.eigvalsh(Q), la.eigh(Q, lower=False)[1] ** 2, la.eigh(Q, spd(R[0]), subset_by_index=[0, 1])[1] ** 2, la.svdvals(A),
    [x**2 for x in la.svd(A, False)]
*la.qr(B, mode="economic"), *la.qr(B, mode="r"), la.pinv(B), *la.lstsq(B, v)[:2], np.sum(la.eigvals(Q) ** 3),
    np.sum(abs(la.eig(Q + 1j * I3)[1]) ** 4)
la.solve_banded((1, 1), A + [[0], [2], [0]], v), la.solve_banded((2, 0), A + [[2], [0], [0]], B),
    la.solveh_banded(A + [[0], [0], [4]], v), la.solveh_banded(A[:2] + [[3], [0]], v, lower=True)
la.expm(4 * Q - 2), la.expm(R), la.expm(1j * K)
la.sqrtm(Q + 2 * I3).real, la.solve_sylvester(Q + I3, K + 1, A[:, :2]), la.solve_continuous_lyapunov(Q - 3 * I3, R[0])
la.block_diag(K, u, s, I3), la.toeplitz(u), la.toeplitz(u, v), la.circulant(u), la.hankel(u, v), la.hankel(u)

csr @ v, csc @ B, coo.dot(v), u @ csr, csc * v, dia @ v, csr.T @ u, Q @ csc, (s * csr - csr / p) @ v,
    csr.multiply(v).toarray(), (coo * c).sum(0)
(sp.csr_array((z, (rows, columns))) @ Q), sp.csc_matrix((u, [0, 2, 1], [0, 2, 3]), (3, 2)).toarray(),
    sp.coo_matrix((z, (rows, columns))).T * u, sp.csr_matrix(Q).sum(), sp.csc_array(csr * s) @ v
assembled(z).data, assembled(z).tocsc().indptr + 0.0, assembled(z).diagonal(-1), assembled(z).trace(),
    assembled(z).mean(1), abs(-assembled(z)).power(2).toarray(), assembled(z)[2, 2]
assembled(z)[1:, ::2].toarray(), assembled(z)[[2, 0], :][:, [0, 1]] @ K,
    assembled(z)[np.ix_([1, 2], [2, 1])].toarray(), assembled(z).multiply(assembled(z).T).toarray()
fixed(assembled(z), s).toarray(), fixed(sp.diags(v, format="csr"), p) @ w
(csr.T @ sp.diags_array(u) @ csr).toarray(), (assembled(z) @ csc).toarray(),
    (dia + sp.diags(v) - s * sp.eye(6) + sp.identity(6)) @ w, sp.diags([v[1:], s, w[2:]], [-1, 0, 2], (6, 6)) @ w
sp.spdiags(A, [-1, 0, 2], 6, 6) @ v, sp.dia_array((A, [1, 0, -3]), (5, 6)) @ v, sp.dia_matrix((v, [0]), (6, 6)) @ v,
    sp.kron(assembled(z), K).toarray(), sp.block_diag([assembled(z), K]).toarray(), sp.issparse(assembled(z)),
    (sp.coo_array((u, ([0, 1, 1], [1, 1, 1]))) + s * sp.eye_array(2)).toarray()
sp.bmat([[assembled(z), None], [csr.T, dia]]) @ z, sp.block_array([[csc * s]]) @ v, sp.hstack([assembled(z), csr]) @ z,
    sp.vstack([csr, dia * s]) @ v
sla.spsolve(assembled(z), u), sla.spsolve(dia.tocsr(), B), sla.spsolve((dia + sp.diags(v)).tocsc(), w),
    sla.splu(assembled(z).tocsc()).solve(u, "T"), sla.factorized(dia.tocsc())(v)
*sla.cg(dia + sp.diags(v), w, rtol=1e-14), sla.cg(dia, v, w, rtol=1e-14, M=sp.diags(w))[0]

[ip.CubicSpline(knots + v / 20, w, bc_type=ends)(1.3 * u - 0.1) for ends in ("not-a-knot", "natural", ((1, s), (2,
    p)))]
ip.CubicSpline(knots, A, 1)(K, 1), ip.CubicSpline(knots, np.append(v[:-1], v[0]), bc_type="periodic")(3 * u),
    ip.CubicSpline(knots, v).integrate(s, p), ip.CubicSpline(knots[:3], u).antiderivative()(s)
ip.PchipInterpolator(knots, v)(u), ip.CubicHermiteSpline(knots, v, w).derivative()(u), ip.PPoly(A[:, :5], knots)(u),
    spline(u), spline.integrate(s, p)
ip.make_interp_spline(knots + v / 20, B)(u), ip.BSpline(np.arange(9.0), v, 2).derivative()(2 + 4 * u), bspline(u, 1),
    smooth(u), ip.splev(u, tck)
[ip.interp1d(knots[::-1] + v / 20, A, kind, fill_value="extrapolate")(u + 0.1) for kind in ("linear", "nearest",
    "previous", "quadratic")]
ip.interp1d(knots, v)(u), ip.interp1d(knots, B, axis=0, bounds_error=False, fill_value=(s, p))(3 * u - 1), lookup(u)
ip.RegularGridInterpolator((knots, -knots[:5]), M, bounds_error=False, fill_value=None)(B * [1, -1]), gridded(B),
    gridded((c, u), "nearest"), ip.interpn((knots,), B, u[:, None])

[sg.convolve(v, u, mode) for mode in ("full", "same", "valid")], sg.correlate(u, v, "same"),
    sg.convolve(M, K, "same", "direct"), sg.correlate(K, M, "valid")
sg.fftconvolve(v, u), sg.fftconvolve(A, v[None], "same", axes=1), sg.oaconvolve(M, Q, "valid"), sg.convolve(v + 1j, u)
sg.convolve2d(M, K), sg.convolve2d(M, Q, "same", "symm"), sg.correlate2d(M, K, "same", "wrap"),
    sg.convolve2d(K, Q, "same", fillvalue=0.5)
sg.lfilter(u, [2, s, -p / 2], l), sg.lfilter(v, 1, A, 0), *sg.lfilter([s], [1, -p, 0.1], B, 0, K),
    sg.lfilter_zi(u, [1, s])
sg.filtfilt(u, [1, -s / 2], l), sg.sosfilt(sos, l), sg.savgol_filter(z, 5, 2), sg.savgol_filter(A, 4, 2, 1, 0.5),
    sg.savgol_filter(M, 3, 1, axis=0, mode="wrap")

nd.gaussian_filter(M, 0.8), nd.gaussian_filter(M, (0, 1.1), (0, 1), mode="wrap"),
    nd.gaussian_filter1d(v, s + 0.5, order=2, mode="nearest", radius=3)
nd.correlate(M, K, mode="mirror"), nd.convolve(M, K, mode="constant", cval=0.3, origin=(-1, 0)),
    nd.convolve1d(A, u, 0), nd.correlate1d(v, u, origin=1)
nd.uniform_filter(M, (2, 3)), nd.uniform_filter1d(v, 3), nd.laplace(M), nd.sobel(M, 0)
nd.map_coordinates(M, 6 * X - 1), nd.map_coordinates(table, 6 * X - 1, order=1, mode="nearest")
nd.shift(M, u[1:] - 0.5, order=2, mode="mirror"), nd.affine_transform(M, K, u[:2], (2, 3), order=1, mode="grid-wrap")
"""

SHAPES_OF = {
    **dict.fromkeys(["norm", "halfnorm", "expon", "rayleigh", "gumbel_r", "uniform", "laplace", "logistic"], ""),
    **dict.fromkeys(["cauchy", "halfcauchy"], ""),
    **dict.fromkeys(["lognorm", "t", "weibull_min", "pareto", "gamma", "chi2", "invgamma", "exponnorm"], "s + 2.5, "),
    "skewnorm": "9 * s, ",
    "beta": "s + 1, 3 * p, ",
    "truncnorm": "-s, 2 + p, ",
    "poisson": "3 * s",
    "binom": "4, p",
    "bernoulli": "p",
    "nbinom": "3 * s, p",
    "geom": "p",
}
"""The shape parameters of each distribution."""


def _line_of(name, family):
    points, rest = ("counts", "") if family.is_discrete else ("3 * u - 0.7", "s / 9, p + 1")
    calls = [
        f"stats.{name}.{method}({'u, ' if method in ('ppf', 'isf') else f'{points}, ' * (method in AT_POINTS)}"
        f"{SHAPES_OF[name]}{rest})"
        for method in family.formulas
    ]
    return ", ".join(calls)


class Sample:
    def __init__(self, line):
        self.line = line
        self.names = sorted(set(re.findall(r"(?<![.\"\w])\w+\b(?![=\"])", line)) & SHAPES.keys())
        self.function = eval(f"lambda {', '.join(self.names)}: [{line}]", dict(NAMES))

    def __repr__(self):
        return self.line[:70]

    def __call__(self, *arrays):
        return [x for each in self.function(*arrays) for x in (each if isinstance(each, list) else [each])]

    def arguments(self, seed=0):
        rng = np.random.default_rng(seed)
        return [rng.uniform(0.1, 0.9, SHAPES[name]) for name in self.names]


SAMPLES = [
    *map(Sample, filter(None, LINES.replace("\n    ", " ").splitlines())),
    *(Sample(_line_of(*each)) for each in FAMILIES.items()),
]
