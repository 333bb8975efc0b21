"""Trains with dropout and shuffling, saves after each step, and dies at a given one: PATH MODE STEP."""

import os
import sys

import numpy as np

import bibun as bb
from bibun import data, nn, optim

path, mode, kill_at = sys.argv[1:]
rng = np.random.default_rng(0)
dataset = data.ArrayDataset(rng.normal(size=(36, 6)).astype(np.float32), rng.integers(3, size=36))
bb.seed(1 if os.path.exists(path) else 0)  # A resumed run must owe nothing to its own seed.
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))
optimizer = optim.AdamW(model.parameters())
schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=15)
loader = data.DataLoader(dataset, 8, shuffle=True)
parts = {"model": model, "optimizer": optimizer, "schedule": schedule, "loader": loader, "random": bb.random}


def step(x, labels):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()


if mode == "compiled":
    step = bb.compile(step)

first = 0
if os.path.exists(path):
    saved = bb.load(path)
    first = saved["epoch"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])
for epoch in range(first, 3):
    for batch in loader:
        step(*batch)
        schedule.step()
        bb.save({**parts, "epoch": epoch}, path)
        if schedule.last_epoch == int(kill_at):
            os._exit(9)
