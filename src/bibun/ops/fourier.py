"""The discrete Fourier transforms along one axis, as primitives. Each divides its sums by the length to a `power`."""

from typing import Any

import numpy as np

from bibun.ops.complex_parts import complex_counterpart, conj, real_counterpart
from bibun.ops.primitive import ArrayType, Linear, Value


class Fourier(Linear):
    moves = False

    def batch(self, batched: Any, x: Value, axis: int, **params: Any) -> Value:
        return self(x, axis=axis + 1, **params)


class Fft(Fourier):
    """From complex numbers to complex numbers. Its matrix is symmetric."""

    name = "fft"

    def evaluate(self, x: Value, axis: int, power: float, inverse: bool) -> Value:
        return np.fft.ifft(x, None, axis, _NORMS[1 - power]) if inverse else np.fft.fft(x, None, axis, _NORMS[power])

    def abstract_eval(self, x: ArrayType, **params: Any) -> ArrayType:
        return ArrayType(x.shape, x.dtype)

    def transpose(self, gradient: Value, x: ArrayType, **params: Any) -> Value:
        return fft(gradient, **params)


class Rfft(Fourier):
    """From real numbers to the frequencies that are not negative."""

    name = "rfft"

    def evaluate(self, x: Value, axis: int, power: float) -> Value:
        return np.fft.rfft(x, None, axis, _NORMS[power])

    def abstract_eval(self, x: ArrayType, axis: int, power: float) -> ArrayType:
        return _resized(x, axis, x.shape[axis] // 2 + 1, complex_counterpart(x.dtype))

    def transpose(self, gradient: Value, x: ArrayType, axis: int, power: float) -> Value:
        shares = 1 / _multiplicities(x, axis)
        return irfft(conj(gradient) * shares, axis=axis, power=power, length=x.shape[axis])


class Irfft(Fourier):
    """Back from those frequencies, of which it is given just as many as this `length` has."""

    name = "irfft"

    def evaluate(self, x: Value, axis: int, power: float, length: int) -> Value:
        return np.fft.irfft(x, length, axis, _NORMS[1 - power])

    def abstract_eval(self, x: ArrayType, axis: int, power: float, length: int) -> ArrayType:
        return _resized(x, axis, length, real_counterpart(x.dtype))

    def transpose(self, gradient: Value, x: ArrayType, axis: int, power: float, length: int) -> Value:
        return conj(rfft(gradient, axis=axis, power=power)) * _multiplicities(gradient, axis)


fft, rfft, irfft = Fft(), Rfft(), Irfft()

_NORMS: dict[float, Any] = {0: "backward", 0.5: "ortho", 1: "forward"}
"""NumPy's name for each power of a forward transform."""


def _resized(x: ArrayType, axis: int, length: int, dtype: np.dtype) -> ArrayType:
    return ArrayType((*x.shape[:axis], length, *x.shape[axis + 1 :]), dtype)


def _multiplicities(signal: Any, axis: int) -> np.ndarray:
    """How often each frequency of a real signal's half spectrum stands in the whole one."""
    length = signal.shape[axis]
    counts = np.where(2 * np.arange(length // 2 + 1) % length, 2, 1).astype(signal.dtype)
    return counts.reshape(-1, *(1,) * (len(signal.shape) - axis - 1))
