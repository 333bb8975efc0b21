"""Rules for the primitives that combine elements. The padding gets a value that changes nothing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.control.padding.replay import Padding, pads, unchanged
from bibun.ops.contraction import contract
from bibun.ops.extrema import reduce_max, reduce_min
from bibun.ops.primitive import ArrayType, Value
from bibun.ops.sequences import argsort, sort
from bibun.ops.shaping import reduce_sum
from bibun.tape.tape import Node


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


@pads(reduce_sum, reduce_max, reduce_min)
def _reduction(padding: Padding, node: Node, types: Sequence[ArrayType], x: Value) -> Value:
    fill = -0.0 if node.primitive is reduce_sum else _limits(x.dtype)[node.primitive is reduce_min]
    return unchanged(padding, node, types, padding.masked(x, types[0].shape, fill, node.params["axes"]))


@pads(contract)
def _contract(padding: Padding, node: Node, types: Sequence[ArrayType], *operands: Value) -> Value:
    """Both operands are masked, since zero times an infinity is not zero."""
    *terms, result = node.params["labels"]
    masked = []
    for x, kind, term in zip(operands, types, terms, strict=True):
        axes = [axis for axis, letter in enumerate(term) if letter not in result or padding.is_differentiated]
        masked.append(padding.masked(x, kind.shape, 0, axes))
    return unchanged(padding, node, types, *masked)


@pads(sort)
def _sort(padding: Padding, node: Node, types: Sequence[ArrayType], x: Value) -> Value:
    return unchanged(padding, node, types, padding.masked(x, types[0].shape, _last(x.dtype), [x.ndim - 1]))


def _last(dtype: np.dtype) -> Any:
    """What nothing is sorted after."""
    return {"f": np.nan, "c": complex(np.nan, np.nan)}.get(dtype.kind) or _limits(dtype)[1]


@pads(argsort)
def _argsort(padding: Padding, node: Node, types: Sequence[ArrayType], x: Value) -> Value:
    """A stable sort leaves the padding behind the elements that tie with it."""
    last, axis = _last(x.dtype), node.params["axis"]
    if (inside := padding.masked(x, types[0].shape, last, [axis])) is x:
        return unchanged(padding, node, types, x)
    if node.params["kind"] != "stable":
        padding.lengths.fail("a sort that is not stable would order ties in another way")
    return unchanged(padding, node, types, inside)
