"""The harness itself, with no peer installed. Nothing here depends on a time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def test_both_forms_of_a_workload_reach_the_same_losses(tmp_path):
    options = "steps -w mlp-s -f bibun bibun-bare-eager -r 1 -b 0.001 --json".split()  # noqa: SIM905
    command = [sys.executable, "-X", "utf8", "-m", "benchmarks", *options, tmp_path / "out.json"]
    assert "| mlp-s |" in subprocess.check_output(command, cwd=ROOT, encoding="utf-8")
    rounds = json.loads((tmp_path / "out.json").read_text())["rounds"]["steps"]["mlp-s"]
    (compiled,), (eager,) = ([losses for _, losses in each] for each in rounds.values())
    assert compiled == pytest.approx(eager, rel=1e-5)
    assert compiled == sorted(set(compiled), reverse=True)


def test_ratios_take_the_best_round_of_the_fastest_peer_and_other_losses_are_reported():
    from benchmarks import report, suites
    from benchmarks.cases import Measurement

    suite = suites.make_suites(0, 0)["steps"]
    results = {
        "bibun": [Measurement(9e-6, [1.0]), Measurement(5e-6, [1.0])],
        "bibun-bare": [Measurement(10e-6, [1.01])],
        "torch-compile": ["RuntimeError: no"],
        "torch": [Measurement(300e-6, [1.0])],
        "jax": [Measurement(36e-6, [1.0]), Measurement(21e-6, [1.0])],
    }
    table = report.tabulate(suite, suite.comparisons[0], {"sine": results})
    assert report.markdown(table).endswith("| sine | 5 | 10 | 300 | fails | 21 | 4.20× | 2.10× |")
    assert [line.split()[1] for line in report.disagreements({"sine": results})] == ["bibun-bare"]


def test_children_inherit_no_handicap(monkeypatch):
    from benchmarks.processes import environment

    names = {"OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "OMP_NUM_THREADS", "BIBUN_NUM_THREADS"}
    for name in names:
        monkeypatch.setenv(name, "1")
    assert not names & set(environment())
    assert "PATH" in environment()


def test_generated_models_follow_the_seed():
    from benchmarks.generator import generate

    assert generate(1, 40)[:8] == generate(1, 8) != generate(2, 8)
