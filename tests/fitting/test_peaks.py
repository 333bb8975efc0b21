import dataclasses
import pickle

import numpy as np
import pytest
from fitting.mixtures import PROFILES, random_mixture
from scipy import optimize, special, stats

import bibun as bb
from bibun.fitting import FitResult
from bibun.fitting.peaks.saturation import saturated
from bibun.fitting.peaks.shapes import SHAPES

X = np.linspace(0, 100, 800)


def line(shape, center, width, height=1.0, x=X):
    return height * PROFILES[shape]((x - center) / width)


def noise(seed, size=0.01, x=X):
    return np.random.default_rng(seed).normal(0, size, len(x))


def column(result, name):
    return np.array([getattr(peak, name) for peak in result.peaks])


DOUBLET = line("gaussian", 40, 6) + line("gaussian", 47, 6, 0.6) + 0.2 + 0.001 * X + noise(0)


@pytest.mark.parametrize("hints", [{}, {"centers": [1.0, 2.0]}, {"count": 2}, {"shape": "gaussian", "baseline": None}])
@pytest.mark.parametrize("size", [0, 0.003])
def test_two_overlapping_gaussians(hints, size):
    x = np.linspace(-3, 3, 200)
    y = 0.75 * np.exp(-((x - 0.8) ** 2) / 0.35) + 0.5 * np.exp(-((x + 0.3) ** 2) / 0.5) + noise(1, size, x)
    result, close = bb.fit_peaks(x, y, **hints), {"abs": 1e-6 + 5 * size}
    assert column(result, "center") == pytest.approx([-0.3, 0.8], **close)
    assert column(result, "height") == pytest.approx([0.5, 0.75], **close)
    assert column(result, "fwhm") == pytest.approx(2 * np.sqrt(np.log(2) * np.array([0.5, 0.35])), **close)


def test_random_mixtures():
    right = 0
    for seed in range(100):
        shape, x, y, count, rss = random_mixture(seed)
        result = bb.fit_peaks(x, y, shape=shape)
        right += len(result.peaks) == count and result.rss <= 1.001 * rss
    assert right >= 98


def test_errors_match_curve_fit():
    def model(x, a, b, c, d, e, f, g, h):
        return line("gaussian", b, c, a) + line("gaussian", e, f, d) + g + h * x

    values, covariance = optimize.curve_fit(model, X, DOUBLET, [1, 40, 6, 0.6, 47, 6, 0.2, 0.001])
    result = bb.fit_peaks(X, DOUBLET, "gaussian")
    assert result.parameters[:6] == pytest.approx(values[:6], rel=1e-6)
    assert list(result.stderr.values())[:6] == pytest.approx(np.sqrt(np.diag(covariance))[:6], rel=1e-4)
    slopes = np.array([values[2], 0, values[0]]) * np.sqrt(np.pi / np.log(16))
    assert result.peaks[0].stderr["area"] == pytest.approx(np.sqrt(slopes @ covariance[:3, :3] @ slopes), rel=1e-4)
    assert result.components.sum(axis=0) + result.baseline == pytest.approx(result.fitted)


@pytest.mark.parametrize(("x_unit", "shift", "y_unit"), [(1e-9, 0, 1e9), (1e9, 0, 1e-9), (1, 1e6, 1), (-1, 0, 1)])
def test_units_do_not_matter(x_unit, shift, y_unit):
    plain, scaled = bb.fit_peaks(X, DOUBLET, "gaussian"), bb.fit_peaks(X * x_unit + shift, DOUBLET * y_unit, "gaussian")
    for one, other in zip(plain.peaks, scaled.peaks[:: int(np.sign(x_unit))], strict=True):
        assert (other.center - shift) / x_unit == pytest.approx(one.center, rel=1e-6)
        assert other.stderr["area"] / abs(x_unit * y_unit) == pytest.approx(one.stderr["area"], rel=1e-5)


def test_errors_cover_the_truth():
    truth = line("gaussian", 40, 6) + line("gaussian", 46, 6, 0.6)
    peaks = [bb.fit_peaks(X, truth + noise(seed), "gaussian").peaks[1] for seed in range(150)]
    expected = {"center": 46, "height": 0.6, "fwhm": 6, "area": 3.6 * np.sqrt(np.pi / np.log(16))}
    for name, value in expected.items():
        covered = [abs(getattr(peak, name) - value) < peak.stderr[name] for peak in peaks]
        assert np.mean(covered) == pytest.approx(0.683, abs=0.1)


