"""Learn the rates of a predator and prey system from noisy counts, by differentiating through its solver."""

import numpy as np
from scipy.integrate import odeint
from scipy.optimize import minimize

import bibun as bb

RATES = np.array([1.1, 0.4, 0.1, 0.4])
START = np.array([6.0, 2.0])
DURATION = 10.0


def velocity(state, rates):
    prey, predators = state
    return np.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])


def solve(rates, steps):
    """The state after each step of the classical Runge-Kutta method."""
    dt = DURATION / steps

    def advance(state, _):
        k1 = velocity(state, rates)
        k2 = velocity(state + dt / 2 * k1, rates)
        k3 = velocity(state + dt / 2 * k2, rates)
        k4 = velocity(state + dt * k3, rates)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return bb.scan(advance, START, None, length=steps)[1]


def misfit(logarithms, observed):
    return np.mean((solve(np.exp(logarithms), len(observed)) - observed) ** 2)


def make_problem(rng, size):
    truth = odeint(lambda state, _: velocity(state, RATES), START, np.linspace(0, DURATION, size + 1))[1:]
    return np.log([1.0, 0.5, 0.15, 0.5]), truth + rng.normal(0, 0.01, truth.shape)


def main():
    start, observed = make_problem(np.random.default_rng(0), 50)
    rates = np.exp(minimize(bb.compile(bb.value_and_grad(misfit)), start, args=(observed,), jac=True).x)
    print(f"learned {rates.round(3)}, truly {RATES}")
    return rates


if __name__ == "__main__":
    main()
