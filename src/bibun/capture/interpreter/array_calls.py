"""Calls of NumPy and of the engine, which run natively on twins where they can."""

import inspect
import math
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun import dialect
from bibun.autodiff.variable import Variable
from bibun.capture.heap.values import (
    DISPATCHER,
    is_users_variable,
    stands_for_numpy,
)
from bibun.capture.interpreter.following import Follower
from bibun.capture.interpreter.models.numbers import as_python_number, item_of
from bibun.capture.interpreter.operands import ArrayMethod, Opaque
from bibun.capture.interpreter.operators import carries_gradient, gives_symbol
from bibun.dialect.makers import without_plain_like
from bibun.dialect.table import wrappers_in
from bibun.ops.functions.calls import call_function
from bibun.ops.functions.indexing import Flat
from bibun.ops.operands import proxy_among
from bibun.ops.primitive import Wrapper
from bibun.ops.registry import FUNCTIONS
from bibun.ops.sizes import Size, sizes_in
from bibun.tape.tracing import Traced

_NUMPY_PACKAGES = ("numpy", "numpy.linalg", "numpy.fft", "numpy.lib", "numpy.polynomial", "numpy._core", "numpy.dtypes")
_NUMPY_FILES_AND_SETTINGS = (
    "load",
    "save",
    "genfromtxt",
    "fromfile",
    "fromregex",
    "memmap",
    "open_memmap",
    "set",
    "get",
    "printoptions",
)
_WRITE_FIRST_ARGUMENT = ("at", "copyto", "put", "putmask", "place", "put_along_axis", "fill_diagonal", "fill")


def call_engine(machine: Follower, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if args and isinstance(args[0], Variable) and function.__name__ in ("__init__", "data", "grad"):
        args, kwargs = (
            [*map(machine.held_by_variable, args)],
            {k: machine.held_by_variable(x) for k, x in kwargs.items()},
        )
    given = [machine.prepare(each, lift=True, for_engine=True) for each in args]
    if function is Flat.__setitem__:
        given[0] = Flat(machine.writable(machine.heap.current(given[0].x), given[1:]))
    return machine.natively(function, given, kwargs and machine.prepare(kwargs, lift=True, for_engine=True))


def call_array_method(machine: Follower, method: ArrayMethod, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    array, name = machine.heap.current(args[0]), method.__name__
    if isinstance(array, Wrapper):
        if name == "item" and len(args) == 1:
            return item_of(machine, array)
        is_numpys = stands_for_numpy(array) and not inspect.isfunction(getattr(type(array), name, None))
        if is_numpys or (name in ("item", "tolist") and array.level <= 0 and machine.heap.can_cut()):
            return machine.unknown(method, args, kwargs)
        if isinstance(array, Variable):
            return call_engine(machine, method, args, kwargs)
    elif name in ("tofile", "dump"):
        return machine.unknown(method, args, kwargs)
    return call_numpy(machine, method, args, kwargs)


def call_numpy(machine: Follower, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Or a function of `math`. Those that take bibun's arrays do so themselves, or have a row in the dialect."""
    if type(function) is not ArrayMethod and (proxy := proxy_among(args)) is not None:
        return machine.call(type(proxy).pass_to, (proxy, function, tuple(args), dict(kwargs)))
    if not kwargs and gives_symbol(function, args):
        return machine.heap.query(function, *args)
    if "like" in kwargs:
        kwargs = without_plain_like(kwargs | {"like": machine.prepare(kwargs["like"], lift=True, for_engine=True)})
    is_method = type(function) is ArrayMethod
    row = dialect.replacement(getattr(np.ndarray, function.__name__, None) if is_method else function)
    dispatches = row or is_method or "like" in kwargs or _dispatches(function)
    try:
        given, named = machine.prepare((list(args), kwargs), lift=bool(dispatches))
    except Opaque:
        if type(function) is types.FunctionType and machine.is_worth_following(function, args, kwargs):
            return machine.follow(function, args, kwargs, is_library=False)
        return machine.unknown(function, args, kwargs)
    if (sizes := sizes_in((given, named))) and function in FUNCTIONS and not wrappers_in([*given, *named.values()]):
        given = [machine.promoted(x, [sizes[0].traced()]) if type(x) is np.ndarray else x for x in given]
        return machine.natively(call_function, [function, sizes[0].traced(), given, named])
    if sizes and (dialect.gives_number(function) or function in (np.float32, np.float64, np.int64)):
        given = [x.traced() if type(x) is Size else x for x in given]
    if not (arrays := wrappers_in([*given, *named.values()])):
        return machine.natively(row if function is np.fromiter else function, given, named)
    if function.__name__ in _WRITE_FIRST_ARGUMENT or (is_method and function.__name__ == "sort"):
        given = [machine.writable(given[0], arrays), *given[1:]]
    if isinstance(out := named.get("out"), np.ndarray | Wrapper):
        named = named | {"out": machine.writable(out, arrays)}
    elif type(function) is np.ufunc and len(given) == function.nin + 1 and given[-1] is not None:
        given = [*given[:-1], machine.writable(given[-1], arrays)]
    is_plain_method = is_method and not isinstance(given[0], Wrapper)
    if (
        (not dispatches or (is_plain_method and not row))
        and all(map(stands_for_numpy, arrays))
        and machine.heap.can_cut()
    ):
        return machine.unknown(function, args, kwargs)
    if not dialect.gives_number(function):
        return machine.natively(function if not row or is_method != is_plain_method else row, given, named, function)
    given = [x.concretize() if is_users_variable(x) and not carries_gradient(x) else x for x in given]
    result = machine.natively(row or function, given, named, function)
    return as_python_number(result, result.dtype) if isinstance(result, Traced) and result.level < 0 else result


def _dispatches(function: Any) -> bool:
    return (
        type(function) in (np.ufunc, DISPATCHER)
        or type(getattr(function, "__self__", None)) is np.ufunc
        or function is math.prod
    )


def is_pure_numpy(function: Any) -> bool:
    if type(function) is np.ufunc:
        return True
    module, name = str(getattr(function, "__module__", "")), function.__name__
    is_numpys = module == "numpy" or module.startswith(_NUMPY_PACKAGES[1:])
    return is_numpys and (not name.startswith(_NUMPY_FILES_AND_SETTINGS) or name in ("setdiff1d", "setxor1d"))
