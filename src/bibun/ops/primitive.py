"""What a primitive declares, and how a call of one finds its interpreter."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

Shape: TypeAlias = tuple[int, ...]
Value: TypeAlias = Any
"""An ndarray, a NumPy or Python scalar, or a `Wrapper`."""

PLAIN = frozenset([np.ndarray, np.float32, np.float64])
"""The usual types of values that NumPy alone computes with."""


class ArrayType(NamedTuple):
    """All that is known of an array without its contents. A weak type is a Python scalar's: it yields in promotion."""

    shape: Shape
    dtype: np.dtype
    weak: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


def shape_property(read: Callable[[Any], Shape]) -> Any:
    """An array type's `shape`. NumPy's can be assigned to, so trying that gets an explanation."""

    def refuse(self: Any, shape: Any) -> NoReturn:
        raise AttributeError(f"cannot assign to the shape of a bibun array; write x = x.reshape({shape!r}).")

    return property(read, refuse)


class Wrapper:
    """A value that gives primitives a meaning of its own: recording them, differentiating them or batching them."""

    __slots__ = ()
    level: int
    weak = False

    @shape_property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    def apply(self, primitive: "Primitive", operands: Sequence[Value], params: dict[str, Any]) -> Value:
        """Interpret one call, in which no operand has a higher level than this one."""
        raise NotImplementedError

    def snapshot(self) -> Any:
        """The same value, with the same derivatives, out of reach of later writes to this one."""
        raise NotImplementedError


def type_of(value: Value) -> ArrayType:
    if type(value) is np.ndarray:
        return tuple.__new__(ArrayType, (value.shape, value.dtype, False))  # In a third of the constructor's time.
    if type(value) in (bool, int, float):
        return ArrayType((), np.dtype(type(value)), weak=True)
    return ArrayType(value.shape, value.dtype, getattr(value, "weak", False))


def snapshot(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return value.snapshot() if isinstance(value, Wrapper) else value


def placeholder(value: Value) -> Value:
    """What a graph keeps of a constant that no rule reads: a single number, which drawings show, or else its type."""
    return type_of(value) if getattr(value, "shape", ()) else snapshot(value)


def zeros(like: Value) -> np.ndarray:
    """Read-only zeros that take no memory."""
    shape, dtype, _ = type_of(like)
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


class Primitive:
    """An operation that every interpretation knows. Operands are positional; parameters are hashable keywords.

    The rules are written in NumPy's functions or in other primitives, so they run on any kind of `Value`.
    """

    name: str
    multiple = False
    """It returns a tuple."""
    views = False
    """Its result may share memory with its first operand."""
    selects = False
    """It leaves some elements out, and its `vjp` only moves, shares or stops gradients."""
    effectful = False
    """It may raise or print, so it keeps its place in the program and is never removed."""

    evaluate: Callable[..., Any]
    """`evaluate(*arrays, **params)` computes the result with NumPy. It changes no operand."""

    abstract_eval: Callable[..., Any]
    """`abstract_eval(*types, **params)` gives the result's `ArrayType`."""

    jvp: Callable[..., Any]
    """`jvp(tangents, operands, result, **params)` gives the result's tangent. None stands for zero."""

    vjp: Callable[..., Sequence[Value]]
    """`vjp(gradient, wanted, operands, result, **params)` gives a gradient, or None, for each operand.

    The engine sums and casts each to its operand's type. Of what `reads` leaves out, only shape and dtype are there.
    One with a body has `pull_used(gradients, usages, wanted, ...)` instead, which also gives its operands' usages.
    """

    batch: Callable[..., Any]
    """`batch(batched, *operands, **params)`: the flagged operands, and the result, have one more axis in front."""

    direct = True
    """A call on plain operands is just `evaluate`, so an interpreter that holds such can skip the dispatch."""

    def __init_subclass__(cls) -> None:
        cls.direct = cls.__call__ is Primitive.__call__

    def __call__(self, *operands: Value, **params: Any) -> Value:
        top = None
        for operand in operands:
            if isinstance(operand, Wrapper) and (top is None or operand.level > top.level):
                top = operand
        return self.evaluate(*operands, **params) if top is None else top.apply(self, operands, params)

    def specialised(self, *types: ArrayType, **params: Any) -> Callable[..., Any]:
        """`evaluate` for operands of these types, with whatever depends only on those worked out."""
        return functools.partial(self.evaluate, **params) if params else self.evaluate

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        """Whose contents `vjp` needs: a flag for each operand, then one for the result."""
        return (True,) * (len(wanted) + 1)

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        """The dtypes to which NumPy converts the operands. A tape spells these conversions out."""
        return [each.dtype for each in types]

    def __repr__(self) -> str:
        return self.name


class Linear(Primitive):
    """A linear map of one operand. It is its own forward derivative, and its transpose is the reverse one."""

    transpose: Callable[..., Value]
    """`transpose(gradient, operand_type, **params)`."""

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        return self(tangents[0], **params)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value, **params: Any) -> list:
        return [self.transpose(gradient, operands[0], **params)]

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, False)
