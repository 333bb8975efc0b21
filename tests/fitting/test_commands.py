import csv
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

from bibun.cli import app
from bibun.fitting.formulas import parse

X = np.linspace(0, 50, 300)
NOISE = np.random.default_rng(0).normal(0, 0.01, len(X))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peak = np.exp(-(((X - 20) / 2) ** 2)) + NOISE
    for name, header, columns in [
        ("peak.csv", "shift,=SUM(A1)", [peak]),
        ("decay.csv", "time,signal", [40 * np.exp(-X / 7) + NOISE]),
        ("mixed.csv", "Wavelength (nm),Absorbance,Temperature (K)", [peak, 300 + NOISE]),
    ]:
        np.savetxt(name, np.column_stack([X, *columns]), delimiter=",", header=header, comments="")
    (tmp_path / "empty.txt").touch()


def run(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def test_peaks_goes_on_past_bad_files(tmp_path):
    result = run("peaks", "empty.txt", "absent.txt", "peak.csv", "--json", "--csv", "out.csv", "--plot", "out.png")
    empty, absent, good = json.loads(result.stdout)
    with pytest.raises(FileNotFoundError) as missing:  # Each system has its own words for it.
        os.stat("absent.txt")
    assert result.exit_code == 1 and "empty" in empty["error"] and missing.value.strerror in absent["error"]
    assert [peak["center"] for peak in good["peaks"]] == pytest.approx([20], abs=0.02)
    assert "x: shift" in result.stderr and (tmp_path / "out-3.png").exists()
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines())
    assert (row["spectrum"], float(row["center"])) == ("'=SUM(A1)", good["peaks"][0]["center"])


def test_a_label_stays_text_where_semicolons_part_cells(tmp_path):
    (tmp_path / "peak.csv").write_text((tmp_path / "peak.csv").read_text().replace("=SUM(A1)", "a;=1+1"))
    assert ",a;'=1+1," in run("peaks", "peak.csv", "--csv", "-").stdout


def test_results_print_in_a_narrow_alphabet():
    command = [sys.executable, "-m", "bibun.cli", "fit", "decay.csv", "--model", "a*exp(-x/tau)"]
    done = subprocess.run(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, check=True)
    assert "±" in done.stdout.decode("cp1252")


def test_different_quantities_must_be_chosen():
    refused, chosen = run("peaks", "mixed.csv"), run("peaks", "mixed.csv", "--y", "Absorbance", "--range", "5:")
    assert refused.exit_code == 1 and "--y" in refused.stderr and "Temperature" in refused.stderr
    assert chosen.exit_code == 0 and "1 gaussian peak" in chosen.stdout


@pytest.mark.parametrize("more", [[], ["--start", "a=30,tau=5"], ["--fix", "a=40", "--bounds", "tau=0:"]])
def test_fit(more):
    (found,) = json.loads(run("fit", "decay.csv", "--model", "a*exp(-x/tau)", "--json", *more).stdout)
    assert found["values"] == pytest.approx({"a": 40, "tau": 7}, rel=1e-3)


@pytest.mark.parametrize("flags", [["--csv", "./peak.csv", "--force"], ["--csv", "decay.csv"], ["--plot", "peak.csv"]])
def test_nothing_is_overwritten(flags, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run("peaks", "peak.csv", *flags).exit_code == 1
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_fit_in_a_range():
    (found,) = json.loads(run("fit", "decay.csv", "--model", "a*exp(-x/tau)", "--json", "--range", ":25").stdout)
    assert found["points"] == 150
    assert "decay.csv: signal: no points" in run("fit", "decay.csv", "--model", "a*x", "--range", "60:").stderr


def test_constraints_on_peaks():
    y = np.exp(-(((X - 20) / 2) ** 2)) + 0.5 * np.exp(-(((X - 23) / 2) ** 2)) + NOISE
    np.savetxt("doublet.txt", np.column_stack([X, y]))
    flags = "--shape gaussian,gaussian --spacings 3 --ratios 0.5 --fix center1=20 --bounds fwhm=:3.2 --csv -"
    rows = csv.DictReader(run("peaks", "doublet.txt", *flags.split()).stdout.splitlines())
    found = [[float(row[name]) for name in ("center", "fwhm", "area_percent")] for row in rows]
    assert np.array(found) == pytest.approx(np.array([[20, 3.2, 200 / 3], [23, 3.2, 100 / 3]]))


def test_a_map_in_long_form_gives_one_figure(tmp_path):
    across, down, x = np.meshgrid([1, 2], [5, 7], X, indexing="ij")
    y = across * down * np.exp(-(((x - 20) / 2) ** 2)) + NOISE
    table = np.column_stack([each.ravel() for each in (across, down, x, y)])
    np.savetxt("map.txt", table, header="X Y Wave Intensity")
    result = run("peaks", "map.txt", "--map", "area=20", "--plot", "map.png", "--json")
    assert [each["peaks"][0]["height"] for each in json.loads(result.stdout)] == pytest.approx([5, 7, 10, 14], abs=0.02)
    assert [path.name for path in tmp_path.glob("*.png")] == ["map.png"]


def test_formulas_follow_the_usual_precedence():
    model = parse("y = -a^2^0.5*x - lambda/2/x + 2**-x + hypot(a, .5e1) * pi")
    expected = -(3 ** (2**0.5)) * X[1:] - 4 / 2 / X[1:] + 2 ** -X[1:] + np.hypot(3, 5) * np.pi
    assert model(X[1:], 3.0, 4.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("__import__('os')", "name is missing"),
        ("open(x)", "not a function"),
        ("np.exp(a*x)", "without np."),
        ("a*x[0]", "out of place"),
        ("2a*x", "operator is missing"),
        ("a*exp(x", "is missing"),
        ("a*exp(x, 2)", "takes 1"),
        ("", "ends too soon"),
        ("2*x", "0 parameters"),
        ("a*exp(-t/tau)", "no x"),
        ("a*x+9**9**9", "infinite"),
        ("a*x+1e999", "limit"),
        ("(" * 101 + "a*x" + ")" * 101, "nested"),
        ("a*e^(-x/tau)", "as exp(...)"),
        ("a*x² + b", "as in x^2"),
        ("a*x" + "+1" * 6000, "limit of 10000"),
    ],
)
def test_bad_formulas(formula, message):
    result = run("fit", "decay.csv", "--model", formula)
    assert result.exit_code == 1 and message in result.stderr


def test_a_global_fit_of_counts_with_intervals():
    for name, height, length in [("one.csv", 90, 300), ("two.csv", 30, 200)]:
        counts = np.random.default_rng(length).poisson(height * np.exp(-X[:length] / 7))
        np.savetxt(name, np.column_stack([X[:length], counts]), delimiter=",", header="time,counts", comments="")
    words = ["fit", "one.csv", "two.csv", "--model", "a*exp(-x/tau)", "--start", "a=9,tau=1", "--noise", "poisson"]
    words += ["--shared", "tau", "--intervals"]
    text = CliRunner().invoke(app, [*words, "--csv", "out.csv"]).stdout
    assert "Set 1 is two.csv" in text and "95% interval" in text and "Poisson deviance" in text
    first, second = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    low, high = first["intervals"]["tau"]
    assert low < first["values"]["tau"] == second["values"]["tau"] < high and low < 7 < high
    with open("out.csv", encoding="utf-8-sig") as table:
        assert [float(row["tau high"]) for row in csv.DictReader(table)] == [high, high]
    assert CliRunner().invoke(app, [*words, "empty.txt"]).exit_code == 1
