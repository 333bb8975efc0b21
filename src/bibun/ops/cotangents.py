"""What reverse mode passes from rule to rule besides dense arrays: cotangent masks, and sparse cotangents.

An element that a selection left out contributes nothing, whatever its slope. A zero cotangent does not show which those
are: in `cos(sqrt(x))` at 0 it belongs to an element that is used. So a mask of the used elements travels beside it.
"""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from bibun.ops.sizes import spread


class Mask:
    """The booleans `rule(*values of the sources)`. Few masks are ever needed, so each is computed on its first call.

    Wherever a mask is expected, None stands for one that is true everywhere.
    """

    __slots__ = ("rule", "sources", "value")

    def __init__(self, rule: Callable[..., Any], *sources: "Mask | None") -> None:
        self.rule: Any = rule
        self.sources = sources
        self.value: Any = None

    def __call__(self) -> Any:
        waiting = [self]  # A chain of masks can be as long as the graph, which is too deep for recursion.
        while waiting:
            last = waiting[-1]
            if missing := [source for source in last.sources if source and source.rule]:
                waiting += missing
            elif waiting.pop().rule:
                last.value = last.rule(*(source and source.value for source in last.sources))
                last.rule, last.sources = None, ()
        return self.value


def union(first: Mask | None, second: Mask | None) -> Mask | None:
    """The mask of a sum of two cotangents."""
    return first if first is second else first and second and Mask(operator.or_, first, second)


def indicator(used: Any, like: Any) -> Any:
    """A cotangent of `like`'s type with ones where a mask's value is true. A rule that only moves elements maps it to
    the indicator of its operand's mask."""
    return spread(np.ones((), like.dtype), like.shape) if used is None else used.astype(like.dtype)


Cotangent: TypeAlias = tuple[Any, Any]
"""A gradient and its mask. For an operation with several results, a list of each, with None for a missing gradient."""


class Sparse:
    """A cotangent that changes only a small part of a sum, and so can be added at the cost of that part."""

    __slots__ = ()

    def add_to(self, total: Cotangent | None, mask: Any, writable: Callable[[np.ndarray], np.ndarray]) -> Cotangent:
        """The sum with `total`. `writable(array)` gives the array if nothing else holds it, and otherwise a copy."""
        raise NotImplementedError
