"""Times plain Python loops, compiled by bibun and by numba and run by NumPy: `python -m benchmarks.loops [names]`.

Each contender has a process of its own, with an empty cache of machine code, and all run the same source.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.loops import arrays, scalars
from benchmarks.loops.programs import PROGRAMS
from benchmarks.processes import environment
from benchmarks.timing import median_seconds

CONTENDERS = ("bibun", "gradient", "numba", "numpy")


def prepared(contender, function):
    if contender == "numba":
        import numba

        return numba.njit(function)
    if contender == "numpy":
        return function
    import bibun as bb

    return bb.compile(function if contender == "bibun" else bb.grad(lambda *values: np.sum(function(*values) ** 2)))


def measure(contender, name):
    """The sum of the result's squares, the seconds of a call, and what the first took beyond that."""
    program = PROGRAMS[name]
    function, arguments = prepared(contender, program.function), program.arguments(program.large)
    start = time.perf_counter()
    found = float(np.sum(np.square(function(*arguments))))
    first = time.perf_counter() - start
    # NumPy takes seconds over single elements, and never competes there.
    is_slow = contender == "numpy" and program.function.__module__ == scalars.__name__
    seconds = first if is_slow else median_seconds(function, [arguments], 0.3)
    return found, seconds, first - seconds


def in_process(contender, names):
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", __package__, "--only", contender, *names]
        return json.loads(subprocess.check_output(command, env=environment() | {"BIBUN_CACHE_DIR": os.fspath(cache)}))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS), help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--only", choices=CONTENDERS, help="measure one contender, in this process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(PROGRAMS):
        parser.error(f"there is no program called {unknown.pop()}")
    if options.only:
        print(json.dumps([measure(options.only, name) for name in options.names]))
        return
    columns = [in_process(contender, options.names) for contender in CONTENDERS]
    print(
        "| Program | bibun, ms | numba | NumPy | Ratio | Gradient's cost | Compiling, s | With the gradient | numba |"
    )
    ratios, costs = {scalars.__name__: [], arrays.__name__: []}, []
    for name, ours, gradient, *peers in zip(options.names, *columns, strict=True):
        if not np.allclose([peer[0] for peer in peers], ours[0], 1e-6, 0):
            sys.exit(f"the contenders disagree on {name}: {[each[0] for each in (ours, *peers)]}")
        ratios[PROGRAMS[name].function.__module__].append(ratio := min(peer[1] for peer in peers) / ours[1])
        costs.append(gradient[1] / ours[1])
        times = [f"{each[1] * 1e3:,.2f}" for each in (ours, *peers)]
        firsts = [f"{each[2]:.2f}" for each in (ours, gradient, peers[0])]
        print(f"| {' | '.join([name, *times, f'{ratio:.2f}', f'{costs[-1]:.1f}', *firsts])} |")
    groups = {
        "scalar": ratios[scalars.__name__],
        "array": ratios[arrays.__name__],
        "all": np.hstack([*ratios.values()]).tolist(),
    }
    means = [f"{name} {statistics.geometric_mean(each):.2f}" for name, each in groups.items() if each]
    print(f"Geometric means: {', '.join(means)}; a gradient's cost {statistics.geometric_mean(costs):.1f}")


if __name__ == "__main__":
    main()
