"""Products of arrays."""

import string

import numpy as np

from bibun.ops.contraction import contract
from bibun.ops.primitive import Value
from bibun.ops.registry import implements
from bibun.ops.shaping import spread_to


@implements(np.matmul)
def matmul(a: Value, b: Value) -> Value:
    left, right = getattr(a, "shape", ()), getattr(b, "shape", ())
    if not left or not right:
        raise ValueError(f"@ needs at least one axis on each side, but got shapes {left} and {right}; use *.")
    if len(left) == len(right) == 2:
        return contract(a, b, labels=("ik", "kj", "ij"))
    stack = np.broadcast_shapes(left[:-2], right[:-2])
    letters = string.ascii_uppercase[: len(stack)]
    row, column = "i" * (len(left) > 1), "j" * (len(right) > 1)
    if len(left) > 2 and len(right) > 2:
        a, b = spread_to(a, stack + left[-2:]), spread_to(b, stack + right[-2:])
    labels = (letters * (len(left) > 2) + row + "k", letters * (len(right) > 2) + "k" + column, letters + row + column)
    return contract(a, b, labels=labels)
