"""bibun's side of benchmarks/gpu and benchmarks/loops. It runs only with BIBUN_TEST_GPU set, and nothing is timed."""

import os

import numpy as np
import pytest

if not os.environ.get("BIBUN_TEST_GPU"):
    pytest.skip("it takes minutes without a GPU", allow_module_level=True)

import bibun as bb
from benchmarks.gpu import batches, steps
from benchmarks.loops import arrays, scalars
from benchmarks.loops.programs import PROGRAMS
from benchmarks.workloads import WORKLOADS


def names_in(module):
    return [name for name, program in PROGRAMS.items() if program.function.__module__ == module.__name__]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_one_graph_with_the_cpus_losses(name):
    workload, losses = WORKLOADS[name], {}
    for device in ("cpu", "cuda"):
        step, place = steps.on_bibun(workload, device)
        losses[device] = [step(*map(place, batch)).item() for batch in workload.batches()[:3]]
    assert all(each.is_graph for each in step.executables)
    np.testing.assert_allclose(losses["cuda"], losses["cpu"], 1e-4)


@pytest.mark.parametrize(
    ("name", "count", "tolerance"), [("fits", 100, 1e-7), ("trajectories", 300, 1e-9), ("networks", 3, 1e-4)]
)
def test_a_batch_equals_the_cpus(name, count, tolerance):
    found, wanted = (batches.prepare(contender, name, count)[0] for contender in ("bibun", "cpu"))
    np.testing.assert_allclose(found, wanted, tolerance)


@pytest.mark.parametrize("name", [*names_in(scalars), *names_in(arrays)])
def test_a_program_of_python_loops_equals_numpy(name):
    function, arguments = PROGRAMS[name].function, lambda: PROGRAMS[name].arguments(PROGRAMS[name].small)
    on_gpu = [batches.placed(x, "cuda") if isinstance(x, np.ndarray) else x for x in arguments()]
    np.testing.assert_allclose(np.asarray(bb.compile(function)(*on_gpu)), function(*arguments()), 1e-8, 1e-10)


@pytest.mark.parametrize("name", names_in(scalars))
def test_a_batch_of_such_programs_equals_numpy(name):
    function, (first, *others) = PROGRAMS[name].function, PROGRAMS[name].arguments(PROGRAMS[name].small)
    rows = np.stack([first * scale for scale in (1, 0.9, 0.8)])
    many = bb.compile(bb.vmap(lambda row: function(row, *others)))
    wanted = [function(row.copy(), *others) for row in rows]
    np.testing.assert_allclose(np.asarray(many(batches.placed(rows, "cuda"))), wanted, 1e-8, 1e-10)
