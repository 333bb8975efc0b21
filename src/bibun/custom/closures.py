"""Closure conversion: makes operands of the transforms' values that a user's operation reads from outside its inputs.

The user's rule speaks only for the inputs, so the derivative in those values is that of the forward code itself. And
the rule may run after their transform has ended, or in the middle of it, where it could no longer read them directly.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.batched import Batched
from bibun.autodiff.nesting import Transformed
from bibun.autodiff.reverse import linearize
from bibun.autodiff.variable import Variable
from bibun.custom.callbacks import attempt
from bibun.custom.rules import CustomRule, filled
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import ArrayType, Value, Wrapper
from bibun.ops.random import refusing_draws
from bibun.tape.tracing import record

Both = Callable[[Sequence[Value], Sequence[Value], Sequence[Value]], tuple[Sequence[Value], Sequence[Value]]]
"""`both(inputs, outputs, gradients)` computes the outputs again, and a gradient or None for each input."""


def is_differentiated(x: Value) -> bool:
    return is_differentiated(x.value) if isinstance(x, Batched) else isinstance(x, Variable | Transformed)


def closes_over_values(outputs: Sequence[Value], inputs: Sequence[Value], settings: Iterable[Value] = ()) -> bool:
    """Whether outputs that were computed without the inputs' derivatives show a derivative or a batch of their own."""
    if not any(isinstance(y, Wrapper) for y in outputs) or not any(map(is_differentiated, inputs)):
        return False
    batches = {level for x in (*inputs, *settings) for level in _batch_levels(stop_gradient(x))}
    return any(_has_derivative(y) or not batches.issuperset(_batch_levels(y)) for y in outputs)


def converted(name: str, both: Both, inputs: Sequence[Value], outputs: Sequence[Value]) -> Sequence[Value] | None:
    """The outputs with all their derivatives, or None if the user's code cannot be traced or does not repeat itself."""
    count, width = len(inputs), len(outputs)
    floats = [x.dtype.kind in "fc" for x in inputs]

    def on_stand_ins(*values: Value) -> list[Value]:
        again, gradients = both(values[:count], values[count : count + width], values[count + width :])
        return [*again, *filled(gradients, floats, values[:count])]

    types = [ArrayType(x.shape, x.dtype) for x in (*inputs, *outputs, *outputs)]
    with refusing_draws(f"{name} draws random numbers"):
        traced = attempt(lambda: record(on_stand_ins, types), inputs)
    if traced is None:
        return None
    (tape, captured), known = traced, list(map(stop_gradient, outputs))
    with np.errstate(all="ignore"):
        if not repeats(tape.replay(list(map(stop_gradient, [*inputs, *known, *known, *captured])))[:width], known):
            return None

    def rule(gradients: Sequence[Value], wanted: Sequence[bool], operands: Sequence[Value], results: Any) -> list:
        given = [*operands[:count], *results, *gradients]
        values, pull = linearize(lambda *others: tape.replay([*given, *others]), operands[count:], wanted[count:])
        own = iter(values[width:])
        return [next(own) if flag else None for flag in floats] + pull([*gradients, *[None] * sum(floats)])

    return CustomRule(name, width, rule)(*known, *inputs, *captured)


def repeats(again: Sequence[Value], first: Sequence[Value]) -> bool:
    """Whether a second run gave the first one's values, as far as those are known."""
    for a, b in zip(map(stop_gradient, again), map(stop_gradient, first), strict=True):
        while isinstance(a, Batched) and isinstance(b, Batched) and a.level == b.level:
            a, b = a.value, b.value
        if not isinstance(a, Wrapper) and not isinstance(b, Wrapper) and not np.allclose(a, b, 1e-4, equal_nan=True):
            return False
    return True


def _has_derivative(y: Value) -> bool:
    if isinstance(y, Variable):
        return y.requires_grad or _has_derivative(y._value)
    return _has_derivative(y.value) if isinstance(y, Batched) else isinstance(y, Transformed)


def _batch_levels(x: Value) -> list[int]:
    return [x.level, *_batch_levels(x.value)] if isinstance(x, Batched) else []
