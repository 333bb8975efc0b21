"""Reverse mode as a transform: `Variable`s at a level of their own."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.backward import backpropagate
from bibun.autodiff.boundaries import entering, leaving
from bibun.autodiff.graph import Node
from bibun.autodiff.usage import Usage, either
from bibun.autodiff.variable import Variable
from bibun.ops.primitive import Value, snapshot, type_of

Pull = Callable[..., Any]


def linearize(
    function: Callable[..., Sequence[Value]], primals: Sequence[Value], wanted: Sequence[bool] | None = None
) -> tuple[list[Value], Pull]:
    """The results of a function from arrays to a sequence of arrays, and a map from their gradients to the primals'.

    None stands for zero, on both sides of that map. Only float primals that are `wanted` get a gradient. Given
    the gradients' `usages` too, the map also returns those of the primals.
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

    def pull(gradients: Sequence[Value], usages: Sequence[Usage | None] | None = None) -> Any:
        seeds, known = [], dict[Node, Any]()
        for root, seed, usage in zip(roots, gradients, usages or [None] * len(roots), strict=True):
            if root and seed is not None:
                seeds.append((root, seed))
                known[root] = either(known.get(root, usage), usage)
        with np.errstate(all="ignore"):
            found = dict(backpropagate(seeds, leaves_only=True, usages=known))
        pulled: list[Value] = [None] * count
        passed: list[Usage | None] = [None] * count
        for position, leaf in leaves:
            pulled[position], passed[position] = found.get(leaf), known.get(leaf)
        return pulled if usages is None else (pulled, passed)

    values = [
        (snapshot(y._value) if y._exposed else y._value) if flag else y for y, flag in zip(results, ours, strict=True)
    ]
    return values, pull
