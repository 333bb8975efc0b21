"""einops, the array API, and forms that NumPy does not dispatch or whose shapes it takes from the data."""

import os
import subprocess
import sys

import numpy as np
import pytest
from ops.runners import assert_same

import bibun as bb

X, V = np.random.default_rng(0).uniform(0.1, 0.9, (2, 4, 6))
WAYS = pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])


def assert_follows(function, wrap):
    found, slopes = wrap(lambda x: bb.jvp(function, (x,), (V,)))(X)
    assert_same(found, function(X))
    for slope, ahead, behind in zip(slopes, function(X + 1e-6 * V), function(X - 1e-6 * V), strict=True):
        np.testing.assert_allclose(slope, (ahead - behind) / 2e-6, 1e-6, 1e-7)


@WAYS
@pytest.mark.parametrize("module", ["einops", "einops.array_api"])
def test_einops(module, wrap):
    einops = pytest.importorskip(module)

    def results(x):
        moved = einops.rearrange([x, x * x], "k (a b) c -> b (c a k)", a=2)
        return [moved, einops.reduce(x, "a (b c) -> a b", "max", c=2), einops.pack([x, x[:, 0]], "a *")[0]]

    assert_follows(results, wrap)


def test_the_namespace_keeps_derivatives():
    x = bb.Variable(X)
    xp = x.__array_namespace__()
    assert xp.asarray(x) is x
    xp.sum(xp.asarray(x, dtype=xp.float32) * xp.asarray([2])).backward()
    assert np.all(x.grad.data == 2)
    with pytest.raises(ValueError, match="1999"):
        x.__array_namespace__(api_version="1999.12")


def test_scipys_array_api_mode():
    program = """
import numpy as np, bibun as bb
from scipy import special, stats
x = np.array([0.2, 0.5])
slope = bb.grad(lambda y: np.sum(special.erf(y) + special.xlogy(x, y)))
assert np.allclose([slope(x), bb.compile(slope)(x)], 2 / np.sqrt(np.pi) * np.exp(-x * x) + 1)
special.expit(v := bb.Variable(0.0)).backward()
assert v.grad.item() == 0.25
slope = bb.compile(bb.grad(lambda y: stats.gmean(y)))
for y in (x, x[::-1] ** 2):
    assert np.allclose(slope(y), stats.gmean(y) / y / 2)
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"SCIPY_ARRAY_API": "1"})


@WAYS
def test_directives_and_poly1d(wrap):
    def results(x):
        fitted = np.poly1d(np.polyfit(x[0], x[1], 2))
        joined = [np.r_["0,2", x[0], x[1]], np.r_["1,2,0", x[0], x[1]], np.r_["-1", x, x], np.r_["0,3,1", x[0], x[1]]]
        return [
            *joined,
            np.c_[x.T, x[0]],
            np.c_[x[0, 0], 1],
            fitted(x),
            fitted.deriv().integ(1, 2)(0.5),
            np.poly1d(V[0])(x),
        ]

    assert_follows(results, wrap)


@WAYS
def test_poly1d_does_arithmetic(wrap):
    def results(x):
        p, q = np.poly1d(x[0, :3]), np.poly1d(x[1, :2])
        made = [p * q + 1, 2 - p**2 / x[2, 0], -q * x[2, 1] - p * np.poly1d([1.0, 2]), 2 * p + q**0]
        return [each(x[3]) for each in made]

    assert_follows(results, wrap)
    with pytest.raises(TypeError, match="differentiated"):
        bb.grad(lambda c: (np.poly1d([1.0, 2]) * np.poly1d(c))(1.0))(X[0])


@WAYS
def test_polyfit_gives_its_covariance(wrap):
    def results(x):
        covariances = [np.polyfit(x[0], x[1], 1, cov=True)[1], np.polyfit(x[0], x[1:].T, 2, cov=True, w=x[1])[1]]
        _, residuals, _, sizes, _ = np.polyfit(x[0], x[1], 2, 1e-9, True)
        return [*covariances, *np.polyfit(x[0], x[1:].T, 1, w=x[2], cov="unscaled"), residuals, sizes]

    assert_follows(results, wrap)


def test_compiled_data_gets_numpys_shapes():
    def results(x):
        return [np.unique(x), np.polymul(x, x), np.polynomial.legendre.legsub(x, x), np.histogram(x, "auto")[0]]

    compiled = bb.compile(results)
    for x in (np.array([0.0, 1, 1]), np.array([3.0, 2, 1])):
        assert_same(compiled(x), results(x))


@WAYS
def test_derivatives_where_the_data_decides_a_shape_or_a_dtype(wrap):
    def results(x):
        distinct, places = np.unique(np.maximum(x, 0.4).ravel(), return_inverse=True)
        kept = [np.real_if_close(x + 0j), np.real_if_close(x + 1j), np.roots(np.r_[0, 1, -3, x[0, 0]])]
        return [distinct, distinct[places], *np.histogram(x, "auto", density=True), *kept]

    assert_follows(results, wrap)


@WAYS
def test_a_root_at_zero_comes_last(wrap):
    p = np.array([1.0, 2, -5, -6, 0])
    found, slope = wrap(lambda p: bb.jvp(np.roots, (p,), (np.ones(5),)))(p)
    assert_same([found, slope], [np.roots(p), -np.polyval(np.ones(5), found) / np.polyval(np.polyder(p), found)])


def test_a_compiled_gradient_follows_the_count_of_distinct_values():
    slope = bb.compile(bb.grad(lambda x: np.nansum(np.unique(x) ** 2)))
    found = [slope(np.array(x)).tolist() for x in ([3.0, 1, 3], [1.0, 2, 3], [2.0, 2, 1], [np.nan, 1, np.nan])]
    assert found == [[6, 2, 0], [2, 4, 6], [4, 0, 2], [0, 2, 0]]


@WAYS
def test_a_real_transform_may_name_an_axis_twice(wrap):
    assert_follows(lambda x: [np.fft.rfftn(x, axes=(1, 1))], wrap)


@WAYS
def test_a_plain_array_takes_writes_into_its_parts(wrap):
    def results(x):
        z = np.ones(x.shape, complex)
        earlier = z.imag[1:]
        z.real, z.imag = x, x * x
        z.real[0] += x[1]
        return [z, earlier * 2]

    assert_follows(results, wrap)
