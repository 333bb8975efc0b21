"""A compiled function is a tree of segments: a guard, a tape and effects, and then the result or an unknown call."""

import contextlib
import dataclasses
import enum
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.backends.guards import Row, passing
from bibun.backends.selection import guard_function
from bibun.capture.inputs import Join
from bibun.capture.plans import Plan
from bibun.capture.tracebacks import caller_at
from bibun.ops.levels import no_grad
from bibun.ops.recording import Retrace
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError

MISS: Any = object()
"""What a segment's `run` returns when its arrays do not fit. It has then done nothing."""


class Outgrown(Retrace):
    """A list has more items than it was given room for."""


class TooLarge(Retrace, OverflowError):
    """One of Python's numbers has become something that no array can hold."""


class Unequal(Retrace, ValueError):
    """Two lengths that were taken to agree do not. NumPy may yet broadcast them."""


class Ungraphed(Retrace, TypeError):
    """A value that was taken for a Variable with a graph has none, on the path that the call has taken."""


class Absent(Retrace, TypeError):
    """A value that a native loop or branch goes on to use is None."""


class Raises(Retrace):
    """The code takes a branch that raises, after effects that native code has not made."""


class Caution(enum.IntEnum):
    """How much of Python's control flow stays in Python, since a trace with less of it there has failed."""

    NONE = 0
    CUT = 1
    """A branch is a cut if it may give an array a second name, or raise."""
    UNROLLED = 2
    """Every loop is unrolled, and every branch is a cut."""


@dataclasses.dataclass
class Structure:
    """What became of Python's loops and branches in one segment."""

    is_native: bool = False
    """Some are, so the trace is not the one that unrolling and cuts would give."""
    has_choices: bool = False
    """The data decide a native branch, or when a native loop ends."""
    has_overlaps: bool = False
    """A branch that could have been a cut has left arrays that may be one. After a cut, that could not be undone."""
    may_raise: bool = False
    """A branch that could have been a cut is taken not to raise."""
    has_handlers: bool = False
    """The code would handle an error in a native loop or branch. One is taken not to come."""
    may_outgrow: bool = False
    """A loop appends to a list whose length has no known bound."""
    unrolled: dict[Site, str] = dataclasses.field(default_factory=dict)
    """By its line, why each long loop is not native."""


class Hints(NamedTuple):
    """What a segment's recording decided from more than its own reads, and a replay must decide again."""

    varying: frozenset[int] = frozenset()
    joins: Sequence[Join] = ()
    real_calls: frozenset[Any] = frozenset()
    """The instructions whose results could not be rebuilt, and so have to be made by a cut."""
    carried: Sequence[int] = ()
    stepwise: bool = False
    """The tape is known to raise, so each operation that could do that runs by itself. Such segments are not kept."""
    caution: Caution = Caution.NONE
    failure: str = ""
    """What made it so cautious."""
    room: int = 1
    """How many times the estimated room the lists get that loops append to."""
    may_slice: bool = True
    """A guard may take a slice whose bounds vary, as an array of its own. It cannot once that array needs a join."""
    has_huge: bool = False
    """There are integers such as `sys.maxsize`, so even a small step may overflow."""
    may_share: bool = True
    """Lengths that keep varying are sizes, so that the segment serves many."""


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
        """`built` starts with the callee, its arguments and the exception being handled. Add result and error."""
        try:
            if not (self._modes or self.watched or self.uses_opened) and built[3] is None:
                return (*built, self._call(built[0], built[1], built[2]), None)
            before = [built[1][at].copy() for at in self.watched]
            result = self._perform_in_modes(*built[:4])
            for each in (*built[1], *built[2].values()) if self.uses_opened else ():
                if is_buffered_file(each) and not each.closed:
                    each.flush()
            if not all(np.array_equal(x, built[1][at], True) for at, x in zip(self.watched, before, strict=True)):
                problem = f"{self.name} writes into an array that a loop or branch may have given another name."
                raise CompileError(f"{problem} Pass it a copy.", self.site)
            return (*built, result, None)
        except BaseException as error:
            return (*built, None, error)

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
