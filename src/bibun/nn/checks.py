"""Checks of the arguments and inputs that layers are given."""

import operator
from collections.abc import Collection, Iterable, Sequence
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np

from bibun.ops.conversions import ConversionError
from bibun.ops.gathering import require
from bibun.ops.operands import array_operand, resolved, without_derivatives
from bibun.ops.primitive import Shape, Value, Wrapper
from bibun.ops.shaping import as_dtype
from bibun.ops.sizes import lengths_in
from bibun.ops.views import Mutable

Pattern: TypeAlias = Sequence[int | str | EllipsisType]
"""A shape in which a name stands for any length, and a leading `...` for any number of axes."""

Size: TypeAlias = int | Sequence[int]
"""One number for every spatial axis, or one for each."""


def expect_shape(layer: str, what: str, x: Any, *patterns: Pattern) -> Value:
    """`x` as an operand, provided that its shape fits one of the patterns."""
    x = array_operand(x)
    shape = x.shape
    for pattern in patterns:
        if pattern == shape or _fits(shape, pattern):
            return x
    expected = " or ".join(map(_spell, patterns))
    raise ValueError(f"{layer} expects {what} of shape {expected}, but got shape {shape}.")


def on_input(layer: str, x: Value) -> str:
    """For a message. A trace whose shapes hold sizes never shows one, since it is made again with numbers."""
    return layer if lengths_in(x.shape) else f"{layer} on input of shape {x.shape}"


def expect_broadcast(layer: str, what: str, x: Any, shape: Shape) -> Value:
    """`x` as an operand, provided that it broadcasts to `shape` without enlarging it."""
    x = array_operand(x)
    if x.ndim > len(shape) or any(n not in (1, wanted) for n, wanted in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{layer} expects {what} that broadcasts to shape {shape}, but got shape {x.shape}.")
    return x


def expect_choice(layer: str, what: str, value: Any, choices: Collection[Any]) -> Any:
    if value not in choices:
        raise ValueError(f"{layer} supports {what} of {' or '.join(map(repr, choices))}, but got {value!r}.")
    return value


def expect_fraction(layer: str, what: str, value: Any) -> Any:
    within = (value >= 0) & (value <= 1)
    if isinstance(within, Wrapper):
        require(within, f"{layer} expects {what} between 0 and 1.")
    elif not within:
        raise ValueError(f"{layer} expects {what} between 0 and 1, but got {value}.")
    return value


def expect_count(layer: str, what: str, value: Any, least: int = 1) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{layer} expects {what} to be an integer, but got {value!r}.")
    if value < least:
        raise ValueError(f"{layer} expects {what} to be at least {least}, but got {value}.")
    return operator.index(value)


def expect_multiple(layer: str, what: str, value: int, parts: str, count: int) -> None:
    if value % expect_count(layer, parts, count):
        raise ValueError(f"{layer} expects {what} ({value}) to be divisible by {parts} ({count}).")


def as_tuple(size: Any) -> tuple[Any, ...]:
    several = isinstance(size, tuple | list) or (isinstance(size, np.ndarray) and size.ndim > 0)
    return tuple(size) if several else (size,)


def per_axis(layer: str, what: str, size: Any, count: int, least: int = 1) -> Shape:
    """A `Size` as one integer for each of `count` axes."""
    sizes = as_tuple(size)
    if len(sizes) not in (1, count):
        raise ValueError(f"{layer} expects {what} to be one integer or {count}, but got {size!r}.")
    return tuple([expect_count(layer, what, each, least) for each in sizes]) * (count // len(sizes))


def integers(layer: str, what: str, x: Any) -> Value:
    """Labels or indices, taken out of any Variable."""
    x = array_operand(x)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{layer} expects {what} to be integers, but got {x.dtype}; convert them with astype(int).")
    return without_derivatives(x)


def setting(value: Any, x: Value) -> Value:
    """A number such as a scale, which leaves the dtype of `x` alone even if it came from `np.sqrt`."""
    return value if type(value) in (float, int) else as_dtype(array_operand(value), x.dtype)


def refuse_differentiated(function: str, values: Iterable[Any]) -> None:
    """A copy into a parameter would cut a transform's derivative, and leave it silently zero."""
    for value in map(resolved, values):
        if isinstance(value, Mutable) and value.level > 0:
            try:
                value.snapshot().concretize()
            except ConversionError:
                raise TypeError(
                    f"{function} copies values into the parameters, so the running transform could not follow them. "
                    "Call nn.functional_call(module, state, *args) instead, which is differentiable in state."
                ) from None


def is_off(value: Any) -> bool:
    """Whether a setting is known to be zero. One that a compiled function takes as an argument is not known yet."""
    return not isinstance(value, Wrapper) and value == 0


def float_dtype(dtype: Any) -> np.dtype:
    """The dtype of a layer's parameters."""
    dtype = np.dtype(np.float32 if dtype is None else dtype)
    if dtype.kind != "f":
        raise TypeError(f"parameters need a float dtype, such as np.float32 or np.float64, but got {dtype}.")
    return dtype


def _fits(shape: Shape, pattern: Pattern) -> bool:
    if pattern and pattern[0] is ...:
        pattern = pattern[1:]
        shape = shape[max(len(shape) - len(pattern), 0) :]
    if len(shape) != len(pattern):
        return False
    for n, wanted in zip(shape, pattern, strict=True):  # noqa: SIM110 (a generator would cost each layer's call more)
        if n != wanted and type(wanted) is not str:
            return False
    return True


def _spell(pattern: Pattern) -> str:
    return "(" + ", ".join("..." if each is ... else str(each) for each in pattern) + "," * (len(pattern) == 1) + ")"
