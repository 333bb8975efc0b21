"""What a primitive declares, and how a call of one finds its interpreter."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from bibun.ops.cotangents import Mask, indicator
from bibun.ops.sizes import Size, lengths_in, spread

Shape: TypeAlias = tuple[int, ...]
Value: TypeAlias = Any
"""An ndarray, a NumPy or Python scalar, or a `Wrapper`."""
Params: TypeAlias = Mapping[str, Any]

PLAIN = frozenset([np.ndarray, np.float32, np.float64, np.complex128])
"""The usual types of values that NumPy alone computes with."""
NUMBERS = frozenset([bool, int, float, complex])
"""Python's, which are weak."""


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
    """It stands for a Python number, which yields in promotion."""
    is_scalar: Any = False
    """NumPy would have a scalar here, which `+=` replaces rather than changes."""

    @shape_property
    def shape(self) -> Shape:
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype:
        raise NotImplementedError

    @property
    def device(self) -> str:
        """Where its values lie: "cpu" or "cuda"."""
        return "cpu"

    def apply(self, primitive: "Primitive", operands: Sequence[Value], params: dict[str, Any]) -> Value:
        """Interpret one call, in which no operand has a higher level than this one."""
        raise NotImplementedError

    def snapshot(self) -> Any:
        """The same value, with the same derivatives, out of reach of later writes to this one."""
        raise NotImplementedError

    def adopt(self, array: np.ndarray) -> Value:
        """A plain array as one of this kind, if this kind takes the place of an ndarray; otherwise as it is."""
        return array

    def sources(self) -> Sequence[Value]:
        """The values of lower levels to which a gradient of this one would pass."""
        return ()


def type_of(value: Value) -> ArrayType:
    if type(value) is np.ndarray:
        return tuple.__new__(ArrayType, (value.shape, value.dtype, False))  # In a third of the constructor's time.
    if type(value) in NUMBERS:
        return ArrayType((), np.dtype(type(value)), weak=True)
    if type(value) is ArrayType:
        return value
    if type(value) is Size:
        return type_of(0)
    return ArrayType(value.shape, value.dtype, isinstance(value, Wrapper) and value.weak)


def is_complex(value: Value) -> bool:
    return type(value) is complex if type(value) in NUMBERS else value.dtype.kind == "c"


