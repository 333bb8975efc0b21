"""Effective draws in a second of processor time, against NumPyro: `python -m benchmarks.sampling [names]`.

One chain of 1,000 draws after 1,000 of warm-up, which is included, in float64. The count is the least bulk effective
size over the coordinates, by ArviZ. NumPyro's whole run is under one `jit`, which is its fastest form, and it gets the
better of its diagonal and dense mass matrices. `--calibrate` runs simulation-based calibration instead.
"""

import argparse
import json
import statistics
import time
import warnings

import numpy as np
from scipy import stats

from benchmarks.processes import on_one_core

RUNS = 8


def eight_schools(xp):
    effects, errors = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(x):
        mean, spread, scores = x[0], xp.exp(x[1]), x[2:]
        prior = -0.5 * (mean / 5) ** 2 - xp.log1p((spread / 5) ** 2) + x[1] - 0.5 * xp.sum(scores**2)
        return prior - 0.5 * xp.sum(((effects - mean - spread * scores) / errors) ** 2)

    return log_density, np.zeros(10)


def logistic(xp):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(1000, 20))
    labels = (rng.logistic(size=1000) < features @ rng.normal(size=20)).astype(float)

    def log_density(weights):
        logits = features @ weights
        return xp.sum(labels * logits - xp.logaddexp(0, logits)) - 0.5 * xp.sum(weights**2)

    return log_density, np.zeros(20)


def two_peaks(xp):
    x, truth = np.linspace(0, 10, 200), np.array([3, 4, 0.8, 2, 6, 1])

    def curve(p, xp):
        return p[0] * xp.exp(-0.5 * ((x - p[1]) / p[2]) ** 2) + p[3] * xp.exp(-0.5 * ((x - p[4]) / p[5]) ** 2)

    y = curve(truth, np) + np.random.default_rng(0).normal(0, 0.1, len(x))
    return lambda p: -0.5 * xp.sum(((y - curve(p, xp)) / 0.1) ** 2), 1.02 * truth


MODELS = {"eight-schools": eight_schools, "logistic": logistic, "two-peaks": two_peaks}


def with_bibun(model):
    import bibun as bb

    log_density, start = model(np)
    yield lambda seed: bb.sample(log_density, start, chains=1, seed=seed).draws[0]


def with_numpyro(model):
    import jax
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    log_density, start = model(jax.numpy)
    for is_dense in (False, True):

        @jax.jit
        def run(seed, is_dense=is_dense):
            kernel = NUTS(potential_fn=lambda x: -log_density(x), dense_mass=is_dense)
            chain = MCMC(kernel, num_warmup=1000, num_samples=1000, progress_bar=False)
            chain.run(jax.random.key(seed), init_params=jax.numpy.asarray(start))
            return chain.get_samples()

        yield lambda seed, run=run: np.asarray(run(seed))


CONTENDERS = {"bibun": with_bibun, "numpyro": with_numpyro}


def measure(contender, name):
    """The effective draws in a second, and the seconds to a first result after the imports."""
    firsts, results = [], []
    for run in CONTENDERS[contender](MODELS[name]):
        began = time.process_time()
        run(RUNS)
        firsts.append(time.process_time() - began)
        draws = [run(seed) for seed in range(RUNS)]
        results.append((draws, time.process_time() - began - firsts[-1]))
    import arviz

    def least_size(draws):
        return min(float(arviz.ess(column[None])) for column in draws.T)

    return max(sum(map(least_size, draws)) / seconds for draws, seconds in results), firsts[0]


def calibrate(count=400):
    """Data from the prior: the truth's rank among a right posterior's draws is uniform."""
    import bibun as bb

    rng, x, counts, ranks = np.random.default_rng(0), np.linspace(0, 2, 12), np.zeros(12), []

    def logs(p):
        return 1 + p[0] - np.exp(p[1] / 2) * x + 0.3 * np.exp(p[2] / 2) * np.repeat(p[3:], 4)

    def log_density(p):
        return np.sum(counts * logs(p) - np.exp(logs(p))) - 0.5 * np.sum(p**2)

    for seed in range(count):
        counts[:] = rng.poisson(np.exp(logs(truth := rng.normal(size=6))))
        ranks.append(np.sum(bb.sample(log_density, np.zeros(6), 990, 500, 1, seed=seed).draws[0, ::10] < truth, axis=0))
    chances = [stats.chisquare(np.bincount(column // 10, minlength=10)).pvalue for column in np.transpose(ranks)]
    print(f"p-values of uniform ranks over {count} data sets: {', '.join(f'{p:.2f}' for p in chances)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender on one model, in this process")
    parser.add_argument("--calibrate", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.calibrate:
        return calibrate()
    if options.only:
        return print(json.dumps(measure(options.only, *options.names)))
    print("| Model | bibun | NumPyro | Ratio | bibun's first result | NumPyro's |\n|---|---|---|---|---|---|")
    ratios = []
    for name in options.names:
        (own, first), (peer, peers_first) = (on_one_core(__spec__.name, "--only", each, name) for each in CONTENDERS)
        ratios.append(own / peer)
        print(f"| {name} | {own:,.0f} | {peer:,.0f} | {ratios[-1]:.1f}× | {first:.1f} s | {peers_first:.1f} s |")
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main()
