"""Runs a guard in native code, through Python's C API.

The rows are a table of words: the kind, the check, the expected value, the number of operands, and the operands. An
operand is an object's address, or twice a register's slot plus one. Some kinds add words, which count as operands.
"""

import enum
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.atomics import exchange_if, release, spinning
from bibun.backends.cpu.objects import DATA, DICT_VERSION, HAS_DICT_VERSIONS, HEAD, TYPE, slot_offset, tuple_item
from bibun.backends.guards import MISSING, Check, Register, Row, attribute, constant, entry, same
from bibun.codegen import ir
from bibun.codegen.ir import INT, POINTER, WORD, Function, Phi
from bibun.system import IS_FREE_THREADED

MOST_OPERANDS = 64
_EQUALS = 2  # Py_EQ


class _Kind(enum.IntEnum):
    CALL = 0
    CONSTANT = 1
    ENTRY = 2
    ATTRIBUTE = 3
    FIELD = 4
    """An attribute that lies at a known offset, which follows."""
    REMEMBERED_ENTRY = 5
    """The version of the dict at the last look-up follows, and then what that found."""
    REMEMBERED_KEYS = 6
    """`tuple` of a dict. The last version of it that passed follows."""


_KINDS: dict[Any, _Kind] = {constant: _Kind.CONSTANT, entry: _Kind.ENTRY, attribute: _Kind.ATTRIBUTE}


def own_objects(rows: Sequence[Row], arguments: int) -> tuple[Any, ...]:
    """What the builtin function finds in its own tuple."""

    def word(operand: Any) -> int:
        return 2 * operand.slot + 1 if type(operand) is Register else id(operand)

    def known_type(operand: Any) -> Any:
        while type(operand) is Register:
            row = rows[operand.slot - arguments] if operand.slot >= arguments else None
            if row is None or row.function is not constant:
                return row.expected if row is not None and row.check is Check.TYPE else None
            operand = row.operands[0]
        return type(operand)

    def is_dict(operand: Any) -> bool:
        return isinstance(kind := known_type(operand), type) and issubclass(kind, dict)

    words = [arguments + len(rows)]
    for function, operands, check, expected, _ in rows:
        kind = _KINDS.get(function, _Kind.CALL)
        listed = operands if kind else (function, *operands)
        more: list[int] = []
        if kind is _Kind.ENTRY and HAS_DICT_VERSIONS and type(operands[1]) is str and is_dict(operands[0]):
            kind, more = _Kind.REMEMBERED_ENTRY, [-1, 0]
        elif kind is _Kind.ATTRIBUTE and (offset := _offset_of(known_type(operands[0]), operands[1])):
            kind, more = _Kind.FIELD, [offset]
        elif function is tuple and HAS_DICT_VERSIONS and check is Check.EQUAL and known_type(operands[0]) is dict:
            kind, listed, more = _Kind.REMEMBERED_KEYS, (*operands, expected), [-1]
        words += (kind, check, word(expected), len(listed) + len(more), *map(word, listed), *more)
    slots = [slot for slot, row in enumerate(rows, arguments) if row.distinct]
    distinct = np.array([len(slots), *slots, *[0] * len(slots), 0], np.int64)
    return np.array(words, np.int64), distinct, None, MISSING, same, Exception, rows


def _offset_of(kind: Any, name: Any) -> int:
    """Where instances keep the object that is a slot's value or a cell's contents; or 0."""
    if IS_FREE_THREADED:  # Another thread could free the object between the load and the new reference.
        return 0
    if kind is types.CellType:
        return HEAD if name == "cell_contents" else 0
    found = next((vars(base)[name] for base in getattr(kind, "__mro__", ()) if name in vars(base)), None)
    if type(found) is not types.MemberDescriptorType or not issubclass(kind, found.__objclass__):
        return 0
    return slot_offset(found)


