"""Forward mode: an array type that carries a tangent beside each value."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from bibun.autodiff import activity, nesting
from bibun.autodiff.boundaries import entering, fitted, leaving
from bibun.ops import nans
from bibun.ops.cones import MAGNITUDES, squared_magnitude
from bibun.ops.elementwise import stop_gradient
from bibun.ops.gathering import require
from bibun.ops.levels import paused
from bibun.ops.path_conditions import both, either
from bibun.ops.primitive import Primitive, Value, snapshot


class Dual(nesting.Transformed):
    """A value and its tangent, which is None where it is zero."""

    __slots__ = ("active", "condition", "signed", "tangent")

    def __init__(self, value: Value, tangent: Value, level: int, active: Value = True, condition: Value = True) -> None:
        super().__init__(value, level)
        self.tangent = tangent
        self.active = active
        """False for the elements that are known to be constant."""
        self.condition = condition
        """The tangent's path condition. Where it fails, a branch gave zeros for what would be None eagerly."""
        self.signed: Dual | None = None
        """What it is the magnitude of, if `abs` made it."""

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        self.check_running()
        values, tangents, active, conditions = list(operands), [None] * len(operands), [False] * len(operands), {}
        for at, x in enumerate(operands):
            if isinstance(x, Dual) and x.level == self.level:
                values[at] = x.value
                if x.tangent is not None:
                    tangents[at], active[at], conditions[at] = x.tangent, x.active, x.condition
        if primitive is stop_gradient:
            return primitive(*values)
        is_certain = all(each is True for each in conditions.values())
        if self.level <= paused() or not conditions:
            result, tangent = primitive(*values, **params), None
        elif 0 in conditions and (result := operands[0]._squared(primitive, operands)) is not None:
            return result
        elif primitive.has_body and (not is_certain or primitive.has_branches(params)):
            result, tangent = primitive.value_and_jvp(tangents, values, params)
            given = [conditions.get(at, False) for at in range(len(values))]
            return tuple(map(self._wrap_if, result, tangent, primitive.depends_on_any(given, values, params)))
        elif not is_certain:
            return self._apply_in_parts(primitive, values, tangents, active, conditions, params)
        elif primitive.steep:
            result = primitive(*values)
            with np.errstate(all="ignore"):
                tangent = primitive.jvp(tangents, values, result, active)
        else:
            result, tangent = primitive.value_and_jvp(tangents, values, params)
        if nans.detecting():
            nans.check_result(primitive, operands, [result, tangent])
        if primitive.multiple:
            return tuple(map(self._wrap, result, [None] * len(result) if tangent is None else tangent))
        if tangent is None:
            return self._wrap(result, None)
        dual = self._wrap(result, tangent, activity.of_result(primitive, active, values, result, params))
        if primitive in MAGNITUDES:
            dual.signed = operands[0].snapshot()
        return dual

    def _squared(self, primitive: Primitive, operands: Sequence[Value]) -> Value | None:
        """The result, if this is a magnitude whose square needs the care of `squared_magnitude`."""
        if (signed := self.signed) is None:
            return None

        def is_same(x: Value) -> bool:
            other = x.signed if isinstance(x, Dual) else None
            return other is not None and other.value is signed.value and other.tangent is signed.tangent

        return squared_magnitude(primitive, operands, signed, is_same)

    def _apply_in_parts(
        self, primitive: Primitive, values: list, tangents: list, active: list, conditions: dict, params: dict
    ) -> Value:
        """Take the tangents of each path condition apart, so that they add nothing where it fails, at any slope."""
        groups: dict[int, list[int]] = {}
        for at, condition in conditions.items():
            groups.setdefault(id(condition), []).append(at)
        parts = []
        for group in groups.values():
            operands = list(values)
            for at in group:
                operands[at] = Dual(values[at], tangents[at], self.level, active[at])
            found = self.apply(primitive, operands, params)
            parts.append([(y, conditions[group[0]]) for y in (found if primitive.multiple else [found])])
        results = tuple(map(self._sum_of_parts, zip(*parts, strict=True)))
        return results if primitive.multiple else results[0]

    def _sum_of_parts(self, parts: Sequence[tuple[Value, Value]]) -> Value:
        live = [(y, flag) for y, flag in parts if y.dtype.kind in "fc" and y.tangent is not None]
        if not live:
            return parts[0][0]
        tangent = reduce(np.add, (y.tangent if flag is True else np.where(flag, y.tangent, 0) for y, flag in live))
        active = reduce(either, (both(y.active, flag) for y, flag in live))
        return self._wrap(live[0][0].value, tangent, active, reduce(either, (flag for _, flag in live)))

    def _wrap_if(self, value: Value, tangent: Value, condition: Value) -> Value:
        if tangent is None or type(condition) is bool:
            return self._wrap(value, tangent if condition is True else None)
        return self._wrap(value, np.where(condition, tangent, 0), True, condition)

    def _wrap(self, value: Value, tangent: Value, active: Value = True, condition: Value = True) -> Value:
        # One without a tangent is wrapped too, so that a value that has one can be written into it.
        return value if value.dtype.kind == "b" else Dual(value, fitted(tangent, value), self.level, active, condition)

    def sources(self) -> Sequence[Value]:
        return [self.value, self.tangent]

    def snapshot(self) -> "Dual":
        return Dual(self.value, self.tangent, self.level, self.active, self.condition).like(self)

    def rebind(self, value: "Dual") -> None:
        if self.tangent is not None and self.level <= paused():
            nesting.refuse_unrecorded_write()
        self.value, self.tangent, self.signed = value.value, value.tangent, None
        self.active, self.condition = value.active, value.condition

    def concretize(self) -> Value:
        if self.tangent is not None and self.level > paused() and self.level in nesting.running:
            if self.condition is True:
                nesting.refuse_concretization()
            require(np.logical_not(self.condition), nesting.LOSES_GRADIENT, TypeError)
        return snapshot(self.value)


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
