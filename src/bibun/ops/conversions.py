"""The error for a conversion to plain data that would lose something. It names the library call that asked for it."""

import linecache
import os
import sys
from contextvars import ContextVar
from types import FrameType, FunctionType

import numpy as np

from bibun.ops.modes import mode

_OWN = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSTALLED = (os.path.dirname(os.path.dirname(np.__file__)) + os.sep, os.path.dirname(os.__file__) + os.sep)
_OPERATORS = {"matmul": "@", "mul": "*", "add": "+", "sub": "-", "truediv": "/"}

_FOR_VALUES = "Where only the values are needed, pass v.data."
_REMEDIES = {
    "matplotlib": "Pass the values alone, as in plt.plot(v.data).",
    "pandas": f"Take the columns out with .to_numpy(), and compute with NumPy. {_FOR_VALUES}",
    "xarray": f"Take the array out with .to_numpy(), and compute with NumPy. {_FOR_VALUES}",
    "scipy.optimize": (
        "For a root of a bare Variable, import the solver from bibun.scipy. Otherwise solve with v.data in place of v, "
        "and then take one Newton step in NumPy with v itself."
    ),
    "scipy.integrate": "Use quad, solve_ivp or odeint; for a bare Variable, import them from bibun.scipy.integrate.",
    "scipy.sparse.lil": "Collect the rows, columns and values in lists, and make a coo_array of them.",
    **dict.fromkeys(
        [f"scipy.{name}" for name in ("special", "stats", "linalg", "sparse", "signal", "ndimage", "interpolate")],
        "For a bare Variable, import it from bibun.scipy. If that lacks it, write it with NumPy's functions, or as a "
        f"bb.Function with its own derivative. {_FOR_VALUES}",
    ),
    "": f"Write it with NumPy's functions, or as a bb.Function with its own derivative. {_FOR_VALUES}",
}
"""By how the function's name begins. The first that matches is given."""


class ConversionError(TypeError):
    """One of bibun's arrays was needed as plain data."""


refused_in: ContextVar[dict[FrameType, ConversionError] | None] = mode("refused_in", None)
"""Where set, collects the first error under each library call, since C code may drop it and fail in another way."""


def refused_conversion(what: str, loss: str, otherwise: str) -> ConversionError:
    """The error for converting `what`. If no library's Python code asked for that, its text is `otherwise`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_OWN):
        frame = frame.f_back
    called = None
    while frame is not None and (file := frame.f_code.co_filename).startswith(_INSTALLED) and not file.startswith(_OWN):
        if _module(frame).partition(".")[0] not in sys.stdlib_module_names:
            called = frame
        frame = frame.f_back
    if called is None or frame is None:
        return ConversionError(otherwise)
    name, file = _public_name(called), frame.f_code.co_filename
    remedy = next(text for start, text in _REMEDIES.items() if name.startswith(start))
    place = "" if file.startswith(_OWN) else f", at {file}, line {frame.f_lineno},"
    if place and (line := linecache.getline(file, frame.f_lineno).strip()):
        place += f" `{line}`,"
    error = ConversionError(f"{name}{place} needs {what} as plain data, {loss}. {remedy}")
    if (collected := refused_in.get()) is not None:
        collected.setdefault(called, error)
    return error


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _public_name(frame: FrameType) -> str:
    """Such as `scipy.optimize.brentq`, `scipy.stats.norm.pdf` or `scipy.sparse.csr_array's @`."""
    module, code = _module(frame).partition("._")[0], frame.f_code
    closed = (frame.f_locals.get(name) for name in code.co_freevars)
    if "<locals>" in code.co_qualname and (inner := next((x for x in closed if type(x) is FunctionType), None)):
        return f"{inner.__module__.partition('._')[0]}.{inner.__qualname__}"  # The frame is a decorator's.
    if code.co_varnames[:1] != ("self",):
        return f"{module}.{code.co_name}"
    owner = type(frame.f_locals.get("self")).__name__.removesuffix("_gen")  # SciPy's `norm` is a `norm_gen`.
    symbol = _OPERATORS.get(code.co_name.strip("_").removeprefix("r")) if code.co_name.endswith("__") else None
    return f"{module}.{owner}" + (f"'s {symbol}" if symbol else f".{code.co_name}")
