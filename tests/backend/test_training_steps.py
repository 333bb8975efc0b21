"""Whole steps of small networks, with odd sizes, sharded over many threads."""

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu.executable import CpuExecutable
from bibun.nn import functional as F
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare


def dense(n, a, b):
    def scores(x, first, bias, second):
        return F.layer_norm(F.gelu(x @ first + bias), (b,), bias, bias) @ second

    return scores, [(n, a), (a, b), (b,), (b, 3)]


def convolutional(n, a, b):
    def scores(x, first, second):
        return F.max_pool2d(F.relu(F.conv2d(x, first, padding=1, stride=1 + a % 2)), 2).mean((2, 3)) @ second

    return scores, [(n, 2, 6, 4 + a % 7), (b, 2, 3, 3), (b, 3)]


def recurrent(n, a, b):
    def scores(x, first, loop, second):
        last, states = bb.scan(lambda h, row: [np.tanh(row @ first + h @ loop)] * 2, np.zeros((n, b)), x)
        return (last + states.mean(0)) @ second

    return scores, [(4, n, a), (a, b), (b, b), (b, 3)]


def attending(n, a, b):
    def scores(x, table, mix, second):
        h = table[(np.abs(x) * 50).astype(int) % a]
        query, key, value = (part.reshape(n, 5, 2, b).swapaxes(1, 2) for part in np.split(h @ mix, 3, axis=-1))
        mixed = F.softmax(query @ key.swapaxes(2, 3), dim=-1) @ value
        return (h + mixed.swapaxes(1, 2).reshape(h.shape))[:, -1] @ second

    return scores, [(n, 5), (a, 2 * b), (2 * b, 6 * b), (2 * b, 3)]


def training_step(seed, lengths=(2, 3, 7, 8, 12, 16, 17, 24, 33, 48)):
    """A tape that updates weights and their momenta, its inputs, and which of them it overwrites."""
    rng = np.random.default_rng(seed)
    sizes = rng.choice(lengths, 3).tolist()
    scores, shapes = [dense, convolutional, recurrent, attending][seed % 4](*sizes)
    count = len(shapes) - 1

    def step(labels, x, *state):
        loss, gradients = bb.value_and_grad(lambda weights: F.cross_entropy(scores(x, *weights), labels))(state[:count])
        momenta = [0.9 * old + new for old, new in zip(state[count:], gradients, strict=True)]
        return [*(old - 0.1 * new for old, new in zip(state, momenta, strict=False)), *momenta, loss]

    arrays = [rng.integers(3, size=sizes[0]), *(rng.normal(size=shape) * 0.3 for shape in shapes + shapes[1:])]
    return record(step, list(map(type_of, arrays)))[0], arrays, {n: n + 2 for n in range(2 * count)}


@pytest.mark.parametrize("seed", range(12))
def test_a_sharded_step_equals_its_replay(seed, small_is_large):
    compare(*training_step(seed), 1e-10, threads=[2, 3, 4, 8, 16][seed % 5])


@pytest.mark.parametrize("seed", range(12, 16))
def test_a_bad_label_stops_a_sharded_step_before_any_update(seed, small_is_large):
    tape, arrays, writes = training_step(seed)
    arrays[0][-1] = 1 << 40
    copies = [x.copy() for x in arrays]
    with pytest.raises(IndexError, match="label"):
        CpuExecutable(tape, writes, threads=4)(copies)
    for copy, array in zip(copies, arrays, strict=True):
        np.testing.assert_array_equal(copy, array)
