"""Traces one step of a Python loop, with the variables that it changes as carries."""

import collections
import contextlib
import math
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.capture import bodies
from bibun.capture.assumptions import Caution
from bibun.capture.bodies.aliases import Aliased, Binding, owner
from bibun.capture.bodies.nesting import BodyHeap, lineage, version
from bibun.capture.bodies.slots import containers_in
from bibun.capture.flow.branches import Branching
from bibun.capture.flow.draws import drawn
from bibun.capture.flow.frames import PEELED, Path, UsersFrame
from bibun.capture.flow.iterators import Cursor, Shifted, Steps
from bibun.capture.flow.merging import (
    ABSENT,
    Builder,
    Built,
    Fixed,
    Leaf,
    Merger,
    Mismatch,
    Optional,
    entering,
    is_number,
)
from bibun.capture.flow.rules import PythonRules
from bibun.capture.forms import Form, Unsettled
from bibun.capture.heap.values import Symbol
from bibun.capture.interpreter.bytecode import NULL
from bibun.capture.interpreter.operands import NO_KEYWORDS
from bibun.control import tapes
from bibun.control.scan import Loop
from bibun.control.while_loops import while_loop
from bibun.ops.primitive import Value, Wrapper, type_of
from bibun.ops.recording import recording as recording_on
from bibun.ops.recording import running_trace
from bibun.ops.sizes import Size
from bibun.ops.slopes import common_dtype
from bibun.tape.intervals import difference, interval_of, narrow
from bibun.tape.tape import Site, Tape, acts, subtapes
from bibun.tape.tracing import CompileError, Traced, refuse

_SHORT, _SHORT_AROUND_LOOPS = 8, 3
"""A loop of up to this many steps is unrolled."""
_LONGEST_PERIOD = 3
_MOST_CONSTANT_WORK = 2000
_MOST_PASSES = 16
_MOST_WASTED = 40


class Looping(Branching):
    def __init__(self, heap: Any) -> None:
        super().__init__(heap)
        self.bounds: list[float] = []
        """The most steps of each loop that is being traced."""
        self.plans: dict[Any, tuple[set[int], list[Value]]] = {}
        """For each loop, the variables that it carried when it was last traced, and blanks for its other leaves."""
        self._wasted: collections.Counter[Any] = collections.Counter()
        """For each loop, the attempts made inside it in vain. With no limit they multiply with the nesting."""

    def is_worth_following(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Python's generator is written in Python, but is better drawn from than traced."""
        is_a_draw = self.bounds and args and type(args[0]) is random.Random and running_trace().level < 0
        return not is_a_draw and super().is_worth_following(function, args, kwargs)

    def unknown(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] = NO_KEYWORDS) -> Any:
        result = drawn(self, function, args, kwargs) if self.bounds else NotImplemented
        return super().unknown(function, args, kwargs) if result is NotImplemented else result

    def loop(self, frame: UsersFrame, latch: int) -> list[Path] | None:
        """The paths that leave the loop, or None if its next step has to run by itself."""
        failures, site = frame.failures.get(latch, 0), Site(frame.code.co_filename, frame.decoded.line(latch + 1))
        frame.failures[latch] = PEELED + 1
        if self.caution is Caution.UNROLLED:
            self.structure.unrolled[site] = self.recording.hints.failure
        if self.is_structuring and not failures and _has_many_objects(frame, latch):
            self.structure.unrolled[site] = (
                "the loop goes through a list or tuple of things other than numbers and small arrays."
            )
        if not self.is_structuring or (loop := _Loop.starting(self, frame, latch, failures == 0)) is None:
            return None
        if self._wasted[frame.code, latch] > _MOST_WASTED or self.is_abandoned(frame.code, latch):
            reason = self.abandoned_code.get((frame.code, latch), "the loop has failed to become native too often.")
            self.structure.unrolled.setdefault(site, reason)
            return None
        self.plans, before = self.plans if self.nesting else {}, self.speculations
        commit = self.speculate(loop.trace)
        if not isinstance(commit, Exception):
            frame.failures[latch] = failures
            self.structure.unrolled.pop(site, None)
            return commit()
        self.plans = {key: each for key, each in self.plans.items() if key[:2] != (frame.code, latch)}
        if not isinstance(commit, _Short):
            is_repeated = failures and self.structure.unrolled.get(site) == str(commit).strip()
            self.structure.unrolled[site] = str(commit).strip()
            # The first step often differs, as in `if i == 0`. The second is tried apart only if a type has changed.
            may_settle = not failures or isinstance(commit, Mismatch | Unsettled | Aliased) or type(commit) is TypeError
            may_settle &= not (is_repeated and self.speculations - before > _MOST_WASTED)
            frame.failures[latch] = failures + 1 if may_settle else PEELED + 1
            if frame.failures[latch] > PEELED:
                self._wasted[frame.code, latch] += (failures + 1) * (self.speculations - before)
                self.note_failure(frame.code, latch, commit, self._wasted[frame.code, latch])
                if self.recording.shapes:
                    self.recording.shapes.lengths.fail(f"the loop at {site} is unrolled")
        return None


