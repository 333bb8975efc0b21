"""Zeros, ties, infinities and lost digits, where random samples never land."""

import math

import numpy as np
import pytest
import scipy.special
from ops.runners import EAGER_AND_COMPILED, EVERY_WAY, assert_same, compiled, through_tape

import bibun as bb
from bibun.ops.elementwise import relu

nan, inf, la = np.nan, np.inf, np.linalg
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GRADIENTS = {
    "unselected root": (lambda x: np.where(x > 0, np.sqrt(x), x), -1, 1),
    "unselected logarithm": (lambda x: np.where(x > 0, x * np.log(x), 0), 0, 0),
    "unselected element": (lambda x: np.sqrt(x)[1], [0, 4], [0, 0.25]),
    "floored hypot": (lambda x: np.maximum(np.hypot(x[0], x[1]), 1e-10), [0, 0], [0, 0]),
    "squared norm": (lambda x: la.norm(x) ** 2, [0, 0], [0, 0]),
    "std of a constant": (np.std, [2, 2], [0, 0]),
    "second derivative of sin squared": (bb.grad(lambda x: np.sin(x) ** 2), 0, 2),
    "zero to a power": (lambda b: 0**b, 1, 0),
    "power zero": (lambda x: x**0, 0, 0),
    "powers in an array": (lambda x: np.sum(x ** np.arange(3)), 0, 1),
    "tied max": (np.max, [2, 2, 1], [0.5, 0.5, 0]),
    "tied maximum": (lambda x: np.maximum(x[0], x[1]), [1, 1], [0.5, 0.5]),
    "max of a product": (lambda x: np.max(x * 0.7), [1e10 / 3, 1], [0.7, 0]),
    "clip on its bound": (lambda x: np.clip(x, 0, 1), 0, 1),
    "repeated index": (lambda x: x[[0, 0]].sum(), [1, 2], [2, 0]),
    "product with a zero": (np.prod, [2, 0, 3, 4], [0, 24, 0, 0]),
    "product with two zeros, twice": (lambda x: bb.grad(np.prod)(x)[0], [0, 0, 3], [0, 3, 0]),
    "running product with a zero": (lambda x: np.cumprod(x).sum(), [2, 0, 3], [1, 8, 0]),
    "nested derivatives": (lambda x: x * bb.grad(lambda y: x + y)(1.0), 1, 1),
    "sinc": (np.sinc, 0, 0),
    "sinc, twice": (bb.grad(np.sinc), 0, -(math.pi**2) / 3),
    "logaddexp with no mass": (lambda x: np.logaddexp(x[0], x[1]), [-inf, 1], [0, 1]),
    "logaddexp far out": (lambda x: np.logaddexp(x[0], x[1]), [1e20, 1e20], [0.5, 0.5]),
    "xlogy at zero": (lambda x: scipy.special.xlogy(x[0], x[1]), [0, 2], [math.log(2), 0]),
    "erfcx far out": (lambda x: 1e16 * scipy.special.erfcx(x), 1e8, -1 / math.sqrt(math.pi)),
    "voigt with no Gaussian": (lambda x: scipy.special.voigt_profile(*x), [0, 0, 1], [0, 0, -1 / math.pi]),
    "nanmean": (np.nanmean, [1, nan, 3], [0.5, 0, 0.5]),
    "nanvar": (np.nanvar, [1, nan, 3], [-1, 0, 1]),
    "nanmax": (np.nanmax, [1, nan, 3], [0, 0, 1]),
    "masked division": (lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0).sum(), [0, 2], [0, -0.25]),
    "interp on the last knot": (lambda x: np.interp(x, [0, 1], [0, 3]), 1, 3),
    "singular determinant": (la.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "repeated eigenvalues": (lambda x: np.sum(la.eigvalsh(x) ** 2), np.eye(2), 2 * np.eye(2)),
    "repeated singular values": (lambda x: la.norm(x, "nuc"), np.eye(2), np.eye(2)),
    "pinv of the identity": (lambda x: np.trace(la.pinv(x)), np.eye(2), -np.eye(2)),
}


