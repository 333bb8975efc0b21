"""Compiled gradients of loops that keep their residuals on a stack."""

import pytest

from hunts.kernels.loop_gradients import check_loop_gradients


@pytest.mark.parametrize("seed", range(40, 70))
def test_random_loops_match_eager_gradients(seed):
    check_loop_gradients(seed)
