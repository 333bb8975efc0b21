import json
import pickle
import weakref

import numpy as np
import pytest
from scipy import optimize, special, stats

import bibun as bb
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.workspace import Workspace
from bibun.fitting import FitResult, driver, models

X = np.linspace(0, 10, 60)
NOISE = np.random.default_rng(0).normal(0, 0.05, len(X))


def decay(x, a, tau, c):
    return a * np.exp(-x / tau) + c


def bump(x, a, center, width, c):
    return a * np.exp(-(((x - center) / width) ** 2)) + c


Y = decay(X, 3, 2, 0.5) + NOISE


def assert_as_scipy(result, model, start, x=X, y=Y, names=None, **options):
    values, covariance = optimize.curve_fit(model, x, y, start, xtol=1e-14, ftol=1e-14, **options)
    names = names or result.names
    assert [result.values[name] for name in names] == pytest.approx(values, rel=1e-6)
    assert [result.stderr[name] for name in names] == pytest.approx(np.sqrt(np.diag(covariance)), rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"sigma": 0.1 + X / 50}, {"sigma": 0.1 + X / 50, "absolute_sigma": True}])
def test_agrees_with_curve_fit(options):
    result = bb.fit(decay, X, Y, [1, 1, 0], **options)
    assert_as_scipy(result, decay, [1, 1, 0], **options)
    residuals = Y - decay(X, **result.values)
    chi_squared = np.sum((residuals / options.get("sigma", 1)) ** 2)
    assert result.residuals == pytest.approx(residuals)
    assert (result.rss, result.reduced_chi_squared) == pytest.approx((residuals @ residuals, chi_squared / 57))
    assert (result.aic, result.bic) == pytest.approx(60 * np.log(chi_squared / 60) + 3 * np.array([2, np.log(60)]))


@pytest.mark.parametrize("given", [True, False])
@pytest.mark.parametrize(("x_unit", "shift", "y_unit"), [(1e-9, 0, 1e9), (1e9, 0, 1e-9), (1, 1e6, 1), (-1, 0, 1)])
def test_units_do_not_matter(x_unit, shift, y_unit, given):
    y, start = bump(X, 2, 4, 1, 0.3) + NOISE, np.array([1, 4.5, 2, 0])
    units, offset = np.array([y_unit, x_unit, abs(x_unit), y_unit]), np.array([0, shift, 0, 0])
    plain = bb.fit(bump, X, y, start)
    scaled = bb.fit(bump, X * x_unit + shift, y * y_unit, start * units + offset if given else None)
    assert (scaled.parameters - offset) / units == pytest.approx(plain.parameters, rel=1e-6)
    assert list(scaled.stderr.values()) / abs(units) == pytest.approx(list(plain.stderr.values()), rel=1e-6)


def test_a_line_far_from_the_origin():
    result, expected = bb.fit(lambda x, a, b: a + b * x, X + 1e8, Y, [0, 0]), stats.linregress(X, Y)
    assert (result.values["b"], result.stderr["b"]) == pytest.approx((expected.slope, expected.stderr), rel=1e-6)


@pytest.mark.parametrize(
    ("model", "truth"),
    [
        (decay, [3e4, 0.7, -50]),
        (lambda x, a, rate, phase: a * np.sin(rate * x + phase), [2, 3.1, 0.4]),
        (lambda x, top, middle, rate: top / (1 + np.exp(-rate * (x - middle))), [500, 6, 2]),
    ],
)
def test_without_a_start(model, truth):
    assert bb.fit(model, X, model(X, *truth) + NOISE).rss <= NOISE @ NOISE


@pytest.mark.filterwarnings("error")
def test_without_a_start_or_compiling():
    assert_as_scipy(bb.fit(branching, X, Y), decay, [1, 1, 0])


