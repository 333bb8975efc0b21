"""Dropout. The masks come from `bb.random`, so a seed gives the same ones eager and compiled."""

from typing import Any

import numpy as np

from bibun.autodiff.batched import Batched
from bibun.nn.activations import deliver
from bibun.nn.checks import expect_fraction, expect_shape, is_off
from bibun.nn.module import Module
from bibun.ops import ranks
from bibun.ops.operands import float_operand
from bibun.ops.primitive import Shape, Value, Wrapper
from bibun.ops.random import random
from bibun.ops.shaping import as_dtype


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    """Zero each element with probability `p`, and scale the rest so that the mean stays."""
    return _drop("Dropout", input, np.shape(input), p, training, inplace)


def dropout2d(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Value:
    """Dropout of whole channels."""
    shape = expect_shape("Dropout2d", "input", input, ("batch", "channels", "height", "width")).shape
    return _drop("Dropout2d", input, (*shape[:2], 1, 1), p, training, inplace)


def _drop(layer: str, input: Any, shape: Shape, p: Any, training: bool, inplace: bool) -> Value:
    expect_fraction(layer, "a probability", p)
    if not training or is_off(p):
        return input
    x = float_operand(input)
    kept = as_dtype(_uniform(shape, p) >= p, x.dtype)
    return deliver(x * (kept * as_dtype(1 / (1 - p + (p == 1)), x.dtype)), input, inplace)


def _uniform(shape: Shape, p: Any) -> Value:
    # The examples of a batch share the stream's position, so it cannot depend on each one's `p`.
    if not isinstance(p, Wrapper) or isinstance(p == 0, Batched):
        return random.random_in_stream(shape, ranks.job.rank)
    # A `p` that is known to be 0 draws nothing, so one that turns out to be 0 must not move the stream either.
    before = random.counter.copy()
    numbers = random.random_in_stream(shape, ranks.job.rank)
    random.counter[...] = np.where(np.all(p == 0), before, random.counter)
    return numbers


class Dropout(Module):
    """Zeroes each element with probability `p` while training, and does nothing after `eval()`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p, self.inplace = expect_fraction(type(self).__name__, "a probability", p), inplace

    def forward(self, input: Any) -> Value:
        return dropout(input, self.p, self.training, self.inplace)


class Dropout2d(Dropout):
    """Zeroes whole channels."""

    def forward(self, input: Any) -> Value:
        return dropout2d(input, self.p, self.training, self.inplace)
