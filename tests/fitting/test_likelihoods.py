"""Counts, errors in x, correlated errors, profile intervals and prediction bands."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import bibun as bb
from bibun.fitting import FitResult

X = np.linspace(0, 10, 40)
NOISE = np.random.default_rng(0).normal(size=(2, len(X)))


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


def line(x, a, b):
    return a + b * x


Y = decay(X, 3, 2, 0.5) + 0.2 * NOISE[0]
COUNTS = np.random.default_rng(0).poisson(decay(X, 30, 3, 1), (400, len(X)))


def deviance(y, mean):
    return 2 * np.sum(special.kl_div(y, mean))


def test_counts_are_fitted_by_their_likelihood():
    result = bb.fit(decay, X, COUNTS[0], [1, 1, -5], noise="poisson")
    best = optimize.minimize(lambda p: deviance(COUNTS[0], decay(X, *p)), [30, 3, 1], method="Nelder-Mead", tol=1e-10)
    assert result.parameters == pytest.approx(best.x, rel=1e-5)
    assert (result.deviance, result.aic) == pytest.approx((best.fun, best.fun + 6))
    for end in result.interval("tau"):
        held = optimize.minimize(
            lambda p, end=end: deviance(COUNTS[0], decay(X, p[0], end, p[1])), [30, 2], method="Nelder-Mead"
        )
        assert held.fun - best.fun == pytest.approx(stats.chi2.ppf(0.95, 1), abs=1e-3)
    assert "Poisson deviance" in str(FitResult.from_json(result.to_json()))
    lower, upper = result.band(prediction=True)
    assert 0.93 < np.mean((lower <= COUNTS) & (upper >= COUNTS)) < 0.99


def test_poisson_fits_are_unbiased_and_cover():
    result = bb.fit(decay, X, COUNTS, [10, 1, 1], noise="poisson")
    assert result.converged.all() and np.median(result.values["tau"]) == pytest.approx(3, abs=0.06)
    assert 0.92 < np.mean(np.abs(result.values["tau"] - 3) < 1.96 * result.stderr["tau"]) < 0.98


def test_errors_cover_where_the_expected_count_is_near_zero():
    x, options = np.arange(30.0), {"noise": "poisson", "bounds": {"c": (0, None)}}
    counts = np.random.default_rng(3).poisson(decay(x, 20, 2, 0.05), (300, 30))
    batch = bb.fit(decay, x, counts, [20, 2, 0.1], **options)
    assert np.mean(np.abs(batch.values["c"] - 0.05) < 1.96 * batch.stderr["c"]) > 0.93
    at = int(np.argmin(batch.values["c"]))
    one = bb.fit(decay, x, counts[at], [20, 2, 0.1], **options)
    assert one.stderr["c"] == pytest.approx(batch.stderr["c"][at], rel=1e-3)
    assert 1.96 * one.stderr["c"] == pytest.approx(one.interval("c").high, rel=0.4)
    together = bb.fit(decay, x, counts[[at, at]], [20, 2, 0.1], shared=["c"], **options)
    assert together.stderr["c"] == pytest.approx(one.stderr["c"] / 2**0.5, rel=1e-3)


def test_counts_with_no_background_end_on_the_edge_of_what_is_possible():
    sparse = np.random.default_rng(1).poisson(decay(X, 10, 1, 0), (20, len(X)))
    result = bb.fit(decay, X, sparse, [5, 2, 1], noise="poisson")
    assert result.converged.all() and result.fitted.min() > -1e-3
    assert all(result.deviance <= [deviance(y, decay(X, 10, 1, 0)) for y in sparse])


@pytest.mark.parametrize(("model", "truth"), [(line, [1, 2]), (lambda x, a, rate: a * np.sin(rate * x), [2, 1.3])])
def test_errors_in_x_give_the_orthogonal_regression(model, truth):
    x_sigma = np.where(np.arange(len(X)) == 3, 1e-9, 0.2)
    x, y = X + x_sigma * NOISE[0], model(X, *truth) + 0.1 * NOISE[1]
    result = bb.fit(model, x, y, np.multiply(truth, 1.02), sigma=0.1, x_sigma=x_sigma, absolute_sigma=True)

    def residuals(unknown):
        return np.append((y - model(x + x_sigma * unknown[2:], *unknown[:2])) / 0.1, unknown[2:])

    best = optimize.least_squares(residuals, np.append(truth, 0 * X), xtol=1e-14, ftol=1e-14, gtol=1e-14)
    assert result.parameters == pytest.approx(best.x[:2], rel=1e-6)
    assert result.covariance == pytest.approx(np.linalg.inv(best.jac.T @ best.jac)[:2, :2], rel=1e-3)
    assert FitResult.from_json(result.to_json()).chi_squared == pytest.approx(2 * best.cost)


def test_a_covariance_matrix():
    covariance = 0.04 * 0.7 ** np.abs(X[:, None] - X) * np.outer(1 + X / 9, 1 + X / 9)
    y = np.where(np.arange(len(X)) == 0, np.nan, Y)
    result = bb.fit(decay, X, y, [1, 1, 0], sigma=covariance)
    values, expected = optimize.curve_fit(decay, X[1:], Y[1:], [3, 2, 0], covariance[1:, 1:], xtol=1e-14, ftol=1e-14)
    assert result.parameters == pytest.approx(values, rel=1e-5)
    assert FitResult.from_json(result.to_json()).covariance == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_profile_interval_ends_where_the_test_begins_to_reject(is_absolute):
    result = bb.fit(decay, X, Y, [1, 1, 0], sigma=0.2, absolute_sigma=is_absolute)
    low, high = result.interval("tau", 0.9)
    assert 0 < result.values["tau"] - low < high - result.values["tau"]
    for end in (low, high):
        rise = np.linalg.lstsq(np.column_stack([np.exp(-X / end), 1 + 0 * X]), Y)[1][0] / 0.04 - result.chi_squared
        chance = stats.chi2.cdf(rise, 1) if is_absolute else stats.f.cdf(rise / result.reduced_chi_squared, 1, 37)
        assert chance == pytest.approx(0.9, abs=1e-4)


def test_an_end_that_the_data_do_not_set():
    assert bb.fit(decay, X, Y, [1, 1, 0], bounds={"tau": (0, 2)}).interval("tau").high == 2
    slow = bb.fit(lambda x, tau: np.exp(-x / tau), X, 1 - 0.002 * X + 0.1 * NOISE[0], [50]).interval("tau")
    assert 0 < slow.low < slow.high == np.inf


def test_the_intervals_of_exact_data_and_of_an_undetermined_parameter():
    assert bb.fit(decay, X, decay(X, 3, 2, 1), [1, 1, 0]).interval("tau") == pytest.approx((2, 2))
    assert bb.fit(lambda x, a, b: a + b + 0 * x, X, Y, [1, 1]).interval("a") == (-np.inf, np.inf)


def test_a_prediction_band_and_r_squared():
    result, expected = bb.fit(line, X, Y, [0, 0], sigma=7), stats.linregress(X, Y)
    error = np.sqrt(result.rss / 38 * (1 + 1 / 40 + (12 - X.mean()) ** 2 / (40 * X.var())))
    ends = stats.t.interval(0.95, 38, expected.intercept + 12 * expected.slope, error)
    assert np.ravel(result.band([12], prediction=True)) == pytest.approx(ends)
    assert result.r_squared == pytest.approx(expected.rvalue**2)
    with pytest.raises(ValueError, match="needs the sigma there"):
        bb.fit(line, X, Y, [0, 0], sigma=1 + X).band([12], prediction=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "shot"}, "choose"),
        ({"noise": "poisson", "y": -Y}, "raw counts"),
        ({"noise": "poisson", "sigma": 1}, "leave out sigma"),
        ({"x_sigma": 1}, "give sigma too"),
        ({"x_sigma": -1, "sigma": 1}, "0 or more"),
        ({"x_sigma": 0.1, "sigma": 1, "model": lambda x, a, b: a + b * np.cumsum(x)}, "its own x alone"),
        ({"sigma": np.ones((40, 40))}, "positive definite"),
        ({"sigma": np.tri(40)}, "symmetric"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        bb.fit(**{"model": line, "x": X, "y": Y, "start": [1, 1]} | options)


def test_a_prediction_band_neither_ignores_sigma_nor_leaves_out_errors_in_x():
    with pytest.raises(ValueError, match="leave out sigma"):
        bb.fit(line, X, np.round(X + 3), [1, 1], noise="poisson").band(prediction=True, sigma=2)
    result = bb.fit(line, X + 0.5 * NOISE[0], X + 0.1 * NOISE[1], [1, 1], sigma=0.1, x_sigma=0.5)
    with pytest.raises(ValueError, match="errors in x too"):
        result.band(prediction=True)
    lower, upper = result.band(prediction=True, sigma=np.hypot(0.1, 0.5))
    assert np.mean((lower < result.y) & (result.y < upper)) >= 0.9
