"""Runs a model's fits: natively, on all cores or a GPU for a batch, and again with more care where that is needed."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from bibun.backends.cpu.cores import thread_count
from bibun.fitting import solver
from bibun.fitting.covariance import Uncertainty, invert
from bibun.fitting.derivatives import derivatives
from bibun.fitting.parameters import Function
from bibun.fitting.tasks import COST, FLAT, LOST, RUNAWAY, STATUS, STEPS, TOO_FEW, Solution, Task
from bibun.ops.devices import to_device

_MOST_LOST = 1e7  # Past this, the normal equations give fewer than about eight digits.
_CHUNK = 2**14  # Points in one native call of a batch.
_CARD_CHUNK = 2**26  # Derivatives in one call on a GPU.
_CARD_ROWS = 64  # The fewest in such a call.
_CARD_ROUNDS = (40, 400)  # There rows wait for slower ones, so those are stopped early, and begun again apart.


def solve(task: Task, device: str = "cpu") -> Solution:
    """Only a batch goes to a GPU."""
    if task.y.ndim == 2:
        return _solve_batch(task, device)
    quick = attempt(task)
    return quick if _is_sound(quick.outcome) else _rescue(task, quick)


def needs_mending(task: Task, status: float) -> bool:
    """Whether it may have been a slope that was not finite, and not the model's value."""
    if task.model.differentiate is not derivatives:
        return False
    return status == solver.BLOCKED or (status == solver.UNDEFINED and not len(task.undefined_points()))


def attempt(task: Task) -> Solution:
    if task.model.compiles:
        try:  # A context manager would add three calls to every fit.
            return _solve_natively(task)
        except TypeError:
            pass
    # It cannot be traced, as with an `if` on a parameter. Forward mode works uncompiled, or raises the real error.
    solution = _solve_carefully(task)
    task.model.compiles = False
    return solution


def steps(task: Task, memory: float = 0.9) -> Iterator[solver.State]:
    """The iteration from Python, on a QR factoring."""
    model = task.model
    algebra = (
        solver.FACTORED._replace(negligible_damping=1e-10) if model.obstacle or model.has_solver else solver.FACTORED
    )
    problem = _problem(task)._replace(memory=memory)
    return solver.iterate(problem, task.settings[model.free], algebra, damping=task.damping)


def _problem(task: Task) -> solver.Problem:
    model, x, bounds, y, _, settings, spread, _ = task
    weight = np.where(np.isfinite(y), task.weight, np.nan)
    ways = [model.linearize, model.native("linearize", x.shape)] if model.compiles else [model.linearize]

    def evaluate(point: np.ndarray) -> tuple[Any, np.ndarray]:
        try:
            cost, rows = ways[-1](point, x, y, weight, settings, spread)
        except TypeError:
            if len(ways) == 1:
                raise
            ways.pop()
            return evaluate(point)
        except (ArithmeticError, ValueError):  # Plain code may refuse a step outside its domain.
            if not model.obstacle:
                raise
            return np.nan, np.full((len(point) + 1,) * 2, np.nan)
        return rows[-1] @ rows[-1] if cost is None else cost, solver.factored(rows)

    return solver.Problem(evaluate, bounds[0], bounds[1], task.size, settings[-2], model.tolerance(len(y)))


def _solve_natively(task: Task) -> Solution:
    """A pointwise model is padded to a length for which it has code, so that a new length costs no compiling."""
    model, x, bounds, y, weight, settings, spread, damping = task
    length = len(y) if x.shape in model.shapes or x.shape[-1] != len(y) else model.padded_length(x.shape)
    if length > len(y):
        source = np.minimum(np.arange(length), len(y) - 1)
        padded = x.take(source, axis=-1), bounds, np.append(y, np.full(length - len(y), np.nan)), weight[source]
        # The tape does not show a use of len(x), nor what the model has captured since, so the result is checked.
        with contextlib.suppress(ValueError, IndexError, TypeError), np.errstate(all="ignore"):
            outcome, inverse, curve = model.native("solve", padded[0].shape)(*padded, settings, spread, damping)
            model.shapes.add(padded[0].shape)
            eager = model.curve(x, model.complete(list(outcome[:COST]), settings), len(y))
            close = 1e-12 * np.max(np.abs(eager), where=np.isfinite(eager), initial=0)
            if np.isclose(eager, curve[: len(y)], rtol=0, atol=close, equal_nan=True).all():
                return Solution(outcome, inverse, eager)
        model.pointwise = False
    solution = Solution(*model.native("solve", x.shape)(x, bounds, y, weight, settings, spread, damping))
    model.shapes.add(x.shape)
    return solution


