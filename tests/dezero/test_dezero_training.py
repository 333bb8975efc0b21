import copy
import pickle

import numpy as np
import pytest

import bibun as bb
import bibun.dezero.functions as F
import bibun.dezero.layers as L
from bibun import dezero
from bibun.dezero import Model, Parameter, Variable, optimizers
from bibun.dezero.models import MLP, VGG16, Sequential


def trainer(model, optimizer, loss_of=F.mean_squared_error):
    optimizer.setup(model)

    def step(x, t):
        loss = loss_of(model(x), t)
        model.cleargrads()
        loss.backward()
        optimizer.update()
        return loss

    return step


def both_ways(program):
    """Run a program eagerly and compiled, and give the eager numbers once the two have agreed."""
    results = []
    for decorator in (lambda f: f, bb.compile):
        np.random.seed(0)
        results.append(program(decorator))
    np.testing.assert_allclose(results[1], results[0], rtol=1e-3, atol=1e-5)
    return results[0]


def test_linear_regression():
    x = np.random.rand(50, 1)
    y = 5 + 2 * x + np.random.rand(50, 1)
    W, b = Variable(np.zeros((1, 1))), Variable(np.zeros(1))
    for _ in range(300):
        W.cleargrad(), b.cleargrad()
        F.mean_squared_error(y, F.matmul(x, W) + b).backward()
        W.data -= 0.5 * W.grad.data
        b.data -= 0.5 * b.grad.data
    assert [float(W), float(b)] == pytest.approx(np.polyfit(x[:, 0], y[:, 0], 1))


def test_the_sine_network_prints_the_books_number():
    def program(decorator):
        x = np.random.rand(100, 1)
        y = np.sin(2 * np.pi * x) + np.random.rand(100, 1)
        step = decorator(trainer(MLP((10, 1)), optimizers.SGD(0.2)))
        return [float(step(x, y)) for _ in range(100)]

    losses = both_ways(program)
    assert f"{losses[0]:.8f}" == "0.81651785" and losses[-1] < 0.4


def test_the_spiral_prints_the_books_number():
    def program(decorator):
        x, t = dezero.datasets.get_spiral()
        step = decorator(trainer(MLP((10, 3)), optimizers.SGD(1.0), F.softmax_cross_entropy))
        return [float(step(x[rows], t[rows]).data) for rows in np.random.permutation(300).reshape(10, 30)]

    assert f"{np.mean(both_ways(program)):.2f}" == "1.13"


@pytest.mark.parametrize("decorator", [lambda f: f, bb.compile])
def test_a_classifier_with_a_loader_dropout_and_saved_weights(decorator):
    def network():
        return Sequential(L.Linear(60), F.relu, lambda x: F.dropout(x, 0.1), L.Linear(3))

    bb.seed(0)
    model, data = network(), dezero.datasets.Spiral()
    step = decorator(trainer(model, optimizers.Adam(0.03), F.softmax_cross_entropy))
    loader, predict = dezero.DataLoader(data, 50), decorator(lambda x: model(x))
    for _ in range(40):
        for x, t in loader:
            step(x, t)
    assert not np.array_equal(predict(data.data).data, predict(data.data).data)
    model.save_weights("spiral.npz")
    (restored := network()).load_weights("spiral.npz")
    with dezero.test_mode(), dezero.no_grad():
        np.testing.assert_allclose(predict(data.data).data, restored(data.data).data, atol=1e-4)
        assert float(F.accuracy(restored(data.data), data.label)) > 0.9


def test_a_convolutional_network():
    def program(decorator):
        x, t = np.random.randn(8, 1, 6, 6).astype("f"), np.arange(8) % 2
        parts = L.Conv2d(3, 3, pad=1), L.BatchNorm(), F.relu, lambda x: F.pooling(x, 2, 2), L.Deconv2d(2, 2)
        model = Sequential(*parts, F.flatten, L.Linear(2))
        step = decorator(trainer(model, optimizers.MomentumSGD(0.05), F.softmax_cross_entropy))
        return [*model.l0(x).data.ravel()[:1], *(float(step(x, t)) for _ in range(15)), *model.l1.avg_var.data]

    numbers = both_ways(program)
    assert numbers[15] < numbers[1] / 3


