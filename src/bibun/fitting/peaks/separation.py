"""`fit_peaks`: checks what the user gave, scales the data, searches, and returns to the user's units."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.display.progress import progress
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.inputs import as_floats, checked_data, within
from bibun.fitting.peaks import noise
from bibun.fitting.peaks.background import cut_off
from bibun.fitting.peaks.baselines import Baseline, baseline_for
from bibun.fitting.peaks.candidates import points_down
from bibun.fitting.peaks.constraints import Constraints, Units
from bibun.fitting.peaks.discovery import MAX_PEAKS, Spectrum, at_centers, discover, with_missing
from bibun.fitting.peaks.finishing import Finished, finish
from bibun.fitting.peaks.maps import PeakMap, each_on_cores
from bibun.fitting.peaks.mixtures import Line, Mixture, point_of
from bibun.fitting.peaks.model import PeakModel
from bibun.fitting.peaks.results import PeakResult
from bibun.fitting.peaks.saturation import saturated
from bibun.fitting.peaks.shapes import SHAPES, Shape, shape_for
from bibun.fitting.results import FitError

ShapeChoice = str | Callable[..., Any]

_RULED_OUT = 25  # In χ²: five standard errors.
_SUNKEN = 2  # In standard deviations of the noise.


class Request(NamedTuple):
    shapes: list[ShapeChoice]
    """None for "auto", one for all the peaks, or one for each."""
    baseline: Baseline
    peak_count: int | None
    centers: np.ndarray | None
    constraints: Constraints
    dips: bool | None
    spikes: bool
    threshold: float
    absolute_sigma: bool


def fit_peaks(
    x: Any,
    y: Any,
    shape: ShapeChoice | Sequence[ShapeChoice] = "auto",
    baseline: str | int | None = "auto",
    *,
    count: int | None = None,
    centers: Sequence[float] | None = None,
    x_range: tuple[float | None, float | None] | None = None,
    shared_width: bool = False,
    spacings: Sequence[float | None] | float | None = None,
    ratios: Sequence[float | None] | float | None = None,
    fixed: Mapping[str, float] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    threshold: float = 0,
    dips: bool | None = None,
    spikes: bool = True,
    sigma: Any = None,
    absolute_sigma: bool = False,
) -> Any:
    """Find the peaks in a spectrum, and fit them together with a baseline. Returns a `PeakResult`.

    By default the line shapes, the baseline and the noise are chosen from the data, and `result.chosen` names them.
    Otherwise `shape` is "gaussian", "lorentzian", "voigt", "pseudo_voigt", "emg" (an exponentially modified Gaussian),
    "fronting_emg", "skewed", a function `shape(x, center, width, ...)`, or a list with one of these for each peak; and
    `baseline` is None, "constant", "linear", a polynomial's degree, "shirley" or "smooth".

    `count` or `centers` settle the number of peaks, which are numbered from low x to high. `spacings` fixes the
    distances between neighbours and `ratios` each area over the one before, with None for those that are free.
    `fixed` and `bounds` name a parameter of one peak or of all: `{"center1": 84.0}`, `{"fwhm": (0.5, 2)}`.
    Peaks with less than `threshold` per cent of the area are fitted but not listed. `dips` says whether all the peaks
    point down or all up; by default they may do either. `sigma` and `absolute_sigma` are as in `fit`.

    Spikes (unless `spikes` is false) and the points of a flat top, where the detector was saturated, are left out and
    marked in `result.spikes` and `result.saturated`.

    Raises `FitError` if the fit does not converge. A `y` with more axes holds spectra along its last one, and gives a
    `PeakMap`: a list of results, in which such a spectrum has `converged` false.
    """
    y = as_floats("y", y)
    layout = y.shape[:-1]
    if y.ndim > 2:
        sigma = sigma if np.ndim(sigma) < 2 else np.broadcast_to(sigma, y.shape).reshape(-1, y.shape[-1])
        y = y.reshape(-1, y.shape[-1])
    x, y, weight, dropped = checked_data(x, y, sigma)
    if x.ndim != 1:
        raise ValueError(f"x has shape {x.shape}, but peaks lie along one axis; give a 1-D x.")
    wholes: Any = [None] * len(np.atleast_2d(y))
    if x_range is not None:
        wholes = np.atleast_2d(y)[:, np.argsort(x, kind="stable")]
        inside = within(x, x_range)
        x, y, weight = x[inside], y[..., inside], weight[..., inside]
    if not 0 <= threshold < 100:
        raise ValueError(f"threshold is {threshold}, but must be a percentage of the peaks' area, from 0 to below 100.")
    starts = None if centers is None else np.sort(as_floats("centers", centers).ravel())
    gaps, shares = _between("spacings", spacings), _between("ratios", ratios)
    constraints = Constraints(shared_width, gaps, shares, dict(fixed or {}), dict(bounds or {}))
    shapes = _shapes(shape)
    count = _count(count, starts, constraints, len(shapes) if isinstance(shape, list | tuple) else None)
    under = baseline_for(baseline)
    request = Request(shapes, under, count, starts, constraints, dips, spikes, threshold, absolute_sigma)
    if absolute_sigma and sigma is None:
        sigma = 1.0

    if y.ndim == 1:
        with progress("Searching for peaks"):
            result = _separate(x, dropped, request, y, None if sigma is None else weight, wholes[0])
        if not result.converged:
            raise FitError(f"the fit did not converge: {result.message}.", result)
        return result
    weights = [None] * len(y) if sigma is None else np.broadcast_to(weight, y.shape)
    rows = list(zip(y, weights, wholes, strict=True))
    return PeakMap.of(each_on_cores(functools.partial(_separate_row, x, dropped, request), rows), layout)


def _shapes(choice: Any) -> list[ShapeChoice]:
    if isinstance(choice, str) and choice.lower() == "auto":
        return []
    choices = list(choice) if isinstance(choice, list | tuple) else [choice]
    if not choices or any(str(each).lower() == "auto" for each in choices):
        raise ValueError(f'shape is {choice!r}; name a shape for each peak, or give "auto" alone.')
    if len({shape for shape in map(shape_for, choices) if shape.function}) > 1:
        raise ValueError("shape holds several functions, but a result can keep only one; give it further parameters.")
    return choices


def _between(name: str, given: Any) -> np.ndarray | None:
    values = None if given is None else np.array(given, dtype=float).ravel()
    if values is not None and (np.any(values <= 0) or np.isinf(values).any()):
        raise ValueError(f"{name} are {values.tolist()}, but must be positive, and go from low x to high.")
    return values


def _count(count: Any, centers: np.ndarray | None, constraints: Constraints, shapes: int | None) -> int | None:
    if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
        raise ValueError(f"count is {count!r}, but must be a whole number of peaks.")
    counts = {"count": count, "centers": None if centers is None else len(centers), "shape": shapes}
    for name, between in {"spacings": constraints.spacings, "ratios": constraints.ratios}.items():
        counts[name] = None if between is None else len(between) + 1
    given = {name: int(each) for name, each in counts.items() if each is not None}
    if len(set(given.values())) > 1:
        raise ValueError(f"the numbers of peaks disagree: {', '.join(f'{n} by {name}' for name, n in given.items())}.")
    if max(given.values(), default=0) > MAX_PEAKS:
        raise ValueError(
            f"{max(given.values())} peaks are more than the limit of {MAX_PEAKS}; fit ranges of x in turn."
        )
    if not given and (numbered := [name for name in constraints.names if name[-1:].isdigit()]):
        raise ValueError(f"{numbered[0]} names one peak, so their number must be known; give count or centers.")
    return next(iter(given.values()), None)


def _separate_row(x: np.ndarray, dropped: int, request: Request, y: np.ndarray, weight: Any, whole: Any) -> PeakResult:
    try:
        return _separate(x, dropped, request, y, weight, whole)
    except ValueError as error:
        return PeakResult.failure(x, y, str(error))


def _separate(x: np.ndarray, dropped: int, request: Request, y: np.ndarray, weight: Any, whole: Any) -> PeakResult:
    shapes, baseline = [shape_for(each) for each in request.shapes], request.baseline
    used = np.flatnonzero(np.isfinite(y if weight is None else y * weight))
    used, dead = used[np.argsort(x[used], kind="stable")], used[:0]
    if baseline.name == "auto" and request.centers is None:
        dead = used[cut_off(y[used])]
        used = used[~np.isin(used, dead)]
    levels = 2 if baseline.name in ("auto", "shirley") else len(baseline.basis(np.zeros(1)))
    needed = max(request.peak_count or 1, 1) * max((len(shape.fields) for shape in shapes), default=4) + levels + 1
    if (distinct := len(np.unique(x[used]))) < needed:
        raise ValueError(f"{distinct} usable points are too few: these peaks and this baseline need at least {needed}.")
    low, high = x[used[[0, -1]]]
    if request.centers is not None and not np.all((request.centers >= low) & (request.centers <= high)):
        raise ValueError(f"the centers {request.centers.tolist()} must lie within the data, from {low:g} to {high:g}.")
    if (spacings := request.constraints.spacings) is not None and np.nansum(spacings) >= high - low:
        raise ValueError(f"the spacings add up to {np.nansum(spacings):g}, but x spans only {high - low:g}.")

    middle, span, height = (low + high) / 2, high - low, np.ptp(y[used]) or abs(y[used[0]]) or 1.0
    u, v = (x[used] - middle) / span, y[used] / height
    sigma = None if weight is None else 1 / (weight[used] * height)
    is_down = points_down(u, v, noise.estimate(v, sigma).effective) if request.dips is None else request.dips
    sign = -1.0 if is_down else 1.0
    units, v = Units(middle, span, sign * height), sign * v
    flat = saturated(v)
    flat &= len(np.unique(u[~flat])) >= needed
    whole = None if whole is None else whole[np.isfinite(whole)]
    is_white = noise.is_independent(y[used], whole)
    whole = None if whole is None else whole / height
    may_drop = request.peak_count is None
    may_reshape = not (shapes or request.constraints.shares_shapes or request.constraints.names)
    for choice in [baseline, *map(baseline_for, ["constant", None] if baseline.name == "auto" else [])]:
        spectrum = Spectrum(
            u, v, sigma, sign, choice.for_points(distinct).first_guess(u, v), flat, request.spikes, whole, is_white
        )
        lines, anchors = _search(spectrum, shapes, request, units)
        refit = functools.partial(
            finish,
            spectrum,
            constraints=request.constraints,
            units=units,
            anchors=anchors,
            may_drop=may_drop,
            may_reshape=may_reshape,
            absolute_sigma=request.absolute_sigma,
        )
        found = refit(lines)
        if _sunken_at(found) is None or max((line.width for line in found.best.lines), default=0) < 0.3:
            break  # Else a band fills the data, which say nothing of the baseline but that it is not negative.
    if baseline.name == "auto":
        found = _lifted(spectrum, found, refit)

    if weight is None and (np.ptp(spectrum.noise.deviation) or not spectrum.kept.all() or len(dead)):
        weight = np.ones(len(y))
        if np.ptp(spectrum.noise.deviation):
            weight[used[spectrum.kept]] = 1 / (spectrum.noise.deviation * height)
    if weight is not None:
        weight = weight.copy()
        weight[used[~spectrum.kept]] = weight[dead] = np.nan
    model, values, uncertainty = _in_units(found, units)
    model.noise = "as sigma gives it" if request.absolute_sigma else spectrum.noise.describe()
    model.spikes, model.threshold = sorted(used[spectrum.spikes].tolist()), request.threshold
    model.chose_shapes = not shapes
    message = "converged" if found.best.converged else "the peaks were still moving; give their count"
    return PeakResult(
        *(model.names, values, uncertainty, x, y, weight, model.curve(x, values), round(found.free)),
        *(found.best.converged, message, found.best.steps, 1.0, dropped, [], [], model),
    )


def _search(spectrum: Spectrum, shapes: list[Shape], request: Request, units: Units) -> tuple[list[Line], Any]:
    """The lines, in their final shapes; and if centres were given, the least and the greatest centre of each."""
    shape = shapes[0] if len(set(shapes)) == 1 else SHAPES["pseudo_voigt"]
    count = request.peak_count or 0
    centers = None if request.centers is None else (request.centers - units.middle) / units.span
    search, mixture = discover(spectrum, shape if shapes else None, request.dips is None, count, centers)
    search, mixture = with_missing(spectrum, search, mixture, count)
    anchors = None
    if request.centers is None and request.peak_count is not None:
        mixture = search.with_count(mixture, request.peak_count)
    if not shapes:
        mixture = search.with_common_shape(mixture)
        mixture = search.in_one_shape(mixture) if request.peak_count is None else mixture
    lines = sorted(mixture.lines, key=lambda line: line.center)
    if centers is not None:
        lines, reach = at_centers(search, mixture, centers)
        anchors = np.stack([centers - reach, centers + reach])
    if not shapes:
        # Ties need one shape, and "center" and "fwhm" are parameters only of a shape whose area is in closed form.
        is_mixed = request.constraints.shares_shapes and len({line.shape for line in lines}) > 1
        is_unnamed = request.constraints.names and any(line.shape.area is None for line in lines)
        shapes = [shape] if is_mixed or is_unnamed else [line.shape for line in lines]
    return [line.reshaped(shapes[at % len(shapes)]) for at, line in enumerate(lines)], anchors


def _sunken_at(found: Finished) -> float | None:
    """The x at which the baseline is lowest, if it is clearly negative there and the data never are."""
    window = found.window
    if np.min(window.y * window.weight) < -_SUNKEN:
        return None
    level = window.levels(found.best) @ window.baseline.basis(window.x)
    return float(window.x[level.argmin()]) if level.min() * window.weight.max() < -_SUNKEN else None


def _lifted(spectrum: Spectrum, found: Finished, refit: Callable[[Sequence[Line]], Finished]) -> Finished:
    """A spline can sink to cancel wings that are not there. It is held at 0, unless the data rule that out.

    Where the shapes are imperfect, only a fit that is worse as a whole does so.
    """
    most = found.best.cost * (1 if spectrum.is_exact else 1.5) + _RULED_OUT
    while len(spectrum.zeros) < 4 and (at := _sunken_at(found)) is not None:
        spectrum.zeros += (at,)
        if not ((trial := refit(found.best.lines)).best.converged and trial.best.cost < most):
            break
        found = trial
    return found


def _in_units(found: Finished, units: Units) -> tuple[PeakModel, np.ndarray, Uncertainty]:
    lines, window = found.best.lines, found.window
    factors, offsets = units.of(lines)

    def values(mixture: Mixture) -> np.ndarray:
        return np.append(point_of(mixture.lines) * factors + offsets, window.levels(mixture) * units.height)

    model = PeakModel([line.shape for line in lines], window.baseline, units.middle, units.span)
    model.steps = lambda: [values(each) for each in found.path()]
    is_limited = np.isclose(point_of(lines), found.limits, rtol=1e-9, atol=1e-12).any(axis=0)
    model.limited = np.flatnonzero(is_limited & found.ties.any(axis=0)).tolist()
    scales = np.append(factors, [units.height] * len(window.to_levels))
    return model, values(found.best), found.uncertainty.mapped(np.diag(scales))
