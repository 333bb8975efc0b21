"""Elementwise primitives. Their Jacobian is diagonal, so one slope serves both forward and reverse mode."""

import dis
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np

from bibun.ops.cotangents import Mask, indicator
from bibun.ops.primitive import ArrayType, Params, Primitive, Value, Wrapper, type_of
from bibun.ops.shaping import align_batch, spread_to
from bibun.ops.sizes import broadcast_shapes


@dataclass(frozen=True, eq=False)
class Gate:
    """A rule `(gradient, *operands, result)` that lets a gradient through or stops it, even an infinite one."""

    rule: Callable[..., Value]
    passes: Callable[..., Value] | None = None
    """Where it lets the gradient through, from the operands and the result. Without it, the rule is tried on ones."""

    def used(self, kind: ArrayType, operands: Sequence[Value], result: Value, used: Value) -> Value:
        """Those of the `used` elements of a result of this type whose gradient passes. None stands for all."""
        if self.passes is None:
            return spread_to(self.rule(indicator(used, kind), *operands, result) != 0, kind.shape)
        passes = self.passes(*operands, result)
        return spread_to(passes, kind.shape) if used is None else used & passes


Slope: TypeAlias = Callable[..., Value] | Gate | complex | None
"""A function of the operands and the result, a gate, a constant, or None where the derivative is zero."""

_SINGULAR_POINTS = (-1.0, 0.0, 0.5, 1.0)
"""The branch points of NumPy's and SciPy's functions lie at 0 and ±1. One half serves as an exponent."""


class Elementwise(Primitive):
    def __init__(self, function: Callable[..., Any], slopes: Sequence[Slope], name: str | None = None) -> None:
        self.evaluate = function
        self.slopes = tuple(slopes)
        self._sloping = [(index, slope) for index, slope in enumerate(slopes) if slope is not None]
        self.name = name or function.__name__
        self.selects = any(isinstance(slope, Gate) for slope in slopes)
        self._reads: dict[tuple[bool, ...], tuple[bool, ...]] = {}

    def dtypes(self, *types: ArrayType) -> Sequence[np.dtype]:
        """The dtypes in which the operands are taken, then the result's."""
        if isinstance(self.evaluate, np.ufunc):
            return loop_dtypes(self.evaluate, types)
        common = common_dtype(*types)
        return [common if common.kind in "fc" else np.dtype(float)] * (len(types) + 1)

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        return self.dtypes(*types)[:-1]

    def abstract_eval(self, *types: ArrayType) -> ArrayType:
        shapes = {each.shape for each in types if each.shape} or {()}
        try:
            shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*shapes)
        except ValueError:
            listed = " and ".join(str(each.shape) for each in types)
            raise ValueError(f"{self.name}: operands of shapes {listed} could not be broadcast together.") from None
        return ArrayType(shape, self.dtypes(*types)[-1])

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        if (flags := self._reads.get(wanted)) is None:
            count = len(wanted) + 1
            used = [_arguments_read(slope, count) for slope, flag in zip(self.slopes, wanted, strict=True) if flag]
            flags = self._reads[wanted] = tuple(map(any, zip(*used, strict=True)))
        return flags

    @functools.cached_property
    def steep(self) -> bool:  # type: ignore[override]
        """Found by trying the slopes where a function may be singular."""
        slopes = [slope for slope in self.slopes if callable(slope)]
        if not slopes:
            return False
        points = np.meshgrid(*[_SINGULAR_POINTS] * len(self.slopes))
        with np.errstate(all="ignore"):
            y = self.evaluate(*points)
            return any(np.any(np.isfinite(y) & ~np.isfinite(slope(*points, y))) for slope in slopes)

    def differentiable_operands(self, operands: Sequence[Any]) -> list[bool]:
        return [slope is not None for slope in self.slopes]

    def jvp(
        self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, active: Sequence[Value] = ()
    ) -> Value:
        """Where an operand is not `active`, it is constant and adds nothing, even if its slope is infinite."""
        terms = []
        for at, slope in self._sloping:
            if (tangent := tangents[at]) is None:
                continue
            if callable(slope):
                terms.append(tangent * finite_unless(active[at] if active else True, slope(*operands, result)))
            else:
                terms.append(slope.rule(tangent, *operands, result) if type(slope) is Gate else _scaled(tangent, slope))
        return sum(terms[1:], terms[0]) if terms else None

    def vjp(self, gradient: Value, wanted: Sequence[bool], operands: Sequence[Value], result: Value) -> list[Value]:
        return self.masked_vjp(gradient, None, wanted, operands, result, {})[0]

    def masked_vjp(
        self, gradient: Any, mask: Any, wanted: Sequence[bool], operands: Sequence[Value], result: Any, params: Params
    ) -> tuple[list[Value], list[Mask | None]]:
        """An element that is not used gets zero, whatever its slope."""
        gradients: list[Value] = [None] * len(wanted)
        masks = [mask] * len(wanted)
        for at, slope in self._sloping:
            if not wanted[at]:
                continue
            if callable(slope):
                factor = slope(*operands, result)
                part = gradient * factor
                gradients[at] = np.where(mask(), part, 0) if mask and not is_known_finite(factor) else part
            elif type(slope) is Gate:
                gradients[at] = slope.rule(gradient, *operands, result)
                masks[at] = Mask(functools.partial(slope.used, type_of(gradient), operands, result), mask)
            else:
                gradients[at] = gradient if slope == 1 else _scaled(gradient, slope)
        return gradients, masks

    def batch(self, batched: Sequence[bool], *operands: Value) -> Value:
        ndim = max(type_of(x).ndim - flag for flag, x in zip(batched, operands, strict=True))
        return self(*(align_batch(x, ndim) if flag else x for flag, x in zip(batched, operands, strict=True)))


