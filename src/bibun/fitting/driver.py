"""Runs a model's fits: natively, on all cores or a GPU for a batch, and again with more care where that is needed."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bibun.backends.cpu.cores import thread_count
from bibun.fitting import probing, solver
from bibun.fitting.blocks import by_blocks
from bibun.fitting.covariance import Uncertainty, invert
from bibun.fitting.losses import robust_variance, spread
from bibun.fitting.models import Model
from bibun.fitting.parameters import Function
from bibun.fitting.starts import candidates
from bibun.ops.devices import to_device

FLAT, TOO_FEW, RUNAWAY, MISLED = 5.0, 6.0, 7.0, 8.0
REASONS = {
    solver.CONVERGED: "converged",
    solver.EXHAUSTED: "it was still moving at the limit of steps; start nearer, or raise max_iterations",
    solver.BLOCKED: "it ran into values at which the model is not finite; give bounds, or another start",
    solver.UNDEFINED: "the model or its derivative is not finite at the starting values; give others",
    FLAT: "the model does not respond to its parameters there; start nearer to the data",
    RUNAWAY: "some parameters grow without end and cancel each other; use a simpler model, or give bounds",
    MISLED: "the cost still falls nearby, where the model's derivatives say that it cannot; smooth the model's jumps, "
    "or give its solver fixed steps",
    TOO_FEW: "there are fewer points than free parameters",
}
COST, STEPS, STATUS, LOST = range(-4, 0)
_MOST_LOST = 1e7  # Past this, the normal equations give fewer than about eight digits.
_PROBED_ROWS = 8
_CHUNK = 2**14  # Points in one native call of a batch.
_CARD_CHUNK = 2**26  # Derivatives in one call on a GPU.
_CARD_ROWS = 64  # The fewest in such a call.
_CARD_ROUNDS = (40, 400)  # There rows wait for slower ones, so those are stopped early, and begun again apart.


class Task(NamedTuple):
    """One spectrum, or one a row. The fields after `model` are the arguments of `Model.solve`."""

    model: Model
    x: np.ndarray
    bounds: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    settings: np.ndarray

    def row(self, at: int) -> "Task":
        weight = self.weight[at] if self.weight.ndim == 2 else self.weight
        return self._replace(y=self.y[at], weight=weight, settings=self.settings[at])

    def starting(self, point: np.ndarray) -> "Task":
        settings = self.settings.copy()
        settings[..., self.model.free] = point
        return self._replace(settings=settings)

    def mended(self) -> "Task":
        return self._replace(model=self.model.mended)

    def undefined_points(self) -> np.ndarray:
        """The positions of the points in use at which the model is not finite, for the starting values."""
        model, settings = self.model, self.settings
        with np.errstate(all="ignore"):
            curve = model.curve(self.x, model.complete(list(settings[model.free]), settings), len(self.y))
            return np.flatnonzero(np.isfinite(self.y * self.weight) & ~np.isfinite(curve))


class Solution(NamedTuple):
    outcome: np.ndarray
    """The free parameters, and then `COST`, `STEPS`, `STATUS` and `LOST`."""
    inverse: np.ndarray
    curve: np.ndarray
    blind: np.ndarray | None = None


def solve(task: Task, device: str = "cpu") -> Solution:
    """Only a batch goes to a GPU."""
    if task.y.ndim == 2:
        return _solve_batch(task, device)
    quick = _attempt(task)
    return quick if _is_sound(quick.outcome) else _rescue(task, quick)


def verified(task: Task, solution: Solution) -> Solution:
    """Probing costs more than a fit, so only a solution whose residuals or parameters raise a doubt gets it."""

    def is_missed(y: np.ndarray, curve: np.ndarray, weight: np.ndarray) -> Any:
        return probing.has_structure((y - curve) * weight)

    arrays = task.y, solution.curve, task.weight
    doubts = by_blocks(is_missed, *arrays) if task.y.ndim == 2 else is_missed(*arrays)
    if solution.blind is not None:
        doubts = doubts | solution.blind.any(axis=(-2, -1))
    if task.y.ndim == 1:
        is_doubted = (doubts or task.model.branches) and solution.outcome[STATUS] == solver.CONVERGED
        return _probed(task, solution) if is_doubted else solution
    blind, is_misleading = solution.blind, False
    for tried, at in enumerate(np.flatnonzero(doubts & (solution.outcome[:, STATUS] == solver.CONVERGED)).tolist()):
        if tried == _PROBED_ROWS and not is_misleading:  # The rows share a model, and it is only an imperfect one.
            break
        row = Solution(solution.outcome[at], solution.inverse[at], solution.curve[at])
        if (better := _probed(task.row(at), row)) is not row:
            is_misleading, blind = True, np.zeros_like(solution.inverse) if blind is None else blind
            solution.outcome[at], solution.inverse[at], solution.curve[at] = better[:3]
            blind[at] = 0 if better.blind is None else better.blind
    return solution._replace(blind=blind)


def _probed(task: Task, solution: Solution) -> Solution:
    model, used = task.model, np.isfinite(task.y * task.weight)

    def cost(point: np.ndarray) -> float:
        try:
            with np.errstate(all="ignore"):
                curve = model.curve(task.x, model.complete(list(point), task.settings), len(task.y))
                residuals = ((task.y - curve) * task.weight)[used]
                squares = float(residuals.dot(residuals))
            return squares if squares == squares else np.inf
        except (ArithmeticError, ValueError):  # A probe may leave the model's domain.
            return np.inf

    # Data that are all 0 have no size of their own, and then the cost at the start gives one.
    rounding = 1e-20 * (np.sum(np.square(task.y * task.weight)[used]) or cost(task.settings[model.free]))
    for attempt in range(5):
        point = solution.outcome[:COST]
        variance = solution.outcome[COST] / max(np.count_nonzero(used) - len(point), 1)
        sizes = np.maximum(np.abs(point), np.abs(task.settings[model.free]))
        sizes, margin = np.where(sizes > 0, sizes, 1), 0.3 * variance + rounding
        lower = probing.lower_point(cost, point, solution.inverse * variance, sizes, task.bounds, margin)
        if lower is None and model.branches:  # Each jump may hide a minimum.
            starts = probing.around(point, sizes, task.bounds, 60 if model.compiles else 3)
            ends = [_restarted(task, start) for start in starts]
            lower = min([probing.descend(cost, point, sizes, task.bounds, margin), *ends], key=cost)
            lower = lower if cost(lower) < cost(point) - margin else None
        if lower is None or solution.outcome[STATUS] != solver.CONVERGED:
            return solution
        if attempt:  # The derivatives have led astray twice.
            lower = probing.descend(cost, lower, sizes, task.bounds, margin)
        steps = solution.outcome[STEPS]
        solution = solve(task.starting(lower))
        solution.outcome[STEPS] += steps
    solution.outcome[STATUS] = MISLED
    return solution


def _restarted(task: Task, start: np.ndarray) -> np.ndarray:
    try:
        return solve(task.starting(start)).outcome[:COST]
    except (ArithmeticError, ValueError):  # It may be outside the model's domain.
        return start


def _needs_mending(task: Task, status: float) -> bool:
    """Whether it may have been a slope that was not finite, and not the model's value."""
    if task.model.mends:
        return False
    return status == solver.BLOCKED or (status == solver.UNDEFINED and not len(task.undefined_points()))


