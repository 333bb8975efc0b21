"""Forward mode: an array type that carries a tangent beside each value."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.boundaries import entering, fitted, leaving
from bibun.ops.elementwise import arccos, arccosh, arcsin, cbrt, divide, multiply, power, sqrt, stop_gradient
from bibun.ops.levels import paused
from bibun.ops.primitive import Primitive, Value, snapshot, type_of
from bibun.ops.slopes import Elementwise

_STEEP = frozenset([sqrt, cbrt, power, arcsin, arccos, arccosh])
"""Somewhere their slope is infinite although their value is finite."""


class Dual(nesting.Transformed):
    """A value and its tangent, which is None where it is zero.

    A primitive that computes both more cheaply at once has `push_together(tangents, operands, **params)`, which
    returns its result and its tangent.
    """

    __slots__ = ("masked", "tangent")

    def __init__(self, value: Value, tangent: Value, level: int, masked: bool = False) -> None:
        self.value, self.tangent, self.level = value, tangent, level
        self.masked = masked
        """The tangent came through a selection or a constant factor, so that a zero in it may mean "constant"."""
        self._origin = self._views = None

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        self.check_running()
        ours = [isinstance(x, Dual) and x.level == self.level for x in operands]
        values = [x.value if flag else x for x, flag in zip(operands, ours, strict=True)]
        tangents = [x.tangent if flag else None for x, flag in zip(operands, ours, strict=True)]
        if primitive is stop_gradient:
            return primitive(*values)
        masked = any(x.masked for x in compress(operands, ours))
        if self.level <= paused() or all(tangent is None for tangent in tangents):
            result, tangent = primitive(*values, **params), None
        elif hasattr(primitive, "push_together"):
            result, tangent = primitive.push_together(tangents, values, **params)
        else:
            result, tangent = primitive(*values, **params), None
            if any(each.dtype.kind == "f" for each in (result if primitive.multiple else [result])):
                with np.errstate(all="ignore"):
                    guard = {"guarded": True} if masked and primitive in _STEEP else {}
                    tangent = primitive.push(tangents, values, result, **params, **guard)
        if primitive.multiple:
            return tuple(map(self._wrap, result, [None] * len(result) if tangent is None else tangent))
        return self._wrap(result, tangent, masked or _masks(primitive, tangents, values))

    def _wrap(self, value: Value, tangent: Value, masked: bool = False) -> Value:
        # One without a tangent is wrapped too, so that a value that has one can be written into it.
        return value if value.dtype.kind == "b" else Dual(value, fitted(tangent, value), self.level, masked)

    def sources(self) -> Sequence[Value]:
        return [self.value, self.tangent]

    def snapshot(self) -> "Dual":
        return Dual(self.value, self.tangent, self.level, self.masked)

    def repoint(self, value: "Dual") -> None:
        if self.tangent is not None and self.level <= paused():
            nesting.refuse_unrecorded_write()
        self.value, self.tangent, self.masked = value.value, value.tangent, value.masked

    def release(self) -> Value:
        if self.tangent is not None and self.level > paused() and self.level in nesting.running:
            nesting.refuse_release()
        return snapshot(self.value)


def _masks(primitive: Primitive, tangents: Sequence[Value], values: Sequence[Value]) -> bool:
    """Whether some elements of the result may be constant, as in `maximum(x, 0)`, or in `times / x` at time zero."""
    if primitive is multiply or primitive is divide:
        return any(tangent is None and type_of(x).shape for tangent, x in zip(tangents, values, strict=True))
    return primitive.selects and isinstance(primitive, Elementwise)


def push_forward(
    function: Callable[..., Sequence[Value]], primals: Sequence[Value], tangents: Sequence[Value]
) -> tuple[list[Value], list[Value]]:
    """The results of a function from arrays to a sequence of arrays, and their tangents. None stands for zero."""
    with nesting.transform_level() as level:
        arguments = [
            x if tangent is None else Dual(entering(x), fitted(entering(tangent), x), level)
            for x, tangent in zip(primals, tangents, strict=True)
        ]
        results = [leaving(y, level) for y in function(*arguments)]
    pairs = [(y.value, y.tangent) if isinstance(y, Dual) and y.level == level else (y, None) for y in results]
    return [value for value, _ in pairs], [tangent for _, tangent in pairs]