def test_bounds_fixed_and_tied():
    def held(x, a, c):
        return decay(x, a, 1.5, c)

    bounded = bb.fit(decay, X, Y, [1, 1, 0], bounds={"tau": (None, 1.5)})
    assert bounded.parameters[[0, 2]] == pytest.approx(optimize.curve_fit(held, X, Y)[0])
    assert bounded.values["tau"] == 1.5 and "at a bound" in str(bounded)
    assert_as_scipy(bb.fit(decay, X, Y, [0, 1, 0], bounds=(0, np.inf)), decay, [1, 1, 0])
    fixed = bb.fit(decay, X, Y, {"a": 1}, fixed={"tau": 1.5})
    assert_as_scipy(fixed, held, [1, 0], names=["a", "c"])
    assert (fixed.values["tau"], fixed.stderr["tau"]) == (1.5, 0)
    tied = bb.fit(decay, X, Y, {"a": 1, "tau": 1}, tied={"c": lambda a: a / 6})
    assert_as_scipy(tied, lambda x, a, tau: decay(x, a, tau, a / 6), [1, 1], names=["a", "tau"])
    assert tied.stderr["c"] == pytest.approx(tied.stderr["a"] / 6)


@pytest.mark.parametrize("loss", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_losses(loss):
    y = Y + 5 * (np.arange(len(X)) % 15 == 7)
    expected = optimize.least_squares(lambda p: decay(X, *p) - y, [3, 2, 0.5], loss=loss, f_scale=0.1, ftol=1e-14).x
    assert bb.fit(decay, X, y, [3, 2, 0.5], loss=loss, loss_scale=0.1).parameters == pytest.approx(expected, rel=1e-5)
    result, clean = bb.fit(decay, X, 1e6 * y, [1e6, 1, 0], loss=loss), bb.fit(decay, X, Y, [1, 1, 0])
    assert result.values["tau"] == pytest.approx(clean.values["tau"], abs=2 * clean.stderr["tau"])
    assert result.stderr["tau"] == pytest.approx(clean.stderr["tau"], rel=0.4)


def accumulating(x, a, tau, c):
    total = np.zeros_like(x)
    total += a * np.exp(-x / tau)
    total += c
    return total


def branching(x, a, tau, c):
    return decay(x[x > -1], a, tau if tau > 0 else 1.0, c)


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, tau, c: decay(x - x.mean(), a, tau, c),
        lambda x, a, tau, c: np.convolve(decay(x, a, tau, 0), [0.2, 0.5, 0.3], "same") + c,
        lambda x, *p: decay(x, *p),
        lambda x, *p: np.polyval(p, x),
        lambda x, a, tau, c: decay(np.asarray(x), a, tau, c),
        lambda x, a, tau, c: decay(x, a, tau, c * special.j0(x)),
        accumulating,
        branching,
    ],
)
def test_other_kinds_of_model(model):
    assert_as_scipy(bb.fit(model, X, Y, [1, 1, 0]), model, [1, 1, 0])


def test_large_fits_do_not_pile_up_in_memory(monkeypatch):
    arenas, tables, allocate = [], [], Workspace.__init__

    def noting(workspace, size):
        allocate(workspace, size)
        arenas.append(weakref.ref(workspace.memory))

    def slope(model, length):
        x = np.linspace(0, 1, length)
        return bb.fit(model, x, model(x, 2), [1]).values["a"]

    def capturing(table):
        tables.append(weakref.ref(table))
        return lambda x, a: a * table

    def running(x, a):
        return a * np.cumsum(x)

    monkeypatch.setattr(Workspace, "__init__", noting)
    monkeypatch.setattr(models, "_MOST_BYTES", 8 * 50_000)
    for length in range(50_000, 50_004):
        model = running if length > 50_001 else capturing(np.arange(float(length)))
        assert slope(model, length) == pytest.approx(2)
        assert sum(each() is not None and each().nbytes > 50_000 for each in arenas) == 1
    assert tables[0]() is None
    monkeypatch.setattr(CpuExecutable, "__init__", lambda *_, **__: pytest.fail("compiled again"))
    assert slope(running, length) == pytest.approx(2)


