"""Compares a compiled run of a program with an eager one."""

import traceback
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

import bibun as bb
from bibun.autodiff.variable import UnknownGradientError
from hunts.state.observing import Facts
from hunts.state.running import Decorator, run
from hunts.state.writing import Program

Outcome = Literal["pass", "refusal", "difference", "crash"]
_ABSENT = "<absent>"


@dataclass(frozen=True)
class Verdict:
    """A crash is an exception where eager code raises none, a dead process or a hang."""

    outcome: Outcome
    summary: str = ""
    details: str = ""
    traced_calls: int = 0


def _agree(expected: Any, seen: Any) -> bool:
    if type(expected) is not type(seen):
        return False
    if not isinstance(expected, float | np.generic | np.ndarray):
        return expected == seen
    expected, seen = np.asarray(expected), np.asarray(seen)
    if (expected.dtype, expected.shape) != (seen.dtype, seen.shape):
        return False
    if expected.tobytes() == seen.tobytes():
        return True
    if expected.dtype.kind != "f":
        return np.array_equal(expected, seen)
    # Native code may add in another order and fuse a multiply with an add. A stale value is off by far more.
    tolerance = 1e-9 if expected.dtype == np.float64 else 1e-4
    return np.allclose(seen, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def _first_difference(eager: Facts, compiled: Facts) -> str | None:
    for name in eager | compiled:
        expected, seen = eager.get(name, _ABSENT), compiled.get(name, _ABSENT)
        if not _agree(expected, seen):
            return f"{name} is {seen!r}, but eagerly {expected!r}"
    return None


def examine(program: Program, decorator: Decorator | None = None) -> Verdict:
    """`decorator` stands in for `bb.compile`."""
    eager, compiled = run(program), run(program, decorator or bb.compile)
    for number, observations in enumerate(zip(eager.observations, compiled.observations, strict=False), 1):
        if difference := _first_difference(*observations):
            return Verdict("difference", f"after call {number}, {difference}")
    returned, expected = len(compiled.observations), len(eager.observations)
    if returned == expected and type(compiled.error) is type(eager.error):
        return Verdict("pass", traced_calls=compiled.traced_calls)
    if returned > expected:
        return Verdict("difference", f"call {expected + 1} returned, but eagerly raised {eager.error!r}")
    summary = f"call {returned + 1} raised {type(compiled.error).__name__}: {compiled.error}".splitlines()[0]
    details = "".join(traceback.format_exception(compiled.error))
    if isinstance(compiled.error, bb.CompileError | UnknownGradientError):
        return Verdict("refusal", summary, details)
    if returned == expected:
        return Verdict("difference", f"{summary}, but eagerly {eager.error!r}", details)
    return Verdict("crash", summary, details)


def shrink(program: Program) -> Program:
    """Leave out parts, calls and changes for as long as the outcome stays the same."""
    outcome = examine(program).outcome
    while smaller := next((each for each in program.reductions() if examine(each).outcome == outcome), None):
        program = smaller
    return program
