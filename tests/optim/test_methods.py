"""NAdam, RAdam, Muon and L-BFGS against their equations. tests/oracle compares them with PyTorch."""

import numpy as np
import pytest
from scipy.optimize import rosen, rosen_der

import bibun as bb
from bibun import optim
from hunts.native import assert_native

START = np.array([[-1.2, 1.0, 0.3], [0.5, -0.4, 0.8]])


def valley(method, **settings):
    weight = bb.Parameter(START.copy())
    optimizer = method([weight], **settings)

    def closure():
        optimizer.zero_grad()
        x = weight.reshape(-1)
        loss = np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)
        loss.backward()
        return loss

    return weight, optimizer, closure


def test_nadam_follows_the_paper():
    weight, optimizer, closure = valley(optim.NAdam, momentum_decay=0.5)
    x, m, v, mu = START, 0, 0, 0.9 * (1 - 0.5 * 0.96 ** (np.arange(1, 8) * 0.5))
    for t in range(1, 6):
        optimizer.step(closure)
        g = weight.grad.data
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        ahead = mu[t] * m / (1 - mu[: t + 1].prod()) + (1 - mu[t - 1]) * g / (1 - mu[:t].prod())
        x = x - 2e-3 * ahead / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    np.testing.assert_allclose(weight.data, x, rtol=1e-12)


def test_radam_scales_its_steps_only_after_the_fifth():
    weight, moves = bb.Parameter(0.0), []
    optimizer = optim.RAdam([weight], lr=1)
    for _ in range(6):
        weight.data, weight.grad = np.zeros(()), np.array(50.0)
        optimizer.step()
        moves.append(-weight.item())
    length = 1999 - 12 * 0.999**6 / (1 - 0.999**6)
    assert moves == pytest.approx([50] * 5 + [np.sqrt((length - 4) * (length - 2) * 1999 / (1995 * 1997 * length))])


def test_muon_steps_along_the_orthogonal_factor_of_the_gradient():
    weight, optimizer, closure = valley(optim.Muon, lr=0.5, ns_coefficients=(1.5, -0.5, 0), ns_steps=25)
    optimizer.step(closure)
    left, _, right = np.linalg.svd(weight.grad.data, full_matrices=False)
    np.testing.assert_allclose(weight.data, START * 0.95 - 0.5 * left @ right)


def test_lbfgs_finds_a_minimum_with_a_compiled_closure():
    weight, optimizer, closure = valley(optim.LBFGS, max_iter=200, line_search_fn="strong_wolfe")
    fast = bb.compile(closure)
    assert optimizer.step(fast).item() == pytest.approx(rosen(START.ravel()))
    np.testing.assert_allclose(rosen_der(weight.data.ravel()), 0, atol=1e-3)
    assert_native(*fast.executables)


def test_a_line_search_backs_away_from_nan_and_takes_complex_numbers():
    z = bb.Parameter(np.array(0.1 + 0.2j))
    optimizer = optim.LBFGS([z], lr=50, max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        with np.errstate(invalid="ignore"):
            loss = -np.sqrt(1 - abs(z - 0.5j) ** 2)
        loss.backward()
        return loss

    optimizer.step(closure)
    assert z.item() == pytest.approx(0.5j, abs=1e-4)


METHODS = [
    (optim.NAdam, {}),
    (optim.RAdam, {"lr": 1e-4}),
    (optim.Muon, {}),
    (optim.LBFGS, {"max_iter": 2, "max_eval": 9, "history_size": 3, "line_search_fn": "strong_wolfe"}),
]


@pytest.mark.parametrize(("method", "settings"), METHODS)
def test_a_resumed_run_ends_where_an_unbroken_one_does(method, settings, tmp_path):
    weight, optimizer, closure = valley(method, **settings)
    for count in range(8):
        if count == 4:
            bb.save({"weight": weight.data, "optimizer": optimizer}, tmp_path / "run.safetensors")
        optimizer.step(closure)
    resumed, optimizer, closure = valley(method)
    saved = bb.load(tmp_path / "run.safetensors")
    resumed.data[...] = saved["weight"]
    optimizer.load_state_dict(saved["optimizer"])
    for _ in range(4):
        optimizer.step(closure)
    np.testing.assert_array_equal(resumed.data, weight.data)


@pytest.mark.parametrize(("method", "settings"), METHODS[2:])
def test_a_whole_compiled_step_follows_an_eager_one(method, settings):
    (eager, first, closure), (compiled, second, other) = (valley(method, **settings) for _ in range(2))
    fast = bb.compile(lambda: second.step(other))
    for _ in range(4):
        assert fast().item() == pytest.approx(first.step(closure).item())
    np.testing.assert_allclose(compiled.data, eager.data)


def test_a_sequence_of_schedules_resumes_from_last_epoch():
    def schedule(optimizer, **options):
        parts = [optim.lr_scheduler.LinearLR(optimizer), optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]
        return optim.lr_scheduler.SequentialLR(optimizer, parts, [3], **options)

    unbroken = schedule(optimizer := valley(optim.SGD, lr=1)[1])
    for _ in range(5):
        unbroken.step()
    resumed = schedule(optimizer, last_epoch=4)
    assert (resumed.last_epoch, resumed.get_last_lr()) == (5, [0.25])


def test_mistakes_are_named():
    vector, (_, optimizer, closure) = bb.Parameter(np.zeros(3)), valley(optim.LBFGS, max_iter=2)
    with pytest.raises(ValueError, match=r"real matrices.*\(3,\)"):
        optim.Muon([vector])
    with pytest.raises(ValueError, match="one group"):
        optimizer.add_param_group({"params": [vector]})
    with pytest.raises(TypeError, match=r"step\(closure\)"):
        optimizer.step()
    with pytest.raises(ValueError, match="backward"):
        optimizer.step(lambda: 1.0)
    optimizer.step(closure)
    with pytest.raises(ValueError, match="for 6 numbers"):
        optim.LBFGS([vector]).load_state_dict(optimizer.state_dict())
