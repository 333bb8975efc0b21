from functools import partial

import numpy as np
import pytest
from scipy import signal, special

import bibun.dezero.functions as F
from bibun import dezero
from bibun.dezero import Variable, utils

rng = np.random.default_rng(0)
OTHER, WEIGHT, KERNEL = rng.uniform(1, 2, (3, 4)), rng.normal(size=(4, 2)), rng.normal(size=(2, 2, 3, 2))
LABELS, BITS = np.array([0, 3, 1]), rng.integers(0, 2, (3, 4))


def bernoulli(p):
    return -(BITS * np.log(p) + (1 - BITS) * np.log(1 - p)).sum() / 3


ON_MATRICES = {
    **{name: (getattr(F, name), getattr(np, name)) for name in ("sin", "cos", "tanh", "exp", "log", "transpose")},
    **{
        name: (partial(getattr(F, name), axis=1, keepdims=True), partial(getattr(np, name), axis=1, keepdims=True))
        for name in ("sum", "average", "mean", "max", "min")
    },
    "arithmetic": (lambda x: F.div(F.sub(F.add(x, 2), OTHER), F.mul(3, x)), lambda x: (x + 2 - OTHER) / (3 * x)),
    "signs": (lambda x: F.rsub(F.neg(F.pow(x, 3)), 2.0), lambda x: 2 + x**3),
    "reshape": (lambda x: F.reshape(x, (2, -1)), lambda x: x.reshape(2, 6)),
    "get_item": (lambda x: F.get_item(x, ([0, 0, 2], [1, 1, 3])), lambda x: x[[0, 0, 2], [1, 1, 3]]),
    "flatten": (lambda x: F.flatten(F.expand_dims(x, 0)), lambda x: x.reshape(1, 12)),
    "clip": (lambda x: F.clip(x, 0.3, 0.6), lambda x: x.clip(0.3, 0.6)),
    "sum_to": (lambda x: F.sum_to(x, (3, 1)), lambda x: x.sum(1, keepdims=True)),
    "broadcast_to": (lambda x: F.broadcast_to(x, (2, 3, 4)), lambda x: np.stack([x, x])),
    "matmul": (lambda x: F.matmul(x, WEIGHT), lambda x: x @ WEIGHT),
    "linear": (lambda x: F.linear(OTHER, x.T, x[:, 0]), lambda x: OTHER @ x.T + x[:, 0]),
    "sigmoid": (F.sigmoid, special.expit),
    "relu": (lambda x: F.relu(x - 0.5), lambda x: np.maximum(x - 0.5, 0)),
    "leaky_relu": (lambda x: F.leaky_relu(x - 0.5), lambda x: np.maximum(x - 0.5, 0.2 * x - 0.1)),
    "softmax": (F.softmax, lambda x: special.softmax(x, 1)),
    "log_softmax": (F.log_softmax, lambda x: x - utils.logsumexp(x)),
    "embed_id": (lambda x: F.embed_id(np.array([[2, 2]]), x), lambda x: x[[[2, 2]]]),
    "mean_squared_error": (lambda x: F.mean_squared_error(x, OTHER), lambda x: ((x - OTHER) ** 2).sum() / 3),
    "softmax_cross_entropy": (
        lambda x: F.softmax_cross_entropy(x, Variable(LABELS)),
        lambda x: -special.log_softmax(x, 1)[range(3), LABELS].mean(),
    ),
    "sigmoid_cross_entropy": (lambda x: F.sigmoid_cross_entropy(x, BITS), lambda x: bernoulli(special.expit(x))),
    "binary_cross_entropy": (lambda x: F.binary_cross_entropy(x, BITS.ravel()), bernoulli),
    "batch_norm": (
        lambda x: F.batch_nrom(x, OTHER[0], OTHER[1], np.zeros(4), np.ones(4)),
        lambda x: (x - x.mean(0)) / np.sqrt(x.var(0) + 2e-5) * OTHER[0] + OTHER[1],
    ),
}


def padded(x, amount, fill=0.0):
    return np.pad(x, [(0, 0), (0, 0), (amount, amount), (amount, amount)], constant_values=fill)


def windows(x, kernel, stride):
    return np.lib.stride_tricks.sliding_window_view(x, kernel, (2, 3))[:, :, ::stride, ::stride]


def spread(x):
    sparse = np.zeros((2, 7, 9))
    sparse[:, ::2, ::2] = x[0]
    full = [sum(signal.convolve2d(sparse[c], KERNEL[c, o]) for c in range(2)) for o in range(2)]
    return np.array([full])[:, :, 1:, 1:]


def covered(x):
    counts = np.zeros((6, 7))
    for i, j in np.ndindex(2, 3):
        counts[2 * i : 2 * i + 3, 2 * j : 2 * j + 3] += 1
    return x * counts[1:-1, 1:-1]


