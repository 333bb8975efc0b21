"""Writes a program's steps as the table of instructions that the native runtime follows."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.kernel import Kernel
from bibun.backends.cpu.records import FOREIGN_OPERANDS, WORKER_WORDS, Action, Instruction
from bibun.backends.cpu.regions import ParallelRegion, in_regions, reorder
from bibun.backends.cpu.workspace import Workspace
from bibun.codegen.jit import Routine
from bibun.codegen.steps import fixed_cycles
from bibun.lowering.arena import plan_arena
from bibun.lowering.memory import Branch, Buffer, Callback, Foreign, Launch, Repeat, Step, Subroutine, View

_CALLBACK_CYCLES = 20_000


class LinkedProgram:
    """The instructions and the memory of one program. Addresses within the table are settled last."""

    def __init__(
        self,
        steps: list[Step],
        routines: Mapping[Kernel | Subroutine, Routine],
        argument_slots: Sequence[int],
        workspace: Callable[[int], Workspace],
        threads: int,
    ) -> None:
        self._routines, self._argument_slots, self._threads = routines, argument_slots, threads
        reorder(steps)
        self._offsets, size = plan_arena(steps)
        self.workspace = workspace(size)
        self.arena = self.workspace.memory
        self._arena_address = self.arena.ctypes.data
        self.kept: list[Any] = [self.workspace, routines]
        self.positions: list[tuple[Launch | Callback | Foreign | Subroutine, int]] = []
        """The steps that the calling thread runs, each with its instruction's place in the table."""
        self.forks: list[int] = []
        self._words = [0]  # The slot for operands whose offset is a whole address.
        self._relative: list[int] = []
        self._cursors: dict[Buffer, int] = {}
        self._dangling: list[int] = []
        """The words that must point to whichever instruction comes next."""
        first = self._slot()
        self._dangling = [first]
        self._write(steps)
        self.table = np.array(self._words, np.int64)
        self.table[self._relative] = self.table[self._relative] * 8 + self.table.ctypes.data
        self.first = int(self.table[first])
        self.kept.append(self.table)

    def _write(self, steps: Sequence[Step], shard: int | None = None) -> None:
        """Inside a parallel region, write one `shard` of each step."""
        for step in in_regions(steps, self._offsets) if shard is None else steps:
            if isinstance(step, ParallelRegion):
                self._fork(step)
            elif isinstance(step, Repeat):
                self._repeat(step, shard)
            elif isinstance(step, Branch):
                self._branch(step)
            elif isinstance(step, Callback):
                self.kept.append(function := self._callback(step))
                self.positions.append((step, self._instruction(Action.CALL, id(function), cycles=_CALLBACK_CYCLES)))
            elif isinstance(step, Foreign):
                self._foreign(step, shard or 0)
            elif isinstance(step, Subroutine):
                functions = list(map(self._callback, step.callbacks))
                self.kept += [functions, table := np.array(list(map(id, functions)), np.int64)]
                operands: list[View | tuple[int, int]] = [*step.views, (0, table.ctypes.data)]
                at = self._instruction(Action.SUBROUTINE, self._routines[step].address, operands, fixed_cycles(step))
                self.positions.append((step, at))
            else:
                self._launch(step, shard or 0)

    def _launch(self, step: Launch, shard: int) -> None:
        kernel = step.kernel.for_shard(shard)
        if shard < kernel.shards:
            at = self._instruction(Action.LAUNCH, self._routines[kernel].address, step.views, int(kernel.cycles))
            self._words[at + Instruction.FIRST], self._words[at + Instruction.LAST] = kernel.bounds(shard)
            if shard % self._threads == 0:
                self.positions.append((step, at))

    def _foreign(self, step: Foreign, shard: int) -> None:
        if shard < step.shards:
            views = step.views_for(shard)
            views += views[-1:] * (FOREIGN_OPERANDS - len(views))
            at = self._instruction(Action.FOREIGN, step.address, views, _CALLBACK_CYCLES + step.cycles)
            if shard % self._threads == 0:
                self.positions.append((step, at))

    def _fork(self, region: ParallelRegion) -> None:
        at = self._instruction(Action.FORK, cycles=region.cycles)
        self.forks.append(at)
        threads = min(region.shards, self._threads)
        lists = [self._slot() for _ in range(threads)]
        self._point(at + Instruction.SUBJECT, lists[0])
        self._words[at + Instruction.LAST] = threads
        for thread, start in enumerate(lists):
            self._words += [0] * WORKER_WORDS  # Each thread writes its own cursors, on cache lines of its own.
            self._dangling = [start]
            for shard in range(thread, region.shards, threads):
                self._write(region.steps, shard)
        self._words += [0] * WORKER_WORDS
        self._dangling = [at + Instruction.NEXT]

    def _repeat(self, step: Repeat, shard: int | None) -> None:
        left = self._slot()
        self._move(left, (0, step.count))
        for buffer, view, _ in step.cursors:
            self._cursors[buffer] = self._slot()
            self._move(self._cursors[buffer], view)
        top = self._instruction(Action.POLL) if shard is None else len(self._words)
        self._write(step.body, shard)
        for buffer, view, stride in step.cursors:
            self._move(self._cursors[buffer], (self._cursors[buffer], stride * view.dtype.itemsize))
        count = self._instruction(Action.COUNT)
        self._point(count + Instruction.SUBJECT, top)
        self._point(count + Instruction.OPERANDS + 1, left)

    def _branch(self, step: Branch) -> None:
        top = self._instruction(Action.POLL) if step.loops else 0
        self._write(step.test)
        fork = self._instruction(Action.BRANCH, operands=[step.flag])
        self._dangling = [fork + Instruction.SUBJECT]
        self._write(step.when_true)
        if step.loops:
            self._resolve(top)
        ends, self._dangling = self._dangling, [fork + Instruction.NEXT]
        self._write(step.when_false)
        self._dangling += ends

    def _move(self, slot: int, source: View | tuple[int, int]) -> None:
        self._point(self._instruction(Action.MOVE, operands=[source]) + Instruction.SUBJECT, slot)

    def _instruction(
        self, action: Action, subject: int = 0, operands: Sequence[View | tuple[int, int]] = ((0, 0),), cycles: int = 0
    ) -> int:
        at = len(self._words)
        self._resolve(at)
        self._words += [0] * (Instruction.OPERANDS + 2 * len(operands))
        self._words[at + Instruction.ACTION], self._words[at + Instruction.SUBJECT] = action, subject
        self._words[at + Instruction.CYCLES] = cycles + 10
        for position, operand in enumerate(operands):
            word = at + Instruction.OPERANDS + 2 * position
            slot, self._words[word + 1] = self._locate(operand) if isinstance(operand, View) else operand
            if isinstance(operand, View) and operand.buffer.argument is not None:
                self._words[word] = self._argument_slots[operand.buffer.argument]
            else:
                self._point(word, slot)
        self._dangling = [at + Instruction.NEXT]
        return at

    def _locate(self, view: View) -> tuple[int, int]:
        buffer, offset = view.buffer, view.offset * view.dtype.itemsize
        if buffer.contents is not None:
            self.kept.append(buffer.contents)
            return 0, buffer.contents.ctypes.data + offset
        if buffer.in_arena:
            return 0, self._arena_address + self._offsets[buffer] + offset
        return self._cursors.get(buffer, 0), offset

    def _callback(self, step: Callback) -> Callable[[], Any]:
        arrays, function = [self._array(view) for view in step.views], step.function
        operands, results = arrays[: len(arrays) - step.results], arrays[len(arrays) - step.results :]

        @np.errstate(all="ignore")
        def call() -> None:
            # Copies, since the function may keep or change what it is given.
            for result, value in zip(results, function(*[x.copy() for x in operands]), strict=False):
                if np.shape(value) != result.shape:
                    raise ValueError(f"{name} gave shape {np.shape(value)}, but {result.shape} when it was traced.")
                result[...] = value

        name = step.name
        return functools.partial(function, *results) if step.in_place else call

    def _array(self, view: View) -> np.ndarray:
        memory, start = (self.arena, self._offsets[view.buffer]) if view.buffer.in_arena else (view.buffer.contents, 0)
        size = view.dtype.itemsize
        return np.ndarray(view.shape, view.dtype, memory, start + view.offset * size, [n * size for n in view.strides])

    def _slot(self) -> int:
        self._words.append(0)
        return len(self._words) - 1

    def _point(self, word: int, target: int) -> None:
        self._words[word] = target
        self._relative.append(word)

    def _resolve(self, target: int) -> None:
        for word in self._dangling:
            self._point(word, target)
        self._dangling = []
