import numpy as np
import pytest

import bibun as bb
from hunts.native import assert_native


@pytest.fixture
def rng():
    bb.seed(0)
    return np.random.default_rng(0)


@pytest.fixture(params=["eager", "compiled"])
def run(request):
    """Calls a function eagerly, or compiled and three times, as the first calls may themselves be eager."""

    def compiled(function, *args):
        function = bb.compile(function)
        function(*args), function(*args)
        result = function(*args)
        assert_native(*function.executables)
        return result

    return compiled if request.param == "compiled" else lambda function, *args: function(*args)
