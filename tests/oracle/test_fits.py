"""The kinds of job that lmfit's gallery shows, on made-up data, against lmfit."""

import lmfit
import numpy as np
import pytest

import bibun as bb

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")

X = np.linspace(0.2, 12, 120)
TIGHT = {"xtol": 1e-13, "ftol": 1e-13}


def noise(size, shape=X.shape):
    return np.random.default_rng(0).normal(0, size, shape)


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


def bell(x, height, center, width):
    return height * np.exp(-0.5 * ((x - center) / width) ** 2)


def ringing(x, a, rate, phase, tau):
    return a * np.sin(rate * x + phase) * np.exp(-x / tau)


def two_bells(x, a, b, first, second, width):
    return bell(x, a, first, width) + bell(x, b, second, width)


Y = decay(X, 4, 3, 1) + noise(0.15)
START = {"a": 1, "tau": 1, "c": 0}


def theirs(model, y, start, x=X, **options):
    model = lmfit.Model(model, independent_vars=["x"]) if callable(model) else model
    return model.fit(y, model.make_params(**start), x=x, fit_kws=TIGHT, **options)


def assert_agree(ours, other, errors=1e-3):
    for name, value in ours.values.items():
        assert value == pytest.approx(other.params[name].value, rel=1e-5, abs=1e-3 * ours.stderr[name])
        assert ours.stderr[name] == pytest.approx(other.params[name].stderr or 0, rel=errors)
    statistics = ours.chi_squared, ours.reduced_chi_squared, ours.aic, ours.bic
    assert statistics == pytest.approx((other.chisqr, other.redchi, other.aic, other.bic))


def test_a_model_with_weights_and_missing_points():
    y, sigma = np.where(np.arange(len(X)) % 9 == 4, np.nan, Y), 0.1 + X / 50
    assert_agree(bb.fit(decay, X, y, START, sigma=sigma), theirs(decay, y, START, weights=1 / sigma, nan_policy="omit"))


def test_a_fixed_parameter():
    start = START | {"c": {"value": 0.9, "vary": False}}
    assert_agree(bb.fit(decay, X, Y, START, fixed={"c": 0.9}), theirs(decay, Y, start))


def test_bounds():
    y, start = ringing(X, 3, 1.4, 0.3, 6) + noise(0.3), {"a": 2, "rate": 1.2, "phase": 0, "tau": 3}
    bounds = {"a": (0, 10), "rate": (0.5, 3), "phase": (-1.5, 1.5), "tau": (0.1, 50)}
    limited = {name: {"value": start[name], "min": low, "max": high} for name, (low, high) in bounds.items()}
    assert_agree(bb.fit(ringing, X, y, start, bounds=bounds), theirs(ringing, y, limited))


def test_algebraic_constraints():
    y, start = two_bells(X, 3, 2, 4, 6.5, 0.8) + noise(0.1), {"a": 1, "first": 3.5, "width": 1}
    ours = bb.fit(two_bells, X, y, start, tied={"b": lambda a: 2 * a / 3, "second": lambda first: first + 2.5})
    assert_agree(ours, theirs(two_bells, y, start | {"b": {"expr": "2*a/3"}, "second": {"expr": "first + 2.5"}}))


def test_an_inequality():
    def model(x, a, b, first, second, width, gap):
        return two_bells(x, a, b, first, second, width)

    y, start = two_bells(X, 3, 2, 4, 6.5, 0.8) + noise(0.1), {"a": 1, "b": 1, "first": 4.5, "width": 1, "gap": 1.5}
    ours = bb.fit(model, X, y, start, tied={"second": lambda first, gap: first + gap}, bounds={"gap": (0, 4)})
    added = {"gap": {"value": 1.5, "min": 0, "max": 4}, "second": {"expr": "first + gap"}}
    assert_agree(ours, theirs(model, y, start | added))


def test_a_formula():
    assert_agree(
        bb.fit("a*exp(-x/tau) + c", X, Y, START), theirs(lmfit.models.ExpressionModel("a*exp(-x/tau) + c"), Y, START)
    )


def test_derivatives_written_by_hand_are_not_needed():
    def slopes(p):
        fall = np.exp(-X / p["tau"].value)
        return np.column_stack([fall, p["a"].value * X * fall / p["tau"].value ** 2, np.ones(len(X))])

    other = lmfit.minimize(lambda p: decay(X, **p.valuesdict()) - Y, lmfit.create_params(**START), Dfun=slopes, **TIGHT)
    assert_agree(bb.fit(decay, X, Y, START), other, errors=1e-6)


def test_a_model_that_sympy_wrote():
    sympy = pytest.importorskip("sympy")
    x, a, tau, c = symbols = sympy.symbols("x a tau c")
    model = sympy.lambdify(symbols, a * sympy.exp(-x / tau) + c)
    assert_agree(bb.fit(model, X, Y, START), theirs(model, Y, START))


def test_built_in_line_shapes():
    y = bell(X, 3, 4, 0.6) + 2 / (1 + ((X - 8) / 0.5) ** 2) + noise(0.05)
    ours = bb.fit(
        "gaussian(x, g_height, g_center, g_fwhm) + lorentzian(x, l_height, l_center, l_fwhm)", X, y, [1, 4, 1, 1, 8, 1]
    )
    model = lmfit.models.GaussianModel(prefix="g_") + lmfit.models.LorentzianModel(prefix="l_")
    assert_agree(ours, theirs(model, y, {"g_center": 4, "l_center": 8}))


def test_profile_intervals():
    ours, other = bb.fit(decay, X[::6], Y[::6], START), theirs(decay, Y[::6], START, x=X[::6])
    for name, (low, _, high) in other.conf_interval(sigmas=[0.95]).items():
        assert ours.interval(name) == pytest.approx((low[1], high[1]), abs=5e-3 * ours.stderr[name])


