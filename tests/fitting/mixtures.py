"""Random spectra with known peaks, and SciPy's fit of them begun at the truth."""

import numpy as np
from scipy.optimize import least_squares

PROFILES = {"gaussian": lambda t: np.exp(-4 * np.log(2) * t**2), "lorentzian": lambda t: 1 / (1 + 4 * t**2)}


def curve(shape, x, point):
    height, center, width = np.reshape(point[:-2], (-1, 3)).T[:, :, None]
    return np.sum(height * PROFILES[shape]((x - center) / width), axis=0) + point[-2] + point[-1] * x


def random_mixture(seed):
    """The shape, x, y, the number of peaks and the best rss."""
    rng = np.random.default_rng(seed)
    shape, count = list(PROFILES)[seed % 2], rng.integers(1, 7)
    widths = rng.uniform(1, 2, count)
    gaps = np.maximum(widths[1:], widths[:-1]) * rng.uniform(0.8, rng.choice([1.0, 1.5, 3.0]), count - 1)
    centers = np.append(0, np.cumsum(gaps))
    x = np.linspace(-rng.uniform(3, 12), centers[-1] + rng.uniform(3, 12), rng.integers(500, 1501))
    peaks = np.column_stack([rng.uniform(0.3, 1, count), centers, widths])
    truth = np.append(peaks, [rng.uniform(-0.2, 0.5), rng.uniform(-0.3, 0.3) / np.ptp(x)])
    y = curve(shape, x, truth) + rng.normal(0, 0.01, len(x))
    rss = 2 * least_squares(lambda point: curve(shape, x, point) - y, truth, method="lm").cost
    x_unit, y_unit, direction = 10 ** rng.uniform(-6, 6), 10 ** rng.uniform(-6, 6), rng.choice([-1, 1])
    return shape, ((x + rng.uniform(0, 1000)) * x_unit)[::direction], (y * y_unit)[::direction], count, rss * y_unit**2
