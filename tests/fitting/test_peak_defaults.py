"""What `fit_peaks` chooses by itself. `benchmarks.peaks` measures the same on many more spectra."""

import numpy as np
import pytest
from fitting.mixtures import PROFILES
from scipy import ndimage, signal, stats

import bibun as bb
from benchmarks import crowded_spectra
from benchmarks.peaks import NOISES, Truth, judge, spectrum
from bibun.fitting import FitResult
from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.mixtures import Window
from bibun.fitting.peaks.shapes import SHAPES

X = np.linspace(0, 100, 1000)
GAUSSIAN_AREA = np.sqrt(np.pi / np.log(16))
KERNELS = {"mean of 5": np.ones(5) / 5, "mean of 11": np.ones(11) / 11, "savgol": signal.savgol_coeffs(11, 2)}


def line(center, width, height=1.0, x=X, shape="gaussian"):
    return height * PROFILES[shape]((x - center) / width)


def noise(seed, size=0.01, x=X):
    return np.random.default_rng(seed).normal(0, size, len(x))


def centers(result):
    return [peak.center for peak in result.peaks]


def pulls(peaks, name, truth):
    return np.array([(getattr(peak, name) - truth) / peak.stderr[name] for peak in peaks])


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("seed", range(3))
def test_realistic_spectra(kind, seed):
    x, y, truths = spectrum(seed, kind)
    assert judge(bb.fit_peaks(x, y).peaks, truths)[:2] == ([], [])


def test_errors_of_counts():
    x = np.linspace(20, 50, 750)
    mean = 50 + line(25, 0.3, 20_000, x) + line(41, 0.3, 300, x)
    results = [bb.fit_peaks(x, np.random.default_rng(seed).poisson(mean)) for seed in range(30)]
    assert results[0].chosen == {"shape": "gaussian", "baseline": "linear", "noise": "as of counts"}
    for at, height in enumerate([20_000, 300]):
        assert 0.7 < pulls([each.peaks[at] for each in results], "area", 0.3 * height * GAUSSIAN_AREA).std() < 1.35


@pytest.mark.parametrize("kernel", KERNELS)
def test_smoothed_noise(kernel):
    noises = [np.convolve(noise(seed, 0.3), KERNELS[kernel], "same") for seed in range(20)]
    assert not any(bb.fit_peaks(X, each).peaks for each in noises)
    results = [bb.fit_peaks(X, line(50, 5, 10) + each) for each in noises]
    assert {len(each.peaks) for each in results} == {1} and "correlated" in results[0].chosen["noise"]
    assert 0.6 < pulls([each.peaks[0] for each in results], "center", 50).std() < 1.4


@pytest.mark.parametrize("kind", ["padded", "rounded", "sparse counts"])
def test_level_stretches_do_not_hide_the_noise(kind):
    y = {
        "padded": (line(20, 3) + noise(0)) * (X < 40),
        "rounded": np.round(line(20, 3, 50) + noise(0, 0.3)),
        "sparse counts": np.random.default_rng(0).poisson(line(20, 3, 30) + 0.1),
    }[kind]
    assert centers(bb.fit_peaks(X, y)) == pytest.approx([20], abs=0.2)


@pytest.mark.parametrize("seed", range(3))
def test_a_curved_background_is_not_listed(seed):
    x, bands = np.linspace(200, 3200, 1500), [520, 1000, 1300, 1600, 2900]
    background = 600 * np.exp(-x / 700) + 150 * np.exp(-(((x - 2100) / 700) ** 2))
    result = bb.fit_peaks(x, background + sum(line(at, 12, 200, x, "lorentzian") for at in bands) + noise(seed, 4, x))
    assert centers(result) == pytest.approx(bands, abs=0.5)
    assert result.baseline == pytest.approx(background, abs=5)
    assert FitResult.from_json(result.to_json()).baseline == pytest.approx(result.baseline)


def test_a_straight_background_stays_straight_under_a_broad_band():
    result = bb.fit_peaks(X, 1 + 0.01 * X + line(20, 1) + line(55, 14, 0.3) + line(85, 1.2) + noise(0))
    assert centers(result) == pytest.approx([20, 55, 85], abs=0.2)
    assert result.chosen["baseline"] == "linear"


