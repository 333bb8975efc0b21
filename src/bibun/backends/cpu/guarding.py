"""Runs a guard in native code, through Python's C API.

The rows are a table of words: a head that `_Word` describes, and then the operands. An operand is an object's address,
or twice a register's slot plus one. Most kinds of row are a quick way to what a call would give.
"""

import enum
import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.backends.cpu.atomics import exchange_if, release, spinning
from bibun.backends.cpu.objects import (
    DATA,
    DICT_VERSION,
    FUNCTION_CODE,
    HAS_DICT_VERSIONS,
    HEAD,
    LIST_ITEMS,
    SIZE,
    TYPE,
    slot_offset,
    tuple_item,
)
from bibun.backends.guards import MISSING, Check, Register, Row, attribute, constant, entry, same
from bibun.codegen import ir
from bibun.codegen.ir import INT, POINTER, WORD, Function, Phi
from bibun.system import IS_FREE_THREADED

MOST_OPERANDS = 64
_EQUALS = 2  # Py_EQ


class _Word(enum.IntEnum):
    KIND = 0
    CHECK = 1
    EXPECTED = 2
    COUNT = 3
    """Of the operands."""
    NUMBER = 4
    """An offset, an index, a size or a dict's version, as the kind says."""
    FOUND = 5
    OPERANDS = 6


class _Kind(enum.IntEnum):
    CALL = 0
    """The first operand is the function, as it is for the next two."""
    ITEM = 1
    """Of a tuple or a list, at a known index."""
    SIZED = 2
    """It passes if a tuple, a list or a dict has a known size."""
    CONSTANT = 3
    ENTRY = 4
    ATTRIBUTE = 5
    FIELD = 6
    """An attribute that lies at a known offset."""
    NAMESPACE = 7
    """An instance's `__dict__`."""
    REMEMBERED_ENTRY = 8
    """It keeps the version of the dict at the last look-up, and what that found."""
    STEADY_ENTRY = 9
    """One that must be a constant. It keeps the last version of the dict that passed, as does the next."""
    STEADY_KEYS = 10


_KINDS: dict[Any, _Kind] = {constant: _Kind.CONSTANT, entry: _Kind.ENTRY, attribute: _Kind.ATTRIBUTE}
_FIELDS = {(types.CellType, "cell_contents"): HEAD, (types.FunctionType, "__code__"): FUNCTION_CODE}
_ITEM_READERS = (operator.getitem, list.__getitem__, tuple.__getitem__)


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

    def quickest(row: Row) -> tuple[_Kind, int]:
        function, operands, check, expected, _ = row
        owner, key = (*operands, None, None)[:2]
        is_known = type(expected) is not Register
        if function is entry and HAS_DICT_VERSIONS and type(key) is str and is_dict(owner):
            return _Kind.STEADY_ENTRY if check is Check.IS and is_known else _Kind.REMEMBERED_ENTRY, -1
        if function is attribute and not IS_FREE_THREADED:  # Another thread could free what has just been loaded.
            return _attribute_kind(known_type(owner), key)
        if function in _KINDS or IS_FREE_THREADED:
            return _KINDS.get(function, _Kind.CALL), 0
        if function in _ITEM_READERS and type(key) is int and key >= 0:
            return _Kind.ITEM, key
        if (function is len and check is Check.SAME) or (function is tuple and check is Check.EQUAL and not expected):
            return _Kind.SIZED, expected or 0
        if function is tuple and HAS_DICT_VERSIONS and check is Check.EQUAL and known_type(owner) is dict:
            return _Kind.STEADY_KEYS, -1
        return _Kind.CALL, 0

    words = [arguments + len(rows)]
    for row in rows:
        kind, number = quickest(row)
        listed = (row.function, *row.operands) if kind <= _Kind.SIZED else row.operands
        words += (kind, row.check, word(row.expected), len(listed), number, 0, *map(word, listed))
    slots = [slot for slot, row in enumerate(rows, arguments) if row.distinct]
    distinct = np.array([len(slots), *slots, *[0] * len(slots), 0], np.int64)
    return np.array(words, np.int64), distinct, None, MISSING, same, Exception, tuple, list, dict, rows


def _attribute_kind(kind: Any, name: Any) -> tuple[_Kind, int]:
    if offset := _FIELDS.get((kind, name)):
        return _Kind.FIELD, offset
    found = next((vars(base)[name] for base in getattr(kind, "__mro__", ()) if name in vars(base)), None)
    if type(found) is types.MemberDescriptorType and issubclass(kind, found.__objclass__) and slot_offset(found):
        return _Kind.FIELD, slot_offset(found)
    is_plain = type(found) is types.GetSetDescriptorType and name == "__dict__" and not issubclass(kind, type)
    return _Kind.NAMESPACE if is_plain else _Kind.ATTRIBUTE, 0


