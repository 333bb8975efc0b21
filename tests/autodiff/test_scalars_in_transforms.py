"""Inside a transform, as in NumPy, `+=` changes a 0-d view but replaces a scalar."""

import numpy as np
import pytest

import bibun as bb

X = np.array([1.0, 2.0, 3.0])


def through_a_view(x):
    y = x * 1
    last = y[..., -1]
    last += x.sum()
    return y


def through_a_reshaped_scalar(x):
    total = x.sum()
    row = total.reshape(1)
    row += 1
    return x * total


def into_a_new_array(x):
    total = same = np.zeros((), like=x)
    total += x.sum()
    return x * same


RUNS = {
    "jvp": lambda f: bb.jvp(f, (X,), (X,))[0],
    "vjp": lambda f: bb.vjp(f, X)[0],
    "Variable": lambda f: f(bb.Variable(X.copy())).data,
    "vmap": lambda f: bb.vmap(f)(X[None])[0],
    "checkpoint": lambda f: bb.checkpoint(f)(X),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("f", [through_a_view, through_a_reshaped_scalar, into_a_new_array])
def test_writes_follow_numpy(f, run):
    np.testing.assert_array_equal(RUNS[run](f), f(X))


DERIVATIVES = {
    "grad": bb.grad,
    "jvp": lambda f: lambda x: bb.jvp(f, (x,), (1.0,))[1],
    "vjp": lambda f: lambda x: bb.vjp(f, x)[1](1.0)[0],
    "jacobian": bb.jacobian,
    "compiled": lambda f: bb.compile(bb.grad(f)),
}


@pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)
@pytest.mark.parametrize("make", [float, np.float64, np.array])
def test_an_argument_is_a_scalar_only_if_it_was_given_as_one(make, derive):
    def f(x):
        same = x
        same *= 3
        return x * (2 if np.isscalar(x) else 5)

    assert derive(f)(make(1.0)) == f(make(1.0))


def test_writing_an_element_of_an_outer_array_names_the_remedy():
    y = np.zeros(3)

    def f(x):
        y[1] = x[0]
        return y.sum()

    with pytest.raises(TypeError, match=r"np\.zeros_like\(v, shape=n\)"):
        bb.grad(f)(X)


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.sum().squeeze(),
        lambda x: x.sum().T,
        lambda x: x.sum().reshape(()),
        lambda x: x.sum()[...],
        lambda x: bb.scan(lambda c, t: (c * t, None), x.sum(), X)[0],
        lambda x: bb.grad(lambda t: t * t)(x.sum()),
    ],
)
def test_a_scalar_is_replaced_and_an_array_is_changed(make, run):
    def f(x):
        first = second = make(x)
        second += 1
        return x * first

    np.testing.assert_array_equal(RUNS[run](f), f(X))


def test_ravel_copies_data_with_gaps():
    x = bb.Variable(np.arange(6.0)[::2], requires_grad=False)
    x.ravel()[0] = 9
    assert x.tolist() == [0, 2, 4]


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_result_written_to_out_shares_no_memory_with_its_source(requires_grad):
    source = bb.Variable(X.copy(), requires_grad=requires_grad)
    target = source * 0
    np.einsum("i->i", source, out=target)
    source.data[:] = 7
    assert target.tolist() == [1, 2, 3]


def aliased(y):
    view = y[...]
    view += 1
    return y * 1


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(("inner", "expected"), [(np.sum, 3), (lambda x: np.sum(x)[...], 4)], ids=["scalar", "0-d"])
def test_a_checkpoint_keeps_a_scalar_a_scalar(inner, expected, wrap):
    x = np.array([1.0, 2.0])

    def f(x):
        return aliased(bb.checkpoint(inner)(x))

    assert aliased(inner(x)) == wrap(f)(x) == wrap(bb.value_and_grad(f))(x)[0] == expected


@pytest.mark.parametrize("wrap", [lambda f: f, bb.compile], ids=["eager", "compiled"])
def test_a_branch_gives_a_scalar_whichever_side_is_taken(wrap):
    f = wrap(lambda x: aliased(bb.cond(x[0] > 0, np.sum, lambda x: np.sum(x)[...], x)))
    assert [f(np.array([first, 2.0])) for first in (1.0, -1.0)] == [3, 1]
