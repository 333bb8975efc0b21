"""Files whose numbers are not one plain table: several tables, wrapped lists, maps in long form, workbooks."""

import os
from pathlib import Path

import numpy as np
import openpyxl
import pytest

from bibun import read_spectra

X = np.linspace(400, 499.5, 200)
Y = np.round(100 * np.exp(-(((X - 450) / 8) ** 2)) + np.random.default_rng(0).normal(20, 1, len(X)), 3)


def rows(*columns, separator="\t"):
    return "".join(separator.join(f"{cell:g}" for cell in row) + "\n" for row in zip(*columns, strict=True))


@pytest.fixture
def read(tmp_path):
    def read(content, name="file.txt", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_spectra(tmp_path / name, **options)

    return read


def test_a_short_table_with_its_own_names_is_offered(read):
    text = "Time\tVolts\n" + rows(X, Y) + "\nSWEEP\nFreq\tZ\n" + rows(np.geomspace(1e5, 1, 20), Y[:20])
    with pytest.raises(ValueError, match=r"2 tables.*Volts.*Freq.*table="):
        read(text)
    assert read(text, table=1).y.tolist() == read(text, x="freq").y.tolist() == Y[:20].tolist()
    assert len(read(text, y="Volts").x) == 200


def test_the_impedance_table_of_a_gamry_file():
    if not (folder := os.environ.get("BIBUN_TEST_DATA")):
        pytest.skip("BIBUN_TEST_DATA does not name the folder of public test data")
    path = Path(folder) / "spectra" / "eis_gamry.dta"
    with pytest.raises(ValueError, match="2 tables"):
        read_spectra(path)
    spectra = read_spectra(path, x="Freq", y="Zreal")
    assert (len(spectra.x), spectra.x[0], spectra.y[0]) == (72, 200015.6, 825.8584)


@pytest.mark.parametrize("separator", [" ", ", "])
def test_wrapped_values_are_read_with_their_header_or_refused(read, separator):
    data = "#SPECTRUM : DATA BEGINS HERE\n" + rows(*Y.reshape(-1, 5).T, separator=separator)
    header = "#NPOINTS : 200.\n#XUNITS : eV\n#DATATYPE : Y\n#XPERCHAN -eV : 0.5\n#OFFSET : 400\n"
    spectra = read(header + data + "#ENDOFDATA :\n")
    assert (spectra.x.tolist(), spectra.y.tolist(), spectra.x_label) == (X.tolist(), Y.tolist(), "eV")
    with pytest.raises(ValueError, match="promises 205 points"):
        read(header.replace("200.", "205") + data)
    with pytest.raises(ValueError, match="wrapped 5 to a line"):
        read("#START : 400\n#STEP : 0.5\n" + data)


@pytest.mark.parametrize("options", [{}, {"x": "Wave", "y": "Intensity"}])
@pytest.mark.parametrize("wave_is_slowest", [False, True])
def test_a_map_in_long_form(read, options, wave_is_slowest):
    grid = np.meshgrid([-1.5, 0, 1.5], [10, 20, 30], X[::-1], indexing="ij")
    cube = np.round(Y * np.arange(1, 10).reshape(3, 3, 1), 2)
    columns = [(np.moveaxis(each, -1, 0) if wave_is_slowest else each).ravel() for each in (*grid, cube)]
    spectra = read("#X\t#Y\t#Wave\t#Intensity\n" + rows(*columns), **options)
    assert spectra.x.tolist() == X[::-1].tolist() and spectra.y.tolist() == cube.reshape(9, -1).tolist()
    assert spectra.labels[1] == "X -1.5, Y 20" and spectra.positions[1].tolist() == [-1.5, 20]


def test_an_incomplete_map_is_refused(read):
    text = "X\tWave\tIntensity\n" + rows(np.repeat([1, 2], 200)[:-1], np.tile(X, 2)[:-1], np.tile(Y, 2)[:-1])
    with pytest.raises(ValueError, match="map in long form"):
        read(text)
    assert read(text, x="Wave", y="Intensity").y.shape == (399,)


def test_errors_that_rise_are_not_x(read):
    spectra = read("Error\tSignal\tTime\n" + rows(X / 1000, Y, X))
    assert (spectra.x_label, spectra.labels, spectra.sigma_labels) == ("Time", ["Signal"], ["Error"])


@pytest.mark.parametrize("key", ["ColumnLabels:", "Columns:", "column names ="])
def test_names_after_a_key(read, key):
    spectra = read(f"# {key} energy counts/s transmission\n#\n" + rows(X, Y, Y / 200, separator="  "))
    assert list(spectra.columns.values()) == ["energy", "counts/s", "transmission"]


def test_a_workbook(tmp_path, read):
    book = openpyxl.Workbook()
    book.active.append(["Measured by", "Lab 2"])
    sheet = book.create_sheet("Scan")
    for row in [
        ["A title"],
        [],
        [None, "Wavelength\n(nm)", "Abs"],
        *([None, *pair] for pair in zip(X, Y, strict=True)),
    ]:
        sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    spectra = read_spectra(path)
    assert (spectra.x.tolist(), spectra.y.tolist()) == (X.tolist(), Y.tolist())
    assert spectra.describe() == "x: Wavelength (nm); y: Abs (200 points, sheet 'Scan', lines 4-203)"
    with pytest.raises(ValueError, match="workbook cannot be read"):
        read(path.read_bytes()[:-30], "cut.xlsx")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.wdf", bytes(range(256)) * 20, "binary .Renishaw WiRE"),
        ("a.xrdml", '<?xml version="1.0"?>\n<counts>\n1 2\n3 4\n5 6\n</counts>', "XML .PANalytical"),
    ],
)
def test_a_refusal_names_the_format(read, name, content, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)
