"""From a user's log density to the native code of a chain."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from bibun.autodiff.reverse import linearize
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.interface import Executable
from bibun.backends.selection import backend
from bibun.capture.origins import native
from bibun.compilation import compile as compiled
from bibun.control import tapes
from bibun.control.sweeps.building import split
from bibun.dialect import nan_outside_domains
from bibun.ops.calling import call_user
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Shape, Value, type_of
from bibun.ops.views import as_scalar
from bibun.sampling import nuts
from bibun.scipy.solving.closures import Closure, close, doubles
from bibun.trees import Structure, flatten, unflatten

_MOST_TRACES = 6


def unpacked(vectors: Value, structure: Structure, shapes: Sequence[Shape]) -> Any:
    """The tree that the last axis holds."""
    ends = accumulate(map(math.prod, shapes))
    parts = [vectors[..., end - math.prod(shape) : end] for end, shape in zip(ends, shapes, strict=True)]
    return unflatten(structure, [as_scalar(x.reshape(x.shape[:-1] + s)) for x, s in zip(parts, shapes, strict=True)])


class Program:
    """The sampler's code for one density, which any number of threads may run at once."""

    def __init__(self, density: Closure, example: tuple, threads: int) -> None:
        """`example` has the arrays that `nuts.draw` takes, in one flat tuple."""

        def run(*inputs: Value) -> list[Value]:
            counts = [len(kind._fields) for kind in (nuts.Orders, nuts.Metric, nuts.Point, nuts.Tuning)]
            orders, metric, point, tuning, (momenta, seed, *constants) = split(inputs, *counts)
            start = nuts.Point(*point), nuts.Tuning(*tuning), seed

            def evaluate(position: Value) -> nuts.Point:
                (value,), pull = linearize(lambda x: [density(x, *constants)], [position])
                return nuts.Point(position, tapes.dense([True], pull([np.float64(1)]), [position])[0], value)

            return flatten(nuts.draw(evaluate, nuts.Orders(*orders), nuts.Metric(*metric), momenta, start))[0]

        with np.errstate(all="ignore"):
            tape = tapes.retrace(run, [*map(type_of, example), *density.tape.input_types[1:]])
        kind = backend()
        self._first: Executable = CpuExecutable(tape, threads=threads) if kind is CpuExecutable else kind(tape)
        self._idle = [self._first]

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[Executable]:
        try:
            executable = self._idle.pop()
        except IndexError:
            executable = self._first.twin() if isinstance(self._first, CpuExecutable) else self._first
        try:
            yield executable
        finally:
            self._idle.append(executable)


def traced(log_density: Callable[[Any], Any], start: Any) -> tuple[Closure, list[np.ndarray]]:
    """The density of a vector, and the arrays that it reads. `compile` knows when the last trace still holds."""
    function = getattr(log_density, "__func__", log_density)
    key: Any = getattr(function, "__code__", type(function)), tuple(map(np.shape, flatten(start)[0]))
    tracer = _tracer(key)
    if len(tracer.seen) >= _MOST_TRACES:
        tracer.start_again()
    get, constants = tracer.trace(log_density, start)
    density = get()
    tracer.seen[id(density.tape)] = density
    pairs = zip(constants, density.tape.input_types[1:], strict=True)
    return density, [np.require(x, kind.dtype, ["C", "A", "E"]) for x, kind in pairs]


class _Tracer:
    def __init__(self) -> None:
        self.start_again()

    def start_again(self) -> None:
        """One function may serve for many models, so its traces are dropped before `compile` would warn of them."""
        self.trace, self.seen = compiled(_trace), dict[int, Closure]()


@functools.lru_cache(maxsize=32)
def _tracer(key: Hashable) -> _Tracer:
    return _Tracer()


@native
def _trace(log_density: Callable[[Any], Any], start: Any) -> tuple[Callable[[], Closure], list[Value]]:
    leaves, structure = flatten(start)
    shapes = [np.shape(x) for x in leaves]

    def call(vector: Value, log_density: Callable[[Any], Any]) -> Value:
        value = call_user(log_density, unpacked(vector.copy(), structure, shapes))
        if value is None or np.size(value) != 1:
            shown = "None" if value is None else f"shape {np.shape(value)}"
            raise ValueError(f"the log density must be one number, but the function returns {shown}; sum its terms.")
        return doubles(value).reshape(())

    with nan_outside_domains():
        density, constants = close("the log density", call, [np.zeros(sum(map(math.prod, shapes)))], [log_density])
    return (lambda: density), list(map(stop_gradient, constants))


@functools.lru_cache(maxsize=16)
def _programs(density: Closure, threads: int) -> list[Program]:
    return []


def program_for(density: Closure, example: tuple, threads: int) -> Program:
    if not (kept := _programs(density, threads)):
        kept.append(Program(density, example, threads))
    return kept[0]
