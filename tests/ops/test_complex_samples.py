"""Each sample that NumPy computes for complex arrays too, in every mode."""

import ast
import functools
import warnings

import numpy as np
import pytest
from ops.runners import assert_same, through_tape, through_variables
from ops.samples import EAGER_SAMPLES, SAMPLES, Sample
from ops.test_samples import along, difference, each, problem, values_and_gradients

import bibun as bb


def takes_complex(expression):
    sample = Sample(expression)
    if not sample.floats or "special." in expression or "histogramdd" in expression:
        return False
    with warnings.catch_warnings(action="error"):
        try:
            sample(*sample.arguments(complex))
        except (TypeError, ValueError, Warning):
            return False
    return True


def for_complex(lines):
    """Each line without the expressions that NumPy refuses or warns of."""
    parts = ([ast.get_source_segment(line, x) for x in ast.parse(line + ",").body[0].value.elts] for line in lines)
    return [Sample(line) for each in parts if (line := ", ".join(filter(takes_complex, each)))]


TRACEABLE = for_complex(SAMPLES)


@each(TRACEABLE + for_complex(EAGER_SAMPLES))
def test_values_and_derivatives(sample):
    for dtype in (np.complex128, np.complex64):
        expected = sample(*sample.arguments(dtype))
        for run in (through_variables, through_tape)[: 1 + (sample in TRACEABLE)]:
            assert_same(run(sample, sample.arguments(dtype)), expected, dtype)
    loss, point, direction = problem(sample, complex)

    def by_reverse(x):
        return along(bb.grad(loss)(x), direction)

    def by_forward(x):
        return bb.jvp(loss, (x,), (direction,))[1]

    slope, curvature = bb.jvp(by_reverse, (point,), (direction,))
    assert slope == pytest.approx(difference(loss, point, direction), rel=1e-6, abs=1e-7)
    assert by_forward(point) == pytest.approx(slope, rel=1e-10, abs=1e-10)
    assert curvature == pytest.approx(difference(by_forward, point, direction), rel=1e-5, abs=1e-6)
    assert along(bb.grad(by_reverse)(point), direction) == pytest.approx(curvature, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("first", range(2))
def test_compiled_and_batched_match_eager(first):
    """Compiling is slow, so this takes every twelfth line. Each ufunc's code is tested in tests/backend."""
    samples = TRACEABLE[12 * first :: 24]
    eager = functools.partial(values_and_gradients, samples)
    arguments = [sample.arguments(complex) for sample in samples]
    compiled, expected = bb.compile(eager), eager(arguments)
    assert_same(compiled(arguments), expected)
    assert compiled.executables
    stacks = [[x[None] for x in arrays] for arrays in arguments]
    assert_same([y[0] for y in bb.vmap(eager)(stacks)], expected)
