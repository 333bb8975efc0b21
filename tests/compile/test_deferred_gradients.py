"""A large weight gradient is not stored by a compiled step, but is right when it is read."""

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.capture.segments.deferring import Deferred


def training():
    bb.seed(0)
    model = nn.Sequential(nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 500))
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return model, step


def batch(seed, rows=8):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((rows, 600), np.float32), rng.integers(500, size=rows)


def test_it_is_the_gradient_of_the_last_call_whatever_has_changed_since():
    (model, step), (reference, eager) = training(), training()
    compiled = bb.compile(step)
    for seed, rows in enumerate([8, 8, 5, 8]):
        x, labels = batch(seed, rows)
        compiled(x, labels), eager(x, labels)
        assert type(model[0].weight._grad) is Deferred
        x[...] = 0
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            np.testing.assert_allclose(ours.grad.data, theirs.grad.data, rtol=1e-3, atol=1e-6)


def test_one_that_has_been_read_outlives_the_next_call():
    model, step = training()
    compiled = bb.compile(step)
    compiled(*batch(0))
    gradient = model[0].weight.grad
    before = gradient.data.copy()
    compiled(*batch(1))
    assert np.array_equal(gradient.data, before)


def test_an_eager_backward_adds_to_it():
    model, step = training()
    bb.compile(step)(*batch(0))
    reference, eager = training()
    eager(*batch(0))
    model[0].weight.sum().backward()
    np.testing.assert_allclose(model[0].weight.grad.data, reference[0].weight.grad.data + 1, rtol=1e-5)


def test_a_call_that_fails_leaves_the_gradients_of_the_call_before():
    (model, step), (reference, eager) = training(), training()
    compiled = bb.compile(step)
    compiled(*batch(0)), eager(*batch(0))
    x, labels = batch(1)
    with pytest.raises(IndexError):
        compiled(x, labels + 500)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        np.testing.assert_allclose(ours.grad.data, theirs.grad.data, rtol=1e-3, atol=1e-6)


def test_a_call_that_fails_late_leaves_stored_gradients_as_they_were():
    first, second, table = bb.Parameter(np.ones(3)), bb.Parameter(np.ones(5)), np.arange(4.0)

    @bb.compile
    def step(x, index):
        first.grad = None
        (np.sin(first) * x * 2).sum().backward()
        factor = table[index + first.grad.data.sum().astype(int)]
        second.grad = None
        (second * x * factor).sum().backward()

    step(np.array(1.0), np.array(0))
    with pytest.raises(IndexError):
        step(np.array(2.0), np.array(0))
    np.testing.assert_allclose([first.grad.data[0], second.grad.data[0]], [2 * np.cos(1), 3])


def test_a_call_that_fails_keeps_a_gradient_that_it_was_adding_to():
    weight = bb.Parameter(np.ones(3))
    accumulate = bb.compile(lambda index: weight[index].sum().backward())
    for _ in range(3):
        accumulate(np.array([1]))
    with pytest.raises(IndexError):
        accumulate(np.array([7]))
    assert weight.grad.data.tolist() == [0, 3, 0]
