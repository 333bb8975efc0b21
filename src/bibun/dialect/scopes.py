"""The call of a user's function by an eager transform. Arrays made during it can take that transform's values."""

import weakref
from contextvars import ContextVar
from typing import Any

from bibun.ops import levels
from bibun.ops.modes import mode
from bibun.ops.primitive import Wrapper
from bibun.trees import items_of


class Scope:
    def __init__(self, arguments: Any) -> None:
        self.level = levels.innermost()
        self.arguments = arguments
        """None once the call has returned."""
        self.made: dict[int, weakref.ref[Any]] = {}
        """By id, the transform's own arrays that have been made in it to be written into."""

    def __enter__(self) -> None:
        self._token = _scope.set(self)

    def __exit__(self, *_: Any) -> None:
        self.arguments = None
        _scope.reset(self._token)

    def example(self) -> Any:
        """One of the transform's own arrays, to make others like; or None."""
        # Breadth first, since the other arguments may be large sets of data.
        waiting, seen = [self.arguments], set()
        for container in waiting:
            for x in items_of(container):
                if isinstance(x, Wrapper) and x.level == self.level:
                    return x
                if id(x) not in seen:
                    seen.add(id(x))
                    waiting.append(x)
        return None

    def admits(self, value: Wrapper) -> bool:
        """A value of an inner transform would outlive that. The next level up is that of Variables made in this one."""
        return self.arguments is not None and value.level <= max(self.level, 0) + 1


_scope: ContextVar[Scope | None] = mode("scope", None)


def current_scope() -> Scope | None:
    """None also where something else has started a level since, as the compiler does."""
    scope = _scope.get()
    return scope if scope is not None and scope.level == levels.innermost() else None
