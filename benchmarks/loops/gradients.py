"""Times the gradients of plain loops against those of the same programs rewritten for JAX's `scan`.

`python -m benchmarks.loops.gradients [names]`; with `--memory`, the peak for 10,000 steps on a 500 × 500 grid instead.
"""

import argparse
import sys

import numpy as np

import bibun as bb
from benchmarks.loops import arrays, scalars  # noqa: F401 - they fill the list.
from benchmarks.loops.programs import PROGRAMS
from benchmarks.timing import median_seconds


def loss_of(function):
    return lambda *arguments: (function(*arguments) ** 2).sum()


def compare(names):
    import jax

    from benchmarks.loops import with_scan

    jax.config.update("jax_enable_x64", True)
    print("| Program | bibun, ms | JAX | Ratio |")
    for name in names or with_scan.__all__:
        program = PROGRAMS[name]
        arguments = program.arguments(program.large)
        sizes = [at for at, x in enumerate(arguments) if isinstance(x, int)]
        ours = bb.compile(bb.grad(loss_of(program.function)))
        theirs = jax.jit(jax.grad(loss_of(getattr(with_scan, name))), static_argnums=sizes)
        placed = tuple(jax.numpy.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments)
        expected = np.asarray(theirs(*placed))
        np.testing.assert_allclose(ours(*arguments), expected, atol=1e-6 * abs(expected).max(), err_msg=name)
        own = median_seconds(ours, [arguments], 0.5)
        peer = median_seconds(lambda *xs, f=theirs: f(*xs).block_until_ready(), [placed], 0.5)
        print(f"| {name} | {own * 1e3:,.2f} | {peer * 1e3:,.2f} | {peer / own:.1f} |", flush=True)


def reaction(start, rate, end):
    u, time = start.copy(), 0 * rate
    while time < end:
        inner = u[1:-1, 1:-1]
        spread = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner
        inner += rate * spread + 1e-3 * inner * (1 - inner)
        time += 1
    return np.sum(u**2)


def peak_memory():
    import resource

    bb.compile(bb.grad(reaction, (0, 1)))(np.random.default_rng(0).random((500, 500)), np.array(0.2), np.array(1e4))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"The process peaked at {peak / 1e9:.2f} GB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    peak_memory() if options.memory else compare(options.names)
