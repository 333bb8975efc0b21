"""Levenberg–Marquardt for the hundreds of rough fits of a search.

`solver`'s care over the last digits would double their time.
"""

from collections.abc import Callable, Iterator

import numpy as np

_HOPELESS = 0.04  # The share of the way to the goal that a step must promise.


def descend(
    evaluate: Callable[[np.ndarray], tuple[float, np.ndarray]],
    point: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    steps: int,
    tolerance: float,
    goal: float = np.inf,
) -> Iterator[tuple[np.ndarray, bool]]:
    """Each point, with whether it has converged. `evaluate` gives the cost, and the Gram matrix of the derivatives
    and the residual."""
    cost, gram = evaluate(point)
    damping, scale, idle = 1e-3, np.zeros(len(point)), 0
    for _ in range(steps):
        scale = np.maximum(gram.diagonal()[:-1], 0.5 * scale)
        step = _step(gram, damping * scale, lower - point, upper - point)
        promise = step @ (2 * gram[-1, :-1] - gram[:-1, :-1] @ step)
        is_settled = not promise > tolerance
        # A damped step may promise little in a long valley. The damping then falls, and the next steps promise more.
        idle = idle + 1 if is_settled or promise < _HOPELESS * (cost - goal) else 0
        if idle > (2 if damping > 1e-4 else 0):
            yield point, is_settled and bool(np.isfinite(cost))
            return
        yield point, False
        trial = np.minimum(np.maximum(point + step, lower), upper)
        with np.errstate(all="ignore"):
            new_cost, new_gram = evaluate(trial)
        if new_cost < cost and np.isfinite(new_gram.trace()):
            damping = max(damping * (0.15 if cost - new_cost > 0.3 * promise else 2), 1e-10)
            point, cost, gram = trial, new_cost, new_gram
        else:
            damping = max(damping * 10, 1e-4)
    yield point, False


def _step(gram: np.ndarray, damping: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    """The damped step. A value that would pass its bound stops there, and the others are solved for again."""
    matrix, downhill = gram[:-1, :-1].copy(), gram[-1, :-1].copy()
    diagonal = matrix.reshape(-1)[:: len(matrix) + 1]
    diagonal += damping
    held, step = (damping < 1e-200) | (np.where(downhill < 0, least, most) == 0), 0 * damping
    for _ in range(4):
        matrix[held], diagonal[held], downhill[held] = 0, 1, step[held]
        free = np.linalg.solve(matrix, downhill)
        step = np.minimum(np.maximum(free, least), most)
        held = np.abs(step - free) > 1e-12
        if not np.count_nonzero(held):
            break
    return step
