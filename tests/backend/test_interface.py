"""The back ends keep one contract, and NumPy's stands in where native code cannot be made."""

import subprocess
import sys

import numpy as np
import pytest

from bibun.backends.cpu.executable import CpuExecutable
from bibun.backends.numpy import NumpyExecutable
from bibun.backends.selection import backend, has_native_code
from bibun.ops.primitive import type_of
from bibun.tape.tracing import record

on_the_host = pytest.mark.parametrize("kind", [NumpyExecutable, CpuExecutable])


def tape_of(function, *examples):
    return record(function, list(map(type_of, examples)))[0]


def test_the_tests_run_native_code():
    assert has_native_code() and backend() is CpuExecutable


@on_the_host
def test_outputs_go_to_results_and_to_the_inputs_that_they_overwrite(kind):
    a, b = np.arange(3.0), np.ones(3)
    executable = kind(tape_of(lambda a, b, rate: [b, a, (a * rate).sum()], a, b, 0.5), {0: 0, 1: 1})
    total = executable.empty((), np.dtype(float))
    assert type(total) is kind.array_type and executable.run(a, b, 2.0, total) is None
    assert (a.tolist(), b.tolist(), total) == ([1, 1, 1], [0, 1, 2], 6)


@on_the_host
def test_arrays_that_do_not_fit_are_declined_and_left_alone(kind):
    x, out, memory = np.ones(4), np.zeros(4), np.zeros(8)
    run = kind(tape_of(lambda x, rate: [x * rate], x, 0.5)).run
    unaligned, frozen = np.zeros(33, np.uint8)[1:].view(float), np.zeros(4)
    frozen.flags.writeable = False
    for arguments in [
        (x, 0.5),
        (x, 1, out),
        (x, np.float64(0.5), out),
        (x.astype(np.float32), 0.5, out),
        (x.astype(">f8"), 0.5, out),
        (np.ones(5), 0.5, out),
        (np.ones(8)[::2], 0.5, out),
        (np.ma.array(x), 0.5, out),
        (unaligned, 0.5, out),
        (x, 0.5, frozen),
        (memory[:4], 0.5, memory[3:7]),
        (out, 0.5, out),
    ]:
        assert run(*arguments) is NotImplemented
    assert not out.any()


@on_the_host
def test_planned_strides_are_the_only_ones_taken(kind):
    x = np.arange(6.0).reshape(2, 3).T
    executable = kind(tape_of(lambda x: [x + 1], x), strides={0: (1, 3)})
    np.testing.assert_array_equal(executable([x])[0], x + 1)
    with pytest.raises(ValueError, match="layouts"):
        executable([x.copy()])


@on_the_host
def test_a_tape_that_raises_has_written_no_input(kind):
    state, index = np.ones(3), np.array([7])
    with pytest.raises(IndexError):
        kind(tape_of(lambda state, index: [state * 2, state[index]], state, index), {0: 0})([state, index])
    assert (state == 1).all()


@on_the_host
@pytest.mark.filterwarnings("error")
def test_there_are_no_floating_point_warnings(kind):
    x = np.array([-1.0])
    assert np.isnan(kind(tape_of(lambda x: [np.log(x)], x))([x])[0])


def test_callbacks_list_what_python_computes_but_not_the_checks():
    tape = tape_of(lambda x, index: [np.argsort(x[index] * 2)], np.ones(3), np.zeros(2, int))
    assert CpuExecutable(tape).callbacks == {"argsort"}
    assert NumpyExecutable(tape).callbacks >= {"argsort", "gather", "multiply"}


TRAINING = """
import warnings
import numpy as np
{obstacle}
import bibun as bb
from bibun import nn, optim

def losses(wrap, steps):
    bb.seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 3))
    optimizer = optim.Adam(model.parameters())

    @wrap
    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss

    x = np.random.default_rng(0).normal(size=(64, 300)).astype(np.float32)
    return [float(step(x, np.arange(64) % 3)) for _ in range(steps)]

with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    eager = losses(lambda step: step, 4)
    assert not caught and eager[-1] < eager[0]
    np.testing.assert_allclose(losses(bb.compile, 4), eager, rtol=1e-5)
    assert bb.compile(lambda x: bb.scan(lambda a, b: (a + b, a), 0.0, x)[0])(np.arange(4.0)) == 6
(warning,) = caught
print(warning.message)
"""


@pytest.mark.parametrize(
    ("obstacle", "reason"),
    [
        ("import sys; sys.modules['llvmlite'] = None", "ModuleNotFoundError"),
        (
            "from unittest.mock import Mock; from llvmlite import binding;"
            "binding.check_jit_execution = Mock(side_effect=OSError('no executable memory'))",
            "no executable memory",
        ),
    ],
    ids=["no llvmlite", "no executable memory"],
)
def test_without_native_code_all_runs_through_numpy_with_one_warning(obstacle, reason):
    printed = subprocess.check_output([sys.executable, "-c", TRAINING.format(obstacle=obstacle)], text=True)
    assert reason in printed and "through NumPy" in printed
