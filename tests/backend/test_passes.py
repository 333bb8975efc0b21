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
