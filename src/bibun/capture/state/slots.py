"""The places where Python keeps a value. Each can be read and written now, or spelled out for generated code."""

import keyword
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

MISSING: Any = object()
"""The value of an empty slot."""

Naming = Callable[[Any], str]
"""Gives the name by which generated code knows a constant."""


@dataclass(eq=False, slots=True)
class Slot:
    owner: Any
    key: Any
    path: str
    """How the user would refer to it."""
    value: Any = MISSING
    """What it held when it was found."""
    fixed: bool = False
    """It never changes while its owner lives, so it needs no guard."""
    frozen: bool = False
    """Code that cannot take stand-ins reads it."""

    def peek(self, owner: Any) -> Any:
        """What this slot holds in `owner`, or MISSING."""
        raise NotImplementedError

    def get(self) -> Any:
        return self.peek(self.owner)

    def set(self, value: Any) -> None:
        raise NotImplementedError

    def reading(self, owner: str, constant: Naming) -> str:
        raise NotImplementedError

    def writing(self, owner: str, value: str, constant: Naming) -> str:
        return f"{self.reading(owner, constant)} = {value}"


class Item(Slot):
    """An item of a tuple, a list or a deque. Subclasses' own indexing is passed over."""

    __slots__ = ()

    def peek(self, owner: Any) -> Any:
        base = builtin_base(owner)
        return base.__getitem__(owner, self.key) if self.key < base.__len__(owner) else MISSING

    def set(self, value: Any) -> None:
        builtin_base(self.owner).__setitem__(self.owner, self.key, value)

    def reading(self, owner: str, constant: Naming) -> str:
        base = builtin_base(self.owner)
        if type(self.owner).__getitem__ is base.__getitem__:
            return f"{owner}[{self.key}]"
        return f"{constant(base)}.__getitem__({owner}, {self.key})"

    def writing(self, owner: str, value: str, constant: Naming) -> str:
        if type(self.owner) is list:
            return super().writing(owner, value, constant)
        return f"{constant(builtin_base(self.owner))}.__setitem__({owner}, {self.key}, {value})"


class Entry(Slot):
    """A value in a dict, which may be a module's globals."""

    __slots__ = ()

    def peek(self, owner: Any) -> Any:
        return dict.get(owner, self.key, MISSING)

    def set(self, value: Any) -> None:
        base = builtin_base(self.owner)
        if value is MISSING:
            base.pop(self.owner, self.key, None)
        else:
            base.__setitem__(self.owner, self.key, value)

    def reading(self, owner: str, constant: Naming) -> str:
        if type(self.owner) is dict:
            return f"{owner}[{constant(self.key)}]"
        return f"{constant(dict.get)}({owner}, {constant(self.key)})"  # Indexing a defaultdict could add to it.

    def writing(self, owner: str, value: str, constant: Naming) -> str:
        if type(self.owner) is dict:
            return super().writing(owner, value, constant)
        return f"{constant(builtin_base(self.owner))}.__setitem__({owner}, {constant(self.key)}, {value})"


class Attribute(Slot):
    """An attribute in the `__dict__` of an instance or a class."""

    __slots__ = ()

    def peek(self, owner: Any) -> Any:
        return vars(owner).get(self.key, MISSING)

    def set(self, value: Any) -> None:
        if not isinstance(self.owner, type):
            Entry(vars(self.owner), self.key, self.path).set(value)
        elif value is MISSING:
            type.__delattr__(self.owner, self.key)
        else:
            type.__setattr__(self.owner, self.key, value)

    def reading(self, owner: str, constant: Naming) -> str:
        if isinstance(self.owner, type):
            return f"{constant(vars(self.owner))}[{self.key!r}]"
        kind = type(self.owner)
        intercepted = any(hasattr(type(vars(base).get(self.key)), "__set__") for base in kind.__mro__)
        plain = not intercepted and not hasattr(kind.__getattribute__, "__code__")
        if plain and self.key.isascii() and self.key.isidentifier() and not keyword.iskeyword(self.key):
            return f"{owner}.{self.key}"
        return f"{owner}.__dict__[{self.key!r}]"

    def writing(self, owner: str, value: str, constant: Naming) -> str:
        if isinstance(self.owner, type):
            return f"type.__setattr__({owner}, {self.key!r}, {value})"
        return f"{owner}.__dict__[{self.key!r}] = {value}"


class Member(Slot):
    """An attribute outside any `__dict__`: one of `__slots__`, a cell's contents, a function's defaults."""

    __slots__ = ()

    def peek(self, owner: Any) -> Any:
        try:
            return object.__getattribute__(owner, self.key)
        except (AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        if value is MISSING:
            object.__delattr__(self.owner, self.key)
        else:
            object.__setattr__(self.owner, self.key, value)

    def reading(self, owner: str, constant: Naming) -> str:
        return f"{owner}.{self.key}"

    def writing(self, owner: str, value: str, constant: Naming) -> str:
        if hasattr(type(self.owner).__setattr__, "__code__"):
            return f"object.__setattr__({owner}, {self.key!r}, {value})"
        return f"{owner}.{self.key} = {value}"


class Cell(Slot):
    """A cell of a function's closure."""

    __slots__ = ()

    def peek(self, owner: Any) -> Any:
        return owner.__closure__[self.key]

    def reading(self, owner: str, constant: Naming) -> str:
        return f"{owner}.__closure__[{self.key}]"


class Setting(Slot):
    """The value of a context variable."""

    __slots__ = ()

    def peek(self, owner: Any) -> Any:
        try:
            return owner.get()
        except LookupError:
            return MISSING

    def set(self, value: Any) -> None:
        if value is not MISSING:
            self.owner.set(value)

    def reading(self, owner: str, constant: Naming) -> str:
        return f"{owner}.get()"

    def writing(self, owner: str, value: str, constant: Naming) -> str:
        return f"{owner}.set({value})"


def builtin_base(container: Any) -> Any:
    """The type written in C that stores a container's items."""
    return next(base for base in type(container).__mro__ if base.__name__ in _STORES and base.__module__ in _BUILT_IN)


_STORES = {"tuple", "list", "deque", "set", "frozenset", "dict", "OrderedDict"}
_BUILT_IN = {"builtins", "collections"}
