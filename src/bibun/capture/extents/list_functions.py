"""Functions that take a whole list as one array, such as `sum` and `np.stack`, on the `Rows` that stand for it."""

import operator
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.capture.assumptions import TooLarge, Unequal
from bibun.capture.extents.items import (
    Either,
    is_a_number,
    leaf_types,
)
from bibun.capture.extents.lists import Rows
from bibun.capture.extents.ragged import Ragged
from bibun.capture.heap.unions import INT, as_kind, as_sum, code_of, tagged
from bibun.capture.heap.values import DISPATCHER
from bibun.capture.interpreter.array_calls import is_pure_numpy
from bibun.ops.elementwise import where
from bibun.ops.gathering import require
from bibun.ops.primitive import ArrayType, Value
from bibun.tape.intervals import interval_of

_JOINING = (np.concatenate, np.hstack, np.vstack, np.column_stack, np.dstack, np.block, np.stack)


def call_on_rows(machine: Any, function: Any, rows: Rows, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """NotImplemented for a function that needs the items one by one."""
    kind = rows.kind
    if function in (sum, min, max) and not args and not kwargs:
        return _sum(machine, rows) if function is sum else _extremum(machine, function, rows)
    is_numpys = type(function) in (DISPATCHER, np.ufunc, types.BuiltinFunctionType) and is_pure_numpy(function)
    if not is_numpys or machine.in_library or (type(kind) is tuple and function not in (np.array, np.asarray)):
        return NotImplemented
    if function in _JOINING or not is_a_number(kind) or leaf_types(kind)[0].dtype != float:
        _require_items(rows)
    array = machine.call(np.copy, (rows.as_array(),))
    array = array if function in (np.array, np.asarray) else rows.as_given(array)
    if function not in _JOINING:
        return machine.call(function, (array, *args), kwargs)
    axis = machine.fix(kwargs.get("axis", args[0] if args else 0))
    if type(axis) is not int or len(args) + len(kwargs) > 1 or not set(kwargs) <= {"axis"}:
        return NotImplemented
    depth = len(array.shape) - 1
    if (function is np.stack and not axis) or (function is np.vstack and depth == 1):
        return array
    if type(array) is Ragged:
        return NotImplemented
    if function is np.stack or (function is np.column_stack and depth == 1):
        return np.moveaxis(array, 0, axis if function is np.stack else 1).copy()
    if function is np.concatenate and -depth <= axis < depth:
        moved, axis = np.moveaxis(array, 0, axis % depth), axis % depth
        return moved.reshape(*moved.shape[:axis], -1, *moved.shape[axis + 2 :]).copy()
    return NotImplemented


def _sum(machine: Any, rows: Rows) -> Any:
    kind, widest = rows.kind, leaf_types(rows.kind)[0]
    if not isinstance(kind, ArrayType | Either) or not (widest.dtype.kind in "fc" or widest.dtype == np.int64):
        return NotImplemented
    if widest.shape:
        _require_items(rows)
        return machine.call(np.sum, (rows.as_array(), 0))
    values, *tags = rows.filled()
    kinds = kind.kinds if isinstance(kind, Either) else {kind}
    tag: Value = np.int64(code_of(widest))
    if INT in kinds:
        estimate = machine.call(np.sum, (machine.call(np.abs, (machine.binary(operator.mul, values, 1.0),)),))
    for each in sorted(kinds, key=code_of, reverse=True)[1:]:
        tag = where(
            machine.call(np.all, (machine.binary(operator.le, tags[0], code_of(each)),)),
            max(code_of(each), code_of(INT)),
            tag,
        )
    if INT in kinds:
        most = 2.0**62 if widest.dtype.kind == "i" else 2.0 ** np.finfo(widest.dtype).nmant
        require((estimate < most) | (tag != code_of(INT)), "a sum of Python's integers is too large.", TooLarge)
    return as_sum(tagged(machine.call(np.sum, (values,)), {*kinds, INT}, tag), rows.count)


def _extremum(machine: Any, function: Any, rows: Rows) -> Any:
    if not is_a_number(kind := rows.kind):
        return NotImplemented
    machine.note_picked(rows)
    values, *tags = rows.filled()
    found = machine.call(function, (values,))
    if not tags:
        return as_kind(found, kind)
    first = machine.call(np.argmax, (machine.binary(operator.eq, values, found),))
    return tagged(found, kind.kinds, machine.get_item(tags[0], first))


def _require_items(rows: Rows) -> None:
    if interval_of(rows.count)[0] <= 0:
        require(rows.count > 0, "a list is empty, so it has no items to take a shape from.", Unequal)
