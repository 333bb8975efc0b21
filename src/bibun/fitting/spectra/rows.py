"""Reads a block's rows as numbers, and refuses those whose meaning is in doubt."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from bibun.fitting.spectra.blocks import COMMENT, Block
from bibun.fitting.spectra.cells import SPACES, has_two_readings, number, numbers, proven_decimal_mark, split_row
from bibun.fitting.spectra.tables import Table, check_size, is_ordered

_DATE = re.compile(r"\d([./:-])\d\d?\1\d")
_MISTYPED = re.compile(r"[-+]?\d[\dOolI.,]*")
# A reading that is no plain number.
_READING = re.compile(
    r"""[<>≤≥]=?\ ?[-+]?[\w.][^<>]*+  # <0.1, <LOD
    | [~≈$€£¥]\ ?[-+]?[\d.,]++  # ~0.5, $0.50
    | \(?[-+]?\d[\d.,]*+(?:[eE][-+]?\d++)?+(?:[)*-]|\ \D{1,8}|\(\d++\)|\ ?(?:±|\+/?-).++)  # (0.5), 5 mV, 5(1), 5±1
    | [-+]?\d++[.,]\d++(?:[eE][-+]?\d++)?+\D{1,8}  # 0.5mV, but not a name such as 5b
    """,
    re.VERBOSE,
)
_MILLER_INDICES = re.compile(r"\(\d{3,4}\)")
_NUMBERS_ONLY = re.compile(r"([-+]?\d++(?:[.,]\d++)?+)[\d\s.,;|eE+-]*")

Texts = dict[tuple[int, int], str]


def block_table(block: Block, lines: list[str], separator: str, decimal: str | None) -> Table:
    block = _without_count_line(block, lines, separator)
    _check_skipped_lines(block, lines, separator)
    marks = decimal or _decimal_marks(block, lines, separator)
    values, texts = _values(block, lines, separator, marks)
    width = values.shape[1]
    unread = _unread_columns(block, values, texts)
    texts = {place: text for place, text in texts.items() if place[1] < width}
    names = block.names(lines, separator, width)
    if not any(names):
        names = block.names(lines, separator) + [""] * (width - block.layout.width)
    if separator == "," and decimal != "." and not names[-1]:
        _check_commas_in_numbers(block, lines, values)
    if separator == "\t" and not texts:
        values, names = _close_padding(values, names)

    # A column that is mostly text holds names or remarks, even if some of them look like numbers.
    number_counts = np.count_nonzero(~np.isnan(values), axis=0)
    text_counts = Counter(column for _, column in texts)
    readings = Counter(column for (_, column), text in texts.items() if _READING.fullmatch(text))
    wordy = {
        column
        for column, count in text_counts.items()
        if count > number_counts[column] + readings[column] or not number_counts[column]
    }
    if min(wordy, default=width) < block.layout.start:
        wordy.update(range(block.layout.start))
    values[:, sorted(wordy)] = np.nan
    faults = {
        (row, column): _among_numbers(block.rows[row], text)
        for (row, column), text in texts.items()
        if column not in wordy
    }
    row_names, unread_x = [], ""
    if block.layout.labelled:
        label_column = min(text_counts, default=0)
        row_names = [texts.get((row, label_column), "") for row in range(len(values))]
        if all(name[:1].isdigit() for name in row_names):
            unread_x = f"line {block.rows[0] + 1} begins with {row_names[0][:40]!r}, which is no plain number"
    heading = np.array(numbers(names, marks), dtype=float)
    is_numeric = 2 * np.count_nonzero(np.isfinite(heading)) > len(names) and is_ordered(heading)
    return Table(values, names, block.place, row_names, heading if is_numeric else None, faults, unread_x, unread)


def _unread_columns(block: Block, values: np.ndarray, texts: Texts) -> dict[int, str]:
    """The columns that hold measurements but no plain number. One that seldom changes is a setting, such as 10 mM."""
    readings: dict[int, list[tuple[int, str]]] = {}
    for (row, column), text in texts.items():
        if _READING.fullmatch(text) and not _MILLER_INDICES.fullmatch(text):
            readings.setdefault(column, []).append((row, text))
    unread = {}
    for column, cells in readings.items():
        measured = sum(text != before or text[0] in "<>≤≥" for (_, before), (_, text) in pairwise(cells))
        if 4 * measured > len(values) and np.isnan(values[:, column : column + 1]).all():
            row, text = cells[0]
            unread[column] = f"line {block.rows[row] + 1} has {text[:40]!r}, and column {column} has no plain number"
    return unread


def _values(block: Block, lines: list[str], separator: str, marks: str) -> tuple[np.ndarray, Texts]:
    """The block's numbers, and the text of the cells that are not numbers. Past the last column, of readings only."""
    width = block.layout.width
    check_size(len(block.rows) * width)
    values = np.full((len(block.rows), width), np.nan)
    texts: Texts = {}
    for row, cells in enumerate(_aligned_rows(block, lines, separator)):
        parsed = numbers(cells, marks)
        while len(parsed) > width and (parsed[-1] is None or parsed[-1] != parsed[-1]):
            if parsed.pop() is None and _READING.fullmatch(cells[len(parsed)]):
                texts[row, len(parsed)] = cells[len(parsed)]
        if None in parsed:
            texts.update({(row, column): cells[column] for column, value in enumerate(parsed) if value is None})
        if len(parsed) > width:
            if len(parsed) > 4 * block.cell_count + 100 or (separator == SPACES and None not in parsed):
                raise ValueError(_uneven(block.rows[row], len(parsed), width) + "; correct it or remove the line.")
            width = len(parsed)
            check_size(len(values) * width)
            if width > values.shape[1]:  # With room to spare, so that rows of growing length take linear time.
                values = np.pad(values, ((0, 0), (0, width)), constant_values=np.nan)
        values[row, : len(parsed)] = parsed
    return values[:, :width], texts


