"""Decides which claims of convergence to doubt, probes those, and goes on from any lower point."""

import functools
from typing import Any

import numpy as np

from bibun.fitting import driver, posing, probing, solver
from bibun.fitting.derivatives import derivatives
from bibun.fitting.tasks import COST, LIKENESS, MISLED, PULL, STATUS, STEPS, Solution, Task

PROBED_ROWS = 8
_MOST_PULL = 1e-6
_MOST_LIKENESS = 0.3


def doubts(task: Task, solution: Solution) -> Any:
    """Probing costs more than a fit, so it is for a solution with a gradient left, on a bound, with a parameter that is
    undetermined, or whose neighbouring residuals are alike."""
    outcome = solution.outcome
    found = _is_missed(solution) | _is_pulled(task, solution)
    if task.bounds is not task.model.unbounded:
        found |= ((outcome[..., None, :COST] == task.bounds) & (task.bounds[0] < task.bounds[1])).any(axis=(-2, -1))
    return found if solution.blind is None else found | solution.blind.any(axis=(-2, -1))


def verified(task: Task, solution: Solution) -> Solution:
    doubted = doubts(task, solution)
    if task.y.ndim == 1:
        is_doubted = (doubted or task.model.branches) and solution.outcome[STATUS] == solver.CONVERGED
        return _probed(task, solution) if is_doubted else solution
    blind, is_misleading = solution.blind, False
    # Among many rows some residuals are alike by chance. At the usual cost, that is no reason to begin again.
    is_chance = doubted.mean() < 0.2 and doubted.any()
    usual = 4 * np.median(solution.outcome[:, COST]) if is_chance else -np.inf
    for tried, at in enumerate(worst_first(solution, doubted)):
        if tried == PROBED_ROWS and not is_misleading:  # The rows share a model, and it is only an imperfect one.
            break
        row = Solution(solution.outcome[at], solution.inverse[at], solution.curve[at])
        if (better := _probed(task.row(at), row, row.outcome[COST] > usual)) is not row:
            is_misleading, blind = True, np.zeros_like(solution.inverse) if blind is None else blind
            solution.outcome[at], solution.inverse[at], solution.curve[at] = better[:3]
            blind[at] = 0 if better.blind is None else better.blind
    return solution._replace(blind=blind)


def check_derivatives(task: Task, point: np.ndarray) -> None:
    """Raises, at a model's first fit, if it changes smoothly but not as its derivatives say, as after `tau.item()`."""
    model = task.model
    if model.is_checked or model.obstacle or model.has_solver:
        return
    if task.y.ndim == 2:
        task, point = task.row(row := int(np.argmax(task.points > 0))), point[row]
    plain = posing.with_quotients(task, "a check")
    try:
        with np.errstate(all="ignore"):
            quotients = np.array(
                [
                    [(plain.curve(point + move) - plain.curve(point - move)) / (2 * move.sum()) for move in moves]
                    for moves in np.diag(np.abs(point)) * np.array([1e-5, 3e-5])[:, None, None]
                ]
            )
    except Exception:  # It needs the dialect, or the point is on the edge of its domain.
        model.is_checked = True
        return
    weight = np.where(np.isfinite(task.y), 1.0, np.nan)
    with np.errstate(all="ignore"):
        slopes = derivatives(
            lambda free: model.curve(task.x, model.complete(free, task.settings), len(task.y)), list(point)
        )[1]
        size, doubt, error = (
            np.sqrt(np.nansum(np.square(each * weight), axis=-1))
            for each in (quotients[0], quotients[0] - quotients[1], quotients[0] - slopes)
        )
    for at in np.flatnonzero(
        (doubt < 1e-5 * size)
        & (error > 1e-2 * size)
        & (size * np.abs(point) > 1e-6 * np.linalg.norm(np.nan_to_num(task.y)))
    ):
        raise TypeError(f"the model drops part of its derivative in {model.names[model.free[at]]}, as .item() does.")
    model.is_checked = True