@pytest.mark.parametrize("width", [12, 30, 60])
def test_one_sharp_line_on_a_hump(width):
    result = bb.fit_peaks(X, line(50, width, 1.5) + line(44, 0.8) + noise(0), count=1)
    assert centers(result) == pytest.approx([44], abs=0.05)


@pytest.mark.parametrize("baseline", ["auto", "smooth"])
def test_nist_gauss2(baseline, public_data):
    y, x = np.loadtxt(public_data / "nist" / "Gauss2.dat", skiprows=60).T
    assert centers(bb.fit_peaks(x, y, baseline=baseline)) == pytest.approx([107.03, 153.27], abs=0.7)


@pytest.mark.parametrize("tail", [1, 3, 6])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_tailing_peak_keeps_its_area(tail, sign):
    (peak,) = bb.fit_peaks(sign * X, 10 * stats.exponnorm.pdf(X, tail, 30, 1) + 0.002 * X + noise(0, 0.003)).peaks
    assert peak.area == pytest.approx(10, rel=0.005)
    assert peak.shape == ("emg" if sign > 0 else "fronting_emg")


def test_a_weak_reflection_among_strong_ones():
    x, places = np.linspace(10, 70, 4000), np.linspace(13, 67, 14)
    heights = np.geomspace(227, 66_000, 14)[np.random.default_rng(0).permutation(14)]
    mean = 150 + sum(line(at, 0.12, height, x, "lorentzian") for at, height in zip(places, heights, strict=True))
    assert centers(bb.fit_peaks(x, np.random.default_rng(0).poisson(mean))) == pytest.approx(places, abs=0.01)


def test_spikes_are_marked_and_left_out():
    y = line(30, 4) + line(70, 4, 0.5) + noise(0)
    y[[0, 100, 101, 290, 900]] += [-1, 2, 1.5, 0.8, -0.5]
    result = FitResult.from_json(bb.fit_peaks(X, y).to_json())
    assert np.flatnonzero(result.spikes).tolist() == [0, 100, 101, 290, 900] and result.omitted == 5
    assert centers(result) == pytest.approx([30, 70], abs=0.05) and "spikes: 5 points" in repr(result)
    assert result.rss == pytest.approx(len(X) * 0.01**2, rel=0.15)
    assert not bb.fit_peaks(X, y, spikes=False).spikes.any()


def test_lines_narrower_than_the_sampling_are_no_spikes():
    places = [20.03, 40.04, 60.1, 80.15]
    result = bb.fit_peaks(X, sum(line(at, 0.13, 10, shape="lorentzian") for at in places) + noise(0))
    assert centers(result) == pytest.approx(places, abs=0.01) and not result.spikes.any()


@pytest.mark.parametrize("depth", [0.1, 0.6, 1.5])
def test_a_dip_among_peaks(depth):
    y = line(15, 2) + line(30, 2, -depth) + line(50, 2, 0.7) + line(75, 3, 0.4) + noise(0)
    assert [peak.height for peak in bb.fit_peaks(X, y).peaks] == pytest.approx([1, -depth, 0.7, 0.4], abs=0.02)


def test_errors_grow_where_the_shape_is_wrong():
    right, wrong = (bb.fit_peaks(X, line(50, 2) + noise(0), shape).peaks[0] for shape in ("gaussian", "lorentzian"))
    assert wrong.stderr["height"] > 4 * right.stderr["height"]


def test_a_band_that_fills_the_data_does_not_sink_the_baseline(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "fluor_perkinelmer.txt")
    result = bb.fit_peaks(spectra.x, spectra.y)
    assert result.peaks and result.baseline.min() >= 0


@pytest.mark.parametrize("kind", crowded_spectra.NOISES)
@pytest.mark.parametrize("seed", range(3))
def test_crowded_spectra(kind, seed):
    x, y, truths = crowded_spectra.spectrum(seed, kind)
    assert judge(bb.fit_peaks(x, y).peaks, [Truth(*truth) for truth in truths])[:2] == ([], [])


