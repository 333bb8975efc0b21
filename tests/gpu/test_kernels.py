import os
import re
import shutil

import numpy as np
import pytest
from backend import programs
from gpu.host_kernels import assemble

import bibun as bb
from bibun.backends.cuda import epilogues, ptx, scheduling
from bibun.backends.cuda.arrays import upload
from bibun.backends.cuda.executable import CudaExecutable
from bibun.codegen.ir import Module
from bibun.codegen.support import NATIVE_ELEMENTWISE
from bibun.lowering.memory import Launch, all_steps
from bibun.ops import elementwise
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record


def compare(tape, arrays, writes=None, tolerance=0.0):
    """Run a tape twice, and check its results, its writes, and that no other input changed."""
    writes = writes or {}
    with np.errstate(all="ignore"):
        expected = tape.replay(arrays)
    executable = CudaExecutable(tape, writes)
    for _ in range(2):
        inputs = list(map(upload, arrays))
        results = [upload(np.full(kind.shape, 77).astype(kind.dtype)) for kind in executable.result_types]
        assert executable.run(*inputs, *results) is None
        for position, wanted in enumerate(expected):
            got = inputs[writes[position]] if position in writes else results.pop(0)
            scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if tolerance else 0
            np.testing.assert_allclose(np.asarray(got), wanted, rtol=0, atol=tolerance * scale, strict=True)
        for position in set(range(len(arrays))) - set(writes.values()):
            np.testing.assert_array_equal(np.asarray(inputs[position]), arrays[position])
    return executable


def tape_of(function, *arrays):
    return record(lambda *traced: [function(*traced)], list(map(type_of, arrays)))[0]


@pytest.mark.parametrize("seed", range(600 if os.environ.get("BIBUN_TEST_GPU") else 60))
def test_random_programs_equal_their_replay(seed, monkeypatch):
    monkeypatch.setattr(programs, "compare", compare)
    programs.check_random_program(seed)


@pytest.mark.parametrize("seed", range(100 if os.environ.get("BIBUN_TEST_GPU") else 10))
def test_loops_that_write_in_place_equal_their_replay(seed, monkeypatch):
    monkeypatch.setattr(programs, "compare", compare)
    programs.check_random_loops(seed)


@pytest.mark.parametrize("sizes", [(67, 515, 131), (101, 1001, 339), (3, 70001, 21)])
@pytest.mark.parametrize("labels", ["ik,kj->ij", "ik,jk->ij", "ki,kj->ij"])
def test_tiled_products_keep_single_precision(sizes, labels):
    rng, lengths = np.random.default_rng(0), dict(zip("ikj", sizes, strict=True))
    arrays = [rng.standard_normal([lengths[n] for n in each], np.float32) for each in labels[:5].split(",")]
    (got,) = CudaExecutable(tape_of(lambda a, b: np.einsum(labels, a, b), *arrays), {})(list(map(upload, arrays)))
    wanted = np.einsum(labels, *(x.astype(float) for x in arrays), optimize=True)
    assert np.linalg.norm(np.asarray(got) - wanted) < 2e-6 * np.linalg.norm(wanted)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_elementwise_functions_equal_numpys(dtype):
    x, y = np.meshgrid(
        *[np.array([-np.inf, -1e6, -2.5, -1, -0.3, 0, 1e-9, 0.7, 1, 3, 50, 1e9, np.inf, np.nan], dtype)] * 2
    )
    primitives = [each for each, kinds in NATIVE_ELEMENTWISE.items() if "f" in kinds and each is not elementwise.where]

    def apply_all(x, y):
        return [each(*(x, y, x)[: len(each.slopes)]) for each in primitives]

    tape = record(apply_all, [type_of(x)] * 2)[0]
    with np.errstate(all="ignore"):
        expected = tape.replay([x, y])
    for primitive, got, wanted in zip(
        primitives, CudaExecutable(tape, {})([upload(x), upload(y)]), expected, strict=True
    ):
        info = np.finfo(dtype)
        np.testing.assert_allclose(np.asarray(got), wanted, 16 * info.eps, info.tiny, err_msg=primitive.name)


@pytest.fixture
def watched(cuda, gpu, monkeypatch):
    monkeypatch.setattr(cuda, "watching", True)
    monkeypatch.setattr(gpu, "_functions", {})


def test_a_ragged_tile_updates_its_state_without_a_race(watched, monkeypatch):
    monkeypatch.setattr(scheduling, "_TILES", ((4, 4),))
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in ((13, 11), (40, 13), (40, 11))]
    compare(tape_of(lambda weight, x, slope: weight - x.T @ slope, *arrays), arrays, {0: 0}, 1e-14)


@pytest.mark.parametrize(
    ("right", "wrong", "fault"),
    [
        (r"call void @llvm.nvvm.barrier0\(\)", "", "a race between threads"),
        (r"%v\d+ = atomicrmw fadd (ptr \S+), (double \S+) .*", r"store \2, \1", "a race between"),
        (r"(icmp ult i32 \S+), 3\n", r"\1, 4\n", "outside all arrays"),
    ],
)
def test_the_emulator_sees_what_would_go_wrong_on_a_card(right, wrong, fault, watched, monkeypatch):
    x, index, text = np.ones((3, 8)), np.array([0, 0, 1]), Module.text
    monkeypatch.setattr(Module, "text", lambda module: re.sub(right, wrong, text(module)))
    tape = tape_of(lambda x, i: x.sum(axis=1).max() * bb.grad(lambda x: np.sin(x[i]).sum())(x), x, index)
    with pytest.raises(RuntimeError, match=fault):
        CudaExecutable(tape, {})([upload(x), upload(index)])


