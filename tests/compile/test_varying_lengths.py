"""Arguments whose lengths keep varying share one trace."""

import copy
import math
import threading

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim, profiling
from bibun.capture.segments import shared_plans
from bibun.nn import functional as F
from hunts.native import assert_native
from hunts.sizes import examine, leaves, poisoned_padding

LENGTHS = (17, 18, 19, 21, 23, 22)
pytestmark = pytest.mark.usefixtures("_poisoned")


@pytest.fixture
def _poisoned():
    with poisoned_padding():
        yield


def traces(compiled):
    return len(compiled._tree.roots)


def compare(make, data, lengths=LENGTHS):
    """Results, and what became of the arguments."""
    bb.random.seed(0)
    eager = make()
    bb.random.seed(0)
    compiled = bb.compile(make())
    for n in lengths:
        outcomes = []
        for function in (eager, compiled):
            bb.random.seed(n)
            arguments = data(np.random.default_rng(n), n)
            outcomes.append(leaves([function(*arguments), arguments]))
        for wanted, found in zip(*outcomes, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-7, atol=1e-10, strict=True)
    assert_native(*compiled.executables)
    return compiled


def vector(rng, n):
    return (rng.standard_normal(n),)


def smoothed(x):
    y, level = np.zeros_like(x), 0.0
    for i in range(len(x)):
        y[i] = level = 0.9 * level + np.sin(x[i])
    return y


def downwards(x):
    i, total = len(x) - 1, 0.0
    while i >= 0:
        total, i = total / 2 + x[i], i - 1
    return total


def in_place(x):
    x[1:] += x[:-1] * 2
    return len(x), x.shape, x[::2]


@pytest.mark.parametrize(
    "function",
    [
        smoothed,
        downwards,
        in_place,
        bb.grad(lambda x: np.sum(smoothed(x) ** 2)),
        lambda x: (x.mean(), x.var(ddof=1), x.argmax(), np.sort(x), math.sqrt(len(x)), x[x > 0].mean()),
        lambda x: np.outer(x, np.linspace(0, 1, x.size)) + np.eye(len(x)) + np.arange(len(x), 0, -1),
        lambda x: (x.shape == (5,), 100 - len(x), len(x) ** 2, len(x) ** -0.5, np.float32(len(x)), np.roll(x, len(x))),
        lambda x: np.outer(x, x[:3]).T.ravel(),
        lambda x: (bb.random.choice(x, 3), bb.random.binomial(1, 5 / len(x), len(x)), bb.random.random()),
        bb.grad(lambda x: np.sum(np.concatenate([x[::-1], [1.0], x[len(x) - 5 :]]).cumsum() ** 2)),
    ],
)
def test_plain_functions(function):
    assert traces(compare(lambda: function, vector)) == 3


def training(layers, loss):
    def make():
        model = nn.ModuleList(layers(dtype=float))
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)

        def step(x, y):
            optimizer.zero_grad()
            (value := loss(*model, x, y)).backward()
            optimizer.step()
            return value

        return step

    return make


def by_hand(cell, x, y):
    state, outputs = np.zeros((3, 9)), []
    for row in x:
        outputs.append(state := cell(row, state))
    return F.mse_loss(np.stack(outputs), y)


def tagging(embedding, lstm, x, y):
    return F.cross_entropy(lstm(embedding(x))[0].reshape(-1, 10), y.ravel(), ignore_index=0)


