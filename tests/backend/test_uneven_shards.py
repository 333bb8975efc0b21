"""Batches that the threads do not divide, so that the last shard is short."""

from unittest import mock

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu import blocking
from bibun.lowering.memory import Launch
from bibun.nn import functional
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare, machines, small_as_large


def dense(x, w):
    return np.tanh(np.tanh(x @ w) @ w.T) @ w - x.mean(0)


def attention(x, w):
    h = np.tanh(x.reshape(-1, 6) @ w).reshape(len(x), 4, 2, 3).swapaxes(1, 2)
    return (functional.softmax(h @ h.mT, -1) @ h).swapaxes(1, 2).reshape(x.shape) @ w


def recurrent(x, w):
    return bb.scan(lambda h, row: (np.tanh(h @ w + row), h), x[:, 0], x.swapaxes(0, 1))[1]


def convolutional(x, w):
    return functional.max_pool2d(functional.conv2d(np.tanh(functional.conv2d(x, w, padding=1)), w), 2)


MODELS = {
    dense: [(9,), (9, 9)],
    attention: [(4, 6), (6, 6)],
    recurrent: [(3, 5), (5, 5)],
    convolutional: [(2, 6, 6), (2, 2, 3, 3)],
}


def short_kernels(model, rows, **options):
    def step(x, w):
        loss, (dx, dw) = bb.value_and_grad(lambda x, w: np.sin(model(x, w)).sum(), (0, 1))(x, w)
        return [x - dx, w - dw, loss]

    rng, (row, weights) = np.random.default_rng(rows), MODELS[model]
    arrays = [rng.normal(size=(rows, *row)), rng.normal(size=weights) / 3]
    tape = record(step, list(map(type_of, arrays)))[0]
    steps = compare(tape, arrays, {0: 0, 1: 1}, 1e-12, every_buffer=True, **options).linked.positions
    return [step.kernel for step, _ in steps if isinstance(step, Launch) and step.kernel.shortfall]


@pytest.mark.parametrize(("rows", "threads"), [(37, 2), (101, 3)])
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.__name__)
def test_a_short_shard_touches_nothing_beyond_its_rows(model, rows, threads):
    with small_as_large():
        assert short_kernels(
            model, rows, threads=threads, machine=list(machines().values())[-threads % len(machines())]
        )


@pytest.mark.parametrize("seed", range(3))
def test_a_short_loop_inside_another_reduced_one_is_packed_without_gaps(seed):
    rng = np.random.default_rng(seed)
    arrays = [rng.normal(size=shape) for shape in [(3, 37 + 4 * seed, 9), (3, 37 + 4 * seed, 11)]]
    tape = record(lambda a, b: [np.einsum("tbi,tbj->ij", np.sin(a), np.sin(b))], list(map(type_of, arrays)))[0]
    with small_as_large(), mock.patch.object(blocking, "_SHALLOWEST", 128):
        kernels = [step.kernel for step, _ in compare(tape, arrays, tolerance=1e-13, threads=2).linked.positions]
    assert any(kernel.blocks and kernel.shortfall for kernel in kernels)
