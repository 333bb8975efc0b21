"""Times a GRU's epochs over sequences of 60 lengths, compilation included: `python -m benchmarks.varying_lengths`."""

import os
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.processes import environment

BATCHES, BATCH, FEATURES, HIDDEN, CLASSES = 600, 24, 16, 48, 5
EPOCHS, ROUNDS = 3, 3


def batches():
    rng = np.random.default_rng(0)
    lengths = rng.permutation(np.tile(np.arange(10, 70), BATCHES // 60))
    return [(rng.standard_normal((n, BATCH, FEATURES), np.float32), rng.integers(0, CLASSES, BATCH)) for n in lengths]


def training_step(nn, optim):
    gru, head = nn.GRU(FEATURES, HIDDEN), nn.Linear(HIDDEN, CLASSES)
    optimizer = optim.Adam([*gru.parameters(), *head.parameters()], 1e-3)

    def step(x, labels):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(head(gru(x)[0][-1]), labels)
        loss.backward()
        optimizer.step()
        return loss

    return step


def epochs(framework):
    data = batches()
    if framework == "bibun":
        import bibun as bb

        step = bb.compile(training_step(bb.nn, bb.optim))
    else:
        import torch

        step, data = training_step(torch.nn, torch.optim), [tuple(map(torch.from_numpy, batch)) for batch in data]
    for _ in range(EPOCHS):
        start = time.perf_counter()
        for batch in data:
            step(*batch).item()
        yield time.perf_counter() - start


def in_a_new_process(framework):
    with tempfile.TemporaryDirectory() as cache:
        command, settings = [sys.executable, "-m", __spec__.name, framework], {"BIBUN_CACHE_DIR": os.fspath(cache)}
        return list(map(float, subprocess.check_output(command, env=environment() | settings).split()))


def main():
    rounds = [[in_a_new_process(name) for name in ("bibun", "torch")] for _ in range(ROUNDS)]
    print("| Epoch | bibun, s | PyTorch eager | Ratio |")
    for epoch, (own, peer) in enumerate(np.median(rounds, axis=0).T, 1):
        print(f"| {epoch} | {own:.2f} | {peer:.2f} | {peer / own:.1f} |")


if __name__ == "__main__":
    print(*epochs(sys.argv[1])) if sys.argv[1:] else main()
