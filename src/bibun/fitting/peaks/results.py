"""The result of `fit_peaks`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bibun.fitting import saving
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.peaks.background import cut_off
from bibun.fitting.peaks.baselines import Baseline
from bibun.fitting.peaks.model import PeakModel, measures
from bibun.fitting.peaks.saturation import saturated
from bibun.fitting.peaks.shapes import SHAPES
from bibun.fitting.results import FitResult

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
    shape: str = ""
    area_percent: float = np.nan
    """Its share of the area of the peaks that are listed."""
    area_percent_stderr: float = np.nan


@saving.loaded_as("peaks")
class PeakResult(FitResult):
    """A `FitResult` whose parameters are named `center1`, `height1`, ..., `baseline0`, ..."""

    @classmethod
    def failure(cls, x: np.ndarray, y: np.ndarray, message: str) -> "PeakResult":
        model = PeakModel([], Baseline("none", -1), 0.0, 1.0)
        nothing = Uncertainty(np.zeros((0, 0)))
        return cls([], np.zeros(0), nothing, x, y, None, np.nan * x, 0, False, message, 0, None, 0, [], [], model)

    @cached_property
    def peaks(self) -> list[Peak]:
        """Sorted by centre, without those below the threshold."""
        model = self._known_origin()
        if not model.shapes:
            return []
        values, slopes = measures(model.shapes, model.places, self.parameters)
        sizes = np.abs(values[:, 3])
        listed = sizes >= model.threshold / 100 * sizes.sum()
        whole, by_size = sizes[listed].sum() or np.nan, slopes[:, 3] * np.sign(values[:, 3:])
        shares = self.uncertainty.variance((by_size - sizes[:, None] / whole * by_size[listed].sum(axis=0)) / whole)
        errors = np.sqrt(self.uncertainty.variance(slopes.reshape(-1, len(self.names)))).reshape(-1, 4).tolist()
        own_errors, found = list(self.stderr.values()), []
        for at in np.flatnonzero(listed):
            shape, place = model.shapes[at], model.places[at]
            extras = dict(zip(shape.fields[3:], self.parameters[place][3:].tolist(), strict=True))
            named = dict(zip([*MEASURES, *extras], errors[at] + own_errors[place][3:], strict=True))
            center, height, fwhm, area = values[at].tolist()
            share = float(100 * sizes[at] / whole), float(100 * np.sqrt(shares[at]))
            found.append(Peak(center, height, fwhm, area, extras, named, shape.name, *share))
        return sorted(found, key=lambda peak: peak.center)

    @property
    def chosen(self) -> dict[str, str]:
        """The `shape`, `baseline` and `noise` of the fit, whether they were named or chosen from the data."""
        model = self._known_origin()
        shapes = ", ".join(dict.fromkeys(shape.name for shape in model.shapes))
        return {"shape": shapes, "baseline": model.baseline.name, "noise": model.noise}

    @property
    def spikes(self) -> np.ndarray:
        """Which points were left out as spikes."""
        return np.isin(np.arange(len(self.y)), self._known_origin().spikes)

    @property
    def at_bounds(self) -> list[str]:
        return [self.names[at] for at in self._known_origin().limited]

    @property
    def dead(self) -> np.ndarray:
        """Which points were left out as dead channels, at an end of the data."""
        known, dead = np.flatnonzero(np.isfinite(self.y)), np.zeros(len(self.y), dtype=bool)
        known = known[np.argsort(self.x[known], kind="stable")]
        dead[known] = cut_off(self.y[known])
        return dead & ~self.used

    @property
    def saturated(self) -> np.ndarray:
        """Which points were left out because they lie on a flat top."""
        known = np.flatnonzero(np.isfinite(self.y) & ~self.spikes & ~self.dead)
        known = known[np.argsort(self.x[known], kind="stable")]
        flat = np.zeros(len(self.y), dtype=bool)
        if not self.used[known].all():
            flat[known] = saturated(self.y[known]) | saturated(-self.y[known])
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
        # Where the shapes were chosen, every row has the columns of them all, so that spectra can share a table.
        model, rows = self._known_origin(), []
        shapes = SHAPES.values() if model.chose_shapes else model.shapes
        names = dict.fromkeys([*MEASURES, *(name for shape in shapes for name in shape.fields[3:])])
        for number, peak in enumerate(self.peaks, 1):
            values = vars(peak) | peak.extras
            row: dict[str, Any] = {"peak": number}
            for name in names:
                row |= {name: values.get(name, np.nan), f"{name}_stderr": peak.stderr.get(name, np.nan)}
            row |= {name: values[name] for name in ("area_percent", "area_percent_stderr", "shape")}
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
        if count := int(self.dead.sum()):
            report.notes.append(f"Left out as dead channels: {count} points at an end of the data.")
        if count := len(self.origin.spikes):
            places = ", ".join(f"{each:g}" for each in self.x[self.spikes][:6]) + ", ..." * (count > 6)
            report.notes.append(f"Left out as spikes: {count} point{'s' * (count > 1)}, at x = {places}.")
        return report

    def __reduce__(self) -> Any:
        own = next((shape.function for shape in self.origin.shapes if shape.function), None)
        return FitResult.from_json, (self.to_json(), own)
