"""The programs that JAX can differentiate, as its users would write them: with slices and stacks, not with writes."""

import jax.numpy as jnp
from jax.lax import scan

__all__ = [
    *("heat_by_slices", "wave", "kalman_filter", "lorenz", "hidden_markov", "recurrent_cell"),
    *("smoothing", "garch_likelihood", "heat_by_points", "tridiagonal", "time_warping", "pendulum"),
]


def heat_by_slices(start, steps):
    def step(u, _):
        spread = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        return u.at[1:-1, 1:-1].add(0.2 * spread), None

    return scan(step, start, length=steps)[0]


heat_by_points = heat_by_slices


def wave(start, steps):
    def step(state, _):
        earlier, now = state
        return (now, 2 * now - earlier + 0.25 * (jnp.roll(now, 1) - 2 * now + jnp.roll(now, -1))), None

    return scan(step, (start, start), length=steps)[0][1]


def kalman_filter(measurements):
    move, seen = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def step(carry, measured):
        state, covariance = move @ carry[0], move @ carry[1] @ move.T + 0.01 * jnp.eye(4)
        gain = covariance @ seen.T @ jnp.linalg.inv(seen @ covariance @ seen.T + 0.5 * jnp.eye(2))
        state = state + gain @ (measured - seen @ state)
        return (state, covariance - gain @ seen @ covariance), state

    return scan(step, (jnp.zeros(4), jnp.eye(4)), measurements)[1]


def lorenz(start, steps, dt=0.005):
    def slope(y):
        return jnp.array([10 * (y[1] - y[0]), y[0] * (14 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    def step(y, _):
        a = slope(y)
        b = slope(y + dt / 2 * a)
        c = slope(y + dt / 2 * b)
        return (y + dt / 6 * (a + 2 * b + 2 * c + slope(y + dt * c)),) * 2

    return scan(step, start, length=steps)[1]


def hidden_markov(transitions, emissions):
    def step(belief, emission):
        belief = (belief @ transitions) * emission
        return belief / belief.sum(), belief.sum()

    return jnp.log(scan(step, jnp.ones(16) / 16, emissions)[1]).sum()


def recurrent_cell(recurrent, entering, inputs):
    states = scan(lambda h, x: (jnp.tanh(x + h @ recurrent),) * 2, jnp.zeros((4, 32)), inputs @ entering)[1]
    return jnp.sum(states**2)


def smoothing(x, rate):
    return scan(lambda level, value: (level + rate * (value - level),) * 2, x[0], x)[1]


def garch_likelihood(returns, alpha, beta):
    variances = scan(lambda variance, r: (0.05 + alpha * r * r + beta * variance, variance), 1.0, returns)[1]
    return jnp.sum(jnp.log(variances) + returns**2 / variances)


def tridiagonal(middle, below, above, right):
    def eliminate(earlier, row):
        pivot = row[0] - row[1] * earlier[0]
        return ((row[2] / pivot, (row[3] - row[1] * earlier[1]) / pivot),) * 2

    rows = scan(eliminate, (0.0, 0.0), (middle, below, above, right))[1]
    return scan(lambda later, row: (row[1] - row[0] * later,) * 2, 0.0, rows, reverse=True)[1]


def time_warping(a, b):
    def cell(left, given):
        cost, nearest = given
        return (cost + jnp.minimum(nearest, left),) * 2

    def row(above, x):
        found = scan(cell, jnp.inf, ((x - b) ** 2, jnp.minimum(above[1:], above[:-1])))[1]
        return jnp.concatenate([jnp.full(1, jnp.inf), found]), None

    return scan(row, jnp.full(len(b) + 1, jnp.inf).at[0].set(0), a)[0][-1]


def pendulum(start, steps):
    def step(state, push):
        angle, speed = state
        speed += 0.001 * (push - jnp.sin(angle) - start[2] * speed)
        return (angle + 0.001 * speed, speed), None

    return scan(step, (start[0], start[1]), 0.5 * jnp.cos(0.0007 * jnp.arange(steps)))[0][0]
