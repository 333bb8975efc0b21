"""How often `fit_peaks` is right with its defaults, on made-up spectra: `python -m benchmarks.peaks --first 7000`.

The spectra have curved backgrounds, tails, spikes and heights over three decades, under each kind of noise.
"""

import argparse
import time
from typing import NamedTuple

import numpy as np
from scipy import optimize, signal, stats

from benchmarks import crowded_spectra

NOISES = ("white", "counts", "running mean", "Savitzky-Golay")
MEASURES = ("center", "fwhm", "area")
CLEAR = 12  # A peak is clear if its height is so many standard errors, were all else known.


class Truth(NamedTuple):
    center: float
    fwhm: float
    area: float
    clarity: float


def _peak(rng, family, x, center, width):
    """A curve of height 1, the place of its maximum, its full width at half maximum and its area."""
    if family == "tailing":
        shape = stats.exponnorm(rng.uniform(0.7, 2.5), center, width / 3.2)
        fine = center + width * np.linspace(-2, 4, 30_001)
        curve = shape.pdf(fine)
        top = curve.max()
        return shape.pdf(x) / top, fine[curve.argmax()], np.ptp(fine[curve >= top / 2]), 1 / top
    share = {"gaussian": 0, "lorentzian": 1, "mixed": rng.uniform(0.2, 0.8)}[family]
    t = (x - center) / width
    curve = share / (1 + 4 * t * t) + (1 - share) * np.exp(-4 * np.log(2) * t * t)
    return curve, center, width, width * (share * np.pi / 2 + (1 - share) * np.sqrt(np.pi / np.log(16)))


def spectrum(seed, noise, has_peaks=True):
    """x, y and the true peaks."""
    rng = np.random.default_rng([seed, NOISES.index(noise)])
    x = np.linspace(0, 1000, rng.integers(800, 2001))
    decay = rng.uniform(0, 400) * np.exp(-x / rng.uniform(200, 800))
    hump = rng.uniform(0, 150) * np.exp(-np.square((x - rng.uniform(200, 900)) / rng.uniform(250, 500)))
    mean = 100 + (rng.uniform(-0.05, 0.2) * x if rng.random() < 0.25 else decay + hump * has_peaks)
    family, count = rng.choice(["gaussian", "lorentzian", "mixed", "tailing"]), rng.integers(2, 9) * has_peaks
    widths = rng.uniform(7, 16) * rng.uniform(0.8, 1.25, count)
    centers = rng.uniform(70, 930, count)
    while count and np.diff(np.sort(centers)).min() < 2 * widths.max():
        centers = rng.uniform(70, 930, count)
    heights = 30 * 10 ** rng.uniform(0, 3, count)
    peaks = [_peak(rng, family, x, *each) for each in zip(centers, widths, strict=True)]
    mean = mean + sum(height * peak[0] for height, peak in zip(heights, peaks, strict=True))

    deviation = np.sqrt(mean) if noise == "counts" else np.full(len(x), 10.0)
    kernel = {"running mean": np.ones(rng.choice([3, 5, 11])), "Savitzky-Golay": signal.savgol_coeffs(11, 2)}.get(noise)
    if kernel is not None:
        y = mean + np.convolve(rng.normal(0, 10, len(x) + len(kernel) - 1), kernel / kernel.sum(), mode="valid")
    else:
        y = rng.poisson(mean).astype(float) if noise == "counts" else rng.normal(mean, deviation)
    for at in rng.integers(10, len(x) - 10, rng.integers(0, 3)):
        y[at : at + rng.integers(1, 3)] += deviation[at] * rng.uniform(15, 300)
    truths = [
        Truth(center, fwhm, height * area, height * np.linalg.norm(curve / deviation))
        for height, (curve, center, fwhm, area) in zip(heights, peaks, strict=True)
    ]
    return x, y, truths


def judge(peaks, truths):
    """The clear peaks that were missed, the false ones, and for each match which 95% intervals hold the truth.

    A peak that stands for two lines, of which the data do not show the second, has no truth to hold.
    """
    apart = np.abs(np.subtract.outer([truth.center for truth in truths], [peak.center for peak in peaks]))
    apart /= np.array([truth.fwhm for truth in truths])[:, None]
    pairs = zip(*optimize.linear_sum_assignment(np.minimum(apart, 1)), strict=True)
    found = {truths[row]: peaks[column] for row, column in pairs if apart[row, column] < 0.5}
    lost = [truth for truth in truths if truth not in found]
    missed = [truth for truth in lost if truth.clarity > CLEAR]
    blends = [peak for peak in peaks if sum(abs(truth.center - peak.center) < peak.fwhm / 2 for truth in lost) > 1]
    held = [
        [abs(getattr(peak, name) - getattr(truth, name)) < 1.96 * peak.stderr[name] for name in MEASURES]
        for truth, peak in found.items()
        if all(abs(other.center - truth.center) > 1.7 * truth.fwhm for other in lost)
    ]
    return missed, [peak for peak in peaks if peak not in [*found.values(), *blends]], held


def main():
    from bibun import fit_peaks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100, help="spectra for each kind of noise")
    parser.add_argument("--crowded", action="store_true", help="overlapping peaks, on steps and continua")
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    make, noises = (crowded_spectra.spectrum, crowded_spectra.NOISES) if arguments.crowded else (spectrum, NOISES)
    for noise in noises:
        wrong, held, begun = [], [], time.process_time()
        for seed in seeds:
            x, y, truths = make(seed, noise)
            missed, false, intervals = judge(fit_peaks(x, y).peaks, [Truth(*truth) for truth in truths])
            wrong += [seed] * bool(missed or false)
            held += intervals
        seconds = (time.process_time() - begun) / len(seeds)
        alarms = [seed for seed in seeds if fit_peaks(*make(seed, noise, has_peaks=False)[:2]).peaks]
        coverage = ", ".join(f"{name} {share:.1%}" for name, share in zip(MEASURES, np.mean(held, axis=0), strict=True))
        print(f"{noise}: {len(seeds) - len(wrong)} of {len(seeds)} right (not {wrong}), {seconds:.2f} s each")
        print(f"  95% intervals of {len(held)} peaks hold the truth: {coverage}")
        print(f"  without peaks, {len(seeds) - len(alarms)} have none (not {alarms})", flush=True)


if __name__ == "__main__":
    main()
