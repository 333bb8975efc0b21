"""LLVM works in a second thread, and nothing that happens to that thread may show."""

import ctypes
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from systems import forks

from bibun.codegen import jit
from bibun.codegen.ir import Function, Module
from bibun.codegen.machine import host


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("BIBUN_CACHE_DIR", str(tmp_path))


@pytest.fixture
def held_back(monkeypatch):
    """Keeps the second thread from its work until the event is set."""
    go, run = threading.Event(), threading.Thread.run

    def late(thread):
        if thread.name == jit.THREAD_NAME:
            go.wait(30)
        run(thread)

    monkeypatch.setattr(threading.Thread, "run", late)
    yield go
    go.set()


def translation():
    code = Function(module := Module(host()), "answer", [], "i64")
    code.finish(code.literal(42))
    return jit.Translation(module)


def answer(started):
    routine = jit.Routine(started.engine(), "answer")
    return ctypes.CFUNCTYPE(ctypes.c_int64)(routine.address)()


def test_the_thread_has_ended_once_the_code_is_there():
    started = translation()
    assert answer(started) == 42 and not started._thread.is_alive()


def test_cached_code_needs_no_thread():
    answer(translation())
    again = translation()
    assert again._thread is None and answer(again) == 42


def test_code_that_was_generated_with_other_options_is_not_reused(monkeypatch):
    answer(translation())
    monkeypatch.setitem(jit._OPTIONS, "reloc", "pic")
    again = translation()
    assert again._thread is not None and answer(again) == 42


def test_an_abandoned_module_may_be_finalized_after_its_context():
    """A free-threaded Python's cycle collector finalizes in any order."""
    with jit._parsed("define void @nothing() { ret void }") as parsed:
        parsed._context.close()
    assert parsed.closed


def test_the_caller_does_the_work_where_no_thread_can_start():
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        assert answer(translation()) == 42


@forks
def test_a_child_that_is_forked_meanwhile_does_the_work_itself(held_back):
    started = translation()
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(answer(started)))
    child.start()
    child.join(30)
    child.kill()
    held_back.set()
    assert child.exitcode == answer(started) == 42


def test_an_interrupted_wait_can_be_taken_up_again(held_back):
    started = translation()
    with mock.patch.object(threading.Thread, "join", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        started.engine()
    held_back.set()
    with ThreadPoolExecutor(1) as other:
        assert other.submit(answer, started).result(30) == 42


def test_the_process_waits_for_it_even_if_a_daemon_began_it():
    started = []
    daemon = threading.Thread(target=lambda: started.append(translation()), daemon=True)
    daemon.start()
    daemon.join()
    assert not started[0]._thread.daemon and answer(started[0]) == 42


def test_a_program_may_give_its_own_threads_small_stacks():
    code = (
        "import threading, numpy as np, bibun as bb; threading.stack_size(131072);"
        "print(bb.compile(lambda x: np.tanh(x @ x).sum())(np.zeros((40, 40))), threading.stack_size())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"0.0", b"131072"]
