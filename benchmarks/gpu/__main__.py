"""Times training steps and batches of small problems on a GPU: `python -m benchmarks.gpu [names]`.

Each contender has a process of its own, its data already on its device, and TF32 switched off.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys

import numpy as np

from benchmarks.gpu import batches, steps
from benchmarks.workloads import WORKLOADS

NAMES = [*WORKLOADS, *batches.BATCHES]


def measure(contender, name):
    found, time = steps.prepare(contender, WORKLOADS[name]) if name in WORKLOADS else batches.prepare(contender, name)
    return {"found": found, "seconds": time()}


def in_process(contender, names):
    command = [sys.executable, "-m", "benchmarks.gpu", "--only", contender, *names]
    # Left to itself, JAX would fall back to the CPU.
    return json.loads(subprocess.check_output(command, env=os.environ | {"JAX_PLATFORMS": "cuda"}).splitlines()[-1])


def report(title, results, unit, column=0):
    """A table in which bibun stands first and its CPU last, with the peers between them."""
    print(f"\n{title}\n| | {' | '.join(results)} | ratio to the faster peer |")
    ratios = []
    for name in results["bibun"]:
        times = [each[name]["seconds"][column] / unit for each in results.values()]
        ratios.append(min(times[1:-1]) / times[0])
        print(f"| {name} | {' | '.join(f'{each:,.1f}' for each in times)} | {ratios[-1]:.2f} |")
    print(f"Geometric mean: {statistics.geometric_mean(ratios):.2f}", flush=True)


def disagreements(results):
    found = {name: [each[name]["found"] for each in results.values()] for name in results["bibun"]}
    return [f"{name} {each}" for name, each in found.items() if not np.allclose(each, each[0], 1e-3, 0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"of {', '.join(NAMES)}")
    parser.add_argument("--only", choices=steps.CONTENDERS, help="measure one contender, in this process")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no workload called {unknown.pop()}")
    if options.only:
        print(json.dumps({name: measure(options.only, name) for name in options.names}))
        return
    subprocess.run(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], check=True)
    disputed = []
    if names := [name for name in options.names if name in WORKLOADS]:
        results = {contender: in_process(contender, names) for contender in steps.CONTENDERS}
        report(f"Microseconds a step, with the loss read every {steps.QUEUED} steps", results, 1e-6)
        report("Microseconds a step, with the loss read after each", results, 1e-6, column=1)
        disputed += disagreements(results)
    if names := [name for name in options.names if name in batches.BATCHES]:
        results = {contender: in_process(contender, names) for contender in batches.CONTENDERS}
        report("Milliseconds until the host has the results", results, 1e-3)
        disputed += disagreements(results)
    if disputed:
        sys.exit(f"the contenders disagree on: {'; '.join(disputed)}")


if __name__ == "__main__":
    main()
