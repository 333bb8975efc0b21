"""Runs each network example briefly, on made-up data."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from made_up_images import write_idx_files

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        assert name == "character_gpt" or (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def numbers(pattern, output):
    return [float(number) for number in re.findall(pattern + r" ([\d.]+)", output)]


@pytest.mark.parametrize(
    ("name", "word"), [("fashion_mnist", "loss"), ("fashion_cnn", "loss"), ("autoencoder", "bound")]
)
def test_fashion(name, word, run, tmp_path):
    write_idx_files(tmp_path, 20)
    losses = numbers(word, run(name, tmp_path, "--epochs", 4))
    assert len(losses) == 4 and losses[-1] < losses[0]


def test_lstm_forecast(run):
    lstm, mean, last = numbers(":", run("lstm_forecast", "--epochs", 4, "--length", 400))
    assert lstm < min(mean, last)


def test_character_gpt(run, tmp_path):
    (tmp_path / "text.txt").write_text("abcé " * 40, "utf-8")
    output = run("character_gpt", tmp_path / "text.txt", "--steps", 10, "--length", 40)
    assert numbers("to", output) < numbers("from", output)
    assert re.fullmatch("[abcé ]{40}", output.splitlines()[-1])


def test_cartpole(run):
    output = run("cartpole", "--rounds", 8)
    assert numbers("and", output) > numbers("for", output)


def test_lbfgs(run):
    assert numbers("error", run("lbfgs", "--iterations", 60))[0] < 0.2
