"""Chooses x, y and sigma among a table's columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bibun.fitting.spectra.long_form import check_not_ragged, long_form
from bibun.fitting.spectra.quantities import names_axis, names_row_count, names_uncertainty, same_quantity
from bibun.fitting.spectra.tables import Table, is_counter, is_ordered, listing, loose, runs_one_way, spellings

Column = int | str


@dataclass(frozen=True, eq=False)
class Spectra:
    """Spectra on a common x, and where in the file they came from."""

    x: np.ndarray
    y: np.ndarray
    """1-D for one spectrum, otherwise one spectrum a row. NaN where a cell was empty."""
    labels: list[str]
    """One for each spectrum."""
    sigma: np.ndarray | None
    """The standard deviations of y, in its shape."""
    x_label: str
    sigma_labels: list[str]
    same_quantity: bool
    """False where the spectra seem to be different quantities, such as raw counts and absorbance."""
    columns: dict[int, str]
    """The label of every column of numbers, by position: the choices for `x`, `y` and `sigma`."""
    place: str
    """Where the table is in the file, such as "lines 20-1043"."""
    positions: np.ndarray | None = None
    """For a map, in long form or with its spectra in rows, the coordinates of each spectrum, one a row."""

    def describe(self) -> str:
        """One line that says which columns were used."""
        used = f"x: {listing([self.x_label])}; y: {listing(self.labels, 6)}"
        if self.sigma_labels:
            used += f"; sigma: {listing(self.sigma_labels, 6)}"
        return f"{used} ({len(self.x)} points, {self.place})"

    def list_columns(self) -> str:
        """The columns with their positions, for a message that asks the user to choose."""
        return _list_columns(self.columns)

    def __repr__(self) -> str:
        return f"<Spectra {self.describe()}>"


def choose_columns(
    table: Table,
    x: Column | None,
    y: Column | Sequence[Column] | None,
    sigma: Column | Sequence[Column] | None,
    third_is_sigma: bool,
) -> Spectra:
    """`third_is_sigma` is for formats that define their columns as x, y and the uncertainty of y."""
    columns = {position: table.names[position] or f"column {position}" for position in table.filled}
    if len(columns) < 2:
        raise ValueError(f"there is no second column of numbers in {table.place}; a spectrum needs x and y.")
    ys = _positions("y", y, columns, len(table.names))
    sigmas = _positions("sigma", sigma, columns, len(table.names))
    xs = _positions("x", x, columns, len(table.names))
    mapped = long_form(table, xs, ys + sigmas)
    xs = xs or [mapped.x if mapped else _default_x(table, list(columns), ys, sigmas)]
    if len(xs) > 1:
        raise ValueError(f"x names {len(xs)} columns; give one.")
    x_position = xs[0]
    if x_position in ys + sigmas or set(ys) & set(sigmas):
        raise ValueError(f"x, y and sigma must be different columns; the columns are {_list_columns(columns)}.")

    for position, unread in table.unread.items():
        could_be_x = x is None and not names_axis(table.names[x_position])
        if could_be_x if position < x_position else y is None:
            raise ValueError(f"{unread}; write that column as numbers, or choose others with x= and y=.")

    if x is None and mapped is None:
        check_not_ragged(table, x_position)
        _check_not_wrapped(table, x_position)

    taken = {x_position, *sigmas, *(mapped.places if mapped else ())}
    others = [position for position in columns if position not in taken and not _is_spare(table, position, x_position)]
    others = others or [position for position in columns if position not in taken]
    if sigma is None:
        pairs = _uncertainties(table, others, x_position)
        if third_is_sigma and len(columns) == 3 and not pairs:
            _, second, third = columns
            pairs = {second: third} if x_position not in (second, third) else {}
        uncertain = set(pairs.values())
        measured = ys or [position for position in others if position not in uncertain]
        if all(position in pairs for position in measured):
            ys, sigmas = measured, [pairs[position] for position in measured]
    ys = ys or others
    if not ys:
        raise ValueError(f"no column is left for y; the columns are {_list_columns(columns)}.")
    if len(sigmas) not in (0, len(ys)):
        raise ValueError(f"sigma names {len(sigmas)} columns but there are {len(ys)} spectra; give one for each y.")

    has_x = np.isfinite(table.values[:, x_position])
    used = {*ys, *sigmas}
    for (row, column), fault in table.faults.items():
        if column == x_position or (column in used and has_x[row]):
            raise ValueError(fault)
    values = table.values[has_x].T
    if values.shape[1] < 2 or np.isnan(values[ys]).all():
        raise ValueError(f"fewer than two rows of {table.place} have both an x ({columns[x_position]}) and a y.")
    names = [table.names[position] for position in ys]
    alike = len(ys) == 1 or table.one_quantity or same_quantity(names, values[x_position], values[ys])

    def spectra_at(positions: list[int]) -> np.ndarray:
        return np.array(values[positions if len(positions) > 1 else positions[0]], order="C")

    spectra = Spectra(
        x=spectra_at(xs),
        y=spectra_at(ys),
        labels=[columns[position] for position in ys],
        sigma=spectra_at(sigmas) if sigmas else None,
        x_label=columns[x_position],
        sigma_labels=[columns[position] for position in sigmas],
        same_quantity=alike,
        columns=columns,
        place=table.place,
        positions=None if table.coordinates is None else table.coordinates[ys],
    )
    if mapped is None:
        return spectra
    if len(ys) > 1:
        raise ValueError(f"the table is a map with several quantities; choose one with y=: {spectra.list_columns()}.")
    positions = table.values[mapped.rows[:, 0]][:, mapped.places]
    return replace(
        spectra,
        x=spectra.x[mapped.rows[0]],
        y=spectra.y[mapped.rows],
        sigma=None if spectra.sigma is None else spectra.sigma[mapped.rows],
        labels=[
            ", ".join(f"{columns[at]} {each:.10g}" for at, each in zip(mapped.places, row, strict=True))
            for row in positions
        ],
        positions=positions,
    )


def _check_not_wrapped(table: Table, x_position: int) -> None:
    """Refuse one list of values that runs on from line to line, which is smoother read across than down."""
    values = table.values[:-1, table.filled]
    if min(values.shape) < 2 or len(values) < 8 or runs_one_way(values[:, table.filled.index(x_position)]):
        return
    with np.errstate(all="ignore"):
        down, within = np.abs(np.diff(values, axis=0)).mean(), np.abs(np.diff(values, axis=1)).mean()
        around = np.abs(values[1:, 0] - values[:-1, -1]).mean()
    if max(within, around) < 0.8 * down:
        raise ValueError(
            f"{table.place} seem to hold one list of values, wrapped {values.shape[1]} to a line, and no x; export x"
            " and y as columns, or choose columns with x= and y=."
        )


def _list_columns(columns: dict[int, str]) -> str:
    return listing([f"{position} {label!r}" for position, label in columns.items()], 30)


def _positions(role: str, choice: Column | Sequence[Column] | None, columns: dict[int, str], width: int) -> list[int]:
    if choice is None:
        return []
    by_name: dict[str, list[int]] = {}
    by_loose_name: dict[str, list[int]] = {}
    for position, label in columns.items():
        by_name.setdefault(label, []).append(position)
        for key in spellings(label):
            by_loose_name.setdefault(key, []).append(position)
    positions = []
    for item in choice if isinstance(choice, Sequence | np.ndarray) and not isinstance(choice, str) else [choice]:
        matches = (by_name.get(item) or by_loose_name.get(loose(item), [])) if isinstance(item, str) else []
        # A command line gives positions as text.
        if not matches and str(item).removeprefix("-").isdecimal():
            position = int(item) + (width if int(item) < 0 else 0)
            matches = [position] if position in columns else []
        if len(matches) != 1:
            problem = "names several columns, so give a position" if matches else "is not a column of numbers"
            raise ValueError(f"{role}={item!r} {problem}; the columns are {_list_columns(columns)}.")
        positions += matches
    if not positions:
        raise ValueError(f"{role} is empty; the columns are {_list_columns(columns)}.")
    return positions


def _default_x(table: Table, filled: list[int], ys: list[int], sigmas: list[int]) -> int:
    # Errors may happen to be in order, but are never x.
    filled = [at for at in filled if not names_uncertainty(table.names[at], "")] or filled
    first = filled[1] if _is_index(table, filled[0]) and len(filled) > 2 else filled[0]
    rest = sorted(set(filled).difference(ys, sigmas))
    if first not in rest and len(rest) == 1:  # With y first, a table of two columns leaves no doubt.
        return rest[0]
    axes = [
        position for position in rest if names_axis(table.names[position]) and is_ordered(table.values[:, position])
    ]
    if first not in rest or not (names_axis(table.names[first]) or runs_one_way(table.values[:, first])):
        if len(axes) == 1:
            return axes[0]
        if table.unread_x:
            raise ValueError(f"{table.unread_x}; write x as numbers, or choose a column with x= and y=.")
        if first not in rest:
            return first
    return _own_x(table, first, set(axes), ys)


def _own_x(table: Table, first: int, axes: set[int], ys: list[int]) -> int:
    """Where each spectrum has an x column of its own, a chosen y takes the nearest one on its left."""
    names, filled = table.names, table.filled
    own_x = np.full(len(names), first)
    for before, position in pairwise(filled):
        # The column straight after an x is its y, even if both are named "a.u.".
        is_alike = _stem(names[position]) == _stem(names[first]) != _stem(names[before])
        if is_alike and (position in axes or names[position] == names[first] != ""):
            own_x[position] = position
    owners = np.unique(np.maximum.accumulate(own_x)[ys or filled]).tolist()
    if not all(_equal_columns(table, owners[0], other) for other in owners):
        raise ValueError(
            f"the spectra have different x columns ({listing(list(map(str, owners)))}); read them one at a time with"
            f" y=. The columns are {_list_columns({position: names[position] for position in filled})}."
        )
    return owners[0]


def _stem(name: str) -> str:
    """Without the number that tells x1 from x2, or that pandas adds to a repeated name."""
    return name.rstrip("0123456789").rstrip("._ ")


def _is_index(table: Table, position: int) -> bool:
    """Whether a column is the row count that data-frame libraries and people write before the data."""
    names, values = table.names, table.values
    if position or len(names) < 3 or not names_row_count(names[0]) or not all(names[1:]):
        return False
    # A data frame that was filtered keeps the numbers that its rows had.
    is_filtered = (
        names_axis(names[1]) and not names_axis(names[2]) and bool(np.all(values[:, 0] == values[:, 0].round()))
    )
    return (is_counter(values[:, 0]) or is_filtered) and is_ordered(values[:, 1])


def _equal_columns(table: Table, one: int, other: int) -> bool:
    return np.array_equal(table.values[:, one], table.values[:, other], equal_nan=True)


def _is_spare(table: Table, position: int, x_position: int) -> bool:
    """Whether a column is a row count or another copy of x, and so no spectrum."""
    is_copy = _stem(table.names[position]) == _stem(table.names[x_position])
    is_copy = is_copy and _equal_columns(table, position, x_position)
    return is_copy or _is_index(table, position)


def _uncertainties(table: Table, others: list[int], x_position: int) -> dict[int, int]:
    """The position of each spectrum's sigma, where names say so: beside it, or in the same order after them all."""
    errors = [position for position in others if names_uncertainty(table.names[position], table.names[x_position])]
    measured = sorted(set(others).difference(errors))
    if errors and len(errors) == len(measured) and (errors[0] > measured[-1] or len(errors) == 1):
        return dict(zip(measured, errors, strict=True))
    beside = set(errors).intersection(position + 1 for position in measured)
    return {position - 1: position for position in beside}
