"""Lets users' code be tried out without using up its random numbers."""

import gc
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from bibun.ops.recording import recording

_LIBRARIES = ("bibun", "builtins", "numpy", "scipy")
_MOST_ITEMS = 256
"""A longer container holds data, and searching it would take longer than the call."""


def mark_generators(function: Any) -> Callable[[], None]:
    """A function that rewinds NumPy's global generator, and those that `function` can reach, to where they are now."""
    with recording(None):  # A trace refuses any use of a generator.
        saved = [(each, each.state) for each in _reachable(function)]
        legacy = np.random.get_state(legacy=False)

    def rewind() -> None:
        with recording(None):
            np.random.set_state(legacy)
        for generator, state in saved:
            generator.state = state

    return rewind


def _reachable(start: Any) -> list[np.random.BitGenerator]:
    found, seen = [start], {id(start)}
    for value in found:
        for each in _held_by(value):
            if id(each) not in seen:
                seen.add(id(each))
                found.append(each)
    return [each for each in found if isinstance(each, np.random.BitGenerator)]


def _held_by(value: Any) -> Iterable[Any]:
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return [value._bit_generator]  # type: ignore[union-attr]
    if isinstance(value, FunctionType):
        cells = gc.get_referents(*value.__closure__ or ())
        named = [] if _is_librarys(value) else list(map(value.__globals__.get, _names(value.__code__)))
        return [*cells, *named, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return [] if _is_librarys(value) else [*vars(value).values(), *value.__bases__]
    if isinstance(value, dict | list | tuple):
        return islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
    return [] if isinstance(value, ModuleType) else [type(value), getattr(value, "__dict__", None)]


def _names(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each)]
    return [*code.co_names, *inner]


def _is_librarys(value: Any) -> bool:
    return str(value.__module__).partition(".")[0] in _LIBRARIES
