"""`Variable.apply` unrolled for the commonest eager calls: elementwise ones, on plain arrays, that are recorded.

It only saves time: on small arrays the general way takes several times as long as NumPy's own work. Each shortcut
records the very node that `apply` would, and hands any other case on to it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.autodiff.graph import Node
from bibun.autodiff.storage import Storage, saved
from bibun.ops import elementwise
from bibun.ops.levels import paused
from bibun.ops.operands import operand
from bibun.ops.primitive import PLAIN, Value, placeholder
from bibun.ops.registry import UFUNCS
from bibun.ops.slopes import Elementwise

_CONSTANTS = PLAIN | {float, int}
_NO_PARAMS: dict[str, Any] = {}


def _with_one(primitive: Elementwise) -> Callable[[Any], Value]:
    evaluate, wanted = primitive.evaluate, (True,)
    reads_operand, reads_result = primitive.reads(wanted)

    def shortcut(a: Any) -> Value:
        x, parent = a._value, a._node
        if parent is None or type(x) not in PLAIN or a.level <= paused() or x.dtype.kind != "f":
            return primitive(a)
        y = evaluate(x)
        kept = [saved(x, a._exposed) if reads_operand else parent]
        return a.result(y, Node(primitive, _NO_PARAMS, [parent], kept, y if reads_result else None, wanted))

    return shortcut


def _with_two(primitive: Elementwise) -> Callable[[Any, Any], Value]:
    evaluate = primitive.evaluate
    plans: list[Any] = [(*primitive.reads(wanted), wanted) for wanted in ((True, True), (True, False), (False, True))]
    both, left, right = plans

    def shortcut(a: Any, b: Any) -> Value:
        lead: Any = None
        if not isinstance(a, Storage):
            if isinstance(b, Storage) and b._node is not None:
                lead, plan, x, first, y, second = b, right, a, None, b._value, b._node
        elif not isinstance(b, Storage):
            if a._node is not None:
                lead, plan, x, first, y, second = a, left, a._value, a._node, b, None
        elif a._node is not None and b._node is not None and a.level == b.level:
            lead, plan, x, first, y, second = a, both, a._value, a._node, b._value, b._node
        if lead is None or type(x) not in _CONSTANTS or type(y) not in _CONSTANTS or lead.level <= paused():
            return primitive(operand(a), operand(b))
        try:
            z = evaluate(x, y)
        except TypeError:  # A constant of the wrong kind gets a clearer error below.
            z = None
        if type(z) not in PLAIN or z.dtype.kind != "f":
            return primitive(operand(a), operand(b))
        reads_left, reads_right, reads_result, wanted = plan
        kept = [
            saved(x, x is a or a._exposed) if reads_left else first or placeholder(x),
            saved(y, y is b or b._exposed) if reads_right else second or placeholder(y),
        ]
        return lead.result(z, Node(primitive, _NO_PARAMS, [first, second], kept, z if reads_result else None, wanted))

    return shortcut


SHORTCUTS: dict[Any, Callable[..., Value]] = {
    primitive.evaluate: (_with_one if len(primitive.slopes) == 1 else _with_two)(primitive)
    for primitive in vars(elementwise).values()
    if type(primitive) is Elementwise and any(primitive.slopes) and UFUNCS.get(primitive.name) is primitive
}
"""For each ufunc that is a primitive with a slope."""


def operators(ufunc: np.ufunc) -> tuple[Any, Any]:
    """The plain and the reflected form of a binary operator."""
    shortcut = SHORTCUTS[ufunc]
    return shortcut, lambda self, other: shortcut(other, self)
