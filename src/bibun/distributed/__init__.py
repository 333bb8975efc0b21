"""One program on several processes or machines, through MPI. Importing this under `mpiexec` joins the job."""

from bibun.distributed.collectives import all_reduce, barrier, broadcast, gather, rank, save, share, size
from bibun.distributed.parallel import data_parallel, join

__all__ = ["all_reduce", "barrier", "broadcast", "data_parallel", "gather", "rank", "save", "share", "size"]

join()