def _attempt(task: Task) -> Solution:
    if task.model.compiles:
        with contextlib.suppress(TypeError):
            return _solve_natively(task)
    # It cannot be traced, as with an `if` on a parameter. Forward mode works uncompiled, or raises the real error.
    solution = _solve_carefully(task)
    task.model.compiles = False
    return solution


def steps(task: Task, damping: float = 1e-3, memory: float = 0.9) -> Iterator[solver.State]:
    """The iteration from Python, on a QR factoring."""
    model, x, bounds, y, _, settings = task
    weight = np.where(np.isfinite(y), task.weight, np.nan)
    ways = [model.linearize, model.native("linearize", x.shape)][: 1 + model.compiles]

    def evaluate(point: np.ndarray) -> tuple[Any, np.ndarray]:
        try:
            cost, rows = ways[-1](point, x, y, weight, settings, np.array(settings[-1]))
        except TypeError:
            if len(ways) == 1:
                raise
            ways.pop()
            return evaluate(point)
        return rows[-1] @ rows[-1] if cost is None else cost, solver.factored(rows)

    problem = solver.Problem(evaluate, bounds[0], bounds[1], np.nansum(np.square(y * weight)), settings[-2])
    return solver.iterate(problem._replace(memory=memory), settings[model.free], solver.FACTORED, damping=damping)


