"""Arithmetic on plain numbers inside a transform runs without the dialect's hooks."""

import math
import sys

import numpy as np
import pytest

import bibun as bb
from bibun.ops import modes


def test_a_loop_of_math_on_numbers_makes_no_python_call():
    def weighted(x, steps):
        total = 0.0
        for at in range(steps):
            total += max(math.sin(at * 0.1), 0.5) * math.hypot(at, 1.0)
        return math.sin(x) * total

    def calls(steps):
        events, earlier = [], sys.getprofile()
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            slope = bb.grad(weighted)(0.3, steps)
        finally:
            sys.setprofile(earlier)
        assert np.isclose(slope, weighted(0.3, steps) / math.tan(0.3))
        return events.count("call")

    calls(10)
    assert calls(10) == calls(200)


@pytest.mark.parametrize("name", ["sin", "exp", "log", "sqrt", "atanh", "fabs"])
def test_math_on_a_differentiated_number_makes_no_more_calls_than_numpy(name):
    def run(function):
        def repeated(x):
            return sum(function(x * 0.5) for _ in range(10))

        slope, events, earlier = bb.grad(repeated), [], sys.getprofile()
        slope(0.3)
        # Reading a mode is a call of C, but for free-threaded builds.
        sys.setprofile(lambda frame, event, argument: frame.f_globals is vars(modes) or events.append(event))
        try:
            found = slope(0.3)
        finally:
            sys.setprofile(earlier)
        return found, events.count("call")

    assert run(getattr(math, name)) == run(getattr(np, name))


@pytest.mark.parametrize("k", [2, 2.0, np.float32(2)])
def test_like_may_be_a_plain_number_under_compile(k):
    def filled(k):
        y = np.zeros(3, like=k)
        y[0] = k
        return y

    assert bb.compile(filled)(k).tolist() == bb.compile(lambda: filled(k))().tolist() == [2, 0, 0]
