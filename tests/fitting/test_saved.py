"""Results that earlier releases wrote still open. The files in saved/ must never be written again."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from bibun.fitting import FitResult, fit_peaks

SAVED = Path(__file__).parent / "saved"


def line(x, slope, offset):
    return slope * x + offset


@pytest.mark.parametrize("name", ["fit", "batch", "peaks"])
def test_version_1_gives_the_numbers_that_it_was_saved_with(name):
    text = (SAVED / f"version1_{name}.json").read_text()
    saved, result = json.loads(text), FitResult.from_json(text, None if name == "peaks" else line)
    for key in ("values", "stderr"):
        for parameter, expected in saved[key].items():
            assert getattr(result, key)[parameter] == pytest.approx(np.array(expected, dtype=float), nan_ok=True)
    assert result.aic == pytest.approx(np.array(saved["aic"], dtype=float), nan_ok=True)
    assert result.predict(result.x) == pytest.approx(np.array(saved["state"]["fitted"], dtype=float), nan_ok=True)
    assert result.at_bounds == (["offset"] if name == "fit" else [])
    if name == "peaks":
        (peak,), (expected,) = result.peaks, saved["peaks"]
        assert (peak.area, peak.stderr["area"]) == pytest.approx((expected["area"], expected["stderr"]["area"]))


@pytest.mark.parametrize("name", ["nan_sigma", "saturated"])
def test_version_1_opens_though_its_rss_counts_the_points_that_were_left_out(name):
    text = (SAVED / f"version1_{name}.json").read_text()
    saved, result = json.loads(text), FitResult.from_json(text)
    assert (result.values, result.stderr) == (pytest.approx(saved["values"]), pytest.approx(saved["stderr"]))
    assert result.omitted == saved["omitted"] > 0 and saved["rss"] == pytest.approx(np.sum(result.residuals**2))
    with pytest.raises(ValueError, match="does not give the rss"):
        FitResult.from_json(json.dumps(saved | {"rss": 2 * saved["rss"]}))


def test_a_newer_version_is_refused():
    saved = json.loads((SAVED / "version1_fit.json").read_text()) | {"version": 999}
    with pytest.raises(ValueError, match=r"version 999.*upgrade"):
        FitResult.from_json(json.dumps(saved))


@pytest.mark.parametrize("name", ["fit", "batch"])
@pytest.mark.parametrize("other", [lambda x, offset, slope: slope * x + offset, lambda x, slope: slope * x])
def test_another_model_is_refused(name, other):
    with pytest.raises(ValueError, match="does not give the saved curve from slope, offset"):
        FitResult.from_json((SAVED / f"version1_{name}.json").read_text(), other)


def test_a_file_name_is_not_taken_for_its_text():
    with pytest.raises(ValueError, match="read_text"):
        FitResult.from_json("result.json")
    with pytest.raises(TypeError, match="read_text"):
        FitResult.from_json(SAVED / "version1_fit.json")


@pytest.mark.parametrize("name", ["fit", "batch", "peaks"])
def test_rows_hold_the_saved_numbers(name):
    text = (SAVED / f"version1_{name}.json").read_text()
    saved, row = json.loads(text), FitResult.from_json(text).to_rows()[0]
    if name == "peaks":
        assert (row["area"], row["area_stderr"]) == pytest.approx(
            (saved["peaks"][0]["area"], saved["peaks"][0]["stderr"]["area"])
        )
    else:
        expected = [np.ravel(saved[key]["slope"])[0] for key in ("values", "stderr")]
        assert [row["slope"], row["slope_stderr"]] == pytest.approx(expected)


def bell(x, center, width):
    return 1 / (1 + ((x - center) / width) ** 2)


def test_peaks_of_ones_own_shape_survive_a_pickle():
    x = np.linspace(0, 10, 200)
    result = fit_peaks(x, bell(x, 5, 0.5) + np.random.default_rng(0).normal(0, 0.01, 200), bell, count=1)
    assert pickle.loads(pickle.dumps(result)).to_rows() == result.to_rows()


def test_a_figure_goes_on_given_axes_with_labels_as_text(tmp_path):
    figure, result = Figure(), FitResult.from_json((SAVED / "version1_peaks.json").read_text())
    assert result.plot(tmp_path / "fit", ax=(ax := figure.subplots()), ylabel=r"$\nosuch$") is figure
    assert figure.axes == [ax] and ax.get_ylabel() == r"$\nosuch$"
    assert [path.name for path in tmp_path.iterdir()] == ["fit.png"]
