"""`checkpoint` and `trace`, which run a function's primitives again without its Python."""

import tracemalloc

import numpy as np
import pytest
from autodiff.differences import assert_close

import bibun as bb
from bibun import nn

X = np.array([0.3, 0.8, 1.1])


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpoint_reuses_draws_and_does_not_repeat_writes(compiled):
    def train(wrap):
        bb.seed(0)
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh(), nn.Linear(4, 1))
        forward = wrap(model)

        def step(x):
            model.zero_grad()
            (forward(x) ** 2).sum().backward()
            for p in model.parameters():
                p.data -= 0.01 * p.grad.data

        step = bb.compile(step) if compiled else step
        for _ in range(4):
            step(bb.random.random((6, 3), np.float32))
        return np.concatenate([np.ravel(x) for x in model.state_dict().values()])

    assert_close(train(bb.checkpoint), train(lambda f: f))


def test_checkpoint_keeps_no_intermediates():
    def deep(x):
        for _ in range(20):
            x = np.sin(x)
        return x

    x = bb.Variable(np.ones(20_000))

    def held(f):
        tracemalloc.start()
        y = f(x)
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return size / y.nbytes

    checkpointed = bb.checkpoint(deep)
    assert held(checkpointed) < 4 < 20 < held(deep)


def test_checkpoint_uses_the_values_of_the_forward_pass():
    w, scale = bb.Parameter(X.copy()), np.full(3, 2.0)
    y = bb.checkpoint(lambda x, power: (x * w * scale) ** power if x[0] > 0 else x)(X, 2)
    w.data[:] = scale[:] = 0
    y.backward()
    assert_close(w.grad.data, 8 * X**3)


def test_a_tape_is_defined_once_and_prints():
    calls = []

    def f(a, p, mode):
        calls.append(mode)
        return {"y": (a + p["b"]) * p["c"]}

    tape = bb.trace(f, 1.0, {"b": bb.Variable(X, name="bias"), "c": np.float32(2)}, "mode")
    assert_close(tape(123, {"c": 42.0, "b": np.full(3, 321)}, "mode")["y"], np.full(3, 18648))
    assert calls == ["mode"] and isinstance(tape, bb.Tape)
    assert str(tape).splitlines()[:3] == [
        "%0: float64[] = argument(a)",
        "%1: float64[3] = argument(bias)",
        "%2: float32[] = argument(p['c'])",
    ]
    assert "multiply" in str(tape)


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile])
def test_a_tape_follows_its_parameters(wrap):
    w, log_scale = bb.Parameter(X.copy()), bb.Parameter(0.0)
    tape = wrap(bb.trace(lambda x: (x @ w) * np.exp(log_scale), X))
    for _ in range(4):
        w.grad = log_scale.grad = None
        y = tape(2 * X)
        y.backward()
        assert_close([float(y), float(log_scale.grad)], [2 * X @ w.data * np.exp(log_scale.data)] * 2)
        assert_close(w.grad.data, 2 * X * np.exp(log_scale.data))
        w.data -= 0.1
        log_scale.data += 0.1


def test_a_tape_compiles():
    compiled = bb.compile(bb.grad(bb.trace(lambda x, k: (np.sin(x) * k).sum(), X, 1.0)))
    for k in (1.0, 2.0, 3.0):
        assert_close(compiled(k * X, k), k * np.cos(k * X))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: bb.trace(lambda x: x, X)(X[:2]), ValueError, r"x of shape \(3,\).*\(2,\)"),
        (lambda: bb.trace(np.sin, X.astype(np.float32))(X), TypeError, "float32.*float64"),
        (lambda: bb.trace(np.sin, 1)(0.5), TypeError, "int64.*float64"),
        (lambda: bb.trace(np.sin, X)(X, X), ValueError, "structure"),
        (lambda: bb.trace(lambda x, mode: x, X, "a")(X, "b"), ValueError, "'a', not 'b'"),
        (lambda: bb.trace(lambda x: x if x[0] > 0 else -x, X), bb.CompileError, "test_replays.py"),
        (lambda: bb.trace(lambda x: x + bb.random.random(), X), RuntimeError, "same numbers"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
