"""The heap in the body of a traced loop or branch. All that the body did not make is shared, arrays through twins."""

import types
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import numpy as np

from bibun.autodiff.variable import Variable
from bibun.capture.heap.identities import Identities
from bibun.capture.heap.overlay import Effect, Heap, Overlay, Reader, place_path
from bibun.capture.heap.twins import Unread, VariableTwin
from bibun.capture.heap.unions import UNIONS, Union, kinds_of, mark, tag_of
from bibun.capture.heap.values import ATOMS, Symbol, is_plain_array, is_users_variable
from bibun.ops import path_conditions
from bibun.ops.operands import Forwarding, resolved
from bibun.ops.primitive import Value, Wrapper, snapshot
from bibun.ops.recording import running_trace
from bibun.ops.views import Mutable, family, view
from bibun.tape.tracing import CompileError, Traced, refuse, user_site


class WritesGradient(CompileError):
    """A write has a gradient, which only a body that is traced above Variables can follow."""


def lineage(heap: Heap) -> Iterator[Heap]:
    """The heap, and those that it is nested in."""
    yield heap
    if isinstance(heap, BodyHeap):
        yield from lineage(heap.parent)


def version(x: Value) -> tuple[int, int]:
    """Changes when a body's array is written into."""
    array = x._value if isinstance(x, Variable) else x
    return array.level, getattr(array, "index", -1)


