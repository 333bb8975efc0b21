"""Whatever curve_fit fits: models that cannot be differentiated, any kind of x, vectors, complex data and formulas."""

import math

import numpy as np
import pytest
from scipy import optimize

import bibun as bb
from bibun.fitting import FitResult
from bibun.fitting.derivatives import quotients

X = np.linspace(0, 10, 40)
NOISE = np.random.default_rng(0).normal(0, 0.03, len(X))


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


Y = decay(X, 3, 2, 0.5) + NOISE


def sealed(value):
    """It stands for a library's compiled code."""
    return np.frombuffer(memoryview(np.float64(1) * value).tobytes())[0]


def opaque(x, a, tau, c):
    return decay(x, sealed(a), sealed(tau), c)


def assert_as_scipy(result, model, x, y, start, **options):
    values, covariance = optimize.curve_fit(model, x, y, start, xtol=1e-14, ftol=1e-14, **options)
    assert result.parameters == pytest.approx(values, rel=1e-5)
    assert result.covariance == pytest.approx(covariance, rel=1e-3)


def test_difference_quotients_are_taken_and_reported():
    result, exact = bb.fit(opaque, X, Y, [1, 1, 0]), bb.fit(decay, X, Y, [1, 1, 0])
    assert_as_scipy(result, decay, X, Y, [1, 1, 0])
    assert "difference quotients" in str(result) and "quotients" not in str(exact) and exact.obstacle is None
    loaded = FitResult.from_json(result.to_json(), opaque)
    assert str(loaded) == str(result)
    assert np.array(loaded.band()) == pytest.approx(np.array(exact.band()), rel=1e-5)
    assert result.interval("tau") == pytest.approx(exact.interval("tau"), rel=1e-5)
    assert result.propagate(lambda tau: 2 * sealed(tau)).stderr == pytest.approx(2 * result.stderr["tau"])
    assert bb.fit(opaque, X, Y).parameters == pytest.approx(exact.parameters, rel=1e-5)


def test_a_derivative_that_the_model_drops_is_noticed():
    def leaky(x, a, tau, c):
        return decay(x, a, (tau + tau.item()) / 2, c)

    result = bb.fit(leaky, X, Y, [1, 1, 0])
    assert_as_scipy(result, decay, X, Y, [1, 1, 0])
    assert "derivative in tau" in result.obstacle


def test_quotients_serve_batches_ties_and_global_fits():
    batch = bb.fit(opaque, X, [Y, 2 * Y], {"a": 1, "tau": 1}, tied={"c": lambda a: sealed(a) / 6})
    assert batch.values["a"][1] == pytest.approx(2 * batch.values["a"][0], rel=1e-5)
    assert batch.stderr["c"] == pytest.approx(batch.stderr["a"] / 6)
    joined = bb.fit(opaque, X, [Y, 2 * Y], [1, 1, 0], shared="tau")
    assert joined.values["tau"] == pytest.approx(bb.fit(decay, X, Y, [1, 1, 0]).values["tau"], rel=1e-5)


@pytest.mark.parametrize(
    ("function", "at", "slope"),
    [
        (lambda p: np.exp(-((p - 1e6 - 1) ** 2)), 1e6, 2 / np.e),
        (lambda p: 1 + p, 1e-30, 1),
        (lambda p: np.exp(p * 1e9), 0, 1e9),
        (lambda p: 1e9 + 1e-3 * p, 0, 1e-3),
        (lambda p: np.float64(np.float32(np.sin(p))), 1, np.cos(1)),
        (lambda p: np.float64(math.sqrt(p) ** 2), 0, 1),
    ],
)
def test_a_quotients_step_suits_the_function(function, at, slope):
    assert quotients(lambda point: function(point[0]), [np.float64(at)])[1][0] == pytest.approx(slope, rel=2e-3)


def test_a_model_may_refuse_a_step_but_not_the_start():
    def strict(x, a, rate):
        return a * np.exp(-x * math.sqrt(sealed(rate)))

    assert bb.fit(strict, X, strict(X, 2, 0.01), [1, 4]).parameters == pytest.approx([2, 0.01])
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        bb.fit(strict, X, Y, [1, -4])
    with pytest.raises(KeyError, match="gain"):
        bb.fit(lambda x, a: a * x * {}["gain"], X, Y, [1])


@pytest.mark.parametrize(
    ("x", "model"),
    [
        (np.column_stack([X, X * X]), lambda x, a, tau, c: decay(x[:, 0], a, tau, c * np.cos(x[:, 1] / 99))),
        (X[::2], lambda x, a, tau, c: decay(np.repeat(x, 2), a, tau, c)),
        ({"time": X}, lambda x, a, tau, c: decay(x["time"], a, tau, c)),
        (None, lambda _, a, tau, c: decay(X, a, tau, c)),
    ],
)
def test_x_is_whatever_the_model_takes(x, model):
    result = bb.fit(model, x, Y, [1, 1, 0])
    assert_as_scipy(result, model, x, Y, [1, 1, 0])
    assert np.mean(result.band(), axis=0) == pytest.approx(result.predict(x))
    assert FitResult.from_json(result.to_json(), model).values == result.values


