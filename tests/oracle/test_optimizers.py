"""Optimizers, schedules and clipping against PyTorch's, eager and compiled."""

import numpy as np
import pytest
import torch

import bibun as bb
from bibun import optim
from bibun.nn import clipping

SHAPES = [(4, 3), (5,), (), (2, 1, 3)]
MODES = pytest.mark.parametrize("wrap", [lambda f: f, lambda f: bb.compile(f)], ids=["eager", "compiled"])


@pytest.fixture(autouse=True)
def exact_scalars():
    """PyTorch keeps NAdam's product of momenta in its default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def random_settings(name, rng):
    def maybe(low, high):
        return float(rng.uniform(low, high)) if rng.random() < 0.6 else 0.0

    def flag():
        return bool(rng.random() < 0.5)

    eps, betas = float(10 ** rng.uniform(-8, -2)), (maybe(0.5, 0.95), float(rng.uniform(0.9, 0.999)))
    own = {
        "SGD": {"momentum": 0.8, "nesterov": True} if flag() else {"momentum": maybe(0.5, 1), "dampening": maybe(0, 1)},
        "Adam": {"betas": betas, "eps": eps, "amsgrad": flag(), "decoupled_weight_decay": flag()},
        "AdamW": {"betas": betas, "eps": eps, "amsgrad": flag()},
        "NAdam": {"betas": betas, "eps": eps, "momentum_decay": maybe(0, 0.5), "decoupled_weight_decay": flag()},
        "RAdam": {"betas": betas, "eps": eps, "decoupled_weight_decay": flag()},
        "RMSprop": {"alpha": betas[1], "eps": eps, "momentum": maybe(0.3, 0.9), "centered": flag()},
        "Adagrad": {"lr_decay": maybe(0, 0.3), "eps": eps, "initial_accumulator_value": maybe(0, 1)},
        "Adadelta": {"rho": betas[1], "eps": eps},
    }[name]
    return {"lr": float(rng.uniform(0.001, 0.02)), "weight_decay": maybe(0, 0.3), "maximize": flag(), **own}


def twins(rng, dtype):
    values = [np.array(rng.normal(size=shape), dtype) for shape in SHAPES]
    return [bb.Parameter(value.copy()) for value in values], [torch.tensor(v, requires_grad=True) for v in values]


def grouped(parameters):
    return [{"params": parameters[:3]}, {"params": parameters[3:], "lr": 0.03}]


def make_step(parameters, optimizer, sin, before=lambda: None, after=lambda: None):
    def step(scale, skipped):
        optimizer.zero_grad()
        loss = sum((sin(p * scale) + p * p).sum() for index, p in enumerate(parameters) if index != skipped)
        loss.backward()
        result = before()
        optimizer.step()
        after()
        return result

    return step


def assert_same(ours, theirs, dtype=np.float64):
    tolerance = 2e-5 if dtype == np.float32 else 1e-10
    for own, their in zip(ours, theirs, strict=True):
        assert own.dtype == dtype
        np.testing.assert_allclose(own.data, their.detach().numpy(), rtol=tolerance, atol=tolerance)


@MODES
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "NAdam", "RAdam"])
def test_ten_updates(name, seed, wrap):
    rng = np.random.default_rng([seed, *name.encode()])
    dtype, settings = (np.float32, np.float64)[seed % 2], random_settings(name, rng) if seed else {}
    ours, theirs = twins(rng, dtype)
    own, their = (
        getattr(optim, name)(grouped(ours), **settings),
        getattr(torch.optim, name)(grouped(theirs), **settings),
    )
    steps = wrap(make_step(ours, own, np.sin)), make_step(theirs, their, torch.sin)
    for count in range(10):
        scale = float(rng.uniform(0.5, 2))
        for step, optimizer in zip(steps, (own, their), strict=True):
            step(scale, 1 if count in (0, 4, 5) else None)
            optimizer.param_groups[0]["lr"] *= 0.9
    assert_same(ours, theirs, dtype)
    saved = own.state_dict()["state"]
    for index, state in their.state_dict()["state"].items():
        for key, value in state.items():
            np.testing.assert_allclose(saved[index][key], value.numpy(), rtol=1e-3, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "NAdam", "RAdam"])
def test_a_run_begun_in_pytorch_goes_on(name):
    rng = np.random.default_rng(0)
    ours, theirs = twins(rng, np.float64)
    settings = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    own, their = getattr(optim, name)(ours), getattr(torch.optim, name)(theirs, lr=0.02, **settings)
    for _ in range(3):
        make_step(theirs, their, torch.sin)(1.0, None)
    for parameter, tensor in zip(ours, theirs, strict=True):
        parameter.data[...] = tensor.detach().numpy()
    saved = their.state_dict()
    saved["state"] = {i: {key: value.numpy() for key, value in state.items()} for i, state in saved["state"].items()}
    own.load_state_dict(saved)
    for _ in range(3):
        make_step(ours, own, np.sin)(1.0, None)
        make_step(theirs, their, torch.sin)(1.0, None)
    assert_same(ours, theirs)


@MODES
@pytest.mark.parametrize("name", ["NAdam", "RAdam", "Adagrad"])
def test_complex_parameters(name, wrap):
    start, settings = np.array([1 + 2j, -0.5j]), {"initial_accumulator_value": 0.5} if name == "Adagrad" else {}
    ours, theirs = [bb.Parameter(start.copy())], [torch.tensor(start, requires_grad=True)]
    for library, (z,), wrapped in ((optim, ours, wrap), (torch.optim, theirs, lambda f: f)):
        optimizer = getattr(library, name)([z], lr=0.05, **settings)

        def step(z=z, optimizer=optimizer):
            optimizer.zero_grad()
            (abs(z * z - 1) ** 2).sum().backward()
            optimizer.step()

        step = wrapped(step)
        for _ in range(8):
            step()
    assert_same(ours, theirs, np.complex128)


@MODES
@pytest.mark.parametrize("seed", range(6))
def test_muon(seed, wrap, monkeypatch):
    # PyTorch orthogonalizes in bfloat16, whose rounding would hide a mistake of a few percent.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    rng = np.random.default_rng(seed)
    values = [rng.normal(size=shape) for shape in [(4, 3), (2, 5), (3, 3), (6, 1)]]
    ours, theirs = [bb.Parameter(v.copy()) for v in values], [torch.tensor(v, requires_grad=True) for v in values]
    settings = {"lr": 0.02, "nesterov": seed % 2 == 0, "adjust_lr_fn": [None, "original", "match_rms_adamw"][seed % 3]}
    settings |= {"momentum": rng.random(), "weight_decay": rng.random(), "ns_steps": seed} if seed else {}
    own, their = optim.Muon(grouped(ours), **settings), torch.optim.Muon(grouped(theirs), **settings)
    for step in wrap(make_step(ours, own, np.sin)), make_step(theirs, their, torch.sin):
        for count in range(8):
            step(1.5, 1 if count == 3 else None)
    assert_same(ours, theirs)
    assert own.state_dict()["param_groups"] == their.state_dict()["param_groups"]
    for index, state in their.state_dict()["state"].items():
        assert state.keys() == own.state_dict()["state"][index].keys()


@pytest.mark.filterwarnings("ignore:Converting a tensor")
@MODES
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("seed", range(12))
def test_lbfgs_evaluates_the_same_points(seed, search, wrap):
    rng = np.random.default_rng(seed)
    settings = {"lr": [1, 0.01, 30][seed % 3] if search else 0.3, "max_iter": int(rng.integers(2, 7))}
    settings |= {"history_size": int(rng.integers(2, 9)), "max_eval": [None, 20][seed % 2], "line_search_fn": search}
    ours, theirs = twins(rng, np.float64)
    losses, states = [], []
    for library, parameters, sin in ((optim, ours, np.sin), (torch.optim, theirs, torch.sin)):
        optimizer, seen = library.LBFGS(parameters, **settings), []

        def evaluate(optimizer=optimizer, parameters=parameters, sin=sin):
            optimizer.zero_grad()
            loss = sum((sin(3 * p) + p**4).sum() for p in parameters[:3]) + (parameters[0].sum() - 1) ** 2
            loss.backward()
            return loss

        evaluate = wrap(evaluate) if library is optim else evaluate

        def closure(evaluate=evaluate, seen=seen):
            seen.append(evaluate().item())
            return seen[-1]

        losses.append([optimizer.step(closure) for _ in range(3)] + seen)
        states.append(optimizer.state_dict()["state"][0])
    np.testing.assert_allclose(*losses, rtol=1e-8)
    assert states[0].keys() == states[1].keys() - {"al"}
    assert (states[0]["n_iter"], states[0]["func_evals"]) == (states[1]["n_iter"], states[1]["func_evals"])
    for own, their in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own.data, their.detach().numpy(), rtol=1e-7)


SCHEDULES = [
    ("StepLR", {"step_size": 3, "gamma": 0.5}),
    ("ExponentialLR", {"gamma": 0.9}),
    ("CosineAnnealingLR", {"T_max": 20}),
    ("CosineAnnealingLR", {"T_max": 4, "eta_min": 1e-3}),
    ("CosineAnnealingLR", {"T_max": 1}),
    ("LambdaLR", {"lr_lambda": lambda step: 1 / (1 + step)}),
    ("MultiStepLR", {"milestones": [0, 3, 5, 5], "gamma": 0.5}),
    ("LinearLR", {}),
    ("LinearLR", {"start_factor": 1.0, "end_factor": 0.0, "total_iters": 9}),
    ("CosineAnnealingWarmRestarts", {"T_0": 4, "eta_min": 1e-3}),
    ("CosineAnnealingWarmRestarts", {"T_0": 1, "T_mult": 3}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 14}),
    ("OneCycleLR", {"max_lr": [0.1, 0.05], "epochs": 3, "steps_per_epoch": 5, "anneal_strategy": "linear"}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 15, "three_phase": True, "base_momentum": [0.7, 0.0]}),
    ("OneCycleLR", {"max_lr": 0.1, "total_steps": 15, "pct_start": 0.01, "cycle_momentum": False}),
]


@pytest.mark.parametrize("where", ["eager", "outside", "inside"])
@pytest.mark.parametrize("method", ["SGD", "Adam", "NAdam"])
@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
def test_schedules(name, settings, method, where):
    ours, theirs = twins(np.random.default_rng(1), np.float64)
    own, their = getattr(optim, method)(grouped(ours), lr=0.05), getattr(torch.optim, method)(grouped(theirs), lr=0.05)
    schedule = getattr(optim.lr_scheduler, name)(own, **settings)
    oracle = getattr(torch.optim.lr_scheduler, name)(their, **settings)
    step = make_step(ours, own, np.sin, after=schedule.step if where == "inside" else lambda: None)
    step = step if where == "eager" else bb.compile(step)
    for _ in range(14):
        step(1.0, None)
        if where != "inside":
            schedule.step()
        make_step(theirs, their, torch.sin, after=oracle.step)(1.0, None)
        assert schedule.get_last_lr() == pytest.approx(oracle.get_last_lr(), rel=1e-9, abs=1e-15)
    assert schedule.last_epoch == 14
    assert_same(ours, theirs)


@pytest.mark.filterwarnings("ignore:Detected call")
@MODES
@pytest.mark.parametrize("first", range(11))
def test_schedules_in_sequence(first, wrap):
    parts, rates = [SCHEDULES[(first + 3 * turn) % 11] for turn in range(3)], []
    for library, parameters in zip((optim, torch.optim), twins(np.random.default_rng(0), float), strict=True):
        optimizer = library.SGD(grouped(parameters), lr=0.5)
        schedules = [getattr(library.lr_scheduler, name)(optimizer, **settings) for name, settings in parts]
        schedule = library.lr_scheduler.SequentialLR(optimizer, schedules, [4, 11])
        step = wrap(schedule.step) if library is optim else schedule.step
        rates.append([schedule.get_last_lr(), *(step() or schedule.get_last_lr() for _ in range(18))])
    np.testing.assert_allclose(*rates, atol=1e-15)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(("name", "settings"), SCHEDULES[:9])
def test_schedules_that_start_from_last_epoch(name, settings):
    rates = []
    for library, parameters in zip((optim, torch.optim), twins(np.random.default_rng(0), float), strict=True):
        optimizer = library.SGD([{"params": parameters, "initial_lr": 1.0}], lr=0.5)
        schedule = getattr(library.lr_scheduler, name)(optimizer, last_epoch=2, **settings)
        rates.append(schedule.get_last_lr())
        for _ in range(4):
            schedule.step()
            rates[-1] += schedule.get_last_lr()
    assert rates[0] == pytest.approx(rates[1])


@MODES
@pytest.mark.parametrize(
    ("name", "arguments"),
    [("clip_grad_norm_", (bound, order)) for bound in (0.5, 100.0) for order in (1, 2, 3.5, np.inf)]
    + [("clip_grad_value_", (0.7,))],
)
def test_clipping(name, arguments, wrap):
    ours, theirs = twins(np.random.default_rng(2), np.float32)
    own = wrap(make_step(ours, optim.SGD(ours, 0.1), np.sin, lambda: getattr(clipping, name)(ours, *arguments)))
    clip = getattr(torch.nn.utils, name)
    their = make_step(theirs, torch.optim.SGD(theirs, 0.1), torch.sin, lambda: clip(theirs, *arguments))
    for _ in range(4):
        norm, expected = own(1.5, 1), their(1.5, 1)
        assert norm is expected is None or float(norm) == pytest.approx(float(expected), rel=1e-5)
    assert_same(ours, theirs, np.float32)


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("settings", [{}, {"cooldown": 2, "min_lr": 0.01}, {"threshold_mode": "abs", "eps": 0.01}])
def test_plateaus(mode, settings):
    rng, rates = np.random.default_rng(0), []
    metrics = rng.normal(size=60).cumsum().tolist()
    for library, parameters in zip((optim, torch.optim), twins(rng, float), strict=True):
        optimizer = library.SGD(parameters, lr=0.5)
        schedule = library.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.5, 2, 0.2, **settings)
        rates.append([schedule.step(metric) or optimizer.param_groups[0]["lr"] for metric in metrics])
    assert rates[0] == rates[1]
    assert rates[0][-1] < 0.5
