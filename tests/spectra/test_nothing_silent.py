"""Files that could be misread without a word: each gives its right values, or an error that names the cause."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

X = 400 + 2.5 * np.arange(40)
A, B = np.random.default_rng(0).normal(5, 1, (2, 40)).round(3)


def table(names, row):
    return f"{names}\n" + "".join(f"{row(i, X[i], A[i], B[i])}\n" for i in range(40))


@pytest.mark.parametrize(
    "text",
    [
        table("Intensity,Raman shift", lambda i, x, a, b: f"{a},{x}"),
        table("No.,wl,a", lambda i, x, a, b: f"{i + 1},{x},{a}"),
        table("Unnamed: 0,wl,a", lambda i, x, a, b: f"{i},{x},{a}"),
        table(",wl,a", lambda i, x, a, b: f"{100 + 2 * i},{x},{a}"),
        table("clock,position,a", lambda i, x, a, b: f"10:{i:02}:00,{x},{a}"),
    ],
    ids=range(5),
)
def test_x_need_not_come_first(read, text):
    spectra = read(text)
    assert_array_equal([spectra.x, spectra.y], [X, A])


def test_numbered_names_are_not_all_axes(read):
    spectra = read(table("x,x1,x2", lambda i, x, a, b: f"{x},{i * i},{-i}"))
    assert spectra.labels == ["x1", "x2"]


def test_a_column_of_readings_is_no_obstacle_to_choosing_another(read):
    assert_array_equal(read(table("wl,a,b", lambda i, x, a, b: f"{x},{a} mV,{b}"), y="b").y, B)


def test_many_wrapped_names(read):
    names = ",".join(f'"Sample\n{number}"' for number in range(12))
    spectra = read(table(f"x,{names}", lambda i, x, a, b: f"{x}" + f",{a}" * 12))
    assert spectra.labels == [f"Sample {number}" for number in range(12)]
    assert_array_equal(spectra.x, X)


JCAMP = "##FIRSTX=10\n##LASTX=21\n##NPOINTS=12\n##XYDATA=(X++(Y..Y))\n10 1 2 3 4\n14 5 6 7 8\n18 9 10 11 12\n##END=\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("time,a,b", lambda i, x, a, b: f"10:{i:02}:00,{a},{b}"), "begins with '10:00:00'"),
        (table("wl,a,b", lambda i, x, a, b: f"{x} nm,{a},{b}"), "begins with '400.0 nm'"),
        (table("wl,a,b", lambda i, x, a, b: f"{x},{'<LOD' if i % 4 else a},{b}"), "line 3 has '<LOD'"),
        (table("wl,a,b", lambda i, x, a, b: f"{x},{a},{b if i % 4 == 3 else f'({b})'}"), r"line 2 has '\("),
        (table("", lambda i, x, a, b: f"{x:8.2f}{a * (-1000 if i > 30 else 1):9.3f}"), "line 33 has '477.50-"),
        (table("x a b", lambda i, x, a, b: f"{x} {a}{',' * (i == 9)} {b}"), "line 11 has"),
        (table("x1,y1,x2,y2", lambda i, x, a, b: f"{x},{a},{x + 1},{b}"), "different x columns"),
        (table("x,a", lambda i, x, a, b: f"{x},{a}") + "\n401,3\n403,4\n405,2\n", "2 tables"),
        (table("x,a", lambda i, x, a, b: f"{x + 500 * (i > 29)},{a}").replace("\n975", "\nnext\n975"), "2 tables"),
        (table("x,a", lambda i, x, a, b: f"{x},{a}") + "\n450,3\n", r"1 \(line 43; 1 point\)"),
        (table("x,a", lambda i, x, a, b: f"{x},{a}") + "next\n900,3\n902.5,4\n", "2 tables"),
        (table("x,a\n10,3\n30,4\n", lambda i, x, a, b: f"{x},{a}"), "2 tables"),
        (table("wl,a,b", lambda i, x, a, b: f"{x},{a},{b} mV"), "mV', and column 2 has no plain number"),
        (table("wl,a,b", lambda i, x, a, b: f"{x},{a}V,{b}"), "V', and column 1 has no plain number"),
        (table("wl,a,b", lambda i, x, a, b: f"{x},{a} ± 0.1,{b}"), "column 1 has no plain number"),
        (table("wl,a,b", lambda i, x, a, b: f"{x},<LOD,{b}"), "line 2 has '<LOD'"),
        (table("t,a,b", lambda i, x, a, b: f"{x} s,{1 / x},{b}"), "line 2 has '400.0 s'"),
        (f'{{"x": {X.tolist()},\n"y": {A.tolist()}}}', "JSON"),
        (JCAMP.replace("LASTX=21", "LASTX=42"), "line 6 begins at x = 14"),
        (JCAMP.removesuffix("2\n##END=\n"), "cut short"),
        ("##NTUPLES=NMR\n##DATA TABLE=(X++(R..R))\n1 2 3\n##PEAK TABLE=(XY..XY)\n1,2\n3,4\n##END=\n", "NTUPLES"),
    ],
    ids=range(21),
)
def test_doubt_is_an_error(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_a_list_of_regions_does_not_stand_in_for_a_column_of_counts(read):
    counts, regions = (f"{at * 7 % 11}\n" for at in range(1024)), (f"{at} {at + 9}\n" for at in range(100, 900, 50))
    with pytest.raises(ValueError, match="only one column"):
        read("".join(["$DATA:\n0 1023\n", *counts, "$ROI:\n16\n", *regions]))