def test_a_parameter_that_is_a_vector():
    def model(x, coefficients, a):
        return np.polyval(coefficients, x) + a * np.exp(-x)

    result = bb.fit(model, X, Y, {"coefficients": np.zeros(3), "a": 1}, bounds={"coefficients": (-5, 5)})
    assert_as_scipy(result, lambda x, *p: model(x, p[:3], p[3]), X, Y, [0, 0, 0, 1])
    assert result.values["coefficients"] == pytest.approx(result.parameters[:3]) and "coefficients[2]" in str(result)
    assert result.predict(X) == pytest.approx(model(X, **result.values))
    assert result.propagate(lambda coefficients: coefficients[1]).stderr == pytest.approx(
        result.stderr["coefficients"][1]
    )
    assert result.interval("coefficients").low[1] == result.interval("coefficients[1]").low
    assert FitResult.from_json(result.to_json(), model).predict(X) == pytest.approx(result.fitted)
    held = bb.fit(model, X, [Y, 2 * Y], [[0, 0, 0], [1, 2]], fixed=["coefficients[0]"])
    line = bb.fit(lambda x, b, c, a: model(x, [0, b, c], a), X, Y, [0, 0, 1])
    assert held.values["coefficients"][1] == pytest.approx([0, *2 * line.parameters[:2]])


def test_complex_data():
    def impedance(frequency, series, parallel, tau):
        return series + parallel / (1 + 1j * frequency * tau)

    def parts(z):
        return np.concatenate([z.real, z.imag])

    z = impedance(X, 1, 4, 0.7) + NOISE + 2j * NOISE[::-1]
    result = bb.fit(impedance, X, z, [1, 1, 1], sigma=1 + 2j)
    sigma = np.repeat([1.0, 2.0], len(X))
    assert_as_scipy(result, lambda x, *p: parts(impedance(x, *p)), X, parts(z), [1, 1, 1], sigma=sigma)
    assert result.residuals == pytest.approx(z - impedance(X, **result.values))
    assert (result.points, result.degrees_of_freedom) == (40, 77)
    assert result.rss == pytest.approx(np.sum(np.abs(result.residuals) ** 2))
    loaded = FitResult.from_json(result.to_json(), impedance)
    lower, upper = loaded.band([1.0, 2.0], prediction=True)
    assert (upper - lower).imag == pytest.approx(2 * (upper - lower).real, rel=0.1)
    assert len(result.plot().axes[0].lines) == 4


def test_a_formula_with_line_shapes():
    peak = 2 * np.exp(-4 * np.log(2) * ((X - 4) / 1.5) ** 2) + 0.3 + NOISE
    result = bb.fit("gaussian(x, height, center, fwhm) + c", X, peak, [1, 4.5, 1, 0])
    assert result.values == pytest.approx({"height": 2, "center": 4, "fwhm": 1.5, "c": 0.3}, abs=0.05)
    assert FitResult.from_json(result.to_json()).predict(X) == pytest.approx(result.fitted)
    with pytest.raises(ValueError, match=r"voigt takes 5 argument.*x, amplitude, position, width, fraction"):
        bb.fit("voigt(x, a, b)", X, peak)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, tau: a * np.exp(-x / x.std() / tau),
        lambda x, a, tau: a * np.exp(-(x - x[0]) / 20 / tau),
        lambda x, a, tau: a * np.exp(-X[x] / tau),
    ],
)
def test_a_series_means_what_it_does_to_curve_fit(model):
    x = pytest.importorskip("pandas").Series(np.arange(len(X)), index=np.arange(len(X))[::-1])
    y = np.asarray(model(x, 3, 2)) + NOISE
    wanted = optimize.curve_fit(model, x, y, [1, 1])[0]
    np.testing.assert_allclose(bb.fit(model, x, y, [0, 1]).parameters, wanted, rtol=1e-5)
    np.testing.assert_allclose(bb.fit(model, [x, x], [y, y], [1, 1], shared="tau")[1].parameters, wanted, rtol=1e-5)


def test_a_series_is_otherwise_an_array():
    x = pytest.importorskip("pandas").Series(np.where(X[3] == X, np.nan, X), dtype=np.float32)
    result = bb.fit(lambda x, a, tau, c: decay(np.sqrt(x) ** 2, a, tau, c), x, decay(X, 3, 2, 1) + NOISE, [1, 1, 0])
    assert (type(result.x), result.obstacle, result.omitted) == (np.ndarray, None, 1)


@pytest.mark.parametrize("start", [[1 + 1j, 1, 0], np.array([1 + 1j, 1, 0])])
def test_a_complex_start_is_refused(start):
    with pytest.raises(ValueError, match="start of a must be an array of real numbers"):
        bb.fit(decay, X, NOISE, start)
