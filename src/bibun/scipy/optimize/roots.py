"""SciPy's root finders, as users call them. Exact derivatives take the place of any that are given."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from bibun.capture.origins import native
from bibun.dialect.scalars import is_raising
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.ops.registry import Unsupported
from bibun.ops.views import as_scalar
from bibun.scipy.optimize.searches import Bracketing, Dogleg, FixedPoint, Newton, Search, bisection, ridders
from bibun.scipy.rows import refuse_options, stands_for
from bibun.scipy.solving.closures import Closure, close, doubles, is_plain
from bibun.scipy.solving.implicit import brent
from bibun.scipy.solving.results import Result, message, number
from bibun.scipy.solving.sparsity import is_elementwise

Function = Callable[..., Any]

_XTOL, _RTOL, _STEP_TOLERANCE = 2e-12, 4 * float(np.finfo(float).eps), 1.49012e-8
_BRACKETING: dict[str, Function] = {
    "brentq": brent,
    "brenth": functools.partial(brent, is_hyperbolic=True),
    "bisect": bisection,
    "ridder": ridders,
    "toms748": brent,
}
_SEARCHES: dict[str, Callable[..., Search]] = {
    **{name: functools.partial(Bracketing, narrow=narrow) for name, narrow in _BRACKETING.items()},
    "secant": functools.partial(Newton, derivatives=0),
    "newton": functools.partial(Newton, derivatives=1),
    "halley": functools.partial(Newton, derivatives=2),
    "del2": functools.partial(FixedPoint, extrapolates=True),
    "iteration": functools.partial(FixedPoint, extrapolates=False),
    "hybr": Dogleg,
}
_FOR_SYSTEMS = ("hybr", "lm", "broyden1", "broyden2", "anderson", "krylov", "df-sane")


class _Found(NamedTuple):
    x: Value
    residual: Value
    is_found: Value
    steps: Value


@native
def _search(
    method: str,
    function: Function,
    args: Sequence[Any],
    starts: Sequence[Any],
    stopping: tuple,
    raises: bool,
    picks: bool,
) -> Any:
    """A function that `picks` returns its derivatives too, after its value."""
    rows = [stop_gradient(doubles(x)) for x in starts]
    shape = () if method in _BRACKETING else (rows[0].size,) if method == "hybr" else rows[0].shape
    if method == "secant" and len(rows) == 1:
        rows.append(rows[0] * (1 + 1e-4) + np.where(rows[0] >= 0, 1e-4, -1e-4))
    first = np.stack([x.reshape(shape).reshape(-1) for x in rows])

    def residual(x: Value, function: Function, *args: Any) -> Value:
        y = call_user(function, as_scalar(x.copy().reshape(shape)), *args)
        y = doubles(y[0] if picks else y)
        if math.prod(y.shape) != len(x):
            raise Unsupported(f"the function returns shape {y.shape} for x of shape {shape}; a root needs them alike.")
        return y.reshape(-1) - x if method in ("del2", "iteration") else y.reshape(-1)

    closure, constants = close("the root finder's function", residual, [first[0]], (function, *args))
    if is_plain([*map(doubles, starts), *constants]):
        return NotImplemented
    absolute, relative, most = (stop_gradient(doubles(x)) for x in stopping)
    require((absolute >= 0) & (relative >= 0) & (absolute + relative > 0), "a root's tolerance must be positive.")
    is_apart = first.shape[1] == 1 or is_elementwise(closure)
    search = _SEARCHES[method](closure, is_apart, raises=raises and is_raising())
    x, is_found, steps = search(absolute, relative, most, first, *constants)
    return _Found(
        as_scalar(x.reshape(shape)), _left_over(closure, x, constants), is_found, number(stop_gradient(steps))
    )


def _left_over(closure: Closure, x: Value, constants: Sequence[Value]) -> Value:
    with np.errstate(all="ignore"):
        return closure(*map(stop_gradient, (x, *constants)))


@native
def _summary(found: _Found, method: str) -> Result:
    is_good = number(np.all(found.is_found))
    flag = message(is_good, "converged", "convergence error")
    return Result(root=found.x, iterations=found.steps, converged=is_good, flag=flag, method=method)


@native
def _outcome(found: _Found) -> Result:
    is_good = np.all(found.is_found)
    text = message(is_good, "The solution converged.", "The iteration is not making good progress.")
    status = number(np.where(is_good, 1, 5))
    return Result(
        x=found.x, fun=found.residual, success=number(is_good), status=status, message=text, nfev=found.steps + 1
    )


def _as_tuple(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else (args,)


def _bracketing(callee: Function) -> Function:
    name = callee.__name__

    @stands_for(callee, followed=True)
    def find(
        f: Function,
        a: Any,
        b: Any,
        args: Any = (),
        xtol: Any = _XTOL,
        rtol: Any = _RTOL,
        maxiter: int = 100,
        full_output: bool = False,
        disp: bool = True,
    ) -> Any:
        found = _search(name, f, _as_tuple(args), (a, b), (xtol, rtol, maxiter), disp, False)
        if found is NotImplemented:
            return found
        return (found.x, _summary(found, name)) if full_output else found.x

    return find


brentq, brenth, bisect, ridder = (_bracketing(getattr(scipy.optimize, name)) for name in list(_BRACKETING)[:4])


@stands_for(scipy.optimize.newton, followed=True)
def newton(
    func: Function,
    x0: Any,
    fprime: Function | None = None,
    args: Any = (),
    tol: Any = 1.48e-8,
    maxiter: int = 50,
    fprime2: Function | None = None,
    x1: Any = None,
    rtol: Any = 0.0,
    full_output: bool = False,
    disp: bool = True,
) -> Any:
    method = "secant" if fprime is None else "newton" if fprime2 is None else "halley"
    refuse_options("optimize.newton for an array", full_output=full_output and np.size(x0) > 1)
    found = _search(method, func, tuple(args), (x0,) if x1 is None else (x0, x1), (tol, rtol, maxiter), disp, False)
    if found is NotImplemented:
        return found
    return (found.x, _summary(found, method)) if full_output else found.x


@stands_for(scipy.optimize.root_scalar, followed=True)
def root_scalar(
    f: Function,
    args: Any = (),
    method: str | None = None,
    bracket: Any = None,
    fprime: Any = None,
    fprime2: Any = None,
    x0: Any = None,
    x1: Any = None,
    xtol: Any = None,
    rtol: Any = None,
    maxiter: int | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    refuse_options("optimize.root_scalar", options=bool(options))
    if method is None and bracket is not None:
        method = "brentq"
    elif method is None:
        method = "halley" if fprime and fprime2 else "secant" if x1 is not None and not fprime else "newton"
    if (method := method.lower()) in _BRACKETING:
        if bracket is None:
            raise ValueError(f"root_scalar needs a bracket for {method}.")
        starts, defaults = [bracket[0], bracket[1]], (_XTOL, _RTOL, 100)
    elif method in ("secant", "newton", "halley"):
        if x0 is None:
            raise ValueError("root_scalar needs a bracket, or a starting point x0.")
        starts, defaults = [x0] if x1 is None else [x0, x1], (1.48e-8, 0.0, 50)
    else:
        raise ValueError(f"method is {method!r}; choose one of {', '.join(_BRACKETING)}, secant, newton or halley.")
    stopping = tuple(default if x is None else x for x, default in zip((xtol, rtol, maxiter), defaults, strict=True))
    found = _search(method, f, _as_tuple(args), starts, stopping, False, fprime is True or fprime2 is True)
    return found if found is NotImplemented else _summary(found, method)


@stands_for(scipy.optimize.fixed_point, followed=True)
def fixed_point(
    func: Function, x0: Any, args: Any = (), xtol: Any = 1e-8, maxiter: int = 500, method: str = "del2"
) -> Any:
    if method not in ("del2", "iteration"):
        raise ValueError(f"method is {method!r}; choose del2 or iteration.")
    found = _search(method, func, tuple(args), (x0,), (0.0, xtol, maxiter), True, False)
    return found if found is NotImplemented else found.x


@stands_for(scipy.optimize.fsolve, followed=True)
def fsolve(
    func: Function,
    x0: Any,
    args: Any = (),
    fprime: Function | None = None,
    full_output: int = 0,
    col_deriv: int = 0,
    xtol: Any = _STEP_TOLERANCE,
    maxfev: int = 0,
    band: Any = None,
    epsfcn: Any = None,
    factor: Any = 100,
    diag: Any = None,
) -> Any:
    refuse_options("optimize.fsolve", factor=factor != 100, diag=diag is not None)
    found = _search("hybr", func, _as_tuple(args), (x0,), (0.0, xtol, maxfev or 400), not full_output, False)
    if found is NotImplemented or not full_output:
        return found if found is NotImplemented else found.x
    outcome = _outcome(found)
    return outcome.x, {"fvec": outcome.fun, "nfev": outcome.nfev}, outcome.status, outcome.message


@stands_for(scipy.optimize.root, followed=True)
def root(
    fun: Function,
    x0: Any,
    args: Any = (),
    method: str = "hybr",
    jac: Any = None,
    tol: Any = None,
    callback: Function | None = None,
    options: dict[str, Any] | None = None,
) -> Any:
    settings = {"xtol": _STEP_TOLERANCE if tol is None else tol, "maxfev": 0, "maxiter": 0} | (options or {})
    unknown = {name: name not in ("xtol", "maxfev", "maxiter", "col_deriv") for name in settings}
    # The other methods keep the shape of x0.
    is_shaped = method.lower() not in _FOR_SYSTEMS[:2] and np.ndim(x0) != 1
    is_known = method.lower() in _FOR_SYSTEMS and not is_shaped
    refuse_options("optimize.root", method=not is_known, callback=callback is not None, **unknown)
    stopping = 0.0, settings["xtol"], settings["maxfev"] or settings["maxiter"] or 400
    found = _search("hybr", fun, _as_tuple(args), (x0,), stopping, False, jac is True)
    return found if found is NotImplemented else _outcome(found)