def _among_numbers(index: int, text: str) -> str:
    return f"line {index + 1} has {text[:40]!r} among numbers; correct it or empty the cell."


def _uneven(index: int, count: int, usual: int) -> str:
    return f"line {index + 1} has {count} cells where others have {usual}"


def _close_padding(values: np.ndarray, names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Where tabs were repeated to line up the columns, every row has the same count of numbers; close the gaps."""
    filled = ~np.isnan(values)
    counts = filled.sum(axis=1)
    named = [name for name in names if name]
    if counts.min() != counts.max() or len(named) not in (0, counts[0]):
        return values, names
    if (filled == filled[0]).all() and named == [name for name, used in zip(names, filled[0], strict=True) if used]:
        return values, names
    return values[filled].reshape(len(values), -1), named or [""] * counts[0]


def _without_count_line(block: Block, lines: list[str], separator: str) -> Block:
    """Drop a first row of whole numbers that gives the count of the rows after it, and is no point among them."""
    cells = [cell for cell in split_row(lines[block.rows[0]], separator) if cell]
    if len(block.x) < 6 or str(len(block.rows) - 1) not in cells or not all(map(str.isdigit, cells)):
        return block
    first, second, third = block.x[:3]
    if not is_ordered(np.array(block.x[1:])) or (second != third and 0 <= (second - first) / (third - second) < 5):
        return block
    return replace(block, rows=block.rows[1:], x=block.x[1:])


def _check_skipped_lines(block: Block, lines: list[str], separator: str) -> None:
    """Notes in and around a table are passed over, but a row with a mistyped x must not vanish as one."""
    first, last = block.rows[0], block.rows[-1]
    for index in sorted(set(range(max(first - 1, 0), min(last + 2, len(lines)))).difference(block.rows)):
        x, *others = split_row(lines[index], separator)[block.layout.start : block.layout.width] or [""]
        if COMMENT.match(lines[index]) or _DATE.search(x):
            continue
        edge = block.x[1::-1] if index < first else block.x[-2:]
        if number(x) is not None:
            slips = [cell for cell in others if number(cell) is None or cell.endswith(",")]
            if slips and all(map(_MISTYPED.fullmatch, slips)) and (first < index < last or _carries_on(x, edge)):
                raise ValueError(_among_numbers(index, slips[0]))
            continue
        has_values = bool(others) and None not in numbers(others) and all(others)
        if first < index < last:
            is_row: object = re.fullmatch(r"[-+.]?\d(?:\S*|.*\d)", x) or (has_values and re.search(r"\d[.,]\d", x))
        else:
            is_row = (has_values and (_MISTYPED.fullmatch(x) or _holds_number_near(x, edge))) or _carries_on(x, edge)
        if is_row:
            raise ValueError(f"line {index + 1} has {x[:40]!r} where x should be; correct it or remove the line.")


def _holds_number_near(text: str, points: list[float]) -> bool:
    found = re.search(r"-?\d[\d.,]{2,}", text)
    value = number(found[0]) if found else None
    return value is not None and abs(value - points[-1]) <= 2.5 * abs(points[-1] - points[0])


def _carries_on(text: str, points: list[float]) -> bool:
    """Whether `text` is the point after `points`, with its cells run together or parted by another separator."""
    found, step = _NUMBERS_ONLY.fullmatch(text), points[-1] - points[0]
    starts = [number(found[1]), number(found[1].partition(",")[0])] if found and step else []
    return any(start is not None and 0.4 < (start - points[-1]) / step < 2.5 for start in starts)


def _aligned_rows(block: Block, lines: list[str], separator: str) -> Iterator[list[str]]:
    """Each row's cells. Spaces do not mark an empty cell, so a short row is placed by where its cells stand."""
    width = block.layout.width
    edges: list[dict[int, int]] = []
    for index in block.rows:
        cells = split_row(lines[index], separator)
        if separator != SPACES or len(cells) >= width:
            yield cells
            continue
        if not edges:
            full = next((lines[row] for row in block.rows if len(split_row(lines[row], SPACES)) >= width), "")
            spans = _spans(full)
            edges = [{span[side]: column for column, span in enumerate(spans)} for side in (1, 0)]
            if "  " not in full.expandtabs():
                edges = [{}, {}]
        spans = _spans(lines[index])[: len(cells)]
        placed = [edges[0].get(end, edges[1].get(start)) for start, end in spans]
        if None not in placed and len(set(placed)) == len(cells):
            by_column = dict(zip(placed, cells, strict=True))
            yield [by_column.get(column, "") for column in range(width)]
        elif len(cells) == 1:
            yield cells
        else:
            raise ValueError(
                f"{_uneven(index, len(cells), width)}, and spaces do not show which is missing; write NaN in its place."
            )


def _spans(line: str) -> list[tuple[int, int]]:
    return [word.span() for word in re.finditer(r"\S+", line.expandtabs())]


def _decimal_marks(block: Block, lines: list[str], separator: str) -> str:
    """The marks that are decimal in a cell with two readings, judged by the table's other cells."""
    proven: set[str] = set()
    doubtful: dict[str, tuple[int, str]] = {}
    whole_hundreds: set[int] = set()
    dotted: set[int] = set()
    for index in block.rows:
        line = lines[index]
        has_comma = "," in line and (separator != "," or '"' in line)
        if ("." in proven or "." not in line) and ("," in proven or not has_comma) and proven:
            continue
        for column, cell in enumerate(split_row(line, separator)):
            if has_two_readings(cell):
                doubtful.setdefault(cell[-4], (index, cell))
                dotted.add(column)
            elif len(cell) == 3 and cell.isdigit():
                whole_hundreds.add(column)
            elif not cell.isdigit() and (mark := proven_decimal_mark(cell)):
                proven.add(mark)
    if proven:
        return "".join(sorted(proven))
    # 987 and 1.234 in one column suggest thousands; otherwise a point is decimal, as is a comma beside semicolons.
    mixed = bool(whole_hundreds & dotted)
    if not doubtful or (len(doubtful) == 1 and not mixed and ("." in doubtful or separator == ";")):
        return ".,"
    index, cell = doubtful.get(",") or doubtful["."]
    raise ValueError(
        f"line {index + 1} has {cell!r}, which could be {number(cell):g} or {number(cell, ''):g}, and no other"
        ' cell shows which; give decimal="." or decimal=",".'
    )


def _check_commas_in_numbers(block: Block, lines: list[str], values: np.ndarray) -> None:
    """Refuse rows such as 400,5,0,25 or 400.5,1,234.5, where commas also seem to stand inside the numbers."""
    width = values.shape[1]
    if width < block.layout.start + 3:
        return
    remedy = 'save the file with semicolons or tabs, or give decimal="." if each comma does end a cell.'
    counts = {len(split_row(lines[index], ",")): index for index in reversed(block.rows)}
    fewest = min((count for count in counts if count > 1), default=width)
    if fewest < width:
        index = min(index for count, index in counts.items() if count >= width)
        raise ValueError(
            f"{_uneven(index, width, fewest)}, so commas may serve both as separators and as decimal marks or"
            f" thousands marks; {remedy}"
        )
    if any("." in lines[index] or '"' in lines[index] for index in block.rows):
        return
    fewer_names = any(all(block.names(lines, ",", count)) for count in {width // 2, (width + 1) // 2} - {1})
    x_repeats = width in (4, 6, 8) and len(values) > width and 2 * len(np.unique(values[:, 0])) <= len(values) + 1
    if fewer_names or x_repeats:
        raise ValueError(
            f"line {block.rows[0] + 1} ({lines[block.rows[0]][:40]!r}) seems to use commas both as separators and as"
            f" decimal marks; {remedy}"
        )
