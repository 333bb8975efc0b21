"""Levenberg–Marquardt with bounds, written once as NumPy code that can be compiled or stepped from Python.

A problem is a function from parameters to its cost and a square matrix that stands for `rows @ rows.T`, where `rows`
holds the model's derivative in each parameter and, last, the residual. An `Algebra` says what that matrix is.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from bibun.ops.primitive import Value
from bibun.transforms.control import only_natively, scan, while_loop

RUNNING, CONVERGED, EXHAUSTED, BLOCKED, UNDEFINED = 0.0, 1.0, 2.0, 3.0, 4.0
DAMPING, CAUTIOUS_DAMPING = np.array(1e-3), np.array(100.0)
"""At the first step. The second keeps a fit from leaping out of the valley in which it starts."""
_EPSILON = float(np.finfo(float).eps)


class Algebra(NamedTuple):
    gram: Callable[[Value], Value]
    solve: Callable[[Value, Value, Value], Value]
    """The step, given the matrix, the reciprocal of each parameter's scale (0 holds it), and the damping."""
    least_damping: float
    negligible_damping: float


class Problem(NamedTuple):
    evaluate: Callable[[Value], tuple[Value, Value]]
    lower: Value
    upper: Value
    size: Value
    """The weighted sum of the squares of the data, which sets the level of rounding errors."""
    limit: Value
    tolerance: Value = 1e-16
    """It has converged when a step promises to lower the cost by less than this fraction."""
    memory: float = 0.9
    """How much of its scale a parameter keeps at each step, when the model comes to depend on it less."""


class State(NamedTuple):
    point: Value
    cost: Value
    matrix: Value
    scale: Value
    trial: Value
    promise: Value
    """How much lower the linearised model says that the cost is at `trial`."""
    damping: Value
    growth: Value
    idle: Value
    """Steps since the cost last fell by more than rounding can explain."""
    walls: Value
    """How many of those steps left the region where the model is finite."""
    steps: Value
    status: Value


def sweep(matrix: Value) -> Value:
    """Minus the inverse of a symmetric matrix, by Gauss–Jordan elimination.

    Each step takes the first pivot and moves it to the end, so that no index depends on the step.
    """

    def eliminate(matrix: Value, _: None) -> tuple[Value, None]:
        edge, inverse = matrix[:1, 1:], 1 / matrix[:1, :1]
        factors = edge * inverse
        return np.block([[matrix[1:, 1:] - factors.T * edge, factors.T], [factors, -inverse]]), None

    return scan(eliminate, matrix, None, length=len(matrix))[0]


def diagonal(gram: Value) -> Value:
    return np.sum(gram[:-1, :-1] * np.eye(gram.shape[0] - 1), axis=0)


def unit_inverse(gram: Value) -> Value:
    """The inverse of JᵀJ for columns of J scaled to length 1. Its diagonal shows how many digits were lost."""
    factor = 1 / np.sqrt(diagonal(gram))
    return -sweep(gram[:-1, :-1] * factor[:, None] * factor)


def _solve_normal(gram: Value, inverse_scale: Value, damping: Value) -> Value:
    count = len(inverse_scale)
    factor = inverse_scale / np.sqrt(1 + damping)
    scaled = gram[:-1, :-1] * factor[:, None] * factor
    scaled = scaled + np.eye(count) * np.where(factor == 0, 1, damping / (1 + damping))
    return -np.sum(sweep(scaled) * (gram[-1, :-1] * factor)[:, None], axis=0) * factor


def _solve_dense(gram: np.ndarray, inverse_scale: np.ndarray, damping: float) -> np.ndarray:
    scaled = gram[:-1, :-1] * np.outer(inverse_scale, inverse_scale) + damping * np.eye(len(inverse_scale))
    return np.linalg.solve(scaled, gram[-1, :-1] * inverse_scale) * inverse_scale


def _solve_factored(triangle: np.ndarray, inverse_scale: np.ndarray, damping: float) -> np.ndarray:
    left, singular, right = np.linalg.svd(triangle[:-1, :-1] * inverse_scale)
    gains = np.where(singular > 1e-14 * singular[0], singular / (singular**2 + damping), 0)
    return (triangle[:-1, -1] @ left * gains) @ right * inverse_scale


NORMAL = Algebra(lambda gram: gram, _solve_normal, 1e-13, 1e-6)
"""The normal equations, in primitives that compile. They are quick, but square the condition number."""
DENSE = NORMAL._replace(solve=_solve_dense, least_damping=1e-11)
"""The same through LAPACK, for hundreds of parameters."""
FACTORED = Algebra(lambda triangle: triangle.T @ triangle, _solve_factored, 1e-30, 1e-26)
"""The triangle of a QR factoring, which keeps the digits that the normal equations lose."""


def factored(rows: np.ndarray) -> np.ndarray:
    """The matrix for `FACTORED`."""
    triangle = np.zeros((len(rows), len(rows)))
    triangle[: rows.shape[1]] = np.linalg.qr(rows.T, mode="r") if np.isfinite(rows).all() else np.nan
    return triangle


def begin(start: Value, damping: Value = DAMPING) -> State:
    count = len(start)
    return State(
        point=start,
        cost=np.float64(np.inf),
        matrix=np.zeros((count + 1, count + 1)),
        scale=np.zeros(count),
        trial=start,
        promise=np.float64(0),
        damping=np.float64(1) * damping,
        growth=np.float64(2),
        idle=np.float64(0),
        walls=np.float64(0),
        steps=np.float64(-1),
        status=np.float64(RUNNING),
    )


