"""Traces the body of a loop, or the branches of a `cond`, with the state that they write made into carries.

A body is first traced under `Variable`s, as `compile` does, which shows all that it does to them. That tape is right
if it updates them, or if no gradient passes through it. Otherwise, and always inside a transform, the body is traced
above them: they become operands of the loop, and its own rules differentiate it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.boundaries import is_numeric, leaving
from bibun.autodiff.graph import Node, leaves
from bibun.autodiff.nesting import layout_of
from bibun.autodiff.variable import Variable
from bibun.capture.bodies.aliases import Aliased, Aliasing, Rebinding
from bibun.capture.bodies.nesting import BodyHeap, WritesGradient, lineage
from bibun.capture.bodies.slots import (
    Held,
    PathCondition,
    Place,
    Slot,
    are_alike,
    as_flag,
    carried_in,
    containers_in,
    described,
    filled,
    is_gradient,
    is_unchanged,
    outline_of,
)
from bibun.capture.forms import BRANCHES, STEPS, Form, Unsettled, answer_as_eager
from bibun.capture.heap.overlay import Heap, place_path
from bibun.capture.heap.unions import TAG, Union, mark, tag_of, tagged, tagged_like
from bibun.capture.heap.values import ATOMS, is_varying
from bibun.capture.interpreter.bytecode import IS_SUPPORTED
from bibun.capture.interpreter.calls import Interpreter, running_interpreter
from bibun.capture.interpreter.operands import Interpreted
from bibun.control import tapes
from bibun.control.dependence import may_reach
from bibun.custom.callbacks import Callback
from bibun.ops import levels, path_conditions
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import ArrayType, Value, Wrapper, snapshot, type_of, zeros
from bibun.ops.recording import running_trace
from bibun.ops.shaping import as_dtype
from bibun.ops.views import Mutable, family, memory_of
from bibun.tape.tape import Tape, subtapes
from bibun.tape.tracing import Trace, Traced, refuse, tracing, user_site
from bibun.trees import flatten, items_of, tree_map

_MOST_PASSES = 32

Call = Callable[[Sequence[Any], list[Value]], Sequence[Value]]
"""Runs the user's code, given the job's operands and its arguments, and returns the leaves of its results."""


class Rules:
    """Those of `scan`, `while_loop` and `cond`, which pass values. Each check raises if the body breaks a rule."""

    lifts = False
    """A computed Variable is a value like any other, which the body may write into."""
    is_certain = False
    """The body runs once at least."""

    def form(self, value: Value) -> Form:
        return Form.of(value)

    def flag(self, value: Any, other: Any, trace: Trace) -> Any:
        """What is carried for a slot's value, given what the slot holds at another time."""
        return value

    def converted(self, value: Value, dtype: np.dtype) -> Value:
        return as_dtype(value, dtype)

    def check_operands(self, values: Sequence[Value]) -> None: ...
    def check_containers(self, slots: Sequence[Held], copies: list[Any], is_changed: bool, heap: BodyHeap) -> None: ...
    def check_roots(self, roots: Sequence[Node]) -> None: ...
    def check_passed(self, values: Sequence[Value]) -> None: ...
    def check_join(self, first: Form, second: Form, joined: Form, *, under: bool) -> None: ...


@dataclass
class Job:
    name: str
    calls: list[Call]
    """One for a loop, whose first results are its next carries. Two for a branch."""
    result_name: Callable[[int], str]
    carries: Sequence[Value] = ()
    arrays: Sequence[Value] = ()
    steps: int | None = None
    """Of a loop, where known."""
    has_stepped: bool = False
    """A step of the loop has run apart from it, so the arrays that a step makes have no other names."""
    operands: Sequence[Any] = ()
    """Trees from outside, which the calls get as the body's own."""
    gather: Callable[[], Sequence[Sequence[Value]]] | None = None
    """Gives each call's results once all have run, where that is when they are known."""
    rules: Rules = field(default_factory=Rules)
    known: dict[Any, tuple[Heap, Place]] = field(default_factory=dict)
    """The places that earlier traces of the same code have set, each with the heap that holds its owner.

    Finding them takes a pass, and without this the passes would double with each level of nesting.
    """


