"""The rule for the check of an index, which must pass in the padding and heed the actual length."""

import functools
from collections.abc import Sequence
from typing import Any

from bibun.control.padding.replay import Padding, pads
from bibun.ops.elementwise import where
from bibun.ops.gathering import INDEX, check_index
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.shaping import as_dtype
from bibun.ops.sizes import Size, substituted
from bibun.tape.tape import Node


class OutOfBounds(Exception):
    """What padded code raises for an index, whose message needs the axis's actual length."""

    def __init__(self, params: dict[str, Any], index: str) -> None:
        self._params, self._index = params, int(index)

    def raise_original(self, unknowns: Sequence[int]) -> None:
        check_index.evaluate(self._index, **substituted(self._params, unknowns))


@pads(check_index)
def _check_index(padding: Padding, node: Node, types: Sequence[ArrayType], index: Value) -> Value:
    index, size = padding.masked(index, types[0].shape, 0), node.params["size"]
    if type(size) is not Size:
        return check_index(index, **node.params)
    index, length = as_dtype(index, INDEX), padding.actual(size)
    positions = where(index < 0, index + length, index) if node.params["wrap"] and types[0].dtype.kind == "i" else index
    is_outside = (positions < 0) | (positions >= length)
    error = functools.partial(OutOfBounds, node.params)
    check_index(where(is_outside, index, 0), size=1, wrap=False, message="{index}", error=error)
    return where(is_outside, 0, positions)
