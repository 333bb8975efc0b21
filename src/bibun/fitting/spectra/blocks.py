"""Finds the blocks of numbers among a file's lines.

Neighbouring rows of one layout form a run. Runs are then joined into blocks wherever x carries on from one to the
next, which is what tells a table with a gap in it from two tables, or from a stray number beside one.
"""

import re
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from bibun.fitting.spectra.cells import SEPARATORS, SPACES, numbers, split_row
from bibun.fitting.spectra.headings import column_names, lines_above

COMMENT = re.compile(r"\s*(?:#(?!N/A|[A-Z/0]+!)|[%!*]|//)")
_DIGIT = re.compile(r"\d")
_OTHER_SEPARATOR = re.compile(r", | ,|,\t|[;|]")
# Eight points in no order are sorted by chance once in twenty thousand times.
_ENOUGH_TO_SHOW_ORDER = 8
_STRAY_ROWS = 12
_LARGEST_STEP = 3.5


class Layout(NamedTuple):
    start: int  # The position of the first number.
    width: int  # The position after the last number.
    labelled: bool  # Whether text comes before the first number.


@dataclass
class Block:
    layout: Layout
    cell_count: int
    after_text: bool  # Whether words, rather than only blank lines and comments, come before it.
    rows: list[int] = field(default_factory=list)  # Indices of lines.
    x: list[float] = field(default_factory=list)
    digits: int = 0  # Characters of the cells that are numbers, in rows with two or more.

    @property
    def place(self) -> str:
        first, last = self.rows[0] + 1, self.rows[-1] + 1
        return f"line {first}" if first == last else f"lines {first}-{last}"

    def names(self, lines: list[str], separator: str, width: int | None = None) -> list[str]:
        above = lines_above(lines, self.rows[0], self.cell_count)
        return column_names(above, separator, self.layout.start, width or self.layout.width, self.cell_count)

    def extend(self, other: "Block") -> None:
        if len(other.rows) > len(self.rows):
            if other.layout.start != self.layout.start:
                self.x = []
            self.layout, self.cell_count = other.layout, other.cell_count
        self.rows += other.rows
        self.digits += other.digits
        if other.layout.start == self.layout.start:
            self.x += other.x


