"""The kinds of noise in a fit's data. Each turns a model's curve into a least-squares problem.

`weight` is 1 / sigma, and NaN for a point that is left out. `spread` is what else a kind needs to know of the errors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.fitting.derivatives import Differentiate
from bibun.ops.primitive import Value
from bibun.transforms.control import while_loop

Curve = Callable[[Value, Sequence[Value]], Value]
"""The model, as a function of x and the free parameters."""

LEAST_COUNT = 1e-6
"""Below this expected count the variance stays as it is, so the cost is finite where a model reaches 0 or passes it."""


class Normal:
    name = "normal"

    def linearize(
        self, differentiate: Differentiate, model: Curve, point: list, x: Value, y: Value, weight: Value, spread: Any
    ) -> tuple[Value, Value]:
        """The cost, or None if it is the last row's sum of squares; and the weighted derivatives over the residual."""
        curve, slopes = differentiate(lambda free: model(x, free), point)
        return None, _rows(slopes, y - curve, weight, weight == weight)

    def scores(self, curve: Value, y: Value, weight: Value, spread: Any) -> Value:
        """Residuals whose squares add up to the cost, in each spectrum. None if they need the model."""
        return (y - curve) * weight

    def cost(self, curve: Value, y: Value, weight: Value, spread: Any) -> Value:
        """Of one spectrum, with a derivative everywhere. Here a point that is left out is finite, with weight 0."""
        return np.sum(np.square(self.scores(curve, y, weight, spread)))


class Correlated(Normal):
    """`spread` is the inverse of the Cholesky factor of the points' correlations."""

    name = "correlated"

    def linearize(
        self, differentiate: Differentiate, model: Curve, point: list, x: Value, y: Value, weight: Value, spread: Any
    ) -> tuple[Value, Value]:
        return None, super().linearize(differentiate, model, point, x, y, weight, None)[1] @ spread.T

    def scores(self, curve: Value, y: Value, weight: Value, spread: Any) -> Value:
        used = np.isfinite(y * weight)
        return np.where(used, np.where(used, (y - curve) * weight, 0) @ spread.T, np.nan)


class Poisson(Normal):
    """The cost is the deviance, and the steps are Fisher's scoring."""

    name = "poisson"

    def linearize(
        self, differentiate: Differentiate, model: Curve, point: list, x: Value, y: Value, weight: Value, spread: Any
    ) -> tuple[Value, Value]:
        curve, slopes = differentiate(lambda free: model(x, free), point)
        cost = np.sum(np.where(weight == weight, _deviances(curve, y), 0))
        return cost, _rows(slopes, y - curve, weight / np.sqrt(np.maximum(curve, LEAST_COUNT)), weight == weight)

    def scores(self, curve: Value, y: Value, weight: Value, spread: Any) -> Value:
        return np.sqrt(np.maximum(_deviances(curve, y), 0)) * np.where(y < curve, -weight, weight)

    def cost(self, curve: Value, y: Value, weight: Value, spread: Any) -> Value:
        return np.sum(_deviances(curve, y) * weight**2)

    def error_weights(self, curve: np.ndarray, used: np.ndarray) -> np.ndarray:
        """Factors on the weights for the covariance, in which a point that expects no count would seem exact.

        Points that together expect less than one count cannot tell their level from that, so they get its variance.
        """
        mean = np.where(used, np.maximum(curve, LEAST_COUNT), np.inf)
        few = np.sum(np.sort(mean) * np.arange(1, mean.shape[-1] + 1) < 1, axis=-1, keepdims=True)
        return np.sqrt(np.where(few > 0, np.minimum(mean * np.maximum(few, 1), 1), 1))


class Orthogonal(Normal):
    """Errors in x too, which are `spread`. Each point is compared with the nearest point of the curve."""

    name = "orthogonal"

    def linearize(
        self, differentiate: Differentiate, model: Curve, point: list, x: Value, y: Value, weight: Value, spread: Any
    ) -> tuple[Value, Value]:
        shifts, residual, tilts = _nearest(differentiate, lambda x: model(x, point), x, y, weight, spread)
        moved = x + spread * shifts.reshape(x.shape)
        slopes = differentiate(lambda free: model(moved, free), point)[1]
        across = (residual + np.sum(tilts * shifts, axis=0)) / weight
        return None, _rows(slopes, across, weight / np.sqrt(1 + np.sum(tilts * tilts, axis=0)), weight == weight)

    def scores(self, curve: Value, y: Value, weight: Value, spread: Any) -> Value:
        return None


NORMAL, CORRELATED, POISSON, ORTHOGONAL = Normal(), Correlated(), Poisson(), Orthogonal()


def _rows(slopes: Sequence[Value], residual: Value, weight: Value, used: Value) -> Value:
    return np.stack([np.where(used, row * weight, 0) for row in (*slopes, residual)])


def _deviances(curve: Value, y: Value) -> Value:
    mean = np.maximum(curve, LEAST_COUNT)
    excess, short = y - mean, mean - curve
    ratio = np.log1p(np.maximum(excess / mean, -1 + 1e-16))
    return 2 * (y * ratio - excess) + short * (short + 2 * excess) / LEAST_COUNT


def _nearest(
    differentiate: Differentiate, model: Callable[[Value], Value], x: Value, y: Value, weight: Value, spread: Value
) -> tuple[Value, Value, Value]:
    """How far each predictor moves to the nearest point, the residual there, and the curve's slopes. All are in sigmas.

    Each point takes Gauss–Newton steps of its own. A secant sets their length, as they overshoot on a sharp bend.
    """
    spreads, used = spread.reshape(-1, len(y)), weight == weight

    def at(shifts: Value) -> tuple[Value, Value, Value, Value]:
        def moved(more: Sequence[Value]) -> Value:
            return model(x + (spreads * (shifts + np.stack(more)[:, None])).reshape(x.shape))

        curve, slopes = differentiate(moved, [np.float64(0)] * len(spreads))
        residual = np.where(used, (y - curve) * weight, 0)
        tilts = np.where(used & (spreads > 0), np.stack(slopes) * weight, 0)
        goal = tilts * (residual + np.sum(tilts * shifts, axis=0)) / (1 + np.sum(tilts * tilts, axis=0))
        return shifts, residual, tilts, goal - shifts

    def advance(carry: tuple) -> tuple:
        old, share, rounds = carry
        new = at(old[0] + share * old[3])
        before, after = (np.square(each[1]) + np.sum(np.square(each[0]), axis=0) for each in (old, new))
        kept = after + 0 * np.sum(new[3], axis=0) <= before * (1 + 1e-12)
        length, fall = np.sum(old[3] * old[3], axis=0), np.sum(old[3] * (old[3] - new[3]), axis=0)
        share = np.where(kept, np.minimum(share * length / np.maximum(fall, length / 4 + 1e-300), 10), share / 4)
        return tuple(np.where(kept, *pair) for pair in zip(new, old, strict=True)), share, rounds + 1

    def is_moving(carry: tuple) -> Value:
        return (np.max(np.abs(carry[1] * carry[0][3])) > 1e-9) & (carry[2] < 50)

    return while_loop(is_moving, advance, (at(np.zeros(spreads.shape)), np.ones(len(y)), np.float64(0)))[0][:3]
