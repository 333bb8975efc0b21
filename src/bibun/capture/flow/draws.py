"""Draws from NumPy's and Python's generators in a native loop. Each calls back into Python, where a cut cannot be."""

import itertools
import random
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.autodiff.boundaries import is_numeric
from bibun.capture.flow.text import delayed
from bibun.capture.heap.values import ATOMS
from bibun.capture.interpreter.frames import Machine
from bibun.ops.primitive import ArrayType, Value, type_of
from bibun.ops.recording import Recorded, running_trace

_FRESH: dict[type, Any] = {
    np.random.Generator: np.random.default_rng,
    np.random.RandomState: np.random.RandomState,
    random.Random: random.Random,
}
_WRITING = ("shuffle", "permuted", "seed", "set_state", "setstate")


class Draw(Recorded):
    """It gives another value each time, so it may not be run again for a derivative."""

    name = "draw"
    multiple = effectful = True

    def evaluate(self, *values: Value, call: Any, kind: ArrayType) -> tuple[Value]:
        if (found := type_of(result := call.make(*(np.asarray(x)[()] for x in values))))[:2] != kind[:2]:
            raise TypeError(f"a draw in a compiled loop is {found}, but was {kind}. Draw from values of one type.")
        return (np.asarray(result, kind.dtype),)

    def abstract_eval(self, *types: ArrayType, call: Any, kind: ArrayType) -> tuple[ArrayType]:
        return (kind._replace(weak=False),)


draw = Draw()


class _Drawer(threading.local):
    """A method of whichever generator the guard of the running call has last seen."""

    def __init__(self, name: str) -> None:
        self.name, self.generator = name, None

    def see(self, generator: Any) -> None:
        self.generator = generator

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.generator, self.name)(*args, **kwargs)


def drawn(machine: Machine, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The traced result of a call, or NotImplemented unless that is a draw of a fixed type."""
    if type(owner := getattr(function, "__self__", None)) in _FRESH:
        args = (machine.heap.pin(owner), *args)
    name = getattr(function, "__name__", "")
    if not args or type(args[0]) not in _FRESH or name in _WRITING or "out" in kwargs or running_trace().level > 0:
        return NotImplemented
    if getattr(type(args[0]), name, None) is not getattr(function, "__func__", function) and owner is not args[0]:
        return NotImplemented
    if type(args[0]) is random.Random and not all(_are_like_numbers(machine, each) for each in args[1:]):
        return NotImplemented
    call = delayed(machine, drawer := _Drawer(name), args[1:], kwargs)
    drawer.see(_FRESH[type(args[0])](0))
    # Two trials show whether a traced argument, such as a size, decides the type. They rise, as bounds do.
    examples = ([_example(x, next(sizes)) for x in call.operands] for sizes in map(itertools.count, (1, 2)))
    results = [call.make(*each) for each in examples]
    if not all(map(is_numeric, results)) or (kind := type_of(results[0])) != type_of(results[1]):
        return NotImplemented
    machine.heap.query(_Drawer.see, drawer, args[0])  # A replay must meet the same function, with a new drawer.
    (result,) = draw(*call.operands, call=call, kind=kind)
    result.weak = kind.weak
    return result


def _are_like_numbers(machine: Machine, choices: Any) -> bool:
    """`random.choice` gives the item itself, whose type must not vary, and which must not be open to writes."""
    kinds = set(map(machine.type_of, machine.items(choices) if type(choices) in (list, tuple) else [choices]))
    return len(kinds) == 1 and kinds <= ATOMS


def _example(x: Value, size: int) -> Value:
    """Floats add up to 1, as chances do."""
    return np.full(x.shape, 1 / max(x.size, 1) if x.dtype.kind == "f" else size, x.dtype)[()]
