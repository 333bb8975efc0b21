"""How many threads generated code may use."""

import functools
import math
import os
from pathlib import Path

from bibun.ops.ranks import local_ranks


@functools.cache
def thread_count() -> int:
    """`BIBUN_NUM_THREADS`, or else as many cores as the affinity mask and the container's quota allow, up to 16.

    The ranks of an MPI job that are on one machine divide its cores.
    """
    if chosen := os.environ.get("BIBUN_NUM_THREADS"):
        if not chosen.strip().isdecimal() or not 1 <= int(chosen) <= 1024:
            raise ValueError(f"BIBUN_NUM_THREADS is {chosen!r}, but must be a whole number from 1 to 1024.")
        return int(chosen)
    ranks = local_ranks()
    # A launcher may have bound each rank to its share already, so it is the launcher's cores that are divided.
    available = min(_cores(os.getppid() if ranks > 1 else 0), _quota())
    return max(1, math.floor(min(_cores(0), available / ranks, 16)))


def _cores(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quota() -> float:
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        paths = [Path("/sys/fs/cgroup", name) for name in names]
        if all(os.access(path, os.R_OK) for path in paths):
            quota, period = " ".join(path.read_text() for path in paths).split()
            if quota.isdecimal():
                return int(quota) / int(period)
    return math.inf
