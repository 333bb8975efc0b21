"""Derivatives where a slope is infinite or jumps, although the function as a whole is smooth there."""

import numpy as np
import pytest

import bibun as bb
from bibun.ops import elementwise
from bibun.ops.slopes import Elementwise

TIMES = np.linspace(0, 1, 5)
root = bb.elementwise(np.sqrt, lambda x, y: 0.5 / y, name="root")


def forward(f):
    return lambda x: bb.jvp(f, (x,), (np.ones(np.shape(x)),))[1]


def by_backward(f):
    def slope(x):
        leaf = bb.Variable(x)
        f(leaf).backward()
        return leaf.grad.data

    return slope


def difference(f, x, step=1e-6):
    return (f(x + step) - f(x - step)) / (2 * step)


def scanned(tau):
    return bb.scan(lambda total, t: (total + np.sqrt(t / tau), None), tau * 0, TIMES)[0]


CONSTANT_AT_TIME_ZERO = {
    "power": lambda tau: np.exp(-((TIMES / tau) ** 0.5)).sum(),
    "fitted exponent": lambda tau: np.exp(-((TIMES / tau) ** (tau / 5))).sum(),
    "own square root": lambda tau: root(TIMES * tau).sum(),
    "two factors": lambda tau: np.sqrt(TIMES * tau * np.exp(tau) / (1 + tau)).sum(),
    "sum of terms": lambda tau: np.cbrt(TIMES * tau + (TIMES * tau) ** 2).sum(),
    "views": lambda tau: np.sqrt(np.concatenate([(TIMES * tau)[::-1], np.zeros(2)]).reshape(7, 1) * tau).sum(),
    "reduced": lambda tau: np.sqrt((TIMES[:, None] * tau * np.ones(2) * tau).sum(1)).sum(),
    "after an onset": lambda tau: np.sqrt(np.maximum(TIMES - tau / 5, 0) / tau).sum(),
    "arc": lambda tau: np.arccos(1 - TIMES / tau).sum(),
    "one by one": lambda tau: sum(np.sqrt(t / tau) for t in TIMES.tolist()),
    "mapped": lambda tau: bb.vmap(lambda t: np.sqrt(t / tau))(TIMES).sum(),
    "scanned": scanned,
}


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("derive", [bb.grad, forward, by_backward])
@pytest.mark.parametrize("name", CONSTANT_AT_TIME_ZERO)
def test_a_constant_element_adds_nothing_through_an_infinite_slope(name, derive, wrap):
    f = CONSTANT_AT_TIME_ZERO[name]
    assert wrap(derive(f))(np.array(2.0)) == pytest.approx(difference(f, 2.0), rel=1e-6)


@pytest.mark.parametrize("outer", [bb.grad, forward])
@pytest.mark.parametrize("inner", [bb.grad, forward])
def test_nor_does_it_to_the_curvature(inner, outer):
    f = CONSTANT_AT_TIME_ZERO["power"]
    assert outer(inner(f))(2.0) == pytest.approx(difference(bb.grad(f), 2.0), rel=1e-6)


def test_a_users_square_root_has_numpys_jacobian():
    np.testing.assert_allclose(bb.jacobian(lambda tau: root(TIMES * tau))(4.0), np.sqrt(TIMES) / 4)


@pytest.mark.parametrize("outer", [bb.grad, forward])
@pytest.mark.parametrize("inner", [bb.grad, forward])
def test_an_element_that_is_constant_in_one_direction_still_has_a_mixed_derivative(inner, outer):
    def slope(t):
        return inner(lambda tau: ((t * np.ones(1) / tau) ** 1.0).sum())(2.0)

    assert outer(slope)(0.0) == -0.25


@pytest.mark.parametrize("derive", [bb.grad, forward])
def test_an_element_that_moves_keeps_its_infinite_slope(derive):
    assert derive(np.sqrt)(0.0) == np.inf
    assert np.isnan(derive(lambda x: np.cos(np.sqrt(x)))(0.0))


