import numpy as np
import pytest
from scipy import optimize, stats

import bibun as bb
from bibun.fitting import FitResult

X = np.linspace(0, 10, 30)


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


YS = decay(X, np.array([[3], [1], [-2]]), 2, 0.5) + np.random.default_rng(0).normal(0, 0.1, (3, len(X)))


def joined(xs, ys, tau=None):
    """One dense fit: each set's a and c, and then tau."""

    def model(_, *p):
        return np.concatenate([decay(x, p[2 * at], tau or p[-1], p[2 * at + 1]) for at, x in enumerate(xs)])

    y = np.concatenate(ys)
    values, covariance = optimize.curve_fit(model, None, y, [1, 0] * len(xs) + [2] * (not tau), ftol=1e-14, xtol=1e-14)
    return values, np.sqrt(covariance.diagonal()), np.sum((y - model(None, *values)) ** 2)


@pytest.mark.parametrize("lengths", [None, [30, 17, 2]])
def test_it_is_the_dense_fit(lengths):
    x, y = (X, YS) if lengths is None else ([X[:n] for n in lengths], [y[:n] for y, n in zip(YS, lengths, strict=True)])
    xs = [X] * 3 if lengths is None else x
    values, errors, rss = joined(xs, y)
    result = bb.fit(decay, x, y, [1, 9, 0], shared=["tau"])
    for each in (result, FitResult.from_json(result.to_json(), decay)):
        assert type(each.values["tau"]) is float and "over 3 data sets" in str(each)
        assert (each.values["tau"], each.stderr["tau"]) == pytest.approx((values[-1], errors[-1]), rel=1e-5)
        assert each.values["a"] == pytest.approx(values[:-1:2], rel=1e-5)
        assert each.stderr["c"] == pytest.approx(errors[1::2], rel=1e-4)
        assert each.reduced_chi_squared == pytest.approx(rss / (sum(map(len, xs)) - 7))
        assert each[1].predict(xs[1]) == pytest.approx(each.fitted[1])
    for end in result.interval("tau"):
        ratio = (joined(xs, y, end)[2] - rss) / result.reduced_chi_squared
        assert stats.f.cdf(ratio, 1, result.degrees_of_freedom) == pytest.approx(0.95, abs=1e-4)
    low, high = result[1].interval("a")
    assert high - low == pytest.approx(4 * result.stderr["a"][1], rel=0.05)
    assert result.propagate(lambda tau: 2 * tau).stderr == pytest.approx(2 * errors[-1], rel=1e-4)


def test_a_set_without_data_fails_alone_and_starts_are_searched_for():
    result = bb.fit(decay, X, np.vstack([X * np.nan, YS]), shared="tau")
    assert result.failed.tolist() == [True, False, False, False] and "Set 0 failed" in str(result)
    assert result.values["tau"] == pytest.approx(joined([X] * 3, YS)[0][-1], rel=1e-5)
    assert len(result.plot().axes[0].lines) == 8


def test_bounds_hold_for_shared_and_own_parameters():
    result = bb.fit(decay, X, YS, [1, 1, 0], shared=["tau", "c"], bounds={"a": (0, None), "tau": (0, 1.5)})

    def residuals(p):
        return (decay(X, p[:3, None], p[3], p[4]) - YS).ravel()

    best = optimize.least_squares(residuals, [1] * 5, bounds=([0, 0, 0, 0, -9], [9, 9, 9, 1.5, 9]), ftol=1e-14).x
    assert [*result.values["a"], result.values["tau"], result.values["c"]] == pytest.approx(best, abs=1e-5)
    assert result.at_bounds == ["a", "tau"]


def test_a_shared_parameter_that_the_sets_can_undo_is_undetermined():
    result = bb.fit(lambda x, gain, a, tau, c: decay(x, gain * a, tau, c), X, YS, [1, 1, 1, 0], shared=["gain", "tau"])
    assert result.undetermined == ["gain", "a"]
    assert result.stderr["tau"] == pytest.approx(joined([X] * 3, YS)[1][-1], rel=1e-4)


def test_a_robust_loss():
    spoilt = YS + 5 * (np.arange(90).reshape(3, 30) % 31 == 4)
    result, clean = bb.fit(decay, X, spoilt, [1, 1, 0], shared="tau", loss="cauchy"), joined([X] * 3, YS)
    assert result.values["tau"] == pytest.approx(clean[0][-1], abs=clean[1][-1])
    assert result.stderr["tau"] == pytest.approx(clean[1][-1], rel=0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": YS[0]}, "joins data sets"),
        ({"shared": "rate"}, "shared names 'rate'"),
        ({"start": [1, [1, 2, 3], 0]}, "give one number"),
        ({"x": [X, X], "y": list(YS)}, "one x for each y"),
        ({"x": [X, X[1:]], "y": [X, X[1:]], "shared": None}, "differ in length"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        bb.fit(**{"model": decay, "x": X, "y": YS, "start": [1, 1, 0], "shared": "tau"} | options)


def test_lists_that_do_not_match_are_refused():
    with pytest.raises(ValueError, match="None for only some"):
        bb.fit(decay, [X, X], list(YS[:2]), [1, 1, 0], sigma=[0.1, None], shared="tau")
    with pytest.raises(ValueError, match="x must be a list too"):
        bb.fit(decay, X, [YS[0], YS[1, :9]], [1, 1, 0], shared="tau")


@pytest.mark.parametrize("x", [X, [X, X]])
def test_a_vector_may_be_as_long_as_the_list_of_sets(x):
    def model(x, sizes, tau):
        return decay(x, sizes[0], tau, sizes[1])

    result = bb.fit(model, x, list(YS[:2]), {"sizes": [1, 0], "tau": 1}, shared="tau")
    np.testing.assert_allclose(result.values["sizes"].ravel(), joined([X, X], YS[:2])[0][:4], rtol=1e-5)


def test_a_covariance_is_not_taken_for_errors_when_y_is_square():
    with pytest.raises(ValueError, match="could be a covariance"):
        bb.fit(decay, X[:5], np.ones((5, 5)), [1, 1, 0], sigma=np.eye(5) + 0.5, shared="tau")
