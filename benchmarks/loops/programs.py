"""The list of programs. Each takes first the float array in which it is differentiated, and returns one result."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Program(NamedTuple):
    function: Callable
    make: Callable
    """Its arguments, from a generator and a size."""
    small: int
    """The size for tests."""
    large: int

    def arguments(self, size, seed=0):
        return self.make(np.random.default_rng(seed), size)


PROGRAMS = {}


def program(make, small, large):
    def add(function):
        PROGRAMS[function.__name__] = Program(function, make, small, large)
        return function

    return add


def positive_definite(random, n):
    a = random.normal(size=(n, n))
    return a @ a.T / n + np.eye(n)


def sparse_rows(random, n):
    """The values, the columns and the rows' starts of a square matrix with about ten entries a row; and a vector."""
    starts = np.concatenate([[0], np.cumsum(random.integers(0, 21, n))])
    return random.normal(size=starts[-1]), random.integers(0, n, starts[-1]), starts, random.normal(size=n)
