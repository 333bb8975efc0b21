"""Roots and integrals, against closed forms and SciPy."""

import math

import numpy as np
import pytest
from scipy import optimize
from scipy.integrate import quad

import bibun as bb

CUBE_ROOTS = {
    "brentq": lambda a: optimize.brentq(lambda x, a: x**3 - a, 0, 5, args=(a,)),
    "secant": lambda a: optimize.newton(lambda x: x**3 - a, 1),
    "halley": lambda a: optimize.root_scalar(lambda x: (x**3 - a, 3 * x * x, 6 * x), x0=1, fprime2=True).root,
    "fixed_point": lambda a: optimize.fixed_point(lambda x: np.sqrt(a / x), 1.0),
    "fsolve": lambda a: optimize.fsolve(lambda v: [v[0] * v[1] - a, v[1] - v[0] ** 2], [1, 1])[0],
}


@pytest.mark.parametrize("name", CUBE_ROOTS)
def test_a_root_has_derivatives_of_every_order(name):
    root = CUBE_ROOTS[name]
    found = bb.compile(lambda a: bb.jvp(bb.value_and_grad(root), (a,), (1.0,)))
    assert np.ravel(found(8.0)) == pytest.approx([2, 1 / 12, 1 / 12, -1 / 144])
    assert [each.callbacks for each in found.executables] == [set()]


def test_the_root_is_the_one_that_scipy_finds():
    def roots(shift):
        return optimize.brentq(lambda x: np.sin(x) + shift, -2, 27), optimize.newton(lambda x: np.sin(x) + shift, 0.9)

    compiled = bb.compile(roots)
    for shift in np.linspace(-0.8, 0.8, 9):
        assert compiled(shift) == pytest.approx(roots(shift), abs=1e-9)


def test_newton_solves_each_element_of_a_long_array():
    def anomalies(mean):
        return optimize.newton(lambda x: x - 0.5 * np.sin(x) - mean, mean)

    mean = np.linspace(0, 6, 20_000)
    assert np.allclose(bb.grad(lambda m: anomalies(m).sum())(mean), 1 / (1 - 0.5 * np.cos(anomalies(mean))))


def test_a_failure_raises_or_is_flagged():
    def root(a):
        return optimize.brentq(lambda x: x * x - a, 0, 3)

    with pytest.raises(ValueError, match="different signs"):
        bb.grad(root)(-1.0)
    assert bb.vmap(root)(np.array([4.0, -1])) == pytest.approx([2, np.nan], nan_ok=True)
    found = bb.compile(lambda a: optimize.root(lambda x: x * x - a, [1.0]))(-1.0)
    assert not found.success and np.isnan(found["x"][0])


@pytest.mark.parametrize(
    ("integral", "value", "slope"),
    [
        (lambda p: quad(lambda x: math.exp(-p * x * x), -np.inf, np.inf), (np.pi / 2) ** 0.5, -((np.pi / 32) ** 0.5)),
        (lambda p: quad(lambda x: 1e-30 * x**3 / np.expm1(p * x), 0, np.inf), np.pi**4 / 240e30, -(np.pi**4) / 120e30),
        (lambda p: quad(lambda x: x**-0.5, p, 0), -(8**0.5), -(0.5**0.5)),
        (lambda p: quad(lambda x, p: p * (1 - x) ** -0.75, 0, 1, args=p), 8, 4),
        (lambda p: quad(lambda x: 3 * x if x < p else 1.0, 0, 3, points=[2.5]), 7, 5),
    ],
)
def test_quad(integral, value, slope):
    assert bb.value_and_grad(lambda p: integral(p)[0])(2.0) == pytest.approx([value, slope], rel=1e-6, abs=0)


def test_quad_finds_every_narrow_peak_that_scipy_finds():
    def area(center, width, a, b):
        return quad(lambda x: np.exp(-np.pi * ((x - center) / width) ** 2) / width, a, b)[0]

    compiled = bb.compile(area)
    for case in [(1, 0.01, -np.inf, np.inf), (3, 0.07, 0, np.inf), (-3, 0.07, 0, -np.inf), (30, 1, -100, 300)]:
        assert abs(area(*case)) == pytest.approx(1)
        assert compiled(*np.array(case)) == pytest.approx(area(*case))


def test_a_jump_across_zero_has_no_derivative():
    slope = bb.compile(bb.grad(lambda p: optimize.brentq(lambda x: x - p + (1 if x > 2 else 0), 0, 5)))
    assert slope(np.float64(1.5)) == slope(np.float64(4)) == pytest.approx(1)
    with pytest.raises(RuntimeError, match="jumps across zero"):
        slope(np.float64(2.5))


def test_quad_has_a_second_derivative_past_a_kink_but_not_past_a_jump():
    def area(place, height):
        return quad(lambda x: place - x + height if x < place else 0.0, 0, 2)[0]

    curvature = bb.compile(bb.grad(bb.grad(area)))
    assert curvature(*np.array([0.7, 0])) == pytest.approx(1, rel=1e-5)
    with pytest.raises(RuntimeError, match="only first derivatives"):
        curvature(*np.array([0.7, 1]))


def test_a_divergent_integral_raises():
    with pytest.raises(RuntimeError, match="diverge"):
        bb.compile(lambda p: quad(lambda x: x**-p, 0, 1))(1.5)


@pytest.mark.parametrize("method", ["brenth", "bisect", "ridder"])
def test_each_bracketing_method_finds_its_own_root_among_many(method):
    def root(level, end):
        return getattr(optimize, method)(lambda x: np.sin(x) - level, 0.5, end)

    compiled = bb.compile(bb.value_and_grad(root))
    for end in 4.5 + 2 * np.pi * np.arange(12):
        x = root(0.1, end)
        assert compiled(0.1, end) == pytest.approx((x, 1 / np.cos(x)))
