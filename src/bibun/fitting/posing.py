"""Checks what the user gave to `fit`, and makes tasks of it."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bibun.fitting import likelihoods
from bibun.fitting.calling import is_array
from bibun.fitting.derivatives import quotients
from bibun.fitting.inputs import as_floats, checked_data, is_on_card
from bibun.fitting.models import Form, Model, model_for
from bibun.fitting.parameters import Function
from bibun.fitting.tasks import Task

_NUMBERS = {int, float, np.float64}


class Data(NamedTuple):
    x: Any
    y: np.ndarray
    weight: np.ndarray
    dropped: int
    """How many points had no x."""
    likelihood: likelihoods.Normal = likelihoods.NORMAL
    spread: np.ndarray | None = None
    is_complex: bool = False
    mismatch: ValueError | None = None
    """Why x does not have an entry for each point. That is no fault if the model makes a curve of it all the same."""
    labelled: Any = None
    """x as it was given, if that was not a plain array but a Series or the like."""


class Request(NamedTuple):
    """The options of `fit`."""

    model: Function
    start: Any
    absolute_sigma: bool
    bounds: Any
    fixed: Any
    tied: Mapping[str, Function]
    loss: str
    loss_scale: float | None
    max_iterations: int
    noise: str


def data_of(x: Any, y: Any, sigma: Any, x_sigma: Any, noise: str) -> Data:
    if noise not in ("normal", "poisson"):
        raise ValueError(f'noise is {noise!r}; choose "normal", or "poisson" for counts.')
    if noise == "poisson" and not (sigma is None and x_sigma is None):
        raise ValueError('noise="poisson" takes the errors from the expected counts; leave out sigma and x_sigma.')
    is_remote = type(y) is not np.ndarray and is_on_card(y)
    if not (is_remote or hasattr(y, "dtype")):
        y = _from_lists(y)
    if not is_remote and y.dtype.kind == "c":
        if noise == "poisson" or x_sigma is not None:
            raise ValueError('y is complex, but x_sigma and noise="poisson" are for a real y.')
        return _complex(x, y if np.ma.isMaskedArray(y) else np.asarray(y), sigma)
    if sigma is not None and _is_covariance(np.shape(sigma), np.shape(y)):
        if x_sigma is not None:
            raise ValueError("sigma is a covariance matrix, which x_sigma cannot be combined with; give its diagonal.")
        return _correlated(x, y, as_floats("sigma", sigma))
    if sigma is not None and y.ndim == 2 and np.shape(sigma) == y.shape == y.shape[::-1]:
        _refuse_ambiguous(as_floats("sigma", sigma))
    data = _plain(x, y, sigma)
    if x_sigma is not None:
        return _with_x_errors(data, x, sigma, as_floats("x_sigma", x_sigma))
    if noise == "normal":
        return data
    if (data.y < 0).any():
        raise ValueError(
            f'y goes down to {np.nanmin(data.y):g}, but noise="poisson" is for counts; fit the raw counts, with any '
            "background in the model."
        )
    return data._replace(likelihood=likelihoods.POISSON)


def _from_lists(y: Any) -> np.ndarray:
    try:
        array = np.ma.asarray(y)
    except ValueError:
        raise ValueError("the rows of y differ in length; fit them in turn, or together with shared=.") from None
    return array if array.dtype.kind == "c" else as_floats("y", array)


def _plain(x: Any, y: Any, sigma: Any) -> Data:
    try:
        data = Data(*checked_data(x, y, sigma))
    except ValueError as error:
        y = as_floats("y", y)
        x = as_floats("x", x) if isinstance(x, np.ndarray | list | tuple) else x
        if y.ndim not in (1, 2) or (is_array(x) and x.shape[-1:] in ((), y.shape[-1:])):
            raise
        return Data(x, *checked_data(np.zeros(y.shape[-1]), y, sigma)[1:], mismatch=error)
    if type(x) is np.ndarray or is_array(x) or isinstance(x, list | tuple) or is_on_card(x):
        return data
    return data._replace(labelled=x[_kept(x, data)] if data.dropped and np.ndim(x) == 1 else x)


def _complex(x: Any, y: Any, sigma: Any) -> Data:
    sigmas = (np.real(sigma), np.imag(sigma)) if np.iscomplexobj(sigma) else (sigma, sigma)
    real, imaginary = _plain(x, y.real, sigmas[0]), _plain(x, y.imag, sigmas[1])
    known = np.isfinite(real.y * real.weight + imaginary.y * imaginary.weight)
    return real._replace(
        y=np.concatenate([np.where(known, each.y, np.nan) for each in (real, imaginary)], axis=-1),
        weight=np.concatenate([real.weight, imaginary.weight], axis=-1),
        is_complex=True,
    )


def _is_covariance(shape: tuple[int, ...], data: tuple[int, ...]) -> bool:
    return shape == data[-1:] * 2 != data and shape[0] > 1


def _refuse_ambiguous(sigma: np.ndarray) -> None:
    if len(sigma) > 2 and np.allclose(sigma, sigma.T, atol=0) and np.linalg.eigvalsh(sigma)[0] > 1e-12 * sigma.max():
        raise ValueError(
            "y has as many rows as points, so sigma could be a covariance matrix or one error for each value; fit the "
            "rows in two batches."
        )


def _kept(x: Any, data: Data) -> Any:
    """Which of the points that were given have an x."""
    return np.isfinite(np.atleast_2d(as_floats("x", x))).all(axis=0).ravel() if data.dropped else slice(None)


def _correlated(x: Any, y: Any, covariance: np.ndarray) -> Data:
    from scipy import linalg

    with np.errstate(invalid="ignore"):
        data = _plain(x, y, np.sqrt(np.maximum(covariance.diagonal(), 0)))
    kept = _kept(x, data)
    used = np.isfinite(np.atleast_2d(data.y) * data.weight)
    if (used != used[0]).any():
        raise ValueError(
            "the rows of y lack different points, so one covariance matrix cannot serve; fit them in turn."
        )
    pairs, whitening = np.ix_(used[0], used[0]), np.zeros((used.shape[1],) * 2)
    correlation = (covariance[kept][:, kept] * data.weight * data.weight[:, None])[pairs]
    if not np.allclose(correlation, correlation.T, rtol=0, atol=1e-6):
        raise ValueError("sigma is a square matrix, so it is the covariance of y, but it is not finite and symmetric.")
    try:
        whitening[pairs] = linalg.solve_triangular(
            np.linalg.cholesky(correlation), np.eye(len(correlation)), lower=True
        )
    except np.linalg.LinAlgError:
        raise ValueError("sigma, as the covariance of y, is not positive definite; add to its diagonal.") from None
    return data._replace(likelihood=likelihoods.CORRELATED, spread=whitening)


def _with_x_errors(data: Data, x: Any, sigma: Any, x_sigma: np.ndarray) -> Data:
    if sigma is None:
        raise ValueError("x_sigma is weighed against the errors of y, so give sigma too.")
    if data.mismatch:
        raise data.mismatch
    shape = (*data.x.shape[:-1], data.x.shape[-1] + data.dropped)
    if x_sigma.shape not in ((), shape, (*shape[:-1], 1)):
        raise ValueError(
            f"x_sigma has shape {x_sigma.shape} but x has {shape}; give one per entry of x, a scalar, or a column with "
            "one per predictor."
        )
    spread = np.array(np.broadcast_to(x_sigma, shape)[..., _kept(x, data)], order="C")
    if (spread < 0).any():
        raise ValueError(f"x_sigma goes down to {np.nanmin(spread):g}, but must be 0 or more; NaN leaves a point out.")
    known = np.isfinite(spread)
    weight = np.where(np.atleast_2d(known).all(axis=0), data.weight, np.nan)
    return data._replace(weight=weight, likelihood=likelihoods.ORTHOGONAL, spread=np.where(known, spread, 0))


def task_of(request: Request, data: Data, rows: tuple[int, ...]) -> Task:
    """Its settings have one row for each of `rows`, with NaN for the starting values that are to be searched for.

    A start with an entry for each row is one number for each, unless the model works only with it as a vector.
    """
    task, start = _task_of(request, data, rows), request.start
    if not (rows and isinstance(start, Mapping | list | tuple)):
        return task
    pairs = dict(start if isinstance(start, Mapping) else enumerate(start))
    vectors = {key: [each] for key, each in pairs.items() if np.shape(each) == rows}
    if not vectors or _runs(task):
        return task
    pairs |= vectors
    other = _task_of(request._replace(start=pairs if isinstance(start, Mapping) else [*pairs.values()]), data, rows)
    return other if _runs(other) else task


def _runs(task: Task) -> bool:
    try:
        try_plainly(task._replace(y=np.atleast_2d(task.y)))
    except Exception:  # The fit will meet the same error, and raise it.
        return False
    return True


def _task_of(request: Request, data: Data, rows: tuple[int, ...]) -> Task:
    start, fixed = request.start, request.fixed
    if not request.max_iterations >= 1:
        raise ValueError(f"max_iterations is {request.max_iterations}, but must be at least 1.")
    if request.loss_scale is not None and not 0 < request.loss_scale < np.inf:
        raise ValueError(f"loss_scale is {request.loss_scale}, but must be a positive number.")
    if request.loss != "linear" and request.noise == "poisson":
        raise ValueError(f'loss={request.loss!r} is for normal noise; leave out it or noise="poisson".')
    start = {} if start is None else [start] if isinstance(start, float | int) else start
    fixed = [fixed] if isinstance(fixed, str) else fixed or ()
    if type(start) is np.ndarray and start.ndim == 2 and rows:
        start = start.T  # One row of starting values for each spectrum.
    named = not isinstance(start, list | tuple | np.ndarray) and hasattr(start, "keys")
    is_simple = not (named or fixed or rows or request.tied) and _are_finite_numbers(start)
    vectors = () if is_simple else _vectors(dict(start).items() if named else enumerate(start), rows)
    vectors += _vectors(fixed.items(), rows) if fixed and hasattr(fixed, "items") else ()
    given: Any = tuple(start.keys()) if named else len(start)
    form = Form(given, vectors, tuple(fixed), request.loss, data.likelihood, data.is_complex)
    model = model_for(request.model, request.tied, form)

    settings = np.empty((*rows, len(model.names) + 2))
    settings[..., -2:] = request.max_iterations, np.inf if model.loss is None else 1e150
    if is_simple:
        settings[:-2] = start
    else:
        _fill(settings[..., :-2], model, start, fixed, named)
    bounds = model.unbounded if request.bounds is None else _bounds(model, request.bounds, settings)
    if model.has_solver is None:
        model.look_for_solver(data.x)
    if not is_array(data.x):
        model = model.twin(compiles=False)
    return Task(model, data.x, bounds, data.y, data.weight, settings, data.spread)


def with_quotients(task: Task, obstacle: str) -> Task:
    return task._replace(model=task.model.twin(obstacle=obstacle, differentiate=quotients, compiles=False))


def try_plainly(task: Task) -> np.ndarray:
    """The model's curve for plain numbers at the start. Ones stand for the values that are not yet known."""
    task = with_quotients(task.row(0) if task.y.ndim == 2 else task, "a trial")
    start = task.settings[task.model.free]
    with np.errstate(all="ignore"):
        return task.curve(np.clip(np.where(np.isnan(start), 1, start), *task.bounds))


