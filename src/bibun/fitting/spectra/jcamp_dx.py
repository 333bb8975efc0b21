"""Reads JCAMP-DX.

`jcamp` decodes the compressed lines. Its whole-file reader is not used, because it answers a failed integrity
check by printing a note and returning the damaged spectrum.
"""

import math
import re
from dataclasses import replace

import numpy as np

from bibun.fitting.spectra.cells import number
from bibun.fitting.spectra.tables import Table

# Compression lets a few bytes stand for any number of points.
MAX_POINTS = 10_000_000
_RECORD = re.compile(r"\s*##([^=]*)=(.*)")
_DATA_RECORDS = ("XYDATA", "XYPOINTS", "PEAKTABLE")
_PLAIN_NUMBER = re.compile(r"\?|[-+]?(?:\d+\.?\d*|\.\d+)(?:[Ee][-+]\d+)?")
_TOKEN = re.compile(r"([@%A-Za-s+-]?[\d.]*)")
_COUNTS = "STUVWXYZs"
_DIFFERENCES = "%JKLMNOPQRjklmnopqr"

Records = dict[str, str]
Lines = list[tuple[int, str]]


def is_jcamp(lines: list[str]) -> bool:
    """Other formats borrow the ## header, so it takes a record that declares the form of the data."""
    declaration = re.compile(r"\s*##\s*(?:XY ?DATA|XY ?POINTS|PEAK ?TABLE|DATA ?TABLE)\s*=\s*\(", re.IGNORECASE)
    return any(map(declaration.match, lines))


def jcamp_tables(lines: list[str]) -> list[Table]:
    """One table for each block that holds a spectrum or, failing those, a list of peaks."""
    blocks: list[tuple[str, Records, Lines]] = []
    records: Records = {}
    data: Lines | None = None
    has_tuples = False
    for line_number, line in enumerate(lines, 1):
        line = line.partition("$$")[0].strip()
        if record := _RECORD.match(line):
            name = re.sub(r"[\s/_-]", "", record[1]).upper()
            if name == "TITLE":
                records = {}
            records[name] = record[2].strip()
            has_tuples |= name == "NTUPLES"
            data = None
            if name in _DATA_RECORDS:
                data = []
                blocks.append((name, records, data))
        elif line and data is not None:
            data.append((line_number, line))
    if data is not None:  # Nothing else shows that the last number is whole.
        raise ValueError("the JCAMP-DX data do not end in ##END=, so the file may be cut short; if not, add that line.")
    # A list of peaks must not pass for the spectrum that it was picked from.
    blocks = [block for block in blocks if block[0] != "PEAKTABLE"] or ([] if has_tuples else blocks)
    if not blocks:
        raise ValueError("the JCAMP-DX file holds NTUPLES, which are not read; export one spectrum as XYDATA or text.")
    promised = sum(abs(_setting(records, "NPOINTS", 0)) for _, records, _ in blocks)
    if promised > MAX_POINTS:
        raise ValueError(f"the file has {promised:.0f} points, more than the limit of {MAX_POINTS:,} for JCAMP-DX.")
    with np.errstate(all="ignore"):
        tables = [_table(*block) for block in blocks]
    if len(tables) == 1:
        return tables
    alike = len({table.names[1] for table in tables}) == 1
    titles = [records.get("TITLE", "") for _, records, _ in blocks]
    return [
        replace(table, names=[table.names[0], f"{title} ({table.names[1]})", *table.names[2:]], one_quantity=alike)
        for table, title in zip(tables, titles, strict=True)
    ]


def _table(kind: str, records: Records, data: Lines) -> Table:
    form = records[kind].replace(" ", "").upper()
    if form.rstrip(")") == "(X++(Y..Y":
        count = int(_setting(records, "NPOINTS"))
        ordinates, starts = _ordinates(data, count)
        y = np.array(ordinates)
        x = np.linspace(_setting(records, "FIRSTX"), _setting(records, "LASTX"), len(y))
        if len(y) == count:
            _check_abscissas(data, starts, x, _setting(records, "XFACTOR", 1))
    elif form in ("(XY..XY)", "(XY)"):
        values = [number(cell) for _, line in data for cell in re.findall(r"[^\s,;()]+", line)]
        if None in values or len(values) % 2:
            raise ValueError(f"##{kind} is not made of pairs of numbers; the file is damaged.")
        x, y = np.array(values, dtype=float).reshape(-1, 2).T
        x = x * _setting(records, "XFACTOR", 1)
        count = int(_setting(records, "NPOINTS", len(y)))
    else:
        raise ValueError(f"##{kind} has the form {form[:40]}; only (X++(Y..Y)) and (XY..XY) are read.")
    if len(y) != count:
        raise ValueError(f"##NPOINTS is {count} but the data hold {len(y)} points; the file is cut short or damaged.")
    names = [records.get(f"{axis}LABEL") or records.get(f"{axis}UNITS", "") for axis in "XY"]
    place = f"block {records.get('TITLE', '')[:40]!r}"
    return Table(np.column_stack([x, y * _setting(records, "YFACTOR", 1)]), names, place)


