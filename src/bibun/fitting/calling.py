"""Calls a user's model with values that carry derivatives, even if it builds its result in arrays of its own."""

import math
import re
import traceback
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.batched import Batched
from bibun.autodiff.dual import Dual, push_forward
from bibun.capture.state.lifting import LIFTED
from bibun.ops import recording
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.special import erf, erfc
from bibun.trees import flatten

_MOST_NODES = 20_000  # A Python loop over the points would take minutes to compile, and runs uncompiled instead.
_AS_IN_NUMPY = "exp exp2 expm1 log log1p log2 log10 sqrt cbrt pow fabs hypot sin cos tan asin acos atan atan2"
_MATH = {name: getattr(np, name) for name in f"{_AS_IN_NUMPY} sinh cosh tanh asinh acosh atanh radians degrees".split()}
_MATH |= {"erf": erf, "erfc": erfc}
_LIBRARIES = ("numpy", "scipy", "bibun")
_REWRITES = {
    "norm.pdf": "for norm.pdf(x, m, s) write np.exp(-0.5 * ((x - m) / s) ** 2) / (s * np.sqrt(2 * np.pi))",
    "norm.cdf": "for norm.cdf(x, m, s) write 0.5 * scipy.special.erfc((m - x) / (s * np.sqrt(2)))",
    "stats.": "write the distribution's formula with NumPy's functions",
    "math.": "use NumPy's function or scipy.special's in place of math's",
    "float(": "leave out float()",
    "quad(": "for quad, sum the integrand over fixed nodes, such as those of np.polynomial.legendre.leggauss",
}


def call(function: Callable[..., Any], x: Value, values: Sequence[Value]) -> Value:
    """The model gets a copy of x, since `x -= center` is a common first line."""
    try:
        curve = function(x.copy(), *values)
    except TypeError:
        if not any(isinstance(value, Wrapper) for value in values):
            raise
        level = max((value.level for value in values if isinstance(value, Dual)), default=None)
        if level is None and any(isinstance(value, Batched) for value in values):
            # Only arrays that carry derivatives can take one value for each of a batch's rows.
            tangents = [np.ones(np.shape(value)) for value in values]
            return push_forward(lambda *duals: [call(function, x, duals)], values, tangents)[0][0]
        try:
            curve = _carrying(function, level)(x.copy() if level is None else Dual(x.copy(), None, level), *values)
        except TypeError as error:
            raise _at_its_line(error) from error
    if (trace := recording.running_trace()) is not None and len(trace.nodes) > _MOST_NODES:
        raise TypeError("the model is too long to compile.")
    return np.stack(curve) if isinstance(curve, list | tuple) else curve


def _at_its_line(error: TypeError) -> TypeError:
    """The error, with the last line of the user's own that led to it, and a rewrite if one is known."""
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
    own = [place for (frame, _), place in frames if not _is_library(frame.f_globals.get("__name__"))]
    if not own:
        return TypeError(*error.args)
    line = own[-1].line or ""
    # A longer name, such as lognorm.pdf, is another function.
    known = (rewrite for text, rewrite in _REWRITES.items() if re.search(rf"\b{re.escape(text)}", line))
    rewrite = next(known, None)
    return TypeError(
        f"the model fails at {own[-1].filename}, line {own[-1].lineno}, `{line}`, when given parameters that carry "
        f"derivatives: {error}" + (f"\nHere, {rewrite}." if rewrite else "")
    )


def _is_library(module: Any) -> bool:
    return str(module).split(".")[0] in _LIBRARIES


def _carrying(value: Any, level: int | None) -> Any:
    """NumPy, math, or a function that uses them, changed so that what it makes can take derivatives."""
    if isinstance(value, types.MethodType):
        return types.MethodType(_carrying(value.__func__, level), value.__self__)
    if isinstance(value, types.ModuleType):
        return _Module(value, level) if value in (np, math) else value
    if isinstance(value, types.BuiltinFunctionType) and value.__module__ == "math" and value.__name__ in _MATH:
        return _from_math(value)
    if callable(value) and (name := getattr(value, "__name__", None)) in LIFTED and value is getattr(np, name):
        return _maker(value, level)
    if type(value) is not types.FunctionType or _is_library(value.__module__):
        return value
    names = _Globals(value.__globals__, level)
    copy = types.FunctionType(value.__code__, names, value.__name__, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def _maker(make: Callable[..., Any], level: int | None) -> Callable[..., Any]:
    if level is None:  # The values are traced, but carry no derivatives.
        return make

    def made(*args: Any, **kwargs: Any) -> Any:
        wrappers = [each for each in flatten((args, kwargs))[0] if isinstance(each, Wrapper)]
        if wrappers and make.__name__.endswith(("array", "full")):
            kwargs.setdefault("like", max(wrappers, key=lambda each: each.level))
        array = make(*args, **kwargs)
        return Dual(array, None, level) if array.dtype.kind == "f" and not isinstance(array, Dual) else array

    return made


def _from_math(function: Callable[..., Any]) -> Callable[..., Any]:
    def either(*args: Any) -> Any:
        twin = _MATH[function.__name__]
        if function is math.log and len(args) == 2:
            return either(args[0]) / either(args[1])
        # NumPy would take a further argument, as in math.hypot(a, b, c), for the output.
        carries = len(args) == getattr(twin, "nin", 1) and any(isinstance(each, Wrapper) for each in args)
        return twin(*args) if carries else function(*args)

    return either


class _Module:
    def __init__(self, module: Any, level: int | None) -> None:
        self._module, self._level = module, level

    def __getattr__(self, name: str) -> Any:
        if self._module == math:
            return _carrying(getattr(math, name), self._level)
        return _maker(getattr(np, name), self._level) if name in LIFTED else getattr(self._module, name)


class _Globals(dict[str, Any]):
    """A view of a function's globals, so that the real ones are never changed under other threads."""

    def __init__(self, real: dict[str, Any], level: int | None) -> None:
        super().__init__({name: real[name] for name in ("__name__", "__builtins__") if name in real})
        self.real, self.level = real, level

    def __missing__(self, name: str) -> Any:
        return _carrying(self.real[name], self.level)