@pytest.mark.parametrize(("cell", "length"), [(L.RNN, 3), (L.LSTM, 3), (L.RNN, 1)])
def test_truncated_backpropagation(cell, length):
    def program(decorator):
        batches = list(dezero.SeqDataLoader(dezero.datasets.SinCurve(), 30))
        model = Sequential(cell(6), L.Linear(1))
        optimizer = optimizers.Adam(0.03).setup(model)

        @decorator
        def step(chunk):
            loss = 0
            for x, t in chunk:
                loss += F.mean_squared_error(model(x), t)
            model.cleargrads()
            loss.backward()
            loss.unchain_backward()
            optimizer.update()
            return loss

        losses = []
        for _ in range(3):
            model.l0.reset_state()
            losses += [float(step(batches[start : start + length])) for start in range(0, 30, length)]
        assert model.l0.h.creator is None and copy.deepcopy(model).l0.h.shape == (30, 6)
        return losses

    losses = both_ways(program)
    assert losses[-1] < losses[0] / 5


def test_unchaining_cuts_state_that_a_compiled_call_left():
    def program(decorator):
        cell = L.LSTM(2, in_size=1)
        forward = decorator(lambda x: F.sum(cell(x)))
        for _ in range(2):
            loss = sum(forward(x) for x in np.random.randn(3, 1, 1))
            cell.cleargrads()
            loss.backward()
            loss.unchain_backward()
        return cell.x2u.W.grad.data

    assert both_ways(program).all()


def test_recurrent_layers_draw_in_the_books_order():
    lstm, rnn = L.LSTM(2), L.RNN(2, in_size=3)
    x = np.ones((1, 3))
    first, second = lstm(x), rnn(x)
    assert rnn.h2h.W.data is None
    rnn(x)
    np.random.seed(0)
    for layer in (lstm.h2f, lstm.h2i, lstm.h2o, lstm.h2u, rnn.x2h, lstm.x2f, lstm.x2i, lstm.x2o, lstm.x2u, rnn.h2h):
        np.testing.assert_allclose(layer.W.data, np.random.randn(*layer.W.shape) / np.sqrt(len(layer.W)), 1e-6)
    i, o, u = (x @ layer.W.data for layer in (lstm.x2i, lstm.x2o, lstm.x2u))
    np.testing.assert_allclose(first.data, np.tanh(np.tanh(u) / (1 + np.exp(-i))) / (1 + np.exp(-o)))
    np.testing.assert_allclose(second.data, np.tanh(x @ rnn.x2h.W.data))


def test_q_learning_with_a_copied_target_network():
    # A corridor of three cells. Action 1 moves right, and pays 1 at the end; action 0 stays.
    cells, actions = np.repeat(np.arange(3), 2), np.tile([0, 1], 3)
    done, states, after = cells + actions == 3, np.eye(4, dtype="f")[cells], np.eye(4, dtype="f")[cells + actions]

    def program(decorator):
        net = MLP((2,))
        optimizer = optimizers.SGD(1.0).setup(net)

        @decorator
        def step(target):
            best = target(after).max(axis=1)
            best.unchain()
            loss = F.mean_squared_error(net(states)[np.arange(6), actions], done + (1 - done) * 0.9 * best)
            net.cleargrads()
            loss.backward()
            optimizer.update()

        net(states)
        for _ in range(12):
            target = copy.deepcopy(net)
            target.cleargrads()
            for _ in range(15):
                step(target)
        assert target.l0.W.grad is None and target.layers[0] is target.l0 is not net.l0
        return net(states[::2]).data

    np.testing.assert_allclose(both_ways(program), [[0.729, 0.81], [0.81, 0.9], [0.9, 1]], atol=0.02)