@EAGER_AND_COMPILED
@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient(case, run):
    function, point, expected = GRADIENTS[case]
    np.testing.assert_allclose(run(bb.grad(function), [np.array(point, float)]), expected, rtol=1e-12, atol=1e-14)


def along_each_axis(function, x):
    units = np.eye(x.size).reshape(-1, *x.shape)
    return np.stack([bb.jvp(function, (x,), (unit,))[1] for unit in units]).reshape(x.shape)


@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient_in_forward_mode_and_under_vmap(case):
    function, point, expected = GRADIENTS[case]
    point = np.array(point, float)
    batch = np.stack([point, point])
    np.testing.assert_allclose(along_each_axis(function, point), expected, rtol=1e-12, atol=1e-14)
    for gradients in bb.vmap(bb.grad(function))(batch), bb.grad(lambda x: bb.vmap(function)(x).sum())(batch):
        np.testing.assert_allclose(gradients[1], expected, rtol=1e-12, atol=1e-14)


def distances(x):
    return la.norm((x[:, None] - x)[..., None], axis=-1)


HESSIANS = {
    "unselected root": (lambda x: np.where(x > 0, np.sqrt(x), x**2).sum(), [-1, 0], [2, 2]),
    "unselected logarithm": (lambda x: np.where(x > 0, x * np.log(x), 0).sum(), [0, 2], [0, 0.5]),
    "floored hypot": (lambda x: np.maximum(np.hypot(x[0], x[1]), 1e-10), [0, 0], [0, 0]),
    "floored norm": (lambda x: np.maximum(la.norm(x), 1e-10), [0, 0], [0, 0]),
    "norm along an axis": (la.norm, [2, 0], [0, 0.5]),
    "cubic norm along an axis": (lambda x: la.norm(x, 3) ** 3, [2, 0], [12, 0]),
    "distances to oneself": (lambda x: np.sum(distances(x) ** 2), [1, 3], [[4, -4], [-4, 4]]),
    "clamped root": (lambda x: np.sqrt(np.maximum(x, 0)).sum(), [-1, 1], [0, -0.25]),
    "sin squared": (lambda x: np.sum(np.sin(x) ** 2), [0, 0], [2, 2]),
    "powers in an array": (lambda x: np.sum(x[:, None] ** np.arange(3)), [0, 0], [2, 2]),
    "tied max": (lambda x: np.max(x**2), [1, 1], [1, 1]),
}
SECOND_ORDERS = {
    "hessian": bb.hessian,
    "reverse over reverse": lambda f: lambda x: np.stack([bb.grad(lambda x, i=i: bb.grad(f)(x)[i])(x) for i in (0, 1)]),
    "reverse over forward": lambda f: (
        lambda x: np.stack([bb.grad(lambda x, unit=unit: bb.jvp(f, (x,), (unit,))[1])(x) for unit in np.eye(2)])
    ),
    "forward over forward": lambda f: (
        lambda x: np.stack([along_each_axis(lambda x, i=i: along_each_axis(f, x)[i], x) for i in (0, 1)])
    ),
    "under vmap": lambda f: lambda x: bb.vmap(bb.hessian(f))(np.stack([x, x]))[1],
    "compiled": lambda f: lambda x: compiled(bb.hessian(f), [x]),
}


@pytest.mark.parametrize("order", SECOND_ORDERS)
@pytest.mark.parametrize("case", HESSIANS)
def test_hessian(case, order):
    function, point, expected = HESSIANS[case]
    found = SECOND_ORDERS[order](function)(np.array(point, float))
    np.testing.assert_allclose(found, np.diag(expected) if np.ndim(expected) == 1 else expected, atol=1e-14)


@pytest.mark.parametrize("order", SECOND_ORDERS)
@pytest.mark.parametrize("length", [la.norm, np.std, lambda x: np.hypot(x[0], x[1]), lambda x: la.norm(x, 3)])
def test_the_curvature_at_a_tip_is_not_taken_for_zero(length, order):
    assert np.isnan(np.diag(SECOND_ORDERS[order](lambda x: length(x) ** 2)(np.zeros(2)))).all()


