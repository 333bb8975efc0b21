"""Calls a user's model with values that carry derivatives, even if it builds its result in arrays of its own."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.dual import Dual
from bibun.compiler.lifting import LIFTED
from bibun.ops import recording
from bibun.ops.primitive import Value, Wrapper
from bibun.tape.trees import flatten

_MOST_NODES = 20_000  # A Python loop over the points would take minutes to compile, and runs uncompiled instead.


def call(function: Callable[..., Any], x: Value, values: Sequence[Value]) -> Value:
    """The model gets a copy of x, since `x -= center` is a common first line."""
    try:
        curve = function(x.copy(), *values)
    except TypeError:
        if not (duals := [value for value in values if isinstance(value, Dual)]):
            raise
        level = max(dual.level for dual in duals)
        curve = _carrying(function, level)(Dual(x.copy(), None, level), *values)
    if (trace := recording.running_trace()) is not None and len(trace.nodes) > _MOST_NODES:
        raise TypeError("the model is too long to compile.")
    return np.stack(curve) if isinstance(curve, list | tuple) else curve


def _carrying(value: Any, level: int) -> Any:
    """NumPy, or a function that uses it, changed so that the arrays it makes can take derivatives. Others stay."""
    if isinstance(value, types.MethodType):
        return types.MethodType(_carrying(value.__func__, level), value.__self__)
    if isinstance(value, types.ModuleType):
        return _NumPy(value, level) if value == np else value
    if callable(value) and (name := getattr(value, "__name__", None)) in LIFTED and value is getattr(np, name):
        return _maker(value, level)
    if type(value) is not types.FunctionType or str(value.__module__).split(".")[0] in ("numpy", "scipy", "bibun"):
        return value
    names = _Globals(value.__globals__, level)
    copy = types.FunctionType(value.__code__, names, value.__name__, value.__defaults__, value.__closure__)
    copy.__kwdefaults__ = value.__kwdefaults__
    return copy


def _maker(make: Callable[..., Any], level: int) -> Callable[..., Any]:
    def made(*args: Any, **kwargs: Any) -> Any:
        wrappers = [each for each in flatten((args, kwargs))[0] if isinstance(each, Wrapper)]
        if wrappers and make.__name__.endswith(("array", "full")):
            kwargs.setdefault("like", max(wrappers, key=lambda each: each.level))
        array = make(*args, **kwargs)
        return Dual(array, None, level) if array.dtype.kind == "f" and not isinstance(array, Dual) else array

    return made


class _NumPy:
    def __init__(self, module: Any, level: int) -> None:
        self._module, self._level = module, level

    def __getattr__(self, name: str) -> Any:
        return _maker(getattr(np, name), self._level) if name in LIFTED else getattr(self._module, name)


class _Globals(dict[str, Any]):
    """A view of a function's globals, so that the real ones are never changed under other threads."""

    def __init__(self, real: dict[str, Any], level: int) -> None:
        super().__init__({name: real[name] for name in ("__name__", "__builtins__") if name in real})
        self.real, self.level = real, level

    def __missing__(self, name: str) -> Any:
        return _carrying(self.real[name], self.level)
