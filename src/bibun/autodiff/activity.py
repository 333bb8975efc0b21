"""Activity analysis: which elements of a value depend on what is being differentiated.

The others add nothing to a derivative, even through an infinite slope: `sqrt(times / tau)` is constant at time zero.
A zero tangent does not show which they are, since `x**3` has one at 0. An activity is a bool, or an array of them.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.ops.elementwise import divide, multiply, power
from bibun.ops.path_conditions import either
from bibun.ops.primitive import ArrayType, Params, Primitive, Value, Wrapper, type_of
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.slopes import Elementwise, Gate, finite_unless, is_known_finite

_ABSORBING: dict[Primitive, tuple[int, ...]] = {multiply: (0, 1), divide: (0,), power: (0,)}
"""The operands in which a constant zero makes the result a constant zero."""


def of_result(
    primitive: Primitive, active: Sequence[Value], operands: Sequence[Value], result: Value, params: Params
) -> Value:
    """The activity of a primitive's result, from those of its operands."""
    if isinstance(primitive, Elementwise):
        return _elementwise(primitive, active, operands, result)
    if all(type(each) is bool for each in active):
        return True
    if primitive.selects or primitive.moves:
        ones = [
            None if each is False else spread_to(as_dtype(np.True_ & each, x.dtype), x.shape)
            for each, x in zip(active, operands, strict=True)
        ]
        return primitive.jvp(ones, operands, result, **params) != 0
    return reduce(either, [each if type(each) is bool else np.any(each) for each in active])


def _elementwise(primitive: Elementwise, active: Sequence[Value], operands: Sequence[Value], result: Value) -> Value:
    """Elements become constant in `maximum(x, 0)`, and in `times / x` at time zero."""
    found: Value = False
    for slope, each, x in zip(primitive.slopes, active, operands, strict=True):
        if isinstance(slope, Gate) and each is not False:
            each = each & (slope.rule(np.ones((), x.dtype), *operands, result) != 0)
        found = either(found, slope is not None and each)
    for at in _ABSORBING.get(primitive, ()):
        # A graph may not have kept a numerator, but the quotient is zero where that is.
        factor = result if isinstance(operands[at], Node | ArrayType) else operands[at]
        if active[at] is not True and factor is not None and _may_absorb(factor, operands):
            found = found & (active[at] | np.not_equal(factor, 0))
    return found


def _may_absorb(factor: Value, operands: Sequence[Value]) -> bool:
    if isinstance(factor, Wrapper):  # Following a run-time scale, such as a weight, would cost every later element.
        return bool(factor.shape) or not any(type_of(x).shape for x in operands)
    return not factor.all() if type(factor) is np.ndarray else factor == 0


def confine(node: Node, gradients: Sequence[Value], known: dict[Node, Value]) -> list[Value]:
    """The gradients that a steep node's rule gave, with nothing infinite for the constant elements of its operands."""
    return [
        x if parent is None or x is None or is_known_finite(x) else finite_unless(_of_node(parent, known), x)
        for parent, x in zip(node.parents, gradients, strict=True)
    ]


def _of_node(start: Node, known: dict[Any, Value]) -> Value:
    """Reverse mode works activities out on demand, from what the graph has kept."""
    waiting = [start]
    while waiting:
        node = waiting[-1]
        primitive = node.primitive
        if node in known:
            waiting.pop()
        elif not node.parents or not _keeps_elements_apart(primitive):
            known[node] = True
        elif missing := [parent for parent in node.parents if parent is not None and parent not in known]:
            waiting += missing
        else:
            active = [parent is not None and known[parent] for parent in node.parents]
            known[node] = of_result(primitive, active, node.operands, node.result, node.params)
    return known[start]


def _keeps_elements_apart(primitive: Primitive) -> bool:
    """Past a product or a loop, all elements count as active: looking further would cost more than their gradients."""
    return not primitive.multiple and (isinstance(primitive, Elementwise) or primitive.selects or primitive.moves)
