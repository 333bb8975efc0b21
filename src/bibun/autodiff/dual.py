"""Forward mode: an array type that carries a tangent beside each value."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from bibun.autodiff import nesting
from bibun.autodiff.boundaries import entering, fitted, leaving
from bibun.autodiff.presence import both, either, has_branches
from bibun.ops.elementwise import arccos, arccosh, arcsin, cbrt, divide, multiply, power, sqrt, stop_gradient
from bibun.ops.gathering import require
from bibun.ops.levels import paused
from bibun.ops.primitive import Linear, Primitive, Value, snapshot, type_of
from bibun.ops.shaping import as_dtype, spread_to
from bibun.ops.slopes import Elementwise, Gate, Used
from bibun.ops.windows import concatenate
from bibun.tape.tape import Node

_STEEP = frozenset([sqrt, cbrt, power, arcsin, arccos, arccosh])
"""Somewhere their slope is infinite although their value is finite."""
_ABSORBING: dict[Primitive, tuple[int, ...]] = {multiply: (0, 1), divide: (0,), power: (0,)}
"""The operands in which a constant zero makes the result constant."""


class _Perhaps(NamedTuple):
    """The `varies` of a tangent that only some branches give. The others give zeros, where eagerly there is None."""

    present: Value
    varies: Value = True


class Dual(nesting.Transformed):
    """A value and its tangent, which is None where it is zero.

    A primitive that computes both more cheaply at once has `push_together(tangents, operands, **params)`, which
    returns its result and its tangent.
    """

    __slots__ = ("tangent", "varies")

    def __init__(self, value: Value, tangent: Value, level: int, varies: Value = True) -> None:
        self.value, self.tangent, self.level = value, tangent, level
        self.varies = varies
        """False for the elements known to be constant. A zero tangent does not tell: `x**3` has one at 0."""
        self._origin = self._views = None

    def apply(self, primitive: Primitive, operands: Sequence[Value], params: dict[str, Any]) -> Value:
        self.check_running()
        ours = [isinstance(x, Dual) and x.level == self.level for x in operands]
        values = [x.value if flag else x for x, flag in zip(operands, ours, strict=True)]
        tangents = [x.tangent if flag else None for x, flag in zip(operands, ours, strict=True)]
        if primitive is stop_gradient:
            return primitive(*values)
        masks = [tangent is not None and x.varies for x, tangent in zip(operands, tangents, strict=True)]
        if self.level <= paused() or all(tangent is None for tangent in tangents):
            result, tangent = primitive(*values, **params), None
        elif hasattr(primitive, "push_together"):
            result, tangent = primitive.push_together(tangents, values, **params)
            if _Perhaps in map(type, masks) or has_branches(Node(primitive, (), params, None)):
                present = _present(primitive, values, tangents, masks, params)
                return tuple(map(self._wrap_if, result, tangent, present))
        elif _Perhaps in map(type, masks):
            return self._apply_in_parts(primitive, values, tangents, masks, params)
        else:
            result, tangent = primitive(*values, **params), None
            if any(each.dtype.kind == "f" for each in (result if primitive.multiple else [result])):
                with np.errstate(all="ignore"):
                    guard = {"used": list(map(_as_used, masks))} if primitive in _STEEP else {}
                    tangent = primitive.jvp(tangents, values, result, **params, **guard)
        if primitive.multiple:
            return tuple(map(self._wrap, result, [None] * len(result) if tangent is None else tangent))
        return self._wrap(result, tangent, tangent is None or _varying(primitive, masks, values, result, params))

    def _apply_in_parts(self, primitive: Primitive, values: list, tangents: list, masks: list, params: dict) -> Value:
        """Push each doubtful tangent on its own, so that it adds nothing where it is absent, whatever its slope."""
        masks = [mask if type(mask) is _Perhaps else _Perhaps(True, mask) for mask in masks]
        groups: dict[int, list[int]] = {}
        for at, mask in enumerate(masks):
            if tangents[at] is not None:
                groups.setdefault(id(mask.present), []).append(at)
        parts = []
        for group in groups.values():
            operands = list(values)
            for at in group:
                operands[at] = Dual(values[at], tangents[at], self.level, masks[at].varies)
            found = self.apply(primitive, operands, params)
            parts.append([(y, masks[group[0]].present) for y in (found if primitive.multiple else [found])])
        results = tuple(map(self._sum_of_parts, zip(*parts, strict=True)))
        return results if primitive.multiple else results[0]

    def _sum_of_parts(self, parts: Sequence[tuple[Value, Value]]) -> Value:
        live = [(y, flag) for y, flag in parts if y.dtype.kind == "f" and y.tangent is not None]
        if not live:
            return parts[0][0]
        tangent = reduce(np.add, (y.tangent if flag is True else np.where(flag, y.tangent, 0) for y, flag in live))
        varies = reduce(either, (y.varies if flag is True else both(y.varies, flag) for y, flag in live))
        present = reduce(either, (flag for _, flag in live))
        return self._wrap(live[0][0].value, tangent, varies if present is True else _Perhaps(present, varies))

    def _wrap_if(self, value: Value, tangent: Value, present: Value) -> Value:
        if tangent is None or type(present) is bool:
            return self._wrap(value, tangent if present is True else None)
        return self._wrap(value, np.where(present, tangent, 0), _Perhaps(present))

    def _wrap(self, value: Value, tangent: Value, varies: Value = True) -> Value:
        # One without a tangent is wrapped too, so that a value that has one can be written into it.
        return value if value.dtype.kind == "b" else Dual(value, fitted(tangent, value), self.level, varies)

    def sources(self) -> Sequence[Value]:
        return [self.value, self.tangent]

    def snapshot(self) -> "Dual":
        return Dual(self.value, self.tangent, self.level, self.varies).like(self)

    def rebind(self, value: "Dual") -> None:
        if self.tangent is not None and self.level <= paused():
            nesting.refuse_unrecorded_write()
        self.value, self.tangent, self.varies = value.value, value.tangent, value.varies

    def concretize(self) -> Value:
        if self.tangent is not None and self.level > paused() and self.level in nesting.running:
            if type(self.varies) is not _Perhaps:
                nesting.refuse_release()
            require(np.logical_not(self.varies.present), nesting.LOSES_GRADIENT, TypeError)
        return snapshot(self.value)


def _present(primitive: Any, values: list, tangents: list, masks: list, params: dict) -> list[Value]:
    """Whether each result of a loop or branch would have a tangent, had Python run it."""
    from bibun.control.dependence import reached_from  # Loops are differentiated with Duals.

    pairs = zip(masks, tangents, strict=True)
    given = [mask.present if type(mask) is _Perhaps else tangent is not None for mask, tangent in pairs]
    return reached_from(primitive, values, given, params)


def _as_used(mask: Value) -> Used:
    return None if type(mask) is bool else lambda: mask


def _varying(
    primitive: Any, masks: list[Value], values: Sequence[Value], result: Value, params: dict[str, Any]
) -> Value:
    """The result's `varies`, from the operands'. Here an operand with no tangent has the mask False."""
    if isinstance(primitive, Elementwise):
        return _varying_elements(primitive, masks, values, result)
    if all(type(mask) is bool for mask in masks):
        return True
    if primitive.selects or isinstance(primitive, Linear) or primitive is concatenate:
        ones = [
            None if mask is False else spread_to(as_dtype(np.bool_(True) & mask, x.dtype), x.shape)
            for mask, x in zip(masks, values, strict=True)
        ]
        return primitive.jvp(ones, values, result, **params) != 0
    return reduce(either, [mask if type(mask) is bool else np.any(mask) for mask in masks])


def _varying_elements(primitive: Elementwise, masks: list[Value], values: Sequence[Value], result: Value) -> Value:
    """Elements become constant in `maximum(x, 0)`, and in `times / x` at time zero."""
    varies: Value = False
    for slope, mask in zip(primitive.slopes, masks, strict=True):
        if isinstance(slope, Gate) and mask is not False:
            mask = mask & (slope.rule(np.ones((), result.dtype), *values, result) != 0)
        varies = either(varies, slope is not None and mask)
    for at in _ABSORBING.get(primitive, ()):
        if masks[at] is not True and type_of(values[at]).shape:
            varies = varies & (masks[at] | (values[at] != 0))
    return varies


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
