"""Examines a range of seeds in worker processes, so that a crash or a hang costs only the program that caused it."""

import argparse
import collections
import faulthandler
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import numpy as np

from hunts.programs.checks import Verdict

_SEEDS_A_WORKER = 500
_PATIENCE = 60
"""Seconds for one program."""
Examine = Callable[[int], Verdict]
_STACK = "stack.txt"
_NUMPY_HANGS = re.compile(r'Timeout.*\n.*\n(  File ".*/numpy/.*\n)+  File "<string>"')
"""A stack on which the program has called NumPy with nothing of bibun's between."""


def _work(examine: Examine, seeds: range, cache: str, pipe: Connection) -> None:
    os.environ["BIBUN_CACHE_DIR"] = cache  # Code that is used once should not push the user's out.
    with open(Path(cache, _STACK), "w") as stack:
        faulthandler.enable(stack)
        for seed in seeds:
            faulthandler.dump_traceback_later(_PATIENCE, file=stack, exit=True)
            pipe.send(examine(seed))
        faulthandler.cancel_dump_traceback_later()


class Worker:
    def __init__(self, examine: Examine, source_of: Callable[[int], str], seeds: range) -> None:
        self.source_of = source_of
        self.seeds, self.cache = seeds, tempfile.TemporaryDirectory()
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.Process(
            target=_work, args=(examine, seeds, self.cache.name, theirs), daemon=True
        )
        self.process.start()
        self.has_died = False
        theirs.close()

    def next_verdict(self) -> tuple[int, Verdict]:
        seed, self.seeds = self.seeds[0], self.seeds[1:]
        try:
            return seed, self.pipe.recv()
        except EOFError:
            self.process.join()
            self.has_died = True
        stack = Path(self.cache.name, _STACK).read_text()
        if _NUMPY_HANGS.match(stack):
            return seed, Verdict(["skipped, as plain NumPy hangs"])
        with np.errstate(all="ignore"):
            source = "" if "writing.py" in stack else self.source_of(seed)
        return seed, Verdict(["FAULT"], f"It crashed or hung; exit code {self.process.exitcode}.\n{stack}{source}")

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.cache.cleanup()


def verdicts(
    examine: Examine, source_of: Callable[[int], str], seeds: range, jobs: int
) -> Iterator[tuple[int, Verdict]]:
    size = max(1, min(_SEEDS_A_WORKER, -(-len(seeds) // jobs)))
    waiting, workers = [seeds[at : at + size] for at in range(0, len(seeds), size)], list[Worker]()
    while waiting or workers:
        while waiting and len(workers) < jobs:
            workers.append(Worker(examine, source_of, waiting.pop(0)))
        ready: list[Any] = wait([each.pipe for each in workers])
        for worker in [each for each in workers if each.pipe in ready]:
            yield worker.next_verdict()
            if worker.has_died or not worker.seeds:
                worker.end()
                workers.remove(worker)
                waiting[:0] = [worker.seeds] if worker.seeds else []


def main(name: str, description: str, examine: Examine, source_of: Callable[[int], str], count: int) -> int:
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=description)
    parser.add_argument("--start", "--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=count)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    counts = collections.Counter[str]()
    for seed, verdict in verdicts(
        examine, source_of, range(options.start, options.start + options.count), options.jobs
    ):
        counts.update(verdict.outcomes)
        if verdict.fault:
            print(f"=== seed {seed}: {verdict.fault}\n", flush=True)
    for outcome, count in sorted(counts.items()):
        print(f"{count:7} {outcome}")
    print(f"{options.count} programs, {counts['FAULT']} faults")
    return int(counts["FAULT"] > 0)


if __name__ == "__main__":
    sys.exit(main())
