"""`np.fft`. A transform over several axes is one along each."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from bibun.ops import fourier
from bibun.ops.complex_parts import complex_counterpart, conj
from bibun.ops.layouts import alike, laid_out_by
from bibun.ops.operands import array_operand, inexact_operand
from bibun.ops.primitive import Value, zeros
from bibun.ops.registry import implements
from bibun.ops.shaping import as_dtype
from bibun.ops.windows import Region, place, slice_along

_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def power_of(norm: str | None, inverse: bool = False) -> float:
    """The power of its length by which a transform divides."""
    if norm not in _POWERS:
        raise ValueError(f"a transform's norm is 'backward', 'ortho' or 'forward', not {norm!r}.")
    return 1 - _POWERS[norm] if inverse else _POWERS[norm]


def with_length(a: Any, n: int | None, axis: int) -> tuple[Value, int]:
    """A signal in single precision at least, cut or padded with zeros to `n` points; and its axis."""
    a = inexact_operand(a)
    a, axis = as_dtype(a, np.promote_types(a.dtype, np.float32)), normalize_axis_index(axis, a.ndim)
    n = _checked(a.shape[axis] if n is None else n)
    if n <= a.shape[axis]:
        return (a if n == a.shape[axis] else slice_along(a, axis, 0, n)), axis
    padding = zeros(np.broadcast_to(a.dtype.type(0), (*a.shape[:axis], n, *a.shape[axis + 1 :])))
    return place(padding, a, region=Region.box(a.shape), add=False), axis


def _checked(n: int) -> int:
    if operator.index(n) < 1:
        raise ValueError(f"a transform needs at least one point, but got {n}.")
    return operator.index(n)


def _complex_transform(a: Any, n: int | None, axis: int, norm: str | None, inverse: bool) -> Value:
    x, axis = with_length(a, n, axis)
    x = as_dtype(x, complex_counterpart(x.dtype))
    return laid_out_by(fourier.fft(x, axis=axis, power=power_of(norm, inverse), inverse=inverse), alike, a)


@implements(np.fft.fft)
def fft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    return _complex_transform(a, n, axis, norm, inverse=False)


@implements(np.fft.ifft)
def ifft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    return _complex_transform(a, n, axis, norm, inverse=True)


@implements(np.fft.rfft)
def rfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    x, axis = with_length(a, n, axis)
    if x.dtype.kind == "c":
        raise TypeError(f"rfft takes real numbers, but got {x.dtype}; use fft.")
    return laid_out_by(fourier.rfft(x, axis=axis, power=power_of(norm)), alike, a)


@implements(np.fft.irfft)
def irfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    n = _checked(2 * (np.shape(a)[axis] - 1) if n is None else n)
    x, axis = with_length(a, n // 2 + 1, axis)
    x = as_dtype(x, complex_counterpart(x.dtype))
    return laid_out_by(fourier.irfft(x, axis=axis, power=power_of(norm, inverse=True), length=n), alike, a)


def opposite(norm: str | None) -> Any:
    """The norm under which the transform in the other direction divides by as much."""
    return {0.0: "forward", 0.5: "ortho", 1.0: "backward"}[power_of(norm)]


@implements(np.fft.hfft)
def hfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    return irfft(conj(array_operand(a)), n, axis, opposite(norm))


@implements(np.fft.ihfft)
def ihfft(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None) -> Value:
    return conj(rfft(a, n, axis, opposite(norm)))


def lengths_and_axes(a: Value, s: Sequence[int] | None, axes: Sequence[int] | None) -> list[tuple[int | None, int]]:
    if axes is None:
        axes = range(-(a.ndim if s is None else len(s)), 0)
    if s is not None and len(s) != len(axes):
        raise ValueError(f"a transform needs a length for each axis, but got {len(s)} for {len(axes)}.")
    return [(None if s is None else a.shape[axis] if s[at] == -1 else s[at], axis) for at, axis in enumerate(axes)]


def _over_axes(last: Callable[..., Value], others: Callable[..., Value], default: Any) -> Callable[..., Value]:
    """`last` is the transform along the last axis. It comes first, unless it gives real numbers."""

    def transform(a: Any, s: Any = None, axes: Any = default, norm: str | None = None) -> Value:
        a = array_operand(a)
        pairs = lengths_and_axes(a, s, axes)[::-1]
        steps = [(last, n, axis) for n, axis in pairs[:1]]
        # An axis may be named twice, and its default length is then still the input's.
        steps += [(others, a.shape[axis] if n is None else n, axis) for n, axis in pairs[1:]]
        for function, n, axis in steps[::-1] if last is irfft else steps:
            a = function(a, n, axis, norm)
        return a

    return transform


for _last, _others in ((fft, fft), (ifft, ifft), (rfft, fft), (irfft, ifft)):
    implements(getattr(np.fft, f"{_last.__name__}n"))(_over_axes(_last, _others, None))
    implements(getattr(np.fft, f"{_last.__name__}2"))(_over_axes(_last, _others, (-2, -1)))


def _shifts(function: Any, sign: int) -> None:
    @implements(function)
    def shift(x: Value, axes: Any = None) -> Value:
        axes = tuple(range(x.ndim)) if axes is None else normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
        return np.roll(x, [sign * (x.shape[axis] // 2) for axis in axes], axes)


_shifts(np.fft.fftshift, 1)
_shifts(np.fft.ifftshift, -1)