def reads_labels(task: Task, labelled: Any) -> bool:
    """Whether the model needs a Series itself, as `curve_fit` gives it: `x[0]` and `x.std()` differ for its values."""
    start = task.settings[..., task.model.free]
    task = task.starting(np.where(start == 0, np.nan, start))  # A factor of 0 would hide the difference.

    def curve(x: Any) -> np.ndarray | None:
        try:
            return try_plainly(task._replace(x=x))
        except Exception:  # It was written for another kind of x.
            return None

    if (plain := curve(task.x)) is None:
        is_needed = curve(copy.copy(labelled)) is not None
    else:  # In floats, since narrow types would differ by their rounding and overflow alone.
        wanted = curve(labelled.astype(float)) if hasattr(labelled, "astype") else None
        is_needed = wanted is not None and not np.allclose(plain, wanted, rtol=1e-12, atol=0, equal_nan=True)
    if is_needed and task.model.likelihood is likelihoods.ORTHOGONAL:
        raise ValueError(
            f"x_sigma moves x as a plain array, but the model needs a {type(labelled).__name__}; write it for "
            "np.asarray(x), and give that."
        )
    return is_needed


def check_x(task: Task, mismatch: ValueError) -> None:
    """Only the model can show whether an x that does not match y is a mistake."""
    try:
        try_plainly(task)
    except (ValueError, IndexError) as error:
        raise mismatch from error


