"""Starting values for the parameters that were given none."""

from collections.abc import Iterator

import numpy as np

from bibun.fitting import driver, solver
from bibun.fitting.tasks import COST, STATUS, Task

_TRIES_A_PARAMETER = 48


def guess(task: Task) -> Task:
    """Fill in the starting values that are NaN, with the best of many short fits."""
    if task.y.ndim == 2:
        return task._replace(settings=np.stack([guess(task.row(at)).settings for at in range(len(task.y))]))
    model, (lower, upper) = task.model, task.bounds
    given, weighted = task.settings[model.free], task.y * task.weight
    missing, best, least, hits = np.isnan(given), None, np.inf, 0
    # Outliers are measured against the data's own range.
    scale = np.fmax(np.fmax.reduce(weighted) - np.fmin.reduce(weighted), 1e-150)
    short = task._replace(settings=np.append(task.settings[:-2], [60, scale]))
    floor = 1e-24 * task.size
    for tries, values in enumerate(candidates(task.predictors, task.y, int(missing.sum()))):
        point = given.copy()
        point[missing] = values
        # A value outside its bounds is folded between them, so that the tries stay different.
        with np.errstate(all="ignore"):
            folded = np.where(np.isfinite(upper - lower), lower + (upper - lower) * ((tries * 0.618 + 0.5) % 1), point)
        point = np.clip(np.where((point < lower) | (point > upper), folded, point), lower, upper)
        outcome = driver.attempt(short.starting(point)).outcome
        if outcome[STATUS] == solver.UNDEFINED and driver.needs_mending(short.starting(point), solver.UNDEFINED):
            short = short.mended()
            outcome = driver.attempt(short.starting(point)).outcome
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


def candidates(x: np.ndarray, y: np.ndarray, count: int) -> Iterator[np.ndarray]:
    """Ones, and then seeded draws from the sizes that the data suggest: heights, places, widths, rates and slopes."""
    yield np.ones(count)
    known = np.isfinite(y)
    if not known.any():
        return
    predictors, y = x.reshape(-1, len(y))[:, known], y[known]
    height, random = np.ptp(y) or abs(y[0]) or 1.0, np.random.default_rng(0)
    levels = [height, height, y.mean(), y.min(), y.max(), -height]
    for _ in range(_TRIES_A_PARAMETER * min(count * count, 24)):
        along = predictors[random.integers(len(predictors))]
        span = np.ptp(along) or 1.0
        width, place = span * 10 ** random.uniform(-1.7, 0.3, count), random.choice(along, count)
        extreme = along[np.where(random.random(count) < 0.7, y.argmax(), y.argmin())]
        level, rate = random.choice(levels, count), 10 ** random.uniform(-0.3, 2, count) / span
        kinds = [level, level, width, width, place, extreme, rate, -1 / width, level / span, np.ones(count)]
        yield np.choose(random.integers(len(kinds), size=count), kinds)
