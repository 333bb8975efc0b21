"""Gathers the loops whose steps are all small into subroutines, each of which becomes one function."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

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
    blocks_of,
    dense_strides,
    is_loop,
    shards_of,
    views_of,
)

_WORTH_COMPILING = 200
"""Fewer launches than this in a call cost too little to be worth the optimiser's time."""
_UNKNOWN_TRIPS = 200
_LIGHT = 2400
"""The cycles of a launch beside which that of starting it no longer matters."""
_MOST_INSTRUCTIONS = 12_000
"""LLVM takes about a second for so many."""
_PROLOGUE = 24
"""How many steps in front of a loop go with it, so that the optimiser sees how its counters start."""
_BYTE, _NUMBER = np.dtype(np.uint8), np.dtype(np.int64)


def outline_loops(steps: list[Step], code_size: Callable[[Any], int]) -> None:
    """Replace such loops in a program. A kernel must have `shards`, `cycles` and `lengths`; `code_size` gives about
    how many instructions it comes to."""
    everywhere = Counter(_buffers(steps))

    def size_of(step: Step) -> int:
        return sum(code_size(each.kernel) for each in all_steps([step]) if isinstance(each, Launch))

    def outline(steps: list[Step], repeats: float) -> None:
        result: list[Step] = []
        run: list[Step] = []
        total = 0
        for step in steps:
            fits = _is_small(step, size := size_of(step))
            if not fits or total + size > _MOST_INSTRUCTIONS:
                result += _with_subroutine(run, repeats, everywhere)
                run, total = [], 0
            if not fits:
                for block in blocks_of(step):
                    outline(block, repeats * _trips(step))
                result.append(step)
                continue
            run.append(step)
            total += size
            if len(run) > _PROLOGUE and not any(map(is_loop, all_steps(run[:1]))):
                total -= size_of(run[0])
                result.append(run.pop(0))
        steps[:] = result + _with_subroutine(run, repeats, everywhere)

    if any(map(is_loop, all_steps(steps))):
        outline(steps, 1)


def _is_small(step: Step, size: int) -> bool:
    """Whether it can be part of a function, and would gain enough by that."""
    for each in all_steps([step]):
        # A call of Python in every round would leave nothing to gain, and has a row of its own in a profile.
        always = [inner for block in blocks_of(each) for inner in block if is_loop(each)]
        if any(isinstance(inner, Callback) for inner in always) or shards_of(each) > 1:
            return False
    if isinstance(step, Launch):
        return math.prod(step.kernel.lengths) * _NUMBER.itemsize <= IN_REGISTERS
    # The heavier its launches, the less it gains, and so the less code it may have.
    cycles = _total([step], cycles_of) / max(_total([step], lambda _: 1), 1)
    most = _MOST_INSTRUCTIONS / max(1, 48 * cycles / _LIGHT)
    return isinstance(step, Repeat | Branch) and cycles <= _LIGHT and size <= most


def cycles_of(step: Launch | Foreign) -> float:
    return step.kernel.cycles if isinstance(step, Launch) else step.cycles


def _trips(step: Step) -> int:
    if isinstance(step, Repeat):
        return step.count
    return min(step.most_trips or _UNKNOWN_TRIPS, _UNKNOWN_TRIPS) if isinstance(step, Branch) and step.loops else 1


def _total(steps: Sequence[Step], measure: Callable[[Launch | Foreign], float]) -> float:
    """A measure of launches, summed over the times that they run."""
    return sum(
        measure(step)
        if isinstance(step, Launch | Foreign)
        else _trips(step) * sum(_total(b, measure) for b in blocks_of(step))
        for step in steps
    )


def _buffers(steps: Sequence[Step]) -> Iterator[Buffer]:
    return (view.buffer for step in all_steps(steps) for view in views_of(step))


def _with_subroutine(run: list[Step], repeats: float, everywhere: Counter[Buffer]) -> list[Step]:
    """The steps, with those up to the last loop in a subroutine."""
    end = max((at + 1 for at, step in enumerate(run) if any(map(is_loop, all_steps([step])))), default=0)
    inside = run[:end]
    if not inside or repeats * _total(inside, lambda _: 1) < _WORTH_COMPILING:
        return run
    every = list(all_steps(inside))
    cursors = {buffer for step in every if isinstance(step, Repeat) for buffer, _, _ in step.cursors}
    shared = [
        buffer
        for buffer, count in Counter(_buffers(inside)).items()
        if buffer not in cursors
        and not (buffer.contents is not None and buffer.contents.nbytes <= IN_REGISTERS)
        and not (buffer.in_arena and buffer.size <= IN_REGISTERS and count == everywhere[buffer])
    ]
    site = next((step.site for step in reversed(every) if isinstance(step, Launch) and step.site), None)
    exchange = Buffer()
    callbacks = [
        dataclasses.replace(step, views=[_appended(exchange, view) for view in step.views])
        for step in every
        if isinstance(step, Callback)
    ]
    views = [View(buffer, _BYTE, (), ()) for buffer in (*shared, exchange)]
    return [Subroutine(inside, views, callbacks, site), *run[end:]]


def _appended(buffer: Buffer, like: View) -> View:
    """Room for a copy of a view at the end of a buffer."""
    start = -(-buffer.size // 8) * 8
    buffer.size = start + math.prod(like.shape) * like.dtype.itemsize
    return View(buffer, like.dtype, like.shape, dense_strides(like.shape), start // like.dtype.itemsize)