def _vectors(values: Any, rows: tuple[int, ...]) -> tuple[tuple[Any, int], ...]:
    """The key and the length of each value that is an array, and not just one number a spectrum."""
    found: tuple[tuple[Any, int], ...] = ()
    for key, each in values:
        if hasattr(each, "__len__") and np.shape(each) not in ((), rows):
            found += ((key, np.shape(each)[-1]),)
    return found


def _are_finite_numbers(start: Any) -> bool:
    numbers = start.tolist() if type(start) is np.ndarray else start
    return {*map(type, numbers)} <= _NUMBERS and math.isfinite(sum(numbers))


def _fill(values: np.ndarray, model: Model, start: Any, fixed: Any, named: bool) -> None:
    values[...] = [
        0.0 if name in model.tied else model.defaults.get(name.partition("[")[0], np.nan) for name in model.names
    ]
    chosen = dict(start) if named else dict(zip(model.places, start, strict=True))
    for name, given in [*chosen.items(), *(fixed.items() if hasattr(fixed, "items") else ())]:
        positions = model.positions("start", name)
        if name in model.tied:
            continue
        if given is None:
            values[..., positions] = np.nan
            continue
        value, rows = as_floats(f"the start of {name}", given), values.shape[:-1]
        value = value[..., None] if value.shape in ((), rows) else value
        if value.shape[:-1] not in ((), rows, (1,) * len(rows)) or value.shape[-1] not in (1, len(positions)):
            raise ValueError(
                f"the start of {name} has shape {np.shape(given)}; give a number or a vector, or one for each spectrum."
            )
        if value.ndim == 1 and not np.isfinite(value).all():
            raise ValueError(f"the start of {name} is {given}; give a finite number, or leave it out.")
        values[..., positions] = value
    for name in model.fixed:
        if np.isnan(values[..., model.names.index(name)]).all():
            raise ValueError(f"{name} is fixed but has no value; write fixed={{{name!r}: value}}.")


