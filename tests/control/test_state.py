import numpy as np
import pytest

import bibun as bb


def descent(compile, steps):
    w = bb.Parameter(np.array([1.0, 2.0]))

    def body(count):
        w.data -= 1.0 if w.grad is None else 0.1 * w.grad.data
        (w**2).sum().backward()
        return count + 1

    return w, lambda: compile(lambda n: bb.while_loop(lambda i: i < n, body, np.int64(0)))(np.array(steps))


@pytest.mark.parametrize("steps", [1, 3])
def test_the_first_step_of_a_while_loop_finds_no_gradient(steps):
    (expected, eager), (w, compiled) = descent(lambda f: f, steps), descent(bb.compile, steps)
    assert compiled() == eager() == steps
    np.testing.assert_allclose([w.data, w.grad.data], [expected.data, expected.grad.data])


def test_a_while_loop_that_takes_no_step_makes_up_no_gradient():
    w, compiled = descent(bb.compile, 0)
    with pytest.raises((ValueError, IndexError), match="must take a step"):
        compiled()
    assert (w.data.tolist(), w.grad) == ([1, 2], None)


@pytest.mark.parametrize("compile", [lambda f: f, bb.compile])
def test_a_scan_of_no_steps_leaves_the_gradient_alone(compile):
    w = bb.Parameter(1.0)
    compile(lambda: bb.scan(lambda carry, _: (carry, (w**2).backward()), None, length=0))()
    assert w.grad is None


def test_an_update_on_every_other_call():
    w, count = bb.Parameter(np.zeros(2)), np.array(0)

    def update():
        w.data = w.data - w.grad.data
        w.grad = np.zeros(2)

    @bb.compile
    def step(x):
        (w * x).sum().backward()
        count[...] += 1
        bb.cond(count % 2 == 0, update, lambda: None)

    for value in (1.0, 2.0, 4.0):
        step(np.full(2, value))
    assert (w.data.tolist(), w.grad.data.tolist()) == ([-3, -3], [4, 4])


@pytest.mark.parametrize("compile", [lambda f: f, bb.compile])
def test_the_result_of_cond_is_a_copy(compile):
    a, b = np.zeros(2), np.ones(2)

    @compile
    def function(sign):
        chosen = bb.cond(sign > 0, lambda: a, lambda: b)
        chosen += 5
        return chosen

    assert (function(1.0).tolist(), a.tolist()) == ([5, 5], [0, 0])