class BodyHeap(Overlay):
    """`stand_in` gives the body's own array for one of the `parent`'s. `under` Variables, their data gets one too.

    If it `lifts`, so do the Variables that the function has computed, which can then be written into.
    A view of an array whose id is among the `joined` is a view of that array's stand-in.
    """

    def __init__(
        self,
        name: str,
        parent: Heap,
        stand_in: Callable[[Value], Traced],
        under: bool,
        lifts: bool,
        joined: Container[int],
    ) -> None:
        super().__init__()
        self.job_name, self.parent, self._stand_in, self._under = name, parent, stand_in, under
        self._lifts, self._joined = lifts, joined
        self.definitions, self._trace = parent.definitions, running_trace()
        self.arrays: dict[int, Traced] = {}
        """By the id of the parent's array."""
        self.variables: list[VariableTwin] = []
        self.identities = Identities(parent.identities)
        self._presets: set[tuple[int, Any]] = set()
        """The places that are carried, by the owner's id and the key."""
        self._preset_owners: set[int] = set()
        self._outer: dict[int, Any] = {}
        self._inner: dict[int, Any] = {}
        self._names: dict[int, str] = {}

    def outer(self, value: Any) -> Any:
        """What the parent holds for it."""
        if type(value) is tuple and not self.is_shared(value):
            return tuple(map(self.outer, value))
        return self._outer.get(id(value), value)

    def adopt(self, value: Any) -> Any:
        kind = type(value)
        if kind in ATOMS or kind is Symbol or issubclass(kind, np.dtype):
            return value
        if kind is types.MethodType:
            return kind(self.adopt(value.__func__), self.adopt(value.__self__))
        if isinstance(value, np.ndarray | Wrapper):
            value = self.parent.current(resolved(value))
        if id(value) not in self._inner:
            self._inner[id(value)] = inner = self._twin(value)
            self._outer[id(inner)] = value
            if id(value) in UNIONS:
                mark(inner, Union(kinds_of(value), self.adopt(tag_of(value))))
        return self._inner[id(value)]

    def _twin(self, value: Any) -> Any:
        if is_users_variable(value) and not (self._lifts and not self._under and self.is_plain_result(value)):
            self.variables.append(state := VariableTwin(VariableTwin.blank(value)))
            if self._under:
                state.reset(self.adopt(value.data), value.requires_grad, lambda: self.adopt(value.grad))
            else:  # It shares the graph, and what is done with it alone happens in front of the body.
                state.reset(snapshot(value.data), False, lambda: self.adopt(value.grad))
                state.twin._node = state.node = value._node
            state.twin._computed, state.twin._spent = value._computed, value._spent
            if (condition := path_conditions.of(value)) is not True:
                path_conditions.keep(state.twin, condition)
            return state.twin
        if isinstance(value, Mutable) and id(family(value)[0]) in self._joined and (origin := value._origin):
            return view(origin.primitive, self.adopt(origin.parent), **origin.params)
        if isinstance(value, Wrapper | Forwarding) or (is_plain_array(value) and not self.parent.is_shared(value)):
            self.arrays[id(value)] = self._stand_in(value)
            return self.arrays[id(value)]
        return value

    def is_plain_result(self, variable: Variable) -> bool:
        """Whether it is only an array with a graph behind it, which nothing outside the function holds."""
        heap, outer = self.parent, variable
        while isinstance(heap, BodyHeap):
            outer, heap = heap.outer(outer), heap.parent
        return not heap.is_shared(outer) and (outer.creator is not None or not outer.requires_grad)

    def is_leaf(self, value: Any) -> bool:
        return self.parent.is_leaf(self.outer(value)) if self.is_shared(value) else super().is_leaf(value)

    def promote(self, array: Any, like: Wrapper) -> Any:
        promoted = super().promote(array, like)
        if self._under and is_users_variable(like) and not isinstance(promoted, Variable):
            raise WritesGradient(f"{self.job_name} writes a Variable into a plain array. Write its .data.", user_site())
        return promoted

    def has_read_grad(self, variable: Variable) -> bool:
        grad: Unread = next(state.grad for state in self.variables if state.twin is variable)
        return grad.value is not grad

    def writes(self) -> list[tuple[Any, Any, Reader, Effect]]:
        """The owner, key, reader and effect of each place that has been set. Any other change is refused."""
        for effect in self.effects.values():
            if id(effect.arguments[0]) in self._changed:
                self.flush(effect.arguments[0])
        return [
            (self._inner[id(self._outer[owner])], key, write.read, self.effects[write.position])
            for owner, writes in self.written.items()
            for key, write in writes.items()
            if (owner, key) in self._presets
            or self.effects[write.position].arguments[-1] is not self._loaded.get((owner, key), write)
        ]

    def preset(self, owner: Any, key: Any, value: Any) -> None:
        """Have a place start with a carried value."""
        self._loaded[id(owner), key] = value
        self._preset_owners.add(id(owner))
        self._presets.add((id(owner), key))

    def first_value(self, owner: Any, key: Any) -> Any:
        """What a place held as the body began, if the body has read it."""
        return self._loaded.get((id(owner), key))

    def is_shared(self, value: Any) -> bool:
        return id(value) in self._outer

    def pin(self, value: Any) -> Any:
        if type(value) is dict:
            self._names[id(value)] = ""
        return self.adopt(self.parent.pin(self.outer(value)))

    def reach(self, value: Any, holder: Heap) -> Any:
        return value if holder is self else self.adopt(self.parent.reach(value, holder))

    def load_place(self, read: Reader, owner: Any, key: Any) -> Any:
        value = self.adopt(self.parent.get(read, self.outer(owner), self.outer(key)))
        if self.is_shared(value):
            self._names.setdefault(id(value), place_path(read, self.path(owner), key))
        return value

    def load(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return self.adopt(self.parent.query(function, *map(self.outer, operands)))

    def load_keys(self, owner: Any, listed: Callable[[Any], tuple]) -> list[Any]:
        return list(map(self.adopt, self.parent.keys(self.outer(owner), listed)))

    def has_writes(self, owner: Any) -> bool:
        """An earlier step's count too, for a place that is carried."""
        is_written = super().has_writes(owner) or id(owner) in self._preset_owners
        return is_written or (self.is_shared(owner) and self.parent.has_writes(self.outer(owner)))

    def get(self, read: Reader, owner: Any, key: Any) -> Any:
        is_open = type(key) is Symbol and id(owner) in self._preset_owners
        return super().get(read, owner, self.fix(key) if is_open else key)

    def flush(self, owner: Any) -> None:
        refuse(
            f"{self.job_name} changes {self.path(owner)}, which is Python state, so that would happen only once.",
            "Keep what changes in an array or a number, or return the value and store it outside.",
        )

    def is_observed(self) -> bool:
        return self.parent.is_observed()

    def is_pinned(self, value: Any) -> bool:
        return self.is_shared(value) and self.parent.is_pinned(self.outer(value))

    def fix(self, symbol: Symbol) -> Any:
        return self.parent.fix(symbol)

    def lift(self, symbol: Symbol, as_float: bool = False) -> Value:
        """A check on it belongs to the body, which may never run."""
        lifted = self.parent.lift(symbol, as_float)
        return self._trace.lift(lifted)

    def path(self, value: Any) -> str:
        return self._names[id(value)] if id(value) in self._names else self.parent.path(self.outer(value))

    def name(self, value: Any, path: str) -> None:
        self._names[id(value)] = path
        self.parent.name(self.outer(value), path)
