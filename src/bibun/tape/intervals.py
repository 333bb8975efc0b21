"""Interval analysis of a trace's integer scalars. It settles comparisons, and spares loops most of their checks."""

import collections
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from bibun.ops import elementwise
from bibun.ops.counting import size_value
from bibun.ops.gathering import check_index
from bibun.ops.shaping import broadcast, cast, reshape
from bibun.ops.sizes import Size
from bibun.tape.tape import Node, constant

Interval = tuple[Any, Any]
"""The least and the greatest value."""
_ANY = (-(2**63), 2**63 - 1)
_TRUTH = (0, 1)
_DEEPEST = 10
_FACTORS: dict[Any, Any] = {
    elementwise.add: (1, 1),
    elementwise.subtract: (1, -1),
    elementwise.negative: (-1,),
    **dict.fromkeys((cast, reshape, elementwise.stop_gradient), (1,)),
}


def interval_of(value: Any) -> Interval:
    """Of a Python integer, or of any kind of array that holds one integer."""
    if type(value) in (int, bool, Size):
        return value, value
    return value.recorder.intervals.get(value.index, _ANY) if hasattr(value, "recorder") else _ANY


def is_bounded(value: Any) -> bool:
    """Whether it is known not to have wrapped round."""
    return interval_of(value) != _ANY


def is_within(value: Any, size: int) -> bool:
    """Whether it is known to be in `range(size)`."""
    low, high = interval_of(value)
    return bool(low >= 0 and high < size)


def narrow(value: Any, low: Any, high: Any) -> None:
    """Declare that wherever this traced integer is computed, it lies between the two."""
    known = interval_of(value)
    value.recorder.intervals[value.index] = max(known[0], low), min(known[1], high)


def difference(a: Any, b: Any) -> int | None:
    """`a - b`, if that is a constant: as where one is `2 * i + 3` and the other `2 * i`."""
    terms: collections.Counter[Any] = collections.Counter()
    for value, sign in ((a, 1), (b, -1)):
        if type(value) in (int, Size):
            terms[None] += sign * value
        elif hasattr(value, "recorder"):
            _add_terms(terms, value.recorder, value.index, sign, _DEEPEST)
        else:
            terms[id(value)] += sign
    return None if any(factor for term, factor in terms.items() if term is not None) else terms[None]


def _add_terms(terms: Any, trace: Any, index: int, factor: int, depth: int) -> None:
    node, (low, high) = trace.nodes[index], trace.intervals.get(index, _ANY)
    ends = [trace.intervals.get(operand) for operand in node.operands]
    factors = _FACTORS.get(node.primitive) if depth and all(ends) else None
    if node.primitive is elementwise.multiply and depth and all(ends):
        factors = (ends[1][0], 0) if ends[1][0] == ends[1][1] else (0, ends[0][0]) if ends[0][0] == ends[0][1] else None
    if low == high:
        terms[None] += factor * low
    elif factors is None or node.type.dtype.kind != "i":
        terms[id(trace), index] += factor
    else:
        for operand, each in zip(node.operands, factors, strict=True):
            _add_terms(terms, trace, operand, factor * each, depth - 1)


def derive(node: Node, known: Mapping[int, Interval]) -> Interval:
    """For a node that holds one int64 or one truth value."""
    operands = [known.get(index) for index in node.operands]
    if node.primitive is constant:
        return (int(node.params["value"]),) * 2
    if node.primitive is size_value:
        return (node.params["size"],) * 2
    if node.primitive is check_index and node.params["size"]:
        return 0, node.params["size"] - 1
    if node.primitive is elementwise.where:
        operands = operands[1:]
    if node.primitive in _RULES and all(operands) and (node.type.dtype.kind == "i" or node.primitive in _ON_TRUTHS):
        low, high = _RULES[node.primitive](*operands)
        if _ANY[0] <= low and high <= _ANY[1]:  # Otherwise it may have wrapped round.
            return low, high
    return _ANY if node.type.dtype.kind == "i" else _TRUTH


def _at_corners(function: Callable[..., Any]) -> Callable[..., Interval]:
    """For a function that is monotonic in each operand."""

    def rule(*operands: Interval) -> Interval:
        corners = [+function(*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)

    return rule


def _equal(a: Interval, b: Interval) -> Interval:
    return (0, 0) if a[1] < b[0] or b[1] < a[0] else (1, 1) if len({*a, *b}) == 1 else _TRUTH


_ON_TRUTHS: dict[Any, Callable[..., Interval]] = {
    elementwise.less: _at_corners(operator.lt),
    elementwise.less_equal: _at_corners(operator.le),
    elementwise.greater: _at_corners(operator.gt),
    elementwise.greater_equal: _at_corners(operator.ge),
    elementwise.equal: _equal,
    elementwise.not_equal: lambda a, b: (1 - _equal(a, b)[1], 1 - _equal(a, b)[0]),
    elementwise.stop_gradient: lambda a: a,
    elementwise.logical_not: lambda a: (int(a[0] == a[1] == 0), int(a[0] <= 0 <= a[1])),
    elementwise.where: lambda a, b: (min(a[0], b[0]), max(a[1], b[1])),
}
_RULES: dict[Any, Callable[..., Interval]] = _ON_TRUTHS | {
    cast: lambda a: a,
    reshape: lambda a: a,
    broadcast: lambda a: a,
    elementwise.add: _at_corners(operator.add),
    elementwise.subtract: _at_corners(operator.sub),
    elementwise.multiply: _at_corners(operator.mul),
    elementwise.negative: _at_corners(operator.neg),
    elementwise.minimum: _at_corners(min),
    elementwise.maximum: _at_corners(max),
    elementwise.absolute: lambda a: (max(a[0], -a[1], 0), max(-a[0], a[1])),
    elementwise.square: lambda a: (0, max(-a[0], a[1]) ** 2),
    elementwise.floor_divide: lambda a, b: _at_corners(operator.floordiv)(a, b) if b[0] > 0 else (-math.inf, math.inf),
    elementwise.remainder: lambda a, b: (0, b[1] - 1) if b[0] > 0 else (-math.inf, math.inf),
}
