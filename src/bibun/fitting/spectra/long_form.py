"""Finds a map in long form: one row for each point of each spectrum, beside the place where it was taken."""

from typing import NamedTuple

import numpy as np

from bibun.fitting.spectra.quantities import names_axis
from bibun.fitting.spectra.tables import Table

_FEWEST_POINTS = 16  # With fewer, the rows are more likely replicates of one curve.


class LongForm(NamedTuple):
    x: int
    places: list[int]
    """The columns that say where each spectrum was taken."""
    rows: np.ndarray
    """For each spectrum, the table's row of each of its points."""


def check_not_ragged(table: Table, x: int) -> None:
    """Refuse a map with rows missing or unlike, whose first column is a place and would be taken for x."""
    distinct = {at: len(np.unique(table.values[:, at])) for at in [x, *_spectral_axes(table, table.filled)]}
    axes = [at for at, count in distinct.items() if at != x and count >= _FEWEST_POINTS]
    if axes and len(table.filled) > 2 and distinct[x] * _FEWEST_POINTS <= len(table.values):
        raise ValueError(
            f"{table.place} seem to be a map in long form, but its spectra do not all have the same"
            f" {table.names[axes[0]]} at a known position; complete it, or pool the rows with x= and y=."
        )


def _spectral_axes(table: Table, positions: list[int]) -> list[int]:
    """A bare X is as likely to be a place on the sample."""
    return [at for at in positions if names_axis(table.names[at]) and not table.names[at].lower().startswith("x")]


def long_form(table: Table, xs: list[int], taken: list[int]) -> LongForm | None:
    """`xs` holds the column of x if that was chosen, and `taken` those chosen for other roles."""
    values, free = table.values, [position for position in table.filled if position not in taken]
    if not 3 <= len(table.filled) <= 12 or len(values) < 2 * _FEWEST_POINTS:
        return None
    counts = {at: np.unique(values[:, at], return_counts=True)[1] for at in free if np.isfinite(values[:, at]).all()}
    axes = [at for at, each in counts.items() if len(each) >= _FEWEST_POINTS and each.min() == each.max() > 1]
    named = _spectral_axes(table, axes)
    x = max(set(xs) & set(axes) if xs else named or axes, key=lambda at: len(counts[at]), default=None)
    if x is None:
        return None
    points = len(counts[x])
    places = [at for at, each in counts.items() if at != x and len(each) > 1 and not np.any(each % points)]
    if not places or len(places) + 1 == len(table.filled):
        return None
    _, firsts, spectrum = np.unique(values[:, places], axis=0, return_index=True, return_inverse=True)
    if np.any(np.bincount(spectrum) != points):
        return None
    rows = np.argsort(firsts[spectrum], kind="stable").reshape(-1, points)
    return LongForm(x, places, rows) if np.all(values[rows, x] == values[rows[0], x]) else None