def _has_many_objects(frame: UsersFrame, latch: int) -> bool:
    """Whether it is a long `for`, whose items a traced integer cannot pick."""
    cursor = frame.stack[-depth] if (depth := frame.flow.iterator_depth(latch)) else None
    return (
        type(cursor) is Cursor and not cursor.sequence.is_uniform and interval_of(cursor.sequence.length())[1] > _SHORT
    )


class _Short(Exception):
    """The loop is known to end after a few steps."""


class _Again(Exception):
    """More has to be carried."""


class _Loop:
    """Its carries are whether it goes on, the count of its steps, and then the leaves of its variables."""

    def __init__(self, machine: Looping, frame: UsersFrame, latch: int, slot: int | None, count: Any, is_first: bool):
        self.machine, self.frame, self.latch, self.outside = machine, frame, latch, machine.heap
        self.slot, self.count, self.is_first = slot, count, is_first
        """For a `for`, where its iterator lies among the values, and how many items are left."""
        self.period = 1
        """How many of Python's steps make one. Buffers that change places are back in theirs after it."""
        self.runs = slot is None or interval_of(count)[0] > 0 or count is math.inf
        """It takes a step at least."""
        # A function may be given other types where it is called from another place.
        callers = tuple((each.code, each.position) for each in machine.frames if each.code is not frame.code)
        shared, self.findings = machine.findings[frame.code, latch], machine.findings[frame.code, latch, callers]
        self.findings.places = shared.places
        frame.hand_over_iterators()
        self.start = frame.path(latch + 1)
        # Where a step is certain, what is read only after the loop need not go into it.
        self.live = frame.flow.live[latch + (3 if slot is not None and self.runs else 1)]

    @classmethod
    def starting(cls, machine: Looping, frame: UsersFrame, latch: int, is_first: bool) -> "_Loop | None":
        if not (depth := frame.flow.iterator_depth(latch)):
            return cls(machine, frame, latch, None, math.inf, is_first)
        if type(cursor := frame.stack[-depth]) is not Cursor or not cursor.sequence.is_uniform:
            return None
        count = Shifted(machine, cursor.sequence, cursor.offset).length()
        if isinstance(count, Traced) and len(known := set(interval_of(count))) == 1:
            count = known.pop()
        is_short = type(count) is int and count <= (
            _SHORT if frame.flow.loops[latch].is_innermost else _SHORT_AROUND_LOOPS
        )
        return None if is_short else cls(machine, frame, latch, -depth, count, is_first)

    def trace(self) -> Callable[[], list[Path]]:
        """Returns the function that makes it part of the trace outside."""
        self.overlaps = self.machine.overlaps.copy()
        while True:
            try:
                return self._trace_period()
            except Aliased:
                if self.period == _LONGEST_PERIOD or (isinstance(self.count, int) and self.count <= self.period):
                    raise
                self.period += 1

    def _trace_period(self) -> Callable[[], list[Path]]:
        self._seed()
        for _ in range(_MOST_PASSES):
            going = True if self.runs else self.count > 0
            job = bodies.Job("a loop", [self._step], self._name, [going, 0, *self.starts], steps=self._trips())
            job.rules = PythonRules(self.machine, job.name, is_certain=self.runs)
            job.earlier = self.findings
            try:
                return self._emit(bodies.record_body(job))
            except _Again:
                continue
        refuse("the loop changes something new each time that it is traced.", "")

    def _name(self, at: int) -> str:
        names = zip(self.frame.decoded.names, self.plan, strict=False)
        return next((name for name, skeleton in names if skeleton == (at - 2,)), "variable")

    def _trips(self) -> int | None:
        return self.count // self.period if isinstance(self.count, int) else None

    def _at_head(self, values: Sequence[Any]) -> list[Any]:
        """Those that go into a step, but for the iterator."""
        count = len(self.frame.locals)
        found = [x if at >= count or self.live >> at & 1 else NULL for at, x in enumerate(values)]
        if self.slot is not None:
            found[self.slot] = None
        return found

    def _seed(self) -> None:
        """Guess that the numbers which the loop binds will change. A flag may well not, and Python branches on it."""
        merger, values = Merger(self.machine, self.outside, [self.outside] * 2), self._at_head(self.start.values)
        stored = self.frame.flow.loops[self.latch].stored
        guessed = {at for at, x in enumerate(values) if at in stored and _is_scalar(x) and type(x) is not bool}
        carried, others = self.machine.plans.get((self.frame.code, self.latch, self.period), (guessed, []))
        self.strides = {x: stride for x, stride in self.findings.strides.items() if x.holder in lineage(self.outside)}
        """By how much each counter grows in a step, if that is a constant. It is then known in and after the loop."""
        self.plan = [
            merger.leaf(x, ABSENT) if at in carried and is_number(x) and not self.outside.is_leaf(x) else Fixed(x)
            for at, x in enumerate(values)
        ]
        self.starts = merger.columns[0] + others

    # One pass.

    def _step(self, _: Any, arguments: list[Value]) -> list[Value]:
        machine, (_, counter, *leaves) = self.machine, arguments
        versions = list(map(version, leaves))
        machine.overlaps = self.overlaps.copy()  # An earlier pass took arrays for constants that are now carried.
        with machine.in_body() as heap:
            build = Builder(leaves, lambda value: entering(heap, value))
            with self._counting(counter, heap):
                back, exits, more = self._go_round(list(map(build, self.plan)), counter, heap)
            merger = self._merge(back, exits, heap)
            if any(len(now) != len(was) or any(map(operator.is_not, now, was)) for now, was in build.mutable()):
                raise Mismatch("the loop changes a container, and also binds its name anew.")
            if any(map(heap.is_shared, merger.copied)):
                raise Mismatch("the loop uses a container under two names, and binds one of them anew.")
            if build.mutable() and not self.runs:
                raise Mismatch("the loop binds a name to a new container, but may take no step.")
            going = more if back.flag is True else back.flag if more is True else back.flag & more
        self.bindings = [
            Binding(None, None, end) if at >= self.inside else Binding(start, x, end, version(heap.current(x)) != old)
            for at, ((start, end), x, old) in enumerate(zip(merger.pairs, leaves, versions, strict=True))
        ]
        return [going, counter + self.period, *merger.columns[1]]

    @contextlib.contextmanager
    def _counting(self, counter: Traced, heap: BodyHeap) -> Iterator[None]:
        machine, trips = self.machine, self._trips()
        most = (
            math.inf if self.count is math.inf else interval_of(self.count)[1] if trips is None else trips * self.period
        )
        narrow(counter, 0, min(most, 2**62) - (1 if trips is None else self.period))
        with machine.using(self.outside):
            starts = {each: each.count for each, stride in self.strides.items() if stride is not None}
        steady = {each: heap.adopt(start) + self.strides[each] * counter for each, start in starts.items()}
        for each, count in steady.items():
            each.count = count
        machine.bounds.append(most if trips is None else trips)
        try:
            with machine.stepping(heap) as stepped:
                yield
        finally:
            machine.bounds.pop()
        lists = [] if self.slot is None else self.start.values[self.slot].sequence.containers()
        if any(each.target is x for each in stepped for x in lists):
            refuse("the loop appends to the list that it goes through.", "")
        known, self.strides = self.strides, {each: x for each, x in self.strides.items() if each in stepped}
        for each, grown in stepped.items():
            if each in steady and difference(each.count, steady[each]) != self.period * known[each]:  # type: ignore[operator]
                self.strides[each] = None
            elif each not in known:
                self.strides[each] = None if grown is None or grown % self.period else grown // self.period
        self.findings.strides = self.strides
        if self.strides != known:
            raise _Again

    def _go_round(self, values: list[Any], counter: Traced, heap: BodyHeap) -> tuple[Path, list[Path], Any]:
        """The path that comes back to the latch, those that leave, and whether there is an item for another step."""
        machine, frame, trips, more = self.machine, self.frame, self._trips(), True
        if self.slot is not None:
            cursor = self.start.values[self.slot]
            rest = Shifted(machine, Shifted(machine, cursor.sequence, cursor.offset), counter)
            values[self.slot] = cursor.fork(sequence=rest, offset=0, ahead=self.period if trips else 1)
            if self.count is not math.inf:
                more = counter + self.period < (heap.adopt(self.count) if trips is None else trips * self.period)
        paths = [Path(self.latch, values)]
        for _ in range(self.period):
            paths[0] = paths[0]._replace(position=self.latch + 1)
            paths = machine.advance(frame, paths, frame.flow.ranks[self.latch])
            if paths[0].position != self.latch:
                raise _Short
        return paths[0], paths[1:], more

    def _merge(self, back: Path, exits: list[Path], heap: BodyHeap) -> Merger:
        """Raises `_Again` unless the carries were the right ones."""
        merger, frame, head = Merger(self.machine, self.outside, [self.outside, heap]), self.frame, self.latch + 1
        starts, ends = self._at_head(self.start.values), self._at_head(back.values)
        if self.is_first and any(
            a is None and not (b is None or type(b) is Optional) for a, b in zip(starts, ends, strict=True)
        ):
            raise Mismatch("a variable is None only in the loop's first step.")
        plan = merger.path(starts, ends, frame, head)
        self.inside = len(merger.pairs)
        """How many leaves go into a step. The others only come out of the last."""
        moved = [end for _, end in merger.pairs if owner(heap, end) is not None]
        if moved and all(map(heap.is_shared, moved)) and plan != self.plan and self.period < _LONGEST_PERIOD:
            raise Aliased("the loop's arrays change places.")

        self.leaving = [(each.position, merger.path(None, each.values, frame, each.position)) for each in exits]
        flags = [(False, each.flag) for each in exits]
        if self.count is not math.inf:
            values = list(back.values)
            values[self.slot] = None  # type: ignore[index]
            self.leaving.append((self.latch + 1, merger.path(None, values, frame, head) if self.runs else plan))
            flags.append((True, back.flag))
        self.flags = [merger.merge(*pair) for pair in flags] if len(flags) > 1 else [Fixed(True)]
        is_settled = plan == self.plan and len(self.starts) == len(merger.pairs)
        starts = list(merger.columns[0])
        for at in range(self.inside, len(starts)) if is_settled else ():
            starts[at] = self.starts[at] if _may_start(self.starts[at], starts[at]) else starts[at]
            is_settled &= starts[at] is self.starts[at]
        self.plan, self.starts = plan, starts
        if not any(type(each) is Built for each in plan):
            carried = {at for at, each in enumerate(plan) if type(each) is Leaf}
            self.machine.plans[self.frame.code, self.latch, self.period] = carried, self.starts[self.inside :]
        if not is_settled:
            raise _Again
        return merger

    # The primitive.

    def _emit(self, recording: bodies.Recording) -> Callable[[], list[Path]]:
        machine, (body,), trips = self.machine, recording.tapes, self._trips()
        if not self.leaving:
            refuse("the loop never ends.", "")
        if not self.runs and any(containers_in(held.start) for held in recording.held):
            raise Mismatch("the loop stores a new container, but may take no step.")
        sharing = machine.sharing(recording, 0, self.bindings)
        if sharing.changes_layout:  # It may do so only once, or be back after a period.
            raise (Mismatch if self.is_first else Aliased)("a step changes the order in memory of an array.")
        starts = [owner(self.outside, x) for x in sharing.overwritten]
        if self.is_first and any(x is not None and self.outside.is_shared(x) for x in starts):
            raise Mismatch("the loop writes into the array with which a variable starts, and binds that anew.")
        if trips is not None and _is_small_and_constant(body, [*recording.carries, *recording.constants], trips):
            raise _Short
        if is_counted := trips is not None and len(self.leaving) == 1:
            results = Loop(body, recording.carries, [], recording.constants, trips or 0, False).run()
        else:
            operands = (*recording.carries, *recording.constants)
            if self.slot is None and _ends_soon(body, operands, len(recording.carries)):
                raise _Short
            machine.structure.has_choices |= self.slot is None or len(self.leaving) > 1
            test = tapes.retrace(lambda *values: [values[0]], body.input_types)
            results = while_loop(*operands, test=test, body=body, carried=len(recording.carries))

        def commit() -> list[Path]:
            steps = self.period * (trips or 0)
            ends = {each: each.count + x * steps for each, x in self.strides.items() if x and is_counted}
            values = recording.finish(results)[2:]
            for each, end in ends.items():
                each.count = end
            machine.note_sharing([sharing], [*values, *recording.stored], may_be_skipped=not self.runs)
            build = Builder(values)
            paths = [
                Path(at, list(map(build, each)), build(flag))
                for (at, each), flag in zip(self.leaving, self.flags, strict=True)
            ]
            if self.count is not math.inf:
                cursor = self.start.values[self.slot]  # type: ignore[index]
                rest = (
                    cursor.fork(sequence=Steps(machine, 0, 0, 1))
                    if trips is None
                    else cursor.fork(offset=cursor.offset + trips * self.period)
                )
                paths[-1].values[self.slot] = rest  # type: ignore[index]
            return paths

        return commit


