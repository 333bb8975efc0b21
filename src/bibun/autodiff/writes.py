"""Writes into a `Variable`. An in-place operation computes a new value with a new node, and the Variable takes both.

`ops/views.py` calls `rebind` on the owner of the memory and then on each of its views.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.graph import record
from bibun.autodiff.storage import Storage
from bibun.ops.levels import paused
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, Wrapper, snapshot
from bibun.ops.shaping import as_dtype
from bibun.ops.windows import Region, place
from bibun.tape.tracing import Traced

if TYPE_CHECKING:
    from bibun.autodiff.variable import Variable


def rebind(target: "Variable", value: "Variable") -> None:
    """Take over the node and the data of `value`."""
    old, new = target._node, value._node
    if target.level <= paused():
        if old is not None and target._in_transform:
            nesting.refuse_unrecorded_write()
    elif target._is_parameter and (old or new):
        raise RuntimeError("a Parameter cannot be changed in place in a graph; write to its .data instead.")
    else:
        target._node, target._spent = new, False
        # One `grad` holds one gradient: a leaf's stays that of the value it began with.
        if old is None or (old.parents and old.owner is not None and old.owner() is target):
            if old is not None:
                old.owner = None
            if new is not None and new.parents:
                target._own(new)

    if target._origin is not None:  # A view shares its parent's new data.
        target._value, target._exposed = value._value, value._exposed
    elif target._exposed and target.level == 0 and new is None:  # An ordinary write, which other holders see.
        target._value[...] = value._value
    else:  # `out=` can bring another Variable's own data here, which must not become shared.
        target._value, target._exposed = snapshot(value._value) if value._exposed else value._value, False


def overwrite(target: "Variable", region: Region, part: Value) -> bool:
    """Write into memory that nothing else can see, or a loop that fills an array would copy all of it at each step."""
    ours = isinstance(part, Storage) and part.level == target.level
    values, parent = (part._value, part._node) if ours else (part, None)
    if target._exposed or target._origin or target._views or target.level <= paused() or target._is_parameter:
        return False
    if type(target._value) is not np.ndarray or isinstance(values, Wrapper) or not target._holds_alone():
        return False
    region.view(target._value)[...] = values
    result, parents = target.wrap(target._value, target.level), [target._node, parent]
    if any(parents):
        params = {"region": region, "add": False}
        result._own(record(place, [target, part], params, [target._value, values], parents, None))
    target.rebind(result)
    return True


def replace_data(target: "Variable", data: Any) -> None:
    """`target.data = data`. It keeps its place in the graph, unless its shape or dtype changes."""
    if target._in_transform:
        raise RuntimeError("the .data of a transform's own array cannot be set; bind a new array to the name.")
    data = array_operand(data)
    if isinstance(data, Storage) and not data._in_transform:
        data = data.concretize()
    if isinstance(data, Traced) and data.scalar:
        data = as_dtype(data, data.dtype).snapshot()
        data.scalar = False
    if target._origin or target._views:
        for relative in (target, *target.children()):
            relative.unfollow()
    target._value, target._exposed = data, True
    below = data.level if isinstance(data, Wrapper) and data.level > 0 else -1
    target.level = max(below + 1, target.level if target.level - 1 in nesting.running else 0)
    node = target._node
    if node is not None and (node.shape != data.shape or node.dtype != data.dtype):
        node.owner = target._node = target._grad = None
        target.requires_grad = data.dtype.kind == "f"
