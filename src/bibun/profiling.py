"""`bb.profile`: where a compiled function spends its time."""

import contextlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bibun.backends.cpu import routines
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.interpreter import ticks_per_second
from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.records import Header, Instruction
from bibun.backends.cpu.subroutines import subroutine_module
from bibun.capture.segments import Cut
from bibun.codegen import jit
from bibun.codegen.ir import Module
from bibun.codegen.machine import Machine, host
from bibun.compilation import Compiled
from bibun.lowering.memory import Callback, Foreign, Launch, Subroutine, all_steps, callback_names
from bibun.system import printable
from bibun.tape.tape import Site

_SECONDS = 0.2
_MOST_CALLS = 1000
_UNSHOWN = ("load", "literal", "cast")


@dataclass(frozen=True)
class Row:
    """A kernel, a whole loop of small ones, a call back into Python, or a cut. The figures are for a whole call."""

    description: str
    site: Site | None
    seconds: float
    runs: float
    operations: float
    """Floating-point operations in products."""
    bytes: float
    kernel: Kernel | None
    machine: Machine
    subroutine: Subroutine | None = None

    @property
    def ir(self) -> str:
        return self._module().text()

    @property
    def assembly(self) -> str:
        return jit.assembly(self._module())

    def _module(self) -> Module:
        if self.subroutine is not None:
            return subroutine_module(self.subroutine, self.machine)
        return routines.kernel_module([self.kernel] if self.kernel else [], self.machine)


@dataclass(frozen=True, repr=False)
class Profile:
    rows: list[Row]
    """In the order in which they run."""
    unrolled: dict[Site, str]
    """By its line, why each long Python loop is not a native one."""

    @property
    def seconds(self) -> float:
        return sum(row.seconds for row in self.rows)

    def __repr__(self) -> str:
        lines = [f"{'':>4} {'µs':>9} {'share':>6} {'runs':>6} {'rate':>14}  {'line':<24} kernel"]
        for number, row in enumerate(self.rows):
            amount, unit = (row.operations, "GFLOP/s") if row.operations else (row.bytes, "GB/s")
            rate = f"{amount / row.seconds / 1e9:.0f} {unit}" if amount and row.seconds else ""
            line = "" if row.site is None else f"{os.path.basename(row.site.file)}:{row.site.line}"
            figures = f"{row.seconds * 1e6:9.2f} {row.seconds / (self.seconds or 1):6.1%} {row.runs:6g}"
            lines.append(f"{number:4} {figures} {rate:>14}  {line:<24} {row.description}")
        lines.append(f"{'':>4} {self.seconds * 1e6:9.2f} in all")
        for site, reason in self.unrolled.items():
            lines.append(f"The loop at {os.path.basename(site.file)}:{site.line} is unrolled: {reason}")
        return printable("\n".join(lines))


def profile(function: Any, /, *args: Any, **kwargs: Any) -> Profile:
    """Time each kernel and each cut of a compiled function, by calling it on these arguments for about 0.2 s.

    The calls are real ones: a training step trains.
    """
    compiled = getattr(function, "__func__", function)
    if not isinstance(compiled, Compiled):
        raise TypeError(f"profile takes a compiled function, but got {function!r}; pass bb.compile(function).")
    for _ in range(3):  # The first calls may set up state, and be traced differently.
        function(*args, **kwargs)
    path = compiled.last_path
    executables = list(dict.fromkeys(each.plan.executable for each in path if each.plan is not None))
    if not all(isinstance(each, CpuExecutable) for each in executables):
        raise ValueError("profile times native code on the CPU only; on a GPU, use NVIDIA's Nsight Compute.")
    timers: dict[Any, _Kernels | _Call] = {each: _Kernels(each) for each in executables}
    timers |= {each.cut: _Call(each.cut) for each in path if each.cut is not None}
    end, calls = time.perf_counter() + _SECONDS, 0
    while calls < 3 or (time.perf_counter() < end and calls < _MOST_CALLS):
        with contextlib.ExitStack() as stack:
            for timer in timers.values():
                stack.enter_context(timer.sampling())
            function(*args, **kwargs)
        calls += 1
    in_order = dict.fromkeys(part for each in path for part in (each.plan and each.plan.executable, each.cut) if part)
    if in_order.keys() - timers.keys():  # These calls have earned their lengths code of their own.
        return profile(function, *args, **kwargs)
    unrolled = {site: reason for each in path for site, reason in each.structure.unrolled.items()}
    return Profile([row for part in in_order for row in timers[part].rows()], unrolled)


