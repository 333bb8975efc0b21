"""Operands whose arithmetic is not NumPy's are refused."""

import numpy as np
import pytest

import bibun as bb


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
