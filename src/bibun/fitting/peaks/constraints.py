"""What the user knows of the peaks, as ties between their values and limits on them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting.peaks.mixtures import Line, places_of, point_of
from bibun.fitting.peaks.shapes import MEASURED, SHAPES


class Units(NamedTuple):
    """The search's x runs from -1/2 to 1/2, and its y spans 1, with the peaks pointing up."""

    middle: float
    span: float
    height: float

    def of(self, lines: Sequence[Line]) -> tuple[np.ndarray, np.ndarray]:
        """The factors and the offsets that take these lines' point to the user's units."""
        factors = np.ones(len(point_of(lines)))
        offsets = np.zeros(len(factors))
        for place in places_of(lines):
            factors[place[:3]], offsets[place[1]] = (self.height, self.span, self.span), self.middle
        return factors, offsets


class Constraints(NamedTuple):
    shared_width: bool
    spacings: np.ndarray | None
    ratios: np.ndarray | None
    fixed: Mapping[str, float]
    bounds: Mapping[str, Any]

    @property
    def shares_shapes(self) -> bool:
        return self.shared_width or self.ratios is not None

    @property
    def names(self) -> list[str]:
        return [*self.fixed, *self.bounds]

    def apply(
        self, lines: Sequence[Line], limits: np.ndarray, units: Units
    ) -> tuple[list[Line], np.ndarray, np.ndarray]:
        """The nearest lines that obey, their limits, and the directions in which they may move, one a row."""
        places, point, limits = places_of(lines), point_of(lines), limits.copy()
        # Each value is its leader's times a factor, plus an offset.
        leader, factor, offset = np.arange(len(point)), np.ones(len(point)), np.zeros(len(point))
        for at in range(1, len(lines)):
            before, own = places[at - 1], places[at]
            ratio = np.nan if self.ratios is None else self.ratios[at - 1]
            if self.shared_width or not np.isnan(ratio):
                if lines[at].shape is not lines[at - 1].shape:
                    raise ValueError(f"peaks {at} and {at + 1} share a width or an area ratio, so give them one shape.")
                leader[own[2:]] = leader[before[2:]]
            if not np.isnan(ratio):
                leader[own[0]], factor[own[0]] = leader[before[0]], factor[before[0]] * ratio
            if self.spacings is not None and not np.isnan(self.spacings[at - 1]):
                leader[own[1]] = leader[before[1]]
                offset[own[1]] = offset[before[1]] + self.spacings[at - 1] / units.span

        factors, offsets = units.of(lines)
        given = np.full_like(limits, np.inf) * [[-1], [1]]
        for name, pair in [*self.bounds.items(), *((name, (value, value)) for name, value in self.fixed.items())]:
            ends = np.array(pair, dtype=float)
            if ends.shape != (2,) or ends[0] > ends[1]:
                raise ValueError(f"the bounds of {name} are {pair}; give (lower, upper), with None for an open end.")
            for at in _positions(name, lines):
                scaled = ((ends - offsets[at]) / factors[at])[:: 1 if factors[at] > 0 else -1]
                # What the user gives replaces the search's own limit, and an open end leaves that as it is.
                limits[:, at] = np.where(np.isfinite(scaled), scaled, limits[:, at])
                given[:, at] = np.where(np.isfinite(scaled), scaled, given[:, at])

        trust = np.concatenate([[], *([line.height**2 + 1e-18] * len(line.values) for line in lines)])
        ties = []
        for group in (np.flatnonzero(leader == each) for each in np.unique(leader)):
            asked, allowed = ((each[:, group] - offset[group]) / factor[group] for each in (given, limits))
            if asked[0].max() > asked[1].min() + 1e-12:
                names = [name for name in self.names if set(_positions(name, lines)) & set(group)]
                raise ValueError(f"{' and '.join(names)} contradict the spacings, ratios or shared width; drop one.")
            value = np.average((point[group] - offset[group]) / factor[group], weights=trust[group])
            value = np.clip(np.clip(value, allowed[0].max(), allowed[1].min()), asked[0].max(), asked[1].min())
            point[group] = value * factor[group] + offset[group]
            if asked[0].max() < asked[1].min():
                ties.append(np.where(leader == leader[group[0]], factor, 0))
        lines = [Line(line.x, line.shape, point[place]) for line, place in zip(lines, places, strict=True)]
        return lines, limits, np.reshape(ties, (len(ties), len(point)))


def _positions(name: str, lines: Sequence[Line]) -> list[int]:
    """Those of "center2", or of every peak's for "center"."""
    field, number = re.fullmatch(r"(.*?)(\d*)", name, re.DOTALL).groups()  # type: ignore[union-attr]
    found = []
    for at, (line, place) in enumerate(zip(lines, places_of(lines), strict=True), 1):
        if number not in ("", str(at)):
            continue
        if field in line.shape.fields:
            found.append(int(place[line.shape.fields.index(field)]))
        elif field in MEASURED and line.shape is SHAPES["voigt"]:  # Its width is the full width to 0.02%.
            found.append(int(place[MEASURED.index(field)]))
        elif field in MEASURED:
            raise ValueError(
                f"{name} cannot be held, since the {field} of peak {at} ({line.shape.name}) depends on several of its"
                f" parameters; name one of {', '.join(line.shape.fields)}."
            )
    if lines and not found:
        fields = ", ".join(dict.fromkeys(each for line in lines for each in line.shape.fields))
        raise ValueError(
            f"no parameter is named {name!r}; the peaks have {fields}, alone for all or with a number from 1 to"
            f" {len(lines)}."
        )
    return found
