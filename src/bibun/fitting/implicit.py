"""Fits whose data are being differentiated.

The cost's gradient in the parameters is 0 at the optimum, whatever the data. By the implicit function theorem that
gives the optimum's derivatives, of any order, and none passes through the iteration.
"""

import contextvars
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.stopping import stop_gradient
from bibun.autodiff.variable import Variable
from bibun.custom.function import Function
from bibun.fitting import posing
from bibun.fitting.derivatives import derivatives
from bibun.fitting.inputs import is_on_card
from bibun.fitting.likelihoods import CORRELATED
from bibun.fitting.parameters import gathered
from bibun.fitting.results import FitResult
from bibun.fitting.tasks import Task
from bibun.ops.primitive import Value, Wrapper
from bibun.transforms.derivatives import vjp, vmap
from bibun.trees import tree_map

Fit = Callable[[posing.Request, Any, Any, Any], FitResult]


def is_differentiated(*given: Any) -> bool:
    for each in given:
        if each is None or type(each) is np.ndarray:
            continue
        if isinstance(each, (nesting.Transformed, Variable)) and getattr(each, "requires_grad", True):
            return not is_on_card(each)
    return False


class DifferentiableResult:
    """What `fit` returns for data that are being differentiated.

    `values`, `parameters`, `fitted`, `residuals`, `rss` and `predict` carry derivatives. `detach()` gives the
    `FitResult`, whose other attributes can also be read here where no transform is running.
    """

    def __init__(self, fit: Fit, request: posing.Request, x: Any, y: Any, sigma: Any) -> None:
        fixed = request.fixed if isinstance(request.fixed, Mapping) else {}
        self._given = {"x": x, "y": y, "sigma": sigma} | {f"fixed {name}": value for name, value in fixed.items()}
        self._fit, self._request = fit, request._replace(start=tree_map(_start, request.start))
        request, *data = self._arguments(tree_map(_stand_in, self._given))
        checked = posing.data_of(data[0], data[1], data[2], None, request.noise)
        self._task = task = posing.task_of(request, checked, checked.y.shape[:-1])
        if checked.dropped or checked.is_complex or checked.y.shape != np.shape(y):
            raise TypeError("to differentiate a fit, give a finite x, and a real y with one spectrum a row.")
        if task.model.loss is not None and request.loss_scale is None:
            raise TypeError("a scale that is found from the residuals cannot be differentiated; give loss_scale.")
        if checked.likelihood is CORRELATED and isinstance(sigma, Wrapper):
            raise TypeError("a fit cannot be differentiated in a covariance matrix; use bb.stop_gradient on it.")
        self._task = task if request.loss_scale is None else task.scaled(request.loss_scale)
        self._varying = {name: each for name, each in self._given.items() if isinstance(each, Wrapper)}
        self.names, point = task.model.names, _Optimum(self._solve, self._gradient)(self._varying)
        settings = self._with(self._varying).settings
        self._values = [each + 0 * point[..., 0] for each in task.model.complete(list(point.T), settings.T)]

    @property
    def parameters(self) -> Value:
        return np.stack(self._values, axis=-1)

    @property
    def values(self) -> dict[str, Value]:
        return {name: gathered(self._values, place) for name, place in self._task.model.places.items()}

    @property
    def fitted(self) -> Value:
        return self.predict()

    @property
    def residuals(self) -> Value:
        return self._with(self._varying).y - self.fitted

    @property
    def rss(self) -> Value:
        task = self._with(self._varying)
        return np.sum(np.square(np.where(np.isfinite(task.y * task.weight), self.residuals, 0)), axis=-1)

    def predict(self, x: Any = None) -> Value:
        task = self._with(self._varying)
        x = task.x if x is None else x if isinstance(x, Wrapper) else np.asarray(x, dtype=float)
        if task.y.ndim == 1:
            return task.model.curve(x, self._values)
        return vmap(lambda values: task.model.curve(x, list(values)))(self.parameters)

    def detach(self) -> FitResult:
        """The plain result, with its errors and statistics. No derivative passes through it."""
        return self._plain

    @cached_property
    def _plain(self) -> FitResult:
        return self._run({name: _values(each) for name, each in self._varying.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if any(each.level > 0 for each in self._varying.values()):
            raise AttributeError(
                f"a fit's values, parameters, fitted, residuals, rss and predict have derivatives, but not {name}; "
                f"result.detach().{name} gives it as a constant."
            )
        return getattr(self._plain, name)

    def __repr__(self) -> str:
        return repr(self._plain)

    def _arguments(self, given: dict[str, Any]) -> tuple[Any, ...]:
        fixed = {name.removeprefix("fixed "): each for name, each in given.items() if name.startswith("fixed ")}
        return self._request._replace(fixed=fixed or self._request.fixed), given["x"], given["y"], given["sigma"]

    def _solve(self, varying: dict[str, Any]) -> np.ndarray:
        return self._run(varying).parameters[..., self._task.model.free]

    def _run(self, varying: dict[str, Any]) -> FitResult:
        """The data are plain now, so the fit leaves the transforms that are running, and uses its compiled code."""
        given = self._given | {name: np.asarray(each) for name, each in varying.items()}
        return contextvars.Context().run(self._fit, *self._arguments(given))

    def _with(self, varying: dict[str, Value]) -> Task:
        task = self._task._replace(**{name: varying[name] for name in ("x", "y") if name in varying})
        if "sigma" in varying:
            task = task._replace(weight=np.ones(task.y.shape) / varying["sigma"])
        columns = list(task.settings.T)
        for name in [name for name in varying if name.startswith("fixed ")]:
            positions = task.model.positions("fixed", name.removeprefix("fixed "))
            is_vector = task.model.names[positions[0]] != name.removeprefix("fixed ")
            for element, at in enumerate(positions):
                columns[at] = 0 * columns[at] + (varying[name][..., element] if is_vector else varying[name])
        return task._replace(settings=np.stack(columns, axis=-1))

    def _gradient(self, point: Value, varying: dict[str, Value]) -> Value:
        """That of the cost, but for a parameter on a bound, whose equation says that it stays there."""
        model, x, bounds, y, weight, settings, spread, _ = self._with(varying)

        def of_one(point: Value, y: Value, weight: Value, settings: Value) -> Value:
            rows = model.linearize(point, x, y, weight, settings, spread)[1]
            return np.where((point <= bounds[0]) | (point >= bounds[1]), point, rows[:-1] @ rows[-1])

        used = np.isfinite(y * weight)
        return (of_one if y.ndim == 1 else vmap(of_one))(
            point, np.where(used, y, 0), np.where(used, weight, np.nan), settings
        )


class _Optimum(Function):
    def __init__(self, solve: Callable[..., np.ndarray], gradient: Callable[..., Value]) -> None:
        self.solve, self.gradient = solve, gradient

    def forward(self, varying: dict[str, Any]) -> np.ndarray:
        return self.solve(varying)

    def backward(self, cotangent: Value) -> Any:
        (point,), (varying,) = self.outputs, self.inputs
        columns = derivatives(lambda free: self.gradient(np.stack(free, axis=-1), varying), list(point.T))[1]
        weights = np.linalg.solve(np.stack(columns, axis=-2), cotangent[..., None])[..., 0]
        return vjp(lambda varying: self.gradient(point, varying), varying)[1](-weights)


def _values(given: Value) -> Value:
    stopped = stop_gradient(given)
    return stopped.data if isinstance(stopped, Variable) else stopped


def _stand_in(given: Any) -> Any:
    """Its values, or ones where it is traced or batched and has none."""
    if not isinstance(given, Wrapper):
        return given
    return np.ones(given.shape) if isinstance(values := _values(given), Wrapper) else values


def _start(given: Any) -> Any:
    return np.asarray(_values(given)) if isinstance(given, Wrapper) else given
