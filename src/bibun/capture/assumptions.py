"""What a trace assumes, the errors that say it was wrong, and the hints with which it is then made again."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from bibun.capture.heap.inputs import Join
from bibun.ops.recording import Retrace
from bibun.tape.tape import Site
from bibun.tape.tracing import CompileError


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


class SharesMemory(Retrace, CompileError):
    """A loop or branch has left a view of an array that the caller can reach, and a tape gives only copies."""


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
    keeps_identities: bool = False
    """A result of a loop or branch may be an array that the caller has under another name."""
    abandoned: Mapping[tuple[Any, int], str] = {}
    """By code and position, why each loop or branch that took long to fail is not tried again."""
