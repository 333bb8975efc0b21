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
