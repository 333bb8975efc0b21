"""python -m hunts.kernels [--count N] [--seed S]

To repeat a case that it prints, import `Case` or `RandomCase` from `hunts.kernels.sweep` and call its `check()`.
"""

import argparse
import collections
import itertools
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from hunts.kernels.sweep import cases, counts_of


def _new_worker():
    """Touching a guard page kills the process, so the cases run in another."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def hunt(count, seed):
    totals, forms, worker = collections.Counter(faults=0), set(), _new_worker()
    for case in itertools.islice(cases(seed), count):
        totals.update(["cases", case.instruction_set])
        forms.add(case.form)
        try:
            totals.update(worker.submit(counts_of, case).result())
        except BrokenProcessPool:
            totals["faults"] += 1
            print(f"crashed: {case}", flush=True)
            worker = _new_worker()
        except Exception as error:
            totals["faults"] += 1
            print(f"failed: {case}\n{error!r:.600}", flush=True)
    worker.shutdown()
    print(f"kernels: {len(forms)} forms; " + ", ".join(f"{name} {total:,}" for name, total in sorted(totals.items())))
    return totals["faults"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m hunts.kernels", description=sys.modules[__package__].__doc__)
    parser.add_argument("--count", type=int, default=9000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["BIBUN_CACHE_DIR"] = cache  # Thousands of kernels would push the user's own out of the cache.
        sys.exit(hunt(options.count, options.seed) > 0)
