"""The result of a fit. Its statistics are computed when they are first asked for."""

import copy
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting import saving
from bibun.fitting.blocks import by_blocks
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.derivatives import derivatives, mended_derivatives
from bibun.fitting.inputs import as_floats
from bibun.fitting.parameters import argument_names

Path = str | os.PathLike[str]


class FitError(RuntimeError):
    """A fit did not converge. `result` is its last state."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class Estimate(NamedTuple):
    value: Any
    stderr: Any


class Band(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray


@saving.loaded_as("curve")
@dataclass(eq=False, repr=False)
class FitResult:
    """For a batch, each number becomes an array with one entry a spectrum, and `result[i]` is one spectrum's result."""

    names: list[str]
    parameters: np.ndarray
    """The values as an array, in the order of `names`."""
    unscaled: Uncertainty
    x: np.ndarray
    y: np.ndarray
    weight: np.ndarray | None
    """1 / sigma, if that was given."""
    fitted: np.ndarray
    """The model at `x`."""
    free: int
    converged: Any
    message: Any
    iterations: Any
    variance: Any
    """What scales the covariance, if not the reduced χ²."""
    without_x: int
    fixed: list[str]
    tied: list[str]
    origin: Any
    """The model and how it was fitted, or None for a result that was loaded without its model."""
    bounds: np.ndarray | None = None
    """The lower and the upper bounds of the free parameters."""
    held: dict[str, float] | None = None
    """The arguments that a short list of starting values left at their defaults."""

    @property
    def is_batch(self) -> bool:
        return self.y.ndim == 2

    @cached_property
    def values(self) -> dict[str, Any]:
        return self._by_name(self.parameters)

    @cached_property
    def stderr(self) -> dict[str, Any]:
        """Infinite for a parameter that the data cannot determine, and 0 for one that is fixed."""
        return self._by_name(np.sqrt(self.covariance.diagonal(0, -2, -1)))

    @cached_property
    def covariance(self) -> np.ndarray:
        finite, blind = self.uncertainty
        if blind is None:
            return finite
        unknown: Any = blind.any(axis=-2)
        pairs = unknown[..., :, None] | unknown[..., None, :]
        return np.where(pairs, np.where(np.eye(len(self.names)), np.inf, np.nan), finite)

    @cached_property
    def uncertainty(self) -> Uncertainty:
        scale = self.reduced_chi_squared if self.variance is None else self.variance
        if self.is_batch:
            scale = np.where(self.converged, scale, np.nan)[:, None, None]
        elif not self.converged:
            scale = np.nan
        return Uncertainty(self.unscaled.finite * scale, self.unscaled.blind)

    @property
    def correlation(self) -> np.ndarray:
        errors = np.sqrt(self.covariance.diagonal(0, -2, -1))
        with np.errstate(all="ignore"):
            return self.covariance / errors[..., :, None] / errors[..., None, :]

    @property
    def undetermined(self) -> list[str]:
        """The parameters that the data cannot determine; for a batch, in any row."""
        return [name for name, error in self.stderr.items() if np.isinf(error).any()]

    @property
    def at_bounds(self) -> list[str]:
        """The parameters that ended on a bound; for a batch, in any row."""
        if self.bounds is None:
            return []
        free = [name for name in self.names if name not in self.fixed + self.tied]
        return [name for name, pair in zip(free, self.bounds.T, strict=True) if np.isin(self.values[name], pair).any()]

    @property
    def residuals(self) -> np.ndarray:
        """The data minus the fit, in y's units."""
        return self.y - self.fitted

    @cached_property
    def used(self) -> np.ndarray:
        return np.isfinite(self.y if self.weight is None else self.y * self.weight)

    @property
    def points(self) -> Any:
        if not self.is_batch:
            return int(np.count_nonzero(self.used))
        weight = np.ones(1) if self.weight is None else self.weight
        return by_blocks(lambda y, weight: np.isfinite(y * weight).sum(axis=1), self.y, weight)

    @property
    def omitted(self) -> Any:
        """How many points were left out for lack of an x, a y or a sigma."""
        return self.y.shape[-1] - self.points + self.without_x

    @property
    def rss(self) -> Any:
        """The unweighted sum of squared residuals."""
        return self._sum_of_squares(np.where(self.used, self.residuals, 0))

    @property
    def chi_squared(self) -> Any:
        if self.is_batch:
            weight = np.ones(1) if self.weight is None else self.weight
            return np.where(self.converged, by_blocks(_chi_squared, self.y, self.fitted, weight), np.nan)
        return self._sum_of_squares(self.residuals if self.weight is None else self.residuals * self.weight)

    @property
    def degrees_of_freedom(self) -> Any:
        blind = self.unscaled.blind
        return self.points - self.free + (0 if blind is None else blind.any(axis=-1).sum(axis=-1))

    @property
    def reduced_chi_squared(self) -> Any:
        freedom = self.degrees_of_freedom
        if self.is_batch:
            return self.chi_squared / np.where(freedom > 0, freedom, np.nan)
        return self.chi_squared / freedom if freedom > 0 else np.nan

    @property
    def aic(self) -> Any:
        """n ln(χ²/n) + 2k, for n points and k free parameters."""
        return self._deviance() + 2 * self.free

    @property
    def bic(self) -> Any:
        """n ln(χ²/n) + k ln n."""
        return self._deviance() + self.free * np.log(np.maximum(self.points, 1))

    def predict(self, x: Any = None) -> np.ndarray:
        """The fitted model at `x`, or at the data's own x."""
        if x is None:
            return self.fitted.copy()
        if self.is_batch:
            return np.stack([self[at].predict(x) for at in range(len(self.y))])
        return np.array(self._curve(as_floats("x", x), list(self.parameters)))

    def band(self, x: Any = None, level: float = 0.95) -> Band:
        """The confidence band of the fitted curve, at `x` or the data's own."""
        from scipy import special

        if not 0 < level < 1:
            raise ValueError(f"level is {level}, but must be a probability such as 0.95.")
        if self.is_batch:
            return Band(*map(np.stack, zip(*(self[at].band(x, level) for at in range(len(self.y))), strict=True)))
        x = self.x if x is None else as_floats("x", x)
        with np.errstate(all="ignore"):
            value, error = self._propagate(lambda values: self._curve(x, values))
            if not np.isfinite(error).all():
                value, error = self._propagate(lambda values: self._curve(x, values), mended_derivatives)
        absolute = isinstance(self.variance, float) and self.variance == 1
        reach = (
            special.ndtri(0.5 + level / 2) if absolute else special.stdtrit(self.degrees_of_freedom, 0.5 + level / 2)
        )
        return Band(value - reach * error, value + reach * error)

    def propagate(self, function: Callable[..., Any]) -> Estimate:
        """The value and standard error of a function of parameters, taken by name: `lambda a, b: a / b`."""
        wanted = argument_names(function, self.names, "the function")
        if self.is_batch:
            rows = (self[at].propagate(function) for at in range(len(self.y)))
            return Estimate(*map(np.array, zip(*rows, strict=True)))
        return self._propagate(lambda values: function(**{name: values[self.names.index(name)] for name in wanted}))

    def plot(
        self,
        path: Path | None = None,
        *,
        title: str = "",
        xlabel: str = "x",
        ylabel: str = "y",
        ax: Any = None,
        xscale: str | None = None,
        yscale: str = "linear",
        reverse_x: bool | None = None,
    ) -> Any:
        """A matplotlib figure of the data, the fit and the residuals. Given `ax`, the data and the fit go there.

        By default x is on a log scale where it is spread over decades, and is reversed where `xlabel` names a binding
        energy, an infrared wavenumber or a chemical shift.
        """
        from bibun.fitting import figures

        return figures.plot(self._single("plot"), path, title, xlabel, ylabel, ax, xscale, yscale, reverse_x)

    def animate(self, path: Path | None = None) -> Any:
        """A matplotlib animation of the path to convergence, saved if `path` names a .gif or .html file."""
        from bibun.fitting import figures

        curves = [self._curve(self.x, values) for values in self._single("animate")._known_origin().path()]
        return figures.animate(self, curves, path)

    def to_rows(self) -> list[dict[str, Any]]:
        """Rows for `pandas.DataFrame` or `csv.DictWriter`: one a spectrum, with each value and its standard error."""
        if self.is_batch:
            return [row for at in range(len(self.y)) for row in self[at].to_rows()]
        cells = [
            (name + end, part[name])
            for name in self.names
            for end, part in (("", self.values), ("_stderr", self.stderr))
        ]
        row: dict[str, Any] = {}
        for key, value in [*cells, ("rss", self.rss if self.converged else math.nan)]:
            while key in row:  # A parameter may itself be named rss.
                key = f"fit {key}"
            row[key] = value
        return [row]

    def to_json(self) -> str:
        return json.dumps(saving.to_dict(self), allow_nan=False)

    @staticmethod
    def from_json(text: str | bytes, model: Callable[..., Any] | None = None) -> "FitResult":
        """Load what `to_json` wrote. Code is not saved, so `predict` and `band` need the `model` again."""
        return saving.from_json(text, model)

    def __getitem__(self, at: int) -> "FitResult":
        if not self.is_batch:
            raise TypeError("this is the result of one spectrum; its parameters are in result.values[name].")
        finite, blind = self.unscaled
        return replace(
            self,
            parameters=self.parameters[at],
            unscaled=Uncertainty(finite[at], None if blind is None or not blind[at].any() else blind[at]),
            y=self.y[at],
            weight=self.weight if self.weight is None or self.weight.ndim == 1 else self.weight[at],
            fitted=self.fitted[at],
            converged=bool(self.converged[at]),
            message=self.message[at],
            iterations=int(self.iterations[at]),
            variance=self.variance[at] if np.ndim(self.variance) else self.variance,
            origin=self.origin and self.origin.row(at),
        )

    def __copy__(self) -> "FitResult":
        return replace(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "FitResult":
        """Unlike a pickle, a copy keeps the model."""
        own = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "origin"}
        return replace(self, **copy.deepcopy(own, memo))

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "origin": None}  # Compiled code and lambdas cannot be pickled.

    def __repr__(self) -> str:
        from bibun.fitting import reports

        return reports.as_text(self.report())

    def _repr_html_(self) -> str:
        from bibun.fitting import reports

        return reports.as_html(self.report())

    def report(self) -> Any:
        from bibun.fitting import reports

        return reports.of_batch(self) if self.is_batch else reports.of_fit(self)

    def _by_name(self, array: np.ndarray) -> dict[str, Any]:
        return dict(zip(self.names, array.T.copy() if self.is_batch else array.tolist(), strict=True))

    def _sum_of_squares(self, residuals: np.ndarray) -> Any:
        if not self.is_batch and math.isfinite(total := residuals.dot(residuals)):  # No point was left out.
            return float(total)
        residuals = np.where(self.used, residuals, 0)
        if self.is_batch:
            return np.where(self.converged, np.einsum("ij,ij->i", residuals, residuals), np.nan)
        return float(residuals.dot(residuals))

    def _deviance(self) -> Any:
        with np.errstate(all="ignore"):
            return self.points * np.log(np.divide(self.chi_squared, self.points))

    def _propagate(self, function: Callable[..., Any], differentiate: Callable[..., Any] = derivatives) -> Estimate:
        value, slopes = differentiate(function, list(self.parameters))
        stacked = np.stack([np.broadcast_to(slope, np.shape(value)) for slope in slopes], axis=-1)
        variance = self.uncertainty.variance(stacked.reshape(-1, len(slopes))).reshape(np.shape(value))
        return Estimate(np.asarray(value)[()], np.sqrt(variance)[()])

    def _curve(self, x: np.ndarray, values: Any) -> Any:
        curve = self._known_origin().curve(x, values)
        return curve if np.ndim(curve) else np.broadcast_to(curve, x.shape[-1:])

    def _known_origin(self) -> Any:
        if self.origin is None:
            raise ValueError("this result was loaded without its model; use FitResult.from_json(text, model).")
        return self.origin

    def _single(self, method: str) -> "FitResult":
        if self.is_batch:
            raise ValueError(f"this is a batch of {len(self.y)} spectra; choose one, as in result[0].{method}().")
        return self


def _chi_squared(y: np.ndarray, fitted: np.ndarray, weight: np.ndarray) -> np.ndarray:
    residuals = np.where(np.isfinite(y * weight), (y - fitted) * weight, 0)
    return np.einsum("ij,ij->i", residuals, residuals)
