"""Launches a program's steps: as one CUDA graph where the GPU needs nothing of the host, and otherwise one by one."""

import bisect
import ctypes
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bibun.backends.cuda import driver
from bibun.backends.cuda.epilogues import split_epilogues
from bibun.backends.cuda.members import Members, as_members, buffer_uses
from bibun.backends.cuda.merging import merge_kernels
from bibun.backends.cuda.ordering import Ordering
from bibun.backends.cuda.products import Product, add_product
from bibun.backends.cuda.reductions import split_long_reductions
from bibun.backends.cuda.scheduling import CudaScheduler
from bibun.backends.cuda.threads import SLOT_BITS
from bibun.lowering.arena import ALIGNMENT, plan_arena
from bibun.lowering.blocks import Block
from bibun.lowering.complex_pairs import interleaved, without_complex
from bibun.lowering.memory import (
    Branch,
    Buffer,
    Callback,
    Launch,
    Repeat,
    Step,
    View,
    all_steps,
    argument_view,
    blocks_of,
    views_of,
)
from bibun.lowering.nest import BufferAccess, LoopNest, Operation, Store
from bibun.lowering.program import lower_function
from bibun.lowering.reversal import Reservation, with_sweeps
from bibun.ops.primitive import ArrayType
from bibun.tape.rewriting import rewrite
from bibun.tape.tape import Tape

TABLE, ARENA = 1, 2
"""Slots of the table of addresses. Slot 0 halts the kernels when it is set, and the arguments' follow these."""
_MOST_ARRAYS = 2**SLOT_BITS - ARENA - 1
_MOST_NODES = 20_000
_MANY_LAUNCHES = 1000
_STACK_BYTES = 1 << 29
_UNSHARED_BYTES = 2**25
"""Up to this size each buffer has memory of its own, since kernels that share memory must wait for one another."""
_KEPT_BYTES = 2**16
_FLAG = BufferAccess((), np.dtype(bool), (), ())
_RECORD_FAILURE = LoopNest((), (), (Operation("load", (), _FLAG.dtype, 0),), (Store(0, 1), Store(0, 2)), (_FLAG,) * 3)
"""Copies an assertion's flag to the slot that halts later kernels and, for the last one, to the host's flag."""


@dataclass
class _FixedArena:
    """The arena of all graphs that call the library, which is given addresses in it. They run one after another."""

    size: int = 0
    memory: Any = None


_fixed_arenas: "weakref.WeakValueDictionary[driver.Driver, _FixedArena]" = weakref.WeakValueDictionary()