def worst_first(solution: Solution, doubted: np.ndarray) -> list[int]:
    rows = np.flatnonzero(doubted & (solution.outcome[:, STATUS] == solver.CONVERGED))
    return rows[np.argsort(-solution.outcome[rows, COST], kind="stable")].tolist()


def sizes_of(point: np.ndarray, start: np.ndarray) -> np.ndarray:
    sizes = np.maximum(np.abs(point), np.abs(start))
    return np.where(sizes > 0, sizes, 1)


def _is_pulled(task: Task, solution: Solution) -> Any:
    if task.model.has_solver or task.model.obstacle:
        return solution.outcome.T[PULL] > 100 * task.model.tolerance(task.y.shape[-1])
    return solution.outcome.T[PULL] > _MOST_PULL


def _is_missed(solution: Solution) -> Any:
    return solution.outcome.T[LIKENESS] > _MOST_LIKENESS


def _probed(task: Task, solution: Solution, may_restart: bool = True) -> Solution:
    model, points = task.model, task.points
    cost = (
        functools.partial(_solvers_cost, task) if model.has_solver or (model.compiles and model.branches) else task.cost
    )
    # Data that are all 0 have no size of their own, and then the cost at the start gives one.
    rounding = 1e-20 * (task.size or cost(task.settings[model.free]))
    for attempt in range(5):
        point = solution.outcome[:COST]
        variance = solution.outcome[COST] / max(points - len(point), 1)
        sizes, margin = sizes_of(point, task.settings[model.free]), 0.3 * variance + rounding
        if model.has_solver:  # It takes other steps for derivatives, and a change within its error means nothing.
            margin += abs(task.cost(point) - cost(point))
        lower = probing.lower_point(cost, point, solution.inverse * variance, sizes, task.bounds, margin)
        if lower is None and may_restart and not attempt and _is_missed(solution):
            # A long step may have left the right valley.
            cautious = _restarted(task._replace(damping=solver.CAUTIOUS_DAMPING), task.settings[model.free])
            lower = cautious if cost(cautious) < solution.outcome[COST] - margin else None
        # Nothing shows whether a model that is not differentiated branches, so there the residuals decide.
        may_jump = _is_missed(solution) if model.obstacle else model.branches or _is_pulled(task, solution)
        if lower is None and may_jump:  # Each jump may hide a minimum.
            starts = probing.around(point, sizes, task.bounds, 60 if model.compiles else 3)
            ends = [_restarted(task, start) for start in starts]
            if model.compiles and np.median([cost(end) for end in ends]) > cost(point) + margin:  # There are many.
                starts = probing.along_valley(point, solution.inverse * variance, task.bounds, 240)
                ends += [_restarted(task, start) for start in starts]
            lower = min([probing.descend(cost, point, sizes, task.bounds, margin), *ends], key=cost)
            lower = lower if cost(lower) < cost(point) - margin else None
        if lower is None or solution.outcome[STATUS] != solver.CONVERGED:
            return solution
        if attempt:  # The derivatives have led astray twice.
            lower = probing.descend(cost, lower, sizes, task.bounds, margin)
        before, solution = solution, driver.solve(task.starting(lower))
        solution.outcome[STEPS] += before.outcome[STEPS]
        is_near = np.square(solution.outcome[:COST] - point) <= 9 * variance * before.inverse.diagonal()
        if (model.obstacle or model.has_solver) and is_near.all():  # A solver's noise always leaves a lower point.
            return solution
    solution.outcome[STATUS] = MISLED
    return solution


def _solvers_cost(task: Task, point: np.ndarray) -> float:
    """That of a fit which takes no step. Loops then run natively, and an equation is solved as in the fit."""
    task = task.starting(point)
    task.settings[-2] = 0
    try:
        return float(driver.attempt(task).outcome[COST])
    except (ArithmeticError, ValueError):
        return np.inf


def _restarted(task: Task, start: np.ndarray) -> np.ndarray:
    try:
        return driver.solve(task.starting(start)).outcome[:COST]
    except (ArithmeticError, ValueError):  # It may be outside the model's domain.
        return start
