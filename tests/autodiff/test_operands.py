"""What operators take. Operands whose arithmetic is not NumPy's are refused."""

import itertools
import operator

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bibun as bb

OPERANDS = {
    "leaf": lambda: bb.Variable(np.float32([0.3, 0.6])),
    "computed": lambda: bb.Variable(np.array([[0.2], [0.7]])) * 1,
    "scalar": lambda: bb.Variable(0.4) * 1,
    "frozen": lambda: bb.Variable(np.array([0.5, 0.1]), requires_grad=False),
    "array": lambda: np.float32([0.8, 0.9]),
    "integers": lambda: np.array([1, 2]),
    "number": lambda: 0.25,
    "list": lambda: [0.5, 0.75],
}


def outcome(function, names):
    operands = [OPERANDS[name]() for name in names]
    y = function(*operands)
    found = [y.data.copy(), y.requires_grad, y.is_scalar]
    for x in operands:  # Nothing that happens to an operand afterwards may reach the graph.
        if isinstance(x, bb.Variable | np.ndarray):
            (x.data if isinstance(x, bb.Variable) else x)[...] = 7
    if y.requires_grad:
        y.backward(retain_grad=True)
        found += [y.creator.wanted, [type(x) for x in y.creator.operands], y.creator.result is None]
    return [*found, y.dtype, *(None if x.grad is None else x.grad.data for x in variables(operands))]


def variables(operands):
    return [x for x in operands if isinstance(x, bb.Variable)]


@pytest.mark.parametrize(
    ("unrolled", "general"),
    [(operator.add, np.add), (operator.sub, np.subtract), (operator.mul, np.multiply), (operator.truediv, np.divide)],
)
def test_an_operator_records_what_its_ufunc_does(unrolled, general):
    for names in itertools.product(OPERANDS, repeat=2):
        if variables([OPERANDS[name]() for name in names]):
            np.testing.assert_equal(outcome(unrolled, names), outcome(general, names), err_msg=str(names))


X = np.array([1.0, 2.0, 3.0])
LABELLED = {
    "series": lambda: pd.Series([1.0, np.nan, 4.0], index=[2, 0, 1]),
    "frame": lambda: pd.DataFrame(np.eye(3)),
    "index": lambda: pd.Index([1.0, 2.0, 4.0]),
    "xarray": lambda: xr.DataArray(np.ones(3), dims="time"),
}
COMBINATIONS = [operator.mul, operator.sub, operator.pow, operator.lt, operator.iadd, np.maximum, np.add.outer]
COMBINATIONS += [operator.matmul, lambda x, other: np.clip(x, other, 5)]
WAYS = {
    "variable": lambda f: lambda x: f(bb.Variable(x)),
    "grad": bb.grad,
    "jvp": lambda f: lambda x: bb.jvp(f, (x,), (x,)),
    "vmap": lambda f: lambda x: bb.vmap(f)(x[None]),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", LABELLED)
def test_a_labelled_operand_is_refused_with_the_remedy(name, way):
    other = LABELLED[name]()
    for combine in COMBINATIONS:
        with pytest.raises(TypeError, match=rf"{type(other).__name__} has arithmetic.*\.to_numpy\(\)"):
            WAYS[way](lambda x, combine=combine: combine(x * 1, other).sum())(X)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("combine", [operator.sub, operator.mul, operator.lt, np.subtract, lambda y, x: y.sub(x)])
def test_so_is_a_column_on_the_left(combine, way):
    frame = pd.DataFrame({"y": X})
    with pytest.raises(TypeError, match=r"pandas.*\.to_numpy\(\)"):
        WAYS[way](lambda prediction: combine(frame.y, prediction).sum())(X)


def test_a_product_with_named_axes_on_the_left_names_the_remedy():
    with pytest.raises(TypeError, match="to_numpy"):
        bb.grad(lambda x: LABELLED["xarray"]() @ x)(X)


def test_named_axes_on_the_left_give_xarrays_answer():
    rows, columns = xr.DataArray(X, dims="row"), xr.DataArray([1.0, 5.0], dims="column")
    np.testing.assert_array_equal(bb.grad(lambda x: ((rows * x) * columns).data.sum())(X), 6 * X)
    gaps = xr.DataArray([1.0, np.nan, 3.0], dims="time")
    value, gradient = bb.value_and_grad(lambda x: (gaps * x).std().data)(X)
    assert (value, gradient.tolist()) == ((gaps * X).std().data, [-0.5, 0, 1.5])


def test_a_result_with_named_axes_is_refused_with_the_remedy():
    with pytest.raises(TypeError, match=r"DataArray.*Return the \.data"):
        bb.grad(lambda x: (LABELLED["xarray"]() * x).sum())(X)


@pytest.mark.parametrize("name", ["series", "xarray"])
@pytest.mark.parametrize("combine", [operator.mul, np.add, lambda other, x: x - other])
def test_a_compiled_gradient_names_a_labelled_operand(name, combine):
    other = LABELLED[name]()
    with pytest.raises(bb.CompileError, match=rf"{type(other).__name__} has arithmetic.*\.to_numpy\(\)"):
        bb.compile(bb.grad(lambda x: combine(other, x).sum()))(X)


def test_where_numpy_goes_by_position_a_series_still_serves():
    series = pd.Series([4.0, 0.0, 6.0], index=[2, 0, 1])

    def f(x):
        return np.where(series > 1, x, 0).sum() + np.concatenate([x, series])[0] + np.dot(x, series)

    np.testing.assert_array_equal(bb.grad(f)(X), [6, 0, 7])
    np.testing.assert_array_equal(bb.Variable(series).data, series.to_numpy())


@pytest.mark.parametrize("other", [np.array(["a"]), np.array([1], object)])
def test_a_constant_that_is_not_numbers_is_refused(other):
    x = bb.Variable(np.ones(1))
    for operation in (lambda: x * other, lambda: other * x):
        with pytest.raises(TypeError, match="expected numbers"):
            operation()


@pytest.mark.parametrize("operation", [np.ma.multiply, lambda masked, x: masked * x, lambda masked, x: x * masked])
def test_masked_arrays_do_not_drop_a_gradient(operation):
    with pytest.raises(TypeError, match=r"masked|lose its gradient"):
        operation(np.ma.array([1.0, 2.0], mask=[0, 1]), bb.Variable(np.ones(2)))


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_a_matrix_is_refused_since_its_star_is_another_product():
    matrix, x = np.matrix([[1.0, 2], [3, 4]]), bb.Variable(np.eye(2))
    for operation in (lambda: matrix * x, lambda: x * matrix):
        with pytest.raises(TypeError, match=r"matrix has arithmetic of its own|lose its gradient"):
            operation()


def test_another_librarys_ufunc_is_not_taken_for_numpys_of_that_name():
    from numpy._core._rational_tests import gcd

    with pytest.raises(TypeError, match="does not support the ufunc gcd"):
        gcd(bb.Variable(np.array([4])), 6)


def test_a_gradient_passed_to_backward_is_not_taken_for_a_flag():
    with pytest.raises(TypeError, match=r"y\.grad = gradient"):
        (bb.Variable(1.0) * 3).backward(np.array(2.0))
