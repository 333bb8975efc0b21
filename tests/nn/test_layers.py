"""Layers against SciPy, explicit loops and finite differences. tests/oracle compares them with PyTorch."""

import numpy as np
import pytest
from scipy import ndimage, signal, special, stats

import bibun as bb
from bibun import nn
from bibun.nn import functional as F


def first(result):
    return result[0] if isinstance(result, tuple) else result


def test_convolution_is_a_strided_correlation(run, rng):
    x, weight = rng.normal(size=(2, 4, 7, 8)), rng.normal(size=(6, 2, 3, 2))
    found = run(lambda x, weight: F.conv2d(x, weight, None, (2, 1), (1, 0), (1, 2), 2), x, weight)
    dilated = np.insert(weight, 1, 0, axis=3)
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)]).reshape(2, 2, 2, 9, 8)
    expected = [[signal.correlate(each[o // 3], dilated[o], "valid")[0, ::2] for o in range(6)] for each in padded]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_a_transposed_convolution_is_the_adjoint(rng):
    x, weight = rng.normal(size=(2, 4, 8, 7)), rng.normal(size=(6, 2, 3, 2))
    geometry = {"stride": (2, 3), "padding": (1, 0), "groups": 2}
    y = F.conv2d(x, weight, **geometry)
    probe, layer = rng.normal(size=y.shape), nn.ConvTranspose2d(6, 4, (3, 2), bias=False, dtype=float, **geometry)
    layer.load_state_dict({"weight": weight})
    assert np.vdot(layer(probe, x.shape).data, x) == pytest.approx(np.vdot(probe, y))


def test_pooling_matches_scipys_filters(run, rng):
    x = rng.normal(size=(2, 7, 9))
    largest = ndimage.maximum_filter(x, (1, 3, 3), mode="constant", cval=-np.inf)
    np.testing.assert_array_equal(run(nn.MaxPool2d(3, 2, 1), x), largest[:, ::2, ::2])
    mean = ndimage.uniform_filter(x, (1, 3, 3), mode="constant")
    np.testing.assert_allclose(run(nn.AvgPool2d(3, 2, 1), x), mean[:, ::2, ::2], atol=1e-12)
    assert run(nn.AdaptiveAvgPool1d(2), np.arange(5.0)[None]).tolist() == [[1, 3]]


def test_batch_norm_tracks_the_unbiased_statistics(run, rng):
    layer, x = nn.BatchNorm2d(2, eps=1e-300, momentum=None, dtype=float), rng.normal(3, 2, (4, 2, 3, 3))
    np.testing.assert_allclose(run(lambda x: layer(x).data, x), stats.zscore(x, (0, 2, 3)))
    np.testing.assert_allclose(layer.running_mean, x.mean((0, 2, 3)))
    np.testing.assert_allclose(layer.running_var, x.var((0, 2, 3), ddof=1))


def test_an_lstm_follows_its_equations(run, rng):
    layer, xs = nn.LSTM(2, 3, dtype=float), rng.normal(size=(4, 5, 2))
    w_ih, w_hh, b_ih, b_hh = layer.state_dict().values()
    h = c = np.zeros((5, 3))
    for x, found in zip(xs, run(lambda xs: layer(xs)[0].data, xs), strict=True):
        i, f, g, o = np.split(x @ w_ih.T + b_ih + h @ w_hh.T + b_hh, 4, axis=1)
        c = special.expit(f) * c + special.expit(i) * np.tanh(g)
        h = special.expit(o) * np.tanh(c)
        np.testing.assert_allclose(found, h)


def test_causal_attention_follows_its_equation(run, rng):
    q, k, v = rng.normal(size=(3, 2, 5, 4))
    expected = special.softmax(np.where(np.tri(5), q @ k.swapaxes(1, 2) / 2, -np.inf), -1) @ v
    np.testing.assert_allclose(run(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), q, k, v), expected)


def test_weighted_cross_entropy_follows_its_equation(run, rng):
    x, labels, weight = rng.normal(size=(4, 3)), np.array([2, 0, -100, 2]), np.array([1.0, 2, 3])
    picked = special.log_softmax(x, 1)[[0, 1, 3], [2, 0, 2]]
    assert run(F.cross_entropy, x, labels, weight) == pytest.approx(-np.average(picked, weights=[3, 1, 3]))


def test_embedding_adds_the_gradients_of_repeats_and_skips_padding():
    layer = nn.Embedding.from_pretrained(np.eye(3), freeze=False, padding_idx=0)
    rows = layer(bb.Variable(np.array([0, 2, 2], np.uint8)))
    rows.sum().backward()
    assert np.array_equal(rows.data, F.one_hot([0, 2, 2]))
    assert layer.weight.grad.data[:, 0].tolist() == [0, 0, 2]


LAYERS = {
    "linear": (lambda: nn.Linear(3, 2), (2, 3)),
    "convolution": (lambda: nn.Conv2d(2, 2, 2, 2, 1, groups=2, padding_mode="reflect"), (1, 2, 3, 3)),
    "transposed": (lambda: nn.ConvTranspose2d(2, 1, 3, 2, 1, 1), (1, 2, 2, 2)),
    "max pool": (lambda: nn.MaxPool2d(3, 2, 1), (1, 4, 4)),
    "average pool": (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), (1, 4, 4)),
    "adaptive pool": (lambda: nn.AdaptiveAvgPool2d(2), (1, 3, 5)),
    "batch norm": (lambda: nn.BatchNorm1d(2, track_running_stats=False), (4, 2)),
    "layer norm": (lambda: nn.Sequential(nn.LayerNorm(3), nn.RMSNorm(3)), (2, 3)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (1, 4, 2)),
    "activations": (lambda: nn.Sequential(nn.ELU(), nn.GELU(), nn.Softplus(), nn.SiLU(), nn.Softmax()), (2, 3)),
    "gates": (lambda: nn.Sequential(nn.Mish(), nn.Hardswish(), nn.GLU(), nn.InstanceNorm1d(2)), (2, 6)),
    "weight norm": (lambda: nn.utils.weight_norm(nn.Linear(3, 2)), (2, 3)),
    "spectral norm": (lambda: nn.utils.spectral_norm(nn.Linear(3, 2)).eval(), (2, 3)),
    "rnn": (lambda: nn.RNN(2, 2, 2), (3, 2)),
    "lstm": (lambda: nn.LSTM(2, 2, bidirectional=True), (3, 1, 2)),
    "gru": (lambda: nn.GRU(2, 2, batch_first=True), (1, 3, 2)),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 3, 0.0, "gelu"), (3, 4)),
}


