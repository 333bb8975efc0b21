"""A table of numbers from any format: which way it runs, and which of several is meant."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

MAX_CELLS = 100_000_000
_FEWEST_POINTS_IN_A_ROW = 8


@dataclass(frozen=True)
class Table:
    values: np.ndarray  # NaN where a cell is empty or text.
    names: list[str]  # One a column, empty where the file gives none.
    place: str  # Where it is in the file, for messages.
    row_names: list[str] = field(default_factory=list)
    heading: np.ndarray | None = None  # The names as numbers, where they are numbers.
    # Text among the numbers, by row and column. It is an error only in a column that is used.
    faults: dict[tuple[int, int], str] = field(default_factory=dict)
    unread_x: str = ""  # Says where dates, times or numbers with units stand before the first column of numbers.
    # Says, by column, where readings such as 0.5 mV fill a column that has no plain number.
    unread: dict[int, str] = field(default_factory=dict)
    one_quantity: bool = False  # Whether the arrangement alone shows that the spectra hold the same quantity.
    coordinates: np.ndarray | None = None  # Where or when each column was measured, one a row, if the file says.

    @cached_property
    def filled(self) -> list[int]:
        """The positions of the columns that hold numbers."""
        return np.flatnonzero(~np.isnan(self.values).all(axis=0)).tolist()


def check_size(cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(f"the table has {cells:,} cells, more than the limit of {MAX_CELLS:,}; split the file.")


def is_ordered(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return len(values) > 1 and bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def runs_one_way(values: np.ndarray) -> bool:
    """An x that repeats a value or turns back now and then is still x."""
    steps = np.sign(np.diff(values[np.isfinite(values)]))
    return bool(abs(steps.sum()) >= 0.9 * np.abs(steps).sum() > 0)


def is_counter(values: np.ndarray) -> bool:
    return len(values) > 1 and values[0] in (0, 1) and np.array_equal(values, values[0] + np.arange(len(values)))


def loose(name: str) -> str:
    return " ".join(name.casefold().split())


def spellings(label: str) -> set[str]:
    """The loose names by which a column may be chosen: with its unit, and without."""
    return {loose(label), loose(label.partition("(")[0].partition("[")[0])}


def listing(items: list[str], most: int = 16) -> str:
    shown = [item if len(item) <= 80 else f"{item[:77]}..." for item in items[:most]]
    return ", ".join(shown) + (f" and {len(items) - most} more" if len(items) > most else "")


def orient(table: Table, spectra_in: str | None) -> Table:
    """The table with one spectrum a column."""
    table = _lift_heading(table)
    if not table.filled:
        return table
    if spectra_in == "rows" or (spectra_in is None and _runs_across(table)):
        return _transpose(table)
    return table


def _lift_heading(table: Table) -> Table:
    """Take a first row as names where it is numbers with an empty or meaningless corner."""
    values, filled = table.values, table.filled
    if table.heading is not None or any(table.names) or len(values) < 3 or len(filled) < 2:
        return table
    corner, top, side = values[0, filled[0]], values[0, filled[1:]], values[1:, filled[0]]
    numbered = len(side) > 3 and is_counter(values[0, filled]) and is_ordered(side) and _is_apart(corner, side)
    axes = len(top) >= _FEWEST_POINTS_IN_A_ROW and is_ordered(top) and _is_apart(corner, top) and corner == 0
    if not (
        numbered
        or (axes and (len(top) > len(side) or not is_ordered(side) or _is_apart(corner, side)))
        or np.isnan(corner)
    ):
        return table
    if np.isnan(corner) and len(top) < _FEWEST_POINTS_IN_A_ROW and not is_ordered(top):
        return table
    heading = values[0].copy()
    heading[: filled[0] + 1] = np.nan
    return replace(
        table,
        values=values[1:],
        names=[_as_name(value) for value in heading],
        row_names=table.row_names[1:],
        heading=heading,
        faults={(row - 1, column): fault for (row, column), fault in table.faults.items() if row},
    )


def _is_apart(value: float, axis: np.ndarray) -> bool:
    """Whether `value` is too far off to be the point before `axis`."""
    first, second = axis[np.isfinite(axis)][:2].tolist()
    return not 0 < (first - float(value)) / (second - first) < 5


def _as_name(value: float) -> str:
    return "" if math.isnan(value) else f"{value:.10g}"


def _runs_across(table: Table) -> bool:
    top = table.values[0] if table.heading is None else table.heading
    top, side = top[np.isfinite(top)], table.values[:, table.filled[0]]
    across, down = len(top), len(side)
    named_rows = any(table.row_names) or not is_ordered(side)
    if (table.heading is None and any(table.names)) or not is_ordered(top):
        return False
    if across < _FEWEST_POINTS_IN_A_ROW:
        return across > max(down, 3) and (named_rows or down == 2) and table.heading is None
    if table.heading is not None and is_counter(top) and down >= across:
        return False
    if named_rows or (is_counter(side) and not is_counter(top)):
        # An x that repeats a value or turns back is still x, if it mostly runs one way.
        rising = np.mean(side[1:] > side[:-1]) if down > 2 * across and not any(table.row_names) else 0.5
        return bool(0.05 < rising < 0.95 or (is_counter(side) and across >= 100))
    if min(across, down) < 100 and max(across, down) >= 2 * min(across, down):
        return across > down
    if down >= across and across < 2 * _FEWEST_POINTS_IN_A_ROW:
        return False
    raise ValueError(
        f"in {table.place}, x could be the first row ({top[0]:g} to {top[-1]:g}, {across} points) or the first column"
        f' ({side[0]:g} to {side[-1]:g}, {down} points); give spectra_in="rows" or spectra_in="columns".'
    )


def _transpose(table: Table) -> Table:
    values, names = table.values, table.row_names or [""] * len(table.values)
    coordinates = None
    if table.heading is None:
        start, offset = table.filled[0], 0
    else:
        # The columns before x begins say where or when each spectrum was taken.
        start, offset = int(np.argmax(np.isfinite(table.heading))), 1
        places = [column for column in table.filled if column < start]
        names = [
            name or ", ".join(_as_name(value) for value in row)
            for name, row in zip(names, values[:, places], strict=True)
        ]
        names = ["", *names]
        if places and np.isfinite(values[:, places]).all():
            coordinates = np.pad(values[:, places], ((1, 0), (0, 0)))  # The first column is x.
        values = np.vstack([table.heading, values])
    faults = {(column - start, row + offset): fault for (row, column), fault in table.faults.items() if column >= start}
    is_alike = table.heading is not None
    return Table(values[:, start:].T, names, table.place, faults=faults, one_quantity=is_alike, coordinates=coordinates)


def choose_table(tables: list[Table], choice: int | None, wanted: list[str]) -> Table:
    """The table that is meant, out of those that could be. Repeats of one scan become one table of many spectra.

    Otherwise the names of the `wanted` columns settle it, if only one table has them all.
    """
    if choice is not None:
        if not isinstance(choice, int | np.integer) or not -len(tables) <= choice < len(tables):
            raise ValueError(f"table is {choice!r}, but the choices are {_choices(tables)}.")
        return tables[choice]
    first = tables[0]
    if len(tables) == 1:
        return first
    if all(_repeats(first, other) for other in tables):
        x, y = first.filled
        names = [table.names[y] for table in tables]
        if len(set(names)) < len(names):
            names = [f"{name or 'spectrum'} {index + 1}" for index, name in enumerate(names)]
        values = np.column_stack([first.values[:, x], *(table.values[:, y] for table in tables)])
        place = f"{len(tables)} tables, from {first.place} on"
        alike = all(table.one_quantity for table in tables) or len({table.names[y] for table in tables}) == 1
        return Table(values, [first.names[x], *names], place, one_quantity=alike)
    holders = [
        table for table in tables if all(any(loose(name) in spellings(own) for own in table.names) for name in wanted)
    ]
    if len(holders) == 1:
        return holders[0]
    raise ValueError(f"the file holds {len(tables)} tables: {_choices(tables)}; choose one with table=.")


def _repeats(first: Table, other: Table) -> bool:
    filled = other.filled
    if len(filled) != 2 or filled != first.filled or other.faults or other.unread:
        return False
    return np.array_equal(first.values[:, filled[0]], other.values[:, filled[0]], equal_nan=True)


def _choices(tables: list[Table]) -> str:
    sizes = [f"{len(table.values)} point{'s' * (len(table.values) != 1)}" for table in tables]
    heads = [f"; {listing(names, 3)}" if (names := [name for name in table.names if name]) else "" for table in tables]
    return listing([f"{index} ({table.place}; {sizes[index]}{heads[index]})" for index, table in enumerate(tables)])
