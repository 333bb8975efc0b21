"""Where native code finds things in Python's objects, NumPy 2's arrays and its dtypes, and a check that it does."""

import ctypes
import functools
import platform
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from bibun.codegen.ir import POINTER, WORD, Register
from bibun.system import IS_FREE_THREADED

HEAD = object.__basicsize__
TYPE = HEAD - 8
DATA, NDIM, SHAPE, STRIDES, DESCRIPTOR, FLAGS = (HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
"""In PyArrayObject_fields."""
KIND, BYTE_ORDER, ITEM_SIZE = HEAD + 8, HEAD + 10, HEAD + 24
"""In PyArray_Descr."""
ALIGNED, WRITEABLE = 0x100, 0x400
"""Among an array's flags."""
SIZE, LIST_ITEMS = HEAD, HEAD + 8
"""The first is that of a tuple, a list or a dict."""
FUNCTION_CODE = HEAD + 32
DICT_VERSION = HEAD + 8
HAS_DICT_VERSIONS = sys.version_info < (3, 13)
"""Until then each change to a dict gave it a number that no dict has had (PEP 509)."""
_OBJECT_MEMBERS = (6, 16)  # T_OBJECT and T_OBJECT_EX


def tuple_item(items: Register, position: int) -> Register:
    return items.offset(tuple.__basicsize__).offset(position, WORD).load(POINTER)


class _Member(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("type", ctypes.c_int), ("offset", ctypes.c_ssize_t))


def slot_offset(descriptor: Any) -> int:
    """Where instances keep the object that a member descriptor gives; or 0 if it gives a C value."""
    member = ctypes.POINTER(_Member).from_address(id(descriptor) + type(descriptor).__basicsize__ - 8).contents
    return member.offset if member.type in _OBJECT_MEMBERS else 0


@functools.cache
def layout_mismatch() -> str | None:
    """What native code would misread in this Python and NumPy, if anything."""
    part = next((part for part, is_as_expected in _probes() if not is_as_expected), None)
    return part and (
        f"{part} is not where native code reads it, in Python {platform.python_version()} with NumPy {np.__version__}"
    )


def _read(owner: Any, offset: int, kind: Any = ctypes.c_ssize_t) -> Any:
    return kind.from_address(id(owner) + offset).value


class _Slotted:
    __slots__ = ("held",)
    held: Any


def _probes() -> Iterator[tuple[str, bool]]:
    """A pointer is followed only once the fields around it have been found."""
    held, pair = object(), (None, 0.75)
    yield "an object's type", _read(held, TYPE) == id(object)
    yield "a float's value", _read(pair[1], HEAD, ctypes.c_double) == 0.75
    yield "a tuple's item", _read(pair, tuple.__basicsize__ + 8) == id(pair[1])
    yield from _array_probes()
    if IS_FREE_THREADED:  # The rest goes through the C API there.
        return
    count, owner = _read(held, 0), _Slotted()
    owner.held = held
    yield "an object's reference count", _read(held, 0) == count + 1
    items = [None, held]
    yield "a container's size", [_read(each, SIZE) for each in (pair, items, dict.fromkeys("abc"))] == [2, 2, 3]
    yield "a list's item", ctypes.c_ssize_t.from_address(_read(items, LIST_ITEMS) + 8).value == id(held)
    yield "a function's code", _read(_read, FUNCTION_CODE) == id(_read.__code__)
    yield "a cell's value", _read(types.CellType(held), HEAD) == id(held)
    descriptor = vars(_Slotted)["held"]
    names_slot = _read(descriptor, HEAD + 8) == id(descriptor.__name__) and type(descriptor).__basicsize__ == HEAD + 32
    yield "a slot's value", names_slot and slot_offset(descriptor) == HEAD and _read(owner, HEAD) == id(held)
    if HAS_DICT_VERSIONS:
        entries: dict[str, Any] = {"key": None}
        version = _read(entries, DICT_VERSION)
        entries["key"] = held
        yield "a dict's version", _read(entries, DICT_VERSION) > version


def _array_probes() -> Iterator[tuple[str, bool]]:
    array = np.zeros((3, 5, 14), np.uint16)[:, :, ::2]
    yield "an array's data", _read(array, DATA) == array.ctypes.data
    yield "an array's number of axes", _read(array, NDIM, ctypes.c_int) == 3
    yield "an array's dtype", _read(array, DESCRIPTOR) == id(array.dtype)
    frozen, unaligned = np.broadcast_to(array, array.shape), np.zeros(9, np.uint8)[1:].view(np.uint16)
    flags = [_read(each, FLAGS, ctypes.c_int) & (ALIGNED | WRITEABLE) for each in (array, frozen, unaligned)]
    yield "an array's flag", flags == [ALIGNED | WRITEABLE, ALIGNED, WRITEABLE]
    shape, strides = _read(array, SHAPE), _read(array, STRIDES)  # NumPy allocates the two together.
    is_pair = strides == shape + 8 * 3
    yield "an array's shape", is_pair and (*(ctypes.c_ssize_t * 6).from_address(shape),) == array.shape + array.strides
    dtype = np.dtype(">U3")
    yield "a dtype's kind", _read(dtype, KIND, ctypes.c_char) == b"U"
    yield "a dtype's byte order", _read(dtype, BYTE_ORDER, ctypes.c_char) == b">"
    yield "a dtype's size", _read(dtype, ITEM_SIZE) == 12
