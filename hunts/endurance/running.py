"""Runs one check in a process of its own."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from hunts.endurance import abuse, limits, memory

CHECKS: dict[str, Callable[[int, np.random.Generator], str]] = {
    check.__name__: check for module in (memory, abuse, limits) for check in module.CHECKS
}
ADDRESS_SPACE = 4 * 10**9
_ROOT = Path(__file__).parents[2]


def run(name: str, count: int, seed: int = 0, seconds: float = 1800) -> tuple[bool, str]:
    """Whether the check passed, and what it counted or why it failed."""
    code = f"from hunts.endurance.running import run_here; run_here({name!r}, {count}, {seed})"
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
