"""`fit_peaks`: scales the data, searches, makes the final fit, and returns to the user's units."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting import solver
from bibun.fitting.covariance import invert
from bibun.fitting.driver import REASONS
from bibun.fitting.inputs import as_floats, checked_data
from bibun.fitting.peaks import noise
from bibun.fitting.peaks.baselines import Baseline, baseline_for
from bibun.fitting.peaks.mixtures import MOST_NATIVE, Mixture, Window
from bibun.fitting.peaks.results import PeakModel, PeakResult
from bibun.fitting.peaks.saturation import cost_of_doubling, saturated
from bibun.fitting.peaks.search import Search, find
from bibun.fitting.peaks.shapes import Shape, shape_for
from bibun.fitting.results import FitError

MAX_PEAKS = 1000
_STEPS = 2000
_LEAST_RISE = 9  # In chi squared: three standard errors.


class Request(NamedTuple):
    shape: Shape
    baseline: Baseline
    peak_count: int | None
    centers: np.ndarray | None
    shared_width: bool
    spacings: np.ndarray | None
    dips: bool | None
    absolute_sigma: bool
    whole: tuple[np.ndarray, np.ndarray] | None = None
    """The spectrum's x and y, if only a range of it is fitted."""


def fit_peaks(
    x: Any,
    y: Any,
    shape: str | Callable[..., Any] = "pseudo_voigt",
    baseline: str | int | None = "linear",
    *,
    count: int | None = None,
    centers: Sequence[float] | None = None,
    x_range: tuple[float | None, float | None] | None = None,
    shared_width: bool = False,
    spacings: Sequence[float | None] | float | None = None,
    dips: bool | None = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
) -> Any:
    """Find the peaks in a spectrum, and fit them together with a baseline. Returns a `PeakResult`.

    `shape` is "gaussian", "lorentzian", "voigt", "pseudo_voigt", "emg" (an exponentially modified Gaussian), or a
    function `shape(x, center, width, ...)`. `baseline` is None, "constant", "linear", a polynomial's degree,
    "shirley" or "smooth".

    `count` or starting `centers` settle the number of peaks. `spacings` fixes the distances between neighbours, from
    low x to high, with None for those that are free. `dips` says whether the peaks point down; by default they do
    only where that is plain. `sigma` and `absolute_sigma` are as in `fit`.

    The points of a flat top, where the detector was saturated, are left out and marked in `result.saturated`.

    Raises `FitError` if the fit does not converge. A 2-D `y` gives a list of results, in which such a row has
    `converged` false.
    """
    x, y, weight, dropped = checked_data(x, y, sigma)
    if x.ndim != 1:
        raise ValueError(f"x has shape {x.shape}, but peaks lie along one axis; give a 1-D x.")
    whole_x, whole_y = x, y
    if x_range is not None:
        ends = np.array(x_range, dtype=float)
        if ends.shape != (2,):
            raise ValueError(f"x_range is {x_range}; give (low, high), with None for an open end.")
        low, high = np.sort(np.where(np.isnan(ends), [-np.inf, np.inf], ends))
        if not (inside := (x >= low) & (x <= high)).any():
            raise ValueError(f"no points lie between {low:g} and {high:g}; x runs from {x.min():g} to {x.max():g}.")
        x, y, weight = x[inside], y[..., inside], weight[..., inside]
    starts = None if centers is None else np.sort(as_floats("centers", centers).ravel())
    gaps = None if spacings is None else np.array(spacings, dtype=float).ravel()
    count = _count(count, starts, gaps)
    request = Request(shape_for(shape), baseline_for(baseline), count, starts, shared_width, gaps, dips, absolute_sigma)

    def separate(row: np.ndarray, weights: np.ndarray, whole: np.ndarray) -> PeakResult:
        asked = request._replace(whole=(whole_x, whole)) if len(whole) > len(row) else request
        return _separate(x, row, None if sigma is None else weights, dropped, asked)

    if y.ndim == 1:
        if not (result := separate(y, weight, whole_y)).converged:
            raise FitError(f"the fit did not converge: {result.message}.", result)
        return result
    results = []
    for row, weights, whole in zip(y, np.broadcast_to(weight, y.shape), whole_y, strict=True):
        try:
            results.append(separate(row, weights, whole))
        except ValueError as error:
            results.append(PeakResult.failure(x, row, str(error)))
    return results


