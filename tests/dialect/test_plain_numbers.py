"""Arithmetic on plain numbers inside a transform runs without the dialect's hooks."""

import math
import sys

import numpy as np

import bibun as bb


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
