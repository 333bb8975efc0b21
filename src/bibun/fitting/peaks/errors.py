"""The covariance of a mixture's values and its baseline's coefficients, under the model of the noise."""

import numpy as np

from bibun.fitting.covariance import Uncertainty, invert
from bibun.fitting.peaks.mixtures import Mixture, Window, linearizer, places_of, point_of
from bibun.fitting.peaks.noise import Noise, live_points
from bibun.fitting.peaks.search import misfit

_LEAST_MISFIT = 2.5  # Noise reaches it about once in a thousand peaks.


def uncertainty_of(
    window: Window, mixture: Mixture, ties: np.ndarray, noise: Noise | None
) -> tuple[Uncertainty, float, float]:
    """Also returns the number of free parameters, of which a stiffened spline's count in part, and the noise's scale.

    Without `noise`, the weights are trusted as they are.
    """
    lines, size, shrinkage = mixture.lines, ties.shape[1], window.shrinkage[window.supplest(mixture)]
    active = shrinkage > 1e-9
    gram, spread = _products(window, mixture, active, noise)
    free = len(ties) + float(window.shrinkage[mixture.stiffness].sum())
    scale, residuals = 1.0, window.residuals(mixture)
    if noise is not None and len(noise.correlation) == 1:
        kept = window.weight > 0
        live = live_points(window.y[kept])
        scale = _scale(residuals[kept][live], noise.deviation[live], free)
    elif noise is not None:  # The fit has taken up the slowest part of the noise, which counts most.
        scale = 1 / max(1 - 1.5 * free * noise.sharing / len(window.x), 0.4)
    # What is known beforehand: that the spline is smooth, and that an extra lies between its bounds and is of its size.
    known = np.append(np.zeros(size), 1 / shrinkage[active] - 1)
    for line, place in zip(lines, places_of(lines), strict=True):
        for at, extra, value in zip(place[3:], line.shape.extras, line.values[3:], strict=True):
            if np.isfinite(half := (extra.upper - extra.lower) / 2):
                known[at] = min(scale, 1) / min(half, 1 + abs(value)) ** 2
    directions = np.zeros((len(ties) + active.sum(), len(gram)))
    directions[: len(ties), :size], directions[len(ties) :, size:] = ties, np.eye(active.sum())
    gram, spread = (directions @ (each + np.diag(known)) @ directions.T for each in (gram, spread))
    inverse, blind = invert(gram, squared=True)
    is_white = noise is None or len(noise.correlation) == 1
    found = Uncertainty(scale * (inverse if is_white else inverse @ spread @ inverse), blind)

    mapping = np.zeros((size + len(window.to_levels), len(directions)))
    mapping[:size, : len(ties)], mapping[size:, len(ties) :] = ties.T, window.to_levels[:, active]
    if noise is not None:
        # Where the shape fits worse than the noise, the errors grow to match. Tied values grow together.
        excess, overall = np.ones(size), scale if is_white else 1.0
        for line, place in zip(lines, places_of(lines), strict=True):
            ratio = misfit(residuals, line) / overall if overall else 0
            excess[place] = np.sqrt(ratio) if ratio > _LEAST_MISFIT else 1
        mapping[:size, : len(ties)] *= np.max((ties != 0) * excess, axis=1, initial=1)
    return found.mapped(mapping), free, scale


def _scale(residuals: np.ndarray, deviation: np.ndarray, free: float) -> float:
    """The reduced χ². Empty channels weigh as if they held about a count, and would make all the errors too small."""
    above = deviation > deviation.min()
    chosen = residuals[above] if above.sum() > 3 * free else residuals
    return float(chosen @ chosen) / max(len(chosen) - free, 1)


def _products(window: Window, mixture: Mixture, active: np.ndarray, noise: Noise | None) -> tuple[np.ndarray, ...]:
    """JᵀJ, and JᵀRJ for the covariance R of the weighted noise."""
    lines, places, size = mixture.lines, places_of(mixture.lines), len(point_of(mixture.lines))
    gram, spread = np.zeros((2, size + active.sum(), size + active.sum()))
    gram[size:, size:] = spread[size:, size:] = np.eye(active.sum())
    for part, near in window.chunks(lines, 40) if lines else ():
        own = [lines[at] for at in near]
        slopes = linearizer(window.x[part], window.weight[part], own)(point_of(own))[:-1]
        rows = np.vstack([slopes, window.modes[active, part]])
        chosen = np.concatenate([*(places[at] for at in near), np.arange(size, len(gram))])
        products = rows @ rows.T
        products[len(slopes) :, len(slopes) :] = 0
        gram[np.ix_(chosen, chosen)] += products
        if noise is not None and len(noise.correlation) > 1:
            # R is a convolution. Its spectrum is kept positive, which a truncated estimate need not be.
            length = 1 << (rows.shape[1] + 2 * len(noise.correlation)).bit_length()
            power = np.maximum(2 * np.fft.rfft(noise.correlation, length).real - 1, 0.02) / noise.sharing
            coloured = np.fft.irfft(np.fft.rfft(rows, length) * np.sqrt(power), length)
            products = coloured @ coloured.T
            products[len(slopes) :, len(slopes) :] = 0
        spread[np.ix_(chosen, chosen)] += products
    return gram, spread
