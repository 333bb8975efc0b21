"""A module as a function of its state."""

import collections
import functools

import numpy as np
import pytest

import bibun as bb
from bibun import nn
from bibun.nn.module import may_hold_members


class Everything(nn.Module):
    """It reaches its parameters in every way that an attribute can."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(3, 3)
        self.tied = self.first
        self.blocks = [{"recomputed": bb.checkpoint(nn.Linear(3, 3))}, (bb.compile(nn.Linear(3, 3)),)]
        self.gains = nn.ParameterList([np.ones(3), np.full(3, 0.5)])
        self.shifts = [nn.Parameter(np.ones(3))]
        self.scale = nn.Parameter(np.array(2.0))
        self.scaled = lambda x: x * self.scale
        self.shifted = functools.partial(self.shift, 0)

    def shift(self, at, x):
        return x + self.shifts[at]

    def forward(self, x, power=2):
        x = self.blocks[1][0](self.blocks[0]["recomputed"](np.tanh(self.tied(self.first(x)))))
        for gain in self.gains:
            x = x * gain
        return np.sum(self.shifted(self.scaled(x)) ** power) + sum(np.sum(p**2) for p in self.parameters())


@pytest.fixture
def model(rng):
    return Everything().double()


def state_of(model):
    return {key: p.data.copy() for key, p in model.named_parameters()}


def test_the_gradient_is_that_of_backward(model, run, rng):
    x, other = rng.normal(size=(4, 3)), Everything().double()
    other.scale.data[...], other.shifts[0].data[...], other.gains[1].data[...] = 3, 4, 5
    (expected := other(x)).backward()
    before = dict(model.named_parameters())
    value, slopes = run(bb.value_and_grad(lambda state, x: nn.functional_call(model, state, x)), state_of(other), x)
    assert type(value) is np.ndarray and value == pytest.approx(expected.item())
    for key, p in other.named_parameters():
        np.testing.assert_allclose(slopes[key], p.grad.data, 1e-10)
    assert all(before[key] is p and p.grad is None for key, p in model.named_parameters())


def test_other_transforms(rng):
    models, x = [nn.Sequential(nn.Linear(3, 2), nn.Tanh()).double() for _ in range(3)], rng.normal(size=(4, 3))
    states = list(map(state_of, models))

    def predict(state, x):
        return nn.functional_call(models[0], state, (x,))

    stacked = {key: np.stack([state[key] for state in states]) for key in states[0]}
    np.testing.assert_allclose(bb.vmap(predict, (0, None))(stacked, x), [each(x).data for each in models])
    assert bb.gradcheck(predict, states[1], x, order=2)
    blocks = bb.jacobian(predict)(states[1], x)
    pushed = bb.jvp(lambda state: predict(state, x), (states[1],), (states[2],))[1]
    np.testing.assert_allclose(pushed, sum(np.tensordot(blocks[k], v, v.ndim) for k, v in states[2].items()))


def test_missing_keys_are_the_modules_own_and_given_buffers_are_updated():
    norm, x = nn.BatchNorm1d(2), np.array([[1, 2], [3, 6]], np.float32)
    buffers = {key: value.copy() for key, value in norm.named_buffers()}
    nn.functional_call(norm, ({"weight": np.ones(2, np.float32)}, buffers), x).sum().backward()
    assert buffers["running_mean"] == pytest.approx([0.2, 0.4]) and not norm.running_mean.any()
    assert norm.weight.grad is None and norm.bias.grad.tolist() == [2, 2]


def test_a_state_that_does_not_fit(model):
    x = np.ones(3)
    assert nn.functional_call(model, model.state_dict(), x, power=1) == pytest.approx(model(x, 1).item())
    for state, message in [({"frist.bias": x}, "frist"), ({"scale": x}, r"\(\).*\(3,\)")]:
        with pytest.raises(ValueError, match=message):
            nn.functional_call(model, state, x)
    with pytest.raises(ValueError, match=r"first\.weight and tied\.weight"):
        bb.grad(lambda state: nn.functional_call(model, state, x))(model.state_dict())


@pytest.mark.parametrize(
    "transform",
    [bb.grad, bb.jacobian, lambda f: lambda v: bb.jvp(f, (v,), (v,)), lambda f: bb.compile(bb.grad(f))],
)
@pytest.mark.parametrize("way", ["vector", "state"])
def test_copying_a_differentiated_value_into_parameters_is_refused(way, transform):
    layer = nn.Linear(2, 1, bias=False)
    before = layer.weight.tolist()

    def loss(v, cut=lambda v: v):
        if way == "vector":
            nn.utils.vector_to_parameters(cut(v), layer.parameters())
        else:
            layer.load_state_dict({"weight": cut(v)[None]})
        return v.sum()

    with pytest.raises(TypeError, match="functional_call"):
        transform(loss)(np.ones(2))
    assert layer.weight.tolist() == before
    bb.grad(loss)(np.ones(2), lambda v: v.detach())
    assert layer.weight.tolist() == [[1, 1]]


def test_which_containers_are_searched():
    loop = [1.0]
    loop.append(loop)
    for plain in ([], [0.5] * 9, {"loss": [(1, np.ones(2), bb.Variable(1.0))]}, loop, {"a"}, collections.deque("ab")):
        assert not may_hold_members(plain)
    for member in (nn.Parameter(1.0), nn.ReLU(), bb.checkpoint(nn.ReLU())):
        assert may_hold_members([0.5, {"deep": (loop, [member])}])
