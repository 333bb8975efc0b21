"""Examines seeds in worker processes, so that a crash or a hang costs only the program that caused it."""

import faulthandler
import multiprocessing
import os
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path

from hunts.state.checks import Verdict, examine
from hunts.state.writing import write

_PATIENCE = 30
"""Seconds for one program."""


def _work(seeds: range, only: str | None, stack: Path, pipe: Connection) -> None:
    # The workers share a cache of their own, so that the hunt's code does not push the user's out.
    os.environ.setdefault("BIBUN_CACHE_DIR", str(stack.with_name("cache")))
    with stack.open("w") as file:
        faulthandler.enable(file)
        for seed in seeds:
            faulthandler.dump_traceback_later(_PATIENCE, file=file, exit=True)
            pipe.send(examine(write(seed, only)))
        faulthandler.cancel_dump_traceback_later()


def verdicts(seeds: range, jobs: int, only: str | None = None) -> Iterator[tuple[int, Verdict]]:
    workers: dict[Connection, tuple[multiprocessing.Process, range, Path]] = {}

    def start(share: range) -> None:
        if share:
            ours, theirs = multiprocessing.Pipe(duplex=False)
            stack = Path(folder, f"stack-{share[0]}.txt")
            process = multiprocessing.Process(target=_work, args=(share, only, stack, theirs), daemon=True)
            process.start()
            theirs.close()
            workers[ours] = process, share, stack

    with tempfile.TemporaryDirectory() as folder:
        for job in range(jobs):
            start(seeds[job::jobs])
        while workers:
            for pipe in wait(list(workers)):
                process, share, stack = workers.pop(pipe)
                try:
                    verdict = pipe.recv()
                except EOFError:
                    process.join()
                    summary = f"the process died or hung; exit code {process.exitcode}"
                    verdict = Verdict("crash", summary, stack.read_text())
                    start(share[1:])
                else:
                    if share[1:]:
                        workers[pipe] = process, share[1:], stack
                    else:
                        process.kill()  # A thread that a faulty program left behind would keep it alive.
                        process.join()
                yield share[0], verdict
