"""Traces both sides of a branch on a computed value, and merges the paths where they meet."""

import collections
import contextvars
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import numpy as np

from bibun.autodiff.batched import Batched
from bibun.capture import bodies
from bibun.capture.assumptions import Caution, Raises, Structure
from bibun.capture.bodies.aliases import Binding, owner
from bibun.capture.bodies.nesting import BodyHeap, lineage
from bibun.capture.flow import text
from bibun.capture.flow.frames import Path, UsersFrame
from bibun.capture.flow.iterators import Indexed, Items
from bibun.capture.flow.merging import Builder, Merger, Optional, entering, is_number
from bibun.capture.flow.narrowing import Narrowing
from bibun.capture.flow.overlaps import Overlaps, Sharing, stale
from bibun.capture.flow.rules import PythonRules
from bibun.capture.heap.overlay import Heap
from bibun.capture.interpreter.frames import Frame
from bibun.capture.interpreter.generators import Generator
from bibun.capture.interpreter.operands import NO_KEYWORDS
from bibun.capture.modes import needs_eager_call
from bibun.control.branches import cond
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.path_conditions import both
from bibun.ops.primitive import Primitive, Value, Wrapper
from bibun.ops.recording import running_trace
from bibun.ops.shaping import as_shape
from bibun.tape.intervals import interval_of, narrow
from bibun.tape.tracing import CompileError, Observer, Traced, refusals, refuse, user_site

_DEEPEST = 24
_MOST_REPLAYED = 60
_MOST_ABANDONED = 16
"""Each costs one of a call's restarts."""
_MAKE_TEXT = (format, str, repr, ascii, str.format, str.__mod__, str.join)
Result = TypeVar("Result")


class Counter(Protocol):
    """The length of a list that loops append to."""

    count: Any
    holder: Heap
    target: list[Any]

    def growth(self) -> int | None: ...


