"""Programs that work on one element at a time, as people write them for numba."""

import math

import numpy as np

from benchmarks.loops.programs import positive_definite, program, sparse_rows


@program(lambda r, n: (r.normal(size=n), 0.05), 30, 1_000_000)
def smoothing(x, rate):
    out = np.empty_like(x)
    level = x[0]
    for i in range(len(x)):
        level += rate * (x[i] - level)
        out[i] = level
    return out


@program(lambda r, n: (r.normal(size=n), 0.1, 0.85), 30, 200_000)
def garch_likelihood(returns, alpha, beta):
    variance, total = 1.0, 0.0
    for r in returns:
        total += math.log(variance) + r * r / variance
        variance = 0.05 + alpha * r * r + beta * variance
    return total


@program(lambda r, n: (r.random((n, n)), n // 4 + 9), 12, 200)
def heat_by_points(start, steps):
    u, v = start.copy(), start.copy()
    rows, columns = u.shape
    for _ in range(steps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                v[i, j] = u[i, j] + 0.2 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] - 4 * u[i, j])
        u, v = v, u
    return u


@program(lambda r, n: (r.random((n, n)), 1e-3), 12, 60)
def gauss_seidel(source, tolerance):
    n = len(source)
    u = np.zeros((n, n))
    change = 1.0
    while change > tolerance:
        change = 0.0
        for i in range(1, n - 1):
            for j in range(1, n - 1):
                new = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1] + 0.01 * source[i, j])
                change = max(change, abs(new - u[i, j]))
                u[i, j] = new
    return u


@program(lambda r, n: (4 + r.random(n), r.random(n), r.random(n), r.normal(size=n)), 30, 300_000)
def tridiagonal(middle, below, above, right):
    n = len(right)
    c, d, x = np.zeros(n), np.zeros(n), np.zeros(n)
    c[0], d[0] = above[0] / middle[0], right[0] / middle[0]
    for i in range(1, n):
        pivot = middle[i] - below[i] * c[i - 1]
        c[i] = above[i] / pivot
        d[i] = (right[i] - below[i] * d[i - 1]) / pivot
    x[-1] = d[-1]
    for i in range(n - 2, -1, -1):
        x[i] = d[i] - c[i] * x[i + 1]
    return x


@program(lambda r, n: (positive_definite(r, n),), 12, 200)
def cholesky_by_points(a):
    n = len(a)
    lower = np.zeros((n, n))
    for i in range(n):
        for j in range(i + 1):
            s = a[i, j]
            for k in range(j):
                s -= lower[i, k] * lower[j, k]
            if i == j:
                if s <= 0:
                    raise ValueError("the matrix is not positive definite")
                lower[i, i] = math.sqrt(s)
            else:
                lower[i, j] = s / lower[j, j]
    return lower


@program(lambda r, n: (r.normal(size=(n, n)),), 12, 150)
def lu_with_pivots(matrix):
    a = matrix.copy()
    n = len(a)
    for k in range(n - 1):
        best = k
        for i in range(k + 1, n):
            if abs(a[i, k]) > abs(a[best, k]):
                best = i
        if best != k:
            for j in range(n):
                a[k, j], a[best, j] = a[best, j], a[k, j]
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]
    return a


@program(lambda r, n: (r.normal(size=n), r.normal(size=n + 3)), 12, 700)
def time_warping(a, b):
    cost = np.full((len(a) + 1, len(b) + 1), np.inf)
    cost[0, 0] = 0
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + min(cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1])
    return cost[-1, -1]


@program(lambda r, n: (r.random(n), r.integers(1, 12, n), 4 * n), 12, 400)
def knapsack(values, weights, capacity):
    best = np.zeros(capacity + 1)
    for value, weight in zip(values, weights):  # noqa: B905 - numba's zip has no strict.
        for room in range(capacity, weight - 1, -1):
            best[room] = max(best[room], best[room - weight] + value)
    return best[capacity]


@program(lambda r, n: (r.random((n, 3)) * n ** (1 / 3) * 1.5, 2.5), 14, 800)
def forces_with_cutoff(positions, cutoff):
    n = len(positions)
    forces = np.zeros((n, 3))
    for i in range(n):
        for j in range(i + 1, n):
            squared = 0.5
            for axis in range(3):
                squared += (positions[i, axis] - positions[j, axis]) ** 2
            if squared > cutoff * cutoff:
                continue
            inverse = 1 / squared**3
            strength = 24 * inverse * (2 * inverse - 1) / squared
            for axis in range(3):
                push = strength * (positions[i, axis] - positions[j, axis])
                forces[i, axis] += push
                forces[j, axis] -= push
    return forces


@program(sparse_rows, 14, 100_000)
def sparse_product(values, columns, starts, x):
    y = np.zeros(len(x))
    for row in range(len(x)):
        for k in range(starts[row], starts[row + 1]):
            y[row] += values[k] * x[columns[k]]
    return y


@program(lambda r, n: (r.random(n) * 6, 0.6), 20, 50_000)
def kepler(anomalies, eccentricity):
    out = np.empty_like(anomalies)
    for i, mean in enumerate(anomalies):
        angle = mean
        for _ in range(50):
            step = (angle - eccentricity * math.sin(angle) - mean) / (1 - eccentricity * math.cos(angle))
            angle -= step
            if abs(step) < 1e-12:
                break
        out[i] = angle
    return out


@program(lambda r, n: (np.array([1.0, 0.0, 0.1]), n), 30, 300_000)
def pendulum(start, steps):
    angle, speed, drag = start[0], start[1], start[2]
    for k in range(steps):
        speed += 0.001 * (0.5 * math.cos(0.0007 * k) - math.sin(angle) - drag * speed)
        angle += 0.001 * speed
    return angle


@program(lambda r, n: (r.normal(size=(n, 8)), r.normal(size=(12, 8))), 14, 20_000)
def nearest_centres(points, centres):
    total = 0.0
    for i in range(len(points)):
        least = np.inf
        for c in range(len(centres)):
            distance = 0.0
            for k in range(points.shape[1]):
                distance += (points[i, k] - centres[c, k]) ** 2
            if distance < least:
                least = distance
        total += least
    return total


@program(lambda r, n: (r.normal(size=n), np.linspace(-3, 3, n // 10 + 10)), 20, 3000)
def kernel_density(samples, grid):
    density = np.zeros(len(grid))
    for i in range(len(grid)):
        for sample in samples:
            density[i] += math.exp(-8 * (grid[i] - sample) ** 2)
    return density / len(samples)


@program(lambda r, n: (r.random(n), n // 20 + 4), 30, 500_000)
def deposit_on_grid(positions, cells):
    grid = np.zeros(cells + 1)
    for position in positions:
        cell = int(position * cells)
        part = position * cells - cell
        grid[cell] += 1 - part
        grid[cell + 1] += part
    return grid
