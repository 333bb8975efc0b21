"""`+`, `-`, `*` and `/` of Variables that hold plain floats, where `Variable.apply` costs several times NumPy's work.

They record the very node that `apply` would, and leave every other case to it. Without this file, only speed changes.
"""

from collections.abc import Callable
from typing import Any

from bibun.autodiff.graph import Node, saved
from bibun.ops.cones import MAGNITUDES
from bibun.ops.elementwise import add, divide, multiply, subtract
from bibun.ops.levels import paused
from bibun.ops.nans import detecting
from bibun.ops.operands import Forwarding, operand, takes_operators, ufunc_operand
from bibun.ops.primitive import PLAIN, Primitive, Value, placeholder

_CONSTANTS = PLAIN | {float, int, complex}


def add_operators(kind: type[Any]) -> None:
    """`kind` is `Variable`."""
    for name, primitive in {"add": add, "sub": subtract, "mul": multiply, "truediv": divide}.items():
        for prefix, method in zip(("", "r"), _operators(kind, primitive), strict=True):
            setattr(kind, f"__{prefix}{name}__", method)


def _operators(
    kind: type[Any], primitive: Primitive
) -> tuple[Callable[[Any, Any], Value], Callable[[Any, Any], Value]]:
    evaluate, params = primitive.evaluate, dict[str, Any]()
    plans: list[Any] = [(*primitive.reads(x), x) for x in ((True, True), (True, False), (False, True))]
    both, left, right = plans  # What the rule reads, by which operands need a gradient.

    def operator(a: Any, b: Any) -> Value:
        # `lead` is a Variable among the two. Their data are `x` and `y`, and their nodes `first` and `second`.
        if type(a) in _CONSTANTS or not isinstance(a, kind):
            lead, plan, x, first, y, second = b, right, a, None, b._value, b._node
        elif type(b) in _CONSTANTS or not isinstance(b, kind):
            lead, plan, x, first, y, second = a, left, a._value, a._node, b, None
        elif a.level == b.level and a._node and b._node and a._node.primitive not in MAGNITUDES:
            lead, plan, x, first, y, second = a, both, a._value, a._node, b._value, b._node
        else:
            return primitive(a, b)
        if type(x) in _CONSTANTS and type(y) in _CONSTANTS and lead._node and lead.level > paused() and not detecting():
            try:
                z = evaluate(x, y)
            except TypeError:  # `operand` has a clearer error for a constant of the wrong kind.
                z = None
            if type(z) in PLAIN and z.dtype.kind in "fc":
                reads_left, reads_right, reads_result, wanted = plan
                kept = [
                    saved(x, x is a or a._exposed) if reads_left else first or placeholder(x),
                    saved(y, y is b or b._exposed) if reads_right else second or placeholder(y),
                ]
                node = Node(primitive, params, [first, second], kept, z if reads_result else None, wanted)
                return lead._wrap_result(z, node)
        if isinstance(b, Forwarding):
            return operator(a, operand(b))
        return NotImplemented if takes_operators(b) else primitive(ufunc_operand(a), ufunc_operand(b))

    return operator, lambda self, other: operator(other, self)
