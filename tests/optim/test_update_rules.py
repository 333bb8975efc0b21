"""Each optimizer's options against its published rule, written out for one array."""

import copy

import numpy as np
import pytest

import bibun as bb
from bibun import optim
from bibun.nn.clipping import clip_grad_norm_

RATE, EPS = 0.1, 1e-3
# They shrink, so that the largest average of their squares is not the latest.
GRADIENTS = np.random.default_rng(0).normal(size=(6, 3)) * 0.3 ** np.arange(6)[:, None]


def nesterov(velocity=0):
    for g in GRADIENTS:
        velocity = 0.8 * velocity + g
        yield g + 0.8 * velocity


def dampened():
    yield (velocity := GRADIENTS[0])
    for g in GRADIENTS[1:]:
        yield (velocity := 0.8 * velocity + 0.7 * g)


def amsgrad(mean=0, square=0, largest=0):
    for t, g in enumerate(GRADIENTS, 1):
        mean, square = 0.9 * mean + 0.1 * g, 0.5 * square + 0.5 * g**2
        largest = np.maximum(largest, square)
        yield mean / (1 - 0.9**t) / (np.sqrt(largest / (1 - 0.5**t)) + EPS)


def rmsprop(centered, momentum, mean=0, square=0, velocity=0):
    for g in GRADIENTS:
        mean, square = 0.7 * mean + 0.3 * g, 0.7 * square + 0.3 * g**2
        yield (velocity := momentum * velocity + g / (np.sqrt(square - centered * mean**2) + EPS))


def adagrad(total=0.2):
    for t, g in enumerate(GRADIENTS):
        total = total + g**2
        yield g / (np.sqrt(total) + EPS) / (1 + 0.4 * t)


def adadelta(square=0, change_square=0):
    for g in GRADIENTS:
        square = 0.7 * square + 0.3 * g**2
        yield (change := g * np.sqrt((change_square + EPS) / (square + EPS)))
        change_square = 0.7 * change_square + 0.3 * change**2


def decayed(sign, value=1):
    for g in GRADIENTS:
        yield (direction := sign * g + 0.5 * value)
        value = value - RATE * direction


def decoupled(value=1):
    for g in GRADIENTS:
        yield (direction := g / (abs(g) + EPS) + 0.5 * value)
        value = value - RATE * direction


RULES = {
    "nesterov": (optim.SGD, {"momentum": 0.8, "nesterov": True}, nesterov()),
    "dampening": (optim.SGD, {"momentum": 0.8, "dampening": 0.3}, dampened()),
    "weight decay": (optim.SGD, {"weight_decay": 0.5}, decayed(1)),
    "maximize": (optim.SGD, {"weight_decay": 0.5, "maximize": True}, decayed(-1)),
    "amsgrad": (optim.Adam, {"betas": (0.9, 0.5), "eps": EPS, "amsgrad": True}, amsgrad()),
    "adamw": (optim.AdamW, {"betas": (0.0, 0.0), "eps": EPS, "weight_decay": 0.5}, decoupled()),
    "rmsprop": (optim.RMSprop, {"alpha": 0.7, "eps": EPS}, rmsprop(False, 0)),
    "centered": (optim.RMSprop, {"alpha": 0.7, "eps": EPS, "centered": True, "momentum": 0.6}, rmsprop(True, 0.6)),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.4, "initial_accumulator_value": 0.2, "eps": EPS}, adagrad()),
    "adadelta": (optim.Adadelta, {"rho": 0.7, "eps": EPS}, adadelta()),
}
PATHS = {name: 1 - RATE * np.cumsum(list(directions), axis=0) for name, (_, _, directions) in RULES.items()}


@pytest.mark.parametrize("wrap", [lambda step: step, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", RULES)
def test_steps_follow_the_rule(name, wrap):
    method, settings, _ = RULES[name]
    parameter = bb.Parameter(np.ones(3))
    optimizer = method([parameter], lr=RATE, **settings)

    @wrap
    def step(gradient):
        optimizer.zero_grad()
        (parameter @ gradient).backward()
        optimizer.step()

    for gradient, expected in zip(GRADIENTS, PATHS[name], strict=True):
        step(gradient)
        np.testing.assert_allclose(parameter.data, expected, rtol=1e-12)


@pytest.mark.parametrize(("order", "norm"), [(1, 7), (2, 5), (np.inf, 4)])
def test_clipping_leaves_a_short_gradient_as_it_is(order, norm):
    parameter = bb.Parameter(np.zeros(2))
    parameter.grad = np.array([3.0, -4.0])
    assert clip_grad_norm_(parameter, 10, order) == norm
    assert parameter.grad.tolist() == [3, -4]


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam, optim.AdamW, optim.RMSprop, optim.Adagrad, optim.Adadelta])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_native_eager_updates_give_numpys_bits(kind, dtype):
    """A subclass's `update` stays in NumPy. One gradient stops, so that its averages decay to subnormals."""

    class InNumPy(kind):
        def update(self, *arguments):
            super().update(*arguments)

    def run(kind):
        rng = np.random.default_rng(0)
        parameters = [bb.Parameter(rng.standard_normal(shape).astype(dtype)) for shape in [(), (5, 3), (7,)]]
        optimizer = kind(parameters, lr=0.01, weight_decay=0)
        for step in range(260):
            for parameter in parameters:
                parameter.grad = np.asarray(rng.standard_normal(parameter.shape[::-1])).T
            parameters[2].grad = np.finfo(dtype).tiny * (step < 60)
            if step == 70:
                parameters[0].grad = None
            if step in (100, 180):
                optimizer.param_groups[0].update(
                    {"maximize": True} if step == 100 else {"weight_decay": 0.1, "lr": 0.02}
                )
            optimizer.step()
        return [each.data for each in parameters], optimizer.state_dict()["state"], optimizer

    *native, optimizer = run(kind)
    assert len(optimizer._updates._compiled) == 3
    np.testing.assert_equal(native, list(run(InNumPy)[:2]))
    assert not copy.deepcopy(optimizer)._updates._compiled


@pytest.mark.parametrize("wrap", [lambda step: step, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("size", [3, 70_000])
@pytest.mark.parametrize("name", ["nesterov", "amsgrad", "centered", "adadelta"])
def test_moments_that_decay_become_zero_and_never_subnormal(name, size, wrap):
    """A subnormal parameter is not the optimizer's own, and stays as it is."""
    method, settings, _ = RULES[name]
    tiny = np.finfo(np.float32).tiny
    parameter = bb.Parameter(np.full(size, tiny / 4, np.float32))
    optimizer = method([parameter], lr=0, **settings)
    moments = [each for key, each in optimizer.state[parameter].items() if key != "max_exp_avg_sq"]
    for moment in moments:
        moment[...] = 2 * tiny

    @wrap
    def step():
        optimizer.zero_grad()
        (parameter * 0).sum().backward()
        optimizer.step()

    for _ in range(8):
        step()
        assert all(((moment == 0) | (moment >= tiny)).all() for moment in moments)
    assert not np.any(moments) and (parameter.data == tiny / 4).all()