@pytest.mark.parametrize(("apart", "height"), [(0.75, 0.9), (0.8, 0.4), (1, 0.15)])
def test_a_shoulder_like_its_host_is_a_peak(apart, height):
    y = line(20, 4) + line(60, 4) + line(60 + 4 * apart, 4, height) + noise(0, 0.002)
    assert centers(bb.fit_peaks(X, y)) == pytest.approx([20, 60, 60 + 4 * apart], abs=0.1)


def test_tailing_peaks_that_overlap():
    y = sum(area * stats.exponnorm.pdf(X, 1.5, at, 0.8) for at, area in [(20, 3), (50, 3), (53, 1.2), (75, 2)])
    assert [peak.area for peak in bb.fit_peaks(X, y + noise(0, 0.002)).peaks] == pytest.approx([3, 3, 1.2, 2], rel=0.03)


@pytest.mark.parametrize("places", [[], [30, 55, 70]])
@pytest.mark.parametrize("rise", [0.3, 1])
def test_a_continuum_behind_an_edge_is_baseline(places, rise):
    continuum = 20 + 2000 * stats.norm.cdf(X, 6, rise) * np.exp(-X / 25)
    y = np.random.default_rng(0).poisson(continuum + sum(line(at, 2, 300) for at in places))
    result = bb.fit_peaks(X, y)
    assert centers(result) == pytest.approx(places, abs=0.15)
    assert result.baseline[X > 10] == pytest.approx(continuum[X > 10], rel=0.05)


def test_a_lone_edge_is_a_peak_if_one_is_asked_for():
    (peak,) = bb.fit_peaks(X, 20 * stats.exponnorm.pdf(X, 25, 10, 1) + noise(0), count=1).peaks
    assert peak.area == pytest.approx(20, rel=0.05)


def test_dead_channels_are_left_out():
    y = np.random.default_rng(0).poisson(3000 * np.exp(-X / 20) + line(40, 3, 400) + 10) * (X > 4)
    result = bb.fit_peaks(X, y)
    assert centers(result) == pytest.approx([40], abs=0.1) and result.dead[X <= 4].all()
    assert "dead channels: 41 points" in repr(FitResult.from_json(result.to_json())) and not result.saturated.any()


@pytest.mark.parametrize("seed", range(3))
def test_a_step_is_no_peak(seed):
    assert not bb.fit_peaks(X, 1 + stats.logistic.cdf(X, 55, 10) + noise(seed, 0.02)).peaks


def test_a_spike_on_a_steep_peak():
    y = line(30, 1, 1000) + line(70, 1, 100) + noise(0, 0.3)
    y[[294, 295]] += 50
    result = bb.fit_peaks(X, y)
    assert centers(result) == pytest.approx([30, 70], abs=0.01) and result.spikes[[294, 295]].all()


def test_a_wrong_phase_makes_no_dips():
    y = sum(((1 + 0.06j) / (1 - 2j * (X - at) / 0.5)).real for at in (30, 60))
    assert all(peak.height > 0 for peak in bb.fit_peaks(X, y + noise(0, 1e-4)).peaks)


def test_sharp_bands_among_fringes_are_not_taken_for_noise(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "ftir_difdup.jdx")
    found, bands = np.array(centers(bb.fit_peaks(spectra.x, spectra.y))), [1583, 1601, 1803, 1871, 1944]
    assert [found[np.abs(found - band).argmin()] for band in bands] == pytest.approx(bands, abs=3)


def test_fluorescence_is_no_peak(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "raman_tannic_acid.jdx")
    assert not bb.fit_peaks(spectra.x, spectra.y).peaks


def test_a_shoulder_is_a_peak_whatever_the_last_digits(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "uvvis_cary.csv")
    first = bb.fit_peaks(spectra.x, spectra.y)
    assert centers(first) == pytest.approx([219, 335, 612, 678], abs=8)
    for rounding in np.random.default_rng(0).normal(1, 1e-15, (3, len(spectra.y))):
        areas = [peak.area for peak in bb.fit_peaks(spectra.x, spectra.y * rounding).peaks]
        assert areas == pytest.approx([peak.area for peak in first.peaks], rel=1e-4)


