import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import bibun as bb

PROGRAM = Path(__file__).with_name("ranks_program.py")
MPIEXEC = shutil.which("mpiexec", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}")


def start(folder, ranks, *arguments, succeeds=True):
    if ranks > 1 and not (MPIEXEC and importlib.util.find_spec("mpi4py")):
        pytest.skip("several ranks need mpi4py and mpiexec: pip install mpi4py mpich")
    command = [MPIEXEC, "-n", ranks] * (ranks > 1) + [sys.executable, PROGRAM, *arguments]
    environment = {**os.environ, "MPIEXEC_TIMEOUT": "90", "OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == succeeds, output
    assert "timed out" not in output.lower(), output
    return output


def assert_same_training(folder, one, other):
    one, other = bb.load(folder / one), bb.load(folder / other)
    assert one["done"] == other["done"] == 50
    assert one["loss"] == pytest.approx(other["loss"], abs=1e-5)
    for name, weight in one["model"].items():
        np.testing.assert_allclose(other["model"][name], weight, rtol=0, atol=1e-5)


@pytest.mark.parametrize("variant", ["compiled", "eager", "clipped"])
def test_two_ranks_on_half_batches_match_one_process(tmp_path, variant):
    start(tmp_path, 1, "train", "one", 50, variant)
    start(tmp_path, 2, "train", "two", 50, variant)
    assert_same_training(tmp_path, "one", "two")


def test_a_run_resumes_in_mid_epoch_with_another_number_of_ranks(tmp_path):
    start(tmp_path, 1, "train", "whole", 50)
    start(tmp_path, 2, "train", "part", 44)
    start(tmp_path, 3, "train", "resumed", 50, "compiled", "part")
    assert_same_training(tmp_path, "whole", "resumed")


@pytest.mark.parametrize(
    ("ranks", "program"),
    [(1, "collectives"), (2, "collectives"), (2, "shares"), (2, "closures"), (2, "branches"), (2, "children")],
)
def test_programs_that_check_themselves(tmp_path, ranks, program):
    start(tmp_path, ranks, program)


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("exception", "the disk is gone"),
        ("death", "signal 9"),
        ("exit", "rank 1: ending its program"),
        ("frozen", "of which [1] have none"),
    ],
)
def test_a_failing_rank_ends_the_job_and_the_checkpoint_loads(tmp_path, how, cause):
    assert cause in start(tmp_path, 2, "fail", how, succeeds=False)
    assert bb.load(tmp_path / "last.safetensors")["0.weight"].shape == (8, 5)


def test_mismatched_models_are_reported(tmp_path):
    output = start(tmp_path, 2, "fail", "model", succeeds=False)
    assert "rank 0: data_parallel of Adam with parameters float32[8, 5]" in output
    assert "rank 1: data_parallel of Adam with parameters float32[9, 5]" in output
