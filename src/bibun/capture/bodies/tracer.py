"""Traces the body of a loop, or the branches of a `cond`, with the state that they write made into carries.

A body is first traced under `Variable`s, as `compile` does, which shows all that it does to them. That tape is right
if it updates them, or if no gradient passes through it. Otherwise, and always inside a transform, the body is traced
above them: they become operands of the loop, and its own rules differentiate it.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.boundaries import is_numeric, leaving
from bibun.autodiff.graph import Node, leaves
from bibun.autodiff.variable import Variable
from bibun.capture.bodies.aliases import Aliased, Aliasing, Binding
from bibun.capture.bodies.arguments import Arguments
from bibun.capture.bodies.identities import identify, identity_of, renumbered
from bibun.capture.bodies.jobs import Call, Job, Recording
from bibun.capture.bodies.nesting import BodyHeap, WritesGradient, lineage, version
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
from bibun.capture.forms import BRANCHES, STEPS, Form, Unsettled
from bibun.capture.heap.overlay import Heap, place_path
from bibun.capture.heap.unions import tag_of, tagged_like
from bibun.capture.heap.values import ATOMS, is_varying
from bibun.capture.interpreter.bytecode import IS_SUPPORTED
from bibun.capture.interpreter.calls import Interpreter, running_interpreter
from bibun.capture.interpreter.operands import Interpreted
from bibun.control import tapes
from bibun.ops import levels, path_conditions
from bibun.ops.primitive import Value, snapshot, type_of, zeros
from bibun.ops.recording import running_trace
from bibun.ops.views import Mutable, family
from bibun.tape.tracing import Trace, Traced, refuse, tracing, user_site
from bibun.trees import flatten, items_of, tree_map

_MOST_PASSES = 32


class _Run(NamedTuple):
    """What one call of the user's code left."""

    heap: BodyHeap
    results: list[Value]
    slots: list[Any]
    """The values of the held slots."""
    bindings: list[Binding]
    """For each array and number in those."""
    aliasing: Aliasing
    nodes: range
    began: int
    """The `order` of a graph's node that was made as the call began."""


class _Signature(NamedTuple):
    """A body's outputs. The first are the state that it changes, for which it has inputs too."""

    starts: list[Value]
    """The state in front of the loop or branch."""
    before: list[Form]
    """Of the state, as a call begins."""
    outputs: list[list[Value]]
    """For each call."""
    after: list[Form]
    written: dict[int, Value]
    """By id, the arrays from outside that are among the state."""


def record_body(job: Job) -> Recording:
    recording = _record(job)
    job.rules.check_recording(recording)
    if job.steps is None:  # Which steps are the last is not known.
        recording.aliasing.require_none(job.name)
    if recording.held and not job.rules.passes_objects:
        recording.on_stored = recording.interpreter.follow_rebindings(job, recording)
    recording.separate_callbacks()
    return recording


