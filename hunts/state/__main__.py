"""Runs random programs over Python state eagerly and compiled, and compares all that can be observed."""

import argparse
import collections
import sys
import typing

from hunts.state.checks import Outcome, examine, shrink
from hunts.state.workers import verdicts
from hunts.state.writing import FRAGMENTS, Program, write

_FAULTS = ("difference", "crash")


def _show(program: Program) -> int:
    print(program.source, flush=True)
    verdict = examine(program)
    print(f"{verdict.details}{verdict.outcome}: {verdict.summary or f'{verdict.traced_calls} calls traced'}")
    return int(verdict.outcome in _FAULTS)


def _hunt(seeds: range, jobs: int, only: str | None) -> int:
    counts, traced_calls = collections.Counter[str](), []
    for seed, verdict in verdicts(seeds, jobs, only):
        counts[verdict.outcome] += 1
        if verdict.outcome == "pass":
            traced_calls.append(verdict.traced_calls)
        else:
            names = " ".join(part.name for part in write(seed, only).parts)
            print(f"seed {seed}: {verdict.outcome} [{names}] {' '.join(verdict.summary.split())[:300]}", flush=True)
    for outcome in typing.get_args(Outcome):
        print(f"{counts[outcome]:7} {outcome}")
    if traced_calls:
        native, mean = sum(map(bool, traced_calls)), sum(traced_calls) / len(traced_calls)
        print(f"Of the programs that passed, {native} ran native code; on average {mean:.2f} calls traced.")
    faults = sum(counts[outcome] for outcome in _FAULTS)
    print(f"{len(seeds)} programs, {faults} faults")
    return int(faults > 0)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hunts.state", description=__doc__)
    parser.add_argument("--start", "--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=20_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--show", type=int, metavar="SEED", help="print one program and its first difference")
    parser.add_argument("--shrink", action="store_true", help="with --show, leave out all that the outcome can spare")
    parser.add_argument("--only", choices=FRAGMENTS, metavar="FRAGMENT", help="make programs of this fragment alone")
    options = parser.parse_args()
    if options.show is None:
        return _hunt(range(options.start, options.start + options.count), options.jobs, options.only)
    program = write(options.show, options.only)
    return _show(shrink(program) if options.shrink else program)


if __name__ == "__main__":
    sys.exit(main())
