"""Tails, the ends of supports, singular points, options and errors, which random samples never reach."""

import numpy as np
import pytest
from scipy import interpolate, linalg, ndimage, signal, special, stats

import bibun as bb
from bibun.scipy.stats.families import AT_POINTS, FAMILIES

POINTS = np.array([-np.inf, -30, -1, 0, 1e-9, 0.3, 1, 2, 2.5, 9, 30, np.inf, np.nan])
BOTH_WAYS = pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])


def through_bibun(function, *arrays):
    return bb.jvp(function, arrays, tuple(map(np.zeros_like, arrays)))[0]


@pytest.mark.parametrize("name", FAMILIES)
def test_distributions_in_their_tails_and_with_bad_parameters(name):
    family, distribution = FAMILIES[name], getattr(stats, name)
    for method in family.formulas:
        grids = np.meshgrid(*[POINTS] * (method in AT_POINTS), *[[-1, 0.25, 1, 3.0]] * len(family.shapes), [0.0])
        with np.errstate(all="ignore"):
            expected = getattr(distribution, method)(*grids)
            is_valid = family.is_valid(*grids[-1 - len(family.shapes) : -1])
        found = through_bibun(getattr(distribution, method), *grids)
        assert np.isnan(found[~np.broadcast_to(is_valid, found.shape)]).all()
        # SciPy has NaN for some densities at infinity, and 0 for some logarithms of what is nearly 1.
        compared = is_valid & ~(np.isnan(expected) & np.isinf(grids[0]))
        np.testing.assert_allclose(found[compared], expected[compared], 1e-6, 2e-15 * ("log" in method), err_msg=method)


@BOTH_WAYS
def test_derivatives_at_singular_points_and_far_out(wrap):
    def derivatives(zero):
        grad = bb.grad
        return [
            *(
                grad(special.j1)(zero),
                grad(grad(special.j0))(zero),
                grad(special.i1e)(zero),
                grad(special.ellipk)(zero),
            ),
            grad(lambda x: special.spherical_jn(1, x))(zero),
            grad(special.dawsn)(zero + 1e6) * 1e12,
            grad(lambda x: special.lambertw(x).real)(zero),
            through_bibun(lambda x: special.logsumexp([x, x - 40]), zero) / np.exp(-40),
            *grad(lambda x: special.logsumexp([special.logsumexp(x[:2]), x[2]]))(
                zero + np.array([-np.inf, -np.inf, 1e5])
            ),
            grad(lambda b: special.logsumexp([1.0, 2.0], b=[1, b]))(zero),
            grad(lambda s: stats.lognorm.pdf(-1, s) + stats.gamma.cdf(0, s) + stats.expon.sf(-3, scale=s))(zero + 1),
            grad(lambda mu: stats.poisson.pmf(1, mu) + stats.binom.pmf(0, 3, mu))(zero),
            grad(lambda x: stats.gumbel_r.pdf(x) + stats.gumbel_r.cdf(x) + stats.gumbel_r.logsf(x))(zero - 1000),
            grad(stats.norm.logcdf)(zero - 40),
            through_bibun(lambda x: stats.t.logpdf(x, 1e15), zero) - stats.norm.logpdf(0),
            through_bibun(lambda x: stats.exponnorm.logpdf(x, 1e-9), zero) - stats.norm.logpdf(0),
        ]

    expected = [0.5, -0.5, 0.5, np.pi / 8, 1 / 3, -0.5, 1, 1, 0, 0, 1, np.e, 0, -2, 0, 40.024968847, 0, 0]
    assert wrap(derivatives)(np.zeros(())) == pytest.approx(expected, rel=1e-9, abs=1e-12)


