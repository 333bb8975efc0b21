"""Splits a line into cells, and reads a cell as a number."""

import csv
import math
import re
from contextlib import suppress

SPACES = " "
# In order of precedence: a comma may be a decimal mark, and a space may stand inside a name.
SEPARATORS = ("\t", ";", "|", SPACES, ",")

_MISSING = re.compile(
    r"[-–—*?._#]*|[-+]?nan|n[/.]?[ad]\.?|null|none|missing|over(?:flow|load|range)?|ovrflw|#[\w/ ]+[!?]|#n/?[av]"
    r"|-?1[.,]#[a-z]+0*",
    re.IGNORECASE,
)
_PLAIN = re.compile(r"[-+]?(?:(?:\d++[.,]?\d*+|[.,]\d++)(?:[ed][-+]?\d++)?|inf(?:inity)?)", re.IGNORECASE)
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<group>[,.'’ \xa0\u202f\u2009])\d{3}(?:(?P=group)\d{3})*+"
    r"(?P<fraction>(?!(?P=group))[.,]\d*+)?"
)
_TWO_READINGS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WORD = re.compile(r'"([^"]*)"|([^ \t]+)')
_REMARK = re.compile(r"[ \t](?:#|//)(?: |[a-z]{3}).*")
_TO_ASCII = str.maketrans("−–－＋．，", "---+.,")


def split(line: str, separator: str) -> list[str]:
    """The cells of a line, without their quotes and padding."""
    if separator == SPACES:
        line = line.rstrip(",; \t")
        if '"' in line or not line.isascii():
            return [quoted or word for quoted, word in _WORD.findall(line)]
        return line.split()
    if '"' in line:
        with suppress(csv.Error):
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    return list(map(str.strip, line.split(separator)))


def split_row(line: str, separator: str) -> list[str]:
    """The cells of a line of data, which may end in a remark or have been typed with spaces among tabs."""
    if "#" in line or "//" in line:
        line = _REMARK.sub("", line)
    return split(line, SPACES if separator == "\t" and separator not in line else separator)


def number(cell: str, decimal_marks: str = ".,") -> float | None:
    """A cell's value: NaN where it is empty or marked as missing, and None where it is text.

    `decimal_marks` matters only to a cell with two readings, such as 1,234.
    """
    if _MISSING.fullmatch(cell):
        return math.nan
    cell = cell.removeprefix("'").removesuffix("%").rstrip()
    if not cell.isascii():
        cell = cell.translate(_TO_ASCII)
    if _PLAIN.fullmatch(cell) and not (has_two_readings(cell) and cell[-4] not in decimal_marks):
        with suppress(ValueError):  # Ignoring case lets in a few letters that only resemble those of "inf".
            return float(cell.lower().replace(",", ".").replace("d", "e"))
    if grouped := _GROUPED.fullmatch(cell):
        return float(cell.replace(grouped["group"], "").replace(",", "."))
    return None


def numbers(cells: list[str], decimal_marks: str = ".,") -> list[float | None]:
    """`number` of each cell, several times faster for an ordinary row."""
    joined = "\n".join(cells)
    # Python's float() would take the name 2024_01 for a number.
    if "_" not in joined and ("." in decimal_marks or "." not in joined):
        try:
            plain = joined.replace(",", ".") if "," in decimal_marks else joined
            return [float(cell) if cell else math.nan for cell in plain.split("\n")] if cells else []
        except ValueError:
            pass
    return [number(cell, decimal_marks) for cell in cells]


def has_two_readings(cell: str) -> bool:
    return _TWO_READINGS.fullmatch(cell) is not None


def proven_decimal_mark(cell: str) -> str:
    """The decimal mark that a cell leaves no doubt of, or an empty string."""
    if has_two_readings(cell):
        return ""
    if grouped := _GROUPED.fullmatch(cell):
        return (grouped["fraction"] or {",": ".", ".": ","}.get(grouped["group"], ""))[:1]
    if ("." in cell) == ("," in cell) or not _PLAIN.fullmatch(cell.removesuffix("%").translate(_TO_ASCII)):
        return ""
    return "." if "." in cell else ","
