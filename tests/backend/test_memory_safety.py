"""A slice of `hunts.kernels`, the faults that it found, and the orders that threads must keep."""

import itertools

import numpy as np
import pytest

import bibun as bb
from bibun.backends.cpu.executable import CpuExecutable
from bibun.ops.gathering import scatter
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record
from hunts.kernels import sweep
from hunts.kernels.comparison import compare, machines
from hunts.kernels.fences import Fences

ONE_OF_EACH_FORM = {case.form: case for case in itertools.islice(sweep.cases(0), 2000)}


def tape_of(function, *arrays):
    return record(function, list(map(type_of, arrays)))[0]


@pytest.mark.parametrize("form", [*sweep.FORMS, "random tape", "run-time extents"])
def test_kernels_stay_inside_their_buffers(form):
    ONE_OF_EACH_FORM[form].check()


@pytest.mark.parametrize("instruction_set", machines())
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_a_narrowed_last_element_stays_inside_its_array(dtype, instruction_set):
    x = np.ones(17, dtype)
    tape = tape_of(lambda x: [x.astype(narrow) for narrow in ("float32", "int32", "int16", "int8", "uint8")], x)
    compare(tape, [x], machine=machines()[instruction_set])


@pytest.mark.parametrize("at_end", [False, True])
def test_a_write_beside_a_fenced_buffer_is_seen(at_end):
    fences = Fences(at_end)
    memory, (start,) = fences.allocate([10])
    memory[start : start + 10] = 0
    assert fences.intact()
    memory[start - 1 if at_end else start + 10] = 0
    assert not fences.intact()


def test_reductions_of_different_lengths_do_not_share_a_loop():
    arrays = [np.arange(4.0 * n).reshape(4, n) for n in (6, 9)]
    compare(tape_of(lambda x, y: [x.sum(1) + y.max(1)], *arrays), arrays)


def test_threads_wait_between_the_rounds_of_a_loop_that_crosses_their_parts(small_is_large):
    def crossing(start, rows):
        return list(bb.scan(lambda carry, row: (carry[::-1] + row, carry * row), start, rows))

    arrays = [np.arange(512.0).reshape(8, 64), np.arange(2048.0).reshape(4, 8, 64)]
    assert compare(tape_of(crossing, *arrays), arrays, threads=2).linked.forks


def test_threads_use_no_index_before_it_is_checked(small_is_large):
    def late_check(x, table, index):
        # The call back into Python holds the check up, while the lookup could run beside the product.
        return [np.sort(x * x), np.sort(table[index])]

    arrays = [np.ones((8, 64)), np.ones((5, 256)), np.full(2, 1 << 40)]
    executable = CpuExecutable(tape_of(late_check, *arrays), threads=2)
    assert executable.linked.forks
    with pytest.raises(IndexError, match=str(1 << 40)):
        executable(arrays)


def test_lanes_that_add_to_one_element_lose_nothing():
    arrays = [np.zeros(3), np.arange(64) % 3, np.linspace(0, 1, 64)]
    tape = tape_of(lambda x, index, y: [scatter(x, index, np.tanh(np.exp(y)), add=True)], *arrays)
    compare(tape, arrays, tolerance=1e-13)
