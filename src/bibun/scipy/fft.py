"""`scipy.fft` for bibun's arrays. The cosine and sine transforms are made of Fourier's, at twice the length."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft

from bibun.ops.complex_parts import complex_counterpart, conj, join
from bibun.ops.functions import fft as fourier
from bibun.ops.operands import array_operand
from bibun.ops.primitive import Value, is_complex
from bibun.scipy.rows import refuse_options, stands_for, the_rest_of

__getattr__ = the_rest_of(scipy.fft)


def _declare(name: str, function: Callable[..., Value]) -> None:
    globals()[name] = stands_for(getattr(scipy.fft, name))(function)


def _as_list(values: Any) -> Any:
    return values if values is None or np.iterable(values) else [values]


# `overwrite_x` only permits something, and `workers` changes no result.


def _along_one_axis(function: Callable[..., Value]) -> Callable[..., Value]:
    def transform(
        x: Any,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Value:
        refuse_options("fft's transforms", plan=plan is not None)
        return function(array_operand(x), n, axis, norm)

    return transform


def _along_axes(function: Callable[..., Value], default: Any) -> Callable[..., Value]:
    def transform(
        x: Any,
        s: Any = None,
        axes: Any = default,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Value:
        refuse_options("fft's transforms", plan=plan is not None)
        x = array_operand(x)
        steps = _steps(x, s, axes)
        return function(x, None if s is None else [n for n, _ in steps], [axis for _, axis in steps], norm)

    return transform


def _steps(x: Value, s: Any, axes: Any) -> list[tuple[int | None, int]]:
    steps = fourier.lengths_and_axes(x, _as_list(s), _as_list(axes))
    np.lib.array_utils.normalize_axis_tuple([axis for _, axis in steps], x.ndim)
    return steps


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _declare(_name, _along_one_axis(getattr(fourier, _name)))
for _name, _function in {
    **{name: getattr(np.fft, f"{name}n") for name in ("fft", "ifft", "rfft", "irfft")},
    "hfft": lambda x, s, axes, norm: np.fft.irfftn(conj(x), s, axes, fourier.opposite(norm)),
    "ihfft": lambda x, s, axes, norm: conj(np.fft.rfftn(x, s, axes, fourier.opposite(norm))),
}.items():
    _declare(f"{_name}n", _along_axes(_function, None))
    _declare(f"{_name}2", _along_axes(_function, (-2, -1)))
_declare("fftshift", lambda x, axes=None: np.fft.fftshift(array_operand(x), axes))
_declare("ifftshift", lambda x, axes=None: np.fft.ifftshift(array_operand(x), axes))


def _turns(x: Value, start: float = 0) -> np.ndarray:
    return np.exp(-0.5j * np.pi * (np.arange(x.shape[-1]) + start) / x.shape[-1]).astype(complex_counterpart(x.dtype))


def _ends_times(x: Value, factor: float, *ends: int) -> Value:
    factors = np.ones(x.shape[-1], x.dtype)
    factors[list(ends)] = factor
    return x if factor == 1 else x * factors


def _cosine(x: Value, kind: int, weight: float) -> Value:
    """Along the last axis, with no norm. A `weight` of √2 at the ends makes its matrix orthogonal."""
    n = x.shape[-1]
    if kind == 1:
        if n < 2:
            raise ValueError("a cosine transform of type 1 needs at least two points.")
        x = _ends_times(x, weight, 0, -1)
        return _ends_times(np.fft.rfft(np.concatenate([x, x[..., -2:0:-1]], -1)).real, 1 / weight, 0, -1)
    if kind == 2:
        return _ends_times((np.fft.rfft(x, 2 * n)[..., :n] * (2 * _turns(x))).real, 1 / weight, 0)
    if kind == 3:
        return np.fft.irfft(_ends_times(x, weight, 0) * _turns(x).conj(), 2 * n, norm="forward")[..., :n]
    return (np.fft.fft(x * _turns(x), 2 * n)[..., :n] * (2 * _turns(x, 0.5))).real


def _sine(x: Value, kind: int, weight: float) -> Value:
    n = x.shape[-1]
    if kind == 1:
        return -2 * np.fft.rfft(np.pad(x, [(0, 0)] * (x.ndim - 1) + [(1, n + 1)]))[..., 1:-1].imag
    signs = np.resize(np.array([1, -1], x.dtype), n)
    return _cosine(x * signs, kind, weight)[..., ::-1] if kind == 2 else _cosine(x[..., ::-1], kind, weight) * signs


def real_transform(
    x: Any,
    is_sine: bool,
    inverse: bool,
    kind: int,
    n: int | None,
    axis: int,
    norm: str | None,
    orthogonalize: Any = None,
) -> Value:
    if kind not in (1, 2, 3, 4):
        raise ValueError(f"a cosine or sine transform's type is 1, 2, 3 or 4, not {kind!r}.")
    x, axis = fourier.with_length(x, n, axis)
    if is_complex(x):
        parts = (x.real, x.imag)
        return join(*(real_transform(part, is_sine, inverse, kind, n, axis, norm, orthogonalize) for part in parts))
    weight = math.sqrt(2) if (norm == "ortho" if orthogonalize is None else orthogonalize) else 1
    own = {2: 3, 3: 2}.get(kind, kind) if inverse else kind
    period = 2 * (x.shape[axis] + (kind == 1) * (1 if is_sine else -1))
    y = (_sine if is_sine else _cosine)(np.moveaxis(x, axis, -1), own, weight)
    return np.moveaxis(y * period ** -fourier.power_of(norm, inverse), -1, axis)


def _declare_real(name: str, is_sine: bool, inverse: bool) -> None:
    def along_one_axis(
        x: Any,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Value:
        return real_transform(x, is_sine, inverse, type, n, axis, norm, orthogonalize)

    def along_axes(
        x: Any,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Value:
        x = array_operand(x)
        for n, axis in _steps(x, s, axes):
            x = real_transform(x, is_sine, inverse, type, n, axis, norm, orthogonalize)
        return x

    _declare(name, along_one_axis)
    _declare(f"{name}n", along_axes)


for _name in ("dct", "idct", "dst", "idst"):
    _declare_real(_name, "s" in _name, _name.startswith("i"))
