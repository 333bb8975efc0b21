"""Reverse mode as a transform: `Variable`s at a level of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.backward import backpropagate
from bibun.autodiff.boundaries import entering, leaving
from bibun.autodiff.graph import Node
from bibun.autodiff.variable import Variable
from bibun.ops.cotangents import Mask
from bibun.ops.primitive import Value, snapshot, type_of


def linearize(
    function: Callable[..., Sequence[Value]], primals: Sequence[Value], wanted: Sequence[bool] | None = None
) -> tuple[list[Value], Callable[..., Any]]:
    """The results of a function from arrays to a sequence of arrays, and a map from their gradients to the primals'.

    None stands for zero, on both sides of that map. Only float primals that are `wanted` get a gradient. Given
    the gradients' `masks` too, the map also returns those of the primals.
    """
    with nesting.transform_level() as level:
        arguments = list(primals)
        leaves: dict[Node, int] = {}
        for position, x in enumerate(primals):
            if (wanted is None or wanted[position]) and type_of(x).dtype.kind in "fc":
                arguments[position] = Variable.wrap(entering(x), level)
                arguments[position]._own(leaf := Node(None, {}, ()))
                leaves[leaf] = position
        results = [leaving(y, level) for y in function(*arguments)]
    ours = [isinstance(y, Variable) and y.level == level for y in results]
    roots = [y._node if flag else None for y, flag in zip(results, ours, strict=True)]
    count = len(arguments)

    def vjp(gradients: Sequence[Value], masks: Sequence[Mask | None] | None = None) -> Any:
        given = zip(roots, gradients, masks or [None] * len(roots), strict=True)
        seeds = [(root, seed, mask) for root, seed, mask in given if root and seed is not None]
        found: list[Value] = [None] * count
        found_masks: list[Mask | None] = [None] * count
        with np.errstate(all="ignore"):
            for leaf, gradient, mask in backpropagate(seeds, leaves_only=True):
                if leaf in leaves:
                    found[leaves[leaf]], found_masks[leaves[leaf]] = gradient, mask
        return found if masks is None else (found, found_masks)

    values = [
        (snapshot(y._value) if y._exposed else y._value) if flag else y for y, flag in zip(results, ours, strict=True)
    ]
    return values, vjp