@pytest.mark.parametrize("tallest", [2000, 1e6])
def test_a_spline_does_not_sink_to_cancel_wings_that_a_filter_cut_off(tallest):
    x = np.linspace(0, 100, 600)
    bands = sum(line(*each, x, "lorentzian") for each in [(10, 6, 5000), (60, 2, 2000), (35, 2, 1500)])
    bands += line(60, 2, tallest - 2000, x)
    mean = 30 + (bands + 2500 * np.exp(-x / 50)) / (1 + np.exp((4 - x) / 1.2))
    result = bb.fit_peaks(x, np.random.default_rng(4).poisson(mean))
    assert centers(result) == pytest.approx([10, 35, 60], abs=0.3)
    assert result.baseline.min() > -30


def test_a_baseline_that_is_truly_negative_under_positive_data_stays_so():
    baseline = 0.3 * ((X - 50) / 50) ** 2 - 0.1
    result = bb.fit_peaks(
        X, baseline + line(42, 14, shape="lorentzian") + line(60, 14, shape="lorentzian") + noise(0, 1e-3)
    )
    assert result.y.min() > 0
    assert np.abs(result.baseline - baseline).max() < 0.02


def test_a_dead_first_channel_does_not_turn_a_transmission_over():
    places, depths = [20, 32, 44, 56, 68, 80], [0.1, 0.07, 0.012, 0.012, 0.07, 0.1]
    y = 1 - sum(line(at, 1, depth, shape="lorentzian") for at, depth in zip(places, depths, strict=True))
    y = (y + noise(1, 0.004)) * (X > 0)
    assert centers(bb.fit_peaks(X, y)) == pytest.approx(places, abs=0.3)


def test_no_peak_stands_in_a_hollow_of_the_baseline():
    x, places = np.linspace(0, 100, 3000), [10, 25, 60, 80]
    edges = 40 + 200 * stats.norm.sf(x, 40, 0.4) * np.exp((x - 40) / 20) + 260 * stats.norm.sf(x, 45, 2)
    result = bb.fit_peaks(x, np.random.default_rng(1).poisson(edges + sum(line(at, 0.2, 3e4, x) for at in places)))
    assert centers(result) == pytest.approx(places, abs=0.01)
    assert result.baseline == pytest.approx(edges, abs=40)


def test_given_peaks_are_not_left_in_the_noise():
    x, places = np.linspace(0, 100, 300), np.arange(15, 90, 10)
    ripples = sum(line(at, 6, 0.06, x) for at in places)
    y = 2 - np.square(x / 80) + ripples + np.convolve(noise(0, 0.01, x), KERNELS["mean of 5"], "same")
    result = bb.fit_peaks(x, y, "gaussian", count=len(places))
    assert centers(result) == pytest.approx(places, abs=0.8)
    assert max(peak.stderr["center"] for peak in result.peaks) < 0.5


def test_the_last_digits_of_the_weights_do_not_move_the_spline():
    x, weight = X / 100 - 0.5, 1e3 / (1 + line(30, 5, 100))
    first, second = (Window(x, x, each, Baseline("spline", 40)) for each in (weight, weight * (1 + noise(0, 1e-15))))
    assert first.shrinkage == pytest.approx(second.shrinkage, abs=1e-10)


@pytest.mark.parametrize(("gain", "points"), [(0.37, 1000), (1, 260)], ids=["in a range", "of counts"])
def test_bands_that_fill_the_data_do_not_pass_for_smoothing(gain, points):
    x, places = np.arange(points), np.arange(70, 250, 23)
    y = gain * np.random.default_rng(0).poisson(100 + sum(line(at, 12, 3e4, x) for at in places))
    result = bb.fit_peaks(x, y, x_range=(55, 245)) if points == 1000 else bb.fit_peaks(x[55:], y[55:])
    assert centers(result) == pytest.approx(places, abs=0.1) and "correlated" not in result.chosen["noise"]


def test_a_range_of_smoothed_data_has_no_more_noise_than_the_rest():
    x, places = np.arange(1000), np.arange(70, 250, 23)
    y = sum(line(at, 12, 1, x) for at in places) + np.convolve(noise(0), KERNELS["mean of 5"], "same")
    assert centers(bb.fit_peaks(x, y, x_range=(55, 245))) == pytest.approx(places, abs=0.1)
    assert not bb.fit_peaks(x, y, x_range=(400, 600)).peaks