def test_compiles_once_and_sees_captured_changes(monkeypatch):
    gain, settings = np.ones(len(X)), {"power": 1}

    def slope():
        return bb.fit(lambda x, a: a * gain * x ** settings["power"], X, 6 * X, [1]).values["a"]

    assert slope() == pytest.approx(6)
    with monkeypatch.context() as patch:
        patch.setattr(CpuExecutable, "__init__", lambda *_, **__: pytest.fail("compiled again"))
        gain *= 2
        assert slope() == pytest.approx(3)
    settings["power"] = 0
    assert slope() == pytest.approx(15)


@pytest.mark.parametrize(
    ("model", "shares"),
    [
        (lambda x, a, tau, c: decay(x, a, tau, c), True),
        (lambda x, a, tau, c: decay(x, a, tau, c / len(x)), False),
        (lambda x, a, tau, c: decay(x - x.mean(), a, tau, c), False),
    ],
)
def test_other_lengths(model, shares, monkeypatch):
    bb.fit(model, X, Y, [1, 1, 0])
    if shares:
        monkeypatch.setattr(CpuExecutable, "__init__", lambda *_, **__: pytest.fail("compiled again"))
    assert_as_scipy(bb.fit(model, X[:41], Y[:41], [1, 1, 0]), model, [1, 1, 0], X[:41], Y[:41])


def test_other_dtypes_and_missing_points():
    counts = np.rint(1000 * Y).astype(np.int16)
    x = X.astype(np.float32)
    assert_as_scipy(bb.fit(decay, x, counts, [1e3, 1, 0]), decay, [1e3, 1, 0], x.astype(float), counts)
    x, y = X.copy(), Y.copy()
    x[0], y[1] = np.nan, np.nan
    result = bb.fit(decay, x, np.ma.masked_where(np.arange(60) == 2, y), [1, 1, 0])
    assert_as_scipy(result, decay, [1, 1, 0], X[3:], Y[3:])
    assert (result.points, result.omitted) == (57, 3)


def test_a_blank_spectrum():
    assert bb.fit(decay, X, 0 * X, [1, 1, 0]).fitted == pytest.approx(0 * X, abs=1e-15)


def test_a_step_into_nan_is_rejected():
    assert bb.fit(lambda x, a: np.log(a) * x, X, -5 * X, [10]).values["a"] == pytest.approx(np.exp(-5))


@pytest.mark.parametrize(
    ("model", "unknown"),
    [
        (lambda x, a, tau, c, d: decay(x, a, tau, c), ["d"]),
        (lambda x, a, tau, c, d: decay(x, a, tau, c + d), ["c", "d"]),
    ],
)
def test_an_undetermined_parameter_is_named(model, unknown):
    result, plain = bb.fit(model, X, Y, [1, 1, 0, 1]), bb.fit(decay, X, Y, [1, 1, 0])
    assert result.undetermined == unknown and "cannot determine" in str(result)
    assert result.stderr["tau"] == pytest.approx(plain.stderr["tau"])
    assert np.array(result.band()) == pytest.approx(np.array(plain.band()))


def test_no_convergence_raises_with_the_last_state():
    with pytest.raises(bb.FitError, match="limit of steps") as caught:
        bb.fit(decay, X, Y, [1, 10, 0], max_iterations=2)
    assert not caught.value.result.converged and caught.value.result.iterations == 2
    with pytest.raises(bb.FitError, match="not finite at the start"):
        bb.fit(lambda x, a: np.sqrt(a) * x, X, Y, [-1])
    with pytest.raises(bb.FitError, match="without end"):
        bb.fit(decay, X, X, [1, 1, 0])
    for center in (25, 1000):
        with pytest.raises(bb.FitError):
            bb.fit(lambda x, a, center: a * np.exp(-((x - center) ** 2)), X, Y, [1, center])


