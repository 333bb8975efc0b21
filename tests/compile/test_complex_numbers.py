"""Python's complex numbers, `cmath` and complex arrays in compiled loops, with their gradients."""

import cmath

import numpy as np
import pytest

import bibun as bb
from hunts.native import assert_native


def mandelbrot(x):
    total = 0.0
    for i in range(len(x)):
        c, z, count = complex(x[i], 0.3), 0j, 0
        while abs(z) < 2 and count < 20:
            z, count = z * z + c, count + 1
        total += z.real * z.imag + count
    return total


def ladder(x):
    impedance = 50 + 0j
    for value in x:
        impedance = 1 / (1 / impedance + 0.01j * value) + cmath.rect(0.5, value)
    return abs(impedance.conjugate()) + cmath.phase(impedance)


def with_cmath(x):
    z = 1j
    for i in range(len(x)):
        z = cmath.exp(1j * x[i]) * cmath.sqrt(z + 2) + cmath.log(z - 3) / cmath.cosh(z / 4)
        if z.imag > 2:
            z = complex(z.imag, z.real) ** 0.5
    return abs(z)


def real_at_first(x):
    total = 0
    for i in range(len(x)):
        total += x[i] * np.exp(0.1j * i)
    return abs(total) ** 2


def written_in_place(x):
    field = np.zeros(len(x), complex)
    field[0] = 1
    for i in range(1, len(x)):
        field[i] = field[i - 1] * np.exp(1j * x[i]) + 0.1 * field[i // 2].conjugate()
    return np.sum(field.real * field.imag)


def split_step(x):
    field, k = x[:48] + 0j, np.fft.fftfreq(48)
    for _ in range(300):
        field = np.fft.ifft(np.exp(-1j * k**2) * np.fft.fft(field * np.exp(0.002j * np.abs(field) ** 2)))
    return field[3].real


def small_systems(x):
    state = np.array([1, 1j])
    for value in x:
        state = np.linalg.solve(np.array([[1, 0.1j * value], [0.1j * value, 1 + 0.01j]]), state)
    return np.angle(state[0]) + np.linalg.norm(state)


@pytest.mark.parametrize(
    "function", [mandelbrot, ladder, with_cmath, real_at_first, written_in_place, split_step, small_systems]
)
def test_a_loop_is_native_and_has_the_eager_gradient(function):
    x = np.random.default_rng(0).uniform(-1, 1, 100)
    plain, both = bb.compile(function), bb.compile(bb.value_and_grad(function))
    expected = function(x)
    assert plain(x) == pytest.approx(expected, rel=1e-10)
    assert type(plain(x)) is type(expected)
    direction = 1e-7 * np.random.default_rng(1).normal(size=x.shape)
    assert both(x)[1] @ direction == pytest.approx((function(x + direction) - function(x - direction)) / 2, rel=1e-5)
    for compiled in (plain, both):
        assert len(compiled.last_path) == 1
        assert not compiled.last_path[0].structure.unrolled
        assert_native(*compiled.executables)


def test_a_complex_number_that_varies_is_not_traced_again():
    scaled = bb.compile(lambda x, z: x * z + z.real)
    x = np.ones(3, np.float32)
    for n in range(6):
        found = scaled(x, complex(n, -n))
        assert found.dtype == np.complex64
        np.testing.assert_array_equal(found, x * complex(n, -n) + n)
    assert len(scaled.executables) <= 2


@pytest.mark.parametrize(
    ("function", "error"),
    [(lambda z: 1 / z, ZeroDivisionError), (cmath.log, ValueError), (lambda z: z < 1, TypeError), (float, TypeError)],
)
def test_pythons_errors_are_raised(function, error):
    with pytest.raises(error):
        bb.compile(lambda x: function(x.item()))(np.zeros(1, complex))
