"""Global fits, in which data sets share some parameters.

The sets' own parameters are projected out: for given shared values each set is fitted apart, and Levenberg–Marquardt
moves the shared values on the sum of the sets' Schur complements. So the time is linear in the number of sets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.display.progress import progress, tick
from bibun.fitting import driver, probing, profiles, robust, solver, starts, verifying
from bibun.fitting.covariance import Uncertainty, invert
from bibun.fitting.joint_results import GlobalResult
from bibun.fitting.origins import Origin, for_errors, result_of
from bibun.fitting.results import FitError
from bibun.fitting.tasks import COST, MISLED, REASONS, STATUS, STEPS, TOO_FEW, Solution, Task

_OWN_STEPS = 200  # For each set, at each value of the shared parameters.
_SAMPLED_SETS, _SEARCHED_SETS = 7, 64
_LEAST_PIVOT = 1e-12


class Pass(NamedTuple):
    """All the sets, fitted for one value of the shared parameters."""

    solutions: list[Solution]
    outcomes: np.ndarray
    """One row a set."""
    cost: float

    @property
    def points(self) -> np.ndarray:
        return self.outcomes[:, :COST]


class Joint(NamedTuple):
    tasks: list[Task]
    """Each is one set, or a batch of them."""
    shared: list[int]
    """Positions among the free parameters."""

    @property
    def own(self) -> list[int]:
        return [at for at in range(len(self.tasks[0].model.free)) if at not in self.shared]

    @property
    def bounds(self) -> np.ndarray:
        return self.tasks[0].bounds[:, self.shared]

    @property
    def start(self) -> np.ndarray:
        return np.vstack([task.settings[..., task.model.free] for task in self.tasks])

    def each_set(self, at: int) -> Task:
        return self.tasks[0].row(at) if self.tasks[0].y.ndim == 2 else self.tasks[at]

    def split(self, table: np.ndarray) -> list[np.ndarray]:
        """The rows of each task."""
        ends = np.cumsum([len(np.atleast_2d(task.y)) for task in self.tasks])
        parts = np.split(table, ends[:-1])
        return [part if task.y.ndim == 2 else part[0] for task, part in zip(self.tasks, parts, strict=True)]

    def solve_sets(self, values: np.ndarray, points: np.ndarray) -> Pass:
        solutions = []
        for task, start in zip(self.tasks, self.split(points), strict=True):
            pinned = task.starting(start).pinning(self.shared, values)
            pinned.settings[..., -2] = _OWN_STEPS
            solutions.append(driver.solve(pinned._replace(model=task.model.twin(gives_gram=True))))
            tick()
        outcomes = np.vstack([each.outcome for each in solutions])
        return Pass(solutions, outcomes, float(outcomes[:, COST].sum()))

    def eliminate(self, found: Pass, holds: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Sweep the sets' own parameters out of their Gram matrices, but if `holds` not those on a bound.

        Returns the sum of the Schur complements; and, with the sets along the last axis, the swept matrices and the
        directions in which a set's own parameters are undetermined.
        """
        side = found.points.shape[1] + 1
        grams = np.concatenate([each.inverse.reshape(-1, side, side) for each in found.solutions])
        grams = np.ascontiguousarray(grams.transpose(1, 2, 0))
        lengths, blind = grams.diagonal().T.copy(), np.zeros((side - 1, side - 1, grams.shape[-1]))
        lower, upper = np.vstack(
            [np.broadcast_to(task.bounds, (len(np.atleast_2d(task.y)), 2, side - 1)) for task in self.tasks]
        ).transpose(1, 0, 2)
        is_held = holds & ((found.points <= lower) | (found.points >= upper))
        for done, at in enumerate(own := self.own):
            column = grams[at].copy()
            is_seen = column[at] > _LEAST_PIVOT * lengths[at]
            inverse = np.divide(1, column[at], out=np.zeros_like(column[at]), where=is_seen & ~is_held[:, at])
            blind[at, at] = ~is_seen
            for other in own[:done]:
                matters = np.square(column[other]) * lengths[other] > 1e-10 * lengths[at]
                blind[at, other] = np.where(~is_seen & matters, -column[other], 0)
            grams -= column[:, None] * (column * inverse)
            grams[at] = grams[:, at] = column * inverse
            grams[at, at] = -inverse
        rest = [*self.shared, side - 1]
        schur = grams[np.ix_(rest, rest)].sum(axis=-1)
        is_left = schur.diagonal() > _LEAST_PIVOT * lengths[rest].sum(axis=-1)
        is_left[-1] = True
        return schur * is_left * is_left[:, None], grams, blind

    def minimize(self, points: np.ndarray) -> tuple[Pass, float, int]:
        """The best pass, the status and the steps."""
        first, best = self.tasks[0], None

        def evaluate(values: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal best
            found = self.solve_sets(values, points if best is None else best.points)
            if best is None or found.cost <= best.cost * (1 + 1e-14):
                best = found
            return found.cost, self.eliminate(found, holds=True)[0]

        if not self.shared:
            found = self.solve_sets(np.zeros(0), points)
            return found, solver.CONVERGED if found.cost < np.inf else solver.UNDEFINED, 0
        size, limit = sum(task.size for task in self.tasks), first.settings[..., -2].max()
        problem = solver.Problem(
            evaluate,
            *self.bounds,
            size,
            limit,
            max(first.model.tolerance(sum(task.y.size for task in self.tasks)), 1e-13),
        )  # type: ignore[call-arg]
        state = solver.last(solver.iterate(problem, points[0, self.shared], solver.DENSE, damping=1e-4))
        assert best is not None
        return best, float(state.status), int(state.steps)

    def solve(self, points: np.ndarray) -> tuple[Pass, float, int]:
        """The same, and again from any lower point that probing finds."""
        steps = 0
        for _ in range(6):
            found, status, more = self.minimize(points)
            steps += more
            if status != solver.CONVERGED or (lower := self._lower(found)) is None:
                return found, status, steps
            points = lower
        return found, MISLED, steps

    def _lower(self, found: Pass) -> np.ndarray | None:
        start, values, count = self.start, found.points[0, self.shared], sum(np.sum(task.points) for task in self.tasks)
        variance = found.cost / max(count - len(start) * len(self.own), 1)
        margin = 0.3 * variance + 1e-20 * sum(task.size for task in self.tasks)
        # Poor shared values on the way may have led a set astray, where its own start would not.
        again = self.solve_sets(values, start)
        if (is_lower := again.outcomes[:, COST] < found.outcomes[:, COST] - margin).any():
            return np.where(is_lower[:, None], again.points, found.points)
        schur, grams, _ = self.eliminate(found, holds=False)
        doubted = np.hstack(
            [
                verifying.doubts(task.pinning(self.shared, values), each)
                for task, each in zip(self.tasks, found.solutions, strict=True)
            ]
        )
        points, is_moved = found.points.copy(), False
        for tried, at in enumerate(verifying.worst_first(Solution(found.outcomes, grams, grams), doubted)):
            if tried == verifying.PROBED_ROWS and not is_moved:
                break
            task, covariance = self.each_set(at).pinning(self.shared, values), np.zeros((points.shape[1],) * 2)
            covariance[np.ix_(self.own, self.own)] = -variance * grams[..., at][np.ix_(self.own, self.own)]
            sizes = verifying.sizes_of(points[at], start[at])
            if (
                lower := probing.lower_point(task.cost, points[at], covariance, sizes, task.bounds, margin)
            ) is not None:
                points[at], is_moved = lower, True
        if is_moved:
            return points
        inverse, blind = invert(schur[:-1, :-1], squared=True)
        if not (
            doubted.mean() > 0.2
            or blind is not None
            or (values == self.bounds).any()
            or self.tasks[0].model.twin(gives_gram=True).branches
        ):
            return None
        sizes = verifying.sizes_of(values, start[0, self.shared])
        lower = probing.lower_point(
            lambda values: self.solve_sets(values, points).cost, values, variance * inverse, sizes, self.bounds, margin
        )
        return None if lower is None else self.solve_sets(lower, points).points

    def uncertainty(self, found: Pass) -> tuple[Uncertainty, int]:
        """Of each set's parameters, the shared ones among them; and how many of all the parameters are determined."""
        schur, grams, blind = self.eliminate(found, holds=False)
        grams, blind, own = grams.transpose(2, 0, 1)[:, :-1, :-1], blind.transpose(2, 0, 1), self.own
        shared = invert(schur[:-1, :-1], squared=True)
        slopes = -grams[:, :, self.shared]
        slopes[:, self.shared] = np.eye(len(self.shared))
        rank = len(grams) * len(own) - int(blind.any(axis=-1).sum()) + len(self.shared)
        finite, common = shared.mapped(slopes)
        finite[np.ix_(range(len(finite)), own, own)] -= grams[:, own][:, :, own]
        if common is not None:
            rank -= int(np.count_nonzero(shared.blind.any(axis=1)))  # type: ignore[union-attr]
            lengths = np.vstack([each.inverse.diagonal(0, -2, -1)[..., :-1] for each in found.solutions])
            effects = np.square(common) * np.where(lengths > 0, lengths, 1)[:, None]
            blind[:, self.shared] = np.where(effects > 1e-10 * effects.max(axis=-1, keepdims=True), common, 0)
        return Uncertainty(finite, blind if blind.any() else None), rank


class _SetOrigin(Origin):
    """That of one set, or of a batch of them. A profile fits all the sets again."""

    def __init__(self, task: Task, curvature: Any, joint: Joint, points: np.ndarray, index: int) -> None:
        super().__init__(task, curvature)
        self.joint, self.points, self.index = joint, points, index

    def row(self, at: int) -> "_SetOrigin":
        return _SetOrigin(self.task.row(at), self.curvature, self.joint, self.points, at % len(self.points))

    def path(self) -> list[Any]:
        raise ValueError("a set of a global fit has no steps of its own to animate; fit it alone for that.")

    def profile(self, at: int, point: np.ndarray) -> profiles.Profile:
        tasks, index = self.joint.tasks, self.index

        def refit(value: float, points: np.ndarray) -> tuple[float, np.ndarray]:
            points = points.copy()
            points[slice(None) if at in self.joint.shared else index, at] = value
            if at in self.joint.shared:
                pinned = [task.pinning(at, value) for task in tasks]
            elif tasks[0].y.ndim == 1:
                pinned = [*tasks[:index], self.task.pinning(at, value), *tasks[index + 1 :]]
            else:
                before, after = (tasks[0].row(part) for part in (slice(index), slice(index + 1, None)))
                pinned = [task for task in (before, self.task.pinning(at, value), after) if task.y.size]
            found = self.joint._replace(tasks=pinned).minimize(points)[0]
            return found.cost, found.points

        return profiles.Profile(refit, self.points, refit(point[at], self.points)[0], self.task.bounds[:, at])


def fit_jointly(
    tasks: list[Task],
    names: Sequence[str],
    dropped: Sequence[int],
    weighted: bool,
    is_absolute: bool,
    scale: float | None,
) -> GlobalResult:
    model = tasks[0].model
    positions = sorted({at for name in names for at in model.positions("shared", name)})
    for at in positions:
        if model.names[at] in model.tied:
            raise ValueError(
                f"{model.names[at]} is tied, so it cannot be shared; share the parameters that it follows."
            )
        if len(np.unique(np.hstack([task.settings[..., at] for task in tasks]))) > 1:
            raise ValueError(f"{model.names[at]} is shared, but has a value for each data set; give one number.")
    joint = Joint(tasks, [model.free.index(at) for at in positions if at in model.free])
    counts = np.hstack([task.points for task in tasks])
    free = len(counts) * len(joint.own) + len(joint.shared)
    if counts.sum() < free:
        raise ValueError(f"{counts.sum()} usable points are too few for {free} free parameters; fix some, or add data.")
    with progress("Fitting"):
        joint = _with_starts(joint)
        if model.loss is None:
            (found, status, steps), scatter = joint.solve(joint.start), robust.Scatter(None, None, 1.0, 1.0)
        else:
            joint, (found, status, steps), scatter = _solve_robustly(joint, scale, free)
    if status == solver.UNDEFINED:
        raise FitError(f"the fit did not converge: in data set {found.outcomes[:, COST].argmax()}, {REASONS[status]}.")
    verifying.check_derivatives(joint.tasks[0], joint.split(found.points)[0])
    grams = [task._replace(model=task.model.twin(gives_gram=True)) for task in joint.tasks]
    (finite, blind), rank = joint.uncertainty(found._replace(solutions=list(map(for_errors, grams, found.solutions))))
    freedom = int(counts.sum()) - rank
    variance = (found.cost / freedom if freedom > 0 else np.nan) if model.loss is None else float(scatter.variance)
    outcomes = found.outcomes.copy()
    outcomes[counts < len(joint.own), STATUS] = TOO_FEW
    outcomes[:, STEPS] = steps
    if status != solver.CONVERGED:
        outcomes[:, STATUS] = status
    blinds = [None] * len(tasks) if blind is None else joint.split(blind)
    columns = joint.tasks, joint.split(outcomes), joint.split(finite * scatter.weight), found.solutions, blinds
    parts = []
    for at, (task, outcome, inverse, solution, unseen) in enumerate(zip(*columns, strict=True)):
        origin = _SetOrigin(task, scatter.curvature, joint, found.points, at)
        solution = Solution(outcome, inverse, solution.curve, unseen if np.any(unseen) else None)
        parts.append(result_of(origin, solution, dropped[at], 1.0 if is_absolute else variance, weighted))
        parts[-1].pooled_freedom = freedom
    result = GlobalResult(parts, [model.names[at] for at in positions], free, REASONS[status], steps)
    if not result.converged:
        raise FitError(
            f"the fit did not converge: {result.message if status != solver.CONVERGED else result[0].message}.", result
        )
    return result


def _solve_robustly(joint: Joint, scale: float | None, free: int) -> tuple[Joint, Any, robust.Scatter]:
    def scaled(scale: float) -> Joint:
        return joint._replace(tasks=[task.scaled(scale) for task in joint.tasks])

    def solve(scale: float, before: Any) -> tuple[Any, np.ndarray]:
        solved = scaled(scale).solve(joint.start if before is None else before[0].points)
        pairs = zip(joint.tasks, solved[0].solutions, strict=True)
        return solved, np.hstack([task.scores(each.outcome[..., :COST], each.curve).ravel() for task, each in pairs])

    weighted, loss = np.hstack([(task.y * task.weight).ravel() for task in joint.tasks]), joint.tasks[0].model.loss
    assert loss is not None
    solved, scatter = robust.in_rounds(solve, weighted, loss, scale, free)
    return scaled(scatter.scale), solved, scatter


def _with_starts(joint: Joint) -> Joint:
    """A few sets are searched alone. Their medians start the shared parameters, and those of very many sets."""
    start, shared = joint.start, joint.shared
    if not np.isnan(start).any():
        return joint

    def guessed(at: int, task: Task) -> np.ndarray:
        return starts.guess(task.starting(start[at])).settings[task.model.free]

    usable = np.flatnonzero(np.hstack([task.points for task in joint.tasks]))
    sample = np.unique(usable[np.linspace(0, len(usable) - 1, _SAMPLED_SETS).astype(int)])
    typical = np.quantile([guessed(at, joint.each_set(at)) for at in sample], 0.5, axis=0, method="lower")
    start[:, shared] = np.where(np.isnan(start[:, shared]), typical[shared], start[:, shared])
    for at in np.flatnonzero(np.isnan(start).any(axis=1)).tolist() if len(start) <= _SEARCHED_SETS else ():
        start[at] = guessed(at, joint.each_set(at).pinning(shared, start[at, shared]))
    start = np.where(np.isnan(start), typical, start)
    return joint._replace(
        tasks=[task.starting(each) for task, each in zip(joint.tasks, joint.split(start), strict=True)]
    )
