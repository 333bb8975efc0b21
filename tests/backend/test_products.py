import dataclasses

import numpy as np
import pytest

import bibun as bb
from bibun import nn, optim
from bibun.backends.cpu import routines, runtime
from bibun.backends.cpu.scheduling import CpuScheduler
from bibun.codegen import jit
from bibun.codegen.machine import describe
from bibun.lowering.arena import plan_arena
from bibun.lowering.blocks import Block
from bibun.lowering.memory import Launch, all_steps, argument_view, callback_names
from bibun.lowering.program import lower_function
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare, machines

SIZES = [1, 2, 5, 15, 16, 17, 47, 63, 64, 65, 97, 130, 257, 1030]
MACHINES = {
    "AVX2": describe("x86_64-unknown-linux-gnu", "haswell", "+avx2,+fma"),
    "AVX-512": describe("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+avx512vl,+avx512bw,+avx512dq"),
    "NEON": describe("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"),
}


@pytest.mark.parametrize("seed", range(40))
def test_products_around_each_tile_edge(seed):
    rng = np.random.default_rng(seed)
    m, n, k = rng.choice(SIZES, 3)
    k = 9001 if seed % 8 == 0 and m * n < 20_000 else k
    dtype = [np.float32, np.float64, np.int32][seed % 3]
    # Small whole numbers make every order of summation exact.
    shapes = [(m, k), (k, n), (n,), (m, n)]
    arrays = [np.array(rng.integers(-3, 4, shape), dtype, order=rng.choice(["C", "F"])) for shape in shapes]
    tape, _ = record(lambda a, b, bias, old: [old - np.maximum(a @ b + bias, 0)], list(map(type_of, arrays)))
    compare(tape, arrays, {0: 3} if seed % 2 else {}, threads=2)


@pytest.fixture(scope="module")
def training():
    bb.seed(0)
    model = nn.Sequential(nn.Linear(30, 70), nn.Tanh(), nn.Linear(70, 5))
    optimizer = optim.Adam(model.parameters())

    @bb.compile
    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    return bb.profile(step, np.ones((50, 30), np.float32), np.arange(50) % 5), step.executables[0]


def lowered(executable, machine, threads):
    """The steps that a machine would run, whatever this one is."""
    views = [argument_view(n, kind) for n, kind in enumerate(executable.argument_types)]
    block = Block(CpuScheduler(machine, threads), threads=threads)
    lower_function(executable.tape, views, executable.writes, block)
    return block.steps


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
def test_the_update_is_fused_into_the_weight_gradient(training, machine):
    """On one thread, that is. Several each store their share of the gradient, which a second stage adds up."""
    steps = lowered(training[1], machine, threads=1)
    kernels = [{operation.name for operation in step.kernel.operations} for step in steps if isinstance(step, Launch)]
    assert sum(names >= {"dot", "sqrt"} for names in kernels) == 2
    assert not callback_names(all_steps(steps))
    assert plan_arena(steps)[1] < 5 * 50 * 80 * 4


def test_a_profile_counts_the_products_and_names_the_lines(training):
    profile, _ = training
    assert sum(row.operations for row in profile.rows) == 2 * 50 * (2 * 30 * 70 + 3 * 70 * 5)
    row = max(profile.rows, key=lambda row: row.operations)
    assert row.site.file == __file__ and "test_products.py:" in repr(profile)
    assert "llvm.fmuladd" in row.ir and "kernel0:" in row.assembly


def test_code_for_arm_is_generated(training):
    machine = MACHINES["NEON"]
    kernels = [step.kernel for step in all_steps(lowered(training[1], machine, 2)) if isinstance(step, Launch)]
    assert "fmla\tv" in jit.assembly(routines.kernel_module(kernels, machine))
    assert "ldar" in jit.assembly(runtime.runtime_module(machine))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1, 1), (7, 7), (2, 3, 5, 5), (300, 300)])
def test_lapack_is_called_without_python(shape, dtype):
    def solved(a, b):
        factor = np.linalg.cholesky(a)
        return factor, np.linalg.solve(a, b), bb.grad(lambda a: np.linalg.cholesky(a).sum())(a)

    rng = np.random.default_rng(0)
    root, b = rng.normal(size=shape), rng.normal(size=(*shape[:-1], 2)).astype(dtype)
    a = (root @ root.mT / shape[-1] + np.eye(shape[-1])).astype(dtype)
    compiled = bb.compile(solved)
    for got, wanted in zip(compiled(a, b), solved(a, b), strict=True):
        np.testing.assert_allclose(got, wanted, atol=300 * np.finfo(dtype).eps, strict=True)
    places = {row.description.split()[-1] for row in bb.profile(compiled, a, b).rows}
    assert "library" in places and "Python" not in places
    a.reshape(-1, *shape[-2:])[-1, min(255, shape[-1] - 1)] = 0
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        compiled(a, b)


def test_the_gradient_of_a_stencil_is_one_pass():
    """Its ends take a scalar kernel each."""
    slope = bb.compile(bb.grad(lambda x: np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)))
    slope(np.ones(50_000))
    kernels = [step.kernel for step, _ in slope.executables[0].linked.positions]
    assert len({kernel for kernel in kernels if kernel.outer}) == 1


def _convolution_and_gradients(x, w, seed):
    y, pull = bb.vjp(lambda x, w: nn.functional.conv2d(x, w, padding=1), x, w)
    return [y, *pull(seed)]


@pytest.mark.parametrize("form", range(3))
def test_blocked_products(form, small_is_large):
    """With a cache so small that each loop has several blocks and a remainder."""
    kernels, options = [], list(machines().values())
    for seed in range(6):
        rng = np.random.default_rng([form, seed])
        b, (m, n, k) = rng.integers(2, 5), rng.integers(7, 60, 3)
        function, shapes = [
            (lambda a, b, old: [old - np.maximum(a @ b, 0)], [(m, k), (k, n), (m, n)]),
            (lambda a, b, bias: [a @ b + bias, np.tensordot(a, a, ((0, 2), (0, 2)))], [(b, m, k), (b, k, n), (n,)]),
            (_convolution_and_gradients, [(b, m // 3, 5, n // 4), (k // 2, m // 3, 3, 3), (b, k // 2, 5, n // 4)]),
        ][form]
        dtype = [np.float32, np.float64][seed % 2]
        arrays = [np.array(rng.integers(-3, 4, shape), dtype, order=rng.choice(["C", "F"])) for shape in shapes]
        tape, _ = record(function, list(map(type_of, arrays)))
        machine = dataclasses.replace(options[seed // 2 % len(options)], cache_bytes=int(rng.choice([1500, 6000])))
        executable = compare(tape, arrays, {} if form else {0: 2}, machine=machine, threads=1 + seed % 3)
        kernels += [step.kernel for step, _ in executable.linked.positions if isinstance(step, Launch)]
    assert any(kernel.blocks for kernel in kernels)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("function", [lambda a: a.T @ a, lambda a: np.inner(a, a), lambda a: a[::-1].T @ a[::-1] + 1])
def test_a_large_product_with_its_own_transpose_goes_to_blas(function, dtype):
    a = np.random.default_rng(0).integers(-3, 4, (330, 400)).astype(dtype)
    for laid_out in (a, np.asfortranarray(a), np.repeat(a, 2, 1)[:, ::2]):
        executable = compare(record(lambda a: [function(a)], [type_of(a)])[0], [laid_out])
        assert any(getattr(step, "name", "").endswith("syrk") for step, _ in executable.linked.positions)
