"""Modes of the running thread that native code cannot follow."""

import functools
from collections.abc import Callable
from typing import Any

from numpy._core.umath import _extobj_contextvar

from bibun.eager.fused import traps_errors
from bibun.ops import levels, nans

errors_in_force = functools.partial(_extobj_contextvar.get, None)
"""NumPy's `errstate` as one object, or None for the default. `np.geterr` would take a third of a small step."""


def needs_eager_call() -> bool:
    """Whether something would stop at an operation's NaN or overflow, which native code does not look for."""
    return bool(nans.detecting()) or (errors_in_force() is not None and traps_errors())


def _is_paused() -> bool:
    return levels.paused() >= 0


def mode_checks() -> list[tuple[Callable[[], Any], Any]]:
    """Functions, and what each must give for a trace that starts now to hold."""
    return [
        (levels.innermost, 0),
        (nans.detecting, False),
        (levels.paused, -1) if levels.paused() < 0 else (_is_paused, True),
        (errors_in_force, None) if errors_in_force() is None else (traps_errors, False),
    ]
