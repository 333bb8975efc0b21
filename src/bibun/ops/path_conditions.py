"""Path conditions: whether a gradient exists at all, where that depends on a branch that is taken at run time.

Eagerly, a `Variable` that the taken branch does not use keeps `grad = None`. A trace must give it zeros instead. The
condition under which the gradient is real is kept beside them, so that an optimizer can skip it as it would eagerly.
A condition is a Python bool where it is known, and otherwise a boolean scalar of some array type.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bibun.ops.gathering import require
from bibun.ops.primitive import Value
from bibun.ops.recording import Retrace, running_trace

_IN_DOUBT = (
    "a gradient is all zeros, and the compiled function cannot tell whether it should be None: it comes through a "
    "derivative of a bb.cond that uses a value in one branch only. Let the other branch use it too, as in 0 * x."
)
_ABSENT = (
    "the compiled function reads a .grad that is None on this call, as the branch that uses the Variable "
    "was not taken. Let a bibun optimizer update it, or let both branches use it, as in y + 0 * w.sum()."
)


class AbsentGradientError(Retrace, ValueError):
    """A trace that leaves Python's branches to Python can give None."""


@dataclass
class _Padding:
    """Whether a trace holds a primitive that `pads`. If so, a graph may depend on more than it would eagerly."""

    found: bool = False
    start: int = 0
    """The trace's earlier nodes belong to backward passes that have ended, and that no later graph goes through."""


_paddings: weakref.WeakKeyDictionary[Any, _Padding] = weakref.WeakKeyDictionary()
"""For each trace that keeps conditions."""


def either(first: Value, second: Value) -> Value:
    if first is True or second is False:
        return first
    return second if second is True or first is False else np.logical_or(first, second)


def both(first: Value, second: Value) -> Value:
    if first is False or second is True:
        return first
    return second if second is False or first is True else np.logical_and(first, second)


def begin() -> bool:
    """Prepare to keep the conditions of a backward pass. False if there can be none: no loop or branch is recorded."""
    trace = running_trace()
    if trace is None or not any(node.primitive.has_body for node in trace.nodes):
        return False
    padding = _paddings.setdefault(trace, _Padding())
    padding.found |= any(node.primitive.pads(node.params) for node in trace.nodes[padding.start :])
    return True


def has_branched() -> bool:
    """Whether the running code has passed a branch that is decided only at run time."""
    trace = running_trace()
    return trace is not None and any(node.primitive.has_branches(node.params) for node in trace.nodes)


def of(gradient: Any) -> Value:
    """The condition under which a Variable's `grad` would not be None eagerly."""
    if gradient is None or running_trace() is None:
        return gradient is not None
    # A body's trace may read a gradient that an enclosing one made.
    return next((each.conditions[id(gradient)][1] for each in list(_paddings) if id(gradient) in each.conditions), True)


def keep(gradient: Any, condition: Value) -> None:
    """Keep the condition beside a gradient, until the trace ends."""
    if (trace := running_trace()) is not None:
        _paddings.setdefault(trace, _Padding())
        trace.conditions[id(gradient)] = (gradient, condition)


def end(gradients: Iterable[Any]) -> None:
    """Close a backward pass that `begin` opened, given the Variables that hold its gradients."""
    trace = running_trace()
    if not all(gradient.requires_grad for gradient in gradients):
        _paddings[trace].start = len(trace.nodes)


def vouch(gradient: Value, condition: Value) -> None:
    """Have the call raise if the condition may be true only because of padding, which gives nothing but zeros."""
    if _paddings.get(running_trace(), _Padding()).found and gradient.size and condition is not False:
        require(
            either(np.logical_not(condition), np.any(running_trace().lift(gradient) != 0)),
            _IN_DOUBT,
            AbsentGradientError,
        )


def insist(gradient: Any) -> None:
    """Have the call raise if the gradient would be None. Call it when users' code reads `grad`, and so gets zeros."""
    if gradient is not None and (condition := of(gradient)) is not True:
        require(condition, _ABSENT, AbsentGradientError)