def test_derivatives_in_shapes_over_their_whole_range():
    def check(function, a):
        logarithm, step = lambda a: np.log(function(a)), 1e-3 * np.minimum(a, np.sqrt(a))
        near, far = (logarithm(a + k * step) - logarithm(a - k * step) for k in (1, 2))
        np.testing.assert_allclose(bb.jvp(logarithm, (a,), (step,))[1], (8 * near - far) / 12, 1e-6, 1e-14)

    a, p = np.meshgrid([0.03, 0.5, 1, 7, 300, 2e4], [1e-8, 0.01, 0.4, 0.9])
    check(lambda shape: special.gammainc(shape, special.gammaincinv(a, p)), a)
    check(lambda shape: special.gammaincc(shape, special.gammainccinv(a, p)), a)
    check(lambda df: special.stdtr(df, special.stdtrit(a + 0.5, p)), a + 0.5)
    for b in (0.2, 3, 500):
        check(lambda shape, b=b: special.betainc(shape, b, special.betaincinv(a, b, p)), a)


@pytest.mark.parametrize("mode", ["constant", "nearest", "reflect", "mirror", "wrap", "grid-wrap", "grid-constant"])
def test_every_boundary_mode_and_order(mode):
    rng = np.random.default_rng(0)
    for shape in [(1, 2), (5, 9), (99,)]:
        image = rng.normal(size=shape)
        points = np.hstack([rng.uniform(-20, 120, (len(shape), 40)), rng.integers(-12, 20, (len(shape), 40)) / 2])

        def results(image, points):
            mapped = [ndimage.map_coordinates(image, points, order=order, mode=mode, cval=0.7) for order in range(6)]
            return np.concatenate([*mapped, ndimage.gaussian_filter(image, 2.2, 1, mode=mode, cval=0.3).ravel()])

        np.testing.assert_allclose(through_bibun(results, image, points), results(image, points), 1e-9, 1e-11)


def test_convolutions_of_every_small_size():
    rng = np.random.default_rng(0)
    for n, k in np.ndindex(4, 4):
        a, b = rng.normal(size=(n + 1, 3)), rng.normal(size=(k + 1, 3))

        def results(a, b):
            functions = signal.convolve, signal.correlate, signal.fftconvolve, signal.convolve2d, signal.correlate2d
            return [f(a, b, mode) for f in functions for mode in ("full", "same", "valid")]

        for ours, theirs in zip(through_bibun(results, a, b), results(a, b), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-12, 1e-12, strict=True)


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("ends", ["not-a-knot", "clamped", "periodic"])
def test_splines_through_few_points(count, ends):
    x, y = np.arange(count) ** 1.5, np.cos(2 * np.pi * np.arange(count) / (count - 1))

    def results(y):
        spline, points = interpolate.CubicSpline(x, y, bc_type=ends), np.append(x, [-1, 0.4, 9.5, np.nan])
        return np.concatenate([spline(points), spline(points, 3), spline(points, 0, False), [spline.integrate(-3, 7)]])

    np.testing.assert_allclose(through_bibun(results, y), results(y), 1e-11, 1e-11)


def test_the_compiled_exponential_at_any_scale():
    rng, compiled = np.random.default_rng(0), bb.compile(linalg.expm)
    matrices = [scale * rng.normal(size=(2, 2)) for scale in (0, 1e-9, 1, 30)] + [
        [[1, 1e8], [0, -1]],
        [[-60, 0], [0, 1]],
    ]
    np.testing.assert_allclose(compiled(np.array(matrices)), linalg.expm(np.array(matrices)), 1e-12)
    assert np.isnan(compiled(np.full((6, 2, 2), np.nan))).all()


def test_a_singular_normal_distribution():
    def density(root):
        return stats.multivariate_normal.logpdf([root[:, 0] / 2, [1, -5, 0]], cov=root @ root.T, allow_singular=True)

    root = np.array([[1.0, 0.2], [0.3, 2], [1, 1]])
    np.testing.assert_allclose(through_bibun(density, root), density(root))
    difference = (density(root + 1e-6)[0] - density(root - 1e-6)[0]) / 2e-6
    assert bb.grad(lambda root: density(root)[0])(root).sum() == pytest.approx(difference)


