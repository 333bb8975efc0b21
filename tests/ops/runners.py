"""Ways to run a function of plain arrays, each through another of bibun's array types."""

import numpy as np
import pytest

import bibun as bb
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.native import assert_native


def through_variables(function, arrays):
    return [
        result.data if isinstance(result, bb.Variable) else result for result in function(*map(bb.Variable, arrays))
    ]


def through_tape(function, arrays):
    """Trace and replay, and check that each result has the type that the tape inferred."""
    tape, _ = record(function, [type_of(array) for array in arrays])
    results = tape.replay(arrays)
    assert [type_of(result)[:2] for result in results] == [kind[:2] for kind in tape.output_types]
    return results


def compiled(function, arrays):
    native = bb.compile(function)
    for _ in range(2):  # The first call may run eagerly.
        native(*(np.copy(array) if isinstance(array, np.ndarray) else array for array in arrays))
    results = native(*arrays)
    assert_native(*native.executables)
    return results


def eager(function, arrays):
    return function(*arrays)


def assert_same(actual, expected, dtype=np.float64):
    assert len(actual) == len(expected)
    for position, (ours, theirs) in enumerate(zip(map(np.asarray, actual), map(np.asarray, expected), strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {position}"
        tolerance = 2e-5 if {np.dtype(dtype).char, theirs.dtype.char} & set("fF") else 1e-12
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance / 10, err_msg=f"result {position}")


WRAPPED = pytest.mark.parametrize("run", [through_variables, through_tape])
EVERY_WAY = pytest.mark.parametrize("run", [through_variables, through_tape, compiled])
EAGER_AND_COMPILED = pytest.mark.parametrize("run", [eager, compiled])
