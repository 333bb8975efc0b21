"""The coverage of `fit`'s intervals, and the time of a global fit: `python -m benchmarks.fit_statistics`."""

import argparse
import time

import numpy as np

import bibun as bb


def decay(t, a, tau, c):
    return a * np.exp(-t / tau) + c


def line(x, a, b):
    return a + b * x


def cases(rng):
    """A name, the parameter, its true value, and a function that fits new data."""
    t, few = np.linspace(0, 15, 64), np.linspace(0, 8, 12)
    correlated = 0.01 * 0.5 ** np.abs(t[:, None] - t)

    def counted(height, level):
        return bb.fit(decay, t, rng.poisson(decay(t, height, 3, level)), [10, 1, 1], noise="poisson")

    def blurred(model, *truth):
        x, y = rng.normal(t, 0.2), rng.normal(model(t, *truth), 0.1)
        return bb.fit(model, x, y, np.ones(len(truth)), sigma=0.1, x_sigma=0.2)

    def joined():
        y = rng.normal(decay(few, rng.uniform(1, 3, (5, 1)), 3, 0.5), 0.2)
        return bb.fit(decay, few, y, [1, 1, 0], shared="tau")

    def linked():
        y = rng.multivariate_normal(decay(t, 3, 3, 0.5), correlated, method="cholesky")
        return bb.fit(decay, t, y, [1, 1, 0], sigma=correlated)

    yield "30 counts on 1", "tau", 3, lambda: counted(30, 1)
    yield "30 counts on none", "tau", 3, lambda: counted(30, 0)
    yield "12 noisy points", "tau", 3, lambda: bb.fit(decay, few, rng.normal(decay(few, 3, 3, 0.5), 0.2), [1, 1, 0])
    yield "x_sigma, a line", "b", 2, lambda: blurred(line, 1, 2)
    yield "x_sigma, a decay", "tau", 3, lambda: blurred(decay, 5, 3, 0.5)
    yield "correlated errors", "tau", 3, linked
    yield "five sets, shared", "tau", 3, joined


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=500, help="simulations of each case")
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)

    t = np.linspace(0, 10, 64)
    y = rng.normal(decay(t, rng.uniform(1, 5, (100_000, 1)), 2, rng.uniform(0, 1, (100_000, 1))), 0.1)
    begun, used = time.perf_counter(), time.process_time()
    result = bb.fit(decay, t, y, [1, 1, 0], shared="tau")
    print(
        f"100,000 decays: tau = {result.values['tau']:.5f} +- {result.stderr['tau']:.5f} for 2, with compiling in "
        f"{time.perf_counter() - begun:.1f} s ({time.process_time() - used:.1f} s of CPU)"
    )
    for title, name, truth, fit in cases(rng):
        results = [fit() for _ in range(arguments.count)]
        values, errors = np.array([(each.values[name], each.stderr[name]) for each in results]).T
        low, high = np.array([each.interval(name) for each in results]).T
        print(
            f"{title:20}{name} = {truth}: mean {values.mean():.3f}, median {np.median(values):.3f}, scatter "
            f"{values.std():.3f}; profile intervals hold it in {np.mean((low < truth) & (truth < high)):.1%}, "
            f"and 1.96 errors in {np.mean(np.abs(values - truth) < 1.96 * errors):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
