"""The book's programs on both devices."""

import numpy as np
import pytest

import bibun as bb
from bibun import dezero
from bibun.dezero import cuda, optimizers
from bibun.dezero import functions as F
from bibun.dezero import layers as L

DATA = [(x, n % 3) for n, x in enumerate(np.random.default_rng(0).random((12, 1, 4, 4), np.float32))]


class Net(dezero.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.out = L.Conv2d(2, 3, pad=1, nobias=True), L.BatchNorm(), L.Linear(3)

    def forward(self, x):
        return self.out(F.flatten(F.pooling(F.relu(self.norm(self.conv(x))), 2, 2)))


def trained(kind, moves, compiled=False):
    np.random.seed(0)
    model, loader, scores = Net(), dezero.DataLoader(DATA, 4), []
    optimizer = kind().setup(model)

    def step(x, t):
        y = model(x)
        loss = F.softmax_cross_entropy(y, t)
        model.cleargrads()
        loss.backward()
        optimizer.update()
        return loss, F.accuracy(y, t)

    for epoch, move in enumerate(moves):
        getattr(model, move)()
        getattr(loader, move)()
        run = bb.compile(step) if compiled and epoch else step
        scores += [[float(each.data) for each in run(x, t)] for x, t in loader]
        assert {each.device for each in model.params()} == {"cuda" if move == "to_gpu" else "cpu"}
    return model, scores


@pytest.mark.parametrize(
    ("kind", "moves", "compiled"),
    [
        (optimizers.SGD, ["to_gpu", "to_gpu"], False),
        (optimizers.Adam, ["to_gpu", "to_gpu"], True),
        (optimizers.MomentumSGD, ["to_cpu", "to_gpu", "to_cpu"], False),
    ],
)
def test_training_matches_the_cpu(kind, moves, compiled):
    (got, scores), (wanted, expected) = trained(kind, moves, compiled), trained(kind, ["to_cpu"] * len(moves))
    np.testing.assert_allclose(scores, expected, rtol=1e-4)
    for left, right in zip(got.params(), wanted.params(), strict=True):
        np.testing.assert_allclose(cuda.as_numpy(left), right.data, atol=1e-5)


def test_weights_load_onto_the_models_device(tmp_path):
    model, _ = trained(optimizers.SGD, ["to_gpu"])
    model.save_weights(tmp_path / "net")
    fresh = Net()
    fresh.to_gpu()
    fresh.load_weights(tmp_path / "net")
    for left, right in zip(fresh.params(), model.params(), strict=True):
        assert left.device == right.device == "cuda"
        np.testing.assert_array_equal(cuda.as_numpy(left), cuda.as_numpy(right))


def test_a_variable_moves_with_its_gradient():
    x = dezero.Variable(np.arange(3.0))
    (x * x).sum().backward()
    x.to_gpu()
    (x * cuda.as_cupy(np.ones(3))).sum().backward()
    assert x.device == x.grad.device == "cuda"
    x.to_cpu()
    np.testing.assert_array_equal(x.grad.data, [1, 3, 5])
    assert type(x.data) is type(x.grad.data) is np.ndarray


class Cube(dezero.Function):
    def forward(self, x):
        return cuda.get_array_module(x).power(x, 3)

    def backward(self, gy):
        return 3 * self.inputs[0] ** 2 * gy


def recurrent_losses(gpu):
    np.random.seed(0)
    model = dezero.models.Sequential(L.EmbedID(5, 3), L.LSTM(4), F.dropout, Cube(), L.Linear(2))
    optimizer = optimizers.Adam().setup(model)
    optimizer.add_hook(optimizers.WeightDecay(0.1))
    optimizer.add_hook(optimizers.ClipGrad(0.01))
    if gpu:
        model.to_gpu()
    losses = []
    for x, t in dezero.SeqDataLoader([(n % 5, n % 2) for n in range(6)], 2, gpu=gpu):
        loss = F.softmax_cross_entropy(model(x), t)
        model.cleargrads()
        loss.backward()
        loss.unchain_backward()
        optimizer.update()
        losses.append(float(loss.data))
    return losses


def test_a_recurrent_model_with_hooks_and_a_function_of_its_own():
    np.testing.assert_allclose(recurrent_losses(gpu=True), recurrent_losses(gpu=False), rtol=1e-6)


def test_gradient_check_works_on_the_card():
    assert dezero.utils.gradient_check(F.tanh, cuda.as_cupy(np.array([0.3, -1.0])))
