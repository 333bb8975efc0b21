"""Solve u'' = -π² sin(πx), with u(0) = u(1) = 0, by training a network on the equation alone."""

import numpy as np

import bibun as bb


def solution(weights, x):
    """The network at one point. The factor in front meets the boundary conditions."""
    first, first_bias, second, second_bias, last = weights
    hidden = np.tanh(np.tanh(x * first + first_bias) @ second + second_bias)
    return x * (1 - x) * (hidden @ last)


def residual(weights, xs):
    curvature = bb.vmap(bb.grad(bb.grad(lambda x: solution(weights, x))))(xs)
    return np.mean((curvature + np.pi**2 * np.sin(np.pi * xs)) ** 2)


def make_problem(rng, size, width=16):
    shapes = [width, width, (width, width), width, width]
    scales = [2, 1, width**-0.5, 0.1, width**-0.5]
    return [rng.normal(0, scale, shape) for scale, shape in zip(scales, shapes, strict=True)], rng.random(size)


def main():
    start, xs = make_problem(np.random.default_rng(0), 64)
    weights = [bb.Parameter(each) for each in start]
    optimizer = bb.optim.Adam(weights, lr=0.01)

    @bb.compile
    def step():
        optimizer.zero_grad()
        loss = residual(weights, xs)
        loss.backward()
        optimizer.step()
        return loss

    for _ in range(500):
        loss = step()
    grid = np.linspace(0, 1, 101)
    learned = bb.vmap(solution, in_axes=(None, 0))([each.data for each in weights], grid)
    error = np.abs(learned - np.sin(np.pi * grid)).max()
    print(f"residual {loss:.2g}; the largest error against sin(πx) is {error:.2g}")
    return error


if __name__ == "__main__":
    main()
