"""Whether a traced gradient would exist eagerly, where a branch that is not taken leaves its `Variable`s none.

A trace must give such a `Variable` zeros. The condition is kept beside them, so that an optimizer can pass it by.
"""

from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.ops.primitive import Value
from bibun.ops.recording import running_trace


def conditions(root: Node) -> dict[Node, Value]:
    """For each node behind `root`, the traced truth of `root` depending on it, or True. Empty if there is no branch."""
    trace = running_trace()
    if trace is None or not any(hasattr(step.primitive, "reaches") for step in trace.nodes):
        return {}
    nodes, found = [root], dict[Node, Value]({root: True})
    for node in nodes:
        for parent in filter(None, node.parents):
            if parent not in found:
                found[parent] = False
                nodes.append(parent)
    for node in sorted(nodes, key=lambda node: node.order):
        parents, passes = node.parents, [True] * len(node.parents)
        whole: Any = node.parents[0] if node.primitive is None and node.parents else None
        if whole and hasattr(whole.primitive, "reaches"):
            parents = whole.parents
            passes = whole.primitive.reaches(node.params["index"], whole.operands.__getitem__, **whole.params)
        for each, flag in zip(parents, passes, strict=True):
            if each is not None:
                found[each] = either(found[each], both(found[node], flag))
    return found


def either(first: Value, second: Value) -> Value:
    if first is True or second is False:
        return first
    return second if second is True or first is False else np.logical_or(first, second)


def both(first: Value, second: Value) -> Value:
    if first is False or second is True:
        return first
    return second if second is False or first is True else np.logical_and(first, second)


def of(gradient: Any) -> Value:
    """Whether a Variable's `grad` would be there eagerly: a bool, or a traced one."""
    if gradient is None:
        return False
    trace = running_trace()
    return True if trace is None else trace.conditions.get(id(gradient), (gradient, True))[1]


def note(gradient: Any, condition: Value) -> None:
    if (trace := running_trace()) is not None:
        trace.conditions[id(gradient)] = (gradient, condition)