def define_guard(code: Function) -> None:
    own, given, count = code.parameters
    table, distinct, none, missing, is_same, error_type = (tuple_item(own, position) for position in range(6))
    table, null = table.offset(DATA).load(POINTER), code.literal(0, POINTER)
    size, operands, failed = table.load(WORD), code.scratch(8 * (MOST_OPERANDS + 1)), code.label()
    result = code.call("PyTuple_New", [size], POINTER)
    with code.when(result.equals(0)):
        code.leave(null)
    registers = result.offset(tuple.__basicsize__)

    def require(condition: ir.Register) -> None:
        code.branch(condition, fine := code.label(), failed)
        code.enter(fine)

    def owned(value: ir.Register) -> ir.Register:
        if IS_FREE_THREADED:  # It counts references in another way.
            code.call("Py_IncRef", [value])
            return value
        with code.when(value.load(INT) >= 0):  # From Python 3.12 on, an immortal object's count is negative.
            value.store(value.load(WORD) + 1)
        return value

    def operand(word: ir.Register) -> ir.Register:
        number = word.load(WORD)
        return (number & 1).differs(0).select(registers.offset(number >> 1, WORD), word).load(POINTER)

    def look_up(entries: ir.Register) -> ir.Register:
        """A new reference. Without the GIL, another thread could free what a borrowed one points to."""
        key = operand(row.value.offset(5, WORD))
        if IS_FREE_THREADED:
            require(code.call("PyDict_GetItemRef", [entries, key, operands], INT) >= 0)
            found = operands.load(POINTER)
            with code.when(found.equals(0)):
                owned(missing)
            return found.equals(0).select(missing, found)
        found = code.call("PyDict_GetItemWithError", [entries, key], POINTER)
        with code.when(found.equals(0)):
            require(code.call("PyErr_Occurred", [], POINTER).equals(0))
        return owned(found.equals(0).select(missing, found))

    with code.loop(0, count) as at:
        registers.offset(at, WORD).store(owned(given.offset(at, WORD).load(POINTER)))
    row = Phi(table.offset(1, WORD))
    with code.when(size > count), code.loop(count, size, [row]) as slot:
        kind, check, length = (row.value.offset(at, WORD).load(WORD) for at in (0, 1, 3))
        first, value = operand(row.value.offset(4, WORD)), Phi(null)
        more = row.value.offset(6, WORD)
        with code.when(kind.equals(_Kind.REMEMBERED_ENTRY), [value]):
            version = first.offset(DICT_VERSION).load(WORD)
            with code.when(version.differs(more.load(WORD))):
                more.offset(1, WORD).store(found := look_up(first))
                code.call("Py_DecRef", [found])  # The dict keeps it for as long as it has this version.
                more.store(version)
            value.value = owned(more.offset(1, WORD).load(POINTER))
        with code.when(kind.equals(_Kind.REMEMBERED_KEYS), [value]):
            keys, version = operand(row.value.offset(5, WORD)), first.offset(DICT_VERSION).load(WORD)
            with code.when(version.differs(more.load(WORD))):
                require((now := code.call("PySequence_Tuple", [first], POINTER)).differs(0))
                equal = code.call("PyObject_RichCompareBool", [now, keys, code.literal(_EQUALS, INT)], INT)
                code.call("Py_DecRef", [now])
                require(equal > 0)
                more.store(version)
            value.value = owned(keys)
        with code.when(kind.equals(_Kind.ENTRY), [value]):
            value.value = look_up(first)
        with code.when(kind.equals(_Kind.FIELD), [value]):
            found = first.offset(more.load(WORD)).load(POINTER)
            with code.when(found.differs(0), [value]):
                value.value = owned(found)
        with code.when(kind.equals(_Kind.ATTRIBUTE) | kind.equals(_Kind.FIELD) & value.value.equals(0), [value]):
            value.value = code.call("PyObject_GenericGetAttr", [first, operand(row.value.offset(5, WORD))], POINTER)
            with code.when(value.value.equals(0), [value]):
                code.call("PyErr_Clear", [])
                value.value = owned(missing)
        with code.when(kind.equals(_Kind.CONSTANT), [value]):
            value.value = owned(first)
        with code.when(kind.equals(_Kind.CALL), [value]):
            with code.when(length > 1), code.loop(1, length) as at:
                operands.offset(at - 1, WORD).store(operand(row.value.offset(at + 4, WORD)))
            value.value = code.call("PyObject_Vectorcall", [first, operands, length - 1, null], POINTER)
            require(value.value.differs(0))
        registers.offset(slot, WORD).store(value.value)

        expected = operand(row.value.offset(2, WORD))
        actual = check.equals(Check.TYPE).select(value.value.offset(TYPE).load(POINTER), value.value)
        with code.when(check.differs(Check.NONE) & actual.differs(expected)):
            require(check >= Check.SAME)
            with code.when(check.equals(Check.EQUAL)):
                equal = code.call("PyObject_RichCompareBool", [actual, expected, code.literal(_EQUALS, INT)], INT)
                require(equal > 0)
            with code.when(check.equals(Check.SAME)):
                operands.store(actual)
                operands.offset(1, WORD).store(expected)
                answer = code.call("PyObject_Vectorcall", [is_same, operands, code.literal(2), null], POINTER)
                require(answer.differs(0))
                is_true = code.call("PyObject_IsTrue", [answer], INT)
                code.call("Py_DecRef", [answer])
                require(is_true > 0)
        row.value = row.value.offset(length + 4, WORD)
    require(_are_distinct(distinct.offset(DATA).load(POINTER), registers))
    code.finish(result)

    code.enter(failed)
    code.call("Py_DecRef", [result])
    with code.when(code.call("PyErr_Occurred", [], POINTER).differs(0)):
        with code.when(code.call("PyErr_ExceptionMatches", [error_type], INT).equals(0)):  # Ctrl-C goes on.
            code.leave(null)
        code.call("PyErr_Clear", [])
    code.finish(owned(none))


def _are_distinct(table: ir.Register, registers: ir.Register) -> ir.Register:
    """The table has a count, the slots, the addresses that last passed, and a lock. Only new ones need a search."""
    code, count = table.code, table.load(WORD)
    slots, passed = table.offset(1, WORD), table.offset(count + 1, WORD)

    def address(at: ir.Register) -> ir.Register:
        return registers.offset(slots.offset(at, WORD).load(WORD), WORD).load(WORD)

    twice, moved = Phi(code.literal(0)), Phi(code.literal(0))
    with code.when(count > 0, [twice]):
        if IS_FREE_THREADED:
            with spinning(code) as (again, _):
                again.value = ~exchange_if(passed.offset(count, WORD), 0, 1)
        with (
            code.loop(0, count, [twice, moved]) as at,
            code.when(address(at).differs(passed.offset(at, WORD).load(WORD)), [twice, moved]),
        ):
            moved.value = code.literal(1)
            with code.loop(0, count, [twice]) as other:
                twice.value = twice.value + (address(other).equals(address(at)) & other.differs(at)).astype(WORD)
        with code.when(moved.value.differs(0) & twice.value.equals(0)), code.loop(0, count) as at:
            passed.offset(at, WORD).store(address(at))
        if IS_FREE_THREADED:
            release(passed.offset(count, WORD))
    return twice.value.equals(0)