def _count(count: Any, centers: np.ndarray | None, spacings: np.ndarray | None) -> int | None:
    if count is not None and not (isinstance(count, int | np.integer) and count >= 0):
        raise ValueError(f"count is {count!r}, but must be a whole number of peaks.")
    if spacings is not None and (np.any(spacings <= 0) or np.isinf(spacings).any()):
        raise ValueError(f"spacings are {spacings.tolist()}, but must be positive distances from low x to high.")
    counts = {"count": count, "centers": None if centers is None else len(centers)}
    counts["spacings"] = None if spacings is None else len(spacings) + 1
    given = {name: int(each) for name, each in counts.items() if each is not None}
    if len(set(given.values())) > 1:
        raise ValueError(f"the numbers of peaks disagree: {', '.join(f'{n} by {name}' for name, n in given.items())}.")
    if max(given.values(), default=0) > MAX_PEAKS:
        raise ValueError(
            f"{max(given.values())} peaks are more than the limit of {MAX_PEAKS}; fit ranges of x in turn."
        )
    return next(iter(given.values()), None)


def _separate(x: np.ndarray, y: np.ndarray, weight: np.ndarray | None, dropped: int, request: Request) -> PeakResult:
    shape, baseline = request.shape, request.baseline
    used = np.flatnonzero(np.isfinite(y if weight is None else y * weight))
    used = used[np.argsort(x[used], kind="stable")]
    levels = 2 if baseline.name == "shirley" else len(baseline.basis(np.zeros(1)))
    needed = max(request.peak_count or 1, 1) * len(shape.fields) + levels + 1
    if (distinct := len(np.unique(x[used]))) < needed:
        raise ValueError(f"{distinct} usable points are too few: these peaks and this baseline need at least {needed}.")
    low, high = x[used[[0, -1]]]
    if request.centers is not None and not np.all((request.centers >= low) & (request.centers <= high)):
        raise ValueError(f"the centers {request.centers.tolist()} must lie within the data, from {low:g} to {high:g}.")
    if request.spacings is not None and np.nansum(request.spacings) >= high - low:
        raise ValueError(f"the spacings add up to {np.nansum(request.spacings):g}, but x spans only {high - low:g}.")

    middle, span, height = (low + high) / 2, high - low, np.ptp(y[used]) or abs(y[used[0]]) or 1.0
    u, v = (x[used] - middle) / span, y[used] / height
    sigma = None if weight is None else 1 / weight[used]
    if noise.points_down(u, v, noise.noise_levels(v, sigma)) if request.dips is None else request.dips:
        height, v = -height, -v
    hidden = np.zeros(0)
    if (flat := saturated(v)).any() and len(np.unique(u[~flat])) >= needed:
        hidden = u[flat]
        weight = np.ones(len(y)) if weight is None else weight.copy()
        weight[used[flat]] = np.nan
        used, u, v, sigma = used[~flat], u[~flat], v[~flat], None if sigma is None else sigma[~flat]
    baseline = baseline.first_guess(u, v)
    centers = None if request.centers is None else (request.centers - middle) / span
    ceiling: Any = np.inf
    if request.whole is not None and sigma is None:
        ceiling = noise.ceiling(x[used], v, request.whole[0], request.whole[1] / height)
    found = _search(u, v, sigma, ceiling, baseline, request._replace(centers=centers))
    if len(found.peaks) > MAX_PEAKS:
        raise ValueError(f"there are {len(found.peaks)} peaks, over the limit of {MAX_PEAKS}; fit ranges of x in turn.")

    weights = np.ones(len(u)) if weight is None else weight[used]
    unit = np.median(weights)
    start, best, window, baseline, limits, ties = _finish(found, u, v, weights / unit, baseline, request, span)
    uncertainty = invert(window.gram(best, ties)[:-1, :-1], squared=True)
    peak_units = [height, span, span, *[1.0] * len(shape.extras)]
    units = np.append(np.tile(peak_units, len(best.peaks)), [height] * len(best.levels))
    mapping = (np.eye(len(units)) if ties is None else ties.T) * (units / (height * unit))[:, None]

    def in_units(mixture: Mixture) -> np.ndarray:
        values = mixture.point * units
        values[1 : mixture.peaks.size : len(shape.fields)] += middle
        return values

    def path() -> list[np.ndarray]:
        return [in_units(start), *(in_units(each) for each, _ in window.path(start, limits, ties, 60, 1e-8))]

    uncertainty = uncertainty.mapped(mapping)
    variance = (unit * height) ** -2 if request.absolute_sigma else best.cost / max(len(u) - mapping.shape[1], 1)
    for at, (_, center, width, *_) in enumerate(best.peaks):
        # Flanks alone leave a long, curved valley in the cost, which the curvature at its lowest point does not show.
        is_cut = np.any(np.abs(hidden - center) < width / 2)
        if is_cut and cost_of_doubling(window, best, limits, ties, at) < _LEAST_RISE * variance:
            sizes = [position for position, name in enumerate(shape.fields) if name != "center"]
            uncertainty = uncertainty.without([at * len(shape.fields) + position for position in sizes])
    model = PeakModel(shape, baseline, len(best.peaks), middle, span, path)
    model.limited = np.flatnonzero(np.isclose(best.peaks, limits, rtol=1e-9, atol=1e-12).any(axis=0)).tolist()
    values, converged = in_units(best), best.status == solver.CONVERGED
    message = (
        REASONS[best.status] if best.status != solver.EXHAUSTED else "the peaks were still moving; give their count"
    )
    return PeakResult(
        *(model.names, values, uncertainty, x, y, weight, model.curve(x, values), mapping.shape[1]),
        *(converged, message, best.steps, 1.0 if request.absolute_sigma else None, dropped, [], [], model),
    )