@pytest.mark.parametrize("seed", [0, 1, 9])
def test_narrow_lines_that_fill_smoothed_data_are_not_its_noise(seed):
    rng, x, places = np.random.default_rng(seed), np.arange(500.0), np.linspace(25, 475, 18)
    lines = sum(line(at + 0.3, 4.5, 30 * 10 ** rng.uniform(0, 2.5), x, "lorentzian") for at in places)
    y = 100 + lines + ndimage.gaussian_filter1d(noise(seed + 1, 3, x), 1)
    assert centers(bb.fit_peaks(x, y)) == pytest.approx(places + 0.3, abs=0.5)


@pytest.mark.parametrize("seed", range(3))
def test_noise_that_is_smooth_over_many_points(seed):
    x = np.linspace(0, 100, 3000)
    y = line(30, 1.5, 1, x) + line(70, 1.5, 0.3, x) + ndimage.gaussian_filter1d(noise(seed, 0.03, x), 6)
    assert centers(bb.fit_peaks(x, y)) == pytest.approx([30, 70], abs=0.1)


def test_empty_channels_do_not_shrink_the_errors():
    y = np.random.default_rng(0).poisson(line(30, 2, 100) + line(70, 2, 20) + 0.01)
    counts = [y[np.abs(X - at) < 5].sum() for at in (30, 70)]
    shares = [peak.stderr["area"] / peak.area for peak in bb.fit_peaks(X, y).peaks]
    assert shares == pytest.approx(np.power(counts, -0.5), rel=0.3)


def test_lines_behind_a_wide_slit_stay_whole():
    y = sum(top * (stats.norm.cdf(X, at - 1, 0.25) - stats.norm.cdf(X, at + 1, 0.25)) for at, top in [(30, 2), (60, 1)])
    result = bb.fit_peaks(X, y + noise(0))
    assert centers(result) == pytest.approx([30, 60], abs=0.02) and result.chosen["shape"] == "flat_topped"
    assert [peak.area for peak in result.peaks] == pytest.approx([4, 2], rel=0.02)


def test_wings_that_fall_faster_than_a_lorentzian_keep_their_area():
    y = sum(top / (1 + np.square(X - at)) ** 2 for at, top in [(30, 20), (60, 5)])
    result = bb.fit_peaks(X, y + noise(0))
    assert result.chosen["shape"] == "pearson7"
    assert [peak.area for peak in result.peaks] == pytest.approx([10 * np.pi, 2.5 * np.pi], rel=0.005)


def test_a_line_that_the_end_cuts_short_is_a_peak():
    y = line(30, 3) + line(60, 3) + line(99.3, 3, 0.5) + noise(0)
    assert centers(bb.fit_peaks(X, y)) == pytest.approx([30, 60, 99.3], abs=0.2)


def test_the_areas_in_closed_form():
    t = np.sinh(np.linspace(-15, 15, 30_001))
    for name, extras in [("pearson7", [1.7]), ("flat_topped", [0.4, 2.5, 0.3])]:
        assert SHAPES[name].area(*extras) == pytest.approx(np.trapezoid(SHAPES[name].profile(t, *extras), t), rel=1e-4)


def test_a_crowded_range_of_a_transmittance_points_down(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "ftir_difdup.jdx")
    peaks = bb.fit_peaks(spectra.x, spectra.y, x_range=(950, 1760)).peaks
    assert max(peak.height for peak in peaks) < 0
    assert all(min(abs(peak.center - band) for peak in peaks) < 4 for band in (1028, 1493, 1601))


def test_a_steep_end_does_not_let_the_baseline_swallow_a_broad_band():
    x = np.linspace(0, 100, 180)
    y = 2 * np.exp(-x / 2) + line(5, 22, 1.5, x) + line(33, 30, 0.8, x) + line(76, 32, 1.6, x) - x / 50
    assert centers(bb.fit_peaks(x, y + noise(0, 0.001, x)))[-1] == pytest.approx(76, abs=2)


