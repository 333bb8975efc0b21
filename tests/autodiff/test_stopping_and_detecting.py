"""`stop_gradient` and `detect_nan`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.special

import bibun as bb

X = np.array([1.0, 2.0])


def straight_through(x):
    return np.sum((x + bb.stop_gradient(np.round(x) - x)) * bb.stop_gradient(x))


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
def test_no_derivative_of_any_order_passes(wrap):
    x = np.array([0.4, 1.7])
    assert wrap(straight_through)(x) == 3.4
    np.testing.assert_array_equal(wrap(bb.grad(straight_through))(x), x)
    np.testing.assert_array_equal(wrap(bb.hessian(straight_through))(x), np.zeros((2, 2)))
    np.testing.assert_array_equal(wrap(bb.vmap(bb.grad(straight_through)))(x), x)
    assert wrap(lambda x: bb.jvp(straight_through, (x,), (np.ones(2),))[1])(x) == x.sum()


def test_plain_values_keep_their_kind_and_are_copied():
    given = {"array": X, "number": 0.5, "scalar": np.float32(1), "count": 3}
    stopped = bb.stop_gradient(given)
    assert {name: type(x) for name, x in stopped.items()} == {name: type(x) for name, x in given.items()}
    assert not np.shares_memory(stopped["array"], X) and (stopped["array"] == X).all()


def test_a_variable_gives_a_constant_variable():
    x = bb.Variable(X)
    stopped = bb.stop_gradient(x)
    (x * stopped).sum().backward()
    assert isinstance(stopped, bb.Variable) and not stopped.requires_grad and (x.grad.data == X).all()


def line_after():
    return f"{__file__}, line {sys._getframe(1).f_lineno + 1}:"


def message_of(function, *arguments):
    with pytest.raises(FloatingPointError) as caught, bb.detect_nan():
        function(*arguments)
    return str(caught.value)


WAYS = {
    "plain": lambda f: f,
    "variable": lambda f: lambda x: f(bb.Variable(x)).backward(),
    "grad": bb.grad,
    "jvp": lambda f: lambda x: bb.jvp(f, (x,), (x,)),
    "vmap of grad": lambda f: bb.vmap(bb.grad(f)),
    "grad of vmap": lambda f: bb.grad(lambda x: bb.vmap(f)(x).sum()),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_first_nan_of_a_forward_pass_is_placed(way):
    lines = []

    def f(x):
        lines.append(line_after())
        y = np.log(x - 1.5)
        return np.sum(y * 2)

    assert message_of(WAYS[way](f), X).startswith(lines[0])


@pytest.mark.parametrize("way", ["variable", "grad", "vmap of grad", "grad of vmap"])
def test_a_nan_of_the_backward_pass_names_the_forward_line(way):
    lines = []

    def f(x):
        lines.append(line_after())
        y = np.sqrt(x - 1)
        return np.sum(np.cos(y))

    assert message_of(WAYS[way](f), X) == f"{lines[0]} the gradient of sqrt is NaN."


def test_a_tangent_is_watched():
    assert "cos gave NaN" in message_of(WAYS["jvp"](lambda x: np.cos(np.sqrt(x - 1))), X)


def test_nans_that_numpy_does_not_report_are_found():
    assert "ndtri gave NaN" in message_of(scipy.special.ndtri, bb.Variable(X))
    assert "multiply was given a NaN" in message_of(lambda: bb.Variable(X) * np.array([1, np.nan]))


def test_a_graph_from_outside_is_checked_too():
    x = bb.Variable(0.0)
    y = np.cos(np.sqrt(x))
    assert "run the forward pass under detect_nan" in message_of(y.backward) and x.grad is None


def test_it_changes_no_result_and_ends_with_its_block():
    model = bb.nn.Sequential(bb.nn.Linear(2, 3), bb.nn.LayerNorm(3), bb.nn.GELU())
    x = np.float32([[1, 2], [0, -1]])
    expected = bb.grad(lambda x: model(x).sum())(x).data

    def with_nan():
        return (bb.Variable(X) * np.nan).data

    with bb.detect_nan(), ThreadPoolExecutor(1) as other:
        np.testing.assert_allclose(bb.grad(lambda x: model(x).sum())(x).data, expected, rtol=1e-6)
        assert bb.grad(lambda x: np.hypot(x, 0 * x) + np.maximum(x, -np.inf))(0.0) == 1
        assert np.isnan(other.submit(with_nan).result()).all()
    assert np.isnan(with_nan()).all()
