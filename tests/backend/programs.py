"""Checks a random tape with `compare`, which the tests of another back end replace."""

from hunts.kernels.comparison import compare
from hunts.kernels.random_loops import random_loops
from hunts.kernels.random_tapes import random_program


def check_random_program(seed, control=False, **options):
    compare(*random_program(seed, control), **options)


def check_random_loops(seed, **options):
    compare(*random_loops(seed), **options)