class _Kernels:
    """Reads the counters that native code keeps for each instruction while it is being profiled."""

    def __init__(self, executable: CpuExecutable) -> None:
        self.executable, self.samples = executable, list[np.ndarray]()
        watched = [at for _, at in executable.linked.positions] + executable.linked.forks
        self.counters = np.array([[at + Instruction.TICKS, at + Instruction.RUNS] for at in watched], int).reshape(
            -1, 2
        )

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        table, header = self.executable.linked.table, self.executable.header
        table[self.counters], header[Header.PROFILING] = 0, True
        try:
            yield
        finally:
            header[Header.PROFILING] = False
        self.samples.append(table[self.counters])

    def rows(self) -> list[Row]:
        executable, steps, medians = self.executable, self.executable.linked.positions, np.median(self.samples, axis=0)
        ticks_of: dict[int, float] = defaultdict(float)  # The calling thread may run several shards of one kernel.
        ran = {}
        for (step, _), (ticks, runs) in zip(steps, medians, strict=False):
            ticks_of[id(step)] += ticks
            ran[id(step)] = (step, runs)
        rows = [_row(step, ticks_of[key], runs, executable) for key, (step, runs) in ran.items() if runs]
        ticks, forks = medians[len(steps) :].sum(0)
        if forks:
            sharded = sum(row.seconds for row in rows if row.kernel and row.kernel.shards > 1)
            waiting = max(ticks / ticks_per_second() - sharded, 0)
            rows.append(Row("starting threads and waiting for them", None, waiting, forks, 0, 0, None, host()))
        return rows


class _Call:
    """Times the unknown call at a cut."""

    def __init__(self, cut: Cut) -> None:
        self.cut, self.samples = cut, list[float]()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        perform = self.cut.perform

        def timed(built: tuple[Any, ...]) -> tuple[Any, ...]:
            start, outcome = time.perf_counter(), perform(built)
            self.samples.append(time.perf_counter() - start)
            return outcome

        vars(self.cut)["perform"] = timed
        try:
            yield
        finally:
            del vars(self.cut)["perform"]

    def rows(self) -> list[Row]:
        seconds = float(np.median(self.samples or [0]))
        return [Row(f"cut: {self.cut.name}", self.cut.site, seconds, 1, 0, 0, None, host())]


def _row(step: Launch | Callback | Foreign | Subroutine, ticks: float, runs: float, executable: CpuExecutable) -> Row:
    seconds = ticks / ticks_per_second()
    if isinstance(step, Subroutine):
        kernels = [each.kernel for each in all_steps(step.steps) if isinstance(each, Launch)]
        calls = [f"{each.name}, in a library" for each in all_steps(step.steps) if isinstance(each, Foreign)]
        calls += [f"{name}, in Python" for name in sorted(callback_names([step]))]
        description = "; ".join([f"loop: {_work(kernels) or 'copy'}", *dict.fromkeys(calls)])
        return Row(description, step.site, seconds, runs, 0, 0, None, executable.machine, step)
    if not isinstance(step, Launch):
        description = f"{step.name}, in {'Python' if isinstance(step, Callback) else 'a library'}"
        return Row(description, step.site, seconds, runs, 0, 0, None, executable.machine)
    kernel: Kernel = step.kernel
    products = sum(operation.name == "dot" for operation in kernel.operations)
    touched = sum(
        access.dtype.itemsize * min(math.prod(view.shape), _walked(kernel, access.loop_strides))
        for access, view in zip(kernel.accesses, step.views, strict=True)
    )
    operations = 2 * products * math.prod(kernel.lengths)
    return Row(
        _describe(kernel), step.site, seconds, runs, operations * runs, touched * runs, kernel, executable.machine
    )


def _walked(kernel: Kernel, loop_strides: tuple[int, ...]) -> int:
    return math.prod(n for n, move in zip(kernel.lengths, loop_strides, strict=True) if move)


def _work(kernels: list[Kernel]) -> str:
    names = (operation.name for kernel in kernels for operation in kernel.operations)
    return ", ".join(dict.fromkeys(name for name in names if name not in _UNSHOWN))


def _describe(kernel: Kernel) -> str:
    """The loops, as in `64/6 × 128/64* × Σ784`: each with its tile, the one along the lanes starred; then the work."""
    loops = [
        "Σ" * (loop in kernel.inner)
        + str(kernel.lengths[loop])
        + f"/{kernel.step(loop)}" * (kernel.step(loop) > 1)
        + "*" * (loop == kernel.vector)
        for loop in (*kernel.outer, *kernel.inner)
    ]
    work = _work([kernel]) or ("copy" if kernel.across is None else "transpose")
    return (
        f"{' × '.join(loops) or 'scalar'}: {work}"
        + " in passes" * bool(kernel.passes)
        + f" ({kernel.shards} shards)" * (kernel.shards > 1)
    )
