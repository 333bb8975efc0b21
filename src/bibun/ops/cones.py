"""Lengths, which come to a point at zero.

At that tip the slope is taken to be 0. The curvature cannot be, since then the Hessian of a squared length would be 0
as well; so it is NaN, unless the tip is not selected or the operand does not move.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bibun.ops.complex_parts import conj
from bibun.ops.elementwise import absolute, fabs, hypot, multiply, power, square, where
from bibun.ops.primitive import ArrayType, Params, Primitive, Shape, Value, Wrapper
from bibun.ops.registry import implements
from bibun.ops.shaping import as_shape, kept, reduce_sum
from bibun.ops.slopes import Elementwise, Gate, Slope


class Variant(Elementwise):
    """Computes what `plain` does, with other derivatives. Compiled code needs only the plain one."""

    def __init__(self, plain: Elementwise, slopes: Sequence[Slope] = ()) -> None:
        super().__init__(plain.evaluate, slopes or plain.slopes, plain.name)
        self.plain = plain

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return self.plain.dtypes(*types)

    def __call__(self, *operands: Value, **params: Any) -> Value:
        differentiable = any(isinstance(x, Wrapper) and x.level >= 0 for x in operands)
        return super().__call__(*operands) if differentiable else self.plain(*operands)


# Both are `where(tip, x, derivative)`, for an x that is zero at the tip, with no derivative in x there.
_vjp_at_tip = Variant(where, [None, Gate(lambda g, c, a, b, y: where(c & (g != 0), np.nan, 0)), where.slopes[2]])
_jvp_at_tip = Variant(where, [None, lambda c, a, b, y: where(c, np.nan, 0), where.slopes[2]])


class Cone(Variant):
    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (True,) * (len(wanted) + 1)

    def jvp(
        self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, active: Sequence[Value] = ()
    ) -> Value:
        total = super().jvp(tangents, operands, result, active)
        if _may_hold(tip := result == 0):
            for x, tangent in zip(operands, tangents, strict=True):
                if tangent is not None:
                    total = total + _jvp_at_tip(tip & (tangent != 0), x, 0)
        return total

    def masked_vjp(self, gradient: Any, mask: Any, wanted: Any, operands: Any, result: Any, params: Params) -> tuple:
        gradients, masks = super().masked_vjp(gradient, mask, wanted, operands, result, params)
        if _may_hold(tip := result == 0):
            tip = tip & mask() if mask else tip
            gradients = [
                None if g is None else _vjp_at_tip(tip, x, g) for x, g in zip(operands, gradients, strict=True)
            ]
        return gradients, masks


implements(np.hypot)(Cone(hypot))
_size = Cone(absolute)


class SquaredModulus(Elementwise):
    """The square of its first operand, which is `abs` of the second. The derivative goes straight to that one."""

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        return [types[0].dtype, types[1].dtype, types[0].dtype]


squared_modulus = SquaredModulus(lambda size, z: size * size, [None, lambda size, z, y: conj(z + z)], "squared_modulus")

MAGNITUDES = (absolute, fabs)


def squared_magnitude(
    primitive: Primitive, operands: Sequence[Value], signed: Value, is_same: Callable[[Value], bool]
) -> Value | None:
    """The result of a call that squares its first operand, `abs(signed)`; None for any other call, or if none is zero.

    The slope of `abs` is 0 at 0, so the chain rule would give its square no curvature there. `signed` itself is squared
    at those elements instead. `is_same` says whether another operand is a magnitude of `signed` too.
    """
    if primitive is power:
        exponent = operands[1]
        count = int(not isinstance(exponent, Wrapper) and not np.shape(exponent) and exponent == 2)
    else:
        count = 1 if primitive is square else 2 * (primitive is multiply and is_same(operands[1]))
    if count and signed.dtype.kind == "c" and (primitive is not power or type(operands[1]) in (int, float)):
        return squared_modulus(operands[0], signed)
    if not count or operands[0].dtype != signed.dtype:
        return None
    tip = signed == 0
    for magnitude in operands[:count]:  # Its data may have been changed since.
        tip = tip & (magnitude == 0)
    return primitive(*(where(tip, signed, x) for x in operands[:count]), *operands[count:]) if _may_hold(tip) else None


def cone_root(total: Value, parts: Value, axes: Shape, degree: float = 2) -> Value:
    """The root that ends a norm or a standard deviation, where `total` sums powers of `parts` along `axes`."""
    if not _may_hold(tip := total == 0):
        return _root(total, degree)
    # These sizes are all zero. They are there for their curvature.
    sizes = _size(where(as_shape(tip, kept(parts.shape, axes)) & (parts == 0), parts, 0))
    zero = as_shape(reduce_sum(sizes, axes=axes, keepdims=True), total.shape)
    return where(tip, 0, _root(where(tip, 1, total), degree)) + zero


def _root(x: Value, degree: float) -> Value:
    return np.sqrt(x) if degree == 2 else x ** (1 / degree)


def _may_hold(condition: Value) -> bool:
    return isinstance(condition, Wrapper) or bool(condition.any())
