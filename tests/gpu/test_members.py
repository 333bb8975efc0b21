"""Batches in which each member runs its own loops in a thread."""

import _thread
import threading

import numpy as np
import pytest
from gpu.conftest import ON_GPU

import bibun as bb
from bibun.backends.cuda import members
from bibun.backends.cuda.arrays import upload
from bibun.backends.cuda.members import Members
from bibun.lowering.memory import all_steps


def compare(function, *arrays, in_threads=True):
    compiled = bb.compile(function)
    for _ in range(2):
        np.testing.assert_allclose(np.asarray(compiled(*map(upload, arrays))), function(*arrays), 1e-11)
    (executable,) = compiled.executables
    assert any(isinstance(step, Members) for step in all_steps(executable.steps.steps)) == in_threads


def shrink(x, change=lambda x: x):
    return bb.while_loop(lambda x: np.sum(x * x) > 0.01, lambda x: change(x) * 0.7, x)


@pytest.mark.parametrize("shape", [(1, 2), (131, 3), (70, 90), (5, 4, 6)])
def test_each_member_takes_its_own_number_of_steps(shape):
    x = np.random.default_rng(0).lognormal(0, 2, shape)
    compare(bb.vmap(lambda x: shrink(x, lambda x: np.cumsum(np.sin(x), axis=-1)[..., ::-1] / x.size + x / 4)), x)


def test_members_share_constants_and_nest_loops_and_branches():
    def member(x, matrix):
        def change(x):
            turned = bb.scan(lambda x, row: (np.tanh(x @ matrix) * row, None), x, matrix)[0]
            return bb.cond(x[0] > x[1], lambda: shrink(turned), lambda: x)

        return shrink(x, change)

    rng = np.random.default_rng(0)
    compare(bb.vmap(member, (0, None)), rng.normal(0, 3, (67, 5)), rng.uniform(-1, 1, (5, 5)))


def test_a_scan_with_no_carry_is_one_kernel_and_one_with_a_carry_is_not():
    x = np.random.default_rng(0).normal(size=(1100, 3))
    compare(lambda x: bb.scan(lambda _, row: (None, row / np.abs(row).max()), None, x)[1], x)
    compare(lambda x: bb.scan(lambda last, row: (row, row + last), x[0], x)[1], x, in_threads=False)


def test_members_that_are_large_or_need_the_host_go_in_step():
    rng = np.random.default_rng(0)
    compare(bb.vmap(shrink), rng.normal(size=(3, 20_000)), in_threads=False)
    compare(bb.vmap(lambda x: shrink(x, np.sort)), rng.normal(size=(9, 3)), in_threads=False)


def test_large_members_that_cannot_go_in_step_take_turns_in_a_workspace(monkeypatch):
    monkeypatch.setattr(members, "_WORKSPACE_BYTES", 2**21)
    x = np.random.default_rng(0).lognormal(-4, 1, (70, 1)) * np.linspace(0, 1, 5000)
    compare(bb.vmap(lambda x: shrink(x, lambda x: shrink(x[::-1] * 2) / 2 + x / 2)), x)


def test_a_gradient_passes_through_the_members_loops():
    gradient = bb.grad(lambda x: bb.vmap(shrink)(x).sum())
    x = np.random.default_rng(0).normal(size=(9, 3))
    np.testing.assert_allclose(np.asarray(bb.compile(gradient)(upload(x))), gradient(x), 1e-12)


def test_the_first_member_whose_check_fails_raises_its_error():
    def follow(at, links):
        return bb.while_loop(lambda state: state[0] != 0, lambda state: (links[state[0]], state[1] + 1), (at, 0))[1]

    many, links, starts = bb.vmap(follow, (0, None)), np.array([0, 0, 1, 2, 77, 99]), np.arange(200) % 4
    compare(many, starts, links)
    starts[[70, 150]] = 4, 5
    with pytest.raises(IndexError, match="77"):
        bb.compile(many)(upload(starts), upload(links))


@pytest.mark.skipif(not ON_GPU, reason="the emulator's kernels run inside the call that launches them")
def test_ctrl_c_stops_a_member_that_never_ends():
    many = bb.compile(bb.vmap(shrink))
    wanted = np.asarray(many(upload(np.ones((300, 2)))))
    threading.Timer(0.2, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        many(upload(np.full((300, 2), np.inf)))
    np.testing.assert_array_equal(np.asarray(many(upload(np.ones((300, 2))))), wanted)
