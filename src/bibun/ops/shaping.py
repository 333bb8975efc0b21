"""Primitives that rearrange elements or change their type, and the sum, which is broadcasting's transpose."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.exceptions import ComplexWarning

from bibun.ops.cotangents import Mask
from bibun.ops.primitive import NUMBERS, ArrayType, Linear, Params, Primitive, Shape, Value, Wrapper, is_complex
from bibun.ops.sizes import Size, broadcast_shapes, lengths_in, spread

_LONG_SUM = 2048


class TransposesToView(Linear):
    """Its transpose is a view, which can take a mask's booleans as they are."""

    def operand_masks(
        self, gradient: Any, mask: Any, wanted: Any, operands: Sequence[Value], result: Any, params: Params
    ) -> list[Mask | None]:
        return [mask and Mask(lambda used: self.transpose(used, operands[0], **params), mask)]


class Reshape(TransposesToView):
    name = "reshape"
    views = True

    def evaluate(self, x: Value, shape: Shape) -> Value:
        return np.asarray(x).reshape(shape)

    def specialised(self, *types: ArrayType, **params: Any) -> Callable[..., Any]:
        return operator.methodcaller("reshape", params["shape"])

    def abstract_eval(self, x: ArrayType, shape: Shape) -> ArrayType:
        if x.size != math.prod(shape):
            raise ValueError(f"cannot reshape an array of shape {x.shape} into shape {shape}: the sizes differ.")
        return ArrayType(shape, x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, shape: Shape) -> Value:
        return reshape(gradient, shape=x.shape)

    def batch(self, batched: Any, x: Value, shape: Shape) -> Value:
        return reshape(x, shape=(x.shape[0], *shape))


class Transpose(TransposesToView):
    name = "transpose"
    views = True

    def evaluate(self, x: Value, axes: Shape) -> Value:
        return np.asarray(x).transpose(axes)

    def abstract_eval(self, x: ArrayType, axes: Shape) -> ArrayType:
        if sorted(axes) != list(range(x.ndim)):
            raise ValueError(f"axes {axes} are not a permutation of the axes of an array of shape {x.shape}.")
        return ArrayType(tuple(x.shape[axis] for axis in axes), x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, axes: Shape) -> Value:
        return transpose(gradient, axes=tuple(map(axes.index, range(len(axes)))))

    def batch(self, batched: Any, x: Value, axes: Shape) -> Value:
        return transpose(x, axes=(0, *shifted(axes)))


@functools.lru_cache(maxsize=1024)
def _spread_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    if lengths_in(target) or 0 in target or broadcast_shapes(shape, target) != target:
        return None
    return (0,) * (len(target) - len(shape)) + tuple(step * (n > 1) for step, n in zip(strides, shape, strict=True))


class Broadcast(Linear):
    name = "broadcast"
    views = True

    def evaluate(self, x: Value, shape: Shape) -> Value:
        x = np.asarray(x)
        strides = _spread_strides(x.shape, x.strides, shape)
        if strides is None or not x.flags.forc:
            return spread(x, shape)
        result = np.ndarray(shape, x.dtype, x, 0, strides)  # Several times quicker than np.broadcast_to.
        result.setflags(write=False)
        return result

    def abstract_eval(self, x: ArrayType, shape: Shape) -> ArrayType:
        if broadcast_shapes(x.shape, shape) != shape:
            raise ValueError(f"cannot broadcast an array of shape {x.shape} to shape {shape}.")
        return ArrayType(shape, x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, shape: Shape) -> Value:
        return sum_to(gradient, x.shape)

    def batch(self, batched: Any, x: Value, shape: Shape) -> Value:
        return broadcast(align_batch(x, len(shape)), shape=(x.shape[0], *shape))


class Cast(Linear):
    """A copy in another dtype, or in the same one. It never drops an imaginary part."""

    name = "cast"

    def evaluate(self, x: Value, dtype: np.dtype) -> Value:
        x = np.asarray(x)
        if x.dtype.kind == "c":
            self.abstract_eval(x, dtype)
        return x.astype(dtype, "C" if 0 in x.strides else "K")

    def abstract_eval(self, x: ArrayType, dtype: np.dtype) -> ArrayType:
        if x.dtype.kind == "c" and dtype.kind not in "cb":
            raise TypeError(f"this takes real numbers, but got {x.dtype}; pass the .real, the .imag or the abs of it.")
        return ArrayType(x.shape, dtype)

    def transpose(self, gradient: Value, x: ArrayType, dtype: np.dtype) -> Value:
        return derivative_as(gradient, x.dtype)

    def batch(self, batched: Any, x: Value, dtype: np.dtype) -> Value:
        return cast(x, dtype=dtype)


class Reduction(Primitive):
    """Combines the elements along `axes`, which are ascending and not negative. The dtype stays."""

    combine: Any
    """The ufunc."""

    def evaluate(self, x: Value, axes: Shape, keepdims: bool) -> Value:
        return self.combine.reduce(_with_long_rows(x, axes), axes, x.dtype, keepdims=keepdims)

    def specialised(self, *types: ArrayType, **params: Any) -> Callable[..., Any]:
        if types[0].size > _LONG_SUM or types[0].ndim > 2:
            return super().specialised(*types, **params)
        return functools.partial(
            self.combine.reduce, axis=params["axes"], dtype=types[0].dtype, keepdims=params["keepdims"]
        )

    def abstract_eval(self, x: ArrayType, axes: Shape, keepdims: bool) -> ArrayType:
        if self.combine.identity is None and any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"an array of shape {x.shape} has no {self.name} along axes {axes}: they are empty.")
        return ArrayType(reduced_shape(x.shape, axes, keepdims), x.dtype)

    def batch(self, batched: Any, x: Value, axes: Shape, keepdims: bool) -> Value:
        return self(x, axes=shifted(axes), keepdims=keepdims)


