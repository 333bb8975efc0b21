"""Masks, shared gradients and saved values, with `backward` run eagerly and inside a compiled function."""

import math
import threading

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from ops.runners import EAGER_AND_COMPILED
from scipy import special

import bibun as bb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
nan, inf = np.nan, np.inf
X, WEIGHTS = np.array([0.5, 1.0, 2.0]), np.array([2.0, 3.0, 5.0])
SECOND, BOTH = np.array([False, True]), np.array([True, True])

GRADIENTS = {
    "max with NaN": (np.max, [1, nan], [0, 1]),
    "fmax with NaN": (lambda x: np.fmax(x[:2], x[2:]), [2, nan, nan, 3], [1, 0, 0, 1]),
    "fmin with NaN": (lambda x: np.fmin(x[:2], x[2:]), [2, nan, nan, 3], [1, 0, 0, 1]),
    "logaddexp of equal infinities": (lambda x: np.logaddexp(x[:2], x[2:]), [inf, -inf, inf, -inf], [0.5] * 4),
    "selected in two rows": (lambda x: np.where(SECOND, np.sqrt(x) + np.zeros((2, 1)), 0), [0, 4], [0, 0.5]),
    "selected, then left out": (lambda x: np.where(SECOND, np.where(BOTH, np.sqrt(x), 0), 0), [0, 4], [0, 0.25]),
    "windows and the whole": (lambda x: sliding_window_view(x, 2).sum() + (x * x).sum(), [0, 0, 0], [1, 2, 1]),
}


@EAGER_AND_COMPILED
@pytest.mark.parametrize("case", GRADIENTS)
def test_gradient(case, run):
    function, point, expected = GRADIENTS[case]
    gradient = run(bb.grad(lambda x: function(x).sum()), [np.array(point, float)])
    np.testing.assert_array_equal(gradient, expected)


@EAGER_AND_COMPILED
def test_a_slices_gradient_is_not_added_to_one_that_another_leaf_shares(run):
    gradients = run(bb.grad(lambda a, b: a[1:].sum() + np.sum((a + b) * WEIGHTS), (0, 1)), [X, X + 1])
    np.testing.assert_array_equal(gradients, [[2, 4, 6], [2, 3, 5]])


@EAGER_AND_COMPILED
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_scaling_one_gradient_leaves_the_other(shape, run):
    def step(x):
        a, b = bb.Variable(x.reshape(shape) + 0), bb.Variable(x + 0)
        np.sum((a.reshape(3) + b) * WEIGHTS).backward()
        a.grad.data *= 2
        return a.grad.data.ravel(), b.grad.data

    np.testing.assert_array_equal(run(step, [X]), [2 * WEIGHTS, WEIGHTS])


def test_the_gradients_that_a_compiled_step_leaves_do_not_share_memory():
    a, b = bb.Parameter(X.copy()), bb.Parameter(X.copy())

    @bb.compile
    def step():
        a.grad = b.grad = None
        np.sum((a + b) * WEIGHTS).backward()

    for _ in range(3):
        step()
        a.grad.data *= 2
        np.testing.assert_array_equal([a.grad.data, b.grad.data], [2 * WEIGHTS, WEIGHTS])


@EAGER_AND_COMPILED
@pytest.mark.parametrize("alias", ["array", "older", "constant", "x.data", "y.data", "y[::-1].data"])
def test_a_write_between_forward_and_backward_does_not_reach_the_graph(alias, run):
    pick = eval(f"lambda array, older, constant, x, y: {alias}")

    def step(array, constant):
        older, x = array[::-1], bb.Variable(array)
        y = np.exp(x)
        loss = (y * constant * x).sum()
        pick(array, older, constant, x, y)[...] = 9
        loss.backward()
        return x.grad.data

    np.testing.assert_allclose(run(step, [X.copy(), WEIGHTS.copy()]), WEIGHTS * np.exp(X) * (1 + X))


@EAGER_AND_COMPILED
def test_a_variable_that_is_assigned_whole_keeps_its_own_copy(run):
    def step(array):
        x = bb.Variable(array)
        y = np.exp(x)
        y[...] = x
        array[...] = 9
        return y.data

    np.testing.assert_array_equal(run(step, [X.copy()]), X)


def test_a_preset_seed_that_changes_later_does_not_reach_the_gradient():
    x, seed = bb.Variable(X), WEIGHTS.copy()
    y = x + 1
    y.grad = seed
    y.backward()
    seed *= 2
    np.testing.assert_array_equal(x.grad, WEIGHTS)


def test_a_compiled_write_into_an_argument_does_not_reach_the_graph_that_made_it():
    @bb.compile
    def double(y):
        y.data *= 2

    for _ in range(3):
        x = bb.Variable(X.copy())
        y = np.exp(x)
        loss = y.sum()
        double(y)
        loss.backward()
        np.testing.assert_allclose([y.data, x.grad.data], [2 * np.exp(X), np.exp(X)])


def _stored(v):
    plain = np.zeros(3)
    plain[0] = v[0]
    return plain


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda v: WEIGHTS.dot(v), WEIGHTS),
        (lambda v: np.array([v, 2 * v]), [3, 3, 3]),
        (lambda v: math.sin(v[0]), [math.cos(0.5), 0, 0]),
        (_stored, [1, 0, 0]),
        (lambda v: special.struve(0, v), 2 / np.pi - special.struve(1, X)),
    ],
)
def test_compiled_code_gives_the_right_gradient_or_an_error(function, expected):
    @bb.compile
    def step(x):
        v = bb.Variable(x)
        np.sum(function(v) + 0 * v.sum()).backward()
        return v.grad.data

    try:
        gradients = [step(X) for _ in range(3)]
    except (TypeError, ValueError, bb.CompileError):
        return
    np.testing.assert_allclose(gradients, [expected] * 3)


@pytest.mark.parametrize("inside", [True, False])
def test_backward_twice_doubles_exactly_under_compile(inside):
    w = bb.Parameter(X.copy())

    def twice(forward):
        w.grad, loss = None, forward()
        loss.backward()
        once = w.grad.data.copy()
        loss.backward()
        return once, w.grad.data

    def forward():
        return np.sum(np.exp(w) * w)

    step, forward = (bb.compile(twice), forward) if inside else (twice, bb.compile(forward))
    for _ in range(3):
        once, doubled = step(forward)
        np.testing.assert_allclose(once, np.exp(X) * (1 + X))
        np.testing.assert_array_equal(doubled, 2 * once)


@EAGER_AND_COMPILED
def test_a_function_with_an_unused_output(run):
    class Both(bb.Function):
        def forward(self, x):
            return 2 * x, 3 * x

        def backward(self, to_double, to_triple):
            return 2 * to_double + 3 * to_triple

    assert run(bb.grad(lambda x: Both()(x)[1].sum()), [X]).tolist() == [3, 3, 3]


def test_no_grad_in_another_thread_leaves_a_compiled_function_recording():
    w, found = bb.Parameter(X.copy()), []
    forward = bb.compile(lambda: w * 2)
    with bb.no_grad():
        for _ in range(2):
            found.append(forward().requires_grad)
            thread = threading.Thread(target=lambda: found.append(forward().requires_grad))
            thread.start()
            thread.join()
    assert found == [False, True] * 2


def test_a_part_of_a_long_chain_can_be_drawn():
    y = bb.Variable(1.0, name="first")
    for _ in range(20_000):
        y = np.sin(y)
    assert 0 < bb.draw(y, max_nodes=20).dot.count("sin") <= 20
