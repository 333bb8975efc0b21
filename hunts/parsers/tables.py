"""Text tables among notes: whole, with one slip of the hand, and wrecked."""

import random

import numpy as np
from numpy.testing import assert_array_equal

from bibun.fitting.spectra import read_spectra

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


def damaged_file(seed):
    rng = random.Random(seed)
    text = rng.choice([random_file(seed)[0][: rng.choice([60, 400, 4000])], JCAMP, ""])
    for _ in range(rng.choice([1, 5, 60])):
        at = rng.randint(0, len(text))
        text = text[:at] + "".join(rng.choices(PIECES, k=rng.randint(0, 3))) + text[at + rng.randint(0, 2) :]
    return text


def read(text, folder, encoding="utf-8"):
    """The spectra, or None if they are refused with a whole sentence."""
    (path := folder / "sample.txt").write_bytes(text.encode(encoding))
    try:
        return read_spectra(path)
    except ValueError as error:
        assert str(error).endswith("."), error
        return None


def table_among_notes(seed, folder):
    text, x, y = random_file(seed)
    spectra = read(text, folder, random.Random(seed).choice(["utf-8", "utf-8-sig", "utf-16"]))
    assert spectra is not None, "a whole table was refused"
    assert_array_equal(spectra.x, x)
    assert_array_equal(np.atleast_2d(spectra.y), y)
    return "read"


def table_with_one_slip(seed, folder):
    """One row is mistyped. It must be read as it was meant or be refused, and no other row may change."""
    choose, rng = random.Random(seed).choice, np.random.default_rng(seed)
    separator, count, width = choose([",", ";", "\t", " "]), choose([12, 40]), choose([2, 2, 3, 5])
    values = np.round(rng.normal(50, choose([5, 500]), (count, width)), 2)
    values[:, 0] = (choose([3.25, 400.25]) + choose([0.5, 2]) * np.arange(count))[:: choose([1, -1])]
    mark = "." if separator == "," else choose(".,")
    cells = [[f"{value:.2f}".replace(".", mark) for value in row] for row in values]
    row, column = choose([0, 1, count // 2, count - 2, count - 1]), rng.integers(width)
    lines = [separator.join(each) for each in cells]
    cell = cells[row][column]
    slips = [f"{cell}?", f"{cell}*", f"~{cell}", f"<{cell}", f"({cell})", f"{cell} nm", f"{cell}nm", f"{cell}{mark}"]
    slips += [cell.replace(mark, mark * 2), cell.replace(mark, f"O{mark}"), f'"{cell}"', f" {cell} ", f"'{cell}"]
    if choose([True, True, False]):
        cells[row][column] = choose(slips)
        lines[row] = separator.join(cells[row])
    else:
        lines[row] = choose([";", "\t", " ", "  ", "|", separator]).join(cells[row]) + choose(["", separator, " # ok"])
    names = choose([[], [separator.join(["x", *"abcd"[: width - 1]])]])
    if (spectra := read("\n".join(names + lines) + "\n", folder)) is None:
        return "refused"
    found = np.column_stack([spectra.x, np.atleast_2d(spectra.y).T])
    assert np.array_equal(found, values), f"{lines[row]!r} in row {row} of {count} by {separator!r} gave {spectra}"
    return "read"


def wrecked_text(seed, folder):
    if (spectra := read(damaged_file(seed), folder)) is None:
        return "refused"
    assert np.isfinite(spectra.x).all()
    assert np.atleast_2d(spectra.y).shape == (len(spectra.labels), len(spectra.x))
    return "read"
