"""Starting values for the parameters that were given none."""

from collections.abc import Iterator

import numpy as np

_TRIES_A_PARAMETER = 48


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
