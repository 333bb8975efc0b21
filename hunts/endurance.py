"""Long and rough use, and the limits: `python -m hunts.endurance [--count N] [--seed S] [CHECK ...]`.

Each check runs in a process of its own, with 4 GB of address space and a time limit, so that a crash, a hang or a
leak is counted like any other fault. `--count` is the number of steps, and the other sizes follow from it.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hunts import endurance_abuse, endurance_limits, endurance_memory

CHECKS: dict[str, Callable[[int, np.random.Generator], str]] = {
    check.__name__: check for module in (endurance_memory, endurance_abuse, endurance_limits) for check in module.CHECKS
}
ADDRESS_SPACE = 4 * 10**9
_ROOT = Path(__file__).parents[1]


def run(name: str, count: int, seed: int = 0, seconds: float = 1800) -> tuple[bool, str]:
    """Whether the check passed, and what it counted or why it failed."""
    code = f"from hunts.endurance import run_here; run_here({name!r}, {count}, {seed})"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(_ROOT)]))
    with tempfile.TemporaryDirectory() as folder:
        settings = {"PYTHONPATH": path, "BIBUN_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
        try:
            done = subprocess.run(
                [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning", "-c", code],
                cwd=folder,
                env={**os.environ, **settings, "BIBUN_CACHE_DIR": str(Path(folder, "cache"))},
                capture_output=True,
                text=True,
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            return False, f"no end after {seconds} seconds"
    return done.returncode == 0, (done.stdout + done.stderr).strip()


def run_here(name: str, count: int, seed: int) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    print(CHECKS[name](count, np.random.default_rng(seed)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(CHECKS)}")
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := set(options.checks) - CHECKS.keys():
        parser.error(f"there is no check named {', '.join(unknown)}")
    # A busy machine would make the check of time fail, so it runs only when named.
    names, faults = options.checks or [name for name in CHECKS if name != "time_growth"], 0
    for name in names:
        passed, output = run(name, options.count, options.seed)
        faults += not passed
        print(f"{name}: {'' if passed else 'FAULT '}{output}", flush=True)
    print(f"{len(names)} checks, {faults} faults")
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
