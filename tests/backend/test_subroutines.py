"""Loops of small steps, which become single functions."""

import math
import signal

import numpy as np
import pytest
from backend.loops import count, steps

import bibun as bb
from bibun.control.while_loops import while_loop
from bibun.lowering.expand import plain
from bibun.lowering.inductions import most_trips
from bibun.lowering.memory import Callback, Launch, Subroutine, all_steps, is_loop
from bibun.ops.primitive import ArrayType
from bibun.tape.tape import Node
from bibun.tape.tracing import record


def table_of(compiled):
    return [step for executable in compiled.executables for step, _ in executable.linked.positions]


def kinds_of(compiled):
    return [type(step) for step in table_of(compiled) if isinstance(step, Launch | Subroutine)]


def test_nested_scalar_loops_are_one_function_that_rounds_as_numpy_does():
    def function(x, n):
        def outer(i, total):
            return count(i, lambda j, total: (total * 0.999 + x[j] * x[i],), (total,))

        return count(n, outer, (x[0] * 0,))[0]

    x, compiled = np.random.default_rng(0).normal(size=30), bb.compile(function)
    assert compiled(x, np.array(30)) == function(x, np.array(30))
    assert kinds_of(compiled) == [Subroutine]
    (row,) = (row for row in bb.profile(compiled, x, np.array(30)).rows if row.description.startswith("loop"))
    assert "multiply" in row.description
    assert "fmul" in row.ir
    assert "mul" in row.assembly


def test_a_loop_with_large_nests_stays_in_the_table_and_its_scalar_loop_does_not():
    def function(a):
        def outer(i, a, total):
            a = np.tanh(a @ a.T / 100)
            return a, count(i, lambda j, total: (total + a[j, i],), (total,))[0]

        return steps(20, outer, (a, a[0, 0] * 0))[1]

    a, compiled = np.random.default_rng(0).normal(size=(100, 100)), bb.compile(function)
    np.testing.assert_allclose(compiled(a), function(a), rtol=1e-10)
    assert kinds_of(compiled).count(Subroutine) == 1
    assert any(isinstance(step, Launch) and 100 in step.kernel.lengths for step in table_of(compiled))


@pytest.mark.parametrize(
    ("stop", "picks", "message"),
    [(9, [0, 1], "index 8 is out of bounds .* size 8"), (5, [1, -12], "index -12 is out of bounds .* size 11")],
)
def test_the_check_that_fails_first_raises_its_own_error(stop, picks, message, short_is_long):
    @bb.compile
    def function(x, y, stop, picks):
        return count(stop, lambda i, total: (total + x[i] + np.sum(y[picks * (i == 3)]),), (x[0],))[0]

    x, y = np.ones(8), np.ones(11)
    with pytest.raises(IndexError, match=message):
        function(x, y, np.array(stop), np.array(picks))
    assert function(x, y, np.array(8), np.array([0, 1])) == 25
    assert Subroutine in kinds_of(function)


def endless(x):
    return bb.while_loop(lambda x: x < 2, lambda x: x * 0.5, x[0])


def short_loops_without_end(x):
    def outer(total):
        return count(len(x), lambda i, total: (total * 0.5 + x[i] * 0.1,), (total,))[0]

    return bb.while_loop(lambda total: total < 2, outer, x[0])


def long_count(x):
    return bb.scan(lambda total, _: (np.sin(total), None), x[0], length=1 << 40)[0]


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer's signal")
@pytest.mark.parametrize("function", [endless, short_loops_without_end, long_count])
def test_a_signal_stops_a_loop_and_nothing_is_written(function):
    @bb.compile
    def run(x, runs):
        x[0] = bb.cond(runs, function, lambda x: x[1] * 1, x)

    x = np.ones(5000)
    run(x, np.array(False))
    assert Subroutine in kinds_of(run)
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            run(x, np.array(True))
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert (x == 1).all()


@pytest.mark.parametrize(
    ("body", "bound"),
    [
        (lambda i, x, k: [i + 1, x[i]], 20),
        (lambda i, x, k: [i - 2, x[k - i]], 20),
        (lambda i, x, k: [i + 1, x[i - i]], None),
        (lambda i, x, k: [i + 1, x[i % 10]], None),
        (lambda i, x, k: [i + k, x[i]], None),
        (lambda i, x, k: [i + 0, x[i]], None),
    ],
)
def test_a_loop_is_bounded_only_if_it_never_comes_back_to_an_index(body, bound):
    number = ArrayType((), np.dtype(np.int64))
    tape, _ = record(body, [number, ArrayType((10,), np.dtype(float)), number])
    assert most_trips(Node(while_loop, (), {"body": plain(tape), "carried": 1}, None)) == bound


def upwards(x, a, b, c):
    total = 0.0
    for i in range(a, b):
        total = total * 0.5 + x[i + c] - x[2 * i]
    return total