class Steps:
    """Kernels find their arrays through `table`, so that a graph serves whatever memory a call brings."""

    def __init__(
        self,
        tape: Tape,
        writes: Mapping[int, int],
        types: Sequence[ArrayType],
        order: Sequence[int],
        table_size: int,
        scheduler: CudaScheduler,
    ) -> None:
        """The table lists the arguments in `order`."""
        self.slots = {position: slot for slot, position in enumerate(order, ARENA + 1)}
        views = [argument_view(position, kind) for position, kind in enumerate(types)]
        if len(views) > _MOST_ARRAYS:
            raise ValueError(f"a function on the GPU has at most {_MOST_ARRAYS:,} arrays, but this has {len(views):,}.")
        block = Block(scheduler, library=add_product)
        tape = rewrite(without_complex(with_sweeps(tape, Reservation(_STACK_BYTES))), [split_long_reductions])
        lower_function(tape, list(map(interleaved, views)), writes, block)
        self.steps = block.steps
        merge_kernels(self.steps)
        split_epilogues(self.steps)
        _spread_loops(self.steps, buffer_uses(self.steps))
        self._offsets, self.arena_size = plan_arena(self.steps)
        sizes = [-(-buffer.size // ALIGNMENT) * ALIGNMENT for buffer in self._offsets]
        if sum(sizes) <= _UNSHARED_BYTES:
            *starts, self.arena_size = itertools.accumulate(sizes, initial=0)
            self._offsets = dict(zip(self._offsets, starts, strict=True))
        self._starts = sorted(set(self._offsets.values()))
        self._cursors: dict[Buffer, tuple[int, int]] = {}
        every = list(all_steps(self.steps))
        self.checks = any(map(_is_check, every))
        self.fit_a_graph = 0 < _count(self.steps) <= _MOST_NODES
        self._record_failure = block.scheduler.schedule(_RECORD_FAILURE).kernel

        self.driver = device = driver.current()
        self._multiplies = any(map(_is_product, every))
        self._fixed: _FixedArena | None = None
        self._kept: Any = None
        self._graphs: dict[int, Callable[[], None]] = {}
        device.enter()
        self._members = {step: device.members(step) for step in every if isinstance(step, Members)}
        self._first_failed = device.allocate(8) if self._members else None
        device.load(_kernels(self.steps) + [self._record_failure] * self.checks)
        self.table = device.allocate(table_size)
        self._constants = {}
        for buffer in {view.buffer for step in every for view in views_of(step)}:
            if buffer.contents is not None:
                self._constants[buffer] = memory = device.allocate(buffer.contents.nbytes)
                device.upload(memory.ptr, buffer.contents)

    def arena(self) -> Any:
        """The memory for one replay."""
        if not self._multiplies:
            memory = self._kept or self.driver.allocate(self.arena_size)
            self._kept = memory if self.arena_size <= _KEPT_BYTES else None
            return memory
        self._fixed = fixed = self._fixed or _fixed_arenas.setdefault(self.driver, _FixedArena())
        if fixed.size < self.arena_size:
            fixed.size, fixed.memory = 0, None  # The old one makes room first.
            fixed.size, fixed.memory = self.arena_size, self.driver.allocate(self.arena_size)
        return fixed.memory

    def replay(self, arena: int) -> bool:
        """Start all steps as one graph, which they must fit. Returns whether its checks have passed."""
        key = arena if self._multiplies else 0
        if key not in self._graphs:
            self._graphs = {key: self._graph(arena)}
        if not self.checks:
            self._graphs[key]()
            return True
        # Only the last check clears the flag, so one that has not run yet is never taken to have passed.
        device = self.driver
        device.failure_flag.value = 1
        self._graphs[key]()
        device.wait_for_mark()
        if device.failure_flag.value:
            device.wait()
        return not device.failure_flag.value

    def _graph(self, arena: int) -> Callable[[], None]:
        ordering, launches, marked, halt = Ordering(), [], None, (TABLE, 0)
        for step in self._unrolled(self.steps):
            if isinstance(step, Launch) and _is_product(step):
                left, right, result = (self._memory_keys(view.buffer) for view in step.views)
                ordering.add(left + right, [*result, Product])  # The last stands for the library's workspace.
                launches.append((step.kernel, self._addresses(step, arena)))
            elif isinstance(step, Launch):
                grid, written = step.kernel, {store.access_id for store in step.kernel.stores}
                reads = [key for view in step.views for key in self._memory_keys(view.buffer)]
                writes = [key for access_id in written for key in self._memory_keys(step.views[access_id].buffer)]
                # Only a write to an argument, or a look-up by position, does harm after a check has failed.
                if any(isinstance(each, Buffer) and each.argument is not None for each in writes) or any(
                    access.indirect for access in grid.accesses
                ):
                    reads.append(halt)
                ordering.add(reads, writes)
                launches.append((grid, self._words(map(self._locate, step.views))))
            else:
                assert isinstance(step, Branch)
                marked = len(launches)
                ordering.add(self._memory_keys(step.flag.buffer), [halt])
                flag = self._locate(step.flag)
                launches.append((self._record_failure, self._words([flag, halt, halt])))
        if marked is not None:
            failure_flag = (TABLE, ctypes.addressof(self.driver.failure_flag) - self.table.ptr)
            launches[marked] = (self._record_failure, self._words([flag, halt, failure_flag]))
        return self.driver.graph(launches, ordering.waits, marked)

    def run(self, slots: Sequence[int], steps: Sequence[Step] | None = None) -> None:
        """Launch the steps one by one. `slots` is what the table holds."""
        for step in self._unrolled(self.steps if steps is None else steps):
            if isinstance(step, Launch) and _is_product(step):
                self.driver.multiply(step.kernel, self._addresses(step, slots[ARENA]))
            elif isinstance(step, Launch):
                self.driver.launch(step.kernel, self._words(map(self._locate, step.views)))
            elif isinstance(step, Members):
                self._run_members(step, slots)
            elif isinstance(step, Branch):
                self._branch(step, slots)
            else:
                assert isinstance(step, Callback)
                self._call_back(step, slots)

    def _unrolled(self, steps: Sequence[Step]) -> Iterator[Step]:
        """The steps with their counted loops written out. The cursors move as it goes."""
        for step in steps:
            if type(step) is not Repeat:
                yield step
                continue
            for trip in range(step.count):
                self._move_cursors(step, trip)
                yield from self._unrolled(step.body)

    def _move_cursors(self, step: Repeat, trip: int) -> None:
        for buffer, view, stride in step.cursors:
            self._cursors[buffer] = self._locate(view._replace(offset=view.offset + trip * stride))

    def _run_members(self, step: Members, slots: Sequence[int]) -> None:
        assert self._first_failed is not None
        device, address, failed = self.driver, self._first_failed.ptr, np.array([step.count], np.int64)
        flags = [(TABLE, each - self.table.ptr) for each in (address, ctypes.addressof(device.stop_flag))]
        device.upload(address, failed)
        self._members[step](self._words([*map(self._locate, step.operands), *flags]))
        device.download(failed, address)
        if failed[0] < step.count:  # Step by step, the same check raises its error.
            self._move_cursors(step, int(failed[0]))
            device.load(_kernels(step.body))
            self.run(slots, step.body)
            raise RuntimeError(f"a check failed on the GPU for row {failed[0]} of a batch, but not for that row alone.")

    def _memory_keys(self, buffer: Buffer) -> list[object]:
        """Keys for dependence tracking: the buffer itself, or the intervals of the arena that it covers."""
        while buffer.within is not None:
            buffer = buffer.within
        if not buffer.in_arena:
            return [buffer]
        start = self._offsets[buffer]
        return [*range(*(bisect.bisect_left(self._starts, edge) for edge in (start, start + buffer.size)))]

    def _words(self, places: Iterable[tuple[int, int]]) -> list[int]:
        return [self.table.ptr, *(offset << SLOT_BITS | slot for slot, offset in places)]

    def _addresses(self, step: Launch, arena: int) -> list[int]:
        return [arena + self._locate(view)[1] for view in step.views]

    def _branch(self, step: Branch, slots: Sequence[int]) -> None:
        while True:
            self.run(slots, step.test)
            taken = bool(self._read(step.flag, slots))
            self.run(slots, step.when_true if taken else step.when_false)
            if not (taken and step.loops):
                return

    @np.errstate(all="ignore")
    def _call_back(self, step: Callback, slots: Sequence[int]) -> None:
        count = len(step.views) - step.results
        values = step.function(*[self._read(view, slots) for view in step.views[:count]])
        for view, value in zip(step.views[count:], values, strict=False):
            if np.shape(value) != view.shape:
                raise ValueError(f"{step.name} gave shape {np.shape(value)}, but {view.shape} when it was traced.")
            slot, offset = self._locate(view)
            self.driver.upload(slots[slot] + offset, np.asarray(value, view.dtype, order="C"))

    def _read(self, view: View, slots: Sequence[int]) -> np.ndarray:
        if 0 in view.shape:
            return np.empty(view.shape, view.dtype)
        size, (slot, offset) = view.dtype.itemsize, self._locate(view)
        spans = [(n - 1) * stride for n, stride in zip(view.shape, view.strides, strict=True)]
        before = -sum(span for span in spans if span < 0) * size
        memory = np.empty(sum(map(abs, spans)) + 1, view.dtype)
        self.driver.download(memory, slots[slot] + offset - before)
        return np.ndarray(view.shape, view.dtype, memory, before, [stride * size for stride in view.strides]).copy()

    def _locate(self, view: View) -> tuple[int, int]:
        """A slot of the table, and the bytes from the address in it."""
        buffer = view.buffer
        if buffer.argument is not None:
            slot, start = self.slots[buffer.argument], 0
        elif buffer.contents is not None:
            slot, start = TABLE, self._constants[buffer].ptr - self.table.ptr
        else:
            slot, start = (ARENA, self._offsets[buffer]) if buffer.in_arena else self._cursors[buffer]
        return slot, start + view.offset * view.dtype.itemsize


def _spread_loops(steps: list[Step], uses: Counter[Buffer]) -> None:
    """Replace each loop over independent rows that would need the host or many launches, if it can be one kernel."""
    for at, step in enumerate(steps):
        if isinstance(step, Repeat) and _count([step]) > _MANY_LAUNCHES and (members := as_members(step, uses)):
            steps[at] = members
        else:
            for block in blocks_of(step):
                _spread_loops(block, uses)


def _kernels(steps: Sequence[Step]) -> list[Any]:
    """Those that the host launches itself."""
    inner = [block for step in steps if not isinstance(step, Members) for block in blocks_of(step)]
    return [step.kernel for step in steps if isinstance(step, Launch)] + [k for block in inner for k in _kernels(block)]


def _is_product(step: Step) -> bool:
    return isinstance(step, Launch) and isinstance(step.kernel, Product)


def _is_check(step: Step) -> bool:
    """Whether it is a branch that only raises an error."""
    if not isinstance(step, Branch) or step.loops or step.when_false or not step.when_true:
        return False
    return isinstance(last := step.when_true[-1], Callback) and last.only_raises


def _count(steps: Sequence[Step]) -> float:
    """How many kernels run; infinite if the host has to take part."""
    return sum(
        step.count * _count(step.body)
        if type(step) is Repeat
        else 1
        if isinstance(step, Launch) or _is_check(step)
        else np.inf
        for step in steps
    )
