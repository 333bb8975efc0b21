"""A step of a loop costs what it reads and writes, not the size of the arrays."""

import math

import numpy as np
import pytest
from backend.loops import count, steps

import bibun as bb
from bibun.backends.cpu.scheduling import CpuScheduler
from bibun.codegen.machine import host
from bibun.lowering.blocks import Block
from bibun.lowering.memory import Branch, Launch, Repeat, all_steps, argument_view
from bibun.lowering.program import lower_function

N = 40


def swap_elements(a, b):
    def body(i, a):
        first, old = a[0, 0], a[i, 1]
        a[i, 1] = a[2, i]
        a[0, 0] = old
        a[2, i] = old + first
        return (a,)

    return count(N, body, (a,))


def swap_rows(a, b):
    def body(i, a):
        top, row = a[0].copy(), a[i].copy()
        a[i] = a[N - 1 - i]
        a[0] = row * 2
        a[N - 1 - i] = top + row[i]
        return (a,)

    return steps(N, body, (a,))


def eliminate(a, b):
    def outer(k, a):
        def inner(i, a):
            a[i] -= 0.01 * a[i, k] * a[k]
            return (a,)

        return count(k, inner, (a,))

    return steps(N, outer, (a,))


def shortest_paths(a, b):
    def outer(i, a):
        def inner(j, a):
            def shorten(a):
                a[i][j] = a[j, i]
                return a

            return (bb.cond(a[j, i] < a[i, j], shorten, lambda a: a, a),)

        return steps(N, inner, (a,))

    return count(N, outer, (a,))


def rows_in_time(a, b):
    def body(t, a):
        a[t + 1, 1:-1] = a[t, 1:-1] + 0.1 * (a[t, 2:] - 2 * a[t, 1:-1] + a[t, :-2])
        a[t, 1:] = a[t, :-1]
        return (a,)

    return steps(N - 1, body, (a,))


def swapped_buffers(a, b):
    def body(i, u, v):
        v[i, 0] = u[i - 1, 0] + 1
        return v, u

    return steps(7, body, (a, b))


def rotated_buffers(a, b):
    def body(i, old, now, new):
        new[i] = 2 * now[i] - old[i - 1]
        return now, new, old

    return steps(8, body, (a, b, a + b))


def written_through_a_reshape(a, b):
    def body(i, a):
        a.reshape(-1)[i * 3] += a.T[i, 1]
        return (a,)

    return count(N, body, (a,))


def lowered(function, *arrays):
    compiled = bb.compile(function)
    for got, wanted in zip(compiled(*arrays), function(*(x.copy() for x in arrays)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-13)
    (executable,) = compiled.executables
    block = Block(CpuScheduler(host(), 1))
    views = [argument_view(position, kind) for position, kind in enumerate(executable.argument_types)]
    lower_function(executable.tape, views, executable.writes, block)
    return block.steps


def sizes(steps):
    return [math.prod(step.kernel.lengths) for step in steps if isinstance(step, Launch)]


@pytest.mark.parametrize(
    "function",
    [
        *(swap_elements, swap_rows, eliminate, shortest_paths, rows_in_time),
        *(swapped_buffers, rotated_buffers, written_through_a_reshape),
    ],
)
def test_no_step_touches_more_than_a_row(function):
    a, b = np.random.default_rng(0).normal(size=(2, N, N))
    program = lowered(lambda a, b: function(a.copy(), b.copy()), a, b)
    loops = [step for step in program if isinstance(step, Repeat) or (isinstance(step, Branch) and step.loops)]
    assert 0 < max(sizes(all_steps(loops))) <= N
    assert sizes(program).count(N * N) <= 3  # One for each carry.


def test_a_while_loop_swaps_its_buffers_only_as_it_ends():
    def body(i, u, v):
        v[i] = u[i - 1] + 1
        return v, u

    a, b = np.random.default_rng(0).normal(size=(2, N, N))
    for trips in (4, 5):
        *_, loop = lowered(lambda a, b, n: count(n, body, (a.copy(), b.copy())), a, b, np.array(trips))
        second = loop.when_true[-1]
        assert max(sizes(loop.when_true + second.when_true)) == N


def test_a_failed_check_leaves_the_array_as_it_was():
    @bb.compile
    def fill(a, stop):
        def body(i, a):
            a[i] = 1.0
            return (a,)

        a[...] = count(stop, body, (a,))[0]

    a = np.zeros(N)
    with pytest.raises(IndexError, match=f"index {N} is out of bounds"):
        fill(a, np.array(N + 1))
    assert not a.any()
    fill(a, np.array(N))
    assert a.all()


@pytest.mark.parametrize("marks", [False, True])
def test_the_best_array_so_far_is_copied_only_when_it_changes(marks):
    def function(y):
        y, top, best = y.copy(), -np.inf, y.copy()
        for i in range(1, len(y)):
            y[i] += 0.5 * y[i - 1]
            if y[i] > top:
                if marks:
                    y[0] = i
                top, best = y[i], y.copy()
        return [best]

    (loop,) = (step for step in lowered(function, np.random.default_rng(0).normal(size=N)) if isinstance(step, Repeat))
    (branch,) = (step for step in loop.body if isinstance(step, Branch))
    assert max(sizes(loop.body)) == 1
    assert sorted(N in sizes(side) for side in (branch.when_true, branch.when_false)) == [False, True]


def test_a_temporary_of_run_time_length_is_not_filled_to_its_bound():
    def function(x, starts):
        x = x.copy()
        for k in range(len(starts) - 1):
            first, last = starts[k], starts[k + 1]
            x[first:last] += 0.5 * x[first + 1 : last + 1]
        return [x]

    program = lowered(function, np.random.default_rng(0).normal(size=500), np.arange(0, 490, 7))
    assert max(sizes(all_steps([step for step in program if not isinstance(step, Launch)]))) == 1
