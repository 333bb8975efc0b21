"""bibun's side of benchmarks/gpu. It runs only with BIBUN_TEST_GPU set, and nothing is timed."""

import os

import numpy as np
import pytest

if not os.environ.get("BIBUN_TEST_GPU"):
    pytest.skip("it takes minutes without a GPU", allow_module_level=True)

from benchmarks.gpu import batches, steps
from benchmarks.workloads import WORKLOADS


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
