"""Native worker threads. In a parallel region each thread has one task: a list of instructions for its shards.

A worker spins for a moment after each task, so that handing over the next takes a fraction of a microsecond, and then
sleeps. A task that its worker has not claimed in time is run by the caller, so busy cores cause no waiting. The tasks
are the same whoever runs them, and so are the results.
"""

import ctypes

from bibun.backends.cpu.atomics import exchange_if, observe, publish, release, spinning
from bibun.backends.cpu.records import WORKER_WORDS, Worker, aligned_zeros
from bibun.codegen.ir import BOOL, INT, POINTER, WORD, Function, Module, Phi, Register
from bibun.system import on_fork

_IDLE, _POSTED, _CLAIMED = range(3)
_SPINS = 1 << 14
_MOST_THREADS = 1024


def create_pool() -> int:
    """The address of the workers' records. They are never freed, as a worker may be reading its own at exit."""
    records = aligned_zeros(_MOST_THREADS * WORKER_WORDS * 8)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(records))
    on_fork(after_in_child=lambda: records.fill(0))
    return records.ctypes.data


def define_pool(module: Module) -> None:
    """Define `void fork_join(pool, lists, count, profiling)` and the workers' loop."""
    _define_worker(Function(module, "work", [(POINTER, 1)]))
    code = Function(module, "fork_join", [(POINTER, 1), (POINTER, 1), (WORD, 1), (WORD, 1)])
    pool, lists, count, profiling = code.parameters
    has_workers = exchange_if(pool, 0, 1)  # Another Python thread may have them.
    with code.when(has_workers), code.loop(1, count) as thread:
        worker = pool.offset(thread * WORKER_WORDS, WORD)
        Worker.INSTRUCTION.of(worker).store(lists.offset(thread, WORD).load(POINTER))
        Worker.PROFILING.of(worker).store(profiling)
        publish(Worker.STATE.of(worker), _POSTED)
        _wake(worker)
    with code.loop(0, has_workers.select(code.literal(1), count)) as thread:
        _follow(lists.offset(thread, WORD).load(POINTER), profiling)
    with code.when(has_workers):
        with code.loop(1, count) as thread:
            worker = pool.offset(thread * WORKER_WORDS, WORD)
            with spinning(code) as (again, _):
                _claim_task(worker)
                again.value = observe(Worker.STATE.of(worker)).differs(_IDLE)
        release(pool)
    code.finish()


def _follow(first: Register, profiling: Register) -> None:
    first.code.call("interpret", [first, first.code.literal(0, POINTER), profiling], BOOL)


def _wake(worker: Register) -> None:
    code = worker.code
    with code.when(Worker.STARTED.word(worker).equals(0)):
        Worker.STARTED.of(worker).store(code.literal(1))
        lock = code.call("PyThread_allocate_lock", [], POINTER)
        code.call("PyThread_acquire_lock", [lock, code.literal(1, INT)], INT)
        Worker.LOCK.of(worker).store(lock)
        code.call("PyThread_start_new_thread", [Register(code, POINTER, 1, "@work"), worker], WORD)
    with (
        code.when(observe(Worker.ASLEEP.of(worker)).equals(1)),
        code.when(exchange_if(Worker.ASLEEP.of(worker), 1, 0)),
    ):
        code.call("PyThread_release_lock", [Worker.LOCK.pointer(worker)])


def _define_worker(code: Function) -> None:
    (worker,) = code.parameters
    state, asleep = Worker.STATE.of(worker), Worker.ASLEEP.of(worker)
    with code.repeat():
        with spinning(code) as (again, spins):
            again.value = observe(state).differs(_POSTED) & (spins < _SPINS)
        with code.when(spins >= _SPINS):
            publish(asleep, 1)
            # A task may have been posted meanwhile. If the poster saw the flag, it releases the lock, so acquire that.
            stays_up = Phi(code.literal(False, BOOL))
            with code.when(observe(state).equals(_POSTED), [stays_up]):
                stays_up.value = exchange_if(asleep, 1, 0)
            with code.when(~stays_up.value):
                code.call("PyThread_acquire_lock", [Worker.LOCK.pointer(worker), code.literal(1, INT)], INT)
        _claim_task(worker)
    code.finish()


def _claim_task(worker: Register) -> None:
    code, state = worker.code, Worker.STATE.of(worker)
    with code.when(observe(state).equals(_POSTED)), code.when(exchange_if(state, _POSTED, _CLAIMED)):
        _follow(Worker.INSTRUCTION.pointer(worker), Worker.PROFILING.word(worker))
        release(state)  # It is idle again.
