"""Batches of curve fits, against SciPy and against the CPU."""

import copy
import dataclasses
import gc
import os
import pickle

import numpy as np
import pytest
from gpu.conftest import ON_GPU
from scipy.optimize import curve_fit

import bibun as bb
from bibun.backends.cuda.steps import Steps
from bibun.fitting import FitResult, batches, blocks, driver

X = np.linspace(0, 4, 30)
START = [1.0, 1.0, 0.1]
SLOW = pytest.mark.skipif(not os.environ.get("BIBUN_TEST_GPU"), reason="it is slow to compile")


def decay(x, height, rate, floor):
    return height * np.exp(-rate * x) + floor


def spectra(count):
    rng = np.random.default_rng(0)
    return decay(X, *rng.uniform(0.5, 3, (3, count, 1))) + rng.normal(0, 0.01, (count, len(X)))


def on_gpu(array):
    return bb.Variable(array, requires_grad=False).to("cuda")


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


def test_a_batch_equals_scipys_fits(monkeypatch, on_cpu):
    monkeypatch.setattr(batches, "_on_cores", None)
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
    monkeypatch.setattr(batches, "_DEVICE_ROUNDS", (2, limit))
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

    monkeypatch.setattr(batches, "_on_cores", None)
    y, design = spectra(3), np.column_stack([np.exp(-X), X > 1])
    np.testing.assert_allclose(
        bb.fit(stepped, X, on_gpu(y), [1, 1]).parameters.T, np.linalg.lstsq(design, y.T)[0], 1e-7
    )


@SLOW
def test_a_model_that_cannot_be_traced_is_fitted_on_the_cpu():
    def branching(x, height, rate, floor):
        return decay(x, height, rate if rate > 0 else -rate, floor)

    assert assert_like_the_cpu(branching, spectra(2), START).converged.all()


def test_one_spectrum():
    assert assert_like_the_cpu(decay, spectra(1)[0], START).converged is True


@pytest.mark.skipif(not ON_GPU, reason="it needs CuPy")
def test_a_cupy_array_may_be_written_after_its_fit(monkeypatch):
    import cupy

    y = spectra(3)
    wanted = bb.fit(decay, X, y, START)
    monkeypatch.setattr(batches, "_on_cores", None)
    got = bb.fit(decay, cupy.asarray(X), given := cupy.asarray(y), START)
    given[...] = 0
    np.testing.assert_allclose(got.parameters, wanted.parameters, 1e-6)
    np.testing.assert_array_equal(got.y, y)


def test_the_large_arrays_are_fetched_when_they_are_read(gpu, monkeypatch):
    y, sizes, download = spectra(40), [], gpu.download
    y[3, 5], y[4] = np.nan, np.nan
    wanted = bb.fit(decay, X, y, START)
    bb.fit(decay, X, on_gpu(y), START)
    monkeypatch.setattr(gpu, "download", lambda array, address: sizes.append(array.size) or download(array, address))
    got = bb.fit(decay, X, on_gpu(y), START)
    for name in ("reduced_chi_squared", "omitted", "aic"):
        np.testing.assert_allclose(getattr(got, name), getattr(wanted, name), 1e-6)
    np.testing.assert_allclose(got.stderr["rate"], wanted.stderr["rate"], 1e-5)
    np.testing.assert_allclose(got[-1].band().upper, wanted[-1].band().upper, 1e-6)
    assert repr(got) == repr(wanted) and max(sizes) < 9 * len(y)
    np.testing.assert_allclose(got.residuals, wanted.residuals, atol=1e-7)
    assert {type(each) for each in (got.y, got.fitted, got.unscaled.finite, got.origin.task.y)} == {np.ndarray}


@pytest.mark.parametrize(
    "copied",
    [
        copy.copy,
        copy.deepcopy,
        dataclasses.replace,
        lambda result: pickle.loads(pickle.dumps(result)),
        lambda result: FitResult.from_json(result.to_json()),
    ],
)
def test_a_copy_of_a_result_is_whole(copied):
    y = spectra(5)
    got, wanted = copied(bb.fit(decay, X, on_gpu(y), START)), bb.fit(decay, X, y, START)
    for name in ("y", "fitted", "covariance", "chi_squared", "r_squared"):
        np.testing.assert_allclose(getattr(got, name), getattr(wanted, name), 1e-5, strict=True)


def test_a_change_to_a_result_reaches_all_its_statistics():
    result = bb.fit(decay, X, on_gpu(spectra(5)), START)
    result.variance, result.y = 1.0, np.zeros((5, len(X)))
    np.testing.assert_allclose(result.stderr["rate"] ** 2, result.covariance[:, 1, 1])
    assert not result.y.any()


