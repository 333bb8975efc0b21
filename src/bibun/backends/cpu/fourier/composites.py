"""A plan needs many short lines, of a length with small factors. Any other transform is made of such."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from bibun.backends.cpu.fourier.routines import lanes_of, roots
from bibun.ops import fourier
from bibun.ops.complex_parts import complex_counterpart, conj, join, real_counterpart
from bibun.ops.primitive import ArrayType, Primitive, Value
from bibun.tape.tape import Site, Tape
from bibun.tape.tracing import locating, record

_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23)
_LONGEST = 4096
"""A longer line's scratch buffer would leave the second cache."""
_SHORT = 64
"""Up to this length, a transform is not worth splitting to fill its vectors."""


def radices_of(length: int) -> list[int]:
    """Factors that have routines. Their product falls short of a length that has a larger prime factor."""
    twos = (length & -length).bit_length() - 1
    fours = -twos % 3 if twos > 1 else 0
    radices = [8] * ((twos - 2 * fours) // 3) + [4] * fours + [2] * (twos == 1)
    for prime in _PRIMES:
        while length // math.prod(radices) % prime == 0:
            radices.append(prime)
    return radices


def composite(primitive: Primitive, kind: ArrayType, params: dict[str, Any], site: Site | None) -> Tape | None:
    """A tape for the transform of an array of this type, unless one plan does it."""
    axis, length = params["axis"], params.get("length", kind.shape[params["axis"]])
    is_smooth = math.prod(radices_of(length)) == length
    has_few_lines = kind.size // kind.shape[axis] < lanes_of(real_counterpart(kind.dtype)) and length > _SHORT
    is_whole = primitive is fourier.fft or length % 2 == 0
    if is_smooth and is_whole and 2 < length <= _LONGEST and not has_few_lines:
        return None
    function: Callable[..., Value]
    if primitive is fourier.fft:
        way = _by_sums if length <= 2 else _in_two_steps if is_smooth else _by_convolution
        function = functools.partial(way, inverse=params["inverse"])
    else:
        function = _from_real if primitive is fourier.rfft else functools.partial(_to_real, length=length)

    def along_last(x: Value) -> list[Value]:
        return [np.moveaxis(function(np.moveaxis(x, axis, -1), power=params["power"]), -1, axis)]

    with locating(lambda: site):
        return record(along_last, [kind])[0]


def _fft(x: Value, axis: int, power: float, inverse: bool) -> Value:
    return fourier.fft(x, axis=x.ndim + axis, power=power, inverse=inverse)


def _by_sums(x: Value, power: float, inverse: bool) -> Value:
    return x if x.shape[-1] == 1 else np.stack([x[..., 0] + x[..., 1], x[..., 0] - x[..., 1]], -1) * 2**-power


def _in_two_steps(x: Value, power: float, inverse: bool) -> Value:
    """Cooley and Tukey's: the line as a matrix, transformed down its columns and then along its rows."""
    *stack, length = x.shape
    rows = next(each for each in range(math.isqrt(length), 0, -1) if length % each == 0)
    factors = roots(np.outer(np.arange(rows), np.arange(length // rows)) * (-1 if inverse else 1), length)
    columns = _fft(x.reshape(*stack, rows, -1), -2, power, inverse) * factors.astype(x.dtype)
    return _fft(columns.mT, -2, power, inverse).reshape(x.shape)


def _by_convolution(x: Value, power: float, inverse: bool) -> Value:
    """Bluestein's: a convolution with a chirp, at a longer length that has small factors."""
    length = x.shape[-1]
    padded = min(odd << (-(-(2 * length - 1) // odd) - 1).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp = roots(np.arange(length) ** 2 * (-1 if inverse else 1), 2 * length)
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    spread = np.pad(x * chirp.astype(x.dtype), [(0, 0)] * (x.ndim - 1) + [(0, padded - length)])
    product = _fft(spread, -1, 0, False) * np.fft.fft(kernel).astype(x.dtype)
    return _fft(product, -1, 1, True)[..., :length] * (chirp * length**-power).astype(x.dtype)


def _mirrored(own: Value, opposite: Value, factors: np.ndarray, scale: float) -> Value:
    """Between a real signal's spectrum and that of its samples packed in pairs, as in `routines.mirrored`."""
    both = (own + conj(opposite)) + (own - conj(opposite)) * factors.astype(own.dtype)
    return join(both.real * scale, both.imag * scale)


def _from_real(x: Value, power: float) -> Value:
    length, half = x.shape[-1], x.shape[-1] // 2
    if length % 2:
        return _fft(x.astype(complex_counterpart(x.dtype)), -1, power, False)[..., : half + 1]
    z = _fft(join(x[..., ::2], x[..., 1::2]), -1, power, False)
    middle = _mirrored(z[..., 1:], z[..., :0:-1], -1j * roots(np.arange(1, half), length), 2 ** (-1 - power))
    first, last = ((z.real[..., :1] + sign * z.imag[..., :1]) * 2**-power for sign in (1, -1))
    return np.concatenate([first, middle, last], -1)


def _to_real(z: Value, power: float, length: int) -> Value:
    if length % 2:
        return _fft(np.concatenate([z.real[..., :1], z[..., 1:], conj(z[..., :0:-1])], -1), -1, power, True).real
    first, last, factors = z.real[..., :1], z.real[..., -1:], 1j * roots(-np.arange(1, length // 2), length)
    ends = join((first + last) * 2**-power, (first - last) * 2**-power)
    middle = _mirrored(z[..., 1:-1], z[..., -2:0:-1], factors, 2**-power)
    packed = _fft(np.concatenate([ends, middle], -1), -1, power, True)
    return np.stack([packed.real, packed.imag], -1).reshape(*z.shape[:-1], length)