class _Run(NamedTuple):
    """What one call of the user's code left."""

    results: list[Value]
    arrays: dict[int, Traced]
    """The stand-ins, by the ids of their arrays."""
    slots: list[Any]
    """The values of the held slots."""
    nodes: range
    aliasing: Aliasing
    present: int
    """The order of a graph's node that was made as the call began."""


@dataclass
class Recording:
    """Tapes that take the carries, the state, the slices and the constants, and give the state after the carries."""

    tapes: list[Tape]
    carries: list[Value]
    """With the state after them, and then the tags of those that are unions."""
    arrays: list[Value]
    constants: list[Value]
    forms: list[Form]
    """Of the tapes' outputs, but for the tags, which come last."""
    carried: int
    """How many carries are the user's."""
    under: bool
    interpreter: Interpreter
    written: list[Value] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    aliasing: Aliasing = field(default_factory=Aliasing)
    ends: Sequence[Form] = ()
    """Of the outputs too, with the types that they may have once the loop or branch is over."""

    def finish(self, results: Sequence[Value], looped: bool = True, ran: bool = True) -> list[Value]:
        """Store the state among a primitive's results, and return the rest as the user would have had them."""
        if not self.under:
            # A primitive wraps every result, even one that no derivative reaches, such as a counter.
            flags = [isinstance(x, Wrapper) and x.level >= 0 for x in (*self.carries, *self.arrays, *self.constants)]
            found = [may_reach(tape, flags, len(self.carries) * looped) for tape in self.tapes]
            results = [x if any(live) else stop_gradient(x) for x, *live in zip(results, *found, strict=True)]
        values = [form.dress(x, as_variable=self.under) for form, x in zip(self.forms, results, strict=False)]
        tags = iter(results[len(values) :])
        for at in (at for at, form in enumerate(self.forms) if form.is_union):
            values[at] = tagged(values[at], self.ends[at].kinds, next(tags))
        rest = iter(values[self.carried :])
        for array in self.written:
            self.interpreter.set_item(array, ..., next(rest))
        state = (self.aliasing.kept.get(at, x) for at, x in enumerate(rest))
        for held in self.held:
            value = filled(held.outline, state)
            if ran:
                held.slot.store(self.interpreter.heap, value)
        self.separate_callbacks()
        return [*values[: self.carried], *rest]

    def separate_callbacks(self) -> None:
        """Users' code that the tapes call back may read and change any state, so they run in a segment of their own."""
        if self.interpreter.heap.can_cut() and any(map(_calls_back, self.tapes)):
            self.interpreter.heap.flush(None)


def _calls_back(tape: Tape) -> bool:
    return any(isinstance(node.primitive, Callback) or any(map(_calls_back, subtapes(node))) for node in tape.nodes)


def record_body(job: Job) -> Recording:
    recording = _record(job)
    if job.steps is None:  # Which steps are the last is not known.
        recording.aliasing.require_none(job.name)
    recording.separate_callbacks()
    return recording


def _record(job: Job) -> Recording:
    if (interpreter := running_interpreter()) is None:
        interpreter = Interpreter(Heap())
        if IS_SUPPORTED:  # Otherwise the body runs natively, and its changes to state happen once, as under `vmap`.
            return interpreter.run(lambda: _record(job))
    lifts = job.rules.lifts
    if levels.innermost() <= 0:
        first = _Tracer(job, interpreter, under=True)
        try:
            recording = first.settle()
            if first.updates or not first.differentiable:
                return recording
            lifts |= first.lifts
        except WritesGradient:
            if first.updates:
                raise
            lifts = True
    return _Tracer(job, interpreter, under=False, lifts=lifts).settle()