@EAGER_AND_COMPILED
def test_forward_mode_passes_constant_elements_through_steep_functions(run):
    def curves(x):
        return np.concatenate([np.arccos(np.clip(x, -1, 1)), (np.arange(2.0) / x[0]) ** x[1]])

    expected = [[0, 0], [0, -(0.75**-0.5)], [0, 0], [-0.5 * 2**-1.5, 2**-0.5 * math.log(0.5)]]
    np.testing.assert_allclose(run(bb.jacobian(curves), [np.array([2, 0.5])]), expected)
    assert np.isnan(bb.jvp(lambda x: np.cbrt((2 * x) ** 3), (0.0,), (1.0,))[1])


def test_a_contraction_ends_the_guard_on_unused_elements():
    def loss(x):
        return np.where(x > 0, np.tanh(x) @ np.ones((2, 2)), 0).sum()

    assert "isfinite" not in str(bb.trace(bb.grad(loss), np.ones(2)))


@EAGER_AND_COMPILED
def test_a_limit_is_not_taken_for_zero(run):
    slope = run(bb.grad(lambda x: np.cos(np.sqrt(x))), [np.array(0.0)])
    assert np.isnan(slope) or slope == -0.5


@EAGER_AND_COMPILED
def test_columns_that_complete_a_factoring_have_no_derivative(run):
    assert np.isnan(run(bb.grad(lambda x: la.svd(x).U[0, 2]), [np.eye(3, 2) * [1, 2]])).all()


@EVERY_WAY
def test_float32_keeps_its_digits(run):
    def program(tenths, large, tiny):
        return tenths.sum(), tenths.reshape(-1, 2).sum(0), (large - large.mean()) / large.std(), np.tanh(tiny)

    arrays = [np.full(10**6, 0.1, np.float32), np.arange(40000, 40004, dtype=np.float32), np.array(1e-8, np.float32)]
    total, halves, normalized, small = run(program, arrays)
    assert total == pytest.approx(1e5, rel=1e-6) and halves == pytest.approx([5e4, 5e4], rel=1e-6)
    assert normalized == pytest.approx([-1.3416, -0.4472, 0.4472, 1.3416], abs=1e-4)
    assert small == np.float32(1e-8)


@EAGER_AND_COMPILED
def test_python_floats_are_weak(run):
    def program(x, scale):
        steps = ((scale > 0) + (scale > 1) == 2) * 2
        value, gradient = bb.value_and_grad(lambda x: np.sum(x * (2 * scale - 1) ** 2 * steps))(x)
        return value, gradient, x * np.sqrt(scale), np.clip(x, -scale, scale), x * np.sum(scale)

    x = np.ones(2, np.float32)
    expected = [np.float32(16), 8 * x, np.full(2, 1.5**0.5), x, np.full(2, 1.5)]
    assert_same(run(program, [x, 1.5]), expected)


@EVERY_WAY
def test_special_values_pass_as_in_numpy(run):
    def program(x):
        column, knots = x[:, None], np.arange(len(x)) - 2.0
        return [
            *(relu(x), np.maximum(x, 0), x * 0, np.isnan(x), np.fmax(column, x), np.clip(x, column, 1), *np.modf(x)),
            *(np.argmax(x), np.argmin(x), np.sort(x), np.median(x), np.quantile(x, 0.5), np.median(x[1:])),
            *(np.nanmax(x), np.nanmin(x[:1]), np.nanmean(x[:1]), np.nan_to_num(x), np.isclose(column, x)),
            *(np.searchsorted(np.sort(x), x), np.searchsorted(np.sort(x), x, "right"), np.any(x[:1]), *np.frexp(x)),
            *(np.interp(x, knots, knots), np.interp(knots, knots, x), np.maximum.accumulate(x[::-1]), np.sinc(x)),
            *(scipy.special.xlogy(column, x), scipy.special.logit(x), scipy.special.expit(x), scipy.special.ndtr(x)),
            *(scipy.special.log_expit(x), la.norm(x), np.std(x), np.round(x * 1e300, 10)),
        ]

    x = np.array([nan, inf, -inf, 0, 1, 1, -2])
    assert_same(run(program, [x]), program(x))


