"""`fit`: checks what the user gave, runs the solver, and makes the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bibun.fitting import driver, solver
from bibun.fitting.covariance import Uncertainty
from bibun.fitting.derivatives import derivatives
from bibun.fitting.driver import COST, REASONS, STATUS, STEPS, Solution, Task
from bibun.fitting.inputs import as_floats, checked_data, is_on_card
from bibun.fitting.models import Model, model_for
from bibun.fitting.parameters import Function
from bibun.fitting.results import FitError, FitResult


def fit(
    model: Function,
    x: Any,
    y: Any,
    start: Sequence[Any] | Mapping[str, Any] | np.ndarray | None = None,
    *,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    fixed: Mapping[str, Any] | Sequence[str] | None = None,
    tied: Mapping[str, Function] | None = None,
    loss: str = "linear",
    loss_scale: float | None = None,
    max_iterations: int = 10_000,
) -> FitResult:
    """Fit `model(x, a, b, ...)`, which is plain NumPy code, to `y` by least squares.

    `start` is a list, or a dict by name; values that are left out are searched for. `x` may hold several predictors,
    one a row. A 2-D `y` is a batch, one spectrum a row, and a starting or fixed value may then be one for each row.
    A batch on the GPU, as a Variable or a CuPy array, is fitted there; the result holds NumPy arrays.
    Points with NaN are left out. Errors are scaled by the reduced χ² unless `absolute_sigma`.

    `bounds` is `{"a": (0, None)}` or `(lower, upper)`. `fixed` is `{"a": 2.0}`, or names to hold at their starting
    values. `tied` is `{"b": lambda a: 2 * a}`. `loss` is "linear", "huber", "soft_l1", "cauchy" or "arctan", and
    residuals over `loss_scale` (in sigmas; by default found from the residuals) count as outliers.

    Raises `FitError` if the fit does not converge. In a batch, `result.converged` flags such rows instead.
    """
    device = "cuda" if is_on_card(y) else "cpu"
    x, y, weight, dropped = checked_data(x, y, sigma)
    if not max_iterations >= 1:
        raise ValueError(f"max_iterations is {max_iterations}, but must be at least 1.")
    if loss_scale is not None and not 0 < loss_scale < np.inf:
        raise ValueError(f"loss_scale is {loss_scale}, but must be a positive number.")
    start = {} if start is None else [start] if isinstance(start, float | int) else start
    fixed = [fixed] if isinstance(fixed, str) else fixed or ()
    if type(start) is np.ndarray and start.ndim == 2 and y.ndim == 2:
        start = start.T  # One row of starting values for each spectrum.
    named = not isinstance(start, list | tuple | np.ndarray) and hasattr(start, "keys")
    given: Any = tuple(start.keys()) if named else len(start)  # type: ignore[union-attr]
    spec = model_for(model, given, tuple(fixed), tied or {}, loss)

    settings = np.empty((*y.shape[:-1], len(spec.names) + 2))
    settings[..., -2:] = max_iterations, np.inf if spec.loss is None else 1e150
    complete = _fill(settings[..., :-2], spec, start, fixed, named)
    task = Task(spec, x, spec.unbounded if bounds is None else _bounds(spec, bounds, settings), y, weight, settings)
    if y.shape[-1] < len(spec.free):
        _refuse_too_few(y.shape[-1], spec)
    if not complete:
        task = driver.guess(task._replace(settings=_with_scale(settings, y * weight)))

    variance = None
    if spec.loss is None:
        solution = driver.verified(task, driver.solve(task, device))
    else:
        solution, variance, task = driver.solve_robustly(task, loss_scale, device)
    result = _result(task, solution, dropped, 1.0 if absolute_sigma else variance, sigma is not None)
    if y.ndim == 1:
        if np.count_nonzero(np.isfinite(y if sigma is None else y * weight)) < len(spec.free):
            _refuse_too_few(int(result.points), spec)
        if not result.converged:
            hint = _undefined_points(task) if solution.outcome[STATUS] == solver.UNDEFINED else ""
            raise FitError(f"the fit did not converge: {result.message}.{hint}", result)
    return result


def _undefined_points(task: Task) -> str:
    """A few points may be at fault and not the start, such as x = 0 in `np.sin(k * x) / x`."""
    x, y, bad = task.x, task.y, task.undefined_points()
    if not 0 < len(bad) < len(y) / 2:
        return ""
    return (
        f" That is so at only {len(bad)} of {len(y)} points, first at x = {x[..., bad[0]]}. If no start can help "
        "there, leave them out, or move them slightly (1e-12 for 0)."
    )


def _refuse_too_few(points: int, spec: Model) -> None:
    raise ValueError(f"{points} usable points are too few for {len(spec.free)} free parameters; fix some, or add data.")


def _with_scale(settings: np.ndarray, weighted: np.ndarray) -> np.ndarray:
    """The search for a start measures outliers against the data's own range."""
    settings[..., -1] = np.fmax(np.fmax.reduce(weighted, axis=-1) - np.fmin.reduce(weighted, axis=-1), 1e-150)
    return settings