def _may_start(old: Value, new: Value) -> bool:
    """Whether the blank that a pass started with serves in place of the one that it asks for.

    A Python number may widen in a later pass, so it does not replace a wider type: the two would alternate for ever.
    """
    first, second = type_of(old), type_of(new)
    is_wider = second.weak and not first.shape and common_dtype(first, second) == first.dtype
    return (first == second or is_wider) and bool(np.shape(old) or old == new)


def _is_scalar(value: Any) -> bool:
    return is_number(value) and (type(value) in (Symbol, Size) or Form.of(value).scalar)


def _is_small_and_constant(body: Tape, operands: Sequence[Value], trips: int) -> bool:
    """Unrolled, it is worked out in the trace, and its numbers stay Python's."""
    if any(
        isinstance(x, Wrapper) and not (isinstance(x, Traced) and x.recorder.is_constant(x.index)) for x in operands
    ):
        return False
    return trips * _work(body) <= _MOST_CONSTANT_WORK and not any(map(acts, body.nodes))


def _work(tape: Tape) -> float:
    """How many operations it runs."""
    steps = (math.inf if node.primitive is while_loop else node.params.get("length", 1) for node in tape.nodes)
    return sum(
        1 + sum(count * _work(each) for each in subtapes(node)) for count, node in zip(steps, tape.nodes, strict=True)
    )


def _ends_soon(body: Tape, operands: Sequence[Value], carried: int) -> bool:
    """Whether constants alone decide that a `while` takes few steps. Unrolled, its numbers then stay Python's."""
    needed, body = {0}, tapes.silenced(body)
    while not (read := tapes.inputs_read(body, sorted(at for at in needed if at < carried))) <= needed:
        needed |= read
    inputs = sorted(needed)
    part = tapes.section(body, [body.inputs[at] for at in inputs], [body.outputs[at] for at in inputs if at < carried])
    values = [operands[at] for at in inputs]
    if any(isinstance(x, Wrapper) for x in values) or any(
        node.primitive.name in ("while", "scan") or acts(node) for node in part.nodes
    ):
        return False
    try:
        with recording_on(None), np.errstate(all="ignore"):
            for _ in range(_SHORT):
                values[: len(part.outputs)] = part.replay(list(map(np.asarray, values)))
                if not values[0]:
                    return True
    except (CompileError, ArithmeticError, LookupError, ValueError):
        return True
    return False