class Branching(Narrowing):
    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self.recording = heap
        self.root: Any = None
        """The code of the compiled function, if that is a plain one."""
        self.caution = Caution.NONE
        self.structure = Structure()
        """Of the present segment."""
        self.nesting = 0
        """How many of Python's loops and branches are being traced."""
        self.overlaps = Overlaps()
        self.findings: dict[Any, bodies.Findings] = collections.defaultdict(bodies.Findings)
        """For each loop and branch in the outermost one that is being traced."""
        self.counters: set[Counter] = set()
        """Those that the present step or side has changed."""
        self.speculations = 0
        self.abandoned_code: Mapping[tuple[Any, int], str] = {}
        """What `Hints.abandoned` holds."""
        self._cut_branches: set[Any] = set()

    @property
    def is_structuring(self) -> bool:
        return not (
            self.caution is Caution.UNROLLED or self.attempts or self.handled or self.in_library or self.failure
        )

    def frame_type(self, is_library: bool) -> type[Frame]:
        return Frame if is_library else UsersFrame

    def rows_of(self, value: Any) -> Indexed | None:
        """What a `for` over a container goes through."""
        is_array = isinstance(value, Wrapper) or (type(value) is np.ndarray and not self.heap.is_shared(value))
        return Items(self, value) if type(value) in (tuple, list) or (is_array and value.shape) else None

    def is_view(self, container: Any) -> bool:
        """Whether it is a list whose items lie elsewhere."""
        return False

    # Truth.

    def is_same(self, left: Any, right: Any) -> bool:
        if super().is_same(left, right):
            return True
        if self.is_view(left) and self.is_view(right):
            refuse("the code asks whether two lists are one, but a loop has made them into an array.", "")
        (first, *others), second = self.overlaps.group(self.heap, left) or [None], owner(self.heap, right)
        if first is not None and second is not None and not self.in_library:
            is_carried = self.nesting and not (self.heap.is_shared(first) and self.heap.is_shared(second))
            if is_carried or any(each is second for each in others):
                refuse("the code asks whether two arrays are one, which a native loop or branch cannot tell.", "")
        return False

    def condition(self, value: Any) -> Any:
        """A bool, or an array of one if it is known only at run time."""
        if type(value) is Optional:
            return self.condition(both(value.is_given, self.condition(value.value)))
        if not (isinstance(value, Wrapper) and self._is_array(value) and value.size == 1 and self.is_structuring):  # type: ignore[attr-defined]
            return self.truth(value)
        value = self.heap.current(value)
        chosen = stop_gradient(as_shape(value if value.dtype == bool else value != 0, ()))
        if not isinstance(chosen, Traced):
            return chosen if isinstance(chosen, Wrapper) else bool(chosen)
        if len(known := set(interval_of(chosen))) == 1:
            return bool(known.pop())
        if chosen.recorder is self.recording.trace and self.recording.is_known(chosen):
            return bool(chosen)
        chosen.weak = chosen.scalar = True
        return chosen

    def negated(self, chosen: Any) -> Any:
        return not chosen if type(chosen) is bool else self.condition(np.logical_not(chosen))

    def holds(self, container: Any, value: Any) -> Any:
        """`value in container`, which for a traced number and a few others is known only at run time."""
        is_traced = isinstance(value, Wrapper) and not value.shape and self.is_structuring
        if is_traced and type(container) is range and value.dtype.kind == "i":
            low, high = sorted((container[0], container[-1])) if container else (1, 0)
            return self.condition((value >= low) & (value <= high) & ((value - low) % container.step == 0))
        if (
            is_traced
            and type(container) in (tuple, list, set, frozenset)
            and all(map(_is_a_number, items := list(self.iterate(container))))
        ):
            tests = [self.binary(operator.eq, value, item) for item in items]
            return self.condition(functools.reduce(operator.or_, tests)) if tests else False
        return self.contains(container, value)

    # What is done otherwise in a native loop or branch.

    def intercept(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is operator.not_ or (function is bool and len(args) == 1):
            return self.condition(args[0]) if function is bool else self.negated(self.condition(args[0]))
        if function is print and self.nesting and not self.heap.has_writes(self.heap.pin(vars(sys))):
            return text.print_at_run_time(self, args, kwargs)
        return super().intercept(function, args, kwargs)

    def pure(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        if self.nesting and not self.in_bibun and any(function is each for each in _MAKE_TEXT):
            found = text.delayed(self, function, args, kwargs, text.Text)
            return found if found.operands else found.make()
        return super().pure(function, args, kwargs)

    def writable(self, target: Any, values: Sequence[Any]) -> Any:
        for other in self.overlaps.group(self.heap, target)[1:]:
            self.mark_stale(other)
        return super().writable(target, values)

    def mark_stale(self, array: Any) -> None:
        if (array := owner(self.heap, array)) is not None:
            value = stale(array, site=user_site())
            self.promoted(array, [value])[...] = value

    # Paths.

    def advance(self, frame: UsersFrame, paths: list[Path], stop: int) -> list[Path]:
        """Run the paths until each has a rank of `stop` or more."""
        paths = self.converge(frame, paths, stop)
        return frame.follow(paths[0], stop) if frame.flow.ranks[paths[0].position] < stop else paths

    def converge(self, frame: UsersFrame, paths: list[Path], stop: int | None = None) -> list[Path]:
        """The same, but only until they have become one."""
        ranks, stop = frame.flow.ranks, frame.stop if stop is None else stop
        while len(paths) > 1:
            first, *rest = paths = sorted(paths, key=lambda path: ranks[path.position])
            if ranks[first.position] >= stop and len({path.position for path in paths}) == len(paths):
                return paths
            paths = self._branch_or_cut(frame, first, rest, stop)
        return [paths[0]._replace(flag=True)]

    def _branch_or_cut(self, frame: UsersFrame, first: Path, rest: list[Path], stop: int) -> list[Path]:
        if type(first.flag) is bool:
            return [first] if first.flag else rest
        key, failure, before = (frame.code, first.position), None, self.speculations
        # A nested heap would keep a generator alive past the point at which Python closes it.
        is_open = any(type(x) is Generator and x.needs_closing for x in first.values)
        if not (self.is_abandoned(*key) or (self.heap.can_cut() and (is_open or key in self._cut_branches))):
            commit = self.speculate(lambda: _Branch(self, frame, first, rest, stop).trace())
            if not isinstance(commit, Exception):
                self.structure.has_choices = True
                return commit()
            self.note_failure(*key, failure := commit, self.speculations - before)
        try:
            is_taken = self.truth(first.flag)
        except (CompileError, TypeError):
            if failure is None:
                raise
            raise failure from None
        self._cut_branches.add(key)
        return [first] if is_taken else rest

    def is_abandoned(self, code: Any, position: int) -> bool:
        return (code, position) in self.abandoned_code and self.heap.can_cut()

    def note_failure(self, code: Any, position: int, error: Exception, attempts: int) -> None:
        """Of a loop or branch, after so many attempts inside it. Each miss would replay those, so many are not kept."""
        if attempts > _MOST_REPLAYED and self.heap.can_cut() and len(self.abandoned_code) < _MOST_ABANDONED:
            self.recording.abandon((code, position), str(error).strip())

    def speculate(self, attempt: Callable[[], Result]) -> Result | Exception:
        """What it returns or raises. It has modes of its own, so none that it enters can be left on."""
        saved, overlaps = (self.unwound, self.raised_by_user), self.overlaps.copy()
        self.nesting, self.speculations = self.nesting + 1, self.speculations + 1
        try:
            if self.nesting > _DEEPEST:
                refuse(f"loops and branches are nested over {_DEEPEST} deep.", "")
            context = contextvars.copy_context()
            context.run(refusals.set, None)
            result = context.run(attempt)
            self.structure.is_native = self.has_joined = True
            return result
        except Exception as error:
            self.overlaps = overlaps
            return error.with_traceback(None)
        finally:
            self.nesting -= 1
            if not self.nesting:
                self.findings.clear()
            self.unwound, self.raised_by_user = saved

    @contextmanager
    def in_body(self) -> Iterator[BodyHeap]:
        """Around the code that a body's trace runs."""
        running_trace().observer = _Watcher(self)
        modes = dict(contextvars.copy_context())
        yield self.heap  # type: ignore[misc]
        if any(modes.get(mode, self) is not value for mode, value in contextvars.copy_context().items()):
            refuse("the code leaves a mode changed, such as no_grad or np.errstate.", "")

    @contextmanager
    def stepping(self, heap: BodyHeap) -> Iterator[dict[Counter, int | None]]:
        """Yields a dict that gets the counters from outside that the code steps, with their growth if it is fixed."""
        outer, self.counters, grown = self.counters, set(), dict[Counter, int | None]()
        try:
            yield grown
            grown |= {each: each.growth() for each in self.counters if each.holder in lineage(heap.parent)}
        finally:
            self.counters = outer
        outer.update(grown)

    def sharing(self, recording: bodies.Recording, side: int, bindings: list[Binding]) -> Sharing:
        """For these bindings, and then those of the slots that the body sets."""
        heap, rebindings = recording.rebindings[side]
        return Sharing(self.overlaps, heap, bindings + rebindings, recording.written)

    def note_sharing(self, sharings: Sequence[Sharing], results: list[Value], may_be_skipped: bool) -> None:
        """Once a loop or branch is on the tape."""
        for sharing in sharings:
            for array in sharing.overwritten:
                self.mark_stale(array)
            sharing.record(results, may_be_skipped)

    def follow_rebindings(self, job: bodies.Job, recording: bodies.Recording) -> Callable[[list[Value]], None] | None:
        groups = [self.overlaps.group(heap, x.after) for heap, bindings in recording.rebindings for x in bindings]
        # A scan runs its last steps apart, which gives the names that do not depend on the data.
        if not any(group if job.steps is None else group[1:] for group in groups):
            return None
        sharings = [self.sharing(recording, side, []) for side in range(len(recording.tapes))]
        may_be_skipped = job.is_loop and job.steps is None
        if may_be_skipped or any(sharing.has_overlaps for sharing in sharings):
            if self.caution is Caution.UNROLLED and self.heap.can_cut():
                paths = " and ".join(held.slot.path for held in recording.held)
                refuse(f"{job.name} may leave in {paths} an array that has another name.", "Write into it instead.")
            self.structure.is_native = True
        return functools.partial(self.note_sharing, sharings, may_be_skipped=may_be_skipped)


def _is_a_number(value: Any) -> bool:
    return is_number(value) and not np.shape(value)


class _Watcher(Observer):
    """A native loop or branch cannot be stopped half way for a handler to run."""

    def __init__(self, machine: Branching) -> None:
        self._machine = machine

    def has_run(self) -> bool:
        return self._machine.recording.has_run()

    def can_cut(self) -> bool:
        return False

    def evaluate(self, value: Traced) -> None:
        return None

    def intercepts(self, primitive: Primitive, may_raise: bool) -> bool:
        if needs_eager_call():
            refuse("an operation may raise a floating-point error, which native code does not look for.", "")
        if may_raise and self._machine.has_handler(self.has_run()):
            self._machine.structure.has_handlers = True
        return False


class _Branch:
    """`first` is the path of the lowest rank. It runs on the true side, and the others catch up on the false one."""

    def __init__(self, machine: Branching, frame: UsersFrame, first: Path, rest: list[Path], stop: int) -> None:
        self.machine, self.frame, self.first, self.rest, self.stop = machine, frame, first, rest, stop
        self.outside: Heap = machine.heap
        self.may_cut = self.outside.can_cut() and not isinstance(first.flag, Batched)
        """A cut does all that Python would, so then only a branch that does so too is worth having."""
        self._may_guess = self.may_cut and not (machine.caution or machine.has_handler(machine.recording.has_run()))
        """That a side which raises is not taken. If it is, the call is traced again with a cut here."""
        self.sides: list[tuple[BodyHeap, list[Path]]] = []
        self._grown: list[dict[Counter, Any]] = []
        """For each side, by how much it has stepped each counter, or None if that is not a constant."""
        self.merged: list[tuple[int, list[Any], Any]] = []
        """For each position that a side reaches, the skeletons of the values and of the flag."""

    def trace(self) -> Callable[[], list[Path]]:
        """Returns the function that makes it part of the trace outside."""
        machine = self.machine
        job = bodies.Job("a branch", [self._run_first, self._run_rest], lambda at: "variable", gather=self._merge)
        job.rules = PythonRules(machine, job.name, may_cut=self.may_cut)
        job.earlier = machine.findings[self.frame.code, self.first.position, self.rest[0].position]
        recording = bodies.record_body(job)
        if self.may_cut and not any(paths for _, paths in self.sides):
            refuse("both its sides raise.", "")
        if self.may_cut and any(heap.variables for heap, _ in self.sides):
            refuse("it uses Variables.", "")
        sharings = [
            machine.sharing(recording, side, [Binding(None, None, pair[side]) for pair in self._pairs])
            for side in range(2)
        ]
        if self.may_cut and any(sharing.has_overlaps for sharing in sharings):
            if machine.caution is not Caution.NONE:
                refuse("it gives an array that may have another name.", "")
            machine.structure.has_overlaps = True
        when_true, when_false = recording.tapes
        operands = (self.first.flag, *recording.carries, *recording.constants)
        results = cond(*operands, when_true=when_true, when_false=when_false)

        def commit() -> list[Path]:
            starts = {counter: counter.count for side in self._grown for counter in side}
            values = recording.finish(results, looped=False)
            for side, (_, paths) in enumerate(self.sides):
                if self.may_cut and not paths:
                    machine.structure.may_raise = True
                    require(self.first.flag if side else machine.negated(self.first.flag), "it raises.", Raises)
            self._settle_counters(starts)
            machine.note_sharing(sharings, [*values, *recording.stored], may_be_skipped=False)
            build = Builder(values)
            return [Path(at, list(map(build, each)), self._flag(flag, build)) for at, each, flag in self.merged]

        return commit

    def _settle_counters(self, starts: dict[Counter, Any]) -> None:
        """A branch's results have no intervals, but what its sides add to a counter bounds that."""
        for counter, start in starts.items():
            grown, (low, high) = {side.get(counter, 0) for side in self._grown}, interval_of(start)
            if None not in grown and len(grown) == 1:
                counter.count = start + grown.pop()
            elif None not in grown and isinstance(count := counter.count, Traced):
                narrow(count, low + min(grown), high + max(grown))

    def _flag(self, skeleton: Any, build: Builder) -> Any:
        if type(skeleton) is bool:
            return self.first.flag if skeleton else self.machine.negated(self.first.flag)
        return build(skeleton)

    def _run_first(self, *_: Any) -> list[Value]:
        flow = self.frame.flow
        # Stopping at the latch keeps the steps of an unrolled loop side by side, rather than one inside another.
        latch = flow.latch_around(self.first.position)
        stop = min(self.stop, flow.ranks[self.rest[0].position], self.stop if latch is None else flow.ranks[latch])
        self.sides, self._grown = [], []
        if flow.ranks[self.first.position] >= self.stop or self.first.position == self.rest[0].position:
            return self._run([self.first], lambda paths: paths)
        return self._run([self.first], lambda paths: self.frame.follow(paths[0], stop))

    def _run_rest(self, *_: Any) -> list[Value]:
        ranks = self.frame.flow.ranks
        stop = min([self.stop, *(ranks[path.position] for path in self.sides[0][1])]) if self.sides[0][1] else -1
        return self._run(self.rest, lambda paths: self.machine.advance(self.frame, paths, stop))

    def _run(self, paths: list[Path], run: Callable[[list[Path]], list[Path]]) -> list[Value]:
        with self.machine.in_body() as heap, self.machine.stepping(heap) as stepped:
            entered = [
                Path(at, [entering(heap, x) for x in values], len(paths) == 1 or heap.adopt(flag))
                for at, values, flag in paths
            ]
            try:
                found = run(entered)
            except StopIteration:  # Put off until run time, it would never end the loop that is waiting for it.
                refuse("an iterator ends on a computed condition.", "Write the loop with range or while.")
            except Exception as error:
                if error is not self.machine.raised_by_user or (self.may_cut and not self._may_guess):
                    raise
                if not self.may_cut:
                    text.raise_at_run_time(self.machine, error)
                found = []
        self.sides.append((heap, found))
        self._grown.append(stepped)
        return []

    def _merge(self) -> Sequence[list[Value]]:
        merger = Merger(self.machine, self.outside, [heap for heap, _ in self.sides])
        sides = [{path.position: path for path in paths} for _, paths in self.sides]
        positions = sorted({*sides[0], *sides[1]}, key=lambda at: (not all(at in side for side in sides), at))
        self.merged = []
        for at in positions:
            first, second = (side[at].values if at in side else None for side in sides)
            flags = [side[at].flag if at in side else False for side in sides]
            is_a_side = len(positions) == 1 or all(type(flag) is bool for flag in flags)
            flag = flags[0] is True if is_a_side else merger.merge(*flags)
            self.merged.append((at, merger.path(first, second, self.frame, at), flag))
        self._pairs = merger.pairs
        return merger.columns
