"""Draws models and sizes that nobody has tuned for."""

import dataclasses
import math

import numpy as np

from benchmarks.workloads import Convolutional, Dense, Gpt, Lstm, Model, Normalized, Peaks, Pinn, Words, Workload

# The batch is capped at about this many multiply-adds in a forward pass, which keeps a step within tens of ms.
_MOST_WORK = 4e8


def generate(seed: int, count: int) -> list[Workload]:
    """The same seed gives the same models, and a longer list starts with the shorter one."""
    rng = np.random.default_rng(seed)
    families = [_dense, _convolutional, _lstm, _thin, _pinn, _gpt, _dense, _peaks]
    workloads = []
    for index in range(count):
        model, uses = families[index % len(families)](rng)
        work = uses * sum(weight.size for weight in model.weights(rng).values())
        batch = 1 if rng.random() < 0.15 else _size(rng, 2, min(10_000, max(2, _MOST_WORK / work)))
        dtype = "float64" if rng.random() < 0.25 else "float32"
        inference = bool(rng.random() < 0.25)
        optimizer = "SGD" if rng.random() < 0.25 else "Adam"
        name = f"{index}: {_describe(model)}, batch {batch}, {dtype}, {'inference' if inference else optimizer}"
        workloads.append(Workload(name, model, batch, optimizer, dtype, inference))
    return workloads


def generate_medium(seed: int, count: int) -> list[Workload]:
    """Of the sizes in PyTorch's tutorials."""
    rng, workloads = np.random.default_rng(seed), []
    for index in range(count):
        width, heads = _size(rng, 24, 64), int(rng.choice([2, 4, 6]))
        model, batch = [
            (Normalized(_size(rng, 20, 40), (3, width, 2 * width), _size(rng, 5, 100)), _size(rng, 16, 64)),
            (Words(_size(rng, 3000, 15_000), _size(rng, 100, 400), _size(rng, 15, 50)), _size(rng, 12, 32)),
            (
                Gpt(_size(rng, 1, 3), heads * width, heads, _size(rng, 32, 128), _size(rng, 100, 3000)),
                _size(rng, 8, 24),
            ),
            (
                Convolutional(_size(rng, 28, 48), (3, width, 2 * width), 3, (_size(rng, 64, 256), 10)),
                _size(rng, 24, 96),
            ),
        ][index % 4]
        workloads.append(Workload(f"{index}: {_describe(model)}, batch {batch}", model, batch))
    return workloads


def _describe(model: Model) -> str:
    fields = dataclasses.asdict(model)
    fields.pop("classifies", None)
    shown = ("-".join(map(str, x)) if isinstance(x, tuple) else f"{name} {x}" for name, x in fields.items())
    return " ".join([type(model).__name__.lower(), *shown]).replace("activation ", "")


def _size(rng: np.random.Generator, least: float, most: float) -> int:
    return round(math.exp(rng.uniform(math.log(least), math.log(most))))


# Each family gives a model, and about how often one example uses each weight.


def _dense(rng):
    hidden = [_size(rng, 5, 600) for _ in range(_size(rng, 1, 8))]
    activation = str(rng.choice(["relu", "tanh", "sigmoid"]))
    return Dense((_size(rng, 1, 1000), *hidden, _size(rng, 2, 100)), activation, bool(rng.random() < 0.5)), 1


def _thin(rng):
    wide, narrow = _size(rng, 500, 5000), _size(rng, 1, 7)
    return Dense((wide, narrow, wide) if rng.random() < 0.5 else (narrow, wide, narrow), "tanh", False), 1


def _convolutional(rng):
    kernel, side = int(rng.choice([3, 5])), _size(rng, 17, 65)
    channels = (_size(rng, 1, 4), *(_size(rng, 3, 48) for _ in range(rng.integers(1, 3))))
    return Convolutional(side, channels, kernel, (_size(rng, 10, 100), _size(rng, 2, 20))), side**2 / 16


def _lstm(rng):
    steps = _size(rng, 5, 500)
    return Lstm(_size(rng, 1, 30), _size(rng, 7, 200), _size(rng, 1, 5), steps), 4 * steps


def _pinn(rng):
    order = int(rng.integers(1, 4))
    return Pinn((1, *[_size(rng, 9, 100)] * _size(rng, 1, 5), 1), order=order), 3**order


def _gpt(rng):
    heads, tokens = int(rng.integers(1, 7)), _size(rng, 7, 130)
    return Gpt(_size(rng, 1, 4), heads * _size(rng, 5, 32), heads, tokens, _size(rng, 11, 500)), tokens


def _peaks(rng):
    return Peaks(_size(rng, 1, 6)), 1
