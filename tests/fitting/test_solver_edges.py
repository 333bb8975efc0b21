"""Bounds, walls, blind directions and precision, against closed forms."""

import numpy as np
import pytest

import bibun as bb
from bibun.fitting import solver

X = np.linspace(0, 10, 60)
NOISE = np.random.default_rng(0).normal(0, 0.05, len(X))
Y = 2 * X + 1 + NOISE
DESIGN = np.stack([X, np.ones_like(X)], axis=1)


def line(x, slope, level):
    return slope * x + level


def test_a_step_stops_on_a_lower_bound():
    result = bb.fit(line, X, Y, [4, 0], bounds={"slope": (2.5, None)})
    assert result.values == {"slope": 2.5, "level": pytest.approx(np.mean(Y - 2.5 * X))}


def test_a_fit_that_is_stopped_by_nan_has_not_converged():
    with pytest.raises(bb.FitError, match="ran into values") as caught:
        bb.fit(lambda x, slope: slope * x + np.where(slope < 1, 0, np.nan), X, 2 * X, [0])
    assert caught.value.result.values["slope"] == pytest.approx(1, abs=1e-3)


def test_a_step_to_an_infinite_slope_is_rejected_though_the_cost_falls():
    def evaluate(point):
        root = np.sqrt(point)
        rows = np.stack([0.5 / root, 0.1 - root])
        return rows[-1] @ rows[-1], rows @ rows.T

    # `fit` would hide a failure here by starting again.
    problem = solver.Problem(evaluate, np.zeros(1), np.full(1, np.inf), size=0.01, limit=200)
    states = list(solver.iterate(problem, np.ones(1), solver.NORMAL))
    assert states[0].trial == 0
    assert (states[-1].status, states[-1].point[0]) == (solver.CONVERGED, pytest.approx(0.01))


def test_only_what_the_data_cannot_determine_has_an_infinite_error():
    result, plain = bb.fit(lambda x, a, b, c: line(x, a, b + c), X, Y, [1, 1, 0]), bb.fit(line, X, Y, [1, 0])
    assert result.propagate(lambda b, c: b - c)[1] == np.inf
    assert result.propagate(lambda b, c: b + c) == pytest.approx((plain.values["level"], plain.stderr["level"]))


def test_robust_errors_follow_hubers_formula():
    y, scale = Y + 5 * (np.arange(len(X)) % 5 == 2), 0.05
    result = bb.fit(line, X, y, [2, 1], loss="huber", loss_scale=scale)
    residuals = y - DESIGN @ result.parameters
    variance = np.sum(np.clip(residuals, -scale, scale) ** 2) / (len(X) - 2) / np.mean(abs(residuals) < scale) ** 2
    # The solver's weights vary along x, which the formula leaves out.
    expected = np.sqrt(variance * np.diag(np.linalg.inv(DESIGN.T @ DESIGN)))
    assert list(result.stderr.values()) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_narrow_data_are_fitted_in_float64(dtype):
    x, y = (7 * X + 1).astype(dtype), (100 * Y).astype(dtype)
    result = bb.fit(lambda x, slope, level: slope * np.log(x) + level, x, y, [1, 0])
    assert result.parameters == pytest.approx(np.polyfit(np.log(x.astype(float)), y.astype(float), 1), rel=1e-10)
    assert result.x.dtype == result.y.dtype == np.float64


def test_a_convolution_is_not_padded_to_a_length_that_was_fitted_before():
    def blurred(x, slope, level):
        return np.convolve(line(x, slope, level), [0.2, 0.5, 0.3], "same")

    for count in (60, 41):
        x, y = X[:count], Y[:count]
        expected = np.linalg.lstsq(np.stack([blurred(x, 1, 0), blurred(x, 0, 1)], axis=1), y)[0]
        assert bb.fit(blurred, x, y, [1, 0]).parameters == pytest.approx(expected)


def test_the_one_row_of_a_batch_that_does_not_converge_is_flagged():
    def decay(x, a, tau, c):
        return a * np.exp(-x / tau) + c

    result = bb.fit(decay, X, [decay(X, 3, 2, 0.5), X, decay(X, 1, 3, 0)], [1, 1, 0])
    assert result.converged.tolist() == [True, False, True]
    np.testing.assert_allclose(result.values["tau"], [2, np.nan, 3])