def test_a_batch_covers_the_truth_and_flags_a_bad_row(monkeypatch):
    monkeypatch.setattr(driver, "thread_count", lambda: 2)
    y = decay(X, 3, 2, 0.5) + np.random.default_rng(1).normal(0, 0.05, (2001, len(X)))
    y[7] = np.nan
    result = bb.fit(decay, X, y, [1, 1, 0])
    assert np.flatnonzero(~result.converged).tolist() == [7] and np.isnan([result.values["a"][7], result.rss[7]]).all()
    assert np.mean(np.abs(result.values["tau"] - 2) < result.stderr["tau"]) == pytest.approx(0.68, abs=0.03)
    assert_as_scipy(result[2000], decay, [1, 1, 0], y=y[2000])
    assert "2000 of 2001" in str(result) and "fewer points" in result.message[7]


@pytest.mark.parametrize("options", [{}, {"loss": "huber"}, {"tied": {"c": lambda a: a / 6}}, {"fixed": {"c": 0.5}}])
def test_rows_of_a_batch_are_single_fits(options):
    y, sigma = np.stack([Y, 2 * Y, Y + NOISE]), np.stack([0.1 + X, 1 + 0 * X, 11 - X])
    batch = bb.fit(decay, X, y, {"a": [1, 2, 3], "c": 0}, sigma=sigma, **options)
    loaded = FitResult.from_json(batch.to_json(), decay)
    for at in range(3):
        single = bb.fit(decay, X, y[at], [1, 1, 0], sigma=sigma[at], **options)
        assert loaded.parameters[at] == pytest.approx(single.parameters, rel=1e-3)
        assert loaded.stderr["tau"][at] == pytest.approx(single.stderr["tau"], rel=1e-2)
    assert loaded.band([1.0, 2.0]).lower.shape == (3, 2)


def test_bands_and_propagation():
    result, line = bb.fit(lambda x, a, b: a + b * x, X, Y, [0, 0]), stats.linregress(X, Y)
    error = np.sqrt(result.reduced_chi_squared * (1 / 60 + (12 - X.mean()) ** 2 / (60 * X.var())))
    center = line.intercept + 12 * line.slope
    assert result.propagate(lambda b, a: a + 12 * b) == pytest.approx((center, error))
    assert np.ravel(result.band([12], 0.9)) == pytest.approx(stats.t.interval(0.9, 58, center, error))
    assert result.predict([12]) == pytest.approx([center])


def test_saving_and_showing(tmp_path):
    result = bb.fit(decay, X, np.where(X == 0, np.nan, Y), [1, 1, 0])
    for loaded in (FitResult.from_json(result.to_json()), pickle.loads(pickle.dumps(result))):
        assert (loaded.values, loaded.stderr, str(loaded)) == (result.values, result.stderr, str(result))
    with pytest.raises(ValueError, match="version 3"):
        FitResult.from_json(json.dumps(json.loads(result.to_json()) | {"version": 3}))
    assert "<td>tau</td>" in result._repr_html_()
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
    result.animate(tmp_path / "steps.gif")
    assert (tmp_path / "steps.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": Y[1:]}, "60 points.*59"),
        ({"x": X[:2], "y": Y[:2]}, "too few"),
        ({"y": Y * np.nan}, "too few"),
        ({"y": Y * 1j}, "real numbers"),
        ({"start": [1, 1]}, "2 values.*3 parameters"),
        ({"start": [1, np.nan, 0]}, "start of tau"),
        ({"start": {"b": 1}}, "names 'b'"),
        ({"bounds": {"a": (2, 3)}}, "outside its bounds"),
        ({"sigma": X}, "must be positive"),
        ({"sigma": [1, 2]}, "one per point"),
        ({"tied": {"a": lambda c: c, "c": lambda a: a}}, "circle"),
        ({"loss": "l3"}, "choose one of"),
        ({"model": lambda x, a, b, c: a * x[1:]}, "returns shape"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        bb.fit(**{"model": decay, "x": X, "y": Y, "start": [1, 1, 0]} | change)
