import csv
import io
import pickle
import sys
from unittest import mock

import numpy as np
import pytest
from fitting.mixtures import PROFILES
from matplotlib.figure import Figure
from scipy import optimize

import bibun as bb
from bibun.display import progress
from bibun.fitting.peaks import maps

X = np.linspace(0, 100, 600)
NOISE = np.random.default_rng(0).normal(0, 0.01, len(X))


def line(center, width, height=1.0, shape="gaussian"):
    return height * PROFILES[shape]((X - center) / width)


DOUBLET = line(40, 6) + line(46, 6, 0.5) + 0.2 + NOISE


def test_a_doublet_of_given_spacing_and_ratio():
    def model(x, height, center, width, offset):
        return line(center, width, height) + line(center + 6, width, height / 2) + offset

    values, covariance = optimize.curve_fit(model, X, DOUBLET, [1, 40, 6, 0.2])
    first, second = bb.fit_peaks(X, DOUBLET, "gaussian", "constant", spacings=6, ratios=0.5).peaks
    assert [first.height, first.center, first.fwhm] == pytest.approx(values[:3], rel=1e-6)
    assert [second.area / first.area, second.center - first.center] == pytest.approx([0.5, 6])
    assert second.stderr["height"] == pytest.approx(np.sqrt(covariance[0, 0]) / 2, rel=1e-3)
    assert [first.area_percent, first.area_percent_stderr] == pytest.approx([200 / 3, 0], abs=1e-6)


def test_fixed_and_bounded_values():
    def model(x, a, width, b, center, offset):
        return line(39.5, width, a) + line(center, 5, b) + offset

    values, _ = optimize.curve_fit(model, X, DOUBLET, [1, 6, 0.5, 46, 0.2])
    options = {"count": 2, "fixed": {"center1": 39.5}, "bounds": {"fwhm2": (None, 5)}}
    result = bb.fit_peaks(X, DOUBLET, "gaussian", "constant", **options)
    assert result.parameters[[0, 2, 3, 4, 6]] == pytest.approx(values, rel=1e-5)
    assert (result.values["center1"], result.values["fwhm2"]) == pytest.approx((39.5, 5))
    assert result.stderr["center1"] == 0 and result.at_bounds == ["fwhm2"]


def test_a_name_without_a_number_is_for_every_peak():
    assert [peak.fwhm for peak in bb.fit_peaks(X, DOUBLET, fixed={"fwhm": 6}).peaks] == pytest.approx([6, 6])


def test_a_shape_for_each_peak():
    y = line(30, 4) + line(70, 4, 0.5, "lorentzian") + NOISE
    result = pickle.loads(pickle.dumps(bb.fit_peaks(X, y, ["gaussian", "lorentzian"])))
    assert [peak.shape for peak in result.peaks] == ["gaussian", "lorentzian"]
    assert [peak.area for peak in result.peaks] == pytest.approx([4.258, np.pi], rel=0.02)


def test_a_given_centre_stays_near_even_with_no_peak_there():
    absent, present = bb.fit_peaks(X, line(20, 3) + line(80, 3) + NOISE, centers=[50, 80.5]).peaks
    assert abs(absent.center - 50) < 3 and present.center == pytest.approx(80, abs=0.05)


def test_area_per_cent_and_the_threshold():
    y = line(20, 3) + line(50, 3, 0.05) + line(80, 3, 0.5) + NOISE
    every, large = bb.fit_peaks(X, y, "gaussian"), bb.fit_peaks(X, y, "gaussian", threshold=5)
    assert [peak.area for peak in large.peaks] == [peak.area for peak in every.peaks[::2]]
    share = every.propagate(lambda height1, fwhm1, height3, fwhm3: 100 / (1 + height3 * fwhm3 / (height1 * fwhm1)))
    assert (large.peaks[0].area_percent, large.peaks[0].area_percent_stderr) == pytest.approx(share)
    assert "not listed: 1" in repr(large)


