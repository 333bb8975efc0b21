"""Turns the blocks of numbers in a text file into tables."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bibun.fitting.spectra.blocks import COMMENT, Block, find_blocks
from bibun.fitting.spectra.cells import SPACES, has_two_readings, number, numbers, proven_decimal_mark, split_row
from bibun.fitting.spectra.headings import column_names
from bibun.fitting.spectra.tables import Table, check_size, is_ordered, orient

# A table this long is a measurement in its own right, however long the file's main table is.
_NEVER_INCIDENTAL = 100
_HEADING_LINES = 8
_DATE = re.compile(r"\d([./:-])\d\d?\1\d")
_MISTYPED = re.compile(r"[-+]?\d[\dOolI.,]*")
_AXIS_UNITS = re.compile(r"\W*([XY]) ?UNITS?\s*[=,;:\t]\s*([^,;\t]+)", re.IGNORECASE)


def text_tables(lines: list[str], decimal: str | None, spectra_in: str | None) -> list[Table]:
    """The file's main table, and any others that are too large to be part of its header or footer."""
    separator, blocks = find_blocks(lines)
    main = _main_block(blocks, lines, separator)
    main_names = _names(main, lines, separator)
    tables = []
    for block in blocks:
        if block is not main:
            rows = len(block.rows)
            if rows < 2 or not block.digits:
                continue
            is_large = rows >= _NEVER_INCIDENTAL or 2 * block.digits >= main.digits
            if not (is_large or (any(main_names) and _names(block, lines, separator) == main_names)):
                continue
        tables.append(orient(_table(block, lines, separator, decimal), spectra_in))
    if not any(tables[0].names) and len(tables) == 1 and len(tables[0].names) == 2:
        units = {found[1].upper(): found[2].strip() for found in map(_AXIS_UNITS.match, lines[: main.rows[0]]) if found}
        tables = [replace(tables[0], names=[units.get("X", ""), units.get("Y", "")])]
    return tables


def _main_block(blocks: list[Block], lines: list[str], separator: str) -> Block:
    def has_points(block: Block) -> bool:
        return len(block.rows) > 1 or (block.layout.width > 8 and any(_names(block, lines, separator)))

    main = max((block for block in blocks if block.digits and has_points(block)), key=lambda b: b.digits, default=None)
    rows = len(main.rows) if main else 0
    lone = max((block for block in blocks if not block.digits), key=lambda block: len(block.rows), default=None)
    if lone and (main is None or main.digits < 60) and len(lone.rows) > 5 * rows + 4:
        raise ValueError(
            f"{_place(lone)} hold only one column of numbers, as in {lines[lone.rows[0]][:60]!r};"
            " a spectrum needs x and y, each a plain number."
        )
    if main is None:
        raise ValueError("found no table of numbers; a spectrum needs at least two rows, each with an x and a y.")
    return main


def _place(block: Block) -> str:
    return f"lines {block.rows[0] + 1}-{block.rows[-1] + 1}"


def _names(block: Block, lines: list[str], separator: str, width: int | None = None) -> list[str]:
    above = lines[max(block.rows[0] - _HEADING_LINES, 0) : block.rows[0]]
    return column_names(above, separator, width or block.layout.width, block.layout.start)


def _table(block: Block, lines: list[str], separator: str, decimal: str | None) -> Table:
    block = _without_count_line(block, lines, separator)
    _check_skipped_lines(block, lines, separator)
    marks = decimal or _decimal_marks(block, lines, separator)
    width = block.layout.width
    check_size(len(block.rows) * width)
    values = np.full((len(block.rows), width), np.nan)
    texts: dict[tuple[int, int], str] = {}
    for row, cells in enumerate(_aligned_rows(block, lines, separator)):
        parsed = numbers(cells, marks)
        if None in parsed:
            texts.update({(row, column): cells[column] for column, value in enumerate(parsed) if value is None})
        while len(parsed) > width and (parsed[-1] is None or parsed[-1] != parsed[-1]):
            parsed.pop()
        if len(parsed) > width:
            check_size(len(values) * len(parsed))
            width = len(parsed)
            if width > values.shape[1]:
                values = np.pad(values, ((0, 0), (0, width)), constant_values=np.nan)
        values[row, : len(parsed)] = parsed
    values = values[:, :width]
    names = _names(block, lines, separator, width)
    if not any(names) and width > block.layout.width:
        names = _names(block, lines, separator) + [""] * (width - block.layout.width)
    if separator == "," and decimal != ".":
        _check_split_decimals(block, lines, values, names)
    if separator == "\t" and not texts:
        values, names = _close_padding(values, names)

    # A column that is mostly text holds names or remarks, even if some of them look like numbers.
    text_counts = Counter(column for _, column in texts)
    number_counts = np.count_nonzero(~np.isnan(values), axis=0)
    wordy = {column for column, count in text_counts.items() if column >= width or count > number_counts[column]}
    values[:, [column for column in wordy if column < width]] = np.nan
    faults = {
        (row, column): f"line {block.rows[row] + 1} has {text[:40]!r} among numbers; correct it or empty the cell."
        for (row, column), text in texts.items()
        if column not in wordy
    }
    row_names = (
        [texts.get((row, min(wordy)), "") for row in range(len(values))] if block.layout.labelled and wordy else []
    )
    heading = np.array(numbers(names, marks), dtype=float)
    is_numeric = 2 * np.count_nonzero(np.isfinite(heading)) > len(names) and is_ordered(heading)
    return Table(values, names, _place(block), row_names, heading if is_numeric else None, faults)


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
        x, *others = split_row(lines[index], separator)[block.layout.start :] or [""]
        if COMMENT.match(lines[index]) or number(x) is not None or _DATE.search(x):
            continue
        if first < index < last:
            is_row = re.fullmatch(r"[-+.]?\d(?:\S*|.*\d)", x)
        else:
            is_row = _MISTYPED.fullmatch(x) and len(others) + 1 == block.layout.width and None not in numbers(others)
        if is_row:
            raise ValueError(f"line {index + 1} has {x[:40]!r} where x should be; correct it or remove the line.")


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
                f"line {index + 1} has {len(cells)} cells where the others have {width}, and spaces do not show"
                " which is missing; write NaN in its place."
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


def _check_split_decimals(block: Block, lines: list[str], values: np.ndarray, names: list[str]) -> None:
    """Refuse rows such as 400,5,0,25, where commas seem both to separate the cells and to mark their decimals."""
    width = values.shape[1]
    if width < 3 or all(names) or any("." in lines[index] or '"' in lines[index] for index in block.rows):
        return
    fewer_names = any(any(_names(block, lines, ",", count)) for count in {width // 2, (width + 1) // 2})
    x_repeats = width % 2 == 0 and 2 * len(np.unique(values[:, 0])) <= len(values) + 1 and not any(names)
    if fewer_names or x_repeats:
        raise ValueError(
            f"line {block.rows[0] + 1} ({lines[block.rows[0]][:40]!r}) seems to use commas both as separators and as"
            ' decimal marks; save the file with semicolons or tabs, or give decimal="." if each number is whole.'
        )
