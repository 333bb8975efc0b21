"""Which tape, if any, is being recorded. Prints, loops and branches join it even when no operand is traced."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_running: ContextVar[Any] = ContextVar("running", default=None)

running_trace = _running.get
"""The innermost open `Trace`, or None. Its `lift(value)` gives the same value as one of its own traced arrays."""


@contextmanager
def recording(trace: Any) -> Iterator[None]:
    token = _running.set(trace)
    try:
        yield
    finally:
        _running.reset(token)
