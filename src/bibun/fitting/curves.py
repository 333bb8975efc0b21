"""`fit`: poses the problem, runs the solver, and makes the result."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.fitting import driver, formulas, implicit, joint, posing, robust, solver, starts
from bibun.fitting.calling import is_array
from bibun.fitting.inputs import is_on_card
from bibun.fitting.likelihoods import ORTHOGONAL
from bibun.fitting.origins import Origin, for_errors, result_of
from bibun.fitting.parameters import Function
from bibun.fitting.posing import Data, Request
from bibun.fitting.results import FitError, FitResult
from bibun.fitting.tasks import COST, STATUS, Solution, Task
from bibun.fitting.verifying import check_derivatives, verified


def fit(
    model: Function | str,
    x: Any,
    y: Any,
    start: Sequence[Any] | Mapping[str, Any] | np.ndarray | None = None,
    *,
    sigma: Any = None,
    absolute_sigma: bool = False,
    x_sigma: Any = None,
    noise: str = "normal",
    bounds: Any = None,
    fixed: Mapping[str, Any] | Sequence[str] | None = None,
    tied: Mapping[str, Function] | None = None,
    shared: Sequence[str] | str | None = None,
    loss: str = "linear",
    loss_scale: float | None = None,
    max_iterations: int = 10_000,
) -> Any:
    """Fit `model(x, a, b, ...)`, which is plain NumPy code or a formula such as "a*exp(-x/tau)", to `y`.

    `start` is a list, or a dict by name; values that are left out are searched for, and an array makes its parameter
    a vector. `x` may hold several predictors, one a row, and `y` may be complex. A 2-D `y` is a batch, one spectrum a
    row, and a starting or fixed value may then be one for each row. A batch on the GPU, as a Variable or a CuPy
    array, is fitted there; the result holds NumPy arrays. Points with NaN are left out.

    `sigma` is the standard deviation of each point, or their covariance matrix, and `x_sigma` that of each x. Errors
    are scaled by the reduced χ² unless `absolute_sigma`. `noise="poisson"` fits counts by their likelihood.

    `bounds` is `{"a": (0, None)}` or `(lower, upper)`. `fixed` is `{"a": 2.0}`, or names to hold at their starting
    values. `tied` is `{"b": lambda a: 2 * a}`. `loss` is "linear", "huber", "soft_l1", "cauchy" or "arctan", and
    residuals over `loss_scale` (in sigmas; by default found from the residuals) count as outliers.

    Returns a `FitResult`. With `shared`, the names of parameters that have one value for all the rows of `y`, or for
    lists of `x` and `y`, it is a `GlobalResult`. For data that are differentiated it is a `DifferentiableResult`.

    Raises `FitError` if the fit does not converge. In a batch, `result.converged` flags such rows instead.
    """
    function = formulas.parse(model) if isinstance(model, str) else model
    is_absolute = absolute_sigma or noise == "poisson"
    request = Request(function, start, is_absolute, bounds, fixed, tied or {}, loss, loss_scale, max_iterations, noise)
    held = fixed.values() if fixed is not None and hasattr(fixed, "values") else ()
    if implicit.is_differentiated(x, y, sigma, x_sigma, *held):
        if shared is not None or x_sigma is not None:
            raise TypeError("a fit with shared or x_sigma cannot be differentiated in its data; use bb.stop_gradient.")
        return implicit.DifferentiableResult(_fit_apart, request, x, y, sigma)
    if shared is None:
        return _fit_apart(request, x, y, sigma, x_sigma)
    return _fit_together(request, x, y, sigma, x_sigma, [shared] if isinstance(shared, str) else list(shared))


def _fit_apart(request: Request, x: Any, y: Any, sigma: Any, x_sigma: Any = None) -> FitResult:
    device = "cuda" if is_on_card(y) else "cpu"
    data = posing.data_of(x, y, sigma, x_sigma, request.noise)
    task = posing.task_of(request, data, data.y.shape[:-1])
    points = (
        np.count_nonzero(np.isfinite(task.y if sigma is None else task.y * task.weight))
        if task.y.ndim == 1
        else task.y.shape[1]
    )
    if points < len(task.model.free):
        _refuse_too_few(int(points), task)

    def run(tasks: list[Task]) -> tuple[FitResult, Task, Solution]:
        (task,), variance, curvature = tasks, None, 1.0
        if np.count_nonzero(np.isnan(task.settings)):
            task = starts.guess(task)
        if task.model.loss is None:
            solution = for_errors(task, verified(task, driver.solve(task, device)))
        else:
            solution, scatter = _solve_robustly(task, request.loss_scale, device)
            task, variance, curvature = task.scaled(scatter.scale), scatter.variance, scatter.curvature
        check_derivatives(task, solution.outcome[..., :COST])
        variance = 1.0 if request.absolute_sigma else variance
        return result_of(Origin(task, curvature), solution, data.dropped, variance, sigma is not None), task, solution

    result, task, solution = _by_any_means(run, [task], [data])
    if task.y.ndim == 1 and not result.converged:
        hint = _undefined_points(task) if solution.outcome[STATUS] == solver.UNDEFINED else ""
        raise FitError(f"the fit did not converge: {result.message}.{hint}", result)
    if data.likelihood is ORTHOGONAL and np.any(result.converged):
        _check_pointwise(result[int(result.converged.argmax())] if result.is_batch else result)
    return result


def _fit_together(request: Request, x: Any, y: Any, sigma: Any, x_sigma: Any, shared: list[str]) -> Any:
    if isinstance(y, list | tuple) and isinstance(x, list | tuple) and len(x) and np.ndim(x[0]):
        if len(x) != len(y):
            raise ValueError(f"x holds {len(x)} data sets but y holds {len(y)}; give one x for each y.")
        sets = zip(x, y, _for_each("sigma", sigma, len(y)), _for_each("x_sigma", x_sigma, len(y)), strict=True)
        data = [posing.data_of(*each, request.noise) for each in sets]
        if any(each.y.ndim > 1 for each in data) or len({(each.likelihood, each.is_complex) for each in data}) > 1:
            raise ValueError(
                "each data set in a list must be one spectrum, and all must have the same kind of y and errors."
            )
        first = posing.task_of(request, data[0], (len(y),))
        tasks = [
            Task(first.model, each.x, first.bounds, each.y, each.weight, settings, each.spread)
            for each, settings in zip(data, first.settings, strict=True)
        ]
    else:
        if isinstance(y, list | tuple) and len({np.shape(each) for each in y}) > 1:
            raise ValueError("the data sets in y differ in length, so x must be a list too, with one x for each.")
        data = [posing.data_of(x, y, sigma, x_sigma, request.noise)]
        if data[0].y.ndim != 2:
            raise ValueError("shared joins data sets; give y with one a row, or lists of x and y.")
        tasks = [posing.task_of(request, data[0], data[0].y.shape[:-1])]
    is_weighted = sigma is not None and not (isinstance(sigma, list | tuple) and sigma[0] is None)
    options = [each.dropped for each in data], is_weighted, request.absolute_sigma, request.loss_scale
    result = _by_any_means(lambda tasks: joint.fit_jointly(tasks, shared, *options), tasks, data)
    if data[0].likelihood is ORTHOGONAL:
        _check_pointwise(result[int(result.failed.argmin())])
    return result


def _for_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple) and np.ndim(given) == 0:
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} data sets; give a list with one for each.")
    if len({each is None for each in given}) > 1:
        raise ValueError(
            f"{name} is None for only some data sets, so they cannot be weighed together; give it for all."
        )
    return given


def _by_any_means(run: Callable[[list[Task]], Any], tasks: list[Task], data: list[Data]) -> Any:
    """With exact derivatives; or with difference quotients, if the model fails on those and not on plain numbers."""
    for at, each in enumerate(data):
        if each.mismatch is not None:
            posing.check_x(tasks[at], each.mismatch)
        if each.labelled is not None and posing.reads_labels(tasks[at], each.labelled):
            model = tasks[at].model.twin(compiles=False)
            tasks = [
                task._replace(model=model, x=task.x if own.labelled is None else own.labelled)
                for task, own in zip(tasks, data, strict=True)
            ]
            break
    try:
        return run(tasks)
    except (FitError, MemoryError):
        raise
    except Exception as error:
        obstacle = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    posing.try_plainly(tasks[0])
    return run([posing.with_quotients(task, obstacle) for task in tasks])


def _solve_robustly(task: Task, scale: float | None, device: str) -> tuple[Solution, robust.Scatter]:
    def solve(scale: Any, before: Solution | None) -> tuple[Solution, np.ndarray]:
        scaled = (task if before is None else task.starting(before.outcome[..., :COST])).scaled(scale)
        solution = driver.solve(scaled, device)
        solution = verified(scaled, solution) if before is None else solution
        return solution, task.scores(solution.outcome[..., :COST], solution.curve)

    assert task.model.loss is not None
    solution, scatter = robust.in_rounds(solve, task.y * task.weight, task.model.loss, scale, len(task.model.free))
    return solution._replace(inverse=solution.inverse * np.asarray(scatter.weight)[..., None, None]), scatter


def _check_pointwise(result: FitResult) -> None:
    """Each point's x is moved apart from the others, so its y must not depend on those."""
    spread, odd = result.origin.task.spread, np.arange(len(result.y)) % 2 == 1
    with np.errstate(all="ignore"):
        whole, part = (result.predict(result.x + 0.1 * spread * moved) - result.predict(result.x) for moved in (1, odd))
    if np.nanmax(np.abs(part - whole * odd)) > 1e-2 * np.nanmax(np.abs(whole)) + 1e-9 * np.nanmax(
        np.abs(result.fitted)
    ):
        raise ValueError(
            "x_sigma needs a model in which each y depends on its own x alone, but this one also reads the others, as "
            "x.mean() and a convolution do; compute such terms from a constant."
        )


def _undefined_points(task: Task) -> str:
    """A few points may be at fault and not the start, such as x = 0 in `np.sin(k * x) / x`."""
    bad = task.undefined_points()
    if not (0 < len(bad) < len(task.y) / 2 and is_array(task.x)):
        return ""
    return (
        f" That is so at only {len(bad)} of {len(task.y)} points, first at x = {task.predictors[..., bad[0]]}. If no "
        "start can help there, leave them out, or move them slightly (1e-12 for 0)."
    )


def _refuse_too_few(points: int, task: Task) -> None:
    count = len(task.model.free)
    raise ValueError(f"{points} usable points are too few for {count} free parameters; fix some, or add data.")
