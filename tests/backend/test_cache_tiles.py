"""Batches large enough to go through their kernels in cache tiles, at the compiler's real thresholds."""

import itertools
from unittest import mock

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu import footprints
from bibun.backends.cpu.footprints import Footprint, shards_overlap
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare


def gradients(x, first, second):
    def loss(weights):
        return np.mean((np.tanh(x @ weights[0]) @ weights[1]) ** 2)

    return bb.grad(loss)([first, second])


def moments(x, first, second):
    hidden = np.tanh(x @ first)
    return [hidden.sum(0), (hidden * hidden).sum(0), (hidden > 0).sum(0), hidden @ second]


def checked(function, threads, rows):
    rng = np.random.default_rng(threads)
    arrays = [rng.normal(size=shape) * 0.3 for shape in [(rows, 9), (9, 70), (70, 3)]]
    return compare(record(function, list(map(type_of, arrays)))[0], arrays, tolerance=1e-12, threads=threads)


def most_shards(executable):
    return max(step.kernel.shards for step, _ in executable.linked.positions)


@pytest.mark.parametrize(("function", "threads"), [(gradients, 2), (gradients, 8), (moments, 3), (moments, 7)])
def test_a_thread_takes_several_cache_tiles_in_any_order_with_the_same_bits(function, threads):
    assert most_shards(checked(function, threads, 4096 * threads)) > threads


def test_planning_does_not_compare_every_strip_with_every_other():
    shards_overlap.cache_clear()
    with mock.patch.object(footprints, "_intersect", wraps=footprints._intersect) as meet:
        shards = most_shards(checked(gradients, 4, 32768))
    assert shards >= 32 and meet.call_count < shards**2


@pytest.mark.parametrize("is_short", [False, True])
def test_parts_that_share_a_byte_are_always_said_to_cross(is_short):
    rng = np.random.default_rng(0)

    def shards(shard_stride):
        walks = ((1, int(rng.integers(1, 5))), (int(rng.choice([8, 16])), int(rng.integers(1, 3))))
        *whole, last = (Footprint(shard_stride * shard, walks) for shard in range(rng.integers(1, 5)))
        return *whole, last._replace(walks=((1, 1), walks[1])) if is_short else last

    def touched(footprint, distance):
        offsets = itertools.product(*(range(0, stride * count, stride) for stride, count in footprint.walks))
        return {footprint.start + distance + sum(each) for each in offsets}

    verdicts = []
    for _ in range(3000):
        one, other = map(shards, rng.choice([0, 4, 4, 4, -4, 20], 2).tolist())
        distance = int(rng.integers(-30, 30))
        pairs = itertools.product(enumerate(one), enumerate(other))
        meet = any(s != t and touched(a, 0) & touched(b, distance) for (s, a), (t, b) in pairs)
        verdicts.append((meet, shards_overlap(one, other, distance)))
    assert (True, False) not in verdicts and verdicts.count((False, False)) > 1000


@pytest.mark.parametrize("threads", [3, 6, 12])
def test_threads_that_do_not_divide_the_batch_are_kept_busy_by_more_shards(threads):
    shards = most_shards(checked(gradients, threads, 65536))
    assert shards / -(-shards // threads) > 0.88 * threads


@pytest.mark.parametrize(("rows", "is_short"), [(1009, True), (1008, False)])
def test_only_a_batch_that_the_threads_do_not_divide_has_a_short_shard(rows, is_short):
    kernels = [step.kernel for step, _ in checked(gradients, 2, rows).linked.positions]
    assert any(kernel.shortfall for kernel in kernels) == is_short