@pytest.mark.parametrize("side", [1, -1])
def test_an_absorption_edge_is_baseline_and_keeps_the_lines_beside_it(side):
    edge = stats.norm.cdf(X, 35, 1.5)
    y = edge + line(27, 1.5, 0.08) + line(42, 8, 0.35) + noise(0, 0.003)
    result = bb.fit_peaks(side * X, y)
    assert sorted(side * center for center in centers(result)) == pytest.approx([27, 42], abs=0.3)
    assert result.baseline == pytest.approx(edge, abs=0.005)


def test_lines_behind_a_slit_have_their_true_width_and_area():
    y = sum(stats.norm.cdf(X, at - 2, 0.4) - stats.norm.cdf(X, at + 2, 0.4) for at in (30, 60)) + noise(0, 0.001)
    peaks = bb.fit_peaks(X, y).peaks
    assert len(peaks) == 2 and np.abs([pulls(peaks, name, 4) for name in ("fwhm", "area")]).max() < 3


@pytest.mark.parametrize("flatness", [0.4, 2.5, 11])
def test_the_flat_top_has_unit_width_and_true_slopes(flatness):
    shape, t, extras = SHAPES["flat_topped"], np.linspace(-2, 2, 81), np.array([0.4, flatness, 0.3])
    assert shape.profile(np.array([-0.5, 0, 0.5]), 0.4, flatness, 0) == pytest.approx([0.5, 1, 0.5])
    steps = 1e-6 * np.eye(4)
    slopes = [
        (shape.profile(t + step[0], *extras + step[1:]) - shape.profile(t - step[0], *extras - step[1:])) / 2e-6
        for step in steps
    ]
    assert np.array(shape.slopes(t, *extras)[1:]) == pytest.approx(np.array(slopes), abs=1e-6)


def test_a_filter_that_cuts_off_wings_does_not_make_the_baseline_negative(public_data):
    spectra = bb.read_spectra(public_data / "spectra" / "raman_horiba_labram_latin1.txt")
    assert bb.fit_peaks(spectra.x, spectra.y).baseline.min() > -0.005 * spectra.y.max()


def test_a_strong_line_of_a_poor_shape_does_not_hide_a_weak_one_far_away():
    strong = 1e6 * np.maximum(1 - np.abs(X - 20) / 3, 0) ** 1.5
    result = bb.fit_peaks(X, np.random.default_rng(0).poisson(100 + strong + line(45, 2.5, 150)))
    assert centers(result)[-1] == pytest.approx(45, abs=0.3)


@pytest.mark.parametrize("asked", [{"count": 2}, {"centers": [34, 58]}])
def test_a_broad_band_that_is_asked_for_stays_a_peak(asked):
    y = line(35, 25, shape="lorentzian") + line(58, 3, shape="lorentzian") + noise(0)
    assert [peak.fwhm for peak in bb.fit_peaks(X, y, **asked).peaks] == pytest.approx([25, 3], rel=0.02)


@pytest.mark.parametrize("places", [[], [10, 60]])
def test_a_long_tail_that_returns_to_the_baseline_is_no_step(places):
    y = 100 * stats.exponnorm.pdf(X, 25, 20, 0.8) + sum(line(at, 1.5, 2) for at in places) + noise(0)
    areas = sorted(peak.area for peak in bb.fit_peaks(X, y).peaks)
    assert areas == pytest.approx([3 * GAUSSIAN_AREA] * len(places) + [100], rel=0.01)


def test_a_level_step_does_not_bias_the_areas_beside_it():
    y = 0.8 * stats.norm.cdf(X, 45, 0.5) + line(30, 3) + line(60, 3) + noise(0)
    assert [peak.area for peak in bb.fit_peaks(X, y).peaks] == pytest.approx([3 * GAUSSIAN_AREA] * 2, rel=0.012)


def test_counts_on_no_background_have_their_full_errors():
    for seed in range(4):
        y = np.random.default_rng(seed).poisson(line(30, 3, 100) + line(60, 3, 50))
        shares = [peak.stderr["area"] / peak.area for peak in bb.fit_peaks(X, y).peaks]
        assert shares == pytest.approx(np.power([y[X < 45].sum(), y[X > 45].sum()], -0.5), rel=0.3)
