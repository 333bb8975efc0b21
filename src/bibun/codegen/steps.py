"""Emits a subroutine's steps as one function: its loops and branches as LLVM's, and its small buffers as variables."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.codegen.elements import computed_as
from bibun.codegen.ir import BOOL, BYTE, POINTER, WORD, Function, Module, Register
from bibun.lowering.memory import (
    IN_REGISTERS,
    Branch,
    Buffer,
    Callback,
    Foreign,
    Launch,
    Repeat,
    Step,
    Subroutine,
    View,
    all_steps,
    views_of,
)
from bibun.lowering.outlining import cycles_of

POLL_CYCLES = 1 << 25
RAISED = -1
_SHORT = 1 << 27
"""A loop that is sure to end within this many cycles is not polled."""


class Device(NamedTuple):
    """The code that differs between devices."""

    emit_nest: Callable[[Function, Any, Sequence[Register]], None]
    """A kernel, given its operands."""
    poll: Callable[[Function], Register]
    """Gives whether a signal's handler has raised."""
    call_back: Callable[[Register, int], Register]
    """Runs the callback of this number in a table, and gives whether it has raised."""


def emit_subroutine(module: Module, name: str, subroutine: Subroutine, device: Device) -> None:
    """Define `i64 name(a pointer for each view, callbacks)`. It gives the cycles since its last poll, or `RAISED`."""
    count = len(subroutine.views)
    code = Function(module, name, [(POINTER, 1)] * (count + 1), "i64", noalias=count - 1)
    _StepEmitter(code, subroutine, device).emit()


