"""Data parallelism: every rank holds the whole model, and the ranks average their gradients."""

import functools
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.distributed import transport
from bibun.distributed.collectives import reduced, sent_from, size
from bibun.ops import path_conditions, ranks
from bibun.ops.gathering import require
from bibun.ops.primitive import type_of
from bibun.ops.random import random
from bibun.optim.optimizer import Optimizer
from bibun.system import on_fork

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)
_BRANCHES_DIFFER = (
    "the ranks took different branches of bb.cond, so a parameter has a gradient on only some of them. "
    "Let both branches use it, as in y + 0 * w.sum()."
)


class _Job(ranks.Job):
    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def from_first(self, value: Any, purpose: str) -> Any:
        return sent_from(0, value, purpose)

    def average_gradients(self, parameters: Sequence[Variable]) -> None:
        _average([parameter for parameter in parameters if hash(parameter) in _shared])


def join() -> None:
    """Connect to the other ranks, if a launcher started any."""
    if (launched := ranks.launched_ranks()) == 1:
        return
    communicator = transport.communicator()
    if communicator.size != launched:
        raise RuntimeError(
            f"mpiexec started {launched} ranks, but MPI sees {communicator.size}; "
            "use the mpiexec of the MPI library that mpi4py loads."
        )
    os.environ[ranks.RANK_PROCESS] = str(os.getpid())
    on_fork(after_in_child=lambda: setattr(ranks, "job", ranks.Job()))
    transport.end_together()
    ranks.job = _Job(communicator.rank, communicator.size)
    # Without this, an unseeded program would split its data and draw its frozen weights differently on each rank.
    random.load_state_dict(sent_from(0, random.state_dict(), "importing bibun.distributed"))


def data_parallel(optimizer: AnyOptimizer) -> AnyOptimizer:
    """Give every rank the first rank's parameters and optimizer state, and make `step` average the gradients first.

    The optimizer is changed in place, and returned.
    """
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"data_parallel takes an optimizer, not a {type(optimizer).__name__}; the model needs nothing.")
    if size() == 1 or isinstance(optimizer, _Averaging):
        return optimizer
    _start_alike(optimizer, optimizer._parameters())
    optimizer.load_state_dict(sent_from(0, optimizer.state_dict(), "sharing the optimizer's state"))
    optimizer.__class__ = _averaging(type(optimizer))  # type: ignore[arg-type]
    return optimizer


class _Averaging(Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if closure is None:
            _average(self._parameters())
            return super().step()

        def averaged() -> Any:
            loss = closure()
            _average(self._parameters())
            # A line search must decide alike on every rank.
            return None if loss is None else reduced(loss, "mean", "averaging the closure's loss")

        return super().step(averaged)

    def add_param_group(self, param_group: Any) -> None:
        super().add_param_group(param_group)
        _start_alike(self, self.param_groups[-1]["params"])


@functools.cache
def _averaging(kind: type) -> type:
    """A subclass, so that schedulers, checkpoints and `isinstance` see the optimizer that they know."""
    return type(kind.__name__, (_Averaging, kind), {"__module__": __name__})


_shared: set[int] = set()
"""The hashes of the parameters that data-parallel optimizers hold. Under `compile`, `id` would give a twin's."""


def _start_alike(optimizer: Optimizer, parameters: Sequence[Variable]) -> None:
    listed = ", ".join(str(type_of(parameter.data)) for parameter in parameters)
    purpose = f"data_parallel of {type(optimizer).__name__} with parameters {listed}"
    for parameter in parameters:
        parameter.data[...] = sent_from(0, np.asarray(parameter.data), purpose)
        _shared.add(hash(parameter))
        weakref.finalize(parameter, _shared.discard, hash(parameter))


def _average(parameters: Sequence[Variable]) -> None:
    """One reduction for each dtype, over a flat buffer."""
    missing = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
    purpose = f"averaging the gradients of {len(parameters)} parameters"
    purpose += f", of which {missing} have none" if missing else ""
    by_dtype: dict[np.dtype, list[Variable]] = {}
    for parameter in parameters:
        if parameter.grad is not None:
            by_dtype.setdefault(parameter.dtype, []).append(parameter)
    if missing and not by_dtype:
        reduced(0, "sum", purpose)  # The other ranks may have some.
    # Compiled, a gradient that a branch of bb.cond leaves out is zeros, with a flag that says so.
    found = {id(each): path_conditions.of(each.grad) for each in parameters if each.grad is not None}
    if flags := {key: flag for key, flag in found.items() if flag is not True}:
        counts = reduced(np.stack(list(flags.values())), "sum", purpose)
        require((counts == 0) | (counts == size()), _BRANCHES_DIFFER)
    for alike in by_dtype.values():
        flat = reduced(np.concatenate([parameter.grad.data.reshape(-1) for parameter in alike]), "sum", purpose)
        start = 0
        for parameter in alike:
            # Dividing each part lets the division fuse into that parameter's update.
            parameter.grad = flat[start : (start := start + parameter.size)].reshape(parameter.shape) / size()
            if id(parameter) in flags:
                path_conditions.keep(parameter.grad, flags[id(parameter)])