ERRORS = {
    r"scipy\.linalg\.hessenberg": lambda v: linalg.hessenberg(np.outer(v, v)),
    r"scipy\.ndimage\.median_filter": lambda v: ndimage.median_filter(v, 3),
    r"scipy\.special\.struve": lambda v: special.struve(0, v),
    r"scipy\.special\.jv has no derivative in its first": lambda v: special.jv(v, 1.0),
    r"scipy\.stats\.rice\.pdf": lambda v: stats.rice.pdf(v, 1),
    r"scipy\.stats\.skewnorm\.ppf": lambda v: stats.skewnorm(v).ppf(0.3),
    r"scipy\.linalg\.qr with this value of pivoting": lambda v: linalg.qr(np.diag(v), pivoting=True)[0],
    "has the parameters a, loc, scale": lambda v: stats.gamma.pdf(v),
    "infs or NaNs": lambda v: linalg.solve(np.eye(3), v * np.inf),
    "singular matrix": lambda v: linalg.solve_banded((1, 1), np.zeros((3, 3)), v),
    "strictly increasing": lambda v: interpolate.CubicSpline(-v, v)(0.0),
    "outside the interpolation range": lambda v: interpolate.interp1d(v, v)(9.0),
    "complex root": lambda v: linalg.sqrtm(np.diag(-v)),
}


@BOTH_WAYS
@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_their_cause(message, wrap):
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(bb.grad(lambda v: ERRORS[message](v).sum()))(np.array([1.0, 2, 4]))


@BOTH_WAYS
def test_what_needs_no_derivative_is_simply_called(wrap):
    def constant(x):
        spline = interpolate.CubicSpline(np.arange(3), x - 2.5)
        return (
            stats.rice.pdf(x, 1)
            + special.struve(0, x)
            + linalg.qr(np.diag(x), pivoting=True)[2]
            + stats.norm(x).median()
            + linalg.lu_factor(np.add.outer(x[:2], x))[0][0]
        ) * spline.roots(extrapolate=False)[0]

    x = np.array([1.0, 2, 4])
    assert wrap(lambda x: bb.grad(lambda w: w @ constant(x))(x))(x) == pytest.approx(constant(x))


def test_objects_from_outside_are_read_anew():
    x, held = np.linspace(0, 1, 4), {}
    slope = bb.compile(bb.grad(lambda t: held["prior"].logpdf(t) + held["curve"](t)))
    for scale in (1.0, 2.0, 4.0):
        held.update(prior=stats.norm(0, scale), curve=interpolate.CubicSpline(x, scale * x))
        assert slope(0.5) == pytest.approx(scale - 0.5 / scale**2)


@BOTH_WAYS
def test_eigenvectors_have_scipys_signs(wrap):
    def vectors(a, b):
        options = {}, {"lower": False}, {"subset_by_index": [1, 3]}, {"b": b}, {"b": b, "lower": False}
        options += ({"b": b, "subset_by_index": [0, 3]},)
        return np.hstack([linalg.eigh(a, **each)[1] for each in options])

    a, root = np.random.default_rng(0).normal(size=(2, 7, 7))
    b = root @ root.T + np.eye(7)
    np.testing.assert_allclose(wrap(lambda a: through_bibun(vectors, a, b))(a), vectors(a, b), atol=1e-10)


def test_complex_operands_are_read_as_scipy_reads_them():
    def results(z):
        return [
            linalg.solve(z, np.ones(3), assume_a="her"),
            linalg.eigvalsh(z, np.eye(3) + 1),
            linalg.solveh_banded(z[:2] + np.array([[0], [9]]), np.ones(3)),
            signal.correlate2d(z[:1], z, "valid")[:, 0],
        ]

    z = np.random.default_rng(0).normal(size=(3, 3, 2)) @ [1, 1j]
    np.testing.assert_allclose(through_bibun(results, z), results(z))


def test_a_convolution_that_scipy_sums_keeps_a_nan_local_and_its_tails_accurate():
    x, kernel = np.r_[np.nan, np.exp(-np.arange(2999) / 20)], np.ones(200)
    assert signal.choose_conv_method(x, kernel) == "direct"
    np.testing.assert_allclose(through_bibun(signal.convolve, x, kernel), signal.convolve(x, kernel), rtol=1e-12)