def guess(task: Task) -> Task:
    """Fill in the starting values that are NaN, with the best of many short fits."""
    if task.y.ndim == 2:
        return task._replace(settings=np.stack([guess(task.row(at)).settings for at in range(len(task.y))]))
    model, (lower, upper) = task.model, task.bounds
    given = task.settings[model.free]
    missing, best, least, hits = np.isnan(given), None, np.inf, 0
    short = task._replace(settings=np.append(task.settings[:-2], [60, task.settings[-1]]))
    floor = 1e-24 * np.nansum(np.square(task.y * task.weight))
    for tries, values in enumerate(candidates(task.x, task.y, int(missing.sum()))):
        point = given.copy()
        point[missing] = values
        # A value outside its bounds is folded between them, so that the tries stay different.
        with np.errstate(all="ignore"):
            folded = np.where(np.isfinite(upper - lower), lower + (upper - lower) * ((tries * 0.618 + 0.5) % 1), point)
        point = np.clip(np.where((point < lower) | (point > upper), folded, point), lower, upper)
        outcome = _attempt(short.starting(point)).outcome
        if outcome[STATUS] == solver.UNDEFINED and _needs_mending(short.starting(point), solver.UNDEFINED):
            short = short.mended()
            outcome = _attempt(short.starting(point)).outcome
        found, cost = outcome[:COST], outcome[COST]
        best = point if best is None else best
        same = abs(cost - least) <= 1e-6 * cost + floor and cost < np.inf
        # Of equal fits, such as a width and its negative, the one with fewer negative values is what people expect.
        if (cost < least and not same) or (same and np.sum(found < 0) < np.sum(best < 0)):
            best = found
        hits = hits + 1 if same else 0 if cost < least else hits
        least = min(least, cost)
        if hits >= 0.7 * tries >= 20 or (tries >= 30 and not short.model.compiles):
            break
    return task.starting(np.asarray(best))


def solve_robustly(task: Task, scale: float | None, device: str) -> tuple[Solution, np.ndarray, Task]:
    """Also returns what stands for the reduced χ². Without a scale, it is found from the residuals, in rounds."""
    model, loss = task.model, task.model.loss
    assert loss is not None

    def each_row(function: Any, curve: np.ndarray, *more: np.ndarray) -> np.ndarray:
        rows = zip(np.atleast_2d((task.y - curve) * task.weight), *map(np.atleast_1d, more), strict=True)
        values = [function(r[np.isfinite(r)], *rest) if np.isfinite(r).any() else np.nan for r, *rest in rows]
        return np.reshape(values, task.y.shape[:-1])

    floor = 1e-12 * each_row(lambda r: np.abs(r).max() or 1.0, np.zeros(1))
    # The first round's scale is the data's own spread, so it sets aside only the wildest points.
    wanted = each_row(lambda r: spread(r - np.median(r)) or np.ptp(r), np.zeros(1)) if scale is None else scale
    begun = current = task._replace(settings=task.settings.copy())
    for _ in range(12):
        current.settings[..., -1] = used = np.maximum(wanted, floor)
        solution = solve(current, device)
        wanted = loss.tuning * each_row(spread, solution.curve) if scale is None else scale
        if not np.any(np.abs(np.maximum(wanted, floor) - used) > 1e-3 * used):
            break
        current = current.starting(solution.outcome[..., :COST])
    begun.settings[..., -1] = used
    variance = each_row(lambda r, s: robust_variance(loss, r, s, len(r) - len(model.free)), solution.curve, used)
    # Huber's formula takes the unweighted JᵀJ; the mean weight undoes the weights that the solver applied.
    mean_weight = each_row(lambda r, s: np.mean(loss.weight(np.square(r / s))), solution.curve, used)
    return solution._replace(inverse=solution.inverse * mean_weight[..., None, None]), variance, begun


