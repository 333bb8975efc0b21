"""A shortcut records what `Variable.apply` does."""

import itertools

import numpy as np
import pytest

import bibun as bb
from bibun.autodiff.shortcuts import SHORTCUTS
from bibun.ops.registry import UFUNCS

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
    with np.errstate(all="ignore"):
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


@pytest.mark.parametrize("ufunc", SHORTCUTS, ids=lambda ufunc: ufunc.__name__)
def test_a_shortcut_equals_the_general_way(ufunc):
    def general(*operands):
        return UFUNCS[ufunc.__name__](*(np.array(x) if isinstance(x, list) else x for x in operands))

    for names in itertools.product(OPERANDS, repeat=ufunc.nin):
        if variables([OPERANDS[name]() for name in names]) and (ufunc is not np.ldexp or names[1] == "integers"):
            np.testing.assert_equal(outcome(ufunc, names), outcome(general, names), err_msg=str(names))


@pytest.mark.parametrize("other", [np.array([1j]), np.array(["a"]), np.array([1], object)])
def test_a_constant_that_is_not_plain_and_real_is_refused(other):
    x = bb.Variable(np.ones(1))
    for operation in (lambda: x * other, lambda: other * x):
        with pytest.raises(TypeError, match=r"complex|real numbers|masked"):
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
