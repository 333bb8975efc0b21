"""The short examples of the transforms, against answers that are known without bibun."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, stats

import bibun as bb


def load(name):
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py")))


def test_rosenbrock():
    example = load("rosenbrock")
    x = np.random.default_rng(1).normal(size=5)
    np.testing.assert_allclose(bb.grad(example.rosenbrock)(x), optimize.rosen_der(x))
    np.testing.assert_allclose(bb.hessian(example.rosenbrock)(x), optimize.rosen_hess(x))
    np.testing.assert_allclose(example.main().x, 1, atol=1e-4)


def test_gaussian_process():
    example = load("gaussian_process")
    start, x, y = example.make_problem(np.random.default_rng(1), 12)

    def reference(logarithms):
        amplitude, length, noise = np.exp(logarithms)
        kernel = amplitude**2 * np.exp(-0.5 * np.subtract.outer(x, x) ** 2 / length**2)
        return -stats.multivariate_normal(cov=kernel + noise**2 * np.eye(12)).logpdf(y)

    value, gradient = bb.value_and_grad(example.negative_log_likelihood)(start, x, y)
    assert value == pytest.approx(reference(start))
    np.testing.assert_allclose(gradient, optimize.approx_fprime(start, reference), atol=1e-5)
    assert example.main()[2] == pytest.approx(example.NOISE, rel=0.2)


def test_ode_parameters():
    example = load("ode_parameters")
    np.testing.assert_allclose(example.main(), example.RATES, rtol=0.02)


def test_per_example_gradients():
    example = load("per_example_gradients")
    (first, bias, second), xs, ys = problem = example.make_problem(np.random.default_rng(1), 9)
    hidden = np.tanh(xs @ first + bias)
    twice_error = 2 * (hidden @ second - ys)[:, None]
    inner = twice_error * second * (1 - hidden**2)
    expected = [xs[:, :, None] * inner[:, None], inner, twice_error * hidden]
    for found, wanted in zip(example.per_example_gradients(*problem), expected, strict=True):
        np.testing.assert_allclose(found, wanted)
    assert example.main().argmax() == example.OUTLIER


def test_physics_informed():
    assert load("physics_informed").main() < 0.01


def test_thin_film():
    example = load("thin_film")
    index = np.sqrt(example.GLASS)  # A quarter wave of this reflects nothing, and half a wave is as if absent.
    quarter, half = (example.mean_reflectance([500 / n / index], [index], np.array([500.0])) for n in (4, 2))
    assert (quarter, half) == pytest.approx((0, (0.52 / 2.52) ** 2))
    assert example.main() < 0.002


def test_phase_retrieval():
    assert load("phase_retrieval").main() < 1e-9


def test_navier_stokes():
    example = load("navier_stokes")
    wave = np.sin(np.arange(16) * np.pi / 8)
    cells, decay = np.outer(wave, wave), np.exp(-2 * example.VISCOSITY * example.DT * 50)  # Taylor and Green's.
    np.testing.assert_allclose(bb.compile(example.evolve)(cells, 50), decay * cells, atol=1e-9)
    assert example.main(16, 20) < 1e-3


def test_mixture_model():
    assert load("mixture_model").main() < 0.2


def test_beam_design():
    example = load("beam_design")
    slender = example.compliance(np.ones((60, 6)), example.make_mesh(60, 6))
    assert slender == pytest.approx(4 * (60 / 6) ** 3, rel=0.02)  # Euler and Bernoulli's deflection.
    assert example.main(24, 8, 15) < 0.5
