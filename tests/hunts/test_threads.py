from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bibun as bb
from hunts.threads import CHECKS


@pytest.mark.parametrize("check", CHECKS)
def test_a_slice_of_the_hunt(check):
    assert check(8000, threads=4) == 0


def root_and_slope():
    x = bb.Variable(np.array([4.0, -1.0]))
    with np.errstate(invalid="ignore"):
        np.sqrt(x).sum().backward()
    return x.grad[0]


@pytest.mark.parametrize("mode", [bb.no_grad, bb.detect_nan])
def test_a_thread_does_not_inherit_its_makers_mode(mode):
    with ThreadPoolExecutor(1) as pool:
        with mode():
            assert pool.submit(root_and_slope).result() == 0.25
        assert pool.submit(root_and_slope).result() == 0.25


def test_a_thread_that_starts_under_a_transform_compiles_as_usual():
    double = bb.compile(lambda x: x * 2)
    with ThreadPoolExecutor(1) as pool:
        assert bb.grad(lambda x: x * pool.submit(float, 3).result())(1.0) == 3
        assert pool.submit(double, np.ones(2)).result().tolist() == [2, 2]
    assert len(double.executables) == 1
