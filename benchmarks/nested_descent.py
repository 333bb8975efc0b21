"""Times one gradient descent inside another, in bibun and in JAX: `python -m benchmarks.nested_descent`.

The outer descent differentiates through all the steps of the inner one, to find a saddle point.
"""

import jax
import numpy as np

import bibun as bb
from benchmarks.timing import median_seconds

STEPS = 300


def payoff(x, y):
    return (x * x - y * y + 0.3 * x * y + 0.01 * x**4).sum()


def saddle(grad, scan):
    def descend(cost, start):
        slope = grad(cost)
        return scan(lambda x, _: (x - 0.05 * slope(x), None), start, length=STEPS)[0]

    return lambda start: descend(lambda x: payoff(x, descend(lambda y: -payoff(x, y), start)), start)


def main():
    jax.config.update("jax_enable_x64", True)
    ours, theirs = bb.compile(saddle(bb.grad, bb.scan)), jax.jit(saddle(jax.grad, jax.lax.scan))
    print("| Unknowns | bibun, ms | JAX | Ratio |")
    for start in (np.array(1.0), np.ones(2), np.ones(8)):
        np.testing.assert_allclose(ours(start), theirs(start), rtol=1e-9)
        own, peer = (median_seconds(lambda x, f=f: np.asarray(f(x)), [(start,)], 0.5) for f in (ours, theirs))
        print(f"| {start.size} | {own * 1e3:.2f} | {peer * 1e3:.2f} | {peer / own:.1f} |")


if __name__ == "__main__":
    main()