def test_a_policy_gradient():
    class Policy(Model):
        def __init__(self):
            super().__init__()
            self.scores = L.Linear(3)

        def forward(self, state):
            return F.softmax(self.scores(state))

    policy, state = Policy(), np.ones((1, 1))
    optimizer = optimizers.Adam(0.1).setup(policy)
    for _ in range(40):
        loss = 0
        for _ in range(5):
            chances = policy(state)[0]
            action = np.random.choice(len(chances), p=chances.data)
            loss += -F.log(chances[action]) * (1.0 if action == 2 else -0.1)
        policy.cleargrads()
        loss.backward()
        optimizer.update()
    assert policy(state).data[0, 2] > 0.9


class Halving(optimizers.Optimizer):
    def update_one(self, param):
        param.data = param.data - param.grad.data / 2


def reference(name, w, steps):
    m = v = 0
    for t in range(1, steps + 1):
        g = 2 * w
        g = g + 0.1 * w
        g = g * min(1, 3 / (np.linalg.norm(g) + 1e-6))
        if name == "MomentumSGD":
            m = 0.9 * m - 0.01 * g
            w = w + m
        elif name == "AdaGrad":
            v = v + g * g
            w = w - 0.001 * g / (np.sqrt(v) + 1e-8)
        elif name == "AdaDelta":
            v = 0.95 * v + 0.05 * g * g
            change = np.sqrt((m + 1e-6) / (v + 1e-6)) * g
            m, w = 0.95 * m + 0.05 * change**2, w - change
        elif name == "Adam":
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
            w = w - 0.001 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(v) + 1e-8)
        else:
            w = w - (0.01 if name == "SGD" else 0.5) * g
    return w


@pytest.mark.parametrize("name", ["SGD", "MomentumSGD", "AdaGrad", "AdaDelta", "Adam", "Halving"])
@pytest.mark.parametrize("decorator", [lambda f: f, bb.compile])
def test_optimizers_and_hooks_follow_their_formulas(name, decorator):
    class Shared(dezero.Layer):
        def __init__(self):
            self.w = self.twin = Parameter(np.array([1e-7, -2.0]))
            self.frozen, self.unused = Parameter(np.array(1.0)), Parameter(np.array(1.0))

        def __call__(self, x):
            return F.sum(self.w * self.twin) * self.frozen

    model, optimizer = Shared(), getattr(optimizers, name, Halving)()
    for hook in (optimizers.FreezeParam(model.frozen), optimizers.WeightDecay(0.1), optimizers.ClipGrad(3)):
        optimizer.add_hook(hook)
    step = decorator(trainer(model, optimizer, lambda y, t: y))
    for _ in range(4):
        step(None, None)
    np.testing.assert_allclose(model.w.data, reference(name, np.array([1e-7, -2.0]), 4), rtol=1e-9)
    assert model.frozen.data == model.unused.data == 1


def test_a_compiled_step_follows_changes_and_users_own_parts():
    class Softsign(dezero.Function):
        def forward(self, x):
            return x / (1 + abs(x))

        def backward(self, gy):
            return gy * (1 - abs(self.outputs[0]())) ** 2

    class Scale(dezero.Layer):
        def __init__(self):
            super().__init__()
            self.s = Parameter(None)

        def forward(self, x):
            if self.s.data is None:
                self.s.data = np.random.randn(x.shape[1])
            return Softsign()(x * self.s) * (2 if dezero.Config.train else 1)

    def program(decorator):
        model, optimizer = Sequential(L.EmbedID(4, 3), Scale(), L.Linear(1)), optimizers.SGD(0.1)
        step, x, t = decorator(trainer(model, optimizer)), Variable(np.arange(4)), Variable(np.ones((4, 1)))
        losses = []
        for turn in range(10):
            optimizer.lr *= 0.9
            with dezero.using_config("train", turn % 3 > 0):
                losses.append(float(step(x, t)))
            if turn == 2:
                model.save_weights("early")
            if turn == 6:
                model.load_weights("early")
        return losses

    losses = both_ways(program)
    assert losses[7] == pytest.approx(losses[3], abs=1) and losses[-1] < losses[0]


