"""Calls compiled functions from several threads at once, and counts the wrong results.

It shows most on a free-threaded Python: `python -m hunts.threads --calls 10000000`.
"""

import argparse
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

import bibun as bb
from bibun import nn, optim


def together(work, threads):
    """The sum of `work(number)` over threads that start at one moment."""
    start = threading.Barrier(threads)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(run, range(threads)))


def one_function(calls, threads):
    """The threads share its code, its workspace and its arguments' records."""
    function = bb.compile(lambda x, scale: (x * scale - (x * scale).mean())[::-1].sum(0))

    def work(number):
        x = np.random.default_rng(number).integers(100, size=(4, 4)).astype(float)
        cases = [(scale, function.__wrapped__(x, scale).tolist()) for scale in np.arange(1.0, 6.0).tolist()]
        return sum(function(x, cases[call % 5][0]).tolist() != cases[call % 5][1] for call in range(calls // threads))

    return together(work, threads)


def changing_state(calls, threads):
    """Each thread replaces, and so frees, the arrays that the others' guards are reading."""

    class Slotted:
        __slots__ = ("array",)

    entries, slotted, plain, in_cell = {"array": np.ones(4)}, Slotted(), SimpleNamespace(array=np.ones(4)), np.ones(4)
    slotted.array = np.ones(4)
    function = bb.compile(lambda: entries["array"] + 10 * slotted.array + 100 * plain.array + 1000 * in_cell)

    def work(number):
        nonlocal in_cell
        wrong = 0
        for call in range(calls // threads // 10):
            entries["array"], slotted.array, plain.array, in_cell = (np.full(4, 1.0 + call % 2) for _ in range(4))
            result = set(function().tolist())
            wrong += len(result) != 1 or not set(f"{result.pop():.0f}") <= {"1", "2"}
        return wrong

    return together(work, threads)


def separate_training(calls, threads):
    """Each thread traces and trains a model of its own, eagerly and compiled, and must get what it would alone."""

    def losses(number, wrap):
        rng = np.random.default_rng(number)
        model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 3))
        for parameter in model.parameters():
            parameter.data[...] = rng.normal(0, 0.1, parameter.shape)
        optimizer = optim.Adam(model.parameters())

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), np.arange(128) % 3)
            loss.backward()
            optimizer.step()
            return loss

        return [float(step(rng.normal(size=(128, 64)).astype(np.float32))) for _ in range(min(calls // 1000, 200))]

    def both(number):
        return losses(number, lambda step: step) + losses(number, bb.compile)

    found = {}
    together(lambda number: len(found.setdefault(number, both(number))), threads)
    return sum(np.count_nonzero(np.not_equal(found[number], both(number))) for number in range(threads))


CHECKS = one_function, changing_state, separate_training


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000, help="of one function, by all threads together")
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    wrong = {check.__name__: int(check(options.calls, options.threads)) for check in CHECKS}
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    print(f"{options.calls:,} calls from {options.threads} threads, GIL {'on' if has_gil else 'off'}. Wrong: {wrong}")
    sys.exit(any(wrong.values()))


if __name__ == "__main__":
    main()
