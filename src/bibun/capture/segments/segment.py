"""A compiled function is a tree of segments: a guard, a tape and effects, and then the result or an unknown call."""

import contextlib
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.backends.guards import Row, passing
from bibun.backends.selection import guard_function
from bibun.capture.assumptions import Hints, Structure
from bibun.capture.heap.ownership import count_references, holds_alone
from bibun.capture.interpreter.tracebacks import caller_at
from bibun.capture.segments.plans import Plan
from bibun.ops.levels import no_grad
from bibun.ops.recording import Retrace
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError

MISS: Any = object()
"""What a segment's `run` returns when its arrays do not fit. It has then done nothing."""


class Cut:
    """An unknown call, made as if from the user's own line and in the modes that held there."""

    def __init__(self, name: str, frame: Any, site: Site | None, modes: list[Callable[[], Any]]) -> None:
        self.name, self.site, self._modes = name, site, modes
        self._call = caller_at(frame, frame and frame.line)  # Logging and warnings report their caller's line.
        self.watched: Sequence[int] = ()
        """The arguments that may be one array with another, which a write into them would miss."""
        self.uses_opened = False
        """It is given a file that the call has opened. Python may close that next, but the call's log keeps it."""

    @staticmethod
    def modes(paused: bool, errors: Any) -> list[Callable[[], Any]]:
        return [no_grad] * paused + [lambda: np.errstate(**errors)] * (errors is not None)

    def perform(self, built: tuple[Any, ...]) -> tuple[Any, ...]:
        """`built` starts with the callee, its arguments, the exception being handled, and the arrays that are lent.

        Add whether the call has let go of those, whether nothing else holds its result, the result and the error.
        """
        counts = built[4] and count_references(built[4], [None])
        try:
            if not (self._modes or self.watched or self.uses_opened) and built[3] is None:
                result = [self._call(built[0], built[1], built[2])]
            else:
                result = [self._perform_with_checks(built)]
        except BaseException as error:
            return (*built, False, False, None, error)
        has_let_go = not counts or counts == count_references(built[4], result)
        return (*built, has_let_go, holds_alone(result), result[0], None)

    def _perform_with_checks(self, built: tuple[Any, ...]) -> Any:
        before = [built[1][at].copy() for at in self.watched]
        result = self._perform_in_modes(*built[:4])
        for each in (*built[1], *built[2].values()) if self.uses_opened else ():
            if is_buffered_file(each) and not each.closed:
                each.flush()
        if not all(np.array_equal(x, built[1][at], True) for at, x in zip(self.watched, before, strict=True)):
            problem = f"{self.name} writes into an array that a loop or branch may have given another name."
            raise CompileError(f"{problem} Pass it a copy.", self.site)
        return result

    def _perform_in_modes(self, function: Any, args: Any, kwargs: Any, handled: BaseException | None) -> Any:
        with contextlib.ExitStack() as stack:
            for mode in self._modes:
                stack.enter_context(mode())
            if handled is None:
                return self._call(function, args, kwargs)
            try:
                raise handled
            except BaseException:
                return self._call(function, args, kwargs)


def is_buffered_file(value: Any) -> bool:
    """Not a compressed one, whose bytes a flush would change."""
    buffer = value.buffer if type(value) is io.TextIOWrapper else value
    return type(buffer) in (io.BufferedWriter, io.BufferedRandom) and type(buffer.raw) is io.FileIO


class Segment:
    """`guard` takes the arguments and keywords of a first segment, and the log and `seen` of a later one.

    The log has two tuples for each segment that has run: its guard's result, and what `Cut.perform` gave.
    """

    guard: Callable[..., Any]

    def __init__(
        self,
        rows: list[Row],
        paths: list[str],
        run: Callable[[Any], Any],
        plan: Plan | None,
        cut: Cut | None,
        hints: Hints,
    ) -> None:
        self.rows, self.paths, self.run, self.plan, self.cut, self.hints = rows, paths, run, plan, cut, hints
        self.array_types: dict[int, Any] = {}
        """By slot, the type of each array that the tape takes."""
        self.structure = Structure()
        self.children: tuple[Segment, ...] = ()

    def link(self) -> None:
        self.guard = guard_function(self.rows, len(self.paths) - len(self.rows))

    @property
    def can_repeat(self) -> bool:
        """Whether its tape, having failed, is sure to have done nothing that anyone could see."""
        return self.plan is not None and self.plan.is_compiled and not self.plan.executable.callbacks

    def miss_on_retrace(self) -> None:
        run, errors = self.run, Exception if self.structure.has_handlers else Retrace

        def run_or_miss(values: Any) -> Any:
            try:
                return run(values)
            except errors:
                return MISS

        self.run = run_or_miss

    def explain_miss(self, *arguments: Any) -> tuple[int, str] | None:
        """How far its guard gets, and what has changed."""
        values = passing(self.rows, arguments)
        if len(values) < len(self.paths):
            return len(values), self.paths[len(values)]
        changed = (slot for slot, kind in self.array_types.items() if (values[slot].shape, values[slot].dtype) != kind)
        return next(((len(values), f"the shape or dtype of {self.paths[slot]}") for slot in changed), None)

    def descendants(self) -> list["Segment"]:
        found = [self]
        for each in found:
            found += each.children
        return found
