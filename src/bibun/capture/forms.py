"""What must stay the same about a value from one step of a loop to the next, or between two branches."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff.boundaries import is_numeric
from bibun.autodiff.nesting import Transformed
from bibun.autodiff.variable import Variable
from bibun.control.tapes import dependents
from bibun.control.unrolled import barrier
from bibun.dialect import plain_class
from bibun.ops.primitive import ArrayType, Value, Wrapper, type_of
from bibun.ops.shaping import as_dtype
from bibun.ops.slopes import common_dtype
from bibun.tape.tracing import CompileError, Trace, Traced

STEPS = ("before a step", "after it")
BRANCHES = ("in the true branch", "in the false one")
_NO_GRAPH = (
    "backward() cannot pass into or out of a compiled loop or branch that itself calls backward() or updates "
    "Variables. Detach the values that cross its boundary, and let it capture the Parameters that it trains."
)


class Unsettled(CompileError):
    """State changes its kind in a body, as lazy state does in a first step."""

    is_grad = False


class Form(NamedTuple):
    type: ArrayType
    scalar: bool
    """`+=` replaces it rather than changes it."""
    variable: bool
    graph: bool
    was_scalar: bool = False
    """It is a scalar after some step of a loop. If it is an array after a later one, it stays that."""
    kinds: frozenset[ArrayType] = frozenset()
    """The types that a number has in Python, on one path or another, where those are kept."""

    @classmethod
    def of(cls, x: Value) -> "Form":
        scalar = x.is_scalar if isinstance(x, Traced) else not isinstance(x, np.ndarray) and not np.shape(x)
        variable = isinstance(x, Variable) and x.level == 0
        return cls(type_of(x), scalar, variable, variable and x.requires_grad)

    @property
    def strong(self) -> ArrayType:
        return self.type._replace(weak=False)

    @property
    def is_union(self) -> bool:
        return self.scalar and not self.kinds <= {self.type}

    def join(self, other: "Form", name: str, places: tuple[str, str]) -> "Form":
        kind = joined(self.type, other.type, name, places)
        # A 0-d array that starts a loop is a scalar from the first step that computes it anew.
        turns_scalar = places == STEPS and not self.was_scalar
        scalar = other.scalar and (self.scalar or turns_scalar)
        variable, graph = self.variable or other.variable, self.graph or other.graph
        return Form(
            kind, scalar, variable, graph, self.was_scalar or (scalar and not self.scalar), self.kinds | other.kinds
        )

    def dress(self, x: Value, *, as_variable: bool) -> Value:
        """A new object for an argument or result of a tape, which behaves as a value of this form does eagerly."""
        if isinstance(x, Traced):
            x = x.snapshot()
            x.weak, x.scalar = self.type.weak, self.scalar
        elif isinstance(x, np.ndarray | np.generic) and self.scalar:
            x = x.item() if self.type.weak else np.asarray(x)[()]
        if not (as_variable and self.variable):
            return x
        variable = Variable(x, requires_grad=self.graph)
        variable._computed = self.scalar
        return barrier(variable, error=CompileError, message=_NO_GRAPH) if self.graph else variable


def joined(a: ArrayType, b: ArrayType, name: str, places: tuple[str, str]) -> ArrayType:
    """The one type of two values. Only a Python number may change its dtype to fit."""
    if a == b:
        return a
    dtype = common_dtype(a, b)
    if a.shape != b.shape or any(not each.weak and each.dtype != dtype for each in (a, b)):
        remedy = "np.zeros or np.broadcast_to" if a.shape != b.shape else "astype"
        raise TypeError(
            f"{name} is {a} {places[0]} but {b} {places[1]}. Give both one shape and dtype, for example with {remedy}."
        )
    return ArrayType(a.shape, dtype, a.weak and b.weak)


def fit(x: Value, kind: ArrayType) -> Value:
    """A value in the type that `joined` found for it."""
    if kind.weak and not isinstance(x, Wrapper):
        return kind.dtype.type(x).item()
    return x if type_of(x) == kind else Form(kind, True, False, False).dress(as_dtype(x, kind.dtype), as_variable=False)


def answer_as_eager(trace: Trace, given: Mapping[int, Value], carries: Sequence[int]) -> None:
    """Have `isinstance(x, Variable)` hold in a body that is traced above Variables, so that it takes the same course.

    `given` has what each argument stands for, by its node. A carry may become a Variable in a later step.
    """
    trace.eager_type = _Sources(trace, given, carries)


class _Sources:
    """Which nodes of a body come from Variables."""

    def __init__(self, trace: Trace, given: Mapping[int, Value], carries: Sequence[int]) -> None:
        self._trace, self._given = weakref.proxy(trace), given
        self._floats = {index for index in carries if trace.nodes[index].type.dtype.kind in "fc"}

    def __call__(self, index: int) -> type | None:
        """A carry that starts as an array of `jvp` or `vmap` stays one, even if it meets a Variable."""
        carries = {at for at in self._floats if not isinstance(self._given.get(at), Transformed)}
        return Variable if self._depends(index, carries | self._of_kind(_eager_class)) else None

    def has_users_variable(self, index: int) -> bool:
        """A transform's own Variables do not count."""
        sources = self._of_kind(class_without_transforms)
        return bool(sources) and self._depends(index, self._floats | sources)

    def _of_kind(self, class_of: Callable[[Value], type]) -> set[int]:
        captured = zip(self._trace.finish([]).inputs[len(self._trace.inputs) :], self._trace.captured, strict=True)
        return {at for at, x in (*self._given.items(), *captured) if issubclass(class_of(x), Variable)}

    def _depends(self, index: int, sources: set[int]) -> bool:
        tape = self._trace.finish([])
        return index in dependents(tape, [at in sources for at in tape.inputs], differentiable=True)


def _eager_class(x: Value) -> type:
    return x.eager_type() if isinstance(x, Traced) else type(x)


def class_without_transforms(x: Any) -> type:
    """The dialect's `plain_class`, for which a body's array may also stand for a Variable of the user's."""
    sources = x.recorder.eager_type if isinstance(x, Traced) and x.level > 0 else None
    return Variable if isinstance(sources, _Sources) and sources.has_users_variable(x.index) else plain_class(x)


def numeric(leaves: Sequence[Any], name: str) -> list[Value]:
    for leaf in leaves:
        if not is_numeric(leaf):
            raise TypeError(
                f"{name} must be arrays or numbers, in tuples, lists or dicts, but holds a {type(leaf).__name__}"
                f"{f' of dtype {leaf.dtype}' if isinstance(leaf, np.ndarray) else ''}. Let the function capture it."
            )
    return list(leaves)
