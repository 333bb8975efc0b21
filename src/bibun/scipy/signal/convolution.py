"""Convolutions, by sums or by the Fourier transform."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.fft
import scipy.signal
from numpy.lib.array_utils import normalize_axis_tuple

from bibun.ops.complex_parts import conj
from bibun.ops.operands import array_operand, inexact_operand, operand
from bibun.ops.primitive import Value, is_complex
from bibun.ops.shaping import as_dtype
from bibun.ops.windows import slice_along
from bibun.scipy.correlation import along, correlate_valid, extended
from bibun.scipy.rows import stands_for

_FOURIER_COST = 12
"""What three transforms take for each element and bit of their length, in the multiplications of a direct sum."""
_BOUNDARIES = {"fill": "constant", "pad": "constant", "wrap": "wrap", "circular": "wrap"}
_BOUNDARIES |= {"symm": "reflect", "symmetric": "reflect"}


def _pair(in1: Any, in2: Any) -> tuple[Value, Value]:
    a, b = array_operand(in1), array_operand(in2)
    if a.ndim != b.ndim:
        raise ValueError(f"in1 and in2 should have the same dimensionality, but have shapes {a.shape} and {b.shape}.")
    return a, b


def _kept(first: Sequence[int], second: Sequence[int], mode: str) -> list[slice]:
    """The part of the full convolution that a mode keeps."""
    pairs = list(zip(first, second, strict=True))
    if mode == "valid":
        if any(n > k for n, k in pairs) and any(n < k for n, k in pairs):
            raise ValueError("For 'valid' mode, one must be at least as large as the other in every dimension")
        return [slice(min(n, k) - 1, max(n, k)) for n, k in pairs]
    if mode not in ("full", "same"):
        raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full', not {mode!r}")
    return [slice(0, n + k - 1) if mode == "full" else slice((k - 1) // 2, (k - 1) // 2 + n) for n, k in pairs]


def _by_sums(a: Value, kernel: Value, kept: Sequence[slice], mode: str = "constant", fill: Any = 0) -> Value:
    for axis, (part, n, k) in enumerate(zip(kept, a.shape, kernel.shape, strict=True)):
        before, after = k - 1 - part.start, part.stop - n
        a = extended(a, axis, max(before, 0), max(after, 0), mode, fill)
        a = slice_along(a, axis, max(-before, 0), after if after < 0 else None)
    return correlate_valid(a, np.flip(kernel))


def _by_transforms(a: Value, b: Value, kept: Sequence[slice], axes: Sequence[int]) -> Value:
    is_real = not (is_complex(a) or is_complex(b))
    # What wraps round may fall on the part that is cut off.
    needed = [max(part.stop, a.shape[at] + b.shape[at] - 1 - part.start) for at, part in zip(axes, kept, strict=True)]
    sizes = [scipy.fft.next_fast_len(n, True) for n in needed]
    forward, inverse = (np.fft.rfftn, np.fft.irfftn) if is_real else (np.fft.fftn, np.fft.ifftn)
    whole, parts = (
        inverse(forward(a, sizes, axes) * forward(b, sizes, axes), sizes, axes),
        dict(zip(axes, kept, strict=True)),
    )
    return whole[tuple(parts.get(axis, slice(None)) for axis in range(a.ndim))].copy()


def _scipy_sums(a: Value, b: Value, mode: str) -> bool:
    """Sums keep a NaN local and tiny results accurate, so code may count on them wherever SciPy chooses them."""
    blanks = [np.broadcast_to(0.0, tuple(map(int, x.shape))) for x in (a, b)]
    return scipy.signal.choose_conv_method(*blanks, mode) == "direct"


@stands_for(scipy.signal.convolve)
def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Value:
    a, b = _pair(in1, in2)
    if method not in ("auto", "direct", "fft"):
        raise ValueError("Acceptable method flags are 'auto', 'direct', or 'fft'.")
    if not (a.ndim and a.size and b.size):
        return np.zeros(0) if a.ndim else a * b
    kept, whole = _kept(a.shape, b.shape, mode), math.prod(np.add(a.shape, b.shape) - 1)
    products = math.prod(part.stop - part.start for part in kept) * min(a.size, b.size)
    is_exact = method == "direct" or np.result_type(a.dtype, b.dtype).kind not in "fc"
    is_dear = products > _FOURIER_COST * whole * math.log2(2 * whole) or is_complex(a) or is_complex(b)
    if not is_exact and is_dear and (method == "fft" or not _scipy_sums(a, b, mode)):
        return _by_transforms(inexact_operand(a), inexact_operand(b), kept, range(a.ndim))
    return _by_sums(a, b, kept) if a.size >= b.size else _by_sums(b, a, kept)


@stands_for(scipy.signal.correlate)
def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto") -> Value:
    return convolve(in1, np.flip(conj(array_operand(in2))), mode, method)


def _over_axes(in1: Any, in2: Any, mode: str = "full", axes: Any = None) -> Value:
    a, b = map(inexact_operand, _pair(in1, in2))
    if axes is None and 1 not in a.shape + b.shape:
        return convolve(a, b, mode, "fft")
    axes = range(a.ndim) if axes is None else normalize_axis_tuple(axes, a.ndim)
    axes = [axis for axis in axes if 1 not in (a.shape[axis], b.shape[axis])]  # The others broadcast.
    kept = _kept([a.shape[axis] for axis in axes], [b.shape[axis] for axis in axes], mode)
    result = _by_transforms(a, b, kept, axes) if axes else a * b
    lengths = zip(result.shape, a.shape if mode == "same" else result.shape, strict=True)
    return result[tuple(slice((n - k) // 2, (n - k) // 2 + k) for n, k in lengths)]


fftconvolve, oaconvolve = (
    stands_for(scipy.signal.fftconvolve)(_over_axes),
    stands_for(scipy.signal.oaconvolve)(_over_axes),
)


def _in_two_dimensions(a: Value, b: Value, kept: list[slice], mode: str, boundary: str, fill: Any) -> Value:
    if a.ndim != 2:
        raise ValueError("convolve2d and correlate2d take two 2-D arrays.")
    if boundary not in _BOUNDARIES:
        raise ValueError("Acceptable boundary flags are 'fill', 'circular' (or 'wrap'), and 'symmetric' (or 'symm').")
    a, b = (b, a) if mode == "valid" and b.size > a.size else (a, b)
    return _by_sums(as_dtype(a, np.result_type(a.dtype, b.dtype)), b, kept, _BOUNDARIES[boundary], fill)


@stands_for(scipy.signal.convolve2d)
def convolve2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Value:
    a, b = _pair(in1, in2)
    return _in_two_dimensions(a, b, _kept(a.shape, b.shape, mode), mode, boundary, fillvalue)


@stands_for(scipy.signal.correlate2d)
def correlate2d(in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0) -> Value:
    a, b = _pair(in1, in2)
    kept = _kept(a.shape, b.shape, mode)
    if mode == "same":  # A kernel of even length has its centre on the other side than in `correlate`.
        kept = [slice(k // 2, k // 2 + n) for n, k in zip(a.shape, b.shape, strict=True)]
    if mode == "valid" and b.size > a.size:  # SciPy exchanges the two first, and so conjugates the other one.
        a, b = conj(a), conj(b)
    return _in_two_dimensions(a, np.flip(conj(b)), kept, mode, boundary, fillvalue)


@stands_for(scipy.signal.savgol_filter)
def savgol_filter(
    x: Any,
    window_length: int,
    polyorder: int,
    deriv: int = 0,
    delta: Any = 1.0,
    axis: int = -1,
    mode: str = "interp",
    cval: Any = 0.0,
) -> Value:
    if mode not in ("mirror", "constant", "nearest", "interp", "wrap"):
        raise ValueError("mode must be 'mirror', 'constant', 'nearest' 'wrap' or 'interp'.")
    x, size, half = np.moveaxis(array_operand(x), axis, -1), window_length, window_length // 2
    x = x if x.dtype == np.float32 else as_dtype(np.real(x), np.dtype(float))
    weights = along(scipy.signal.savgol_coeffs(size, polyorder, deriv)[::-1].astype(x.dtype), -1, x.ndim)
    if mode != "interp":
        y = correlate_valid(extended(x, x.ndim - 1, size - 1 - half, half, mode, cval), weights)
    elif size > x.shape[-1]:
        raise ValueError("If mode is 'interp', window_length must be less than or equal to the size of x.")
    else:
        fits = scipy.signal.savgol_filter(np.eye(size), size, polyorder, deriv).astype(x.dtype)
        middle = correlate_valid(x[..., 1 - size % 2 :], weights)
        y = np.concatenate([x[..., :size] @ fits[:, :half], middle, x[..., -size:] @ fits[:, size - half :]], -1)
    return np.moveaxis(as_dtype(y / operand(delta) ** deriv, x.dtype) if deriv else y, -1, axis)
