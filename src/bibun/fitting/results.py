"""The result of a fit. Its statistics are computed when they are first asked for."""

import copy
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bibun.fitting import saving
from bibun.fitting.blocks import by_blocks
from bibun.fitting.calling import is_array
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.derivatives import Differentiate, derivatives, mended_derivatives, quotients
from bibun.fitting.inputs import as_floats
from bibun.fitting.parameters import argument_names, gathered, places_of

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


class Interval(NamedTuple):
    low: Any
    high: Any


class Statistics:
    """What follows from a fit's sums, whether it has one data set or many."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @property
    def reduced_chi_squared(self) -> Any:
        if isinstance(freedom := self.degrees_of_freedom, np.ndarray):
            return self.chi_squared / np.where(freedom > 0, freedom, np.nan)
        return self.chi_squared / freedom if freedom > 0 else np.nan * self.chi_squared

    @property
    def deviance(self) -> Any:
        """Twice the log-likelihood by which the fit falls short of a perfect one. It is the same as `chi_squared`."""
        return self.chi_squared

    @property
    def r_squared(self) -> Any:
        """1 - rss / `total_squares`."""
        with np.errstate(all="ignore"):
            return 1 - np.divide(self.rss, self.total_squares)

    @property
    def aic(self) -> Any:
        """n ln(χ²/n) + 2k, for n points and k free parameters. For counts, the deviance + 2k."""
        return self._misfit() + 2 * self.free

    @property
    def bic(self) -> Any:
        """The same with k ln n."""
        return self._misfit() + self.free * np.log(np.maximum(self.observations, 1))

    def _misfit(self) -> Any:
        if self.likelihood == "poisson":
            return self.chi_squared
        with np.errstate(all="ignore"):
            return self.observations * np.log(np.divide(self.chi_squared, self.observations))

    def __repr__(self) -> str:
        from bibun.fitting import reports

        return reports.as_text(self.report())

    def _repr_html_(self) -> str:
        from bibun.fitting import reports

        return reports.as_html(self.report())


@saving.loaded_as("curve")
@dataclass(eq=False, repr=False)
class FitResult(Statistics):
    """For a batch, each number becomes an array with one entry a spectrum, and `result[i]` is one spectrum's result."""

    names: list[str]
    parameters: np.ndarray
    """The values as an array, in the order of `names`."""
    unscaled: Uncertainty
    x: Any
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
    likelihood: str = "normal"
    """Or "poisson", "correlated" for a covariance matrix, or "orthogonal" for errors in x."""
    scores: np.ndarray | None = None
    """The standardized residuals whose squares add up to `chi_squared`, where those are not `residuals * weight`."""
    obstacle: str | None = None
    """Why the model could not be differentiated, if the fit took difference quotients."""
    formula: str | None = None
    pooled_freedom: int | None = None
    """The degrees of freedom of the global fit of which this is a part."""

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
        scale = self.scale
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
        variances = self.covariance.diagonal(0, -2, -1).T
        return [name for name, each in zip(self.names, variances, strict=True) if np.isinf(each).any()]

    @property
    def at_bounds(self) -> list[str]:
        """The parameters that ended on a bound; for a batch, in any row."""
        if self.bounds is None:
            return []
        free = [
            (name, each)
            for name, each in zip(self.names, self.parameters.T, strict=True)
            if name not in self.fixed + self.tied
        ]
        return [name for (name, each), pair in zip(free, self.bounds.T, strict=True) if np.isin(each, pair).any()]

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
    def observations(self) -> Any:
        """The points, of which a complex one counts twice."""
        return self.points * (1 + (self.y.dtype.kind == "c"))

    @property
    def omitted(self) -> Any:
        """How many points were left out for lack of an x, a y or a sigma."""
        return self.y.shape[-1] - self.points + self.without_x

    @property
    def rss(self) -> Any:
        """The unweighted sum of squared residuals."""
        return self._sum_of_squares(np.where(self.used, np.abs(self.residuals), 0))

    @property
    def chi_squared(self) -> Any:
        """The weighted sum of squared residuals; for counts, the deviance."""
        if self.scores is not None:
            squares = np.nansum(np.square(self.scores), axis=-1)
            return np.where(self.converged, squares, np.nan) if self.is_batch else float(squares)
        if self.is_batch:
            weight = np.ones(1) if self.weight is None else self.weight
            return np.where(self.converged, by_blocks(_chi_squared, self.y, self.fitted, weight), np.nan)
        return self._sum_of_squares(self.residuals if self.weight is None else self.residuals * self.weight)

    @property
    def degrees_of_freedom(self) -> Any:
        blind = self.unscaled.blind
        return self.observations - self.free + (0 if blind is None else blind.any(axis=-1).sum(axis=-1))

    @property
    def total_squares(self) -> Any:
        """The sum of squares of y about its mean, unweighted."""
        y = np.where(self.used, self.y, 0)
        return self._sum_of_squares(
            np.abs(y - y.sum(axis=-1, keepdims=True) / np.maximum(self.used.sum(axis=-1, keepdims=True), 1)) * self.used
        )

    @property
    def scale(self) -> Any:
        """What the covariance is scaled by: the reduced χ², or 1 where the errors of y are known."""
        return self.reduced_chi_squared if self.variance is None else self.variance

    def predict(self, x: Any = None) -> np.ndarray:
        """The fitted model at `x`, or at the data's own x."""
        if x is None:
            return self.fitted.copy()
        if self.is_batch:
            return np.stack([self[at].predict(x) for at in range(len(self.y))])
        return np.array(self._curve(self._as_x(x), list(self.parameters)))

    def band(self, x: Any = None, level: float = 0.95, *, prediction: bool = False, sigma: Any = None) -> Band:
        """The confidence band of the fitted curve, at `x` or the data's own. A complex curve has one for each part.

        With `prediction` it is the band for new measurements. A new `x` needs `sigma`, if the data's varied.
        """
        reach = self._reach(level)
        if sigma is not None and not prediction:
            raise ValueError("sigma is the error of new measurements, so it needs prediction=True.")
        if sigma is not None and self.likelihood == "poisson":
            raise ValueError("new counts have the errors that their expected values give them; leave out sigma.")
        if sigma is None and prediction and self.likelihood == "orthogonal":
            raise ValueError(
                "these data scatter through their errors in x too; give sigma, the whole scatter of a new y at its x."
            )
        if self.is_batch:
            rows = (self[at].band(x, level, prediction=prediction, sigma=sigma) for at in range(len(self.y)))
            return Band(*map(np.stack, zip(*rows, strict=True)))
        at = self.x if x is None else self._as_x(x)
        value, error = self._propagate(lambda values: self._curve(at, values), quotients if self.obstacle else None)
        if prediction and self.likelihood == "poisson":
            return _counted_band(value, error, level)
        if prediction:
            noise = self._new_sigma(sigma, x is None) * np.sqrt(self.scale)
            imaginary = 1j * np.hypot(error.imag, noise.imag if np.iscomplexobj(noise) else noise)
            error = np.hypot(error.real, noise.real) + (imaginary if np.iscomplexobj(error) else 0)
        return Band(value - reach * error, value + reach * error)

    def interval(self, name: str, level: float = 0.95) -> Interval:
        """A parameter's profile interval: its values at which the best fit of the others is not significantly worse.

        The test is by F where the errors are scaled, and else by χ². An end that the data do not set is the parameter's
        bound, or infinite.
        """
        reach, place = self._reach(level), places_of(self.names).get(name)
        if self.is_batch or isinstance(place, slice):
            rows = (self[at] for at in range(len(self.y))) if self.is_batch else [self]
            names = [name] if self.is_batch else self.names[place]  # type: ignore[index]
            return Interval(
                *map(np.array, zip(*(row.interval(each, level) for row in rows for each in names), strict=True))
            )
        if name not in self.names:
            raise ValueError(f"no parameter is named {name!r}; they are {', '.join(self.names)}.")
        if name in self.tied:
            raise ValueError(f"{name} is tied; free it and tie another to it, or use result.stderr[{name!r}].")
        if name in self.fixed or not self.converged:
            return Interval(*[self.parameters[self.names.index(name)].item() if self.converged else math.nan] * 2)
        return Interval(*self._known_origin().interval(self, name, reach))

    def sample(
        self,
        draws: int = 1000,
        warmup: int = 1000,
        chains: int = 4,
        *,
        seed: Any = None,
        target_accept: float = 0.8,
        max_depth: int = 10,
    ) -> Any:
        """The parameters' posterior, by `bb.sample`, under priors that are flat within their bounds.

        Where the errors are scaled, the size of the noise is unknown too, and is integrated out.
        """
        from bibun.fitting.posteriors import posterior_of  # Most fits never need the sampler.

        task = getattr(self._single("sample")._known_origin(), "task", None)
        return posterior_of(self, task, (draws, warmup, chains, seed, target_accept, max_depth)).checked()

    def arguments_of(self, function: Callable[..., Any]) -> list[str]:
        """The names of the parameters that a function takes."""
        return argument_names(function, list(places_of(self.names)), "the function")

    def propagate(self, function: Callable[..., Any]) -> Estimate:
        """The value and standard error of a function of parameters, taken by name: `lambda a, b: a / b`."""
        wanted, places = self.arguments_of(function), places_of(self.names)
        if self.is_batch:
            rows = (self[at].propagate(function) for at in range(len(self.y)))
            return Estimate(*map(np.array, zip(*rows, strict=True)))
        return self._propagate(lambda values: function(**{name: gathered(values, places[name]) for name in wanted}))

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
        columns = zip(self.names, self.parameters.tolist(), np.sqrt(self.covariance.diagonal()).tolist(), strict=True)
        cells = [cell for name, value, error in columns for cell in ((name, value), (f"{name}_stderr", error))]
        row: dict[str, Any] = {}
        for key, value in [*cells, ("rss", self.rss if self.converged else math.nan)]:
            while key in row:  # A parameter may itself be named rss.
                key = f"fit {key}"
            row[key] = value
        return [row]

    def to_json(self) -> str:
        return json.dumps(saving.to_dict(self), allow_nan=False)

    @staticmethod
    def from_json(text: str | bytes, model: Callable[..., Any] | None = None) -> Any:
        """Load what `to_json` wrote. Code is not saved, so `predict` and `band` need a function as `model` again."""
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
            scores=None if self.scores is None else self.scores[at],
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

    def report(self) -> Any:
        from bibun.fitting import reports

        return reports.of_batch(self) if self.is_batch else reports.of_fit(self)

    def _by_name(self, array: np.ndarray) -> dict[str, Any]:
        places = places_of(self.names) if "[" in "".join(self.names) else None
        if places is None:
            return dict(zip(self.names, array.T.copy() if self.is_batch else array.tolist(), strict=True))
        return {
            name: each.copy() if (each := array[..., place]).ndim else float(each) for name, place in places.items()
        }

    def _sum_of_squares(self, residuals: np.ndarray) -> Any:
        if not self.is_batch and math.isfinite(total := residuals.dot(residuals)):  # No point was left out.
            return float(total)
        residuals = np.where(self.used, residuals, 0)
        if self.is_batch:
            return np.where(self.converged, np.einsum("ij,ij->i", residuals, residuals), np.nan)
        return float(residuals.dot(residuals))

    def _reach(self, level: float) -> Any:
        """In standard errors."""
        from scipy import special

        if not 0 < level < 1:
            raise ValueError(f"level is {level}, but must be a probability such as 0.95.")
        if type(self.variance) is float and self.variance == 1:
            return special.ndtri(0.5 + level / 2)
        return special.stdtrit(self.pooled_freedom or self.degrees_of_freedom, 0.5 + level / 2)

    def _new_sigma(self, sigma: Any, is_at_data: bool) -> np.ndarray:
        if sigma is not None or self.weight is None:
            return np.asarray(1.0 if sigma is None else sigma)
        own = 1 / self.weight.real + (1j / self.weight.imag if np.iscomplexobj(self.weight) else 0)
        if is_at_data:
            return own
        if len(distinct := np.unique(own[self.used])) > 1:
            raise ValueError("the data's sigma varies, so a prediction band at a new x needs the sigma there.")
        return distinct[0]

    def _propagate(self, function: Callable[..., Any], differentiate: Differentiate | None = None) -> Estimate:
        point = list(self.parameters)
        with np.errstate(all="ignore"):
            try:
                value, slopes = (differentiate or derivatives)(function, point)
                if differentiate is None and not all(np.isfinite(slope).all() for slope in slopes):
                    value, slopes = mended_derivatives(function, point)
            except TypeError:  # It cannot be differentiated.
                value, slopes = quotients(function, point)
        stacked = np.stack([np.broadcast_to(slope, np.shape(value)) for slope in slopes], axis=-1)

        def error(slopes: np.ndarray) -> np.ndarray:
            return np.sqrt(self.uncertainty.variance(slopes.reshape(-1, len(point))).reshape(np.shape(value)))

        errors = error(stacked.real) + 1j * error(stacked.imag) if np.iscomplexobj(value) else error(stacked)
        return Estimate(np.asarray(value)[()], errors[()])

    def _as_x(self, x: Any) -> Any:
        return as_floats("x", x) if is_array(self.x) else x

    def _curve(self, x: Any, values: Any) -> Any:
        curve = self._known_origin().curve(x, values)
        return curve if np.ndim(curve) or not is_array(x) else np.broadcast_to(curve, x.shape[-1:])

    def _known_origin(self) -> Any:
        if self.origin is None:
            raise ValueError("this result was loaded without its model; use FitResult.from_json(text, model).")
        return self.origin

    def _single(self, method: str) -> "FitResult":
        if self.is_batch:
            raise ValueError(f"this is a batch of {len(self.y)} spectra; choose one, as in result[0].{method}().")
        return self


def _counted_band(mean: np.ndarray, error: np.ndarray, level: float) -> Band:
    """Counts whose mean has a gamma distribution are negative binomial."""
    from scipy import stats

    mean = np.maximum(mean, 1e-12)
    shape = np.square(mean / np.maximum(error, 1e-4 * mean))
    return Band(*stats.nbinom.interval(level, shape, shape / (shape + mean)))


def _chi_squared(y: np.ndarray, fitted: np.ndarray, weight: np.ndarray) -> np.ndarray:
    residuals = np.where(np.isfinite(y * weight), (y - fitted) * weight, 0)
    return np.einsum("ij,ij->i", residuals, residuals)
