"""Each program of benchmarks/loops is one native call, with the eager result and a right gradient. None is timed."""

import numpy as np
import pytest

import bibun as bb
from benchmarks.loops.__main__ import PROGRAMS
from hunts.native import assert_native


def assert_rolled(compiled):
    segment, *others = compiled.last_path
    assert len(others) <= 1  # After a loop that swaps buffers and may break, Python chooses the array that is meant.
    assert not segment.structure.unrolled
    assert_native(*compiled.executables)


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    program = PROGRAMS[name]
    first, *others = program.arguments(program.small)

    def loss(x):
        return np.sum(np.sin(program.function(x, *others)))

    compiled, slope = bb.compile(program.function), bb.compile(bb.grad(loss))
    np.testing.assert_allclose(compiled(first, *others), program.function(first, *others), 1e-9, 1e-12)
    direction = 1e-6 * np.random.default_rng(1).normal(size=first.shape)
    difference = (loss(first + direction) - loss(first - direction)) / 2
    assert np.vdot(slope(first), direction) == pytest.approx(difference, rel=1e-5, abs=1e-13)
    assert_rolled(compiled)
    assert_rolled(slope)
