"""NumPy's and Python's generators under `vmap`, which runs the code once for all examples.

A draw is refused where a loop would give each example other numbers: unless the example has seeded the generator.
A library's own code is not watched, so its draws are told by the change in the generators that it can reach,
or, where it makes its own, by a second call that gives other numbers.
"""

import copy
import functools
import inspect
import numbers
import pickle
import random
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.batched import seeded_by_example

_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_BITS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
_MAKERS = {id(each) for each in (np.random.default_rng, *_GENERATORS, *_BITS)}
_GLOBAL = (np.random.seed, np.random.set_state, np.random.sample, np.random.ranf)
"""These use the global generator without being its methods."""
FUNCTIONS = (np.random.default_rng, copy.deepcopy, *_GENERATORS, *_BITS, *_GLOBAL)
"""What `call_for_examples` must see, besides the methods of generators and libraries' own code."""
_SEED_NAMES = frozenset(["rng", "random_state", "seed"])
"""What libraries call a seed or a generator, by Scientific Python's SPEC 7."""

_LEAST_NOISE = 1e-3
"""Relative to the largest of an array. A solver's random start, or a randomized quadrature, changes less than this."""

Invoke = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


def _invoke(callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return callee(*args, **kwargs)


def is_watched(owner: Any) -> bool:
    """Whether a call of this object's methods must go through `call_for_examples`."""
    return seeded_by_example.get() is not None and issubclass(type(owner), _GENERATORS)


def watched(callee: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: call_for_examples(_invoke, callee, args, kwargs)


def watching_draws(callee: Callable[..., Any]) -> Callable[..., Any]:
    """A library's callee, watched under `vmap` if it takes a generator or its object holds one."""
    if seeded_by_example.get() is None:
        return callee
    may_draw = _held([callee.__self__]) if type(callee) is MethodType else _signature(callee)
    return watched(callee) if may_draw else callee


def call_for_examples(invoke: Invoke, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call `callee` through `invoke`. A method may be bound or not."""
    call = functools.partial(invoke, callee, args, kwargs)
    if (seeded := seeded_by_example.get()) is None:
        return call()
    if callee is copy.deepcopy:  # Every example's copy starts from the same state.
        return _noted(call(), seeded)
    if id(callee) in _MAKERS:
        return _noted(call(), seeded) if _is_seed([*args, *kwargs.values()], seeded) else call()
    name = getattr(callee, "__name__", "")
    if any(callee is each for each in _GLOBAL):
        args = (np.random.mtrand._rand, *args)
    elif is_watched(owner := getattr(callee, "__self__", None)):
        args = (owner, *args)
    if not args or not is_watched(args[0]) or not hasattr(type(args[0]), name):
        return _call_library(invoke, callee, args, kwargs, seeded)
    if name.startswith(("_", "get_state", "getstate")):
        return call()
    if name in ("seed", "set_state", "setstate"):
        seeded.pop(id(args[0]), None)
        if _is_seed([*args[1:], *kwargs.values()], seeded):
            _noted(args[0], seeded)
        return call()
    if id(args[0]) in seeded:
        return _noted(call(), seeded)  # It may spawn others.
    _refuse(f"{type(args[0]).__name__}.{name}")


def _call_library(
    invoke: Invoke, callee: Any, args: Sequence[Any], kwargs: dict[str, Any], seeded: dict[int, Any]
) -> Any:
    if type(callee) is MethodType:
        callee, args = callee.__func__, (callee.__self__, *args)
    name = getattr(callee, "__qualname__", type(callee).__name__)
    if _makes_unseeded(callee, args, kwargs):
        return invoke(_call_unseeded, (callee, *args), kwargs)
    shared = _held([np.random.mtrand._rand, random.random.__self__, *args, *kwargs.values()])  # type: ignore[attr-defined]
    before = {key: _state(each) for key, each in shared.items() if key not in seeded}
    result = invoke(callee, args, kwargs)
    if any(_state(shared[key]) != state for key, state in before.items()):
        _refuse(name)
    # Any new one comes from a seed that the example gave.
    seeded.update({key: each for key, each in _held([result]).items() if key not in shared and _signature(callee)})
    return result


def _call_unseeded(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Many functions that take a seed, such as `eigsh`, give the same result whatever they draw."""
    result, again = callee(*args, **kwargs), callee(*args, **kwargs)
    first, second = _magnitudes(result), _magnitudes(again)
    if len(first) != len(second) or not all(map(_agree, first, second)):
        _refuse(f"{callee.__qualname__} without a seed")
    return result


def _magnitudes(x: Any, depth: int = 3) -> list[np.ndarray]:
    """Of the numbers in a result. An eigenvector's sign is arbitrary."""
    if isinstance(x, np.ndarray | np.generic | numbers.Complex):
        return [np.abs(np.asarray(x, complex))] if np.asarray(x).dtype.kind in "biufc" else []
    parts = x if isinstance(x, list | tuple) else (x if isinstance(x, dict) else getattr(x, "__dict__", {})).values()
    return [each for part in parts for each in _magnitudes(part, depth - 1)] if depth else []


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    scale = np.max(a, where=np.isfinite(a), initial=0)
    return a.shape == b.shape and np.allclose(a, b, rtol=0, atol=_LEAST_NOISE * scale, equal_nan=True)


def _signature(callee: Any) -> inspect.Signature | None:
    """That of a function or a class which takes a seed."""
    return _read_signature(callee) if issubclass(type(callee), FunctionType | type) else None


@functools.lru_cache(maxsize=1024)
def _read_signature(callee: Any) -> inspect.Signature | None:
    try:
        signature = inspect.signature(callee)
    except (TypeError, ValueError):
        return None
    return None if _SEED_NAMES.isdisjoint(signature.parameters) else signature


def _makes_unseeded(callee: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """With `rng=None` a library makes a generator from the system's entropy, which leaves no trace outside."""
    if (signature := _signature(callee)) is None or getattr(signature.parameters.get("rng"), "default", 0) is not None:
        return False
    given = dict(zip(signature.parameters, args, strict=False)) | dict(kwargs)
    return all(given.get(name) is None for name in _SEED_NAMES)


def _held(objects: Sequence[Any], depth: int = 2) -> dict[int, Any]:
    """By id, the generators among the objects and their attributes. A frozen distribution's lies two deep."""
    found = {}
    for each in objects:
        if issubclass(type(each), _GENERATORS):
            found[id(each)] = each
        elif depth and type(each).__dictoffset__ and not issubclass(type(each), type | ModuleType):
            found |= _held([*object.__getattribute__(each, "__dict__").values()], depth - 1)
    return found


def _state(generator: Any) -> bytes | None:
    """A pickle holds the number of children that it has spawned too. The system's generator has no state."""
    return None if isinstance(generator, random.SystemRandom) else pickle.dumps(generator)


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"under vmap, {name} would run once and give every example the same numbers. Use bb.random, which gives each "
        "its own; draw outside vmap, and pass the numbers in; or give a seed, if they may be the same."
    )


def _is_seed(arguments: list[Any], seeded: dict[int, Any]) -> bool:
    first = arguments[0] if arguments else None
    return id(first) in seeded if is_watched(first) else first is not None


def _noted(result: Any, seeded: dict[int, Any]) -> Any:
    seeded.update({id(each): each for each in (result if type(result) is list else [result]) if is_watched(each)})
    return result
