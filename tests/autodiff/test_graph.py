"""Variables: values, gradients, and the graph's safety."""

import asyncio
import copy
import gc
import math
import pickle
import threading
import weakref

import numpy as np
import pytest
from scipy import special
from systems import counts_functions

import bibun as bb
from bibun.autodiff.graph import Node


def gradient(f, x):
    v = bb.Variable(np.array(x, float))
    with np.errstate(all="ignore"):
        f(v).sum().backward()
    return v.grad.data


def test_a_composed_function_agrees_with_a_central_difference():
    def f(x):
        return np.square(np.exp(np.square(x)))

    assert gradient(f, 0.5) == 3.297442541400256
    assert gradient(f, 0.5) == pytest.approx((f(0.5 + 1e-6) - f(0.5 - 1e-6)) / 2e-6)


def test_a_shopping_bill():
    apple, apples, orange, oranges, tax = inputs = [bb.Variable(x) for x in (100.0, 2.0, 150.0, 3.0, 1.1)]
    price = (apple * apples + orange * oranges) * tax
    price.backward()
    assert float(price) == pytest.approx(715)
    assert [float(x.grad) for x in inputs] == pytest.approx([2.2, 110, 3.3, 165, 650])


def test_a_sum_times_a_factor():
    a, b, c = inputs = [bb.Variable(x) for x in (123.0, 321.0, 42.0)]
    y = (a + b) * c
    y.backward()
    assert (float(y), [float(x.grad) for x in inputs]) == (18648, [42, 42, 444])


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: np.where(x > 0, np.sqrt(x), x), -1, 1),
        (lambda x: np.where(x > 0, x * np.log(x), 0), 0, 0),
        (lambda x: np.maximum(np.hypot(x[0], x[1]), 1e-10), [0, 0], [0, 0]),
        (np.max, [2, 2, 1], [0.5, 0.5, 0]),
        (lambda x: x[[0, 0]], [1, 2], [2, 0]),
        (lambda x: x**0, 0, 0),
    ],
)
def test_gradients_at_awkward_points(f, x, expected):
    np.testing.assert_array_equal(gradient(f, x), expected)


def test_a_zero_gradient_does_not_hide_an_infinite_slope():
    assert gradient(lambda x: np.cos(np.sqrt(x)), 0) != 0


def test_broadcasting_and_dtypes():
    a, b = bb.Variable(np.ones((3, 1), np.float32)), bb.Variable(np.ones(4))
    assert (a * 2.0).dtype == np.float32
    (np.arange(4) * a * b).sum().backward()
    assert (a.grad.dtype, b.grad.dtype) == (np.float32, np.float64)
    np.testing.assert_array_equal(a.grad, np.full((3, 1), 6))
    np.testing.assert_array_equal(b.grad, 3 * np.arange(4))


def test_create_graph_gives_any_order():
    x = bb.Variable(0.7)
    y = np.sin(x)
    for order in range(1, 6):
        x.grad = None
        y.backward(create_graph=True)
        y = x.grad
        assert y.item() == pytest.approx(math.sin(0.7 + order * math.pi / 2))


def test_second_derivative_where_the_incoming_gradient_is_zero():
    x = bb.Variable(0.0)
    (np.sin(x) ** 2).backward(create_graph=True)
    slope, x.grad = x.grad, None
    slope.backward()
    assert float(x.grad) == 2


def test_backward_twice_doubles_and_a_preset_grad_is_the_seed():
    x = bb.Variable(np.array([0.1, 0.2]))
    y = np.exp(x) * x
    y.backward()
    once = x.grad.data.copy()
    y.backward()
    np.testing.assert_array_equal(x.grad, 2 * once)
    x.grad, y.grad = None, np.array([3.0, 0.0])
    y.backward()
    np.testing.assert_allclose(x.grad, once * [3, 0])


def test_retain_grad():
    x = bb.Variable(3.0)
    square = x * x
    (square * 5).backward()
    assert square.grad is None
    (square * 5).backward(retain_grad=True)
    assert float(square.grad) == 5


