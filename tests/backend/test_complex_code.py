"""Compiled complex arithmetic and Fourier transforms, against NumPy's."""

import itertools
import sys

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu.executable import CpuExecutable
from bibun.ops.complex_parts import join
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.native import assert_native

UNARY = """absolute sign sqrt square reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin
    arccos arctan arcsinh arccosh arctanh angle rint isnan isinf isfinite logical_not"""
BINARY = """multiply divide power equal not_equal less less_equal greater greater_equal maximum minimum fmax fmin
    logical_and logical_or logical_xor"""
BOTH = pytest.mark.parametrize("dtype", [np.complex128, np.complex64])

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def plane(sizes, dtype):
    parts = np.array([*sizes, *np.negative(sizes)], np.finfo(dtype).dtype)
    return join(parts[:, None], parts).ravel()


def native(function, *arrays):
    compiled = bb.compile(function)
    results = compiled(*arrays)
    assert_native(*compiled.executables)
    return results


def assert_close(found, expected, points, name, ulps=16):
    """Relative to the size of the whole number, with the same infinities and the same side of each cut."""
    assert found.dtype == expected.dtype, name
    if expected.dtype.kind == "b":
        wrong = found != expected
    else:
        info = np.finfo(expected.dtype)
        size = np.nan_to_num(np.maximum(abs(expected.real), abs(expected.imag)))
        margin = ulps * info.eps * size + info.tiny
        wrong = np.zeros(found.shape, bool)
        for ours, theirs in ((found.real, expected.real), (found.imag, expected.imag)):
            wrong |= ~((ours == theirs) | (abs(ours - theirs) <= margin) | (np.isnan(ours) & np.isnan(theirs)))
    assert not wrong.any(), f"{name} at {[x[wrong][:4] for x in points]}: {found[wrong][:4]}, not {expected[wrong][:4]}"


@BOTH
def test_functions_on_the_axes_the_cuts_and_at_extreme_sizes(dtype):
    info = np.finfo(dtype)
    # NumPy takes these functions from the C library, and that of Windows overflows early.
    huge = [] if sys.platform == "win32" else [np.log(info.max) + 0.2, info.max / 4, np.inf]
    z = plane([0.0, info.tiny * 8, 1e-9, 0.3, 1.0, 2.5, 30.0, *huge], dtype)
    for name, found in native(lambda z: {x: getattr(np, x)(z) for x in UNARY.split()}, z).items():
        expected = getattr(np, name)(z)
        # C leaves open the results that are partly NaN. In three functions, NumPy overflows or rounds early.
        kept = ~np.isnan(expected) & (np.abs(z) < 100 if name in ("exp2", "expm1", "square") else True)
        if name == "log1p":  # NumPy's has no more digits than that of 1 + z.
            found, expected = found + 1, expected + 1
        assert_close(found[kept], expected[kept], [z[kept]], name, 64 if name == "exp2" else 16)


@BOTH
def test_operators_on_zeros_ties_and_extreme_sizes(dtype):
    info = np.finfo(dtype)
    a, b = (x.ravel() for x in np.meshgrid(*[plane([0.0, 0.5, 2.0, info.max**0.75, np.nan], dtype)] * 2))
    for name, found in native(lambda a, b: {x: getattr(np, x)(a, b) for x in BINARY.split()}, a, b).items():
        expected = getattr(np, name)(a, b)
        # Whether a product that overflows gives inf or NaN depends on the processor's fused multiply-add.
        kept = np.isfinite(expected) if name in ("multiply", "power") else np.ones(a.shape, bool)
        kept &= (abs(a) < 9) & (abs(b) < 9) if name == "power" else True
        assert_close(found[kept], expected[kept], [a[kept], b[kept]], name)


def test_a_real_factor_leaves_a_root_on_numpys_side_of_the_cut():
    def roots(z, x):
        return [np.sqrt(each) for each in (-1 * z, -z, z * -x, z / -x, 0 - z, (1j * x) ** 2, -x + 0j, z**2 - 99)]

    z, x = np.array([4 + 0j, complex(4, -0.0), 3j, -3j]), np.arange(1.0, 5.0)
    np.testing.assert_allclose(native(roots, z, x), roots(z, x), 1e-15)


def test_arguments_are_read_and_written_where_they_lie():
    def change(z, w):
        z.imag[1:] = w.real[:-1]
        z[0] *= 1j
        w += z.conj()
        return z.T @ w

    first, second = (np.arange(24).reshape(4, 6) * (1 - 2j) + 1j for _ in range(2))
    found, expected = native(change, first[:, ::2], first[::-1, 1::2]), change(second[:, ::2], second[::-1, 1::2])
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(found, expected)


# One line and many; radices of each kind, a large prime factor, and a length that is done in two steps.
SHAPES = [(1,), (2,), (3, 5), (9, 16), (2, 6, 14), (33, 29), (120,), (202,), (5, 8192)]


@pytest.mark.parametrize(("shape", "dtype"), [*itertools.product(SHAPES, "d"), ((9, 16), "f"), ((120,), "f")], ids=str)
def test_fourier_transforms(shape, dtype):
    def transforms(x, y):
        z, n = x + 1j * y, shape[-1]
        return np.fft.fftn(z), np.fft.ifft(z.T, axis=0), np.fft.rfft(x[..., ::-1]), np.fft.irfft(z, n, norm="ortho")

    x, y = np.random.default_rng(0).normal(size=(2, *shape)).astype(dtype)
    for found, expected in zip(native(transforms, x, y), transforms(x, y), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, 0, 16 * np.finfo(dtype).eps * abs(expected).max())


def test_threads_share_a_transform():
    def smoothed(x):
        return [np.fft.irfft2(np.fft.rfft2(x) * 0.5)]

    x = np.random.default_rng(0).normal(size=(7, 130, 256))
    executable = CpuExecutable(record(smoothed, [type_of(x)])[0], threads=3)
    assert len(executable.linked.forks) >= 4
    np.testing.assert_allclose(executable([x])[0], x / 2, atol=1e-14)
