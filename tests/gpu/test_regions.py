"""Batches in which each member goes through several nests in a block of its own."""

import itertools
import os

import numpy as np
import pytest
from gpu.test_kernels import compare, watched  # noqa: F401

import bibun as bb
from bibun.backends.cuda.arrays import upload
from bibun.backends.cuda.grids import FusedRegion
from bibun.lowering.memory import Launch, all_steps
from bibun.nn import functional
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record


def regions_of(executable):
    kernels = [step.kernel for step in all_steps(executable.steps.steps) if isinstance(step, Launch)]
    return [kernel for kernel in kernels if isinstance(kernel, FusedRegion)]


def regions(function, arrays, writes=None):
    tape = record(function, list(map(type_of, arrays)))[0]
    return regions_of(compare(tape, arrays, writes, 300 * np.finfo(arrays[0].dtype).eps))


def normal(*shapes, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape) / np.sqrt(shape[-1]) for shape in shapes]


def descent(x, labels, *weights):
    def loss(weights, x, labels):
        for weight in weights[:-1]:
            x = np.tanh(x @ weight)
        return functional.cross_entropy(x @ weights[-1], labels)

    slopes = bb.vmap(bb.grad(loss))(list(weights), x, labels.astype(int))
    return [weight - 0.1 * slope for weight, slope in zip(weights, slopes, strict=True)]


@pytest.mark.parametrize("widths", [(8, 16, 16, 4), (5, 17, 9, 3)])
def test_an_ensembles_step_is_one_kernel(widths):
    x, *weights = normal((3, 16, widths[0]), *((3, *pair) for pair in itertools.pairwise(widths)))
    labels = np.random.default_rng(0).integers(widths[-1], size=(3, 16))
    (region,) = regions(descent, [x, labels, *weights], {0: 2, 1: 3, 2: 4})
    assert region.blocks == 3 and len(region.written) == 3


def test_threads_meet_before_they_read_what_others_wrote(watched):  # noqa: F811
    arrays = normal((2, 16, 8), (2, 8, 8))
    assert regions(lambda x, w: [w - x.mT @ np.tanh(x @ w)[:, ::-1]], arrays, {0: 1})


def test_a_factor_is_copied_again_after_a_write():
    def twice(w, x):
        w = w - np.sin(w @ x) @ x
        return [w, np.cos(w @ x) @ w.mT]

    assert regions(twice, normal((4, 16, 16), (4, 16, 16)), {0: 0})


@pytest.mark.parametrize(
    "mix",
    [lambda h: h[::-1], lambda h: np.roll(h, 1, 0), lambda h: h - h.mean(0), lambda h: h[np.array([2, 2, 0, 1])]],
)
def test_a_region_ends_where_members_read_one_another(mix):
    def layers(x, w):
        return [np.tanh(mix(np.tanh(np.tanh(x @ w) @ w)) @ w) @ w]

    assert len(regions(layers, normal((4, 16, 16), (4, 16, 16)))) == 2


def test_members_that_do_not_fit_a_block_keep_their_kernels(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "shared_bytes", 1024)
    assert not regions(lambda x, w: [np.tanh(x @ w) @ w], normal((4, 16, 16), (4, 16, 16)))


def test_a_failed_check_leaves_every_member_as_it_was():
    x, *weights = map(upload, normal((3, 16, 8), (3, 8, 16), (3, 16, 4)))
    labels, before = np.zeros((3, 16), int), [np.array(each) for each in weights]

    @bb.compile
    def step(labels):
        for weight, new in zip(weights, descent(x, labels, *weights), strict=True):
            weight[...] = new

    labels[2, 5] = 4
    with pytest.raises(IndexError):
        step(upload(labels))
    for weight, old in zip(weights, before, strict=True):
        np.testing.assert_array_equal(np.asarray(weight), old)
    step(upload(labels % 4))
    assert regions_of(step.executables[0]) and (np.asarray(weights[0]) != before[0]).all()


LAYERS = [
    lambda h, w: np.tanh(h @ w),
    lambda h, w: h @ w.mT + h[:, :1],
    lambda h, w: h @ w[0],
    lambda h, w: h @ (h.mT @ h) / h.shape[1],
    lambda h, w: functional.softmax(h @ h.mT, -1) @ h,
    lambda h, w: np.cumsum(h, 2) / 4 - h.max(1, keepdims=True),
    lambda h, w: np.concatenate([h[..., 3:], np.sin(h[..., :3])], 2),
    lambda h, w: np.where(h > 0, h, 0.1 * h)[:, ::-1],
    lambda h, w: h - h.mean((1, 2), keepdims=True),
    lambda h, w: h[::-1] + h.mean(),
    lambda h, w: np.take_along_axis(h, np.argmax(h, 2)[..., None], 2) - h,
    lambda h, w: bb.scan(lambda h, _: (np.tanh(h @ w) @ w.mT, None), h, np.zeros(3))[0],
]


@pytest.mark.parametrize("seed", range(100 if os.environ.get("BIBUN_TEST_GPU") else 6))
def test_random_ensembles_and_their_gradients_equal_their_replay(seed):
    rng = np.random.default_rng(seed)
    count, rows, width = rng.choice([2, 3, 7]), rng.choice([12, 16, 21]), rng.choice([12, 16, 19, 32])
    layers = [LAYERS[0], LAYERS[1], *rng.choice(LAYERS, 4)]

    def loss(h, w):
        for layer in layers:
            h = layer(h, w)
        return np.sin(h).sum()

    def step(h, w):
        value, (dh, dw) = bb.value_and_grad(loss, (0, 1))(h, w)
        return [w - dw, value, dh]

    assert regions(step, normal((count, rows, width), (count, width, width), seed=seed), {0: 1})
