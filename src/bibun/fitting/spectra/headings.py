"""Reads the names of columns from the lines above a table."""

import re

from bibun.fitting.spectra.cells import SEPARATORS, SPACES, number, split

_COMMENT_MARK = re.compile(r"^ *(?:#[A-Z] (?=\S)|#+|[!*]+|%+(?![TR]\b)|//|;(?= ))[ ]?")
_DECORATION = re.compile(r"[\s,;|\"#*=_+:-]*")
_UNIT = re.compile(
    r"|[(\[].*[)\]]|[kmnpuµμMG]?(?:m|s|eV|V|A|Hz|W|K|g|Pa|M|L|AU)|cm\W*1|cm⁻¹|1/\w+|\w+/\w+"
    r"|a\.? ?u\.?|arb\.?(?: ?u\w*\.?)?"
    r"|[Cc]ounts|cts|cps|CPS|deg\w*|°C?|%|min|sec|h|ppm|Å|-"
)
_DATE_OR_TIME = re.compile(r"[\d\s:./T-]+(?:[AP]M)?")
_OPENS_QUOTE = re.compile(r'(?:^|[,;|\t])"(?:[^"]|"")*+$')
_CLOSES_QUOTE = re.compile(r'(?:[^"]|"")*+"(?:[,;|\t]|$)')
_NAMES_KEY = re.compile(
    r"^\s*(?:col(?:umn)?[ _]?(?:label|name|title|heading)s|columns|fields|labels)\s*[:=]\s*", re.IGNORECASE
)
_HEADING_LINES = 8


def lines_above(lines: list[str], end: int, cell_count: int) -> list[str]:
    """The lines that may head a table that begins at `end`. A row with line breaks in quoted cells is one line."""
    above: list[str] = []
    while end and len(above) < _HEADING_LINES:
        start = end - 1
        if lines[start].count('"') % 2 and _CLOSES_QUOTE.match(lines[start]):
            earlier = reversed(range(max(start - 3 * cell_count, 0), start))
            opening = next((index for index in earlier if lines[index].count('"') % 2), None)
            if opening is not None and _OPENS_QUOTE.search(lines[opening]):
                start = opening
        above.append(" ".join(line.strip(" ") for line in lines[start:end] if line))
        end = start
    return above[::-1]


def column_names(above: list[str], separator: str, start: int, width: int, cell_count: int) -> list[str]:
    """One name for each of `width` columns, empty where `above`, the lines before the table, gives none.

    `start` is the position of the first column of numbers. `cell_count` includes text and empty cells after the last.
    """
    rows: list[list[str]] = []
    for line in reversed(above):
        if _DECORATION.fullmatch(line):
            continue
        cells = _fitting_cells(line, separator, start, width, cell_count, is_upper=bool(rows))
        if cells is None or len(rows) == 3:
            break
        rows.append(cells)
    if not rows:
        return [""] * width
    # The nearest row is the names, unless it is their units. A row above the names may give titles.
    names = rows.pop(0)
    if rows and _are_units(names) and all(rows[0][start:]):
        names = _with_units(rows.pop(0), names)
    elif len(rows) == 2 and not names[start] and _are_units(rows[0]):
        names = _with_titles(_with_units(rows[1], rows[0]), names)
    if rows and len(set(names[start:])) < width - start:
        names = _with_titles(names, rows[0])
    return names


def _fitting_cells(
    line: str, separator: str, start: int, width: int, cell_count: int, is_upper: bool
) -> list[str] | None:
    """The line as one cell a column, or None if it is not a heading of this table."""
    line = _COMMENT_MARK.sub("", line)
    if separator not in line and re.match(r"[\w ]+=", line):
        return None
    # The names may follow a key of their own, such as "ColumnLabels:".
    line = _NAMES_KEY.sub("", line)
    for cells in _splittings(line, separator):
        while len(cells) > width and not cells[-1]:
            cells.pop()
        if not is_upper and len(cells) > start + 1 and all(re.fullmatch(r"\[.*\]", cell) for cell in cells):
            cells += [""] * (width - len(cells))  # A row of units may end before the columns that have none.
        if len(cells) == width - 1 and start == 1:  # R writes no heading over the names of rows.
            cells.insert(0, "")
        named = [cell for cell in cells[start:width] if cell]
        if (
            not named
            or ":" in named[1:2]
            or named[0].endswith(("=", ":"))
            or not width <= len(cells) <= max(width, cell_count)
        ):
            continue
        is_title = len(named) == 1 and cells[start] != ""
        is_setting = len(named) == 2 == width - start and (
            number(named[1]) is not None or _DATE_OR_TIME.fullmatch(named[1])
        )
        if is_upper or not (is_title or is_setting):
            return [re.sub(r"^#(?=[^\W\d])", "", cell) for cell in cells[:width]]
    return None


def _splittings(line: str, separator: str) -> list[list[str]]:
    if separator != SPACES and separator in line:
        cells = split(line, separator)
        return [cells, [cell for cell in cells if cell]]
    words: list[list[str]] = []
    for word in split(line, SPACES):
        if words and word.startswith(("(", "[")) and not words[-1][0].startswith(("(", "[")):
            words[-1].append(word)
        else:
            words.append([word])
    others = [split(line.strip(), other) for other in SEPARATORS if other != SPACES and other in line]
    return [*others, re.split(r"\s{2,}|\t", line.strip()), [" ".join(parts) for parts in words]]


def _are_units(cells: list[str]) -> bool:
    return 2 * sum(bool(cell and _UNIT.fullmatch(cell)) for cell in cells) >= sum(map(bool, cells))


def _with_units(names: list[str], units: list[str]) -> list[str]:
    return [f"{name} ({unit.strip('()[]')})" if unit else name for name, unit in zip(names, units, strict=True)]


def _with_titles(names: list[str], titles: list[str]) -> list[str]:
    """Tell repeated names apart by the titles above them, each of which covers the columns up to the next."""
    title = ""
    titled = []
    for name, above in zip(names, titles, strict=True):
        title = above or title
        titled.append(f"{title}: {name}" if title and name and name != names[0] else name)
    return titled
