"""A fit's values are differentiable in its data."""

import numpy as np
import pytest

import bibun as bb

X = np.linspace(0, 6, 12)
RANDOM = np.random.default_rng(0)


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


Y = decay(X, 30, 2, 5) + RANDOM.normal(0, 1, len(X))
DIRECTION = RANDOM.normal(size=len(X))


def quotient(function, step=1e-4):
    return (function(step) - function(-step)) / (2 * step)


def lifetime(shift, **options):
    return bb.fit(decay, X, Y + shift * DIRECTION, [20, 1, 1], **options).values["tau"]


@pytest.mark.parametrize(
    "function",
    [
        lifetime,
        lambda s: lifetime(s, noise="poisson"),
        lambda s: lifetime(s, bounds={"c": (None, 3)}),
        lambda s: lifetime(0, sigma=1 + s * X),
        lambda s: lifetime(0, fixed={"c": 4 + s}),
        lambda s: bb.fit(decay, X + s * DIRECTION, Y, [20, 1, 1]).predict([1.0, 2.0]).sum(),
        lambda s: bb.fit(decay, X, np.stack([Y + s * DIRECTION, Y + s * X]), [20, 1, 1]).rss.sum(),
    ],
)
def test_the_gradient_is_that_of_the_optimum(function):
    assert bb.grad(function)(0.0) == pytest.approx(quotient(function), rel=1e-5)


def test_other_modes_and_orders():
    slope = bb.grad(lifetime)
    expected = pytest.approx([float(slope(0.0)), float(slope(0.5))])
    assert bb.jvp(lifetime, [0.0], [1.0])[1] == pytest.approx(slope(0.0))
    assert bb.grad(slope)(0.0) == pytest.approx(quotient(slope), rel=1e-5)
    assert bb.vmap(slope)(np.array([0.0, 0.5])) == expected
    compiled = bb.compile(slope)
    assert [float(compiled(np.float64(each))) for each in (0, 0.5)] == expected


def test_a_variable():
    y = bb.Variable(Y)
    result = bb.fit(decay, X, y, [20, 1, 1])
    result.values["tau"].backward()
    assert y.grad.data @ DIRECTION == pytest.approx(quotient(lifetime), rel=1e-5)
    assert result.stderr == result.detach().stderr == bb.fit(decay, X, Y, [20, 1, 1]).stderr


def test_no_derivative_is_dropped():
    with pytest.raises(AttributeError, match="but not stderr"):
        bb.grad(lambda y: bb.fit(decay, X, y, [20, 1, 1]).stderr["a"])(Y)
    with pytest.raises(TypeError, match="give loss_scale"):
        bb.grad(lambda s: lifetime(s, loss="huber"))(0.0)
    with pytest.raises(TypeError, match="differentiated"):
        bb.grad(lambda c: bb.fit(lambda x, a, tau: decay(x, a, tau, c), X, Y, [20, 1]).values["a"])(5.0)
