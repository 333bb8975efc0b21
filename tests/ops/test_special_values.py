"""Where infinities, zeros and singular matrices meet functions that are built from others, NumPy is the oracle."""

import numpy as np
import pytest
from ops.runners import EVERY_WAY, assert_same

import bibun as bb

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def _flat_written(x):
    y = x * 1
    y.flat[1:] = x[:2]
    y.flat[[0, 1]] = x
    return [y]


def _convolved(a, v):
    return [each(a, v, mode) for each in (np.convolve, np.correlate) for mode in ("full", "same", "valid")]


CASES = [
    (_convolved, [[1, 2, 3, 4, 5], [np.inf, 2, 1, 3]]),
    (_convolved, [[1, -np.inf], [1, 2, 3]]),
    (_convolved, [np.arange(1, 700), [np.inf, *range(1, 500)]]),
    (lambda x: [np.percentile(x, [0, 10, 20, 50, 80, 90, 100])], [[-np.inf, 1, 2, 3, np.inf]]),
    (lambda x: [np.polyval([2, 0, 1], x)], [[-np.inf, 3]]),
    (lambda x: [np.linalg.cond(x, p) for p in (1, "fro", np.inf)], [[[[1, 2], [2, 4]], [[1, 2], [3, 4]]]]),
    (lambda x: [np.linalg.cond(x)], [np.zeros((2, 2))]),
    (_flat_written, [[1, 2, 3, 4, 5, 6]]),
]


@EVERY_WAY
@pytest.mark.parametrize(("function", "operands"), CASES)
def test_as_in_numpy(run, function, operands):
    arrays = [np.array(each, float) for each in operands]
    assert_same(run(function, arrays), function(*arrays))


@EVERY_WAY
def test_singular_values_of_an_infinite_matrix(run):
    """NumPy gives NaN or raises, according to its version."""

    def function(x):
        return [np.linalg.svdvals(x)]

    stack = np.array([np.eye(3), [[np.inf, 1, 2], [3, 4, 5], [6, 7, 9]]])
    assert_same(run(lambda x: [np.linalg.cond(x)], [stack]), [np.linalg.cond(stack)])
    try:
        expected = function(stack)
    except np.linalg.LinAlgError:
        with pytest.raises(np.linalg.LinAlgError):
            run(function, [stack])
    else:
        assert_same(run(function, [stack]), expected)


@EVERY_WAY
def test_an_infinity_does_not_hide_a_nan_from_cond(run):
    """NumPy 2.4 raises and 2.6 gives NaN. Neither gives infinity."""
    matrix = np.array([[np.inf, np.nan], [1, 2]])
    try:
        expected = np.linalg.cond(matrix)
    except np.linalg.LinAlgError:
        with pytest.raises(np.linalg.LinAlgError):
            run(lambda x: [np.linalg.cond(x)], [matrix])
    else:
        assert_same(run(lambda x: [np.linalg.cond(x)], [matrix]), [expected])


def test_an_array_of_halves_is_no_square_root():
    def roots(x):
        return [1 / np.power(x, np.full(3, 0.5)), 1 / x**0.5]

    x = np.array([-np.inf, -0.0, 4])
    assert_same(bb.compile(roots)(x), [np.array([0, np.inf, 0.5]), np.array([np.nan, -np.inf, 0.5])])


def test_a_value_that_only_an_empty_array_uses_gets_no_gradient():
    assert bb.grad(lambda x: np.sum(np.zeros((0, 2)) + np.sqrt(x)))(np.array([0.0, 1.0])).tolist() == [0, 0]


def test_a_missing_choice_is_a_value_error():
    with pytest.raises(ValueError, match="no choice 2"):
        np.choose([0, 2], [bb.Variable([1.0, 2.0]), 0.0])


def test_a_geometric_sequence_cannot_include_zero():
    with pytest.raises(ValueError, match="cannot include zero"):
        bb.compile(lambda x: np.geomspace(x[0], x[1], 3))(np.array([0.0, 1.0]))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_geometric_sequence_between_extreme_ends():
    start, stop = np.array([0.75, 0.75, np.inf, 1e-200, -2]), np.array([np.inf, -np.inf, 1, 1e200, -np.inf])
    np.testing.assert_allclose(bb.compile(np.geomspace)(start, stop), np.geomspace(start, stop), rtol=1e-12)


@pytest.mark.parametrize("function", [np.partition, np.argpartition])
@pytest.mark.parametrize(("shape", "kth", "axis"), [((0, 1), 2, -1), ((2, 0, 5), -3, None)])
def test_any_place_partitions_an_empty_array(function, shape, kth, axis):
    found = bb.compile(lambda x: function(x, kth, axis))(np.zeros(shape))
    np.testing.assert_array_equal(found, function(np.zeros(shape), kth, axis), strict=True)


_INFINITE = np.array([1.0, -np.inf, 2.0, np.inf, np.inf])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@EVERY_WAY
@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.gradient(np.sin(x * 3), x[0], edge_order=2),
        lambda x: np.gradient(x + _INFINITE, x),
        lambda x: np.gradient(x + _INFINITE, x * x, edge_order=2),
        lambda x: np.interp(x / 2 + 0.7, np.arange(5), _INFINITE),
        lambda x: np.interp(x * 0.4 + 2.5, np.arange(5), _INFINITE),
        lambda x: np.interp(x * np.nan, [0], [1]),
        lambda x: np.dot(x[0], _INFINITE),
        lambda x: np.dot(x[:1], _INFINITE[None]),
        lambda x: np.linalg.multi_dot([x[:3], np.eye(3, 5) + 1, np.diag(_INFINITE)[:, :2], np.ones((2, 2))]),
    ],
)
def test_infinities_spread_as_in_numpys_own_formulas(run, function):
    x = np.arange(5.0)
    assert_same(run(lambda x: [function(x)], [x]), [function(x)])


def test_residuals_that_numpy_lacks_are_refused_only_if_used():
    a, b = np.ones((3, 2)), np.arange(3.0)
    np.testing.assert_allclose(bb.compile(lambda a: np.linalg.lstsq(a, b)[0])(a), [0.5, 0.5])
    with pytest.raises(ValueError, match="has no residuals"):
        bb.compile(lambda a: np.linalg.lstsq(a, b)[1])(a)


def test_a_compiled_argsort_breaks_ties_as_numpy_does():
    x = np.random.default_rng(0).integers(3, size=100).astype(float)
    np.testing.assert_array_equal(bb.compile(lambda x: np.argsort(x))(x), np.argsort(x))
    np.testing.assert_array_equal(bb.compile(lambda x: x.argsort(stable=True))(x), np.argsort(x, stable=True))


@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("function", [np.nanmedian, lambda x, axis: np.nanquantile(x, [0.3, 0.5], axis)])
def test_order_statistics_that_skip_nan_take_an_empty_array(function, axis):
    x = np.zeros((2, 0, 5))
    np.testing.assert_array_equal(bb.compile(function)(x, axis), function(x, axis), strict=True)
