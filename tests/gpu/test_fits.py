"""Batches of curve fits, against SciPy and against the CPU."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import curve_fit

import bibun as bb
from bibun.backends.cuda.steps import Steps
from bibun.fitting import blocks, driver

X = np.linspace(0, 4, 30)
START = [1.0, 1.0, 0.1]
SLOW = pytest.mark.skipif(not os.environ.get("BIBUN_TEST_GPU"), reason="it is slow to compile")


def decay(x, height, rate, floor):
    return height * np.exp(-rate * x) + floor


def spectra(count):
    rng = np.random.default_rng(0)
    return decay(X, *rng.uniform(0.5, 3, (3, count, 1))) + rng.normal(0, 0.01, (count, len(X)))


def on_gpu(array):
    return bb.Variable(array).to("cuda")


@pytest.fixture
def on_cpu(monkeypatch):
    """The spectra that were fitted one by one."""
    rows, solve = [], driver.attempt
    monkeypatch.setattr(driver, "attempt", lambda task: rows.append(task.y) or solve(task))
    return rows


def assert_like_the_cpu(model, y, *arguments, **options):
    got, wanted = (bb.fit(model, X, each, *arguments, **options) for each in (on_gpu(y), y))
    assert got.message == wanted.message
    np.testing.assert_allclose(got.parameters, wanted.parameters, 1e-6)
    np.testing.assert_allclose(got.covariance, wanted.covariance, 1e-5)
    np.testing.assert_allclose(got.fitted, wanted.fitted, 1e-6)
    return got


def test_a_batch_in_several_calls_equals_scipys_fits(monkeypatch, on_cpu):
    monkeypatch.setattr(driver, "_CARD_CHUNK", 64 * 4 * len(X))
    monkeypatch.setattr(driver, "_run_on_cores", None)
    y = spectra(150)
    result = bb.fit(decay, on_gpu(X), on_gpu(y), START)
    assert result.converged.all() and not on_cpu
    for row in (0, 63, 64, 149):
        values, covariance = curve_fit(decay, X, y[row], START)
        np.testing.assert_allclose(result.parameters[row], values, 1e-6)
        np.testing.assert_allclose(result.covariance[row], covariance, 1e-4)


def test_each_spectrum_is_flagged_alone():
    y, starts = spectra(6), np.tile(START, (6, 1))
    y[1], y[2, 2:], y[3, ::2], starts[4, 1] = np.nan, np.nan, np.inf, -1e4
    assert assert_like_the_cpu(decay, y, starts).converged.tolist() == [True, False, False, True, False, True]


def test_slow_spectra_are_begun_again_and_the_slowest_go_to_the_cpu(monkeypatch, on_cpu):
    y = spectra(40)
    steps = bb.fit(decay, X, on_gpu(y), START).iterations
    limit = int(np.median(steps))
    monkeypatch.setattr(driver, "_CARD_ROUNDS", (2, limit))
    assert assert_like_the_cpu(decay, y, START).converged.all()
    assert len(on_cpu) == np.sum(steps > limit) > 0


def test_the_users_limit_of_steps_holds():
    result = assert_like_the_cpu(decay, spectra(5), START, max_iterations=2)
    assert result.iterations.tolist() == [2] * 5 and not result.converged.any()


@SLOW
def test_options():
    y = spectra(8)
    y[:, 7] += 1
    sigma, floors = np.random.default_rng(1).uniform(0.01, 0.02, y.shape), y[:, -1]
    options = {"bounds": {"height": (0, 1.5)}, "fixed": {"floor": floors}, "loss": "soft_l1", "loss_scale": 3.0}
    assert assert_like_the_cpu(decay, y, START, sigma=sigma, **options).at_bounds == ["height"]


@SLOW
def test_a_model_may_fill_an_array_of_its_own(monkeypatch):
    def stepped(x, height, floor):
        y = np.zeros_like(x)
        y[x > 1] = floor
        return y + height * np.exp(-x)

    monkeypatch.setattr(driver, "_run_on_cores", None)
    y, design = spectra(3), np.column_stack([np.exp(-X), X > 1])
    np.testing.assert_allclose(
        bb.fit(stepped, X, on_gpu(y), [1, 1]).parameters.T, np.linalg.lstsq(design, y.T)[0], 1e-7
    )


@SLOW
def test_a_model_that_cannot_be_traced_is_fitted_on_the_cpu():
    def branching(x, height, rate, floor):
        return decay(x, height, rate if rate > 0 else -rate, floor)

    assert assert_like_the_cpu(branching, spectra(2), START).converged.all()


def test_complex_data_do_not_lose_their_imaginary_part():
    with pytest.raises(ValueError, match="real numbers, but it holds complex128"):
        bb.fit(decay, X, on_gpu(spectra(2) * (1 + 2j)), START)


def test_one_spectrum():
    assert assert_like_the_cpu(decay, spectra(1)[0], START).converged is True


def test_a_cupy_array(monkeypatch):
    class Array(SimpleNamespace):
        def __array__(self, *_):
            raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    cupy = sys.modules.get("cupy") or SimpleNamespace(ndarray=Array, asarray=lambda array: Array(get=array.copy))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    y = spectra(3).astype(np.float32)
    wanted = bb.fit(decay, X, y, START).parameters
    monkeypatch.setattr(driver, "_run_on_cores", None)
    np.testing.assert_allclose(bb.fit(decay, cupy.asarray(X), cupy.asarray(y), START).parameters, wanted, 1e-6)


def test_a_batch_in_many_pieces_equals_one_in_a_single_piece(monkeypatch):
    y, sigma = spectra(150), np.linspace(0.01, 0.02, len(X))
    y[77, 3] = np.nan
    wanted = bb.fit(decay, X, y, START, sigma=sigma)
    statistics = wanted.chi_squared, wanted.points, wanted.fitted
    monkeypatch.setattr(driver, "_CARD_CHUNK", 64 * 4 * len(X))
    monkeypatch.setattr(blocks, "_BLOCK", 7 * len(X))
    got = bb.fit(decay, X, on_gpu(y), START, sigma=sigma)
    for one, other in zip((got.chi_squared, got.points, got.fitted), statistics, strict=True):
        np.testing.assert_allclose(one, other, 1e-7)


@SLOW
def test_long_spectra_have_a_thread_each(monkeypatch):
    x, steps, run = np.linspace(0, 4, 3000), [], Steps._run_members
    y = decay(x, np.linspace(1, 2, 70)[:, None], 1.5, 0.2) + np.random.default_rng(0).normal(0, 0.01, (70, len(x)))
    monkeypatch.setattr(Steps, "_run_members", lambda self, step, slots: steps.append(step) or run(self, step, slots))
    np.testing.assert_allclose(*(bb.fit(decay, x, each, START).parameters for each in (on_gpu(y), y)), 1e-7)
    assert steps[-1].count >= len(y)


@SLOW
def test_a_model_that_needs_the_host_is_fitted_on_the_cpus_cores(monkeypatch):
    def sorted_decay(x, height, rate, floor):
        return np.sort(decay(x, height, rate, floor))[::-1]

    runs, run = [], driver._run_on_cores
    monkeypatch.setattr(driver, "_run_on_cores", lambda *arguments: runs.append(1) or run(*arguments))
    assert assert_like_the_cpu(sorted_decay, spectra(5), START).converged.all() and len(runs) == 2
