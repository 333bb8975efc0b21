"""Minimise Rosenbrock's function with SciPy, which gets its gradient and Hessian from bibun."""

import numpy as np
from scipy.optimize import minimize

import bibun as bb


def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def make_problem(rng, size):
    return (rng.uniform(0, 2, size),)


def main():
    (start,) = make_problem(np.random.default_rng(0), 10)
    gradient, hessian = bb.compile(bb.grad(rosenbrock)), bb.compile(bb.hessian(rosenbrock))
    result = minimize(rosenbrock, start, jac=gradient, hess=hessian, method="trust-exact")
    print(f"minimum {result.fun:.2g} after {result.nit} steps, at {result.x.round(4)}")
    return result


if __name__ == "__main__":
    main()