def _solve_natively(task: Task) -> Solution:
    """A pointwise model is padded to a length for which it has code, so that a new length costs no compiling."""
    model, x, bounds, y, weight, settings = task
    length = len(y) if x.shape in model.shapes else model.padded_length(x.shape)
    if length > len(y):
        source = np.minimum(np.arange(length), len(y) - 1)
        padded = x.take(source, axis=-1), bounds, np.append(y, np.full(length - len(y), np.nan)), weight[source]
        # The tape does not show a use of len(x), nor what the model has captured since, so the result is checked.
        with contextlib.suppress(ValueError, IndexError, TypeError), np.errstate(all="ignore"):
            outcome, inverse, curve = model.native("solve", padded[0].shape)(*padded, settings)
            model.shapes.add(padded[0].shape)
            eager = model.curve(x, model.complete(list(outcome[:COST]), settings), len(y))
            close = 1e-12 * np.max(np.abs(eager), where=np.isfinite(eager), initial=0)
            if np.isclose(eager, curve[: len(y)], rtol=0, atol=close, equal_nan=True).all():
                return Solution(outcome, inverse, eager)
        model.pointwise = False
    solution = Solution(*model.native("solve", x.shape)(x, bounds, y, weight, settings))
    model.shapes.add(x.shape)
    return solution


def _is_sound(outcome: np.ndarray) -> Any:
    return (outcome[STATUS] == solver.CONVERGED) & (outcome[LOST] < _MOST_LOST)


def _rescue(task: Task, quick: Solution) -> Solution:
    """Go on from where the normal equations lost their digits. If that fails, begin again with shorter steps."""
    status, limit = quick.outcome[STATUS], task.settings[-2]
    if np.sum(np.isfinite(task.y * task.weight)) < len(task.model.free):
        quick.outcome[STATUS] = TOO_FEW
        return quick
    if _needs_mending(task, status):
        return solve(task.mended())
    if not task.model.compiles:  # That attempt was already the careful one.
        return quick
    if status == solver.UNDEFINED or (status == solver.EXHAUSTED and quick.outcome[LOST] < _MOST_LOST):
        return quick
    task = task._replace(settings=np.append(task.settings[:-2], [min(limit, 1000), task.settings[-1]]))
    best = _solve_carefully(task.starting(quick.outcome[:COST]), damping=1e-9)
    best.outcome[STEPS] += quick.outcome[STEPS]
    if best.outcome[STATUS] != solver.CONVERGED or status != solver.CONVERGED or best.blind is not None:
        other = _solve_carefully(task, damping=100.0, memory=1.0)
        if other.outcome[STATUS] == solver.CONVERGED and other.outcome[COST] < best.outcome[COST] * (1 - 1e-9):
            return other
    return best


def _solve_carefully(task: Task, **options: float) -> Solution:
    state, model = solver.last(steps(task, **options)), task.model
    with np.errstate(all="ignore"):
        curve = np.array(model.curve(task.x, model.complete(list(state.point), task.settings), len(task.y)))
    uncertainty: Uncertainty = invert(state.matrix[:-1, :-1])
    # The model is flat if doubling any parameter would change nothing that the residuals could show.
    lengths = np.linalg.norm(state.matrix[:, :-1], axis=0)
    reach = lengths * np.abs(state.point)
    responds, status = (reach > 1e-9 * np.sqrt(state.cost)) | ((state.point == 0) & (lengths > 0)), state.status
    if np.sum(np.isfinite(task.y * task.weight)) < len(model.free):
        status = TOO_FEW
    elif status == solver.CONVERGED and state.cost > 0 and not responds.any():
        status = FLAT
    elif status == solver.CONVERGED and uncertainty.blind is not None:
        size = np.sqrt(np.nansum(np.square(task.y * task.weight)))
        status = RUNAWAY if reach[uncertainty.blind.any(axis=0)].max(initial=0) > 1e5 * size > 0 else status
    outcome = np.append(state.point, [state.cost, state.steps, status, 1])
    return Solution(outcome, uncertainty.finite, curve, uncertainty.blind)


def _run_on_cores(task: Task, results: list[np.ndarray]) -> None:
    from concurrent.futures import ThreadPoolExecutor

    model, x, bounds, y, weight, settings = task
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
        for result, found in zip(results, worker(x, bounds, *rows), strict=True):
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
    (model, x, bounds, y, weight, settings), outcomes = task, results[0]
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
    results = [np.zeros((total, count + 4)), np.zeros((total, count, count)), np.zeros(task.y.shape)]
    for run in [_run_on_cores] if device == "cpu" else [_run_on_card, _run_on_cores]:
        with contextlib.suppress(TypeError):  # The model cannot be traced so. Every row is left as not yet run.
            run(task, results)
            break

    undefined = np.flatnonzero(results[0][:, STATUS] == solver.UNDEFINED)
    if 2 * len(undefined) > total and _needs_mending(task.row(undefined[0]), solver.UNDEFINED):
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