class _StepEmitter:
    def __init__(self, code: Function, subroutine: Subroutine, device: Device) -> None:
        self.code, self.subroutine, self.device = code, subroutine, device
        *pointers, self.table = code.parameters
        self.given = {view.buffer: each for view, each in zip(subroutine.views, pointers, strict=True)}
        self.pointers = dict(self.given)
        self.work = code.scratch(WORD.itemsize)
        self.callbacks = enumerate(subroutine.callbacks)

    def emit(self) -> None:
        code, subroutine = self.code, self.subroutine
        self.work.store(code.literal(0))
        write_back = self._make_variables()
        self._block(subroutine.steps)
        for view in write_back:
            self._copy(view, self._address(view), view, self._address(view, self.given))
        code.finish(self.work.load(WORD))

    def _make_variables(self) -> list[View]:
        """Give each small buffer memory that only this function sees. Returns what must be copied back at the end."""
        views: dict[Buffer, list[View]] = defaultdict(list)
        swept, written, write_back = set(), set(), []
        for step in all_steps(self.subroutine.steps):
            for view in views_of(step):
                views[view.buffer].append(view)
            if isinstance(step, Repeat):
                swept |= {view.buffer for _, view, _ in step.cursors}
            for view in written_views(step):
                buffer: Buffer | None = view.buffer
                while buffer is not None:
                    written.add(buffer)
                    buffer = buffer.within
        for buffer, (first, *others) in views.items():
            dtype = first.dtype
            if buffer.contents is not None and buffer not in self.given:
                self.pointers[buffer] = self.code.constant(buffer.contents.tobytes())
                continue
            if buffer.in_arena and buffer.size <= IN_REGISTERS:
                whole = View(buffer, dtype, (buffer.size // dtype.itemsize,), (1,))
                self.pointers[buffer] = self.code.scratch(buffer.size)
            elif buffer in self.given and buffer not in swept and _is_one_element([first, *others]):
                whole = first._replace(shape=(), strides=())
                self.pointers[buffer] = self.code.scratch(dtype.itemsize).moved(-first.offset * dtype.itemsize)
            else:
                continue
            if buffer in self.given:
                self._copy(whole, self._address(whole, self.given), whole, self._address(whole))
                write_back += [whole] * (buffer in written)
        return write_back

    def _block(self, steps: Sequence[Step]) -> None:
        for step in steps:
            self.code.forget()  # A kernel takes what it does not write to be constant.
            if isinstance(step, Launch):
                self.device.emit_nest(self.code, step.kernel, [self._address(view) for view in step.views])
            elif isinstance(step, Foreign):
                self.code.module.addresses[name := f"foreign.{step.name}"] = step.address
                self.code.call(name, [self._address(view) for view in step.views])
            elif isinstance(step, Repeat):
                self._repeat(step)
            elif isinstance(step, Branch):
                self._branch(step)
            else:
                assert isinstance(step, Callback)
                self._call_back(step)
        self.code.forget()

    def _repeat(self, step: Repeat) -> None:
        with self.code.loop(0, step.count) as trip:
            for buffer, view, stride in step.cursors:
                self.pointers[buffer] = self._address(view).offset(trip.scaled(stride), view.dtype)
            self._block(step.body)
            if not _is_fixed_and_short(step):
                self._account(step, step.body)

    def _branch(self, step: Branch) -> None:
        code = self.code
        top, when_true, when_false, after = (code.label() for _ in range(4))
        code.jump(top)
        code.enter(top)
        self._block(step.test)
        flag = self._address(step.flag).load(step.flag.dtype if step.flag.dtype != BOOL else BYTE).differs(0)
        is_rare = any(isinstance(each, Callback) for each in step.when_true)
        code.branch(flag.unlikely() if is_rare else flag, when_true, when_false)
        code.enter(when_true)
        self._block(step.when_true)
        if step.loops:
            self._account(step, step.test + step.when_true)
        code.jump(top if step.loops else after)
        code.enter(when_false)
        self._block(step.when_false)
        code.jump(after)
        code.enter(after)

    def _account(self, loop: Repeat | Branch, body: Sequence[Step]) -> None:
        """Count one round's work. A poll would keep a loop from being vectorised, so a short one has none."""
        code = self.code
        self.work.store(work := self.work.load(WORD) + (1 + int(_own_cycles(body))))
        if _most_cycles([loop]) > _SHORT:
            with code.when((work > POLL_CYCLES).unlikely()):
                self.work.store(code.literal(0))
                with code.when(self.device.poll(code)):
                    code.leave(code.literal(RAISED))

    def _call_back(self, step: Callback) -> None:
        code, (number, staged) = self.code, next(self.callbacks)
        pairs, count = list(zip(step.views, staged.views, strict=True)), len(step.views) - step.results
        for own, copy in pairs[:count]:
            self._copy(own, self._address(own), copy, self._address(copy))
        has_raised = self.device.call_back(self.table, number)
        with code.when(has_raised | step.only_raises):
            code.leave(code.literal(RAISED))
        for own, copy in pairs[count:]:
            self._copy(copy, self._address(copy), own, self._address(own))

    def _address(self, view: View, pointers: dict[Buffer, Register] | None = None) -> Register:
        return (pointers or self.pointers)[view.buffer].moved(view.offset * view.dtype.itemsize)

    def _copy(self, source: View, reading: Register, target: View, writing: Register) -> None:
        if 0 in source.shape:
            return
        dtype: np.dtype = BYTE if source.dtype == BOOL else computed_as(source.dtype)
        with contextlib.ExitStack() as loops:
            for n, one, other in zip(source.shape, source.strides, target.strides, strict=True):
                if n > 1:
                    counter = loops.enter_context(self.code.loop(0, n))
                    reading, writing = reading.offset(counter * one, dtype), writing.offset(counter * other, dtype)
            writing.store(reading.load(dtype))


def written_views(step: Step) -> list[View]:
    if isinstance(step, Launch):
        return [step.views[store.access_id] for store in step.kernel.stores]
    if isinstance(step, Callback):
        return step.views[len(step.views) - step.results :]
    return step.views if isinstance(step, Foreign) else []


def _is_one_element(views: Sequence[View]) -> bool:
    return all(math.prod(view.shape) == 1 and view.offset == views[0].offset for view in views)


def _most_cycles(steps: Sequence[Step]) -> float:
    total = 0.0
    for step in steps:
        if isinstance(step, Launch | Foreign):
            total += 1 + cycles_of(step)
        elif isinstance(step, Repeat):
            total += step.count * _most_cycles(step.body)
        elif isinstance(step, Branch):
            trips = (step.most_trips or math.inf) if step.loops else 1
            total += trips * (1 + _most_cycles(step.test + step.when_true + step.when_false))
    return total


def _is_fixed_and_short(step: Step) -> bool:
    """Whether the loop around it can count its work for it."""
    return _most_cycles([step]) <= _SHORT and not any(isinstance(s, Branch) and s.loops for s in all_steps([step]))


def _own_cycles(steps: Sequence[Step]) -> float:
    """The work of steps, but for that of the loops that count their own."""
    total = 0.0
    for step in steps:
        if isinstance(step, Branch) and not step.loops:
            total += _own_cycles(step.test + step.when_true + step.when_false)
        elif _is_fixed_and_short(step):
            total += _most_cycles([step])
    return total


def fixed_cycles(subroutine: Subroutine) -> int:
    """The work that its function leaves out of what it returns."""
    return int(_own_cycles(subroutine.steps))