@pytest.fixture(params=LAYERS)
def layer_and_input(request, rng):
    make, shape = LAYERS[request.param]
    return make(), rng.normal(size=shape)


def test_dtypes_follow_numpys_promotion(layer_and_input):
    layer, x = layer_and_input
    assert first(layer(x)).dtype == np.float64
    assert first(layer(x.astype(np.float32))).dtype == np.float32
    first(layer(bb.Variable(x))).sum().backward()
    assert all(parameter.grad.dtype == np.float32 for parameter in layer.parameters())


def test_layers_work_under_transforms_and_to_second_order(layer_and_input, rng):
    layer, x = layer_and_input
    layer.double().requires_grad_(False)
    direction, step = rng.normal(size=x.shape), 1e-6

    def score(x):
        return np.sin(first(layer(x))).sum()

    def difference(function):
        return np.asarray(function(x + step * direction) - function(x - step * direction)) / (2 * step)

    slope = bb.grad(score)
    assert np.vdot(np.asarray(slope(x)), direction) == pytest.approx(difference(score), rel=1e-5, abs=1e-8)
    curvature = bb.jvp(slope, (x,), (direction,))[1]
    np.testing.assert_allclose(np.asarray(curvature), difference(slope), rtol=1e-4, atol=1e-6)
    batched = bb.vmap(slope)(np.stack([x, direction]))
    np.testing.assert_allclose(np.asarray(batched), [np.asarray(slope(each)) for each in (x, direction)], atol=1e-10)