def test_retain_grad_after_a_write_is_that_of_the_present_value():
    x = bb.Variable(np.ones(2))
    y = x * 2
    y *= 3
    (y * 5).sum().backward(retain_grad=True)
    assert (y.grad.tolist(), x.grad.tolist()) == ([5, 5], [30, 30])


@pytest.mark.parametrize("scale", [lambda g: g.__imul__(3), lambda g: g.data.__imul__(3), lambda g: g[:1].data.fill(3)])
def test_gradients_do_not_share_memory(scale):
    a, b = bb.Variable(np.ones(1)), bb.Variable(np.ones(1))
    (a + b).backward()
    scale(a.grad)
    assert (a.grad.item(), b.grad.item()) == (3, 1)


def _write_under_no_grad(x):
    with bb.no_grad():
        x[...] = 9


CHANGES = {
    "the wrapped array": lambda array, older, constant, x, y: array.fill(9),
    "an older view": lambda array, older, constant, x, y: older.fill(9),
    "a constant": lambda array, older, constant, x, y: constant.fill(9),
    "data": lambda array, older, constant, x, y: x.data.fill(9),
    "rebound data": lambda array, older, constant, x, y: setattr(x, "data", np.zeros(2)),
    "a saved result": lambda array, older, constant, x, y: y.data.fill(9),
    "a view of a result": lambda array, older, constant, x, y: y[::-1].data.fill(9),
    "an item of a result": lambda array, older, constant, x, y: y.__setitem__(0, 9),
    "a write under no_grad": lambda array, older, constant, x, y: (_write_under_no_grad(x), _write_under_no_grad(y)),
    "a detached copy": lambda array, older, constant, x, y: y.detach().data.fill(9),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_before_backward_do_not_reach_the_graph(change):
    array, constant = np.array([0.5, 1.0]), np.array([2.0, 3.0])
    expected = constant * np.exp(array) * (1 + array)
    older, x = array[::-1], bb.Variable(array)
    y = np.exp(x)
    loss = (y * constant * x[:]).sum()
    change(array, older, constant, x, y)
    loss.backward()
    np.testing.assert_allclose(x.grad, expected)


def test_an_index_that_changes_before_backward():
    x, index = bb.Variable(np.ones(3)), np.array([0, 0])
    loss = x[index].sum()
    index[:] = 2
    loss.backward()
    assert x.grad.tolist() == [2, 0, 0]


def test_keep_references_saves_the_copy():
    constant, x = np.ones(3), bb.Variable(np.ones(3))
    with bb.keep_references():
        assert any(saved is constant for saved in (x * constant).creator.operands)
    assert not any(saved is constant for saved in (x * constant).creator.operands)


@pytest.mark.parametrize(
    "lose",
    [
        lambda v: np.ones(2).dot(v),
        lambda v: np.array([v, v]),
        lambda v: np.asarray(v),
        lambda v: math.sin(v[0]),
        lambda v: np.zeros(2).__setitem__(0, v[0]),
        lambda v: np.zeros(2).__iadd__(v),
        lambda v: np.add(v, 1, out=np.zeros(2)),
        lambda v: special.struve(0, v),
        lambda v: bb.Variable(v),
    ],
)
def test_a_gradient_is_never_dropped_silently(lose):
    with pytest.raises((TypeError, ValueError)):
        lose(bb.Variable(np.ones(2)) * 2)


def test_conversions_that_lose_nothing():
    x = bb.Variable(2.0)
    y = x * x
    assert (f"{y:.2f}", y.item(), float(y.detach())) == ("4.00", 4, 4)
    with bb.no_grad():
        assert float(y) == 4
    y.backward()
    assert float(y) == 4
    assert f"{bb.Variable([1.0, 2.0]):.1f}" == "[1.0, 2.0]"


def test_in_place_operations_and_views_follow_numpy():
    def f(x):
        y = x * 1.0
        row = y[1]
        y *= x
        row += x[0]
        y.T[0] = y[0] * 2
        first = total = y[0, 0]
        total += y[1, 1]
        return y * row + first * total

    x = np.array([[1.0, 2.0], [3.0, 4.0]])
    np.testing.assert_allclose(f(bb.Variable(x)).data, f(x))
    assert bb.gradcheck(f, x, order=2)


def test_updates_in_place():
    array = np.ones(2)
    p, scalar = bb.Parameter(array), bb.Parameter(1.0)
    for each in (p, scalar):
        (each * each).sum().backward()
        with bb.no_grad():
            each -= 0.25 * each.grad
        each.data -= 0.125 * each.grad.data
    assert (array.tolist(), scalar.item(), p.requires_grad) == ([0.25, 0.25], 0.25, True)
    with pytest.raises(RuntimeError, match=r"\.data"):
        p += 1
    with pytest.raises(RuntimeError, match=r"\.data"):
        np.add(array, bb.Variable(array, requires_grad=False), out=p)


def test_boolean_and_integer_variables():
    mask = bb.Variable(np.array([True, False, True]))
    mask[1] = True
    assert mask[1:].tolist() == [True, True]
    with pytest.raises(TypeError, match="astype"):
        bb.Variable(np.arange(2), requires_grad=True)
    with pytest.raises(RuntimeError, match="constant"):
        (bb.Variable(3) * 2).backward()


def test_a_failed_backward_changes_no_grad():
    class Fails(bb.Function):
        def forward(self, x):
            return x

    early = bb.Variable(1.0)
    y = Fails()(early)
    late = bb.Variable(2.0)
    with pytest.raises(NotImplementedError, match="Fails"):
        (y * late).backward()
    assert late.grad is None


def test_a_long_chain_needs_no_recursion():
    x = bb.Variable(1.0)
    y = x
    for _ in range(200_000):
        y = -y
    y.backward()
    del y
    assert float(x.grad) == 1


def test_a_million_nodes_can_be_deleted():
    node = Node(None, {}, ())
    first = weakref.ref(marker := bb.Variable(0.0))
    node.operands, marker = [marker], None
    gc.disable()
    try:
        for _ in range(1_000_000):
            node = Node(None, {}, [node])
        del node
    finally:
        gc.enable()
    assert first() is None


@counts_functions
def test_a_training_loop_makes_no_cycles():
    class Square(bb.Function):
        def forward(self, x):
            self.x = x
            return x * x

        def backward(self, gradient):
            return 2 * self.inputs[0] * gradient

    w = bb.Parameter(np.ones((3, 3)))

    def step():
        w.grad = None
        h = np.tanh(w.T[1:] @ w)
        h[0] = Square()(h[1])
        h = bb.checkpoint(np.sin)(h)
        (h.sum() + bb.grad(lambda x: (x * x * w).sum())(w).sum()).backward(create_graph=True)
        w.data -= 0.01 * w.grad.data

    step()
    gc.collect()
    gc.disable()
    try:
        for _ in range(5):
            step()
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_the_graph_keeps_only_what_rules_read():
    x = bb.Variable(np.ones(3))
    middle = x + 1
    data = weakref.ref(middle._value)
    y = middle + 2
    del middle
    assert data() is None and y.creator is not None


def test_no_grad_belongs_to_one_thread_or_task():
    x, found = bb.Variable(1.0), []
    with bb.no_grad():
        thread = threading.Thread(target=lambda: found.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        found.append((x * 2).requires_grad)

    async def paused():
        with bb.no_grad():
            await asyncio.sleep(0)
            found.append((x * 2).requires_grad)

    async def recording():
        found.append((x * 2).requires_grad)

    async def both():
        await asyncio.gather(paused(), recording())

    asyncio.run(both())
    assert found == [True, False, True, False]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_leaves_can_be_copied(clone):
    p = bb.Parameter(np.ones(2), name="p")
    (p * p).sum().backward(create_graph=True)
    q = clone(p)
    q.data += 1
    assert (type(q), q.name, q.grad.tolist(), p.tolist()) == (bb.Parameter, "p", [2, 2], [1, 1])
    with pytest.raises(TypeError, match="detach"):
        clone(p * 2)


def test_a_leaf_that_is_frozen_and_thawed_between_two_uses():
    w = bb.Parameter(1.0)
    first = w * 2
    w.requires_grad = False
    frozen = w * 100
    w.requires_grad = True
    (first + frozen + w * 3).backward()
    assert float(w.grad) == 5