def define_guard(code: Function) -> None:
    own, given, count = code.parameters
    table, distinct, none, missing, is_same, error_type, a_tuple, a_list, a_dict = (
        tuple_item(own, at) for at in range(9)
    )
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

    def word(position: int) -> ir.Register:
        return row.value.offset(position, WORD)

    def operand(place: ir.Register) -> ir.Register:
        number = place.load(WORD)
        return (number & 1).differs(0).select(registers.offset(number >> 1, WORD), place).load(POINTER)

    def nth(position: int) -> ir.Register:
        return operand(word(_Word.OPERANDS + position))

    def expected() -> ir.Register:
        return operand(word(_Word.EXPECTED))

    def give(value: ir.Register, then: str) -> None:
        """End the row's kind with a new reference, and go on to its check or to the next row."""
        registers.offset(slot, WORD).store(value)
        code.jump(then)
        code.enter(code.label())

    def require_equal(value: ir.Register, *, release: bool = False) -> None:
        equal = code.call("PyObject_RichCompareBool", [value, expected(), code.literal(_EQUALS, INT)], INT)
        if release:
            code.call("Py_DecRef", [value])
        require(equal > 0)

    def look_up(entries: ir.Register) -> ir.Register:
        """A new reference. Without the GIL, another thread could free what a borrowed one points to."""
        key = nth(1)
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
        kind, number, checking, passed = word(_Word.KIND).load(WORD), word(_Word.NUMBER), code.label(), code.label()
        following = word(_Word.OPERANDS).offset(word(_Word.COUNT).load(WORD), WORD)
        with code.when(kind >= _Kind.REMEMBERED_ENTRY):
            entries = nth(0)
            version = entries.offset(DICT_VERSION).load(WORD)
            with code.when(version.differs(number.load(WORD))):
                with code.when(kind.equals(_Kind.STEADY_KEYS)):
                    require((keys := code.call("PySequence_Tuple", [entries], POINTER)).differs(0))
                    require_equal(keys, release=True)
                with code.when(kind.differs(_Kind.STEADY_KEYS)):
                    # The dict keeps it for as long as it has this version.
                    code.call("Py_DecRef", [found := look_up(entries)])
                    require(kind.equals(_Kind.REMEMBERED_ENTRY) | found.equals(expected()))
                    word(_Word.FOUND).store(found)
                number.store(version)
            with code.when(kind.differs(_Kind.REMEMBERED_ENTRY)):
                give(owned(word(_Word.EXPECTED).load(POINTER)), passed)
            give(owned(word(_Word.FOUND).load(POINTER)), checking)
        with code.when(kind.equals(_Kind.CONSTANT)):
            give(owned(nth(0)), checking)
        with code.when(kind >= _Kind.ATTRIBUTE):
            owner = nth(0)
            with (
                code.when(kind.equals(_Kind.FIELD)),
                code.when((found := owner.offset(number.load(WORD)).load(POINTER)).differs(0)),
            ):
                give(owned(found), checking)
            with code.when(kind.equals(_Kind.NAMESPACE)):
                require((found := code.call("PyObject_GenericGetDict", [owner, null], POINTER)).differs(0))
                give(found, checking)
            with code.when((found := code.call("PyObject_GenericGetAttr", [owner, nth(1)], POINTER)).differs(0)):
                give(found, checking)
            code.call("PyErr_Clear", [])
            give(owned(missing), checking)
        with code.when(kind.equals(_Kind.ENTRY)):
            give(look_up(nth(0)), checking)
        with code.when(kind.differs(_Kind.CALL)):
            owner, at = nth(1), number.load(WORD)
            is_tuple, is_list, is_dict = (owner.offset(TYPE).load(POINTER).equals(x) for x in (a_tuple, a_list, a_dict))
            with code.when(is_tuple | is_list | is_dict):
                with code.when(kind.equals(_Kind.SIZED) & at.equals(size := owner.offset(SIZE).load(WORD))):
                    give(owned(word(_Word.EXPECTED).load(POINTER)), passed)
                with code.when(kind.equals(_Kind.ITEM) & (at < size) & ~is_dict):
                    with code.when(is_list):
                        give(owned(owner.offset(LIST_ITEMS).load(POINTER).offset(at, WORD).load(POINTER)), checking)
                    give(owned(owner.offset(tuple.__basicsize__).offset(at, WORD).load(POINTER)), checking)
        with code.when(kind <= _Kind.SIZED):
            with code.when((length := word(_Word.COUNT).load(WORD)) > 1), code.loop(1, length) as at:
                operands.offset(at - 1, WORD).store(operand(word(_Word.OPERANDS).offset(at, WORD)))
            require(
                (found := code.call("PyObject_Vectorcall", [nth(0), operands, length - 1, null], POINTER)).differs(0)
            )
            registers.offset(slot, WORD).store(found)
        code.jump(checking)

        code.enter(checking)
        check, value = word(_Word.CHECK).load(WORD), registers.offset(slot, WORD).load(POINTER)
        actual = check.equals(Check.TYPE).select(value.offset(TYPE).load(POINTER), value)
        with code.when(check.differs(Check.NONE) & actual.differs(expected())):
            require(check >= Check.SAME)
            with code.when(check.equals(Check.EQUAL)):
                require_equal(value)
            with code.when(check.equals(Check.SAME)):
                operands.store(value)
                operands.offset(1, WORD).store(expected())
                answer = code.call("PyObject_Vectorcall", [is_same, operands, code.literal(2), null], POINTER)
                require(answer.differs(0))
                is_true = code.call("PyObject_IsTrue", [answer], INT)
                code.call("Py_DecRef", [answer])
                require(is_true > 0)
        code.jump(passed)

        code.enter(passed)
        row.value = following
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
