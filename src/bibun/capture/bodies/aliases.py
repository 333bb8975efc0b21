"""Finds where a body gives one array two names. A tape carries values, so after it they would be two copies."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.heap.layouts import owner_of
from bibun.capture.heap.overlay import Heap
from bibun.ops.sizes import sizes_in
from bibun.ops.views import Mutable, Origin, RunTimeView, family
from bibun.tape.tracing import CompileError, user_site


class Aliased(CompileError):
    """A body gives an array two names, and a tape could not keep them in step."""


class Binding(NamedTuple):
    """What one side of a branch, or one step of a loop, does to a place that holds an array."""

    start: Any
    """The array that is there in front of the loop or branch."""
    before: Any
    """What stands for that in the body."""
    after: Any
    is_written: bool = False
    """The body writes into `before`."""
    path: str = ""


class Aliasing(NamedTuple):
    kept: Mapping[int, Any] = {}
    """By the binding's position, each start that stays where it is."""
    path: str | None = None
    """A place whose array has another name too, if there is one."""
    depth: float = 0
    """For how many steps an array may be handed from place to place."""

    @classmethod
    def of(cls, bindings: Sequence[Binding], heap: Heap) -> "Aliasing":
        owners = {at: x for at, each in enumerate(bindings) if (x := owner(heap, each.after)) is not None}
        entered = {id(each.before): at for at, each in enumerate(bindings) if not each.is_written}
        kept = {at: bindings[at].start for at in owners if entered.get(id(bindings[at].after)) == at}
        names = collections.Counter(map(id, owners.values()))
        moved = {at: x for at, x in owners.items() if at not in kept}
        sources = {at: entered[id(x)] for at, x in moved.items() if id(x) in entered}
        depth, reached = 0, set(sources)
        while reached and depth <= len(sources):  # What is reached after that is handed round in a ring.
            depth, reached = depth + 1, {sources[at] for at in reached} & sources.keys()
        shared = [*reached, *(at for at, x in moved.items() if heap.is_shared(x) or names[id(x)] > 1)]
        return cls(kept, bindings[min(shared)].path if shared else None, math.inf if reached else depth)

    def join(self, other: "Aliasing") -> "Aliasing":
        kept = {at: start for at, start in self.kept.items() if at in other.kept}
        return Aliasing(kept, self.path or other.path, max(self.depth, other.depth))

    def require_none(self, name: str) -> None:
        if self.path is not None:
            raise Aliased(f"{name} binds {self.path} to an array that has another name too. Bind a copy.", user_site())


def owner(heap: Heap, value: Any) -> Any:
    """The array that owns its memory. None for a number, which nothing can write into."""
    if not isinstance(value, np.ndarray | Mutable):
        return None
    if isinstance(value := heap.current(value), Mutable):
        return None if value.is_scalar else _root(value)
    return heap.current(owner_of(value))


def _root(array: Mutable) -> Mutable:
    """`family` goes through all the views of an array, which is needed only to tell whether a reshape is one."""
    root = array
    while (origin := root._origin) is not None:
        if origin.may_copy():
            return family(array)[0]
        root = origin.parent
    return root


def view_steps(array: Any) -> list[Origin]:
    """Those that lead to it from the owner of its memory."""
    origin = getattr(array, "_origin", None)
    return [] if origin is None else [*view_steps(origin.parent), origin._replace(parent=None)]


def lie_apart(whole: Any, first: list[Origin], second: list[Origin]) -> bool:
    """Whether two views of one array are known to have no element in common, as after `q, p = state`."""
    if not (first and second) or any(isinstance(step.primitive, RunTimeView) for step in (*first, *second)):
        return False
    return not (sizes_in(whole.shape) or np.isin(_positions(whole, first), _positions(whole, second)).any())


def _positions(whole: Any, steps: list[Origin]) -> np.ndarray:
    positions = np.arange(whole.size).reshape(whole.shape)
    for step in steps:
        positions = step.example(positions)
    return positions
