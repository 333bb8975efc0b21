"""Checks in native code that dicts, cells and functions still hold the very objects that they did.

A guard written in Python takes about 20 ns for each; this takes a fifth of that, through Python's public C API.
"""

import enum
from typing import Any

import numpy as np

from bibun.backends.cpu.objects import DATA, TYPE, tuple_item
from bibun.codegen.ir import INT, POINTER, WORD, Function, Phi, Register

ANYTHING: Any = object()
"""In place of an entry's value, which is then not checked."""
_WORDS = 4


class Check(enum.IntEnum):
    """What a row `(check, subject, first, second)` says of its subject."""

    END = 0
    ENTRY = 1
    """The next entry of the dict that was last opened has the key `first` and the value `second`."""
    DICT = 2
    """It has `first` entries. This opens it."""
    INSTANCE = 3
    """It has the class `first` and the `__dict__` `second`."""
    CELL = 4
    """It holds `first`."""
    FUNCTION = 5
    """Its code is `first`."""


Row = tuple[Check, Any, Any, Any]


def table_of(rows: list[Row]) -> np.ndarray:
    """The rows, with addresses for objects. The caller keeps those alive."""
    words = [
        (check, id(subject), first if check is Check.DICT else id(first), 0 if second is ANYTHING else id(second))
        for check, subject, first, second in rows
    ]
    return np.array([*words, (Check.END,) * _WORDS], np.int64)


def define_watcher(code: Function) -> None:
    """A builtin function whose own tuple starts with a table, True and False. It says whether any row fails."""
    table, changed, unchanged = (tuple_item(code.parameters[0], position) for position in range(3))
    position, key, value = (code.scratch(8) for _ in range(3))
    row, failed = Phi(table.offset(DATA).load(POINTER)), code.label()

    def require(condition: Register) -> None:
        code.branch(condition, fine := code.label(), failed)
        code.enter(fine)

    def require_owned(name: str, arguments: list[Register], expected: Register) -> None:
        found = code.call(name, arguments, POINTER)
        code.call("Py_DecRef", [found])
        require(found.equals(expected))

    with code.repeat([row]) as again:
        check = row.value.load(WORD)
        subject, first, second = (row.value.offset(at, WORD).load(POINTER) for at in (1, 2, 3))
        with code.when(check.equals(Check.ENTRY)):
            require(code.call("PyDict_Next", [subject, position, key, value], INT).differs(0))
            require(key.load(POINTER).equals(first) & (second.equals(0) | value.load(POINTER).equals(second)))
        with code.when(check > Check.ENTRY):
            with code.when(check.equals(Check.DICT)):
                require(code.call("PyDict_Size", [subject], WORD).equals(row.value.offset(2, WORD).load(WORD)))
                position.store(code.literal(0))
            with code.when(check.equals(Check.INSTANCE)):
                require(subject.offset(TYPE).load(POINTER).equals(first))
                require_owned("PyObject_GenericGetDict", [subject, code.literal(0, POINTER)], second)
            with code.when(check.equals(Check.CELL)):
                require_owned("PyCell_Get", [subject], first)
            with code.when(check.equals(Check.FUNCTION)):
                require(code.call("PyFunction_GetCode", [subject], POINTER).equals(first))
        row.value = row.value.offset(_WORDS, WORD)
        again.value = check.differs(Check.END)
    code.call("Py_IncRef", [unchanged])
    code.finish(unchanged)
    code.enter(failed)
    code.call("Py_IncRef", [changed])
    code.finish(changed)
