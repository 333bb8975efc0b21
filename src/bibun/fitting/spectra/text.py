"""Decides which blocks of numbers in a text file are its tables."""

import re
from dataclasses import replace

import numpy as np

from bibun.fitting.spectra.blocks import COMMENT, Block, find_blocks
from bibun.fitting.spectra.cells import split_row
from bibun.fitting.spectra.rows import block_table
from bibun.fitting.spectra.tables import Table, is_counter, is_ordered, orient

# A table this long is a measurement in its own right, however long the file's main table is.
_NEVER_INCIDENTAL = 100
_FEWEST_IN_A_REGION = 8
_FEWEST_UNDER_OWN_NAMES = 16  # A shorter table with names is a list of settings, or of the peaks that were picked.
_AXIS_UNITS = re.compile(r"\W*([XY]) ?UNITS?\"? *+[=,;:\t][\s\"]*+([^,;\t\"]+)", re.IGNORECASE)


class NoTableError(ValueError):
    pass


def text_tables(lines: list[str], decimal: str | None, spectra_in: str | None) -> list[Table]:
    """The file's main table, and any others that cannot be taken for part of its header or footer."""
    separator, blocks = find_blocks(lines)
    main = _main_block(blocks, lines, separator)
    main_names = main.names(lines, separator)
    detached = _detached(blocks, main, lines, separator)

    def is_table(block: Block) -> bool:
        if block is main or block is detached:
            return True
        if len(block.rows) < 2 or not block.digits:
            return False
        is_large = len(block.rows) >= _NEVER_INCIDENTAL or 2 * block.digits >= main.digits
        names = block.names(lines, separator)
        has_own_names = all(names[block.layout.start :]) and len(block.rows) >= _FEWEST_UNDER_OWN_NAMES
        is_series = has_own_names and is_ordered(np.array(block.x))
        return is_large or is_series or (any(main_names) and names == main_names) or _sampled_alike(block, main)

    tables = [orient(block_table(block, lines, separator, decimal), spectra_in) for block in filter(is_table, blocks)]
    if not any(tables[0].names) and len(tables) == 1 and len(tables[0].names) == 2:
        units = {found[1].upper(): found[2].strip() for found in map(_AXIS_UNITS.match, lines[: main.rows[0]]) if found}
        tables = [replace(tables[0], names=[units.get("X", ""), units.get("Y", "")])]
    return tables


def _main_block(blocks: list[Block], lines: list[str], separator: str) -> Block:
    def has_points(block: Block) -> bool:
        # One long row is a spectrum only under its x, and a few numbers among words are prose.
        if len(block.rows) == 1 or (block.layout.labelled and len(block.rows) < 5 and block.layout.width <= 8):
            return (len(block.rows) > 1 or block.layout.width > 8) and any(block.names(lines, separator))
        return True

    main = max((block for block in blocks if block.digits and has_points(block)), key=lambda b: b.digits, default=None)
    rows = len(main.rows) if main else 0
    lone = max((block for block in blocks if not block.digits), key=lambda block: len(block.rows), default=None)
    if (
        lone
        and (main is None or main.digits < 60 or rows < _NEVER_INCIDENTAL <= len(lone.rows) / 5)
        and len(lone.rows) > 5 * rows + 4
    ):
        raise NoTableError(
            f"{lone.place} hold only one column of numbers, as in {lines[lone.rows[0]][:60]!r};"
            " a spectrum needs x and y, each a plain number."
        )
    if main is None:
        raise NoTableError(
            "found no table of numbers; a spectrum needs at least two rows, each with an x and a y that are plain"
            " numbers, not dates or numbers with units."
        )
    return main


def _detached(blocks: list[Block], main: Block, lines: list[str], separator: str) -> Block | None:
    """Rows in the main block's layout that no words part from it, though x does not carry on. They may be points."""
    at = next(index for index, block in enumerate(blocks) if block is main)
    for after in blocks[at + 1 : at + 2]:
        # Some formats end on a row such as 0 0 or -1 -1.
        is_end_mark = len(after.rows) == 1 and len(set(split_row(lines[after.rows[0]], separator)) - {""}) == 1
        if after.layout == main.layout and after.digits and not (after.after_text or is_end_mark):
            return after
    before = blocks[at - 1]
    is_beside = at > 0 and before.layout == main.layout and before.digits and not main.after_text
    return before if is_beside and not _is_header(before, main, lines, separator) else None


def _is_header(block: Block, main: Block, lines: list[str], separator: str) -> bool:
    """Headers hold bare numbers too: a lone row of settings, a few counts, or a small table under a title."""
    if any(block.names(lines, separator)):  # They may be the main block's own names.
        return False
    if any(map(COMMENT.match, lines[block.rows[-1] + 1 : main.rows[0]])):
        return True
    if len(block.rows) == 1:
        return block.x[0] != main.x[0]
    are_counts = all(map(float.is_integer, block.x)) and not all(map(float.is_integer, main.x))
    return block.after_text or are_counts


def _sampled_alike(block: Block, main: Block) -> bool:
    """Whether a block looks like another region of the main one's scan."""
    x = np.array(block.x)
    if block.layout != main.layout or len(main.x) < _FEWEST_IN_A_REGION or not is_ordered(x):
        return False
    steps, main_step = np.abs(np.diff(x)), abs(main.x[-1] - main.x[0]) / (len(main.x) - 1)
    if len(x) < _FEWEST_IN_A_REGION:  # A few rows are evidence only if each step agrees, and they are not a list.
        return bool(np.allclose(steps, main_step, rtol=0.01, atol=0)) and not is_counter(x)
    return bool(0.8 * main_step <= steps.mean() <= 1.25 * main_step)
