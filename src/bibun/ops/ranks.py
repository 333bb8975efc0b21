"""This process's place among the ranks of a job, for the layers that cannot import `bibun.distributed`."""

import os
from collections.abc import Sequence
from typing import Any

RANK_PROCESS = "BIBUN_RANK_PROCESS"
"""Holds the id of the process that joined the job. Its children inherit the launcher's variables, but are no ranks."""


def launched_ranks() -> int:
    """How many ranks the launcher started: MPICH's, Intel's, Open MPI's or Slurm's."""
    if is_child_of_rank():
        return 1
    return _count("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", *["SLURM_STEP_NUM_TASKS"] * ("PMIX_RANK" in os.environ))


def is_child_of_rank() -> bool:
    return os.environ.get(RANK_PROCESS) not in (None, str(os.getpid()))


def local_ranks() -> int:
    """How many of them are on this machine."""
    return _count("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE")


def _count(*names: str) -> int:
    return next((int(os.environ[name]) for name in names if name in os.environ), 1)


class Job:
    """A job of one rank. Under a launcher, importing `bibun.distributed` puts a larger one in `job`."""

    rank, size = 0, 1

    def from_first(self, value: Any, purpose: str) -> Any:
        """The first rank's value. Every rank must ask for it, with the same purpose."""
        return value

    def average_gradients(self, parameters: Sequence[Any]) -> None:
        """Average over the ranks the gradients of those parameters that a data-parallel optimizer holds."""


job = Job()
