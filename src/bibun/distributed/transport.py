"""The connection to the other ranks.

MPI hangs, or mixes up data, when ranks make different calls. So each exchange starts with the same small one, in which
the ranks compare a hash of what they are about to do.
"""

import atexit
import functools
import hashlib
import sys
import time
from typing import Any

import numpy as np

from bibun.ops.ranks import is_child_of_rank

_ENDING = "ending its program"


@functools.cache
def mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise ImportError(
            "running on several ranks needs mpi4py and an MPI library: pip install 'bibun[mpi]' mpich"
        ) from error
    return MPI


@functools.cache
def communicator() -> Any:
    """Our own, so that a user's MPI calls never meet ours."""
    own = mpi().COMM_WORLD.Dup()
    own.Set_errhandler(mpi().ERRORS_ARE_FATAL)  # Native code has no other way to report them.
    return own


def signature(purpose: str) -> np.ndarray:
    """A hash and its negative. Their maxima over the ranks still cancel only if all the hashes are equal."""
    number = int.from_bytes(hashlib.blake2b(purpose.encode(), digest_size=7).digest())
    return np.array([number, -number], np.int64)


def agree(purpose: str) -> None:
    """Wait for every rank, and raise on all of them unless they have come for the same purpose."""
    if not _all_are(purpose):
        raise disagreement(purpose)


def _all_are(purpose: str) -> bool:
    largest = np.empty(2, np.int64)
    communicator().Allreduce(signature(purpose), largest, mpi().MAX)
    return largest[0] == -largest[1]


def disagreement(purpose: str) -> RuntimeError:
    """Every rank calls this once the signatures have differed."""
    ranks: dict[str, list[str]] = {}
    for rank, each in enumerate(communicator().allgather(purpose)):
        ranks.setdefault(each, []).append(str(rank))
    lines = "".join(f"\n  rank {', '.join(numbers)}: {each}" for each, numbers in ranks.items())
    return RuntimeError(f"the ranks disagree; each must have the same model, and make the same calls in order:{lines}")


def end_together() -> None:
    """Make an uncaught exception end every rank, and an early exit an error in the ranks that wait for this one."""
    report = sys.excepthook

    def abort(*exception: Any) -> None:
        if is_child_of_rank():
            return report(*exception)
        try:
            sys.stderr.write(f"Rank {communicator().rank} of {communicator().size} failed, which ends the job:\n")
            report(*exception)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.2)  # An abort makes the launcher drop the output that it has not passed on yet.
        finally:
            mpi().COMM_WORLD.Abort(1)

    def leave() -> None:
        while not is_child_of_rank() and not mpi().Is_finalized() and not _all_are(_ENDING):
            disagreement(_ENDING)

    sys.excepthook = abort
    atexit.register(leave)