def test_noise_and_flat_lines_have_no_peaks():
    assert not any(bb.fit_peaks(X, 3 + noise(seed)).peaks for seed in range(20))
    assert not any(bb.fit_peaks(X, y).peaks for y in (0 * X, 0 * X + 5, 2 * X))
    assert not bb.fit_peaks(X, np.random.default_rng(0).poisson(3, len(X))).peaks
    assert not bb.fit_peaks(X, np.convolve(noise(0), np.hanning(7), "same")).peaks


@pytest.mark.parametrize("size", [0.01, 0.001, 0])
@pytest.mark.parametrize(
    ("truth", "shape"),
    [
        (line("lorentzian", 50, 6), "gaussian"),
        (line("gaussian", 50, 6), "lorentzian"),
        (10 * stats.exponnorm.pdf(X, 1.5, 45, 2), "gaussian"),
        (10 * stats.exponnorm.pdf(X, 1.5, 45, 2), "pseudo_voigt"),
        (10 * special.voigt_profile(X - 50, 2, 2), "pseudo_voigt"),
    ],
)
def test_a_wrong_shape_leaves_one_band_whole(truth, shape, size):
    assert len(bb.fit_peaks(X, truth + noise(2, size), shape).peaks) == 1


@pytest.mark.parametrize("seed", range(4))
def test_noise_that_grows_with_the_signal(seed):
    truth, rng = line("gaussian", 30, 8, 5000) + line("gaussian", 70, 5, 300) + 10, np.random.default_rng(seed)
    for y in (rng.poisson(truth), truth * rng.normal(1, 0.05, len(X))):
        assert column(bb.fit_peaks(X, y, "gaussian"), "center") == pytest.approx([30, 70], abs=0.2)


def hyperbolic(x, center, width, power=1.5):
    return (1 + ((x - center) / width) ** 2) ** -power


@pytest.mark.parametrize(
    ("shape", "profile"),
    [
        ("voigt", lambda x: 10 * special.voigt_profile(x - 50, 2, 1.5)),
        ("emg", lambda x: 10 * stats.exponnorm.pdf(x, 2.5, 40, 2)),
        (hyperbolic, lambda x: hyperbolic(x, 50, 4, 2.2)),
    ],
)
def test_measures_of_other_shapes(shape, profile):
    (peak,) = bb.fit_peaks(X, profile(X) + noise(0, 1e-5), shape).peaks
    top = optimize.minimize_scalar(lambda x: -profile(x), bounds=(35, 60)).x
    left, right = (optimize.brentq(lambda x: profile(x) - profile(top) / 2, top, end) for end in (0, 100))
    wide = np.linspace(-20000, 20000, 200_001)
    expected = [top, profile(top), right - left, np.trapezoid(profile(wide), wide)]
    assert [peak.center, peak.height, peak.fwhm, peak.area] == pytest.approx(expected, rel=2e-4)
    assert all(0 < error < 1e-3 for error in peak.stderr.values())


@pytest.mark.parametrize(
    ("baseline", "curve"),
    [
        (3, 1e-5 * (X - 30) ** 3),
        ("smooth", 8 * np.exp(-(((X - 60) / 45) ** 2))),
        ("shirley", 0.2 + 0.002 * np.cumsum(line("gaussian", 40, 3) + line("gaussian", 55, 3, 0.6))),
    ],
)
def test_baselines(baseline, curve):
    y = line("gaussian", 40, 3) + line("gaussian", 55, 3, 0.6) + curve + noise(3)
    result = bb.fit_peaks(X, y, "gaussian", baseline)
    assert column(result, "height") == pytest.approx([1, 0.6], abs=0.02)
    assert result.baseline == pytest.approx(curve, abs=0.02)
    assert FitResult.from_json(result.to_json()).predict(X) == pytest.approx(result.fitted)


def test_shared_width_and_fixed_spacing():
    def model(x, a, b, center, width, c, d):
        return line("gaussian", center, width, a) + line("gaussian", center + 7, width, b) + c + d * x

    values, covariance = optimize.curve_fit(model, X, DOUBLET, [1, 0.6, 40, 6, 0.2, 0])
    result = bb.fit_peaks(X, DOUBLET, "gaussian", shared_width=True, spacings=[7])
    assert column(result, "center") == pytest.approx([values[2], values[2] + 7], rel=1e-7)
    assert column(result, "fwhm") == pytest.approx([values[3]] * 2, rel=1e-6)
    assert result.peaks[1].stderr["center"] == pytest.approx(np.sqrt(covariance[2, 2]), rel=1e-4)


