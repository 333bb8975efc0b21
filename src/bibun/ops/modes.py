"""The engine's modes, such as `no_grad` or a running trace. Each belongs to the thread or task that entered it."""

import threading
from contextvars import ContextVar, Token
from typing import Any, Generic, TypeVar, cast

from bibun.system import THREADS_INHERIT_CONTEXT

Held = TypeVar("Held")


def mode(name: str, default: Held) -> ContextVar[Held]:
    """A context variable that starts at its default in a new thread, on every build of Python."""
    return cast(Any, _OwnedMode(name, default)) if THREADS_INHERIT_CONTEXT else ContextVar(name, default=default)


class _OwnedMode:
    """A pool's worker that inherited a mode would stay in it for ever, so each thread has a variable of its own."""

    def __init__(self, name: str, default: Any) -> None:
        self._own = _PerThread(name, default)

    def get(self) -> Any:
        return self._own.variable.get()

    def set(self, value: Any) -> Token:
        return self._own.variable.set(value)

    def reset(self, token: Token) -> None:
        token.var.reset(token)


class _PerThread(threading.local):
    def __init__(self, name: str, default: Any) -> None:
        self.variable = ContextVar(name, default=default)


class Setting(Generic[Held]):
    """Gives a mode a value within a `with` block. Each transform enters several, and `contextmanager` is slower."""

    __slots__ = ("_token", "_variable", "value")

    def __init__(self, variable: ContextVar[Any], value: Held) -> None:
        self._variable, self.value = variable, value

    def __enter__(self) -> Held:
        self._token = self._variable.set(self.value)
        return self.value

    def __exit__(self, *_: object) -> None:
        self._variable.reset(self._token)