def advance(state: State, problem: Problem, algebra: Algebra) -> State:
    """Try the step that was proposed, keep it or not, and propose the next."""
    cost, matrix = problem.evaluate(state.trial)
    lengths = diagonal(algebra.gram(matrix))
    finite = cost + np.sum(lengths) < np.inf
    first = state.steps < 0
    # A parameter's own rounding moves the model by its size times its derivative.
    grain = _EPSILON**2 * (problem.size + np.sum(np.square(state.point * state.scale)))
    blur = 8 * np.sqrt(grain * state.cost) + 64 * _EPSILON * state.cost
    fall = state.cost - cost
    # Below the blur the cost cannot judge a step, though the gradient still points the way.
    ratio = np.where((np.abs(state.promise) <= blur) & (fall >= -blur), 1, fall / np.abs(state.promise))
    # A step after which the model barely depends on a parameter has run onto a plateau that it could not leave.
    lost = np.sum(np.where(lengths < 1e-8 * np.square(state.scale), 1.0, 0.0) * (lengths > 0))
    kept = finite & (first | ((ratio > 1e-4) & ((lost * problem.size == 0) | (state.damping > 1e3))))

    point, cost = np.where(kept, state.trial, state.point), np.where(kept, cost, state.cost)
    matrix = np.where(kept, matrix, state.matrix)
    gram = algebra.gram(matrix)
    scale = np.where(kept, np.maximum(np.sqrt(lengths), problem.memory * state.scale), state.scale)
    excess = 2 * np.minimum(ratio, 1) - 1
    change = np.where(first, 1, np.where(kept, np.maximum(0.1, 1 - excess * excess * excess), state.growth))
    damping = np.minimum(np.maximum(state.damping * change, algebra.least_damping), 1e30)
    moved = kept & (first | (fall > blur + problem.tolerance * cost))
    idle, walls = np.where(moved, 0, state.idle + 1), np.where(moved, 0, state.walls + np.where(finite, 0, 1))

    downhill = gram[-1, :-1]
    held = (scale == 0) | ((point <= problem.lower) & (downhill <= 0)) | ((point >= problem.upper) & (downhill >= 0))

    def solve_holding(carry: tuple[Value, Value, Value]) -> tuple[Value, Value, Value]:
        """A parameter on a bound is held too if the others would drag it outside, and the rest are solved again."""
        step = algebra.solve(matrix, carry[0], damping)
        dragged = ((point <= problem.lower) & (step < 0)) | ((point >= problem.upper) & (step > 0))
        return np.where(dragged, 0, carry[0]), step, np.sum(np.where(dragged, carry[0], 0))

    unsolved = np.where(held, 0, 1 / scale), np.zeros(len(point)), np.float64(1)
    step = while_loop(lambda carry: carry[2] > 0, solve_holding, unsolved)[1]
    trial = np.minimum(np.maximum(point + step, problem.lower), problem.upper)
    cut = np.where(trial == point + step, 0, point + step - trial)
    hope = np.sum(step * (downhill + damping * scale * (scale * step)))
    promise = hope - np.sum(
        cut * (2 * damping * scale * (scale * step) + np.sum(gram[:-1, :-1] * cut[:, None], axis=0))
    )

    settled = (np.abs(hope) <= problem.tolerance * cost + grain) & (damping <= algebra.negligible_damping)
    if problem.tolerance > 1e-8:  # The cost is then rough, and may reject the last small steps for ever.
        settled |= ~kept & (np.abs(state.promise) <= 10 * problem.tolerance * cost) & (state.damping <= 1e-4)
    status = np.where(state.steps + 1 >= problem.limit, EXHAUSTED, RUNNING)
    patience = 7 if problem.tolerance > 1e-8 else 24  # The last digits may come slowly, unseen by the cost.
    status = np.where(idle >= patience, np.where(walls > 0, BLOCKED, CONVERGED), status)
    status = np.where(first & ~finite, UNDEFINED, np.where(settled, CONVERGED, status))
    growth = np.where(kept, 2, 2 * state.growth)
    return State(point, cost, matrix, scale, trial, promise, damping, growth, idle, walls, state.steps + 1, status)


def pull(state: State, problem: Problem, algebra: Algebra) -> Value:
    """The greatest share of the cost that a move of one parameter still promises. At a smooth minimum it is nothing."""
    gram = algebra.gram(state.matrix)
    downhill, lengths = gram[-1, :-1], diagonal(gram)
    is_free = (lengths > 0) & np.where(downhill < 0, state.point > problem.lower, state.point < problem.upper)
    return np.max(np.where(is_free, downhill * downhill / lengths, 0)) / (state.cost + 1e-18 * problem.size + 1e-300)


def minimize(problem: Problem, start: Value, damping: Value) -> State:
    """The whole iteration as one loop, to be compiled."""
    with np.errstate(all="ignore"), only_natively():
        return while_loop(
            lambda state: state.status == RUNNING, lambda s: advance(s, problem, NORMAL), begin(start, damping)
        )


def iterate(problem: Problem, start: np.ndarray, algebra: Algebra, **options: Any) -> Iterator[State]:
    """The same iteration from Python, one state at a time."""
    state = begin(start, **options)
    while state.status == RUNNING:
        with np.errstate(all="ignore"):
            state = advance(state, problem, algebra)
        yield state


def last(states: Iterator[Any]) -> Any:
    return deque(states, maxlen=1)[0]
