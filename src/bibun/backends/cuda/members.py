"""Gives each member of a batch a thread, which runs all of that member's loops and branches in one kernel."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from bibun.backends.cuda.grids import Grid
from bibun.backends.cuda.nests import emit_serially
from bibun.backends.cuda.scheduling import CudaScheduler
from bibun.backends.cuda.threads import begin_kernel, thread_and_block
from bibun.codegen.ir import BOOL, BYTE, WORD, Function, Module, Register
from bibun.codegen.steps import RAISED, Device, emit_subroutine, written_views
from bibun.lowering.arena import ALIGNMENT
from bibun.lowering.blocks import Block
from bibun.lowering.memory import (
    Buffer,
    Callback,
    Launch,
    Repeat,
    Step,
    Subroutine,
    View,
    all_steps,
    allocate,
    argument_view,
    views_of,
)
from bibun.lowering.outlining import IN_REGISTERS
from bibun.lowering.program import lower_function
from bibun.tape.tape import Tape

_LOCAL_BYTES = 2**15
"""The most local memory for a thread. The driver sets that aside for every thread that the GPU can hold."""
_WORKSPACE_BYTES = 2**30
"""Beyond it each thread has a slice of a workspace, and takes several members in turn if that would be larger."""
_LAUNCH = 2048
"""A thread does about this many steps of a nest in the time that it takes to launch one."""
_MOST_OPERATIONS = 8000
_MOST_OPERANDS = 500


@dataclass(eq=False)
class Members(Repeat):
    """A loop whose rounds are independent, as a kernel.

    Its one carry, if it has any, is the workspace, with a row for each thread.
    Its operands are `operands`; then a word that takes the least number of a member whose check fails; then a byte
    that stops the threads when it is set.
    """

    shared: list[Buffer] = field(default_factory=list)
    private: list[Buffer] = field(default_factory=list)
    threads = 64
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @property
    def width(self) -> int:
        """How many members run at once."""
        return self.carries[0].shape[0] if self.carries else self.count

    @property
    def blocks(self) -> int:
        return -(-self.width // self.threads)

    @property
    def operands(self) -> list[View]:
        shared = [View(buffer, BYTE, (), ()) for buffer in self.shared]
        return [view for _, view, _ in self.cursors] + shared + self.carries

    @property
    def large(self) -> dict[Buffer, int]:
        """The private buffers that are not variables, and the bytes that each takes."""
        return {each: -(-each.size // ALIGNMENT) * ALIGNMENT for each in self.private if each.size > IN_REGISTERS}

    @property
    def mean_steps(self) -> float:
        """Of one member's nests."""
        sizes = [math.prod(step.kernel.lengths) for step in all_steps(self.body) if isinstance(step, Launch)]
        return sum(sizes) / max(len(sizes), 1)


def as_members(loop: Repeat, uses: Counter[Buffer]) -> Members | None:
    """The loop with a thread for each round, if that is possible and pays. `uses` are those of the whole program."""
    every, inside = list(all_steps(loop.body)), buffer_uses(loop.body)
    cursors = {buffer for step in (loop, *every) if isinstance(step, Repeat) for buffer, _, _ in step.cursors}
    private = [buffer for buffer, count in inside.items() if buffer.in_arena and count == uses[buffer]]
    shared = [
        buffer for buffer in inside if buffer not in cursors and buffer not in private and not _is_inlined(buffer)
    ]
    kernels = [step.kernel for step in every if isinstance(step, Launch)]
    if loop.carries or not all(isinstance(kernel, Grid) for kernel in kernels):
        return None
    if any(isinstance(step, Callback) and not step.only_raises for step in every):
        return None
    swept = {buffer: view.buffer for step in every if isinstance(step, Repeat) for buffer, view, _ in step.cursors}
    for view in (view for step in every for view in written_views(step)):
        buffer = view.buffer
        while buffer in swept:
            buffer = swept[buffer]
        if buffer in shared:
            return None
    members = Members(loop.count, loop.cursors, loop.body, [], shared, private)
    if (size := sum(members.large.values())) > _LOCAL_BYTES:
        members.carries = [allocate((max(1, min(loop.count, _WORKSPACE_BYTES // size)), size), BYTE)]
    fits = sum(len(each.operations) for each in kernels) <= _MOST_OPERATIONS and len(members.operands) <= _MOST_OPERANDS
    return members if fits and members.mean_steps <= _LAUNCH * members.width else None


def buffer_uses(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(view.buffer for step in all_steps(steps) for view in views_of(step))


def suits_a_thread(tape: Tape, count: int) -> bool:
    """Whether a loop that runs this tape on `count` rows would become one kernel, and beat all rows going in step."""
    views = [argument_view(position, kind) for position, kind in enumerate(tape.input_types + tape.output_types)]
    block, loop = Block(CudaScheduler(lambda *_: False), repeats=count), Repeat(count, [])
    lower_function(tape, [loop.cursor(view, 0) for view in views], {}, block)
    loop.body = block.steps
    members = as_members(loop, buffer_uses([loop]))
    return members is not None and not members.carries and members.mean_steps <= _LAUNCH + count


def emit_members(module: Module, name: str, members: Members) -> None:
    sink = Buffer()  # The host raises a check's error by running that member again, so the operands go nowhere.
    callbacks = [
        dataclasses.replace(step, views=[View(sink, x.dtype, x.shape, (0,) * len(x.shape)) for x in step.views])
        for step in all_steps(members.body)
        if isinstance(step, Callback)
    ]
    given = [*(buffer for buffer, _, _ in members.cursors), *members.shared, *members.large, sink]
    subroutine = Subroutine(members.body, [View(buffer, BYTE, (), ()) for buffer in given], callbacks, None)
    device = Device(emit_serially, _is_stopped, lambda table, _: table.code.literal(True, BOOL))
    emit_subroutine(module, f"{name}_member", subroutine, device)

    code, (*pointers, failed, stop) = begin_kernel(module, name, len(members.operands) + 2)
    thread, block = (each.astype(WORD) for each in thread_and_block(code))
    own, sizes = block * members.threads + thread, list(members.large.values())
    if members.carries:
        row = pointers.pop().offset(own.scaled(sum(sizes)))
        pointers += [row.offset(sum(sizes[:at])) for at in range(len(sizes))]
    else:
        pointers += map(code.scratch, sizes)
    with code.when(own < members.width), code.loop(0, -(-members.count // members.width)) as turn:
        member, arguments = turn * members.width + own, [*pointers, code.scratch(WORD.itemsize), stop]
        for at, (_, view, stride) in enumerate(members.cursors):
            arguments[at] = pointers[at].offset(member.scaled(stride), view.dtype)
        with code.when(member < members.count), code.when(code.call(f"{name}_member", arguments, WORD).equals(RAISED)):
            code.compute(WORD, 1, f'atomicrmw min {failed}, {member} syncscope("device") monotonic', pure=False)
            code.leave()
    code.finish()


def _is_stopped(code: Function) -> Register:
    """The byte stands where a subroutine has its table of callbacks."""
    return code.compute(BYTE, 1, f"load volatile i8, {code.parameters[-1]}", pure=False).differs(0)


def _is_inlined(buffer: Buffer) -> bool:
    return buffer.contents is not None and buffer.contents.nbytes <= IN_REGISTERS
