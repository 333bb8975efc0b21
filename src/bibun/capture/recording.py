"""Records one call of a compiled function as a path of segments, and runs each as soon as it ends.

After a miss the call is interpreted again from its start. The segments that have already run are replayed: their reads
and unknown calls are answered from the call's log, so that nothing runs twice.
"""

import contextlib
import functools
import gc
import types
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.backends.guards import MISSING, Check
from bibun.capture.assumptions import Caution, Hints, Outgrown, Raises, SharesMemory, Structure
from bibun.capture.extents.listing import Listing
from bibun.capture.flow.overlaps import refuse_stale_reads
from bibun.capture.heap.guards import Guards, History, Source, refuse_to_replay
from bibun.capture.heap.twins import Computed, VariableTwin
from bibun.capture.heap.values import Unbuildable
from bibun.capture.interpreter.frames import Abort
from bibun.capture.interpreter.python_numbers import holds_huge
from bibun.capture.interpreter.tracebacks import users_part, with_frames
from bibun.capture.modes import errors_in_force, mode_checks
from bibun.capture.segments.gradients import join_graphs, refuse_outer_graphs
from bibun.capture.segments.linking import Linker
from bibun.capture.segments.observer import CuttingHeap
from bibun.capture.segments.outputs import Outputs
from bibun.capture.segments.plans import Plan
from bibun.capture.segments.segment import MISS, Cut, Segment, is_buffered_file
from bibun.ops import levels
from bibun.ops.recording import Retrace
from bibun.ops.sizes import NeedsSize
from bibun.ops.views import Mutable, family
from bibun.tape.tape import Node, acts, subtapes
from bibun.tape.tracing import (
    MOST_NODES,
    CompileError,
    NeedsRealCall,
    Trace,
    Traced,
    refuse,
    tracing,
    user_site,
)

MOST_CUTS = 10_000
MOST_RESTARTS = 32

SET_UP: Any = object()
"""What `record_call` returns, having done nothing, for a call that makes state and so will not be repeated."""


class Tree(Protocol):
    """Where a compiled function keeps what it has recorded."""

    history: History

    def add(self, parent: Segment | None, segment: Segment) -> None: ...
    def known_plan(self, plan: Plan) -> Plan: ...


class Restart(BaseException):
    """The segment has to be recorded again with these hints. It has had no effect."""

    def __init__(self, hints: Hints) -> None:
        self.hints = hints


def record_call(
    tree: Tree, function: Any, args: tuple, kwargs: dict[str, Any], path: list[Segment], log: list, hints: Hints
) -> Any:
    """Finish a call of which the segments in `path` have run."""
    hints = hints._replace(abandoned=dict(tree.history.abandoned))
    for _ in range(MOST_RESTARTS):
        try:
            with _without_collector(), tracing(under_variables=True) as trace:
                return Recorder(trace, tree, path, log, hints).run(function, args, kwargs)
        except Restart as restart:
            hints = restart.hints
        except BaseException as error:
            raise error.with_traceback(users_part(error.__traceback__))  # noqa: B904 - it is the same error.
    refuse_to_replay()