def find_blocks(lines: list[str]) -> tuple[str, list[Block]]:
    """The separator that explains most of the file, and the blocks that it gives, in file order."""
    candidates = [index for index, line in enumerate(lines) if _DIGIT.search(line) and not COMMENT.match(line)]
    characters = sum(len(lines[index]) - lines[index].count(" ") for index in candidates)
    best: tuple[str, list[Block]] = (SPACES, [])
    best_score = 0
    for separator in SEPARATORS:
        marks = (separator, "\t") if separator == SPACES else (separator,)
        holders = {index for mark in marks for index in candidates if mark in lines[index]}
        if separator != SPACES and 1.3 * best_score >= sum(len(lines[index]) for index in holders):
            continue
        # Twice: short runs show how x moves only once some of them are joined.
        blocks = _join(_join(_runs(lines, candidates, separator)))
        # Rows typed with spaces may join a table of tabs, but say nothing for tabs as the separator.
        tables = [block for block in blocks if len(block.rows) > 1 or block.layout.width > _ENOUGH_TO_SHOW_ORDER]
        score = max((b.digits * len(holders.intersection(b.rows)) // len(b.rows) for b in tables), default=0)
        if score > 1.3 * best_score or (separator == SPACES and not best_score):
            best, best_score = (separator, blocks), score
        if 1.3 * best_score > characters:
            break
    return best


def _runs(lines: list[str], candidates: list[int], separator: str) -> list[Block]:
    runs: list[Block] = []
    previous = -1
    for index in candidates:
        line = lines[index]
        if separator == SPACES and _OTHER_SEPARATOR.search(line.rstrip(",; \t")):
            continue
        cells = split_row(line, separator)
        values = numbers(cells)
        filled = [position for position, value in enumerate(values) if value is not None and value == value]
        if not filled or (separator == SPACES and values.count(None) > len(filled) + 1):
            continue
        start = filled[0]
        layout = (start, filled[-1] + 1, start > 0 and None in values[:start])
        if not runs or index != previous + 1 or (layout, len(cells)) != (runs[-1].layout, runs[-1].cell_count):
            after_text = any(_is_text(skipped) for skipped in lines[previous + 1 : index])
            runs.append(Block(Layout(*layout), len(cells), after_text))
        run = runs[-1]
        run.rows.append(index)
        run.x.append(values[start] or 0.0)
        if len(filled) > 1:
            run.digits += sum([len(cells[position]) for position in filled])
        previous = index
    return runs


def _is_text(line: str) -> bool:
    return not COMMENT.match(line) and None in numbers(re.split(r"[\s,;|\"]+", line))


def _join(runs: list[Block]) -> list[Block]:
    blocks: list[Block] = []
    for run in runs:
        # A few odd rows may stand between a block and its sequel, so the blocks before them get the first claim.
        reach = 1
        while reach < min(len(blocks), 4) and len(blocks[-reach].rows) <= 2:
            reach += 1
        for index in range(max(len(blocks) - reach, 0), len(blocks)):
            block, between = blocks[index], blocks[index + 1 :]
            if between and (len(block.rows) < 2 or block.layout != run.layout):
                continue
            after_text = any(later.after_text or later.layout.labelled != run.layout.labelled for later in between)
            if _belongs(block, run, after_text or run.after_text):
                for odd in between:
                    if odd.layout.labelled == run.layout.labelled and odd.digits:
                        block.rows += odd.rows
                block.extend(run)
                del blocks[index + 1 :]
                break
        else:
            blocks.append(run)
    return blocks


def _belongs(block: Block, run: Block, after_text: bool) -> bool:
    """Whether `run` holds further rows of `block`."""
    same_cells = block.cell_count == run.cell_count
    same_layout = block.layout == run.layout and (same_cells or bool(block.digits and run.digits))
    if block.layout.labelled != run.layout.labelled:
        # Notes may fill a few cells of the empty columns to the left of a narrow table.
        noted, bare = (block, run) if block.layout.labelled else (run, block)
        fits = noted.layout.width == bare.layout.width <= bare.layout.start + _ENOUGH_TO_SHOW_ORDER
        is_heading = bare is block and len(block.rows) == 1
        return fits and noted.layout.start <= bare.layout.start and not (after_text or is_heading)
    if block.layout.start != run.layout.start:
        # Rows whose first cells are empty have no x to go by.
        return not after_text and (same_cells or block.layout.width == run.layout.width)
    lines_between = run.rows[0] - block.rows[-1] - 1
    if same_layout and not lines_between:
        return True

    # The longer side shows how x moves; the jump between the sides is measured in its largest step.
    sides = [_steps(block.x[-_ENOUGH_TO_SHOW_ORDER:]), _steps(run.x[:_ENOUGH_TO_SHOW_ORDER])]
    steps, other_steps = sides[::-1] if len(run.rows) > len(block.rows) else sides
    step = max(steps, key=abs, default=0.0)
    if not step or min(steps) < 0 < max(steps):
        repeats = len(run.x) > 2 and run.x == block.x[-len(run.x) :] and run.x[0] != run.x[-1]
        if after_text:
            return same_layout and lines_between == 1 and len(steps) > 1 and not repeats
        return not repeats and (same_layout or (same_cells and bool(block.digits or run.digits)))
    jump = (run.x[0] - block.x[-1]) / step
    few = min(len(block.rows), len(run.rows)) <= _STRAY_ROWS
    if after_text or not (same_layout or same_cells):
        # Other words or other cells suggest another table, so only a close fit to the steps of x joins them.
        moves = [jump, *(other / step for other in other_steps)]
        least, most = (0.5 * min(map(abs, steps)) / abs(step), 1.5) if few else (0, _LARGEST_STEP)
        is_whole = {all(map(float.is_integer, x[:_STRAY_ROWS])) for x in (block.x[-_STRAY_ROWS:], run.x)}
        if after_text and (not same_layout or (len(is_whole) > 1 and len(other_steps) > 1)):
            return False
        return all(least <= move <= most for move in moves)
    if 0 < jump <= _LARGEST_STEP:
        return True
    if len(steps) < _ENOUGH_TO_SHOW_ORDER - 1:
        return (same_layout and run.x != block.x[-len(run.x) :]) or (same_cells and not lines_between and jump >= 0)
    if jump == 0 and len(block.rows) == 1:  # A row that stands apart and begins with the first x may give the range.
        return not lines_between
    # A gap in x is a region left out, unless the few rows on one side of it are far from all the others.
    return jump >= 0 and (not few or jump <= 20)


def _steps(x: list[float]) -> list[float]:
    return [after - before for before, after in pairwise(x)]
