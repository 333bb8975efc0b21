"""Each program of benchmarks/loops stays native, with the eager result and a right gradient. None is timed."""

import numpy as np
import pytest

import bibun as bb
from benchmarks.loops.__main__ import PROGRAMS
from hunts.native import assert_native


def assert_rolled(compiled, name):
    # jacobi swaps its buffers and may break, so after its loop a cut chooses the array that is meant.
    assert len(compiled.last_path) <= (2 if name == "jacobi" else 1)
    assert not any(segment.structure.unrolled for segment in compiled.last_path)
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
    assert_rolled(compiled, name)
    assert_rolled(slope, name)
