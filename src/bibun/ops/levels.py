"""Levels keep nested interpretations apart: among a primitive's operands, the highest level goes first.

Users' own `Variable`s are at level 0. Each running transform takes a new level above them. The compiler's trace takes
one below them, so that it stands where `Variable.data` held an ndarray.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from bibun.ops.modes import Setting, mode

_FLOOR = -(2**62)
_counter = itertools.count(2, 2)  # The odd levels are for Variables that users make inside a transform.
_innermost: ContextVar[int] = mode("innermost", 0)
_paused: ContextVar[int] = mode("paused", -1)

innermost = _innermost.get
"""The level of the running transform or trace, or 0 where there is none."""

paused = _paused.get
"""No derivative is recorded at this level or below it."""


def new_level(*, under_variables: bool = False) -> Setting[int]:
    return Setting(_innermost, next(_counter) + (_FLOOR if under_variables else 0))


def outside() -> Setting[Any]:
    """For real work that is done in the middle of a trace."""
    return Setting(_innermost, 0)


def pause(level: int) -> Setting[Any]:
    return Setting(_paused, level)


@contextmanager
def no_grad() -> Iterator[None]:
    """Record no derivatives in this thread or task, within a `with` block or a decorated function.

    A transform that starts inside the block still differentiates its own arguments.
    """
    with pause(next(_counter)):
        yield


def set_recording(is_on: bool) -> None:
    """Turn recording on or off until further notice, as `no_grad` does for a block."""
    _paused.set(-1 if is_on else max(innermost() + 1, 0))