def downwards(x, a, b, c):
    x = x.copy()
    for i in range(b, a, -3):
        x[i] += x[c - i] * x[c]
    return x


def until_found(x, a, b, c):
    x = x.copy()
    while a <= b and x[a] < 7:
        x = x + x[a + c] / 100
        a += 2
    return x


def counted(x, a, b, c):
    total = 0.0
    for i in range(9):
        total = total * 0.5 + x[a + i] * x[b - i]
    return total + c


@pytest.mark.parametrize("function", [upwards, downwards, until_found, counted])
def test_checks_made_in_front_of_a_loop_let_through_only_what_python_does(function, short_is_long):
    compiled, rng = bb.compile(lambda x, n: function(x, n[0], n[1], n[2])), np.random.default_rng(0)
    x, outcomes = rng.permutation(12) * 1.0, set()
    for numbers in [*rng.integers(-3, 14, (1500, 3)), *rng.choice([0, 5, -(2**61), 2**61], (100, 3))]:
        try:
            wanted = function(x, *numbers.tolist())
        except IndexError as error:
            with pytest.raises(IndexError, match=str(error).partition(" for ")[0]):
                compiled(x, numbers)
            outcomes.add("raised")
        else:
            np.testing.assert_array_equal(compiled(x, numbers), wanted)
            outcomes.add("returned")
    assert len(outcomes) == 2
    (whole,) = (step for step in table_of(compiled) if isinstance(step, Subroutine))
    fast, slow = (step for step in all_steps(whole.steps) if is_loop(step))
    assert sum(isinstance(s, Callback) for s in all_steps([fast])) < sum(
        isinstance(s, Callback) for s in all_steps([slow])
    )


def nests_of(compiled):
    """The names of the operations in each kernel of the one subroutine, with the number of its elements."""
    (whole,) = (step for step in table_of(compiled) if isinstance(step, Subroutine))
    kernels = [step.kernel for step in all_steps(whole.steps) if isinstance(step, Launch)]
    return [({operation.name for operation in kernel.operations}, math.prod(kernel.lengths)) for kernel in kernels]


def likelihood(x):
    variance, total, terms = 1.0, 0.0, np.zeros(len(x))
    for i in range(len(x)):
        terms[i] = math.log(variance) + math.log1p(math.exp(x[i]))
        total += terms[i]
        variance = 0.1 + 0.8 * variance + 0.1 * x[i]
    return total, variance, terms


@pytest.mark.parametrize("length", [256, 300, 1031])
def test_costly_functions_outside_a_recurrence_are_computed_in_vectors(length):
    x, compiled = np.random.default_rng(0).random(length), bb.compile(likelihood)
    for got, wanted in zip(compiled(x), likelihood(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-13, atol=1e-15)
    assert all(any(name in names and size > 100 for names, size in nests_of(compiled)) for name in ("log", "exp"))


@pytest.mark.parametrize(("first", "second", "error"), [(1e3, -1e9, OverflowError), (-1e3, 1e3, ValueError)])
def test_the_first_error_of_a_split_loop_is_the_one_raised(first, second, error):
    x = np.ones(300)
    x[[20, 23]] = first, second
    for function in (likelihood, bb.compile(likelihood)):
        with pytest.raises(error, match=r"math|positive input"):  # The second is from Python 3.14 on.
            function(x)


def test_an_element_that_a_loop_sums_into_is_written_once():
    def rows(values, starts):
        y = np.zeros(len(starts) - 1)
        for row in range(len(y)):
            for k in range(starts[row], starts[row + 1]):
                y[row] += values[k]
        return y

    rng, compiled = np.random.default_rng(0), bb.compile(rows)
    values, starts = rng.normal(size=90), np.sort(rng.integers(0, 91, 60))
    np.testing.assert_array_equal(compiled(values, starts), rows(values, starts))
    (whole,) = (step for step in table_of(compiled) if isinstance(step, Subroutine))
    _, fast, _ = (step for step in all_steps(whole.steps) if is_loop(step))
    kernels = [step.kernel for step in all_steps([fast]) if isinstance(step, Launch)]
    assert not any(kernel.accesses[store.access_id].indirect for kernel in kernels for store in kernel.stores)


def test_a_rare_call_of_python_stays_inside_the_function(capsys):
    def function(a):
        total = 0.0
        for i in range(1000):
            total += a[i % 3, i % 2]
            if i % 400 == 7:
                print(i, total)
                total -= np.linalg.svd(a * total).S[0]
        return total

    a, compiled = np.arange(6.0).reshape(3, 2) / 64, bb.compile(function)
    wanted, printed = function(a), capsys.readouterr().out
    assert compiled(a) == wanted
    assert capsys.readouterr().out == printed
    assert kinds_of(compiled) == [Subroutine]
    assert "svd" in compiled.executables[0].callbacks
    assert "svd, in Python" in str(bb.profile(compiled, a))
