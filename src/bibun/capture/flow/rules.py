"""What a body must keep to if it is Python's own loop or branch, which passes on objects and not only values."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from bibun.autodiff.boundaries import is_numeric
from bibun.autodiff.graph import Node
from bibun.autodiff.variable import Variable
from bibun.capture.bodies.jobs import Recording, Rules
from bibun.capture.bodies.nesting import BodyHeap
from bibun.capture.bodies.slots import Held, containers_in
from bibun.capture.forms import Form, Unsettled
from bibun.capture.heap.unions import are_held_exactly, kinds_of
from bibun.capture.heap.values import is_users_variable
from bibun.capture.interpreter.python_numbers import require_exact, require_room
from bibun.control.dependence import may_reach
from bibun.control.tapes import ancestors
from bibun.ops import levels
from bibun.ops.elementwise import stop_gradient
from bibun.ops.primitive import Value, Wrapper, type_of
from bibun.ops.shaping import as_dtype
from bibun.tape.tracing import Trace, user_site


class PythonRules(Rules):
    passes_objects = True
    _has_uneven = False

    def __init__(self, machine: Any, name: str, *, is_certain: bool = False, may_cut: bool = False) -> None:
        self._machine, self._name, self.is_certain = machine, name, is_certain
        self._questions, self._is_outermost, self._may_cut = machine.questions, machine.nesting == 1, may_cut
        """A cut does all that Python would, so where one can be made, only a body that does so too is worth having."""

    def form(self, value: Value) -> Form:
        form = Form.of(value)
        return form._replace(kinds=kinds_of(value)) if form.scalar else form

    def flag(self, value: Any, other: Any, trace: Trace) -> Any:
        is_flag = type(value) is bool and is_numeric(other) and type_of(other)[:2] == ((), np.dtype(bool))
        return trace.lift(value) if is_flag else value

    def converted(self, value: Value, dtype: np.dtype) -> Value:
        if type(value) is int and dtype.kind in "fc" and float(value) != value:
            self._refuse(f"would have to round {value} to a float")
        require_exact(value, dtype)
        return as_dtype(value, dtype)

    def check_operands(self, values: Sequence[Value]) -> None:
        for value in values if self._is_outermost else ():
            require_room(value)

    def check_containers(self, slots: Sequence[Held], copies: list[Any], is_changed: bool, heap: BodyHeap) -> None:
        """A carried slot gets copies of its lists, dicts and dataclasses, so nothing else may have a name for them."""
        starts = [self._machine.original(x) for held in slots for x in containers_in(held.start)]
        left = [x for held in slots for x in containers_in(held.slot.get(heap))]
        is_kept = len({*map(id, left + copies)}) < len(left + copies)
        if is_changed or is_kept or any(map(heap.is_shared, starts + left)):
            paths = " or ".join(held.slot.path for held in slots if containers_in(held.start))
            self._refuse(f"binds {paths} anew, and its container may have two names")

    def check_roots(self, roots: Sequence[Node]) -> None:
        if not all(root.parents for root in roots):
            self._refuse("makes a Variable that has a gradient of its own")

    def check_passed(self, values: Sequence[Value]) -> None:
        """Under `no_grad` a primitive's results have no graph, but a value that Python only passes on keeps its own."""
        if any(isinstance(x, Variable) and x.requires_grad and x.level <= levels.paused() for x in values):
            self._refuse("may pass on a Variable that has a gradient, under no_grad")

    def check_recording(self, recording: Recording) -> None:
        """What `no_grad` computes from a Variable is a Variable, but a tape above them gives it as a plain array."""
        if recording.under or levels.innermost() <= 0:  # Outside a transform, a trace under them has seen to that.
            return
        operands = [*recording.carries, *recording.constants]
        for tape in recording.tapes:
            variables = {at for at, x in zip(tape.inputs, operands, strict=True) if is_users_variable(x)}
            paused = {
                at for at, x in enumerate(tape.nodes) if x.primitive is stop_gradient and x.operands[0] in variables
            }
            flags = [isinstance(x, Wrapper) and x.level >= 0 for x in operands]
            reached = may_reach(tape, flags, len(recording.carries) * (len(recording.tapes) == 1)) if paused else ()
            idle = [x for x, flag in zip(tape.outputs, reached, strict=False) if not flag]
            if paused & ancestors(tape, [x for x in idle if tape.nodes[x].type.dtype.kind in "fc"]):
                self._refuse("computes a Variable under no_grad, inside a transform")

    def check_join(self, first: Form, second: Form, joined: Form, *, under: bool) -> None:
        if joined.was_scalar:
            self._refuse("turns an array with no axes into a number")
        if not joined.scalar and first.type != second.type:
            self._refuse("turns a number into an array with no axes")
        if self._may_cut and (first.scalar != second.scalar or not are_held_exactly([first.type, second.type])):
            self._refuse("has sides that give different types")
        # Where there is a graph, its path conditions tell at run time whether Python would have had it.
        is_uneven = under and (first.variable, first.graph) != (second.variable, second.graph)
        self._has_uneven |= is_uneven
        if (is_uneven and not joined.graph) or (self._has_uneven and self._machine.questions != self._questions):
            self._refuse("gives a name to a Variable on one path, and to another kind of array on another")

    def _refuse(self, problem: str) -> NoReturn:
        raise Unsettled(f"{self._name} {problem}.", user_site())
