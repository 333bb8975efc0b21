"""Which elements of a value the result uses. Those that a selection left out contribute nothing, whatever their slope.

A zero gradient does not tell: in `cos(sqrt(x))` at 0 it belongs to an element that is used. So a mask travels beside
the gradient. None stands for a mask that is true everywhere.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bibun.ops.elementwise import where
from bibun.ops.primitive import Linear, Shape, Value
from bibun.ops.shaping import as_dtype, reduce_sum, reshape, spread_to, sum_to, transpose
from bibun.ops.slopes import Elementwise, Gate
from bibun.ops.windows import concatenate

if TYPE_CHECKING:
    from bibun.autodiff.graph import Node


class Usage:
    """The mask `rule(*masks of the sources)`. Few are ever needed, so it is computed on the first call."""

    __slots__ = ("mask", "rule", "sources")

    def __init__(self, rule: Callable[..., Value], *sources: "Usage | None") -> None:
        self.rule: Any = rule
        self.sources = sources
        self.mask: Value = None

    def __call__(self) -> Value:
        waiting = [self]  # A chain of masks can be as long as the graph, which is too deep for recursion.
        while waiting:
            last = waiting[-1]
            if missing := [source for source in last.sources if source and source.rule]:
                waiting += missing
            elif waiting.pop().rule:
                last.mask = last.rule(*(source and source.mask for source in last.sources))
                last.rule, last.sources = None, ()
        return self.mask


def either(first: Usage | None, second: Usage | None) -> Usage | None:
    """The usage of a sum of two gradients."""
    return first if first is second else first and second and Usage(operator.or_, first, second)


def summed_to(usage: Usage | None, shape: Shape) -> Usage | None:
    return usage and Usage(lambda mask: sum_to(as_dtype(mask, np.dtype(np.float32)), shape) != 0, usage)


def of_operands(node: "Node", gradient: Any, usage: Any) -> Sequence[Usage | None]:
    """The usage of each gradient that the node's rule gives. Several results have a list of gradients and of usages."""
    primitive: Any = node.primitive
    if isinstance(primitive, Elementwise):
        if not primitive.selects:
            return [usage] * len(node.parents)
        return [
            Usage(partial(_through_gate, node, slope), usage) if parent and isinstance(slope, Gate) else usage
            for parent, slope in zip(node.parents, primitive.slopes, strict=True)
        ]
    if primitive is concatenate and usage is not None:  # Splitting the mask anew for each part would be quadratic.
        parts = Usage(lambda mask: primitive.vjp(mask, node.wanted, node.operands, None, **node.params), usage)
        return [Usage(operator.itemgetter(at), parts) if flag else None for at, flag in enumerate(node.wanted)]
    if not (primitive.selects or isinstance(primitive, Linear)):
        return [None] * len(node.parents)  # It mixes elements, as a contraction does, so all count as used.
    given = [each is not None for each in gradient] if primitive.multiple else None
    sources = usage if primitive.multiple else [usage]
    return [Usage(partial(_moved, node, at, given), *sources) if flag else None for at, flag in enumerate(node.wanted)]


# A rule that only moves or stops gradients shows which elements are used when it is given ones for those.


def _through_gate(node: "Node", gate: Gate, mask: Value) -> Value:
    if gate.passes:
        passes = gate.passes(*node.operands, node.result)
        return spread_to(passes, node.shape) if mask is None else mask & passes
    return spread_to(gate.rule(_ones(mask, node), *node.operands, node.result) != 0, node.shape)


def _moved(node: "Node", position: int, given: Sequence[bool] | None, *masks: Value) -> Value:
    primitive: Any = node.primitive
    if primitive in (reshape, transpose, reduce_sum):  # Their rules are views, which take a mask as it is.
        return primitive.transpose(masks[0], node.operands[0], **node.params)
    if given is None:
        ones = _ones(masks[0], node)
    else:
        ones = [_ones(mask, y) if flag else None for mask, y, flag in zip(masks, node.result, given, strict=False)]
    wanted = tuple(at == position for at in range(len(node.parents)))
    return primitive.vjp(ones, wanted, node.operands, node.result, **node.params)[position] != 0


def _ones(mask: Value, like: Any) -> Value:
    return spread_to(np.ones((), like.dtype), like.shape) if mask is None else as_dtype(mask, like.dtype)


# Into and out of a tape, the mask travels in the sign of the gradient's zeros, so a loop carries no more arrays for it.


def marked(gradient: Value, usage: Usage | None) -> Value:
    """The same gradient, with -0.0 for the zeros that are used and 0.0 for the others."""
    if gradient is None:
        return None
    signed = -(0.0 - gradient)
    return signed if usage is None else where(usage(), signed, 0)


def is_used(gradient: Value) -> Value:
    """The mask of a gradient that is `marked`."""
    return (gradient != 0) | np.signbit(gradient)


def read_marks(gradient: Value) -> Usage | None:
    return None if gradient is None else Usage(partial(is_used, gradient))