def _search(
    x: np.ndarray, y: np.ndarray, sigma: np.ndarray | None, ceiling: Any, baseline: Baseline, request: Request
) -> Mixture:
    def search_with(deviations: np.ndarray) -> tuple[Mixture, np.ndarray]:
        window = Window(x, y, 1 / deviations, baseline.basis(x), baseline.widest_peak)
        search = Search(window, penalty=3 * np.log(len(x)) + 6)
        if request.centers is not None and len(request.centers):
            found = search.from_centers(request.shape, request.centers)
        else:
            found = find(search, request.shape)
            found = found if request.peak_count is None else search.with_count(found, request.peak_count)
        return found, window.curve(found)

    found, curve = search_with(deviations := np.minimum(noise.noise_levels(y, sigma), ceiling))
    revised = np.minimum(noise.noise_levels(y, sigma, curve), ceiling)
    # Peaks only a few points wide were taken for noise, which may have hidden their neighbours.
    return search_with(revised)[0] if len(found.peaks) <= MOST_NATIVE and np.max(deviations / revised) > 1.5 else found


def _finish(
    found: Mixture, x: np.ndarray, y: np.ndarray, weight: np.ndarray, baseline: Baseline, request: Request, span: float
) -> tuple[Mixture, Mixture, Window, Baseline, np.ndarray, np.ndarray | None]:
    """The final fit, with the user's weights and constraints. It is repeated while it changes its own terms."""
    first = best = found
    for attempt in range(20):
        window = Window(x, y, weight, baseline.basis(x), baseline.widest_peak)
        order = np.argsort(best.peaks[:, 1])
        if request.peak_count is None:
            order = order[best.peaks[order, 0] > 0]
        start, ties = _constrained(best._replace(peaks=best.peaks[order]), request, span)
        if attempt == 0:
            first, limits = start, window.limits(start, nearby=ties is None)
        else:
            first, limits = first._replace(peaks=first.peaks[order]), limits[:, order]
        large = len(start.peaks) > MOST_NATIVE
        steps, tolerance = (300, 0.1 / len(x)) if large else (_STEPS, 1e-10 / len(x))
        if ties is None:
            best = window.fit(start, limits, steps, tolerance)
        else:
            best = window.fit_tied(start, limits, ties, steps, tolerance)
        if best.status == solver.EXHAUSTED:  # It may be creeping along a valley by amounts far below its errors.
            best = window.fit_tied(best, limits, ties, 50, 0.1 / len(x))
        settled: Any = np.all(np.diff(best.peaks[:, 1]) >= 0) and (
            request.peak_count is not None or best.peaks[:, 0].all()
        )
        if baseline.name == "shirley":
            following = baseline.under(x, best.shape.total(x, best.peaks))
            if np.abs(following.step - baseline.step).max() > (1e-3 if large else 1e-6) and attempt < 19:
                baseline, settled = following, False
        if settled:
            break
    return first, best, window, baseline, limits, ties


def _constrained(mixture: Mixture, request: Request, span: float) -> tuple[Mixture, np.ndarray | None]:
    """The nearest mixture that obeys the shared width and the spacings, and the ties that keep it so."""
    peaks, groups = mixture.peaks.copy(), np.arange(len(mixture.point))
    if len(peaks) < 2 or not (request.shared_width or request.spacings is not None):
        return mixture, None
    leaders, trust = groups[: peaks.size].reshape(peaks.shape), peaks[:, 0] + 1e-9
    if request.shared_width:
        peaks[:, 2:], leaders[:, 2:] = np.average(peaks[:, 2:], axis=0, weights=trust), leaders[0, 2:]
    if request.spacings is not None:
        offsets = np.append(0, np.cumsum(np.nan_to_num(request.spacings))) / span
        for chain in np.split(np.arange(len(peaks)), np.flatnonzero(np.isnan(request.spacings)) + 1):
            shift = np.average(peaks[chain, 1] - offsets[chain], weights=trust[chain] ** 2)
            peaks[chain, 1], leaders[chain, 1] = offsets[chain] + shift, leaders[chain[0], 1]
    return mixture._replace(peaks=peaks), (np.unique(groups)[:, None] == groups).astype(float)