def _fill(values: np.ndarray, spec: Model, start: Any, fixed: Any, named: bool) -> bool:
    """Write the starting and fixed values, with NaN for those to search for. Returns whether there are none such."""
    if not (named or fixed or spec.tied) and values.ndim == 1:
        values[:] = start
        if np.isfinite(values).all():
            return True
    chosen = {**spec.defaults, **(dict(start) if named else dict(zip(spec.names, start, strict=True)))}
    spec.check_names("start", start.keys() if named else ())
    chosen |= {**(fixed if isinstance(fixed, Mapping) else {}), **dict.fromkeys(spec.tied, 0.0)}
    for at, name in enumerate(spec.names):
        if chosen.get(name) is None:
            if name in spec.fixed:
                raise ValueError(f"{name} is fixed but has no value; write fixed={{{name!r}: value}}.")
            values[..., at] = np.nan
            continue
        value = as_floats(f"the start of {name}", chosen[name])
        if value.shape not in ((), values.shape[:-1]):
            raise ValueError(f"the start of {name} has shape {value.shape}; give a number, or one for each spectrum.")
        if value.ndim == 0 and not np.isfinite(value):
            raise ValueError(f"the start of {name} is {value}; give a finite number, or leave it out.")
        values[..., at] = value
    return not np.isnan(values[..., spec.free]).any()


def _bounds(spec: Model, bounds: Any, settings: np.ndarray) -> np.ndarray:
    names = spec.names
    if not isinstance(bounds, Mapping):
        try:
            sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
            lower, upper = (np.broadcast_to(np.array(side, dtype=float), len(names)) for side in sides)
        except (TypeError, ValueError):
            raise ValueError(
                f"bounds must be {{name: (lower, upper)}}, or (lower, upper) with 1 or {len(names)} values in each."
            ) from None
        bounds = {name: (lower[at], upper[at]) for at, name in enumerate(names) if name not in spec.tied}
    spec.check_names("bounds", bounds)
    limits = np.repeat([[-np.inf], [np.inf]], len(names), axis=1)
    for name, pair in bounds.items():
        at, sides = names.index(name), np.array(pair, dtype=float)
        if name in spec.tied:
            raise ValueError(f"{name} is tied, so it cannot have bounds; bound the parameters that it follows.")
        if sides.shape != (2,) or sides[0] >= sides[1]:
            raise ValueError(f"the bounds of {name} are {pair}; give (lower, upper) with lower < upper, or fix it.")
        limits[:, at] = low, high = np.where(np.isnan(sides), limits[:, at], sides)
        values = np.atleast_1d(settings[..., at])
        if len(outside := values[(values < low) | (values > high)]):
            raise ValueError(f"the start of {name}, {outside[0]:g}, is outside its bounds ({low:g}, {high:g}).")
    return np.ascontiguousarray(limits[:, spec.free])


class _Origin:
    """What a result asks of the fit that made it."""

    def __init__(self, task: Task) -> None:
        self.task, self.curve = task, task.model.curve

    def row(self, at: int) -> "_Origin":
        return _Origin(self.task.row(at))

    def path(self) -> list[Any]:
        task = self.task.mended()
        points = {state.point.tobytes(): state.point for state in driver.steps(task)}
        return [task.model.complete(list(point), task.settings) for point in points.values()]


def _result(task: Task, solution: Solution, dropped: int, variance: Any, weighted: bool) -> FitResult:
    spec, outcome = task.model, solution.outcome
    values, curve, uncertainty = outcome[..., :COST], solution.curve, Uncertainty(solution.inverse, solution.blind)
    if len(spec.free) < len(spec.names):
        shape, held = outcome.shape[:-1], task.settings.T
        values, slopes = derivatives(
            lambda point: np.stack([np.broadcast_to(each, shape) for each in spec.complete(point, held)], axis=-1),
            list(values.T),
        )
        uncertainty = uncertainty.mapped(np.stack(slopes, axis=-1))
    if outcome.ndim == 1:
        steps, status, _ = outcome[STEPS:].tolist()
        steps, converged, message = int(steps), status == solver.CONVERGED, REASONS[status]
    else:
        steps, converged = outcome[:, STEPS].astype(int), outcome[:, STATUS] == solver.CONVERGED
        message = [REASONS[status] for status in outcome[:, STATUS].tolist()]  # type: ignore[assignment]
        values = np.where(converged[:, None], values, np.nan)
        curve[~converged] = np.nan
    return FitResult(
        *(spec.names, values, uncertainty, task.x, task.y, task.weight if weighted else None, curve, len(spec.free)),
        *(converged, message, steps, variance, dropped, spec.fixed, list(spec.tied), _Origin(task)),
        bounds=task.bounds,
        held=spec.held,
    )
