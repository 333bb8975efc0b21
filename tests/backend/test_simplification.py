import numpy as np
import pytest
from ops.runners import compiled

import bibun as bb
from bibun.nn import functional as F


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_division_by_a_power_of_two_is_exact_to_the_ends_of_the_range(dtype):
    limits = np.finfo(dtype)
    x = np.array([0, -0.0, limits.smallest_subnormal, limits.tiny, 1, -3, limits.max, np.inf], dtype)
    powers = [limits.minexp - 5, limits.minexp - 2, limits.minexp, limits.minexp + 1, -1, 3, limits.maxexp - 1]

    def quotients(x):
        return np.stack([x / 2.0**power for power in powers])

    with np.errstate(all="ignore"):
        assert bb.compile(quotients)(x).tobytes() == quotients(x).tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arithmetic_rounds_bit_for_bit_as_numpys(dtype):
    def thirds(x):
        return np.stack([x * (1 / 3), x / 3, x * (1 / 3) + x, x * 3 * (1 / 3), (x + 1e7) - 1e7])

    x = np.random.default_rng(0).normal(size=100).astype(dtype)
    assert compiled(thirds, [x]).tobytes() == thirds(x).tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_value_that_is_computed_twice_still_equals_its_own_maximum(dtype):
    def peaks(x):
        return F.softmax(x / 3, -1), bb.grad(lambda x: np.max(x * 0.7 + 0.1, -1).sum())(x)

    x = (1e10 * np.random.default_rng(0).permutation(np.linspace(1, 2, 2000)).reshape(20, 100)).astype(dtype)
    winners = (x == x.max(-1, keepdims=True)).astype(dtype)
    np.testing.assert_array_equal(compiled(peaks, [x]), [winners, winners * 0.7])
