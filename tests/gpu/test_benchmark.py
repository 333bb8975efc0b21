"""bibun's side of benchmarks/gpu.py. It runs only with BIBUN_TEST_GPU set, and its times are not looked at."""

import os

import numpy as np
import pytest

import bibun as bb
from bibun import nn

if not os.environ.get("BIBUN_TEST_GPU"):
    pytest.skip("it takes minutes without a GPU", allow_module_level=True)

from benchmarks import fitting, gpu
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_one_graph_with_the_cpus_losses(name, monkeypatch):
    workload = WORKLOADS[name]
    batches = workload.batches()[:3]
    step, to_card = gpu.on_bibun(workload)
    losses = [step(*map(to_card, batch)).item() for batch in batches]
    assert all(each.is_graph for each in step.executables)
    monkeypatch.setattr(nn.Module, "to", lambda module, device: module)
    step, _ = gpu.on_bibun(workload)
    np.testing.assert_allclose(losses, [step(*batch).item() for batch in batches], 1e-4)


def test_the_fits_equal_the_cpus():
    wanted = bb.fit(fitting.model, fitting.X, fitting.spectra(100), fitting.START)
    means = [each.mean() for each in (*wanted.values.values(), *wanted.stderr.values())]
    np.testing.assert_allclose(gpu.measure_fits("bibun", 100)["found"], means, 1e-7)
