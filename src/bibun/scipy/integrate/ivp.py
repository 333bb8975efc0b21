"""`solve_ivp` and `odeint`, as users call them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.integrate

from bibun.capture.origins import as_users_code
from bibun.scipy.integrate.paths import Path
from bibun.scipy.integrate.problems import Request, solve_at, solve_over
from bibun.scipy.integrate.stepping import Method
from bibun.scipy.rows import refuse_options, stands_for

_METHODS: dict[str, tuple[Method, float]] = {
    "RK23": ("explicit", 0.1),
    "RK45": ("explicit", 1.0),
    "DOP853": ("explicit", 0.03),
    "Radau": ("stiff", 0.1),
    "BDF": ("stiff", 1.0),
    "LSODA": ("switching", 0.5),
}
"""For each of SciPy's, the method here and its margin."""
_ABOUT_THE_JACOBIAN = ("jac", "jac_sparsity", "lband", "uband")
"""The exact Jacobian and its structure are read from the function itself."""
_ODEINT_TOLERANCE = 1.49012e-8


@stands_for(scipy.integrate.solve_ivp, followed=True)
def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: Any = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    *,
    rtol: Any = 1e-3,
    atol: Any = 1e-6,
    first_step: Any = None,
    max_step: Any = np.inf,
    **options: Any,
) -> Any:
    """SciPy's `solve_ivp` in native code, with derivatives that are as accurate as the solution."""
    for name in _METHODS:
        if method is getattr(scipy.integrate, name):
            method = name
    if isinstance(method, str) and method not in _METHODS:
        raise ValueError(f"method is {method!r}; choose one of {', '.join(_METHODS)}.")
    unknown = {name: name not in _ABOUT_THE_JACOBIAN for name in options}
    refuse_options("integrate.solve_ivp", method=not isinstance(method, str), **unknown)
    kind, margin = _METHODS[method]
    first_step = 0.0 if first_step is None else first_step
    args = () if args is None else tuple(args)
    request = Request(fun, args, y0, kind, rtol, atol, first_step, max_step, True, vectorized, margin)
    if events is not None:
        events = [_described(event) for event in ([events] if callable(events) else events)]
    first, last = t_span
    result, length = solve_over(request, (first, last), _listed(t_eval), dense_output, events)
    if length is not None:
        _drop_padding(result, length)
    elif t_eval is None and result is not NotImplemented:
        solve = object()
        result.t, result.y = Path(result.t, -1, solve), Path(result.y, -1, solve)
    return result


@stands_for(scipy.integrate.odeint, followed=True)
def odeint(
    func: Callable[..., Any],
    y0: Any,
    t: Any,
    args: tuple[Any, ...] = (),
    Dfun: Any = None,
    col_deriv: int = 0,
    full_output: int = 0,
    ml: Any = None,
    mu: Any = None,
    rtol: Any = None,
    atol: Any = None,
    tcrit: Any = None,
    h0: Any = 0.0,
    hmax: Any = 0.0,
    hmin: Any = 0.0,
    ixpr: int = 0,
    mxstep: int = 0,
    mxhnil: int = 0,
    mxordn: int = 12,
    mxords: int = 5,
    printmessg: int = 0,
    tfirst: bool = False,
) -> Any:
    """SciPy's `odeint` in native code, with derivatives that are as accurate as the solution."""
    refuse_options(
        "integrate.odeint",
        full_output=full_output,
        tcrit=tcrit is not None,
        hmin=hmin != 0,
        ixpr=ixpr,
        mxordn=mxordn != 12,
        mxords=mxords != 5,
        printmessg=printmessg,
    )
    if not isinstance(args, tuple):
        raise TypeError(f"odeint's args must be a tuple, but is a {type(args).__name__}; write args=(value,).")
    rtol, atol = (_ODEINT_TOLERANCE if x is None else x for x in (rtol, atol))
    kind, margin = _METHODS["LSODA"]
    start = y0 if isinstance(y0, list | tuple) or np.ndim(y0) else [y0]
    longest = np.where(hmax > 0, hmax, np.inf)
    request = Request(func, args, start, kind, rtol, atol, abs(h0), longest, tfirst, False, margin, mxstep)
    return solve_at(request, _listed(t))


@as_users_code
def _drop_padding(result: Any, length: Any) -> None:
    result.t, result.y = result.t[:length], result.y[:, :length]


def _described(event: Callable[..., Any]) -> tuple[Callable[..., Any], float, int]:
    terminal = getattr(event, "terminal", None) or 0
    if terminal < 0 or int(terminal) != terminal:
        raise ValueError(f"an event's terminal is {terminal!r}, but must be a bool or a positive integer.")
    return event, float(getattr(event, "direction", 0)), int(terminal)


def _listed(times: Any) -> Any:
    return list(times) if isinstance(times, range) else times