@EVERY_WAY
def test_voigt_profile_from_its_peak_to_its_far_tails(run):
    x = np.concatenate([np.linspace(-12, 12, 1001), np.geomspace(12, 1e8, 50)])
    sigma, gamma = (
        np.array([0, 1e-9, 0.6, 1, 50])[:, None, None],
        np.array([0, 1e-12, 1e-3, 0.5, 8.6, 8.7, 1e4])[:, None],
    )
    (ours,) = run(lambda *arrays: [scipy.special.voigt_profile(*arrays)], [x, sigma, gamma])
    np.testing.assert_allclose(ours, scipy.special.voigt_profile(x, sigma, gamma), rtol=2e-13, atol=1e-300)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_voigt_profile_at_any_scale(scale):
    arrays = [np.float32(scale * each) for each in (np.linspace(-9, 9, 19), np.ones(1), np.ones(1) / 2)]
    (ours,) = through_tape(lambda *arrays: [scipy.special.voigt_profile(*arrays)], arrays)
    np.testing.assert_allclose(ours, scipy.special.voigt_profile(*arrays), rtol=1e-5)


@pytest.mark.parametrize(("length", "mode"), [(300, "same"), (1700, "valid")])
def test_long_convolutions(length, mode):
    rng = np.random.default_rng(0)
    point, direction = ([rng.normal(size=n) / 9 for n in (2000, length)] for _ in range(2))

    def loss(arrays):
        return np.sum(np.sin(np.convolve(*arrays, mode)))

    def slope(arrays):
        return sum(map(np.vdot, bb.grad(loss)(arrays), direction))

    ahead, behind = ([x + h * d for x, d in zip(point, direction, strict=True)] for h in (1e-6, -1e-6))
    assert "correlate" in str(bb.trace(loss, point))
    assert compiled(slope, [point]) == pytest.approx((loss(ahead) - loss(behind)) / 2e-6, rel=1e-6)
    assert bb.jvp(slope, (point,), (direction,))[1] == pytest.approx((slope(ahead) - slope(behind)) / 2e-6, rel=1e-6)
    assert bb.vmap(lambda a: loss([a, point[1]]))(np.stack([point[0]] * 2)) == pytest.approx([loss(point)] * 2)


def test_einsum_multiplies_in_an_order_that_keeps_its_products_small():
    a, v = np.ones((300, 2)), np.ones(300)
    tape = bb.trace(lambda a, v: np.einsum("ik,jk,j->i", a, a, v), a, v)
    assert "300, 300" not in str(tape)
    np.testing.assert_array_equal(tape(a, v), np.full(300, 600))


def test_a_matrix_that_cannot_be_factored_raises_from_compiled_code():
    factor = bb.compile(lambda x: la.cholesky(x))
    np.testing.assert_array_equal(compiled(factor, [np.eye(2)]), np.eye(2))
    with pytest.raises(la.LinAlgError):
        factor(-np.eye(2))


def test_lengths_compile_without_calling_back():
    function, x = bb.compile(bb.hessian(lambda x: la.norm(x) + np.hypot(x[0], x[1]) + np.std(x))), np.arange(3.0)
    function(x)
    assert "in Python" not in str(bb.profile(function, x))


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("repeated", [0.0, 1.0])
def test_a_defective_eigenvalue_has_nan_only_for_the_change_that_splits_it(wrap, repeated):
    def squares(a):
        return np.sum(la.eigvals(a) ** 2).real

    a = np.array([[repeated, 1, 0], [0, repeated, 0], [0, 0, 3]])
    expected = 2 * a.T
    expected[1, 0] = nan
    forward = wrap(lambda a, direction: bb.jvp(squares, (a,), (direction,))[1])
    np.testing.assert_allclose(wrap(bb.grad(squares))(a), expected, atol=1e-12)
    np.testing.assert_allclose([forward(a, each) for each in np.eye(9).reshape(9, 3, 3)], expected.ravel(), atol=1e-12)
    np.testing.assert_allclose(wrap(bb.grad(lambda a: abs(la.eigvals(a)).max()))(a), np.diag([0, 0, 1]), atol=1e-12)
    np.testing.assert_allclose(wrap(bb.grad(squares))(np.eye(3)), 2 * np.eye(3))
