"""Random files, whole and damaged."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

NOTES = [
    "Operator{0}A. N. Other",
    "Exposure{0}2.5",
    "Range{0}100{0}2000",
    "2024-05-01 10:00:00",
    "01.05.2024{0}10:00",
    "1024",
    "-1",
    "0.00238",
    "",
    "[Results]",
    "# 3{0}4",
    "Grating 1800 l/mm, slit 25 um; 3 scans",
    "Calibration\n1{0}0.5\n2{0}0.7\n3{0}0.2\nend",
    "1{0}0{0}0{0}0{0}0{0}0{0}0",
]
PIECES = [*'0123456789,,..;\t\t  \n\n\n"#-+eE%|()[]=?$', "nan", "inf", "1e999", "x", "err", "µ", "٣", "²", "\r", "##"]
JCAMP = "##FIRSTX=1\n##LASTX=8\n##NPOINTS=8\n##YFACTOR=2\n##XYDATA=(X++(Y..Y))\n1E%TKU\n6A1k3J2\n8@\n##END=\n"


def random_file(seed):
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    separator = choose([",", ", ", ";", "\t", " ", "   "])
    mark = "." if "," in separator else choose(".,")
    count, spectra = choose([30, 60, 200]), choose([1, 1, 2, 5])
    x = np.round(choose([-40.25, 3.5, 400.25, 12000.5]) + np.cumsum(rng.uniform(1, 2, count)), 2)[:: choose([1, -1])]
    y = np.round(rng.normal(0, choose([1, 50, 5000]), (spectra, count)), choose([0, 2, 4]))
    y[rng.random(y.shape) < choose([0, 0, 0.05])] = np.nan
    missing = choose(["", "NaN"]) if separator.strip(" ") else "NaN"
    body = [
        separator.join(f"{value:.10g}" for value in row).replace(".", mark).replace("nan", missing)
        for row in np.column_stack([x, y.T])
    ]
    for _ in range(choose([0, 0, 3])):
        body.insert(rng.integers(len(body)), choose(["", "# note"]))
    header, footer = ([choose(NOTES).format(separator) for _ in range(choose([0, 3, 30]))] for _ in range(2))
    names = choose([[], [separator.join(["x", *(f"s{index}" for index in range(spectra))])]])
    return choose(["\n", "\r\n"]).join([*header, *names, *body, *footer]), x, y


@pytest.mark.parametrize("seed", range(200))
def test_table_is_found_among_notes(read, seed):
    text, x, y = random_file(seed)
    spectra = read(text)
    assert_array_equal(spectra.x, x)
    assert_array_equal(np.atleast_2d(spectra.y), y)


def damaged_file(seed):
    rng = random.Random(seed)
    text = rng.choice([random_file(seed)[0][: rng.choice([60, 400, 4000])], JCAMP, ""])
    for _ in range(rng.choice([1, 5, 60])):
        at = rng.randint(0, len(text))
        text = text[:at] + "".join(rng.choices(PIECES, k=rng.randint(0, 3))) + text[at + rng.randint(0, 2) :]
    return text


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(200))
def test_damaged_file_is_read_or_refused(read, seed):
    try:
        spectra = read(damaged_file(seed))
    except ValueError as error:
        assert str(error).endswith(".")
    else:
        assert np.isfinite(spectra.x).all()
        assert np.atleast_2d(spectra.y).shape == (len(spectra.labels), len(spectra.x))
