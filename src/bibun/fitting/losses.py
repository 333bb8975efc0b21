"""Robust losses, as functions of a squared residual in units of the loss's scale."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bibun.autodiff.dual import push_forward
from bibun.ops.primitive import Value


class Loss(NamedTuple):
    cost: Callable[[Value], Value]
    weight: Callable[[Value], Value]
    """The slope of the cost."""
    tuning: float
    """The scale, in standard deviations, that keeps about 95% of the efficiency of least squares on normal noise."""


LOSSES = {
    "linear": None,
    "huber": Loss(
        lambda z: np.where(z <= 1, z, 2 * np.sqrt(z) - 1), lambda z: 1 / np.sqrt(np.maximum(z, 1)), tuning=1.345
    ),
    "soft_l1": Loss(lambda z: 2 * z / (np.sqrt(1 + z) + 1), lambda z: 1 / np.sqrt(1 + z), tuning=1.287),
    "cauchy": Loss(np.log1p, lambda z: 1 / (1 + z), tuning=2.385),
    "arctan": Loss(np.arctan, lambda z: 1 / (1 + z * z), tuning=2.57),
}


def spread(residuals: np.ndarray) -> float:
    """A standard deviation that ignores outliers."""
    return 1.4826 * float(np.median(np.abs(residuals)))


def robust_variance(loss: Loss, residuals: np.ndarray, scale: float, freedom: int) -> tuple[float, float, float]:
    """What takes the place of the reduced χ² in a robust fit's covariance, by Huber's formula.

    Then the mean of the weights that the loss gives, and the mean of its curvature.
    """
    (pull,), (slope,) = push_forward(
        lambda r: [r * loss.weight(np.square(r / scale))], [residuals], [np.ones_like(residuals)]
    )
    variance = float(np.sum(pull**2) / freedom / np.mean(slope) ** 2) if freedom > 0 else np.nan
    return variance, float(np.mean(loss.weight(np.square(residuals / scale)))), float(np.mean(slope))
