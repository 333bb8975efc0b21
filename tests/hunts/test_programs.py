"""A slice of the hunt over random programs, and proof that it notices faults."""

import functools
import os
import time

import numpy as np
import pytest

import bibun as bb
from hunts import workers as hunt
from hunts.programs import checks
from hunts.programs.__main__ import source_of
from hunts.programs.writing import Program


@pytest.mark.parametrize("start", range(0, 100, 25))
def test_random_programs(start):
    for seed in range(start, start + 25):
        assert not (fault := checks.examine(seed).fault), f"seed {seed}: {fault}"


@pytest.mark.parametrize(
    "seed", [173, 7547, 7691, 9789, 13136, 28085, 42714, 47103, 64121, 90757, 91078, 94399, 3000501, 3000524, 88600198]
)
def test_programs_that_once_showed_a_fault(seed):
    if seed == 13136 and np.finfo(np.longdouble).nmant == np.finfo(float).nmant:
        pytest.skip("its differences need a long double that is wider than a double")
    assert not (fault := checks.examine(seed).fault), fault


def program(expression):
    source = f"""
box, table, x0 = Box(), {{}}, data([0.3, -0.7, 0.41], (3,), "float64")
def model(x0):
    t1 = {expression}
    return [t1]
step, arguments, parameters, CHANGES = model, lambda: [x0], list, []
"""
    return Program(source, smooth=True, backward_outside=False)


def test_a_small_error_is_not_taken_for_rounding(monkeypatch):
    monkeypatch.setattr(bb, "compile", lambda f, compile=bb.compile: compile(lambda x: [f(x)[0] + 1e-12]))
    with pytest.raises(checks.FaultError, match="result 0"):
        checks.compare_compiled(program("np.sin(x0)"))
    assert "measured rounding" in checks.compare_compiled(program("x0 + 1e5; t1 = t1 - 1e5"))


def test_a_lost_derivative_is_noticed():
    with pytest.raises(checks.FaultError, match="slope"):
        checks.compare_derivatives(program("np.sin(x0) + 0.01 * bare(x0)"))


@pytest.mark.skipif(hunt.multiprocessing.get_start_method() != "fork", reason="only a fork inherits the patch")
def test_a_crash_costs_one_program():
    def examine(seed):
        return os._exit(3) if seed == 1 else checks.Verdict(["fine"])

    found = dict(hunt.verdicts(examine, source_of, range(4), 1))
    assert [verdict.outcomes for verdict in found.values()] == [["fine"], ["FAULT"], ["fine"], ["fine"]]
    assert "exit code 3" in found[1].fault and "def model" in found[1].fault


@pytest.mark.skipif(hunt.multiprocessing.get_start_method() != "fork", reason="only a fork inherits the patch")
def test_a_hang_is_a_fault_unless_the_program_is_in_plain_numpy(monkeypatch):
    sources = ["np.fromfunction(sleep_in_c, ())", "np.fromfunction(sleep_in_python, ())"]
    scope = {"np": np, "sleep_in_c": functools.partial(time.sleep, 60), "sleep_in_python": lambda: time.sleep(60)}
    monkeypatch.setattr(hunt, "_PATIENCE", 0.3)
    found = dict(hunt.verdicts(lambda seed: exec(sources[seed], scope), source_of, range(2), 1))
    assert [verdict.outcomes for verdict in found.values()] == [["skipped, as plain NumPy hangs"], ["FAULT"]]