def _bounds(model: Model, bounds: Any, settings: np.ndarray) -> np.ndarray:
    names = model.names
    if not isinstance(bounds, Mapping):
        try:
            sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
            lower, upper = (np.broadcast_to(np.array(side, dtype=float), len(names)) for side in sides)
        except (TypeError, ValueError):
            raise ValueError(
                f"bounds must be {{name: (lower, upper)}}, or (lower, upper) with 1 or {len(names)} values in each."
            ) from None
        bounds = {name: (lower[at], upper[at]) for at, name in enumerate(names) if name not in model.tied}
    limits = np.repeat([[-np.inf], [np.inf]], len(names), axis=1)
    for name, pair in bounds.items():
        positions = model.positions("bounds", name)
        if name in model.tied:
            raise ValueError(f"{name} is tied, so it cannot have bounds; bound the parameters that it follows.")
        try:
            sides = np.array([np.broadcast_to(np.array(side, dtype=float), len(positions)) for side in pair])
        except (TypeError, ValueError):
            sides = np.zeros(0)
        if len(sides) != 2 or (sides[0] >= sides[1]).any():
            raise ValueError(f"the bounds of {name} are {pair}; give (lower, upper) with lower < upper, or fix it.")
        limits[:, positions] = np.where(np.isnan(sides), limits[:, positions], sides)
    values = np.atleast_2d(settings)[:, :-2]
    for row, at in np.argwhere((values < limits[0]) | (values > limits[1]))[:1]:
        low, high = limits[:, at]
        raise ValueError(f"the start of {names[at]}, {values[row, at]:g}, is outside its bounds ({low:g}, {high:g}).")
    return np.ascontiguousarray(limits[:, model.free])
