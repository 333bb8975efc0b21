"""Compares native code with its tape's replay through NumPy, for each instruction set and order of threads."""

import contextlib
import ctypes
from unittest import mock

import numpy as np

from bibun.backends.cpu import blocking, convolutions, loops, parallelism, passes, scheduling, winograd
from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.cpu.records import Header, Instruction
from bibun.codegen.machine import describe, host
from bibun.lowering import fission, fusion, outlining, program, sharding, slices
from hunts.kernels.fences import Fences
from hunts.native import assert_native


def machines():
    """This processor, and those with narrower vectors whose code it can run, by instruction set."""
    narrower = [
        describe(host().triple, name, features)
        for name, features in [("x86-64", "+sse2"), ("haswell", "+avx2,+fma")]
        if set(features.split(",")) <= set(host().features.split(","))
    ]
    return {machine.instruction_set: machine for machine in [*narrower, host()]}


@contextlib.contextmanager
def small_as_large():
    """Shard and rewrite small programs as large ones are."""
    with contextlib.ExitStack() as patches:
        for module in (sharding, scheduling, parallelism):
            patches.enter_context(mock.patch.multiple(module, FORK_CYCLES=3, REMOTE_BYTE_CYCLES=0.01))
        patches.enter_context(mock.patch.object(loops, "_COMPENSATED_TERMS", 1))
        patches.enter_context(mock.patch.multiple(blocking, _PANEL=1, _SHALLOWEST=6, _gains=lambda *_: True))
        patches.enter_context(
            mock.patch.multiple(passes, LONG_SUM=2, _BLOCK=1e-4, _UNBLOCKED=2e-4, _SHALLOWEST=1, _RUN=5)
        )
        patches.enter_context(mock.patch.object(slices, "_LARGE", 1))
        patches.enter_context(mock.patch.object(convolutions, "_LARGE", 1))
        patches.enter_context(mock.patch.multiple(winograd, _REUSE=0, _LEAST_WORK=0))
        patches.enter_context(mock.patch.multiple(sharding, _CACHE_TILE=64, _PRODUCT_ROWS=1))
        patches.enter_context(mock.patch.object(fusion, "_WORTH_ONE_PASS", 1))
        patches.enter_context(mock.patch.object(fusion, "_WORTH_RECOMPUTING", 2))
        yield


@contextlib.contextmanager
def short_as_long():
    """Make a function of each loop that can be one, hoist its checks and split it, however few its trips."""
    with (
        mock.patch.multiple(outlining, _WORTH_COMPILING=0, _LIGHT=100_000),
        mock.patch.object(program, "_WORTH_MORE_CODE", 0),
        mock.patch.multiple(fission, _SHORTEST=2, _BLOCK=3),
    ):
        yield


@contextlib.contextmanager
def shards_in_turn(executable, backwards):
    """Have the caller do each region's shards one after another. Threads that meet in memory then always show it."""
    table, pool = executable.linked.table, ctypes.c_int64.from_address(int(executable.header[Header.POOL]))

    def turn():
        for fork in executable.linked.forks if backwards else ():
            first = (table[fork + Instruction.SUBJECT] - table.ctypes.data) // 8
            lists = table[first : first + table[fork + Instruction.LAST]]
            lists[:] = lists[::-1]

    executable.linked.arena[:] = 0xFF  # NaN, for whatever is read before it is written.
    turn()
    pool.value = 1
    try:
        yield
    finally:
        pool.value = 0
        turn()


def compare(tape, arrays, writes=None, tolerance=0.0, *, every_buffer=False, **options):
    """Run a tape with its threads in each order, and check its results, its writes, and that nothing else changed.

    The arguments and results lie between guard pages. With `every_buffer`, two more runs guard the rest too.
    Returns the `CpuExecutable`.
    """
    writes = writes or {}
    with np.errstate(all="ignore"):
        expected = tape.replay(arrays)
    strides = {n: tuple(stride // x.itemsize for stride in x.strides) for n, x in enumerate(arrays)}
    first = {}

    def check(executable, fences):
        blanks = [np.full(kind.shape, 77).astype(kind.dtype) for kind in executable.result_types]
        copies = [fences.copy(x) for x in [*arrays, *blanks]]
        assert executable.run(*copies) is None
        assert fences.intact(), "memory beside a buffer was written"
        results = iter(copies[len(arrays) :])
        for position, wanted in enumerate(expected):
            got = copies[writes[position]] if position in writes else next(results)
            if position not in first:
                scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if tolerance else 0
                np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale, strict=True)
            assert first.setdefault(position, got.tobytes()) == got.tobytes(), f"result {position} varies between runs"
        for position, array in enumerate(arrays):
            unchanged = position in writes.values() or copies[position].tobytes() == array.tobytes()
            assert unchanged, f"input {position} was written"

    executable = CpuExecutable(tape, writes, strides, **options)
    assert_native(executable)
    check(executable, Fences(at_end=False))
    for backwards in (False, True):
        with shards_in_turn(executable, backwards):
            check(executable, Fences(at_end=not backwards))
    for fences in map(Fences, (False, True) if every_buffer else ()):
        check(fences.executable(tape, writes, strides, **options), fences)
    return executable