MODELS = {
    "batches": (
        lambda **k: [nn.Sequential(nn.Linear(4, 8, **k), nn.BatchNorm1d(8, **k), nn.Dropout(0.2))],
        lambda net, x, y: F.cross_entropy(net(x), y),
        lambda rng, n: (rng.standard_normal((n, 4)), rng.integers(0, 8, n)),
    ),
    "recurrent layers": (
        lambda **k: [nn.Embedding(10, 8, **k), nn.LSTM(8, 5, batch_first=True, bidirectional=True, **k)],
        tagging,
        lambda rng, n: tuple(rng.integers(0, 10, (2, 3, n))),
    ),
    "a cell in a loop": (
        lambda **k: [nn.GRUCell(8, 9, **k)],
        by_hand,
        lambda rng, n: (rng.standard_normal((n, 3, 8)), rng.standard_normal((n, 3, 9))),
    ),
    "attention": (
        lambda **k: [nn.Linear(4, 4, **k)],
        lambda net, x, y: F.mse_loss(F.scaled_dot_product_attention(net(x), x, x, is_causal=True).max(1), y),
        lambda rng, n: (rng.standard_normal((2, n, 4)), rng.standard_normal((2, 4))),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_steps(name):
    layers, loss, data = MODELS[name]
    assert traces(compare(training(layers, loss), data)) == 3


def test_backward_passes_through_a_compiled_module():
    gru = nn.GRU(3, 4, dtype=float)
    compiled = bb.compile(twin := copy.deepcopy(gru))
    for n in LENGTHS:
        gradients = []
        for function, module in ((gru, gru), (compiled, twin)):
            x = bb.Variable(np.random.default_rng(n).standard_normal((n, 2, 3)), requires_grad=True)
            module.zero_grad()
            np.sum(function(x)[n % 2] ** 2).backward()
            gradients.append(leaves([x.grad, *(each.grad for each in module.parameters())]))
        for wanted, found in zip(*gradients, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, strict=True)
    assert traces(compiled) == 3


def test_a_choice_by_length_is_made_for_each_call():
    compiled = compare(lambda: lambda x: x * 2 if len(x) < 20 else x[: len(x) // 2], vector, (*LENGTHS, 12, 40, 19, 20))
    assert traces(compiled) == 4


def test_short_lengths_do_not_stop_a_loop_from_sharing():
    assert traces(compare(lambda: smoothed, vector, range(1, 14))) < 5


def test_a_number_made_from_a_length_does_not_wrap_round():
    compare(lambda: lambda x: x * (len(x) * 2**58 / 3), vector, (*LENGTHS, 40))


def test_a_reshape_that_is_returned_with_its_base_is_a_view():
    compiled = bb.compile(lambda x: ((y := np.outer(x, x)).ravel(), y))
    assert all(np.shares_memory(*compiled(np.ones(n))) for n in LENGTHS[:4])


def test_a_length_of_one_is_still_broadcast():
    lengths = [(5, 5), (6, 6), (7, 7), (8, 8), (1, 1), (9, 1), (0, 0)]
    compiled = bb.compile(lambda x, y: (x + y).sum())
    assert [compiled(np.ones(n), np.ones(m)) for n, m in lengths] == [2 * n for n, _ in lengths]
    with pytest.raises(ValueError, match=r"\(9,\) and \(10,\)"):
        compiled(np.ones(9), np.ones(10))


def test_an_index_in_the_padding_is_out_of_bounds():
    def bump(x, at):
        x[at] += 1

    compiled = bb.compile(bump)
    for n in LENGTHS:
        compiled(x := np.zeros(n), np.array([-1, 0]))
        assert x.tolist() == [1, *[0] * (n - 2), 1]
    with pytest.raises(IndexError, match="index 22 is out of bounds for an axis with size 22"):
        compiled(x, np.array([1, 22]))
    assert x.sum() == 2
    assert traces(compiled) == 3


def test_arguments_that_come_to_overlap():
    def shift(target, source):
        target += source
        return source.sum()

    compiled = bb.compile(shift)
    for n in LENGTHS:
        assert compiled(np.ones(n), np.ones(n)) == n
    x = np.ones(21)
    assert compiled(x[1:], x[:-1]) == 39


@pytest.mark.parametrize("function", [lambda x: f"{x.shape}", lambda x: {19: 1.0}.get(len(x), 0.0) + x.sum()])
def test_python_that_needs_the_length_gets_it(function):
    compiled = bb.compile(function)
    assert [compiled(np.ones(n)) for n in LENGTHS] == [function(np.ones(n)) for n in LENGTHS]


def test_a_handler_never_sees_a_size():
    def careful(x):
        try:
            return len(x).bit_length() + x.sum()
        except BaseException:
            return -1

    compiled = bb.compile(careful)
    assert [compiled(np.ones(n)) for n in LENGTHS] == [n + 5 for n in LENGTHS]


def test_a_count_of_examples_and_a_print(capsys):
    seen = {"examples": 0}

    @bb.compile
    def count(x):
        seen["examples"] += len(x)
        bb.debug_print("{}", x.shape)

    for n in LENGTHS:
        count(np.ones(n))
    assert (seen, type(seen["examples"])) == ({"examples": sum(LENGTHS)}, int)
    assert capsys.readouterr().out.split() == [f"({n},)" for n in LENGTHS]


def test_the_warning_says_why_lengths_cannot_share_code():
    compiled = bb.compile(lambda x: np.linalg.inv(np.outer(x, x) + np.eye(len(x))))
    with pytest.warns(RuntimeWarning, match="cannot share code, as"):
        for n in range(2, 12):
            compiled(np.ones(n))


def test_a_length_that_keeps_coming_gets_code_of_its_own(monkeypatch):
    monkeypatch.setattr(shared_plans, "_COMPILING", 10_000)
    compiled = compare(lambda: smoothed, vector)
    assert compiled.executables[0].tape.input_types[0].shape == (24,)
    x = np.arange(22.0)
    for _ in range(100):
        np.testing.assert_allclose(compiled(x), smoothed(x), rtol=1e-12)
    assert compiled.executables[0].tape.input_types[0].shape == (22,)
    assert traces(compiled) == 3


def test_a_profile_during_which_a_length_gets_code_of_its_own(monkeypatch):
    monkeypatch.setattr(profiling, "_SECONDS", math.inf)
    monkeypatch.setattr(profiling, "_MOST_CALLS", 100)
    monkeypatch.setattr(shared_plans, "_COMPILING", 30_000)
    compiled = compare(lambda: smoothed, vector)
    assert compiled.executables[0].tape.input_types[0].shape == (24,)
    assert bb.profile(compiled, np.ones(20)).rows
    assert compiled.executables[0].tape.input_types[0].shape == (20,)


def test_threads_with_different_lengths():
    compiled, wrong = compare(lambda: np.mean, vector), []

    def call(n):
        wrong.extend(n for _ in range(300) if compiled(np.arange(n * 1.0)) != (n - 1) / 2)

    threads = [threading.Thread(target=call, args=(n,)) for n in (5, 20, 21, 70)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert not wrong


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    assert not examine(seed).fault


def test_a_reshaped_slice_is_a_view_only_at_the_length_that_it_covers():
    def written(x):
        y = 2 * x
        y[:, :5].reshape(-1)[0] = 9
        return y.sum()

    compiled = bb.compile(written)
    for n in (8, 9, 7, 5, 10):
        assert compiled(np.ones((3, n))) == written(np.ones((3, n)))
