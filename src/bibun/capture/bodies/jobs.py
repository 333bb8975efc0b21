"""What the tracer of a body is given, and what it gives back."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.capture.bodies.aliases import Aliasing, Binding
from bibun.capture.bodies.identities import identify
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.bodies.slots import Held, Place, filled
from bibun.capture.forms import Form
from bibun.capture.heap.overlay import Heap
from bibun.capture.heap.unions import tagged
from bibun.capture.heap.values import is_users_variable
from bibun.capture.interpreter.calls import Interpreter
from bibun.control.dependence import may_reach
from bibun.control.tapes import ancestors
from bibun.custom.callbacks import Callback
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Value, Wrapper
from bibun.ops.shaping import as_dtype
from bibun.tape.tape import Tape, argument, pick, subtapes
from bibun.tape.tracing import Trace

Call = Callable[[Sequence[Any], list[Value]], Sequence[Value]]
"""Runs the user's code, given the job's operands and its arguments, and returns the leaves of its results."""


class Rules:
    """Those of `scan`, `while_loop` and `cond`, which pass values. Each check raises if the body breaks a rule."""

    passes_objects = False
    """The carries and results are the very arrays that the code has, and it may write into a computed Variable."""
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
    def check_recording(self, recording: "Recording") -> None: ...
    def check_join(self, first: Form, second: Form, joined: Form, *, under: bool) -> None: ...


@dataclass
class Findings:
    """What earlier traces of the same code have found.

    Each finding takes a pass. An inner body is traced in each pass of an outer one, so without these the passes would
    multiply with each level of nesting.
    """

    places: dict[Any, tuple[Heap, Place]] = field(default_factory=dict)
    """Those that the code sets, each with the heap that holds its owner."""
    numbers: dict[tuple, list[Form]] = field(default_factory=dict)
    """By the forms with which a loop's numbers started, those to which they widened."""
    strides: dict[Any, int | None] = field(default_factory=dict)
    """How many items a step of a Python loop appends to each list, where that is a constant."""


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
    earlier: Findings = field(default_factory=Findings)

    @property
    def is_loop(self) -> bool:
        return len(self.calls) == 1


@dataclass
class Recording:
    """A tape for each of the job's calls. It takes `carries`, a row of each of `arrays`, and `constants`.

    Its outputs, and a loop's carries, are in this order:

        the job's carries
        the arrays from outside that the code writes into
        the arrays and numbers in the slots that it rebinds
        the identities of the outputs that are `identified`
        the other results
        the tags of the outputs that are unions
    """

    tapes: list[Tape]
    carries: list[Value]
    arrays: list[Value]
    constants: list[Value]
    forms: list[Form]
    """Of the outputs, but for the identities and the tags."""
    ends: Sequence[Form]
    """The same, with the types that they may have once the loop or branch is over."""
    carried: int
    """How many carries are the job's."""
    written: list[Value]
    held: list[Held]
    identified: list[int]
    """Positions in `forms`."""
    rebindings: list[tuple[BodyHeap, list[Binding]]]
    """For each call, its heap and what it does to each array and number in the slots."""
    aliasing: Aliasing
    passes_objects: bool
    under: bool
    interpreter: Interpreter
    on_stored: Callable[[list[Value]], None] | None = None
    """`finish` calls it with `stored`."""
    stored: list[Value] = field(default_factory=list)
    """The arrays and numbers that `finish` has put in the slots."""

    def finish(self, results: Sequence[Value], looped: bool = True, ran: bool = True) -> list[Value]:
        """Store the state among a primitive's results, and return the rest as the user would have had them."""
        heap, first = self.interpreter.heap, self.carried + len(self.written)
        last = first + len(self.rebindings[0][1])
        values = self._dressed(results if self.under else self._without_idle_graphs(results, looped), last)
        self._note_bypasses(values, range(len(values)) if self.passes_objects else range(first, last), last)
        for array, value in zip(self.written, values[self.carried :], strict=False):
            self.interpreter.set_item(array, ..., value)
        if ran:
            self.stored = [self.aliasing.kept.get(at, x) for at, x in enumerate(values[first:last])]
            rest = iter(self.stored)
            for held in self.held:
                held.slot.store(heap, filled(held.outline, rest))
            if self.on_stored:
                self.on_stored(self.stored)
        self.separate_callbacks()
        return [*values[: self.carried], *values[last:]]

    def _without_idle_graphs(self, results: Sequence[Value], looped: bool) -> list[Value]:
        """A primitive wraps every result, even one that no derivative reaches, such as a counter."""
        flags = [isinstance(x, Wrapper) and x.level >= 0 for x in (*self.carries, *self.arrays, *self.constants)]
        found = [may_reach(tape, flags, len(self.carries) * looped) for tape in self.tapes]
        return [x if any(live) else stop_gradient(x) for x, *live in zip(results, *found, strict=True)]

    def _note_bypasses(self, values: list[Value], objects: range, first_identity: int) -> None:
        """To the graph, results come side by side. Within a step one may have been computed from another."""
        graphs = {at: x for at, x in enumerate(values) if is_users_variable(x) and x.creator is not None}
        if self.under or len(graphs) < 2:
            return
        outputs = {at: at + len(self.identified) * (at >= first_identity) for at in graphs}
        for at, variable in graphs.items():
            sources = [_may_compute_from(tape, outputs[at]) for tape in self.tapes]
            others = (x for x in graphs if x != at and x in objects and any(outputs[x] in found for found in sources))
            variable._node.bypasses = [weakref.ref(graphs[each]) for each in others]

    def _dressed(self, results: Sequence[Value], first_identity: int) -> list[Value]:
        """A value for each of `forms`, with its identity or its tag."""
        results, span = list(results), slice(first_identity, first_identity + len(self.identified))
        identities, results[span] = results[span], []
        values = [form.dress(x, as_variable=self.under) for form, x in zip(self.forms, results, strict=False)]
        for at, identity in zip(self.identified, identities, strict=True):
            identify(self.interpreter.heap, values[at], identity)
        tags = iter(results[len(values) :])
        for at in (at for at, form in enumerate(self.forms) if form.is_union):
            values[at] = tagged(values[at], self.ends[at].kinds, next(tags))
        return values

    def separate_callbacks(self) -> None:
        """Users' code that the tapes call back may read and change any state, so they run in a segment of their own."""
        if self.interpreter.heap.can_cut() and any(map(_calls_back, self.tapes)):
            self.interpreter.heap.flush(None)


def _may_compute_from(tape: Tape, output: int) -> set[int]:
    """The outputs that this one may depend on. One that is only handed on may have any earlier step's value."""
    read = ancestors(tape, [tape.outputs[output]])
    return {at for at, x in enumerate(tape.outputs) if x in read or tape.nodes[x].primitive in (argument, pick)}


def _calls_back(tape: Tape) -> bool:
    return any(isinstance(node.primitive, Callback) or any(map(_calls_back, subtapes(node))) for node in tape.nodes)
