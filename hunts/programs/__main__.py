"""Examines a range of seeds in worker processes, so that a crash or a hang costs only the program that caused it."""

import argparse
import collections
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import numpy as np

from hunts.programs.checks import Verdict, examine
from hunts.programs.writing import write

_SEEDS_A_WORKER = 500
_PATIENCE = 60
"""Seconds for one program."""


def _work(seeds: range, cache: str, pipe: Connection) -> None:
    os.environ["BIBUN_CACHE_DIR"] = cache  # Code that is used once should not push the user's out.
    for seed in seeds:
        pipe.send(examine(seed))


class Worker:
    def __init__(self, seeds: range) -> None:
        self.seeds, self.cache, self.heard = seeds, tempfile.TemporaryDirectory(), time.monotonic()
        self.pipe, theirs = multiprocessing.Pipe(duplex=False)
        self.process = multiprocessing.Process(target=_work, args=(seeds, self.cache.name, theirs), daemon=True)
        self.process.start()
        theirs.close()

    def next_verdict(self) -> Verdict | None:
        """None if the process has died or hangs."""
        self.seeds, self.heard = self.seeds[1:], time.monotonic()
        try:
            return self.pipe.recv() if self.pipe.poll() else None
        except EOFError:
            return None

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.cache.cleanup()


def verdicts(seeds: range, jobs: int) -> Iterator[tuple[int, Verdict]]:
    size = max(1, min(_SEEDS_A_WORKER, -(-len(seeds) // jobs)))
    waiting, workers = [seeds[at : at + size] for at in range(0, len(seeds), size)], list[Worker]()
    while waiting or workers:
        while waiting and len(workers) < jobs:
            workers.append(Worker(waiting.pop(0)))
        ready: list[Any] = wait([each.pipe for each in workers], 1)
        for worker in [each for each in workers if each.pipe in ready or time.monotonic() - each.heard > _PATIENCE]:
            seed, verdict = worker.seeds[0], worker.next_verdict()
            if verdict is None or not worker.seeds:
                worker.end()
                workers.remove(worker)
                waiting[:0] = [worker.seeds] if worker.seeds else []
            if verdict is None:
                with np.errstate(all="ignore"):
                    told = f"The process crashed or hung; exit code {worker.process.exitcode}.\n{write(seed).source}"
                verdict = Verdict(["FAULT"], told)
            yield seed, verdict


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hunts.programs", description=__doc__)
    parser.add_argument("--start", "--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=50_000)
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    counts = collections.Counter[str]()
    for seed, verdict in verdicts(range(options.start, options.start + options.count), options.jobs):
        counts.update(verdict.outcomes)
        if verdict.fault:
            print(f"=== seed {seed}: {verdict.fault}\n", flush=True)
    for outcome, count in sorted(counts.items()):
        print(f"{count:7} {outcome}")
    print(f"{options.count} programs, {counts['FAULT']} faults")
    return int(counts["FAULT"] > 0)


if __name__ == "__main__":
    sys.exit(main())
