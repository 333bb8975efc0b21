"""Times scientific programs, compiled by bibun and by JAX: `python -m benchmarks.scientific [names]`.

Each is timed small and large, for its value and for its value and gradient, in double precision. Each contender has a
process of its own. JAX's arguments are already its own arrays, and its results are waited for but not converted.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.processes import environment
from benchmarks.scientific import on_scipy, waves  # noqa: F401
from benchmarks.scientific.problems import PROBLEMS
from benchmarks.timing import median_seconds

CONTENDERS = ("bibun", "jax")


def prepared(contender, problem, size, result):
    arguments = problem.arguments(getattr(problem, size))
    if contender == "bibun":
        import bibun as bb

        return bb.compile(bb.value_and_grad(problem.loss) if result == "gradient" else problem.loss), arguments
    import jax

    jax.config.update("jax_enable_x64", True)
    function = jax.jit(jax.value_and_grad(problem.on_jax()) if result == "gradient" else problem.on_jax())
    return (lambda *values: jax.block_until_ready(function(*values))), jax.device_put(arguments)


def measure(contender, name, size, result):
    """The size of the value or the gradient, and the seconds of a call."""
    function, arguments = prepared(contender, PROBLEMS[name], size, result)
    found = function(*arguments)
    return float(np.linalg.norm(found[1] if result == "gradient" else found)), median_seconds(
        function, [arguments], 0.5
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS), help=f"of {', '.join(PROBLEMS)}")
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender, in this process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROBLEMS):
        parser.error(f"there is no problem called {unknown.pop()}")
    cases = list(itertools.product(options.names, ("small", "large"), ("value", "gradient")))
    if options.only:
        print(json.dumps([measure(options.only, *case) for case in cases]))
        return
    commands = ([sys.executable, "-m", __package__, "--only", contender, *options.names] for contender in CONTENDERS)
    columns = [json.loads(subprocess.check_output(command, env=environment())) for command in commands]
    print("| Problem | Size | Result | bibun, ms | JAX | Ratio |\n|---|---|---|---|---|---|")
    ratios = []
    for case, ours, theirs in zip(cases, *columns, strict=True):
        if not np.isclose(ours[0], theirs[0], 1e-6, 0):
            sys.exit(f"the contenders disagree on {' '.join(case)}: {ours[0]} and {theirs[0]}")
        ratios.append(theirs[1] / ours[1])
        print(f"| {' | '.join(case)} | {ours[1] * 1e3:,.3f} | {theirs[1] * 1e3:,.3f} | {ratios[-1]:.2f} |")
    print(f"Geometric mean {statistics.geometric_mean(ratios):.2f}; least {min(ratios):.2f}")


if __name__ == "__main__":
    main()
