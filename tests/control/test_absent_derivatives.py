"""A traced branch gives zeros where Python's `if` leaves no derivative. They must act as none at all."""

import numpy as np
import pytest

import bibun as bb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INFINITE = np.array([1.0, np.inf])


def perhaps(flag, x):
    """It depends on `x` only if `flag` is positive."""
    return bb.cond(flag > 0, lambda: x * 2, lambda: np.zeros(x.shape))


@pytest.mark.parametrize("steep", [lambda y: 1 / y, np.log, lambda y: np.exp(y) @ INFINITE])
@pytest.mark.parametrize("looped", [False, True])
def test_an_absent_tangent_adds_nothing(steep, looped):
    def f(flag, x):
        y = bb.scan(lambda _, each: (perhaps(each, x), None), x, flag[None])[0] if looped else perhaps(flag, x)
        return np.sum(steep(y) + x)

    def slope(flag, x):
        return bb.jvp(lambda x: f(flag, x), (x,), (np.ones(2),))[1]

    native, x = bb.compile(slope), np.array([1.0, 2.0])
    assert native(np.array(-1.0), x) == 2
    np.testing.assert_allclose(native(np.array(1.0), x), slope(np.array(1.0), x))


def test_an_absent_gradient_adds_nothing():
    def slope(flag, x):
        return bb.grad(lambda x: perhaps(flag, x @ INFINITE) + np.sum(x))(x)

    flags, expected = np.array([-1.0, 1.0]), [[1, 1], [3, np.inf]]
    np.testing.assert_array_equal([bb.compile(slope)(flag, np.ones(2)) for flag in flags], expected)
    np.testing.assert_array_equal(bb.vmap(lambda flag: slope(flag, np.ones(2)))(flags), expected)


@pytest.mark.parametrize("derive", [bb.grad, lambda f: lambda x: bb.jvp(f, (x,), (np.ones(()),))[1]])
def test_a_result_without_a_derivative_may_enter_a_plain_array(derive):
    def slope(flag, x, table):
        def f(x):
            table[0] = perhaps(flag, x)
            return np.sum(table) * x

        return derive(f)(x)

    native = bb.compile(slope)
    assert native(np.array(-1.0), np.array(3.0), np.array([5.0, 7.0])) == 7
    with pytest.raises(TypeError, match="lose its gradient"):
        native(np.array(1.0), np.array(3.0), np.array([5.0, 7.0]))


def test_a_batch_in_one_branch_is_refused_by_name():
    def write(flag, xs, table):
        return bb.vmap(lambda x: table.fill(perhaps(flag, x)) or x)(xs)

    with pytest.raises(bb.CompileError, match="either branch"):
        bb.compile(write)(np.array(-1.0), np.ones(3), np.ones(2))


def test_a_while_loop_in_a_branch_may_write_plain_state():
    w, total = bb.Parameter(0.25), np.zeros(())

    def doubled(x):
        total[...] += x.data
        return x * 2

    @bb.compile
    def step(flag):
        return bb.cond(flag > 0, lambda: bb.while_loop(lambda x: x < 1, doubled, w * 1), lambda: w * 1)

    assert step(np.array(1.0)).item() == 1 and total == 0.75


def test_a_stack_that_nothing_uses_spreads_no_nan():
    def step(carry, _):
        products = carry[:, None] * carry
        return products[1], products

    slope, x = bb.grad(lambda x: bb.scan(step, x, length=2)[0][1]), np.array([np.inf, 2.0])
    np.testing.assert_array_equal(bb.compile(slope)(x), [0, 32])