ON_IMAGES = {
    "conv2d": (
        lambda x: F.conv2d(x, KERNEL, WEIGHT[0], 2, 1),
        lambda x: np.einsum("ncyxij,ocij->noyx", windows(padded(x, 1), (3, 2), 2), KERNEL) + WEIGHT[0, :, None, None],
    ),
    "deconv2d": (lambda x: F.deconv2d(x, KERNEL, None, 2, 1, outsize=(8, 9)), spread),
    "pooling": (
        lambda x: F.pooling(-x, 3, pad=2),
        lambda x: windows(padded(-x, 2, -np.inf), (3, 3), 1).max((4, 5)),
    ),
    "average_pooling": (
        lambda x: F.average_pooling(x, 2, 2, 1),
        lambda x: windows(padded(x, 1), (2, 2), 2).mean((4, 5)),
    ),
    "im2col": (lambda x: F.im2col(x, (3, 2)), lambda x: np.moveaxis(windows(x, (3, 2), 1), 1, 3).reshape(8, 12)),
    "im2col 6-d": (lambda x: F.im2col(x, 2, 2, 0, False), lambda x: np.moveaxis(windows(x, (2, 2), 2), (4, 5), (2, 3))),
    "col2im": (lambda x: F.col2im(F.im2col(x, 3, 2, 1), x.shape, 3, 2, 1), covered),
}


@pytest.mark.parametrize("name", [*ON_MATRICES, *ON_IMAGES])
def test_values_and_two_orders_of_gradient(name):
    function, expected = (ON_MATRICES | ON_IMAGES)[name]
    x = np.random.uniform(0.1, 0.9, (3, 4) if name in ON_MATRICES else (1, 2, 4, 5))
    y = function(x)
    assert type(y) is Variable and type(y.data) is np.ndarray
    np.testing.assert_allclose(y.data, expected(x), atol=1e-12)
    weights = np.random.randn(*y.shape)
    assert utils.gradient_check(lambda v: function(v) * weights, x)

    def slope(v):
        inner = v * 1
        (F.sin(function(inner)) * weights).backward(retain_grad=True, create_graph=True)
        v.cleargrad()
        return inner.grad**2

    assert utils.gradient_check(slope, x, rtol=1e-3)


def test_a_wrong_gradient_fails_the_check(capsys):
    assert utils.gradient_check(lambda x: x * x.data, np.arange(3)) is False
    assert "at (2,)" in capsys.readouterr().out


def test_a_layers_weight_can_be_checked_in_place():
    layer = dezero.layers.Linear(2, in_size=4)
    assert utils.gradient_check(lambda _: F.tanh(layer(OTHER)), layer.W)


def test_edges_of_the_losses():
    assert float(F.mean_squared_error(np.array([[3.0]]), np.array([1.0]))) == 4
    assert float(F.mean_squared_error(np.array([0, 1]), np.array([0, 4]))) == 4.5
    assert float(F.sigmoid_cross_entropy(np.array([[-1e4], [1e4]]), np.array([1, 1]))) == 5e3
    assert str(F.accuracy(np.eye(4)[:3], Variable(LABELS))) == f"variable({1 / 3})"
    with pytest.raises(IndexError, match="label 3"):
        F.softmax_cross_entropy(np.eye(3), LABELS)


def test_ties_get_one_gradient_between_them():
    x = Variable(np.ones((1, 1, 2, 2)))
    F.pooling(x, 2).backward()
    assert x.grad.data.ravel().tolist() == [1, 0, 0, 0]
    x.cleargrad()
    F.max(x).backward()
    assert x.grad.data.ravel().tolist() == [0.25] * 4


def test_dropout_draws_the_books_mask():
    y = F.dropout(np.ones((5, 4), np.float32), 0.2)
    np.random.seed(0)
    assert y.dtype == np.float32 and np.array_equal(y.data, (np.random.rand(5, 4) > 0.2) * 1.25)
    with dezero.test_mode():
        assert np.array_equal(F.dropout(OTHER).data, OTHER)


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 2, 2), (1, 3)])
def test_batch_norm_tracks_statistics(shape):
    x, mean, var, ones = np.random.randn(*shape).astype("f"), np.zeros(3, "f"), np.ones(3, "f"), np.ones(3, "f")
    assert F.batch_norm(x, ones, ones, mean, var).dtype == np.float32
    rows = np.moveaxis(x, 1, -1).reshape(-1, 3)
    np.testing.assert_allclose([mean, var], [0.1 * rows.mean(0), 0.9 + 0.1 * rows.var(0, ddof=len(rows) > 1)], 1e-5)
    with dezero.test_mode():
        y = np.moveaxis(F.batch_norm(x, ones, ones, mean, var).data, 1, -1)
    np.testing.assert_allclose(y.reshape(-1, 3), (rows - mean) / np.sqrt(var + 2e-5) + 1, atol=1e-5)
