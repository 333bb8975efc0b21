"""Times curve fits and peak searches beside SciPy, lmfit and Optimistix: `python -m benchmarks.fitting`.

Each contender has a process of its own in each round, and its best round counts.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import median_seconds

X = np.linspace(-3, 3, 200)
TRUTH = np.array([0.75, 0.8, 0.42, 0.5, -0.3, 0.5])
START = np.array([0.6, 1.0, 0.5, 0.6, -0.5, 0.4])
NAMES = ("a1", "c1", "s1", "a2", "c2", "s2")
BATCH, SEARCHES = 10_000, 100


def two_gaussians(x, a1, c1, s1, a2, c2, s2, exp=np.exp):
    return a1 * exp(-0.5 * ((x - c1) / s1) ** 2) + a2 * exp(-0.5 * ((x - c2) / s2) ** 2)


def model(x, a1, c1, s1, a2, c2, s2):
    return two_gaussians(x, a1, c1, s1, a2, c2, s2)


def spectra(count):
    return model(X, *TRUTH) + np.random.default_rng(0).normal(0, 0.01, (count, len(X)))


# Each of these returns a function from y to the values and their standard errors.


def with_bibun():
    import bibun as bb

    def fit(y):
        result = bb.fit(model, X, y, START)
        return result.values, result.stderr

    return fit


def with_curve_fit(jacobian=None):
    from scipy.optimize import curve_fit

    def fit(y):
        values, covariance = curve_fit(model, X, y, START, jac=jacobian)
        return values, np.sqrt(np.diag(covariance))

    return fit


def by_hand(x, *parameters):
    columns = []
    for height, center, width in (parameters[:3], parameters[3:]):
        z = (x - center) / width
        bell = np.exp(-0.5 * z * z)
        slope = bell * z * (height / width)
        columns += [bell, slope, slope * z]
    return np.array(columns).T


def with_lmfit():
    import lmfit

    wrapped = lmfit.Model(model)
    start = wrapped.make_params(**dict(zip(NAMES, START, strict=True)))

    def fit(y):
        found = wrapped.fit(y, start, x=X).params
        return [found[name].value for name in NAMES], [found[name].stderr for name in NAMES]

    return fit


def with_optimistix(**options):
    import jax
    import jax.numpy as jnp
    import optimistix

    jax.config.update("jax_enable_x64", True)

    def residuals(point, y):
        return two_gaussians(X, *point, exp=jnp.exp) - y

    def one(y):
        solver = optimistix.LevenbergMarquardt(rtol=1e-8, atol=1e-8, **options)
        point = optimistix.least_squares(residuals, solver, jnp.asarray(START), y, throw=False).value
        slopes, variance = jax.jacfwd(residuals)(point, y), jnp.sum(residuals(point, y) ** 2) / (len(X) - len(point))
        return point, jnp.sqrt(jnp.diag(jnp.linalg.inv(slopes.T @ slopes)) * variance)

    compiled = jax.jit(lambda y: one(y) if y.ndim == 1 else jax.lax.map(one, y))
    return lambda y: jax.block_until_ready(compiled(y))


FITTERS = {
    "bibun": with_bibun,
    "curve_fit": with_curve_fit,
    "curve_fit, Jacobian": lambda: with_curve_fit(by_hand),
    "lmfit": with_lmfit,
    "Optimistix": with_optimistix,
}


def as_numbers(found):
    """The values and errors, of the first row if there are several."""
    parts = [np.array(list(part.values())).T if isinstance(part, dict) else np.asarray(part) for part in found]
    return np.ravel([np.atleast_2d(part)[0] for part in parts]).tolist()


# Each case returns seconds, and numbers on which the contenders must agree.


def warm_fit(name):
    fit, rows = FITTERS[name](), spectra(16)
    found = as_numbers(fit(rows[0]))
    return median_seconds(fit, [(y,) for y in rows], 0.5), found


def batch(name):
    fit, rows = FITTERS[name](), spectra(BATCH)
    found = as_numbers(fit(rows))
    return median_seconds(fit, [(rows,)], 0.5) / BATCH, found


def new_process(name):
    """Its time is that of the whole process."""
    return None, as_numbers(FITTERS[name]()(spectra(1)[0]))


def mixture(seed):
    rng = np.random.default_rng(seed)
    shape, count = ("gaussian", "lorentzian")[seed % 2], rng.integers(1, 7)
    heights, widths = rng.uniform(0.3, 1, count), rng.uniform(1, 2, count)
    centers = np.append(0, np.cumsum(np.maximum(widths[1:], widths[:-1]) * rng.uniform(0.8, 2, count - 1)))
    x = np.linspace(-6, centers[-1] + 6, rng.integers(500, 1501))
    t = (x - centers[:, None]) / widths[:, None]
    lines = np.exp(-np.log(16) * t**2) if shape == "gaussian" else 1 / (1 + 4 * t**2)
    return shape, x, heights @ lines + 0.1 + 0.005 * x + rng.normal(0, 0.01, len(x)), (heights, centers, widths)


def searches(name):
    """bibun has no hints and compiles as it goes. lmfit begins at the truth, and its models are built untimed."""
    mixtures = [mixture(seed) for seed in range(SEARCHES)]
    if name == "bibun":
        from bibun import fit_peaks

        begun = time.perf_counter()
        results = [fit_peaks(x, y, shape, "linear") for shape, x, y, _ in mixtures]
        peaks = [result.peaks for result in results]
        return time.perf_counter() - begun, [sum(result.rss for result in results), sum(map(len, peaks))]

    from lmfit import models

    jobs = []
    for shape, x, y, truth in mixtures:
        whole, start = models.LinearModel(), {"slope": 0.005, "intercept": 0.1}
        for at, (height, center, width) in enumerate(zip(*truth, strict=True)):
            gaussian = shape == "gaussian"
            whole += (models.GaussianModel if gaussian else models.LorentzianModel)(prefix=f"p{at}_")
            sigma = width / (np.sqrt(8 * np.log(2)) if gaussian else 2)
            area = height * sigma * (np.sqrt(2 * np.pi) if gaussian else np.pi)
            start |= {f"p{at}_amplitude": area, f"p{at}_center": center, f"p{at}_sigma": sigma}
        jobs.append((whole, y, whole.make_params(**start), x))
    begun = time.perf_counter()
    rss = sum(whole.fit(y, start, x=x).chisqr for whole, y, start, x in jobs)
    return time.perf_counter() - begun, [rss, sum(len(each[3][0]) for each in mixtures)]


CASES = {
    "One warm fit, with errors": (warm_fit, list(FITTERS)),
    f"{BATCH:,} spectra, each": (batch, ["bibun", "Optimistix"]),
    f"{SEARCHES} peak searches": (searches, ["bibun", "lmfit"]),
    "A new process, one fit": (new_process, ["bibun", "lmfit"]),
}


def measure(case, name):
    from benchmarks.processes import environment

    command, begun = [sys.executable, "-m", "benchmarks.fitting", "--only", case, name], time.perf_counter()
    root = Path(__file__).parent.parent
    process = subprocess.run(command, stdout=subprocess.PIPE, env=environment(), cwd=root, check=True)
    elapsed, (seconds, found) = time.perf_counter() - begun, json.loads(process.stdout)
    return elapsed if seconds is None else seconds, found


def shown(seconds):
    return f"{seconds * 1e6:.1f} µs" if seconds < 0.01 else f"{seconds:.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--only", nargs=2, metavar=("CASE", "CONTENDER"), help="measure one, in this process")
    options = parser.parse_args()
    if options.only:
        print(json.dumps(CASES[options.only[0]][0](options.only[1])))
        return
    print("| Case | bibun | Peers | Speed, as a multiple of the fastest peer's |\n|---|---|---|---|")
    for case, (function, names) in CASES.items():
        rounds = [{name: measure(case, name) for name in names} for _ in range(options.rounds)]
        for name, (_, found) in rounds[0].items():
            if not np.allclose(found, rounds[0]["bibun"][1], rtol=0.01 if function is searches else 1e-4, atol=0):
                sys.exit(f"{case}: {name} found {found}, but bibun {rounds[0]['bibun'][1]}.")
        best = {name: min(each[name][0] for each in rounds) for name in names}
        ours = best.pop("bibun")
        peers = "; ".join(f"{name} {shown(seconds)}" for name, seconds in best.items())
        print(f"| {case} | {shown(ours)} | {peers} | {min(best.values()) / ours:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