class Sum(TransposesToView, Reduction):
    name = "sum"
    combine: Any = np.add

    def evaluate(self, x: Value, axes: Shape, keepdims: bool) -> Value:
        # NumPy adds pairwise only along a contiguous axis. Along any other, a long float32 sum drifts.
        if x.size > _LONG_SUM and x.dtype.char in "fF" and math.prod(x.shape[axis] for axis in axes) > _LONG_SUM:
            wide = np.promote_types(x.dtype, np.float64)
            return self.combine.reduce(_with_long_rows(x, axes), axes, wide, keepdims=keepdims).astype(x.dtype.type)
        return self.combine.reduce(_with_long_rows(x, axes), axes, x.dtype, None, keepdims)

    def transpose(self, gradient: Value, x: ArrayType, axes: Shape, keepdims: bool) -> Value:
        return broadcast(as_shape(gradient, kept(x.shape, axes)), shape=x.shape)


reshape, transpose, broadcast, cast, reduce_sum = Reshape(), Transpose(), Broadcast(), Cast(), Sum()


def _with_long_rows(x: Value, axes: Shape) -> Value:
    """Over a pooling window NumPy would run its inner loop along the kernel's short rows. A copy prevents that."""
    if x.ndim < 3 or x.flags.c_contiguous or axes != tuple(range(len(axes))) or not all(x.strides):
        return x
    return x.copy() if math.prod(x.shape[: len(axes)]) <= 64 else x


def shifted(axes: Sequence[int]) -> Shape:
    """The same axes once a batch axis stands in front."""
    return tuple(axis + 1 for axis in axes)


@functools.lru_cache(maxsize=1024)
def kept(shape: Shape, axes: Shape) -> Shape:
    """The shape of a reduction that keeps its dimensions."""
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape))


def reduced_shape(shape: Shape, axes: Shape, keepdims: bool) -> Shape:
    return kept(shape, axes) if keepdims else tuple(n for axis, n in enumerate(shape) if axis not in axes)


def as_shape(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else reshape(x, shape=shape)


def as_dtype(x: Value, dtype: np.dtype) -> Value:
    if type(x) in NUMBERS:
        return np.asarray(x, dtype)
    if type(x) is Size:
        x = x.traced()
    return x if x.dtype == dtype and not (isinstance(x, Wrapper) and x.weak) else cast(x, dtype=dtype)


def derivative_as(x: Value, dtype: np.dtype) -> Value:
    """A derivative in the dtype of the value that it belongs to. A real value has only its real part."""
    return as_dtype(np.real(x) if dtype.kind == "f" and is_complex(x) else x, dtype)


def converted(x: Value, dtype: np.dtype) -> Value:
    """What users' code asks for with `astype` or a write. Like NumPy, it warns if an imaginary part is lost."""
    if type(x) not in NUMBERS and x.dtype.kind == "c" and dtype.kind not in "cb":
        warnings.warn("Casting complex values to real discards the imaginary part", ComplexWarning, stacklevel=2)
        return cast(np.real(x), dtype=dtype)
    return as_dtype(x, dtype)


def as_order(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else transpose(x, axes=tuple(axes))


def row_major(x: Value) -> Value:
    """The same values, row by row in memory. It costs nothing if they lie so already, or in compiled code."""
    return as_shape(as_shape(x, (x.size,)), x.shape)


def spread_to(x: Value, shape: Shape) -> Value:
    return x if type(x) not in NUMBERS and x.shape == shape else broadcast(x, shape=shape)


def sum_to(x: Value, shape: Shape) -> Value:
    """Undo broadcasting from `shape`."""
    if x.shape == shape:
        return x
    axes, keepdims = _spread_axes(x.shape, shape), len(x.shape) == len(shape)
    total = (
        reduce_sum.evaluate(x, axes, keepdims) if type(x) is np.ndarray else reduce_sum(x, axes=axes, keepdims=keepdims)
    )
    return as_shape(total, shape)


@functools.lru_cache(maxsize=1024)
def _spread_axes(spread: Shape, shape: Shape) -> Shape:
    extra = len(spread) - len(shape)
    return tuple(axis for axis, n in enumerate(spread) if axis < extra or n != shape[axis - extra])


def align_batch(x: Value, ndim: int) -> Value:
    """Give each example in a batch `ndim` axes, so that broadcasting leaves the batch axis alone."""
    return as_shape(x, (x.shape[0], *(1,) * (ndim + 1 - len(x.shape)), *x.shape[1:]))


def batch_all(batched: Sequence[bool], operands: Sequence[Value]) -> list[Value]:
    """The operands, with a batch axis given to those that have none."""
    size = next(x.shape[0] for flag, x in zip(batched, operands, strict=True) if flag)
    return [x if flag else broadcast(x, shape=(size, *np.shape(x))) for flag, x in zip(batched, operands, strict=True)]
