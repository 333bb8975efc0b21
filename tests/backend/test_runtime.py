import ctypes
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from systems import forks

import bibun as bb
from bibun.backends.cpu import routines
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.records import WORKER_WORDS, Header, Worker
from bibun.backends.cpu.workspace import Workspace
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels.comparison import compare


def tape_of(function, *arrays):
    return record(function, [type_of(x) for x in arrays])[0]


def product(threads=2):
    a, b = np.random.default_rng(0).normal(size=(2, 150, 150))
    executable = CpuExecutable(tape_of(lambda a, b: [np.tanh(a @ b)], a, b), threads=threads)
    assert max(step.kernel.shards for step, _ in executable.linked.positions) == threads
    return executable, a, b


def exit_code_in_a_fork(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(30)
    child.kill()
    return child.exitcode


def test_arrays_that_do_not_fit_are_refused_and_nothing_is_written():
    x = np.ones((4, 6))
    run = CpuExecutable(tape_of(lambda x, rate: [x * rate], x, 0.5)).run
    out, read_only = np.zeros((4, 6)), np.zeros((4, 6))
    read_only.flags.writeable = False
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(float).reshape(4, 6)
    wrong = [
        x[:3],
        x.astype(np.float32),
        x.astype(np.int64),
        x.astype(">f8"),
        x.T.copy().T,
        x[None],
        unaligned,
        x.tolist(),
    ]
    for arguments in [
        *((each, 0.5, out) for each in wrong),
        (x, 1, out),
        (x, 0.5),
        (x, 0.5, read_only),
        (out, 0.5, out),
    ]:
        assert run(*arguments) is NotImplemented
    assert not out.any()
    assert run(pickle.loads(pickle.dumps(x)), 0.5, out) is None
    assert (out == 0.5).all()


def test_an_overlap_is_found_whichever_array_moved():
    memory = np.arange(30.0)
    run = CpuExecutable(tape_of(lambda x: [x + 1], memory[:10])).run
    assert run(memory[:10], memory[20:]) is None
    assert run(memory[11:21], memory[20:]) is NotImplemented
    assert run(memory[11:21], memory[20:]) is NotImplemented
    assert run(memory[:10], memory[9:19]) is NotImplemented
    assert run(memory[:10], memory[10:20]) is None


def test_an_overlap_with_a_reversed_array_is_found():
    memory = np.arange(30.0)
    run = CpuExecutable(tape_of(lambda x: [x + 1], memory[:10]), strides={0: (-1,)}).run
    assert run(memory[19:9:-1], memory[1:11]) is NotImplemented
    assert run(memory[19:9:-1], memory[:10]) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: [b, a],
        lambda a, b: [a.T, a + b],
        lambda a, b: [a[::-1] + 1, b @ b],
        lambda a, b: [a @ b, b - a.sum(0)],
        lambda a, b: [a - a[0], a - b],
        lambda a, b: [a + b, a + b],
    ],
)
def test_writes_see_the_inputs_as_they_were(function):
    arrays = list(np.random.default_rng(0).normal(size=(2, 70, 70)))
    compare(tape_of(function, *arrays), arrays, {0: 0, 1: 1}, 1e-13, threads=2)


def test_the_last_of_repeated_writes_stays_whatever_the_layout():
    def write(x, index, values):
        x = x.copy()
        x[index] = values
        return [x]

    arrays = [np.zeros(3), np.array([[0, 1], [1, 0], [2, 2]], order="F"), np.arange(6.0).reshape(2, 3).T]
    compare(tape_of(write, *arrays), arrays)


def test_a_result_that_is_also_written_over_comes_out_whole():
    def both(x):
        y = np.sin(x)
        changed = y.reshape(1, 4).copy()
        changed[0, 1:3] = 7
        return [changed, y]

    compare(tape_of(both, np.arange(4.0)), [np.arange(4.0)], tolerance=1e-15)


def test_an_error_leaves_the_inputs_untouched_even_if_they_were_written_before_it():
    state, table, index = np.ones(40), np.arange(5.0), np.array([1, 7])
    run = CpuExecutable(tape_of(lambda s, t, i: [s * 2, t[i]], state, table, index), {0: 0}).run
    with pytest.raises(IndexError, match="7"):
        run(state, table, index, np.empty(2))
    assert (state == 1).all()


@pytest.mark.parametrize("shape", [(1_000_000,), (1_000_000, 2), (3, 300_000)])
def test_a_long_float32_sum_does_not_drift(shape):
    x = np.full(shape, 0.1, np.float32)
    total = bb.compile(lambda x: x.sum(int(np.argmax(shape))))(x)
    np.testing.assert_allclose(total, max(shape) / 10, rtol=1e-6)


