import numpy as np
import pytest

import bibun as bb


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_division_by_a_power_of_two_is_exact_to_the_ends_of_the_range(dtype):
    limits = np.finfo(dtype)
    x = np.array([0, -0.0, limits.smallest_subnormal, limits.tiny, 1, -3, limits.max, np.inf], dtype)
    powers = [limits.minexp - 5, limits.minexp - 2, limits.minexp, limits.minexp + 1, -1, 3, limits.maxexp - 1]

    def quotients(x):
        return np.stack([x / 2.0**power for power in powers])

    with np.errstate(all="ignore"):
        assert bb.compile(quotients)(x).tobytes() == quotients(x).tobytes()
