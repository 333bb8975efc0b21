"""Reverse mode as a transform: `Variable`s at a level of their own."""

from collections.abc import Callable, Sequence

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.boundaries import entering, leaving
from bibun.autodiff.graph import Node, backpropagate
from bibun.autodiff.variable import Variable
from bibun.ops.primitive import Value, snapshot, type_of

Pull = Callable[..., list[Value]]


def linearize(
    function: Callable[..., Sequence[Value]], primals: Sequence[Value], wanted: Sequence[bool] | None = None
) -> tuple[list[Value], Pull]:
    """The results of a function from arrays to a sequence of arrays, and a map from their gradients to the primals'.

    None stands for zero, on both sides of that map. Only float primals that are `wanted` get a gradient. The map's
    `guarded` flag says that the gradients came through a selection.
    """
    with nesting.transform_level() as level:
        arguments, leaves = list(primals), []
        for position, x in enumerate(primals):
            if (wanted is None or wanted[position]) and type_of(x).dtype.kind == "f":
                arguments[position] = Variable.wrap(entering(x), level)
                arguments[position]._own(leaf := Node(None, {}, ()))
                leaves.append((position, leaf))
        results = [leaving(y, level) for y in function(*arguments)]
    ours = [isinstance(y, Variable) and y.level == level for y in results]
    roots = [y._node if flag else None for y, flag in zip(results, ours, strict=True)]
    count = len(arguments)

    def pull(gradients: Sequence[Value], guarded: bool = False) -> list[Value]:
        seeds = [(root, seed) for root, seed in zip(roots, gradients, strict=True) if root and seed is not None]
        with np.errstate(all="ignore"):
            found = dict(backpropagate(seeds, leaves_only=True, behind_selection=guarded))
        pulled: list[Value] = [None] * count
        for position, leaf in leaves:
            pulled[position] = found.get(leaf)
        return pulled

    values = [
        (snapshot(y._data) if y._exposed else y._data) if flag else y for y, flag in zip(results, ours, strict=True)
    ]
    return values, pull