def test_spectra_of_different_chosen_shapes_share_a_table():
    rows = [
        row
        for share in (0, 0.5)
        for row in bb.fit_peaks(X, line(50, 5) + line(50, 5, share * 2, "lorentzian") + NOISE).to_rows()
    ]
    csv.DictWriter(io.StringIO(), rows[0]).writerows(rows)
    assert [row["shape"] == "gaussian" for row in rows] == [True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fixed": {"center1": 40}}, "give count or centers"),
        ({"count": 2, "fixed": {"centre1": 40}}, "no parameter is named 'centre1'"),
        ({"count": 2, "bounds": {"fwhm3": (1, 2)}}, "from 1 to 2"),
        ({"bounds": {"fwhm": (2, 1)}}, "give .lower, upper."),
        ({"spacings": 6, "fixed": {"center1": 40, "center2": 50}}, "contradict"),
        ({"shape": ["gaussian", "lorentzian"], "ratios": 0.5}, "one shape"),
        ({"ratios": [0.5, 1], "count": 2}, "disagree"),
        ({"ratios": -1}, "positive"),
        ({"threshold": 100}, "percentage"),
    ],
)
def test_bad_constraints(options, message):
    with pytest.raises(ValueError, match=message):
        bb.fit_peaks(X, DOUBLET, **options)


@pytest.mark.parametrize("in_processes", [False, True])
def test_a_map(in_processes, monkeypatch, tmp_path):
    monkeypatch.setattr(maps, "thread_count", lambda: 1 + in_processes)
    monkeypatch.setattr(maps, "_WORTH_PROCESSES", 0)
    heights = np.array([[1, 2, 3], [4, 0, np.nan]])
    results = bb.fit_peaks(X, heights[..., None] * line(40, 6) + NOISE, "gaussian")
    expected = np.where(heights > 0, heights, np.nan)
    assert results.values("height", near=41) == pytest.approx(expected, abs=0.01, nan_ok=True)
    assert results[1][1].converged and not results[1][2].converged
    image = results.plot("area", 40, tmp_path / "map.png").axes[0].images[0]
    assert image.get_array().shape == (2, 3)
    assert [row["spectrum"] for row in results.to_rows()] == [(0, 0), (0, 1), (0, 2), (1, 0)]
    assert repr(results) == "<PeakMap of 6 spectra with 0 to 1 peaks each; 1 failed>"


def test_a_map_with_its_spectra_in_rows_has_positions(tmp_path):
    rows = [[across, down, *line(40, 6)] for across in (0.5, 1.5) for down in (7, 8)]
    (tmp_path / "map.txt").write_text("\n".join("\t".join(map(str, row)) for row in [["", "", *X], *rows]))
    assert bb.read_spectra(tmp_path / "map.txt").positions.tolist() == [row[:2] for row in rows]


@pytest.mark.parametrize("height", [2, 8])
def test_labels_stay_inside_axes_of_any_height(height):
    axes = Figure(figsize=(6, height)).subplots()
    bb.fit_peaks(X, DOUBLET).plot(ax=axes, xlabel="δ (ppm)")
    axes.figure.draw_without_rendering()
    assert axes.xaxis_inverted() and len(axes.texts) == 2
    assert max(text.get_window_extent().y1 for text in axes.texts) < axes.bbox.y1


def test_a_long_search_shows_a_bar_in_a_notebook(monkeypatch):
    ipython = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    with progress.progress("Fitting", 4) as bar:
        bar.advance()
    shown, cleared = (call.args[0] for call in ipython.display.display().update.call_args_list)
    assert shown == {"text/html": 'Fitting <progress value="0.250"></progress>'} and cleared == {"text/plain": ""}


def test_a_long_search_shows_a_bar_on_a_terminal_only(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(progress, "_PATIENCE", 0)
    bb.fit_peaks(X, DOUBLET)
    assert capsys.readouterr().err == ""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal := Terminal())
    bb.fit_peaks(X, DOUBLET)
    assert "Searching for peaks" in terminal.getvalue()


def test_the_centre_and_width_of_a_voigt_line_can_be_held():
    x = np.linspace(0, 10, 300)
    y = 1 / (1 + (x - 3) ** 2 * 9) + 1 / (1 + (x - 7) ** 2 * 9) + np.random.default_rng(0).normal(0, 0.01, len(x))
    result = bb.fit_peaks(x, y, ["voigt", "gaussian"], fixed={"center1": 3.05}, bounds={"fwhm": (0.2, 0.5)})
    assert result.peaks[0].center == pytest.approx(3.05)
    assert [peak.fwhm for peak in result.peaks] == pytest.approx([0.5, 0.5], rel=3e-4)
    with pytest.raises(ValueError, match=r"fwhm of peak 2 \(emg\).*position, width"):
        bb.fit_peaks(x, y, ["gaussian", "emg"], bounds={"fwhm": (0.2, 0.5)})
