"""The time that `fit_peaks` takes: `python -m benchmarks.peak_times [FILE...]`.

Without files it takes the spectra under `BIBUN_TEST_DATA`. Two made-up patterns of 80 peaks follow.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np
from scipy import stats

import bibun as bb

_COLUMNS = {"raman_bwtek_polystyrene.txt": {"x": "Raman Shift", "y": "Dark Subtracted #1"}}


def pattern(points, profile):
    rng, x = np.random.default_rng(0), np.linspace(0, 1000, points)
    centers = np.linspace(12, 988, 80) + rng.uniform(-4, 4, 80)
    peaks = sum(10 ** rng.uniform(2, 4.5) * profile((x - center) / rng.uniform(0.4, 0.6)) for center in centers)
    return x, rng.poisson(peaks + 300 + 200 * np.sin(x / 200)), None


def spectra(paths):
    for path in paths:
        found = bb.read_spectra(path, **_COLUMNS.get(path.name, {}))
        yield path.name, found.x, np.atleast_2d(found.y)[0], found.sigma
    yield "tailing peaks", *pattern(8000, stats.exponnorm(1.5).pdf)
    yield "a long pattern", *pattern(66_000, lambda t: 0.5 / (1 + t * t) + 0.5 * 2.0 ** -(t * t))


def main():
    paths = list(map(Path, sys.argv[1:]))
    if not paths and (folder := os.environ.get("BIBUN_TEST_DATA")):
        paths = [path for path in sorted(Path(folder, "spectra").iterdir()) if not path.name.startswith("eis")]
    for name, x, y, sigma in spectra(paths):
        begun = time.perf_counter()
        count = len(bb.fit_peaks(x, y, sigma=sigma).peaks)
        print(f"{name:32}{len(x):7} points{count:5} peaks{time.perf_counter() - begun:7.2f} s", flush=True)


if __name__ == "__main__":
    main()
