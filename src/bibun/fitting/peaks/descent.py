"""Levenberg–Marquardt for the hundreds of rough fits of a search.

`solver`'s care over the last digits would double their time.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_HOPELESS = 0.12  # The share of the way to the goal that a step must promise.


def descend(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    point: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    steps: int,
    tolerance: float,
    goal: float = np.inf,
    stride: Callable[[np.ndarray], Any] = lambda point: np.inf,
) -> Iterator[tuple[np.ndarray, bool]]:
    """Each point, with whether it has converged. `evaluate` gives the cost, and the Gram matrix of the derivatives
    and the residual, and `stride` the longest step that each value may take."""
    cost, gram = evaluate(point)
    damping, scale, idle = 1e-3, np.zeros(len(point)), 0
    for _ in range(steps):
        scale = np.maximum(gram.diagonal()[:-1], 0.5 * scale)
        longest = stride(point)
        step = _step(gram, damping * scale, np.maximum(lower - point, -longest), np.minimum(upper - point, longest))
        promise = step @ (2 * gram[-1, :-1] - gram[:-1, :-1] @ step)
        is_settled = not promise > tolerance
        # A damped step may promise little in a long valley. The damping then falls, and the next steps promise more.
        idle = idle + 1 if is_settled or promise < _HOPELESS * (cost - goal) else 0
        if idle > (damping > 1e-4):
            yield point, is_settled and bool(np.isfinite(cost))
            return
        yield point, False
        # A bound is met exactly. A height left at 1e-17 would give its centre and width steps of 1e17 times the usual.
        trial = np.where(step <= lower - point, lower, np.where(step >= upper - point, upper, point + step))
        with np.errstate(all="ignore"):
            new_cost, new_gram = evaluate(trial)
        if new_cost < cost and np.isfinite(new_gram.trace()):
            ratio = min((cost - new_cost) / max(promise, 1e-300), 1)
            damping = max(damping * max(0.25, 1 - (2 * ratio - 1) ** 3), 1e-10)  # Nielsen's rule.
            point, cost, gram = trial, new_cost, new_gram
        else:
            damping = max(damping * 10, 3e-3)
    yield point, False


def _step(gram: np.ndarray, damping: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The damped step. A value that would pass its bound stops there, and the others are solved for again."""
    unit = 1 / np.sqrt(gram.diagonal()[:-1] + damping + 1e-200)
    matrix, downhill = gram[:-1, :-1] * unit * unit[:, None], gram[-1, :-1] * unit
    diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
    diagonal[:] = 1
    held, step = (damping < 1e-200) | (np.where(downhill < 0, least, most) == 0), 0 * damping
    for _ in range(4):
        matrix[held], diagonal[held], downhill[held] = 0, 1, (step / unit)[held]
        # The solver's rounding must not lift a held value off its bound, where the next step would find it free.
        free = np.where(held, step, np.linalg.solve(matrix, downhill) * unit)
        step = np.minimum(np.maximum(free, least), most)
        if not np.count_nonzero(stopped := step != free):
            break
        held |= stopped
    return step
