"""NumPy dispatches on some arguments only, and its signatures change. Neither may lose a gradient silently."""

import numpy as np
import pytest

import bibun as bb

A = np.array([0.5, 1.5, 2.5])
NOT_ALWAYS_DISPATCHED = """np.pad(A, 1, constant_values=v)
np.pad(A, 1, "linear_ramp", end_values=v)
np.interp([-1, 1], A, A, left=v)
np.trapezoid(A, dx=v)
np.gradient(A * A, v)
np.full_like(A, v)
np.nan_to_num(A * np.nan, nan=v)
np.select([A > 1], [A], v)
np.sum(A, initial=v)
np.arange(v, 3)
np.logspace(0, 1, 3, base=v)
np.piecewise(A, [A > 1], [v, 0])
np.apply_along_axis(lambda row: row * v, 0, A)
np.fromfunction(lambda i: i * v, (3,))
np.fromiter([v, v], float)
np.append(A, [v])
np.unwrap(A, period=v)
np.polyint(A, k=v)
np.array([v, v * v], dtype=object)
np.poly1d(A)(v)
np.float64(v)
A @ [v, v, v]
A.clip(v, 2)""".splitlines()


def by_backward(function, value):
    variable = bb.Variable(value)
    function(variable).backward()
    return variable.grad.data


MODES = {
    "backward": by_backward,
    "grad": lambda function, value: bb.grad(function)(value),
    "jvp": lambda function, value: bb.jvp(function, (value,), (np.array(1.0),))[1],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("line", NOT_ALWAYS_DISPATCHED)
def test_a_derivative_is_right_or_refused(line, mode):
    function = eval(f"lambda v: np.sum({line}) + v")  # The last term keeps a result that has lost `v` differentiable.
    expected = (function(0.7 + 1e-6) - function(0.7 - 1e-6)) / 2e-6
    try:
        slope = MODES[mode](function, np.array(0.7))
    except (TypeError, ValueError) as error:
        assert "gradient" in f"{error} {error.__cause__}"
    else:
        assert slope == pytest.approx(expected)


@pytest.mark.parametrize("line", ["np.pad(x, {1: 2})", "np.pad(x, {-2: (1, 0)}, 'edge')", "np.size(x, (0, 1)) * x"])
def test_forms_of_later_numpys(line):
    function, x = eval(f"lambda x: {line}"), np.arange(6.0).reshape(2, 3)
    try:
        expected = function(x)
    except TypeError:
        pytest.skip("this NumPy does not have the form")
    assert np.array_equal(function(bb.Variable(x)).data, expected)


@pytest.mark.parametrize("period", [4, 5, 4.0])
def test_unwrapping_settles_ties_as_numpy_does(period):
    x = np.random.default_rng(0).integers(-20, 20, 200)
    result, expected = np.unwrap(bb.Variable(x), period=period), np.unwrap(x, period=period)
    assert result.dtype == expected.dtype and np.array_equal(result.data, expected)


def test_putmask_with_no_values_changes_nothing():
    x = bb.Variable(A) * 1
    np.putmask(x, A > 1, [])
    assert np.array_equal(x.data, A)


ORDERED = """np.zeros((2, 3), order="F", like=x)
np.full((2, 3), 1.0, order="F", like=x)
np.zeros_like(x, order="F")
np.zeros_like(x.T, order="C")
np.ones_like(x.T, order="A")
np.copy(x, order="F")
np.copy(x, order="F").T
x.T.copy()
x.copy("F").T
np.copy(x.T, order="C")
x.astype(float, order="F", copy=False)
x.T.astype(float, order="C")
np.array(x, order="F", like=x)
np.asarray(x * 1, order="F", like=x)
np.ascontiguousarray((x * 1).T, like=x)
np.asfortranarray(x * 1, like=x).T""".splitlines()
RUNNERS = {
    "variable": lambda function, x: function(bb.Variable(x)).data,
    "jvp": lambda function, x: bb.jvp(function, (x,), (x,))[0],
    "vmap": lambda function, x: bb.vmap(function)(np.stack([x, x]))[0],
    "compile": lambda function, x: bb.compile(function)(x),
}


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("line", ORDERED)
def test_order_decides_whether_a_reshape_is_a_view(line, runner):
    make = eval(f"lambda x: {line}")

    def function(x):
        made = make(x)
        made.reshape(-1)[1] = 50
        made.T.ravel()[2] = 70
        return made * 1

    x = np.arange(6.0).reshape(2, 3)
    assert np.array_equal(RUNNERS[runner](function, x.copy()), function(x.copy()))


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("runner", RUNNERS)
def test_unwrapping_meets_infinities_as_numpy_does(runner):
    x = np.array([[np.inf, 1, 9], [0, 9, np.inf], [1, -np.inf, 3]])
    np.testing.assert_allclose(RUNNERS[runner](np.unwrap, x), np.unwrap(x))


@pytest.mark.parametrize("order", [1, 2, np.inf])
def test_an_empty_matrix_has_norm_zero(order):
    assert [np.linalg.norm(bb.Variable(np.zeros(shape)), order).item() for shape in [(3, 0), (0, 3)]] == [0, 0]


@pytest.mark.filterwarnings("ignore:np.append converted")
@pytest.mark.parametrize("line", ["np.concatenate([x, s], None)", "np.hstack([x, s])", "np.append(x, s)"])
def test_a_python_float_joins_an_array_with_numpys_dtype(line):
    join, x = eval(f"lambda x, s: {line}"), np.ones(2, np.float32)
    assert bb.compile(join)(x, 0.5).dtype == join(bb.Variable(x), 0.5).dtype == join(x, 0.5).dtype
