"""Products that go to cuBLAS, and the trial that sends them there."""

import itertools
import os

import numpy as np
import pytest
from backend import programs
from gpu import test_training
from gpu.test_kernels import compare, tape_of

import bibun as bb
from bibun.backends.cuda import arrays, products, trials
from bibun.backends.cuda.arrays import upload
from bibun.backends.cuda.executable import CudaExecutable
from bibun.codegen.ir import Register
from bibun.lowering.memory import all_steps
from bibun.nn import functional

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def every_product_is_large(monkeypatch):
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(products, "_LEAST_SIDE", 2)
    forget = trials._trial.cache_clear
    yield
    forget(), arrays._compiled.cache_clear()


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(trials, "_trial", lambda *_: True)


def library_takes(monkeypatch, seconds):
    """And the generated kernel takes one."""
    monkeypatch.setattr(trials, "_seconds", lambda function: seconds if library_calls(function.func.__self__) else 1)


def library_calls(executable):
    kernels = [getattr(step, "kernel", None) for step in all_steps(executable.steps.steps)]
    return sum(isinstance(kernel, products.Product) for kernel in kernels)


def matrix_product(rows=8):
    pair = [RNG.standard_normal(shape, np.float32) for shape in ((rows, 300), (300, 9))]
    return compare(tape_of(np.matmul, *pair), pair, tolerance=2e-6)


@pytest.mark.parametrize(("dtype", "replayed"), [(np.float32, True), (np.float64, False)])
@pytest.mark.parametrize(
    "labels", ["ik,kj->ij", "ik,jk->ij", "ki,kj->ij", "ki,jk->ji", "bik,bkj->bij", "ibk,jkb->jbi", "bikl,ljk->bji"]
)
def test_every_layout_keeps_its_precision(labels, dtype, replayed, untried):
    lengths = {"b": 3, "i": 17, "k": 40, "l": 2, "j": 23}
    shapes = [[lengths[letter] for letter in each] for each in labels.split("->")[0].split(",")]
    tape = tape_of(lambda a, b: np.einsum(labels, a, b + b), *(np.ones(shape, dtype) for shape in shapes))
    executable = CudaExecutable(tape, {}, replayed=replayed)
    assert library_calls(executable) == 1 and executable.is_graph == replayed
    pairs = [[RNG.standard_normal(shape, dtype) for shape in shapes] for _ in range(2)]
    inputs = [list(map(upload, pair)) for pair in pairs]  # Each call has its arrays at other addresses.
    for pair, (got,) in zip(pairs, list(map(executable, inputs)), strict=True):
        wanted = 2 * np.einsum(labels, *(x.astype(float) for x in pair))
        assert np.linalg.norm(np.asarray(got) - wanted) < 8 * np.finfo(dtype).eps * np.linalg.norm(wanted)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.sin(x)[1:, 2:].T @ np.cos(x)[:4, :3],
        lambda x: np.sin(x)[::-1, ::2] @ np.cos(x)[:3],
        lambda x: np.sin(x)[1:] @ np.broadcast_to(x[0, :, None], (6, 4)),
        lambda x: np.lib.stride_tricks.sliding_window_view(np.sin(x[0]), 3) @ x[:3],
        lambda x: (x @ x.T) @ x @ np.arange(12.0).reshape(6, 2),
        lambda x: bb.scan(lambda h, row: (np.tanh(h @ row.reshape(2, 3) @ x[:3, :2]), h), x[:, :2], np.sin(x))[1],
    ],
)
def test_factors_may_be_views_constants_and_slices_of_a_loop(function, untried):
    x = np.random.default_rng(0).standard_normal((5, 6))
    assert library_calls(compare(tape_of(function, x), [x], tolerance=1e-13))


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "dilation": 2, "groups": 2}], ids=str)
def test_a_convolution_and_its_gradients(options, monkeypatch):
    library_takes(monkeypatch, 0.5)
    x, weight = RNG.standard_normal((2, 4, 9, 8)), RNG.standard_normal((6, 4 // options.get("groups", 1), 3, 2))
    gradients = bb.grad(lambda x, weight: np.sin(functional.conv2d(x, weight, **options)).sum(), (0, 1))
    compiled = bb.compile(gradients)
    for got, wanted in zip(compiled(upload(x), upload(weight)), gradients(x, weight), strict=True):
        np.testing.assert_allclose(np.asarray(got), wanted, 0, 1e-12)
    assert [(library_calls(each), each.is_graph) for each in compiled.executables] == [(3, True)]


@pytest.mark.parametrize(("seconds", "calls"), [(0.5, 1), (2, 0)])
def test_the_faster_one_is_taken(seconds, calls, monkeypatch):
    library_takes(monkeypatch, seconds)
    assert library_calls(matrix_product()) == calls


def test_a_trial_is_held_once(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(trials.time, "perf_counter", lambda: next(clock))
    matrix_product()
    read = next(clock)
    matrix_product()
    assert read >= 4 * trials._ROUNDS and trials._trial.cache_info().misses == 1


def test_a_library_that_rounds_to_tf32_is_not_taken(monkeypatch, blas):
    library_takes(monkeypatch, 0.5)
    monkeypatch.setattr(blas, "sloppy", True)
    assert not library_calls(matrix_product())


def test_a_generated_kernel_that_is_wrong_is_an_error(monkeypatch, gpu):
    monkeypatch.setattr(gpu, "_functions", {})
    monkeypatch.setattr(Register, "multiply_add", lambda left, right, total: left * right)
    with pytest.raises(RuntimeError, match="disagrees with both cuBLAS and the CPU"):
        matrix_product()


def test_a_library_that_cannot_be_used_is_reported_and_left_out(monkeypatch, blas, gpu):
    library_takes(monkeypatch, 0.5)
    with monkeypatch.context() as patch:
        patch.setitem(blas.failures, "cublasSgemmStridedBatched", 13)
        with pytest.warns(UserWarning, match="without cuBLAS.*error 13"):
            assert not library_calls(matrix_product())
    assert library_calls(matrix_product(rows=5))
    monkeypatch.setattr(gpu, "_cublas", None)
    monkeypatch.setitem(blas.failures, "cublasCreate_v2", 3)  # Out of memory.
    assert not library_calls(matrix_product(rows=6))


def test_graphs_share_one_arena_and_follow_it_as_it_grows(untried):
    function, inputs = bb.compile(lambda x: np.sin(x) @ x.T), [RNG.standard_normal((n, 5)) for n in (3, 400, 3)]
    for x in inputs:
        np.testing.assert_allclose(np.asarray(function(upload(x))), np.sin(x) @ x.T, 0, 1e-13)
    small, large = (each.steps.arena() for each in function.executables)
    assert small is large


@pytest.mark.parametrize("seed", range(200 if os.environ.get("BIBUN_TEST_GPU") else 0))
def test_random_programs_equal_their_replay(seed, monkeypatch, untried):
    monkeypatch.setattr(programs, "compare", compare)
    programs.check_random_program(seed)


@pytest.mark.parametrize("name", test_training.MODELS if os.environ.get("BIBUN_TEST_GPU") else ["dense"])
def test_training_matches_the_cpu(name, untried):
    test_training.test_training_matches_the_cpu(name, compiled=True)


def test_a_failed_check_raises_and_changes_nothing(untried):
    test_training.test_a_failed_check_raises_and_changes_nothing()
