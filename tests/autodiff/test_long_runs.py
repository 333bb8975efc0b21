"""What lasts beyond one operation or one call: arrays filled in a loop, state on a Function, pickled transforms."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.special

import bibun as bb

generator = np.random.default_rng(0)


def opaque(x):
    """SciPy's `struve` has no rule, so no transform can trace it."""
    return scipy.special.struve(0, x)


def history(start, steps):
    rows = np.zeros((steps, len(start)), like=start)
    rows[0] = start
    for n in range(1, steps):
        rows[n, 1:] = np.sin(rows[n - 1, 1:]) + 0.1 * rows[n - 1, :-1] ** 2
        rows[n, 0] = rows[n, -1] * rows[0, 0]
    return rows


def test_an_array_that_is_filled_in_a_loop_has_the_right_derivatives():
    assert bb.gradcheck(lambda x: history(x, 6), np.array([0.3, 0.5, 0.2]))
    assert bb.gradcheck(lambda x: np.sum(history(x, 6) ** 2), np.array([0.3, 0.5, 0.2]), order=2)
    x, seed = bb.Variable([0.3, 0.5, 0.2]), np.ones((6, 3))
    rows = history(x, 6)
    rows.grad = seed
    rows.backward()
    rows.backward()
    pushed = bb.jvp(lambda x: history(x, 6).sum(), (x.data,), (np.ones(3),))[1]
    assert x.grad.data.sum() == pytest.approx(2 * pushed)
    assert (seed == 1).all()


def test_filling_an_array_does_not_copy_it():
    start = bb.Variable(np.full(5000, 0.1))
    tracemalloc.start()
    try:
        rows = history(start, 50)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * rows.nbytes
    address = rows._value.ctypes.data
    rows[1, 1] = start[0]
    assert rows._value.ctypes.data == address


@pytest.mark.parametrize("keep", [np.exp, np.square, lambda y: y[:1] * y[1:2], lambda y: y.reshape(-1) ** 2])
def test_a_write_does_not_reach_what_the_graph_saved(keep):
    def written(x):
        y = np.exp(x)
        y[0] = 1
        kept = keep(y)
        y[0] = x[1]
        y[1] = 5
        return kept.sum() + y @ x

    assert bb.gradcheck(written, np.array([0.3, 0.5, 0.2]))


class Smoother(bb.Function):
    last = None

    def forward(self, x):
        self.last = x if self.last is None else (x + self.last) / 2
        return self.last


class CalledBackSmoother(Smoother):
    def __init__(self):
        self.last = None

    def forward(self, x):
        return super().forward(opaque(x))


@pytest.mark.parametrize(
    ("kind", "transform"), [(Smoother, bb.vmap), (CalledBackSmoother, bb.vmap), (CalledBackSmoother, bb.compile)]
)
def test_state_that_starts_as_none_is_not_silently_lost(kind, transform):
    with pytest.raises((TypeError, bb.CompileError), match=r"changes self\.last"):
        function = transform(kind())
        for _ in range(3):
            function(np.ones(2))


class Noisy(bb.Function):
    def __init__(self):
        self.own = np.random.default_rng(1)

    def forward(self, x):
        return (self.own.random() + generator.random() + np.random.random()) * opaque(x)


@pytest.mark.parametrize("transform", [bb.vmap, bb.compile])
def test_trying_out_a_rule_draws_no_random_numbers(transform):
    def run(transform):
        generator.bit_generator.state = np.random.default_rng(0).bit_generator.state
        np.random.seed(2)
        function = transform(Noisy())
        return [function(np.ones(1)) for _ in range(3)]

    np.testing.assert_array_equal(run(transform), run(lambda function: function))


def cubes(x, y):
    return np.sum(x * y**3)


@pytest.mark.parametrize("transform", [bb.grad, bb.value_and_grad, bb.jacobian, bb.hessian])
def test_transforms_can_be_pickled(transform):
    function, x = bb.vmap(transform(bb.checkpoint(cubes), argnums=1), (None, 0)), np.arange(3.0)
    for clone in pickle.loads(pickle.dumps(function)), copy.deepcopy(function):
        np.testing.assert_array_equal(clone(2.0, x), function(2.0, x))
    assert function.__name__ == f"vmap({transform.__name__}(checkpoint(cubes)))"


def test_a_transform_can_be_a_method():
    class Spring:
        stiffness = 3.0
        force = bb.grad(lambda self, x: -self.stiffness * x**2 / 2, 1)

    assert Spring().force(2.0) == -6


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda x: x.tolist(), lambda x: copy.deepcopy([x * 1])[0]])
def test_copies_and_lists_keep_their_derivatives(clone):
    def product(x):
        a, b = clone(x)
        return a * b * x[0]

    x = np.array([2.0, 3.0])
    assert bb.grad(product)(x).tolist() == [12, 4]
    assert bb.jvp(product, (x,), (np.ones(2),))[1] == 16
    assert bb.hessian(product)(x).tolist() == [[6, 4], [4, 0]]
    assert bb.grad(lambda x: bb.vmap(product)(x[None])[0])(x).tolist() == [12, 4]
    compiled = bb.compile(bb.grad(product))
    assert [compiled(x).tolist() for _ in range(3)] == [[12, 4]] * 3


def test_a_copy_of_a_checkpointed_layer_has_its_own_weights():
    holder = bb.nn.Module()
    holder.layer = bb.checkpoint(bb.nn.Linear(2, 2))
    original, clone = (next(iter(each.parameters())) for each in (holder, copy.deepcopy(holder)))
    assert clone is not original
    assert clone.numel() == 4
    assert not clone.requires_grad_(False).requires_grad


def test_a_constant_gradient_can_be_scaled_in_a_compiled_step():
    weight = bb.Parameter(np.ones(2))

    @bb.compile
    def step(factor):
        weight.grad = None
        weight.sum().backward()
        weight.grad.data *= factor

    for factor in 2.0, 3.0, 4.0:
        step(factor)
        assert weight.grad.tolist() == [factor, factor]
