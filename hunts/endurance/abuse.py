"""Checks with threads, other processes, Ctrl-C, a full disk and kills."""

import faulthandler
import gc
import inspect
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import bibun as bb
from bibun import nn
from bibun.backends.cpu import routines
from bibun.codegen import cache
from hunts.endurance.memory import Trainer, batch


def _rounds(count: int, each: int) -> range:
    return range(max(1, count // each))


def _weights(trainer: Trainer) -> np.ndarray:
    return np.concatenate([each.data.ravel() for each in trainer.model.parameters()])


def cycles(count: int, rng: np.random.Generator) -> str:
    """The collector finalizes the objects of a cycle in any order, LLVM's among them."""
    gc.disable()
    for number in (rounds := _rounds(count, 20_000)):
        Trainer(3 + number).step(*batch(rng))
        routines._recent.clear()
        assert gc.collect()
    return f"{len(rounds)} compiled steps freed by the cycle collector"


def racing_threads(count: int, rng: np.random.Generator) -> str:
    """Four threads make a step's first call at once, while a fifth trains another model eagerly."""
    sys.setswitchinterval(1e-5)
    for number in (rounds := _rounds(count, 20_000)):
        data, start = batch(rng), threading.Barrier(5)
        shared, beside, alone = (Trainer(3 + number, compiled) for compiled in (True, False, False))

        def work(trainer: Trainer, steps: int, data: Any = data, start: Any = start) -> None:
            start.wait()
            for _ in range(steps):
                trainer.step(*(each.copy() for each in data))

        with ThreadPoolExecutor(5) as pool:
            list(pool.map(work, [shared] * 4 + [beside], [10] * 4 + [40]))
        for _ in range(40):
            alone.step(*data)
        np.testing.assert_array_equal(_weights(beside), _weights(alone))
        np.testing.assert_allclose(_weights(shared), _weights(alone), atol=1e-3)
    return f"{len(rounds)} races of five threads"


def forks(count: int, rng: np.random.Generator) -> str:
    """Fork while one thread is generating code and another is in a call that has workers."""
    a, stop = rng.normal(size=(200, 200)), threading.Event()
    product = bb.compile(lambda a: a @ a)
    # This also imports np.testing. A child would wait for ever for an import that another thread had begun.
    np.testing.assert_allclose(expected := product(a), a @ a, atol=1e-12)

    def generate() -> None:
        for rows in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(300)):
            nn.functional.softmax(bb.Variable(np.ones((rows, 301), np.float32)), -1)

    def call() -> None:
        while not stop.is_set():
            np.testing.assert_array_equal(product(a), expected)

    def child() -> None:
        faulthandler.register(signal.SIGALRM, all_threads=False, chain=True)
        signal.alarm(15)
        np.testing.assert_array_equal(product(a), expected)
        assert bb.compile(lambda x: x.sum())(np.ones(7)) == 7

    with ThreadPoolExecutor(2) as pool:
        busy = [pool.submit(generate), pool.submit(call)]
        try:
            for _ in (rounds := range(max(4, count // 25_000))):
                time.sleep(rng.uniform(0, 0.03))
                np.testing.assert_equal(_status(child), 0)
        finally:
            stop.set()
    assert all(each.result() is None for each in busy)
    return f"{len(rounds)} forks"


def _status(child: Callable[[], None], killed_after: float | None = None) -> int:
    if not (process := os.fork()):
        try:
            child()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        os._exit(1)
    if killed_after is not None:
        time.sleep(killed_after)
        os.kill(process, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])


def _trained(trainer: Trainer, data: Any) -> np.ndarray:
    for _ in range(5):
        trainer.step(*data)
    return _weights(trainer)


def spawning(count: int, rng: np.random.Generator) -> str:
    """A model, its optimizer and its compiled step go to a new interpreter in the middle of training."""
    trainer, data = Trainer(), batch(rng)
    _trained(trainer, data)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(_trained, (trainer, data)), _trained(trainer, data))
    return "a pickled step went on bit for bit"


def interrupted_loops(count: int, rng: np.random.Generator) -> str:
    """Counts the processor's time, so that a busy machine does not matter."""
    a = rng.normal(size=(1200, 1200)) / 100 + np.eye(1200)
    bodies = {"sin": np.sin, "product": lambda x: np.tanh(x @ a), "solve": lambda x: np.tanh(np.linalg.solve(a, x))}
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    for name, body in bodies.items():
        loop = bb.compile(
            lambda n, body=body: bb.while_loop(lambda c: c[0] < n, lambda c: (c[0] + 1, body(c[1])), (0, a[0]))
        )
        expected, start = loop(np.array(2))[1], time.process_time()
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
            loop(np.array(2**62))
        except KeyboardInterrupt:
            assert (spent := time.process_time() - start) < 1.1, f"the loop of {name} went on for {spent:.1f} s"
        np.testing.assert_array_equal(loop(np.array(2))[1], expected)
    return f"{len(bodies)} endless loops stopped"


@contextmanager
def _interrupting(position: float) -> Iterator[Any]:
    """Raise as Ctrl-C would, on entering the function of this number. Yields the counter of functions."""
    entered = itertools.count()

    def note(frame: Any, event: str, argument: Any) -> None:
        # Python drops what is raised in a finalizer, or in a generator that is being closed.
        code = frame.f_code
        is_finalizer = code.co_filename.endswith(("weakref.py", "_weakrefset.py", "ffi.py"))
        is_finalizer |= bool(code.co_flags & inspect.CO_GENERATOR)
        if event == "call" and not is_finalizer and next(entered) == position:
            raise KeyboardInterrupt

    sys.setprofile(note)
    try:
        yield entered
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)


def interrupted_traces(count: int, rng: np.random.Generator) -> str:
    """After Ctrl-C anywhere in the call that traces, the step has been taken or not, and training goes on."""
    data, reference = batch(rng), Trainer(compiled=False)
    history = [(reference.step(*data), _weights(reference))[1] for _ in range(4)]
    total, faults = np.inf, []
    for number in range(2 + len(rounds := _rounds(count, 2_000))):
        trainer, position = Trainer(), rng.integers(total) if number > 1 else np.inf
        trainer.train(*data)
        with _interrupting(position) as entered:
            trainer.step(*data)
        total = total if number > 1 else next(entered)
        try:
            trainer.train(*data)
            trainer.step(*data)
            assert any(np.allclose(_weights(trainer), each, atol=1e-5) for each in history[2:])
        except Exception as error:
            faults.append(f"at function {position} of {total}: {error!r}")
    assert not faults, "\n".join([f"{len(faults)} of {len(rounds)}", *faults[:5]])
    return f"{len(rounds)} interruptions among {total:,} functions"


@contextmanager
def _full_disk() -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def full_disk(count: int, rng: np.random.Generator) -> str:
    with _full_disk():
        assert bb.compile(lambda x: x.sum())(np.ones(5)) == 5
    assert not list(cache.folder().iterdir())
    x = np.linspace(0, 1, 20)
    result = bb.fit(lambda x, a: a * x, x, 2 * x + rng.normal(0, 0.1, 20), [1.0])
    writers = {
        "state.safetensors": lambda path: bb.save({"x": rng.normal(size=100)}, path),
        "graph.dot": lambda path: bb.draw(np.sin(bb.Variable(1.0)), path),
        "fit.svg": result.plot,
    }
    (folder := Path("saved")).mkdir()
    for name, write in writers.items():
        write(path := folder / name)
        earlier = path.read_bytes()
        with _full_disk():
            np.testing.assert_raises_regex(OSError, name, write, path)
            np.testing.assert_raises(OSError, write, path.with_stem("new"))
        assert path.read_bytes() == earlier, name
    assert {path.name for path in folder.iterdir()} == set(writers)
    return f"the cache and {len(writers)} kinds of file"


def killed_saves(count: int, rng: np.random.Generator) -> str:
    def save_for_ever() -> None:
        for number in itertools.count():
            bb.save({"number": number, "array": np.full(500_000, number)}, "run.safetensors")

    bb.save({"number": 0, "array": np.zeros(500_000)}, "run.safetensors")
    for _ in (rounds := range(max(3, count // 10_000))):
        assert _status(save_for_ever, rng.uniform(0, 0.1)) == -signal.SIGKILL
        state = bb.load("run.safetensors")
        np.testing.assert_array_equal(state["array"], np.full(500_000, state["number"]))
    drafts = list(Path().glob(".bibun*"))
    for path in Path().glob(".bibun*/*"):
        os.utime(path, (0, 0))
    for path in drafts:
        os.utime(path, (0, 0))
    bb.save({}, "run.safetensors")
    assert not list(Path().glob(".bibun*"))
    return f"{len(rounds)} kills; a later save removed the {len(drafts)} drafts that they left"


CHECKS = [
    *(cycles, racing_threads, forks, spawning),
    *(interrupted_loops, interrupted_traces, full_disk, killed_saves),
]
