"""The path condition of each node of a graph: whether a root depends on it, given the branches taken at run time."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node, ancestors, pick
from bibun.ops import path_conditions
from bibun.ops.cotangents import Mask, Sparse
from bibun.ops.gathering import require
from bibun.ops.path_conditions import both, either
from bibun.ops.primitive import Primitive, Shape, Value
from bibun.ops.shaping import spread_to
from bibun.ops.slopes import Elementwise


def conditions(root: Node) -> dict[Node, Value]:
    """The condition of each node behind `root`, for a backward pass. Empty where no gradient can be missing."""
    return _conditions([root], at_run_time=True) if path_conditions.begin() else {}


def certain_from(roots: Sequence[Node]) -> dict[Node, bool]:
    """For each node behind the roots, whether they depend on it whichever branches are taken."""
    return _conditions(roots, at_run_time=False)


def _conditions(roots: Sequence[Node], at_run_time: bool) -> dict[Node, Value]:
    @functools.cache
    def dependencies(node: Node) -> list[list[Value]]:
        return node.primitive.dependencies(node.wanted, node.operands, node.params, at_run_time=at_run_time)

    nodes = sorted(ancestors(roots), key=lambda node: node.order)
    found = dict[Node, Value].fromkeys(nodes, False) | dict.fromkeys(roots, True)
    for node in nodes:
        if not node.parents or node.primitive.has_paths(node.params):
            continue
        parents: Any = node.parents
        if node.primitive is pick and (whole := parents[0]).primitive.has_paths(whole.params):
            # Each result has its own conditions, so they go straight from its pick to the operation's operands.
            parents, passes = [whole, *whole.parents], [True, *dependencies(whole)[node.params["index"]]]
        else:
            passes = node.primitive.differentiable_operands(node.operands)
        for parent, flag in zip(parents, passes, strict=True):
            if parent is not None:
                found[parent] = either(found[parent], both(found[node], flag))
    return found


def only_if_used(
    primitive: Primitive, seed: Any, mask: Any, gradients: Sequence[Value], masks: Sequence[Any]
) -> tuple[list[Value], list[Any]]:
    """What a rule gave, but zero and unused if no element of its results is used, as behind a branch not taken.

    Eagerly the rule would then not have run. Here it ran on zeros, which an infinite operand turns into NaN.
    """
    gradients, masks = list(gradients), list(masks)
    given = [b for a, b in zip(seed, mask, strict=True) if a is not None] if primitive.multiple else [mask]
    if not all(given) or isinstance(primitive, Elementwise) or primitive.moves or primitive.selects:
        return gradients, masks  # Those rules follow masks by themselves.
    condition = functools.reduce(either, (np.any(each()) for each in given))
    for at, gradient in enumerate(gradients):
        if gradient is not None and not isinstance(gradient, Sparse):  # A sparse one has only moved those zeros.
            masks[at] = Mask(functools.partial(_used_if, condition, gradient.shape), masks[at])
            gradients[at] = np.where(condition, gradient, 0)
    return gradients, masks


def _used_if(condition: Value, shape: Shape, used: Value) -> Value:
    return spread_to(np.logical_and(condition, True if used is None else used), shape)


def may_be_constant(root: Node, message: str) -> bool:
    """Whether some branches leave `root` without any leaf. The call will raise `message` if it takes others."""
    found = conditions(root)
    depends = functools.reduce(either, (flag for node, flag in found.items() if not node.parents), not found)
    if depends is not True:
        require(np.logical_not(depends), message, TypeError)
    return depends is not True
