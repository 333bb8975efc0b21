"""The one way in which the engine calls a user's function, so that `compile` can observe what that does."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeAlias

from bibun.ops.modes import Setting, mode

Caller: TypeAlias = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""`caller(function, args, kwargs)` makes the call, and returns its result."""

_caller: ContextVar[Caller | None] = mode("caller", None)

running_caller = _caller.get


def call_user(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that the engine was given. The arguments are the engine's own, and the function may change them.

    To call a method of an object that the engine made, pass the class's function and then the object.
    """
    caller = _caller.get()
    return function(*args, **kwargs) if caller is None else caller(function, args, kwargs)


def calling_through(caller: Caller | None) -> Setting[Any]:
    return Setting(_caller, caller)