def test_range_centres_and_dips():
    y = sum(line("gaussian", center, 3, height) for center, height in [(20, 1), (50, 0.3), (80, 0.7)]) + noise(4)
    assert column(bb.fit_peaks(X, y, "gaussian", x_range=(65, 35)), "center") == pytest.approx([50], abs=0.1)
    assert column(bb.fit_peaks(X, y, "gaussian", centers=[50.5]), "center") == pytest.approx([50], abs=0.1)
    assert column(bb.fit_peaks(X, y, "gaussian", count=2), "center") == pytest.approx([20, 80], abs=0.1)
    assert column(bb.fit_peaks(X, 2 - y, "gaussian"), "height") == pytest.approx([-1, -0.3, -0.7], abs=0.02)


@pytest.mark.parametrize("shape", PROFILES)
def test_a_long_pattern(shape):
    rng, x = np.random.default_rng(5), np.linspace(0, 1000, 12000)
    centers = np.linspace(10, 990, 100) + rng.uniform(-4, 4, 100)
    y = sum(line(shape, center, rng.uniform(0.6, 1), rng.uniform(0.3, 1), x) for center in centers) + noise(5, x=x)
    result = bb.fit_peaks(x, y, shape)
    assert column(result, "center") == pytest.approx(centers, abs=0.05)
    pulls = (column(result, "center") - centers) / [peak.stderr["center"] for peak in result.peaks]
    assert 0.8 < pulls.std() < 1.2


def test_a_bad_row_is_flagged_alone():
    gappy = np.where(np.arange(len(X)) % 50, DOUBLET, np.nan)
    good, bad = bb.fit_peaks(X, [gappy, X * np.nan], "gaussian")
    assert (len(good.peaks), good.omitted, bad.converged, bad.peaks) == (2, 16, False, [])
    assert "too few" in str(bad)
    assert pickle.loads(pickle.dumps(good)).peaks == good.peaks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "triangle"}, "choose one of"),
        ({"shape": lambda x, center, width: np.exp(-((x - center) ** 2) / width)}, "stretches with its width"),
        ({"baseline": "wavy"}, "choose one of"),
        ({"count": 3, "centers": [1, 2]}, "disagree"),
        ({"count": 900}, "too few"),
        ({"centers": [500]}, "within the data"),
        ({"x_range": (200, 300)}, "no points"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        bb.fit_peaks(X, DOUBLET, **options)


def test_pictures(tmp_path):
    result = bb.fit_peaks(X, DOUBLET, "gaussian")
    figure = result.plot(tmp_path / "peaks.png", title=r"$\nonsense$")
    assert figure.axes[0].get_legend_handles_labels()[1] == ["data", "peaks", "baseline", "fit"]
    result.animate(tmp_path / "steps.gif")
    assert (tmp_path / "steps.gif").read_bytes().startswith(b"GIF")


@pytest.mark.parametrize(
    ("x", "options", "scale", "is_reversed"),
    [
        (X + 0.5, {}, "linear", False),
        (10 ** (X / 25), {}, "log", False),
        (10 ** (X / 25), {"xscale": "linear", "reverse_x": True}, "linear", True),
        (X, {"xlabel": "Binding Energy (eV)"}, "linear", True),
        (X, {"xlabel": "1/CM", "ylabel": "Absorbance"}, "linear", True),
        (X, {"xlabel": "Wavenumber", "ylabel": "Raman intensity"}, "linear", False),
    ],
)
def test_axes_follow_custom(x, options, scale, is_reversed):
    axes = bb.fit_peaks(x, line("gaussian", 80, 3) + noise(0), "gaussian", count=1).plot(**options).axes[0]
    assert (axes.get_xscale(), axes.xaxis_inverted()) == (scale, is_reversed)


@pytest.mark.parametrize("baseline", ["auto", "linear", "shirley"])
def test_the_gold_doublet(baseline, public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "xps_au4f.csv")
    # Under a straight baseline the loss feature near 85.8 eV, with about 1% of the area, is a peak too.
    result = bb.fit_peaks(spectra.x, spectra.y, baseline=baseline, threshold=2 * (baseline == "linear"))
    assert np.diff(column(result, "center")) == pytest.approx([3.67], abs=0.02)


def test_the_carbon_lines_of_pet(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "xps_pet_c1s.csv")
    centers = column(bb.fit_peaks(spectra.x, spectra.y), "center")
    assert centers[centers < 290] == pytest.approx([284.6, 286.2, 288.6], abs=0.1)


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("raman_horiba_polystyrene.txt", {}),
        ("raman_bwtek_polystyrene.txt", {"x": "Raman Shift", "y": "Dark Subtracted #1"}),
    ],
)
def test_polystyrene(name, columns, public_data):
    spectra = bb.read_spectra(public_data / "spectra" / name, **columns)
    result = bb.fit_peaks(spectra.x, spectra.y)
    assert result.baseline.min() > 0 and all(peak.area > peak.stderr["area"] for peak in result.peaks)
    centers = column(result, "center")
    assert centers[(centers > 960) & (centers < 1050)] == pytest.approx([1001.4, 1031.8], abs=5)
    bands = [620.9, 795.8, 1001.4, 1031.8, 1155.3, 1450.5, 1583.1, 1602.3, 2852.4, 2904.5, 3054.3]
    assert [centers[np.abs(centers - band).argmin()] for band in bands] == pytest.approx(bands, abs=5)