def test_weight_files_go_both_ways_and_bad_ones_change_nothing():
    good = {"l0/W": np.ones((2, 3), "f"), "l0/b": np.ones(3, "f"), "l1/W": np.ones((3, 1), "f"), "l1/b": np.ones(1)}
    model = MLP((3, 1))
    bad_files = {
        r"l1/W has shape \(3, 2\), expected \(any, 1\)": good | {"l1/W": np.ones((3, 2))},
        "l1/b is missing": {key: good[key] for key in list(good)[:3]},
        "never unpickles": good | {"l1/b": np.array(None)},
    }
    for message, arrays in bad_files.items():
        np.savez("bad.npz", **arrays)
        with pytest.raises(ValueError, match=message):
            model.load_weights("bad.npz")
        assert model.l0.W.data is None and not model.l0.b.data.any()
    model.save_weights("unset.npz")
    model.load_weights("unset.npz")
    assert model.l0.W.data is None
    np.savez_compressed("good.npz", **good)
    model.load_weights("good.npz")
    model.save_weights("again.npz")
    with np.load("again.npz") as saved:
        assert set(saved) == set(good) and all(np.array_equal(saved[key], good[key]) for key in good)


def test_vgg16_has_the_books_names_and_preprocessing():
    from PIL import Image

    model = VGG16()
    assert len(list(model.params())) == 32 and model.conv5_3.out_channels == 512 and model.fc8.out_size == 1000
    x = VGG16.preprocess(Image.new("RGB", (5, 7), (10, 20, 30)), (32, 32))
    np.testing.assert_allclose(x[:, 0, 0], [30 - 103.939, 20 - 116.779, 10 - 123.68], 1e-6)
    for name, layer in vars(model).items():
        if name != "fc8":
            setattr(model, name, L.Linear(4) if name.startswith("fc") else L.Conv2d(2, 3, pad=layer.pad))
    assert model(x[None]).shape == (1, 1000) and model.fc6.W.shape == (2, 4)


@pytest.mark.parametrize("read_first", [True, False])
def test_a_hidden_layers_output_gets_its_gradient_as_in_grad_cam(read_first):
    np.random.seed(0)
    model, x = MLP((4, 3), activation=F.relu), np.random.randn(2, 5)
    score = model(x)[0, 1]
    hidden = model.l0.outputs[0]() if read_first else None
    score.backward(retain_grad=True)
    hidden = model.l0.outputs[0]() if hidden is None else hidden
    assert model.l0.inputs[0]() is x
    np.testing.assert_allclose(hidden.data, x @ model.l0.W.data)
    np.testing.assert_allclose(hidden.grad.data[0], (hidden.data[0] > 0) * model.l1.W.data[:, 1])


def test_a_layer_keeps_no_more_than_its_last_recorded_call():
    alive, earlier = [], []
    model = Sequential(lambda x: alive.append([each() is not None for each in earlier]) or x, L.Linear(2), F.tanh)
    x = np.ones((1, 3), np.float32)
    model(x)
    earlier += model.l1.outputs
    with dezero.no_grad():
        model(x)
    assert alive[-1] == [False] and model.l1.outputs[0]() is None
    model(x)
    assert not hasattr(copy.deepcopy(model).l1, "outputs") and not hasattr(
        pickle.loads(pickle.dumps(model.l1)), "inputs"
    )


def test_a_compiled_call_leaves_no_stale_outputs_and_a_model_may_use_the_name():
    model, x = MLP((2, 2)), np.ones((1, 3), np.float32)
    model.outputs = own = L.Linear(1)
    fast = bb.compile(model)
    for _ in range(3):
        model(x), fast(x)
    assert model.outputs is own
    with pytest.raises(AttributeError, match="not compiled"):
        model.l0.outputs  # noqa: B018
