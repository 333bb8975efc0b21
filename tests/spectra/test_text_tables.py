"""Files are written from known arrays, in the ways that instruments and spreadsheets write them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

X = 900 + 2.5 * np.arange(120)
Y = np.round(3000 * np.exp(-(((X - 1040) / 20) ** 2)) + np.random.default_rng(0).normal(0, 9, X.size), 2)
Z = np.round(Y / 2 + 7, 2)


def rows(form="{},{}", *columns, end="\n"):
    return "".join(form.format(*row) + end for row in zip(*(columns or (X, Y)), strict=True))


def commas(text):
    return text.translate(str.maketrans(".,", ",."))


def inserted(text, extra, at=50):
    lines = text.splitlines(keepends=True)
    return "".join([*lines[:at], extra, *lines[at:]])


FORMS = {
    "comma": rows(),
    "comma and space": rows("{}, {}"),
    "comma and tab": rows("{},\t{}"),
    "padded comma": rows("{:10} , {:10}"),
    "semicolon": rows("{};{};"),
    "bars": rows("| {} | {} |"),
    "fixed width": rows("{:12.4f}{:16.6E}"),
    "fortran": rows("{:.6E} {:.6E}").replace("E", "D"),
    "quoted": rows('"{}","{}"'),
    "quoted decimal commas": rows('"{}";"{}"').replace(".", ",").replace(";", ","),
    "decimal commas and tabs": commas(rows("{}\t{}")),
    "decimal commas and spaces": commas(rows("{} {}")),
    "decimal commas and semicolons": commas(rows("{:.3f};{:.3f}")),
    "thousands": rows('"{:,}","{:,}"'),
    "thousands with points": commas(rows("{:,};{:,}")),
    "thousands with spaces": commas(rows("{:,}\t{:,}")).replace(".", " "),
    "typographic minus": rows().replace("-", "−"),
    "old mac": rows(end="\r"),
    "doubled line ends": rows(end="\r\r\n"),
    "double spaced": rows(end="\n\n"),
    "empty columns": ",,,\n" + rows(",{},{},") + ",,,\n",
    "empty rows": inserted(rows(), ",\n\n"),
    "comments": inserted(rows(), "# 1,2\n% lamp changed\n"),
    "remarks": rows("{} {}  # checked 2 times"),
    "note inside": inserted(rows(), "detector changed at 1025 nm\n"),
    "page break": "x,y\n" + inserted(rows(), "\fPage,2\n7\nx,y\n"),
    "row with no x": inserted(rows(), ",5.5\n") + ",6.5\n",
    "tabs and spaces": rows("{}\t{}", X[:90], Y[:90]) + rows("{} {}", X[90:], Y[90:]),
    "repeated tabs": rows("{}\t\t{}", X[:40], Y[:40]) + rows("{}\t{}", X[40:], Y[40:]),
    "count before": "120\n" + rows(),
    "padded count before": "120,\n" + rows(),
    "shape before": "120 2\n" + rows("{} {}"),
    "range before": "900.0 2.5 1197.5\n" + rows("{} {}"),
    "number after": rows() + "0\n",
    "totals": "x,y\n" + rows() + "Mean,12.5\nMax,3000\n",
    "small table before": "Calibration\n1,0.5\n2,0.25\n3,0.75\n\n" + rows(),
    "end mark": rows() + "\n-1,-1\n",
    "settings row before": "Range\n100,2000\n\n" + rows(),
    "a setting in every row": rows("{},{},{}", X, Y, ["10 mM"] * 60 + ["20 mM"] * 60),
    "range among comments": "# range\n900,1197.5\n# x,y\n" + rows(),
    "counts before": "1 0\n120 2\n\n" + rows("{} {}"),
    "miller indices": rows("{},{},({}10)", X, Y, np.arange(120) % 7),
    "arrows": rows("{},{},<--"),
    "elapsed time": "elapsed,wavelength,y\n" + rows("{} ms,{},{}", range(120), X, Y),
    "ditto marks": rows('{},{},"'),
    "remark of two lines": rows("{},{},{}", X, Y, ['"lamp\nchanged, 2 min"' if i == 9 else "" for i in range(120)]),
    "peak list after": rows() + "Peaks\nposition,height\n1200,3000\n1300,12\n",
    "other separator in header": "a;1;2;3\nb;4;5;6\n" + rows("{}\t{}"),
    "long line in header": "coefficients," + ",".join(["1.2345"] * 999) + "\nData\n" + rows(),
    "long header": "".join(f"setting {i},{i}\n" for i in range(3000)) + rows(),
    "many bare numbers": "1.5\n" * 500 + "DATA\n" + rows("{}\t{}"),
    "settings with two numbers": "".join(f"range,{i},{i + 9}\n" for i in range(20)) + rows(),
    "text columns": rows("run 1,{},{},ok"),
    "time stamps": rows("2024-05-01 10:00:00;{};{}"),
    "data frame index": ",x,y\n" + rows("{},{},{}", range(120), X, Y),
    "data frame numbered columns": "0,1\n" + rows(),
    "r": '"x" "y"\n' + rows('"p{}" {} {}', range(120), X, Y),
    "markers": ">>>>>Begin Spectral Data<<<<<\n" + rows("{}\t{}") + ">>>>>End Spectral Data<<<<<\n\x1a",
    "settings beside": rows("{},,{},{}", ["Length,120", "Step,2.5", ",", "Unit,V", "Gain,3", *[","] * 115], X, Y),
    "name in the first row": rows("{},{},{}", ["oak", *[""] * 119], X, Y),
    "full-width digits": rows().replace("900.0", "９００．０"),
    "zero bytes in header": "Operator: someone\0\0\0\n" + rows(),
    "two rows": " ".join(map(str, X)) + "\n" + " ".join(map(str, Y)),
    "two named rows": "shift," + ",".join(map(str, X)) + "\ncounts," + ",".join(map(str, Y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_points(read, form):
    spectra = read(FORMS[form])
    assert_array_equal(spectra.x, X)
    assert_array_equal(spectra.y, Y)
    assert spectra.sigma is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "shift_jis", "cp1251"])
def test_encodings(read, encoding):
    title = "試料の測定結果です" if encoding == "shift_jis" else "Результаты измерения образца"
    assert_array_equal(read((f"{title}\nx\ty\n" + rows("{}\t{}")).encode(encoding)).y, Y)


@pytest.mark.parametrize(
    ("heading", "form", "names"),
    [
        ("# shift counts", "{} {}", ["shift", "counts"]),
        ("Raman shift   Raw counts\n-----------   ----------", "{} {}", ["Raman shift", "Raw counts"]),
        ("Energy (eV) Signal [V]", "{} {}", ["Energy (eV)", "Signal [V]"]),
        ("#Wave\t\t#Intensity", "{}\t{}", ["Wave", "Intensity"]),
        ("Wavelength\tAbsorbance\nnm\ta.u.\n", "{}\t{}", ["Wavelength (nm)", "Absorbance (a.u.)"]),
        ('"shift, corrected","counts"', "{},{}", ["shift, corrected", "counts"]),
        ('"Wavelength\n(nm)","Raw\r\ncounts"', "{},{}", ["Wavelength (nm)", "Raw counts"]),
        ('Wafer 5"\nx;"Sample\n""A""\n2"', "{};{}", ["x", 'Sample "A" 2']),
        ('Wafer 5"\ndepth,width in"', "{},{}", ["depth", 'width in"']),
        ("a.u.,a.u.", "{},{}", ["a.u.", "a.u."]),
        ("cm-1,%T", "{},{}", ["cm-1", "%T"]),
        ("Made by, Someone\nx,y", "{},{}", ["x", "y"]),
        ("Time (s),Raw signal,Free notes", "{},{},fine", ["Time (s)", "Raw signal"]),
        ("points,120", "{},{}", ["column 0", "column 1"]),
        ("#Title=\tsample", "{}\t{}", ["column 0", "column 1"]),
        ("##MEASURED CHEMISTRY=TiO2", "{}, {}", ["column 0", "column 1"]),
        ("XUNITS,NM\nYUNITS,ABS\nXYDATA", "{},{}", ["NM", "ABS"]),
    ],
)
def test_names(read, heading, form, names):
    spectra = read(f"{heading}\n{rows(form)}")
    assert [spectra.x_label, *spectra.labels] == names


@pytest.mark.parametrize("marker", ["", "NaN", "N/A", "#DIV/0!", "#N/A", "--", "OVER", "1.#QNAN", "******"])
@pytest.mark.parametrize("at", [0, 1, 50, 119])
def test_missing_cell_is_nan(read, marker, at):
    y = [marker if index == at else value for index, value in enumerate(Y)]
    spectra = read("x,y\n" + rows("{},{}", X, y))
    assert_array_equal(spectra.x, X)
    assert_array_equal(spectra.y, np.where(np.arange(120) == at, np.nan, Y))
    assert spectra.labels == ["y"]


def test_gap_in_fixed_width_columns_stays_in_its_column(read):
    spectra = read(rows("{:>10}{:>10}{:>10}", X, ["" if i == 7 else y for i, y in enumerate(Y)], Z))
    assert np.isnan(spectra.y[0, 7])
    assert_array_equal(spectra.y[1], Z)


@pytest.mark.parametrize("x", [X[::-1], np.random.default_rng(1).permutation(X), X // 20, np.r_[X[:60], X[:60][::-1]]])
@pytest.mark.parametrize("extra", ["", "\n", "# note\n", "a note\n"])
def test_points_stay_in_file_order(read, x, extra):
    spectra = read("x,y\n" + inserted(rows("{},{}", x, Y), extra))
    assert_array_equal(spectra.x, x)
    assert_array_equal(spectra.y, Y)


def test_region_left_out_after_a_blank_line(read):
    x = np.r_[X[:60], X[60:] + 5000]
    assert_array_equal(read(inserted(rows("{},{}", x, Y), "\n", 60)).x, x)


def test_short_typed_table(read):
    spectra = read("My decay\n\ntime  signal\n0  10\n1  6.1\n\n2  3.7\n50 0.1\n\nmeasured on 3 May\n")
    assert_array_equal(spectra.x, [0, 1, 2, 50])
    assert_array_equal(spectra.y, [10, 6.1, 3.7, 0.1])


@pytest.mark.parametrize(
    ("corner", "starts", "labels"),
    [
        ("", ["1.5", "2.5"], ["1.5", "2.5"]),
        ("0", ["10", "20"], ["10", "20"]),
        ("name", ["oak", "elm"], ["oak", "elm"]),
        (",", ["0,0", "0,5"], ["0, 0", "0, 5"]),
        ("X,Y", ["0,0", "0,5"], ["0, 0", "0, 5"]),
        ("id,class", ["1,oak", "2,elm"], ["1", "2"]),
    ],
)
def test_spectra_in_rows(read, corner, starts, labels):
    lines = [",".join([start, *map(str, row)]) for start, row in zip([corner, *starts], [X, Y, Z], strict=True)]
    spectra = read("\n".join(lines))
    assert_array_equal(spectra.x, X)
    assert_array_equal(spectra.y, [Y, Z])
    assert spectra.labels == labels
    assert spectra.same_quantity


@pytest.mark.parametrize("corner", ["", "nm"])
def test_numbers_as_column_names(read, corner):
    spectra = read(f"{corner},20,30\n" + rows("{},{},{}", X, Y, Z))
    assert spectra.labels == ["20", "30"]
    assert_array_equal(spectra.y, [Y, Z])


def test_matrix_with_two_long_axes_needs_a_direction(read):
    matrix = np.add.outer(Y, Z[:110])
    text = "," + ",".join(map(str, X[:110] / 2)) + "\n" + rows("{}" + ",{}" * 110, X, *matrix.T)
    with pytest.raises(ValueError, match='spectra_in="rows" or spectra_in="columns"'):
        read(text)
    assert_allclose(read(text, spectra_in="rows").y, matrix)
    assert_allclose(read(text, spectra_in="columns").y, matrix.T)


@pytest.mark.parametrize("between", ["\n", "\nScan 2\nx,y\n"])
def test_repeated_scans_become_spectra(read, between):
    spectra = read("x,y\n" + rows() + between + rows("{},{}", X, Z))
    assert_array_equal(spectra.x, X)
    assert_array_equal(spectra.y, [Y, Z])


def test_two_regions_need_a_choice(read):
    text = "C 1s\n" + rows() + "O 1s\n" + rows("{},{}", X[:80] + 900, Z[:80])
    with pytest.raises(ValueError, match=r"2 tables: 0 \(lines 2-121; 120 points.*\), 1 \(lines 123-202"):
        read(text)
    assert_array_equal(read(text, table=1).y, Z[:80])


def test_doubtful_comma_needs_a_choice(read):
    text = "1,200\t3,400\n1,300\t987\n1,400\t2,500\n"
    with pytest.raises(ValueError, match=r"line 1 has '1,200', which could be 1.2 or 1200"):
        read(text)
    assert_array_equal(read(text, decimal=".").y, [3400, 987, 2500])
    assert_array_equal(read(text, decimal=",").y, [3.4, 987, 2.5])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "empty"),
        (" \n\n", "empty"),
        (bytes(range(256)) * 20, "binary"),
        (b"PK\x03\x04" + np.random.default_rng(0).bytes(3000), "binary"),
        ("Chapter 1 has just 3 short pages.\nChapter 2 has only 4 long pages.\n", "no table"),
        ("Page 1 of 2\nPage 2 of 2\n", "no table"),
        ("x,y\n", "no table"),
        ("x,y\n1,2\n", "no table"),
        (rows("{}", Y), "one column"),
        (inserted(rows(), "1024,1O.5\n"), "line 51 has '1O.5'"),
        (inserted(rows(), "1O24,10.5\n"), "line 51 has '1O24'"),
        ("x,y\n9OO,10.5\n" + rows(), "line 2 has '9OO'"),
        ("x,y\nabout 897.5,10.5\n" + rows(), "line 2 has 'about 897.5'"),
        (rows("{},{:,}"), r"line \d+ has 3 cells where others have 2"),
        (inserted(rows("{} {}"), "1024 1 234.5\n"), "line 51 has 3 cells"),
        (rows() + "next region\n" + rows("{},{}", X[:30] + 900, Y[:30]), "2 tables"),
        (rows() + "12OO,10.5\n", "line 121 has '12OO'"),
        (inserted(rows("{} {} {}", X, Y, Z), "1024 5\n"), "line 51 has 2 cells"),
        ("x,y\n" + rows().replace(".", ","), "both as separators and as decimal marks"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_bad_file_gets_a_clear_error(read, content, message):
    with pytest.raises(ValueError, match=rf"sample\.txt: .*{message}"):
        read(content)


def test_file_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr("bibun.fitting.spectra.files.MAX_BYTES", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        read(rows())
