"""A guard as back ends see it: rows that each compute a value from constants and earlier rows, and check it.

Running one gives a tuple of its arguments followed by each row's value, or None if a row raises or fails its check.
`evaluate` defines that, and `cpu/guarding.py` does the same in native code.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "nothing"})()
"""The value of an entry or an attribute that is not there."""


class Check(enum.IntEnum):
    NONE = 0
    IS = 1
    TYPE = 2
    SAME = 3
    """Code could not tell it from the expected value, but by `is`."""
    EQUAL = 4


class Register(NamedTuple):
    """An operand that is an earlier value, by its position in the result."""

    slot: int


class Row(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[Any, ...]
    check: Check
    expected: Any
    distinct: bool
    """Its value is another object than that of every other row with this flag."""


def constant(value: Any) -> Any:
    return value


def entry(owner: dict, key: Any) -> Any:
    return dict.get(owner, key, MISSING)


def attribute(owner: Any, name: str) -> Any:
    """For an attribute whose descriptor is written in C: a slot, a cell's contents, an instance's `__dict__`."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def same(a: Any, b: Any) -> bool:
    """Python takes 1, 1.0 and True for equal, and 0.0 and -0.0 too, but not two NaNs."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(b, float | complex | np.inexact):
        return repr(a) == repr(b) if a != a or a == 0 else bool(a == b)
    return bool(a == b)


_PASSES: dict[Check, Callable[[Any, Any], Any]] = {
    Check.NONE: lambda value, expected: True,
    Check.IS: lambda value, expected: value is expected,
    Check.TYPE: lambda value, expected: type(value) is expected,
    Check.SAME: same,
    Check.EQUAL: lambda value, expected: value == expected,
}


def evaluate(rows: Sequence[Row], *arguments: Any) -> tuple[Any, ...] | None:
    values = passing(rows, arguments)
    if len(values) < len(arguments) + len(rows):
        return None
    objects = [id(value) for value, row in zip(values[len(arguments) :], rows, strict=True) if row.distinct]
    return tuple(values) if len(set(objects)) == len(objects) else None


def passing(rows: Sequence[Row], arguments: Sequence[Any]) -> list[Any]:
    """The arguments, and the rows' values as far as they pass their checks."""
    values = list(arguments)
    for function, operands, check, expected, _ in rows:
        try:
            value = function(*[values[each.slot] if type(each) is Register else each for each in operands])
            if not _PASSES[check](value, values[expected.slot] if type(expected) is Register else expected):
                break
        except Exception:
            break
        values.append(value)
    return values
