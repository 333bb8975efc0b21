"""How many threads generated code may use."""

import functools
import math
import os

from bibun.ops.ranks import local_ranks
from bibun.system import core_quota, usable_cores


@functools.cache
def thread_count() -> int:
    """`BIBUN_NUM_THREADS`, or else as many cores as the system and the container's quota allow, up to 16.

    The ranks of an MPI job that are on one machine divide its cores.
    """
    if chosen := os.environ.get("BIBUN_NUM_THREADS"):
        if not chosen.strip().isdecimal() or not 1 <= int(chosen) <= 1024:
            raise ValueError(f"BIBUN_NUM_THREADS is {chosen!r}, but must be a whole number from 1 to 1024.")
        return int(chosen)
    ranks = local_ranks()
    # A launcher may have bound each rank to its share already, so it is the launcher's cores that are divided.
    available = min(usable_cores(os.getppid() if ranks > 1 else 0), core_quota())
    return max(1, math.floor(min(usable_cores(), available / ranks, 16)))
