"""Decides which blocks of numbers in a text file are its tables."""

import re
from dataclasses import replace

import numpy as np

from bibun.fitting.spectra.blocks import Block, find_blocks
from bibun.fitting.spectra.rows import block_table
from bibun.fitting.spectra.tables import Table, is_ordered, orient

# A table this long is a measurement in its own right, however long the file's main table is.
_NEVER_INCIDENTAL = 100
_FEWEST_IN_A_REGION = 8
_AXIS_UNITS = re.compile(r"\W*([XY]) ?UNITS?\"? *+[=,;:\t][\s\"]*+([^,;\t\"]+)", re.IGNORECASE)


def text_tables(lines: list[str], decimal: str | None, spectra_in: str | None) -> list[Table]:
    """The file's main table, and any others that are too large to be part of its header or footer."""
    separator, blocks = find_blocks(lines)
    main = _main_block(blocks, lines, separator)
    main_names = main.names(lines, separator)
    tables = []
    for index, block in enumerate(blocks):
        if block is not main:
            rows = len(block.rows)
            if rows < 2 or not block.digits:
                continue
            is_large = rows >= _NEVER_INCIDENTAL or 2 * block.digits >= main.digits
            named_alike = any(main_names) and block.names(lines, separator) == main_names
            follows = (
                rows > 2
                and index
                and blocks[index - 1] is main
                and block.layout == main.layout
                and not block.after_text
            )
            if not (is_large or named_alike or follows or _sampled_alike(block, main)):
                continue
        tables.append(orient(block_table(block, lines, separator, decimal), spectra_in))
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
    if lone and (main is None or main.digits < 60) and len(lone.rows) > 5 * rows + 4:
        raise ValueError(
            f"{lone.place} hold only one column of numbers, as in {lines[lone.rows[0]][:60]!r};"
            " a spectrum needs x and y, each a plain number."
        )
    if main is None:
        raise ValueError(
            "found no table of numbers; a spectrum needs at least two rows, each with an x and a y that are plain"
            " numbers, not dates or numbers with units."
        )
    return main


def _sampled_alike(block: Block, main: Block) -> bool:
    """Whether a block looks like another region of the main one's scan."""
    if block.layout != main.layout or min(len(block.x), len(main.x)) < _FEWEST_IN_A_REGION:
        return False
    step, main_step = (abs(side.x[-1] - side.x[0]) / (len(side.x) - 1) for side in (block, main))
    return is_ordered(np.array(block.x)) and 0.8 * main_step <= step <= 1.25 * main_step
