"""Fit a mixture of Gaussians by maximum likelihood, with `scipy.stats` for its densities."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax, logsumexp
from scipy.stats import multivariate_normal

import bibun as bb


def unpack(parameters, dimension):
    """Each component has a weight's logit, a mean, and a square root of its covariance."""
    rows = parameters.reshape(-1, 1 + dimension + dimension**2)
    roots = rows[:, 1 + dimension :].reshape(-1, dimension, dimension)
    return log_softmax(rows[:, 0]), rows[:, 1 : 1 + dimension], roots @ roots.mT + 1e-6 * np.eye(dimension)


def negative_log_likelihood(parameters, data):
    components = zip(*unpack(parameters, data.shape[1]), strict=True)
    terms = [weight + multivariate_normal.logpdf(data, mean, covariance) for weight, mean, covariance in components]
    return -np.mean(logsumexp(np.array(terms), axis=0))


def make_problem(rng, count, components, dimension):
    """A start near the clusters, points drawn from them, and their true centres."""
    centres = rng.normal(0, 4, (components, dimension))
    shapes = np.eye(dimension) + rng.normal(0, 0.3, (components, dimension, dimension))
    labels = rng.integers(components, size=count)
    data = centres[labels] + np.einsum("nij,nj->ni", shapes[labels], rng.normal(size=(count, dimension)))
    roots = np.tile(np.eye(dimension).ravel(), (components, 1))
    return (
        np.column_stack([np.zeros(components), centres + rng.normal(size=centres.shape), roots]).ravel(),
        data,
        centres,
    )


def main():
    start, data, centres = make_problem(np.random.default_rng(3), 5000, 3, 2)
    result = minimize(bb.compile(bb.value_and_grad(negative_log_likelihood)), start, args=(data,), jac=True)
    weights, means, _ = unpack(result.x, 2)
    error = np.abs(means - centres).max()
    print(f"weights {np.exp(weights).round(2)}; the means are within {error:.2f} of the true ones")
    return error


if __name__ == "__main__":
    main()
