"""Records what a user could see of a program's objects, as plain values that two runs can compare."""

import collections
import contextvars
import enum
import fractions
import functools
import io
import itertools
import queue
import random
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

import bibun as bb
from bibun import nn, optim
from bibun.dialect.promotion import Promotable

MODULE = "program"
"""The name of the module that a program runs as."""

Facts = dict[str, Any]
"""From an expression that describes an observation to its value: an array, a float or something that `==` compares."""

_IMMUTABLE = (type(None), bool, int, complex, str, bytes, range, slice, fractions.Fraction, np.dtype, enum.Enum)
_Lock = type(threading.Lock())


def observe(roots: Mapping[str, Any]) -> Facts:
    observer = _Observer()
    for name, value in roots.items():
        observer.visit(name, value)
    return observer.facts


def _class_of(value: Any) -> type:
    """An array that an eager transform made is of a subclass, as the manual says."""
    return np.ndarray if type(value) is Promotable else type(value)


class _Observer:
    def __init__(self) -> None:
        self.facts: Facts = {}
        self.seen: dict[int, tuple[str, Any]] = {}  # Holding each object keeps its id from being used again.
        self.arrays: list[tuple[str, np.ndarray, int, int]] = []

    def visit(self, path: str, value: Any) -> None:
        self.facts[f"type({path})"] = _class_of(value).__qualname__
        if isinstance(value, _IMMUTABLE):
            self.facts[path] = repr(value)
        elif isinstance(value, float | np.generic):
            self.facts[path] = value
        elif id(value) in self.seen:
            self.facts[f"identity of {path}"] = self.seen[id(value)][0]
        else:
            if not isinstance(value, tuple | frozenset | types.MethodType):  # Python may share or copy these at will.
                self.seen[id(value)] = path, value
                self.facts[f"identity of {path}"] = path
            if isinstance(value, np.ndarray):
                self._visit_array(path, value)
            elif isinstance(value, bb.Variable):
                self._visit_array(f"{path}.data", np.asarray(value.data))
            for suffix, member in self._members(value):
                self.visit(path + suffix, member)

    def _visit_array(self, path: str, array: np.ndarray) -> None:
        low, high = byte_bounds(array)
        self.facts[f"{path}.dtype, .shape, .flags.writeable"] = array.dtype.name, array.shape, array.flags.writeable
        self.facts[path] = np.array(array)
        self.facts[f"what shares memory with {path}"] = [
            name
            for name, other, start, end in self.arrays
            if start < high and low < end and np.shares_memory(array, other)
        ]
        self.arrays.append((path, array, low, high))

    def _members(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | types.MappingProxyType):
            for at, (key, item) in enumerate(value.items()):
                yield f".keys()[{at}]", key
                yield f"[{key!r}]" if isinstance(key, str | int) else f".values()[{at}]", item
        elif isinstance(value, list | tuple | collections.deque):
            yield ".__len__()", len(value)
            yield from ((f"[{at}]", item) for at, item in enumerate(value))
        elif isinstance(value, set | frozenset):
            yield "{sorted}", sorted(self.seen[id(item)][0] if id(item) in self.seen else repr(item) for item in value)
        else:
            yield from ((f".{name}", member) for name, member in _public_state(value).items())
        if type(value).__module__ == MODULE or isinstance(value, types.SimpleNamespace | threading.local):
            yield from ((f".{name}", member) for name, member in _attributes(value).items())


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module | optim.Optimizer):  # The library's private bookkeeping is not the program's state.
        found = {name: member for name, member in found.items() if not name.startswith("_")}
    for name, slot in vars(type(value)).items():
        if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def _public_state(value: Any) -> dict[str, Any]:
    """The state that is not in items or ordinary attributes. Other iterators show theirs in what they yield later."""
    match value:
        case bb.Variable():
            return {"requires_grad": value.requires_grad, "grad": value.grad}
        case nn.Module():
            return {"training": value.training, **dict(value.named_parameters()), **dict(value.named_buffers())}
        case optim.Optimizer() | optim.lr_scheduler.LRScheduler():
            return {"state_dict()": value.state_dict()}
        case type() if value.__module__ == MODULE:
            return {name: member for name, member in vars(value).items() if not name.startswith("_")}
        case types.FunctionType() if value.__module__ == MODULE:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            closure = {f"<cell {name}>": cell.cell_contents for name, cell in cells}
            return {
                "__defaults__": value.__defaults__,
                "__kwdefaults__": value.__kwdefaults__,
                **closure,
                **vars(value),
            }
        case types.MethodType():
            return {"__self__": value.__self__}
        case types.ModuleType() if value.__name__.startswith(MODULE):
            return {name: member for name, member in vars(value).items() if not name.startswith("_")}
        case functools.partial():
            return {"args": value.args, "keywords": value.keywords}
        case collections.ChainMap():
            return {"maps": value.maps}
        case BaseException():
            return {"args": value.args}
        case np.random.Generator():
            return {"state": repr(value.bit_generator.state)}
        case np.random.RandomState():
            _, key, *position = value.get_state()
            return {"state": (int(key[0]), *position)}
        case random.Random():
            return {"state": hash(value.getstate()[1])}
        case io.StringIO():
            return {"getvalue()": value.getvalue()}
        case itertools.count():
            return {"__repr__()": repr(value)}
        case queue.Queue():
            return {"queue": value.queue}
        case contextvars.ContextVar():
            return {"get()": value.get()}
        case threading.Event():
            return {"is_set()": value.is_set()}
        case _Lock():
            return {"locked()": value.locked()}
    if type(value).__name__ in ("DataFrame", "Series"):
        return {"to_dict()": value.to_dict()}
    return {}
