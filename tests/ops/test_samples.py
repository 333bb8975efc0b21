"""Each sample line, in every mode."""

import functools
import re

import numpy as np
import pytest
from ops.runners import WRAPPED, assert_same, through_tape, through_variables
from ops.samples import EAGER_SAMPLES, NAMES, SAMPLES, Sample

import bibun as bb
from bibun.ops.registry import FUNCTIONS, UFUNCS
from hunts.native import assert_native

TRACEABLE = list(map(Sample, SAMPLES))
ALL = TRACEABLE + list(map(Sample, EAGER_SAMPLES))
BOTH_FLOATS = pytest.mark.parametrize("dtype", [np.float64, np.float32])
STEP = 1e-6

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in sqrt")


def each(samples):
    return pytest.mark.parametrize("sample", samples, ids=repr)


def differentiable(samples):
    return each([sample for sample in samples if sample.floats])


def as_loss(sample, integers):
    """One curved number that depends on every element of every float result."""

    def loss(floats):
        total = 0 * np.sum(floats[0]).real
        for position, result in enumerate(sample(*floats, *integers)):
            if np.result_type(result).kind == "c":
                result = np.real(result * (0.8 + 0.6j))
            if np.result_type(result).kind == "f":
                weights = np.random.default_rng(position).uniform(0.5, 1.5, np.shape(result)).astype(total.dtype)
                total = total + np.sum(np.arctan(result) * weights)
        return total

    return loss


def problem(sample, dtype=np.float64):
    """A loss, a point and a direction."""
    arrays, count = sample.arguments(dtype), len(sample.floats)
    return as_loss(sample, arrays[count:]), arrays[:count], sample.arguments(dtype, seed=1)[:count]


def along(gradients, direction):
    return sum(np.sum(gradient.conj() * step).real for gradient, step in zip(gradients, direction, strict=True))


def difference(function, point, direction):
    ahead, behind = ([np.array(x + h * d) for x, d in zip(point, direction, strict=True)] for h in (STEP, -STEP))
    return (function(ahead) - function(behind)) / (2 * STEP)


def test_every_registered_function_has_a_sample():
    names = re.findall(r"\b(?:np|la|fft|emath|special)\.\w+|sliding_window_view", " ".join(SAMPLES + EAGER_SAMPLES))
    sampled = {eval(name, dict(NAMES)) for name in names} - {np.nan, np.inf}
    assert FUNCTIONS.keys() - sampled == set()
    assert UFUNCS.keys() - {function.__name__ for function in sampled if isinstance(function, np.ufunc)} == set()


@BOTH_FLOATS
@each(ALL)
def test_variables_match_numpy(sample, dtype):
    assert_same(through_variables(sample, sample.arguments(dtype)), sample(*sample.arguments(dtype)), dtype)


@BOTH_FLOATS
@each(TRACEABLE)
def test_tapes_match_numpy(sample, dtype):
    assert_same(through_tape(sample, sample.arguments(dtype)), sample(*sample.arguments(dtype)), dtype)


@WRAPPED
@differentiable(TRACEABLE)
def test_results_follow_their_operands_where_numpy_gives_views(sample, run):
    def overwritten(*arrays):
        results = sample(*arrays)
        for array in arrays[: len(sample.floats)]:
            array[...] = 7 * array + 1
        return results

    assert_same(run(overwritten, sample.arguments()), overwritten(*sample.arguments()))


@differentiable(ALL)
def test_gradient_matches_differences(sample):
    loss, point, direction = problem(sample)
    expected = difference(loss, point, direction)
    assert along(bb.grad(loss)(point), direction) == pytest.approx(expected, rel=1e-6, abs=1e-7)


@BOTH_FLOATS
@differentiable(ALL)
def test_forward_matches_reverse(sample, dtype):
    loss, point, direction = problem(sample, dtype)
    gradients = bb.grad(loss)(point)
    assert {gradient.dtype for gradient in gradients} == {np.dtype(dtype)}
    tolerance = 1e-10 if dtype is np.float64 else 2e-4
    slope = bb.jvp(loss, (point,), (direction,))[1]
    assert slope == pytest.approx(along(gradients, direction), rel=tolerance, abs=tolerance)


@differentiable(ALL)
def test_second_derivatives_match_differences(sample):
    loss, point, direction = problem(sample)

    def by_reverse(x):
        return along(bb.grad(loss)(x), direction)

    def by_forward(x):
        return bb.jvp(loss, (x,), (direction,))[1]

    expected = pytest.approx(difference(by_reverse, point, direction), rel=1e-5, abs=1e-6)
    assert along(bb.grad(by_reverse)(point), direction) == expected
    assert along(bb.grad(by_forward)(point), direction) == expected
    assert bb.jvp(by_reverse, (point,), (direction,))[1] == expected


@pytest.mark.parametrize("which", ["all", "every other"])
@each(TRACEABLE)
def test_vmap_matches_a_loop(sample, which):
    examples = [sample.arguments(seed=seed) for seed in range(3)]
    count = len(examples[0])
    mapped = [which == "all" or (count - position) % 2 == 1 for position in range(count)]
    examples = [[x if flag else first for x, first, flag in zip(e, examples[0], mapped, strict=True)] for e in examples]
    stacks = [np.stack(xs) if flag else xs[0] for flag, *xs in zip(mapped, *examples, strict=True)]

    def wrapped(*arrays):  # A plain array cannot be indexed by a batched one.
        model = arrays[-1]
        return sample(*(np.asarray(array, like=model) for array in arrays))

    expected = [np.stack(results) for results in zip(*(sample(*example) for example in examples), strict=True)]
    assert_same(bb.vmap(wrapped, in_axes=tuple(0 if flag else None for flag in mapped))(*stacks), expected)


def values_and_gradients(samples, arguments):
    results = []
    for sample, arrays in zip(samples, arguments, strict=True):
        count = len(sample.floats)
        results += sample(*arrays)
        if count:
            results += bb.grad(as_loss(sample, arrays[count:]))(arrays[:count])
    return results


@BOTH_FLOATS
@pytest.mark.parametrize("first", range(0, len(TRACEABLE), 8), ids=lambda first: repr(TRACEABLE[first]))
def test_compiled_matches_eager(first, dtype):
    samples = TRACEABLE[first : first + 8]
    eager = functools.partial(values_and_gradients, samples)
    compiled = bb.compile(eager)
    for _ in range(2):  # The first call may run eagerly.
        compiled([sample.arguments(dtype, seed=1) for sample in samples])
    arguments = [sample.arguments(dtype) for sample in samples]
    assert_same(compiled(arguments), eager(arguments), dtype)
    assert_native(*compiled.executables)
