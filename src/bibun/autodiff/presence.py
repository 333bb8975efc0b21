"""Whether a traced gradient would exist eagerly, where a branch that is not taken leaves its `Variable`s none.

A trace must give such a `Variable` zeros. The condition is kept beside them, so that an optimizer can pass it by.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.autodiff.usage import Usage
from bibun.ops.gathering import require
from bibun.ops.primitive import Shape, Value
from bibun.ops.recording import running_trace
from bibun.ops.shaping import spread_to
from bibun.tape import tape

_IN_DOUBT = (
    "a gradient is all zeros, and the compiled function cannot tell whether it should be None: it comes through a "
    "derivative of a bb.cond that uses a value in one branch only. Let the other branch use it too, as in 0 * x."
)
_ABSENT = (
    "the compiled function reads a .grad that is None on this call, as the branch of bb.cond that uses the Variable "
    "was not taken. Let a bibun optimizer update it, or let both branches use it, as in y + 0 * w.sum()."
)


@dataclass
class _Survey:
    """What is known of a trace in which a gradient may be missing."""

    done: int = 0
    """How many of its nodes need no look."""
    padded: bool = False
    """It has a derivative with zeros for what is missing, so a graph may hold more than it would eagerly."""


_surveys: weakref.WeakKeyDictionary[Any, _Survey] = weakref.WeakKeyDictionary()


def conditions(root: Node) -> dict[Node, Value]:
    """For each node behind `root`, whether `root` depends on it: a bool, or a traced one. Empty if all are true."""
    trace = running_trace()
    if trace is None or not any(map(tape.subtapes, trace.nodes)):
        return {}
    survey = _surveys.setdefault(trace, _Survey())
    survey.padded |= any(map(_pads, trace.nodes[survey.done :]))
    return _conditions([root])


def has_branches(node: Any) -> bool:
    """Whether a node of a graph or a tape is a `cond`, or has one in its bodies."""
    inner = (each for body in tape.subtapes(node) for each in body.nodes)
    return getattr(node.primitive, "is_python", False) or any(map(has_branches, inner))


def where_present(roots: Sequence[Node]) -> Callable[..., Iterable[tuple]]:
    """Like `zip` for a node's parents, their gradients and their usages, but zero if no root depends on the node.

    Eagerly its rule would not run at all. Here it runs on zeros, which an infinite operand turns into NaN.
    """
    doubts = {id(node.parents): flag for node, flag in _conditions(roots).items() if flag is not True}

    def parts(parents: Sequence[Node | None], pulled: Iterable[Value], usages: Iterable[Any]) -> Iterator[tuple]:
        condition = doubts.get(id(parents), True)
        for parent, part, usage in zip(parents, pulled, usages, strict=False):
            if condition is not True and parent is not None and part is not None:
                usage = Usage(functools.partial(_used_if, condition, part.shape), usage)
                part = np.where(condition, part, 0)
            yield parent, part, usage

    return parts


def _used_if(condition: Value, shape: Shape, mask: Value) -> Value:
    return spread_to(np.logical_and(condition, True if mask is None else mask), shape)


def may_be_constant(root: Node, message: str) -> bool:
    """Whether some branches leave `root` without any leaf. The call will raise `message` if it takes others."""
    found = conditions(root)
    depends = functools.reduce(either, (flag for node, flag in found.items() if not node.parents), not found)
    if depends is not True:
        require(np.logical_not(depends), message, TypeError)
    return depends is not True


def _conditions(roots: Sequence[Node]) -> dict[Node, Value]:
    # It is made of loops, whose rules use Variables.
    from bibun.control.dependence import has_paths, open_operands, reaches

    paths = functools.cache(lambda whole: reaches(whole.primitive, whole.operands, whole.wanted, whole.params))
    found = dict[Node, Value].fromkeys(roots, True)
    nodes = list(found)
    for node in nodes:
        for parent in filter(None, node.parents):
            if parent not in found:
                found[parent] = False
                nodes.append(parent)
    for node in sorted(nodes, key=lambda node: node.order):
        if has_paths(node.primitive, node.params):  # Each of its picks has passed on its own condition.
            continue
        parents = node.parents
        passes = open_operands(node.primitive, node.operands if node.primitive else parents)
        whole: Any = node.parents[0] if node.primitive is None and node.parents else None
        if whole and has_paths(whole.primitive, whole.params):
            parents, passes = [whole, *whole.parents], [True, *paths(whole)[node.params["index"]]]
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
    if gradient is None or running_trace() is None:
        return gradient is not None
    # A body's trace may read a gradient that an enclosing one made.
    return next((each.conditions[id(gradient)][1] for each in list(_surveys) if id(gradient) in each.conditions), True)


def keep(gradient: Any, condition: Value) -> None:
    """Keep the condition beside a gradient."""
    if (trace := running_trace()) is not None:
        _surveys.setdefault(trace, _Survey())
        trace.conditions[id(gradient)] = (gradient, condition)


def note(gradient: Any, condition: Value) -> None:
    """As `keep`, for what a backward pass has just found."""
    keep(gradient, condition)
    vouch(gradient._value, condition)
    trace = running_trace()
    if not gradient.requires_grad:  # Then no later graph goes through this pass.
        _surveys[trace].done = len(trace.nodes)


def vouch(gradient: Value, condition: Value) -> None:
    """Have the call raise if the condition may be true only because of padding. Padding gives nothing but zeros."""
    if _surveys.get(running_trace(), _Survey()).padded and gradient.size and condition is not False:
        require(either(np.logical_not(condition), np.any(running_trace().lift(gradient) != 0)), _IN_DOUBT)


def insist(gradient: Any) -> None:
    """Have the call raise if the gradient would be None. The user's code has been handed the zeros."""
    if gradient is not None and (condition := of(gradient)) is not True:
        require(condition, _ABSENT)


def _pads(node: tape.Node) -> bool:
    inner = (each for body in tape.subtapes(node) for each in body.nodes)
    return getattr(node.primitive, "pads", False) or any(map(_pads, inner))