def test_empty_arrays():
    x = np.ones((0, 3), np.float32)
    for function in (np.sin, lambda x: x.sum(axis=0), lambda x: x.sum(axis=1), lambda x: x.T @ x):
        compare(tape_of(function, x), [x])


@pytest.mark.skipif(not shutil.which("ptxas"), reason="NVIDIA's assembler is not installed")
@pytest.mark.parametrize("machine", [ptx.TARGET, ptx.OVERLAPPING], ids=lambda machine: machine.name)
def test_kernels_assemble(machine):
    def assembled(function):
        steps = CudaExecutable(tape_of(function, np.ones((300, 200), np.float32), np.arange(7)), {}).steps
        return assemble([step.kernel for step in all_steps(steps.steps) if isinstance(step, Launch)], machine)

    assembled(lambda x, i: np.sin(x) + np.tan(x[i]).max(axis=0))
    text = assembled(lambda x, i: (1 / (x @ x.T)).sum() + np.sqrt(x[i] * x[0] + 1).max(axis=0))
    assert b"fma.rn.f32" in text and (b"griddepcontrol.wait" in text) == (machine == ptx.OVERLAPPING)
    # An instruction with no rounding named may be fused with its neighbour, and the others are less exact. A load that
    # takes its memory to be constant could be made before the kernel that writes it has ended.
    assert b"add.rn.f32" in text and not re.search(rb"\.approx|\.ftz|\.full|\b(add|sub|mul)\.f(32|64)|\.nc\b", text)


@pytest.mark.parametrize("reduce", [np.sum, np.max, np.min])
@pytest.mark.parametrize(("shape", "axis"), [((2**17,), None), ((70001, 3), 0), ((41, 2, 43, 47), (0, 2, 3))])
def test_a_long_reduction_is_shared_among_blocks(reduce, shape, axis):
    x = np.random.default_rng(0).standard_normal(shape)
    tape = tape_of(lambda x: reduce(np.sin(x), axis, keepdims=len(shape) > 2), x)
    assert max(step.kernel.blocks for step in compare(tape, [x], tolerance=1e-13).steps.steps if step.kernel.term) > 1


def test_neighbouring_kernels_merge_unless_threads_would_share_elements():
    def halves(x, read):
        return np.concatenate([np.sin(y := np.exp(x)), read(y) * x], axis=1), y + 1

    x = np.random.default_rng(0).standard_normal((9, 40))
    tapes = [record(lambda x, f=f: halves(x, f), [type_of(x)])[0] for f in (lambda y: y, lambda y: y[::-1])]
    assert [len(compare(tape, [x], tolerance=1e-14).steps.steps) for tape in tapes] == [1, 2]


def test_a_heavy_epilogue_gets_a_kernel_of_its_own(monkeypatch):
    monkeypatch.setattr(scheduling, "_TILES", ((2, 4),))
    monkeypatch.setattr(epilogues, "_MANY_RESULTS", 1)
    shapes = [(3, 17, 21)] * 3 + [(3, 9, 17), (3, 9, 21)]
    arrays = [np.random.default_rng(seed).standard_normal(shape) for seed, shape in enumerate(shapes)]
    tape = tape_of(lambda weight, a, b, x, slope: weight - a * (x.mT @ slope) + b, *arrays)
    assert len(compare(tape, arrays, {0: 0}, 1e-14).steps.steps) == 2


@pytest.mark.parametrize("labels", ["k,k->", "k,ki->i", "ik,kj->ji"])
def test_a_long_product_with_few_results_is_shared_among_blocks(labels):
    rng, lengths = np.random.default_rng(0), {"i": 3, "j": 2, "k": 70001}
    arrays = [rng.standard_normal([lengths[n] for n in each]) for each in labels.split("->")[0].split(",")]
    steps = compare(tape_of(lambda a, b: np.einsum(labels, a, b), *arrays), arrays, tolerance=1e-13).steps.steps
    assert max(step.kernel.blocks for step in steps if step.kernel.term) > 1


@pytest.mark.parametrize("shape", [(1003,), (7, 150), (3, 401)])
def test_a_thread_takes_several_elements_of_a_large_array(shape, monkeypatch):
    monkeypatch.setattr(scheduling, "_RESIDENT", 100)
    x = np.random.default_rng(0).standard_normal(shape)
    (step,) = compare(tape_of(lambda x, y: x * y[..., ::-1] + 1, x, x), [x, x], {0: 0}).steps.steps
    assert step.kernel.tile


@pytest.mark.parametrize("seed", range(40 if os.environ.get("BIBUN_TEST_GPU") else 2))
def test_the_code_for_older_gpus_gives_the_same(seed, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "_machine", ptx.TARGET)
    monkeypatch.setattr(gpu, "_functions", {})
    monkeypatch.setattr(programs, "compare", compare)
    programs.check_random_program(seed)
