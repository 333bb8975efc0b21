"""Made-up spectra whose peaks overlap, for `python -m benchmarks.peaks --crowded`.

Bands of one to three lines, 0.7 to 1.6 widths apart, stand on a slope, a wave, a step or a continuum with an edge.
"""

import numpy as np
from scipy import ndimage, special, stats

NOISES = ("white", "counts", "smoothed counts", "resampled")
_SIGMAS = np.sqrt(np.log(256))


def _background(rng, u, has_peaks):
    kind = rng.choice(["slope", "wave", "step", "decay", "edge"], p=[0.25, 0.25, 0.15, 0.2, 0.15])
    kind = "step" if kind == "wave" and not has_peaks else kind  # A lone hump is a peak.
    curves = {
        "slope": u if rng.random() < 0.5 else 1 - u,
        "wave": 0.5 + 0.5 * np.sin(2 * np.pi * (rng.uniform(0.4, 1.2) * u + rng.random())),
        "step": special.expit((u - rng.uniform(0.3, 0.7)) / rng.uniform(0.06, 0.15)),
        "decay": (1 + u / rng.uniform(0.1, 0.5)) ** -rng.uniform(1.5, 3),
        "edge": special.ndtr((u - 0.04) / rng.uniform(0.004, 0.01)) * np.exp(-u / rng.uniform(0.2, 0.6)),
    }
    return rng.uniform(50, 300) + 10 ** rng.uniform(2, 3.3) * curves[kind]


def _lines(rng, width):
    """Rows of area, position and width."""
    rows, places = [], np.linspace(0.16, 0.86, int(0.7 / (9 * width)) + 1)
    for place in rng.choice(places, min(rng.integers(1, 6), len(places)), replace=False):
        height, own = 100 * 10 ** rng.uniform(0, 2.5), width * (0.8 + 0.4 * place)
        position = place - own * rng.uniform(0, 2)
        for _ in range(rng.choice([1, 2, 3], p=[0.35, 0.45, 0.2])):
            rows.append([height * own * rng.uniform(0.2, 1), position, own * rng.uniform(0.88, 1.12)])
            position += own * rng.uniform(0.7, 1.6)
    return np.array(rows)


def _profile(family, t, extra):
    """Of area 1, and about 1 wide."""
    if family == "tailing":
        return stats.exponnorm.pdf(t, extra, scale=1 / (2.2 + 0.7 * extra))
    return special.voigt_profile(t, np.sqrt(max(1 - 1.069 * extra + 0.069 * extra**2, 0)) / _SIGMAS, extra / 2)


def _noisy(rng, mean, noise):
    """The data, and the independent noise that adds up to as much."""
    if noise == "white":
        return rng.normal(mean, 12), np.full(len(mean), 12.0)
    if noise == "resampled":
        step = rng.uniform(1.5, 3)
        coarse = np.arange(0, len(mean) + step, step)
        drawn = np.interp(np.arange(len(mean)), coarse, rng.normal(0, 8, len(coarse)))
        return mean + drawn, np.full(len(mean), 8 * np.sqrt(step))
    drawn = rng.poisson(mean) - mean
    return mean + (drawn if noise == "counts" else ndimage.gaussian_filter1d(drawn, rng.uniform(0.8, 2))), np.sqrt(mean)


def spectrum(seed, noise, has_peaks=True):
    """x, y and a row for each peak: its centre, width, area and clarity.

    The clarity is twice the area over its least possible error, for a known shape on a background of degree 8.
    """
    rng = np.random.default_rng([seed, NOISES.index(noise), 1])
    u = np.linspace(0, 1, int(10 ** rng.uniform(2.7, 3.5)))
    family = rng.choice(["gaussian", "lorentzian", "voigt", "tailing"])
    extra = {"gaussian": 0, "lorentzian": 1, "voigt": rng.uniform(0.2, 0.8), "tailing": rng.uniform(0.7, 2)}[family]
    lines = _lines(rng, max(10 ** rng.uniform(-2.3, -1.6), 8 / len(u)))[: 100 * has_peaks]

    def curve(area, position, width):
        return area / width * _profile(family, (u - position) / width, extra)

    y, deviation = _noisy(rng, _background(rng, u, has_peaks) + sum(curve(*line) for line in lines), noise)
    steps = [(line, step) for line in lines for step in np.diag(1e-5 * line[[0, 2, 2]])]
    slopes = [(curve(*(line + step)) - curve(*line)) / 1e-5 for line, step in steps]
    rows = np.vstack([*slopes, np.polynomial.legendre.legvander(2 * u - 1, 8).T]) / deviation
    errors = np.sqrt(np.linalg.inv(rows @ rows.T).diagonal())[: len(slopes) : 3]
    t = np.linspace(-2, 3, 50_001)
    unit = _profile(family, t, extra)
    top, wide = t[unit.argmax()], np.ptp(t[unit >= unit.max() / 2])
    truths = [
        (1000 * (position + top * width), 1000 * wide * width, 1000 * area, 2 / error)
        for (area, position, width), error in zip(lines, errors, strict=True)
    ]
    return 1000 * u, y, truths