def _setting(records: Records, name: str, default: float | None = None) -> float:
    value = number(records[name]) if records.get(name) else default
    if value is None or not math.isfinite(value):
        raise ValueError(f"the JCAMP-DX header needs a number for ##{name}, but has {records.get(name, '')[:40]!r}.")
    return value


def _check_abscissas(data: Lines, starts: list[int], x: np.ndarray, factor: float) -> None:
    """The format's X-sequence check: each line begins with the x of its first y, in units of XFACTOR."""
    if len(x) < 2:
        return
    # Writers round x and its factor, and some give the x of the point before or after.
    slack = 1.5 * abs(x[1] - x[0]) + 1e-4 * max(abs(x[0]), abs(x[-1]))
    begins = math.nan
    for (line_number, line), start in zip(data, starts, strict=True):
        if start < len(x) and (written := _PLAIN_NUMBER.match(line)) and written[0] != "?":
            rounding = abs(factor) * 10.0 ** -len(re.split("[Ee]", written[0])[0].partition(".")[2])
            before, begins = begins, float(written[0]) * factor
            if not abs(begins - x[start]) <= slack + rounding or (begins - before) / (x[1] - x[0]) < -1.5:
                raise ValueError(
                    f"line {line_number} begins at x = {begins:g}, but ##FIRSTX and ##LASTX put it"
                    f" at {x[start]:g}; the file is damaged, or x is uneven and must be exported as (XY..XY)."
                )


def _ordinates(data: Lines, count: int) -> tuple[list[float], list[int]]:
    """The y values, and the position among them of each line's first."""
    # In compressed data E and e are digits, so the whole block decides whether they can be exponents.
    compressed = any(re.search(r"[@%A-DF-Za-df-s]|[Ee](?![-+]\d)", line) for _, line in data)
    y: list[float] = []
    starts: list[int] = []
    repeats_last = False
    for line_number, line in data:
        try:
            values, ends_in_difference = _decode(line, count - len(y)) if compressed else (_plain(line), False)
        except Exception:  # jcamp raises the base class.
            raise ValueError(f"line {line_number} ({line[:40]!r}) is not valid JCAMP-DX data.") from None
        starts.append(len(y) - repeats_last)
        # After a line that ends in a difference, the next repeats its last value as a check.
        if repeats_last and values:
            is_closing_line = len(y) == count and values == [0]  # Some writers put 0 for the last check.
            if not (math.isclose(values[0], y[-1], abs_tol=1e-6) or is_closing_line):
                raise ValueError(
                    f"line {line_number} should begin with the check value {y[-1]:g} but has {values[0]:g};"
                    " the file is damaged."
                )
            del values[0]
        y += values
        repeats_last = ends_in_difference and bool(y)
    return y, starts


def _plain(line: str) -> list[float]:
    if _PLAIN_NUMBER.sub("", line).strip(" \t,;"):
        raise ValueError(line)
    return [math.nan if cell == "?" else float(cell) for cell in _PLAIN_NUMBER.findall(line)[1:]]


def _decode(line: str, room: int) -> tuple[list[float], bool]:
    """A compressed line's y values, and whether the last is given as a difference."""
    import jcamp

    if _TOKEN.sub("", line).strip(" \t,"):
        raise ValueError(line)
    # jcamp misreads a repeat count above nine or after a whole value, and a difference before a whole value.
    # So counts are written out here, and each whole value goes to it alone with the differences that follow.
    groups: list[list[str]] = []
    for token in filter(None, _TOKEN.findall(line)):
        copies = 1
        if token[0] in _COUNTS:
            copies = int(f"{_COUNTS.index(token[0]) + 1}{token[1:]}") - 1
            token = groups[-1][-1]
        room -= copies
        if room < -2:  # Beyond the line's x and its check value.
            raise ValueError(line)
        if token[0] in _DIFFERENCES:
            groups[-1] += [token] * copies
        else:
            groups += [[token] for _ in range(copies)]
    return [value for group in groups[1:] for value in jcamp.parse("".join(group))], len(groups[-1]) > 1
