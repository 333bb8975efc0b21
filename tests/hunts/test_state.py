"""A slice of the hunt over programs with Python state, and proof that it notices faults."""

import contextlib
import functools
import io
import multiprocessing
import os

import numpy as np
import pytest

import bibun as bb
from hunts.state import workers
from hunts.state.checks import Verdict, examine
from hunts.state.writing import FRAGMENTS, Call, Program, write


def test_random_programs():
    verdicts = dict(workers.verdicts(range(100, 200), 1))  # In a worker, so that a deadlock fails the test.
    assert not {seed: each.summary for seed, each in verdicts.items() if each.outcome in ("difference", "crash")}
    assert sum(each.traced_calls > 0 for each in verdicts.values()) >= 80


def test_each_fragment_is_deterministic():
    for seed, name in enumerate(FRAGMENTS):
        assert examine(write(seed, name), lambda function: function) == Verdict("pass"), name


def program(body):
    entry = f"w = bb.Parameter(1.0)\n@compiled\ndef step():\n    {body}"
    return Program(entry, (), (Call((), "results.append(step())"), Call(("U[0] = 5",), "results.append(step())")))


def then(change):
    return lambda function: lambda: change(function())


def silenced(function):
    def call():
        with contextlib.redirect_stdout(io.StringIO()):
            return function()

    return call


@pytest.mark.parametrize(
    ("body", "fault", "noticed"),
    [
        ("return float(U[0])", functools.cache, "after call 2, results[1] is 1.0, but eagerly 5.0"),
        ("return U.sum()", then(np.asarray), "type(results[0])"),
        ("return U * 2", then(lambda y: y.astype(np.float32)), "results[0].dtype"),
        ("return U * 2", then(lambda y: y + 1e-6), "results[0] is"),
        ("return U", then(lambda y: y[:]), "identity of results[0]"),
        ("return U[1:]", then(np.copy), "shares memory with results[0]"),
        ("history.append(1)", functools.cache, "history"),
        ("(w * 2).backward()", functools.cache, "w.grad"),
        ("print(1)", silenced, "printed text"),
        ("logging.getLogger(__name__).info('a')", functools.cache, "logged records"),
        ("assert U[0] == 1", functools.cache, "eagerly raised AssertionError"),
    ],
)
def test_a_difference_is_noticed(body, fault, noticed):
    verdict = examine(program(body), fault)
    assert verdict.outcome == "difference" and noticed in verdict.summary


@pytest.mark.parametrize(("error", "outcome"), [(bb.CompileError, "refusal"), (KeyError, "crash")])
def test_exceptions_are_counted_apart(error, outcome):
    def fail(result):
        raise error("no")

    assert examine(program("pass"), then(fail)).outcome == outcome


@pytest.mark.skipif(multiprocessing.get_start_method() != "fork", reason="only a fork inherits the patch")
def test_a_dead_process_costs_one_program(monkeypatch):
    monkeypatch.setattr(workers, "examine", lambda each: os._exit(3) if each == write(1) else Verdict("pass"))
    found = dict(workers.verdicts(range(5), 2))
    assert [found[seed].outcome for seed in range(5)] == ["pass", "crash", "pass", "pass", "pass"]
    assert "exit code 3" in found[1].summary