def _is_sound(outcome: np.ndarray) -> Any:
    return (outcome[STATUS] == solver.CONVERGED) & (outcome[LOST] < _MOST_LOST)


def _rescue(task: Task, quick: Solution) -> Solution:
    """Go on from where the normal equations lost their digits. If that fails, begin again with shorter steps."""
    status, limit = quick.outcome[STATUS], task.settings[-2]
    if task.points < len(task.model.free) and not task.model.gives_gram:
        quick.outcome[STATUS] = TOO_FEW
        return quick
    if needs_mending(task, status):
        return solve(task.mended())
    # An uncompiled attempt was already the careful one, and a global fit judges its parts itself.
    if not task.model.compiles or task.model.gives_gram:
        return quick
    if status == solver.UNDEFINED or (status == solver.EXHAUSTED and quick.outcome[LOST] < _MOST_LOST):
        return quick
    task = task._replace(settings=np.append(task.settings[:-2], [min(limit, 1000), task.settings[-1]]))
    best = _solve_carefully(task.starting(quick.outcome[:COST])._replace(damping=np.array(1e-9)))
    best.outcome[STEPS] += quick.outcome[STEPS]
    if best.outcome[STATUS] != solver.CONVERGED or status != solver.CONVERGED or best.blind is not None:
        other = _solve_carefully(task._replace(damping=solver.CAUTIOUS_DAMPING), memory=1.0)
        if other.outcome[STATUS] == solver.CONVERGED and other.outcome[COST] < best.outcome[COST] * (1 - 1e-9):
            return other
    return best


def _solve_carefully(task: Task, memory: float = 0.9) -> Solution:
    state, model = solver.last(steps(task, memory)), task.model
    with np.errstate(all="ignore"):
        curve = np.array(task.curve(state.point))
        pull, likeness = solver.pull(state, _problem(task), solver.FACTORED), model.likeness(curve, task.y, task.weight)
    outcome = np.append(state.point, [state.cost, state.steps, state.status, 1, pull, likeness])
    if model.gives_gram:
        return Solution(outcome, solver.FACTORED.gram(state.matrix), curve)
    uncertainty: Uncertainty = invert(state.matrix[:-1, :-1], blur=1e-8 if model.obstacle else 1e-14)
    # The model is flat if doubling any parameter would change nothing that the residuals could show.
    lengths = np.linalg.norm(state.matrix[:, :-1], axis=0)
    reach = lengths * np.abs(state.point)
    responds, status = (reach > 1e-9 * np.sqrt(state.cost)) | ((state.point == 0) & (lengths > 0)), state.status
    if task.points < len(model.free):
        status = TOO_FEW
    elif status == solver.CONVERGED and state.cost > 0 and not responds.any():
        status = FLAT
    elif status == solver.CONVERGED and uncertainty.blind is not None:
        size = np.sqrt(task.size)
        status = RUNAWAY if reach[uncertainty.blind.any(axis=0)].max(initial=0) > 1e5 * size > 0 else status
    outcome[STATUS] = status
    return Solution(outcome, uncertainty.finite, curve, uncertainty.blind)


