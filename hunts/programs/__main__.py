"""Runs random programs over NumPy's functions and bibun's transforms, eagerly and compiled."""

import sys

from hunts.programs.checks import examine
from hunts.programs.writing import write
from hunts.workers import main


def source_of(seed: int) -> str:
    return write(seed).source


if __name__ == "__main__":
    sys.exit(main(__package__, __doc__, examine, source_of, 50_000))
