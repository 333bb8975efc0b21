"""Products that take their long sums in blocks, without packing."""

from unittest import mock

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu import blocking
from bibun.backends.cpu.executable import CpuExecutable
from bibun.lowering.memory import Launch
from bibun.nn import functional
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare, machines, small_as_large

PRODUCTS = {
    "plain": (lambda a, b, w: a.T @ b, [(67, 19), (67, 37), (19, 37)]),
    "with an epilogue": (lambda a, b, w: w - np.tanh(a.T @ b), [(70, 19), (70, 37), (19, 37)]),
    "along the lanes": (lambda a, b, w: w + a @ b.T, [(3, 301), (5, 301), (3, 5)]),
    "stacked": (lambda a, b, w: a.mT @ b, [(3, 41, 9), (3, 41, 20), (3, 9, 20)]),
    "a weight's gradient": (
        lambda a, b, w: bb.grad(lambda w: (functional.conv2d(a, w) * b).sum())(w),
        [(5, 3, 9, 8), (5, 17, 7, 6), (17, 3, 3, 3)],
    ),
}


def kernels(executable):
    return [step.kernel for step, _ in executable.linked.positions if isinstance(step, Launch)]


@pytest.mark.parametrize("instruction_set", ["SSE2", "AVX2", "AVX-512"])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", PRODUCTS)
def test_passes_give_the_product(name, threads, instruction_set):
    if instruction_set not in machines():
        pytest.skip("this processor cannot run that code")
    (product, shapes), rng = PRODUCTS[name], np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in shapes]
    tape = record(lambda *arrays: [product(*arrays)], list(map(type_of, arrays)))[0]
    options = {"machine": machines()[instruction_set], "threads": threads}
    with small_as_large(), mock.patch.object(blocking, "_gains", lambda *_: False):
        assert any(each.passes for each in kernels(compare(tape, arrays, {0: 2}, 1e-13, every_buffer=True, **options)))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("shape", [(3, 20), (40, 70)])
def test_a_long_float32_sum_of_prime_length_keeps_its_digits(shape, threads):
    rng = np.random.default_rng(0)
    a, b = (1 + rng.random((100_003, n), np.float32) for n in shape)
    tape = record(lambda a, b: [a.T @ b], [type_of(a), type_of(b)])[0]
    (found,) = CpuExecutable(tape, threads=threads)([a, b])
    np.testing.assert_allclose(found, a.T.astype(float) @ b, rtol=1.5e-6)


def test_the_blocks_of_a_very_long_sum_keep_its_digits():
    """Equal terms round the same way each time, so the errors of a running total add up."""
    a, b = np.full((1_000_003, 2), 1, np.float32), np.full((1_000_003, 8), 1 + 2**-13, np.float32)
    np.testing.assert_allclose(bb.compile(lambda a, b: a.T @ b)(a, b), a.T.astype(float) @ b, rtol=2e-7)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("labels", "shapes"),
    [
        ("ki,kj->ij", [(40, 9), (40, 11)]),
        ("ijk,jk->ij", [(9, 11, 40), (11, 40)]),
        ("jki,jkl->ijl", [(11, 40, 9), (11, 40, 20)]),
        ("ikj,ikl->ijl", [(9, 40, 11), (9, 40, 20)]),
    ],
)
def test_the_last_product_assigned_to_a_repeated_index_wins(labels, shapes, threads):
    def assigned(a, b, indices):
        product = np.einsum(labels, a, b)
        result = np.zeros_like(product, shape=(12, *product.shape[2:]))
        result[indices] = product
        return [result]

    rng = np.random.default_rng(0)
    arrays = [*(rng.normal(size=shape) for shape in shapes), rng.integers(12, size=(9, 11))]
    with small_as_large():
        compare(record(assigned, list(map(type_of, arrays)))[0], arrays, tolerance=1e-13, threads=threads)