def test_a_crowded_range_resolves_what_the_whole_spectrum_does(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "raman_horiba_polystyrene.txt")
    centers = column(bb.fit_peaks(spectra.x, spectra.y, x_range=(900, 1700)), "center")
    assert centers[(centers > 1170) & (centers < 1210)] == pytest.approx([1185, 1200], abs=5)


@pytest.mark.parametrize("seed", range(4))
def test_a_range_that_is_noisier_than_the_rest_has_no_false_peaks(seed):
    y = line("gaussian", 50, 3) + noise(seed) * np.where(np.abs(X - 50) < 8, 3, 1)
    assert len(bb.fit_peaks(X, y, "gaussian", x_range=(42, 58)).peaks) == 1


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("share", [0.02, 0.3, 0.99])
def test_slopes_in_closed_form_match_forward_mode(name, share):
    shape, t = SHAPES[name], np.linspace(-4.01, 8, 200)[None]
    extras = [
        np.full((1, 1), each.lower + share**at * (each.upper - each.lower)) for at, each in enumerate(shape.extras, 1)
    ]
    expected = dataclasses.replace(shape, slopes=None).linearize(t, extras)
    assert np.array(shape.linearize(t, extras)) == pytest.approx(np.array(expected), rel=1e-5, abs=1e-7)


@pytest.mark.parametrize(
    ("shape", "sign", "ceiling"), [("gaussian", 1, 0.8), ("lorentzian", 1, 0.5), ("gaussian", -1, 0.6)]
)
def test_a_saturated_top_is_left_out(shape, sign, ceiling):
    y = sign * np.minimum(line(shape, 40, 8) + line(shape, 70, 5, 0.2) + noise(0, 0.005), ceiling)
    result = bb.fit_peaks(X[::-1], y[::-1], shape)
    assert column(result, "center") == pytest.approx([40, 70], abs=0.1)
    assert column(result, "height") == pytest.approx([sign, 0.2 * sign], rel=0.06)
    assert result.saturated[y[::-1] == sign * ceiling].all() and result.omitted == result.saturated.sum()
    assert f"{result.omitted} saturated points" in repr(FitResult.from_json(result.to_json()))


@pytest.mark.parametrize(
    "y",
    [
        line("gaussian", 40, 30).round(3),
        np.repeat(line("gaussian", 40, 8)[::4], 4),
        np.minimum(0.01 * np.sin(X) - line("gaussian", 40, 8), 0.009),
    ],
    ids=["rounded", "resampled", "baseline"],
)
def test_other_flat_tops_are_not_saturated(y):
    assert not saturated(y).any()


@pytest.mark.parametrize(
    "options", [{}, {"sigma": 0.003, "absolute_sigma": True}, {"spacings": 30}], ids=["plain", "absolute", "tied"]
)
def test_a_peak_whose_flanks_do_not_fix_its_height_is_undetermined(options):
    y = line("lorentzian", 40, 4) + line("lorentzian", 70, 5, 0.05) + noise(0, 0.003)
    result = FitResult.from_json(bb.fit_peaks(X, np.minimum(y, 0.1), **options).to_json())
    cut, whole = result.peaks
    assert "height1" in result.undetermined and "cannot determine" in repr(result)
    assert np.isinf([cut.stderr[name] for name in ("height", "fwhm", "area")]).all()
    assert abs(cut.center - 40) < 4 * cut.stderr["center"] < 0.2
    assert abs(whole.height - 0.05) < 4 * whole.stderr["height"] < 0.01
    assert not bb.fit_peaks(X, np.minimum(y, 0.5), **options).undetermined