def test_bands_r_squared_and_derived_quantities():
    ours, other = bb.fit(decay, X, Y, START), theirs(decay, Y, START)
    assert ours.band().upper - ours.fitted == pytest.approx(other.eval_uncertainty(sigma=0.95), rel=2e-3)
    assert ours.band(prediction=True).upper - ours.fitted == pytest.approx(other.dely_predicted, rel=2e-3)
    assert ours.r_squared == pytest.approx(other.rsquared)
    area = other.uvars["a"] * other.uvars["tau"]
    assert ours.propagate(lambda a, tau: a * tau) == pytest.approx((area.nominal_value, area.std_dev), rel=1e-4)


def test_many_data_sets_with_one_width():
    truths = np.array([[3, 4], [1, 6], [2, 7], [4, 5.5]])
    ys = bell(X, truths[:, :1], truths[:, 1:], 0.9) + noise(0.1, (4, len(X)))
    ours = bb.fit(bell, X, ys, [1, 5.5, 1.5], shared="width")
    start = {f"{name}{at}": value for at in range(4) for name, value in [("height", 1), ("center", 5.5)]}

    def residuals(p):
        return np.concatenate([bell(X, p[f"height{at}"], p[f"center{at}"], p["width"]) - y for at, y in enumerate(ys)])

    other = lmfit.minimize(residuals, lmfit.create_params(width=1.5, **start), **TIGHT)
    for at, one in enumerate(ours):
        for name in one.names:
            expected = other.params[name if name == "width" else f"{name}{at}"]
            assert (one.values[name], one.stderr[name]) == pytest.approx((expected.value, expected.stderr), rel=1e-4)
    assert (ours.reduced_chi_squared, ours.aic, ours.bic) == pytest.approx((other.redchi, other.aic, other.bic))


def test_a_complex_resonance():
    def notch(x, center, quality, depth, angle):
        """Frequencies are counted from 5000, since lmfit's difference quotients step by a share of the value."""
        return 1 - depth * np.exp(1j * angle) / (1 + 2j * quality * (x - center) / (5000 + center))

    x = np.linspace(-1, 1, len(X))
    y = notch(x, 0.1, 2e4, 0.7, 0.3) + noise(0.02, (len(x), 2)) @ [1, 1j]
    start = {"center": 0.02, "quality": 1e4, "depth": 0.5, "angle": 0.1}
    assert_agree(bb.fit(notch, x, y, start), theirs(notch, y, start, x=x))


def test_a_peak_in_two_dimensions():
    def spot(x, height, across, up, wide, tall, angle):
        u, v = x[0] - across, x[1] - up
        first, second = u * np.cos(angle) + v * np.sin(angle), v * np.cos(angle) - u * np.sin(angle)
        return height / (1 + (first / wide) ** 2 + (second / tall) ** 2)

    x = np.random.default_rng(1).uniform(-3, 3, (2, 900))
    y, start = spot(x, 5, 0.4, -0.3, 1.2, 0.5, 0.6) + noise(0.1, 900), [3, 0.1, 0.1, 1, 0.7, 0.3]
    ours = bb.fit(spot, x, y, start)
    assert_agree(ours, theirs(spot, y, dict(zip(ours.names, start, strict=True)), x=x))


def test_a_robust_cost():
    y = Y + 6 * (np.arange(len(X)) % 17 == 3)
    other = lmfit.minimize(
        lambda p: decay(X, **p.valuesdict()) - y,
        lmfit.create_params(**START),
        "nelder",
        reduce_fcn=lambda r: np.log1p((r / 0.3) ** 2).sum(),
        tol=1e-10,
    )
    assert bb.fit(decay, X, y, START, loss="cauchy", loss_scale=0.3).values == pytest.approx(
        other.params.valuesdict(), rel=1e-5
    )


def test_outliers_found_by_leaving_each_point_out():
    y = Y + 2 * (np.arange(len(X)) == 30)
    ours = bb.fit(decay, X, np.where(np.eye(len(X)), np.nan, y), START)
    assert ours.chi_squared.argmin() == 30
    for at in (0, 30, 119):
        assert_agree(ours[at], theirs(decay, np.delete(y, at), START, x=np.delete(X, at)))


@pytest.mark.parametrize(("method", "options"), [("brute", {"Ns": 9}), ("differential_evolution", {"seed": 0})])
def test_a_search_within_bounds_with_no_start(method, options):
    y = ringing(X, 3, 4.3, 0.8, 6) + noise(0.3)
    bounds = {"a": (0.1, 10), "rate": (0.5, 6), "phase": (-3, 3), "tau": (0.5, 20)}
    limited = lmfit.create_params(
        **{name: {"value": low, "min": low, "max": high} for name, (low, high) in bounds.items()}
    )

    def residuals(p):
        return ringing(X, **p.valuesdict()) - y

    rough = lmfit.minimize(residuals, limited, method, **options)
    assert_agree(bb.fit(ringing, X, y, bounds=bounds), lmfit.minimize(residuals, rough.params, **TIGHT))


def test_errors_in_both_coordinates():
    x_sigma, sigma = 0.1 + X / 40, 0.5 - X / 40
    x, y = X + x_sigma * noise(1)[::-1], 2 + 1.5 * X + sigma * noise(1)
    ours = bb.fit("a + b*x", x, y, [1, 1], sigma=sigma, x_sigma=x_sigma)

    def residuals(p):
        return (p["a"] + p["b"] * x - y) / np.hypot(sigma, p["b"].value * x_sigma)

    assert_agree(ours, lmfit.minimize(residuals, lmfit.create_params(a=1, b=1), **TIGHT))
