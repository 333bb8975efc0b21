"""Choose a Gaussian process's amplitude, length scale and noise by maximising its marginal likelihood."""

import numpy as np
from scipy.optimize import minimize

import bibun as bb

NOISE = 0.1


def negative_log_likelihood(logarithms, x, y):
    amplitude, length, noise = np.exp(logarithms)
    covariance = amplitude**2 * np.exp(-0.5 * ((x[:, None] - x) / length) ** 2) + noise**2 * np.eye(len(x))
    factor = np.linalg.cholesky(covariance)
    whitened = np.linalg.solve(factor, y)
    return 0.5 * whitened @ whitened + np.sum(np.log(np.diag(factor))) + 0.5 * len(x) * np.log(2 * np.pi)


def make_problem(rng, size):
    x = rng.uniform(0, 10, size)
    return np.log([1.0, 1.0, 0.5]), x, np.sin(x) + rng.normal(0, NOISE, size)


def main():
    start, x, y = make_problem(np.random.default_rng(0), 80)
    objective = bb.compile(bb.value_and_grad(negative_log_likelihood))
    amplitude, length, noise = np.exp(minimize(objective, start, args=(x, y), jac=True).x)
    print(f"amplitude {amplitude:.3f}, length scale {length:.3f}, noise {noise:.3f} (truly {NOISE})")
    return amplitude, length, noise


if __name__ == "__main__":
    main()
