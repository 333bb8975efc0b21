"""A tape as native code to call."""

import copy
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np

from bibun.backends.cpu import routines, runtime
from bibun.backends.cpu.convolutions import with_fast_convolutions
from bibun.backends.cpu.cores import thread_count
from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.libraries import call_library
from bibun.backends.cpu.linking import LinkedProgram
from bibun.backends.cpu.objects import ALIGNED, WRITEABLE
from bibun.backends.cpu.records import Argument, Header
from bibun.backends.cpu.scheduling import CpuScheduler
from bibun.backends.cpu.subroutines import code_size, compile_subroutines
from bibun.backends.cpu.workspace import Workspace
from bibun.backends.interface import Executable
from bibun.codegen.jit import Routine
from bibun.codegen.machine import Machine, host
from bibun.lowering.blocks import Block
from bibun.lowering.complex_pairs import interleaved, without_complex
from bibun.lowering.inlining import inlined
from bibun.lowering.memory import (
    Branch,
    Foreign,
    Launch,
    Repeat,
    Step,
    Subroutine,
    View,
    all_steps,
    argument_view,
    blocks_of,
    callback_names,
    is_loop,
)
from bibun.lowering.outlining import outline_loops
from bibun.lowering.program import lower_function
from bibun.lowering.reversal import Reservation, with_sweeps
from bibun.ops.primitive import Shape
from bibun.system import on_fork, reservable_bytes
from bibun.tape.tape import Tape

_LONG_CYCLES = 50_000
_MANY = 10
_alive: "weakref.WeakSet[Workspace]" = weakref.WeakSet()


class CpuExecutable(Executable):
    """`run` is a builtin function, which checks its arrays in native code. Calls from several threads take turns."""

    def __init__(
        self,
        tape: Tape,
        writes: Mapping[int, int] | None = None,
        strides: Mapping[int, Shape] | None = None,
        on_host: Collection[int] = (),
        *,
        machine: Machine | None = None,
        threads: int | None = None,
        workspace: Callable[[int], Workspace] = Workspace,
    ) -> None:
        super().__init__(tape, writes, strides, on_host)
        self.machine, types = machine or host(), self.argument_types
        for node in tape.nodes:
            if not node.primitive.multiple and not (
                node.type.dtype.char in "?bBhHiIlLqQefdFD" and node.type.dtype.isnative
            ):
                raise TypeError(f"{node.site}: {node.type.dtype} arrays cannot be compiled; convert them with astype.")
        views = [argument_view(position, kind, self.strides.get(position)) for position, kind in enumerate(types)]

        runtime.prepare()
        threads = threads or thread_count()
        prepare = partial(with_fast_convolutions, machine=self.machine)
        block = Block(CpuScheduler(self.machine, threads), library=call_library, threads=threads, prepare=prepare)
        stacks = Reservation(reservable_bytes())
        in_reals = without_complex(with_sweeps(inlined(tape), stacks))
        targets = lower_function(in_reals, list(map(interleaved, views)), self.writes, block)
        if stacks.total:
            workspace = partial(Workspace, reserved=stacks.total)
        loops = any(map(is_loop, all_steps(block.steps)))
        outline_loops(block.steps, code_size)
        subroutines = [step for step in all_steps(block.steps) if isinstance(step, Subroutine)]
        cycles: dict[Kernel, float] = defaultdict(float)
        _add_cycles(block.steps, 1, cycles)
        written = {target.buffer for target in targets}
        compiled: dict[Kernel | Subroutine, Routine] = {}
        compiled.update(routines.compile_kernels(cycles, self.machine).items())
        compiled.update(compile_subroutines(subroutines, self.machine).items())
        in_libraries = sum(step.cycles for step in all_steps(block.steps) if isinstance(step, Foreign))
        self._is_long = loops or sum(cycles.values()) + in_libraries > _LONG_CYCLES
        self._arguments = views, [kind.weak for kind in types], [view.buffer in written for view in views]
        self._program = partial(LinkedProgram, block.steps, compiled, workspace=workspace, threads=threads)
        self._link()

    def twin(self) -> "CpuExecutable":
        """The same code with memory of its own, so that another thread can run it at the same time."""
        twin = copy.copy(self)
        twin._link()
        return twin

    def _link(self) -> None:
        views, (records, layouts) = self._arguments[0], _describe(*self._arguments)
        self.linked = self._program([records.ctypes.data + records.strides[0] * at for at in range(len(views))])
        self.header = header = np.zeros(len(Header), np.int64)
        header[Header.FIRST], header[Header.UNCHECKED] = self.linked.first, True
        header[Header.ARGUMENTS], header[Header.COUNT] = records.ctypes.data, len(views)
        header[Header.USER] = self.linked.workspace.user.ctypes.data
        header[Header.IS_LONG] = self._is_long
        self.run = runtime.builtin(header, records, layouts, [view.dtype for view in views], self.linked.kept)
        _alive.add(self.linked.workspace)

    @property
    def callbacks(self) -> set[str]:
        return callback_names(step for step, _ in self.linked.positions)

    @property
    def kept_bytes(self) -> int:
        return self.linked.workspace.needed


def _add_cycles(steps: Sequence[Step], repeats: float, cycles: dict[Kernel, float]) -> None:
    for step in steps:
        if isinstance(step, Launch):
            for kernel in {step.kernel.for_shard(shard): None for shard in (0, step.kernel.shards - 1)}:
                cycles[kernel] += repeats * kernel.cycles
        trips = step.count if isinstance(step, Repeat) else _MANY if isinstance(step, Branch) and step.loops else 1
        for block in blocks_of(step):
            _add_cycles(block, repeats * trips, cycles)


def _describe(views: Sequence[View], weak: Sequence[bool], written: Sequence[bool]) -> tuple[np.ndarray, np.ndarray]:
    """The records against which native code checks a call's arguments, and the layouts that they point to."""
    pairs = [
        (n, stride * view.dtype.itemsize) for view in views for n, stride in zip(view.shape, view.strides, strict=True)
    ]
    layouts, records = np.array(pairs, np.int64), np.zeros((len(views), len(Argument)), np.int64)
    layout = layouts.ctypes.data
    for record, view, is_number, is_written in zip(records, views, weak, written, strict=True):
        if is_number:
            record[Argument.SLOT] = record[Argument.NUMBER :].ctypes.data
            continue
        record[Argument.DTYPE], record[Argument.AXES], record[Argument.LAYOUT] = id(view.dtype), len(view.shape), layout
        record[Argument.FLAGS] = ALIGNED | WRITEABLE * is_written
        if math.prod(view.shape):
            spans = [(n - 1) * stride * view.dtype.itemsize for n, stride in zip(view.shape, view.strides, strict=True)]
            record[Argument.LOW] = sum(span for span in spans if span < 0)
            record[Argument.HIGH] = sum(span for span in spans if span > 0) + view.dtype.itemsize
        layout += 16 * len(view.shape)
    return records, layouts


def _forget_other_threads() -> None:
    for workspace in _alive:
        workspace.user[0] = 0


on_fork(after_in_child=_forget_other_threads)
