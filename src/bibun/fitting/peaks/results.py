"""The result of `fit_peaks`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from bibun.fitting.covariance import Uncertainty
from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.saturation import saturated
from bibun.fitting.peaks.shapes import SHAPES, Shape
from bibun.fitting.results import FitResult
from bibun.ops.primitive import Value

MEASURES = ("center", "height", "fwhm", "area")


@dataclass(frozen=True)
class Peak:
    center: float
    """Where its maximum is."""
    height: float
    """Above the baseline; negative for a dip."""
    fwhm: float
    """Its full width at half maximum."""
    area: float
    """Of the whole line, including any part beyond the data."""
    extras: dict[str, float]
    """The shape's own parameters, such as a pseudo-Voigt's Lorentzian `fraction`."""
    stderr: dict[str, float]
    """The standard error of each of these, by name."""


@dataclass(eq=False)
class PeakModel:
    """Peaks on a baseline, in the user's units. Its values are each peak's in turn, and then the baseline's."""

    shape: Shape
    baseline: Baseline
    count: int
    middle: float
    span: float
    steps: Callable[[], list[np.ndarray]] | None = None
    limited: list[int] = field(default_factory=list)
    """The positions of the values that ended on a bound."""

    @property
    def size(self) -> int:
        return self.count * len(self.shape.fields)

    @property
    def names(self) -> list[str]:
        peaks = [f"{name}{number + 1}" for number in range(self.count) for name in self.shape.fields]
        return peaks + [f"baseline{at}" for at in range(len(self.baseline.basis(np.zeros(1))))]

    def components(self, x: np.ndarray, values: Sequence[Value]) -> Any:
        each = len(self.shape.fields)
        return (self.shape.curve(x, values[at : at + each]) for at in range(0, self.size, each))

    def background(self, x: np.ndarray, values: Sequence[Value]) -> Value:
        basis = self.baseline.basis((np.ravel(x) - self.middle) / self.span)
        terms = (level * curve.reshape(np.shape(x)) for level, curve in zip(values[self.size :], basis, strict=True))
        return sum(terms, np.zeros(np.shape(x)))

    def curve(self, x: np.ndarray, values: Any) -> Value:
        return sum(self.components(x, values), self.background(x, values))

    def path(self) -> list[np.ndarray]:
        if self.steps is None:
            raise ValueError("a result that was loaded does not have the steps of its fit; fit again to animate it.")
        return self.steps()


class PeakResult(FitResult):
    """A `FitResult` whose parameters are named `center1`, `height1`, ..., `baseline0`, ..."""

    @classmethod
    def failure(cls, x: np.ndarray, y: np.ndarray, message: str) -> "PeakResult":
        model = PeakModel(SHAPES["gaussian"], Baseline("none", -1), 0, 0.0, 1.0)
        nothing = Uncertainty(np.zeros((0, 0)))
        return cls([], np.zeros(0), nothing, x, y, None, np.nan * x, 0, False, message, 0, None, 0, [], [], model)

    @cached_property
    def peaks(self) -> list[Peak]:
        """Sorted by centre."""
        model = self._known_origin()
        if not model.count:
            return []
        rows = self.parameters[: model.size].reshape(model.count, -1)
        values, slopes = model.shape.measure(rows)
        extras, (finite, blind), found = model.shape.fields[3:], self.uncertainty, []
        for at, row in enumerate(rows):
            own = slice(at * len(row), (at + 1) * len(row))
            uncertainty = Uncertainty(finite[own, own], None if blind is None else blind[:, own])
            errors = np.sqrt(uncertainty.variance(np.vstack([slopes[at], np.eye(len(row))[3:]]))).tolist()
            center, height, fwhm, area = values[at].tolist()
            named = dict(zip([*MEASURES, *extras], errors, strict=True))
            found.append(Peak(center, height, fwhm, area, dict(zip(extras, row[3:].tolist(), strict=True)), named))
        return sorted(found, key=lambda peak: peak.center)

    @property
    def at_bounds(self) -> list[str]:
        return [self.names[at] for at in self._known_origin().limited]

    @property
    def saturated(self) -> np.ndarray:
        """Which points were left out because they lie on a flat top."""
        known = np.flatnonzero(np.isfinite(self.y))
        known = known[np.argsort(self.x[known], kind="stable")]
        flat = np.zeros(len(self.y), dtype=bool)
        if not self.used[known].all():
            flat[known] = saturated(self.y[known] * (-1 if self.peaks and self.peaks[0].height < 0 else 1))
        return flat & ~self.used

    @property
    def baseline(self) -> np.ndarray:
        """The baseline at `x`."""
        return self._known_origin().background(self.x, self.parameters)

    @property
    def components(self) -> np.ndarray:
        """Each peak at `x`, without the baseline, one a row."""
        return np.reshape(list(self._known_origin().components(self.x, self.parameters)), (-1, len(self.x)))

    def to_rows(self) -> list[dict[str, Any]]:
        """Rows for `pandas.DataFrame` or `csv.DictWriter`: one a peak, with each measure and its standard error."""
        rows = []
        for number, peak in enumerate(self.peaks, 1):
            values = vars(peak) | peak.extras
            row: dict[str, Any] = {"peak": number}
            for name, error in peak.stderr.items():
                row |= {name: values[name], f"{name}_stderr": error}
            rows.append(row)
        return rows

    def report(self) -> Any:
        from bibun.fitting import reports

        report = reports.of_peaks(self)
        if len(flat := self.y[self.saturated]):
            report.notes.append(
                f"{len(flat)} saturated points, near y = {np.median(flat):g}, were left out. A peak there is"
                " known only from its flanks, so its height, width and area depend on the line shape."
            )
        return report

    def __reduce__(self) -> Any:
        return FitResult.from_json, (self.to_json(), self.origin.shape.function)
