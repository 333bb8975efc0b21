"""Random programs of views and in-place writes, in every array type, against the same program on ndarrays."""

import numpy as np
import pytest
from autodiff.differences import assert_close, jacobian_of

import bibun as bb


def _assign(a, b):
    a[0] = b[:, 1]
    return a


def _scale_a_column(a, b):
    column = a[:, 1]
    column *= np.cos(b[0])
    return b


def _overlap(a, b):
    a[1:] += b[:-1] / 2
    return a.T


def _sum_of_scalars(a, b):
    first = total = a[0, 0]
    total += b[1, 2]
    return np.sin(a * first + total)


def _expose(a, b):
    """Reading `.data` makes a Variable's memory reachable, which must change nothing."""
    if isinstance(a, bb.Variable):
        assert a.data.shape == (3, 3)
    return b


STEPS = [
    *(_assign, _scale_a_column, _overlap, _sum_of_scalars, _expose, _expose),
    lambda a, b: a.T,
    lambda a, b: a[::-1],
    lambda a, b: a.reshape(-1)[::-1].reshape(3, 3),
    lambda a, b: a.copy(),
    lambda a, b: a[[0, 0, 2]],
    lambda a, b: np.tanh(a @ b),
    lambda a, b: np.multiply(a, np.cos(b), out=b),
    lambda a, b: a.__isub__(np.sin(b)),
    lambda a, b: np.zeros((3, 3), like=a),
    lambda a, b: np.exp(-a * a),
]


def program(seed):
    def f(x):
        rng = np.random.default_rng(seed)
        arrays = [x * 1, np.sin(x)]
        for _ in range(12):
            a, b = (arrays[index] for index in rng.integers(len(arrays), size=2))
            arrays.append(STEPS[rng.integers(len(STEPS))](a, b))
        return sum((each * rng.random((3, 3))).sum() for each in arrays)

    return f


@pytest.mark.parametrize("seed", range(50))
def test_every_array_type_follows_numpy(seed):
    f, x = program(seed), np.random.default_rng(seed).random((3, 3))
    value, slope = f(x), jacobian_of(f, 1e-6)(x)
    for each in (f, bb.checkpoint(f)):
        v = bb.Variable(x.copy())
        y = each(v)
        v.data[...] = 0
        y.backward()
        assert_close(y.data, value, 1e-12)
        assert_close(v.grad.data, slope)
    with bb.no_grad():
        assert_close(f(bb.Variable(x)).data, value, 1e-12)
    assert_close(bb.jvp(f, (x,), (x,)), (value, np.vdot(slope, x)))
    assert_close(bb.vmap(f)(np.stack([x, -x])), (value, f(-x)), 1e-12)
    assert_close(bb.vmap(bb.grad(f))(np.stack([-x, x]))[1], slope)
    gradient = bb.grad(f)
    curvature = (gradient(x + 1e-6 * x) - gradient(x - 1e-6 * x)) / 2e-6
    assert_close(np.tensordot(bb.hessian(f)(x), x), curvature)
