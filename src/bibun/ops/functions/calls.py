"""Passes a call of one of NumPy's functions to its implementation, and sees to `out=` for all of them."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.ops.functions.ufuncs import write
from bibun.ops.primitive import Value
from bibun.ops.registry import FUNCTIONS, MAKERS, unsupported
from bibun.ops.views import Mutable

_NOT_BOUND = r"got an unexpected keyword argument ('\w+')|takes .* positional arguments? but"
_NUMPYS_KEYWORDS = {"'dim'": "axis", "'keepdim'": "keepdims"}


def call_function(function: Any, like: Value, args: Sequence[Any], kwargs: dict[str, Any], retry: bool = True) -> Any:
    implementation = FUNCTIONS.get(function)
    if implementation is None:
        raise unsupported(_name(function))
    if "out" in kwargs:
        kwargs = dict(kwargs)
        out = kwargs.pop("out")
        result = call_function(function, like, args, kwargs, retry)
        if out is not None and out.shape != result.shape:
            raise ValueError(f"{_name(function)} gives shape {result.shape}, but out has shape {out.shape}.")
        if isinstance(result, Mutable) and out is not None and not np.can_cast(result.dtype, out.dtype, "same_kind"):
            # NumPy's reductions allow it, but whether they round each partial result depends on their buffers.
            problem = f"cannot write a {result.dtype} result into a {out.dtype} array;"
            result.refuse(problem, "convert it with astype.")
        return result if out is None else write(out, result)
    try:
        return implementation(like, *args, **kwargs) if function in MAKERS else implementation(*args, **kwargs)
    except TypeError as error:
        found = re.search(_NOT_BOUND, str(error))
        if found is None or _is_from_users_code(error):
            raise
    if spelling := _NUMPYS_KEYWORDS.get(found[1]):
        raise TypeError(f"{_name(function)} has no keyword {found[1]}; NumPy calls it {spelling}=.")
    if retry:
        return call_function(function, like, *_essential(function, args, kwargs), retry=False)
    raise unsupported(f"{_name(function)} with " + (f"the keyword {found[1]}" if found[1] else "these arguments"))


def _is_from_users_code(error: TypeError) -> bool:
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_globals.get("__name__", "").startswith("bibun."):
        trace = trace.tb_next
    return trace is not None


def _essential(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    """The same call with its optional arguments named, and without those that change nothing."""
    kwargs = {name: value for name, value in kwargs.items() if name != "subok" and (name != "device" or value != "cpu")}
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Before NumPy 2.4, its functions in C have no signature.
        return args, kwargs
    positional = [each for each in parameters.values() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    if len(args) <= len(positional):
        count = sum(each.default is each.empty for each in positional)
        named = {each.name: value for each, value in zip(positional[count:], args[count:], strict=False)}
        args, kwargs = args[:count], named | kwargs
    defaults = {name: each.default for name, each in parameters.items()}
    return args, {name: value for name, value in kwargs.items() if value is not defaults.get(name, ...)}


def _name(function: Any) -> str:
    return f"{function.__module__}.{function.__name__}"
