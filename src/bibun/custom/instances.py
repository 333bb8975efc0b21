"""Each call of a `Function` works on copies of the user's instance. This decides which changes reach the instance."""

from collections.abc import Collection, Sequence
from types import MethodType
from typing import Any

from bibun.ops.calling import call_user
from bibun.ops.primitive import Value, Wrapper


def private_copy(function: Any) -> Any:
    copy = object.__new__(type(function))
    vars(copy).update(vars(function))
    return copy


def call_method(copy: Any, name: str, arguments: Sequence[Any]) -> Any:
    """The copy goes as an argument, which tells `call_user` that the method may change it."""
    method = getattr(copy, name)
    if isinstance(method, MethodType) and method.__self__ is copy:
        return call_user(method.__func__, copy, *arguments)
    return call_user(method, *arguments)


def assigned(before: Any, after: Any) -> dict[str, Any]:
    """The attributes in which two copies differ, with their later values."""
    old = vars(before)
    return {name: x for name, x in vars(after).items() if name not in old or not _is_same_setting(old[name], x)}


def keep_changes(function: Any, changes: dict[str, Any], remembered: Collection[str], arrays: Sequence[Value]) -> None:
    """Let the user's instance see what `forward` assigned, as far as that can outlive the call."""
    inner = [x.level for x in arrays if isinstance(x, Wrapper) and x.level != 0]
    if any(level > 0 for level in inner):
        refuse_lasting_changes(function, changes, remembered, "it runs once for a whole batch or loop")
    elif inner:  # A compiled step repeats these assignments.
        vars(function).update({name: x for name, x in changes.items() if name in _declared(function)})
    elif changes:
        function._declared = _declared(function)
        vars(function).update(changes)


def refuse_lasting_changes(function: Any, changes: Collection[str], remembered: Collection[str], reason: str) -> None:
    for name in changes:
        if _declared(function).get(name) or name in remembered:
            raise TypeError(
                f"{type(function).__name__}.forward changes self.{name}, which cannot last until its next call here, "
                f"as {reason}. Pass lasting state as an input and an output, and make a cache in __init__. If "
                f"self.{name} is only for backward, start it as None and let forward assign it before reading it."
            )


def _declared(function: Any) -> dict[str, bool]:
    if hasattr(function, "_declared"):
        return function._declared
    return {name: x is not None for name, x in vars(function).items()}


def _is_same_setting(a: Any, b: Any) -> bool:
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_same_setting, a, b))
    return a is b or (type(a) is type(b) and type(a) in (int, float, str) and a == b)