def common_dtype(*types: ArrayType) -> np.dtype:
    """NumPy's promotion, in which Python scalars are weak."""
    return np.result_type(*(each.dtype.type(0).item() if each.weak else each.dtype for each in types))


def _scaled(x: Value, factor: Any) -> Value:
    return x if factor == 1 else -x if factor == -1 else x * factor


def is_known_finite(x: Value) -> bool:
    if isinstance(x, float):
        return math.isfinite(x)
    return not isinstance(x, Wrapper) and bool(np.isfinite(x).all())


def finite_unless(active: Value, x: Value) -> Value:
    """`x`, with zero for each element that is neither `active` nor finite.

    A finite one stays, since an outer transform may differentiate in a direction in which it is not constant.
    """
    return x if type(active) is bool or is_known_finite(x) else np.where(active | np.isfinite(x), x, 0)


def loop_dtypes(ufunc: np.ufunc, types: Iterable[ArrayType], result: np.dtype | None = None) -> tuple[np.dtype, ...]:
    """The dtypes in which a ufunc takes its operands, then those of its results. `result` is its `dtype=`."""
    return _resolve(
        ufunc, tuple((each.dtype.char, each.weak) for each in types), None if result is None else result.char
    )


@functools.cache
def _resolve(ufunc: np.ufunc, operands: tuple[tuple[str, bool], ...], result: str | None) -> tuple[np.dtype, ...]:
    # Among Python's numbers alone nothing yields, and NumPy would compare two of its integers as objects.
    python_types = {} if all(weak for _, weak in operands) else {"f": float, "i": int, "c": complex}
    dtypes = [(python_types.get(np.dtype(char).kind) if weak else None) or np.dtype(char) for char, weak in operands]
    if result is None:
        return ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))
    signature = (*[None] * ufunc.nin, *[np.dtype(result)] * ufunc.nout)
    return ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout), signature=signature)


def _arguments_read(slope: Slope, count: int) -> list[bool]:
    """Which of its last `count` arguments a rule's code mentions. The graph keeps only those."""
    rule = slope.rule if isinstance(slope, Gate) else slope
    if not callable(rule):
        return [False] * count
    if not isinstance(rule, FunctionType) or rule.__code__.co_argcount != count + isinstance(slope, Gate):
        return [True] * count
    code = rule.__code__
    names = {
        name
        for step in dis.get_instructions(code)
        for name in (step.argval if isinstance(step.argval, tuple) else [step.argval])
        if isinstance(name, str)
    }
    return [name in names for name in code.co_varnames[code.co_argcount - count : code.co_argcount]]