def _run_on_cores(task: Task, results: list[np.ndarray]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    model, x, bounds, y, weight, settings, spread, _ = task
    size = int(np.clip(_CHUNK // y.shape[1], 1, 64))
    weights = weight if weight.ndim == 2 else np.tile(weight, (size, 1))
    firsts = range(0, len(y), size)
    pending = iter(firsts)
    count = max(1, min(thread_count(), len(firsts) // 4))
    workers = [model.native("solve_rows", x.shape, number) for number in range(count)]

    def run(worker: Function, first: int) -> None:
        part = slice(first, first + size)
        rows = [y[part], weights[part] if weight.ndim == 2 else weights[: len(y[part])], settings[part]]
        if spare := size - len(rows[0]):  # Rows of NaN end at once, and every batch then runs the same code.
            rows = [np.concatenate([each, np.full((spare, each.shape[1]), np.nan)]) for each in rows]
        for result, found in zip(results, worker(x, bounds, spread, *rows), strict=True):
            result[part] = found[: size - spare]

    def work(worker: Function) -> None:
        for first in pending:
            run(worker, first)

    for worker in workers:  # Tracing swaps what the model captures, so it is done before any thread runs.
        run(worker, next(pending))
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            list(pool.map(work, workers))
        finally:
            list(pending)  # On Ctrl-C, the threads stop after the rows that they have in hand.


def _run_on_card(task: Task, results: list[np.ndarray]) -> None:
    """The rows that outlast all rounds are left as not yet run."""
    (model, x, bounds, y, weight, settings, *_), outcomes = task, results[0]
    width, pending = len(model.free) + 1, np.arange(len(y))
    method: Any = model.native("solve_abreast", x.shape)

    def solved(rows: Any, limit: int) -> Any:
        limited = settings[rows].copy()
        limited[:, -2] = np.minimum(limited[:, -2], limit)
        given = x, bounds, y[rows], weight[rows] if weight.ndim == 2 else weight, limited
        return method(*(to_device(each, "cuda") for each in given))

    if not method.executables:
        solved(np.zeros(_CARD_ROWS, int), 1)
    if any(each.callbacks for each in method.executables):
        raise TypeError("the model needs the host, so a GPU would fit one spectrum after another.")
    # Calls take a power of two of rows, so that few sizes are compiled.
    most = 1 << (max(_CARD_CHUNK // (max(y.shape[1], width) * width), 1).bit_length() - 1)
    for limit in _CARD_ROUNDS:
        size = min(1 << (max(len(pending), _CARD_ROWS) - 1).bit_length(), most)
        for first in range(0, len(pending), size):
            part = pending[first : first + size]
            is_run = part[-1] - part[0] == len(part) - 1  # Then rows go to the GPU and back with no other copy.
            rows = slice(part[0], part[-1] + 1) if is_run else part
            found = solved(rows if len(part) == size else np.resize(part, size), limit)
            for result, each in zip(results, found, strict=True):
                each.fetch_into(fetched := result[rows])
                result[rows] = fetched
        pending = pending[(outcomes[pending, STATUS] == solver.EXHAUSTED) & (settings[pending, -2] > limit)]
        outcomes[pending, STATUS] = solver.RUNNING


def _solve_batch(task: Task, device: str) -> Solution:
    total, count = len(task.y), len(task.model.free)
    side = count + task.model.gives_gram
    results = [np.zeros((total, count - COST)), np.zeros((total, side, side)), np.zeros(task.y.shape)]
    runs = [_run_on_cores] if device == "cpu" or task.spread is not None else [_run_on_card, _run_on_cores]
    for run in runs if task.model.compiles else ():
        with contextlib.suppress(TypeError):  # The model cannot be traced so. Every row is left as not yet run.
            run(task, results)
            break

    undefined = np.flatnonzero(results[0][:, STATUS] == solver.UNDEFINED)
    if 2 * len(undefined) > total and needs_mending(task.row(undefined[0]), solver.UNDEFINED):
        return _solve_batch(task.mended(), device)
    blind = None
    for at in np.flatnonzero(~_is_sound(results[0].T)).tolist():
        quick = Solution(*(each[at] for each in results))
        again = solve(task.row(at)) if quick.outcome[STATUS] == solver.RUNNING else _rescue(task.row(at), quick)
        results[0][at], results[1][at], results[2][at] = again[:3]
        if again.blind is not None:
            blind = np.zeros_like(results[1]) if blind is None else blind
            blind[at] = again.blind
    return Solution(results[0], results[1], results[2], blind)