class Recorder(CuttingHeap):
    """One attempt to record a call. `tree`, `path` and `log` outlast it, and hold what has run.

    A recorder that runs nothing overrides `cut` and `finish`, and may override `may_be_exact`, `type_of_array` and
    `add_effect`.
    """

    interpreter: Listing

    def __init__(self, trace: Trace, tree: Tree, path: list[Segment], log: list, hints: Hints) -> None:
        super().__init__(trace, tree.history)
        self.tree, self.segments, self.log, self._new_hints = tree, path, log, hints
        self.interpreter = Listing(self)
        self._seen: dict[type, list] = {}
        """By type, the objects that the guards of later segments have met in this call."""
        self._stored: list[Variable] = []
        """Results with a graph that escaped at an earlier cut."""
        self._errors = errors_in_force()
        self._paused = levels.paused() >= 0
        trace.observer, trace.live = self, []

    def run(self, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        interpreter = self.interpreter
        try:
            self._begin({"args": args, "kwargs": kwargs})
            checks = mode_checks()
            if self.is_replaying:
                checks = [(row.function, row.expected) for row in self.segments[0].rows[: len(checks)]]
            for read, expected in checks:
                self.guards.read(read, [], "the mode").expect(Check.IS, expected)
            given = [self._adopt_input(source) for source in self.guards.inputs]
            return self.finish(interpreter.run(lambda: self._call(function, *given)))
        except BaseException as error:
            if self.may_be_exact(error):
                self.history.note_failure(self.shapes.lengths.failure or str(error))
                raise Restart(self._first_hints._replace(may_share=False)) from None
            if self._may_unroll(error):
                raise Restart(self._more_cautious()._replace(failure=str(error))) from None
            frames = interpreter.unwound[1] if interpreter.unwound[0] is error else []
            real = error.error if isinstance(error, Abort) else error
            context = real.__context__
            try:
                raise with_frames(real, frames)
            finally:  # Python would show the Abort as an earlier error.
                real.__context__ = None if isinstance(context, Abort) else context
        finally:  # These cycles would keep the arguments alive.
            self.trace.observer, self.shapes.lengths.is_open = None, False
            for part in (self.trace.layouts.given, self.trace.layouts.of_twins, self.trace.sources, vars(interpreter)):
                part.clear()
            for state in self.variables:
                state.twin._grad = state.grad = None  # type: ignore[assignment]
            vars(self).clear()

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        """If the function raises after a cut, or by its own `raise`, make its pending effects before the error leaves.

        Dropping them could keep a change but lose the `finally` that undoes it. Any other failure has no effect.
        """
        interpreter = self.interpreter
        interpreter.root = function.__code__ if type(function) is types.FunctionType else None
        try:
            return interpreter.call_unpacking(self.pin(function), args, kwargs)
        except Exception as error:
            is_final = not (isinstance(error, NeedsRealCall) or self._may_unroll(error) or self.shapes)
            if (self._count or error is interpreter.raised_by_user) and is_final:
                unwound = interpreter.unwound
                with contextlib.suppress(CompileError):
                    self.cut(tuple, (), {})
                interpreter.unwound = unwound
            raise

    def may_be_exact(self, error: BaseException) -> bool:
        """Whether it may have failed only because its shapes hold sizes, and has done nothing."""
        lengths = self.shapes.lengths
        is_restart = isinstance(error, Abort) and isinstance(error.error, Restart)
        is_possible = lengths.failure is not None or (bool(self.shapes) and lengths.is_open and not is_restart)
        return is_possible and isinstance(error, Exception | NeedsSize | Abort)

    def _may_unroll(self, error: BaseException) -> bool:
        """Whether it may have failed only because a native loop or branch has made its numbers traced."""
        interpreter = self.interpreter
        is_real = (
            error is interpreter.raised_by_user or isinstance(error, NeedsRealCall) or not isinstance(error, Exception)
        )
        return (
            interpreter.structure.is_native
            and not is_real
            and _unrolled_size(self.trace.nodes[self._first :]) < MOST_NODES
        )

    def _more_cautious(self) -> Hints:
        return self._with_caution(Caution.CUT if self.interpreter.structure.has_overlaps else Caution.UNROLLED)

    def _with_caution(self, caution: Caution) -> Hints:
        """The segment may then end elsewhere, and so has to find its joins anew."""
        return self.hints._replace(caution=caution, joins=(), carried=())

    def _adopt_input(self, source: Source) -> Any:
        source.supplied = True
        return self.share(source.value, source)

    def _begin(self, inputs: dict[str, Any]) -> None:
        """Start a segment: a replay of one that has run, with its hints and its guard's values, or a new one."""
        self.is_replaying = self._count < len(self.segments)
        if self.is_replaying:
            segment = self.segments[self._count]
            self.hints, self.guards = (
                segment.hints,
                Guards(inputs, 2 * self._count, self.log[2 * self._count], segment.rows),
            )
        else:
            self.hints, self.guards = self._new_hints, Guards(inputs, 2 * self._count)
            self._new_hints = self.hints._replace(varying=frozenset(), joins=(), carried=())
        self.joins, self.varying = self.hints.joins, set(self.hints.varying)
        self.interpreter.real_calls, self._first = self.hints.real_calls, len(self.trace.nodes)
        self.interpreter.caution, self.interpreter.structure = self.hints.caution, Structure()
        self.interpreter.has_huge, self.may_share = self.hints.has_huge, self.hints.may_share
        self.identities.are_kept, self.interpreter.abandoned_code = self.hints.keeps_identities, self.hints.abandoned
        self.interpreter.begin_segment()
        self._first_hints = self.hints
        self.flats, self.flat_starts, self._has_sliced = {}, {}, False
        self.forget()

    def can_slice(self, array: Any) -> bool:
        self._has_sliced |= (found := self.hints.may_slice and super().can_slice(array))
        return found

    def abandon(self, place: tuple[Any, int], reason: str) -> NoReturn:
        """Record the segment again, and all later ones, with no attempt to make this loop or branch native."""
        self.history.abandoned[place] = reason
        raise Abort(Restart(self.hints._replace(abandoned={**self.hints.abandoned, place: reason})))

    # Cuts.

    def cut(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.shapes:
            self.shapes.lengths.fail(f"the call of {self.interpreter.name_of(function)} at {user_site()} is a cut")
        if self.interpreter.failure is not None:
            return self._clean_up(function, args, kwargs)
        self._check_cut()
        outputs = Outputs(self, self.interpreter.overlaps, is_final=False)
        with self._building():
            outputs.add_effects()
            stored = [value for value, _ in outputs.built.values() if isinstance(value, Variable) and value.creator]
            handled = self.interpreter.handled[-1] if self.interpreter.handled else None
            call, lent, given_away = self._build_call(outputs, function, args, kwargs, handled)
        self._check_results(outputs)
        join_graphs(outputs, None)
        self._stored += stored
        for state in self.variables:
            state.twin._grad = None  # What only they hold need not be carried.
        escaped = [
            (value, name)
            for value, name in outputs.built.values()
            if not getattr(value, "is_scalar", False) or isinstance(value, Variable)
        ]
        live = self._live_arrays()
        carried = self._carried(live, escaped)
        if self.is_replaying:  # The recording may have held on to more, in the traceback of an exception.
            carried = list(self.hints.carried) if set(carried) <= set(self.hints.carried) else refuse_to_replay()
        outputs.arrays |= {f"c{node}": node for node in carried}
        if not self.is_replaying:
            names = [*call, *(name for _, name in escaped), *(f"c{node}" for node in carried)]
            cut = self._new_cut(function, args, kwargs)
            has_own_errors = errors_in_force() is not self._errors
            segment, values = self._link(outputs, f"({', '.join(names)},)", len(self.trace.nodes), cut, carried)
            self.log += [values, self.outside(cut.perform, self._execute(segment, values))]
            self.segments.append(segment)
            if not has_own_errors:  # The call may have been `np.seterr`.
                self._errors = errors_in_force()
        for array in lent:
            self.ownership.keep_if(array, self._finding(self._count, -4))
        for array in given_away:
            self.ownership.give_away(array)
        return self._resume([value for value, _ in escaped], carried, live)

    def _build_call(
        self, outputs: Outputs, function: Any, args: Sequence[Any], kwargs: dict[str, Any], handled: Any
    ) -> tuple[list[str], list[Mutable], list[Mutable]]:
        """Its parts; the call's own arrays that are only lent, as arguments; and those that objects now hold."""
        given = [*args, *kwargs.values()]
        callee, error = outputs.build(function), outputs.build(handled)
        outputs.listed(x for x in given if not isinstance(x, np.ndarray | Traced))
        given_away, outputs.reached = [family(x)[0] for x in outputs.reached], []
        call = [callee, outputs.listed(args), outputs.keywords(kwargs), error]
        passed = [(x, family(x)[0]) for x in outputs.reached]
        passed = [(x, whole) for x, whole in passed if not self.is_shared(whole) or whole in self.ownership]
        call.append(outputs.listed({id(x): x for pair in passed for x in pair}.values()))
        return call, [whole for _, whole in passed], given_away

    def _finding(self, cut: int, at: int) -> Source:
        """One of those that `Cut.perform` adds to the log, counted from the end."""
        entry = self.log[position := 2 * cut + 1]
        return Source(entry[at], f"what the call at {user_site()} keeps", position, len(entry) + at)

    def _check_cut(self) -> None:
        """What is wrong with this segment has to be found now. Once it has run, it cannot be recorded again."""
        interpreter = self.interpreter
        if self._count >= MOST_CUTS:
            refuse(
                f"the function has made {MOST_CUTS:,} calls and choices that native code cannot, which is the most.",
                "Use bb.while_loop, bb.cond and bb.random, or compile the body of its loop instead.",
            )
        if interpreter.overlaps.are_any(self):
            if interpreter.structure.has_overlaps:
                raise Abort(Restart(self._with_caution(Caution.CUT)))
            self._require_identities()
        if interpreter.awaits_backward and interpreter.structure.is_native:
            refuse(
                "a Variable is taken from a list that a loop has made into an array, before a cut.", "Stack the list."
            )

    def _new_cut(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Cut:
        """The unknown call, with the modes that the traced code has entered."""
        errors = np.geterr() if errors_in_force() is not self._errors else None
        if errors and not {"call", "log"}.isdisjoint(errors.values()):
            refuse("np.errstate cannot be given a callback in a compiled function.", "Enter it around the call.")
        modes = Cut.modes(levels.paused() >= 0 and not self._paused, errors)
        cut = Cut(self.interpreter.name_of(function), self.interpreter.users_frame(), user_site(), modes)
        cut.watched = [at for at, x in enumerate(args) if len(self.interpreter.overlaps.group(self, x)) > 1]
        opened = [x for x in (*args, *kwargs.values()) if is_buffered_file(x)]
        cut.uses_opened = any(x is entry[-2] for x in opened for entry in self.log[1::2])
        return cut

    def _check_results(self, outputs: Outputs) -> None:
        refuse_outer_graphs(self)
        with self._building():
            leaving = [value for value, _ in outputs.built.values()]
            self.interpreter.check_leaving(leaving, is_final=outputs.is_final)
            for value in leaving:
                if isinstance(value, Variable) and not value._spent:
                    self.interpreter.require_graph(value)

    def _require_identities(self) -> None:
        """Without them, arrays that may be one would leave the segment as two."""
        if not self.hints.keeps_identities:
            raise Abort(Restart(self.hints._replace(keeps_identities=True)))

    def _clean_up(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A `finally` or an `__exit__` runs after a failure, and may have to release what an earlier cut acquired."""
        failure = self.interpreter.failure
        parts = [function.__func__, function.__self__, *args] if hasattr(function, "__func__") else [function, *args]
        if self._count and isinstance(failure, Exception) and not kwargs:
            real = [source.value if (source := self.source(each)) else each for each in parts]
            with contextlib.suppress(Exception):
                self.outside(*real)
        raise Abort(failure)

    @contextlib.contextmanager
    def _building(self) -> Iterator[None]:
        self._is_building = True
        try:
            yield
        except Unbuildable as error:
            maker = self.interpreter.makers.get(id(error.value), (None, None))[1]
            if maker is None or maker in self.hints.real_calls:
                refuse(
                    f"a {type(error.value).__name__} that the function made cannot be returned, stored or passed to a "
                    "function that compile does not know.",
                    "Turn an iterator into a list first, or make the object outside.",
                )
            raise Abort(Restart(self.hints._replace(real_calls=self.hints.real_calls | {maker}))) from None
        finally:
            self._is_building = False

    def _live_arrays(self) -> list[Traced]:
        live = [array for reference in self.trace.live if (array := reference()) is not None]
        self.trace.live = [reference for reference in self.trace.live if reference() is not None]
        for array in live:
            if array._origin is None:
                family(array)  # Reshapes that NumPy would have copied stop being views.
        return live

    def _carried(self, live: list[Traced], escaped: list[tuple[Any, str]]) -> list[int]:
        """The nodes of the private arrays that outlive the cut. Any of them may be needed, on one path or another."""
        others = {*(id(value) for value, _ in escaped), *map(id, self.flats.values())}
        nodes = {x.index for x in live if x._origin is None and id(x) not in others and not self.is_shared(x)}
        return sorted(node for node in nodes if node not in self.constants and not self.trace.is_constant(node))

    def _resume(self, escaped: list[Any], carried: Sequence[int], live: list[Traced]) -> Any:
        """Start the next segment, and give the unknown call's result. All that was shared has to be read again.

        The log holds the call's five parts, the objects that escaped, the carried arrays, and what `Cut.perform` adds.
        """
        position, self._count = 2 * self._count + 1, self._count + 1
        built, trace = self.log[position], self.trace
        sources = [Source(value, "a value from before a cut", position, slot) for slot, value in enumerate(built)]
        joined = [self.arrays[position].twin for join in self.joins for position in join.regions]
        spent = set(map(id, self.flats.values()))
        trace.live = [reference for reference in trace.live if id(reference()) not in spent]
        self._begin({"log": self.log, "seen": self._seen})
        moved = {}
        for node, source in zip(carried, sources[5 + len(escaped) :], strict=False):
            moved[node] = trace.argument(trace.nodes[node].type._replace(weak=False)).index
            self.constants[moved[node]] = source
            trace.layouts.given[moved[node]] = functools.partial(trace.layouts.of, node)
        private = [x for x in live if x._origin is None and not self.is_shared(x)]
        for twin in joined:
            twin.unfollow()
        for position, array in enumerate(self.arrays):
            array.twin.index, array.is_read = array.start, False
            self.join(position)
        for each in private:
            each.index = moved.get(each.index, each.index)
        self.computed = [Computed(each.variable) for each in self.computed]
        for value, source in zip(escaped, sources[5:], strict=False):
            self._share_escaped(value, source)
        twins = {id(array.twin) for array in self.arrays}
        for view in live:
            if view._origin is not None and id(view) not in twins:
                view.rebind(view._origin.apply(view._origin.parent))
        for state in self.variables:
            self.read_variable(state)
        self.ownership.add_result(built[-2], self._finding(self._count - 1, -3))
        result, error = (self._read_outcome(source) for source in sources[-2:])
        if error is not None:
            raise error
        return result

    def _share_escaped(self, value: Any, source: Source) -> None:
        source.distinct = True
        if isinstance(value, Traced) and value._origin is None:
            value.index = self.trace.argument(self.trace.nodes[value.index].type._replace(weak=False)).index
            source.supplied = True
            self.add_array(value, source)
            return
        self.share(value, source)
        if isinstance(value, Variable) and value.creator is None:
            self.variables.append(VariableTwin(value))
        elif isinstance(value, Variable):
            self.computed.append(Computed(value))

    def _read_outcome(self, source: Source) -> Any:
        source.path, source.supplied = f"the result of the call at {user_site()}", True
        return self.adopt(self.guards.here(source))

    # The end of a segment.

    def finish(self, result: Any) -> Any:
        """The function has returned: end the last segment, and give what `run` is to return."""
        overlaps = self.interpreter.overlaps
        outputs = Outputs(self, overlaps, is_final=True)
        with self._building():
            name = outputs.build(result)
            outputs.add_effects()
        if overlaps.joins_any(self, [value for value, _ in outputs.built.values()]):
            self._require_identities()
        self._check_results(outputs)
        last = len(self.trace.nodes)
        with self._building():
            self.interpreter.run(lambda: join_graphs(outputs, self._stored))
        segment, values = self._link(outputs, name, last, None, ())
        self.shapes.lengths.is_open = False
        if not self._count and self._makes_state():
            return SET_UP
        return self._execute(segment, values)

    def _makes_state(self) -> bool:
        """Whether it fills a place that it found empty. A loop is worth compiling even for one call."""
        for owner, writes in self.written.items():
            for key, write in writes.items():
                old, new = self._loaded.get((owner, key), write), self.effects[write.position].arguments[-1]
                if (old is None or old is MISSING) and new is not None:
                    return not any(map(subtapes, self.trace.nodes))
        return False

    def _link(
        self, outputs: Outputs, result: str, last: int, cut: Cut | None, carried: Sequence[int]
    ) -> tuple[Segment, tuple]:
        """The segment whose tape ends in front of node `last`, and its guard's values on this call."""
        linker = Linker(self, outputs, self._first, last)
        hints = self.hints._replace(varying=frozenset(self.varying), carried=carried)
        joins = linker.joins_needed()
        if self.shapes and (joins or self.joins):
            self.shapes.lengths.fail("it writes into arrays that overlap")
        if not {frozenset(join.regions) for join in joins} <= {frozenset(join.regions) for join in self.joins}:
            again = hints._replace(may_slice=False, joins=()) if self._has_sliced else hints._replace(joins=joins)
            raise Abort(Restart(again))
        if self.interpreter.structure.is_native and not hints.has_huge and holds_huge(self.trace.nodes[self._first :]):
            raise Abort(Restart(self.hints._replace(has_huge=True)))
        if self.shapes and self.interpreter.has_caught:
            self.shapes.lengths.fail("the code handles an exception")
        run, plan = linker.link(result, self.tree.known_plan)
        if plan is not None:
            refuse_stale_reads(plan.tape)
            if any(map(acts, plan.tape.nodes)):
                self._require_one_run()
        sources = self.guards.sources
        segment = Segment(self.guards.rows(), [source.path for source in sources], run, plan, cut, hints)
        segment.array_types, segment.structure = linker.array_types, self.interpreter.structure
        if not self._count and cut is None and self._makes_state():
            self._keep(segment)
        return segment, tuple(source.value for source in sources)

    def _require_one_run(self) -> None:
        """A tape that prints or draws cannot be run again, so it must not rest on a guess that it may have to undo."""
        structure = self.interpreter.structure
        if structure.may_outgrow:
            refuse("a loop prints or draws, and may have to run twice to make room in a list.", "Bound its steps.")
        if structure.has_handlers:
            refuse("a loop prints or draws, and the code would handle an error in it.", "Narrow the try block.")
        if structure.may_raise or (structure.has_overlaps and self.hints.keeps_identities):
            raise Abort(Restart(self._with_caution(Caution.CUT)))

    def _execute(self, segment: Segment, values: tuple) -> Any:
        """The guard's values are at hand, and stand even if another thread has changed the state since."""
        try:
            result = self.outside(segment.run, values)
        except BaseException as error:  # It came from an earlier line, so no handler that is active now applies.
            is_assumed = isinstance(error, Exception if segment.structure.has_handlers else Retrace)
            if is_assumed and not _acts(segment) and (hints := self._assuming_less(error)) is not None:
                self.hints = hints
                raise Abort(Restart(hints)) from None
            if self._count and isinstance(error, Exception) and segment.can_repeat and not self.hints.stepwise:
                raise Abort(Restart(self.hints._replace(stepwise=True))) from None
            raise Abort(error) from None
        finally:
            self._keep(segment)
        if result is MISS:
            refuse("an array changed its shape or dtype in place while the function was traced.", "Bind a new array.")
        return result

    def _assuming_less(self, error: BaseException) -> Hints | None:
        """The hints for another trace, after native code has found a guess wrong. None if the error is real."""
        if isinstance(error, Raises) or (isinstance(error, SharesMemory) and self.interpreter.structure.has_overlaps):
            return self._with_caution(Caution.CUT)
        if isinstance(error, Outgrown):
            return self.hints._replace(room=8 * self.hints.room)
        return self._with_caution(Caution.UNROLLED)._replace(failure=str(error)) if self._may_unroll(error) else None

    def _keep(self, segment: Segment) -> None:
        """Add it to the tree, unless its run has just shown it to be wrong."""
        if self.shapes.lengths.failure is not None:  # A callback has met a size in its closure.
            return
        segment.link()
        if segment.plan is not None and segment.structure.is_native and not _acts(segment):
            segment.miss_on_retrace()
        is_outdated = (self.hints.caution, self.hints.room) != (segment.hints.caution, segment.hints.room)
        if not (self.hints.stepwise or is_outdated):
            self.tree.add(self.segments[-1] if self.segments else None, segment)


def _acts(segment: Segment) -> bool:
    """Whether it prints or draws, and so cannot be run again."""
    return segment.plan is not None and any(map(acts, segment.plan.tape.nodes))


def _unrolled_size(nodes: Sequence[Node]) -> int:
    return len(nodes) + sum(x.params.get("length", 1) * _unrolled_size(y.nodes) for x in nodes for y in subtapes(x))


@contextlib.contextmanager
def _without_collector() -> Iterator[None]:
    """A replay must find the same arrays alive at each cut, which would otherwise depend on when cycles are freed."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
