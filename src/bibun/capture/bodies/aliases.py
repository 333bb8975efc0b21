"""Finds where a body gives one array two names. A tape carries values, so after it they would be two copies."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.heap.layouts import owner_of
from bibun.capture.heap.overlay import Heap
from bibun.ops.views import Mutable, family
from bibun.tape.tracing import CompileError, user_site


class Aliased(CompileError):
    """A body gives an array two names, and a tape could not keep them in step."""


class Rebinding(NamedTuple):
    """What a body does to one place that holds an array."""

    path: str
    start: Any
    """The array that is there in front of the loop or branch."""
    before: Any
    """What stands for that in the body."""
    after: Any


class Aliasing(NamedTuple):
    kept: Mapping[int, Any] = {}
    """By the binding's position, each start that stays where it is."""
    path: str | None = None
    """A place whose array has another name too, if there is one."""
    depth: float = 0
    """For how many steps an array may be handed from place to place."""

    @classmethod
    def of(cls, bindings: Sequence[Rebinding], heap: Heap) -> "Aliasing":
        owners = {at: x for at, each in enumerate(bindings) if (x := owner(heap, each.after)) is not None}
        kept = {at: bindings[at].start for at in owners if bindings[at].after is bindings[at].before}
        names = collections.Counter(map(id, owners.values()))
        entered = {id(each.before): at for at, each in enumerate(bindings)}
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
        return None if value.is_scalar else family(value)[0]
    return heap.current(owner_of(value))