@pytest.mark.parametrize("shape", [(1_000_003,), (3, 300_001), (700, 2, 700)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_long_float64_sum_does_not_drift_and_keeps_its_infinities(shape, threads):
    x, axes = np.full(shape, 0.1), (0, 2) if len(shape) == 3 else -1
    executable = CpuExecutable(tape_of(lambda x: [x.sum(axes)], x), threads=threads)
    (total,) = executable([x])
    np.testing.assert_allclose(total, x.size / total.size * 0.1, rtol=1e-15)
    for special in (np.inf, -np.inf, np.nan, 1.7e308):
        x.flat[[5, 69]] = special
        with np.errstate(over="ignore"):
            np.testing.assert_allclose(executable([x])[0], x.sum(axes), rtol=1e-13)


def test_the_same_input_gives_the_same_bits_from_any_thread():
    (first, a, b), (second, _, _) = product(), product()
    (expected,) = first([a, b])
    np.testing.assert_allclose(expected, np.tanh(a @ b), atol=1e-12)
    with ThreadPoolExecutor(4) as threads:
        for (result,) in threads.map(lambda executable: executable([a, b]), [first, second] * 100):
            np.testing.assert_array_equal(result, expected)


@forks
def test_a_forked_child_has_workers_of_its_own():
    executable, a, b = product(threads=3)
    (expected,) = executable([a, b])
    assert (
        exit_code_in_a_fork(lambda: np.testing.assert_equal([executable([a, b]) for _ in range(20)], [[expected]] * 20))
        == 0
    )


@forks
def test_the_caller_does_the_part_of_a_worker_that_never_gets_a_core():
    executable, a, b = product()
    (expected,) = executable([a, b])

    def without_a_worker():
        # A forked child has no workers yet, and starts none that is marked as started.
        ctypes.c_int64.from_address(int(executable.header[Header.POOL]) + 8 * (WORKER_WORDS + Worker.STARTED)).value = 1
        np.testing.assert_array_equal(executable([a, b])[0], expected)

    assert exit_code_in_a_fork(without_a_worker) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_idle_workers_sleep():
    code = """
        import glob, os, time, numpy as np, bibun as bb
        before = len(os.listdir("/proc/self/task"))  # An emulator has a thread of its own.
        f = bb.compile(lambda a: a @ a)
        f(np.ones((200, 200)))
        def running():
            return sum(open(path).read().split()[2] == "R" for path in glob.glob("/proc/self/task/*/stat"))
        for _ in range(200):
            time.sleep(0.05)
            if running() == 1:
                break
        print(running(), len(os.listdir("/proc/self/task")) - before)
    """
    environment = {**os.environ, "BIBUN_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], env=environment).split() == [
        b"1",
        b"1",
    ]


def test_an_endless_loop_can_be_interrupted():
    state = np.zeros(())

    @bb.compile
    def count(limit):
        state[...] = bb.while_loop(lambda x: x < limit, lambda x: x + 1, np.zeros(()))

    count(3.0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            count(np.inf)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert state == 3
    count(5.0)
    assert state == 5


def test_state_that_is_updated_in_place_keeps_its_subnormals():
    belief = np.ones(3, np.float32)

    @bb.compile
    def observe(evidence):
        belief[...] *= np.exp(evidence)
        belief[...] /= belief.sum()

    observe(np.array([-88, -89, -90], np.float32))
    np.testing.assert_allclose(belief, [0.665, 0.245, 0.090], atol=5e-4)


def test_code_is_freed_with_its_last_user():
    x = np.ones(1237)
    executable = CpuExecutable(tape_of(lambda x: [x * 1.2345], x))
    (routine,) = routines.compile_kernels({executable.linked.positions[0][0].kernel: 1}, executable.machine).values()
    watcher, run = weakref.ref(routine), executable.run
    del routine, executable
    routines._recent.clear()
    gc.collect()
    assert run(x, out := np.empty(1237)) is None and (out == 1.2345).all()
    del run
    assert watcher() is None


def test_a_call_from_inside_the_same_call_is_refused_rather_than_waiting_for_ever():
    count = bb.compile(lambda limit: bb.while_loop(lambda x: x < limit, lambda x: x + 1, np.zeros(())))
    short, endless = np.array(3.0), np.array(np.inf)
    count(short)
    previous = signal.signal(signal.SIGTERM, lambda *_: count(short))
    try:
        with pytest.raises(RuntimeError, match="signal handler"):
            threading.Timer(0.2, signal.raise_signal, [signal.SIGTERM]).start()
            count(endless)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert count(short) == 3


@pytest.mark.parametrize("size", [10**16, 10**19])
def test_intermediate_arrays_beyond_any_memory_are_refused(size):
    with pytest.raises(MemoryError, match="GiB for its intermediate arrays"):
        Workspace(size)
