"""Fits under a robust loss, whose scale is found from the residuals in rounds."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from bibun.fitting.losses import Loss, robust_variance, spread

Found = TypeVar("Found")


class Scatter(NamedTuple):
    """Each is a number, or one for each row."""

    scale: Any
    variance: Any
    """What stands for the reduced χ²."""
    weight: Any
    """Huber's formula takes the unweighted JᵀJ. This mean weight undoes those that the solver applied."""
    curvature: Any
    """Of the cost, over that of χ²."""


def in_rounds(
    solve: Callable[[Any, Found | None], tuple[Found, np.ndarray]],
    weighted: np.ndarray,
    loss: Loss,
    scale: float | None,
    free: int,
) -> tuple[Found, Scatter]:
    """`solve(scale, previous)` gives a solution and its scores. `weighted` are the data; each row has its own scale."""

    def each_row(function: Callable[..., Any], table: np.ndarray, *more: Any, empty: Any = np.nan) -> np.ndarray:
        rows = zip(np.atleast_2d(table), *map(np.atleast_1d, more), strict=True)
        values = np.array([function(r[np.isfinite(r)], *rest) if np.isfinite(r).any() else empty for r, *rest in rows])
        return values if table.ndim == 2 else values[0]

    floor = 1e-12 * each_row(lambda r: np.abs(r).max() or 1.0, weighted)
    # The first round's scale is the data's own spread, so it sets aside only the wildest points.
    wanted = each_row(lambda r: spread(r - np.median(r)) or np.ptp(r), weighted) if scale is None else scale
    found = None
    for _ in range(12):
        found, scores = solve(used := np.maximum(wanted, floor), found)
        wanted = loss.tuning * each_row(spread, scores) if scale is None else scale
        if not np.any(np.abs(np.maximum(wanted, floor) - used) > 1e-3 * used):
            break
    moments = each_row(lambda r, s: robust_variance(loss, r, s, len(r) - free), scores, used, empty=[np.nan] * 3)
    return found, Scatter(used, *moments.T)  # type: ignore[return-value]
