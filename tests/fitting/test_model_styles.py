"""Models as people write them for curve_fit."""

import copy
import math
import pickle
from math import log

import numpy as np
import pytest
from numpy import zeros
from scipy import optimize

import bibun as bb

X = np.linspace(0, 10, 24)
GAIN = 1.0


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


Y = decay(X, 3, 2, 0.5) + np.random.default_rng(0).normal(0, 0.05, len(X))


def added_up(x, a, tau, c):
    total = np.zeros(len(x))
    total += GAIN * a * np.exp(-x / tau)
    total += c
    return total


def through_a_helper(x, a, tau, c):
    return added_up(np.asarray(x), *np.array([a, tau, c]))


def filled_by_masks(x, a, tau, c):
    total, early = zeros(x.shape), x < 3
    total[early], total[~early] = decay(x[early], a, tau, c), decay(x[~early], a, tau, c)
    return total


def shifting_x(x, a, tau, c):
    x -= 1
    return decay(x + 1, a, tau, c)


def as_a_list(x, a, tau, c):
    return [decay(each, a, tau, c) for each in x]


def with_math(x, a, tau, c):
    return decay(x, math.pow(2, log(a * a, 4)), math.sqrt(tau * tau), c * math.erf(9.0))


@pytest.mark.parametrize("model", [added_up, through_a_helper, filled_by_masks, shifting_x, as_a_list, with_math])
def test_a_style_gives_the_plain_fit(model):
    values, covariance = optimize.curve_fit(decay, X, Y, [1, 1, 0], xtol=1e-14, ftol=1e-14)
    result = bb.fit(model, X, Y, [1, 1, 0])
    assert result.parameters == pytest.approx(values, rel=1e-6)
    assert result.covariance == pytest.approx(covariance, rel=1e-4)
    assert np.array_equal(result.x, X)
    assert np.mean(result.band(), axis=0) == pytest.approx(decay(X, *values), rel=1e-6)
    assert result.origin.task.model.compiles or model is filled_by_masks


def test_a_model_that_fills_an_array_sees_a_changed_global(monkeypatch):
    before = bb.fit(added_up, X, Y, [1, 1, 0]).values["a"]
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert bb.fit(added_up, X, Y, [1, 1, 0]).values["a"] == pytest.approx(before / 2)


def test_a_step_outside_the_domain_of_a_math_function_is_rejected():
    def model(x, a, k):
        return a * np.exp(-x * math.sqrt(k))

    y = model(X, 2, 0.01)
    assert bb.fit(model, X, y, [1, 4]).parameters == pytest.approx([2, 0.01])
    assert bb.fit(model, X, [y, y], [1, 4]).parameters[1] == pytest.approx([2, 0.01])


def test_a_point_where_the_model_has_no_value_is_named():
    with pytest.raises(bb.FitError, match=r"only 1 of 24 points, first at x = 0\.0"):
        bb.fit(lambda x, a, k: a * np.sin(k * x) / x, X, np.sinc(X), [1, 3])


def hill(x, top, k, n):
    return top / (1 + (k / x) ** n)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (hill, [3, 2, 1.5]),
        (lambda x, a, b: a * x**b, [2, 0.5]),
        (lambda t, tau, beta: np.exp(-((t / tau) ** beta)), [3, 0.6]),
        (lambda t, a: a * (1 + np.exp(-a / t)), [2]),  # Its slope at 0 is 1, and not 0.
    ],
)
def test_a_finite_model_fits_where_the_chain_rule_is_not_finite(model, truth):
    y, start = model(X, *truth) + np.random.default_rng(1).normal(0, 0.02, len(X)), np.ones(len(truth))
    values, covariance = optimize.curve_fit(model, X, y, start, xtol=1e-14, ftol=1e-14)
    result = bb.fit(model, X, y, start)
    assert result.parameters == pytest.approx(values, rel=1e-6)
    assert result.covariance == pytest.approx(covariance, rel=1e-4)
    assert np.mean(result.band(), axis=0) == pytest.approx(model(X, *values), rel=1e-6)
    if model is hill:
        assert bb.fit(model, X, y).parameters == pytest.approx(values, rel=1e-6)
        assert bb.fit(model, X, [y, y], start).parameters[1] == pytest.approx(values, rel=1e-6)
        assert result.origin.path()[-1] == pytest.approx(values, rel=1e-6)


def test_a_saved_or_copied_result_remembers_its_bounds():
    result = bb.fit(decay, X, Y, [1, 2, 0], bounds={"c": (None, 0.3)}, fixed=["tau"])
    loaded = bb.fitting.FitResult.from_json(result.to_json())
    for other in (loaded, pickle.loads(pickle.dumps(result)), copy.deepcopy(result)):
        assert (other.at_bounds, str(other)) == (["c"], str(result))
    assert copy.deepcopy(result).predict(X) == pytest.approx(result.fitted)
