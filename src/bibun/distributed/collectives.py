"""What ranks do together. With one rank, none of it touches MPI."""

import os
import pickle
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.data import checkpoints
from bibun.distributed import transport
from bibun.distributed.reduction import reduce_over_ranks
from bibun.ops import ranks, recording
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Value, Wrapper


def rank() -> int:
    """This process's number, from 0."""
    return ranks.job.rank


def size() -> int:
    """The number of ranks."""
    return ranks.job.size


def all_reduce(value: Any, op: str = "sum") -> Value:
    """The "sum", "mean", "max" or "min" of every rank's array or number, as a new value.

    It compiles. Gradients pass through a sum or mean.
    """
    if op not in ("sum", "mean", "max", "min"):
        raise ValueError(f'op must be "sum", "mean", "max" or "min", but got {op!r}.')
    return reduced(value, op, "all_reduce")


def reduced(value: Any, op: str, purpose: str) -> Value:
    x: Value = value if isinstance(value, Wrapper) else np.asarray(value)
    if x.dtype.kind not in "biuf" or not x.dtype.isnative:
        raise TypeError(f"{purpose} needs real numbers in native byte order, but got dtype {x.dtype}.")
    if op in ("max", "min"):
        x = stop_gradient(x)
    # MPI has no arithmetic on booleans or float16, and NumPy widens small integers to sum them.
    dtype = x.dtype if op in ("max", "min") else np.zeros(1, x.dtype).sum().dtype
    wide: Any = {"?": np.dtype(np.int8), "e": np.dtype(np.float32)}.get(dtype.char, dtype)
    if size() == 1:
        total = x.astype(wide).copy()
    elif op in ("max", "min"):
        total = _extreme(x.astype(wide), op, purpose)
    else:
        total = reduce_over_ranks(x if x.dtype == wide else x.astype(wide), op="sum", purpose=purpose)
    if op == "mean":
        total = total / size()
    if wide != dtype:
        total = total.astype(dtype)
    return total[()] if isinstance(total, np.ndarray) else total


def _extreme(x: Value, op: str, purpose: str) -> Value:
    if x.dtype.kind == "u":  # Releases of both MPICH and Open MPI compare unsigned integers as if they were signed.
        top_bit = x.dtype.type(1 << 8 * x.dtype.itemsize - 1)
        return _extreme((x ^ top_bit).astype(f"i{x.dtype.itemsize}"), op, purpose).astype(x.dtype) ^ top_bit
    extreme = reduce_over_ranks(x, op=op, purpose=purpose)
    if x.dtype.kind != "f":
        return extreme
    # MPI keeps or drops a NaN according to the rank that has it.
    return np.where(reduce_over_ranks(np.isnan(x).astype(np.int8), op="max", purpose=purpose), np.nan, extreme)


def broadcast(value: Any, root: int = 0) -> Any:
    """The value that rank `root` gives: anything that can be pickled or, in compiled code, an array."""
    if not isinstance(root, int | np.integer) or not 0 <= root < size():
        raise ValueError(f"root must be a rank from 0 to {size() - 1}, but got {root!r}.")
    if size() == 1:
        return value
    purpose = f"broadcast from rank {root}"
    if recording.running_trace() is None:
        return sent_from(root, value, purpose)
    x: Value = value if isinstance(value, Wrapper) else np.asarray(value)
    # Adding -0.0 changes nothing, whereas adding 0.0 loses the sign of a zero.
    return reduced(np.where(rank() == root, x, np.array(-0.0).astype(x.dtype)), "sum", purpose).astype(x.dtype)


def sent_from(root: int, value: Any, purpose: str) -> Any:
    # Before the meeting: a value that cannot be pickled must not leave the other ranks waiting in the broadcast.
    pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if rank() == root else None
    _meet(purpose)
    received = transport.communicator().bcast(pickled, root)
    return value if rank() == root else pickle.loads(received)


def barrier() -> None:
    """Wait until every rank has come here."""
    reduced(0, "sum", "barrier")


def share(items: Any) -> Any:
    """This rank's run of the rows of an array or list. The runs differ in length by at most one."""
    if len(items) < size():
        raise ValueError(f"{len(items)} rows cannot be shared among {size()} ranks; start fewer ranks.")
    return items[len(items) * rank() // size() : len(items) * (rank() + 1) // size()]


def gather(rows: Any) -> np.ndarray:
    """Every rank's rows, joined in the order of the ranks. It undoes `share`."""
    own = np.atleast_1d(np.asarray(rows.data if isinstance(rows, Variable) else rows))
    if size() == 1:
        return own.copy()
    _meet(f"gather of rows of shape {own.shape[1:]}")
    return np.concatenate(transport.communicator().allgather(own))


def save(state: Any, path: str | os.PathLike[str]) -> None:
    """`bb.save` on the first rank alone. Every rank calls it, and returns once the file is whole or raises if not."""
    if size() == 1:
        return checkpoints.save(state, path)
    _meet(f"saving {path}")
    failure = None
    if rank() == 0:
        try:
            checkpoints.save(state, path)
        except Exception as error:
            failure = error
    if (failure := sent_from(0, failure, f"waiting for {path}")) is not None:
        raise failure


def _meet(purpose: str) -> None:
    if recording.running_trace() is not None:
        raise RuntimeError(f"{purpose} cannot be compiled; do it outside the compiled function.")
    transport.agree(purpose)
