"""What the engine asks of whoever records its trace: whether an operation should run by itself, at a cut, and how."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.capture.assumptions import Hints
from bibun.capture.flow.branches import Branching
from bibun.capture.heap.inputs import Inputs
from bibun.capture.heap.values import Symbol
from bibun.capture.interpreter.operands import ArrayMethod
from bibun.capture.modes import needs_eager_call
from bibun.ops.primitive import Primitive, Value
from bibun.ops.recording import running_trace
from bibun.ops.sizes import sizes_in
from bibun.ops.views import family
from bibun.ops.windows import place
from bibun.tape.tape import argument
from bibun.tape.tracing import Observer, Traced, refuse


class CuttingHeap(Inputs, Observer):
    """Decides where a trace is cut. `Recorder` makes the cuts."""

    interpreter: Branching
    hints: Hints
    _count = 0
    """Of the segments that have ended."""
    _is_building = False
    """A segment's outputs are being built, which no cut may interrupt."""

    def has_run(self) -> bool:
        return self._count > 0

    def can_cut(self) -> bool:
        return running_trace() is self.trace and not self.interpreter.attempts and not self._is_building

    def check_writeable(self, array: Any) -> None:
        if isinstance(array, Traced) and self.interpreter.has_handler(counting_finally=False):
            owner = array if self.is_shared(array) else family(array)[0]
            if self.real_type(owner) is not None and not self.query(_is_writeable, owner):
                raise ValueError(f"{self.path(owner)} is read-only")

    def is_known(self, value: Traced) -> bool:
        """Whether it is better worked out now, from arrays that a guard compares, than at run time."""
        nodes = {index: self.trace.nodes[index] for index in sorted(self.trace.ancestors([value.index]))}
        if self.shapes and sizes_in([(x.params, x.type) for x in nodes.values()]):
            return False
        return all(
            self.is_steady(at) if x.primitive is argument else not x.primitive.has_body for at, x in nodes.items()
        )

    def evaluate(self, value: Traced) -> Any:
        if not self.can_cut() or self.is_known(value):
            return None
        found = self.cut(ArrayMethod("item"), (self._as_array(value),), {})
        return np.full(value.shape, self.fix(found) if type(found) is Symbol else found, value.dtype)

    def _as_array(self, value: Traced) -> Traced:
        copy = value.snapshot()
        copy.scalar = copy.weak = False
        return copy

    def intercepts(self, primitive: Primitive, may_raise: bool) -> bool:
        """An operation runs by itself, in NumPy, where the code could tell at which point it raised."""
        is_trapped = not primitive.views and primitive is not place and needs_eager_call()
        is_handled = may_raise and not self.interpreter.nesting and self.interpreter.has_handler(self._count > 0)
        is_watched = is_handled or (may_raise and self.hints.stepwise)
        return (is_trapped or is_watched) and self.can_cut()

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        def function(*arrays: Value) -> tuple[Any, None]:
            result = primitive(*arrays, **params)
            return result if primitive.multiple else [result], None

        results = self.call(primitive.name, function, operands)[0]
        return results if primitive.multiple else results[0]

    def call(self, name: str, function: Callable[..., tuple[Any, Any]], operands: Sequence[Value]) -> tuple[Any, Any]:
        copies = [x.snapshot() if isinstance(x, Traced) else x for x in operands]
        outcome = self.cut(_Operation(name, function), copies, {})
        found = [self.interpreter.item(outcome, at) for at in range(1, self.fix(self.interpreter.length(outcome)))]
        return tuple((self.lift(x) if type(x) is Symbol else self.trace.lift(x)).snapshot() for x in found), outcome[0]

    def flush(self, owner: Any) -> None:
        if not self.can_cut():
            refuse(f"the code reads {self.path(owner)} after changing it.", "Here, keep it in a local variable.")
        self.cut(tuple, (), {})


def _is_writeable(array: np.ndarray) -> bool:
    return array.flags.writeable


class _Operation:
    """A function of the engine's, as a constant with a name. It gives the other result first, and then the arrays."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self.__name__, self._function = name, function

    def __call__(self, *operands: Value) -> tuple[Any, ...]:
        arrays, other = self._function(*operands)
        return other, *arrays
