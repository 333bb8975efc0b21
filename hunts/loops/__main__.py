"""Compiles random programs of plain loops, and compares them with their eager runs."""

import sys

from hunts.loops.checks import examine
from hunts.loops.writing import write
from hunts.workers import main

if __name__ == "__main__":
    sys.exit(main(__package__, __doc__, examine, write, 5000))
