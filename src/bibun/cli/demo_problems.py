"""The two problems that `bibun demo` solves, in the code that a user would write."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import bibun as bb


class Problem(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    noise_variance: float
    """About the least loss that a fit can reach."""
    model: Callable[[np.ndarray], Any]
    step: Callable[[], Any]


def _descend(model: Callable, parameters: list[bb.Parameter], x: np.ndarray, y: np.ndarray, rate: float) -> Callable:
    def step() -> bb.Variable:
        for parameter in parameters:
            parameter.grad = None
        loss = np.mean((model(x) - y) ** 2)
        loss.backward()
        for parameter in parameters:
            parameter.data -= rate * parameter.grad.data
        return loss

    return step


def sine() -> Problem:
    """A 1-10-1 network on 100 noisy points of a sine."""
    rng = np.random.default_rng(0)
    x = rng.random((100, 1))
    y = np.sin(2 * np.pi * x) + rng.random((100, 1))
    # From flat units with no bias, descent at this rate passes through an unstable stretch. That magnifies rounding
    # until the eager and compiled losses differ in the fourth digit.
    starts = [rng.normal(0, 3, (1, 10)), np.full(10, -1.0), rng.normal(0, 0.3, (10, 1)), np.zeros(1)]
    w1, b1, w2, b2 = parameters = [bb.Parameter(start) for start in starts]
    sigmoid = bb.nn.functional.sigmoid

    def model(x: np.ndarray) -> Any:
        return sigmoid(x @ w1 + b1) @ w2 + b2

    return Problem("sine", x, y, 1 / 12, model, _descend(model, parameters, x, y, rate=0.2))


def _gaussians(x: np.ndarray, peaks: list) -> Any:
    return sum(height * np.exp(-0.5 * ((x - centre) / width) ** 2) for height, centre, width in peaks)


def peaks() -> Problem:
    """Two overlapping Gaussians on 200 noisy points."""
    x, noise = np.linspace(-5, 5, 200), 0.03
    y = _gaussians(x, [(1.0, -0.9, 0.7), (0.6, 1.1, 0.9)]) + np.random.default_rng(0).normal(0, noise, x.shape)
    rows = [[bb.Parameter(start) for start in row] for row in [(0.5, -2.0, 1.0), (0.5, 2.0, 1.0)]]

    def model(x: np.ndarray) -> Any:
        return _gaussians(x, rows)

    return Problem("peaks", x, y, noise**2, model, _descend(model, [*rows[0], *rows[1]], x, y, rate=0.2))