def snapshot(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return value.snapshot() if isinstance(value, Wrapper) else value


def placeholder(value: Value) -> Value:
    """What a graph keeps of a constant that no rule reads: a single number, which drawings show, or else its type."""
    return (
        value if type(value) in NUMBERS or type(value) is Size else type_of(value) if value.shape else snapshot(value)
    )


def zeros(like: Value) -> Value:
    """Read-only zeros that take no memory."""
    shape, dtype, _ = type_of(like)
    if lengths_in(shape):
        return spread(np.zeros((), dtype), shape)
    return np.ndarray(shape, dtype, bytes(dtype.itemsize), strides=(0,) * len(shape))


class Primitive:
    """An operation that every interpretation knows. Operands are positional; parameters are hashable keywords.

    This class is the whole protocol. A new primitive gives `name`, `evaluate`, `abstract_eval`, `jvp`, `vjp` and
    `batch`; all else has a default. The rules are written in NumPy's functions or in other primitives, so they run on
    any kind of `Value`.
    """

    name: str
    multiple = False
    """It returns a tuple. Its rules then take and give a sequence where those of others have one result."""
    views = False
    """Its result may share memory with its first operand."""
    moves = False
    """Its derivatives only move, add or share elements, so they map masks too."""
    selects = False
    """It leaves some elements out. Unless it is elementwise, it also `moves`."""
    steep = False
    """It is elementwise, and somewhere its slope is not finite although its value is."""
    effectful = False
    """It may raise or print, so it keeps its place in the program and is never removed."""
    only_raises = False
    """Its one effect is to raise for some operands, so an equal call that came earlier can stand for it."""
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

    def __repr__(self) -> str:
        return self.name

    # Values and types.

    evaluate: Callable[..., Any]
    """`evaluate(*arrays, **params)` computes the result with NumPy. It changes no operand."""

    abstract_eval: Callable[..., Any]
    """`abstract_eval(*types, **params)` gives the result's `ArrayType`."""

    def specialised(self, *types: ArrayType, **params: Any) -> Callable[..., Any]:
        """`evaluate` for operands of these types, with whatever depends only on those worked out."""
        return functools.partial(self.evaluate, **params) if params else self.evaluate

    def promote(self, *types: ArrayType) -> Sequence[np.dtype]:
        """The dtypes to which NumPy converts the operands. A tape spells these conversions out."""
        return [each.dtype for each in types]

    # Forward mode.

    jvp: Callable[..., Any]
    """`jvp(tangents, operands, result, **params)` gives the result's tangent. None stands for zero."""

    def value_and_jvp(self, tangents: Sequence[Value], operands: Sequence[Value], params: Params) -> tuple[Any, Any]:
        """The result and its tangent. A loop overrides this, to compute both in one pass."""
        result = self(*operands, **params)
        if all(each.dtype.kind not in "fc" for each in (result if self.multiple else [result])):
            return result, None
        with np.errstate(all="ignore"):
            return result, self.jvp(tangents, operands, result, **params)

    # Reverse mode.

    vjp: Callable[..., Sequence[Value]]
    """`vjp(gradient, wanted, operands, result, **params)` gives a gradient, or None, for each operand.

    The engine sums and casts each to its operand's type. Of what `reads` leaves out, only shape and dtype are there.
    """

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        """Whose contents `vjp` needs: a flag for each operand, then one for the result."""
        return (True,) * (len(wanted) + 1)

    def masked_vjp(
        self, gradient: Any, mask: Any, wanted: Sequence[bool], operands: Sequence[Value], result: Any, params: Params
    ) -> tuple[Sequence[Value], Sequence[Mask | None]]:
        """`vjp` with cotangent masks, as the backward pass calls it. A gradient that it gives may be `Sparse`."""
        gradients = self.vjp(gradient, wanted, operands, result, **params)
        return gradients, self.operand_masks(gradient, mask, wanted, operands, result, params)

    def operand_masks(
        self, gradient: Any, mask: Any, wanted: Sequence[bool], operands: Sequence[Value], result: Any, params: Params
    ) -> Sequence[Mask | None]:
        """Which elements of each operand are used. Where a rule mixes elements, as a product's does, all are."""
        if not (self.selects or (mask and self.moves)):
            return [None] * len(wanted)
        # The masks are lazy, so they keep only the gradients' types alive.
        kind = [x if x is None else type_of(x) for x in gradient] if self.multiple else type_of(gradient)
        call, sources = (self, kind, operands, result, params), mask if self.multiple else (mask,)
        return [
            Mask(functools.partial(_moved, *call, at), *sources) if flag else None for at, flag in enumerate(wanted)
        ]

    has_residuals = False
    """Its `masked_vjp` reads more than its operands and results."""

    def call_with_residuals(self, wanted: Sequence[bool], operands: Sequence[Value], params: Params) -> tuple[Any, Any]:
        """Several results, and the residuals to keep. `masked_vjp` gets both as one tuple, the results first."""
        return self(*operands, **params), ()

    # Batching.

    batch: Callable[..., Any] | Any = None
    """`batch(batched, *operands, **params)`: the flagged operands, and the result, have one more axis in front.

    Without it, `vmap` applies the primitive to one example after another.
    """

    def batch_where_needed(self, batched: Sequence[bool], *operands: Value, **params: Any) -> tuple[Any, Any]:
        """`batch` for several results, and flags for those that have the batch's axis. A loop's counter has none."""
        results = self.batch(batched, *operands, **params)
        return results, [True] * len(results)

    # Loops, branches, and other primitives that stand for a piece of Python. All have several results.

    has_body = False
    """Some of its parameters are tapes."""

    def trim(self, used: Sequence[bool], **params: Any) -> tuple[list[int], list[int], dict[str, Any]]:
        """For one that `has_body`: the operands and results that the `used` results need, by position, and the
        parameters for just those."""
        raise NotImplementedError

    def has_branches(self, params: Params) -> bool:
        """Whether it is, or holds, a branch that would be Python's `if` eagerly."""
        return False

    def pads(self, params: Params) -> bool:
        """Whether it is, or holds, a branch's derivative that gives zeros where Python's `if` would have given none."""
        return False

    def has_paths(self, params: Params) -> bool:
        """Whether eagerly each result would have a graph of its own, which need not reach every operand."""
        return False

    def dependencies(
        self, wanted: Sequence[bool], operands: Sequence[Value], params: Params, at_run_time: bool = True
    ) -> list[list[Value]]:
        """For one that `has_paths`: the path condition under which each result depends on each wanted operand.

        Unless it is to be found `at_run_time`, one that is in doubt is False.
        """
        raise NotImplementedError

    def depends_on_any(self, given: Sequence[Value], operands: Sequence[Value], params: Params) -> list[Value]:
        """For one that `has_body`: the path condition under which each result depends on an operand whose own holds."""
        raise NotImplementedError

    def differentiable_operands(self, operands: Sequence[Any]) -> list[bool]:
        """Those to which `vjp` gives a gradient, rather than None as that of `sign` does. Only their types matter."""
        return [True] * len(operands)


def _moved(primitive: Primitive, kind: Any, operands: Any, result: Any, params: Params, at: int, *used: Value) -> Value:
    """The used elements of operand `at`, which a rule that only moves gradients shows when it is given ones."""
    if primitive.multiple:
        ones = [each and indicator(flags, each) for flags, each in zip(used, kind, strict=True)]
    else:
        ones = indicator(used[0], kind)
    alone = tuple(position == at for position in range(len(operands)))
    return primitive.vjp(ones, alone, operands, result, **params)[at] != 0


class Linear(Primitive):
    """A linear map of one operand. It is its own forward derivative, and its transpose is the reverse one."""

    moves = True

    transpose: Callable[..., Value]
    """`transpose(gradient, operand_type, **params)`."""

    def jvp(self, tangents: Sequence[Value], operands: Sequence[Value], result: Value, **params: Any) -> Value:
        return self(tangents[0], **params)

    def vjp(self, gradient: Value, wanted: Any, operands: Sequence[Value], result: Value, **params: Any) -> list:
        return [self.transpose(gradient, operands[0], **params)]

    def reads(self, wanted: tuple[bool, ...]) -> tuple[bool, ...]:
        return (False, False)
