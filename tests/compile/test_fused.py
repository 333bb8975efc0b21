"""Library functions that run as one node must mean what they mean operation by operation."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.eager.fused import LARGE, fused
from bibun.nn import functional as F

ROWS = [5, LARGE // 8]
CALLS = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "layer_norm": lambda x, w: F.layer_norm(x, (8,), w[0], w[1]),
    "gelu": lambda x, w: F.gelu(x * w[0], "tanh"),
    "elu": lambda x, w: F.elu(x + w[0]),
    "softmax": lambda x, w: F.softmax(x * w[0], dim=1),
    "cross_entropy": lambda x, w: F.cross_entropy(x * w[0], np.arange(len(x)) % 8, label_smoothing=0.1),
    "convolution": lambda x, w: F.max_pool1d(F.conv1d(x[:, None], w[:2, None, :3], padding=1), 2),
}


def inputs(rows):
    rng = np.random.default_rng(0)
    return rng.normal(size=(rows, 8)), rng.normal(size=(8, 8))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("name", CALLS)
def test_two_orders_of_derivatives_are_those_of_the_operations(name, rows):
    # Under a transform nothing is fused, so it is an oracle.
    def total(x, w):
        return np.sum(np.sin(CALLS[name](x, w)))

    arrays = inputs(rows)
    first = bb.grad(total, (0, 1))(*arrays)
    second = bb.grad(lambda x, w: np.sum(bb.grad(total)(x, w) ** 2), 1)(*arrays)
    for create_graph in [False] * 4 + [True]:
        x, w = (bb.Variable(each.copy()) for each in arrays)
        result = total(x, w)
        x.data[...], w.data[...] = 0, 0
        result.backward(create_graph=create_graph)
        for variable, expected in zip((x, w), first, strict=True):
            np.testing.assert_allclose(variable.grad.data, expected, 1e-9, 1e-9)
    slope, w.grad = x.grad, None
    np.sum(slope**2).backward()
    np.testing.assert_allclose(w.grad.data, second, 1e-9, 1e-9)


@pytest.mark.parametrize("name", CALLS)
def test_a_small_call_gives_the_same_bits_before_and_after_it_is_traced(name):
    arrays, runs = [each.astype(np.float32) for each in inputs(37)], []
    for _ in range(5):
        x, w = map(bb.Variable, arrays)
        (y := CALLS[name](x, w)).backward()
        runs.append([y.data, x.grad.data, w.grad.data])
    np.testing.assert_equal(runs[-1], runs[0])


@pytest.mark.parametrize("size", [4, LARGE])
def test_unselected_elements_contribute_nothing_on_either_side(size):
    root = fused()(lambda x: np.sqrt(x) * 2)
    for _ in range(5):
        x = bb.Variable(np.resize([0.0, 4.0], size))
        np.where(x > 0, root(x), 0).sum().backward()
        np.testing.assert_array_equal(x.grad.data[:2], [0, 0.5])
        x.grad = None
        F.leaky_relu(np.sqrt(x))[1::2].sum().backward()
        np.testing.assert_array_equal(x.grad.data[:2], [0, 0.25])
    assert root(x).creator.primitive.name == "<lambda>"


@pytest.mark.parametrize("rows", ROWS)
def test_errors_are_the_usual_ones(rows):
    x, labels = inputs(rows)[0], np.zeros(rows, int)
    for _ in range(5):
        F.cross_entropy(x, labels)
        with pytest.raises(ValueError, match="labels of shape"):
            F.cross_entropy(x, labels[1:])
    with pytest.raises(IndexError, match="label 8"):
        F.cross_entropy(x, labels + 8)


def test_a_recurrent_layer_with_an_unused_result():
    bb.seed(0)
    layer, x = nn.LSTM(8, 64, dtype=np.float64), inputs(30)[0].reshape(10, 3, 8)
    expected = bb.grad(lambda x: layer(x)[1][1].sum())(x)
    layer(variable := bb.Variable(x))[1][1].sum().backward()
    np.testing.assert_allclose(variable.grad.data, expected.data, atol=1e-13)


@pytest.mark.parametrize("method", [optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta, optim.SGD])
def test_a_large_update_rounds_as_a_small_one(method):
    values, gradient = np.random.default_rng(0).normal(size=(2, LARGE)).astype(np.float32)
    large, small = bb.Parameter(values.copy()), bb.Parameter(values[:100].copy())
    optimizer = method([large, small], lr=0.01)
    for step in range(3):
        large.grad, small.grad, optimizer.lr = gradient + step, gradient[:100] + step, 0.01 / (1 + step)
        optimizer.step()
    np.testing.assert_array_equal(large.data[:100], small.data)


@pytest.mark.parametrize("rows", ROWS)
def test_a_loss_of_plain_arrays_is_a_scalar_at_any_size(rows):
    x = inputs(rows)[0]
    assert {type(F.mse_loss(x, x + 1)) for _ in range(4)} == {np.float64}


def test_settings_that_differ_in_the_sign_of_zero_are_told_apart():
    signed = fused()(lambda x, sign: np.copysign(x, sign))
    assert [signed(np.ones(1), sign)[0] for sign in [0.0] * 4 + [-0.0] * 4] == [1] * 4 + [-1] * 4


def test_large_calls_of_many_shapes_keep_little_memory_and_threads_take_turns_with_it():
    running = fused()(lambda x: x.cumsum(0).cumsum(1).sum(0))
    arrays = [np.random.default_rng(rows).normal(size=(rows, 1000)) for rows in range(1000, 1012)]
    running(arrays[0])
    tracemalloc.start()
    expected = list(map(running, arrays))
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 2 * arrays[0].nbytes
    np.testing.assert_allclose(expected, [x.cumsum(0).cumsum(1).sum(0) for x in arrays], atol=1e-6)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(running, arrays * 3)), expected * 3)


def test_large_layers_and_updates_stop_at_an_overflow_when_asked_to():
    huge = bb.Parameter(np.full((300, 300), 3e38, np.float32))
    optimizer = optim.SGD([huge], lr=2.0)
    huge.grad = 0
    optimizer.step()
    huge.grad = 3e38
    for operation in (optimizer.step, lambda: nn.functional.mse_loss(huge, -huge.data)):
        with np.errstate(over="raise"), pytest.raises(FloatingPointError):
            operation()


def test_a_large_big_endian_parameter_is_updated():
    parameter = bb.Parameter(np.ones((300, 300), ">f4"))
    parameter.grad = 1
    optim.SGD([parameter], lr=0.25).step()
    assert np.all(parameter.data == 0.75)