def _record(job: Job) -> Recording:
    if (interpreter := running_interpreter()) is None:
        interpreter = Interpreter(Heap())
        if IS_SUPPORTED:  # Otherwise the body runs natively, and its changes to state happen once, as under `vmap`.
            return interpreter.run(lambda: _record(job))
    lifts = job.rules.passes_objects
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
        self.job, self.rules, self.interpreter, self.under = job, job.rules, interpreter, under
        self.outside = interpreter.heap
        self.carry_forms = list(map(self.rules.form, job.carries))
        self.held: dict[Any, Held] = {}
        """By owner and key, the slots that the code has been seen to rebind."""
        self.lifts = lifts
        """Variables that the function has computed get stand-ins too, so that the body can write into them."""
        self._outer_trace = running_trace()
        self._joined: set[int] = set()
        """The ids of the arrays whose views the body takes again, since it uses several and writes into one."""
        self.updates = False
        """The code writes to a Variable's data or gradient."""
        self.differentiable = False
        """A result has a graph that leads out of the body."""

    def settle(self) -> Recording:
        heaps = list(lineage(self.outside))
        for holder, place in self.job.earlier.places.values():
            if holder in heaps:
                self.outside.reach(place.owner, holder)
                if carried_in(start := self._tree(self.outside.get(place.read, place.owner, place.key))):
                    self._carry(place, start)
        key = self._numbers_key()
        if (wider := self.job.earlier.numbers.get(key)) is not None:
            self._set_forms(wider[at] if form.scalar else form for at, form in enumerate(self._forms()))
        for _ in range(_MOST_PASSES):
            with tracing(under_variables=self.under) as trace:
                recording = self._attempt(trace)
            if recording is not None:
                if self.job.is_loop and len(key) == len(self._forms()) + 1:
                    self.job.earlier.numbers[key] = self._forms()
                return recording
        refuse(f"{self.job.name} sets something new each time that it is traced.", "Keep its state in the carry.")

    def _attempt(self, trace: Trace) -> Recording | None:
        """One pass. It gives None if it has learnt something that the next must start from."""
        job, held = self.job, list(self.held.values())
        slot_forms, slot_starts = [x for each in held for x in each.forms], carried_in(*(each.start for each in held))
        arguments = Arguments(trace, job, self.carry_forms, slot_forms, slot_starts)
        keeps_identity = [each.slot.keeps_identity for each in held for _ in each.forms]
        arguments.add_identities(self._identified(self.carry_forms), self._identified(slot_forms, keeps_identity))
        if (runs := self._run_all(trace, arguments)) is None:
            return None

        written, count = self._written_arrays(arguments, runs), len(job.carries)
        names = [f"{job.name}'s {job.result_name(at)}" for at in range(len(runs[0].results))]
        names[count:count] = ["an array"] * len(written) + self._check_outlines([run.slots for run in runs])
        outputs = [
            [
                *run.results[:count],
                *(run.heap.arrays.get(key, arguments.entries[key]) for key in written),
                *carried_in(*run.slots),
                *run.results[count:],
            ]
            for run in runs
        ]
        starts = [*job.carries, *written.values(), *slot_starts]
        before = [*self.carry_forms, *map(self.rules.form, written.values()), *slot_forms]
        self.rules.check_passed([*starts, *(arguments.given.get(_index(x), x) for each in outputs for x in each)])
        after = self._joined_forms(before, outputs, names)
        self.differentiable |= self.rules.passes_objects and any(form.graph for form in after)
        if job.is_loop and after[: len(before)] != before and self._widen(after, len(written)):
            return None
        return self._as_tapes(trace, arguments, runs, _Signature(starts, before, outputs, after, written))

    def _identified(self, forms: Sequence[Form], keeps_identity: Sequence[bool] | None = None) -> list[int]:
        """The positions of those that have an identity beside them. By default they are the job's own values."""
        if not self.outside.identities.are_kept:
            return []
        flags = [self.rules.passes_objects] * len(forms) if keeps_identity is None else keeps_identity
        return [at for at, (form, flag) in enumerate(zip(forms, flags, strict=True)) if flag and not form.scalar]

    def _run_all(self, trace: Trace, arguments: Arguments) -> list[_Run] | None:
        """None once a call has rebound a slot that was not held."""
        job, known, runs = self.job, len(self.held), []
        for call in job.calls:
            heap = BodyHeap(job.name, self.outside, arguments.stand_in, self.under, self.lifts, self._joined)
            runs.append(self._run(trace, call, heap, arguments))
            if len(self.held) > known:
                return None
        for at, results in enumerate(job.gather() if job.gather else ()):
            self._note_graphs(results, runs[at].heap, runs[at].began)
            runs[at] = runs[at]._replace(results=[self._taken(trace, runs[at].heap, x) for x in results])
        return runs

    def _written_arrays(self, arguments: Arguments, runs: list[_Run]) -> dict[int, Value]:
        """By id, the arrays from outside that some run has written into."""
        written = {
            key: arguments.outer[key]
            for key, entry in arguments.entries.items()
            if any(run.heap.arrays.get(key, entry).index != entry.index for run in runs)
        }
        if not arguments.read_by_python.isdisjoint(written):
            refuse(
                f"{self.job.name} writes into an array whose contents Python also reads, which it can do only once.",
                "Use the array without if, int, float or np.asarray; np.where and bb.cond make choices.",
            )
        return written

    def _joined_forms(self, before: list[Form], outputs: list[list[Value]], names: list[str]) -> list[Form]:
        """One form for each output, which holds before and after a step, or in both branches."""
        rules = self.rules
        joined = list(map(rules.form, outputs[-1]))
        others, places = (before, STEPS) if self.job.is_loop else (list(map(rules.form, outputs[0])), BRANCHES)
        for at, (other, last, name) in enumerate(zip(others, joined, names, strict=False)):
            joined[at] = other.join(last, name, places)
            rules.check_join(other, last, joined[at], under=self.under)
        return joined

    # The tapes.

    def _as_tapes(self, trace: Trace, arguments: Arguments, runs: list[_Run], found: _Signature) -> Recording | None:
        """Each run's part of the trace becomes a tape, and all take the same inputs."""
        job, (starts, before, outputs, after, written) = self.job, found
        trace.layouts.of_twins.clear()
        keeps_identity = [self.rules.passes_objects] * len(after)
        own = [*[False] * len(written), *(x.slot.keeps_identity for x in self.held.values() for _ in x.forms)]
        keeps_identity[len(job.carries) : len(before)] = own
        identified = self._identified([*before, *after[len(before) :]], keeps_identity)
        ends = [self._ends(trace, run.heap, each, found, identified) for run, each in zip(runs, outputs, strict=True)]

        whole = trace.finish([])
        state = [*arguments.carries, *(arguments.entries[key] for key in written), *arguments.slots]
        leading = [x.index for x in (*state, *arguments.identities.values(), *arguments.tags.values(), *arguments.rows)]
        outer = {x.index: arguments.outer[key] for key, x in arguments.entries.items() if key not in written}
        outer |= dict(zip(whole.inputs[len(trace.inputs) :], trace.captured, strict=True))
        effects = [[index for index in tapes.effects(whole) if index in run.nodes] for run in runs]
        needed = tapes.ancestors(whole, [index for each in (*ends, *effects) for index in each])
        read = {index: x for index, x in outer.items() if index in needed}
        if self._join_views(list(written.values()), list(read.values())):
            return None

        if job.is_loop:  # Its other results are stacked.
            after[len(before) :] = [form._replace(type=form.strong, scalar=False) for form in after[len(before) :]]
        self.rules.check_operands([*starts, *read.values()])
        carries = [self._operand(x, form.type.dtype) for x, form in zip(starts, before, strict=True)]
        carries += [identity_of(self.outside, starts[at]) for at in identified if at < len(starts)]
        carries += [tag_of(x) for x, form in zip(starts, before, strict=True) if form.is_union]
        return Recording(
            [tapes.tidied(tapes.section(whole, [*leading, *read], *each)) for each in zip(ends, effects, strict=True)],
            carries,
            arrays=[self._operand(x, x.dtype) for x in job.arrays],
            constants=[self._operand(x, x.dtype) for x in read.values()],
            forms=after,
            ends=list(map(self.rules.form, outputs[-1])) if self.rules.is_certain else after,
            carried=len(job.carries),
            written=list(written.values()),
            held=list(self.held.values()),
            identified=identified,
            rebindings=[(run.heap, run.bindings) for run in runs],
            aliasing=runs[0].aliasing.join(runs[-1].aliasing),
            passes_objects=self.rules.passes_objects,
            under=self.under,
            interpreter=self.interpreter,
        )

    def _ends(
        self, trace: Trace, heap: BodyHeap, outputs: list[Value], found: _Signature, identified: list[int]
    ) -> list[int]:
        """The nodes of one tape's outputs, in the order that `Recording` gives."""
        pairs = list(zip(outputs, found.after, strict=True))
        ends = [trace.index_of(self._operand(x, form.type.dtype)) for x, form in pairs]
        identities = [identity_of(heap, outputs[at]) for at in identified]
        at = len(found.before)
        ends[at:at] = map(trace.index_of, renumbered(heap, identities) if self.job.is_loop else identities)
        return ends + [trace.index_of(tag_of(x)) for x, form in pairs if form.is_union]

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

    # One call of the user's code.

    def _run(self, trace: Trace, call: Call, heap: BodyHeap, arguments: Arguments) -> _Run:
        job, held, dressed = self.job, list(self.held.values()), arguments.dressed(heap, self.under)
        first_node, began, count = len(trace.nodes), Node(None, {}, ()).order, len(job.carries) + len(job.arrays)
        rest, versions = iter(dressed[count:]), {id(x): version(x) for x in dressed[count:]}
        entered = [filled(outline_of(each.start), rest) for each in held]
        copies = containers_in(entered)[1:]
        contents = [tuple(map(id, items_of(x))) for x in copies]
        with self.interpreter.using(heap):
            for each, value in zip(held, entered, strict=True):
                each.slot.preset(heap, value)
            results = list(call([self._adopted(heap, each) for each in job.operands], dressed[:count]))
            slots = [self.rules.flag(self._tree(each.slot.get(heap)), each.start, trace) for each in held]
            rebound = self._rebound(heap)
            is_changed = contents != [tuple(map(id, items_of(x))) for x in copies]
            self.rules.check_containers(held, copies, is_changed, heap)
        written = {key: x for key, x in heap.arrays.items() if x.index != arguments.entries[key].index}
        self._note_writes(heap, set(map(id, written.values())), rebound)
        self._note_graphs([*results, *carried_in(*slots)], heap, began)
        results = [self._taken(trace, heap, x) for x in results]
        overwritten = {id(x) for x in dressed[count:] if version(heap.current(x)) != versions[id(x)]}
        bindings = [x for each in zip(held, entered, slots, strict=True) for x in _bindings(*each, overwritten)]
        aliasing = Aliasing.of(bindings, heap)
        if overwritten:
            aliasing.require_none(job.name)  # A write would reach only one of the names.
        slots = [filled(outline_of(x), (self._taken(trace, heap, y) for y in carried_in(x))) for x in slots]
        self._hold(rebound, heap, written)
        return _Run(heap, results, slots, bindings, aliasing, range(first_node, len(trace.nodes)), began)

    def _note_writes(self, heap: BodyHeap, changed: set[int], rebound: list[tuple[Slot, Any]]) -> None:
        """`changed` has the ids of the stand-ins that the code has written into."""
        for slot, value in rebound:
            if not changed.isdisjoint(map(id, carried_in(value))):
                problem = f"{self.job.name} binds {slot.path} to an array that it also writes into. Bind a copy."
                raise Aliased(problem, user_site())
        for state in heap.variables:
            outer = heap.outer(state.twin)
            is_written = id(state.data) in changed if self.under else not _is_same(state.data, outer._value)
            is_written |= id(heap.arrays.get(id(outer._value))) in changed
            if is_written and self.under and not outer.requires_grad and heap.is_plain_result(outer):
                self.lifts = True
            else:
                self._note_update(is_written)

    def _note_update(self, is_update: bool) -> None:
        self.updates |= is_update
        if is_update and not self.under:
            refuse(
                f"inside a transform, {self.job.name} cannot change the .data or .grad of a Variable that it captures.",
                "Keep the changing values in the carry, or in plain arrays.",
            )

    def _note_graphs(self, results: Sequence[Value], heap: BodyHeap, began: int) -> None:
        roots = [x._node for x in results if isinstance(x, Variable) and x._node]
        captured = {state.node for state in heap.variables}
        self.rules.check_roots([x for x in roots if x.order < began and x not in captured])
        self.differentiable |= any(leaf.order > began or leaf in captured for leaf in leaves(roots))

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

    def _taken(self, trace: Trace, heap: BodyHeap, x: Value) -> Value:
        """An output as it is now, whatever the code goes on to write into it."""
        copy = snapshot(x if self.under or not isinstance(x, Variable) else leaving(x, trace.level))
        if heap.identities.are_kept:
            identify(heap, copy, identity_of(heap, x))
        return tagged_like(copy, x)

    # The slots that are carried.

    def _hold(self, rebound: list[tuple[Slot, Any]], heap: BodyHeap, written: dict[int, Traced]) -> None:
        for slot, value in rebound:
            self._note_update(type(slot) is Slot)
            if (key := (id(slot.owner), slot.key)) not in self.held:
                start = self._start(slot, value, heap)
                if type(slot) is Place and is_unchanged(start, value):
                    continue
                if type(slot) is Place:
                    start = self.rules.flag(start, value, self._outer_trace)
                self._check_start(slot, start, written)
                if type(slot) is Place and type(slot.key) in ATOMS and carried_in(start):
                    holders = (each for each in lineage(self.outside) if not each.is_shared(slot.owner))
                    self.job.earlier.places[key] = (next(holders, None) or list(lineage(self.outside))[-1], slot)
                self._carry(slot, start)
            start = self.held[key].start
            if is_gradient(slot) and any(x is not None and path_conditions.of(x) is not True for x in (start, value)):
                self._carry(PathCondition(slot.owner, "condition", slot.path), as_flag(path_conditions.of(start)))

    def _check_start(self, slot: Slot, start: Any, written: dict[int, Traced]) -> None:
        """A carry is a copy, so only a step apart from the loop can write into the array with which a slot starts."""
        for array in carried_in(start):
            is_seen = self.outside.is_shared(array) or (isinstance(array, Mutable) and len(family(array)) > 1)
            if (is_seen or not self.job.has_stepped) and id(array) in written:
                raise Unsettled(f"{user_site()}: {self.job.name} writes into {slot.path} and rebinds it. Do only one.")

    def _carry(self, slot: Slot, start: Any) -> None:
        self.held.setdefault(
            (id(slot.owner), slot.key), Held(slot, start, list(map(self.rules.form, carried_in(start))))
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
        for held, *values in zip(self.held.values(), *runs, strict=True):
            held.outline = outline_of(values[-1])
            other, places = (held.start, STEPS) if self.job.is_loop else (values[0], BRANCHES)
            if not are_alike(outline_of(other), held.outline):
                error = Unsettled(
                    f"{user_site()}: in {self.job.name}, {held.slot.path} is {described(other)} {places[0]} but "
                    f"{described(values[-1])} {places[1]}. Make it an array of one shape in both, such as zeros."
                )
                error.is_grad = is_gradient(held.slot)
                raise error
            names += [held.slot.path] * len(carried_in(values[-1]))
        return names

    # The forms of what is carried: the job's carries, and then the slots' values.

    def _forms(self) -> list[Form]:
        return [*self.carry_forms, *(form for held in self.held.values() for form in held.forms)]

    def _set_forms(self, forms: Iterable[Form]) -> None:
        rest = iter(list(forms))
        for each in (self.carry_forms, *(held.forms for held in self.held.values())):
            each[:] = [next(rest) for _ in each]

    def _numbers_key(self) -> tuple:
        return self.under, *(form.scalar and form for form in self._forms())

    def _widen(self, after: list[Form], written: int) -> bool:
        """Whether any has changed."""
        count, before = len(self.carry_forms), self._forms()
        self._set_forms([*after[:count], *after[count + written :]])
        return self._forms() != before


def _bindings(held: Held, entered: Any, left: Any, overwritten: set[int]) -> list[Binding]:
    """For each array and number that a call has left in a slot."""
    ends = carried_in(left)
    if not held.slot.keeps_identity:
        return [Binding(None, None, None)] * len(ends)
    found = itertools.islice(itertools.zip_longest(carried_in(held.start), carried_in(entered), ends), len(ends))
    return [Binding(start, before, after, id(before) in overwritten, held.slot.path) for start, before, after in found]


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
