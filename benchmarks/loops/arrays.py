"""Programs whose loops hold NumPy's array expressions, as people write them without a compiler."""

import numpy as np

from benchmarks.loops.programs import positive_definite, program, sparse_rows


@program(lambda r, n: (r.random((n, n)), n), 12, 250)
def heat_by_slices(start, steps):
    u = start.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return u


@program(lambda r, n: (np.exp(-(np.linspace(-4, 4, n) ** 2)), 2 * n), 20, 2000)
def wave(start, steps):
    earlier, now = start.copy(), start.copy()
    for _ in range(steps):
        later = 2 * now - earlier + 0.25 * (np.roll(now, 1) - 2 * now + np.roll(now, -1))
        earlier, now = now, later
    return now


@program(lambda r, n: (r.random((n, n)), 1e-4), 10, 100)
def jacobi(source, tolerance):
    u, v = np.zeros_like(source), np.zeros_like(source)
    for _ in range(5000):
        v[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] + 0.002 * source[1:-1, 1:-1])
        if np.abs(v - u).max() < tolerance:
            break
        u, v = v, u
    return v.copy()


@program(lambda r, n: (r.normal(size=(n, 2)).cumsum(0),), 14, 10_000)
def kalman_filter(measurements):
    move = np.eye(4) + 0.1 * np.eye(4, k=2)
    seen = np.eye(2, 4)
    state, covariance, states = np.zeros(4), np.eye(4), np.zeros((len(measurements), 4))
    for t in range(len(measurements)):
        state = move @ state
        covariance = move @ covariance @ move.T + 0.01 * np.eye(4)
        gain = covariance @ seen.T @ np.linalg.inv(seen @ covariance @ seen.T + 0.5 * np.eye(2))
        state = state + gain @ (measurements[t] - seen @ state)
        covariance = covariance - gain @ seen @ covariance
        states[t] = state
    return states


@program(lambda r, n: (np.array([1.0, 2.0, 20.0]), n), 20, 20_000)
def lorenz(start, steps):
    def slope(y):
        return np.array([10 * (y[1] - y[0]), y[0] * (14 - y[2]) - y[1], y[0] * y[1] - 8 / 3 * y[2]])

    y, dt = start, 0.005
    path = np.empty((steps, 3))
    for t in range(steps):
        a = slope(y)
        b = slope(y + dt / 2 * a)
        c = slope(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + slope(y + dt * c))
        path[t] = y
    return path


@program(lambda r, n: (r.normal(size=n), positive_definite(r, n)), 12, 300)
def conjugate_gradients(right, matrix):
    x, residual = np.zeros_like(right), right.copy()
    direction, size = residual.copy(), residual @ residual
    while size > 1e-22:
        image = matrix @ direction
        step = size / (direction @ image)
        x += step * direction
        residual -= step * image
        size, earlier = residual @ residual, size
        direction = residual + size / earlier * direction
    return x


@program(lambda r, n: (positive_definite(r, n), r.normal(size=n)), 12, 1000)
def forward_substitution(lower, right):
    x = np.zeros_like(right)
    for i in range(len(right)):
        x[i] = (right[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@program(lambda r, n: (positive_definite(r, n),), 12, 200)
def elimination_by_rows(matrix):
    a = matrix.copy()
    n = len(a)
    for k in range(n - 1):
        for i in range(k + 1, n):
            a[i, k:] -= a[i, k] / a[k, k] * a[k, k:]
    return a


@program(lambda r, n: (r.normal(size=(n, 3 * n)),), 12, 100)
def gram_schmidt(rows):
    q = rows.copy()
    for i in range(len(q)):
        for j in range(i):
            q[i] -= (q[i] @ q[j]) * q[j]
        q[i] /= np.sqrt(q[i] @ q[i])
    return q


@program(sparse_rows, 14, 30_000)
def sparse_row_slices(values, columns, starts, x):
    y = np.zeros(len(x))
    for row in range(len(x)):
        first, last = starts[row], starts[row + 1]
        y[row] = np.sum(values[first:last] * x[columns[first:last]])
    return y


@program(lambda r, n: (r.normal(size=(n, 3)) * 2, 20), 10, 100)
def bodies_in_range(start, steps):
    positions, speeds = start.copy(), np.zeros_like(start)
    for _ in range(steps):
        for i in range(len(positions)):
            apart = positions - positions[i]
            squared = (apart**2).sum(axis=1) + 0.1
            near = squared < 9
            speeds[i] += 0.01 * (apart[near] / (squared[near] ** 1.5).reshape(-1, 1)).sum(axis=0)
        positions += 0.01 * speeds
    return positions


@program(lambda r, n: (r.random((16, 16)) / 8, r.random((n, 16))), 14, 20_000)
def hidden_markov(transitions, emissions):
    belief, total = np.ones(16) / 16, 0.0
    for emission in emissions:
        belief = (belief @ transitions) * emission
        weight = belief.sum()
        belief /= weight
        total += np.log(weight)
    return total


@program(lambda r, n: (r.normal(size=(32, 32)) / 8, r.normal(size=(8, 32)), r.normal(size=(n, 4, 8))), 14, 2000)
def recurrent_cell(recurrent, entering, inputs):
    hidden, total = np.zeros((4, 32)), 0.0
    for x in inputs:
        hidden = np.tanh(x @ entering + hidden @ recurrent)
        total += np.sum(hidden**2)
    return total


@program(lambda r, n: (np.array([100.0, 95.0, 0.3]), n), 14, 2000)
def binomial_option(terms, steps):
    up = np.exp(terms[2] / np.sqrt(steps))
    chance = (1 - 1 / up) / (up - 1 / up)
    values = np.maximum(terms[0] * up ** (2.0 * np.arange(steps + 1) - steps) - terms[1], 0)
    for n in range(steps, 0, -1):
        values[:n] = chance * values[1 : n + 1] + (1 - chance) * values[:n]
    return values[0]
