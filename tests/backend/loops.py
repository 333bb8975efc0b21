"""Counted loops by `while_loop` and by `scan`."""

import numpy as np

import bibun as bb


def count(stop, body, state):
    """`for i in range(stop): state = body(i, *state)`."""
    return bb.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, body(c[0], *c[1])), (0, state))[1]


def steps(length, body, state):
    return bb.scan(lambda state, i: (body(i, *state), None), state, np.arange(length))[0]
