"""Takes each row of a batch through the compiled solver once: on all cores, or on the GPU that holds the data."""

import contextlib
from typing import Any

import numpy as np

from bibun.backends.cpu.cores import thread_count
from bibun.fitting import solver
from bibun.fitting.blocks import by_columns, rounded_up, with_rows
from bibun.fitting.parameters import Function
from bibun.fitting.tasks import COST, STATUS, Solution, Task
from bibun.ops.devices import DeviceArray, to_device

_CHUNK = 2**14  # Points in one native call.
_DEVICE_ROUNDS = (40, 400)  # On a GPU rows wait for slower ones, so those are stopped early, and begun again apart.


def run(task: Task) -> Solution:
    """A row that could not be run has the status `RUNNING`."""
    ways = [_on_device, _on_cores] if isinstance(task.y, DeviceArray) else [_on_cores]
    for way in ways if task.model.compiles else ():
        with contextlib.suppress(TypeError):  # The model cannot be traced so.
            return way(task)
    return _not_yet_run(task)


def _not_yet_run(task: Task) -> Solution:
    total, count = len(task.y), len(task.model.free)
    side = count + task.model.gives_gram
    return Solution(np.zeros((total, count - COST)), np.zeros((total, side, side)), np.zeros(task.y.shape))


def _on_cores(task: Task) -> Solution:
    from concurrent.futures import ThreadPoolExecutor

    (model, x, bounds, y, weight, settings, spread, _), solution = task.on_host(), _not_yet_run(task)
    size = int(np.clip(_CHUNK // y.shape[1], 1, 64))
    firsts = range(0, len(y), size)
    pending = iter(firsts)
    count = max(1, min(thread_count(), len(firsts) // 4))
    workers = [model.native("solve_rows", x.shape, number) for number in range(count)]

    def chunk(array: np.ndarray, first: int) -> np.ndarray:
        """Rows of NaN fill the last one. They end at once, and every batch then runs the same code."""
        if array.ndim == 1:
            return array
        rows = np.ascontiguousarray(array[first : first + size])
        return rows if len(rows) == size else np.vstack([rows, np.full((size - len(rows), rows.shape[1]), np.nan)])

    def run(worker: Function, first: int) -> None:
        found = worker(x, bounds, spread, *(chunk(each, first) for each in (y, weight, settings)))
        for whole, part in zip(solution[:3], found, strict=True):
            whole[first : first + size] = part[: len(y) - first]

    def work(worker: Function) -> None:
        for first in pending:
            run(worker, first)

    for worker in workers:  # An error in tracing then comes before any thread runs.
        run(worker, next(pending))
    with ThreadPoolExecutor(len(workers)) as pool:
        try:
            list(pool.map(work, workers))
        finally:
            list(pending)  # On Ctrl-C, the threads stop after the rows that they have in hand.
    return solution


def _on_device(task: Task) -> Solution:
    """The inverses and the curves stay on the GPU."""
    model, x, bounds, y, weight, *_ = task
    settings = task.distinct_settings

    def solved(rows: np.ndarray, size: int, limit: int) -> Any:
        rows = to_device(np.resize(rows, size), y.device)
        limited = np.minimum(settings, [*[np.inf] * len(model.names), limit, np.inf])
        given = [to_device(each, y.device) for each in (y, weight, limited)]
        return model.native("solve_rows", x.shape, y.device, size)(
            *(to_device(each, y.device) for each in (x, bounds)),
            None,
            *(each[rows] if each.ndim == 2 else each for each in given),
        )

    smallest: Any = model.native("solve_rows", x.shape, y.device, rounded_up(1))
    if not smallest.executables:
        solved(np.zeros(1, int), rounded_up(1), 1)
    if any(each.callbacks for each in smallest.executables):
        raise TypeError("the model needs the host, so a GPU would fit one spectrum after another.")
    pending, found = np.arange(len(y)), list[Any]()
    for limit in _DEVICE_ROUNDS:
        new = solved(pending, rounded_up(len(pending)), limit)
        if found:
            found = [with_rows(old, pending, each) for old, each in zip(found, new, strict=True)]
        else:
            found = [by_columns(new[0][: len(y)]), *(each[: len(y)] for each in new[1:])]
        pending = np.flatnonzero((found[0][:, STATUS] == solver.EXHAUSTED) & (settings[..., -2] > limit))
        found[0][pending, STATUS] = solver.RUNNING
        if not len(pending):
            break
    return Solution(*found)