def test_steep_primitives_are_found_from_their_slopes():
    steep = {each.name for each in vars(elementwise).values() if isinstance(each, Elementwise) and each.steep}
    assert steep >= {"sqrt", "cbrt", "power", "arcsin", "arccos", "arccosh"}
    assert not any(each.steep for each in (*elementwise.ARITHMETIC, elementwise.divide, elementwise.exp))


SQUARES = {
    "operator": lambda x: abs(x) ** 2,
    "float exponent": lambda x: np.power(np.abs(x), 2.0),
    "fabs": lambda x: np.square(np.fabs(x)),
    "product": lambda x: abs(x) * abs(x),
    "named": lambda x: (size := abs(x)) * size,
    "huber": lambda x: np.where((size := abs(x)) < 1, size**2, 2 * size - 1),
    "in a branch": lambda x: bb.cond(x < 1, lambda: abs(x) ** 2, lambda: x),
}


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("outer", [bb.grad, forward])
@pytest.mark.parametrize("inner", [bb.grad, forward])
@pytest.mark.parametrize("name", SQUARES)
def test_a_squared_magnitude_curves_at_zero(name, inner, outer, wrap):
    curvature = wrap(outer(inner(SQUARES[name])))
    assert [curvature(np.array(x)) for x in (0.0, -0.5)] == [2, 2]


def test_so_does_a_sum_of_squared_residuals():
    matrix = np.array([[1.0, 2], [3, -1]])
    hessian = bb.hessian(lambda x: np.sum(np.abs(matrix @ x) ** 2))(np.zeros(2))
    np.testing.assert_array_equal(hessian, 2 * matrix.T @ matrix)


def test_and_through_a_recorded_backward_pass():
    x = bb.Variable(0.0)
    (abs(x) ** 2).backward(create_graph=True)
    slope, x.grad = x.grad, None
    slope.backward()
    assert (slope.item(), x.grad.item()) == (0, 2)


@pytest.mark.parametrize("derive", [bb.grad, forward])
def test_the_magnitude_itself_stays_flat_there(derive):
    assert derive(abs)(0.0) == derive(derive(abs))(0.0) == 0


@pytest.mark.parametrize("derive", [bb.grad, forward])
def test_a_magnitude_that_was_written_to_is_squared_as_it_is(derive):
    def f(x):
        size = abs(x * np.ones(2))
        size[0] = 3 * x
        return (size**2).sum()

    assert derive(f)(-1.0) == -20


def test_a_squared_magnitude_stays_in_the_graph():
    size = abs(bb.Variable(np.array([0.0, -3.0])))
    (size**2).sum().backward(retain_grad=True)
    assert size.grad.data.tolist() == [0, 6]


@pytest.mark.parametrize("derive", [bb.value_and_grad, lambda f: lambda x: bb.jvp(f, (x,), (1.0,))])
def test_its_curvature_counts_once_under_any_number_of_transforms(derive):
    assert bb.hessian(lambda x: derive(SQUARES["operator"])(x)[0])(0.0) == 2


def test_changing_data_between_two_magnitudes_keeps_them_apart():
    x = bb.Variable(np.array([-2.0]))
    first = abs(x)
    x.data[...] = 5
    assert (first * abs(x)).item() == 10
    first.data[...] = 3
    assert (first**2).item() == 9


def branch(x):
    return bb.cond(x[0] > 0, lambda: x[0] * x[1], lambda: x[0])


def selecting_loop(x):
    return bb.scan(lambda c, _: (np.maximum(c, -1) * np.array([1.0, 0]), None), x, length=2)[0].sum()


@pytest.mark.parametrize("f", [branch, selecting_loop, lambda x: bb.cond(x[0] > 0, lambda: x @ x, lambda: x[0])])
def test_a_zero_gradient_from_a_body_is_positive(f):
    gradient = bb.compile(bb.grad(f))(np.array([1.0, 0.0]))
    assert (gradient == 0).any() and not np.signbit(gradient).any()