class _Tracer:
    """Traces a job until it finds no more slots that are rebound, and the forms of what is carried stay as they are."""

    def __init__(self, job: Job, interpreter: Interpreter, *, under: bool, lifts: bool = False) -> None:
        self.job, self.interpreter, self.under, self.looped = job, interpreter, under, len(job.calls) == 1
        self.rules = job.rules
        self.outside = interpreter.heap
        self.arrays: dict[int, Value] = {}
        """The arrays from outside that the code has used, by id."""
        self.carry_forms = list(map(self.rules.form, job.carries))
        self.held: dict[Any, tuple[Held, list[Form]]] = {}
        self.lifts = lifts
        self._outer_trace = running_trace()
        self._joined: set[int] = set()
        """The ids of the arrays whose views the body takes again, since it uses several and writes into one."""
        self._written: set[int] = set()
        """The ids of those arrays that the last run wrote into."""
        self.updates = False
        """The code writes to a Variable's data or gradient."""
        self.differentiable = False
        """A result has a graph that leads out of the body."""

    def settle(self) -> Recording:
        heaps = list(lineage(self.outside))
        for holder, place in self.job.known.values():
            if holder in heaps:
                self.outside.reach(place.owner, holder)
                if carried_in(start := self._tree(self.outside.get(place.read, place.owner, place.key))):
                    self._carry(place, start)
        for _ in range(_MOST_PASSES):
            with tracing(under_variables=self.under) as trace:
                recording = self._attempt(trace)
            if recording is not None:
                return recording
        refuse(f"{self.job.name} sets something new each time that it is traced.", "Keep its state in the carry.")

    def _attempt(self, trace: Trace) -> Recording | None:
        job, count, rules = self.job, len(self.job.carries), self.rules
        slices = [Form.of(x)._replace(type=ArrayType(x.shape[1:], x.dtype), scalar=x.ndim == 1) for x in job.arrays]
        forms = [*self.carry_forms, *slices, *(form for _, each in self.held.values() for form in each)]
        arguments = [trace.argument(form.strong) for form in forms]
        given = dict(zip([x.index for x in arguments], [*job.carries, *job.arrays], strict=False))
        if not self.looped:  # What a branch carries is what lay in front of it.
            starts = carried_in(*(held.start for held, _ in self.held.values()))
            for x, start in zip(arguments[count + len(slices) :], starts, strict=True):
                if Form.of(start).scalar:
                    trace.inherit_interval(x.index, start)
        answer_as_eager(trace, given, [x.index for x in arguments[:count]])
        tags = {at: trace.argument(TAG) for at, form in enumerate(forms) if form.is_union}
        entries: dict[int, Traced] = {}
        twins: list[Traced] = []  # Their layouts are kept by id, so they must stay alive.
        seen: set[int] = set()

        def stand_in(array: Value) -> Traced:
            form = Form.of(self.arrays.setdefault(key := id(array), array))
            if key not in entries:
                entries[key] = entry = trace.argument(form.strong)
                if form.scalar:  # Any other may be written into.
                    trace.inherit_interval(entry.index, array)
                given[entry.index], trace.layouts.given[entry.index] = array, functools.partial(layout_of, array)
                trace.sources[entry.index] = functools.partial(self._contents, key, seen)
            twins.append(twin := form.dress(entries[key], as_variable=False))
            trace.layouts.of_twins[id(twin)] = functools.partial(memory_of, array)
            return twin

        trace.layouts.given |= {index: functools.partial(layout_of, x) for index, x in given.items()}
        known, runs = len(self.held), []
        heaps = [BodyHeap(job.name, self.outside, stand_in, self.under, self.lifts, self._joined) for _ in job.calls]
        for call, heap in zip(job.calls, heaps, strict=True):
            dressed = [form.dress(x, as_variable=self.under) for form, x in zip(forms, arguments, strict=True)]
            for at, tag in tags.items():
                mark(dressed[at], Union(forms[at].kinds, tag))
            runs.append(self._run(trace, call, dressed, heap, entries))
            if len(self.held) > known:
                return None
        for at, results in enumerate(job.gather() if job.gather else ()):
            self._note_graphs(results, heaps[at], runs[at].present)
            runs[at] = runs[at]._replace(results=[self._taken(trace, x) for x in results])

        # The outputs are the carries, the arrays written, the held slots' values, then the other results.
        written = [key for key, x in entries.items() if any(run.arrays.get(key, x).index != x.index for run in runs)]
        if not seen.isdisjoint(written):
            refuse(
                f"{job.name} writes into an array whose contents Python also reads, which it can do only once.",
                "Use the array without if, int, float or np.asarray; np.where and bb.cond make choices.",
            )
        names = [f"{job.name}'s {job.result_name(at)}" for at in range(len(runs[0].results))]
        names[count:count] = ["an array"] * len(written) + self._check_outlines([run.slots for run in runs])
        outputs = [
            [
                *results[:count],
                *(arrays.get(key, entries[key]) for key in written),
                *carried_in(*slots),
                *results[count:],
            ]
            for results, arrays, slots, *_ in runs
        ]
        starts = [*job.carries, *(self.arrays[key] for key in written)]
        starts += carried_in(*(held.start for held, _ in self.held.values()))
        before = [*forms[:count], *(rules.form(self.arrays[key]) for key in written), *forms[count + len(slices) :]]
        rules.check_passed([*starts, *(given.get(_index(x), x) for each in outputs for x in each)])
        last = list(map(rules.form, outputs[-1]))
        others, places = (before, STEPS) if self.looped else (list(map(rules.form, outputs[0])), BRANCHES)
        after = list(last)
        for at, (other, name) in enumerate(zip(others, names, strict=False)):
            after[at] = other.join(last[at], name, places)
            rules.check_join(other, last[at], after[at], under=self.under)
        self.differentiable |= rules.lifts and any(form.graph for form in after)
        if self.looped and after[: len(before)] != before and self._widen(after, len(written)):
            return None

        trace.layouts.of_twins.clear()
        # All is settled. Each call's part of the trace becomes a tape, and all take the same inputs.
        ends = [
            [trace.index_of(self._operand(x, form.type.dtype)) for x, form in zip(each, after, strict=True)]
            for each in outputs
        ]
        for indices, each in zip(ends, outputs, strict=True):
            indices += [trace.index_of(tag_of(x)) for x, form in zip(each, after, strict=True) if form.is_union]
        whole = trace.finish([])
        state = [*arguments[:count], *(entries[key] for key in written), *arguments[count + len(slices) :]]
        leading = [x.index for x in (*state, *tags.values(), *arguments[count : count + len(slices)])]
        outer = {x.index: self.arrays[key] for key, x in entries.items() if key not in written}
        outer |= dict(zip(whole.inputs[len(trace.inputs) :], trace.captured, strict=True))
        effects = [[index for index in tapes.effects(whole) if index in run.nodes] for run in runs]
        needed = tapes.ancestors(whole, [index for each in (*ends, *effects) for index in each])
        read = [index for index in outer if index in needed]
        if self._join_views([self.arrays[key] for key in written], [*(outer[index] for index in read)]):
            return None
        if self.looped:
            after[len(before) :] = [form._replace(type=form.strong, scalar=False) for form in after[len(before) :]]
        rules.check_operands([*starts, *(outer[index] for index in read)])
        carries = [self._operand(x, form.type.dtype) for x, form in zip(starts, before, strict=True)]
        carries += [tag_of(x) for x, form in zip(starts, before, strict=True) if form.is_union]
        return Recording(
            [tapes.tidied(tapes.section(whole, [*leading, *read], *each)) for each in zip(ends, effects, strict=True)],
            carries,
            [self._operand(x, x.dtype) for x in job.arrays],
            [self._operand(outer[index], outer[index].dtype) for index in read],
            after,
            count,
            self.under,
            self.interpreter,
            [self.arrays[key] for key in written],
            [held for held, _ in self.held.values()],
            runs[0].aliasing.join(runs[-1].aliasing),
            last if rules.is_certain else after,
        )

    def _run(self, trace: Trace, call: Call, dressed: list[Value], heap: BodyHeap, entries: dict[int, Traced]) -> _Run:
        job, start, present = self.job, len(trace.nodes), Node(None, {}, ()).order
        count = len(job.carries) + len(job.arrays)
        rest = iter(dressed[count:])
        before = [(x, _value(x).index) for x in dressed[count:]]
        entered = [filled(outline_of(held.start), rest) for held, _ in self.held.values()]
        copies = containers_in(entered)[1:]
        made = [tuple(map(id, items_of(x))) for x in copies]
        with self.interpreter.using(heap):
            for (held, _), value in zip(self.held.values(), entered, strict=True):
                held.slot.preset(heap, value)
            results = list(call([self._adopted(heap, each) for each in job.operands], dressed[:count]))
            places = [held for held, _ in self.held.values()]
            slots = [self.rules.flag(self._tree(held.slot.get(heap)), held.start, trace) for held in places]
            rebound = self._rebound(heap)
            is_changed = made != [tuple(map(id, items_of(x))) for x in copies]
            self.rules.check_containers(places, copies, is_changed, heap)
        changed = {id(x) for key, x in heap.arrays.items() if x.index != entries[key].index}
        self._written = {key for key, x in heap.arrays.items() if id(x) in changed}
        for slot, value in rebound:
            if not changed.isdisjoint(map(id, carried_in(value))):
                problem = f"{job.name} binds {slot.path} to an array that it also writes into. Bind a copy."
                raise Aliased(problem, user_site())
        for state in heap.variables:
            outer = heap.outer(state.twin)
            is_written = id(state.data) in changed if self.under else not _is_same(state.data, outer._value)
            is_written |= id(heap.arrays.get(id(outer._value))) in changed
            if is_written and self.under and not outer.requires_grad and heap.is_plain_result(outer):
                self.lifts = True
            else:
                self._note_update(is_written)
        self._note_graphs([*results, *carried_in(*slots)], heap, present)
        results = [self._taken(trace, x) for x in results]
        overwritten = {id(x) for x, index in before if _value(x).index != index}
        aliasing = self._aliasing(entered, slots, overwritten, heap)
        if overwritten:
            aliasing.require_none(job.name)  # A write would reach only one of the names.
        slots = [filled(outline_of(value), (self._taken(trace, x) for x in carried_in(value))) for value in slots]
        self._hold(rebound, heap)
        return _Run(results, heap.arrays, slots, range(start, len(trace.nodes)), aliasing, present)

    def _note_graphs(self, results: Sequence[Value], heap: BodyHeap, present: int) -> None:
        roots = [x._node for x in results if isinstance(x, Variable) and x._node]
        captured = {state.node for state in heap.variables}
        self.rules.check_roots([x for x in roots if x.order < present and x not in captured])
        self.differentiable |= any(leaf.order > present or leaf in captured for leaf in leaves(roots))

    def _aliasing(self, entered: list[Any], left: list[Any], overwritten: set[int], heap: BodyHeap) -> Aliasing:
        bindings = []
        for (held, _), old, new in zip(self.held.values(), entered, left, strict=True):
            pairs = itertools.zip_longest(carried_in(held.start), carried_in(old))
            for after in carried_in(new):
                start, before = next(pairs, (None, None))
                before = None if id(before) in overwritten else before
                bindings.append(Rebinding(held.slot.path, start, before, after if held.slot.keeps_identity else None))
        return Aliasing.of(bindings, heap)

    def _adopted(self, heap: BodyHeap, operand: Any) -> Any:
        """A branch looks for the Variables among its operands natively, and so gets a copy of a tree that has any."""
        if any(isinstance(leaf, Variable) for leaf in flatten(operand)[0]):
            return tree_map(heap.adopt, operand)
        return operand if type(operand) is Interpreted else heap.adopt(self.interpreter.original(operand))

    def _tree(self, value: Any) -> Any:
        """A slot's value, with no symbol or shared container in it."""
        if is_varying(value) and is_numeric(value.value):
            return self.interpreter.heap.lift(value)
        prepared = self.interpreter.prepare(value, lift=True, for_engine=True)
        return tree_map(lambda leaf: leaf.function if type(leaf) is Interpreted else leaf, prepared)

    def _rebound(self, heap: BodyHeap) -> list[tuple[Slot, Any]]:
        """The slots that the code has set, with their new values."""
        found: list[tuple[Slot, Any]] = []
        for owner, key, read, effect in heap.writes():
            template = effect._replace(arguments=heap.outer(effect.arguments[:-1]))
            place = Place(heap.outer(owner), heap.outer(key), place_path(read, heap.path(owner), key), read, template)
            found.append((place, self._tree(effect.arguments[-1])))
        for state in heap.variables:
            twin, path = state.twin, heap.path(state.twin)
            if twin._node is not state.node:
                raise WritesGradient(
                    f"{self.job.name} cannot follow a change to the graph of a Variable that it captures. "
                    "Pass the Variable in and return it, or write to its .data.",
                    user_site(),
                )
            if twin._value is not state.data:
                found.append((Slot(heap.outer(twin), "data", f"{path}.data"), twin.data))
            if state.has_new_grad:
                found.append((Slot(heap.outer(twin), "_grad", f"{path}.grad"), twin._grad))
        return found

    def _contents(self, key: int, seen: set[int]) -> np.ndarray | None:
        """Python may read a captured array in a body wherever it may outside."""
        seen.add(key)
        x = self.arrays[key]
        return x.recorder.contents(x.index) if isinstance(x, Traced) else None if isinstance(x, Wrapper) else x.copy()

    def _taken(self, trace: Trace, x: Value) -> Value:
        return tagged_like(snapshot(x if self.under or not isinstance(x, Variable) else leaving(x, trace.level)), x)

    def _hold(self, rebound: list[tuple[Slot, Any]], heap: BodyHeap) -> None:
        for slot, value in rebound:
            self._note_update(type(slot) is Slot)
            if (key := (id(slot.owner), slot.key)) not in self.held:
                start = self._start(slot, value, heap)
                if type(slot) is Place and is_unchanged(start, value):
                    continue
                if type(slot) is Place:
                    start = self.rules.flag(start, value, self._outer_trace)
                self._check_start(slot, start)
                if type(slot) is Place and type(slot.key) in ATOMS and carried_in(start):
                    holders = (each for each in lineage(self.outside) if not each.is_shared(slot.owner))
                    self.job.known[key] = (next(holders, None) or list(lineage(self.outside))[-1], slot)
                self._carry(slot, start)
            start = self.held[key][0].start
            if is_gradient(slot) and any(x is not None and path_conditions.of(x) is not True for x in (start, value)):
                self._carry(PathCondition(slot.owner, "condition", slot.path), as_flag(path_conditions.of(start)))

    def _check_start(self, slot: Slot, start: Any) -> None:
        """A carry is a copy, so only a step apart from the loop can write into the array with which a slot starts."""
        for array in carried_in(start):
            is_seen = self.outside.is_shared(array) or (isinstance(array, Mutable) and len(family(array)) > 1)
            if (is_seen or not self.job.has_stepped) and id(array) in self._written:
                raise Unsettled(f"{user_site()}: {self.job.name} writes into {slot.path} and rebinds it. Do only one.")

    def _carry(self, slot: Slot, start: Any) -> None:
        self.held.setdefault(
            (id(slot.owner), slot.key), (Held(slot, start), list(map(self.rules.form, carried_in(start))))
        )

    def _start(self, slot: Slot, later: Any, heap: BodyHeap) -> Any:
        """The value with which a body that sets a slot starts. Zeros stand for a gradient that cannot matter."""
        if isinstance(slot, Place):
            return self._tree(self.outside.get(slot.read, slot.owner, slot.key))
        if not is_gradient(slot):
            return slot.owner.data
        unread = not heap.has_read_grad(heap.adopt(slot.owner))
        blank = None if later is None else Variable(zeros(slot.owner), requires_grad=False)
        return blank if self.job.steps == 0 or (unread and self.job.steps) else slot.owner.grad

    def _check_outlines(self, runs: list[list[Any]]) -> list[str]:
        """Refuse slots whose values differ in more than their arrays. Returns a name for each of those arrays."""
        names = []
        for (held, _), *values in zip(self.held.values(), *runs, strict=True):
            held.outline = outline_of(values[-1])
            other, places = (held.start, STEPS) if self.looped else (values[0], BRANCHES)
            if not are_alike(outline_of(other), held.outline):
                error = Unsettled(
                    f"{user_site()}: in {self.job.name}, {held.slot.path} is {described(other)} {places[0]} but "
                    f"{described(values[-1])} {places[1]}. Make it an array of one shape in both, such as zeros."
                )
                error.is_grad = is_gradient(held.slot)
                raise error
            names += [held.slot.path] * len(carried_in(values[-1]))
        return names

    def _widen(self, forms: list[Form], written: int) -> bool:
        count, earlier = len(self.carry_forms), [self.carry_forms, *(each for _, each in self.held.values())]
        rest = iter([*forms[:count], *forms[count + written :]])
        wider = [[next(rest) for _ in each] for each in earlier]
        changed = wider != earlier
        for each, new in zip(earlier, wider, strict=True):
            each[:] = new
        return changed

    def _join_views(self, written: list[Value], read: list[Value]) -> bool:
        """Whether some have turned out to share memory."""
        known = len(self._joined)
        shared = [x for x in written if any(other is not x and _share_memory(x, other) for other in (*written, *read))]
        for array in shared:
            if isinstance(array, np.ndarray) and self._outer_trace is not None:
                array = self.outside.promote(array, self._outer_trace.lift(np.False_))
            if isinstance(array, Mutable):
                self._joined.add(id(family(array)[0]))
        if shared and len(self._joined) == known:
            refuse(
                f"{self.job.name} writes a {type_of(shared[0])} that shares memory with another that it uses.",
                "Capture only the whole array and take views of it inside the body, or copy one of the two.",
            )
        return bool(shared)

    def _operand(self, x: Value, dtype: np.dtype) -> Value:
        return self.rules.converted(_value(x) if self.under else x, dtype)

    def _note_update(self, is_update: bool) -> None:
        self.updates |= is_update
        if is_update and not self.under:
            refuse(
                f"inside a transform, {self.job.name} cannot change the .data or .grad of a Variable that it captures.",
                "Keep the changing values in the carry, or in plain arrays.",
            )


def _index(x: Value) -> int:
    return x.index if isinstance(x, Traced) else -1


def _value(x: Value) -> Value:
    return x._value if isinstance(x, Variable) else x


def _is_same(data: Value, earlier: Value) -> bool:
    return data.index == earlier.index if isinstance(data, Traced) else data.tobytes() == earlier.tobytes()


def _share_memory(a: Value, b: Value) -> bool:
    if isinstance(a, Mutable) and isinstance(b, Mutable):
        return family(a)[0] is family(b)[0]
    return isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and np.may_share_memory(a, b)