def test_a_global_fit_takes_a_list_of_arrays_on_the_gpu():
    y = list(spectra(2))
    got, wanted = (bb.fit(decay, [X, X], each, START, shared="rate") for each in ([on_gpu(row).data for row in y], y))
    assert got.values["rate"] == wanted.values["rate"]


def test_kept_results_do_not_fill_the_gpu(cuda):
    y, results, used = on_gpu(spectra(40)), [], []
    for _ in range(5):
        results.append(bb.fit(decay, X, y, START))
        gc.collect()
        used.append(cuda.pool.used)
    assert used[-1] == used[-3]
    np.testing.assert_array_equal(results[0].fitted, results[-1].fitted)


def test_a_batch_that_the_gpu_has_no_room_to_copy_is_fitted_on_the_cpu(cuda, monkeypatch):
    y = on_gpu(host := spectra(40))
    gc.collect()
    monkeypatch.setattr(cuda.pool, "limit", cuda.pool.used + 2 * host.nbytes)
    np.testing.assert_array_equal(bb.fit(decay, X, y, START).parameters, bb.fit(decay, X, host, START).parameters)


def twins(x, height, more, rate):
    return (height + more) * np.exp(-rate * x)


ERRORS = np.random.default_rng(1).uniform(0.01, 0.02, (8, len(X)))
OPTIONS = {
    "counts": lambda y: (decay, X, np.round(50 * y), [50, 1, 5], {"noise": "poisson"}),
    "errors for each row": lambda y: (decay, X, y, START, {"sigma": ERRORS[:, :1]}),
    "errors on the GPU": lambda y: (decay, X, y, START, {"sigma": on_gpu(ERRORS), "absolute_sigma": True}),
    "a covariance": lambda y: (decay, X, y, START, {"sigma": 1e-4 * (np.eye(len(X)) + 0.1)}),
    "errors in x": lambda y: (decay, X, y, START, {"sigma": 0.01, "x_sigma": 0.01}),
    "a missing x": lambda y: (decay, np.where(X[4] == X, np.nan, X), y, START, {"sigma": ERRORS}),
    "fixed": lambda y: (decay, X, y, START, {"fixed": {"floor": 1.0}}),
    "tied": lambda y: (decay, X, y, START, {"tied": {"floor": lambda height: height / 2}}),
    "no start": lambda y: (decay, X, y[:2], None, {}),
    "integers": lambda y: (decay, X, (1000 * y).astype(np.int16), [1000, 1, 100], {}),
    "complex": lambda y: (lambda x, a, b, c: (1 + 2j) * decay(x, a, b, c), X, (1 + 2j) * y, START, {}),
    "undetermined": lambda y: (twins, X, y - y[:, -1:], [1, 1, 1], {}),
}


@SLOW
@pytest.mark.parametrize("name", OPTIONS)
def test_each_kind_of_data_gives_the_cpus_result(name):
    model, x, y, start, options = OPTIONS[name](spectra(8))
    got, wanted = (bb.fit(model, x, each, start, **options) for each in (on_gpu(y), y))
    assert got.message == wanted.message and got.obstacle is None
    np.testing.assert_allclose([*got.stderr.values()], [*wanted.stderr.values()], 1e-4)
    np.testing.assert_allclose(got.reduced_chi_squared, wanted.reduced_chi_squared, 1e-6)
    np.testing.assert_allclose(got[1].fitted, wanted.fitted[1], 1e-5, 1e-8)
    np.testing.assert_allclose(got.residuals, wanted.residuals, 1e-4, 1e-6 * np.abs(y).max())


def test_an_error_that_is_not_positive_is_named():
    with pytest.raises(ValueError, match="sigma is -1 at point 7"):
        bb.fit(decay, X, on_gpu(spectra(8)), START, sigma=on_gpu(np.where(X[7] == X, -1, ERRORS)))


def test_a_batch_in_many_pieces_equals_one_in_a_single_piece(monkeypatch):
    y, sigma = spectra(150), np.linspace(0.01, 0.02, len(X))
    y[77, 3] = np.nan
    wanted = bb.fit(decay, X, y, START, sigma=sigma)
    statistics = wanted.chi_squared, wanted.points, wanted.fitted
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
        return np.sort(np.repeat(decay(x, height, rate, floor), 7))[::-7]

    runs, run = [], batches._on_cores
    monkeypatch.setattr(batches, "_on_cores", lambda *arguments: runs.append(1) or run(*arguments))
    assert assert_like_the_cpu(sorted_decay, spectra(5), START).converged.all() and len(runs) == 2
