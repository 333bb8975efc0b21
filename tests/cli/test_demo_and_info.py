import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import bibun as bb
from bibun.cli import app, demo_problems
from bibun.cli.info import info
from bibun.codegen.machine import host
from hunts.native import assert_native


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def bibun(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_demo_reaches_the_noise_eagerly_and_compiled(tmp_path):
    result = json.loads(bibun("demo", "--json").stdout)
    assert result["steps"] == 10_000
    for name, noise in [("sine", 1 / 12), ("peaks", 0.03**2)]:
        problem = result["problems"][name]
        assert problem["eager"]["loss"] == pytest.approx(noise, rel=0.2)
        assert problem["compiled"]["loss"] == pytest.approx(problem["eager"]["loss"], rel=1e-6)
    assert (tmp_path / result["figure"]).read_bytes().startswith(b"\x89PNG")


def test_the_demo_keeps_an_earlier_figure(tmp_path):
    (tmp_path / "bibun-demo.png").write_text("mine")
    result = bibun("demo", "--steps", "10")
    assert all(text in result.stdout for text in ("sine, eager", "peaks, compiled", "speed-up", "bibun-demo-2.png"))
    assert (tmp_path / "bibun-demo.png").read_text() == "mine"
    assert (tmp_path / "bibun-demo-2.png").exists()


def test_the_demo_replaces_a_named_file_only_by_force(tmp_path):
    path = tmp_path / "[red]fits.svg"
    path.write_text("mine")
    refused = bibun("demo", "-o", path.name)
    assert (refused.exit_code, refused.stdout, path.read_text()) == (1, "", "mine")
    assert path.name in refused.stderr and "--force" in refused.stderr
    assert bibun("demo", "--steps", "10", "-o", path.name, "--force").exit_code == 0
    assert "<svg" in path.read_text()


@pytest.mark.parametrize(("output", "cause"), [("no/fits.png", "no folder"), (".", "is a folder"), ("a.doc", ".png")])
def test_a_bad_output_is_refused(tmp_path, output, cause):
    result = bibun("demo", "-o", output)
    assert result.exit_code == 1 and cause in result.stderr
    assert not list(tmp_path.iterdir())


def test_info_as_json_follows_the_thread_limit():
    command = [sys.executable, "-m", "bibun.cli", "info", "--json"]
    facts = json.loads(subprocess.check_output(command, env=os.environ | {"BIBUN_NUM_THREADS": "1"}))
    assert (facts["version"], facts["threads"], facts["devices"][0]) == (bb.__version__, 1, "cpu")
    assert all(feature[0].isalnum() for feature in facts["features"])


def test_info_follows_the_limit_of_the_instruction_set():
    command = [sys.executable, "-m", "bibun.cli", "info", "--json"]
    facts = json.loads(subprocess.check_output(command, env=os.environ | {"BIBUN_MAX_ISA": "AVX2"}))
    assert set(facts["features"]) <= {each[1:] for each in host().features.split(",") if each.startswith("+")}
    assert not [feature for feature in facts["features"] if feature.startswith("avx512")]


def test_info_as_text():
    headings = [line.split()[0] for line in bibun("info").stdout.splitlines()]
    assert {"version", "features", "threads", "devices"} <= set(headings)


def test_info_lists_a_card_only_if_its_driver_starts(monkeypatch, capsys):
    def absent():
        raise RuntimeError("no card")

    for start, expected in ((absent, ["cpu"]), (object, ["cpu", "cuda"])):
        monkeypatch.setattr("bibun.backends.cuda.driver.current", start)
        info(as_json=True)
        assert json.loads(capsys.readouterr().out)["devices"] == expected


@pytest.mark.parametrize("make", [demo_problems.sine, demo_problems.peaks])
def test_each_step_of_the_demo_is_one_native_call(make):
    step = bb.compile(make().step)
    for _ in range(2):
        step()
    assert len(step.last_path) == 1
    assert_native(*step.executables)
