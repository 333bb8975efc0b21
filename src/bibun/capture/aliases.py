"""Finds where a body gives one array two names. A tape carries values, so after it they would be two copies."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from bibun.capture.layouts import owner_of
from bibun.ops.views import Mutable, family
from bibun.tape.tracing import CompileError, user_site


class Aliased(CompileError):
    """A body gives an array two names, and a tape could not keep them in step."""


class Binding(NamedTuple):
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
    def of(cls, bindings: Sequence[Binding], is_outside: Callable[[Any], bool]) -> "Aliasing":
        owners = {at: owner for at, each in enumerate(bindings) if (owner := _owner(each.after)) is not None}
        kept = {at: bindings[at].start for at in owners if bindings[at].after is bindings[at].before}
        names = collections.Counter(map(id, owners.values()))
        entered = {id(each.before): at for at, each in enumerate(bindings)}
        moved = {at: owner for at, owner in owners.items() if at not in kept}
        sources = {at: entered[id(owner)] for at, owner in moved.items() if id(owner) in entered}
        depth, reached = 0, set(sources)
        while reached and depth <= len(sources):  # What is reached after that is handed round in a ring.
            depth, reached = depth + 1, {sources[at] for at in reached} & sources.keys()
        shared = [*reached, *(at for at, owner in moved.items() if is_outside(owner) or names[id(owner)] > 1)]
        return cls(kept, bindings[min(shared)].path if shared else None, math.inf if reached else depth)

    def join(self, other: "Aliasing") -> "Aliasing":
        kept = {at: start for at, start in self.kept.items() if at in other.kept}
        return Aliasing(kept, self.path or other.path, max(self.depth, other.depth))

    def require_none(self, name: str) -> None:
        if self.path is not None:
            raise Aliased(f"{name} binds {self.path} to an array that has another name too. Bind a copy.", user_site())


def _owner(x: Any) -> Any:
    """None for a number, which nothing can write into."""
    if isinstance(x, Mutable):
        return None if x.is_scalar else family(x)[0]
    return owner_of(x) if isinstance(x, np.ndarray) else None
