import numpy as np
import pytest

import bibun as bb
from hunts.native import assert_native


def plain(value):
    """A copy of a result, with its types spelled out, that can be compared."""
    if isinstance(value, bb.Variable):
        return ["Variable", value.requires_grad, value.creator is None, np.array(value.data)]
    if isinstance(value, np.ndarray | np.generic):
        return [type(value).__name__, np.array(value)]
    if isinstance(value, dict):
        return [type(value).__name__, *([key, plain(item)] for key, item in value.items())]
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(plain, value)]
    return [type(value).__name__, np.array(value) if type(value) is float else value]


def assert_alike(actual, expected):
    if isinstance(expected, list):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, strict=True)
    else:
        assert actual == expected


@pytest.fixture
def as_eager():
    """Runs a generator twice, with `bb.compile` and with no decorator, and compares all that it yields.

    Returns the functions that were compiled.
    """

    def check(scenario):
        compiled, runs = [], []

        def decorator(function):
            compiled.append(bb.compile(function))
            return compiled[-1]

        for each in (lambda function: function, decorator):
            bb.seed(0)
            runs.append([plain(value) for value in scenario(each)])
        assert runs[0]
        assert_alike(runs[1], runs[0])
        if executables := [executable for function in compiled for executable in function.executables]:
            assert_native(*executables)
        assert any(function.last_path for function in compiled)
        return compiled

    return check
