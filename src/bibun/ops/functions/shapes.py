"""Reshaping, moving axes and joining."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bibun.ops import shaping, windows
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Shape, Value, zeros
from bibun.ops.registry import implements
from bibun.ops.views import view


@implements(np.shape)
def shape(a: Value) -> Shape:
    return a.shape


@implements(np.ndim)
def ndim(a: Value) -> int:
    return len(a.shape)


@implements(np.size)
def size(a: Value, axis: int | None = None) -> int:
    return math.prod(a.shape) if axis is None else a.shape[axis]


@implements(np.reshape)
def reshape(a: Value, shape: Any) -> Value:
    return view(shaping.reshape, a, shape=zeros(a).reshape(shape).shape)


@implements(np.transpose)
def transpose(a: Value, axes: Any = None) -> Value:
    axes = tuple(reversed(range(a.ndim))) if axes is None else normalize_axis_tuple(axes, a.ndim)
    return view(shaping.transpose, a, axes=axes)


@implements(np.broadcast_to)
def broadcast_to(array: Value, shape: Any) -> Value:
    return view(shaping.broadcast, array, shape=np.broadcast_shapes(shape))


@implements(np.expand_dims)
def expand_dims(a: Value, axis: Any) -> Value:
    return view(shaping.reshape, a, shape=np.expand_dims(zeros(a), axis).shape)


@implements(np.concatenate)
def concatenate(arrays: Sequence[Any], axis: int = 0) -> Value:
    parts = [array_operand(part) for part in arrays]
    return windows.concatenate(*parts, axis=normalize_axis_index(axis, parts[0].ndim))


@implements(np.stack)
def stack(arrays: Sequence[Any], axis: int = 0) -> Value:
    return concatenate([expand_dims(array_operand(part), axis) for part in arrays], axis)
