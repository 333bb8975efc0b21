"""Where native code finds things in Python's objects, NumPy 2's arrays and its dtypes. Their ABIs fix all of these."""

from bibun.codegen.ir import POINTER, WORD, Register

HEAD = object.__basicsize__
TYPE = HEAD - 8
DATA, NDIM, SHAPE, STRIDES, DESCRIPTOR, FLAGS = (HEAD + 8 * word for word in (0, 1, 2, 3, 5, 6))
"""In PyArrayObject_fields."""
KIND, BYTE_ORDER, ITEM_SIZE = HEAD + 8, HEAD + 10, HEAD + 24
"""In PyArray_Descr."""
ALIGNED, WRITEABLE = 0x100, 0x400
"""Among an array's flags."""


def tuple_item(items: Register, position: int) -> Register:
    return items.offset(tuple.__basicsize__).offset(position, WORD).load(POINTER)
