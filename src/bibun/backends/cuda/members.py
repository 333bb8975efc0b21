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
    argument_view,
    views_of,
)
from bibun.lowering.outlining import IN_REGISTERS
from bibun.lowering.program import lower_function
from bibun.tape.tape import Tape

_PRIVATE_BYTES = 2**15
"""The most memory of its own that a thread may have. The driver sets that aside for every thread that the GPU holds."""
_LAUNCH = 2048
"""A thread does about this many steps of a nest in the time that it takes to launch one."""
_MOST_OPERATIONS = 8000
_MOST_OPERANDS = 500


@dataclass(eq=False)
class Members(Repeat):
    """A loop whose rounds are independent, as a kernel.

    Its operands are `operands`; then a word that takes the least number of a member whose check fails; then a byte
    that stops the threads when it is set.
    """

    shared: list[Buffer] = field(default_factory=list)
    private: list[Buffer] = field(default_factory=list)
    threads = 64
    __hash__ = object.__hash__
    __eq__ = object.__eq__

    @property
    def blocks(self) -> int:
        return -(-self.count // self.threads)

    @property
    def operands(self) -> list[View]:
        return [view for _, view, _ in self.cursors] + [View(buffer, BYTE, (), ()) for buffer in self.shared]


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
    fits = (
        sum(buffer.size for buffer in private) <= _PRIVATE_BYTES
        and sum(len(kernel.operations) for kernel in kernels) <= _MOST_OPERATIONS
        and len(loop.cursors) + len(shared) <= _MOST_OPERANDS
    )
    pays = sum(math.prod(kernel.lengths) for kernel in kernels) <= len(kernels) * (_LAUNCH + loop.count)
    return Members(loop.count, loop.cursors, loop.body, [], shared, private) if fits and pays else None


def buffer_uses(steps: Sequence[Step]) -> Counter[Buffer]:
    return Counter(view.buffer for step in all_steps(steps) for view in views_of(step))


def suits_a_thread(tape: Tape, count: int) -> bool:
    """Whether a loop that runs this tape on `count` rows would become one kernel."""
    views = [argument_view(position, kind) for position, kind in enumerate(tape.input_types + tape.output_types)]
    block, loop = Block(CudaScheduler(lambda *_: False), repeats=count), Repeat(count, [])
    lower_function(tape, [loop.cursor(view, 0) for view in views], {}, block)
    loop.body = block.steps
    return as_members(loop, buffer_uses([loop])) is not None


def emit_members(module: Module, name: str, members: Members) -> None:
    sink = Buffer()  # The host raises a check's error by running that member again, so the operands go nowhere.
    callbacks = [
        dataclasses.replace(step, views=[View(sink, x.dtype, x.shape, (0,) * len(x.shape)) for x in step.views])
        for step in all_steps(members.body)
        if isinstance(step, Callback)
    ]
    large = [buffer for buffer in members.private if buffer.size > IN_REGISTERS]
    given = [*(buffer for buffer, _, _ in members.cursors), *members.shared, *large, sink]
    subroutine = Subroutine(members.body, [View(buffer, BYTE, (), ()) for buffer in given], callbacks, None)
    device = Device(emit_serially, _is_stopped, lambda table, _: table.code.literal(True, BOOL))
    emit_subroutine(module, f"{name}_member", subroutine, device)

    code, (*pointers, failed, stop) = begin_kernel(module, name, len(members.operands) + 2)
    thread, block = (each.astype(WORD) for each in thread_and_block(code))
    member = block * members.threads + thread
    for at, (_, view, stride) in enumerate(members.cursors):
        pointers[at] = pointers[at].offset(member.scaled(stride), view.dtype)
    pointers += [code.scratch(size) for size in (*(buffer.size for buffer in large), WORD.itemsize)]
    with (
        code.when(member < members.count),
        code.when(code.call(f"{name}_member", [*pointers, stop], WORD).equals(RAISED)),
    ):
        code.compute(WORD, 1, f'atomicrmw min {failed}, {member} syncscope("device") monotonic', pure=False)
    code.finish()


def _is_stopped(code: Function) -> Register:
    """The byte stands where a subroutine has its table of callbacks."""
    return code.compute(BYTE, 1, f"load volatile i8, {code.parameters[-1]}", pure=False).differs(0)


def _is_inlined(buffer: Buffer) -> bool:
    return buffer.contents is not None and buffer.contents.nbytes <= IN_REGISTERS
